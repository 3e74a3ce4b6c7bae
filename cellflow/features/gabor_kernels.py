"""Kernels that apply a Gabor bank as separable filters.

An isotropic Gaussian times a plane wave separates into a vertical and a horizontal filter, each
with a cosine and a sine component. Their four products give one orientation and its mirror image.
Both passes run down the columns of a flat strip, which is transposed between them.
"""

import numpy as np

from cellflow.features.primitives import (
    compute_central_moments,
    fill_array,
    float32,
    gather_pixels,
    index,
    int64,
    leaf_kernel,
    max_box_size,
    reduction_kernel,
)
from cellflow.features.windows import copy_rows, load_isolated, load_window
from cellflow.stages import kernel

STRIP_ROWS, STRIP_COLUMNS = 32, 256
TAPS_PER_PASS = 4
_STRIP_SIZE = STRIP_ROWS * STRIP_COLUMNS + 16  # not a power of two: avoids cache aliasing
_CHUNK = 1024
_FLOOR = 0.005  # fraction of the region's standard deviation; limits noise gain in flat areas

fma_kernel = kernel(_nrt=False, fastmath={"contract"})


@fma_kernel
def _add_taps(
    source: np.ndarray,
    offset: int,
    stride: int,
    tap: int,
    taps: np.ndarray,
    even: np.ndarray,
    odd: np.ndarray,
) -> None:
    """Accumulate four taps on each side of the centre. Unrolling saves loads and stores."""
    a, b = source[offset + tap * stride :], source[offset + (tap + 1) * stride :]
    c, d = source[offset + (tap + 2) * stride :], source[offset + (tap + 3) * stride :]
    e, f = source[offset - tap * stride :], source[offset - (tap + 1) * stride :]
    g, h = source[offset - (tap + 2) * stride :], source[offset - (tap + 3) * stride :]
    cos0, cos1, cos2, cos3 = taps[0, tap], taps[0, tap + 1], taps[0, tap + 2], taps[0, tap + 3]
    sin0, sin1, sin2, sin3 = taps[1, tap], taps[1, tap + 1], taps[1, tap + 2], taps[1, tap + 3]
    for i in range(len(even)):
        sums = a[i] + e[i], b[i] + f[i], c[i] + g[i], d[i] + h[i]
        differences = a[i] - e[i], b[i] - f[i], c[i] - g[i], d[i] - h[i]
        even[i] = even[i] + cos0 * sums[0] + cos1 * sums[1] + cos2 * sums[2] + cos3 * sums[3]
        odd[i] = (
            odd[i]
            + sin0 * differences[0]
            + sin1 * differences[1]
            + sin2 * differences[2]
            + sin3 * differences[3]
        )


@leaf_kernel
def _filter_columns(
    source: np.ndarray, rows: int, stride: int, radius: int, taps: np.ndarray, out: np.ndarray
) -> None:
    """Apply the cosine and sine taps to a strip that is padded by `radius` rows on each side."""
    for start in range(0, rows * stride, _CHUNK):
        stop, offset = min(start + _CHUNK, rows * stride), start + radius * stride
        even, odd, centre, weight = (
            out[0, start:stop],
            out[1, start:stop],
            source[offset:],
            taps[0, 0],
        )
        for i in range(len(even)):
            even[i], odd[i] = weight * centre[i], 0
        for tap in range(1, radius, TAPS_PER_PASS):
            _add_taps(source, offset, stride, tap, taps, even, odd)


@leaf_kernel
def _transpose_strip(source: np.ndarray, rows: int, columns: int, out: np.ndarray) -> None:
    for x in range(columns):
        for y in range(rows):
            out[index(x * rows + y)] = source[index(y * columns + x)]


@fma_kernel
def _compute_magnitudes(products: np.ndarray, bias: float, sign: float, out: np.ndarray) -> None:
    cos_cos, cos_sin, sin_cos, sin_sin = products[0], products[1], products[2], products[3]
    blurred = products[4]
    for i in range(len(out)):
        real = cos_cos[i] - sign * sin_sin[i] - bias * blurred[i]
        imaginary = cos_sin[i] + sign * sin_cos[i]
        out[i] = np.sqrt(real * real + imaginary * imaginary)


