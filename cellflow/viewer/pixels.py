"""Reads an image's pixels in place, at any zoom, and renders them for display."""

import functools
import math
import threading
import weakref
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import cv2
import numpy as np
import simplejpeg

from cellflow.arrays.appearance import RGB
from cellflow.arrays.box import Box
from cellflow.errors import CellflowError
from cellflow.readers.opening import open_image
from cellflow.readers.signatures import compute_signature
from cellflow.report.rendering import Display, downscale_pixels, select_display_channels
from cellflow.runner.pixel_copy import get_copy_path
from cellflow.store.records import ImageRecord
from cellflow.store.run_directory import RunDirectory
from cellflow.viewer.cache import MemoryCache

TILE_SIZE = 512
_OPEN_IMAGES, _TILE_CACHE = MemoryCache(96 * 2**20), MemoryCache(64 * 2**20)
_OPEN_FILE_BYTES = 8 * 2**20  # the cache's charge for an open file, which bounds their number
_MAX_DECODED_BYTES, _MAX_READ_BYTES = 2**29, 2**25
_MAX_LEVEL_RATIO = 4.1
_MAX_THUMBNAIL_VALUES = 2**26
_PADDING_RGB = (38, 40, 51)  # the map's background in style.css
_CHANNEL_COLOURS = ("3d7bff", "00ff33", "ff1a00", "cc00cc", "ffd000", "00e5e5")


class ImageOfflineError(CellflowError):
    """An image's pixels cannot be read at present."""


class Channel(NamedTuple):
    """Adds channel `number` to the display in a hexadecimal `colour`, from `low` to `high`."""

    number: int
    colour: str
    low: float
    high: float


def open_pixels(directory: RunDirectory, record: ImageRecord) -> ImagePixels:
    key = directory.root, record.path, record.scene, record.signature
    return _OPEN_IMAGES.get_or_compute(key, lambda: ImagePixels(directory, record))


def get_tile_box(downsample: int, column: int, row: int) -> Box:
    size = TILE_SIZE * downsample
    return Box(row * size, column * size, (row + 1) * size, (column + 1) * size)


