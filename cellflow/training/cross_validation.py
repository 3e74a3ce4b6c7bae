"""Stratified, grouped cross-validation."""

import functools
import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from sklearn.model_selection import StratifiedGroupKFold, StratifiedKFold

from cellflow.errors import CellflowError
from cellflow.runner.fit_pool import FitPool
from cellflow.tables.class_names import format_names
from cellflow.training.config import ClassifierConfig
from cellflow.training.datasets.samples import NO_CLASS, Samples, encode_names
from cellflow.training.fitting import fit_classifier, predict_rows, select_inputs


class FoldError(CellflowError):
    """The rows cannot be split into folds that each leave two classes to train on."""


@dataclass(frozen=True)
class Predictions:
    """The fold, the predicted class code and the class probabilities of each row.

    The `screening_` arrays have the training class frequencies divided out, so that screening
    stays sensitive to rare classes.
    """

    folds: np.ndarray
    codes: np.ndarray
    probabilities: np.ndarray
    screening_codes: np.ndarray
    screening_probabilities: np.ndarray


def assign_folds(codes: np.ndarray, groups: np.ndarray, *, folds: int, seed: int) -> np.ndarray:
    """Return each row's fold, by scikit-learn's `StratifiedGroupKFold`.

    If every group has one row, `StratifiedKFold` is used. There are fewer than `folds` folds
    if there are too few groups or rows.
    """
    groups, is_labelled = encode_names(groups), codes != NO_CLASS
    labels, labelled_groups = codes[is_labelled], groups[is_labelled]
    group_count = len(np.unique(labelled_groups))
    if group_count < 2:
        raise FoldError(
            "all the labelled cells are in one group, so none can be held out; label another "
            "image, or add a column 'group' that splits this one into regions"
        )
    fold_count = min(folds, group_count, int(np.bincount(labels).max()))
    splitter = StratifiedKFold if group_count == len(labels) else StratifiedGroupKFold
    fold_by_group = np.full(groups.max() + 1, -1)
    if fold_count >= 2:
        # scikit-learn warns of a class with fewer rows than folds; `describe_folds` reports it.
        with warnings.catch_warnings(action="ignore"):
            splits = splitter(fold_count, shuffle=True, random_state=seed).split(
                labels, labels, labelled_groups
            )
            for fold, test_rows in enumerate(rows for _, rows in splits if len(rows)):
                fold_by_group[labelled_groups[test_rows]] = fold
    assigned = fold_by_group.clip(0)[groups]  # a group without labels is predicted in fold 0
    training_labels = (labels[assigned[is_labelled] != fold] for fold in np.unique(assigned))
    if any(len(np.unique(each)) < 2 for each in training_labels):
        raise FoldError(
            "holding out one fold leaves a single class to train on; each class needs labelled "
            "cells in at least two images or groups"
        )
    return assigned


def describe_folds(samples: Samples, assigned: np.ndarray, requested_count: int) -> list[str]:
    """Return notes on properties of the folds that limit the scores."""
    notes, fold_count = [], assigned.max() + 1
    if fold_count < requested_count:
        notes.append(f"the groups allow only {fold_count} of the {requested_count} folds")
    single_fold_classes = [
        name
        for code, name in enumerate(samples.classes)
        if len(np.unique(assigned[samples.codes == code])) == 1
    ]
    if single_fold_classes:
        names = format_names(single_fold_classes)
        notes.append(f"in one fold only, so never both trained on and tested: {names}")
    return notes


def predict_out_of_fold(
    classifiers: Sequence[ClassifierConfig], samples: Samples, folds: np.ndarray, pool: FitPool
) -> list[Predictions]:
    """For each classifier, predict every row with an estimator fitted on the other folds."""
    test_masks = [folds == fold for fold in range(folds.max() + 1)]
    jobs = [
        functools.partial(_predict_fold, classifier, samples, is_test)
        for classifier in classifiers
        for is_test in test_masks
    ]
    results = iter(pool.run(jobs, values=samples.features.size))
    row_order = np.argsort(np.argsort(folds, kind="stable"))
    predictions = []
    for _ in classifiers:
        by_field = zip(*(next(results) for _ in test_masks), strict=True)
        arrays = (np.concatenate(by_fold)[row_order] for by_fold in by_field)
        predictions.append(Predictions(folds, *arrays))
    return predictions


def _predict_fold(
    classifier: ClassifierConfig, samples: Samples, is_test: np.ndarray
) -> tuple[np.ndarray, ...]:
    training_rows = np.flatnonzero(~is_test & samples.is_labelled)
    estimator = fit_classifier(classifier, samples.take_rows(training_rows))
    inputs = select_inputs(classifier, samples.take_rows(np.flatnonzero(is_test)))
    class_codes = [samples.classes.index(name) for name in estimator.classes_]
    return predict_rows(estimator, inputs, class_codes, len(samples.classes))
