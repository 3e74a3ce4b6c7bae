"""One-vs-one support vector machines (SVMs)."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from cellflow.classify import base, svm_solver
from cellflow.classify.base import FRACTION, POSITIVE, TrainingData, make_integer_range
from cellflow.classify.calibration import fit_inverse_temperature, softmax
from cellflow.classify.kernels import GAMMAS
from cellflow.classify.model_selection import ValidationSample, get_candidates
from cellflow.classify.one_vs_one import PlattScaling, to_pair_matrices
from cellflow.stages import stored_as


@stored_as("svm", "scaler", "hyperparameters", "svm")
@dataclass(kw_only=True, eq=False, repr=False)
class SVM(base.Classifier):
    """A Gaussian-kernel SVM with Platt scaling.

    Parameters
    ----------
    C : float or None
        The penalty on margin violations. None cross-validates it.
    gamma : float or None
        Multiplies the mean squared difference of the scaled columns. None cross-validates it.
    class_weight : "balanced", dict or None
    folds, search_rows : int
        The fold count and maximum row count of the cross-validation.
    random_state : int or None
    """

    max_rows = 50_000
    max_classes = base.PAIRWISE_MAX_CLASSES
    _parameter_constraints: ClassVar[dict[str, Any]] = {
        "C": [POSITIVE, None],
        "gamma": [POSITIVE, None],
        "folds": [make_integer_range(2, 20)],
        "search_rows": [make_integer_range(20, svm_solver.MAX_GRAM_ROWS)],
        **base.CLASS_WEIGHT,
        **base.RANDOM_STATE,
    }

    C: float | None = None
    gamma: float | None = None
    class_weight: str | dict[Any, float] | None = None
    folds: int = 5
    search_rows: int = 2000
    random_state: Any = None

    def _fit(self, data: TrainingData) -> None:
        sample = data.draw_sample(fold_count=self.folds, max_rows=self.search_rows)
        self._fit_scaled(self._scale_data(data), sample)

    def _fit_scaled(self, data: TrainingData, sample: ValidationSample) -> None:
        held_out = self._search_hyperparameters(data.X, sample)
        decision_function = svm_solver.fit_decision_function(data, self.hyperparameters_)
        self.svm_ = svm_solver.CalibratedSVM(decision_function, PlattScaling.fit(held_out, sample))

    def _predict_block(self, scaled: np.ndarray) -> np.ndarray:
        return self.svm_.predict_proba(scaled)

    def _search_hyperparameters(self, scaled: np.ndarray, sample: ValidationSample) -> np.ndarray:
        """Set `hyperparameters_`, and return the held-out decisions."""
        self.hyperparameters_, held_out = svm_solver.search_hyperparameters(
            scaled, sample, get_candidates(self.C, svm_solver.PENALTIES), *self._get_kernel_axes()
        )
        return held_out

    def _get_kernel_axes(self) -> list[Sequence[float]]:
        return [get_candidates(self.gamma, GAMMAS)]


@stored_as("fuzzy-svm", "decision_function", "inverse_temperature")
class FuzzySVM(SVM):
    """An `svm` that decides by fuzzy membership, which resolves tied pairwise votes."""

    def _fit_scaled(self, data: TrainingData, sample: ValidationSample) -> None:
        memberships = compute_memberships(self._search_hyperparameters(data.X, sample))
        self.decision_function_ = svm_solver.fit_decision_function(data, self.hyperparameters_)
        _, self.inverse_temperature_ = fit_inverse_temperature(
            memberships, sample.codes, sample.weights
        )

    def _predict_block(self, scaled: np.ndarray) -> np.ndarray:
        memberships = compute_memberships(self.decision_function_(scaled))
        return softmax(self.inverse_temperature_ * memberships)


def compute_memberships(decisions: np.ndarray) -> np.ndarray:
    """Return each class's minimum decision value against any other class, capped at 1."""
    return to_pair_matrices(decisions, diagonal=1.0).min(axis=2)


@stored_as("mixed-kernel-svm")
@dataclass(kw_only=True, eq=False, repr=False)
class MixedKernelSVM(SVM):
    """An `svm` whose kernel is a convex combination of Gaussian, linear and quadratic kernels.

    Parameters
    ----------
    linear, quadratic : float or None
        The weights of those kernels. None cross-validates the value.
    C, gamma, class_weight, folds, search_rows, random_state
        As in `svm`.
    """

    max_rows = 20_000
    _parameter_constraints: ClassVar[dict[str, Any]] = {
        **SVM._parameter_constraints,
        "linear": [FRACTION, None],
        "quadratic": [FRACTION, None],
    }

    linear: float | None = None
    quadratic: float | None = None

    def _get_kernel_axes(self) -> list[Sequence[float]]:
        remainder = 1 - (self.linear or 0) - (self.quadratic or 0)
        if remainder < -1e-9:
            raise ValueError(
                f"linear and quadratic must sum to <= 1, got {self.linear} and {self.quadratic}"
            )
        weights = [max(remainder, 0) * fraction for fraction in (0.0, 0.1, 0.45)]
        mixture_axes = (get_candidates(value, weights) for value in (self.linear, self.quadratic))
        return [*super()._get_kernel_axes(), *mixture_axes]
