"""Inner cross-validation and hyperparameter search, for grouped data and very small classes."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from joblib import Parallel, delayed

type GridPoint = tuple[int, ...]

# StratifiedGroupKFold loops over the groups in Python, so more than this many are merged.
MAX_GROUPS = 100
# A smaller relative decrease of the loss ends the search.
MIN_IMPROVEMENT = 0.003


@dataclass(frozen=True)
class ValidationSample:
    """The fold of every training row, and a sample of the rows for scoring candidates.

    `rows`, `codes`, `weights` and `folds` describe the sample. Its weights have a mean of 1, and
    give each class the fraction of the total weight that it has in the training data.
    """

    all_folds: np.ndarray
    rows: np.ndarray
    codes: np.ndarray
    weights: np.ndarray
    folds: np.ndarray

    @property
    def class_count(self) -> int:
        return int(self.codes.max()) + 1

    def iterate_splits(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield each fold's training and test indices into the sample."""
        for fold in np.unique(self.folds):
            yield np.flatnonzero(self.folds != fold), np.flatnonzero(self.folds == fold)


def draw_validation_sample(
    codes: np.ndarray,
    groups: np.ndarray | None,
    weights: np.ndarray,
    fold_count: int,
    max_rows: int,
    rng: np.random.Generator,
) -> ValidationSample:
    """Assign the folds and draw the sample, undersampling the largest classes first."""
    folds = assign_folds(codes, groups, fold_count, rng)
    counts = np.bincount(codes)
    shuffled = rng.permutation(len(codes))
    by_class = shuffled[np.argsort(codes[shuffled], kind="stable")]
    index_in_class = np.arange(len(codes)) - np.repeat(counts.cumsum() - counts, counts)
    selected = np.argsort(index_in_class, kind="stable")[: max(max_rows, 5 * len(counts))]
    rows = np.sort(by_class[selected])
    weights = weights[rows] * (counts / np.bincount(codes[rows]))[codes[rows]]
    return ValidationSample(folds, rows, codes[rows], weights / weights.mean(), folds[rows])


def assign_folds(
    codes: np.ndarray, groups: np.ndarray | None, fold_count: int, rng: np.random.Generator
) -> np.ndarray:
    """Return each row's fold, stratified by class and with each group in one fold.

    A class that would lie in a single fold could not be both trained on and tested, so its rows
    are distributed without regard to their groups.
    """
    from sklearn.model_selection import StratifiedGroupKFold, StratifiedKFold

    splitter_class, split_count = StratifiedKFold, min(fold_count, int(np.bincount(codes).max()))
    if groups is not None:
        groups = rng.permutation(groups.max() + 1)[groups] % MAX_GROUPS
        splitter_class, split_count = StratifiedGroupKFold, min(split_count, len(np.unique(groups)))
    folds = np.zeros(len(codes), int)
    if split_count > 1:
        splitter = splitter_class(split_count, shuffle=True, random_state=rng.integers(2**31))
        # scikit-learn warns about classes with fewer rows than folds, which are expected here.
        with warnings.catch_warnings(action="ignore", category=UserWarning):
            for fold, (_, test) in enumerate(splitter.split(codes, codes, groups)):
                folds[test] = fold
    in_fold = np.zeros((codes.max() + 1, fold_count), bool)
    in_fold[codes, folds] = True
    rows = rng.permutation(np.flatnonzero(in_fold.sum(axis=1)[codes] == 1))
    folds[rows[np.argsort(codes[rows], kind="stable")]] = np.arange(len(rows)) % fold_count
    return folds


def get_candidates(fixed_value: Any, values: Sequence[Any]) -> Sequence[Any]:
    """Return the values to search for a parameter: `fixed_value` alone, unless it is None."""
    return values if fixed_value is None else (fixed_value,)


def search_grid[Result](
    evaluate: Callable[..., tuple[float, Result]], *axes: Sequence[Any]
) -> tuple[tuple[Any, ...], Result]:
    """Minimise a loss by hill climbing from the centre of a grid.

    `evaluate` takes one value from each axis, and returns a loss and a result. Returns the best
    values and their result.
    """

    def get_values(point: GridPoint) -> tuple[Any, ...]:
        return tuple(axis[index] for axis, index in zip(axes, point, strict=True))

    current = tuple((len(axis) - 1) // 2 for axis in axes)
    evaluated: dict[GridPoint, tuple[float, Result]] = {}
    while True:
        pending = [p for p in (current, *_list_neighbours(current, axes)) if p not in evaluated]
        results = Parallel()(delayed(evaluate)(*get_values(point)) for point in pending)
        evaluated.update(zip(pending, results, strict=True))
        best = min(evaluated, key=lambda point: evaluated[point][0])
        if not evaluated[best][0] < evaluated[current][0] * (1 - MIN_IMPROVEMENT):
            return get_values(current), evaluated[current][1]
        current = best


def _list_neighbours(point: GridPoint, axes: Sequence[Sequence[Any]]) -> list[GridPoint]:
    return [
        (*point[:dimension], index + offset, *point[dimension + 1 :])
        for dimension, index in enumerate(point)
        for offset in (-1, 1)
        if 0 <= index + offset < len(axes[dimension])
    ]
