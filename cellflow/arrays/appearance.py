"""What an image's values mean: modality, bit depth, white level and nuclear channel."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from cellflow.arrays.illumination import subtract_trend
from cellflow.arrays.nuclear_channel import PlaneScorer, choose_nuclear_channel

type Modality = Literal["brightfield", "fluorescence"]

RGB = ("red", "green", "blue")
_SAMPLE_SIDE = 256
_QUANTILES = (0.001, 0.01, 0.1, 0.25, 0.5, 0.9, 0.999)
_MIN_SKEW = 3  # ratio of the two tails of a histogram that identifies its background
_WHITE_TOLERANCE = 0.04
_MIN_WHITE_PIXELS = 32**2  # a smaller image may lie inside one cell
_MAX_EOSIN_GREEN = 0.9  # relative to red and blue


@dataclass(frozen=True)
class Appearance:
    """The calibration of one image, in the units of `Patch.pixels`. Every tile gets the same.

    Attributes
    ----------
    channels : tuple of str
        Channel names, equal to `RGB` for a colour image.
    full_scale : float
        The largest value of the image's bit depth, such as 255, 4095, or 1 for floats.
    brightfield : bool
        Whether the specimen is darker than its background.
    background : tuple of float
        The 90th percentile of each channel in a bright field, and otherwise the 10th.
    nuclear : int
        The index of the nuclear channel.
    white : tuple of float
        Each channel's value where there is no specimen. The default is `full_scale`.
    is_balanced : bool
        Whether the pipeline balances white, so that stain densities are relative to `white`.
    """

    channels: tuple[str, ...]
    full_scale: float
    brightfield: bool
    background: tuple[float, ...]
    nuclear: int
    white: tuple[float, ...] = ()
    is_balanced: bool = False

    def __post_init__(self) -> None:
        if not self.white:
            object.__setattr__(self, "white", (self.full_scale,) * len(self.channels))

    @property
    def rgb(self) -> bool:
        """Whether the channels are red, green and blue."""
        return self.channels == RGB


class _Quantiles(NamedTuple):
    """The values of one channel at `_QUANTILES`."""

    bottom: float
    p1: float
    p10: float
    p25: float
    median: float
    p90: float
    top: float

    @property
    def has_bright_tail(self) -> bool:
        return self.top - self.median > _MIN_SKEW * (self.median - self.bottom)

    @property
    def has_flat_background(self) -> bool:
        noise = self.median - self.bottom
        is_dominant = self.top - self.median > 10 * noise
        return noise < (0.3 if is_dominant else 0.1) * abs(self.median)

    @property
    def has_dark_background(self) -> bool:
        """A bright tail alone can also be the gaps in dense stained tissue."""
        has_offset = self.has_flat_background and not self.has_flat_top
        return self.has_bright_tail and (has_offset or self.median < 0.25 * self.top)

    @property
    def has_flat_top(self) -> bool:
        """Whether a tenth of the pixels are equally bright, as a bright field's background is."""
        return self.top - self.p90 < 0.1 * (self.top - self.median)

    @property
    def has_bright_background(self) -> bool:
        depth = self.median - self.p1
        is_sparse = self.median - self.bottom > _MIN_SKEW * (self.top - self.median)
        is_dense = depth > max(self.top - self.median, 0.25 * self.median)
        # Confluent fluorescent nuclei also skew the histogram, but leave a flat dark floor.
        has_floor = self.p25 - self.p1 < 0.15 * depth
        has_contrast = self.median - self.bottom > 0.1 * self.median
        return (is_sparse or is_dense) and has_contrast and not has_floor


def standardize_pixels(array: np.ndarray, *, keep_nan: bool = False) -> np.ndarray:
    """Convert to the layout of all kernels: (y, x, channel), contiguous, uint8, uint16 or float32.

    Values that are not finite become 0, unless `keep_nan` is true.
    """
    if array.ndim == 2:
        array = array[..., None]
    if array.dtype == bool:
        array = array * np.uint8(255)
    if array.dtype.kind == "u" and array.dtype.itemsize <= 2:
        return np.require(array, array.dtype.newbyteorder("="), ["C", "W"])
    pixels = np.require(array, np.float32, ["C", "W"])
    if keep_nan or np.isfinite(pixels).all():
        return pixels
    return np.nan_to_num(pixels, posinf=0, neginf=0)


def default_channel_names(count: int) -> tuple[str, ...]:
    """Return names for unnamed channels. Three channels are assumed to be RGB."""
    return RGB if count == 3 else tuple(f"channel{index}" for index in range(count))


def sort_values(values: np.ndarray) -> np.ndarray:
    """Sort along the last axis. NumPy's default is slow on short integers without AVX-512."""
    return np.sort(np.ascontiguousarray(values), kind="stable" if values.itemsize <= 2 else None)


