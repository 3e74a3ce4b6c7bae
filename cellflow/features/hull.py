"""Convex hull of the midpoints of a region's pixel edges, as scikit-image defines it.

Coordinates are doubled to keep them integers. Each side is stored as the minimum x of each row,
with x negated for the right side, so that the same functions handle both sides.
"""

import math

import numpy as np

from cellflow.features.primitives import float64, index, leaf_kernel

NO_PIXEL = 1 << 30


@leaf_kernel
def _push_vertex(ys: np.ndarray, xs: np.ndarray, count: int, y: int, x: int) -> int:
    """Append a point to a convex chain, removing points that become concave."""
    while count > 1:
        last, previous = index(count - 1), index(count - 2)
        if (xs[last] - xs[previous]) * (y - ys[previous]) < (x - xs[previous]) * (
            ys[last] - ys[previous]
        ):
            break
        count -= 1
    ys[index(count)], xs[index(count)] = y, x
    return count + 1


@leaf_kernel
def trace_side(ends: np.ndarray, ys: np.ndarray, xs: np.ndarray) -> int:
    """Write one side's vertices from top to bottom, and return their count."""
    last = len(ends) - 1
    count = _push_vertex(ys, xs, 0, -1, 2 * ends[0])
    for y in range(len(ends)):
        end = ends[y]
        if end == NO_PIXEL:
            continue
        above, below = ends[max(y - 1, 0)], ends[min(y + 1, last)]
        # Skip midpoints that a neighbouring row places inside the hull.
        if above > end + 1:
            count = _push_vertex(ys, xs, count, 2 * y - 1, 2 * end)
        if above + below > 2 * end or y == 0 or y == last:
            count = _push_vertex(ys, xs, count, 2 * y, 2 * end - 1)
        if below > end + 1 or y == last:
            count = _push_vertex(ys, xs, count, 2 * y + 1, 2 * end)
    return count


@leaf_kernel
def fill_side(ends: np.ndarray, ys: np.ndarray, xs: np.ndarray) -> int:
    """Extend each row to the last pixel centre inside the hull, and return the sum of `ends`."""
    total = 0
    for i in range(len(ys) - 1):
        rise, run = ys[i + 1] - ys[i], xs[i + 1] - xs[i]
        for y in range((ys[i] + 1) >> 1, (ys[i + 1] + 1) >> 1):
            end = math.ceil((xs[i] * rise + run * (2 * y - ys[i])) / (2 * rise))
            ends[index(y)] = end
            total += end
    return total


@leaf_kernel
def trace_hull(ends: np.ndarray, height: int, ys: np.ndarray, xs: np.ndarray) -> tuple[int, int]:
    """Write the left and then the right side's vertices, and return the end index of each."""
    middle = trace_side(ends[0, :height], ys, xs)
    return middle, middle + trace_side(ends[1, :height], ys[middle:], xs[middle:])


@leaf_kernel
def measure_side(ys: np.ndarray, xs: np.ndarray) -> float:
    length = 0.0
    for i in range(len(ys) - 1):
        length += math.sqrt((ys[i + 1] - ys[i]) ** 2 + (xs[i + 1] - xs[i]) ** 2)
    return length / 2


@leaf_kernel
def compute_min_width(
    ys: np.ndarray, xs: np.ndarray, far_ys: np.ndarray, far_xs: np.ndarray
) -> float:
    """Return the minimum over one side's edges of the distance to the farthest opposite vertex."""
    min_squared = np.inf
    for i in range(len(ys) - 1):
        rise, run = ys[i + 1] - ys[i], xs[i + 1] - xs[i]
        extent = 0
        for j in range(len(far_ys)):
            extent = max(extent, -(far_xs[j] + xs[i]) * rise - (far_ys[j] - ys[i]) * run)
        min_squared = min(min_squared, float64(extent) * extent / (rise * rise + run * run))
    return math.sqrt(min_squared) / 2


@leaf_kernel
def compute_diameter(
    ys: np.ndarray, xs: np.ndarray, far_ys: np.ndarray, far_xs: np.ndarray
) -> float:
    longest = 0
    for i in range(len(ys)):
        for j in range(len(far_ys)):
            longest = max(longest, (ys[i] - far_ys[j]) ** 2 + (xs[i] + far_xs[j]) ** 2)
    return math.sqrt(longest) / 2


@leaf_kernel
def measure_hull(
    ends: np.ndarray, height: int, ys: np.ndarray, xs: np.ndarray
) -> tuple[float, float, float, float]:
    """Return area, perimeter, and minimum and maximum Feret diameter. Overwrites `ends`."""
    middle, stop = trace_hull(ends, height, ys, xs)
    left_y, left_x, right_y, right_x = ys[:middle], xs[:middle], ys[middle:stop], xs[middle:stop]
    caps = -(ends[0, 0] + ends[1, 0] + ends[0, height - 1] + ends[1, height - 1])
    perimeter = measure_side(left_y, left_x) + measure_side(right_y, right_x) + caps
    feret_min = min(
        float64(height),
        compute_min_width(left_y, left_x, right_y, right_x),
        compute_min_width(right_y, right_x, left_y, left_x),
    )
    area = height - fill_side(ends[0], left_y, left_x) - fill_side(ends[1], right_y, right_x)
    # scikit-image measures the diameter on the filled hull, whose own hull is slightly larger.
    middle, stop = trace_hull(ends, height, ys, xs)
    feret_max = compute_diameter(ys[:middle], xs[:middle], ys[middle:stop], xs[middle:stop])
    return float64(area), perimeter, feret_min, feret_max
