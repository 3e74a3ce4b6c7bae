"""Candidate scoring: shape and contrast features that separate nuclei from other objects."""

from typing import NamedTuple

import numpy as np

from cellflow.segment.nuclei.foreground import Levels
from cellflow.segment.nuclei.grid import BLOCK
from cellflow.segment.nuclei.merge_tree import MergeTree, NodeSums
from cellflow.segment.nuclei.params import WatershedParams
from cellflow.segment.nuclei.thresholds import Thresholds
from cellflow.stages import kernel

_RING_RADIUS = 2  # in diameters
_RING = np.exp(2j * np.pi * np.arange(12) / 12)
_MIN_BACKGROUND_FRACTION = 0.7
_MIN_STRENGTH = 3.2  # relative to `min_rise`
_MIN_MASS_PX = 55  # strength times area
_MIN_FULLNESS = 0.85
_MIN_AREA_PX = 7
_MAX_ROUGHNESS = 0.22  # relative to the contrast; about 0.5 for white noise
_ROUGHNESS_RADIUS_PX = 6
_CLUMP_AREA = 6  # in squared diameters
_CLUMP_FULLNESS = 0.92  # accepts a large disc that is cut by a tile boundary

type Features = dict[str, np.ndarray]


class Candidates(NamedTuple):
    """The tree nodes with significant contrast: their indices, areas and features."""

    nodes: np.ndarray
    areas_px: np.ndarray
    features: Features
    rejected: np.ndarray
    """True for large irregular clumps and for debris on the background."""

    def predict_probabilities(self, params: WatershedParams) -> np.ndarray:
        """Return the probability that each candidate is one complete nucleus."""
        logit = sum(weight * self.features[name] for name, weight in params.weights.items())
        # Round away the moments' floating-point error, which depends on the position.
        return np.round(1 / (1 + np.exp(-params.bias - logit)), 6) * ~self.rejected


