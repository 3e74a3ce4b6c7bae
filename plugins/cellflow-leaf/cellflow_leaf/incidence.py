"""A regression model of disease incidence from weather."""

from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.model_selection import GroupKFold, cross_val_predict

from cellflow.stages import stored_as

MIN_CONDITION_COUNT = 5
# Bounds the odds ratio, so that weather alone never rules a disease in or out.
MAX_ODDS_RATIO = 20.0


@stored_as(
    "leaf/incidence",
    "base_rate",
    "trees",
    attributes={"typical": "fill_values_", "trust": "shrinkage_factor_"},
)
class IncidenceModel(RegressorMixin, BaseEstimator):
    """Extremely randomised trees, shrunk towards the base rate by a cross-validated factor.

    Trees can model a temperature optimum, and extrapolate as a constant.
    """

    def __init__(self, *, random_state: Any = None) -> None:
        self.random_state = random_state

    def fit(self, weather: np.ndarray, incidence: np.ndarray) -> Self:
        """Fit to `incidence`: for each row of `weather`, 0 or 1, or the diseased fraction."""
        if not ((incidence >= 0) & (incidence <= 1)).all() or not np.ptp(incidence):
            raise ValueError("incidence must be 0 or 1, or a fraction between, and not constant")
        self.base_rate_ = float(incidence.mean())
        self.fill_values_ = np.ma.median(np.ma.masked_invalid(weather), axis=0).filled(0)
        weather = self._impute_missing(weather)
        # Replicates of one condition share a fold, or the held-out score would be optimistic.
        conditions = np.unique(weather, axis=0, return_inverse=True)[1]
        if conditions.max() + 1 < MIN_CONDITION_COUNT:
            raise ValueError(
                f"weather must have at least {MIN_CONDITION_COUNT} distinct rows, "
                f"got {conditions.max() + 1}"
            )
        trees = ExtraTreesRegressor(
            min_samples_leaf=3, max_features=0.5, random_state=self.random_state
        )
        folds = GroupKFold(MIN_CONDITION_COUNT)
        predicted = cross_val_predict(trees, weather, incidence, groups=conditions, cv=folds)
        predicted, observed = predicted - self.base_rate_, incidence - self.base_rate_
        self.shrinkage_factor_ = float(
            np.clip(predicted @ observed / max(predicted @ predicted, 1e-12), 0, 1)
        )
        self.trees_ = trees.fit(weather, incidence)
        return self

    def predict(self, weather: np.ndarray) -> np.ndarray:
        """Return the expected incidence, which is the base rate for a row of NaN."""
        predicted = self.trees_.predict(self._impute_missing(weather)) - self.base_rate_
        return self.base_rate_ + self.shrinkage_factor_ * predicted * np.isfinite(weather).any(
            axis=1
        )

    def predict_odds_ratio(self, weather: np.ndarray) -> np.ndarray:
        """Return the disease's odds in `weather`, divided by its odds at the base rate."""
        ratio = _compute_odds(self.predict(weather)) / _compute_odds(np.array(self.base_rate_))
        return ratio.clip(1 / MAX_ODDS_RATIO, MAX_ODDS_RATIO)

    def _impute_missing(self, weather: np.ndarray) -> np.ndarray:
        return np.where(np.isfinite(weather), weather, self.fill_values_)


def _compute_odds(probability: np.ndarray) -> np.ndarray:
    return probability / np.maximum(1 - probability, 1e-9)
