"""Calibrate probabilities and decisions on held-out scores."""

import numpy as np
from scipy.optimize import minimize, minimize_scalar
from scipy.special import expit

INVERSE_TEMPERATURE_RANGE = 0.05, 200.0
# A class can be predicted only where its probability is at least the maximum divided by this.
MAX_DECISION_WEIGHT = 4.0
DECISION_WEIGHT_STEP = 1.03


def softmax(scores: np.ndarray) -> np.ndarray:
    """Return float64 rows that sum to 1."""
    exponentials = np.exp(scores - scores.max(axis=1, keepdims=True), dtype=float)
    return exponentials / exponentials.sum(axis=1, keepdims=True)


def compute_log_probabilities(probabilities: np.ndarray) -> np.ndarray:
    """Return finite scores whose softmax is `probabilities`."""
    return np.log(np.maximum(probabilities, 1e-12))


def fit_inverse_temperature(
    scores: np.ndarray, codes: np.ndarray, weights: np.ndarray
) -> tuple[float, float]:
    """Return the minimum log loss of `softmax(factor * scores)`, and that factor.

    One factor for all classes changes no decision. Label smoothing, as in Platt's method, keeps it
    finite on a few separable rows.
    """
    scores = (scores - scores.max(axis=1, keepdims=True)).T.astype(float, order="C")
    smoothing = 1 / (len(codes) + 2)
    weights = weights / weights.sum()
    true_scores = scores[codes, np.arange(len(codes))]
    target_score = weights @ ((1 - smoothing) * true_scores + smoothing * scores.mean(axis=0))

    def compute_loss(log_factor: float) -> float:
        factor = np.exp(log_factor)
        return weights @ np.log(np.exp(factor * scores).sum(axis=0)) - factor * target_score

    bounds = np.log(INVERSE_TEMPERATURE_RANGE)
    result = minimize_scalar(compute_loss, bounds=bounds, options={"xatol": 0.01})
    return float(result.fun), float(np.exp(result.x))


def fit_platt(
    decisions: np.ndarray, positive: np.ndarray, weights: np.ndarray, prior_slope: float
) -> np.ndarray:
    """Return the slope and offset of the sigmoid that gives the probability of `positive`.

    A Gaussian prior centred on (`prior_slope`, 0) dominates when there are few rows.
    """
    inputs = np.column_stack([decisions, np.ones(len(decisions))])
    smoothing = 1 / (len(decisions) + 2)
    targets = np.where(positive, 1 - smoothing, smoothing)
    weights = weights / max(weights.mean(), 1e-300)
    prior_mean = np.array([prior_slope, 0.0])
    prior_precision = np.array([4 / max(prior_slope, 1) ** 2, 1.0])

    def compute_loss(coefficients: np.ndarray) -> tuple[float, np.ndarray]:
        logits, deviations = inputs @ coefficients, coefficients - prior_mean
        loss = weights @ (np.logaddexp(0, logits) - targets * logits)
        gradient = inputs.T @ (weights * (expit(logits) - targets))
        return loss + prior_precision @ deviations**2 / 2, gradient + prior_precision * deviations

    return minimize(compute_loss, prior_mean, jac=True, method="L-BFGS-B").x


def fit_class_prior(scores: np.ndarray, codes: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the prior for which `softmax(scores + log(prior))` has the observed class frequencies.

    For calibrated scores of a class-balanced model it equals those frequencies, and a weak L2
    penalty keeps it near them when the classes are separable.
    """
    counts = np.bincount(codes, weights)
    log_counts, true_scores = np.log(counts), weights @ scores[np.arange(len(codes)), codes]
    precision = counts / np.bincount(codes)

    def compute_loss(bias: np.ndarray) -> tuple[float, np.ndarray]:
        logits, deviations = scores + bias, bias - log_counts
        loss = weights @ np.logaddexp.reduce(logits, axis=1) - true_scores - counts @ bias
        gradient = weights @ softmax(logits) - counts
        return loss + precision @ deviations**2 / 2, gradient + precision * deviations

    return softmax(minimize(compute_loss, log_counts, jac=True, method="L-BFGS-B").x[None])[0]


def fit_decision_weights(
    probabilities: np.ndarray, codes: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Return class weights for which `argmax(probabilities * weights)` has the observed counts.

    The plain argmax undercounts a rare class that overlaps a frequent one. A class keeps the weight
    1 unless its deficit exceeds the sampling error of its count.
    """
    expected = np.bincount(codes, weights)
    tolerance = expected / np.sqrt(np.bincount(codes))
    decision_weights = np.ones(len(expected))
    while True:
        decisions = (probabilities * decision_weights).argmax(axis=1)
        deficit = expected - np.bincount(decisions, weights, len(expected))
        is_undercounted = deficit > np.where(decision_weights > 1, 1e-9, tolerance)
        raised = decision_weights * DECISION_WEIGHT_STEP**is_undercounted
        raised = raised.clip(max=MAX_DECISION_WEIGHT)
        if (raised == decision_weights).all():
            return decision_weights
        decision_weights = raised
