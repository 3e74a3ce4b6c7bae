"""One SVM for each pair of classes, on the columns that best separate that pair."""

from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np
from joblib import Parallel, delayed

from cellflow.classify import base, one_vs_one
from cellflow.classify.base import POSITIVE, TrainingData, make_integer_range
from cellflow.classify.kernels import Kernel, KernelExpansion
from cellflow.classify.model_selection import ValidationSample, get_candidates, search_grid
from cellflow.classify.svm_solver import Hyperparameters, fit_binary_svm
from cellflow.stages import stored_as

SEARCH_ROWS = 2000
COLUMN_FRACTIONS = 1 / 81, 1 / 27, 1 / 9, 1 / 3, 2 / 3, 1
type PairSVM = tuple[np.ndarray, KernelExpansion]


@stored_as("pairwise-vote", "scaler", "keep", "platt", "pairs")
@dataclass(kw_only=True, eq=False, repr=False)
class PairwiseVote(base.Classifier):
    """A majority vote of pairwise SVMs with their own columns. Summed margins break ties.

    Parameters
    ----------
    keep : int or None
        The number of columns that each pair selects by Fisher score. None cross-validates it.
    C, gamma, class_weight, random_state
        As in `svm`.
    """

    max_rows = 50_000
    max_classes = base.PAIRWISE_MAX_CLASSES
    _parameter_constraints: ClassVar[dict[str, Any]] = {
        "keep": [make_integer_range(1), None],
        "C": [POSITIVE],
        "gamma": [POSITIVE],
        **base.CLASS_WEIGHT,
        **base.RANDOM_STATE,
    }

    keep: int | None = None
    C: float = 8.0
    gamma: float = 0.2
    class_weight: str | dict[Any, float] | None = None
    random_state: Any = None

    def _fit(self, data: TrainingData) -> None:
        data = self._scale_data(data)
        sample = data.draw_sample(fold_count=5, max_rows=SEARCH_ROWS)
        fit_pairs = partial(
            _fit_pairs, data.class_count, Hyperparameters(self.C, Kernel(self.gamma))
        )
        counts = sorted({int(np.ceil(fraction * data.X.shape[1])) for fraction in COLUMN_FRACTIONS})
        evaluate = partial(_cross_validate, fit_pairs, data.X[sample.rows], sample)
        (self.keep_,), held_out = search_grid(evaluate, get_candidates(self.keep, counts))
        self.platt_ = one_vs_one.PlattScaling.fit(held_out, sample)
        self.pairs_ = fit_pairs(data.X, data.codes, data.weights, self.keep_)

    def _predict_block(self, scaled: np.ndarray) -> np.ndarray:
        logits = self.platt_.compute_logits(_compute_decisions(self.pairs_, scaled))
        probabilities, rows = one_vs_one.couple_pairs(logits), np.arange(len(logits))
        # Where coupling and voting disagree, swap the two values so that the argmax is the vote.
        indices = np.stack([probabilities.argmax(axis=1), find_vote_winners(logits)])
        probabilities[rows, indices] = probabilities[rows, indices[::-1]]
        return probabilities


def find_vote_winners(margins: np.ndarray) -> np.ndarray:
    """Return the class that wins the most pairs and, among those, has the largest margin sum."""
    matrices = one_vs_one.to_pair_matrices(margins)
    votes = (matrices > 0).sum(axis=2)
    is_leading = votes == votes.max(axis=1, keepdims=True)
    return np.where(is_leading, matrices.sum(axis=2), -np.inf).argmax(axis=1)


def _fit_pairs(
    class_count: int,
    hyperparameters: Hyperparameters,
    X: np.ndarray,
    codes: np.ndarray,
    weights: np.ndarray,
    keep: int,
) -> list[PairSVM]:
    return Parallel()(
        delayed(_fit_pair)(X[rows], signs, weights[rows], hyperparameters, keep)
        for rows, signs in one_vs_one.list_pair_rows(codes, class_count)
    )


def _fit_pair(
    X: np.ndarray, signs: np.ndarray, weights: np.ndarray, params: Hyperparameters, keep: int
) -> PairSVM:
    columns, first, second = np.arange(X.shape[1]), X[signs > 0], X[signs < 0]
    if len(first) and len(second):
        variances = first.var(axis=0) + second.var(axis=0) + 1e-3
        fisher_scores = (first.mean(axis=0) - second.mean(axis=0)) ** 2 / variances
        columns = np.argsort(-fisher_scores, kind="stable")[:keep]
    X = X.take(columns, axis=1)
    coefficients, intercept = fit_binary_svm(X, signs, weights, params)
    intercepts = np.array([intercept])
    return columns, KernelExpansion.from_rows(params.kernel, X, coefficients[:, None], intercepts)


def _compute_decisions(pairs: list[PairSVM], scaled: np.ndarray) -> np.ndarray:
    return np.hstack([expansion(scaled[:, columns]) for columns, expansion in pairs])


def _cross_validate(
    fit_pairs: partial[list[PairSVM]], X: np.ndarray, sample: ValidationSample, keep: int
) -> tuple[float, np.ndarray]:
    decisions = np.empty((len(X), sample.class_count * (sample.class_count - 1) // 2))
    for train, test in sample.iterate_splits():
        pairs = fit_pairs(X[train], sample.codes[train], sample.weights[train], keep)
        decisions[test] = _compute_decisions(pairs, X[test])
    return one_vs_one.compute_pair_loss(decisions, sample)[0], decisions
