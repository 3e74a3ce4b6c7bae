"""Compiled loops over the `boxes` and `pixels` arrays of `Masks`."""

import numpy as np

from cellflow.arrays.jit import kernel


@kernel
def compute_offsets(boxes: np.ndarray) -> np.ndarray:
    offsets = np.zeros(len(boxes) + 1, np.int64)
    for i in range(len(boxes)):
        offsets[i + 1] = offsets[i] + np.int64(boxes[i, 2]) * boxes[i, 3]
    return offsets


@kernel
def find_run_boxes(runs: np.ndarray, count: int) -> np.ndarray:
    """Return the boxes of labels 1 to `count`, given the result of `encode_runs`."""
    boxes = np.zeros((count, 4), np.int32)
    for box in boxes:
        box[0] = box[1] = 2**31 - 1  # with np.iinfo, loading the kernel would import SciPy
    for i in range(len(runs)):
        if 0 < runs[i, 3] <= count:
            k = np.uint32(runs[i, 3] - 1)
            boxes[k, 0], boxes[k, 1] = min(boxes[k, 0], runs[i, 0]), min(boxes[k, 1], runs[i, 1])
            boxes[k, 2], boxes[k, 3] = runs[i, 0] + 1, max(boxes[k, 3], runs[i, 2])
    for box in boxes:
        for axis in range(2):
            box[axis] = min(box[axis], box[axis + 2])
            box[axis + 2] -= box[axis]
    return boxes


@kernel
def fill_runs(runs: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """Return the pixels of `boxes`, by toggling a value at each run's start and end."""
    offsets = compute_offsets(boxes)
    pixels = np.zeros(offsets[-1] + 1, np.uint8)
    for i in range(len(runs)):
        if 0 < runs[i, 3] <= len(boxes):
            k = np.uint32(runs[i, 3] - 1)
            row = offsets[k] + np.int64(runs[i, 0] - boxes[k, 0]) * boxes[k, 3] - boxes[k, 1]
            pixels[np.uint64(row + runs[i, 1])] ^= 1
            pixels[np.uint64(row + runs[i, 2])] ^= 1
    value = np.uint8(0)
    for i in range(len(pixels)):
        value ^= pixels[i]
        pixels[i] = value
    return pixels[:-1]


@kernel
def take_masks(offsets: np.ndarray, pixels: np.ndarray, indices: np.ndarray) -> np.ndarray:
    size = 0
    for i in indices:
        size += offsets[i + 1] - offsets[i]
    selected = np.empty(size, np.uint8)
    offset = 0
    for i in indices:
        mask, out = pixels[offsets[i] : offsets[i + 1]], selected[offset:]
        for j in range(len(mask)):
            out[j] = mask[j]
        offset += len(mask)
    return selected


@kernel
def subtract_masks(
    boxes: np.ndarray, pixels: np.ndarray, other_boxes: np.ndarray, other_pixels: np.ndarray
) -> np.ndarray:
    offsets, other_offsets = compute_offsets(boxes), compute_offsets(other_boxes)
    difference = pixels.copy()
    for i in range(len(boxes)):
        top, left, height, width = boxes[i]
        top2, left2, height2, width2 = other_boxes[i]
        for y in range(max(top, top2), min(top + height, top2 + height2)):
            for x in range(max(left, left2), min(left + width, left2 + width2)):
                if other_pixels[other_offsets[i] + (y - top2) * width2 + x - left2]:
                    difference[offsets[i] + (y - top) * width + x - left] = 0
    return difference


@kernel
def _compute_moments(mask: np.ndarray, height: int, width: int) -> tuple[int, int, int]:
    area = sum_y = sum_x = 0
    for y in range(height):
        row = mask[y * width :]
        for x in range(width):
            area += row[x]
            sum_y += row[x] * y
            sum_x += row[x] * x
    return area, sum_y, sum_x


@kernel
def compute_centroids(boxes: np.ndarray, pixels: np.ndarray) -> np.ndarray:
    offsets = compute_offsets(boxes)
    centres = np.empty((len(boxes), 2))
    for i in range(len(boxes)):
        top, left, height, width = boxes[i]
        area, sum_y, sum_x = _compute_moments(pixels[offsets[i] :], height, width)
        centres[i, 0], centres[i, 1] = top + sum_y / area, left + sum_x / area
    return centres


@kernel
def find_anchors(boxes: np.ndarray, pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each mask's pixel nearest to its centroid, and whether the mask is non-empty."""
    offsets = compute_offsets(boxes)
    anchors = np.zeros((len(boxes), 2), np.int32)
    present = np.zeros(len(boxes), np.bool_)
    for i in range(len(boxes)):
        top, left, height, width = boxes[i]
        mask = pixels[offsets[i] :]
        area, sum_y, sum_x = _compute_moments(mask, height, width)
        if area == 0:
            continue
        centre_y, centre_x = sum_y / area, sum_x / area
        best_y, best_x = int(centre_y + 0.5), int(centre_x + 0.5)
        if not mask[best_y * width + best_x]:
            nearest = np.inf
            for y in range(height):
                for x in range(width):
                    distance = (y - centre_y) ** 2 + (x - centre_x) ** 2
                    if mask[y * width + x] and distance < nearest:
                        nearest, best_y, best_x = distance, y, x
        anchors[i, 0], anchors[i, 1], present[i] = top + best_y, left + best_x, True
    return anchors, present


@kernel
def extend_bounds(bounds: np.ndarray, boxes: np.ndarray) -> None:
    for i in range(len(boxes)):
        if boxes[i, 2] and boxes[i, 3]:
            for axis in range(2):
                bounds[i, axis] = min(bounds[i, axis], boxes[i, axis])
                bounds[i, axis + 2] = max(bounds[i, axis + 2], boxes[i, axis] + boxes[i, axis + 2])


@kernel
def check_boxes(boxes: np.ndarray, pixels: int, image_height: int, image_width: int) -> bool:
    for i in range(len(boxes)):
        top, left, height, width = boxes[i]
        pixels -= np.int64(height) * width
        inside = min(top, left) >= 0 and top + height <= image_height
        if min(height, width) < 0 or (height and not (inside and left + width <= image_width)):
            return False
    return pixels == 0
