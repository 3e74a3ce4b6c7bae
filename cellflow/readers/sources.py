"""`Source` implementations: over an array, and over the planes that a reader found."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from cellflow.arrays.appearance import (
    RGB,
    default_channel_names,
    estimate_appearance,
    standardize_pixels,
)
from cellflow.errors import ImageError
from cellflow.readers.planes import OPAQUE, Plane, Window, sample_pixels
from cellflow.stages import ImageInfo, Source

type Level = Sequence[Sequence[Plane]]
"""One pyramid level: for each group of channels that is stored together, its planes along z."""


class ArraySource(Source):
    """A sliceable (y, x) or (y, x, channel) array. Windows of a NumPy array are views."""

    def __init__(
        self, array: Any, mpp: float | None = None, *, channels: tuple[str, ...] | None = None
    ) -> None:
        shape = tuple(array.shape)
        if len(shape) not in (2, 3) or 0 in shape:
            raise ImageError(f"an image must have shape (y, x) or (y, x, channel), got {shape}")
        channels = channels or default_channel_names(shape[2] if len(shape) == 3 else 1)
        self.info = ImageInfo(shape[0], shape[1], channels, array.dtype.name, mpp, tiled=True)
        self._array = array

    def read(self, top: int, left: int, height: int, width: int, level: int = 0) -> np.ndarray:
        if level:
            raise IndexError(f"level must be 0 for an array, got {level}")
        return np.atleast_3d(np.asarray(self._array[top : top + height, left : left + width]))


class StackSource(Source):
    """Joins channel groups, reduces z and fills transparent pixels with the background.

    A bright-field channel has a white background and gets an extended depth of field. Any other
    has a background of 0 and gets a maximum projection. `channel_order` permutes the result.
    """

    def __init__(
        self, info: ImageInfo, levels: Sequence[Level], channel_order: list[int] | None = None
    ) -> None:
        self.info, self._levels, self._channel_order = info, levels, channel_order

    def read(self, top: int, left: int, height: int, width: int, level: int = 0) -> np.ndarray:
        if min(top, left, level) < 0:
            raise IndexError(f"top, left and level must be >= 0, got {top}, {left} and {level}")
        groups = self._levels[level]
        height = max(0, min(height, groups[0][0].height - top))
        width = max(0, min(width, groups[0][0].width - left))
        if not height or not width:
            return np.empty((height, width, len(self.info.channels)), self.info.dtype)
        blocks, start = [], 0
        for planes in groups:
            channels = slice(start, start := start + planes[0].channel_count)
            blocks.append(self._reduce_z(planes, channels, (top, left, height, width)))
        pixels = blocks[0] if len(blocks) == 1 else np.concatenate(blocks, axis=2)
        return pixels.take(self._channel_order, axis=2) if self._channel_order else pixels

    def bands(self, height: int) -> Iterator[np.ndarray]:
        # Reading whole strips and buffering the surplus rows decodes each strip once.
        block_height = max(planes[0].block_height for planes in self._levels[0])
        buffer, top = self.read(0, 0, 0, self.info.width), 0
        for _ in range(0, self.info.height, height):
            if len(buffer) < height and top < self.info.height:
                row_count = -((len(buffer) - height) // block_height) * block_height
                rows = self.read(top, 0, row_count, self.info.width)
                buffer = np.concatenate([buffer, rows]) if len(buffer) else rows
                top += row_count
            yield buffer[:height]
            buffer = buffer[height:]

    def _reduce_z(self, planes: Sequence[Plane], channels: slice, window: Window) -> np.ndarray:
        if len(planes) == 1:
            return self._read_plane(planes[0], channels, window)
        is_brightfield = self._background[channels] > 0
        if not is_brightfield.all():
            stack = (self._read_plane(plane, channels, window) for plane in planes)
            result = functools.reduce(np.fmax, stack)
        elif self.info.channels == RGB or len(is_brightfield) == 1:
            return self._fuse_window(planes, channels, window, slice(None))
        else:
            result = np.empty((*window[2:], len(is_brightfield)), planes[0].dtype)
        for index in np.flatnonzero(is_brightfield).tolist():
            channel = slice(index, index + 1)
            result[..., channel] = self._fuse_window(planes, channels, window, channel)
        return result

    def _fuse_window(
        self, planes: Sequence[Plane], channels: slice, window: Window, selection: slice
    ) -> np.ndarray:
        from cellflow.readers.focus import HALO_PX, fuse_planes

        top, left, height, width = window
        y, x = max(top - HALO_PX, 0), max(left - HALO_PX, 0)
        bottom = min(top + height + HALO_PX, planes[0].height)
        right = min(left + width + HALO_PX, planes[0].width)
        padded = y, x, bottom - y, right - x
        fused = fuse_planes(self._read_plane(p, channels, padded)[..., selection] for p in planes)
        return np.ascontiguousarray(fused[top - y :, left - x :][:height, :width])

    def _read_plane(self, plane: Plane, channels: slice, window: Window) -> np.ndarray:
        pixels, opacity = plane.read(*window)
        if opacity is None:
            return pixels
        background = self._background[channels]
        is_transparent = opacity == 0
        for channel, value in enumerate(background.astype(pixels.dtype)):
            np.copyto(pixels[..., channel], value, where=is_transparent)
        is_translucent = (opacity > 0) & (opacity < OPAQUE)
        if is_translucent.any():
            alpha = opacity[is_translucent][:, None] / OPAQUE
            blend = pixels[is_translucent] * alpha + background * (1 - alpha)
            pixels[is_translucent] = blend if pixels.dtype.kind == "f" else np.rint(blend)
        return pixels

    @functools.cached_property
    def _background(self) -> np.ndarray:
        """Estimated from fixed samples, so that all windows agree."""
        return estimate_background(self._levels[0], is_rgb=self.info.channels == RGB)


def estimate_background(level: Level, *, is_rgb: bool) -> np.ndarray:
    """Return the white level of each bright-field channel, and 0 for each other channel."""
    samples = [sample_pixels(planes[len(planes) // 2]) for planes in level]
    if is_rgb:
        count = min(map(len, samples))
        return np.full(3, _estimate_white(np.hstack([sample[:count] for sample in samples]), RGB))
    columns = [column for sample in samples for column in sample.T]
    return np.array([_estimate_white(column[:, None], ("",)) for column in columns])


def _estimate_white(sample: np.ndarray, channels: tuple[str, ...]) -> float:
    """Return the white level if the (pixel, channel) `sample` is bright-field, and 0 otherwise."""
    if not len(sample):
        return 0.0
    side = int(len(sample) ** 0.5)
    square = sample[np.linspace(0, len(sample) - 1, side * side).astype(int)]
    appearance = estimate_appearance(standardize_pixels(square.reshape(side, side, -1)), channels)
    max_value = np.inf if sample.dtype.kind == "f" else np.iinfo(sample.dtype).max
    return min(appearance.full_scale, max_value) if appearance.brightfield else 0.0
