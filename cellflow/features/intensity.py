"""The `intensity` extractor: the distribution of pixel values in a region."""

import math
from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from cellflow.arrays.channels import to_snake_case
from cellflow.features.background import estimate_background
from cellflow.features.base import ChannelExtractor, Labels
from cellflow.features.primitives import (
    compute_central_moments,
    fill_array,
    find_value_range,
    gather_pixels,
    index,
    int64,
    leaf_kernel,
    max_box_size,
    reduction_kernel,
    write_values,
)
from cellflow.features.sorting import compute_quantile, median_deviation, radix_sort
from cellflow.stages import Column, Masks, Patch, Survey, kernel

_PERCENTS = (5, 10, 25, 50, 75, 90, 95)
MEASURES = (
    Column("integrated", "sum of the values", 2),
    Column("mean", "mean value"),
    Column("std", "population standard deviation"),
    Column("skewness", "third central moment over std cubed"),
    Column("kurtosis", "fourth central moment over std to the fourth, minus 3"),
    Column("min", "lowest value"),
    Column("max", "highest value"),
    Column("edge_mean", "mean of the edge pixels"),
    Column("edge_std", "standard deviation of the edge pixels"),
    Column("mass_displacement", "distance from the centroid to the value-weighted centroid", 1),
    Column("iqr", "75th minus 25th percentile"),
    Column("mad", "median absolute deviation from the median"),
    *(Column("median" if p == 50 else f"p{p:02}", f"{p}th percentile") for p in _PERCENTS),
)
_COUNT = len(MEASURES)
_NON_MARKERS = {"grey", "nuclear", "haematoxylin", "eosin", "density"}


class Intensity(ChannelExtractor):
    """Moments, quantiles and edge statistics of the pixel values, in the image's own units."""

    skips_invalid: ClassVar[bool] = True

    def measures(self) -> Sequence[Column]:
        return MEASURES

    def survey(self, samples: Sequence[Patch]) -> Survey:
        """Estimate the background of each marker, which aggregators receive in `CellTable`."""
        if len(samples[0].appearance.channels) == 1:
            return {}
        backgrounds = {
            to_snake_case(key): list(background)
            for key, name in self.resolve_channels(samples[0]).items()
            if name and key not in _NON_MARKERS
            if (background := estimate_background(samples, name))
        }
        return {"backgrounds": backgrounds} if backgrounds else {}

    def measure_plane(self, plane: np.ndarray, masks: Masks, full_scale: float) -> np.ndarray:
        table = np.empty((len(masks), _COUNT), np.float32)
        _measure_masks(
            plane, masks.boxes, masks.offsets, masks.pixels, plane.dtype.kind == "u", table
        )
        return table


def intensity(image: np.ndarray, labels: Labels = None) -> np.ndarray:
    """Measure the intensity distribution of each label.

    Parameters
    ----------
    image : ndarray of shape (y, x)
        One channel.
    labels : ndarray of shape (y, x) or Masks, optional
        Labels 1 to N, or one boolean mask. The default is the whole image.

    Returns
    -------
    float32 ndarray
        A row per label, with the columns of `MEASURES`.

    Examples
    --------
    >>> intensity(np.array([[1, 2, 6]]))[0, :2].tolist()
    [9.0, 3.0]
    """
    return Intensity().measure_array(image, labels)


@reduction_kernel
def _compute_mass_displacement(
    values: np.ndarray, indices: np.ndarray, stride: int, mean: float
) -> float:
    moment_y = moment_flat = 0.0
    inverse = 1 / stride
    for i in range(len(values)):
        excess = values[i] - mean
        moment_y += excess * np.floor((indices[i] + 0.5) * inverse)
        moment_flat += excess * indices[i]
    right = moment_flat - moment_y * stride
    return (
        math.sqrt(moment_y * moment_y + right * right) / abs(mean * len(values)) if mean else np.nan
    )


@leaf_kernel
def _gather_edge(
    values: np.ndarray, indices: np.ndarray, padded: np.ndarray, stride: int, edge: np.ndarray
) -> int:
    """Write the values of pixels with a 4-neighbour outside the region, and return the count."""
    above, left, inside = padded[1:], padded[stride:], padded[stride + 1 :]
    right, below = padded[stride + 2 :], padded[2 * stride + 1 :]
    fill_array(padded, 0)
    for i in range(len(indices)):
        inside[indices[i]] = 1
    count = index(0)
    for i in range(len(indices)):
        position = indices[i]
        edge[count] = values[i]
        count += index(1 ^ (above[position] & left[position] & right[position] & below[position]))
    return int64(count)


@leaf_kernel
def _write_quantiles(sorted_values: np.ndarray, row: np.ndarray) -> None:
    row[0] = compute_quantile(sorted_values, 0.75) - compute_quantile(sorted_values, 0.25)
    row[1] = median_deviation(sorted_values, compute_quantile(sorted_values, 0.5))
    for i in range(len(_PERCENTS)):
        row[2 + i] = compute_quantile(sorted_values, _PERCENTS[i] / 100)


@kernel
def _measure_masks(
    plane: np.ndarray,
    boxes: np.ndarray,
    offsets: np.ndarray,
    pixels: np.ndarray,
    is_integer: bool,
    table: np.ndarray,
) -> None:
    size = max_box_size(boxes, 1)
    value_buffer, scratch = np.empty(size, np.float32), np.empty(size, np.float32)
    index_buffer, starts = np.empty(size, np.uint32), np.empty(256, np.uint32)
    padded = np.empty(size, np.uint8)
    for i in range(len(boxes)):
        row, stride = table[i], boxes[i, 3] + 2
        count = gather_pixels(
            plane, boxes[i], pixels[offsets[i] :], stride, value_buffer, index_buffer
        )
        if count == 0:
            fill_array(row, np.nan)
            row[0] = 0
            continue
        values, indices = value_buffer[:count], index_buffer[:count]
        mean, variance, third, fourth = compute_central_moments(values)
        std = math.sqrt(variance)
        write_values(
            row, (mean * count, mean, std, third / (variance * std), fourth / variance**2 - 3)
        )
        low, high = find_value_range(values)
        edge = _gather_edge(values, indices, padded[: (boxes[i, 2] + 2) * stride], stride, scratch)
        edge_mean, edge_variance, _, _ = compute_central_moments(scratch[:edge])
        displacement = _compute_mass_displacement(values, indices, stride, mean)
        write_values(row[5:], (low, high, edge_mean, math.sqrt(edge_variance), displacement))
        _write_quantiles(radix_sort(values, scratch, starts, low, high, is_integer), row[10:])
