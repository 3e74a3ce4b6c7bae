"""An image pyramid that is addressed in whole-image coordinates.

The level grids are aligned to the whole image, so overlapping tiles give identical samples.
"""

from collections.abc import Iterator

import cv2
import numpy as np
from numpy.typing import ArrayLike

from cellflow.stages import Patch, kernel

_LOG_OFFSET = 4.0
"""Added to each pixel before its logarithm is taken, so that noise near black stays small."""


class Pyramid:
    """A lazily built Gaussian pyramid of a patch, as uint8. Pixel i of level n lies at i * 2**n.

    Parameters
    ----------
    patch : Patch
        The pixels. An image that is not RGB is converted to grey.

    Attributes
    ----------
    origin, shape : ndarray of shape (2,)
        The patch's position in the image, and its size.
    background : float
        The optical density of the empty slide.
    """

    def __init__(self, patch: Patch) -> None:
        pixels = patch.pixels if patch.appearance.rgb else patch.channel("grey")[..., None]
        gain = 255 / patch.appearance.full_scale
        if pixels.dtype != np.uint8:
            pixels = np.rint(pixels * np.float32(gain)).clip(0, 255).astype(np.uint8)
        self.origin, self.shape = np.array(patch.origin, np.int64), np.array(patch.shape)
        self.background = float(
            to_optical_density(
                np.array(max(gain * _colour_to_grey(patch.appearance.background), 0))
            )
        )
        self._levels = [(pixels, self.origin)]
        self._greys: dict[int, np.ndarray] = {}

    def get_level(self, index: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the (y, x, channel) pixels of level `index`, and their origin in that level."""
        while len(self._levels) <= index:
            pixels, origin = self._levels[-1]
            top, left = np.minimum(origin % 2, np.array(pixels.shape[:2]) - 1)
            self._levels.append(
                (np.atleast_3d(cv2.pyrDown(pixels[top:, left:])), (origin + 1) // 2)
            )
        return self._levels[index]

    def get_grey_level(self, index: int) -> np.ndarray:
        if index not in self._greys:
            pixels = self.get_level(index)[0]
            colour = pixels.shape[2] == 3
            self._greys[index] = (
                cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY) if colour else pixels[..., 0]
            )
        return self._greys[index]

    def sample(
        self, centres: np.ndarray, offsets: np.ndarray, spacings_px: ArrayLike, *, grey: bool
    ) -> np.ndarray:
        """Return samples (centre, channel, step, ray), from the level that suits `spacings_px`.

        `offsets` has the shape (centre, 2, step, ray). A first axis of length 1 is broadcast.
        """
        offsets = np.ascontiguousarray(offsets, np.float32)
        channels = 1 if grey else self._levels[0][0].shape[2]
        out = np.empty((len(centres), channels, *offsets.shape[2:]), np.float32)
        for level, indices in _group_by_level(spacings_px, len(centres)):
            pixels, origin = self.get_level(level)
            pixels = np.ascontiguousarray(self.get_grey_level(level)[..., None] if grey else pixels)
            _sample_bilinear(pixels, origin, 0.5**level, centres, offsets, indices, out)
        return out

    def sample_grids(
        self, centres: np.ndarray, offsets: np.ndarray, spacings_px: ArrayLike
    ) -> np.ndarray:
        """Return samples (centre, channel, y, x) on square grids that are parallel to the axes.

        `offsets` is float32 (centre, 2, side): those of the rows, and of the columns.
        """
        side = offsets.shape[2]
        out = np.empty((len(centres), self._levels[0][0].shape[2], side, side), np.float32)
        for level, indices in _group_by_level(spacings_px, len(centres)):
            pixels, origin = self.get_level(level)
            pixels = np.ascontiguousarray(pixels)
            _sample_grids(pixels, origin, 0.5**level, centres, offsets, indices, out)
        return out

    def contains_points(self, points: np.ndarray) -> np.ndarray:
        """Return whether each of the (..., 2) `points` lies inside the patch."""
        return ((points >= self.origin - 0.5) & (points < self.origin + self.shape - 0.5)).all(-1)


def to_optical_density(values: np.ndarray) -> np.ndarray:
    """Convert values in 0..255 to natural-log optical densities, with 0 for white."""
    return np.log(np.float32(255 + _LOG_OFFSET) / (values + np.float32(_LOG_OFFSET)))


def _group_by_level(spacings_px: ArrayLike, count: int) -> Iterator[tuple[int, np.ndarray]]:
    """Yield each level that suits some of `count` sample spacings, and their indices."""
    levels = np.log2(np.maximum(spacings_px, np.ones(count))).astype(np.int64)
    for level in np.flatnonzero(np.bincount(levels)).tolist():
        yield level, np.flatnonzero(levels == level)


def _colour_to_grey(colour: tuple[float, ...]) -> float:
    return float(np.average(colour, weights=(0.299, 0.587, 0.114) if len(colour) == 3 else None))


@kernel(fastmath=True)
def _sample_bilinear(
    pixels: np.ndarray,
    origin: np.ndarray,
    zoom: float,
    centres: np.ndarray,
    offsets: np.ndarray,
    indices: np.ndarray,
    out: np.ndarray,
) -> None:
    """Sample around `centres[indices]` into `out`, replicating the border pixels."""
    height, width, channels = pixels.shape
    flat, count = pixels.ravel(), offsets.shape[2] * offsets.shape[3]
    rows, columns = np.empty((2, count), np.uint32), np.empty((2, count), np.uint32)
    row_weights, column_weights = np.empty(count, np.float32), np.empty(count, np.float32)
    for i in indices:
        down, right = offsets[i % len(offsets), 0].ravel(), offsets[i % len(offsets), 1].ravel()
        _locate_neighbours(
            centres[i, 0], zoom, down, origin[0], height, width * channels, rows, row_weights
        )
        _locate_neighbours(
            centres[i, 1], zoom, right, origin[1], width, channels, columns, column_weights
        )
        for c in range(channels):
            plane, samples = flat[c:], out[i, c].ravel()
            for k in range(count):
                above, below, left, right_column = (
                    rows[0, k],
                    rows[1, k],
                    columns[0, k],
                    columns[1, k],
                )
                a, b = np.float32(plane[above + left]), np.float32(plane[below + left])
                a += column_weights[k] * (np.float32(plane[above + right_column]) - a)
                b += column_weights[k] * (np.float32(plane[below + right_column]) - b)
                samples[k] = a + row_weights[k] * (b - a)


@kernel(fastmath=True)
def _sample_grids(
    pixels: np.ndarray,
    origin: np.ndarray,
    zoom: float,
    centres: np.ndarray,
    offsets: np.ndarray,
    indices: np.ndarray,
    out: np.ndarray,
) -> None:
    """Like `_sample_bilinear`, but each row and column of a grid is located only once."""
    height, width, channels = pixels.shape
    flat, side = pixels.ravel(), offsets.shape[2]
    rows, columns = np.empty((2, side), np.uint32), np.empty((2, side), np.uint32)
    row_weights, column_weights = np.empty(side, np.float32), np.empty(side, np.float32)
    corners = np.empty((4, side), np.uint8)  # gathered first, so that the arithmetic is vectorized
    for i in indices:
        down, right = offsets[i, 0], offsets[i, 1]
        _locate_neighbours(
            centres[i, 0], zoom, down, origin[0], height, width * channels, rows, row_weights
        )
        _locate_neighbours(
            centres[i, 1], zoom, right, origin[1], width, channels, columns, column_weights
        )
        for y in range(side):
            for c in range(channels):
                above, below, weight = (
                    np.uint64(rows[0, y] + c),
                    np.uint64(rows[1, y] + c),
                    row_weights[y],
                )
                for x in range(side):
                    left, right_column = columns[0, x], columns[1, x]
                    corners[0, x], corners[1, x] = flat[above + left], flat[above + right_column]
                    corners[2, x], corners[3, x] = flat[below + left], flat[below + right_column]
                for x in range(side):
                    a, b = np.float32(corners[0, x]), np.float32(corners[2, x])
                    a += column_weights[x] * (np.float32(corners[1, x]) - a)
                    b += column_weights[x] * (np.float32(corners[3, x]) - b)
                    out[i, c, y, x] = a + weight * (b - a)


@kernel
def _locate_neighbours(
    centre: float,
    zoom: float,
    offsets: np.ndarray,
    first: int,
    length: int,
    stride: int,
    indices: np.ndarray,
    fractions: np.ndarray,
) -> None:
    """Write, for one axis, the two pixel offsets around each sample and the second's weight."""
    before, after = indices[0], indices[1]
    for k in range(len(offsets)):
        position = zoom * (centre + offsets[k])
        whole = np.floor(position)
        fractions[k] = position - whole
        before[k] = min(max(whole - first, 0.0), length - 1.0) * stride
        after[k] = min(max(whole - first + 1, 0.0), length - 1.0) * stride
