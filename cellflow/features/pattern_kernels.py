"""The kernel shared by all local pattern extractors.

Each pixel is compared with the points of a ring around it. A comparison (a, b, threshold) maps each
difference d to the bit max(a * d, b * d) >= threshold, and so the ring to the code of one binary
plane. Codes are counted in rotation-invariant classes.
"""

import math

import numpy as np
from numpy import uint32

from cellflow.features.primitives import (
    fill_array,
    find_value_range,
    float32,
    float64,
    int64,
    leaf_kernel,
    max_box_size,
    reduction_kernel,
)
from cellflow.features.windows import copy_rows, count_pixels, load_window
from cellflow.stages import kernel

# Threshold rules: fixed (two roundings), quantiles of the differences, mean absolute difference.
SCIKIT_IMAGE, FIXED, QUANTILES, COMPLETED = range(4)

type Scratch = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]

_CHUNK = 1024  # pixels per iteration, so that their codes stay in the CPU cache
_MAX_CLASSES = 36
_RANGE = 2**14
# Differences from 1 to _RANGE are binned by float32 exponent and five mantissa bits.
_DROPPED_BITS, _BIN_OF_ONE, _HALF_BINS = 18, 127 << 5, (14 << 5) + 2


@leaf_kernel
def _rescale_window(window: np.ndarray) -> None:
    """Rescale to integers from 0 to `_RANGE`, on which the later arithmetic is exact.

    A change of brightness or contrast then causes no rounding error that could break a tie.
    """
    low, high = find_value_range(window)
    scale = _RANGE / (high - low) if high > low else 0.0
    for i in range(len(window)):
        window[i] = np.floor((window[i] - low) * scale + 0.5)


