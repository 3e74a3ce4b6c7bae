"""Code matrices, which decompose a multi-class problem into binary ones, and their decoding.

A code matrix has a row for each binary problem and a column for each class. An entry is +1 for the
positive side, -1 for the negative side, and 0 for a class that is left out.
"""

from collections.abc import Sequence
from itertools import combinations
from typing import Any

import numpy as np


def build_one_vs_one(class_count: int) -> np.ndarray:
    """Return a problem for each class pair (i, j) with i < j, in which i is positive."""
    identity = np.eye(class_count, dtype=int)
    return np.array([first - second for first, second in combinations(identity, 2)])


def build_one_vs_all(class_count: int) -> np.ndarray:
    """Return a problem for each class, against all other classes."""
    return 2 * np.eye(class_count, dtype=int) - 1


def build_sparse_random(class_count: int, rng: np.random.Generator) -> np.ndarray:
    """Return up to 15 log₂K distinct random problems, in which half of the entries are 0.

    Of 20 random matrices, it selects the one with the largest minimum distance between classes.
    """
    distinct_count = (3**class_count - 2 ** (class_count + 1) + 1) // 2
    length = min(distinct_count, int(np.ceil(15 * np.log2(class_count))))
    matrices = (_draw_matrix(class_count, length, rng) for _ in range(20))
    return max(matrices, key=_compute_min_distance)


def _draw_matrix(class_count: int, length: int, rng: np.random.Generator) -> np.ndarray:
    problems: set[tuple[int, ...]] = set()
    while len(problems) < length:
        signs = rng.choice([-1, 0, 0, 1], class_count)
        if signs.min() < 0 < signs.max():
            problems.add(tuple(signs * signs[signs != 0][0]))
    return np.array(sorted(problems))


def _compute_min_distance(matrix: np.ndarray) -> int:
    distances = (matrix[:, :, None] * matrix[:, None, :] < 0).sum(axis=0)
    return int(distances[np.triu_indices(matrix.shape[1], 1)].min())


def count_max_rows(matrix: np.ndarray, class_counts: np.ndarray, *, balanced: bool) -> int:
    """Return the largest problem's row count, after oversampling its smaller side if `balanced`."""
    side_counts = np.array([(matrix > 0) @ class_counts, (matrix < 0) @ class_counts])
    return 2 * side_counts.max() if balanced else side_counts.sum(axis=0).max()


def predict_positive(learners: Sequence[Any], X: np.ndarray) -> np.ndarray:
    """Return the probability of the positive side, for each row and problem."""
    return np.column_stack([learner.predict_proba(X)[:, 1] for learner in learners])


def decode_probabilities(
    matrix: np.ndarray, positive: np.ndarray, weights: np.ndarray | None = None
) -> np.ndarray:
    """Return the class probabilities that fit all binary predictions by weighted least squares.

    A prediction r gives the equation (1 - r) P(positive side) = r P(negative side). For one-vs-one
    this is the pairwise coupling of Wu, Lin and Weng (2004).
    """
    weights, class_count = np.ones(len(matrix)) if weights is None else weights, matrix.shape[1]
    positive = positive.clip(1e-6, 1 - 1e-6)
    system = np.ones((len(positive), class_count, class_count)) + 1e-12 * np.eye(class_count)
    for signs, probability, weight in zip(matrix, positive.T, weights, strict=True):
        classes = np.flatnonzero(signs)
        terms = (signs[classes] > 0) - probability[:, None]
        system[:, classes[:, None], classes] += weight * terms[:, :, None] * terms[:, None, :]
    solution = np.linalg.solve(system, np.ones((*system.shape[:2], 1)))[..., 0].clip(1e-12)
    return solution / solution.sum(axis=1, keepdims=True)
