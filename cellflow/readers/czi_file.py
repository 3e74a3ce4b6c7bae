"""Read CZI subblocks. czifile trusts the lengths in a file, so they are validated here first."""

import collections
import contextlib
import logging
import operator
import struct
import threading
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np

from cellflow.errors import ImageError
from cellflow.readers.validation import check_block, import_extra, make_corrupt_error

logging.getLogger("czifile").addHandler(logging.NullHandler())

SCENE_AXES = "SBVIRHT"
_AXES = "YXCZ" + SCENE_AXES[1:]  # czifile reports the scene separately; its S axis is samples
_PIXEL_TYPES = ("GRAY8", "GRAY16", "GRAY32FLOAT", "BGR24", "BGR48", "BGR96FLOAT")
_COMPRESSIONS = ("UNCOMPRESSED", "ZSTD", "ZSTDHDR", "JPEGXR")
_DIRECTORY_HEADER = struct.Struct("<I124x")  # the number of entries
_ENTRY_HEADER = struct.Struct("<28xI")  # an entry's dimension count
_MAX_DIMENSIONS = 40
_CACHE_BYTES = 128 << 20  # decoded tiles are large, and adjacent windows share them
_JPEGXR_MARGIN_PX = 64  # JPEG XR tiles can be slightly larger than declared


class Tile(NamedTuple):
    """A subblock. `box` is at full resolution, and `shape` is its stored size, `factor` smaller."""

    scene: tuple[int, ...]
    channel: int
    z: int
    box: tuple[int, int, int, int]
    shape: tuple[int, int]
    factor: int
    entry: Any


class CziTileFile:
    """The file is memory-mapped only while a window is copied, which keeps the RSS low."""

    def __init__(self, path: Path) -> None:
        self._path, self._library = path, import_extra("czifile", "czi")
        self._cache: collections.OrderedDict[int, np.ndarray] = collections.OrderedDict()
        self._cache_bytes, self._lock = 0, threading.Lock()

    @contextlib.contextmanager
    def open_mapped(self) -> Iterator[Any]:
        with self._path.open("rb") as stream, self._library.CziFile(stream, memmap=True) as file:
            yield file

    def read_header(self) -> tuple[list[Tile], str]:
        """Return the tiles and the metadata XML."""
        library = self._library
        # czifile's own properties would scan a corrupt file for recoverable segments.
        with self.open_mapped() as file:
            if file.header.directory_position >= file.filesize:
                raise make_corrupt_error("the file is truncated: it lacks its subblock directory")
            entries = self._iter_entries(library.CziSegment(file, file.header.directory_position))
            tiles = list(_iter_tiles(entries, file.filesize))
            metadata = library.CziSegment(file, file.header.metadata_position)
            return tiles, library.CziMetadataSegmentData(metadata).data()

    def _iter_entries(self, segment: Any) -> Iterator[Any]:
        start, size = segment.data_offset, segment.used_size
        if segment.sid != "ZISRAWDIRECTORY" or start + size > segment.czifile.filesize:
            raise make_corrupt_error("the file's subblock directory is truncated or corrupt")
        segment.filehandle.seek(start)
        directory, offset = memoryview(segment.filehandle.read(size)), _DIRECTORY_HEADER.size
        for _ in range(*_DIRECTORY_HEADER.unpack_from(directory)):
            # czifile allocates memory for the declared number of dimensions.
            if _ENTRY_HEADER.unpack_from(directory, offset)[0] > _MAX_DIMENSIONS:
                raise make_corrupt_error("the file's subblock directory is corrupt")
            entry = self._library.CziDirectoryEntryDV(directory[offset:], start + offset)
            if entry.file_part not in (0, segment.czifile.header.file_part):
                raise ImageError("a multi-file CZI is not supported; save it as one file")
            offset += entry.storage_size
            yield entry

    def read_pixels(self, file: Any, tile: Tile, *, cache: bool) -> np.ndarray:
        """Return read-only (y, x, sample) pixels in BGR order, possibly a view of `file`."""
        key = tile.entry.offset
        with self._lock:
            if key in self._cache:
                self._cache.move_to_end(key)
                return self._cache[key]
        pixels = _decode_tile(file, tile)
        if cache and tile.entry.decode and pixels.nbytes <= _CACHE_BYTES:
            with self._lock:
                self._cache_bytes += 0 if key in self._cache else pixels.nbytes
                self._cache[key] = pixels
                while self._cache_bytes > _CACHE_BYTES:
                    self._cache_bytes -= self._cache.popitem(last=False)[1].nbytes
        return pixels


