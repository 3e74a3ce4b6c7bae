"""Read windows of one plane of a Zarr array. zarr is imported only to read pixels."""

import functools
import itertools
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from cellflow.readers.paths import is_directory, is_s3, list_entries
from cellflow.readers.planes import MAX_TILE_PIXELS, OPAQUE, Block, Plane, Window
from cellflow.readers.validation import (
    MAX_PIXELS_PER_STORED_PIXEL,
    check_block,
    check_coverage,
    check_image,
    make_corrupt_error,
    wrap_decode_errors,
)

_MAX_UNCHECKED_PIXELS = 1 << 32
_MAX_CHUNK_SIDE = 8192
_SAMPLE_GRID = 5
_MAX_MERGE_CHANNELS = 128  # the limit of cv2.merge


def read_json(*candidates: Path) -> dict[str, Any] | None:
    """Parse the first of `candidates` that exists."""
    for path in candidates:
        try:
            return json.loads(path.read_bytes())
        except FileNotFoundError:
            continue
    return None


class ZarrArray:
    """The metadata of an array. `axes` has one letter of "tczyx" for each dimension."""

    def __init__(self, path: Path, axes: str) -> None:
        header = read_json(path / "zarr.json", path / ".zarray")
        if header is None:
            raise make_corrupt_error(f"the array '{path.name}' is missing from the OME-Zarr")
        chunks = header.get("chunks") or header["chunk_grid"]["configuration"]["chunk_shape"]
        self._file_shape = dict(zip(axes, chunks, strict=True))  # of a shard, or else a chunk
        for codec in header.get("codecs", ()):
            if codec["name"] == "sharding_indexed":
                chunks = codec["configuration"]["chunk_shape"]
        self.path, self.axes, self._header = path, axes, header
        self.shape = dict(zip(axes, header["shape"], strict=True))
        self.chunks = dict(zip(axes, chunks, strict=True))
        self.dtype = np.dtype(header.get("dtype") or header["data_type"]).newbyteorder("=")
        check_block(math.prod(chunks), self.dtype.itemsize)
        self._cached: tuple[tuple[slice, ...], np.ndarray] | None = None

    def check_coverage(self) -> None:
        """Refuse a huge array with almost no chunk files, which would take hours to scan."""
        height, width = self.shape["y"], self.shape["x"]
        check_image(height, width, self.shape.get("c", 1), self.dtype)
        if height * width > _MAX_UNCHECKED_PIXELS:
            file_pixels = self._file_shape["y"] * self._file_shape["x"]
            enough = height * width // (MAX_PIXELS_PER_STORED_PIXEL * file_pixels) + 1
            file_count = sum(1 for _ in itertools.islice(_iter_chunk_files(str(self.path)), enough))
            check_coverage(height * width, file_count * file_pixels)

    @functools.cached_property
    def _array(self) -> Any:
        import zarr

        store: Any
        if is_s3(self.path):
            from cellflow.readers.s3 import get_file_system

            key = str(self.path).removeprefix("s3://")
            store = zarr.storage.FsspecStore(get_file_system(asynchronous=True), True, key)
        else:
            store = zarr.storage.LocalStore(self.path, read_only=True)
        return zarr.Array.from_dict(zarr.storage.StorePath(store), self._header)

    def read(self, time: int, z: int, rows: slice, columns: slice) -> np.ndarray:
        """Return (y, x, channel) pixels. Chunks that span several z planes are cached."""
        depth = self.chunks.get("z", 1)
        spans = {"t": slice(time, time + 1), "z": slice(z - z % depth, z - z % depth + depth)}
        spans |= {"c": slice(None), "y": rows, "x": columns}
        key = tuple(spans[axis] for axis in self.axes)
        cached = self._cached
        if cached is None or cached[0] != key:
            with wrap_decode_errors(f"a chunk near x {columns.start}, y {rows.start}"):
                cached = key, self._array[key]
            self._cached = cached if depth > 1 else None
        axes = self.axes + "".join(axis for axis in "tzc" if axis not in self.axes)
        block = cached[1].reshape(cached[1].shape + (1,) * (len(axes) - len(self.axes)))
        return block.transpose([axes.index(axis) for axis in "tzyxc"])[0, z % depth]


def _iter_chunk_files(directory: str) -> Iterator[str]:
    for entry in list_entries(directory):
        if is_directory(entry) and not entry.is_symlink():
            yield from _iter_chunk_files(entry.path)
        elif not entry.name.startswith((".", "zarr.json")):
            yield entry.path


class ZarrPlane(Plane):
    """All channels at one time point and z index."""

    def __init__(self, array: ZarrArray, time: int, z: int, *, is_complete: bool = False) -> None:
        self._array, self._index, self._is_complete = array, (time, z), is_complete
        self.height, self.width = array.shape["y"], array.shape["x"]
        self.channel_count, self.dtype = array.shape.get("c", 1), array.dtype
        self.block_height = min(array.chunks["y"], self.height)
        self._block_width = min(array.chunks["x"], self.width)
        self.tiled = (
            self.block_height * self._block_width <= MAX_TILE_PIXELS
            and max(self.block_height, self._block_width) <= _MAX_CHUNK_SIDE
        )

    def read(self, top: int, left: int, height: int, width: int) -> Block:
        rows = _align_to_chunks(top, height, self.block_height)
        columns = _align_to_chunks(left, width, self._block_width)
        pixels = self._array.read(*self._index, rows, columns)
        window = np.s_[top - rows.start :, left - columns.start :]
        opacity = (
            self._find_written_chunks(pixels)
            if self.channel_count == 3 and not self._is_complete
            else None
        )
        return Block(
            _interleave_channels(pixels[window][:height, :width].astype(self.dtype, copy=False)),
            None if opacity is None else opacity[window][:height, :width],
        )

    def _find_written_chunks(self, pixels: np.ndarray) -> np.ndarray | None:
        """Return opacity 0 for all-zero chunks, which would be black on a colour slide."""
        step = np.array([self.block_height, self._block_width])
        opacity = None
        for top, left in np.argwhere(~pixels[:: step[0], :: step[1]].any(axis=2)) * step:
            chunk = np.s_[top : top + step[0], left : left + step[1]]
            if not pixels[chunk].any():
                if opacity is None:
                    opacity = np.full(pixels.shape[:2], OPAQUE, np.uint8)
                opacity[chunk] = 0
        return opacity

    def get_sample_windows(self) -> list[Window]:
        return [
            (top, left, height, width)
            for top, height in _space_chunks(self.height, self.block_height)
            for left, width in _space_chunks(self.width, self._block_width)
        ]


def _interleave_channels(pixels: np.ndarray) -> np.ndarray:
    """Return a C-contiguous copy. cv2.merge is several times faster than NumPy on planar data."""
    if pixels.strides[1] != pixels.itemsize or not 1 < pixels.shape[2] <= _MAX_MERGE_CHANNELS:
        return pixels.copy()
    planes = pixels.view(f"u{pixels.itemsize}").transpose(2, 0, 1)
    return cv2.merge(list(planes)).view(pixels.dtype)


def _align_to_chunks(start: int, length: int, step: int) -> slice:
    return slice(start - start % step, -(-(start + length) // step) * step)


def _space_chunks(length: int, step: int) -> list[tuple[int, int]]:
    """Return the start and length of a few evenly spaced chunks along one axis."""
    centres = (np.arange(_SAMPLE_GRID) + 0.5) * length / _SAMPLE_GRID
    starts = sorted({int(middle // step) * step for middle in centres})
    return [(start, min(step, length - start)) for start in starts]
