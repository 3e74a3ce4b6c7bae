"""The `shape` extractor. Measures that scikit-image also defines have its names."""

import math
from collections.abc import Sequence

import numpy as np

from cellflow.features import outline
from cellflow.features.base import Labels, RegionExtractor, as_masks
from cellflow.features.hull import NO_PIXEL, measure_hull
from cellflow.features.moments import compute_area_moments, compute_hu_invariants, fit_ellipse
from cellflow.features.primitives import (
    fill_array,
    float64,
    int64,
    leaf_kernel,
    max_box_size,
    write_values,
)
from cellflow.features.windows import find_row_ends
from cellflow.stages import Column, Masks, Patch, kernel

MEASURES = (
    Column("area", "number of pixels", 2),
    Column("area_bbox", "area of the upright bounding box", 2),
    Column("area_convex", "number of pixels in the convex hull", 2),
    Column("equivalent_diameter_area", "diameter of the circle of equal area", 1),
    Column("extent", "area over area_bbox"),
    Column("solidity", "area over area_convex"),
    Column("perimeter", "length of the line through the edge pixels' centres", 1),
    Column("perimeter_crofton", "Crofton's perimeter over four directions", 1),
    Column("perimeter_convex", "perimeter of the convex hull", 1),
    Column("circularity", "4 pi area over perimeter_crofton squared"),
    Column("convexity", "perimeter_convex over perimeter_crofton"),
    Column("euler_number", "connected components minus holes"),
    Column("feret_diameter_min", "minimum calliper width", 1),
    Column("feret_diameter_max", "maximum calliper width", 1),
    Column("radius_mean", "mean distance from the centroid to the edge pixels", 1),
    Column("radius_std", "standard deviation of that distance", 1),
    Column("axis_major_length", "long axis of the ellipse with equal second moments", 1),
    Column("axis_minor_length", "short axis of that ellipse", 1),
    Column("eccentricity", "eccentricity of that ellipse"),
    Column("orientation", "radians from straight down to the long axis, anticlockwise"),
    *(Column(f"moments_hu_{i}", f"Hu's moment invariant {i + 1} of 7") for i in range(7)),
)
COLUMN_INDEX = {measure.name: position for position, measure in enumerate(MEASURES)}


class Shape(RegionExtractor):
    """Size, outline, convexity and moments of each region's mask."""

    def measures(self) -> Sequence[Column]:
        return MEASURES

    def measure_region(self, patch: Patch, masks: Masks) -> np.ndarray:
        return shape(masks)


def shape(labels: Labels) -> np.ndarray:
    """Measure the size and shape of each label, in pixels.

    Parameters
    ----------
    labels : ndarray of shape (y, x) or Masks
        Labels 1 to N, or one boolean mask.

    Returns
    -------
    float32 ndarray
        A row per label, with the columns of `MEASURES`.

    Examples
    --------
    >>> shape(np.array([[1, 1, 0, 2]]))[:, 0].tolist()
    [2.0, 1.0]
    """
    masks = as_masks(labels)
    table = np.empty((len(masks), len(MEASURES)), np.float32)
    _measure_masks(masks.boxes, masks.offsets, masks.pixels, table)
    return table


@leaf_kernel
def _find_ends(mask: np.ndarray, height: int, width: int, ends: np.ndarray) -> tuple[int, ...]:
    """Write each row's first x and negated last x, and return the tight bounds."""
    top, left, bottom, right = height, width, 0, 0
    for y in range(height):
        first, last = find_row_ends(mask[y * width :], width)
        if first < width:
            top, left, bottom, right = min(top, y), min(left, first), y + 1, max(right, last + 1)
        ends[0, y], ends[1, y] = (first, -last) if first < width else (NO_PIXEL, NO_PIXEL)
    return top, left, bottom, right


@leaf_kernel
def _copy_padded(
    mask: np.ndarray, width: int, bounds: tuple[int, ...], ends: np.ndarray, padded: np.ndarray
) -> None:
    """Copy the tight box into `padded`, and make `ends` relative to its corner."""
    top, left, bottom, right = bounds
    fill_array(padded, 0)
    for y in range(bottom - top):
        row, out = mask[(top + y) * width + left :], padded[(y + 1) * (right - left + 2) + 1 :]
        for x in range(right - left):
            out[x] = row[x]
        first, last = ends[0, top + y], ends[1, top + y]
        shift = 0 if first == NO_PIXEL else left
        ends[0, y], ends[1, y] = first - shift, last + shift


@kernel
def _measure_masks(
    boxes: np.ndarray, offsets: np.ndarray, pixels: np.ndarray, table: np.ndarray
) -> None:
    size, max_height = max_box_size(boxes, 1), 0
    for i in range(len(boxes)):
        max_height = max(max_height, boxes[i, 2])
    buffers, indices = np.empty((2, size), np.uint8), np.empty(size, np.uint32)
    ends, vertices = (
        np.empty((2, max_height), np.int64),
        np.empty((2, 6 * max_height + 4), np.int64),
    )
    for i in range(len(boxes)):
        row, mask, box_width = table[i], pixels[offsets[i] :], int64(boxes[i, 3])
        bounds = _find_ends(mask, int64(boxes[i, 2]), box_width, ends)
        height, width = bounds[2] - bounds[0], bounds[3] - bounds[1]
        if height <= 0:
            fill_array(row, np.nan)
            row[0] = 0
            continue
        stride = width + 2
        padded, edge = buffers[0, : (height + 2) * stride], buffers[1, : (height + 2) * stride]
        _copy_padded(mask, box_width, bounds, ends, padded)
        area, y, x, second, third = compute_area_moments(padded, stride, ends, height)
        hull, hull_perimeter, feret_min, feret_max = measure_hull(
            ends, height, vertices[0], vertices[1]
        )
        outline.mark_edge(padded, stride, edge)
        crofton, euler = outline.measure_crofton_and_euler(padded, stride)
        box = float64(height * width)
        values = (
            *(area, box, hull, math.sqrt(4 * area / math.pi), area / box, area / hull),
            *(outline.measure_perimeter(edge, stride), crofton, hull_perimeter),
            *(
                4 * math.pi * area / crofton**2,
                hull_perimeter / crofton,
                euler,
                feret_min,
                feret_max,
            ),
            *outline.measure_radii(edge, stride, y + 1, x + 1, indices),
            *fit_ellipse(second),
            *compute_hu_invariants(area, second, third),
        )
        write_values(row, values)
