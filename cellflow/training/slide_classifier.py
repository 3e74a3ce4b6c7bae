"""Fitting of slide classifiers: a multiple-instance cell scorer, stacked under any classifier."""

import base64
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
from scipy.optimize import minimize
from scipy.special import log_softmax
from sklearn.base import BaseEstimator, ClassifierMixin, clone
from sklearn.model_selection import GroupKFold
from sklearn.utils.validation import has_fit_parameter

from cellflow.aggregate.diagnosis import CellScorer, Diagnosis
from cellflow.classify import storage
from cellflow.training.config import ClassifierConfig
from cellflow.training.datasets.samples import Samples

_L2_PENALTY = 1.0
_MAX_ITERATIONS = 60
_INNER_FOLD_COUNT = 4
_MAX_SCALING_ROWS = 20_000


class SlideClassifier(ClassifierMixin, BaseEstimator):
    """Fits `estimator` on each image's statistics and its pooled cell scores.

    A row of `X` is one image, as `build_slide_samples` writes it. One estimator for both fits
    keeps the cell scorer inside each cross-validation fold.

    Parameters
    ----------
    estimator : classifier
    stage : Diagnosis
        The pooling parameters. Each of `stage.positive` gets a cell scorer, and the other
        diagnoses together are the reference.
    """

    def __init__(self, estimator: Any, stage: Diagnosis) -> None:
        self.estimator, self.stage = estimator, stage

    @classmethod
    def from_stage(cls, stage: Diagnosis) -> Self:
        """Return the fitted classifier that a trained `stage` stores."""
        assert stage.scorer is not None
        return cls(None, stage)._set_fitted(stage.scorer, stage.load_estimator())

    def to_stage(self) -> Diagnosis:
        """Return the aggregator that applies this fitted classifier in a run."""
        encoded = base64.b64encode(storage.dumps(self.estimator_)).decode()
        fitted = {"diagnoses": tuple(self.classes_.tolist()), "scorer": self.scorer_}
        return self.stage.model_copy(update=fitted | {"classifier": encoded})

    def fit(self, X: np.ndarray, y: np.ndarray, groups: np.ndarray | None = None) -> Self:
        """Fit the scorer, and fit `estimator` on scores from scorers that never saw the image."""
        statistics, bags = self._decode_images(X)
        positive, scorer_count = self.stage.positive, len(self.stage.positive)
        targets = np.array([positive.index(name) + 1 if name in positive else 0 for name in y])
        final_scorer = fit_cell_scorer(bags, targets, scorer_count)
        scores = np.array([final_scorer.pool_scores(bag) for bag in bags])
        split_groups = np.arange(len(y)) if groups is None else groups
        if (fold_count := min(_INNER_FOLD_COUNT, len(np.unique(split_groups)))) > 1:
            splitter = GroupKFold(fold_count, shuffle=True, random_state=0)
            for training, test in splitter.split(bags, groups=split_groups):
                scorer = fit_cell_scorer(
                    [bags[i] for i in training], targets[training], scorer_count
                )
                scores[test] = [scorer.pool_scores(bags[index]) for index in test]
        is_grouped = groups is not None and has_fit_parameter(self.estimator, "groups")
        inputs = np.hstack([statistics, scores], dtype=np.float32)
        estimator = clone(self.estimator).fit(inputs, y, **{"groups": groups} if is_grouped else {})
        return self._set_fitted(final_scorer, estimator)

    def predict_proba(self, X: np.ndarray) -> np.ndarray:
        statistics, bags = self._decode_images(X)
        scores = [self.scorer_.pool_scores(bag) for bag in bags]
        return self.estimator_.predict_proba(np.hstack([statistics, scores], dtype=np.float32))

    def _set_fitted(self, scorer: CellScorer, estimator: Any) -> Self:
        self.scorer_, self.estimator_, self.classes_ = scorer, estimator, estimator.classes_
        for method in ("decide", "balance_probabilities"):
            if hasattr(estimator, method):
                setattr(self, method, getattr(estimator, method))
        return self

    def _decode_images(self, X: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
        start, column_count = self.stage.statistic_count + 1, len(self.stage.columns)
        bags = [row[start:].reshape(-1, column_count)[: int(row[start - 1])] for row in X]
        return np.asarray(X[:, : start - 1]), bags


def wrap_classifiers(
    classifiers: Sequence[ClassifierConfig], stage: Diagnosis, samples: Samples
) -> list[ClassifierConfig]:
    """Return `classifiers` as slide classifiers, with the column groups of `samples`."""
    wrapped = []
    for classifier in classifiers:
        estimator = clone(classifier.estimator)
        if estimator.get_params().get("column_groups", ()) is None:
            estimator.set_params(column_groups=samples.column_groups)
        wrapped.append(replace(classifier, estimator=SlideClassifier(estimator, stage)))
    return wrapped


def fit_cell_scorer(bags: Sequence[np.ndarray], targets: np.ndarray, count: int) -> CellScorer:
    """Fit `count` linear cell scorers from image labels, by multiple-instance learning.

    An image's logit for target `k` is the log-mean-exp of scorer `k - 1` over its cells, so a few
    cells can determine it. Target 0 has the logit 0. The loss is class-balanced cross-entropy.
    """
    sizes, rows = np.array(list(map(len, bags))), np.concatenate(bags)
    starts, column_count = np.cumsum(sizes) - sizes, rows.shape[1]
    sample = rows[:: 1 + len(rows) // _MAX_SCALING_ROWS]
    sample = np.where(np.isfinite(sample), sample, np.where(np.isfinite(sample).any(0), np.nan, 0))
    median, spread = np.nanmedian(sample, axis=0), np.nanstd(sample, axis=0, dtype=float)
    gain = np.divide(1, spread, out=np.zeros_like(spread), where=spread > 0)
    scorer = CellScorer(median=median.tolist(), gain=gain.tolist(), weights=[], bias=[])
    rows = scorer.standardize_values(rows)
    one_hot = np.eye(count + 1)[targets]
    image_weights = (len(bags) / (count + 1) / one_hot.sum(axis=0).clip(1))[targets, None]

    def compute_loss(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        weights, bias = parameters[count:].reshape(column_count, count), parameters[:count]
        scores = rows @ weights.astype(np.float32)
        peaks = np.maximum.reduceat(scores, starts)
        attention = np.exp(scores - np.repeat(peaks, sizes, axis=0))
        totals = np.add.reduceat(attention, starts)
        logits = peaks + np.log(totals / sizes[:, None]) + bias
        log_p = log_softmax(np.c_[np.zeros(len(bags)), logits], axis=1)
        errors = (image_weights * (np.exp(log_p) - one_hot))[:, 1:]
        attention *= np.repeat(errors / totals, sizes, axis=0)
        loss = -(image_weights * one_hot * log_p).sum() + _L2_PENALTY * (weights**2).sum() / 2
        return loss, np.r_[errors.sum(axis=0), (rows.T @ attention + _L2_PENALTY * weights).ravel()]

    start, options = np.zeros((column_count + 1) * count), {"maxiter": _MAX_ITERATIONS}
    solution = minimize(compute_loss, start, jac=True, method="L-BFGS-B", options=options).x
    fitted = {
        "weights": solution[count:].reshape(-1, count).tolist(),
        "bias": solution[:count].tolist(),
    }
    return scorer.model_copy(update=fitted)
