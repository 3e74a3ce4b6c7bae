"""The `haralick` extractor: 13 co-occurrence statistics, averaged over four directions.

A small region's co-occurrence matrix is sparse, so the kernels iterate over pixel pairs instead.
"""

import math
from collections.abc import Sequence
from typing import ClassVar

import numpy as np
from pydantic import Field, field_validator

from cellflow.features.base import ChannelExtractor, Labels
from cellflow.features.primitives import (
    fill_array,
    find_value_range,
    gather_pixels,
    index,
    int64,
    leaf_kernel,
    max_box_size,
)
from cellflow.stages import Column, Masks, kernel

MEASURES = (
    Column("angular_second_moment", "sum of the squared pair probabilities"),
    Column("contrast", "mean squared difference of a pair's levels"),
    Column("correlation", "correlation of a pair's levels"),
    Column("variance", "variance of the levels"),
    Column("inverse_difference_moment", "mean of 1 / (1 + squared difference)"),
    Column("sum_average", "mean of a pair's sum"),
    Column("sum_variance", "variance of a pair's sum"),
    Column("sum_entropy", "entropy of a pair's sum, in bits"),
    Column("entropy", "entropy of the pairs, in bits"),
    Column("difference_variance", "variance of a pair's absolute difference"),
    Column("difference_entropy", "entropy of a pair's absolute difference, in bits"),
    Column("information_correlation_1", "first information measure of correlation"),
    Column("information_correlation_2", "second information measure of correlation"),
)
_COUNT = len(MEASURES)
_N_LOG_N = np.arange(2048) * np.log2(np.maximum(np.arange(2048), 1))
_HOMOGENEITY_WEIGHTS = 1 / (1 + np.arange(256) ** 2)


class Haralick(ChannelExtractor):
    """Co-occurrence texture (Haralick, Shanmugam and Dinstein 1973) within the region."""

    family: ClassVar[str] = "haralick"
    skips_invalid: ClassVar[bool] = True

    levels: int = Field(32, ge=2, le=256)
    """The number of equal-width grey levels."""
    distance_px: int = Field(1, ge=1, le=64)
    """The offset between the two pixels of a pair."""
    limits: tuple[float, float] | None = None
    """The value range that the levels cover. The default is each region's minimum and maximum."""

    @field_validator("limits")
    @classmethod
    def _check_increasing(cls, limits: tuple[float, float] | None) -> tuple[float, float] | None:
        if limits and limits[0] >= limits[1]:
            raise ValueError(f"limits must be (low, high) with low < high, got {limits}")
        return limits

    def measures(self) -> Sequence[Column]:
        return MEASURES

    def measure_plane(self, plane: np.ndarray, masks: Masks, full_scale: float) -> np.ndarray:
        table = np.empty((len(masks), _COUNT), np.float32)
        settings = self.levels, self.distance_px, *(self.limits or (0.0, 0.0))
        _measure_masks(plane, masks.boxes, masks.offsets, masks.pixels, *settings, table)
        return table


def haralick(
    image: np.ndarray,
    labels: Labels = None,
    *,
    levels: int = 32,
    distance_px: int = 1,
    limits: tuple[float, float] | None = None,
) -> np.ndarray:
    """Measure the co-occurrence texture of each label.

    Parameters
    ----------
    image : ndarray of shape (y, x)
        One channel.
    labels : ndarray of shape (y, x) or Masks, optional
        Labels 1 to N, or one boolean mask. The default is the whole image.
    levels, distance_px, limits
        See `Haralick`.

    Returns
    -------
    float32 ndarray
        A row per label, with the columns of `MEASURES`.
    """
    extractor = Haralick(levels=levels, distance_px=distance_px, limits=limits)
    return extractor.measure_array(image, labels)


@leaf_kernel
def _quantize_values(
    values: np.ndarray, low: float, high: float, levels: int, quantized: np.ndarray
) -> None:
    """Write levels that start at 1. Level 0 marks pixels outside the region."""
    span = high - low if high > low else 1.0
    for i in range(len(values)):
        quantized[i] = 1 + np.int32(min(max((values[i] - low) * levels / span, 0.0), levels - 1.0))


@leaf_kernel
def _list_pairs(
    quantized: np.ndarray, indices: np.ndarray, neighbours: np.ndarray, pairs: np.ndarray
) -> int:
    """Encode each pair as (lower level - 1) << 8 | difference, and return the pair count."""
    count = index(0)
    for i in range(len(indices)):
        first, second = int64(quantized[i]), int64(neighbours[indices[i]])
        pairs[count] = ((min(first, second) - 1) << 8) + abs(first - second)
        count += index(second != 0)
    return int64(count)


@leaf_kernel
def _n_log_n(count: int) -> float:
    return _N_LOG_N[count] if count < len(_N_LOG_N) else count * math.log2(count)


