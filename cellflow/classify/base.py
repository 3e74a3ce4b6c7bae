"""The base class of the built-in classifiers: validation, scaling and prediction in blocks."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from numbers import Integral, Real
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils import Tags, check_random_state
from sklearn.utils._param_validation import Interval, StrOptions
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_consistent_length, check_is_fitted, validate_data

from cellflow.classify.model_selection import ValidationSample, draw_validation_sample
from cellflow.classify.scaling import Scaler

BLOCK_ROWS = 256
PAIRWISE_MAX_CLASSES = 100

# Parameter constraints, which scikit-learn checks at the start of `fit`.
POSITIVE = Interval(Real, 0, None, closed="neither")
FRACTION = Interval(Real, 0, 1, closed="both")
RANDOM_STATE = {"random_state": ["random_state"]}
CLASS_WEIGHT = {"class_weight": [StrOptions({"balanced"}), dict, None]}


def make_integer_range(minimum: int, maximum: int | None = None) -> Any:
    """Return the parameter constraint for an integer from `minimum` to `maximum`, inclusive."""
    return Interval(Integral, minimum, maximum, closed="left" if maximum is None else "both")


def multiply_stably(rows: np.ndarray, matrix: np.ndarray) -> np.ndarray:
    """Return `rows @ matrix` as float32, with each row's result independent of the other rows.

    BLAS rounding depends on a row's index in its batch. With float64 accumulation the differences
    are far below float32 precision.
    """
    return (rows.astype(float, copy=False) @ matrix.astype(float, copy=False)).astype(np.float32)


@dataclass(frozen=True)
class TrainingData:
    """Training rows, with class indices in `codes` and row weights whose mean is 1."""

    X: np.ndarray
    codes: np.ndarray
    weights: np.ndarray
    groups: np.ndarray | None
    class_count: int
    rng: np.random.Generator

    def draw_sample(self, *, fold_count: int, max_rows: int) -> ValidationSample:
        """Assign inner cross-validation folds, and sample at most `max_rows` rows for scoring."""
        return draw_validation_sample(
            self.codes, self.groups, self.weights, fold_count, max_rows, self.rng
        )

    def balance_classes(self) -> TrainingData:
        """Return the same rows with an equal total weight in each class."""
        return self.with_weights(1 / np.bincount(self.codes)[self.codes])

    def with_weights(self, weights: np.ndarray) -> Self:
        """Return the same rows with these relative weights."""
        return replace(self, weights=weights / weights.mean())


class Classifier(ClassifierMixin, BaseEstimator):
    """A subclass implements `_fit`, and `_predict_block` for a block of scaled rows."""

    version: ClassVar[int] = 1
    max_rows: ClassVar[int | None] = None
    max_classes: ClassVar[int] = 1000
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
        data = self._validate_training_data(X, y, groups)
        self.scaler_ = self._fit_scaler(data.X)
        self._fit(data)
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return the probabilities, with a row for each row of X and a column for each class."""
        X = self._validate_rows(X)
        blocks = [self._predict_block(block) for block in self._iterate_scaled_blocks(X)]
        return np.concatenate(blocks or [np.empty((0, len(self.classes_)))])

    def predict(self, X: Any) -> np.ndarray:
        """Return the class label of each row of X."""
        probabilities = self.predict_proba(X)
        if hasattr(self, "decide"):
            return self.classes_[self.decide(probabilities)]
        return self.classes_[probabilities.argmax(axis=1)]

    def balance_probabilities(self, probabilities: np.ndarray) -> np.ndarray:
        """Convert the output of `predict_proba` to a uniform class prior, for ranking and flagging.

        A classifier without a `class_prior_` returns the probabilities unchanged.
        """
        if not hasattr(self, "class_prior_"):
            return probabilities
        balanced = probabilities / self.class_prior_
        return balanced / balanced.sum(axis=1, keepdims=True)

    def _fit(self, data: TrainingData) -> None:
        raise NotImplementedError

    def _predict_block(self, scaled: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def _fit_scaler(self, X: np.ndarray) -> Any:
        return Scaler.fit(X)

    def _scale(self, X: np.ndarray) -> np.ndarray:
        return self.scaler_.transform(X)

    def _scale_data(self, data: TrainingData) -> TrainingData:
        return replace(data, X=self._scale(data.X))

    def _iterate_scaled_blocks(self, X: np.ndarray) -> Iterator[np.ndarray]:
        for start in range(0, len(X), BLOCK_ROWS):
            yield self._scale(X[start : start + BLOCK_ROWS])

    def _validate_training_data(
        self, X: Any, y: Any, groups: Any, *, min_classes: int = 2
    ) -> TrainingData:
        """Validate the parameters and inputs, set `classes_`, and apply `class_weight`."""
        self._validate_params()
        X, y = validate_data(self, X, y, ensure_all_finite=False)
        check_classification_targets(y)
        check_consistent_length(y, groups)
        self.classes_, codes = np.unique(y, return_inverse=True)
        self._check_size(len(X), len(self.classes_), min_classes)
        rng = np.random.default_rng(check_random_state(self.random_state).randint(2**31))
        groups = None if groups is None else np.unique(groups, return_inverse=True)[1]
        data = TrainingData(X, codes, np.ones(len(X)), groups, len(self.classes_), rng)
        class_weight = getattr(self, "class_weight", None)
        if class_weight is None:
            return data
        if class_weight == "balanced":
            return data.balance_classes()
        return data.with_weights(self._parse_class_values("class_weight", class_weight)[codes])

    def _validate_rows(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        return validate_data(self, X, reset=False, ensure_all_finite=False, ensure_min_samples=0)

    def _parse_class_values(self, parameter: str, values: dict[Any, float]) -> np.ndarray:
        """Return a positive number for each class, which is 1 for a class not in `values`."""
        array = np.ones(len(self.classes_))
        array[[self._get_class_index(parameter, name) for name in values]] = list(values.values())
        if not (np.isfinite(array) & (array > 0)).all():
            raise ValueError(f"{parameter} must hold positive numbers, got {values}")
        return array

    def _get_class_index(self, parameter: str, label: Any) -> int:
        """Compare labels as strings, because TOML and JSON keys are strings."""
        names = [str(name) for name in self.classes_]
        if str(label) not in names:
            raise ValueError(f"{parameter} names '{label}'; the classes are {', '.join(names)}")
        return names.index(str(label))

    def _check_size(self, row_count: int, class_count: int, min_classes: int) -> None:
        name = type(self).__name__
        if class_count < min_classes:
            raise ValueError(f"{name} needs rows of two or more classes, got 1 class")
        if class_count > self.max_classes:
            raise ValueError(
                f"{name} takes at most {self.max_classes} classes, got {class_count}; "
                "check that the labels are classes and not measurements"
            )
        if self.max_rows is not None and row_count > self.max_rows:
            raise ValueError(
                f"{name} is an exact kernel method that takes at most {self.max_rows:,} rows, "
                f"got {row_count:,}; train on a sample, or use elm, weighted-elm or cs-elm"
            )

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags
