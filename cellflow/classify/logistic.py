"""Multinomial logistic regression."""

import warnings
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.exceptions import ConvergenceWarning

from cellflow.classify.base import CLASS_WEIGHT, POSITIVE, Classifier
from cellflow.classify.calibration import softmax
from cellflow.stages import stored_as

MAX_ITERATIONS = 300
MAX_STANDARD_SCORE = 1e6


@stored_as("logistic", "median", "scale", "weights", "bias", "class_prior")
@dataclass(kw_only=True, eq=False, repr=False)
class Logistic(Classifier):
    """Multinomial logistic regression on standardised columns.

    Parameters
    ----------
    C : float
        The inverse strength of the L2 penalty.
    class_weight : "balanced", dict or None
        The weight of each class's rows.
    random_state : int or None
        Unused, since the fit is deterministic.
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = {"C": [POSITIVE], **CLASS_WEIGHT}

    C: float = 1.0
    class_weight: str | dict[Any, float] | None = None
    random_state: Any = None

    @classmethod
    def from_weights(
        cls,
        classes: ArrayLike,
        weights: ArrayLike,
        bias: ArrayLike,
        *,
        fill_values: ArrayLike = 0.0,
        class_prior: ArrayLike | None = None,
    ) -> Self:
        """Build the fitted classifier ``softmax(X @ weights.T + bias)``.

        Parameters
        ----------
        classes : array_like, shape (class_count,)
            The class labels, in the order of the rows of `weights`.
        weights : array_like, shape (class_count, feature_count)
        bias : array_like, shape (class_count,)
        fill_values : array_like, shape (feature_count,), optional
            The value that replaces NaN in each column.
        class_prior : array_like, shape (class_count,), optional
            The class frequencies that the probabilities are calibrated to. If given, cells are
            ranked and flagged with this prior divided out.

        Returns
        -------
        Logistic

        Examples
        --------
        >>> model = Logistic.from_weights(["low", "high"], [[0.0], [2.0]], [0.0, -2.0])
        >>> model.predict([[0.5], [1.5]]).tolist()
        ['low', 'high']
        """
        model = cls()
        model.classes_, model.weights_ = np.array(classes), np.array(weights, float)
        expected_shape = model.classes_.shape
        if model.weights_.shape[:-1] != expected_shape or np.shape(bias) != expected_shape:
            raise ValueError(
                f"weights and bias must have one row for each of {len(model.classes_)} classes, "
                f"got the shapes {model.weights_.shape} and {np.shape(bias)}"
            )
        model.n_features_in_ = model.weights_.shape[1]
        model.median_ = np.full(model.n_features_in_, fill_values, float)
        model.scale_ = np.ones(model.n_features_in_)
        model.bias_ = np.array(bias, float) + model.weights_ @ model.median_
        if class_prior is not None:
            model.class_prior_ = np.divide(class_prior, np.asarray(class_prior).sum())
        return model

    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        """Fit the classifier. See `Classifier.fit`."""
        data = self._validate_training_data(X, y, groups)
        self.median_, self.scale_ = np.zeros((2, data.X.shape[1]))
        for index, column in enumerate(data.X.T):
            values = column[np.isfinite(column)].astype(float)
            if len(values) and np.ptp(values):
                self.median_[index], self.scale_[index] = np.median(values), 1 / values.std()
        self.weights_, self.bias_ = fit_softmax_regression(
            self._scale(data.X), data.codes, data.weights, self.C
        )
        return self

    def _scale(self, X: np.ndarray) -> np.ndarray:
        """Scale linearly, unlike the other classifiers, so that scores stay linear in X."""
        scaled = (np.where(np.isfinite(X), X, self.median_) - self.median_) * self.scale_
        return scaled.clip(-MAX_STANDARD_SCORE, MAX_STANDARD_SCORE).astype(np.float32, order="C")

    def _predict_block(self, scaled: np.ndarray) -> np.ndarray:
        # Unlike a matrix product, vecdot rounds a row identically at any index of the batch.
        scores = np.vecdot(scaled.astype(float)[:, None], np.ascontiguousarray(self.weights_))
        return softmax(scores + self.bias_)


def fit_softmax_regression(
    X: np.ndarray, codes: np.ndarray, row_weights: np.ndarray, C: float = 1.0
) -> tuple[np.ndarray, np.ndarray]:
    """Return the weights (class, column) and the bias of scikit-learn's `LogisticRegression`."""
    from sklearn.linear_model import LogisticRegression

    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        # This equals the parameter C, which scikit-learn 1.10 deprecates for one that 1.9 lacks.
        model = LogisticRegression(max_iter=MAX_ITERATIONS).fit(X, codes, C * row_weights)
    # With two classes, scikit-learn omits the coefficients of the first.
    padding = len(model.classes_) - len(model.coef_), 0
    weights, bias = np.pad(model.coef_, [padding, (0, 0)]), np.pad(model.intercept_, padding)
    return weights.astype(float), bias.astype(float)
