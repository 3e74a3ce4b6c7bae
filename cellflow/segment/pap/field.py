"""Segment every epithelial cell of a field. All steps are local, so tiles agree exactly."""

from collections.abc import Callable

import numpy as np

from cellflow.segment.pap import candidates, polar_grids
from cellflow.segment.pap.blobs import compute_blob_features, detect_blobs
from cellflow.segment.pap.candidates import Candidates
from cellflow.segment.pap.mlp import load_mlp
from cellflow.segment.pap.polygons import compute_centroids_and_radii, compute_concavity
from cellflow.segment.pap.pyramid import Pyramid
from cellflow.segment.pap.rays import get_ray_directions
from cellflow.segment.pap.refine import refine_cells, refine_nuclei
from cellflow.segment.pap.snake import Edges
from cellflow.stages import kernel

_BLOB_RADII_UM = (1.5, 10.0)
_BLOB_RADII_PX = (2.5, 50.0)
_MIN_BLOB_RESPONSE, _MIN_BLOB_SCORE = 0.012, 0.025
_MAX_CONCAVITY = 0.03
_BATCH_SIZE = 16
MAX_NUCLEUS_EXTENT = 4
"""The maximum distance of a nucleus's outline from its coarse centre, in coarse radii."""


def field_outlines(
    pyramid: Pyramid,
    *,
    mpp: float,
    min_score: float = 0.6,
    min_cell_um: float = 10.0,
    edges: Edges | None = "refined",
    select: Callable[[np.ndarray, np.ndarray], np.ndarray] | None = None,
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Outline each epithelial nucleus and its cell, which may overlap its neighbours.

    Parameters
    ----------
    pyramid : Pyramid
        The image.
    mpp : float
        The pixel size, in micrometres.
    min_score : float
        The detection threshold for nuclei, between 0 and 1.
    min_cell_um : float
        A cell that is narrower than this, and mostly nucleus, is discarded as a leukocyte.
    edges : {"refined", "radiating", "gradient"} or None
        The snakes' edge map. None returns the initial contours.
    select : callable, optional
        `select(centres, extents)` returns a boolean mask of the nuclei to outline.

    Returns
    -------
    list of (ndarray, ndarray)
        The nucleus and cell outlines as (point, 2) rows and columns.
    """
    detected = find_nuclei(pyramid, mpp=mpp, min_score=min_score)
    bisectors = compute_bisector_proximity(detected.centres, mpp=mpp)
    if select:
        selected = np.flatnonzero(select(detected.centres, MAX_NUCLEUS_EXTENT * detected.radii))
        detected, bisectors = detected.take(selected), bisectors[selected]
    outlines: list[tuple[np.ndarray, np.ndarray]] = []
    for start in range(0, len(detected), _BATCH_SIZE):
        batch = slice(start, start + _BATCH_SIZE)
        nuclei, origins = outline_nuclei(pyramid, detected.outlines[batch], edges)
        cells = polar_grids.sample_field_grids(
            pyramid, nuclei, bisectors[batch], mpp=mpp
        ).find_contours()
        cells = refine_cells(pyramid, origins, cells, edges)
        keep = is_epithelial(
            nuclei, compute_centroids_and_radii(cells)[1], min_cell_px=min_cell_um / mpp
        )
        outlines += zip(nuclei[keep], cells[keep], strict=True)
    return outlines


def outline_nuclei(
    pyramid: Pyramid, coarse_outlines: np.ndarray, edges: Edges | None = "refined"
) -> tuple[np.ndarray, np.ndarray]:
    """Refine coarse outlines. Return them as (nucleus, point, 2), with their rays' origins."""
    nuclei = polar_grids.sample_nucleus_grids(pyramid, coarse_outlines).find_contours()
    origins = compute_centroids_and_radii(nuclei)[0]
    return refine_nuclei(pyramid, origins, nuclei, edges), origins


def is_epithelial(nuclei: np.ndarray, cell_radii: np.ndarray, *, min_cell_px: float) -> np.ndarray:
    """Return False for leukocytes (small, mostly nucleus) and debris (a concave outline)."""
    leukocyte = (2 * cell_radii < min_cell_px) & (
        2 * compute_centroids_and_radii(nuclei)[1] > cell_radii
    )
    return ~leukocyte & (compute_concavity(nuclei) <= _MAX_CONCAVITY)


def find_nuclei(pyramid: Pyramid, *, mpp: float | None, min_score: float) -> Candidates:
    """Detect epithelial nuclei, as coarse outlines. Without `mpp`, size is not a feature."""
    detected = find_field_candidates(pyramid, mpp=mpp)
    features = candidates.compute_field_features(detected, background=pyramid.background, mpp=mpp)
    scores = load_mlp("nucleus in field")(features)
    indices = np.flatnonzero(scores >= min_score)
    indices = indices[np.argsort(detected.centres[indices, 0], kind="stable")]
    detected = detected.take(indices)
    return detected.take(
        _suppress_non_maxima(detected.centres, detected.radii.astype(np.float64), scores[indices])
    )


def detect_field_blobs(pyramid: Pyramid, *, mpp: float | None) -> list[tuple[float, np.ndarray]]:
    low, high = np.divide(_BLOB_RADII_UM, mpp) if mpp else _BLOB_RADII_PX
    return detect_blobs(pyramid, radii_px=(low, high), min_response=_MIN_BLOB_RESPONSE)


def find_field_candidates(pyramid: Pyramid, *, mpp: float | None) -> Candidates:
    """Trace the blobs that pass the first, cheap classifier."""
    score_blobs = load_mlp("spot in field")
    blobs = [
        (
            radius,
            centres[
                score_blobs(compute_blob_features(pyramid, radius, centres, mpp=mpp))
                >= _MIN_BLOB_SCORE
            ],
        )
        for radius, centres in detect_field_blobs(pyramid, mpp=mpp)
    ]
    detected = candidates.trace_candidates(pyramid, blobs)
    return detected.take(
        candidates.has_edge_contrast(detected) & pyramid.contains_points(detected.centres)
    )


def compute_bisector_proximity(centres: np.ndarray, *, mpp: float) -> np.ndarray:
    """Return 1 / the distance to each nucleus's Voronoi boundary along each ray, or 0 if none.

    `centres` must be sorted by row. The result has the shape (nucleus, ray).
    """
    proximity = np.zeros((len(centres), polar_grids.FIELD_RAY_COUNT), np.float32)
    _accumulate_bisector_proximity(
        centres,
        get_ray_directions(polar_grids.FIELD_RAY_COUNT),
        polar_grids.MAX_CELL_RADIUS_UM / mpp,
        proximity,
    )
    return proximity


@kernel
def _accumulate_bisector_proximity(
    centres: np.ndarray, directions: np.ndarray, max_distance: float, proximity: np.ndarray
) -> None:
    first = 0
    for i in range(len(centres)):
        while centres[first, 0] < centres[i, 0] - max_distance:
            first += 1
        for j in range(first, i):
            down, right = centres[j, 0] - centres[i, 0], centres[j, 1] - centres[i, 1]
            squared = down**2 + right**2
            if 0 < squared < max_distance**2:
                for ray in range(directions.shape[1]):
                    inverse_distance = (
                        2 * (down * directions[0, ray] + right * directions[1, ray]) / squared
                    )
                    proximity[i, ray] = max(proximity[i, ray], inverse_distance)
                    proximity[j, ray] = max(proximity[j, ray], -inverse_distance)


@kernel
def _suppress_non_maxima(centres: np.ndarray, radii: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Return which row-sorted candidates overlap none with a higher score, suppressed or not."""
    keep = np.ones(len(radii), np.bool_)
    for i in range(len(radii)):
        for direction in (-1, 1):
            j = i + direction
            while 0 <= j < len(radii) and abs(centres[j, 0] - centres[i, 0]) < 1.2 * radii[i]:
                gap = np.hypot(centres[j, 0] - centres[i, 0], centres[j, 1] - centres[i, 1])
                if gap < 1.2 * radii[i]:
                    keep[j if (scores[i], i) > (scores[j], j) else i] = False
                j += direction
    return keep
