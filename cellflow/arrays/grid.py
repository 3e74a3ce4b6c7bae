"""The resampling grid. It is fixed per image, so resampled pixels do not depend on the tiling."""

import math
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Self

import cv2
import numpy as np

from cellflow.arrays.box import Box
from cellflow.arrays.jit import kernel
from cellflow.errors import CellflowError, ImageError

MPP_RANGE = (0.001, 1000.0)
MAX_ENLARGEMENT = 4
_MAX_DOWNSAMPLE = 1000
_INTEGER_SCALE_TOLERANCE = 0.1


def check_mpp(mpp: float | None) -> None:
    low, high = MPP_RANGE
    if mpp is not None and not low <= mpp <= high:
        raise CellflowError(f"mpp must be {low:g} to {high:g} micrometres per pixel, got {mpp:g}")


@dataclass(frozen=True)
class Grid:
    """Maps an image's full-resolution pixels to working pixels.

    `height`, `width` and `mpp` describe the full-resolution image. A working pixel is `scale`
    full-resolution pixels wide.
    """

    height: int
    width: int
    mpp: float | None
    scale: float = 1.0

    @classmethod
    @lru_cache(maxsize=256)  # small images have few distinct sizes
    def from_mpp(
        cls, height: int, width: int, mpp: float | None, working_mpp: float | None
    ) -> Self:
        """Return the grid closest to `working_mpp`, or scale 1 if either pixel size is None."""
        if mpp is None or working_mpp is None:
            return cls(height, width, mpp)
        scale = max(working_mpp / mpp, 1 / MAX_ENLARGEMENT)
        if scale > _MAX_DOWNSAMPLE:
            raise ImageError(
                f"the pixel size of {mpp:g} µm is too fine for the working resolution of "
                f"{working_mpp:g} µm; if the file's metadata is wrong, override it with --mpp"
            )
        # Integer factors are sharper and faster, and scanners vary by the same tolerance.
        integer_scale = float(max(round(scale), 1))
        is_near_integer = abs(scale / integer_scale - 1) <= _INTEGER_SCALE_TOLERANCE
        return cls(height, width, mpp, integer_scale if is_near_integer else scale)

    @cached_property
    def box(self) -> Box:
        """The whole image, in working pixels."""
        return Box(0, 0, math.ceil(self.height / self.scale), math.ceil(self.width / self.scale))

    @property
    def working_mpp(self) -> float | None:
        return None if self.mpp is None else self.mpp * self.scale

    def get_source_box(self, box: Box) -> Box:
        """Return the full-resolution pixels that `resample` needs for the working pixels `box`."""
        if self.scale == 1:
            return box
        margin = 0 if self.scale.is_integer() else 1
        start = (math.floor(edge * self.scale) for edge in box[:2])
        stop = (math.ceil(edge * self.scale) for edge in box[2:])
        return Box(*start, *stop).pad(margin).intersection(Box(0, 0, self.height, self.width))

    def resample(self, pixels: np.ndarray, box: Box) -> np.ndarray:
        """Compute the working pixels of `box` from the `pixels` of `get_source_box(box)`."""
        if self.scale == 1:
            return pixels
        if self.scale.is_integer() and pixels.dtype != np.float32 and pixels.shape[2] in (1, 3):
            return _downsample_by_integer(pixels, int(self.scale), box.shape)
        source = self.get_source_box(box)
        rows = _compute_taps(box.top, box.bottom, self.scale, source.top, source.bottom)
        columns = _compute_taps(box.left, box.right, self.scale, source.left, source.right)
        return _apply_taps(pixels, *rows, *columns, 0.0 if pixels.dtype == np.float32 else 0.5)


def _downsample_by_integer(pixels: np.ndarray, factor: int, shape: tuple[int, int]) -> np.ndarray:
    bottom, right = shape[0] * factor - pixels.shape[0], shape[1] * factor - pixels.shape[1]
    if bottom or right:
        pixels = cv2.copyMakeBorder(pixels, 0, bottom, 0, right, cv2.BORDER_REPLICATE)
    return cv2.resize(pixels, shape[::-1], interpolation=cv2.INTER_AREA).reshape(*shape, -1)


def _compute_taps(
    start: int, stop: int, scale: float, source_start: int, source_stop: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return source indices and weights of a box filter (linear interpolation for scale < 1)."""
    width = max(scale, 1.0)
    low = ((np.arange(start, stop) + 0.5) * scale - width / 2)[:, None]
    indices = np.floor(low).astype(np.int64) + np.arange(math.ceil(width) + 1)
    overlap = np.maximum(np.minimum(indices + 1, low + width) - np.maximum(indices, low), 0)
    indices = np.clip(indices, source_start, source_stop - 1) - source_start
    return indices, (overlap / width).astype(np.float32)


@kernel
def _apply_taps(
    pixels: np.ndarray,
    rows: np.ndarray,
    row_weights: np.ndarray,
    columns: np.ndarray,
    column_weights: np.ndarray,
    rounding: float,
) -> np.ndarray:
    channel_count = pixels.shape[2]
    out = np.empty((len(rows), len(columns), channel_count), pixels.dtype)
    line = np.empty(pixels.shape[1] * channel_count, np.float32)
    for y in range(len(rows)):
        line[:] = 0
        for tap in range(rows.shape[1]):
            source, weight = pixels[rows[y, tap]].ravel(), row_weights[y, tap]
            for i in range(len(line)):
                line[i] += weight * source[i]
        for x in range(len(columns)):
            for c in range(channel_count):
                total = rounding
                for tap in range(columns.shape[1]):
                    total += column_weights[x, tap] * line[columns[x, tap] * channel_count + c]
                out[y, x, c] = total
    return out
