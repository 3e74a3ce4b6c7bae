"""Estimation of a marker's threshold from the cells and the background of one image."""

import numpy as np

from cellflow.stages import Background

MIN_CELLS_FOR_THRESHOLD = 20
MIN_NEGATIVE_FRACTION, MIN_POSITIVE_CELLS = 0.05, 3
MIN_RELATIVE_VARIANCE = 0.01
# A positive population is this many times brighter than the background or than the negative one.
MIN_CONTRAST = 3.0
# Two populations are also distinct if they are this many standard deviations apart.
MIN_SEPARATION = 5.0
# A negative population is within both limits. The second one is independent of a camera's offset.
MAX_NEGATIVE_CONTRAST, MAX_NEGATIVE_NOISE_DEVIATIONS = 1.5, 8.0
# A cell this many robust deviations from the median of a single population does not belong to it.
OUTLIER_DEVIATIONS = 4.0


def estimate_threshold(intensities: np.ndarray, background: Background | None = None) -> float:
    """Estimate the minimum intensity of a positive cell.

    Two populations are split by minimum-error thresholding (Kittler and Illingworth 1986) of
    asinh-transformed values, which suits populations of very different sizes. A single population
    is negative or positive according to its contrast with `background`.

    Parameters
    ----------
    intensities : ndarray
        One marker's value in each cell. NaN is ignored.
    background : Background, optional
        The image's background in the marker's channel.

    Returns
    -------
    float
        NaN if there are fewer than 20 values, or if they could be either positive or negative.
    """
    values = np.sort(intensities[np.isfinite(intensities)]).astype(float)
    if len(values) < MIN_CELLS_FOR_THRESHOLD:
        return np.nan
    # A minority of exact zeros is the lower tail of the background, not a population of its own.
    values = values[values != 0] if np.median(values) > 0 else values
    cofactor = 0.2 * np.median(np.abs(values[values != 0])) if values.any() else 1.0
    transformed = np.arcsinh(values / cofactor)
    size, is_distinct = _find_split(transformed)
    is_majority_positive = _compute_contrast(np.median(values), background) >= MIN_CONTRAST
    if is_majority_positive and size == _get_min_negative_count(values):
        size = 0  # the negative cells are fewer than that, so they are outliers
    level = float(np.median(values[: size or None]))
    contrast = _compute_contrast(level, background)
    is_negative, is_positive = _is_negative(level, background), contrast >= MIN_CONTRAST
    if size:
        ratio = np.median(values[size:]) / level if level > 0 else np.inf
        is_nearer_background = not contrast >= ratio
        if is_negative or is_nearer_background or (is_distinct and not is_positive):
            return float(cofactor * np.sinh(transformed[size - 1 : size + 1].mean()))
        is_positive &= contrast >= ratio**2  # weakly and strongly positive cells
    lower, upper = cofactor * np.sinh(_find_outlier_limits(transformed))
    if is_negative:
        return float(np.nextafter(np.float32(upper), np.float32(np.inf)))
    if is_positive and background:
        return float(max(min(lower, level / 2), MAX_NEGATIVE_CONTRAST * sum(background)))
    return np.nan


def _compute_contrast(level: float, background: Background | None) -> float:
    """Return the ratio of `level` to the background plus its noise, or NaN if that is unknown."""
    if background is None:
        return np.nan
    return level / sum(background) if sum(background) > 0 else np.inf if level > 0 else 0.0


def _is_negative(level: float, background: Background | None) -> bool:
    if level <= 0 or background is None:
        return level <= 0
    # The lower bound on the noise is for images from which it has been removed.
    noise = max(background.noise, 0.01 * background.level)
    is_within_noise = level <= background.level + MAX_NEGATIVE_NOISE_DEVIATIONS * noise
    return is_within_noise and _compute_contrast(level, background) <= MAX_NEGATIVE_CONTRAST


def _find_outlier_limits(values: np.ndarray) -> np.ndarray:
    median = np.median(values)
    deviation = 1.4826 * np.median(np.abs(values - median)) or values.std()
    return median + OUTLIER_DEVIATIONS * deviation * np.array([-1, 1])


def _get_min_negative_count(values: np.ndarray) -> int:
    return max(int(MIN_NEGATIVE_FRACTION * len(values)), 3)


def _find_split(values: np.ndarray) -> tuple[int, bool]:
    """Split sorted values into two Gaussians.

    Returns the size of the lower one, or 0 if one fits better, and whether the two are distinct.
    """
    if values[0] == values[-1]:
        return 0, False
    count = len(values)
    sizes = np.arange(_get_min_negative_count(values), count - MIN_POSITIVE_CELLS + 1)
    sizes = sizes[values[sizes - 1] < values[sizes]]
    counts = np.stack([sizes, count - sizes])
    means, squares = (
        np.stack([sums[sizes - 1], sums[-1] - sums[sizes - 1]]) / counts
        for sums in (np.cumsum(values), np.cumsum(values**2))
    )
    # A lower bound on the variances keeps a few identical values from forming a population.
    variances = squares - means**2 + MIN_RELATIVE_VARIANCE * values.var()
    costs = (counts * (np.log(variances) / 2 - np.log(counts / count))).sum(axis=0)
    # The second population adds three parameters, which are penalised as in the BIC.
    single_cost = count * np.log((1 + MIN_RELATIVE_VARIANCE) * values.var()) / 2
    is_better = costs + 1.5 * np.log(count) < single_cost
    # A dim tail of the background must not make the background itself positive.
    gap = means[1] - means[0]
    is_distinct = (gap >= np.log(MIN_CONTRAST)) | (gap**2 >= MIN_SEPARATION**2 * variances.mean(0))
    candidates = np.flatnonzero(is_better & (is_distinct | (2 * sizes >= count)))
    if not len(candidates):
        return 0, False
    best = candidates[costs[candidates].argmin()]
    return int(sizes[best]), bool(is_distinct[best])
