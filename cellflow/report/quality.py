"""Image quality metrics, and the QC flags that are derived from them."""

import math
from collections.abc import Sequence

import numpy as np

from cellflow.report.drift import MAX_DRIFT
from cellflow.report.rendering import Display
from cellflow.stages import kernel

QC_FLAGS = ("no specimen", "no cells", "blurred", "odd stain", "unlike training")
# These follow from the results that are null, and take the bits after those of `QC_FLAGS`.
RESULT_FLAGS = ("no threshold", "no DAB")

_LAG_UM = 0.4
_SAMPLE_POINT_COUNT = 2000
_MIN_CONTRAST = 20.0
_RAMP_SHARPNESS = 1 / 21
# The limit is lower for a dark field, because fluorescence images have softer edges.
_MIN_SHARPNESS, _MIN_DARK_FIELD_SHARPNESS = 0.068, 0.064
_MIN_SPECIMEN_FRACTION = 0.005
# If a cohort's median drift exceeds the first limit, its images are held to the second.
_MAX_COHORT_DRIFT, _MAX_DRIFT_IN_SHIFTED_COHORT = 1.4, 1.2
# An outlier differs from the cohort's median by `_OUTLIER_Z` robust standard deviations, and
# also by a minimum difference: of log sharpness above a ramp's, or of each stain metric.
_OUTLIER_Z, _MIN_COHORT_SIZE = 3.5, 5
_MIN_SHARPNESS_DIFFERENCE, _MIN_STAIN_DIFFERENCES = math.log(2.5), (math.log(1.6), 0.05, 0.05)


def measure_image_quality(
    samples: Sequence[np.ndarray], display: Display, mpp: float | None
) -> list[float]:
    """Return sharpness, log stain strength, and the red and blue fractions of the absorbance.

    With D(d) the mean squared difference of pixels d steps of about 0.4 µm apart, sharpness is
    (D(2) - D(1)) / (D(8) - D(1)). Noise cancels; a step edge gives 1/7, and a ramp 1/21. The stain
    metrics are weighted towards the darkest pixels, so that background does not dilute them. For
    a dark field, strength is the signal's range and the two fractions are NaN.
    """
    sums, lag = np.zeros(8), max(int(_LAG_UM / mpp), 1) if mpp else 1
    for rendered in samples:
        _accumulate_sums(rendered, lag, sums)
    d1, d2, d8, point_count, *colour_sums, weight = sums.tolist()
    sharpness = (d2 - d1) / (d8 - d1) if d8 - d1 > _MIN_CONTRAST * point_count else math.nan
    if not display.brightfield:
        return [sharpness, math.log(display.high[0] - display.low[0] or 1), math.nan, math.nan]
    if not weight:
        return [math.nan] * 4
    red, green, blue = (math.log10(257 / (total / weight + 1)) for total in colour_sums)
    absorbance = red + green + blue
    return [sharpness, math.log(absorbance), red / absorbance, blue / absorbance]


def compute_flag_bits(
    cell_counts: np.ndarray, specimen_fractions: np.ndarray, drift: np.ndarray, metrics: np.ndarray
) -> np.ndarray:
    """Return a bit field per image, with one bit for each of `QC_FLAGS`.

    `metrics` has a row from `measure_image_quality` per image. `drift` is from `DriftScorer`,
    and its limit allows for the sampling error of a few cells.
    """
    is_empty = (cell_counts == 0) & (specimen_fractions < _MIN_SPECIMEN_FRACTION)
    sharpness, *stain = np.where(is_empty[:, None], np.nan, metrics).T
    log_sharpness = np.log(np.maximum(sharpness - _RAMP_SHARPNESS, 1e-3))
    is_blurred = sharpness < np.where(
        np.isnan(stain[-1]), _MIN_DARK_FIELD_SHARPNESS, _MIN_SHARPNESS
    )
    is_blurred |= _find_outliers(log_sharpness, _MIN_SHARPNESS_DIFFERENCE) < 0
    is_odd = np.any(list(map(_find_outliers, stain, _MIN_STAIN_DIFFERENCES, strict=True)), axis=0)
    has_drifted = drift > MAX_DRIFT + 1 / np.sqrt(np.maximum(cell_counts, 1))
    if (has_drift := np.isfinite(drift)).sum() >= _MIN_COHORT_SIZE:
        tolerance = np.maximum(cell_counts[has_drift], 1).sum() ** -0.5
        if np.median(drift[has_drift]) > _MAX_COHORT_DRIFT + tolerance:
            has_drifted = drift > _MAX_DRIFT_IN_SHIFTED_COHORT
    flags = [is_empty, (cell_counts == 0) & ~is_empty, is_blurred, is_odd, has_drifted]
    return np.packbits(flags, axis=0, bitorder="little")[0]


def _find_outliers(values: np.ndarray, min_difference: float) -> np.ndarray:
    """Return 1 for a high outlier, -1 for a low outlier, and 0 for other values."""
    finite = np.sort(values[np.isfinite(values)])
    if len(finite) < _MIN_COHORT_SIZE:
        return np.zeros(len(values), int)
    median = finite[len(finite) // 2]
    robust_std = 1.48 * np.sort(np.abs(finite - median))[len(finite) // 2]
    limit = max(_OUTLIER_Z * robust_std, min_difference)
    return (values > median + limit).astype(int) - (values < median - limit)


@kernel
def _accumulate_sums(pixels: np.ndarray, lag: int, sums: np.ndarray) -> None:
    """Add D(1), D(2), D(8), the point count, the weighted RGB and the weight to `sums`."""
    height, width, channel_count = pixels.shape
    stride = max(int(math.sqrt(height * width / _SAMPLE_POINT_COUNT)), 4)
    for y in range(0, height - 8 * lag, stride):
        for x in range(0, width - 8 * lag, stride):
            grey = _get_grey(pixels, y, x)
            for index, offset in enumerate((lag, 2 * lag, 8 * lag)):
                below, right = _get_grey(pixels, y + offset, x), _get_grey(pixels, y, x + offset)
                sums[index] += ((below - grey) ** 2 + (right - grey) ** 2) / 2
            sums[3] += 1
            weight = (256 - grey) ** 4
            for channel in range(3):
                sums[4 + channel] += weight * pixels[y, x, min(channel, channel_count - 1)]
            sums[7] += weight


@kernel
def _get_grey(pixels: np.ndarray, y: int, x: int) -> float:
    if pixels.shape[2] == 1:
        return float(pixels[y, x, 0])
    return (np.int64(pixels[y, x, 0]) + pixels[y, x, 1] + pixels[y, x, 2]) / 3
