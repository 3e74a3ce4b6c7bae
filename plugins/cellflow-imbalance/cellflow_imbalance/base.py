"""The plugin's base classes: validation, imputation, scaling, and base learners by name."""

from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Integral
from typing import Any, ClassVar, Self

import numpy as np
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags, check_random_state
from sklearn.utils._param_validation import Interval
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import (
    check_consistent_length,
    check_is_fitted,
    has_fit_parameter,
    validate_data,
)

from cellflow import make_classifier
from cellflow.stages import stored_as
from cellflow_imbalance import migrations  # noqa: F401 (registers the format version 1 names)

BLOCK_ROWS = 1024
MAX_CLASSES = 100
MAX_STANDARD_SCORE = 1e6
CALIBRATION_ROWS_PER_CLASS = 1000
COUNT = Interval(Integral, 1, 10_000, closed="both")


@dataclass(frozen=True)
class Dataset:
    """Scaled training rows, their class indices and groups, and a seed for models of them."""

    X: np.ndarray
    codes: np.ndarray
    groups: np.ndarray | None
    seed: int

    @cached_property
    def class_counts(self) -> np.ndarray:
        return np.bincount(self.codes)

    def select_rows(self, rows: np.ndarray) -> Dataset:
        groups = None if self.groups is None else self.groups[rows]
        return Dataset(self.X[rows], self.codes[rows], groups, self.seed)

    def resize_classes(self, sizes: np.ndarray) -> Dataset:
        """Undersample or repeat each class's rows, as evenly as possible, to the given size."""
        rng = np.random.default_rng(self.seed)
        rows = [
            np.resize(rng.permutation(np.flatnonzero(self.codes == code)), size)
            for code, size in enumerate(sizes)
        ]
        return self.select_rows(np.sort(np.concatenate(rows)))

    def limit_class_size(self, max_rows: int) -> Dataset:
        return self.resize_classes(self.class_counts.clip(max=max_rows))

    def with_groups(self) -> Self:
        """Make each ungrouped row a group, so that its copies can stay in its fold."""
        return replace(self, groups=np.arange(len(self.X))) if self.groups is None else self

    def to_binary(self, signs: np.ndarray) -> Dataset:
        """Map classes with the sign +1 to class 1 and -1 to class 0, and drop those with 0."""
        selected = self.select_rows(np.flatnonzero(signs[self.codes]))
        return replace(selected, codes=(signs[selected.codes] > 0).astype(int))

    def derive_seed(self, task_index: int) -> Self:
        """Return the rows with a seed for one task, independent of the order of execution."""
        rng = np.random.default_rng([self.seed, task_index])
        return replace(self, seed=int(rng.integers(2**31)))


def fit_learner(name: str, parameters: dict[str, Any] | None, data: Dataset) -> Any:
    """Fit a registered classifier."""
    learner = make_classifier(name, **parameters or {})
    if "random_state" in learner.get_params():
        learner.set_params(random_state=data.seed)
    groups = {"groups": data.groups} if has_fit_parameter(learner, "groups") else {}
    return learner.fit(data.X, data.codes, **groups)


def get_row_limit(name: str, parameters: dict[str, Any] | None) -> float:
    """Return the maximum row count of a registered classifier."""
    return getattr(make_classifier(name, **parameters or {}), "max_rows", None) or np.inf


def fit_inverse_temperature(scores: np.ndarray, codes: np.ndarray) -> float:
    """Return the factor that minimises the balanced log loss of `softmax(factor * scores)`."""
    class_count = scores.shape[1]
    counts = np.bincount(codes, minlength=class_count)[codes, None]
    # Label smoothing, as in Platt's method, keeps the factor finite on a few separable rows.
    smoothing = 1 / (counts + 2)
    targets = ((1 - smoothing) * np.eye(class_count)[codes] + smoothing / class_count) / counts

    def compute_loss(log_factor: float) -> float:
        return -(targets * log_softmax(np.exp(log_factor) * scores, axis=1)).sum()

    return float(np.exp(minimize_scalar(compute_loss, bounds=(-3, 6), options={"xatol": 0.01}).x))


