"""Read MRXS, SCN, BIF and Trestle slides, whose tiles OpenSlide positions and stitches."""

import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from cellflow.readers import pixel_size
from cellflow.readers.library_formats import read_fastslide_scenes
from cellflow.readers.planes import OPAQUE, Block, Plane, Window
from cellflow.readers.scene import Scene, SceneReader
from cellflow.readers.signatures import load_cached
from cellflow.readers.tiff_planes import TiffPlane, open_tiff
from cellflow.readers.validation import (
    check_block,
    check_file_size,
    import_extra,
    make_corrupt_error,
    wrap_decode_errors,
)

_NOTE = "read by OpenSlide, which gives one focal plane in RGB"
_SAMPLE_COUNT, _SAMPLE_SIDE = 16, 256
_MAX_OVERVIEW_PIXELS = 4096 * 4096


class OpenSlideReader(SceneReader):
    """3DHISTECH MRXS, Leica SCN and Ventana BIF, cropped to the scanned area."""

    needs_local_file = True

    def find_scenes(self, path: Path, requested: str = "") -> Sequence[Scene]:
        return load_cached(_read_scenes, path)


class _Slide:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._library = import_extra("openslide", "openslide")
        self.handle = self._library.OpenSlide(path)

    def read(self, y: int, x: int, level: int, height: int, width: int) -> np.ndarray:
        with wrap_decode_errors(f"a tile near x {x}, y {y}"):
            try:
                return np.asarray(self.handle.read_region((x, y), level, (width, height)))
            except self._library.OpenSlideError:
                self.handle = self._library.OpenSlide(self._path)  # an error invalidates a handle
                raise


def _read_scenes(path: Path) -> list[Scene]:
    stored_bytes = _get_mrxs_size(path) if path.suffix.lower() == ".mrxs" else _validate_tiff(path)
    try:
        slide = _Slide(path)
    except Exception as error:
        if "Bad direction attribute" not in str(error):
            raise
        return read_fastslide_scenes(path)
    properties: Mapping[str, Any] = dict(slide.handle.properties)
    tile = (
        int(properties.get(f"openslide.level[0].tile-{side}", 1)) for side in ("height", "width")
    )
    check_block(next(tile) * next(tile), 4)
    x, y = (float(properties.get(f"openslide.mpp-{axis}", 0)) for axis in "xy")
    areas = _find_scan_areas(properties, *slide.handle.dimensions)
    check_file_size(sum(area[2] * area[3] for area in areas), stored_bytes)
    return [
        Scene(
            [[[plane]] for plane in _create_levels(slide, area)],
            f"s{index}" * (len(areas) > 1),
            spacing=pixel_size.from_size(x, y, "um"),
            notes=(_NOTE, *[f"starts at x {area[1]}, y {area[0]} of the slide"] * any(area[:2])),
        )
        for index, area in enumerate(areas)
    ]


def _get_mrxs_size(path: Path) -> int:
    """Return the total size of the data files. The .mrxs file itself is only a preview."""
    if not (directory := path.with_suffix("")).is_dir():
        raise make_corrupt_error(
            f"the directory '{path.stem}', which holds the MRXS's pixels, is missing"
        )
    return sum(member.stat().st_size for member in directory.iterdir())


def _validate_tiff(path: Path) -> int:
    """Return the file size. OpenSlide would treat truncated or unlisted tiles as background."""
    with path.open("rb") as file, open_tiff(file) as tiff:
        for page in (page.aspage() for page in tiff.pages):
            if page.is_tiled and page.imagedepth == 1:
                TiffPlane(path, page)
        return tiff.filehandle.size


def _find_scan_areas(properties: Mapping[str, Any], width: int, height: int) -> list[Window]:
    """Return each scan region of an SCN, or else the bounds of the scanned area."""

    def parse_area(prefix: str) -> Any:
        values = [properties.get(prefix + key, "") for key in ("y", "x", "height", "width")]
        return all(values) and tuple(map(int, values))

    regions = (parse_area(f"openslide.region[{index}].") for index in itertools.count())
    scans = (
        list(itertools.takewhile(bool, regions))
        if properties["openslide.vendor"] == "leica"
        else []
    )
    return scans or [parse_area("openslide.bounds-") or (0, 0, height, width)]


def _create_levels(slide: _Slide, area: Window) -> list[_SlidePlane]:
    factors = enumerate(slide.handle.level_downsamples)
    planes = [
        _SlidePlane(slide, area, level, f) for level, f in factors if f <= max(min(area[2:]), 1)
    ]
    planes[0].coarsest = planes[-1]
    return planes


class _SlidePlane(Plane):
    channel_count, dtype, tiled = 3, np.dtype(np.uint8), True

    def __init__(self, slide: _Slide, area: Window, level: int, factor: float) -> None:
        self._slide, self._origin, self._level, self._factor = slide, area[:2], level, factor
        self.height, self.width = (round(side / factor) for side in area[2:])
        self.coarsest = self

    def read(self, top: int, left: int, height: int, width: int) -> Block:
        y = self._origin[0] + round(top * self._factor)
        x = self._origin[1] + round(left * self._factor)
        pixels = self._slide.read(y, x, self._level, height, width)
        is_opaque = pixels.view("<u4").min() >> 24 == OPAQUE  # alpha is a pixel's highest byte
        colours = cv2.cvtColor(pixels, cv2.COLOR_RGBA2RGB)
        return Block(colours, None if is_opaque else cv2.extractChannel(pixels, 3))

    def get_sample_windows(self) -> list[Window]:
        """Sample scanned areas only, which the opacity of the coarsest level locates."""
        overview, fractions = self.coarsest, (np.arange(_SAMPLE_COUNT) + 0.5) / _SAMPLE_COUNT
        positions = np.stack([fractions, fractions * 5 % 1], axis=1) * (self.height, self.width)
        if overview.height * overview.width <= _MAX_OVERVIEW_PIXELS:
            opacity = overview.read(0, 0, overview.height, overview.width).opacity
            if opacity is not None and len(scanned := np.flatnonzero(opacity == OPAQUE)):
                selected = divmod(scanned[(fractions * len(scanned)).astype(int)], overview.width)
                positions = np.stack(selected, axis=1) * overview._factor
        height, width = min(self.height, _SAMPLE_SIDE), min(self.width, _SAMPLE_SIDE)
        corners = np.minimum(positions.astype(int), (self.height - height, self.width - width))
        return [(top, left, height, width) for top, left in corners.tolist()]