class ImagePixels:
    """An open image: the input file, or else its copy in pixels/. Reads are serialised."""

    def __init__(self, directory: RunDirectory, record: ImageRecord) -> None:
        self._key = directory.root, record.image, record.signature
        self._record, self._lock, self.notice = record, threading.Lock(), ""
        stack, copy_path = ExitStack(), get_copy_path(directory.pixels, record.image)
        weakref.finalize(self, stack.close)
        try:
            signature = compute_signature(record.path)
            self._source = stack.enter_context(open_image(record.path, record.scene))
            # The signature of an image with companion files is a hash, with no separator.
            if "-" in record.signature and not record.signature.startswith(signature):
                self.notice = "The file has changed since the run, so outlines may not match it."
        except (OSError, CellflowError) as error:
            if not copy_path.exists():
                cause = getattr(error, "strerror", None) or error
                raise ImageOfflineError(f"cannot read {record.path}: {cause}") from None
            self._source = stack.enter_context(open_image(copy_path))
        self._info = info = self._source.info
        if (info.height, info.width) != (record.height, record.width):
            raise ImageOfflineError(
                f"{record.path} is now {info.width} x {info.height} pixels, and was "
                f"{record.width} x {record.height} in the run"
            )
        self._bounds = Box(0, 0, info.height, info.width)
        self._pixel_bytes = len(info.channels) * np.dtype(info.dtype).itemsize
        self._downsamples = info.downsamples if info.tiled else (1.0,)
        decoded_bytes = 0 if info.tiled else self._bounds.area * self._pixel_bytes
        if decoded_bytes > _MAX_DECODED_BYTES:
            raise ImageOfflineError(
                f"{record.path} is not tiled and decodes to {decoded_bytes >> 20} MB; "
                "`cellflow ingest` makes a tiled copy"
            )
        self._decoded: np.ndarray | None = None
        self.nbytes = max(decoded_bytes, _OPEN_FILE_BYTES)

    def _read_level(self, box: Box, level: int = 0) -> np.ndarray:
        with self._lock:
            try:
                if self._info.tiled:
                    pixels = self._source.read(box.top, box.left, *box.shape, level)
                else:
                    if self._decoded is None:
                        self._decoded = self._source.read(*self._bounds)
                    pixels = self._decoded[box.to_slices()]
            except (OSError, CellflowError) as error:
                raise ImageOfflineError(f"cannot read {self._record.path}: {error}") from None
        return select_display_channels(pixels)

    def _select_level(self, downsample: float) -> int:
        return max(i for i, other in enumerate(self._downsamples) if other <= 1.1 * downsample)

    def _read_box(self, box: Box, downsample: float) -> np.ndarray:
        """Read a box of full-resolution pixels inside the image, reduced by `downsample`."""
        level = self._select_level(downsample)
        top, left, bottom, right = (round(edge / self._downsamples[level]) for edge in box)
        level_box = Box(min(top, max(bottom - 1, 0)), min(left, max(right - 1, 0)), bottom, right)
        pixels = self._read_level(level_box._replace(bottom=bottom or 1, right=right or 1), level)
        shape = tuple(math.ceil(length / downsample) for length in box.shape)
        return pixels if pixels.shape[:2] == shape else downscale_pixels(pixels, *shape)

    def read_tile(self, downsample: int, column: int, row: int) -> np.ndarray:
        """Return a tile, clipped to the image. One with no pyramid level is built from four."""
        box = get_tile_box(downsample, column, row).intersection(self._bounds)
        if not box.area:
            raise CellflowError(f"the tile at column {column}, row {row} is outside the image")

        def compute_tile() -> np.ndarray:
            level_downsample = self._downsamples[self._select_level(downsample)]
            read_bytes = box.area / level_downsample**2 * self._pixel_bytes
            is_direct = downsample <= _MAX_LEVEL_RATIO * level_downsample
            if downsample == 1 or (is_direct and read_bytes <= _MAX_READ_BYTES):
                return self._read_box(box, downsample)
            half = downsample // 2
            rows, columns = (range(math.ceil(n / (TILE_SIZE * half))) for n in box.shape)
            bands = (
                np.hstack([self.read_tile(half, 2 * column + j, 2 * row + i) for j in columns])
                for i in rows
            )
            shape = (math.ceil(length / downsample) for length in box.shape)
            return downscale_pixels(np.vstack(list(bands)), *shape)

        return _TILE_CACHE.get_or_compute((self._key, downsample, column, row), compute_tile)

    @functools.cached_property
    def _sample(self) -> np.ndarray:
        """The pixels that set the default contrast: all of a small image, or a grid of windows."""
        if max(self._bounds.shape) <= 2 * TILE_SIZE:
            return self._read_level(self._bounds)
        height, width = (min(length, 128) for length in self._bounds.shape)
        tops = np.linspace(0, self._bounds.bottom - height, 7, dtype=int)[1:-1].tolist()
        lefts = np.linspace(0, self._bounds.right - width, 7, dtype=int)[1:-1].tolist()
        rows = ([Box(y, x, y + height, x + width) for x in lefts] for y in tops)
        return np.vstack([np.hstack([self._read_level(box) for box in row]) for row in rows])

    @functools.cached_property
    def _display(self) -> Display:
        is_brightfield = self._record.get_calibration().get("modality") == "brightfield"
        if is_brightfield and (self._info.channels, self._info.dtype) == (RGB, "uint8"):
            return Display()
        return Display.from_pixels(self._sample, self._info.channels)

    @functools.cached_property
    def channel_settings(self) -> list[dict[str, Any]]:
        """Each channel's name, slider limit and default display. Empty for a bright field."""
        display, settings = self._display, []
        if display.brightfield:
            return []
        is_rgb, count = self._info.channels == RGB, self._sample.shape[2]
        order = [*display.channels, *(i for i in range(count) if i not in display.channels)]
        for number, name in enumerate(self._info.channels[:count]):
            low, high, maximum = np.percentile(self._sample[..., number], (5, 99.9, 100)).tolist()
            rank = order.index(number)
            if is_visible := rank < len(display.channels):
                low, high = display.low[rank], display.high[rank]
            colour = _CHANNEL_COLOURS[rank % len(_CHANNEL_COLOURS)]
            if len(display.channels) == 1 and is_visible:
                colour = "ffffff"
            elif is_rgb:
                colour = ("ff0000", "00ff00", "0000ff")[number]
            high = next(value for value in (high, maximum, low + 1) if value > low)
            limit = 255 if self._info.dtype == "uint8" else 2 * high
            default = Channel(number, colour, low, high)._asdict()
            settings.append(default | {"name": name, "limit": limit, "visible": is_visible})
        return settings

    def _render_pixels(self, pixels: np.ndarray, channels: Sequence[Channel] | None) -> np.ndarray:
        """Return 8-bit RGB. `channels` of None gives the default display."""
        if channels is None and self._display.brightfield:
            return np.broadcast_to(self._display.render(pixels), (*pixels.shape[:2], 3))
        if channels is None:
            visible = (item for item in self.channel_settings if item["visible"])
            channels = [Channel(*(item[key] for key in Channel._fields)) for item in visible]
        rendered = np.zeros((*pixels.shape[:2], 3), np.uint8)
        for number, colour, low, high in channels:
            if number < pixels.shape[2]:
                plane = Display(False, [number], [low], [high]).render(pixels)
                gains = np.frombuffer(bytes.fromhex(colour), np.uint8)[:, None] / 255
                rendered = cv2.add(rendered, cv2.transform(plane, gains))
        return rendered

    def render_tile(self, tile: tuple[int, int, int], channels: Sequence[Channel] | None) -> bytes:
        rendered = self._render_pixels(self.read_tile(*tile), channels)
        bottom, right = (TILE_SIZE - length for length in rendered.shape[:2])
        border = cv2.BORDER_CONSTANT
        return _encode_jpeg(
            cv2.copyMakeBorder(rendered, 0, bottom, 0, right, border, value=_PADDING_RGB)
        )

    def render_window(self, box: Box, max_size: int) -> bytes:
        """Render `box`, reduced to `max_size`. A box that needs a large read is refused."""
        downsample = max(max(box.shape) / max_size, 1)
        level_downsample = self._downsamples[self._select_level(downsample)]
        if (
            not 0
            < box.area / level_downsample**2
            <= _MAX_THUMBNAIL_VALUES / len(self._info.channels)
        ):
            raise ImageOfflineError(f"{self._record.image} has no pyramid level for a thumbnail")
        return _encode_jpeg(self._render_pixels(self._read_box(box, downsample), None))


def _encode_jpeg(rendered: np.ndarray) -> bytes:
    return simplejpeg.encode_jpeg(np.ascontiguousarray(rendered), 90, "RGB", "444", fastdct=True)
