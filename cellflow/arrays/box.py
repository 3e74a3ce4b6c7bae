"""Integer rectangles, for tile geometry."""

from typing import NamedTuple, Self

import numpy as np


class Box(NamedTuple):
    """A half-open rectangle: rows `top` to `bottom - 1`, columns `left` to `right - 1`.

    Methods that take `bounds` expect an (n, 4) array with the same four columns.
    """

    top: int
    left: int
    bottom: int
    right: int

    @property
    def shape(self) -> tuple[int, int]:
        return self.bottom - self.top, self.right - self.left

    @property
    def area(self) -> int:
        return max(self.bottom - self.top, 0) * max(self.right - self.left, 0)

    @classmethod
    def from_bounds(cls, bounds: np.ndarray) -> Self:
        """Return the bounding box of all rows of `bounds`."""
        return cls(*bounds[:, :2].min(axis=0).tolist(), *bounds[:, 2:].max(axis=0).tolist())

    def pad(self, width: int) -> Box:
        return Box(self.top - width, self.left - width, self.bottom + width, self.right + width)

    def intersection(self, other: Box) -> Box:
        """Return the overlap with `other`. Its `area` is 0 if the boxes are disjoint."""
        top, left, bottom, right = other
        return Box(max(self[0], top), max(self[1], left), min(self[2], bottom), min(self[3], right))

    def relative_to(self, other: Box) -> Box:
        """Translate to coordinates whose origin is the top left corner of `other`."""
        top, left = other[:2]
        return Box(self.top - top, self.left - left, self.bottom - top, self.right - left)

    def to_slices(self) -> tuple[slice, slice]:
        return slice(self.top, self.bottom), slice(self.left, self.right)

    def split_into_tiles(self, tile_size: int) -> list[Box]:
        """Return disjoint tiles that cover this box, in row-major order."""
        return [
            Box(top, left, min(top + tile_size, self.bottom), min(left + tile_size, self.right))
            for top in range(self.top, self.bottom, tile_size)
            for left in range(self.left, self.right, tile_size)
        ]

    def contains_points(self, points: np.ndarray) -> np.ndarray:
        """Return a boolean for each (row, column) of `points`."""
        y, x = points.T
        return (y >= self.top) & (y < self.bottom) & (x >= self.left) & (x < self.right)

    def intersects(self, bounds: np.ndarray) -> np.ndarray:
        """Return a boolean for each row of `bounds`."""
        top, left, bottom, right = bounds.T
        return (top < self.bottom) & (bottom > self.top) & (left < self.right) & (right > self.left)
