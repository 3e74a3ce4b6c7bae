"""Binary screening scores: sensitivity and specificity for cells, and for diagnosed slides."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from cellflow import metrics
from cellflow.errors import CellflowError
from cellflow.tables.class_names import (
    ClassPatterns,
    format_names,
    infer_positive_classes,
    is_normal_name,
    normalize_spelling,
    select_classes,
)
from cellflow.training.cross_validation import Predictions
from cellflow.training.datasets.samples import Samples

_CURVE_POINT_COUNT = 200
_THRESHOLD_FOLD_COUNT = 10


@dataclass(frozen=True)
class ScreeningTask:
    """`is_positive` has a boolean per class, and `slides` one per slide that has a diagnosis."""

    is_positive: np.ndarray
    slides: dict[str, bool]
    positive_diagnoses: list[str]

    @classmethod
    def create(
        cls,
        class_counts: Mapping[str, int],
        positive: ClassPatterns = (),
        diagnoses: Mapping[str, str] | None = None,
    ) -> ScreeningTask | None:
        """Return the task, or None if no option, diagnosis or class name defines one."""
        names, diagnoses = list(class_counts), diagnoses or {}
        if positive:
            selected = select_classes(positive, names, "--positive")
        else:
            selected = infer_positive_classes(class_counts)
        if not 0 < len(selected) < len(names):
            if not (positive or diagnoses):
                return None
            raise CellflowError(f"--positive must name some, but not all, of {format_names(names)}")
        by_class = {normalize_spelling(name): name in selected for name in names}
        slides = {
            slide: by_class.get(normalize_spelling(diagnosis), not is_normal_name(diagnosis))
            for slide, diagnosis in sorted(diagnoses.items())
        }
        if len(set(slides.values())) == 1:
            raise CellflowError(
                f"the diagnoses are {format_names(set(diagnoses.values()))}, and both negative and "
                "positive slides are needed; call the negative ones 'negative' or 'normal'"
            )
        positive_diagnoses = sorted({diagnoses[slide] for slide in slides if slides[slide]})
        return cls(np.isin(names, list(selected)), slides, positive_diagnoses)

    def score_predictions(self, samples: Samples, predictions: Predictions) -> dict[str, Any]:
        """Return `two_class` if any row is labelled, and `slides` if rows belong to slides."""
        predicted, rows = self.is_positive[predictions.screening_codes], samples.is_labelled
        result = {}
        if rows.any():
            scores = predictions.screening_probabilities[rows][:, self.is_positive].sum(axis=1)
            rates = _compute_rates(self.is_positive[samples.codes[rows]], predicted[rows], scores)
            names = np.array(samples.classes)[self.is_positive].tolist()
            result["two_class"] = {"positive": names} | rates
        if samples.slide_indices is not None:
            result["slides"] = self._score_slides(samples.slide_indices, predicted)
        return result

    def _score_slides(self, slide_indices: np.ndarray, predicted: np.ndarray) -> dict[str, Any]:
        """Score each slide by the fraction of its cells that are predicted positive."""
        truth, rows = np.array(list(self.slides.values())), slide_indices >= 0
        cell_counts = np.bincount(slide_indices[rows], minlength=len(truth))
        positive_counts = np.bincount(slide_indices[rows], predicted[rows], len(truth))
        has_cells = cell_counts > 0
        truth, fractions = truth[has_cells], positive_counts[has_cells] / cell_counts[has_cells]
        return {
            "count": len(truth),
            "without_cells": int((~has_cells).sum()),
            "positive": self.positive_diagnoses,
            "threshold": find_best_threshold(truth, fractions),
            **_compute_rates(truth, threshold_out_of_fold(truth, fractions), fractions),
        }


def threshold_out_of_fold(truth: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Classify each score with a threshold that was fitted on the other folds."""
    folds = np.argsort(np.argsort(truth, kind="stable")) % _THRESHOLD_FOLD_COUNT
    predicted = np.zeros(len(truth), bool)
    for test in (folds == fold for fold in np.unique(folds)):
        predicted[test] = scores[test] > find_best_threshold(truth[~test], scores[~test])
    return predicted


def find_best_threshold(truth: np.ndarray, scores: np.ndarray) -> float:
    """Return the midpoint between two scores that maximizes sensitivity plus specificity."""
    levels = np.unique(scores)
    if len(levels) < 2 or truth.all() or not truth.any():
        return 0.0
    thresholds = (levels[1:] + levels[:-1]) / 2
    false_rates, true_rates = _compute_positive_rates(truth, scores, thresholds)
    return float(thresholds[np.argmax(true_rates - false_rates)])


def compute_roc_curve(truth: np.ndarray, scores: np.ndarray) -> list[list[float]]:
    """Return at most about 200 pairs of 1 - specificity and sensitivity."""
    levels = np.unique(scores)
    thresholds = np.r_[-1, levels[:: 1 + len(levels) // _CURVE_POINT_COUNT], 2][::-1]
    return list(_compute_positive_rates(truth, scores, thresholds).T.round(4).tolist())


def _compute_positive_rates(
    truth: np.ndarray, scores: np.ndarray, thresholds: np.ndarray
) -> np.ndarray:
    """Return the false-positive and the true-positive rate at each threshold, as two rows."""
    sides = np.sort(scores[~truth]), np.sort(scores[truth])
    return np.array([1 - np.searchsorted(s, thresholds, "right") / max(len(s), 1) for s in sides])


def _compute_rates(truth: np.ndarray, predicted: np.ndarray, scores: np.ndarray) -> dict[str, Any]:
    confusion = metrics.confusion_matrix(truth, predicted, [False, True])
    specificity, sensitivity = metrics.recalls(confusion).tolist()
    return {
        "accuracy": metrics.accuracy(confusion),
        "sensitivity": sensitivity,
        "specificity": specificity,
        "auc": metrics.binary_auc(truth, scores),
        "roc": compute_roc_curve(truth, scores),
    }
