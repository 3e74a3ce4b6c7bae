"""Posterior fusion: a weighted average of one SVM per descriptor, and its boosted form."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any, ClassVar

import numpy as np
from joblib import Parallel, delayed

from cellflow.classify import base, svm_solver
from cellflow.classify.base import TrainingData, make_integer_range
from cellflow.classify.calibration import (
    compute_log_probabilities,
    fit_inverse_temperature,
    softmax,
)
from cellflow.classify.cost_elm import update_adacost_weights
from cellflow.classify.kernels import GAMMAS
from cellflow.classify.model_selection import ValidationSample
from cellflow.classify.one_vs_one import PlattScaling, couple_pairs
from cellflow.classify.reduction import parse_column_groups
from cellflow.classify.svm_solver import CalibratedSVM, Hyperparameters
from cellflow.stages import stored_as

# A descriptor's weight is its held-out log loss to one of these powers.
LOSS_EXPONENTS = -1.0, -2.0, -4.0, -8.0, -16.0, -32.0
# A member with a smaller weight is skipped in prediction.
MIN_MEMBER_WEIGHT = 1e-5


@stored_as("core/descriptor-svm", "columns", "hyperparameters", "svm")
@dataclass(frozen=True)
class DescriptorSVM:
    """The SVM of one descriptor."""

    columns: np.ndarray
    hyperparameters: Hyperparameters
    svm: CalibratedSVM


@stored_as("core/svm-ensemble", "members", "weights")
@dataclass(frozen=True)
class SVMEnsemble:
    """A weighted average of the members' posteriors."""

    members: list[DescriptorSVM]
    weights: np.ndarray

    def predict_proba(self, scaled: np.ndarray) -> np.ndarray:
        is_active = self.weights > MIN_MEMBER_WEIGHT
        members = compress(self.members, is_active)
        posteriors = [member.svm.predict_proba(scaled[:, member.columns]) for member in members]
        return np.average(posteriors, axis=0, weights=self.weights[is_active])


@stored_as("fusion", "scaler", "ensembles", "round_weights", "inverse_temperature")
@dataclass(kw_only=True, eq=False, repr=False)
class Fusion(base.Classifier):
    """Averages the posteriors of one SVM per descriptor, weighted by held-out performance.

    Parameters
    ----------
    column_groups : list of list of int, or None
        The column indices of each descriptor. None is one descriptor of all columns.
    joint : bool
        Whether the union of the descriptors is one more, which captures their interactions.
    class_weight, search_rows, random_state
        As in `svm`.
    """

    max_rows = 50_000
    max_classes = base.PAIRWISE_MAX_CLASSES
    _parameter_constraints: ClassVar[dict[str, Any]] = {
        "column_groups": [list, tuple, None],
        "joint": ["boolean"],
        "search_rows": [make_integer_range(20, svm_solver.MAX_GRAM_ROWS)],
        **base.CLASS_WEIGHT,
        **base.RANDOM_STATE,
    }

    column_groups: list[list[int]] | None = None
    joint: bool = True
    class_weight: str | dict[Any, float] | None = None
    search_rows: int = 2000
    random_state: Any = None

    def _fit(self, data: TrainingData) -> None:
        descriptors = parse_column_groups(self.column_groups, self.n_features_in_)
        if self.joint and len(descriptors) > 1:
            descriptors.append(np.unique(np.concatenate(descriptors)))
        data = self._scale_data(data)
        sample = data.draw_sample(fold_count=5, max_rows=self.search_rows)
        first_round = _fit_ensemble(data, sample, [(columns, None) for columns in descriptors])
        self.ensembles_, self.round_weights_, held_out = self._fit_rounds(
            data, sample, *first_round
        )
        _, self.inverse_temperature_ = _calibrate_posteriors(held_out, sample)

    def _fit_rounds(
        self, data: TrainingData, sample: ValidationSample, first: SVMEnsemble, held_out: np.ndarray
    ) -> tuple[list[SVMEnsemble], np.ndarray, np.ndarray]:
        """Return each round's ensemble and weight, and the combined held-out posteriors."""
        return [first], np.ones(1), held_out

    def _predict_block(self, scaled: np.ndarray) -> np.ndarray:
        posteriors = [ensemble.predict_proba(scaled) for ensemble in self.ensembles_]
        average = np.average(posteriors, axis=0, weights=self.round_weights_)
        return softmax(self.inverse_temperature_ * compute_log_probabilities(average))


