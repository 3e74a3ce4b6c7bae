"""Whole-cell masks by expansion of nuclei."""

import math

import numpy as np
from pydantic import Field

from cellflow.stages import CELL, NUCLEUS, Cells, ImageError, Segmenter, kernel

MAX_EXPANSION_PX = 250


class ExpandingSegmenter(Segmenter):
    """A nucleus segmenter that can expand each nucleus into a cell."""

    expand_um: float = Field(0, ge=0, le=50)
    """Distance by which each nucleus is expanded to form its cell. Needs a pixel size."""
    expand_px: float = Field(0, ge=0, le=MAX_EXPANSION_PX)
    """The distance in working pixels. If both are set, used for images with no pixel size."""

    def regions(self) -> tuple[str, ...]:
        return (NUCLEUS, CELL) if self.expand_um or self.expand_px else (NUCLEUS,)

    def expansion_px(self, mpp: float | None) -> float:
        distance_px = resolve_length_px("expand", self.expand_um, self.expand_px, mpp)
        if distance_px > MAX_EXPANSION_PX:
            raise ImageError(
                f"expand_um is {distance_px:.0f} pixels here, and the limit is "
                f"{MAX_EXPANSION_PX}; lower it, or check the pixel size"
            )
        return distance_px

    def expansion_halo_px(self, mpp: float | None) -> int:
        """Return the halo that includes every nucleus competing for a cell's pixels."""
        return math.ceil(2 * self.expansion_px(mpp))

    def cells_around(self, nuclei: np.ndarray, mpp: float | None) -> Cells:
        """Convert a label image of nuclei to cells, expanded if so configured."""
        if CELL not in self.regions():
            return Cells.from_labels(nucleus=nuclei)
        cells = expand_labels(nuclei, distance_px=self.expansion_px(mpp))
        return Cells.from_labels(nucleus=nuclei, cell=cells)


def resolve_length_px(name: str, um: float | None, px: float | None, mpp: float | None) -> float:
    """Return the parameter pair `name`_um and `name`_px in pixels, or 0 if neither is set."""
    if um and mpp:
        return um / mpp
    if um and not px:
        raise ImageError(f"{name}_um needs a pixel size; give --mpp, or set {name}_px")
    return px or 0


def expand_labels(labels: np.ndarray, *, distance_px: float) -> np.ndarray:
    """Assign each background pixel within `distance_px` of an object the nearest label.

    Ties are broken by direction, so the result is independent of label order and position.

    Parameters
    ----------
    labels : ndarray of shape (y, x)
        Integer labels, with 0 as background.
    distance_px : float
        Euclidean distance, from 0 to 250.

    Returns
    -------
    int32 ndarray of shape (y, x)

    Examples
    --------
    >>> expand_labels(np.array([[0, 0, 1, 0, 0, 2]]), distance_px=1).tolist()
    [[0, 1, 1, 1, 2, 2]]
    """
    if not 0 <= distance_px <= MAX_EXPANSION_PX:
        raise ValueError(f"distance_px must be from 0 to {MAX_EXPANSION_PX}, got {distance_px}")
    nearest = np.array(labels, np.int32, order="C")
    distances = np.where(nearest, np.uint8(0), np.uint8(int(distance_px) + 1))
    _propagate_columns(nearest, distances)
    _propagate_rows(nearest, distances, int(distance_px), int(distance_px**2))
    return nearest


@kernel
def _propagate_columns(nearest: np.ndarray, distances: np.ndarray) -> None:
    for y in range(1, len(distances)):
        _relax_row(nearest[y], distances[y], nearest[y - 1], distances[y - 1])
    for y in range(len(distances) - 2, -1, -1):
        _relax_row(nearest[y], distances[y], nearest[y + 1], distances[y + 1])


@kernel
def _relax_row(
    labels: np.ndarray, distances: np.ndarray, next_labels: np.ndarray, next_distances: np.ndarray
) -> None:
    for x in range(len(distances)):
        if next_distances[x] + 1 < distances[x]:
            labels[x], distances[x] = next_labels[x], next_distances[x] + 1


@kernel
def _propagate_rows(
    nearest: np.ndarray, distances: np.ndarray, radius: int, max_squared: int
) -> None:
    width = distances.shape[1]
    best = np.empty(width, np.int32)
    for y in range(len(distances)):
        labels = nearest[y].copy()
        best[:] = max_squared + 1
        nearest[y] = 0
        for shift in range(-min(radius, width), min(radius, width) + 1):
            start, other = max(0, -shift), max(0, shift)
            out, min_squared = nearest[y, start:], best[start:]
            candidates, distance = labels[other:], distances[y, other:]
            for x in range(width - abs(shift)):
                squared = np.int32(distance[x] * distance[x] + shift * shift)
                if squared < min_squared[x]:
                    min_squared[x], out[x] = squared, candidates[x]
