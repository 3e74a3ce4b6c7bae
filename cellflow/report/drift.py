"""Distance of cells from a model's training data, for the "unlike training" flag.

The reference is a Gaussian per class with a shared covariance, so it is independent of the
classifier. The covariance is a probabilistic PCA, which keeps the model card small.
"""

from dataclasses import asdict, dataclass, replace
from typing import Any, Self

import numpy as np

from cellflow.pipeline.model import Model

MAX_DRIFT = 1.5
MAX_REFERENCE_ROWS = 20_000
_MAX_COMPONENTS = 32
_ROWS_PER_COMPONENT = 10
_FOLD_COUNT = 3
_MIN_VARIANCE = 1e-3
# The limit on an image's shift is a quantile of the training images' shifts. The minimums, of the
# limit and of its margin over their median, apply to few or uniform training images.
_SHIFT_QUANTILE, _MIN_SHIFT_LIMIT, _MIN_SHIFT_MARGIN = 0.95, 0.45, 0.15
_MIN_SHIFT_CELLS = 5


@dataclass(frozen=True)
class _Reference:
    """The field names are keys of `ModelCard.reference`, so they must not change.

    A column `x` is standardized as `arcsinh((x - median) * gain)`. `components` are the principal
    axes of the within-class residuals. `unit` is the mean distance of held-out training cells, and
    an image's shift is the length of its mean residual.
    """

    median: np.ndarray
    gain: np.ndarray
    class_means: np.ndarray
    components: np.ndarray
    variances: np.ndarray
    noise_variance: np.ndarray
    unit: Any = 1.0
    median_shift: Any = 0.0
    max_shift: Any = _MIN_SHIFT_LIMIT

    @classmethod
    def fit(cls, rows: np.ndarray, codes: np.ndarray) -> Self:
        rows = np.where(np.isfinite(rows).any(axis=0), np.where(np.isinf(rows), np.nan, rows), 0)
        low, median, high = np.nanpercentile(rows, [16, 50, 84], axis=0)
        spread = np.where(high > low, high - low, 2 * np.nanstd(rows, axis=0))
        gain = np.divide(1, spread, out=np.zeros_like(spread), where=spread > 0)
        standardized = _standardize(rows, median, gain)
        classes, indices = np.unique(codes, return_inverse=True)
        means = np.array([standardized[codes == code].mean(axis=0) for code in classes])
        residuals = standardized - means[indices]
        _, singular_values, axes = np.linalg.svd(residuals, full_matrices=False)
        variances, column_count = singular_values**2 / len(rows), int(np.count_nonzero(gain))
        count = min(_MAX_COMPONENTS, len(rows) // _ROWS_PER_COMPONENT, max(column_count - 1, 0))
        noise_variance = variances[count:].sum() / max(column_count - count, 1)
        floored = (np.maximum(v, _MIN_VARIANCE) for v in (variances[:count], noise_variance))
        return cls(median, gain, means, axes[:count], *floored)

    def compute_residuals(self, rows: np.ndarray) -> np.ndarray:
        """Return each row's whitened offset from the nearest class mean, in multiples of `unit`."""
        components = self.components.reshape(len(self.variances), len(self.median))
        gains = self.variances**-0.5 - self.noise_variance**-0.5
        points, means = (
            values * self.noise_variance**-0.5 + (values @ components.T * gains) @ components
            for values in (_standardize(rows, self.median, self.gain), self.class_means)
        )
        nearest = ((means**2).sum(axis=1) - 2 * points @ means.T).argmin(axis=1)
        return (points - means[nearest]) / self.unit


def fit_reference(features: np.ndarray, codes: np.ndarray, groups: np.ndarray) -> dict[str, Any]:
    """Return the statistics of the training cells for `ModelCard.reference`.

    Parameters
    ----------
    features : ndarray of shape (cell_count, len(card.columns))
        The detected cells of the training images, labelled or not. NaN is a missing value.
    codes : ndarray of shape (cell_count,)
        Each cell's class. Unlabelled cells have a code of their own.
    groups : ndarray of shape (cell_count,)
        Each cell's image.
    """
    indices = np.sort(np.random.default_rng(0).permutation(len(codes))[:MAX_REFERENCE_ROWS])
    rows, codes = np.asarray(features[indices], float), np.asarray(codes)[indices]
    groups = np.unique(np.asarray(groups)[indices], return_inverse=True)[1]
    folds = (groups if groups.max() + 1 >= _FOLD_COUNT else np.arange(len(rows))) % _FOLD_COUNT
    # In-sample residuals are too small when there are few rows per column.
    residuals = np.empty_like(rows)
    for test in (folds == fold for fold in np.unique(folds)):
        residuals[test] = _Reference.fit(rows[~test], codes[~test]).compute_residuals(rows[test])
    unit = np.maximum(np.linalg.norm(residuals, axis=1).mean(), 1e-6)
    shifts = _summarize_residuals(residuals / unit, groups, int(groups.max()) + 1)[1]
    median_shift, high_shift = np.quantile(shifts, [0.5, _SHIFT_QUANTILE])
    max_shift = max(high_shift, median_shift + _MIN_SHIFT_MARGIN, _MIN_SHIFT_LIMIT)
    reference = replace(
        _Reference.fit(rows, codes), unit=unit, median_shift=median_shift, max_shift=max_shift
    )
    round_digits = np.vectorize(lambda value: float(f"{value:.6g}"), otypes=[float])
    return {name: round_digits(array).tolist() for name, array in asdict(reference).items()}


class DriftScorer:
    """Scores images by their cells' distance from a model's training data."""

    def __init__(self, model: Model) -> None:
        self._model = model
        stored = (model.card.reference or {}).items()
        self._reference = _Reference(**{k: np.array(v) for k, v in stored}) if stored else None

    def score_images(
        self, inputs: np.ndarray, image_indices: np.ndarray, image_count: int
    ) -> np.ndarray:
        """Return a score per image, from `inputs` with a row of the model's columns per cell.

        Training images score about 1, and `MAX_DRIFT` is the limit. The score is the larger of the
        cells' mean distance and their common shift, on one scale. It is NaN for an image without
        rows, and for a model without statistics.
        """
        if reference := self._reference:
            residuals = reference.compute_residuals(inputs)
            distances, shifts = _summarize_residuals(residuals, image_indices, image_count)
            excess = (shifts - reference.median_shift) / (
                reference.max_shift - reference.median_shift
            )
            return np.maximum(distances, 1 + (MAX_DRIFT - 1) * excess)
        # Without a reference, use a built-in classifier's scaler. A plugin may transform the
        # columns before its inner learner scales them, so its learner is not searched.
        estimator = self._model.estimator
        while type(estimator).__module__.startswith("cellflow."):
            scaler: Any = getattr(estimator, "scaler_", None)
            if hasattr(scaler, "median") and len(scaler.median) == inputs.shape[1]:
                residuals = scaler.transform(inputs) / np.sqrt(np.count_nonzero(scaler.scale) or 1)
                return _summarize_residuals(residuals, image_indices, image_count)[0]
            estimator = getattr(estimator, "learner_", None)
        return np.full(image_count, np.nan)


def _summarize_residuals(
    residuals: np.ndarray, image_indices: np.ndarray, image_count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return each image's mean residual length, and the length of its mean residual (the shift).

    The shift is estimated from the products of distinct rows, so sampling noise does not bias it.
    """
    lengths, counts = (
        np.linalg.norm(residuals, axis=1),
        np.bincount(image_indices, None, image_count),
    )
    sums = np.zeros((image_count, residuals.shape[1]))
    np.add.at(sums, image_indices, residuals)
    products = (sums**2).sum(axis=1) - np.bincount(image_indices, lengths**2, image_count)
    shifts = np.sqrt(products.clip(0) / (counts * (counts - 1)).clip(1))
    distances = np.bincount(image_indices, lengths, image_count) / np.where(counts, counts, np.nan)
    return distances, np.where(counts >= _MIN_SHIFT_CELLS, shifts, 0)


def _standardize(rows: np.ndarray, median: np.ndarray, gain: np.ndarray) -> np.ndarray:
    """Centre and scale the columns, compress their tails, and replace missing values by 0."""
    return np.arcsinh((np.where(np.isfinite(rows), rows, median) - median) * gain)
