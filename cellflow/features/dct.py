"""The `dct` extractor: low frequencies of a region's discrete cosine transform."""

import math
from collections.abc import Sequence
from typing import ClassVar

import numpy as np
from pydantic import Field

from cellflow.features.base import ChannelExtractor, Labels
from cellflow.features.primitives import (
    fill_array,
    int64,
    leaf_kernel,
    max_box_size,
    reduction_kernel,
)
from cellflow.features.windows import load_isolated, tighten_masks
from cellflow.stages import Column, Masks, kernel


class Dct(ChannelExtractor):
    """DCT-II amplitudes of the region's bounding box, with outside pixels set to its mean."""

    family: ClassVar[str] = "dct"

    frequencies: int = Field(6, ge=1, le=32)
    """Keep the coefficients whose vertical and horizontal frequencies sum to less than this."""

    def measures(self) -> Sequence[Column]:
        return [
            Column(
                f"y{vertical}_x{horizontal}", f"amplitude at frequency ({vertical}, {horizontal})"
            )
            for vertical in range(self.frequencies)
            for horizontal in range(self.frequencies - vertical)
        ]

    def measure_plane(self, plane: np.ndarray, masks: Masks, full_scale: float) -> np.ndarray:
        masks, count = tighten_masks(masks), self.frequencies
        table = np.empty((len(masks), count * (count + 1) // 2), np.float32)
        _measure_masks(plane, masks.boxes, masks.offsets, masks.pixels, count, table)
        return table


def dct(image: np.ndarray, labels: Labels = None, *, frequencies: int = 6) -> np.ndarray:
    """Measure the low-frequency DCT amplitudes of each label.

    Parameters
    ----------
    image : ndarray of shape (y, x)
        One channel.
    labels : ndarray of shape (y, x) or Masks, optional
        Labels 1 to N, or one boolean mask. The default is the whole image.
    frequencies : int
        See `Dct`.

    Returns
    -------
    float32 ndarray
        A row per label, with the columns of `Dct.measures`.
    """
    return Dct(frequencies=frequencies).measure_array(image, labels)


@leaf_kernel
def _fill_basis(size: int, basis: np.ndarray) -> None:
    """Fill `basis`, normalised by `size`. Frequencies of `size` or more are zero."""
    for i in range(size):
        first = math.cos(math.pi * (i + 0.5) / size)
        previous, current = first, 1.0
        for frequency in range(len(basis)):
            scale = math.sqrt(2) if frequency else 1.0
            basis[frequency, i] = current * scale / size if frequency < size else 0.0
            previous, current = current, 2 * first * current - previous


@reduction_kernel
def _dot_product(values: np.ndarray, weights: np.ndarray) -> float:
    total = 0.0
    for i in range(len(values)):
        total += values[i] * weights[i]
    return total


@kernel
def _measure_masks(
    plane: np.ndarray,
    boxes: np.ndarray,
    offsets: np.ndarray,
    pixels: np.ndarray,
    count: int,
    table: np.ndarray,
) -> None:
    window = np.empty(max_box_size(boxes, 0), np.float32)
    for i in range(len(boxes)):
        height, width = int64(boxes[i, 2]), int64(boxes[i, 3])
        if height == 0:
            fill_array(table[i], np.nan)
            continue
        mean = load_isolated(plane, boxes[i], pixels[offsets[i] :], 0, window)
        vertical, horizontal = np.empty((count, height)), np.empty((count, width))
        by_row = np.empty((count, height))
        _fill_basis(height, vertical)
        _fill_basis(width, horizontal)
        for y in range(height):
            for v in range(count):
                by_row[v, y] = _dot_product(window[y * width : (y + 1) * width], horizontal[v])
        column = 0
        for u in range(count):
            for v in range(count - u):
                table[i, column] = abs(_dot_product(by_row[v], vertical[u]) if column else mean)
                column += 1
