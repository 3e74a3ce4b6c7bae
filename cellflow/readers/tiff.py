"""Find the scenes of a TIFF file. tifffile parses the structure; `tiff_planes` reads the pixels."""

import math
import struct
from pathlib import Path
from typing import BinaryIO

import numpy as np
from tifffile import TiffFile, TiffPageSeries

from cellflow.readers import tiff_metadata
from cellflow.readers.ome_tiff import read_ome_series
from cellflow.readers.planes import Plane, apply_orientation
from cellflow.readers.scene import Scene, Series, join_scene_name, select_specimen_scenes
from cellflow.readers.signatures import localize_path
from cellflow.readers.tiff_pages import find_channel_pages
from cellflow.readers.tiff_planes import RowPagesPlane, TiffPlane, open_tiff
from cellflow.readers.validation import check_plane_count, make_corrupt_error

_SCENE_PREFIXES = {"T": "t", "R": "p", "P": "p", "I": "page", "Q": "page"}
_MAX_TRAILING_CHANNELS = 64


def read_tiff_scenes(path: Path, file: BinaryIO) -> list[Scene]:
    """Return the specimen scenes of the open TIFF `file`."""
    with open_tiff(file) as tiff:
        _check_page_chain(tiff)
        if tiff.is_bif or tiff.is_scn or tiff.is_trestle:
            # These formats have overlapping or positioned tiles, which OpenSlide stitches.
            from cellflow.readers.open_slide import OpenSlideReader

            return list(OpenSlideReader().find_scenes(localize_path(path)))
        if tiff.is_philips:
            return [_read_philips_scene(path, tiff)]
        all_series = read_ome_series(path, tiff) if tiff.is_ome else []
        if not all_series:
            _check_imagej_stack(tiff)
            all_series = [_read_series(path, tiff, series) for series in tiff.series]
            all_series = _merge_named_pages(tiff, all_series)
        return select_specimen_scenes(all_series)


def _check_page_chain(tiff: TiffFile) -> None:
    """Check that the last IFD ends the chain. tifffile ignores a link to a missing page."""
    file, layout = tiff.filehandle, tiff.tiff
    if len(tiff.pages) and (position := tiff.pages.next_page_offset) is not None:
        file.seek(position)
        link = file.read(layout.offsetsize)
        if len(link) == layout.offsetsize and not struct.unpack(layout.offsetformat, link)[0]:
            return
    raise make_corrupt_error(f"the file is truncated or corrupt after {len(tiff.pages)} pages")


def _check_imagej_stack(tiff: TiffFile) -> None:
    """Check for missing planes. tifffile reads such a stack as a plain TIFF."""
    plane_count = (tiff.imagej_metadata or {}).get("images", 1)
    if plane_count > len(tiff.pages) and tiff.series[0].kind != "imagej":
        raise make_corrupt_error(
            f"the file is truncated: it lacks some of its {plane_count} planes"
        )


def _read_philips_scene(path: Path, tiff: TiffFile) -> Scene:
    """Crop each level's padding to whole tiles. Untiled pages are the label and the macro."""
    spacing, factors = tiff_metadata.parse_philips_xml(tiff.pages.first.description)
    pages = (page.aspage() for page in tiff.pages)
    full, *reduced = (TiffPlane(path, page) for page in pages if page.is_tiled)
    levels = [full]
    for plane, factor in zip(reduced, factors[1:], strict=False):
        height, width = full.height // factor, full.width // factor
        if factor > 1 and 0 < height <= plane.height and 0 < width <= plane.width:
            plane.height, plane.width = height, width
            levels.append(plane)
    return Scene([[[plane]] for plane in levels], spacing=spacing)


