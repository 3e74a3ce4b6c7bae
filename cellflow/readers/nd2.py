"""Read Nikon ND2 through the nd2 package."""

import collections
import itertools
import math
import threading
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from cellflow.arrays.appearance import RGB
from cellflow.readers import pixel_size
from cellflow.readers.planes import Block, Plane
from cellflow.readers.scene import Scene, SceneReader, join_scene_name
from cellflow.readers.signatures import load_cached
from cellflow.readers.validation import (
    check_block,
    check_image,
    check_plane_count,
    import_extra,
    make_corrupt_error,
    wrap_decode_errors,
)

_FRAME_AXES = "CYXS"
_SCENE_PREFIXES = {"P": "s", "T": "t"}


class Nd2Reader(SceneReader):
    """Nikon ND2, with a scene for each position and time point."""

    needs_local_file = True

    def find_scenes(self, path: Path, requested: str = "") -> Sequence[Scene]:
        return load_cached(_read_scenes, path)


def _read_scenes(path: Path) -> list[Scene]:
    with import_extra("nd2", "nd2").ND2File(path) as file:
        frames = _FrameReader(file, path.stat().st_size)
        loops = {axis: size for axis, size in file.sizes.items() if axis not in _FRAME_AXES}
        names, spacing = _read_channel_names(file), _read_spacing(file)
        bit_depth = file.attributes.bitsPerComponentSignificant
        check_plane_count(declared_count := math.prod(loops.values()))
        count = (
            declared_count if file.is_legacy else min(declared_count, file.attributes.sequenceCount)
        )
    notes = (f"holds {count} of {declared_count} frames; the rest were not written",) * (
        count < declared_count
    )
    axes = sorted(loops.keys() - {"Z"})
    stacks = collections.defaultdict(list)
    for index, position in enumerate(itertools.islice(np.ndindex(*loops.values()), count)):
        indices = dict(zip(loops, position, strict=True))
        stacks[tuple(indices[axis] for axis in axes)].append(_FramePlane(frames, index))
    prefixes = [_SCENE_PREFIXES.get(axis, axis.lower()) for axis in axes]
    scenes = []
    for key, planes in sorted(stacks.items()):
        name = join_scene_name(*map("{}{}".format, prefixes, key, strict=True))
        scenes.append(Scene([[planes]], name, names, spacing, notes, bit_depth))
    return scenes


def _read_channel_names(file: Any) -> list[str]:
    names = [item.channel.name for item in getattr(file.metadata, "channels", None) or ()]
    if file.components_per_channel != len(RGB):
        return names
    return [f"{name} {colour}" for name in names for colour in RGB] * (len(names) > 1)


def _read_spacing(file: Any) -> pixel_size.Spacing:
    """nd2 reports 1 µm for an uncalibrated image, which must give None."""
    channels = getattr(file.metadata, "channels", None)
    x, y, _ = file.voxel_size()
    is_calibrated = channels[0].volume.axesCalibrated[0] if channels else (x, y) != (1, 1)
    return pixel_size.from_size(x, y, "um") if is_calibrated else None


class _FrameReader:
    """The file is memory-mapped only while a window is copied, which keeps the RSS low."""

    def __init__(self, file: Any, file_bytes: int) -> None:
        self._file, self._lock, attributes = file, threading.Lock(), file.attributes
        self.height, self.width, self.dtype = attributes.heightPx, attributes.widthPx, file.dtype
        self._samples = file.components_per_channel
        self.channel_count = attributes.componentCount
        self.is_raw = not file.is_legacy and attributes.compressionType != "lossless"
        check_image(self.height, self.width, self.channel_count, self.dtype)
        pixels, pixel_bytes = self.height * self.width, self.channel_count * self.dtype.itemsize
        if not self.is_raw:
            check_block(pixels, pixel_bytes, file_bytes)
        # nd2 would return zeros for missing frames.
        elif (expected_bytes := pixels * pixel_bytes * attributes.sequenceCount) > file_bytes:
            raise make_corrupt_error(
                f"the file is truncated: it has {file_bytes:,} bytes and needs {expected_bytes:,}"
            )

    def read(self, index: int, rows: slice, columns: slice) -> np.ndarray:
        with self._lock, wrap_decode_errors(f"frame {index}"), self._file as file:
            frame = file.read_frame(index).reshape(-1, self.height, self.width, self._samples)
            channels = frame[:, rows, columns]
            if self._samples != len(RGB):
                return channels.transpose(1, 2, 0, 3).copy().reshape(*channels.shape[1:3], -1)
            colours = [cv2.cvtColor(channel, cv2.COLOR_BGR2RGB) for channel in channels]
        return colours[0] if len(colours) == 1 else np.concatenate(colours, axis=2)


class _FramePlane(Plane):
    def __init__(self, frames: _FrameReader, index: int) -> None:
        self._frames, self._index = frames, index
        self.height, self.width = frames.height, frames.width
        self.channel_count, self.dtype = frames.channel_count, frames.dtype
        self.tiled, self.block_height = frames.is_raw, 1 if frames.is_raw else frames.height

    def read(self, top: int, left: int, height: int, width: int) -> Block:
        window = slice(top, top + height), slice(left, left + width)
        return Block(self._frames.read(self._index, *window))
