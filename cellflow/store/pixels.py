"""Image copies as multiscale OME-Zarr, with the axes channel, row and column."""

import itertools
import json
import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from cellflow.arrays.appearance import RGB, standardize_pixels
from cellflow.arrays.box import Box
from cellflow.arrays.grid import Grid
from cellflow.store import files
from cellflow.store.ome_zarr import (
    OME_VERSION,
    PyramidLayout,
    ShardedArray,
    build_multiscale,
    write_group,
)

_READ_SIZE, _MAX_READ_BYTES = 2048, 2**26
_RGB_COLOURS = ("FF0000", "00FF00", "0000FF")
_CHANNEL_COLOURS = ("0080FF", "00FF00", "FF00FF", "FFFF00", "00FFFF", "FF0000")
_DISPLAY_PERCENTILE = 99.9


@dataclass(frozen=True)
class ImagePyramid:
    """An OME-Zarr image at `path`.

    Each level of the source is copied; `source_levels` has its downsample and layout. Further
    levels are computed from the last one.
    """

    path: Path
    source_levels: tuple[tuple[float, PyramidLayout], ...]
    channels: tuple[str, ...]
    dtype: str

    def list_missing_shards(self) -> list[tuple[int, Box]]:
        """Return the source level and box of each shard that `write_shard` has yet to write."""
        missing = []
        for level, (_, layout) in enumerate(self.source_levels):
            arrays = self._get_arrays(level).values()
            paths = {array.path / name for array in arrays for name in files.list_names(array.path)}
            for shard in layout.list_shards():
                index = 0, *layout.get_shard_index(shard)
                if not all(array.get_shard_path(index) in paths for array in arrays):
                    missing.append((level, shard))
        return missing

    def write_shard(
        self, level: int, shard: Box, read: Callable[[Box], np.ndarray], scratch: Path
    ) -> None:
        """Write `shard` of a source `level`, and of the levels computed from it.

        `read(box)` returns (y, x, channel) pixels of that level. The levels are filled
        depth-first, so only a few chunks of each are in memory.
        """
        arrays = self._get_arrays(level)
        downsamples = list(arrays)
        # The source pixels that one block of each level covers.
        block_sizes = [array.chunk_shape[1] * downsample for downsample, array in arrays.items()]
        if len(self.channels) * np.dtype(self.dtype).itemsize * _READ_SIZE**2 <= _MAX_READ_BYTES:
            block_sizes[0] = _READ_SIZE  # avoids decoding source tiles once per chunk

        def write_block(depth: int, box: Box) -> np.ndarray:
            if depth == 0:
                pixels = read(box)
            else:
                size, factor = block_sizes[depth - 1], downsamples[depth] // downsamples[depth - 1]
                children = box.split_into_tiles(size)
                blocks = [_downsample_pixels(write_block(depth - 1, b), factor) for b in children]
                rows = itertools.batched(blocks, math.ceil(box.shape[1] / size), strict=True)
                pixels = np.vstack([np.hstack(row) for row in rows])
            top, left = (edge // downsamples[depth] for edge in box.relative_to(shard)[:2])
            writers[depth].write_block(pixels.transpose(2, 0, 1), (0, top, left))
            return pixels

        index = 0, *self.source_levels[level][1].get_shard_index(shard)
        with ExitStack() as stack:
            writers = [stack.enter_context(a.open_shard(index, scratch)) for a in arrays.values()]
            for box in shard.split_into_tiles(block_sizes[-1]):
                write_block(len(arrays) - 1, box)

    def write_metadata(self, mpp: float | None, provenance: dict[str, str], scratch: Path) -> None:
        """Complete the image. No other metadata of the source is copied."""
        import zarr

        levels = []
        for level, (source_downsample, _) in enumerate(self.source_levels):
            for factor, array in self._get_arrays(level).items():
                array.write_metadata(scratch)
                levels.append((source_downsample * factor, (source_downsample * factor - 1) / 2))
        multiscale = build_multiscale("cyx", mpp, levels)
        # A run reads only the source's levels, so that it finds the same cells in the copy.
        multiscale["metadata"] = {"source_levels": len(self.source_levels)}
        channels = _build_channel_metadata(self.channels, zarr.open_array(array.path, mode="r"))
        omero = {"channels": channels, "rdefs": {"model": "color"}}
        ome = {"version": OME_VERSION, "multiscales": [multiscale], "omero": omero}
        write_group(self.path, scratch, ome=ome, cellflow=provenance)

    def _get_arrays(self, level: int) -> dict[int, ShardedArray]:
        """Return the arrays that come from source `level`, by their downsample relative to it."""
        layout, channel_count = self.source_levels[level][1], len(self.channels)
        downsamples = layout.downsamples if level == len(self.source_levels) - 1 else (1,)
        return {
            downsample: layout.get_array(self.path / str(i), downsample, self.dtype, channel_count)
            for i, downsample in enumerate(downsamples, level)
        }


def read_provenance(group: Path) -> dict[str, str]:
    """Return the source fingerprints of `group`; empty if it is missing or not cellflow's."""
    try:
        return dict(json.loads((group / "zarr.json").read_bytes())["attributes"]["cellflow"])
    except FileNotFoundError, NotADirectoryError, ValueError, KeyError, TypeError:
        return {}


def _downsample_pixels(pixels: np.ndarray, factor: int) -> np.ndarray:
    grid = Grid(pixels.shape[0], pixels.shape[1], None, float(factor))
    return grid.resample(standardize_pixels(pixels), grid.box).astype(pixels.dtype, copy=False)


def _build_channel_metadata(channels: Sequence[str], top_level: Any) -> list[dict[str, Any]]:
    """Return each channel's name, display colour and display range, for `omero.channels`."""
    count, is_rgb = len(channels), tuple(channels) == RGB
    colours = _RGB_COLOURS if is_rgb else ("FFFFFF",) if count == 1 else _CHANNEL_COLOURS
    if is_rgb and top_level.dtype == np.uint8:
        ranges = np.tile([0.0, 255.0, 255.0], (count, 1))
    else:
        planes = (standardize_pixels(top_level[index]) for index in range(count))
        ranges = np.array([np.percentile(plane, [0, _DISPLAY_PERCENTILE, 100]) for plane in planes])
    if is_rgb:
        ranges[:] = 0, *ranges[:, 1:].max(axis=0)
    items = []
    for index, (low, high, maximum) in enumerate(ranges.tolist()):
        high = next(value for value in (high, maximum, low + 1) if value > low)
        window = {"min": low, "max": max(high, maximum), "start": low, "end": high}
        colour = colours[index % len(colours)]
        items.append({"label": channels[index], "color": colour, "window": window, "active": True})
    return items