def _read_series(path: Path, tiff: TiffFile, series: TiffPageSeries) -> Series:
    if not tiff_metadata.is_specimen(tiff, series):
        return Series([])
    page = series.keyframe
    axes, shape = _get_stack_axes(series)
    levels = [_create_planes(path, level, math.prod(shape)) for level in series.levels]
    if series.axes == "QYX" and _has_trailing_channels(series.shape):
        return Series([Scene([[[RowPagesPlane(levels[0])]]])])
    if not page.is_tiled and len(levels) == 1:
        orientation = page.tags.valueof("Orientation")
        levels = [[apply_orientation(plane, orientation) for plane in levels[0]]]
    names = tiff_metadata.read_channel_names(tiff, series)
    notes: tuple[str, ...] = ()
    if pages := find_channel_pages(tiff, series, axes, levels[0]):
        axes, (names, notes) = "C", pages
    spacing = tiff_metadata.read_spacing(tiff, page)
    bit_depth = tiff_metadata.read_bit_depth(tiff, page)
    scenes = []
    for name, indices in _split_scenes(axes, shape):
        stacks = [[[planes[index] for index in stack] for stack in indices] for planes in levels]
        scenes.append(Scene(stacks, name, names, spacing, notes, bit_depth))
    return Series(scenes, series.name or page.description[:40])


def _merge_named_pages(tiff: TiffFile, all_series: list[Series]) -> list[Series]:
    """Join single-page series of one format into channels, if each has a distinct page name.

    tifffile makes a series of each page that was written with its own metadata.
    """
    scenes = [scene for series in all_series for scene in series.scenes]
    if not 1 < len(scenes) == len(all_series) == len(tiff.pages):
        return all_series
    formats = {(s.plane.height, s.plane.width, s.plane.dtype, s.channel_count) for s in scenes}
    if len(formats) > 1 or scenes[0].channel_count > 1:
        return all_series
    if not (names := tiff_metadata.read_page_names([series.keyframe for series in tiff.series])):
        return all_series
    level = [scene.levels[0][0] for scene in scenes]
    return [Series([Scene([level], "", names, scenes[0].spacing, (), scenes[0].bit_depth)])]


def _has_trailing_channels(shape: tuple[int, ...]) -> bool:
    return shape[2] <= _MAX_TRAILING_CHANNELS and 4 * shape[2] <= min(shape[:2])


def _get_stack_axes(series: TiffPageSeries) -> tuple[str, tuple[int, ...]]:
    """Return the letters and lengths of the axes of length > 1 along which pages are stacked."""
    page_size, count = series.keyframe.size, len(series.shape)
    while count and math.prod(series.shape[count:]) < page_size:
        count -= 1
    axes = [axis for axis in range(count) if series.shape[axis] > 1]
    return "".join(series.axes[axis] for axis in axes), tuple(series.shape[axis] for axis in axes)


def _create_planes(path: Path, series: TiffPageSeries, count: int) -> list[Plane]:
    check_plane_count(count)
    if len(series) == 1 and count > 1 and series.keyframe.is_final:
        return [TiffPlane(path, series.keyframe, stack_index=index) for index in range(count)]
    pages = [page for page in series if page is not None]
    if len(pages) != count:
        raise make_corrupt_error(
            f"the file is truncated: it has {len(pages)} of its {count} planes"
        )
    return [TiffPlane(path, page) for page in pages]


def _split_scenes(axes: str, shape: tuple[int, ...]) -> list[tuple[str, list[list[int]]]]:
    """Return each scene's name and its plane indices by channel and z."""
    channel_axes = [index for index, axis in enumerate(axes) if axis in "CS"]
    z_axes = [index for index, axis in enumerate(axes) if axis == "Z"]
    scene_axes = [index for index in range(len(axes)) if index not in channel_axes + z_axes]
    indices = np.arange(math.prod(shape)).reshape(shape)
    indices = indices.transpose(scene_axes + channel_axes + z_axes)
    prefixes = [_SCENE_PREFIXES.get(axes[index], axes[index].lower()) for index in scene_axes]
    return [
        (
            join_scene_name(*map("{}{}".format, prefixes, position, strict=True)),
            indices[position].reshape(-1, math.prod(shape[index] for index in z_axes)).tolist(),
        )
        for position in np.ndindex(indices.shape[: len(scene_axes)])
    ]
