"""A coarse outline around each blob, and the features that tell nuclei from other objects."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cellflow.segment.pap import rays
from cellflow.segment.pap.mlp import soft_clip
from cellflow.segment.pap.polygons import polar_to_outlines
from cellflow.segment.pap.pyramid import Pyramid, to_optical_density

_RAY_COUNT, _GROWTH = 24, 1.11
_SEARCH_RADII = (0.36 * _GROWTH ** np.arange(20)).astype(np.float32)
_SEARCH_OFFSETS = rays.radii_to_offsets(np.repeat(_SEARCH_RADII[:, None], _RAY_COUNT, axis=1))
_RINGS = np.array([0.2, 0.5, 0.75, 1.0, 1.25, 1.6, 2.2, 3.2, 4.5], np.float32)
_RANKS = {"lowest": 1, "low": 6, "median": 12, "high": 18, "highest": 22}
_FOURIER_BASIS = (
    np.exp(-2j * np.pi * np.outer(np.arange(_RAY_COUNT), np.arange(1, 9)) / _RAY_COUNT) / _RAY_COUNT
)
_BATCH_SIZE = 256
_MIN_EDGE_CONTRAST = 0.02


@dataclass(frozen=True)
class Candidates:
    """Possible nuclei.

    `outlines` has the shape (n, point, 2). `rings`, of shape (n, ring, point), holds the optical
    densities on scaled copies of each outline.
    """

    outlines: np.ndarray
    centres: np.ndarray
    radii: np.ndarray
    rings: np.ndarray

    def __len__(self) -> int:
        return len(self.radii)

    def take(self, indices: np.ndarray) -> Candidates:
        return Candidates(*(values[indices] for values in vars(self).values()))


def trace_candidates(pyramid: Pyramid, blobs: Sequence[tuple[float, np.ndarray]]) -> Candidates:
    """Outline each result of `detect_blobs` along the closed path of strongest outward gradient."""
    shapes = (0, _RAY_COUNT, 2), (0, 2), (0,), (0, len(_RINGS), _RAY_COUNT)
    batches = [tuple(np.zeros(shape, np.float32) for shape in shapes)]
    for radius, centres in blobs:
        for start in range(0, len(centres), _BATCH_SIZE):
            batches.append(_trace_batch(pyramid, centres[start : start + _BATCH_SIZE], radius))
    return Candidates(*map(np.concatenate, zip(*batches, strict=True)))


def _trace_batch(pyramid: Pyramid, blobs: np.ndarray, radius: float) -> tuple[np.ndarray, ...]:
    spacing = radius / 4
    profiles = to_optical_density(
        pyramid.sample(blobs, radius * _SEARCH_OFFSETS[None], spacing, grey=True)[:, 0]
    )
    edges = profiles[:, :-2] - profiles[:, 2:]
    edges /= np.abs(edges).mean(axis=(1, 2), keepdims=True) + np.float32(1e-4)
    gains = edges / np.sqrt(np.abs(edges) + np.float32(0.5))  # so that no single edge dominates
    distance = radius * _SEARCH_RADII[1 + rays.find_closed_paths(gains, stiffness=0.15)]
    distance = (2 * distance + np.roll(distance, 1, axis=1) + np.roll(distance, -1, axis=1)) / 4
    vectors = distance[:, None] * rays.get_ray_directions(_RAY_COUNT)
    weights = distance[:, None] ** 2
    shift = (vectors * weights).sum(axis=2) / (1.5 * weights.sum(axis=2))
    centres = blobs + shift
    around = (vectors - shift[..., None])[:, :, None] * _RINGS[:, None]
    rings = to_optical_density(pyramid.sample(centres, around, spacing, grey=True)[:, 0])
    return polar_to_outlines(blobs, distance), centres, np.sqrt(weights.mean(axis=(1, 2))), rings


def compute_appearance_features(candidates: Candidates) -> dict[str, np.ndarray]:
    """Compute scale-invariant features of contrast, texture, edge sharpness and shape."""
    rings = candidates.rings
    inside, outside = rings[:, :3].mean(axis=(1, 2)), np.sort(rings[:, 5])[:, _RAY_COUNT // 2]
    contrast = np.maximum(inside - outside, 0) + np.float32(0.02)
    levels = (rings - outside[:, None, None]) / contrast[:, None, None]
    around = {
        f"ring {distance:g}": levels[:, i]
        for i, distance in enumerate(_RINGS)
        if i and distance != 1
    }
    around |= {"edge": levels[:, 2] - levels[:, 4], "slope": levels[:, 4] - levels[:, 5]}
    features = {"contrast": np.log(contrast), "core": soft_clip(levels[:, 0].mean(axis=1))}
    for name, values in around.items():
        ranked = soft_clip(np.sort(values)[:, list(_RANKS.values())])
        features |= {
            f"{name} {rank}": column for rank, column in zip(_RANKS, ranked.T, strict=True)
        }
    curvature = np.abs(2 * rings - np.roll(rings, 1, axis=2) - np.roll(rings, -1, axis=2))
    for i in (1, 2, 5, 6):
        grain = np.sort(curvature[:, i])[:, _RAY_COUNT // 2] + np.float32(0.005)
        features[f"grain {_RINGS[i]:g}"] = np.log(grain / contrast)
    vectors = candidates.outlines - candidates.centres[:, None]
    harmonics = np.abs(np.log(np.hypot(vectors[..., 0], vectors[..., 1]) + 1e-3) @ _FOURIER_BASIS)
    lobes = {"oval": harmonics[:, 1], "three lobes": harmonics[:, 2], "four lobes": harmonics[:, 3]}
    return (
        features | lobes | {"ragged": harmonics[:, 4:].sum(axis=1), "off centre": harmonics[:, 0]}
    )


def compute_field_features(
    candidates: Candidates, *, background: float, mpp: float | None
) -> dict[str, np.ndarray]:
    """Extend the appearance features with the size, if `mpp` is known, and the nearby stain."""
    size = np.log(candidates.radii * mpp / 4) if mpp else np.zeros(len(candidates))
    features = compute_appearance_features(candidates) | {
        "size": size,
        "size known": np.full(len(candidates), mpp is not None),
    }
    stain = np.sort(candidates.rings[:, 5:]) - np.float32(background)
    for i, distance in enumerate(_RINGS[5:]):
        for rank in ("low", "high"):
            features[f"stain {distance:g} {rank}"] = np.log(
                stain[:, i, _RANKS[rank]].clip(0) + 0.05
            )
    return features


def compute_crop_features(candidates: Candidates, *, shape: np.ndarray) -> dict[str, np.ndarray]:
    """Extend the appearance features with the position in the crop and the relative contrast."""
    features = compute_appearance_features(candidates)
    position = np.abs(2 * (candidates.centres + 0.5) / shape - 1)
    margins = np.minimum(candidates.outlines + 0.5, shape - 0.5 - candidates.outlines).min(axis=2)
    inside = candidates.rings[:, :3].mean(axis=(1, 2))
    return features | {
        "from middle": np.hypot(*position.T),
        "towards side": position.max(axis=1),
        "frame fraction": np.log(candidates.radii / np.sqrt(shape.prod())),
        "beyond frame": (margins < 0).mean(axis=1),
        "margin": soft_clip(margins.min(axis=1) / candidates.radii),
        "contrast below max": features["contrast"] - features["contrast"].max(),
        "density below max": inside - inside.max(),
    }


def has_edge_contrast(candidates: Candidates) -> np.ndarray:
    """Return whether each candidate is darker than its exterior on two thirds of its rays."""
    steps = candidates.rings[:, 1:3].mean(axis=1) - candidates.rings[:, 4:6].mean(axis=1)
    return np.sort(steps)[:, _RAY_COUNT // 3] > _MIN_EDGE_CONTRAST