@stored_as("fusion-boost")
@dataclass(kw_only=True, eq=False, repr=False)
class BoostedFusion(Fusion):
    """AdaBoost.M1 for up to `rounds` rounds, with `fusion` as the base learner.

    The first round is fitted on all rows, and later rounds on the reweighted search sample, whose
    out-of-fold errors are known. Trailing rounds that do not lower the held-out loss are dropped.
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        **Fusion._parameter_constraints,
        "rounds": [make_integer_range(1, 100)],
    }

    rounds: int = 5

    def _fit_rounds(
        self, data: TrainingData, sample: ValidationSample, first: SVMEnsemble, held_out: np.ndarray
    ) -> tuple[list[SVMEnsemble], np.ndarray, np.ndarray]:
        data = replace(data, X=data.X[sample.rows], codes=sample.codes, groups=None)
        descriptors = [(member.columns, member.hyperparameters) for member in first.members]
        ensemble, weights = first, sample.weights / sample.weights.sum()
        ensembles: list[SVMEnsemble] = []
        alphas, posteriors = [], []
        while True:
            is_correct = held_out.argmax(axis=1) == sample.codes
            alpha, weights = update_adacost_weights("C1", weights, 1.0, is_correct)
            if alpha > 0 or not ensembles:
                ensembles.append(ensemble)
                alphas.append(max(alpha, 1e-6))
                posteriors.append(held_out)
            if alpha <= 0 or is_correct.all() or len(ensembles) == self.rounds:
                break
            data = data.with_weights(weights)
            reweighted = replace(sample, rows=np.arange(len(weights)), weights=data.weights)
            ensemble, held_out = _fit_ensemble(data, reweighted, descriptors)
        counts = range(1, len(ensembles) + 1)
        averages = [np.average(posteriors[:n], axis=0, weights=alphas[:n]) for n in counts]
        count = counts[np.argmin([_calibrate_posteriors(values, sample)[0] for values in averages])]
        return (
            ensembles[:count],
            np.array(alphas[:count]) / sum(alphas[:count]),
            averages[count - 1],
        )


def _fit_ensemble(
    data: TrainingData,
    sample: ValidationSample,
    descriptors: Sequence[tuple[np.ndarray, Hyperparameters | None]],
) -> tuple[SVMEnsemble, np.ndarray]:
    """Return an ensemble and its held-out posteriors. Hyperparameters of None are searched."""
    results = Parallel()(
        delayed(_fit_member)(replace(data, X=data.X[:, columns]), sample, columns, params)
        for columns, params in descriptors
    )
    members, posteriors = zip(*results, strict=True)
    losses = np.array([_calibrate_posteriors(posterior, sample)[0] for posterior in posteriors])
    candidate_weights = softmax(np.outer(LOSS_EXPONENTS, compute_log_probabilities(losses)))
    averages = np.tensordot(candidate_weights, posteriors, 1)
    best = np.argmin([_calibrate_posteriors(average, sample)[0] for average in averages])
    return SVMEnsemble(list(members), candidate_weights[best]), averages[best]


def _fit_member(
    data: TrainingData,
    sample: ValidationSample,
    columns: np.ndarray,
    params: Hyperparameters | None,
) -> tuple[DescriptorSVM, np.ndarray]:
    if params is None:
        axes = svm_solver.PENALTIES, GAMMAS
        params, decisions = svm_solver.search_hyperparameters(data.X, sample, *axes)
    else:
        decisions = svm_solver.predict_held_out(data.X[sample.rows], sample, params)
    platt = PlattScaling.fit(decisions, sample)
    svm = CalibratedSVM(svm_solver.fit_decision_function(data, params), platt)
    return DescriptorSVM(columns, params, svm), couple_pairs(platt.compute_logits(decisions))


def _calibrate_posteriors(posteriors: np.ndarray, sample: ValidationSample) -> tuple[float, float]:
    scores = compute_log_probabilities(posteriors)
    return fit_inverse_temperature(scores, sample.codes, sample.weights)
