"""Shared parts of the built-in readers: scene metadata, scene names and associated images."""

import dataclasses
import functools
import math
import re
from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Self

from cellflow.arrays.appearance import RGB, default_channel_names
from cellflow.errors import ImageError
from cellflow.readers.pixel_size import Spacing
from cellflow.readers.planes import Plane
from cellflow.readers.sources import Level, StackSource, estimate_background
from cellflow.readers.validation import check_image, make_corrupt_error, wrap_decode_errors
from cellflow.stages import ImageInfo, Reader, Source

_PLACEHOLDER_NAME = re.compile(r"(channel|ch|c)?[\s:_-]*(\d{0,2}(:\d+)?)", re.I)
_ASSOCIATED_TITLE = re.compile(
    r"(^|[\s\[(-])(label|macro|thumbnail|overview|preview)([ _]image)?[\])]?\s*$", re.I
)
_COLOUR_NAME = re.compile(r"(?:channel[\s_-]*)?(r|g|b|red|green|blue)(?:[\s_-]*channel)?", re.I)
_ASPECT_TOLERANCE = 0.02
_MAX_ASSOCIATED_PIXELS = 4096 * 2048


@dataclass(frozen=True)
class Scene:
    """The planes and metadata of one image.

    `name` distinguishes it within its series, such as "t3". With `keep_names`, names such as "ch1"
    are not treated as placeholders, so three such channels are not taken for RGB.
    """

    levels: Sequence[Level]
    name: str = ""
    channel_names: Sequence[str] = ()
    spacing: Spacing = None
    notes: tuple[str, ...] = ()
    bit_depth: int | None = None
    keep_names: bool = False

    @property
    def plane(self) -> Plane:
        """The first plane at full resolution."""
        return self.levels[0][0][0]

    @property
    def channel_count(self) -> int:
        return sum(planes[0].channel_count for planes in self.levels[0])

    def get_info(self) -> ImageInfo:
        plane, groups = self.plane, self.levels[0]
        check_image(plane.height, plane.width, self.channel_count, plane.dtype)
        if len({(p.height, p.width, p.dtype) for planes in groups for p in planes}) > 1:
            raise make_corrupt_error("the planes of one image differ in size or pixel type")
        notes, mpp = list(self.notes), None
        if (depth := max(map(len, groups))) > 1:
            notes.append(
                f"{depth} z planes merged: maximum, or extended depth of field if bright-field"
            )
        if self.spacing and math.isclose(*self.spacing, rel_tol=_ASPECT_TOLERANCE):
            mpp = self.spacing[0]
        elif self.spacing:
            notes.append(
                "no pixel size: pixels of {:g} x {:g} µm are not square".format(*self.spacing)
            )
        has_bit_depth = (
            plane.dtype.kind in "ui" and 0 < (self.bit_depth or 0) < 8 * plane.dtype.itemsize
        )
        return ImageInfo(
            plane.height,
            plane.width,
            self._resolve_channel_names(),
            plane.dtype.name,
            mpp,
            self.name,
            tuple(_compute_downsample(plane, level[0][0]) for level in self.levels),
            plane.tiled,
            "; ".join(notes),
            self.bit_depth if has_bit_depth else None,
        )

    def open_source(self) -> Source:
        order = self._rgb_order
        return StackSource(self.get_info(), self.levels, None if order == [0, 1, 2] else order)

    def with_prefix(self, prefix: str) -> Self:
        return dataclasses.replace(self, name=join_scene_name(prefix, self.name))

    @functools.cached_property
    def _rgb_order(self) -> list[int] | None:
        """The indices of red, green and blue, if the channels are those of a colour image.

        Fluorescence channels that are named by colour keep their stored order.
        """
        matches = (_COLOUR_NAME.fullmatch(name.strip()) for name in self.channel_names)
        initials = "".join(match[1][0].lower() if match else "?" for match in matches)
        if sorted(initials) != ["b", "g", "r"] or self.channel_count != len(RGB):
            return None
        if initials != "rgb" and not estimate_background(self.levels[0], is_rgb=True).any():
            return None
        return [initials.index(initial) for initial in "rgb"]

    def _resolve_channel_names(self) -> tuple[str, ...]:
        names, count = [name.strip() for name in self.channel_names], self.channel_count
        keys = [name.lower() for name in names]
        is_unnamed = all(map(_PLACEHOLDER_NAME.fullmatch, names)) or (count, len(set(keys))) == (
            3,
            1,
        )
        if len(names) != count or (is_unnamed and not self.keep_names):
            return default_channel_names(count)
        if self._rgb_order:
            return RGB
        return tuple(
            name if name and keys.count(name.lower()) == 1 else f"{name or 'channel'}{index}"
            for index, name in enumerate(names)
        )


