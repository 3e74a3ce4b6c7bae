"""Export label images as TIFF files at the input's full resolution."""

import itertools
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

import imagecodecs
import numpy as np
import tifffile

from cellflow.arrays.box import Box
from cellflow.readers.outputs import MASK_METADATA, has_mask_tag
from cellflow.stages import Destination, Exporter
from cellflow.store.labels import get_layer_name
from cellflow.store.records import ImageRecord
from cellflow.store.results import Run, get_label_window

_TILE_SIDE, _STRIP_ROWS = 512, 64
_READ_WIDTH = 2048
_MAX_STRIPED_SIDE = 8192  # more programs read strips than tiles, including ImageJ
_BIGTIFF_PIXELS = 2**30


class MasksExporter(Exporter):
    """A TIFF label image for each image and region, whose values are `cell_id`."""

    def export(self, run: Run, destination: Destination) -> Path:  # type: ignore[override]
        regions = {region for _, record in run.finished.values() for region in record.regions}
        paths = {
            r: destination.get_image_files(f".{get_layer_name(r)}.tif") for r in sorted(regions)
        }
        for partition, members in itertools.groupby(run.finished.values(), lambda pair: pair[0]):
            records = [record for _, record in members]
            for region in {region for record in records for region in record.regions}:
                array = run.open_label_array(partition, get_layer_name(region))
                # The images of a batch share chunks, so decode them once.
                labels = np.asarray(array) if len(records) > 1 else array
                for record in (record for record in records if region in record.regions):
                    with destination.open(paths[region][record.image]) as file:
                        _write_mask(file, labels, record)
        return destination.path

    def is_own_output(self, path: Path) -> bool:
        if has_mask_tag(path):
            return True
        # Masks from before the tag are recognised by the layout that `_write_mask` gives them.
        with suppress(OSError, ValueError, IndexError), tifffile.TiffFile(path) as tiff:
            page = tiff.pages.first
            block_rows = _TILE_SIDE if page.is_tiled else min(_STRIP_ROWS, page.imagelength)
            is_deflated = tiff.is_shaped and page.compression == tifffile.COMPRESSION.ADOBE_DEFLATE
            return is_deflated and page.chunks[0] == block_rows
        return False


def _write_mask(file: BinaryIO, labels: Any, record: ImageRecord) -> None:
    window = get_label_window(record)
    dtype = np.dtype(np.uint16 if record.cell_count < 2**16 else np.uint32)
    options: dict[str, Any] = {"shape": window.shape, "dtype": dtype, "compression": "zlib"}
    if record.mpp:
        options |= {"resolution": (1e4 / record.mpp,) * 2, "resolutionunit": "CENTIMETER"}
    if max(window.shape) > _MAX_STRIPED_SIDE:
        blocks = _iter_tiles(labels, window, dtype)
        options |= {"tile": (_TILE_SIDE, _TILE_SIDE), "bigtiff": window.area > _BIGTIFF_PIXELS}
    else:
        blocks, options["rowsperstrip"] = _iter_strips(labels, window, dtype), _STRIP_ROWS
    data = (bytes(imagecodecs.deflate_encode(block.tobytes(), level=1)) for block in blocks)
    tifffile.imwrite(
        file, data, metadata=MASK_METADATA, photometric="minisblack", maxworkers=1, **options
    )


def _iter_blocks(labels: Any, window: Box, top: int, dtype: np.dtype) -> Iterator[np.ndarray]:
    """Yield the blocks of one band of the image, from left to right."""
    for left in range(window.left, window.right, _READ_WIDTH):
        block = Box(top, left, top + _TILE_SIDE, left + _READ_WIDTH).intersection(window)
        yield labels[block.to_slices()].astype(dtype)


def _iter_strips(labels: Any, window: Box, dtype: np.dtype) -> Iterator[np.ndarray]:
    for top in range(window.top, window.bottom, _TILE_SIDE):
        blocks = list(_iter_blocks(labels, window, top, dtype))
        for row in range(0, len(blocks[0]), _STRIP_ROWS):
            yield np.hstack([block[row : row + _STRIP_ROWS] for block in blocks])


def _iter_tiles(labels: Any, window: Box, dtype: np.dtype) -> Iterator[np.ndarray]:
    for top in range(window.top, window.bottom, _TILE_SIDE):
        for block in _iter_blocks(labels, window, top, dtype):
            for tile in np.hsplit(block, range(_TILE_SIDE, block.shape[1], _TILE_SIDE)):
                yield np.pad(tile, [(0, _TILE_SIDE - side) for side in tile.shape])