def subsample_pixels(pixels: np.ndarray, side: int = _SAMPLE_SIDE) -> np.ndarray:
    """Return a strided view with at most `side` rows and columns."""
    return pixels[:: 1 + pixels.shape[0] // side, :: 1 + pixels.shape[1] // side]


def estimate_appearance(
    pixels: np.ndarray,
    channels: tuple[str, ...],
    *,
    samples: Sequence[np.ndarray] = (),
    default_modality: Modality | None = None,
    bit_depth: int | None = None,
    rescore: PlaneScorer | None = None,
) -> Appearance:
    """Estimate the appearance of an image.

    Parameters
    ----------
    pixels : ndarray of shape (y, x, channel)
        The whole image or an overview of it, from `standardize_pixels`.
    channels : tuple of str
    samples : sequence of ndarray, optional
        Crops that resolve nuclei, if `pixels` is an overview.
    default_modality : {"brightfield", "fluorescence"}, optional
        Applies if `detect_modality` finds no evidence, as in a blank image.
    bit_depth : int, optional
        The number of significant bits that the file declares.
    rescore : callable, optional
        See `choose_nuclear_channel`.
    """
    samples, sample = samples or [pixels], subsample_pixels(pixels)
    quantiles = _compute_quantiles(sample)
    full_scale = _get_container_scale([pixels, *samples])
    modality = _detect_modality(pixels, channels, quantiles) or default_modality
    if modality is None:
        modality = _guess_modality(channels, quantiles, full_scale)
    if modality == "fluorescence":
        if bit_depth and pixels.dtype == np.uint16 and max(q.top for q in quantiles) < 2**bit_depth:
            full_scale = 2.0**bit_depth - 1
        background = tuple(float(q.p10) for q in quantiles)
        nuclear = choose_nuclear_channel(channels, samples, rescore)
        return Appearance(channels, full_scale, False, background, nuclear)
    full_scale = estimate_full_scale(samples, max(q.top for q in quantiles), bit_depth)
    background = tuple(float(q.p90) for q in quantiles)
    white = _estimate_white(sample, channels, full_scale)
    return Appearance(channels, full_scale, True, background, 2 if channels == RGB else 0, white)


def detect_modality(pixels: np.ndarray, channels: tuple[str, ...]) -> Modality | None:
    """Return the modality if the pixels clearly show it, and otherwise None."""
    return _detect_modality(pixels, channels, _compute_quantiles(subsample_pixels(pixels)))


def estimate_full_scale(
    samples: Sequence[np.ndarray], top: float, bit_depth: int | None = None
) -> float:
    """Return the full scale of the smallest bit depth that holds `top`, a robust maximum.

    For 8-bit data that was shifted left, it is 255 times the shift's factor, so that the original
    values can be recovered exactly.
    """
    dtype = samples[0].dtype
    if dtype == np.uint8:
        return 255.0
    if dtype == np.float32 and top <= 1.5:  # filtered floats overshoot their range
        return 1.0
    tolerance = 1.1 if dtype == np.float32 else 1
    bits = max(math.ceil(math.log2(top / tolerance + 1)), 8)
    values = np.concatenate([subsample_pixels(sample, 64).ravel() for sample in samples])
    if values.min() < values.max():
        for factor in (257, *(2**shift for shift in range(8, 0, -1))):
            if top <= 255 * factor and factor < 2 ** (bits - 6) and _is_multiple(values, factor):
                return 255.0 * factor
    # Writers often declare the container's depth for data that fills far less of it.
    return 2.0 ** (bit_depth if bit_depth and bits <= bit_depth <= bits + 1 else bits) - 1


def _is_multiple(values: np.ndarray, factor: int) -> bool:
    return bool(np.count_nonzero(values % factor) <= 0.01 * np.count_nonzero(values))


def _compute_quantiles(sample: np.ndarray) -> list[_Quantiles]:
    values = sort_values(sample.reshape(-1, sample.shape[2]).T)
    ranks = [int(quantile * (values.shape[1] - 1)) for quantile in _QUANTILES]
    return [_Quantiles(*row) for row in values[:, ranks].tolist()]


def _get_container_scale(arrays: Sequence[np.ndarray]) -> float:
    """Return 1, 255, 4095 or 65535: a dark field's brightness says little about its bit depth."""
    if arrays[0].dtype == np.uint8:
        return 255.0
    largest = max(float(array.max()) for array in arrays)
    if arrays[0].dtype == np.uint16:
        return 4095.0 if largest <= 4095 else 65535.0
    return next(
        (scale for scale in (1.0, 255.0, 4095.0, 65535.0) if largest <= 1.5 * scale), largest
    )


def _detect_modality(
    pixels: np.ndarray, channels: tuple[str, ...], quantiles: Sequence[_Quantiles]
) -> Modality | None:
    top, medians = max(q.top for q in quantiles), [q.median for q in quantiles]
    contrast = max(q.top - q.bottom for q in quantiles)
    if contrast <= 0.03 * abs(top) or (pixels.dtype == np.uint8 and contrast < 30):
        return None
    strongest = max(quantiles, key=lambda q: q.top - q.bottom)
    has_colour = channels == RGB and len(set(medians)) > 1
    if has_colour and all(q.has_flat_top and q.top > 0.8 * top for q in quantiles):
        is_dark = False  # white background beside ink or dense tissue
    elif channels == RGB:
        # Dense eosin absorbs most green light, but much less red.
        is_low = max(medians) < 0.3 * top or min(medians) < 0.05 * top
        is_low |= strongest.has_flat_background and max(medians) < 0.6 * top
        is_dark = max(medians) < 0.2 * top or (is_low and strongest.has_dark_background)
    else:  # a transmitted-light channel may accompany fluorescent ones
        is_dark = max(medians) < 0.2 * top or any(q.has_dark_background for q in quantiles)
        # One plane of dense stained tissue is dark too, but has no flat background.
        is_dark &= len(channels) > 1 or strongest.has_flat_background or medians[0] < 0.13 * top
    if is_dark:
        return "fluorescence"

    is_stained = has_colour and min(medians) > 0.1 * top and max(medians) > 0.35 * top
    if not (is_stained and strongest.median - strongest.bottom > 0.15 * strongest.median):
        # Uneven illumination can hide the skew of fluorescence, or imitate that of a stain.
        residuals = subtract_trend(subsample_pixels(pixels, 128))
        trends = [
            after
            for before, after in zip(quantiles, _compute_quantiles(residuals), strict=True)
            if after.median - after.p1 < 0.5 * (before.median - before.p1)
        ]
        if trends:
            is_skewed = any(q.top - q.median > 2 * (q.median - q.bottom) for q in trends)
            return "fluorescence" if is_skewed and not has_colour else None
        if not all(q.has_bright_background for q in quantiles):
            return None
    rows = pixels[:: 1 + len(pixels) // 8].astype(np.float32)
    is_noise = rows.shape[1] < 2 or np.abs(np.diff(rows, axis=1)).mean() > 0.25 * contrast
    return None if is_noise else "brightfield"


def _guess_modality(
    channels: tuple[str, ...], quantiles: Sequence[_Quantiles], full_scale: float
) -> Modality:
    medians = [q.median for q in quantiles]
    is_skewed_dark = sum(q.median - q.p1 for q in quantiles) >= sum(
        q.top - q.median for q in quantiles
    )
    is_stained = channels == RGB and min(medians) > 0.06 * full_scale and len(set(medians)) > 1
    level = max(medians) / full_scale
    is_bright = level > 0.6 or (
        level > 0.2 and (is_stained or (is_skewed_dark and min(medians) > 0))
    )
    return "brightfield" if is_bright else "fluorescence"


def _estimate_white(
    sample: np.ndarray, channels: tuple[str, ...], full_scale: float
) -> tuple[float, ...]:
    """Return the median colour of the brightest mode of the histogram."""
    if sample[..., 0].size < _MIN_WHITE_PIXELS:
        return (full_scale,) * len(channels)
    colours = subsample_pixels(sample, 128).reshape(-1, len(channels)).astype(np.float32)
    brightness = colours @ np.ones(len(channels), np.float32)
    ordered = np.sort(brightness)
    level = ordered[int(0.99 * (len(ordered) - 1))]
    if level >= (saturated := 0.99 * full_scale * len(channels)):
        # Scanners fill what they did not scan with pure white.
        level = _find_background_peak(ordered[ordered < saturated], saturated) or level
    for _ in range(2):  # mean shift, which removes the upward bias of noise
        start = ordered.searchsorted(level - _WHITE_TOLERANCE * abs(level))
        stop = ordered.searchsorted(level + _WHITE_TOLERANCE * abs(level), "right")
        level = ordered[(start + stop - 1) // 2]
    is_selected = (brightness >= ordered[start]) & (brightness <= ordered[stop - 1])
    selected = colours.compress(is_selected, axis=0)
    white = np.sort(selected.T)[:, len(selected) // 2].tolist()
    if min(white) < 0.1 * full_scale:
        return (full_scale,) * len(channels)
    if channels == RGB and is_eosin_colour(white):  # no background is in view
        return (max(*white, float(ordered[int(0.99 * (len(ordered) - 1))]) / 3),) * 3
    return tuple(white)


def _find_background_peak(ordered: np.ndarray, saturated: float) -> float | None:
    """Return the brightest narrow peak of sorted brightness values, if one is well below white."""
    edges = saturated * (1 - 0.02 * np.arange(21))[::-1]
    counts = np.diff(np.searchsorted(ordered, edges))[::-1]
    for index in range(2, len(counts) - 2):
        peak_count = counts[index] + counts[index + 1]
        if peak_count > 0.04 * len(ordered):
            is_peak = peak_count > 3 * max(
                counts[:index].sum(), counts[index + 2 : index + 4].sum() / 2
            )
            if is_peak and counts[index] >= counts[index + 2]:
                return float(edges[-2 - index])
    return None


def is_eosin_colour(colour: Sequence[float]) -> bool:
    """Return whether an RGB colour is pink, which no lamp or mounting medium makes it."""
    return colour[1] < _MAX_EOSIN_GREEN * min(colour[0], colour[2])
