"""Classification metrics, most of them designed for imbalanced classes.

The `confusion` argument is a square matrix of counts, with a row for each true class and a column
for each predicted class. Means over classes exclude a class with no true rows, whose recall is
undefined; predictions of that class still count as errors. An undefined score is NaN.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

type Labels = Sequence[Any] | np.ndarray


def confusion_matrix(true: Labels, predicted: Labels, classes: Labels) -> np.ndarray:
    """Count the combinations of true and predicted classes.

    Parameters
    ----------
    true, predicted : sequence
        The labels of each row.
    classes : sequence
        All labels, in the order of the matrix.

    Returns
    -------
    ndarray of int, shape (class_count, class_count)

    Examples
    --------
    >>> confusion_matrix(["a", "a", "b"], ["a", "b", "b"], ["a", "b"]).tolist()
    [[1, 1], [0, 1]]
    """
    if len(true) != len(predicted):
        raise ValueError(
            f"true and predicted must have one length, got {len(true)} and {len(predicted)}"
        )
    size = len(classes)
    flat_indices = _encode_labels(true, classes) * size + _encode_labels(predicted, classes)
    return np.bincount(flat_indices, minlength=size * size).reshape(size, size)


def recalls(confusion: ArrayLike) -> np.ndarray:
    """Return each class's recall, which is NaN for a class with no true rows."""
    correct, true, _ = _get_marginals(confusion)
    return _divide_or_nan(correct, true)


def precisions(confusion: ArrayLike) -> np.ndarray:
    """Return each class's precision, which is 0 for a class that is never predicted."""
    correct, _, predicted = _get_marginals(confusion)
    return np.nan_to_num(_divide_or_nan(correct, predicted))


def f_scores(confusion: ArrayLike) -> np.ndarray:
    """Return each class's F1."""
    correct, true, predicted = _get_marginals(confusion)
    return _divide_or_nan(2 * correct, true + predicted)


def accuracy(confusion: ArrayLike) -> float:
    """Return the fraction of correct predictions."""
    correct, true, _ = _get_marginals(confusion)
    return float(_divide_or_nan(correct.sum(), true.sum()))


def micro_f1(confusion: ArrayLike) -> float:
    """Return the F1 of the counts pooled over classes, which equals the accuracy."""
    return accuracy(confusion)


def macro_f1(confusion: ArrayLike) -> float:
    """Return the mean of the classes' F1."""
    return _average_classes(f_scores(confusion), confusion)


def balanced_accuracy(confusion: ArrayLike) -> float:
    """Return the arithmetic mean of the recalls."""
    return _average_classes(recalls(confusion), confusion)


def g_mean(confusion: ArrayLike) -> float:
    """Return the geometric mean of the recalls."""
    with np.errstate(divide="ignore"):
        return float(np.exp(_average_classes(np.log(recalls(confusion)), confusion)))


def kappa(confusion: ArrayLike) -> float:
    """Return Cohen's kappa."""
    correct, true, predicted = _get_marginals(confusion)
    total, expected = true.sum(), true @ predicted
    return float(_divide_or_nan(total * correct.sum() - expected, total**2 - expected))


def mcc(confusion: ArrayLike) -> float:
    """Return the multi-class Matthews correlation, which is 0 if either labelling is constant."""
    correct, true, predicted = _get_marginals(confusion)
    total = true.sum()
    covariance = total * correct.sum() - true @ predicted
    normaliser = np.sqrt((total**2 - true @ true) * (total**2 - predicted @ predicted))
    return float(np.nan_to_num(_divide_or_nan(covariance, normaliser)))


def class_balanced_accuracy(confusion: ArrayLike) -> float:
    """Return the CBA: the mean over classes of the minimum of recall and precision."""
    return _average_classes(_compute_min_rates(confusion), confusion)


def imbalance_accuracy(confusion: ArrayLike) -> float:
    """Return the IAM, which is the CBA rescaled to the range -1 to 1."""
    return 2 * class_balanced_accuracy(confusion) - 1


def confusion_entropy(confusion: ArrayLike) -> float:
    """Return the entropy of the errors (Wei et al. 2010), which is 0 if there are none."""
    counts = np.asarray(confusion, float)
    correct, true, predicted = _get_marginals(counts)
    errors = counts - np.diag(correct)
    if not errors.any():
        return 0.0
    totals = true + predicted
    fractions = np.nan_to_num(_divide_or_nan(np.hstack([errors, errors.T]), totals[:, None]))
    entropies = -(fractions * np.log(np.where(fractions > 0, fractions, 1))).sum(axis=1)
    return float(totals @ entropies / totals.sum() / np.log(2 * (len(counts) - 1)))


def relevance_recall(confusion: ArrayLike, *, relevance: ArrayLike | None = None) -> float:
    """Return the recalls' mean weighted by `relevance` (Branco et al. 2017).

    By default a class's relevance is the inverse of its true count.
    """
    return _average_by_relevance(recalls(confusion), confusion, relevance)


