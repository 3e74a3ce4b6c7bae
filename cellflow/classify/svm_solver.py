"""Fit one-vs-one SVMs with scikit-learn's libsvm, and keep them as plain arrays."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from joblib import Parallel, delayed
from sklearn.svm import _libsvm

from cellflow.classify.base import TrainingData
from cellflow.classify.kernels import Kernel, KernelExpansion
from cellflow.classify.model_selection import ValidationSample, search_grid
from cellflow.classify.one_vs_one import (
    PlattScaling,
    compute_pair_loss,
    couple_pairs,
    list_pair_rows,
)
from cellflow.stages import stored_as

PENALTIES = tuple(2 * 4.0 ** np.arange(-2, 5))
# BLAS computes a Gram matrix much faster than libsvm. At this size it takes 0.5 GB.
MAX_GRAM_ROWS = 8000
KERNEL_CACHE_MB = 512
TOLERANCE = 0.01


@stored_as("core/svm-hyperparameters", "C", "kernel")
@dataclass(frozen=True)
class Hyperparameters:
    """An SVM's penalty and kernel."""

    C: float
    kernel: Kernel


@stored_as("core/calibrated-svm", "decision_function", "platt")
@dataclass(frozen=True)
class CalibratedSVM:
    """A one-vs-one SVM with Platt scaling."""

    decision_function: KernelExpansion
    platt: PlattScaling

    def predict_proba(self, scaled: np.ndarray) -> np.ndarray:
        return couple_pairs(self.platt.compute_logits(self.decision_function(scaled)))


def search_hyperparameters(
    X: np.ndarray,
    sample: ValidationSample,
    penalties: Sequence[float],
    *kernel_axes: Sequence[float],
) -> tuple[Hyperparameters, np.ndarray]:
    """Return the hyperparameters with the minimum held-out loss, and their held-out decisions."""
    evaluate = partial(_cross_validate, X[sample.rows], sample)
    (C, *kernel_parameters), decisions = search_grid(evaluate, penalties, *kernel_axes)
    return Hyperparameters(float(C), Kernel(*map(float, kernel_parameters))), decisions


def _cross_validate(
    X: np.ndarray, sample: ValidationSample, C: float, *kernel_parameters: float
) -> tuple[float, np.ndarray]:
    decisions = predict_held_out(X, sample, Hyperparameters(C, Kernel(*kernel_parameters)))
    return compute_pair_loss(decisions, sample)[0], decisions


def predict_held_out(
    X: np.ndarray, sample: ValidationSample, hyperparameters: Hyperparameters
) -> np.ndarray:
    """Return the out-of-fold decisions for X, which holds the sample's rows."""
    gram = hyperparameters.kernel.compute_gram(X)
    splits = list(sample.iterate_splits())
    decisions = [predict_fold(gram, sample, *split, hyperparameters.C) for split in splits]
    return np.vstack(decisions)[np.concatenate([test for _, test in splits]).argsort()]


def predict_fold(
    gram: np.ndarray, sample: ValidationSample, train: np.ndarray, test: np.ndarray, C: float
) -> np.ndarray:
    """Return the decisions for the `test` rows of SVMs fitted on the `train` rows."""
    test_kernels, decisions = gram[test], []
    for indices, signs in list_pair_rows(sample.codes[train], sample.class_count):
        rows = train[indices]
        coefficients, intercept = _run_libsvm(
            gram[np.ix_(rows, rows)], signs, C * sample.weights[rows], kernel="precomputed"
        )
        decisions.append(test_kernels[:, rows] @ coefficients + intercept)
    return np.column_stack(decisions)


def fit_decision_function(data: TrainingData, hyperparameters: Hyperparameters) -> KernelExpansion:
    """Fit all pairs, and merge them into one expansion over their support vectors."""
    pairs = list_pair_rows(data.codes, data.class_count)
    solutions = Parallel()(
        delayed(fit_binary_svm)(data.X[rows], signs, data.weights[rows], hyperparameters)
        for rows, signs in pairs
    )
    coefficients = np.zeros((len(data.X), len(pairs)), np.float32)
    for column, (rows, _) in enumerate(pairs):
        coefficients[rows, column] = solutions[column][0]
    intercepts = np.array([intercept for _, intercept in solutions])
    return KernelExpansion.from_rows(hyperparameters.kernel, data.X, coefficients, intercepts)


def fit_binary_svm(
    X: np.ndarray, signs: np.ndarray, weights: np.ndarray, hyperparameters: Hyperparameters
) -> tuple[np.ndarray, float]:
    """Return each row's dual coefficient, and the intercept."""
    kernel, penalties = hyperparameters.kernel, hyperparameters.C * weights
    if kernel.is_gaussian and len(X) > MAX_GRAM_ROWS:
        return _run_libsvm(X, signs, penalties, gamma=kernel.gamma / X.shape[1])
    return _run_libsvm(kernel.compute_gram(X), signs, penalties, kernel="precomputed")


def _run_libsvm(
    inputs: np.ndarray, signs: np.ndarray, penalties: np.ndarray, **kernel_options: str | float
) -> tuple[np.ndarray, float]:
    """Return the dual coefficients and intercept that `SVC` gives, by calling its solver.

    `SVC.fit` spends 1.3 ms on validation, 40 times the solver's time for 30 rows, and a
    hyperparameter search calls it for every grid point, fold and class pair.
    """
    coefficients = np.zeros(len(signs))
    if abs(signs.sum()) == len(signs):
        # A fold can lack a class. The class that is present then wins every decision.
        return coefficients, float(np.sign(signs.sum()))
    if not (np.isfinite(inputs).all() and np.isfinite(penalties).all()):
        raise ValueError("the SVM's inputs and penalties must be finite, got NaN or infinity")
    _libsvm.set_verbosity_wrap(0)
    support, _, _, dual_coefficients, intercepts, *_ = _libsvm.fit(
        np.ascontiguousarray(inputs, float),
        (signs > 0).astype(float),
        sample_weight=np.ascontiguousarray(penalties, float),
        tol=TOLERANCE,
        cache_size=KERNEL_CACHE_MB,
        **kernel_options,
    )
    # libsvm's decision is positive for label 0, which is the sign -1.
    coefficients[support] = -dual_coefficients[0]
    return coefficients, -float(intercepts[0])
