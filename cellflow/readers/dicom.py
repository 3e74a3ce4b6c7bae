"""Read DICOM whole-slide images, whose levels, channels and planes are files of one series."""

import collections
import itertools
import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from cellflow.arrays.appearance import RGB
from cellflow.errors import ImageError
from cellflow.readers.dicom_instance import Instance
from cellflow.readers.dicom_series import scan_slides
from cellflow.readers.paths import read_ranges
from cellflow.readers.planes import Block, MosaicPlane, compute_coverage
from cellflow.readers.scene import Scene, SceneReader
from cellflow.readers.signatures import load_cached
from cellflow.readers.sources import Level
from cellflow.readers.validation import (
    check_coverage,
    check_plane_count,
    make_corrupt_error,
    wrap_decode_errors,
)

_SCALE_TOLERANCE = 0.01
_ORIGIN_TOLERANCE_PX = 16


class DicomReader(SceneReader):
    """DICOM whole-slide images, from any file of the series or from its directory."""

    def find_scenes(self, path: Path, requested: str = "") -> Sequence[Scene]:
        path.stat()
        if path.is_dir():
            slides = {files[0] for files in scan_slides(path).values() if files}
            if len(slides) != 1:
                raise ImageError(
                    f"the directory holds {len(slides)} DICOM slides, not one; give a file"
                )
            path = path / slides.pop()
        return load_cached(_read_scenes, path)


def _read_scenes(path: Path) -> list[Scene]:
    names = scan_slides(path.parent).get(path.name, (path.name,))
    instances = [
        _read_instance(path.with_name(name), is_only_file=len(names) == 1) for name in names
    ]
    distinct = {
        instance.header.get("SOPInstanceUID", instance.path): instance for instance in instances
    }
    regions = _group_by_region(list(distinct.values()))
    return [
        _create_scene(instance).with_prefix(f"s{n}" * (len(regions) > 1))
        for n, instance in enumerate(regions)
    ]


def _read_instance(path: Path, *, is_only_file: bool) -> Instance:
    try:
        with wrap_decode_errors("the header"):
            return Instance(path)
    except ImageError as error:
        raise error if is_only_file else ImageError(f"{path.name}: {error}") from error.__cause__


def _group_by_region(instances: Sequence[Instance]) -> list[list[Instance]]:
    """Group instances by their origin on the slide, with the finest of each group first."""
    regions: list[list[Instance]] = []
    for instance in sorted(
        instances, key=lambda instance: (_get_pixel_size(instance), -instance.width)
    ):
        tolerance_um = _ORIGIN_TOLERANCE_PX * _get_pixel_size(instance)
        near = (r for r in regions if math.dist(r[0].origin_um, instance.origin_um) <= tolerance_um)
        if region := next(near, None):
            region.append(instance)
        elif not (regions and _is_pyramid_level(instance, regions[0][0])):
            regions.append([instance])
    return regions


def _get_pixel_size(instance: Instance) -> float:
    return instance.spacing[0] if instance.spacing else math.inf


def _is_pyramid_level(instance: Instance, finest: Instance) -> bool:
    coarser = _get_pixel_size(instance) > (1 + _SCALE_TOLERANCE) * _get_pixel_size(finest)
    return coarser and "RESAMPLED" in instance.header.get("ImageType", ())


def _create_scene(instances: list[Instance]) -> Scene:
    full = instances[0]
    by_size = collections.defaultdict(list)
    for instance in instances:
        by_size[instance.height, instance.width].append(instance)
    finest, *others = by_size.values()
    channels = _create_channels(finest, full.height, full.width)
    levels: list[Level] = [list(channels.values())]
    for level_files in others:
        if (size := _get_level_size(level_files[0], full)) and size[1] < levels[-1][0][0].width:
            level = _create_channels(level_files, *size)
            if level.keys() == channels.keys():
                levels.append([level[key] for key in channels])
    descriptions = {
        key: description for instance in instances for key, description in instance.paths.items()
    }
    names = [descriptions.get(key, key) for key in channels]
    if full.format.shape[2] == len(RGB):
        names = [f"{name} {colour}" for name in names for colour in RGB] * (len(names) > 1)
    skipped_count = len(descriptions.keys() - channels.keys())
    notes = (f"{skipped_count} optical path(s) skipped: not at full resolution",) * bool(
        skipped_count
    )
    return Scene(levels, "", names, full.spacing, notes, full.header.get("BitsStored"))