def find_candidates(
    signal: np.ndarray,
    sums: NodeSums,
    tree: MergeTree,
    levels: Levels,
    diameter_px: float,
    thresholds: Thresholds,
) -> Candidates:
    """Select and describe the candidate nodes. `signal` is the plane before smoothing."""
    contrast = sums.signal / np.maximum(sums.area, 1) - sums.outside / np.maximum(sums.rim, 1)
    distinct = (contrast > thresholds.min_contrast) & (sums.rim > 0)
    nodes = np.flatnonzero(distinct & (sums.area >= _MIN_AREA_PX))
    y, x = ((total[nodes] / sums.area[nodes] + 0.5).astype(int) for total in (sums.y, sums.x))
    is_smooth = _measure_roughness(signal, y, x) < _MAX_ROUGHNESS * contrast[nodes]
    nodes, blocks = nodes[is_smooth], (y[is_smooth] // BLOCK, x[is_smooth] // BLOCK)

    sums = NodeSums(*(column[nodes] for column in sums))
    tree = MergeTree(*(column[nodes] for column in tree))
    features = _compute_shape_features(sums, tree, diameter_px)
    features |= _compute_signal_features(
        sums,
        contrast[nodes],
        Levels(*(level[blocks] for level in levels)),
        diameter_px,
        thresholds,
    )
    clumps = (sums.area > _CLUMP_AREA * diameter_px**2) & (features["fullness"] < _CLUMP_FULLNESS)
    debris = is_debris(
        signal, (y[is_smooth], x[is_smooth]), sums.area, features, diameter_px, thresholds
    )
    return Candidates(nodes, sums.area, features, clumps | debris)


def _compute_shape_features(sums: NodeSums, tree: MergeTree, diameter_px: float) -> Features:
    y, x = sums.y / sums.area, sums.x / sums.area
    var_y, var_x = sums.yy / sums.area - y * y + 1 / 12, sums.xx / sums.area - x * x + 1 / 12
    spread = np.sqrt(var_y * var_x - (sums.xy / sums.area - x * y) ** 2)
    outline = sums.rim + tree.contacts
    size = _clip_log(sums.area / diameter_px**2, 0.27, 2.5)
    return {
        "size": size,
        "size_squared": size * size,
        "fullness": np.maximum(sums.area / (4 * np.pi * spread), 0.5),  # 1 for an ellipse
        "elongation": _clip_log((var_y + var_x) / (2 * spread), 1, 5),
        "raggedness": np.minimum(outline / np.sqrt(16 * sums.area), 2),
        "contact": tree.contacts / outline,
        "saddle_depth": tree.saddle_depths,
        "attachment": tree.attachments,
    }


def _compute_signal_features(
    sums: NodeSums, contrast: np.ndarray, levels: Levels, diameter_px: float, thresholds: Thresholds
) -> Features:
    """Compute the contrast features. `levels` holds the values at each candidate's centre."""
    background, mean = levels.background.astype(float), sums.signal / sums.area
    rise = np.maximum(mean - background, contrast)
    deviation = np.sqrt(np.maximum(sums.squares / sums.area - mean * mean, 0))
    return {
        "strength": _clip_log(rise / thresholds.min_rise, 0.5, 12),
        "prominence": _clip_log(rise / np.maximum(levels.peak - background, 1), 0.05, 1),
        "contrast": _clip_log(contrast / rise, 0.05, 1),
        "sharpness": _clip_log(sums.step / sums.rim / rise * diameter_px, 0.5, 6),
        "unevenness": np.minimum(deviation / rise, 1),
    }


def _clip_log(values: np.ndarray, low: float, high: float) -> np.ndarray:
    """Clip before the logarithm, so that one extreme feature cannot dominate the score."""
    return np.log(np.minimum(np.maximum(values, low), high))


@kernel
def _measure_roughness(signal: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Return the mean excess of pixels over both horizontal neighbours around each point.

    It is high for noise and zero for edges.
    """
    roughness = np.empty(len(rows))
    for i in range(len(rows)):
        top, left = (
            max(rows[i] - _ROUGHNESS_RADIUS_PX, 0),
            max(columns[i] - _ROUGHNESS_RADIUS_PX, 0),
        )
        height = min(rows[i] + _ROUGHNESS_RADIUS_PX + 1, signal.shape[0]) - top
        width = min(columns[i] + _ROUGHNESS_RADIUS_PX + 1, signal.shape[1]) - left
        total = np.int32(0)
        for y in range(height):
            row = signal[top + y, left:]
            for x in range(width - 2):
                low, high = min(row[x], row[x + 2]), max(row[x], row[x + 2])
                total += abs(np.int32(row[x + 1]) - np.int32(min(max(row[x + 1], low), high)))
        roughness[i] = total / (height * (width - 2))
    return roughness


def is_debris(
    signal: np.ndarray,
    centres: tuple[np.ndarray, np.ndarray],
    areas_px: np.ndarray,
    features: dict[str, np.ndarray],
    diameter_px: float,
    thresholds: Thresholds,
) -> np.ndarray:
    """Flag candidates that are surrounded by background and are faint, tiny or irregular."""
    strength = np.exp(features["strength"])
    flagged = (strength < _MIN_STRENGTH) | (features["fullness"] < _MIN_FULLNESS)
    flagged |= strength * areas_px < _MIN_MASS_PX
    ring = np.round(_RING_RADIUS * diameter_px * _RING)
    rows, columns = (
        (centre[flagged] + offsets.astype(int)[:, None]).clip(0, size - 1)
        for centre, offsets, size in zip(centres, (ring.imag, ring.real), signal.shape, strict=True)
    )
    ring_signal = signal.take(rows * signal.shape[1] + columns)
    is_background = (ring_signal > thresholds.glass_low) & (ring_signal < thresholds.glass_high)
    flagged[flagged] = is_background.mean(axis=0) > _MIN_BACKGROUND_FRACTION
    return flagged