@stored_as("imbalance/classifier", "median", "scale")
class Classifier(ClassifierMixin, BaseEstimator):
    """A subclass implements `_fit`, and `_predict_block` for a block of scaled rows."""

    version: ClassVar[int] = 1
    max_rows: ClassVar[int | None] = None
    random_state: Any

    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        """Fit the classifier.

        Parameters
        ----------
        X : array_like, shape (row_count, feature_count)
            The features. NaN and infinity are missing values.
        y : array_like, shape (row_count,)
            The class labels.
        groups : array_like, shape (row_count,), optional
            Inner cross-validation keeps the rows of a group in one fold.

        Returns
        -------
        self
        """
        self._validate_params()
        X, y = validate_data(self, X, y, ensure_all_finite=False)
        check_classification_targets(y)
        check_consistent_length(y, groups)
        self.classes_, codes = np.unique(y, return_inverse=True)
        self._check_size(np.bincount(codes))
        self._fit_scaling(X)
        groups = None if groups is None else np.unique(groups, return_inverse=True)[1]
        seed = int(check_random_state(self.random_state).randint(2**31))
        self._fit(Dataset(self._scale(X), codes, groups, seed))
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return the probabilities, with a row for each row of X and a column for each class."""
        check_is_fitted(self)
        X = validate_data(self, X, reset=False, ensure_all_finite=False, ensure_min_samples=0)
        probabilities = np.empty((len(X), len(self.classes_)))
        for start in range(0, len(X), BLOCK_ROWS):
            block = slice(start, start + BLOCK_ROWS)
            probabilities[block] = self._predict_block(self._scale(X[block]))
        probabilities = probabilities.clip(1e-12)
        return probabilities / probabilities.sum(axis=1, keepdims=True)

    def predict(self, X: Any) -> np.ndarray:
        """Return the most probable class of each row of X."""
        indices = self.predict_proba(X).argmax(axis=1)
        return self.classes_[indices]

    def _fit(self, data: Dataset) -> None:
        raise NotImplementedError

    def _predict_block(self, scaled: np.ndarray) -> np.ndarray:
        """Return unnormalised probabilities."""
        raise NotImplementedError

    def _check_size(self, class_counts: np.ndarray) -> None:
        name, row_count = type(self).__name__, class_counts.sum()
        if not 2 <= len(class_counts) <= MAX_CLASSES:
            raise ValueError(
                f"{name} takes 2 to {MAX_CLASSES} classes, got {len(class_counts)} class labels"
            )
        if self.max_rows is not None and row_count > self.max_rows:
            raise ValueError(
                f"{name} stores every training row, so it takes at most {self.max_rows:,} rows, "
                f"got {row_count:,}; train on a sample, or use weighted-elm or cs-elm"
            )

    def _fit_scaling(self, X: np.ndarray) -> None:
        """An empty or constant column gets a scale of 0."""
        self.median_, self.scale_ = np.zeros((2, X.shape[1]))
        for index, column in enumerate(X.T):
            values = column[np.isfinite(column)].astype(float)
            if len(values) and np.ptp(values):
                self.median_[index], self.scale_[index] = np.median(values), 1 / values.std()

    def _scale(self, X: np.ndarray) -> np.ndarray:
        scaled = (np.where(np.isfinite(X), X, self.median_) - self.median_) * self.scale_
        return scaled.clip(-MAX_STANDARD_SCORE, MAX_STANDARD_SCORE).astype(np.float32, order="C")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags


@dataclass(kw_only=True, eq=False, repr=False)
class MetaClassifier(Classifier):
    """A classifier built on `learner`, the name of a registered one, with `learner_params`."""

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        "learner": [str],
        "learner_params": [dict, None],
    }

    learner: str = "svm"
    learner_params: dict[str, Any] | None = None
    random_state: Any = None

    def _check_size(self, class_counts: np.ndarray) -> None:
        """Check the learner's row limit before any resampling or fitting."""
        super()._check_size(class_counts)
        row_count = self._count_learner_rows(class_counts)
        if row_count > (limit := get_row_limit(self.learner, self.learner_params)):
            raise ValueError(
                f"{type(self).__name__} would give {row_count:,} rows to {self.learner}, which "
                f"takes at most {limit:,}; train on a sample, or set learner to elm or forest"
            )

    def _count_learner_rows(self, class_counts: np.ndarray) -> int:
        """Return the maximum row count that a learner is fitted on."""
        return class_counts.sum()
