"""Classification scores and per-image class counts, as JSON values."""

import math
from typing import Any

import numpy as np

from cellflow import metrics
from cellflow.training.cross_validation import Predictions
from cellflow.training.datasets.samples import Samples

RANKING_METRIC = "macro_f1"


def score_predictions(samples: Samples, predictions: Predictions) -> dict[str, Any]:
    """Score the labelled rows: pooled in `scores`, with the deviation over folds in `spread`."""
    is_labelled, class_codes = samples.is_labelled, np.arange(len(samples.classes))

    def score_rows(rows: np.ndarray) -> dict[str, float]:
        predicted = predictions.codes[rows], predictions.probabilities[rows]
        return metrics.classification_scores(samples.codes[rows], *predicted, class_codes)

    result: dict[str, Any] = {"scores": score_rows(is_labelled)}
    if len(folds := np.unique(predictions.folds[is_labelled])) > 1:
        fold_scores = [score_rows(is_labelled & (predictions.folds == fold)) for fold in folds]
        by_fold = {name: [scores[name] for scores in fold_scores] for name in result["scores"]}
        result["spread"] = {name: _compute_std(values) for name, values in by_fold.items()}
        result["by_fold"] = by_fold
    confusion = metrics.confusion_matrix(
        samples.codes[is_labelled], predictions.codes[is_labelled], class_codes
    )
    rates = {"recall": metrics.recalls, "precision": metrics.precisions, "f1": metrics.f_scores}
    for name, compute_rate in rates.items():
        result[name] = dict(zip(samples.classes, compute_rate(confusion).tolist(), strict=True))
    return result | {"confusion": confusion.tolist()}


def compare_counts(samples: Samples, predictions: Predictions) -> dict[str, Any]:
    """Count each image's labelled cells by true and by predicted class.

    `fraction_error` is each class's mean absolute error in its fraction of an image's cells.
    The result is empty unless some image has several labelled cells.
    """
    if samples.image_indices is None:
        return {}
    is_labelled = samples.is_labelled
    images, row_images = np.unique(samples.image_indices[is_labelled], return_inverse=True)
    if len(images) == len(row_images):
        return {}
    true, predicted = np.zeros((2, len(images), len(samples.classes)), int)
    np.add.at(true, (row_images, samples.codes[is_labelled]), 1)
    np.add.at(predicted, (row_images, predictions.codes[is_labelled]), 1)
    errors = (np.abs(predicted - true) / true.sum(axis=1, keepdims=True)).mean(axis=0)
    by_image = {
        samples.image_names[image]: {"true": true_counts, "predicted": predicted_counts}
        for image, true_counts, predicted_counts in zip(
            images, true.tolist(), predicted.tolist(), strict=True
        )
    }
    fraction_error = dict(zip(samples.classes, errors.tolist(), strict=True))
    return {"counts": {"fraction_error": fraction_error, "by_image": by_image}}


def replace_non_finite(value: Any) -> Any:
    """Recursively replace NaN and infinity, which JSON cannot represent, with None."""
    if isinstance(value, dict):
        return {key: replace_non_finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [replace_non_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _compute_std(values: list[float]) -> float:
    defined = [value for value in values if not math.isnan(value)]
    return float(np.std(defined, ddof=1)) if len(defined) > 1 else math.nan
