"""Fitting of a classifier on `Samples`, and prediction in blocks of rows."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from sklearn.base import clone
from sklearn.utils.validation import has_fit_parameter

from cellflow.errors import CellflowError
from cellflow.pipeline.model import balance_probabilities, predict
from cellflow.training.config import ClassifierConfig
from cellflow.training.datasets.samples import Samples, allocate_matrix, encode_names, split_rows


def fit_classifier(classifier: ClassifierConfig, samples: Samples) -> Any:
    """Return a fitted clone of the estimator. Every row of `samples` must be labelled."""
    estimator = clone(classifier.estimator)
    if estimator.get_params().get("column_groups", ()) is None:
        estimator.set_params(column_groups=samples.column_groups)
    groups = encode_names(samples.groups)
    is_grouped = has_fit_parameter(estimator, "groups") and groups.max() + 1 < len(groups)
    inputs, labels = select_inputs(classifier, samples), np.array(samples.classes)[samples.codes]
    try:
        return estimator.fit(inputs, labels, **{"groups": groups} if is_grouped else {})
    except ValueError as error:
        raise CellflowError(f"{classifier.name}: {error}") from error


def select_inputs(classifier: ClassifierConfig, samples: Samples) -> np.ndarray:
    """Return the classifier's crops, or else the feature columns followed by its covariates."""
    column_count, row_count = len(samples.columns), len(samples.codes)
    if classifier.crops:
        return samples.features[:, -classifier.crops.row_length :]
    if classifier.covariates == samples.covariates:
        return samples.features[:, : column_count + len(classifier.covariates)]
    covariates = (column_count + samples.covariates.index(n) for n in classifier.covariates)
    indices = [*range(column_count), *covariates]
    inputs = allocate_matrix(row_count, len(indices), samples.scratch)
    for block in split_rows(row_count, len(indices)):
        inputs[block] = samples.features[block][:, indices]
    return inputs


def predict_rows(
    estimator: Any, inputs: np.ndarray, class_codes: Sequence[int], class_count: int
) -> tuple[np.ndarray, ...]:
    """Return the per-row arrays of `Predictions`, over all `class_count` classes.

    `class_codes` maps the estimator's classes to codes. Probabilities with equal codes are summed.
    """
    blocks = [predict(estimator, np.asarray(inputs[block])) for block in split_rows(*inputs.shape)]
    indices, probabilities = map(np.concatenate, zip(*blocks, strict=True))
    balanced = balance_probabilities(estimator, probabilities)
    screening_indices = indices if balanced is probabilities else balanced.argmax(axis=1)
    codes = np.array(class_codes)
    one_hot = np.eye(class_count)[codes]
    return codes[indices], probabilities @ one_hot, codes[screening_indices], balanced @ one_hot
