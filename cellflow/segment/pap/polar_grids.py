"""Initial contours: classify polar samples around each nucleus, and find the best closed path.

All functions are batched over cells: outlines have the shape (cell, point, 2).
"""

from dataclasses import dataclass

import numpy as np

from cellflow.segment.pap import rays
from cellflow.segment.pap.mlp import Features, load_mlp, soft_clip
from cellflow.segment.pap.polygons import (
    compute_centroids_and_radii,
    compute_ray_distances,
    polar_to_outlines,
)
from cellflow.segment.pap.pyramid import Pyramid, to_optical_density
from cellflow.segment.pap.ray_features import compute_ray_features

MAX_CELL_RADIUS_UM = 72.0
"""The maximum distance of a cell's boundary from its nucleus, in a field."""
FIELD_RAY_COUNT = 32
_NUCLEUS_RAY_COUNT, _CROP_RAY_COUNT = 32, 64
_NUCLEUS_STEPS = np.linspace(0.3, 1.8, 16, dtype=np.float32)[:, None]
_CROP_STEPS = np.linspace(0, 1, 32, dtype=np.float32)[:, None]
_FIELD_STEPS = np.linspace(0, 1, 30, dtype=np.float32)[:, None]
_FIELD_RADII = 0.27 * _FIELD_STEPS + 0.38 * _FIELD_STEPS**2 + 0.35 * _FIELD_STEPS**4


@dataclass(frozen=True)
class PolarGrids:
    """Samples at `radii` (cell, step, ray) from `centres`, with the inputs of the MLP `name`."""

    name: str
    centres: np.ndarray
    radii: np.ndarray
    features: Features
    stiffness: float
    threshold: float = 0.5
    """The probability above which a sample counts as inside."""

    def find_contours(self) -> np.ndarray:
        """Return the smooth closed contours that best separate inside from outside samples."""
        inside = load_mlp(self.name)(self.features)
        cells, steps, count = inside.shape
        expected = np.tri(steps, dtype=np.float32) @ inside
        gains = expected - self.threshold * np.arange(steps, dtype=np.float32)[:, None]
        path = rays.find_closed_paths(gains, stiffness=self.stiffness)
        # Sub-step precision: the expected edge position, within two steps of the path.
        cell, ray = np.arange(cells)[:, None], np.arange(count)
        first, last = np.maximum(path - 2, 0), np.minimum(path + 2, steps - 1)
        position = first - 0.5 + inside[cell, first, ray]
        position += expected[cell, last, ray] - expected[cell, first, ray]
        step = np.minimum(position.astype(int), steps - 2)
        low, high = self.radii[cell, step, ray], self.radii[cell, step + 1, ray]
        return polar_to_outlines(self.centres, low + (position - step).clip(0, 1) * (high - low))


def sample_nucleus_grids(pyramid: Pyramid, coarse_outlines: np.ndarray) -> PolarGrids:
    """Sample rays across the coarse outlines of nuclei."""
    centres, sizes = compute_centroids_and_radii(coarse_outlines)
    distances = compute_ray_distances(centres, coarse_outlines, rays=_NUCLEUS_RAY_COUNT)
    radii = _NUCLEUS_STEPS * distances
    colours = to_optical_density(
        pyramid.sample(centres, rays.radii_to_offsets(radii), sizes / 10, grey=False)
    )
    features = compute_ray_features(
        colours, _compute_quantile(colours[:, :, :5]), _compute_quantile(colours[:, :, 9:13])
    )
    position = {"step": _NUCLEUS_STEPS, "bulge": distances / sizes[:, None, None]}
    return PolarGrids("nucleus", centres, radii, features | position, stiffness=0.1)


