"""Building blocks of the feature kernels: decorators, casts, gathering and sums."""

from typing import Any

import numpy as np

from cellflow.stages import Masks, kernel

leaf_kernel = kernel(_nrt=False)
"""Decorator for a kernel that allocates nothing, compiled without reference counting."""

reduction_kernel = kernel(_nrt=False, fastmath={"reassoc"})
"""A `leaf_kernel` that may reorder additions. The order depends only on the term count."""

# In a kernel these casts return plain scalars, which NumPy's type stubs do not express.
int64: Any = np.int64
float32: Any = np.float32
float64: Any = np.float64
index: Any = np.uint64  # numba omits the wraparound check for unsigned indices


@leaf_kernel
def fill_array(array: np.ndarray, value: float) -> None:
    for i in range(len(array)):
        array[i] = value


@leaf_kernel
def write_values(row: np.ndarray, values: tuple[float, ...]) -> None:
    for i in range(len(values)):
        row[i] = values[i]


@leaf_kernel
def max_box_size(boxes: np.ndarray, margin: int) -> int:
    """Return the largest box's pixel count, with `margin` added on each side."""
    largest = 0
    for i in range(len(boxes)):
        largest = max(largest, (boxes[i, 2] + 2 * margin) * (boxes[i, 3] + 2 * margin))
    return largest


@leaf_kernel
def gather_pixels(
    plane: np.ndarray,
    box: np.ndarray,
    mask: np.ndarray,
    stride: int,
    values: np.ndarray,
    indices: np.ndarray,
) -> int:
    """Write the masked values and their indices y * stride + x in the box, and return the count."""
    count = index(0)
    width = box[3]
    for y in range(box[2]):
        row, inside = plane[box[0] + y, box[1] :], mask[y * width :]
        for x in range(width):
            # Write unconditionally and advance conditionally, to avoid branch mispredictions.
            values[count], indices[count] = row[x], y * stride + x
            count += index(inside[x])
    return int64(count)


@kernel(_nrt=False, fastmath=True)
def find_value_range(values: np.ndarray) -> tuple[float, float]:
    lowest = highest = values[0]
    for i in range(len(values)):
        lowest, highest = min(lowest, values[i]), max(highest, values[i])
    return float64(lowest), float64(highest)


@reduction_kernel
def compute_central_moments(values: np.ndarray) -> tuple[float, float, float, float]:
    """Return the mean and the second, third and fourth central moments."""
    count, first = len(values), float64(values[0])
    total = second = third = fourth = 0.0
    for i in range(count):
        total += float64(values[i]) - first
    mean = first + total / count
    for i in range(count):
        deviation = values[i] - mean
        square = deviation * deviation
        second += square
        third += square * deviation
        fourth += square * square
    return mean, second / count, third / count, fourth / count


def sum_regions(plane: np.ndarray, masks: Masks, threshold: float = 0.0) -> np.ndarray:
    """Return three rows: each mask's area, sum of values, and count of values >= `threshold`."""
    return _sum_regions(plane, masks.boxes, masks.offsets, masks.pixels, threshold)


def safe_divide(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """Divide, with NaN and no warning where `denominator` is zero."""
    return numerator / np.where(denominator, denominator, np.nan)


@kernel
def _sum_regions(
    plane: np.ndarray, boxes: np.ndarray, offsets: np.ndarray, pixels: np.ndarray, threshold: float
) -> np.ndarray:
    size = max_box_size(boxes, 0)
    values, indices = np.empty(size, np.float32), np.empty(size, np.uint32)
    sums = np.empty((3, len(boxes)))
    for i in range(len(boxes)):
        area = gather_pixels(plane, boxes[i], pixels[offsets[i] :], 0, values, indices)
        total, count_above = 0.0, 0
        for j in range(area):
            total += values[j]
            count_above += values[j] >= threshold
        sums[0, i], sums[1, i], sums[2, i] = area, total, count_above
    return sums
