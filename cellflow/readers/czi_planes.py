"""Compose CZI tiles into planes, in the same order as libCZI."""

from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np

from cellflow.arrays.appearance import RGB
from cellflow.readers.czi_file import CziTileFile, Tile
from cellflow.readers.planes import OPAQUE, Block, MosaicPlane, Window, compute_coverage
from cellflow.readers.validation import wrap_decode_errors


class CziPlane(MosaicPlane):
    """The tiles within the `bounds` of a scene, downsampled by `factor`."""

    def __init__(
        self,
        file: CziTileFile,
        tiles: Sequence[Tile],
        bounds: Sequence[int],
        factor: int,
        dtype: np.dtype,
    ) -> None:
        top, left, bottom, right = bounds
        boxes = np.array([tile.box for tile in tiles]) - (top, left, top, left)
        height, width = (bottom - top) // factor, (right - left) // factor
        super().__init__(height, width, (boxes + factor // 2) // factor)
        self._file, self._tiles, self._factor = file, tiles, factor
        self.channel_count, self.dtype = tiles[0].entry.pixel_type.samples, dtype

    def read(self, top: int, left: int, height: int, width: int) -> Block:
        indices, crops = self.find_tiles(top, left, height, width)
        is_in_one_tile = [0, 0, height, width] in crops.tolist()
        opacity = None if is_in_one_tile else compute_coverage(crops, height, width)
        allocate = np.empty if opacity is None else np.zeros
        pixels = allocate((height, width, self.channel_count), self.dtype)
        self.copy_tiles(pixels, top, left, indices, crops)
        return Block(pixels, opacity)

    def copy_tiles(
        self, pixels: np.ndarray, top: int, left: int, indices: np.ndarray, crops: np.ndarray
    ) -> None:
        """Where tiles overlap, the highest mosaic index is on top, then the last in the file."""
        visible = [
            (self._tiles[index], self.boxes[index].tolist(), crop)
            for index, crop in zip(indices.tolist(), crops.tolist(), strict=True)
            if crop[0] < crop[2] and crop[1] < crop[3]
        ]
        visible.sort(key=lambda item: (not item[0].entry.is_pyramid, item[0].entry.mosaic_index))
        subject = f"a tile near x {left * self._factor}, y {top * self._factor}"
        with wrap_decode_errors(subject), self._file.open_mapped() as file:
            for tile, box, (y, x, bottom, right) in visible:
                window = top + y - box[0], left + x - box[1], bottom - y, right - x
                size = box[2] - box[0], box[3] - box[1]
                _copy_as_rgb(
                    self._read_tile_window(file, tile, size, window), pixels[y:bottom, x:right]
                )

    def _read_tile_window(
        self, file: Any, tile: Tile, size: tuple[int, int], window: Window
    ) -> np.ndarray:
        """Return a window of a tile after nearest-neighbour resizing to `size`."""
        top, left, height, width = window
        # Caching pays only if another window will read the rest of the tile.
        stored = self._file.read_pixels(file, tile, cache=(height, width) != size)
        if tile.shape == size:
            return stored[top : top + height, left : left + width]
        rows = self._map_indices(top, height, tile.shape[0], tile.box[2] - tile.box[0])
        columns = self._map_indices(left, width, tile.shape[1], tile.box[3] - tile.box[1])
        return stored.take(rows, axis=0, mode="clip").take(columns, axis=1, mode="clip")

    def _map_indices(self, start: int, count: int, stored: int, covered: int) -> np.ndarray:
        step = self._factor * stored / covered
        return (np.arange(start, start + count) * step + min(step, 1) / 2).astype(int)


class ReducedPlane(MosaicPlane):
    """A pyramid level. `layers` are ordered from its own tiles to the full-resolution ones.

    Each layer fills the gaps of those before it, and the last one defines the scanned area.
    """

    def __init__(self, layers: Sequence[CziPlane]) -> None:
        full = layers[-1]
        super().__init__(full.height, full.width, full.boxes)
        self._layers, self.channel_count, self.dtype = layers, full.channel_count, full.dtype

    def read(self, top: int, left: int, height: int, width: int) -> Block:
        filled, selections = np.zeros((height, width), np.uint8), []
        for layer in self._layers:
            indices, crops = layer.find_tiles(top, left, height, width)
            rows, columns = ((crops[:, :2] + crops[:, 2:]) // 2).T
            is_unfilled = filled[rows, columns] == 0
            selections.append((layer, indices[is_unfilled], crops[is_unfilled]))
            for y, x, bottom, right in crops[is_unfilled].tolist():
                filled[y:bottom, x:right] = OPAQUE
        scanned = compute_coverage(crops, height, width)
        pixels = np.zeros((height, width, self.channel_count), self.dtype)
        for layer, indices, crops in reversed(selections):
            if len(indices):
                layer.copy_tiles(pixels, top, left, indices, crops)
        opacity = filled if scanned is None else filled & scanned
        return Block(pixels, None if opacity.all() else opacity)


def _copy_as_rgb(stored: np.ndarray, target: np.ndarray) -> None:
    if stored.shape[2] == target.shape[2] == len(RGB) and stored.dtype == target.dtype:
        cv2.cvtColor(stored, cv2.COLOR_BGR2RGB, target)
    else:
        target[:] = stored[..., ::-1]
