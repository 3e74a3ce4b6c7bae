"""Extreme learning machines (ELMs): a random hidden layer and a ridge regression."""

from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np

from cellflow.classify.base import (
    POSITIVE,
    RANDOM_STATE,
    Classifier,
    TrainingData,
    make_integer_range,
    multiply_stably,
)
from cellflow.classify.calibration import fit_inverse_temperature, softmax
from cellflow.classify.elm_solver import HiddenLayer, RidgeSystem, build_ridge_system
from cellflow.classify.model_selection import ValidationSample, search_grid
from cellflow.stages import stored_as

RIDGES = tuple(10.0 ** np.arange(-5, 2.1, 0.5))
PRIOR_RIDGE, PRIOR_DEVIATION_DECADES = 0.1, 0.7
VALIDATION_ROWS = 4000
# From this row count, three folds are as accurate as five.
THREE_FOLD_MIN_ROWS = 10_000


@dataclass(frozen=True)
class CrossValidator:
    """Cross-validates output weights without another pass over the training rows."""

    system: RidgeSystem
    sample: ValidationSample
    hidden: np.ndarray

    def predict_held_out(self, ridge: float, fractions: np.ndarray | None = None) -> np.ndarray:
        """Return the sample's out-of-fold scores."""
        scores = np.empty((len(self.hidden), self.sample.class_count))
        for _, test in self.sample.iterate_splits():
            fold = self.sample.folds[test[0]]
            scores[test] = self.hidden[test] @ self.system.solve(ridge, fractions, test_fold=fold)
        return scores

    def evaluate_ridge(
        self, ridge: float, fractions: np.ndarray | None = None
    ) -> tuple[float, float]:
        """Return the held-out log loss plus a log-normal prior term, and the inverse temperature.

        The prior dominates when a few rows carry most of the weight.
        """
        scores, weights = self.predict_held_out(ridge, fractions), self.sample.weights
        loss, inverse_temperature = fit_inverse_temperature(scores, self.sample.codes, weights)
        effective_row_count = weights.sum() ** 2 / (weights**2).sum()
        prior_loss = (np.log10(ridge / PRIOR_RIDGE) / PRIOR_DEVIATION_DECADES) ** 2 / 2
        return loss + prior_loss / effective_row_count, inverse_temperature


@stored_as("elm", "scaler", "hidden_layer", "output_weights", "C")
@dataclass(kw_only=True, eq=False, repr=False)
class ELM(Classifier):
    """An extreme learning machine with equal row weights.

    Parameters
    ----------
    hidden : int or None
        The number of hidden nodes. None gives 100 to 1,000, by the size of the table.
    C : float or None
        The inverse of the ridge, for row weights whose mean is 1. None cross-validates it.
    random_state : int or None
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        "hidden": [make_integer_range(2, 10_000), None],
        "C": [POSITIVE, None],
        **RANDOM_STATE,
    }

    hidden: int | None = None
    C: float | None = None
    random_state: Any = None

    def _fit(self, data: TrainingData) -> None:
        validator = self._build_validator(data, by_class=False)
        ridge, inverse_temperature = self._select_ridge(validator)
        self.output_weights_ = inverse_temperature * validator.system.solve(ridge)

    def _predict_block(self, scaled: np.ndarray) -> np.ndarray:
        return softmax(multiply_stably(self.hidden_layer_(scaled), self.output_weights_))

    def _build_validator(self, data: TrainingData, *, by_class: bool) -> CrossValidator:
        """Draw the hidden layer, and make one pass over the rows."""
        row_count, feature_count = data.X.shape
        node_count = self.hidden or min(1000, max(100, row_count // 4, 10 * feature_count))
        self.hidden_layer_ = layer = HiddenLayer.draw_random(feature_count, node_count, data.rng)
        fold_count = 3 if row_count >= THREE_FOLD_MIN_ROWS else 5
        sample = data.draw_sample(fold_count=fold_count, max_rows=VALIDATION_ROWS)
        system = build_ridge_system(data, sample.all_folds, self.scaler_, layer, by_class=by_class)
        return CrossValidator(system, sample, layer(self._scale(data.X[sample.rows])))

    def _select_ridge(
        self, validator: CrossValidator, fractions: np.ndarray | None = None
    ) -> tuple[float, float]:
        row_count = len(validator.sample.all_folds)
        ridges = RIDGES if self.C is None else (1 / (self.C * row_count),)
        evaluate = partial(validator.evaluate_ridge, fractions=fractions)
        (ridge,), inverse_temperature = search_grid(evaluate, ridges)
        self.C_ = float(1 / (ridge * row_count))
        return ridge, inverse_temperature


@stored_as("weighted-elm")
class WeightedELM(ELM):
    """An ELM that weights each row by the inverse of its class's size. See `elm` for parameters."""

    def _fit(self, data: TrainingData) -> None:
        super()._fit(data.balance_classes())
