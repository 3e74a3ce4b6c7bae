"""Join separate image files into the channels of one image."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

from cellflow.errors import CellflowError, ImageError
from cellflow.readers.channel_files import Channel, list_channels
from cellflow.readers.paths import as_path
from cellflow.readers.planes import Block, Plane, Window
from cellflow.readers.scene import Scene, SceneReader
from cellflow.readers.selection import select_reader
from cellflow.readers.signatures import localize_path


class ChannelFilesReader(SceneReader):
    """Hamamatsu NDPIS and Aperio AFI sets, which list one slide file per channel."""

    def find_scenes(self, path: Path, requested: str = "") -> Sequence[Scene]:
        return _join_channels(list_channels(str(path)))


class ImagePathReader(SceneReader):
    """Reads the plate field or the manifest row that `image_path` denotes."""

    image_path: str

    def find_scenes(self, path: Path, requested: str = "") -> Sequence[Scene]:
        return _join_channels(list_channels(self.image_path))


class _IntensityPlane(Plane):
    """A pseudo-coloured RGB plane as one channel: the maximum of its samples."""

    channel_count = 1

    def __init__(self, colour: Plane) -> None:
        self._colour, self.height, self.width = colour, colour.height, colour.width
        self.dtype, self.block_height, self.tiled = colour.dtype, colour.block_height, colour.tiled

    def read(self, top: int, left: int, height: int, width: int) -> Block:
        pixels, opacity = self._colour.read(top, left, height, width)
        return Block(pixels.max(axis=2, keepdims=True), opacity)

    def get_sample_windows(self) -> list[Window]:
        return self._colour.get_sample_windows()


def _join_channels(channels: Sequence[Channel]) -> list[Scene]:
    """Return one joined scene for each scene of the files, such as each time point."""
    files = [[_find_file_scenes(path) for path in channel.paths] for channel in channels]
    first_path, first = channels[0].paths[0], _describe_layout(files[0][0])
    for channel, stack in zip(channels, files, strict=True):
        for path, scenes in zip(channel.paths, stack, strict=True):
            if (layout := _describe_layout(scenes)) != first:
                raise ImageError(
                    f"the files of one image differ: {as_path(first_path).name} has {first}, "
                    f"and {as_path(path).name} has {layout}"
                )
    return [
        _join_scenes(channels, [[scenes[index] for scenes in stack] for stack in files])
        for index in range(len(files[0][0]))
    ]


def _find_file_scenes(path: str) -> Sequence[Scene]:
    file = as_path(path)
    reader = select_reader(file)
    if not isinstance(reader, SceneReader) or isinstance(reader, ChannelFilesReader):
        raise ImageError(f"{file.name} cannot be a channel file; convert it to TIFF")
    try:
        scenes = reader.find_scenes(localize_path(file) if reader.needs_local_file else file)
    except FileNotFoundError:
        raise CellflowError(f"the channel file {file} does not exist") from None
    except ImageError as error:
        raise ImageError(f"{file.name}: {error}") from error
    if not scenes or any(len(s.levels[0]) > 1 or s.channel_count not in (1, 3) for s in scenes):
        raise ImageError(f"{file.name} must hold exactly one channel to be a channel file")
    return scenes


def _describe_layout(scenes: Sequence[Scene]) -> str:
    plane = scenes[0].plane
    return f"{len(scenes)} scene(s) of {plane.width} x {plane.height} {plane.dtype.name} pixels"


def _join_scenes(channels: Sequence[Channel], stacks: list[list[Scene]]) -> Scene:
    """`stacks` has, for each channel, the scene of each of its files."""
    scenes = [scene for stack in stacks for scene in stack]
    levels = []
    for level in range(min(len(scene.levels) for scene in scenes)):
        groups = [[p for scene in stack for p in scene.levels[level][0]] for stack in stacks]
        if len({(plane.height, plane.width) for planes in groups for plane in planes}) == 1:
            levels.append(
                [[p if p.channel_count == 1 else _IntensityPlane(p) for p in g] for g in groups]
            )
    names = [
        channel.name or next(iter(stack[0].channel_names), "")
        for channel, stack in zip(channels, stacks, strict=True)
    ]
    if len(set(names)) == 1 < len(names):
        names = [""] * len(names)
    names = [
        name if name and names.count(name) == 1 else f"{name}_{channel.fallback_name}".strip("_")
        for name, channel in zip(names, channels, strict=True)
    ]
    spacings = [*(channel.spacing for channel in channels), *(scene.spacing for scene in scenes)]
    return dataclasses.replace(
        scenes[0],
        levels=levels,
        channel_names=names,
        spacing=next(filter(None, spacings), None),
        notes=(f"joined from {len(scenes)} files",) * (len(scenes) > 1),
        bit_depth=max(scene.bit_depth or 8 * scene.plane.dtype.itemsize for scene in scenes),
        keep_names=True,
    )
