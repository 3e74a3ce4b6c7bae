"""Meta-classifiers that adjust another classifier by error costs or by per-image covariates."""

from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
from sklearn.utils._param_validation import StrOptions
from sklearn.utils.validation import has_fit_parameter

from cellflow.classify.base import POSITIVE, RANDOM_STATE, Classifier, TrainingData, multiply_stably
from cellflow.classify.calibration import compute_log_probabilities, softmax
from cellflow.classify.logistic import fit_softmax_regression
from cellflow.classify.scaling import Scaler
from cellflow.plugins.registry import make_classifier
from cellflow.stages import stored_as

# Scaled covariates are clipped to this magnitude, so that their effect is not extrapolated.
MAX_COVARIATE_SCORE = 3.0


@dataclass(kw_only=True, eq=False, repr=False)
class _Wrapper(Classifier):
    _parameter_constraints: ClassVar[dict[str, Any]] = {
        "learner": [str],
        "learner_params": [dict, None],
        "column_groups": [list, tuple, None],
        **RANDOM_STATE,
    }

    learner: str = "elm"
    learner_params: dict[str, Any] | None = None
    column_groups: list[list[int]] | None = None
    random_state: Any = None

    def _fit_learner(self, X: np.ndarray, data: TrainingData) -> None:
        learner = make_classifier(self.learner, **self.learner_params or {})
        inherited = {
            "random_state": int(data.rng.integers(2**31)),
            "column_groups": self.column_groups,
        }
        unset = {key for key, value in learner.get_params().items() if value is None}
        learner.set_params(**{key: inherited[key] for key in unset & inherited.keys()})
        groups = {"groups": data.groups} if has_fit_parameter(learner, "groups") else {}
        self.learner_ = learner.fit(X, self.classes_[data.codes], **groups)


@stored_as("least-cost", "learner", "costs")
@dataclass(kw_only=True, eq=False, repr=False)
class LeastCost(_Wrapper):
    """Predicts the class with the minimum expected cost under another classifier's probabilities.

    Parameters
    ----------
    costs : "balanced", dict or array_like
        A dict maps a true class to the cost of any error, or to a dict of the cost of each
        predicted class; other errors cost 1. A matrix is (true, predicted), in the order of
        `classes_`. With "balanced", an error costs the inverse of the true class's frequency.
    learner, learner_params : str, dict or None
        The name and parameters of a registered classifier.
    column_groups, random_state
        Passed to the learner.
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        "costs": [StrOptions({"balanced"}), dict, "array-like"],
        **_Wrapper._parameter_constraints,
    }

    costs: Any = "balanced"

    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        """Validate the costs, then fit the learner. See `Classifier.fit`."""
        data = self._validate_training_data(X, y, groups)
        self.costs_ = self._build_cost_matrix(np.bincount(data.codes))
        if self.costs_.shape != (data.class_count,) * 2 or not np.isfinite(self.costs_).all():
            raise ValueError(
                f"costs needs a finite row and column for each of {self.classes_}, got {self.costs}"
            )
        self._fit_learner(data.X, data)
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return the learner's probabilities, which the costs do not change."""
        X = self._validate_rows(X)
        return self.learner_.predict_proba(X)

    def decide(self, probabilities: np.ndarray) -> np.ndarray:
        """Return the index in `classes_` of each row's decision of minimum expected cost."""
        return multiply_stably(np.asarray(probabilities), self.costs_).argmin(axis=1)

    def _build_cost_matrix(self, counts: np.ndarray) -> np.ndarray:
        matrix = 1 - np.eye(len(counts))
        if isinstance(self.costs, str):
            return matrix * (counts.sum() / counts)[:, None]
        if not isinstance(self.costs, dict):
            return np.array(self.costs, float)
        for true_class, cost in self.costs.items():
            row = self._get_class_index("costs", true_class)
            if isinstance(cost, dict):
                for predicted_class, value in cost.items():
                    matrix[row, self._get_class_index("costs", predicted_class)] = value
            else:
                matrix[row] *= float(cost)
        return matrix


