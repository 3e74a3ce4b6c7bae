"""Segment a single-cell crop. No step needs a pixel size."""

import numpy as np

from cellflow.segment.pap import candidates, polar_grids
from cellflow.segment.pap.blobs import detect_blobs
from cellflow.segment.pap.candidates import Candidates
from cellflow.segment.pap.mlp import load_mlp
from cellflow.segment.pap.polygons import compute_centroids_and_radii
from cellflow.segment.pap.pyramid import Pyramid
from cellflow.segment.pap.refine import refine_cells, refine_nuclei
from cellflow.segment.pap.snake import Edges

MIN_NUCLEUS_SCORE = 0.05
"""A crop whose best nucleus scores below this has no cell."""
_MIN_BLOB_RESPONSE = 0.008
_MIN_SIDE_PX = 8


def crop_outlines(
    pyramid: Pyramid, *, edges: Edges | None = "refined"
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Outline the nucleus and the cell in an image that is cropped to one cell.

    Parameters
    ----------
    pyramid : Pyramid
        The image.
    edges : {"refined", "radiating", "gradient"} or None
        The snakes' edge map. None returns the initial contours.

    Returns
    -------
    list of (ndarray, ndarray)
        The nucleus and cell outlines as (point, 2) rows and columns; empty if there is no cell.
    """
    nucleus, score = find_best_nucleus(pyramid)
    if score < MIN_NUCLEUS_SCORE:
        return []
    for _ in range(2):
        nucleus = polar_grids.sample_nucleus_grids(pyramid, nucleus).find_contours()
    origin = compute_centroids_and_radii(nucleus)[0]
    nucleus = refine_nuclei(pyramid, origin, nucleus, edges)
    cell = polar_grids.sample_crop_grid(
        pyramid, nucleus, polar_grids.sample_crop_grid(pyramid, nucleus).find_contours()
    ).find_contours()
    return [(nucleus[0], refine_cells(pyramid, origin, cell, edges)[0])]


def find_best_nucleus(pyramid: Pyramid) -> tuple[np.ndarray, float]:
    """Return the best coarse outline, as (1, point, 2), and its score, or 0 without candidates."""
    detected = find_crop_candidates(pyramid)
    if not len(detected):
        return detected.outlines, 0.0
    scores = load_mlp("nucleus in crop")(
        candidates.compute_crop_features(detected, shape=pyramid.shape)
    )
    return detected.outlines[[scores.argmax()]], float(scores.max())


def find_crop_candidates(pyramid: Pyramid) -> Candidates:
    if pyramid.shape.min() < _MIN_SIDE_PX:
        return candidates.trace_candidates(pyramid, [])
    side = float(np.sqrt(pyramid.shape.prod()))
    blobs = detect_blobs(pyramid, radii_px=(side / 50, side / 3), min_response=_MIN_BLOB_RESPONSE)
    # A nucleus that fills the frame has too little background to be detected as a blob.
    centre = (pyramid.shape[None] - 1) / 2
    detected = candidates.trace_candidates(
        pyramid, [*blobs, (side / 5, centre), (side / 3, centre)]
    )
    return detected.take(candidates.has_edge_contrast(detected))
