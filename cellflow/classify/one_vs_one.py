"""One-vs-one decision values and their conversion to probabilities.

Decisions have a column for each class pair (i, j) with i < j, in lexicographic order. A positive
value favours class i.
"""

from dataclasses import dataclass
from itertools import combinations
from typing import Self

import numpy as np
from scipy.special import expit

from cellflow.classify.calibration import fit_inverse_temperature, fit_platt
from cellflow.classify.model_selection import ValidationSample
from cellflow.stages import stored_as

MIN_PLATT_SLOPE = 0.05


def list_pair_rows(codes: np.ndarray, class_count: int) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return each pair's row indices, and their signs: +1 for class i and -1 for class j."""
    pairs = []
    for first, second in combinations(range(class_count), 2):
        rows = np.flatnonzero((codes == first) | (codes == second))
        pairs.append((rows, np.where(codes[rows] == first, 1.0, -1.0)))
    return pairs


def to_pair_matrices(decisions: np.ndarray, diagonal: float = 0.0) -> np.ndarray:
    """Return the decisions as an antisymmetric array (row, i, j)."""
    class_count = int(np.sqrt(2 * decisions.shape[1])) + 1
    first, second = np.triu_indices(class_count, 1)
    matrices = np.full((len(decisions), class_count, class_count), diagonal)
    matrices[:, first, second], matrices[:, second, first] = decisions, -decisions
    return matrices


def compute_pair_loss(decisions: np.ndarray, sample: ValidationSample) -> tuple[float, float]:
    """Return the log loss of each row against each other class with one sigmoid, and its slope."""
    count = sample.class_count
    signed_columns = to_pair_matrices(np.arange(1.0, decisions.shape[1] + 1)[None])[0]
    columns = signed_columns[~np.eye(count, dtype=bool)].reshape(count, -1)[sample.codes]
    margins = np.take_along_axis(decisions, np.abs(columns).astype(int) - 1, 1) * np.sign(columns)
    scores = np.column_stack([margins.ravel(), np.zeros(margins.size)])
    weights = sample.weights.repeat(count - 1)
    return fit_inverse_temperature(scores, np.zeros(len(scores), int), weights)


def couple_pairs(logits: np.ndarray) -> np.ndarray:
    """Return class probabilities from pairwise logits (Wu, Lin and Weng 2004, second method)."""
    pairwise = expit(to_pair_matrices(logits)).clip(1e-7, 1 - 1e-7)
    diagonal = np.arange(pairwise.shape[1])
    pairwise[:, diagonal, diagonal] = 0
    system = -pairwise * pairwise.transpose(0, 2, 1)
    system[:, diagonal, diagonal] = (pairwise**2).sum(axis=1)
    # Adding 1 to every entry makes the system non-singular, and only rescales its solution.
    solution = np.linalg.solve(system + 1, np.ones((*pairwise.shape[:2], 1)))[..., 0].clip(1e-12)
    return solution / solution.sum(axis=1, keepdims=True)


@stored_as("core/platt-scaling", "slopes", "offsets")
@dataclass(frozen=True)
class PlattScaling:
    """The sigmoid coefficients of each pair."""

    slopes: np.ndarray
    offsets: np.ndarray

    @classmethod
    def fit(cls, decisions: np.ndarray, sample: ValidationSample) -> Self:
        """Fit on the sample's held-out decisions."""
        _, prior_slope = compute_pair_loss(decisions, sample)
        coefficients = [
            fit_platt(decisions[rows, column], signs > 0, sample.weights[rows], prior_slope)
            for column, (rows, signs) in enumerate(list_pair_rows(sample.codes, sample.class_count))
        ]
        slopes, offsets = np.array(coefficients).T
        # Cross-validation can give a very small class a spurious negative slope.
        return cls(np.maximum(slopes, MIN_PLATT_SLOPE), offsets.copy())

    def compute_logits(self, decisions: np.ndarray) -> np.ndarray:
        """Return the logit of each pair's first class."""
        return decisions * self.slopes + self.offsets