@leaf_kernel
def _count_pairs(
    pairs: np.ndarray, levels: int, matrix: np.ndarray, histograms: np.ndarray
) -> None:
    marginal, sums, differences = histograms[0], histograms[1], histograms[2]
    for i in range(len(pairs)):
        low, difference = index(pairs[i] >> 8), index(pairs[i] & 255)
        matrix[difference * index(levels) + low] += 1
        marginal[low] += 1
        marginal[low + difference] += 1
        sums[low + low + difference] += 1
        differences[difference] += 1


@leaf_kernel
def _drain_matrix(pairs: np.ndarray, levels: int, matrix: np.ndarray) -> tuple[float, float]:
    """Return the symmetric matrix's angular second moment and entropy, and reset it to zero."""
    squares = unequal = 0
    logs = 0.0
    for i in range(len(pairs)):
        low, difference = index(pairs[i] >> 8), index(pairs[i] & 255)
        entry = difference * index(levels) + low
        count, matrix[entry] = matrix[entry], 0
        # An off-diagonal count is split between two symmetric entries.
        squares += int64(count) * count << (difference == 0)
        unequal += difference != 0
        logs += _n_log_n(count)
    total = len(pairs)
    return squares / (2.0 * total * total), (_n_log_n(total) - logs + unequal) / total


@leaf_kernel
def _drain_histogram(histogram: np.ndarray, total: int) -> tuple[float, float, float]:
    """Return a histogram's mean, variance and entropy, and reset it to zero."""
    first = second = 0
    logs = 0.0
    for i in range(len(histogram)):
        count, histogram[i] = histogram[i], 0
        first += count * i
        second += count * i * i
        logs += _n_log_n(count)
    mean = first / total
    return mean, max(second / total - mean * mean, 0.0), (_n_log_n(total) - logs) / total


@leaf_kernel
def _add_direction(
    pairs: np.ndarray,
    levels: int,
    matrix: np.ndarray,
    histograms: np.ndarray,
    totals: np.ndarray,
) -> None:
    count = len(pairs)
    _count_pairs(pairs, levels, matrix, histograms)
    homogeneity = 0.0
    for i in range(levels):
        homogeneity += histograms[2, i] * _HOMOGENEITY_WEIGHTS[i]
    second_moment, entropy = _drain_matrix(pairs, levels, matrix)
    _, variance, level_entropy = _drain_histogram(histograms[0, :levels], 2 * count)
    sum_mean, sum_variance, sum_entropy = _drain_histogram(histograms[1, : 2 * levels], count)
    diff_mean, diff_variance, diff_entropy = _drain_histogram(histograms[2, :levels], count)
    contrast = diff_variance + diff_mean * diff_mean
    information = max(2 * level_entropy - entropy, 0.0)
    values = (
        second_moment,
        contrast,
        1 - contrast / (2 * variance) if variance else 1.0,
        variance,
        homogeneity / count,
        sum_mean + 2,
        sum_variance,
        sum_entropy,
        entropy,
        diff_variance,
        diff_entropy,
        -information / level_entropy if variance else 0.0,
        math.sqrt(1 - math.exp(-2 * information)),
    )
    for i in range(_COUNT):
        totals[i] += values[i]


@kernel
def _measure_masks(
    plane: np.ndarray,
    boxes: np.ndarray,
    offsets: np.ndarray,
    pixels: np.ndarray,
    levels: int,
    distance: int,
    low: float,
    high: float,
    table: np.ndarray,
) -> None:
    size = max_box_size(boxes, distance)
    values, index_buffer = np.empty(size, np.float32), np.empty(size, np.uint32)
    quantized, padded = np.empty(size, np.uint16), np.empty(size, np.uint16)
    pairs, totals = np.empty(size, np.uint16), np.empty(_COUNT, np.float64)
    matrix, histograms = np.zeros(levels * levels, np.uint32), np.zeros((3, 2 * levels), np.uint32)
    for i in range(len(boxes)):
        stride = boxes[i, 3] + distance
        count = gather_pixels(plane, boxes[i], pixels[offsets[i] :], stride, values, index_buffer)
        indices = index_buffer[:count]
        limits = (low, high) if high > low or count == 0 else find_value_range(values[:count])
        _quantize_values(values[:count], limits[0], limits[1], levels, quantized)
        fill_array(padded[: (boxes[i, 2] + distance) * stride], 0)
        for j in range(count):
            padded[indices[j]] = quantized[j]
        fill_array(totals, 0.0)
        directions = 0
        for neighbour in (1, stride + 1, stride, stride - 1):
            pair_count = _list_pairs(quantized, indices, padded[neighbour * distance :], pairs)
            if pair_count:
                _add_direction(pairs[:pair_count], levels, matrix, histograms, totals)
                directions += 1
        for j in range(_COUNT):
            table[i, j] = totals[j] / directions