@dataclass(frozen=True)
class Series:
    """Scenes of one size, such as the time points of a position. `title` comes from the file."""

    scenes: Sequence[Scene]
    title: str = ""


class SceneReader(Reader):
    """A reader whose subclasses only list the planes of a file."""

    needs_local_file: ClassVar[bool] = False

    @abstractmethod
    def find_scenes(self, path: Path, requested: str = "") -> Sequence[Scene]:
        """Return the scenes of a file. If `requested` names one, the others may be omitted."""

    def scenes(self, path: Path) -> list[ImageInfo]:
        with wrap_decode_errors("the header"):
            scenes = self.find_scenes(path)
            if not scenes:
                raise ImageError("the file holds no image of a specimen; remove it from the input")
            if len(scenes) == 1 and scenes[0].name:
                scenes = [dataclasses.replace(scenes[0], name="")]
            return [scene.get_info() for scene in scenes]

    def open(self, path: Path, scene: str = "") -> Source:
        with wrap_decode_errors("the header"):
            scenes = self.find_scenes(path, scene)
            for candidate in scenes:
                if candidate.name == scene:
                    return candidate.open_source()
            if len(scenes) == 1 and not scene:
                return dataclasses.replace(scenes[0], name="").open_source()
        names = [repr(info.scene) for info in self.scenes(path)]
        choices = ", ".join(names[:8]) + (f" and {len(names) - 8} more" if len(names) > 8 else "")
        raise ImageError(f"the file has no scene '{scene}'; choose from {choices}")


def join_scene_name(*components: str) -> str:
    return "_".join(filter(None, components))


def select_specimen_scenes(all_series: Sequence[Series]) -> list[Scene]:
    """Drop labels, macros and thumbnails, and prefix the remaining scenes with s0, s1, ..."""
    if len(all_series) == 1:
        return list(all_series[0].scenes)
    non_empty = {index: series for index, series in enumerate(all_series) if series.scenes}
    candidates = {i: s for i, s in non_empty.items() if not _ASSOCIATED_TITLE.search(s.title)}
    if not (candidates := candidates or non_empty):
        return []
    main = max((series.scenes[0] for series in candidates.values()), key=_get_area)
    selected = {i: s for i, s in candidates.items() if not _is_associated_image(s, main)}
    skipped_count = len(non_empty) - len(selected)
    notes = (f"{skipped_count} image(s) skipped as thumbnail, label or macro",) * bool(
        skipped_count
    )
    return [
        dataclasses.replace(scene, notes=scene.notes + notes).with_prefix(
            f"s{index}" if len(selected) > 1 else ""
        )
        for index, series in selected.items()
        for scene in series.scenes
    ]


def _is_associated_image(series: Series, main: Scene) -> bool:
    """Return whether an untitled series looks like a thumbnail of `main`, or a slide label."""
    scene = series.scenes[0]
    small, large, area = scene.plane, main.plane, _get_area(scene)
    is_flat = len(series.scenes) == len(scene.levels) == len(scene.levels[0][0]) == 1
    if not is_flat or 4 * area > _get_area(main) or area > _MAX_ASSOCIATED_PIXELS:
        return False
    is_rgb8 = small.dtype == "uint8" and scene.channel_count == len(RGB)
    main_is_slide = len(main.levels) > 1 or (large.tiled and not small.tiled)
    has_same_aspect = abs(small.width * large.height / large.width - small.height) <= 1
    has_other_format = (small.dtype, small.channel_count) != (large.dtype, large.channel_count)
    is_thumbnail = has_same_aspect and (
        main_is_slide or has_other_format or 16 * area <= _get_area(main)
    )
    return is_thumbnail or (main_is_slide and is_rgb8)


def _get_area(scene: Scene) -> int:
    return scene.plane.height * scene.plane.width


def _compute_downsample(full: Plane, reduced: Plane) -> float:
    """Return a level's factor, snapped to an integer if the sizes differ only by rounding."""
    factor = (full.height + full.width) / (reduced.height + reduced.width)
    for integer in (2 ** round(math.log2(factor)), round(factor)):
        errors = full.height / integer - reduced.height, full.width / integer - reduced.width
        if max(map(abs, errors)) < 1:
            return float(integer)
    return factor
