"""SVMs on the columns selected by recursive feature elimination (RFE)."""

import math
import warnings
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np
from joblib import Parallel, delayed
from sklearn.exceptions import ConvergenceWarning
from sklearn.svm import LinearSVC
from sklearn.utils._param_validation import StrOptions

from cellflow.classify.base import TrainingData, make_integer_range
from cellflow.classify.kernels import Kernel
from cellflow.classify.model_selection import ValidationSample
from cellflow.classify.one_vs_one import compute_pair_loss
from cellflow.classify.svm import SVM, FuzzySVM, MixedKernelSVM
from cellflow.classify.svm_solver import predict_fold
from cellflow.stages import stored_as

# Candidate column counts are a geometric series, and are compared with one fixed SVM.
COLUMN_COUNT_RATIO = 1.5
SELECTION_C, SELECTION_KERNEL = 2.0, Kernel(1 / 3)


@stored_as("svm-rfe", "columns")
@dataclass(kw_only=True, eq=False, repr=False)
class RFESVM(SVM):
    """An `svm` after repeatedly removing the columns with the smallest linear SVM weights.

    Parameters
    ----------
    schedule : {"O", "H", "A"}
        Each round removes one column, half of them, or the fraction 1/(i + 1) in round i.
    keep : int or None
        The number of selected columns. None cross-validates it, with elimination inside each fold.
    C, gamma, class_weight, folds, search_rows, random_state
        As in `svm`.

    Attributes
    ----------
    columns_ : ndarray
        The selected column indices, best first.
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        **SVM._parameter_constraints,
        "schedule": [StrOptions({"O", "H", "A"})],
        "keep": [make_integer_range(1), None],
    }

    schedule: str = "A"
    keep: int | None = None

    def _fit_scaled(self, data: TrainingData, sample: ValidationSample) -> None:
        X = data.X[sample.rows]
        keep = self.keep or _select_column_count(X, sample, self.schedule)
        self.columns_ = rank_columns(X, sample.codes, self.schedule, keep=keep)[:keep]
        super()._fit_scaled(replace(data, X=data.X[:, self.columns_]), sample)

    def _predict_block(self, scaled: np.ndarray) -> np.ndarray:
        return super()._predict_block(scaled[:, self.columns_])


@stored_as("rfe-fuzzy-svm")
@dataclass(kw_only=True, eq=False, repr=False)
class RFEFuzzySVM(RFESVM, FuzzySVM, MixedKernelSVM):
    """The columns of `svm-rfe`, the kernel of `mixed-kernel-svm`, the decisions of `fuzzy-svm`."""

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        **RFESVM._parameter_constraints,
        **MixedKernelSVM._parameter_constraints,
    }


def list_remaining_counts(column_count: int, schedule: str, *, keep: int = 1) -> list[int]:
    """Return the number of columns that remain after each round."""
    counts = [column_count]
    while counts[-1] > keep:
        removed = {"O": 1, "H": counts[-1] // 2, "A": counts[-1] // (len(counts) + 1)}[schedule]
        counts.append(max(keep, counts[-1] - max(1, removed)))
    return counts[1:]


def rank_columns(X: np.ndarray, codes: np.ndarray, schedule: str, *, keep: int = 1) -> np.ndarray:
    """Return the column indices in reverse order of elimination."""
    order = np.arange(X.shape[1])
    if len(np.unique(codes)) < 2:
        return order
    svm = LinearSVC(C=0.1, tol=0.01, class_weight="balanced", random_state=0)
    for count in [len(order), *list_remaining_counts(len(order), schedule, keep=keep)][:-1]:
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            importances = (svm.fit(X[:, order[:count]], codes).coef_ ** 2).sum(axis=0)
        order[:count] = order[np.argsort(-importances, kind="stable")]
    return order


def _select_column_count(X: np.ndarray, sample: ValidationSample, schedule: str) -> int:
    exponents = np.arange(math.log(X.shape[1], COLUMN_COUNT_RATIO) + 1)
    counts = np.unique(np.rint(X.shape[1] / COLUMN_COUNT_RATIO**exponents).clip(1).astype(int))
    splits = list(sample.iterate_splits())
    by_fold = Parallel()(
        delayed(_predict_by_count)(X, sample, *split, schedule, counts) for split in splits
    )
    order = np.concatenate([test for _, test in splits]).argsort()
    by_count = np.concatenate(by_fold, axis=1)[:, order]
    return int(counts[np.argmin([compute_pair_loss(values, sample)[0] for values in by_count])])


def _predict_by_count(
    X: np.ndarray,
    sample: ValidationSample,
    train: np.ndarray,
    test: np.ndarray,
    schedule: str,
    counts: np.ndarray,
) -> list[np.ndarray]:
    """Return one fold's decisions for each candidate column count."""
    order = rank_columns(X[train], sample.codes[train], schedule)
    grams = (SELECTION_KERNEL.compute_gram(X[:, order[:count]]) for count in counts)
    return [predict_fold(gram, sample, train, test, SELECTION_C) for gram in grams]
