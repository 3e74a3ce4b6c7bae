"""Order statistics of a region's values in linear time."""

import numpy as np

from cellflow.features.primitives import fill_array, float32, float64, index, int64, leaf_kernel
from cellflow.stages import kernel


@leaf_kernel
def _compute_sort_key(value: float, is_integer: bool) -> int:
    """Return an integer with the same order as the float32, in few bytes if `is_integer`."""
    if is_integer:
        return int64(value)
    bits = int64(float32(value + float32(0)).view(np.int32))  # adding 0 maps -0 to 0
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@kernel
def radix_sort(
    values: np.ndarray,
    scratch: np.ndarray,
    starts: np.ndarray,
    low: float,
    high: float,
    is_integer: bool,
) -> np.ndarray:
    """Return the sorted values, in either `values` or `scratch`. `starts` holds 256 counts."""
    base = _compute_sort_key(float32(low), is_integer)
    span = _compute_sort_key(float32(high), is_integer) - base
    shift = 0
    while span >> shift:
        digits = starts[: min(span >> shift, 255) + 1]
        fill_array(digits, 0)
        for i in range(len(values)):
            digits[index((_compute_sort_key(values[i], is_integer) - base) >> shift & 255)] += 1
        total = 0
        for i in range(len(digits)):
            digits[i], total = total, total + digits[i]
        for i in range(len(values)):
            digit = index((_compute_sort_key(values[i], is_integer) - base) >> shift & 255)
            scratch[index(digits[digit])] = values[i]
            digits[digit] += 1
        values, scratch = scratch[: len(values)], values
        shift += 8
    return values


@leaf_kernel
def compute_quantile(sorted_values: np.ndarray, fraction: float) -> float:
    """Return a quantile with NumPy's default linear interpolation."""
    rank = fraction * (len(sorted_values) - 1)
    below = int(rank)
    low, high = float64(sorted_values[below]), sorted_values[min(below + 1, len(sorted_values) - 1)]
    return low + (high - low) * (rank - below)


@leaf_kernel
def _select_deviation(sorted_values: np.ndarray, centre: float, rank: int) -> float:
    # The rank + 1 values nearest to `centre` are contiguous: bisect for the first of them.
    first, last = 0, len(sorted_values) - rank - 1
    while first < last:
        middle = (first + last) >> 1
        later = (
            centre - sorted_values[index(middle)] > sorted_values[index(middle + rank + 1)] - centre
        )
        first, last = (middle + 1 if later else first), (last if later else middle)
    return max(centre - sorted_values[first], sorted_values[first + rank] - centre)


@leaf_kernel
def median_deviation(sorted_values: np.ndarray, median: float) -> float:
    lower = _select_deviation(sorted_values, median, (len(sorted_values) - 1) // 2)
    return (lower + _select_deviation(sorted_values, median, len(sorted_values) // 2)) / 2
