"""Select the best of several learners for a binary problem, by cross-validation with racing."""

import warnings
from typing import Any

import numpy as np
from joblib import Parallel, delayed
from sklearn.model_selection import StratifiedKFold

from cellflow_imbalance.base import Dataset, fit_learner, get_row_limit

FOLD_COUNT = 3
MAX_ROWS_PER_CLASS = 600
# After each fold, a learner this many standard errors worse than the best is eliminated.
ELIMINATION_STANDARD_ERRORS = 1.5
MAX_REMAINING_LEARNERS = 4
# A lower Brier score ends the selection early.
NEGLIGIBLE_LOSS = 1e-3
type Candidates = dict[str, dict[str, Any] | None]


def fit_best_learner(candidates: Candidates, data: Dataset) -> tuple[str, float, Any]:
    """Return the best learner's name, its held-out Brier score, and its fit on all rows.

    Learners whose row limit is exceeded are excluded, unless that excludes all.
    """
    eligible = {
        name: parameters
        for name, parameters in candidates.items()
        if len(data.X) <= get_row_limit(name, parameters)
    }
    name, loss = _select_learner(eligible or candidates, data.limit_class_size(MAX_ROWS_PER_CLASS))
    return name, loss, fit_learner(name, candidates[name], data)


def _select_learner(candidates: Candidates, data: Dataset) -> tuple[str, float]:
    names, losses = list(candidates), np.empty((len(candidates), 0))
    for train, test in _split_folds(data):
        fold_losses = Parallel()(
            delayed(_compute_squared_errors)(name, candidates[name], train, test) for name in names
        )
        losses = np.hstack([losses, fold_losses])
        order = np.argsort(losses.mean(axis=1), kind="stable")[:MAX_REMAINING_LEARNERS]
        differences = losses[order] - losses[order[0]]
        standard_errors = differences.std(axis=1) / np.sqrt(differences.shape[1])
        order = order[differences.mean(axis=1) <= ELIMINATION_STANDARD_ERRORS * standard_errors]
        names, losses = [names[index] for index in order], losses[order]
        if len(names) == 1 or losses[0].mean() < NEGLIGIBLE_LOSS:
            break
    return names[0], float(losses[0].mean()) if losses.size else 0.25


def _compute_squared_errors(
    name: str, parameters: dict[str, Any] | None, train: Dataset, test: Dataset
) -> np.ndarray:
    return (fit_learner(name, parameters, train).predict_proba(test.X)[:, 1] - test.codes) ** 2


def _split_folds(data: Dataset) -> list[tuple[Dataset, Dataset]]:
    """Return the grouped splits whose training rows have both classes, which may be none."""
    groups = np.unique(np.asarray(data.with_groups().groups), return_inverse=True)[1]
    has_class = [np.bincount(groups, data.codes == code) > 0 for code in (0, 1)]
    has_minority = min(has_class, key=np.count_nonzero)
    fold_count = min(FOLD_COUNT, int(has_minority.sum()))
    if fold_count < 2:
        return []
    splitter = StratifiedKFold(fold_count, shuffle=True, random_state=data.seed)
    # scikit-learn warns if fewer groups than folds lack the minority class, which is harmless.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        masks = [np.isin(groups, test) for _, test in splitter.split(has_minority, has_minority)]
    splits = [(data.select_rows(~is_test), data.select_rows(is_test)) for is_test in masks]
    return [(train, test) for train, test in splits if 0 < train.codes.sum() < len(train.codes)]
