"""Binarisation with boosting and oversampling (BBO)."""

from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
from joblib import Parallel, delayed
from scipy.special import softmax
from sklearn.neighbors import NearestNeighbors

from cellflow.stages import stored_as
from cellflow_imbalance import base
from cellflow_imbalance.base import Dataset
from cellflow_imbalance.code_matrices import build_one_vs_all, count_max_rows, predict_positive
from cellflow_imbalance.resamplers import SMOTE_NEIGHBOURS


@stored_as("bbo", "ensembles", "inverse_temperature")
@dataclass(kw_only=True, eq=False, repr=False)
class BoostedOversampling(base.MetaClassifier):
    """One-vs-all, with `rounds` of AdaBoost on SMOTE-balanced samples for each class.

    Rows are sampled by their current weights, and errors are measured on real rows only.
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        **base.MetaClassifier._parameter_constraints,
        "rounds": [base.COUNT],
    }

    rounds: int = 20
    learner: str = "tree"

    def _fit(self, data: Dataset) -> None:
        self.ensembles_ = Parallel()(
            delayed(_run_adaboost)(
                self.learner, self.learner_params, data.to_binary(signs).derive_seed(i), self.rounds
            )
            for i, signs in enumerate(build_one_vs_all(len(self.classes_)))
        )
        sample = data.limit_class_size(base.CALIBRATION_ROWS_PER_CLASS)
        scores = self._compute_scores(sample.X)
        self.inverse_temperature_ = base.fit_inverse_temperature(scores, sample.codes)

    def _count_learner_rows(self, class_counts: np.ndarray) -> int:
        return count_max_rows(build_one_vs_all(len(class_counts)), class_counts, balanced=True)

    def _predict_block(self, scaled: np.ndarray) -> np.ndarray:
        return softmax(self.inverse_temperature_ * self._compute_scores(scaled), axis=1)

    def _compute_scores(self, scaled: np.ndarray) -> np.ndarray:
        return np.column_stack(
            [
                np.average(predict_positive(learners, scaled), axis=1, weights=alphas)
                for learners, alphas in self.ensembles_
            ]
        )


def _run_adaboost(
    name: str, parameters: dict[str, Any] | None, data: Dataset, rounds: int
) -> tuple[list[Any], list[float]]:
    """Return the fitted learners and their weights."""
    data, weights = data.with_groups(), 0.5 / data.class_counts[data.codes]
    neighbours = _find_smote_neighbours(data)
    learners: list[Any] = []
    alphas: list[float] = []
    for index in range(rounds):
        sample = _draw_balanced_sample(data.derive_seed(index), weights, neighbours)
        learner = base.fit_learner(name, parameters, sample)
        is_error = learner.predict(data.X) != data.codes
        error = weights[is_error].sum()
        if error >= 0.5 and learners:
            continue
        # An error rate far below one row in the sample cannot be measured.
        error = np.clip(error, min(0.25, 0.5 / len(weights)), 0.499)
        learners.append(learner)
        alphas.append(float(np.log((1 - error) / error)))
        weights = weights * np.exp(alphas[-1] * is_error)
        weights /= weights.sum()
    return learners, alphas


def _find_smote_neighbours(data: Dataset) -> np.ndarray:
    """Return each minority row's nearest rows of its class. A majority row has only itself."""
    minority = np.flatnonzero(data.codes == data.class_counts.argmin())
    count = min(SMOTE_NEIGHBOURS + 1, len(minority))
    index = NearestNeighbors(n_neighbors=count).fit(data.X[minority])
    neighbours = np.repeat(np.arange(len(data.X))[:, None], count, axis=1)
    neighbours[minority] = minority[index.kneighbors(data.X[minority], return_distance=False)]
    return neighbours


def _draw_balanced_sample(data: Dataset, weights: np.ndarray, neighbours: np.ndarray) -> Dataset:
    """Sample both classes equally by weight, and interpolate each row towards a neighbour."""
    rng, size = np.random.default_rng(data.seed), data.class_counts.max()
    by_class = [weights * (data.codes == code) for code in (0, 1)]
    rows = np.concatenate([rng.choice(len(p), size, p=p / p.sum()) for p in by_class])
    sample = data.select_rows(rows)
    targets = data.X[neighbours[rows, rng.integers(neighbours.shape[1], size=len(rows))]]
    fractions = rng.random((len(rows), 1), np.float32)
    return replace(sample, X=sample.X + fractions * (targets - sample.X))
