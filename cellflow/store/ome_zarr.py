"""Writes sharded Zarr v3 arrays and OME-Zarr 0.5 metadata.

zarr-python needs a whole shard in memory. This writer streams chunks, so shards can be large
enough that a gigapixel image takes a few dozen files. Each shard must have exactly one writer.
"""

import itertools
import json
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO

import google_crc32c
import imagecodecs
import numpy as np

from cellflow.arrays.box import Box
from cellflow.store import files

OME_VERSION = "0.5"
CHUNK_SIZE = 512
_SHARD_SIZES = (2048, 4096, 8192, 16384)
_TARGET_SHARDS_PER_AXIS = 6
_DOWNSAMPLES = (1, 4, 16, 64, 256)
_MAX_TOP_LEVEL_SIZE = 1024
_BYTES_CODEC = {"name": "bytes", "configuration": {"endian": "little"}}
_ZSTD_CODEC = {"name": "zstd", "configuration": {"level": 1, "checksum": False}}


class ShardWriter:
    """Appends compressed chunks to `file`, in any order, and then the shard's index."""

    def __init__(self, file: BinaryIO, array: ShardedArray) -> None:
        self._file, self._chunk_shape = file, array.chunk_shape
        self._dtype = np.dtype(array.dtype).newbyteorder("<")
        chunk_counts = np.floor_divide(array.shard_shape, array.chunk_shape)
        self._index = np.full((*chunk_counts, 2), 2**64 - 1, "<u8")

    def write_block(self, block: np.ndarray, offset: Sequence[int]) -> None:
        """Write `block` at `offset` within the shard, which must be a multiple of the chunk shape.

        Partial chunks are padded with zeros. Unsigned chunks that are all zero are omitted.
        """
        shape = self._chunk_shape
        starts = (range(0, length, size) for length, size in zip(block.shape, shape, strict=True))
        for start in itertools.product(*starts):
            chunk = block[tuple(slice(i, i + n) for i, n in zip(start, shape, strict=True))]
            if self._dtype.kind == "u" and not chunk.max():
                continue
            if chunk.shape != shape:
                partial, chunk = chunk, np.zeros(shape, self._dtype)
                chunk[tuple(map(slice, partial.shape))] = partial
            data = imagecodecs.zstd_encode(chunk.astype(self._dtype, copy=False).tobytes(), level=1)
            index = tuple((a + b) // n for a, b, n in zip(offset, start, shape, strict=True))
            self._index[index] = self._file.tell(), len(data)
            self._file.write(data)

    def write_index(self) -> None:
        index = self._index.tobytes()
        self._file.write(index + google_crc32c.value(index).to_bytes(4, "little"))


@dataclass(frozen=True)
class ShardedArray:
    """A Zarr array at `path`. `axes` has one letter per dimension. Missing chunks read as 0."""

    path: Path
    axes: str
    shape: tuple[int, ...]
    dtype: str
    chunk_shape: tuple[int, ...]
    shard_shape: tuple[int, ...]

    def get_shard_path(self, shard_index: Sequence[int]) -> Path:
        return self.path / ".".join(["c", *map(str, shard_index)])

    @contextmanager
    def open_shard(self, shard_index: Sequence[int], scratch: Path) -> Iterator[ShardWriter]:
        """The shard appears atomically when the context exits without an error."""
        self.path.mkdir(exist_ok=True)
        with files.open_atomic(self.get_shard_path(shard_index), scratch) as file:
            yield (writer := ShardWriter(file, self))
            writer.write_index()

    def write_metadata(self, scratch: Path, **attributes: Any) -> None:
        sharding = {
            "chunk_shape": self.chunk_shape,
            "codecs": [_BYTES_CODEC, _ZSTD_CODEC],
            "index_codecs": [_BYTES_CODEC, {"name": "crc32c"}],
            "index_location": "end",
        }
        metadata = {
            "node_type": "array",
            "shape": self.shape,
            "data_type": self.dtype,
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": self.shard_shape}},
            "chunk_key_encoding": {"name": "default", "configuration": {"separator": "."}},
            "fill_value": np.zeros((), self.dtype).item(),
            "codecs": [{"name": "sharding_indexed", "configuration": sharding}],
            "dimension_names": list(self.axes),
            "attributes": attributes,
        }
        _write_node(self.path, metadata, scratch)


@dataclass(frozen=True)
class PyramidLayout:
    """The levels and shards of an image of `height` x `width` pixels.

    All levels have the same shard grid, so one task writes its shard in every level.
    """

    height: int
    width: int

    @cached_property
    def shard_size(self) -> int:
        target = math.sqrt(self.height * self.width) / _TARGET_SHARDS_PER_AXIS
        return next((size for size in _SHARD_SIZES if size >= target), _SHARD_SIZES[-1])

    @cached_property
    def downsamples(self) -> tuple[int, ...]:
        length = max(self.height, self.width)
        return tuple(d for d in _DOWNSAMPLES if d == 1 or length * 4 / d > _MAX_TOP_LEVEL_SIZE)

    def list_shards(self) -> list[Box]:
        return Box(0, 0, self.height, self.width).split_into_tiles(self.shard_size)

    def get_shard_index(self, shard: Box) -> tuple[int, int]:
        return shard.top // self.shard_size, shard.left // self.shard_size

    def get_array(
        self, path: Path, downsample: int, dtype: str, channel_count: int | None = None
    ) -> ShardedArray:
        """Describe one level, with axes (y, x), or (c, y, x) if `channel_count` is given."""
        shape = math.ceil(self.height / downsample), math.ceil(self.width / downsample)
        shard_size = self.shard_size // downsample
        chunks, shards = (min(CHUNK_SIZE, shard_size),) * 2, (shard_size,) * 2
        if (count := channel_count) is None:
            return ShardedArray(path, "yx", shape, dtype, chunks, shards)
        return ShardedArray(path, "cyx", (count, *shape), dtype, (1, *chunks), (count, *shards))


def build_multiscale(
    axes: str, mpp: float | None, levels: Sequence[tuple[float, float]]
) -> dict[str, Any]:
    """Return one entry of OME-Zarr's `multiscales`.

    `levels` has each level's downsample and the offset of its first pixel's centre, both in
    full-resolution pixels. Level i is stored at the path "i".
    """
    pixel_size, unit = (mpp, {"unit": "micrometer"}) if mpp else (1.0, {})
    datasets = []
    for level, (downsample, offset) in enumerate(levels):
        scale = [1.0 if axis == "c" else pixel_size * downsample for axis in axes]
        translation = [0.0 if axis == "c" else pixel_size * offset for axis in axes]
        transformations = [
            {"type": "scale", "scale": scale},
            {"type": "translation", "translation": translation},
        ]
        datasets.append({"path": str(level), "coordinateTransformations": transformations})
    types = [{"type": "channel"} if axis == "c" else {"type": "space", **unit} for axis in axes]
    axis_list = [{"name": axis, **fields} for axis, fields in zip(axes, types, strict=True)]
    return {"axes": axis_list, "datasets": datasets}


def write_group(path: Path, scratch: Path, **attributes: Any) -> None:
    _write_node(path, {"node_type": "group", "attributes": attributes}, scratch)


def _write_node(path: Path, metadata: dict[str, Any], scratch: Path) -> None:
    path.mkdir(exist_ok=True)
    files.write_atomic(path / "zarr.json", json.dumps({"zarr_format": 3, **metadata}), scratch)