def sample_crop_grid(
    pyramid: Pyramid, nucleus: np.ndarray, first: np.ndarray | None = None
) -> PolarGrids:
    """Sample rays from one nucleus to the border of its crop.

    The second pass is given the `first` contour, from which it estimates the inner and outer
    colours.
    """
    centre, size = compute_centroids_and_radii(nucleus)
    start = compute_ray_distances(centre, nucleus, rays=_CROP_RAY_COUNT)
    end = np.maximum(_compute_border_distances(pyramid, centre[0]), start + 0.5)
    radii = start + _CROP_STEPS * (end - start)
    offsets, side = rays.radii_to_offsets(radii), float(np.sqrt(pyramid.shape.prod()))
    colours = to_optical_density(pyramid.sample(centre, offsets, side / 70, grey=False))
    normalized = (offsets[0] + centre[0, :, None, None] + 0.5) / pyramid.shape[
        :, None, None
    ] * 2 - 1
    from_middle = np.sqrt(normalized[0] ** 2 + normalized[1] ** 2)
    position = {
        "step": _CROP_STEPS,
        "from middle": from_middle,
        "towards side": np.abs(normalized).max(axis=0),
        "ray ends in corner": from_middle[-1],
        "from frame": soft_clip((end - radii) * (10 / side)),
        "from nucleus": soft_clip((radii - start) / size),
        "frame fraction": np.log(size / side),
    }
    if first is None:
        inner, outer = colours[:, :, 3:13], colours[:, :, _select_largest(from_middle, 100)]
    else:
        beyond = (radii - compute_ray_distances(centre, first, rays=_CROP_RAY_COUNT))[0] * (
            10 / side
        )
        inner = colours[:, :, _select_largest(-np.abs(beyond + 0.7) - (_CROP_STEPS < 0.1), 300)]
        outer = colours[:, :, _select_largest(beyond, 120)]
        # The cell touches each side of its crop, so a gap at a side pulls the contour outwards.
        corners = np.array([first[0].min(axis=0) + 0.5, pyramid.shape - 0.5 - first[0].max(axis=0)])
        facing = np.array([-normalized, normalized]).clip(0) ** 2
        short = np.einsum("sa,sa...->...", corners / pyramid.shape, facing)
        position |= {"beyond first": soft_clip(beyond), "side not reached": soft_clip(10 * short)}
    inner, outer = _compute_quantile(inner), _compute_quantile(outer)
    position["outer over palest"] = soft_clip(10 * (outer.mean() - colours.mean(axis=1).min()))
    name = "cell in crop" if first is None else "cell in crop again"
    return PolarGrids(
        name, centre, radii, compute_ray_features(colours, inner, outer) | position, stiffness=0.02
    )


def sample_field_grids(
    pyramid: Pyramid, nuclei: np.ndarray, bisector_proximity: np.ndarray, *, mpp: float
) -> PolarGrids:
    """Sample rays from nuclei in a field. See `field.compute_bisector_proximity`."""
    centres = compute_centroids_and_radii(nuclei)[0]
    radii = compute_ray_distances(
        centres, nuclei, rays=FIELD_RAY_COUNT
    ) + _FIELD_RADII * np.float32(MAX_CELL_RADIUS_UM / mpp)
    colours = to_optical_density(
        pyramid.sample(centres, rays.radii_to_offsets(radii), 1 / mpp, grey=False)
    )
    palest = _compute_quantile(colours[:, :, ::2], quantile=0.08)
    features = compute_ray_features(colours, _compute_quantile(colours[:, :, 2:6]), palest)
    extents = np.sort((features["lowest so far"] > 0.3).mean(axis=1, dtype=np.float32))[
        ..., None, None
    ]
    position = {
        "step": _FIELD_STEPS,
        "past midline": soft_clip(radii * bisector_proximity[:, None]),
        "midline": soft_clip(bisector_proximity[:, None] * np.float32(20 / mpp)),
        "shortest rays": extents[:, FIELD_RAY_COUNT // 6],
        "median rays": extents[:, FIELD_RAY_COUNT // 2],
        "palest over background": soft_clip(5 * (palest.mean(axis=1) - pyramid.background))[
            :, None, None
        ],
    }
    # A truncated cell has an abnormal N/C ratio, so the threshold favours inclusion.
    return PolarGrids(
        "cell in field", centres, radii, features | position, stiffness=0.06, threshold=0.3
    )


def _compute_border_distances(pyramid: Pyramid, centre: np.ndarray) -> np.ndarray:
    heading = rays.get_ray_directions(_CROP_RAY_COUNT)
    extent = np.where(heading > 0, (pyramid.shape - 0.5 - centre)[:, None], (centre + 0.5)[:, None])
    return (extent / (np.abs(heading) + 1e-6)).min(axis=0).astype(np.float32)


def _select_largest(values: np.ndarray, count: int) -> np.ndarray:
    return values >= np.partition(values.ravel(), -count)[-count]


def _compute_quantile(colours: np.ndarray, quantile: float = 0.5) -> np.ndarray:
    """Return a quantile of each cell's samples, with the shape (cell, channel)."""
    flat = np.sort(colours.reshape(*colours.shape[:2], -1))
    return flat[..., int(quantile * flat.shape[2])]