@leaf_kernel
def filter_strip(
    window: np.ndarray,
    stride: int,
    rows: int,
    columns: int,
    radius: int,
    taps: np.ndarray,
    biases: np.ndarray,
    scratch: np.ndarray,
    out: np.ndarray,
) -> None:
    """Write one scale's magnitudes per orientation, transposed. `window` includes the margin.

    The axes of `taps` are: orientation up to 90 degrees, vertical or horizontal, cosine or sine,
    and distance from the centre.
    """
    padded_width, count = columns + 2 * radius, rows * columns
    source, components, transposed, products = scratch[0], scratch[1:3], scratch[3], scratch[4:]
    copy_rows(window, stride, source, padded_width, rows + 2 * radius, padded_width)
    for k in range(len(taps)):
        _filter_columns(source, rows, padded_width, radius, taps[k, 0], components)
        for component in range(2 if k else 1):
            _transpose_strip(components[component], rows, padded_width, transposed)
            _filter_columns(
                transposed, columns, rows, radius, taps[k, 1], products[2 * component :]
            )
        if k == 0:
            # At orientation 0 the wave is constant vertically, so those taps are the Gaussian.
            _filter_columns(transposed, columns, rows, radius, taps[0, 0], products[4:])
            fill_array(products[2, :count], 0.0)
            fill_array(products[3, :count], 0.0)
        _compute_magnitudes(products, biases[k], float32(1), out[k, :count])
        if 0 < 2 * k < len(out):
            _compute_magnitudes(products, biases[k], float32(-1), out[len(out) - k, :count])


@kernel
def allocate_scratch(radius: int) -> np.ndarray:
    return np.empty((10, (STRIP_ROWS + 2 * radius) * (STRIP_COLUMNS + 2 * radius)), np.float32)


@kernel
def filter_image(
    plane: np.ndarray, radii: np.ndarray, taps: np.ndarray, biases: np.ndarray, out: np.ndarray
) -> None:
    """Write the magnitudes to `out`, of shape (scale, orientation, y, x)."""
    (height, width), margin = plane.shape, radii[-1]
    stride = width + 2 * margin
    window = np.empty((height + 2 * margin) * stride, np.float32)
    load_window(plane, np.array([0, 0, height, width], np.int32), margin, True, window)
    scratch = allocate_scratch(margin)
    strip = np.empty((out.shape[1], _STRIP_SIZE), np.float32)
    for top in range(0, height, STRIP_ROWS):
        for left in range(0, width, STRIP_COLUMNS):
            rows, columns = min(STRIP_ROWS, height - top), min(STRIP_COLUMNS, width - left)
            for scale, radius in enumerate(radii):
                corner = window[(top + margin - radius) * stride + left + margin - radius :]
                bank = radius, taps[scale], biases[scale]
                filter_strip(corner, stride, rows, columns, *bank, scratch, strip)
                for k in range(len(strip)):
                    for y in range(rows):
                        for x in range(columns):
                            out[scale, k, top + y, left + x] = strip[k, x * rows + y]


@reduction_kernel
def _add_moments(magnitudes: np.ndarray, inside: np.ndarray, sums: np.ndarray) -> None:
    count = first = second = float32(0)
    for i in range(len(inside)):
        value = magnitudes[i] * inside[i]
        count, first, second = count + inside[i], first + value, second + value * value
    sums[0], sums[1], sums[2] = sums[0] + count, sums[1] + first, sums[2] + second


@leaf_kernel
def _transpose_mask(
    mask: np.ndarray, stride: int, rows: int, columns: int, inside: np.ndarray
) -> int:
    """Transpose a strip's mask to match its magnitudes, and return its area."""
    area = 0
    for x in range(columns):
        for y in range(rows):
            inside[index(x * rows + y)] = mask[index(y * stride + x)]
            area += mask[index(y * stride + x)]
    return area


