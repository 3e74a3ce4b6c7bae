"""Read windows of one TIFF page. A plane holds offsets and no open file, so it is cacheable."""

import contextlib
import functools
import itertools
import logging
import math
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np
from tifffile import COMPRESSION, PHOTOMETRIC, PLANARCONFIG, TiffFile, TiffFrame, TiffPage

from cellflow.readers import codecs
from cellflow.readers.paths import read_ranges
from cellflow.readers.planes import MAX_TILE_PIXELS, OPAQUE, Block, Plane, Window
from cellflow.readers.tiff_photometric import JPEG_COMPRESSIONS, SampleConverter
from cellflow.readers.validation import check_block, make_corrupt_error, wrap_decode_errors

# The conditions that matter are raised here as errors, so tifffile's log messages are noise.
logging.getLogger("tifffile").addHandler(logging.NullHandler())

_SAMPLE_BLOCK_COUNT = 16
_EDGE_DIVISOR, _MAX_EDGE_PX = 8, 512
_RAW_STRIP_BYTES = 1 << 20


def open_tiff(file: BinaryIO) -> TiffFile:
    # For these layouts tifffile would open every other file of a multi-file set.
    return TiffFile(file, is_mmstack=False, is_ndtiff=False, _multifile=False)


class TiffPlane(Plane):
    """A grid of blocks, which are tiles or strips, with one grid per separately stored sample.

    `stack_index` selects a plane of a contiguous stack that has only one IFD.
    """

    def __init__(self, path: Path, page: TiffPage | TiffFrame, *, stack_index: int = 0) -> None:
        keyframe = page.keyframe
        if (
            keyframe is None
            or keyframe.dtype is None
            or keyframe.imagedepth > 1
            or not keyframe.samplesperpixel
        ):
            raise ValueError("it has volume tiles or an unknown pixel type")
        self._path, self._keyframe, self._converter = path, keyframe, SampleConverter(keyframe)
        self.height, self.width = keyframe.imagelength, keyframe.imagewidth
        self.channel_count, self.dtype = self._converter.channel_count, self._converter.dtype
        self._layer_count, self._sample_count = keyframe.shaped[0], keyframe.shaped[-1]
        self._offsets = np.array(page.dataoffsets, np.int64)
        self._sizes = np.array(page.databytecounts, np.int64)
        self.block_height = keyframe.tilelength or keyframe.rowsperstrip
        self._block_width = keyframe.tilewidth or self.width
        self._is_raw = not keyframe.is_tiled and keyframe.is_final and bool(self._offsets.all())
        self._stored_dtype = keyframe.dtype.newbyteorder(page.parent.byteorder)
        file_bytes = page.parent.filehandle.size
        if self._is_raw:
            self._split_raw_strips(stack_index, file_bytes)
        area = self.block_height * self._block_width
        self.tiled = keyframe.is_tiled and area <= MAX_TILE_PIXELS
        self._grid = (
            self._layer_count,
            -(-self.height // self.block_height),
            -(-self.width // self._block_width),
        )
        check_block(area, self._sample_count * keyframe.dtype.itemsize, file_bytes)
        self._check_blocks(file_bytes)
        # The next tile's halo overlaps the right edge of a window, so those blocks stay decoded.
        self._caches_edge = self.tiled and self._sample_count == 3 and area <= _MAX_EDGE_PX**2
        self._edge_blocks: dict[int, tuple[bytes, np.ndarray]] = {}
        # tifffile reads this lazily when it first decodes, by which time the file is closed.
        has_jfif = keyframe.compression in JPEG_COMPRESSIONS and keyframe.is_jfif
        self._has_rgb_jfif = self._is_rgb_jpeg and (
            has_jfif or b"JFIF" in (keyframe.jpegtables or b"")
        )

    def _split_raw_strips(self, stack_index: int, file_bytes: int) -> None:
        """Split uncompressed rows into 1 MiB strips, so that a single huge strip is streamed."""
        row_bytes = self.width * self._sample_count * self._stored_dtype.itemsize
        plane_bytes = self._layer_count * self.height * row_bytes
        first = int(self._offsets[0]) + stack_index * plane_bytes
        _check_end(first + plane_bytes, file_bytes)
        self.block_height = max(1, min(self.height, _RAW_STRIP_BYTES // row_bytes))
        tops = np.arange(0, self.height, self.block_height)
        rows = (np.arange(self._layer_count)[:, None] * self.height + tops).ravel()
        self._offsets = first + rows * row_bytes
        self._sizes = np.diff(self._offsets, append=first + plane_bytes)

    def _check_blocks(self, file_bytes: int) -> None:
        expected_count, listed_count = (
            math.prod(self._grid),
            min(len(self._offsets), len(self._sizes)),
        )
        if listed_count < expected_count:
            raise make_corrupt_error(
                f"the file is truncated or corrupt: {self.width:,} x {self.height:,} pixels need "
                f"{expected_count:,} tiles or strips and it lists {listed_count:,}"
            )
        self._offsets, self._sizes = self._offsets[:expected_count], self._sizes[:expected_count]
        self._sizes[self._offsets == 0] = 0
        if min(self._offsets.min(initial=0), self._sizes.min(initial=0)) < 0:
            raise make_corrupt_error("the file's tile or strip offsets are corrupt")
        _check_end(int((self._offsets + self._sizes)[self._sizes != 0].max(initial=0)), file_bytes)

    def read(self, top: int, left: int, height: int, width: int) -> Block:
        pixels = np.empty(
            (height, width, self._layer_count * self._sample_count), self._keyframe.dtype
        )
        missing, stored = [], []
        blocks = itertools.product(
            range(self._layer_count),
            _split_span(top, height, self.block_height),
            _split_span(left, width, self._block_width),
        )
        for layer, (row, from_rows, rows), (column, from_columns, columns) in blocks:
            index = (layer * self._grid[1] + row) * self._grid[2] + column
            target = pixels[
                rows, columns, layer * self._sample_count : (layer + 1) * self._sample_count
            ]
            if self._sizes[index]:
                stored.append((index, row, column, target, (from_rows, from_columns)))
            else:
                target[:] = 0
                missing.append((rows, columns))
        indices = [block[0] for block in stored]
        starts, sizes = self._offsets[indices].tolist(), self._sizes[indices].tolist()
        contents = read_ranges(self._path, starts, sizes)
        cached_blocks, edge_blocks = self._edge_blocks, {}
        edge_left = left + width - min(width // _EDGE_DIVISOR, _MAX_EDGE_PX)
        for (index, row, column, target, crop), data in zip(stored, contents, strict=True):
            y, x = row * self.block_height, column * self._block_width
            with wrap_decode_errors(
                f"the {'tile' if self._keyframe.is_tiled else 'strip'} at x {x}, y {y}"
            ):
                cached_data, block = cached_blocks.get(index, (None, None))
                if block is None or cached_data != data:
                    block = self._decode_block(data, index)
                target[:] = block[crop]
            if self._caches_edge and x + self._block_width > edge_left:
                edge_blocks[index] = data, block
        self._edge_blocks = edge_blocks
        pixels, opacity = self._converter.convert_samples(pixels)
        for window in missing:
            if opacity is None:
                opacity = np.full((height, width), OPAQUE, np.uint8)
            opacity[window] = 0
        return Block(pixels, opacity)

    def _get_sample_indices(self) -> list[int]:
        stored = np.flatnonzero(self._sizes[: self._grid[1] * self._grid[2]])
        count = min(len(stored), _SAMPLE_BLOCK_COUNT)
        return stored[np.linspace(0, len(stored) - 1, count).astype(int)].tolist()

    def get_sample_windows(self) -> list[Window]:
        windows = []
        for index in self._get_sample_indices():
            row, column = divmod(index, self._grid[2])
            top, left = row * self.block_height, column * self._block_width
            height = min(self.block_height, self.height - top)
            windows.append((top, left, height, min(self._block_width, self.width - left)))
        return windows

    def _decode_block(self, data: bytes, index: int) -> np.ndarray:
        keyframe = self._keyframe
        if len(data) != self._sizes[index]:
            raise make_corrupt_error("the file was truncated while it was being read")
        if self._is_raw:
            return np.frombuffer(data, self._stored_dtype).reshape(
                -1, self.width, self._sample_count
            )
        if self._is_baseline_jpeg:
            stream = self._complete_jpeg(data)
            if self._has_rgb_jfif and not self._stores_ycbcr:
                stream = codecs.disable_jfif_marker(stream)
            block = codecs.decode_jpeg(stream, grey=self._sample_count == 1)
            if block is not None:
                return block
        decoded = keyframe.decode(
            data, index, jpegtables=keyframe.jpegtables, jpegheader=keyframe.jpegheader
        )[0]
        assert decoded is not None
        if keyframe.compression == COMPRESSION.APERIO_JP2000_YCBC and not codecs.is_j2k_subsampled(
            data
        ):
            return codecs.convert_ycbcr_to_rgb(decoded[0])
        return decoded[0]

    @functools.cached_property
    def _is_baseline_jpeg(self) -> bool:
        keyframe = self._keyframe
        is_8_bit = keyframe.compression == COMPRESSION.JPEG and keyframe.bitspersample == 8
        is_colour = keyframe.photometric in (PHOTOMETRIC.RGB, PHOTOMETRIC.YCBCR)
        return is_8_bit and (self._sample_count == 1 or (self._sample_count == 3 and is_colour))

    @property
    def _is_rgb_jpeg(self) -> bool:
        keyframe = self._keyframe
        is_rgb = (
            keyframe.photometric == PHOTOMETRIC.RGB and keyframe.planarconfig == PLANARCONFIG.CONTIG
        )
        return is_rgb and self._is_baseline_jpeg

    @functools.cached_property
    def _stores_ycbcr(self) -> bool:
        """The TIFF tag says RGB and JFIF implies YCbCr. Writers err both ways, so sample blocks."""
        indices = self._get_sample_indices()
        starts, sizes = self._offsets[indices].tolist(), self._sizes[indices].tolist()
        samples = []
        for data in read_ranges(self._path, starts, sizes):
            with contextlib.suppress(ValueError):  # a corrupt block fails when it is read
                stream = codecs.disable_jfif_marker(self._complete_jpeg(data))
                if (components := codecs.decode_jpeg(stream, grey=False)) is not None:
                    samples.append(components[::4, ::4].reshape(-1, 3))
        return bool(samples) and codecs.looks_like_ycbcr(np.concatenate(samples))

    def _complete_jpeg(self, data: bytes) -> bytes:
        """Prepend the header or tables that the page stores once for all blocks."""
        keyframe = self._keyframe
        if keyframe.jpegheader:
            return b"".join((keyframe.jpegheader, data, codecs.JPEG_END))
        if not data.startswith(codecs.JPEG_START):
            raise ValueError("it lacks the JPEG start marker")
        tables = (keyframe.jpegtables or b"").removeprefix(codecs.JPEG_START)
        # A JFIF or Adobe marker in the block itself overrides this one.
        header = codecs.ADOBE_RGB_MARKER * self._is_rgb_jpeg + tables.removesuffix(codecs.JPEG_END)
        return b"".join((codecs.JPEG_START, header, memoryview(data)[2:])) if header else data


class RowPagesPlane(Plane):
    """A (y, x, channel) array that was saved without axis names, so that each row is a page."""

    def __init__(self, rows: Sequence[Plane]) -> None:
        self._rows, self.dtype = rows, rows[0].dtype
        self.height, self.width, self.channel_count = len(rows), rows[0].height, rows[0].width

    def read(self, top: int, left: int, height: int, width: int) -> Block:
        rows = [
            row.read(left, 0, width, self.channel_count) for row in self._rows[top : top + height]
        ]
        return Block(np.stack([row.pixels[..., 0] for row in rows]))


def _split_span(start: int, length: int, step: int) -> list[tuple[int, slice, slice]]:
    """Return, for each block that a span crosses, its index and the source and target slices."""
    overlaps = []
    for index in range(start // step, (start + length - 1) // step + 1):
        origin = index * step
        low, high = max(start, origin), min(start + length, origin + step)
        overlaps.append(
            (index, slice(low - origin, high - origin), slice(low - start, high - start))
        )
    return overlaps


def _check_end(end: int, file_bytes: int) -> None:
    if end > file_bytes:
        raise make_corrupt_error(
            f"the file is truncated: it has {file_bytes:,} bytes and needs {end:,}"
        )
