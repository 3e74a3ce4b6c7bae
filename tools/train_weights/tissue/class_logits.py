"""Fit the linear map from a nucleus's pooled features to its class logits."""

import numpy as np
from networks import CLASSES
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler
from sources import compute_row_weights

TYPING_WEIGHTS = {
    "consep/train": 1,
    "puma/train": 1,
    "brca_m2c": 1.5,
    "monusac/train": 0.3,
    "ki67": 0.8,
}
UNLABELLED, NOT_TUMOUR = -2, -1
"""NOT_TUMOUR is the label of an unmarked nucleus in a dataset that marks only tumour cells."""
LIKELIHOODS = np.vstack([np.eye(len(CLASSES)), [0.05, 1, 1]])
"""A row for each label; the last is that of NOT_TUMOUR."""
ITERATION_COUNT = 3


def fit_class_logits(features: np.ndarray, labels: np.ndarray, datasets: np.ndarray) -> np.ndarray:
    """Return the affine map (feature + 1, class) of a multinomial logistic regression.

    Expectation-maximization distributes each NOT_TUMOUR nucleus over the classes. Without those
    nuclei, the regression learns that every cell of an immunostain is epithelial.
    """
    features, labels, datasets = (x[labels != UNLABELLED] for x in (features, labels, datasets))
    scaler = StandardScaler().fit(features)
    scaled = scaler.transform(features).astype(float)
    regression = LogisticRegression(C=0.02, solver="newton-cholesky")
    row_weights = compute_row_weights(datasets, TYPING_WEIGHTS)
    posteriors = LIKELIHOODS[labels] * (labels != NOT_TUMOUR)[:, None]
    for _ in range(ITERATION_COUNT):
        rows, classes = np.nonzero(posteriors)
        regression.fit(scaled[rows], classes, row_weights[rows] * posteriors[rows, classes])
        posteriors = LIKELIHOODS[labels] * softmax(regression.decision_function(scaled), axis=1)
        posteriors /= posteriors.sum(axis=1, keepdims=True)
    coefficients = regression.coef_ / scaler.scale_
    return np.vstack([coefficients.T, regression.intercept_ - coefficients @ scaler.mean_])
