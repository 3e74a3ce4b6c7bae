"""Convert pixels to network inputs: float32 planes in which the background is 0."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from cellflow.arrays.channels import STAINS, normalize_channel_name
from cellflow.segment import signals
from cellflow.segment.nuclei.thresholds import compute_signal_stats
from cellflow.stages import ImageError, Patch, kernel

_MIN_SPAN_SIGMAS, _MIN_SPAN_LEVELS = 10, 8
_KNEE = 0.1
_PURPLE_TABLE = (255 * np.linspace(0, 1, 256)[:, None, None] ** [0.92, 1.2, 0.62]).astype(np.uint8)


def get_rgb_pixels(patch: Patch, channel: str = "nuclear") -> np.ndarray:
    """Return uint8 RGB. A named channel, or an image that is not RGB, is replicated as grey."""
    pixels, name = patch.pixels, normalize_channel_name(channel)
    if name not in ("nuclear", "haematoxylin"):
        if name in STAINS:
            raise ImageError(
                f"net cannot use channel='{channel}'; use 'grey' for nuclei of any colour"
            )
        pixels = patch.channel(channel)
    elif not patch.appearance.rgb:
        pixels = patch.channel("grey")
    if pixels.dtype != np.uint8:
        gain = np.float32(255 / patch.appearance.full_scale)
        pixels = np.rint(pixels * gain).clip(0, 255).astype(np.uint8)
    return pixels if pixels.ndim == 3 else cv2.cvtColor(pixels, cv2.COLOR_GRAY2RGB)


def is_grey(pixels: np.ndarray) -> bool:
    """Return whether a subsample of RGB `pixels` has three equal channels."""
    return not np.ptp(pixels[::8, ::8], axis=2).any()


def tint_purple(pixels: np.ndarray) -> np.ndarray:
    """Give grey uint8 RGB the hue of haematoxylin."""
    return cv2.LUT(pixels, _PURPLE_TABLE)


def compute_stain_planes(pixels: np.ndarray) -> np.ndarray:
    """Return the absorbed fraction of each colour, (3, y, x), for uint8 RGB."""
    planes = np.empty((3, *pixels.shape[:2]), np.float32)
    for plane, absorbed in zip(planes, cv2.split(cv2.bitwise_not(pixels)), strict=True):
        np.multiply(absorbed, np.float32(1 / 255), out=plane)
    return planes


class IntensityRange(NamedTuple):
    """The background level, and the span up to bright nuclei. `is_faint` if noise sets the span."""

    background: float
    span: float
    is_faint: bool


def estimate_intensity_range(planes: Sequence[np.ndarray], full_scale: float) -> IntensityRange:
    """Estimate one range for all samples of a fluorescence channel."""
    zero, gain = signals.fluorescence_range(planes, full_scale)
    stats = compute_signal_stats(
        [signals.fluorescence_signal(plane, zero=zero, gain=gain) for plane in planes]
    )
    quantization_step = 1 if planes[0].dtype == np.float32 else max(gain, 1)
    min_span = max(_MIN_SPAN_SIGMAS * stats.noise, _MIN_SPAN_LEVELS * quantization_step)
    span = stats.top - stats.low
    return IntensityRange(
        zero + stats.low / gain, max(span, min_span) / gain, bool(span < min_span)
    )


def normalize_intensity(plane: np.ndarray, intensity_range: IntensityRange) -> np.ndarray:
    """Map the background to 0 and bright nuclei to 1."""
    return (plane - np.float32(intensity_range.background)) * np.float32(1 / intensity_range.span)


def compute_fluorescence_planes(pixels: np.ndarray) -> np.ndarray:
    """Return normalized intensity and its square-root compression, which shows dim nuclei."""
    planes = np.empty((2, *pixels.shape), np.float32)
    values = np.ravel(pixels).astype(np.float32, copy=False)
    _compress_intensity(values, planes[0].ravel(), planes[1].ravel())
    return planes


@kernel
def _compress_intensity(values: np.ndarray, linear: np.ndarray, compressed: np.ndarray) -> None:
    for i in range(len(values)):
        value = min(max(values[i], np.float32(-0.5)), np.float32(100))
        root = np.sqrt(abs(value) + np.float32(_KNEE / 4)) - np.float32((_KNEE / 4) ** 0.5)
        linear[i] = min(value, np.float32(2))
        compressed[i] = min(np.copysign(root, value), np.float32(4))
