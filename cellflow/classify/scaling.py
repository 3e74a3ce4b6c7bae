"""Robust feature scaling, with an asinh transform and median imputation."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from cellflow.stages import stored_as

SAMPLE_VALUES, MIN_SAMPLE_ROWS = 1_000_000, 4000
# The transform is nearly linear within this many robust standard deviations of the median.
LINEAR_RANGE = 2.0
MAX_ASINH_INPUT = 1e4
IQR_PER_STANDARD_DEVIATION = 1.349


@stored_as("core/scaler", "median", "gain", "mean", "scale")
@dataclass(frozen=True)
class Scaler:
    """Computes `(asinh((x - median) * gain) - mean) * scale`. A missing value is the median."""

    median: np.ndarray
    gain: np.ndarray
    mean: np.ndarray
    scale: np.ndarray

    @classmethod
    def fit(cls, X: np.ndarray) -> Self:
        """Fit on a sample of rows. An empty or constant column gets a scale of 0."""
        X = sample_rows(X, max(MIN_SAMPLE_ROWS, SAMPLE_VALUES // X.shape[1]))
        median, deviation = _compute_median_and_deviation(X)
        gain = _invert_positive(LINEAR_RANGE * deviation)
        transformed = _apply_asinh(X, median, gain)
        mean = transformed.mean(axis=0, dtype=float)
        scale = _invert_positive(transformed.std(axis=0, dtype=float))
        return cls(median, gain, mean.astype(np.float32), scale.astype(np.float32))

    def transform(self, X: np.ndarray) -> np.ndarray:
        """Return a new, finite float32 matrix."""
        scaled = _apply_asinh(X, self.median, self.gain)
        scaled -= self.mean
        scaled *= self.scale
        return scaled


def sample_rows(X: np.ndarray, max_rows: int) -> np.ndarray:
    """Return a deterministic sample of at most `max_rows` rows."""
    if len(X) <= max_rows:
        return X
    return X[np.sort(np.random.default_rng(0).choice(len(X), max_rows, replace=False))]


def _apply_asinh(X: np.ndarray, median: np.ndarray, gain: np.ndarray) -> np.ndarray:
    with np.errstate(invalid="ignore", over="ignore"):
        centred = np.subtract(X, median, order="C")
        centred *= gain
        values = centred.astype(np.float32)
    values[~np.isfinite(values)] = 0
    return np.arcsinh(values.clip(-MAX_ASINH_INPUT, MAX_ASINH_INPUT, out=values), out=values)


def _compute_median_and_deviation(X: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Estimate the deviation from the IQR or, where that is 0, as the mean absolute deviation."""
    finite = np.isfinite(X)
    counts = finite.sum(axis=0)
    ordered = np.sort(np.where(finite, X, np.nan).T, axis=1)
    ranks = np.rint(np.outer(np.maximum(counts - 1, 0), [0.25, 0.5, 0.75])).astype(int)
    lower, median, upper = np.nan_to_num(np.take_along_axis(ordered, ranks, 1)).T.astype(float)
    mean_deviation = np.abs(X - median).sum(axis=0, where=finite) / np.maximum(counts, 1)
    iqr_deviation = (upper - lower) / IQR_PER_STANDARD_DEVIATION
    return median.copy(), np.where(upper > lower, iqr_deviation, mean_deviation)


def _invert_positive(values: np.ndarray) -> np.ndarray:
    return np.divide(1, values, out=np.zeros_like(values), where=values > 0)
