"""Nucleus segmentation by a local threshold and a watershed, on a uint16 nuclear signal."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from cellflow.segment.filters import gaussian_blur
from cellflow.segment.nuclei.basins import Basins, label_basins, relabel_pixels
from cellflow.segment.nuclei.candidates import Candidates, find_candidates
from cellflow.segment.nuclei.foreground import (
    HEIGHT_PER_DIAMETER,
    compute_elevation,
    compute_local_levels,
    compute_nuclear_mask,
)
from cellflow.segment.nuclei.grid import BLOCK, Grid, block_means
from cellflow.segment.nuclei.merge_tree import (
    MergeTree,
    build_merge_tree,
    compute_node_sums,
    find_best_cut,
)
from cellflow.segment.nuclei.params import WatershedParams
from cellflow.segment.nuclei.thresholds import Thresholds

_TRIAL_DIAMETER_PX = 12
_OCTAVES = 5
_MIN_DIAMETER_PX = 8
_DIAMETER_FACTOR = 0.88  # the parameters were fitted at this fraction of the median diameter
_MIN_DOWNSAMPLED_DIAMETER_PX = 13
_MIN_SMOOTHING_PX = 0.7


class Proposal(NamedTuple):
    """Candidate nuclei and the intermediate results, on the downsampled plane."""

    grid: Grid
    smooth: np.ndarray
    threshold: np.ndarray
    basins: Basins
    tree: MergeTree
    candidates: Candidates

    def select_nodes(self, params: WatershedParams) -> tuple[np.ndarray, np.ndarray]:
        """Return each node's nucleus label (0 for none) and its probability minus the minimum."""
        gains = np.zeros(len(self.tree.parents))
        gains[self.candidates.nodes] = (
            self.candidates.predict_probabilities(params) - params.min_probability
        )
        return find_best_cut(self.tree.parents, gains), gains

    def measure_selected(self, params: WatershedParams) -> tuple[np.ndarray, np.ndarray]:
        """Return the area and the gain of each selected nucleus."""
        labels, gains = self.select_nodes(params)
        nodes = self.candidates.nodes
        is_root = labels[nodes] > labels[self.tree.parents[nodes]]
        return self.candidates.areas_px[is_root], gains[nodes][is_root]


def label_nuclei(
    signal: np.ndarray,
    thresholds: Thresholds,
    params: WatershedParams,
    *,
    diameter_px: float,
    origin: tuple[int, int] = (0, 0),
) -> np.ndarray:
    """Segment the nuclei in a plane.

    Parameters
    ----------
    signal : uint16 ndarray of shape (y, x)
        A plane from `cellflow.segment.signals`, in which nuclei are bright.
    thresholds : Thresholds
        Image-wide thresholds.
    params : WatershedParams
        `params.STAIN` or `params.FLUORESCENCE`.
    diameter_px : float
        Typical nuclear diameter.
    origin : tuple of int
        Position of the first pixel in the whole image.

    Returns
    -------
    int32 ndarray of shape (y, x)
        Labels from 1, with 0 as background.
    """
    proposal = propose_nuclei(signal, thresholds, params, diameter_px=diameter_px, origin=origin)
    labels = proposal.basins.labels
    relabel_pixels(labels.ravel(), proposal.basins.inside, proposal.select_nodes(params)[0])
    if proposal.grid.factor == 1:
        return labels[proposal.grid.window]
    # These weights put the boundary where the interpolated signal crosses the threshold.
    threshold = proposal.threshold.repeat(BLOCK, axis=0).repeat(BLOCK, axis=1)
    return proposal.grid.upsample_labels(
        labels, np.abs(proposal.smooth - threshold.astype(np.int32)) + 1
    )


def propose_nuclei(
    signal: np.ndarray,
    thresholds: Thresholds,
    params: WatershedParams,
    *,
    diameter_px: float,
    origin: tuple[int, int] = (0, 0),
) -> Proposal:
    factor = max(1, int(diameter_px / _MIN_DOWNSAMPLED_DIAMETER_PX))
    grid = Grid((signal.shape[0], signal.shape[1]), origin, factor)
    signal, diameter_px = grid.downsample_plane(signal), diameter_px / factor

    smooth = gaussian_blur(signal, sigma_px=max(params.smoothing * diameter_px, _MIN_SMOOTHING_PX))
    levels = compute_local_levels(smooth, diameter_px, thresholds, params)
    mask = compute_nuclear_mask(smooth, levels, max_hole_px=params.hole_area * diameter_px**2)
    elevation = compute_elevation(smooth, mask, levels, diameter_px, params)
    grid.clear_margin(elevation)
    basins = label_basins(elevation, min_drop=params.min_drop * HEIGHT_PER_DIAMETER)
    tree = build_merge_tree(basins, max_saddle_depth=params.max_saddle_depth)
    sums = compute_node_sums(smooth, basins, tree)
    candidates = find_candidates(signal, sums, tree, levels, diameter_px, thresholds)
    return Proposal(grid, smooth, levels.threshold, basins, tree, candidates)


def estimate_diameter_px(
    planes: Sequence[np.ndarray], thresholds: Thresholds, params: WatershedParams
) -> float | None:
    """Return the typical diameter of nuclei found over all scales, or None if there are none."""
    detections = [
        detection for plane in planes for detection in _detect_per_octave(plane, thresholds, params)
    ]
    diameters, gains = np.concatenate(detections, axis=1)
    if not len(diameters):
        return None
    # Weight by sqrt(diameter): a plain count favours noise, and area favours clumps.
    weights = gains * np.sqrt(diameters)
    median = np.quantile(diameters, 0.5, weights=weights, method="inverted_cdf")
    return max(_MIN_DIAMETER_PX, _DIAMETER_FACTOR * float(median))


def _detect_per_octave(
    plane: np.ndarray, thresholds: Thresholds, params: WatershedParams
) -> Iterator[np.ndarray]:
    """Yield the diameters and gains of the nuclei at each octave of a plane."""
    for octave in range(_OCTAVES):
        proposal = propose_nuclei(plane, thresholds, params, diameter_px=_TRIAL_DIAMETER_PX)
        areas_px, gains = proposal.measure_selected(params)
        yield np.array([np.sqrt(4 / np.pi * areas_px) * 2**octave, gains])
        if min(plane.shape) < 2 * _TRIAL_DIAMETER_PX:
            return
        plane = block_means(plane, 2)
