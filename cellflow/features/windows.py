"""Windows: a region's box plus a margin, copied into a flat float32 array.

Filters run on the window instead of the tile, so their rounding is independent of the cell's
position. In a flat array each neighbour is at a constant offset, and one loop covers all rows.
"""

import numpy as np

from cellflow.features.primitives import (
    fill_array,
    float64,
    index,
    int64,
    leaf_kernel,
    write_values,
)
from cellflow.stages import Masks, kernel


def tighten_masks(masks: Masks) -> Masks:
    """Return the same masks with minimal bounding boxes."""
    return Masks(*_tighten_boxes(masks.boxes, masks.offsets, masks.pixels))


@leaf_kernel
def _find_bounds(mask: np.ndarray, height: int, width: int) -> tuple[int, int, int, int]:
    top, left, bottom, right = height, width, 0, 0
    for y in range(height):
        first, last = find_row_ends(mask[y * width :], width)
        if first < width:
            top, left, bottom, right = min(top, y), min(left, first), y + 1, max(right, last + 1)
    return (top, left, bottom - top, right - left) if bottom else (0, 0, 0, 0)


@leaf_kernel
def find_row_ends(row: np.ndarray, width: int) -> tuple[int, int]:
    """Return the first and last non-zero x. The first is `width` for an empty row."""
    first, last = 0, width - 1
    while first < width and not row[index(first)]:
        first += 1
    while last > first and not row[index(last)]:
        last -= 1
    return first, last


@kernel
def _tighten_boxes(
    boxes: np.ndarray, offsets: np.ndarray, pixels: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    tight, tight_pixels = np.empty((len(boxes), 4), np.int32), np.empty(len(pixels), np.uint8)
    offset = 0
    for i in range(len(boxes)):
        mask, stride = pixels[offsets[i] :], int64(boxes[i, 3])
        top, left, height, width = _find_bounds(mask, int64(boxes[i, 2]), stride)
        write_values(tight[i], (boxes[i, 0] + top, boxes[i, 1] + left, height, width))
        copy_rows(mask[top * stride + left :], stride, tight_pixels[offset:], width, height, width)
        offset += height * width
    return tight, tight_pixels[:offset]


@leaf_kernel
def copy_rows(
    source: np.ndarray, stride: int, target: np.ndarray, target_stride: int, rows: int, columns: int
) -> None:
    for y in range(rows):
        row, out = source[y * stride :], target[y * target_stride :]
        for x in range(columns):
            out[x] = row[x]


@leaf_kernel
def _mirror_index(position: int, size: int) -> int:
    if 0 <= position < size:
        return position
    period = max(2 * size - 2, 1)
    return min(position % period, -position % period)


@leaf_kernel
def load_window(
    plane: np.ndarray, box: np.ndarray, margin: int, mirror: bool, window: np.ndarray
) -> None:
    """Copy the box and a margin. Pixels outside the plane are mirrored, or else zero."""
    top, left, stride = box[0] - margin, box[1] - margin, box[3] + 2 * margin
    height, width = plane.shape
    start, stop = max(-left, 0), min(stride, width - left)
    for y in range(box[2] + 2 * margin):
        row, out = plane[_mirror_index(top + y, height)], window[y * stride : (y + 1) * stride]
        if not (mirror or 0 <= top + y < height):
            fill_array(out, 0.0)
            continue
        source, interior = row[left + start :], out[start:stop]
        for x in range(len(interior)):
            interior[x] = source[x]
        for first, last in ((0, start), (stop, stride)):
            for x in range(first, last):
                out[x] = row[_mirror_index(left + x, width)] if mirror else 0


@leaf_kernel
def compute_masked_mean(plane: np.ndarray, box: np.ndarray, mask: np.ndarray) -> float:
    total = 0.0
    for y in range(box[2]):
        row, inside = plane[box[0] + y, box[1] :], mask[y * box[3] :]
        for x in range(box[3]):
            total += float64(row[x]) * inside[x]
    return total / count_pixels(mask[: box[2] * box[3]])


@leaf_kernel
def load_isolated(
    plane: np.ndarray, box: np.ndarray, mask: np.ndarray, margin: int, window: np.ndarray
) -> float:
    """Copy the region minus its mean, with zero outside it, and return the mean."""
    mean, stride = compute_masked_mean(plane, box, mask), box[3] + 2 * margin
    fill_array(window[: (box[2] + 2 * margin) * stride], 0.0)
    for y in range(box[2]):
        row, inside = plane[box[0] + y, box[1] :], mask[y * box[3] :]
        out = window[(y + margin) * stride + margin :]
        for x in range(box[3]):
            out[x] = (row[x] - mean) * inside[x]
    return mean


@leaf_kernel
def count_pixels(mask: np.ndarray) -> int:
    area = 0
    for i in range(len(mask)):
        area += mask[i]
    return area
