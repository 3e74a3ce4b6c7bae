"""Perimeter and radius measures of a region.

The input is the mask padded by one pixel and flattened, so that each neighbour is at a constant
offset and a single loop covers all rows.
"""

import math

import numpy as np
from numpy import int32, uint8

from cellflow.features.primitives import fill_array, float64, index, leaf_kernel, reduction_kernel

_ROOT_2 = math.sqrt(2)


@leaf_kernel
def mark_edge(padded: np.ndarray, stride: int, edge: np.ndarray) -> None:
    """Mark the pixels that have a 4-neighbour outside the region."""
    fill_array(edge, 0)
    left, centre, right = padded[stride - 1 :], padded[stride:], padded[stride + 1 :]
    below, marks = padded[2 * stride :], edge[stride:]
    for i in range(len(below)):
        marks[i] = centre[i] & ~(padded[i] & left[i] & right[i] & below[i])


@leaf_kernel
def measure_perimeter(edge: np.ndarray, stride: int) -> float:
    """Return the length of the line through the edge pixels' centres (Benkrid and Crookes 2000)."""
    middle, below = edge[stride:], edge[2 * stride :]
    straight = diagonal = bent = int32(0)
    for i in range(len(below) - 2):
        sides = uint8(edge[i + 1] + middle[i] + middle[i + 2] + below[i + 1])
        corners = uint8(edge[i] + edge[i + 2] + below[i] + below[i + 2])
        is_edge = middle[i + 1] != 0
        straight = int32(straight + (is_edge & (uint8(sides - 2) < 2) & (corners < 3)))
        slanted = ((sides == 0) & (corners == 2)) | ((sides == 1) & (corners == 3))
        diagonal = int32(diagonal + (is_edge & slanted))
        bent = int32(bent + (is_edge & (sides == 1) & (uint8(corners - 1) < 2)))
    return straight + diagonal * _ROOT_2 + bent * (1 + _ROOT_2) / 2


@leaf_kernel
def measure_crofton_and_euler(padded: np.ndarray, stride: int) -> tuple[float, float]:
    """Return the four-direction Crofton perimeter and the Euler number."""
    below = padded[stride:]
    straight = diagonal = euler = int32(0)
    for i in range(len(below) - 1):
        a, b, c, d = padded[i], padded[i + 1], below[i], below[i + 1]
        straight = int32(straight + uint8((a ^ b) + (a ^ c)))
        diagonal = int32(diagonal + uint8((a ^ d) + (b ^ c)))
        euler = int32(euler + np.int8((a & ~(b | c | d)) - (b & c & ~d)))
    return math.pi / 8 * (straight + diagonal / _ROOT_2), float64(euler)


@reduction_kernel
def _sum_radii(indices: np.ndarray, stride: int, y: float, x: float) -> tuple[float, float]:
    total = squares = 0.0
    inverse = 1 / stride
    for i in range(len(indices)):
        row = np.floor((indices[i] + 0.5) * inverse)
        square = (row - y) ** 2 + (indices[i] - row * stride - x) ** 2
        total += math.sqrt(square)
        squares += square
    return total, squares


@leaf_kernel
def measure_radii(
    edge: np.ndarray, stride: int, y: float, x: float, indices: np.ndarray
) -> tuple[float, float]:
    """Return the mean and standard deviation of the edge pixels' distances from (y, x)."""
    count = index(0)
    for i in range(len(edge)):
        indices[count] = i
        count += index(edge[i])
    total, squares = _sum_radii(indices[:count], stride, y, x)
    mean = total / count
    return mean, math.sqrt(max(squares / count - mean * mean, 0.0))
