"""The JPEG previews of one image: a thumbnail, sample windows, and close-ups of cells."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from cellflow.arrays.box import Box
from cellflow.processing.resampled_image import ResampledImage
from cellflow.report import quality
from cellflow.report.rendering import (
    Display,
    downscale_pixels,
    encode_jpeg,
    select_display_channels,
)
from cellflow.store.records import ImageRecord

_MAX_WHOLE_PIXELS, _MAX_WHOLE_SIZE = 2**18, 1024
_MIN_CLOSE_UP_SIZE, _MAX_CLOSE_UP_SIZE = 56, 320
_CLOSE_UP_DIAMETERS, _CLOSE_UP_MARGIN = 3.5, 1.4
_THUMBNAIL_WINDOW_SIZE, _MAX_THUMBNAIL_WINDOWS = 2048, 256


class PreviewBudget(NamedTuple):
    """The number and size of an image's previews. It grows with the cost of the analysis."""

    thumbnail_size: int
    sample_count: int
    sample_size: int
    top_cell_count: int
    example_count: int


def get_preview_budget(record: ImageRecord) -> PreviewBudget:
    area = record.height * record.width
    if area <= 2**22:
        return PreviewBudget(352, 1, 256, 8, 0)
    return (
        PreviewBudget(760, 2, 400, 16, 12) if area <= 2**28 else PreviewBudget(1200, 4, 512, 32, 36)
    )


def is_shown_whole(record: ImageRecord) -> bool:
    """Return whether the image is stored as one JPEG, from which the page crops close-ups."""
    size = record.height, record.width
    return math.prod(size) <= _MAX_WHOLE_PIXELS and max(size) <= _MAX_WHOLE_SIZE


def get_square_window(centre: Sequence[float], size: int, record: ImageRecord) -> Box:
    """Return a square around `centre`, shifted as needed to lie inside the image."""
    top = max(min(round(centre[0] - size / 2), record.height - size), 0)
    left = max(min(round(centre[1] - size / 2), record.width - size), 0)
    return Box(top, left, min(top + size, record.height), min(left + size, record.width))


def compute_close_up_size(extent: float, mean_diameter: float) -> int:
    """Most cells of an image get the same size, so that they can be compared visually."""
    sizes = _CLOSE_UP_DIAMETERS * mean_diameter, _CLOSE_UP_MARGIN * extent, _MIN_CLOSE_UP_SIZE
    return round(max(sizes))


def render_close_up(pixels: np.ndarray, display: Display) -> str:
    if (factor := max(pixels.shape[:2]) / _MAX_CLOSE_UP_SIZE) > 1:
        pixels = downscale_pixels(pixels, *(max(round(n / factor), 1) for n in pixels.shape[:2]))
    return encode_jpeg(display.render(pixels))


@dataclass
class ImagePreviews:
    """`overview` holds what does not depend on the model. `windows` has each window's JPEG."""

    record: ImageRecord
    overview: dict[str, Any] = field(default_factory=dict)
    windows: dict[Box, str] = field(default_factory=dict)

    @property
    def quality(self) -> Sequence[float | None]:
        return self.overview.get("quality") or [None] * 4

    @property
    def sample_boxes(self) -> list[Box]:
        return [Box(*box) for box in self.overview.get("samples", ())]

    def needs_pixels(self, close_up_boxes: Sequence[Box]) -> bool:
        return not self.overview or any(box not in self.windows for box in close_up_boxes)

    def render_missing(
        self, image: ResampledImage, sample_boxes: Sequence[Box], close_up_boxes: Sequence[Box]
    ) -> None:
        if not self.overview:
            self._render_overview(image, sample_boxes)
        for box in sorted(set(close_up_boxes) - self.windows.keys()):
            pixels = select_display_channels(image.read_source(box))
            self.windows[box] = render_close_up(pixels, Display(*self.overview["display"]))

    def _render_overview(self, image: ResampledImage, boxes: Sequence[Box]) -> None:
        record, thumbnail = self.record, None
        if not is_shown_whole(record):
            budget = get_preview_budget(record)
            thumbnail = _read_thumbnail(image, budget.thumbnail_size)
            if not boxes:
                centre = _find_salient_point(thumbnail, record)
                boxes = [get_square_window(centre, budget.sample_size, record)]
        samples = [select_display_channels(image.read_source(box)) for box in boxes]
        pixels = np.concatenate(samples) if samples[1:] else samples[0]
        display = Display.from_pixels(pixels, image.source.info.channels)
        rendered = [display.render(sample) for sample in samples]
        self.windows.update(zip(boxes, map(encode_jpeg, rendered), strict=True))
        metrics = quality.measure_image_quality(rendered, display, record.mpp)
        rounded = [None if math.isnan(value) else round(value, 4) for value in metrics]
        self.overview = {"samples": boxes, "display": display, "quality": rounded}
        if thumbnail is not None:
            self.overview["thumbnail"] = encode_jpeg(display.render(thumbnail))


def _read_thumbnail(image: ResampledImage, size: int) -> np.ndarray:
    """Read the coarsest sufficient level. Of a very large level, only a sample of windows."""
    info = image.source.info
    factor = max(info.height / size, info.width / size, 1)
    bounds = Box(0, 0, *(max(round(n / factor), 1) for n in (info.height, info.width)))
    downsamples = info.downsamples if info.tiled else (1.0,)
    level = max(i for i, downsample in enumerate(downsamples) if downsample <= 1.5 * factor)
    level_box = Box(0, 0, *(max(int(n / downsamples[level]), 1) for n in (info.height, info.width)))
    windows, thumbnail = level_box.split_into_tiles(_THUMBNAIL_WINDOW_SIZE), None
    for window in windows[:: math.ceil(len(windows) / _MAX_THUMBNAIL_WINDOWS)]:
        target = Box(*(round(edge * downsamples[level] / factor) for edge in window))
        target = bounds if len(windows) == 1 else target.intersection(bounds)
        if not target.area and thumbnail is not None:
            continue
        pixels = select_display_channels(image.read_source(window, level))
        pixels = downscale_pixels(pixels, *(max(length, 1) for length in target.shape))
        if thumbnail is None:  # windows that are not sampled get the colour of the first pixel
            thumbnail = np.tile(pixels[:1, :1], (*bounds.shape, 1))
        thumbnail[target.to_slices()] = pixels
    assert thumbnail is not None
    return thumbnail


def _find_salient_point(thumbnail: np.ndarray, record: ImageRecord) -> tuple[float, float]:
    """Return the position whose brightness differs most from the mean."""
    height, width = (max(length // 16, 1) for length in thumbnail.shape[:2])
    coarse = downscale_pixels(thumbnail, height, width).mean(axis=2)
    row, column = np.unravel_index(np.abs(coarse - coarse.mean()).argmax(), coarse.shape)
    return float(row + 0.5) * record.height / height, float(column + 0.5) * record.width / width