def _iter_tiles(entries: Iterable[Any], file_bytes: int) -> Iterator[Tile]:
    layouts = {}  # a slide has many tiles but few distinct layouts
    for entry in entries:
        kind = entry.dims, entry.shape, entry.stored_shape, entry.pixel_type, entry.compression
        if kind not in layouts:
            layouts[kind] = _parse_layout(entry, file_bytes)
        get_position, (height, width), shape, factor = layouts[kind]
        y, x, channel, z, *others = get_position((*entry.start, 0))
        scene = max(entry.scene_index, 0), *others
        yield Tile(scene, channel, z, (y, x, y + height, x + width), shape, factor, entry)


def _parse_layout(
    entry: Any, file_bytes: int
) -> tuple[Callable, tuple[int, int], tuple[int, int], int]:
    """Return a getter for `_AXES`, the covered and stored sizes, and the downsampling factor."""
    kind, axes = entry.pixel_type, entry.dims
    if kind.name not in _PIXEL_TYPES or entry.compression.name not in _COMPRESSIONS:
        raise ImageError(
            f"CZI pixels of type {kind.name}, stored as {entry.compression.name}, are not "
            "supported; export the image as OME-TIFF"
        )
    if not {*"YX"} <= {*axes[:-1]} <= {*_AXES} or min(entry.shape + entry.stored_shape) < 1:
        raise make_corrupt_error("the file's subblock directory is corrupt")
    check_block(entry.stored_size // kind.samples, kind.samples * kind.dtype.itemsize, file_bytes)
    indices = [axes.index(axis) if axis in axes else len(axes) for axis in _AXES]
    covered, stored = map(operator.itemgetter(*indices[:2]), (entry.shape, entry.stored_shape))
    return operator.itemgetter(*indices), covered, stored, max(round(sum(covered) / sum(stored)), 1)


def _decode_tile(file: Any, tile: Tile) -> np.ndarray:
    """czifile's decoder does not bound JPEG XR output, and copies whole uncompressed tiles."""
    entry, (height, width) = tile.entry, tile.shape
    dtype, samples = entry.pixel_type.dtype, entry.pixel_type.samples
    block = entry.read_segment_data(file)
    if block.SID != "ZISRAWSUBBLOCK" or block.data_offset + block.data_size > file.filesize:
        raise ValueError("the subblock is missing")
    data = block.data(raw=True, copy=False)
    if entry.compression.name == "JPEGXR":
        buffer = np.empty(
            (height + _JPEGXR_MARGIN_PX) * (width + _JPEGXR_MARGIN_PX) * samples, dtype
        )
        decoded = np.atleast_3d(entry.decode(data, out=buffer.data))[:height, :width]
        if (decoded.dtype, decoded.shape[2]) != (dtype, samples):
            raise ValueError("its pixel type differs from the declared one")
        decoded = decoded.copy() if samples == 1 else cv2.cvtColor(decoded, cv2.COLOR_RGB2BGR)
    else:
        if entry.decode:
            size = entry.stored_size * dtype.itemsize
            data = entry.decode(data, itemsize=dtype.itemsize, samples=1, out=size)
        rows = min(len(data) // (width * samples * dtype.itemsize), height)
        decoded = np.ndarray((rows, width, samples), dtype, data)
        if rows < height - (tile.factor > 1):  # a pyramid's last row can be lost to rounding
            raise ValueError(f"it holds {rows} of its {height} rows")
    if decoded.shape[:2] == tile.shape:
        return decoded
    return np.pad(decoded, [(0, height - decoded.shape[0]), (0, width - decoded.shape[1]), (0, 0)])