def relevance_precision(confusion: ArrayLike, *, relevance: ArrayLike | None = None) -> float:
    """Return the precisions' mean weighted by `relevance`."""
    return _average_by_relevance(precisions(confusion), confusion, relevance)


def relevance_f1(confusion: ArrayLike, *, relevance: ArrayLike | None = None) -> float:
    """Return the harmonic mean of `relevance_recall` and `relevance_precision`."""
    recall = relevance_recall(confusion, relevance=relevance)
    precision = relevance_precision(confusion, relevance=relevance)
    return 2 * recall * precision / (recall + precision) if recall + precision else 0.0


def relevance_cba(confusion: ArrayLike, *, relevance: ArrayLike | None = None) -> float:
    """Return the class-balanced accuracy weighted by `relevance`."""
    return _average_by_relevance(_compute_min_rates(confusion), confusion, relevance)


def binary_auc(positive: ArrayLike, scores: ArrayLike) -> float:
    """Return the area under the ROC curve of `scores` for the boolean labels `positive`."""
    positive, scores = np.asarray(positive, bool), np.asarray(scores)
    negatives, positives = np.sort(scores[~positive]), scores[positive]
    rank_sum = sum(np.searchsorted(negatives, positives, side).sum() for side in ("left", "right"))
    return float(_divide_or_nan(rank_sum / 2, len(negatives) * len(positives)))


def auc(true: Labels, probabilities: ArrayLike, classes: Labels) -> float:
    """Return Hand and Till's mean AUC over ordered class pairs. See `classification_scores`."""
    codes, probabilities = _encode_labels(true, classes), np.asarray(probabilities)
    if probabilities.shape != (len(codes), len(classes)):
        raise ValueError(
            f"probabilities must have the shape {len(codes), len(classes)}, "
            f"got {probabilities.shape}"
        )
    class_rows = {code: np.flatnonzero(codes == code) for code in np.unique(codes)}
    areas = []
    for code, rows in class_rows.items():
        for other_code in class_rows.keys() - {code}:
            pair_rows = np.concatenate([rows, class_rows[other_code]])
            areas.append(binary_auc(codes[pair_rows] == code, probabilities[pair_rows, code]))
    return float(np.mean(areas)) if areas else np.nan


CONFUSION_SCORES = {
    "accuracy": accuracy,
    "balanced_accuracy": balanced_accuracy,
    "g_mean": g_mean,
    "macro_f1": macro_f1,
    "micro_f1": micro_f1,
    "kappa": kappa,
    "mcc": mcc,
    "cba": class_balanced_accuracy,
    "iam": imbalance_accuracy,
    "confusion_entropy": confusion_entropy,
    "relevance_recall": relevance_recall,
    "relevance_precision": relevance_precision,
    "relevance_f1": relevance_f1,
    "relevance_cba": relevance_cba,
}


def classification_scores(
    true: Labels, predicted: Labels, probabilities: ArrayLike, classes: Labels
) -> dict[str, float]:
    """Compute every score.

    Parameters
    ----------
    true, predicted : sequence
        The labels of each row.
    probabilities : array_like, shape (row_count, class_count)
    classes : sequence
        All labels, in the order of the columns of `probabilities`.

    Returns
    -------
    dict of str to float
        The keys of `CONFUSION_SCORES`, and "auc". Higher is better, except for
        "confusion_entropy".
    """
    confusion = confusion_matrix(true, predicted, classes)
    scores = {name: score(confusion) for name, score in CONFUSION_SCORES.items()}
    return scores | {"auc": auc(true, probabilities, classes)}


def _encode_labels(labels: Labels, classes: Labels) -> np.ndarray:
    indices = {name: index for index, name in enumerate(classes)}
    try:
        return np.array([indices[label] for label in np.asarray(labels).tolist()], int)
    except KeyError as error:
        raise ValueError(f"the label {error} is not in classes") from None


def _get_marginals(confusion: ArrayLike) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the diagonal, the row sums and the column sums."""
    counts = np.asarray(confusion, float)
    if counts.ndim != 2 or counts.shape[0] != counts.shape[1]:
        raise ValueError(f"confusion must be a square matrix, got the shape {counts.shape}")
    return counts.diagonal(), counts.sum(axis=1), counts.sum(axis=0)


def _divide_or_nan(numerator: Any, denominator: Any) -> np.ndarray:
    return np.divide(numerator, np.where(denominator > 0, denominator, np.nan))


def _compute_min_rates(confusion: ArrayLike) -> np.ndarray:
    correct, true, predicted = _get_marginals(confusion)
    return _divide_or_nan(correct, np.maximum(true, predicted))


def _average_classes(values: np.ndarray, confusion: ArrayLike) -> float:
    return _average_by_relevance(values, confusion, np.ones(len(values)))


def _average_by_relevance(
    values: np.ndarray, confusion: ArrayLike, relevance: ArrayLike | None
) -> float:
    true = _get_marginals(confusion)[1]
    weights = _divide_or_nan(1, true) if relevance is None else np.asarray(relevance, float)
    weights, values = weights[true > 0], values[true > 0]
    return float(_divide_or_nan((weights * values).sum(), weights.sum()))