@stored_as("covariate-weighted", "learner", "scaler", "slopes", "intercepts")
@dataclass(kw_only=True, eq=False, repr=False)
class CovariateWeighted(_Wrapper):
    """Multiplies another classifier's probabilities by P(class | covariates) / P(class).

    The factor comes from a logistic regression with squared terms, in which each group has equal
    weight. It is 1 where every covariate is missing.

    Parameters
    ----------
    covariates : list of str
        The names of the last columns of X, which the learner does not receive.
    strength : float
        The exponent of the factor.
    log_odds : dict or None
        A known log factor to use without fitting, in the covariates' own units:
        ``{class: {covariate: slope, "intercept": value}}``.
    learner, learner_params, column_groups, random_state
        As in `least-cost`.
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        "covariates": [list, tuple],
        "strength": [POSITIVE],
        "log_odds": [dict, None],
        **_Wrapper._parameter_constraints,
    }

    covariates: list[str] | tuple[str, ...] = ()
    strength: float = 1.0
    log_odds: dict[Any, dict[str, float]] | None = None
    learner: str = "weighted-elm"

    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        """Fit the incidence model, then the learner. See `Classifier.fit`."""
        data = self._validate_training_data(X, y, groups)
        features, covariates = self._split_columns(data.X)
        if self.log_odds is not None:
            self._parse_log_odds(self.log_odds)
        elif self.covariates:
            self._fit_incidence(covariates, data)
        self._fit_learner(features, data)
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return the learner's probabilities, reweighted by the covariates."""
        features, covariates = self._split_columns(self._validate_rows(X))
        probabilities = self.learner_.predict_proba(features)
        if not self.covariates:
            return probabilities
        is_finite = np.isfinite(covariates)
        # `log_odds` has no medians to impute with, so it needs every covariate.
        is_usable = is_finite.any(axis=1) if self.log_odds is None else is_finite.all(axis=1)
        log_factors = (
            multiply_stably(self._build_terms(covariates), self.slopes_) + self.intercepts_
        )
        log_factors = self.strength * log_factors * is_usable[:, None]
        return softmax(compute_log_probabilities(probabilities) + log_factors)

    def _split_columns(self, X: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        feature_count = X.shape[1] - len(self.covariates)
        if feature_count < 1:
            raise ValueError(
                f"X needs features followed by {len(self.covariates)} covariates, "
                f"got {X.shape[1]} columns"
            )
        return X[:, :feature_count], X[:, feature_count:]

    def _build_terms(self, covariates: np.ndarray) -> np.ndarray:
        if self.log_odds is not None:
            return np.nan_to_num(covariates, posinf=0, neginf=0)
        scaled = self._scale(covariates).clip(-MAX_COVARIATE_SCORE, MAX_COVARIATE_SCORE)
        return np.hstack([scaled, scaled**2 / 2])

    def _fit_incidence(self, covariates: np.ndarray, data: TrainingData) -> None:
        self.scaler_ = Scaler.fit(covariates)
        terms, groups = self._build_terms(covariates), data.groups
        weights = np.ones(len(terms)) if groups is None else 1 / np.bincount(groups)[groups]
        slopes, intercepts = fit_softmax_regression(terms, data.codes, weights)
        log_prior = np.log(np.bincount(data.codes, weights) / weights.sum())
        self.slopes_, self.intercepts_ = slopes.T, intercepts - log_prior

    def _parse_log_odds(self, log_odds: dict[Any, dict[str, float]]) -> None:
        names = [*self.covariates, "intercept"]
        coefficients = np.zeros((len(names), len(self.classes_)))
        for label, slopes in log_odds.items():
            if not isinstance(slopes, dict) or slopes.keys() - set(names):
                raise ValueError(
                    f"log_odds of '{label}' must be a dict with keys among {names}, got {slopes}"
                )
            column = self._get_class_index("log_odds", label)
            coefficients[:, column] = [slopes.get(name, 0) for name in names]
        self.slopes_, self.intercepts_ = coefficients[:-1], coefficients[-1]