@leaf_kernel
def _add_to_blocks(
    strip: np.ndarray, inside: np.ndarray, rows: int, left: int, width: int, sums: np.ndarray
) -> None:
    """Add a strip that starts at column `left` of the box to one row of blocks."""
    for block in range(len(sums)):
        start = max(block * width // len(sums) - left, 0) * rows
        stop = min(((block + 1) * width // len(sums) - left) * rows, len(inside))
        if start < stop:
            for k in range(len(strip)):
                _add_moments(strip[k, start:stop], inside[start:stop], sums[block, k])


@leaf_kernel
def _normalize_magnitudes(strip: np.ndarray, floor: float, level: np.ndarray) -> None:
    """Divide each magnitude by its pixel's mean over orientations, to remove illumination."""
    fill_array(level, 0.0)
    for k in range(len(strip)):
        for i in range(len(level)):
            level[i] += strip[k, i]
    count, regularizer = float32(len(strip)), float32(floor * len(strip))
    for i in range(len(level)):
        level[i] = count / (level[i] + regularizer) if level[i] > 1e-30 else 0
    for k in range(len(strip)):
        for i in range(len(level)):
            strip[k, i] *= level[i]


@kernel
def _compute_region_std(plane: np.ndarray, box: np.ndarray, mask: np.ndarray) -> float:
    values, indices = np.empty(box[2] * box[3], np.float32), np.empty(box[2] * box[3], np.uint32)
    count = gather_pixels(plane, box, mask, 0, values, indices)
    return np.sqrt(compute_central_moments(values[:count])[1])


@leaf_kernel
def _subtract_constant(window: np.ndarray, value: float) -> None:
    for i in range(len(window)):
        window[i] -= value


@kernel
def sum_blocks(
    plane: np.ndarray,
    boxes: np.ndarray,
    offsets: np.ndarray,
    pixels: np.ndarray,
    isolate: bool,
    radii: np.ndarray,
    taps: np.ndarray,
    biases: np.ndarray,
    sums: np.ndarray,
) -> None:
    """Add each block's area, magnitudes and squared magnitudes to `sums`. Boxes must be tight.

    `sums` has shape (cell, block row, scale, block column, orientation, 3). With `isolate`, pixels
    outside the region are zeroed. Otherwise they are filtered too, and the magnitudes are
    normalised.
    """
    margin, blocks = radii[-1], sums.shape[1]
    windows = np.empty(max_box_size(boxes, margin), np.float32)
    scratch = allocate_scratch(margin)
    strip = np.empty((sums.shape[4], _STRIP_SIZE), np.float32)
    weights = np.empty(_STRIP_SIZE, np.float32)
    for i in range(len(boxes)):
        mask, height, width = pixels[offsets[i] :], int64(boxes[i, 2]), int64(boxes[i, 3])
        if height == 0:
            continue
        stride = width + 2 * margin
        window = windows[: (height + 2 * margin) * stride]
        floor = 0.0 if isolate else _FLOOR * _compute_region_std(plane, boxes[i], mask)
        if isolate:
            load_isolated(plane, boxes[i], mask, margin, window)
        else:
            load_window(plane, boxes[i], margin, True, window)
            _subtract_constant(
                window, window[margin * stride + margin]
            )  # flat regions give exactly 0
        for block in range(blocks):
            bottom = (block + 1) * height // blocks
            for top in range(block * height // blocks, bottom, STRIP_ROWS):
                for left in range(0, width, STRIP_COLUMNS):
                    rows, columns = min(STRIP_ROWS, bottom - top), min(STRIP_COLUMNS, width - left)
                    inside = weights[: rows * columns]
                    if not _transpose_mask(
                        mask[top * width + left :], width, rows, columns, inside
                    ):
                        continue
                    for scale, radius in enumerate(radii):
                        corner = window[(top + margin - radius) * stride + left + margin - radius :]
                        bank = radius, taps[scale], biases[scale]
                        filter_strip(corner, stride, rows, columns, *bank, scratch, strip)
                        if not isolate:
                            _normalize_magnitudes(strip, floor, scratch[0, : len(inside)])
                        _add_to_blocks(strip, inside, rows, left, width, sums[i, block, scale])