@leaf_kernel
def _write_coordinates(
    start: int, count: int, stride: int, corner: tuple[int, int], coordinates: np.ndarray
) -> None:
    """Write the row and column of each pixel of a chunk, given those of the window's corner."""
    for y in range(start // stride, (start + count - 1) // stride + 1):
        first, stop = max(y * stride - start, 0), (y + 1) * stride - start
        ys, xs = coordinates[0, first:stop], coordinates[1, first:stop]
        row, column = float64(corner[0] + y), np.int32(corner[1] + start + first - y * stride)
        for i in range(len(ys)):
            ys[i], xs[i] = row, np.int32(column + i)


@leaf_kernel
def _compute_differences(
    window: np.ndarray,
    start: int,
    stride: int,
    point: np.ndarray,
    coordinates: np.ndarray,
    out: np.ndarray,
) -> None:
    """Write one ring point's interpolated value minus the centre's, for each pixel of a chunk.

    The weights are computed from absolute coordinates to reproduce scikit-image's rounding.
    """
    down, right = point[0], point[1]
    up, left = np.floor(down), np.floor(right)
    above, below = start + int(up) * stride, start + math.ceil(down) * stride
    top_left, top_right = window[above + int(left) :], window[above + math.ceil(right) :]
    bottom_left, bottom_right = window[below + int(left) :], window[below + math.ceil(right) :]
    centre, ys, xs = window[start:], coordinates[0], coordinates[1]
    if down == up and right == left:
        for i in range(len(out)):
            out[i] = float64(top_left[i]) - centre[i]
        return
    for i in range(len(out)):
        dy, dx = (ys[i] + down) - (ys[i] + up), (xs[i] + right) - (xs[i] + left)
        top = (1 - dx) * top_left[i] + dx * top_right[i]
        low = (1 - dx) * bottom_left[i] + dx * bottom_right[i]
        out[i] = ((1 - dy) * top + dy * low) - centre[i]


@leaf_kernel
def _set_bit(differences: np.ndarray, comparison: np.ndarray, bit: int, codes: np.ndarray) -> None:
    a, b, threshold, flag = comparison[0], comparison[1], comparison[2], uint32(1 << bit)
    for i in range(len(differences)):
        passed = (a * differences[i] >= threshold) | (b * differences[i] >= threshold)
        codes[i] |= flag if passed else uint32(0)


@leaf_kernel
def _classify_uniform(codes: np.ndarray, points: int) -> None:
    """Replace each code by its count of ones, or by points + 1 if they are not contiguous."""
    for i in range(len(codes)):
        code = codes[i]
        arcs = uint32(code & ~uint32((code << 1) | (code >> (points - 1))))
        ones = uint32(code - ((code >> 1) & 0x55555555))
        ones = uint32((ones & 0x33333333) + ((ones >> 2) & 0x33333333))
        ones = uint32(uint32(((ones + (ones >> 4)) & 0x0F0F0F0F) * 0x01010101) >> 24)
        codes[i] = uint32(points + 1) if uint32(arcs & uint32(arcs - 1)) else ones


@leaf_kernel
def _classify_by_table(codes: np.ndarray, classes: np.ndarray) -> None:
    for i in range(len(codes)):
        codes[i] = classes[codes[i]]


@leaf_kernel
def _encode_chunk(
    window: np.ndarray,
    start: int,
    stride: int,
    ring: np.ndarray,
    comparisons: np.ndarray,
    coordinates: np.ndarray,
    differences: np.ndarray,
    codes: np.ndarray,
) -> None:
    """Write the code of each pixel of a chunk in each binary plane."""
    for plane in range(len(comparisons)):
        fill_array(codes[plane, : len(differences)], 0)
    for point in range(len(ring)):
        _compute_differences(window, start, stride, ring[point], coordinates, differences)
        for plane in range(len(comparisons)):
            _set_bit(differences, comparisons[plane], point, codes[plane])


@leaf_kernel
def _count_differences(
    differences: np.ndarray, groups: np.ndarray, bins: np.ndarray, histogram: np.ndarray
) -> None:
    for i in range(len(differences)):
        bits = float32(abs(differences[i])).view(np.int32)
        size = max((bits >> _DROPPED_BITS) - _BIN_OF_ONE + 1, 0)
        bins[i] = _HALF_BINS + (size if differences[i] > 0 else -size)
    for i in range(len(differences)):
        histogram[bins[i]] += groups[i]


@leaf_kernel
def _get_bin_start(bin_index: int) -> float:
    """Return a threshold that separates this bin's differences from those of all lower bins."""
    size = bin_index - _HALF_BINS
    edge = (size - 1 if size > 0 else -size) + _BIN_OF_ONE
    value = float64(np.int32(edge << _DROPPED_BITS).view(np.float32))
    return value if size > 0 else 2.0**-20 - value


@leaf_kernel
def _set_quantile_thresholds(histogram: np.ndarray, comparisons: np.ndarray) -> None:
    """Set each threshold to the start of the bin that contains its quantile."""
    total = below = bin_index = 0
    for i in range(len(histogram)):
        total += histogram[i]
    for plane in range(len(comparisons)):
        while (below + histogram[bin_index]) * (len(comparisons) + 1) <= total * (plane + 1):
            below += histogram[bin_index]
            bin_index += 1
        comparisons[plane, 2] = _get_bin_start(bin_index)


@reduction_kernel
def _sum_magnitudes(differences: np.ndarray, groups: np.ndarray) -> float:
    total = 0.0
    for i in range(len(differences)):
        total += abs(differences[i]) if groups[i] else 0.0
    return total


@leaf_kernel
def _mark_bright(window: np.ndarray, groups: np.ndarray, area: int) -> None:
    """Assign group 2 to the pixels at or above the region's mean."""
    total = 0.0
    for i in range(len(groups)):
        total += float64(window[i]) * groups[i]
    for i in range(len(groups)):
        groups[i] <<= float64(window[i]) * area >= total


@leaf_kernel
def _accumulate_differences(
    window: np.ndarray,
    groups: np.ndarray,
    first: int,
    stride: int,
    ring: np.ndarray,
    rule: int,
    scratch: Scratch,
) -> float:
    """Add a ring's differences to the histogram, or for `COMPLETED` return their absolute sum."""
    coordinates, chunk, codes, histogram = scratch
    total = 0.0
    for start in range(first, len(groups), _CHUNK):
        differences = chunk[: len(groups) - start]
        for point in range(len(ring)):
            _compute_differences(window, start, stride, ring[point], coordinates, differences)
            if rule == COMPLETED:
                total += _sum_magnitudes(differences, groups[start:])
            else:
                _count_differences(differences, groups[start:], codes[0], histogram)
    return total


@leaf_kernel
def _count_ring(
    window: np.ndarray,
    groups: np.ndarray,
    first: int,
    stride: int,
    corner: tuple[int, int],
    ring: np.ndarray,
    comparisons: np.ndarray,
    rule: int,
    lookup: np.ndarray,
    scratch: Scratch,
    counts: np.ndarray,
) -> None:
    coordinates, chunk, codes, _ = scratch
    for start in range(first, len(groups), _CHUNK):
        differences, chunk_groups = chunk[: len(groups) - start], groups[start:]
        if rule == SCIKIT_IMAGE:
            _write_coordinates(start, len(differences), stride, corner, coordinates)
        _encode_chunk(window, start, stride, ring, comparisons, coordinates, differences, codes)
        for plane in range(len(comparisons)):
            classes, histogram = codes[plane, : len(differences)], counts[plane]
            if len(lookup):
                _classify_by_table(classes, lookup)
            else:
                _classify_uniform(classes, len(ring))
            for i in range(len(classes)):
                histogram[chunk_groups[i], classes[i]] += 1


@leaf_kernel
def _write_fractions(
    counts: np.ndarray, classes: int, area: int, rule: int, row: np.ndarray
) -> int:
    """Write one ring's counts as fractions, reset them, and return the number of columns."""
    for plane in range(len(counts)):
        for class_index in range(classes):
            dark, bright = counts[plane, 1, class_index], counts[plane, 2, class_index]
            counts[plane, 1, class_index] = counts[plane, 2, class_index] = 0
            if rule == COMPLETED and plane == 1:
                row[classes + class_index], row[2 * classes + class_index] = (
                    dark / area,
                    bright / area,
                )
            else:
                row[plane * classes + class_index] = (dark + bright) / area
    return classes * (len(counts) + (rule == COMPLETED))


@kernel
def count_patterns(
    plane: np.ndarray,
    boxes: np.ndarray,
    offsets: np.ndarray,
    pixels: np.ndarray,
    rings: np.ndarray,
    points: np.ndarray,
    margin: int,
    comparisons: np.ndarray,
    rule: int,
    lookup: np.ndarray,
    table: np.ndarray,
) -> None:
    """Fill each row of `table` with fractions by ring, plane and class. Boxes must be tight.

    `lookup` maps codes to classes, and is empty for the uniform classes. A pixel's group is 0
    outside the region and 1 inside, or 2 if it is bright and `rule` is `COMPLETED`.
    """
    size = max_box_size(boxes, margin)
    windows, group_buffer = np.empty(size, np.float32), np.empty(size, np.uint8)
    histogram = np.empty(2 * _HALF_BINS + 1, np.int64)
    codes = np.empty((len(comparisons), _CHUNK), np.uint32)
    scratch = np.zeros((2, _CHUNK), np.float64), np.empty(_CHUNK, np.float64), codes, histogram
    counts = np.zeros((len(comparisons), 3, _MAX_CLASSES), np.int64)
    for i in range(len(boxes)):
        box, mask = boxes[i], pixels[offsets[i] : offsets[i + 1]]
        height, width = int64(box[2]), int64(box[3])
        if height == 0:
            fill_array(table[i], np.nan)
            continue
        stride = width + 2 * margin
        first = margin * stride + margin
        window = windows[: (height + 2 * margin) * stride]
        groups = group_buffer[: first + (height - 1) * stride + width]
        load_window(plane, box, margin, rule != SCIKIT_IMAGE, window)
        fill_array(groups, 0)
        copy_rows(mask, width, groups[first:], stride, height, width)
        view, area, column = (window, groups, first, stride), count_pixels(mask), 0
        if rule == QUANTILES:
            _rescale_window(window)
        elif rule == COMPLETED:
            _mark_bright(window, groups, area)
        corner = min(box[0] - margin, 0), min(box[1] - margin, 0)
        for r in range(len(points)):
            ring = rings[r, : points[r]]
            if rule == QUANTILES:
                fill_array(histogram, 0)
                _accumulate_differences(*view, ring, rule, scratch)
                _set_quantile_thresholds(histogram, comparisons)
            elif rule == COMPLETED:
                comparisons[1, 2] = _accumulate_differences(*view, ring, rule, scratch) / (
                    area * len(ring)
                )
            _count_ring(*view, corner, ring, comparisons, rule, lookup, scratch, counts)
            classes = lookup[-1] + 1 if len(lookup) else len(ring) + 2
            column += _write_fractions(counts, classes, area, rule, table[i, column:])
