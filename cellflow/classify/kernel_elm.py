"""The kernel form of the extreme learning machine."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np
from scipy.linalg import lapack

from cellflow.classify.base import CLASS_WEIGHT, POSITIVE, RANDOM_STATE, Classifier, TrainingData
from cellflow.classify.calibration import fit_inverse_temperature, softmax
from cellflow.classify.kernels import GAMMAS, Kernel, KernelExpansion
from cellflow.classify.model_selection import ValidationSample, get_candidates, search_grid
from cellflow.stages import stored_as

PENALTIES = tuple(4.0 ** np.arange(-3, 6))
SEARCH_ROWS = 1500
# Exceeds the rounding error of float32 kernel values.
MIN_RIDGE = 1e-4


@stored_as("kernel-elm", "scaler", "outputs")
@dataclass(kw_only=True, eq=False, repr=False)
class KernelELM(Classifier):
    """Scores `kernel(x, X) @ (W⁻¹/C + K)⁻¹ T`, with a Gaussian kernel and row weights W.

    Parameters
    ----------
    C, gamma : float or None
        As in `svm`. None cross-validates the value.
    class_weight : "balanced", dict or None
    random_state : int or None
    """

    max_rows = 20_000
    _parameter_constraints: ClassVar[dict[str, Any]] = {
        "C": [POSITIVE, None],
        "gamma": [POSITIVE, None],
        **CLASS_WEIGHT,
        **RANDOM_STATE,
    }

    C: float | None = None
    gamma: float | None = None
    class_weight: str | dict[Any, float] | None = "balanced"
    random_state: Any = None

    def _fit(self, data: TrainingData) -> None:
        data = self._scale_data(data)
        (self.outputs_,) = fit_kernel_elm(data, [slice(None)], [np.ones(1)], self.C, self.gamma)

    def _predict_block(self, scaled: np.ndarray) -> np.ndarray:
        return softmax(self.outputs_(scaled))


def fit_kernel_elm(
    data: TrainingData,
    column_slices: Sequence[slice],
    mixtures: Sequence[np.ndarray],
    C: float | None,
    gamma: float | None,
) -> list[KernelExpansion]:
    """Return one expansion for each column slice. Their sum is the kernel ELM's scores.

    The kernel is the sum of the slices' kernels, weighted by the best of `mixtures`.
    """
    sample = data.draw_sample(fold_count=5, max_rows=SEARCH_ROWS)
    inputs = [np.ascontiguousarray(data.X[:, columns]) for columns in column_slices]
    targets = 2 * np.eye(data.class_count)[data.codes] - 1
    (penalty, best_gamma, mixture), inverse_temperature = search_grid(
        partial(_cross_validate, [X[sample.rows] for X in inputs], targets[sample.rows], sample),
        get_candidates(C, PENALTIES),
        get_candidates(gamma, GAMMAS),
        mixtures,
    )
    kernel = Kernel(float(best_gamma))
    solution = _solve_ridge(_sum_grams(kernel, inputs, mixture), targets, penalty * data.weights)
    intercepts = np.zeros(data.class_count)
    return [
        KernelExpansion.from_rows(kernel, X, weight * inverse_temperature * solution, intercepts)
        for X, weight in zip(inputs, mixture, strict=True)
    ]


def _cross_validate(
    inputs: list[np.ndarray],
    targets: np.ndarray,
    sample: ValidationSample,
    C: float,
    gamma: float,
    mixture: np.ndarray,
) -> tuple[float, float]:
    gram, scores = _sum_grams(Kernel(gamma), inputs, mixture), np.empty_like(targets)
    for train, test in sample.iterate_splits():
        penalties = C * sample.weights[train]
        solution = _solve_ridge(gram[train].take(train, axis=1), targets[train], penalties)
        scores[test] = gram[test].take(train, axis=1) @ solution
    return fit_inverse_temperature(scores, sample.codes, sample.weights)


def _sum_grams(kernel: Kernel, inputs: list[np.ndarray], mixture: np.ndarray) -> np.ndarray:
    """Accumulate block by block, so that only one full matrix is allocated."""
    gram = np.zeros((len(inputs[0]),) * 2)
    for X, weight in zip(inputs, mixture, strict=True):
        for block, values in kernel.iterate_gram_blocks(X):
            gram[block] += weight * values
    return gram


def _solve_ridge(gram: np.ndarray, targets: np.ndarray, penalties: np.ndarray) -> np.ndarray:
    """Solve by Cholesky decomposition in place, which overwrites `gram`."""
    diagonal, min_ridge = gram.diagonal().copy(), MIN_RIDGE
    while True:
        np.fill_diagonal(gram, diagonal + np.maximum(1 / penalties, min_ridge))
        _, solution, failed = lapack.dposv(gram.T, targets, lower=True, overwrite_a=True)
        if not failed:
            return solution
        # Near-duplicate rows accumulate rounding error. Restore the overwritten triangle and retry.
        for row in range(len(gram)):
            gram[row, row:] = gram[row:, row]
        min_ridge *= 10