def _get_level_size(level: Instance, full: Instance) -> tuple[int, int] | None:
    """Return a level's size without padding, or None if it does not cover the whole image."""
    factor = _get_pixel_size(level) / _get_pixel_size(full)
    if not 1 + _SCALE_TOLERANCE < factor < math.inf:
        factor = full.width / level.width
    height, width = (math.ceil(side / factor - 0.01) for side in (full.height, full.width))
    if min(level.height - height, level.width - width) < -2 or not height * width:
        return None
    return min(height, level.height), min(width, level.width)


def _create_channels(
    files: list[Instance], height: int, width: int
) -> dict[str, list[_FramePlane]]:
    """Return the focal planes of each optical path."""
    _check_complete(files)
    positions = [instance.locate_frames() for instance in files]
    paths, corners = (np.concatenate(column) for column in zip(*positions, strict=True))
    frames = np.array(
        [(n, f) for n, (frame_paths, _) in enumerate(positions) for f in range(len(frame_paths))]
    )
    sides = np.array([instance.format.shape[:2] for instance in files])[frames[:, 0]]
    check_coverage(height * width, int(sides.prod(axis=1).sum()))
    boxes, channels = np.hstack([corners, corners + sides]), {}
    declared_paths = itertools.chain(
        *(instance.paths for instance in files), np.unique(paths).tolist()
    )
    for key in dict.fromkeys(declared_paths):
        selection = np.flatnonzero(paths == key)
        if planes := [selection[layer] for layer in _split_focal_planes(corners[selection])]:
            channels[key] = [_FramePlane(files, frames[p], height, width, boxes[p]) for p in planes]
    return channels


def _check_complete(files: list[Instance]) -> None:
    """Check for missing frames. A TILED_FULL image may be a concatenation of several files."""
    concatenations = collections.defaultdict(list)
    for instance in files:
        concatenations[instance.header.get("ConcatenationUID", instance.path)].append(instance)
    for first, *rest in concatenations.values():
        frame_count = first.frame_count + sum(instance.frame_count for instance in rest)
        expected = int(first.header.get("InConcatenationTotalNumber") or 1)
        if 1 + len(rest) < expected or (
            not first.is_sparse and frame_count < math.prod(first.grid)
        ):
            raise make_corrupt_error(
                f"frames of the slide are missing: {first.path.name} needs more"
            )
        check_plane_count(math.prod(first.grid[:2]))


def _split_focal_planes(corners: np.ndarray) -> Iterator[np.ndarray]:
    """Frames at one position are focal planes. Their z offsets vary with the tissue surface."""
    order = np.lexsort(corners.T[::-1])
    is_first = np.diff(corners[order], axis=0, prepend=corners[order[:1]] - 1).any(axis=1)
    starts = np.flatnonzero(is_first)
    depths = np.diff(starts, append=len(order))
    for depth in range(depths.max(initial=0)):
        starts, depths = starts[depths > depth], depths[depths > depth]
        yield order[starts + depth]


class _FramePlane(MosaicPlane):
    """`frames` has the file index and the frame index of each tile."""

    def __init__(
        self, files: list[Instance], frames: np.ndarray, height: int, width: int, boxes: np.ndarray
    ) -> None:
        super().__init__(height, width, boxes)
        self._files, self._frames = files, frames
        first = files[frames[0, 0]].format
        self.channel_count, self.dtype = first.shape[2], first.dtype

    def read(self, top: int, left: int, height: int, width: int) -> Block:
        pixels = np.zeros((height, width, self.channel_count), self.dtype)
        indices, crops = self.find_tiles(top, left, height, width)
        for file in np.unique(self._frames[indices, 0]).tolist():
            selection, instance = self._frames[indices, 0] == file, self._files[file]
            stored = _read_frames(instance, self._frames[indices[selection], 1])
            tiles = zip(
                self.boxes[indices[selection]].tolist(),
                crops[selection].tolist(),
                stored,
                strict=True,
            )
            for (y, x, _, _), (first, start, last, end), data in tiles:
                with wrap_decode_errors(f"the tile at x {x}, y {y}"):
                    tile = instance.decode_frame(data)[top + first - y :, left + start - x :]
                    pixels[first:last, start:end] = tile[: last - first, : end - start]
        return Block(pixels, compute_coverage(crops, height, width))


def _read_frames(instance: Instance, frames: np.ndarray) -> Iterator[bytes]:
    with wrap_decode_errors("the frame offset table"):
        starts, ends = instance.frame_offsets[frames], instance.frame_offsets[frames + 1]
    return read_ranges(instance.path, starts.tolist(), (ends - starts).tolist())
