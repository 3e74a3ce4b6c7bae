"""Renders pixels of any bit depth and channel count as base64 JPEG."""

import base64
from collections.abc import Sequence
from typing import NamedTuple, Self

import cv2
import numpy as np
import simplejpeg

from cellflow.arrays.appearance import RGB, estimate_appearance, standardize_pixels

_MAX_CHANNELS = 64
_MAX_HIGH_QUALITY_SIZE = 72
_MIN_BRIGHTFIELD_MEAN = 60
# For the nuclear channel, and then the first three others.
_OVERLAY_COLOURS = np.array([(0.15, 0.4, 1), (0, 1, 0.2), (1, 0.1, 0), (0.8, 0, 0.8)], np.float32)


class Display(NamedTuple):
    """A mapping from stored pixels to 8-bit display values. Stored in previews, as a list.

    Each of `channels` is scaled from `low` to `high`; if there are none, 8-bit pixels are shown
    unchanged. With `overlaid`, each channel gets its own colour on black.
    """

    brightfield: bool = True
    channels: Sequence[int] = ()
    low: Sequence[float] = ()
    high: Sequence[float] = ()
    overlaid: bool = False

    @classmethod
    def from_pixels(cls, pixels: np.ndarray, names: tuple[str, ...]) -> Self:
        """Keep the colours of a bright-field image, and stretch the contrast of a dark field."""
        is_direct = names == RGB or len(names) == 1
        if is_direct and pixels.dtype == np.uint8 and _is_bright(pixels):
            return cls()
        appearance = estimate_appearance(pixels, names[: pixels.shape[2]])
        brightfield, channels = appearance.brightfield, list(range(pixels.shape[2]))
        if not is_direct:
            channels = [appearance.nuclear, *(c for c in channels if c != appearance.nuclear)][:4]
        stride = 1 + max(pixels.shape[:2]) // 128
        values = pixels[::stride, ::stride, channels].reshape(-1, len(channels))
        values = np.sort(values, axis=0, kind="stable")
        low, high = values[[len(values) // 20, -1 - len(values) // 1000]].astype(float)
        with_signal = np.flatnonzero(high - low >= 0.1 * (high - low).max())
        if brightfield:
            low[:], high[:] = 0, 255 if pixels.dtype == np.uint8 else high.max()
        if not is_direct if brightfield else len(with_signal) == 1:  # one channel, in grey
            first = slice(with_signal[0], with_signal[0] + 1)
            return cls(brightfield, channels[first], low[first].tolist(), high[first].tolist())
        if is_direct:
            high[:] = high.max()
        return cls(brightfield, channels, low.tolist(), high.tolist(), not is_direct)

    def render(self, pixels: np.ndarray) -> np.ndarray:
        """Return contiguous uint8 pixels with one or three channels."""
        if not self.channels:
            return np.ascontiguousarray(pixels)
        planes = []
        for channel, low, high in zip(self.channels, self.low, self.high, strict=True):
            plane, gain = np.ascontiguousarray(pixels[..., channel]), 255 / ((high - low) or 1)
            planes.append(cv2.addWeighted(plane, gain, plane, 0, -low * gain, dtype=cv2.CV_8U))
        merged = np.atleast_3d(cv2.merge(planes))
        if self.overlaid:
            return cv2.transform(merged, _OVERLAY_COLOURS[: len(planes)].T.copy())
        return merged


def _is_bright(pixels: np.ndarray) -> bool:
    means = cv2.mean(pixels[:: 1 + len(pixels) // 16])[: pixels.shape[2]]
    return bool(min(means) > _MIN_BRIGHTFIELD_MEAN)


def select_display_channels(pixels: np.ndarray) -> np.ndarray:
    """Standardize `pixels`, keeping only as many channels as OpenCV can resize."""
    return standardize_pixels(pixels[..., :_MAX_CHANNELS] if pixels.ndim == 3 else pixels)


def downscale_pixels(pixels: np.ndarray, height: int, width: int) -> np.ndarray:
    """Use at most 16 source pixels per result pixel, so the cost depends on the result's size."""
    if pixels.shape[0] > 3 * height and pixels.shape[1] > 3 * width:
        pixels = cv2.resize(pixels, (2 * width, 2 * height))
    return np.atleast_3d(cv2.resize(pixels, (width, height)))


def encode_jpeg(rendered: np.ndarray) -> str:
    """Small images are displayed enlarged, so they get a higher quality."""
    is_small = max(rendered.shape) <= _MAX_HIGH_QUALITY_SIZE
    quality, sampling = (90, "444") if is_small else (85, "420")
    colours, sampling = ("GRAY", "Gray") if rendered.shape[2] == 1 else ("RGB", sampling)
    return encode_base64(simplejpeg.encode_jpeg(rendered, quality, colours, sampling, fastdct=True))


def encode_base64(data: bytes | np.ndarray) -> str:
    return base64.b64encode(data if isinstance(data, bytes) else data.tobytes()).decode()
