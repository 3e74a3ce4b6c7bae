"""Image-wide thresholds and statistics of the nuclear signal, estimated from samples."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from cellflow.arrays.appearance import sort_values
from cellflow.segment.filters import gaussian_blur
from cellflow.segment.signals import STAIN_BLACK, STAIN_WHITE

_MAX_VALUES = 50_000
_NOISE_LAG_PX = 4  # longer than the correlation that demosaicing and JPEG introduce
_QUARTILE_PER_SIGMA = 0.45  # of the absolute difference between two normal values
_MIN_NOISE_KURTOSIS = 2.5  # 3 for Gaussian noise, near 1 for a two-level pattern


class Thresholds(NamedTuple):
    """Image-wide thresholds, in units of the signal. The field names are stored survey keys."""

    min_rise: float
    """Minimum height of the local threshold above the local background."""
    min_contrast: float
    """Minimum difference between a nucleus and the pixels just outside it."""
    max_background: float
    """Upper limit of the background. Flat areas above it are the interior of large nuclei."""
    glass_low: float = 0
    glass_high: float = 0
    """Signal range of bright-field background; eosin is mostly lower. Empty for fluorescence."""


def estimate_stain_thresholds(planes: Sequence[np.ndarray]) -> Thresholds:
    """Derive thresholds from the absolute range of stain, the same for background and tissue."""
    span = STAIN_BLACK - STAIN_WHITE
    stats = compute_signal_stats(planes)
    # Tissue texture inflates the noise estimate, so use it only if it explains the variance.
    noise = stats.noise if stats.noise > 0.8 * stats.deviation else 0
    ceiling = max(STAIN_WHITE + 0.3 * span, (stats.otsu + stats.top) / 2)
    background_range = STAIN_WHITE - 0.01 * span, STAIN_WHITE + 0.05 * span
    return Thresholds(0.07 * span, max(0.05 * span, 5 * noise), ceiling, *background_range)


def estimate_fluorescence_thresholds(planes: Sequence[np.ndarray], *, step: float) -> Thresholds:
    """Derive thresholds from the samples. `step` is the signal of one quantisation level."""
    stats = compute_signal_stats(planes)
    noise = max(stats.noise, step / 2)
    min_rise = max(0.35 * (stats.otsu - stats.low), 3 * noise)
    ceiling = max((stats.otsu + stats.top) / 2, stats.low + 20 * noise)
    return Thresholds(min_rise, max(min_rise / 2, 5 * noise), ceiling)


class SignalStats(NamedTuple):
    """Statistics of the smoothed signal: background (`low`), Otsu threshold, brightest nuclei."""

    low: float
    otsu: float
    top: float
    deviation: float
    noise: float


def compute_signal_stats(planes: Sequence[np.ndarray]) -> SignalStats:
    smooth = [gaussian_blur(plane, sigma_px=1) for plane in planes]
    values = sort_values(_subsample_planes(smooth))
    split = int(np.count_nonzero(cv2.threshold(values, 0, 1, cv2.THRESH_OTSU)[1] == 0))
    weak, strong = values[: max(split, 1)], values[min(split, len(values) - 1) :]
    low, top = float(weak[len(weak) // 4]), float(strong[int(0.98 * len(strong))])

    squares = np.square(values - values.mean())
    variance = float(squares.mean())
    # Blurring reduces noise but widens edges, which inflate the estimate in a crowded field.
    noise = min(_estimate_noise(planes), _estimate_noise(smooth))
    if noise**2 > variance / 9 and np.square(squares).mean() < _MIN_NOISE_KURTOSIS * variance**2:
        noise = 0
    return SignalStats(low, float(weak.mean() + strong.mean()) / 2, top, variance**0.5, noise)


def _estimate_noise(planes: Sequence[np.ndarray]) -> float:
    """Estimate the noise's standard deviation from the lower quartile of horizontal differences."""
    before = _subsample_planes([plane[:, :-_NOISE_LAG_PX] for plane in planes])
    after = _subsample_planes([plane[:, _NOISE_LAG_PX:] for plane in planes])
    differences = sort_values(np.maximum(before, after) - np.minimum(before, after))
    return (
        float(differences[len(differences) // 4]) / _QUARTILE_PER_SIGMA if len(differences) else 0
    )


def _subsample_planes(planes: Sequence[np.ndarray]) -> np.ndarray:
    """Subsample with a stride that is coprime to the width and to common grid periods."""
    step = 1 + sum(plane.size for plane in planes) // _MAX_VALUES
    while any(math.gcd(step, 30 * max(plane.shape[1], 1)) > 1 for plane in planes):
        step += 1
    return np.concatenate([plane.ravel()[::step] for plane in planes])
