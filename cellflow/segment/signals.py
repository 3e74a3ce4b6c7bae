"""The nuclear signal: a uint16 plane in which nuclei are bright."""

import functools
from collections.abc import Sequence

import numpy as np

from cellflow.arrays.channels import STAINS, normalize_channel_name
from cellflow.stages import ImageError, Patch, kernel

STAIN_WHITE, STAIN_BLACK = 8192, 12288
"""The signal of a white and of a black pixel. Saturated colours can lie outside this range."""

# Haematoxylin absorbs red but not blue. These weights cancel eosin, blood and DAB.
_HAEMATOXYLIN = (2.5, 0.25, -1.75)
_DAB = (-0.5, -1.5, 3.0)
_MIN_CHROMA = 0.08  # difference between channels, as a fraction of full scale
_FULL_SIGNAL = 32768


def stain_signal(patch: Patch, channel: str = "nuclear", *, brown: bool = False) -> np.ndarray:
    """Return a weighted sum over channels of 1 - sqrt(transmittance).

    Unlike optical density, this keeps the darkest chromatin from dominating a nucleus's edge. With
    `brown`, DAB counts as nuclear stain in addition to haematoxylin.
    """
    pixels, weights = _select_stain_channels(patch, channel)
    signal = _sum_absorbance(patch, pixels, weights)
    if brown and weights == _HAEMATOXYLIN:
        np.maximum(signal, _sum_absorbance(patch, pixels, _DAB), out=signal)
    return signal


def find_dab_and_eosin(patch: Patch, step: int = 1) -> tuple[np.ndarray, np.ndarray]:
    """Return masks of DAB-coloured and of eosin-coloured pixels, subsampled by `step`."""
    red, green, blue = patch.pixels[::step, ::step].transpose(2, 0, 1).astype(np.float32, "C")
    min_chroma = _MIN_CHROMA * patch.appearance.full_scale
    brown = (green - blue > min_chroma) & (red > green)
    return brown, (red - green > min_chroma) & (red >= blue) & (blue > green)


def _sum_absorbance(patch: Patch, pixels: np.ndarray, weights: tuple[float, ...]) -> np.ndarray:
    if pixels.dtype == np.uint8 and len(weights) == 3:
        signal = np.empty(patch.shape, np.uint16)
        _sum_lookups(pixels.ravel(), _build_uint8_tables(weights), signal.ravel())
        return signal
    total = np.full(patch.shape, STAIN_WHITE, np.float32)
    for index, weight in enumerate(weights):
        total += _compute_absorbance(pixels[..., index], patch.appearance.full_scale, weight)
    return _to_uint16(total)


def fluorescence_range(planes: Sequence[np.ndarray], full_scale: float) -> tuple[float, float]:
    """Return `zero` and `gain`, with headroom for nuclei much brighter than the samples'."""
    if planes[0].dtype != np.float32:
        return 0, _FULL_SIGNAL / full_scale
    zero = min(float(plane.min()) for plane in planes)
    span = max(float(plane.max()) for plane in planes) - zero
    return zero, _FULL_SIGNAL / (min(max(full_scale, span), 64 * span) or full_scale)


def fluorescence_signal(plane: np.ndarray, *, zero: float, gain: float) -> np.ndarray:
    if plane.dtype == np.uint8:
        return plane * np.uint16(gain)
    scaled = plane - np.float32(zero)
    scaled *= np.float32(gain)
    return _to_uint16(scaled)


def _select_stain_channels(patch: Patch, channel: str) -> tuple[np.ndarray, tuple[float, ...]]:
    name = normalize_channel_name(channel)
    if name in ("nuclear", "haematoxylin"):
        if patch.appearance.rgb:
            return patch.pixels, _HAEMATOXYLIN
        channel = "grey"
    elif name in STAINS:
        raise ImageError(f"watershed cannot use '{channel}'; use 'grey' for nuclei of any colour")
    return patch.channel(channel)[..., None], (1.0,)


def _compute_absorbance(values: np.ndarray, white: float, weight: float) -> np.ndarray:
    transmittance = np.maximum(values / np.float32(white), 0)
    return np.rint((1 - np.sqrt(transmittance)) * np.float32(weight * (STAIN_BLACK - STAIN_WHITE)))


def _to_uint16(values: np.ndarray) -> np.ndarray:
    return values.clip(0, 65535, out=values).astype(np.uint16)


@functools.cache
def _build_uint8_tables(weights: tuple[float, ...]) -> np.ndarray:
    return np.array(
        [_compute_absorbance(np.arange(256, dtype=np.uint8), 255, w) for w in weights], np.int32
    )


@kernel
def _sum_lookups(rgb: np.ndarray, tables: np.ndarray, signal: np.ndarray) -> None:
    red, green, blue = tables[0], tables[1], tables[2]
    for i in range(len(signal)):
        signal[i] = STAIN_WHITE + red[rgb[3 * i]] + green[rgb[3 * i + 1]] + blue[rgb[3 * i + 2]]
