"""Rasterizes working-resolution masks into a full-resolution label image."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from cellflow.arrays.box import Box
from cellflow.arrays.grid import Grid
from cellflow.stages import Cells, kernel


@dataclass(frozen=True)
class LabelRasterizer:
    """`cells` of an image on `grid`, with their label `ids` in ascending order."""

    grid: Grid
    cells: Cells
    ids: np.ndarray

    @cached_property
    def _anchors(self) -> np.ndarray:
        return (self.cells.anchors + 0.5) * self.grid.scale - 0.5

    def rasterize(
        self, region: str, out: np.ndarray, window: Box, offset: tuple[int, int] = (0, 0)
    ) -> None:
        """Write the labels of `window` into the zeroed uint32 array `out`, starting at `offset`.

        Where masks overlap, a pixel gets the label of the nearest anchor.
        """
        masks = self.cells.masks.get(region)
        if masks is None:
            return
        geometry = np.array(
            [*window, window.top - offset[0], window.left - offset[1], *self.grid.box[2:]]
        )
        cells = masks.boxes, masks.offsets, masks.pixels, self._anchors, self.ids
        _rasterize_masks(out, geometry, self.grid.scale, *cells)


@kernel
def _rasterize_masks(
    out: np.ndarray,
    geometry: np.ndarray,
    scale: float,
    boxes: np.ndarray,
    offsets: np.ndarray,
    pixels: np.ndarray,
    anchors: np.ndarray,
    ids: np.ndarray,
) -> None:
    top, left, bottom, right, out_top, out_left, image_height, image_width = geometry
    for i in range(len(boxes)):
        box_top, box_left, height, width = boxes[i]
        y0, y1 = max(int(box_top * scale), top), min(math.ceil((box_top + height) * scale), bottom)
        x0, x1 = max(int(box_left * scale), left), min(math.ceil((box_left + width) * scale), right)
        if y0 >= y1 or x0 >= x1 or height == 0 or width == 0:
            continue
        mask = pixels[offsets[i] : offsets[i + 1]].reshape(height, width)
        if scale == 1:
            mask = mask[y0 - box_top : y1 - box_top, x0 - box_left : x1 - box_left]
        else:
            rows = _to_working_coordinates(y0, y1, scale, image_height) - box_top
            mask = _interpolate_mask(
                mask, rows, _to_working_coordinates(x0, x1, scale, image_width) - box_left
            )
        for y in range(y0, y1):
            for x in range(x0, x1):
                if mask[y - y0, x - x0]:
                    other = out[y - out_top, x - out_left]
                    if other == 0 or _is_nearer(y, x, anchors, i, _find_index(ids, other)):
                        out[y - out_top, x - out_left] = ids[i]


@kernel
def _find_index(ids: np.ndarray, label: int) -> int:
    """Binary search. numba's `searchsorted` is slow to compile, and loading it imports SciPy."""
    low, high = 0, len(ids) - 1
    while low < high:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if ids[middle] < label else (low, middle)
    return low


@kernel
def _is_nearer(y: int, x: int, anchors: np.ndarray, cell: int, other: int) -> bool:
    distance = (y - anchors[cell, 0]) ** 2 + (x - anchors[cell, 1]) ** 2
    return distance < (y - anchors[other, 0]) ** 2 + (x - anchors[other, 1]) ** 2


@kernel
def _to_working_coordinates(start: int, stop: int, scale: float, size: int) -> np.ndarray:
    """Return the working-grid coordinates of full-resolution pixel centres."""
    coordinates = np.empty(stop - start)
    for i in range(start, stop):
        coordinates[i - start] = min(max((i + 0.5) / scale - 0.5, 0.0), size - 1.0)
    return coordinates


@kernel
def _interpolate_mask(mask: np.ndarray, rows: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Sample `mask` bilinearly and threshold at 0.5, which smooths an upsampled outline."""
    height, width = mask.shape
    result = np.empty((len(rows), len(columns)), np.uint8)
    line = np.zeros(width + 3)
    for y in range(len(rows)):
        row = math.floor(rows[y])
        weight = rows[y] - row
        for x in range(width):
            upper = mask[row, x] if 0 <= row < height else 0
            lower = mask[row + 1, x] if 0 <= row + 1 < height else 0
            line[x + 1] = upper * (1 - weight) + lower * weight
        for x in range(len(columns)):
            column = min(max(columns[x] + 1, 0.0), width + 1.0)
            index = int(column)
            result[y, x] = line[index] + (line[index + 1] - line[index]) * (column - index) >= 0.5
    return result
