"""Cost-sensitive ELMs: class weights from a genetic algorithm, and AdaBoost on top of them."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np
from joblib import Parallel, delayed
from scipy.special import stdtr
from sklearn.utils._param_validation import StrOptions

from cellflow.classify.base import BLOCK_ROWS, TrainingData, make_integer_range
from cellflow.classify.calibration import fit_inverse_temperature, softmax
from cellflow.classify.elm import ELM, CrossValidator
from cellflow.classify.elm_solver import RidgeSystem, build_ridge_system
from cellflow.stages import stored_as

# The prior standard deviation of a class's log weight around the balanced weight.
LOG_WEIGHT_DEVIATION = 0.5
LOG_WEIGHT_PENALTY = 0.01
# The bandwidth of the recall estimate, as a multiple of Scott's rule.
BANDWIDTH_FACTOR = 2.0
# The pseudo-count with which the pooled margin variance enters each class's variance.
POOLED_ROW_COUNT = 3
# Weights barely move a boundary that separates all rows, so they also shift the output bias.
BIAS_PER_LOG_WEIGHT = 0.5
CROSSOVER_EXTRAPOLATION, MUTATION_SCALE = 0.25, 0.25
ADACOST_VARIANTS = "C1", "C2", "C3"
# Keeps the weight of an error-free boosting round finite.
MIN_ERROR = 1e-6


@stored_as("cs-elm", "class_weights")
@dataclass(kw_only=True, eq=False, repr=False)
class CostSensitiveELM(ELM):
    """An ELM whose class weights maximise the cross-validated G-mean.

    HᵀH is accumulated by class and fold, so a candidate costs one solve per fold at any row count.

    Parameters
    ----------
    population, generations : int
        The genetic algorithm evaluates `population` candidates in each of `generations`.
    hidden, C, random_state
        As in `elm`.

    Attributes
    ----------
    class_weights_ : ndarray
        The weight of one row of each class.
    """

    max_classes = 50
    _parameter_constraints: ClassVar[dict[str, Any]] = {
        **ELM._parameter_constraints,
        "population": [make_integer_range(2, 1000)],
        "generations": [make_integer_range(1, 1000)],
    }

    population: int = 10
    generations: int = 5

    def _fit(self, data: TrainingData) -> None:
        validator, ridge, fractions = self._search_class_weights(data)
        sample, scores = validator.sample, _predict_with_bias(validator, ridge, fractions)
        _, factor = fit_inverse_temperature(scores, sample.codes, sample.weights)
        self.output_weights_ = factor * _solve_with_bias(validator.system, ridge, fractions)

    def _search_class_weights(self, data: TrainingData) -> tuple[CrossValidator, float, np.ndarray]:
        """Return the validator, the ridge, and each class's fraction of the total weight."""
        validator = self._build_validator(data.balance_classes(), by_class=True)
        ridge, _ = self._select_ridge(validator, np.full(data.class_count, 1 / data.class_count))
        log_weights = run_genetic_search(
            partial(_compute_fitness, validator, ridge),
            np.full(data.class_count, LOG_WEIGHT_DEVIATION),
            population=self.population,
            generations=self.generations,
            rng=data.rng,
        )
        fractions = softmax(log_weights[None])[0]
        self.class_weights_ = fractions * len(data.codes) / np.bincount(data.codes)
        return validator, ridge, fractions


@stored_as("elm-adacx", "costs", "alphas")
@dataclass(kw_only=True, eq=False, repr=False)
class BoostedELM(CostSensitiveELM):
    """Cost-sensitive AdaBoost with `cs-elm` as the base learner.

    The rounds use one hidden layer, so their weighted sum predicts as fast as one ELM.

    Parameters
    ----------
    variant : {"C1", "C2", "C3"}
        The weight update of Sun et al. (2007).
    rounds : int
        The maximum number of boosting rounds.
    costs : dict or None
        The cost of each class, scaled to a maximum of 1. Costs compound in every round, so the
        default is the `rounds`-th root of the searched class weights.
    hidden, C, population, generations, random_state
        As in `cs-elm`.
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        **CostSensitiveELM._parameter_constraints,
        "variant": [StrOptions(set(ADACOST_VARIANTS))],
        "rounds": [make_integer_range(1, 1000)],
        "costs": [dict, None],
    }

    variant: str = "C2"
    rounds: int = 10
    costs: dict[Any, float] | None = None

    def _fit(self, data: TrainingData) -> None:
        costs = None if self.costs is None else self._parse_class_values("costs", self.costs)
        validator, ridge, fractions = self._search_class_weights(data)
        costs = self.class_weights_ ** (1 / self.rounds) if costs is None else costs
        self.costs_ = costs / costs.max()
        rounds = self._run_boosting(data, validator, ridge, fractions)
        alphas, output_weights, scores = zip(*rounds, strict=True)
        self.alphas_ = np.array(alphas) / sum(alphas)
        sample, held_out = validator.sample, np.tensordot(self.alphas_, scores, 1)
        _, factor = fit_inverse_temperature(held_out, sample.codes, sample.weights)
        combined = factor * np.tensordot(self.alphas_, output_weights, 1)
        self.output_weights_ = combined.astype(np.float32)

    def _run_boosting(
        self, data: TrainingData, validator: CrossValidator, ridge: float, fractions: np.ndarray
    ) -> list[tuple[float, np.ndarray, np.ndarray]]:
        """Return each round's weight, output weights, and held-out scores on the sample."""
        system, folds = validator.system, validator.sample.all_folds
        weights, row_costs = data.balance_classes().weights / len(data.X), self.costs_[data.codes]
        rounds: list[tuple[float, np.ndarray, np.ndarray]] = []
        while True:
            solve = partial(_solve_with_bias, system, ridge, fractions)
            by_fold = [solve(test_fold=fold) for fold in range(folds.max() + 1)]
            scores = self._predict_out_of_fold(data.X, folds, by_fold)
            is_correct = scores.argmax(axis=1) == data.codes
            alpha, weights = update_adacost_weights(self.variant, weights, row_costs, is_correct)
            if alpha > 0 or not rounds:
                rounds.append((max(alpha, 1e-6), solve(), scores[validator.sample.rows]))
            if alpha <= 0 or is_correct.all() or len(rounds) == self.rounds:
                return rounds
            system = build_ridge_system(
                data.with_weights(weights), folds, self.scaler_, self.hidden_layer_, by_class=True
            )

    def _predict_out_of_fold(
        self, X: np.ndarray, folds: np.ndarray, weights_by_fold: list[np.ndarray]
    ) -> np.ndarray:
        output_weights, blocks = np.hstack(weights_by_fold), []
        for start in range(0, len(X), BLOCK_ROWS):
            rows = slice(start, start + BLOCK_ROWS)
            scores = self.hidden_layer_(self._scale(X[rows])) @ output_weights
            scores = scores.reshape(len(scores), len(weights_by_fold), -1)
            blocks.append(scores[np.arange(len(scores)), folds[rows]])
        return np.concatenate(blocks)


def update_adacost_weights(
    variant: str, weights: np.ndarray, costs: np.ndarray | float, is_correct: np.ndarray
) -> tuple[float, np.ndarray]:
    """Run one round of cost-sensitive AdaBoost (Sun, Kamel, Wong and Wang 2007).

    Returns the learner's weight, and the next row weights, which sum to 1 as `weights` must. C1 has
    the costs inside the exponent, C2 outside it, and C3 both. Costs of 1 give AdaBoost.M1.
    """
    inner = 1.0 if variant == "C2" else costs
    outer = 1.0 if variant == "C1" else costs
    signs = np.where(is_correct, 1.0, -1.0)
    total, edge = (outer * weights).sum(), (outer * inner * signs * weights).sum()
    alpha = 0.5 * np.log(max(total + edge, MIN_ERROR) / max(total - edge, MIN_ERROR))
    updated = outer * weights * np.exp(-alpha * inner * signs)
    return float(alpha), updated / updated.sum()


def run_genetic_search(
    compute_fitness: Callable[[np.ndarray], float],
    deviations: np.ndarray,
    *,
    population: int,
    generations: int,
    rng: np.random.Generator,
) -> np.ndarray:
    """Maximise a fitness, from a normal population around zero with these standard deviations.

    It uses binary tournament selection, blend crossover, Gaussian mutation and elitist replacement.
    """
    genes, fitness = np.empty((0, len(deviations))), np.empty(0)
    children = deviations * rng.standard_normal((population, len(deviations)))
    children[0] = 0
    for _ in range(generations):
        fitness = np.r_[fitness, Parallel()(delayed(compute_fitness)(child) for child in children)]
        best = np.argsort(-fitness, kind="stable")[:population]
        genes, fitness = np.vstack([genes, children])[best], fitness[best]
        first, second = genes[rng.integers(population, size=(2, 2, population)).min(axis=0)]
        blend = rng.uniform(-CROSSOVER_EXTRAPOLATION, 1 + CROSSOVER_EXTRAPOLATION, genes.shape)
        mutation = MUTATION_SCALE * deviations * rng.standard_normal(genes.shape)
        children = first + blend * (second - first) + mutation
    return genes[0]


def _compute_bias(fractions: np.ndarray) -> np.ndarray:
    return BIAS_PER_LOG_WEIGHT * (np.log(fractions) - np.log(fractions).mean())


def _solve_with_bias(
    system: RidgeSystem, ridge: float, fractions: np.ndarray, *, test_fold: int | None = None
) -> np.ndarray:
    output_weights = system.solve(ridge, fractions, test_fold=test_fold)
    output_weights[0] += _compute_bias(fractions)
    return output_weights


def _predict_with_bias(
    validator: CrossValidator, ridge: float, fractions: np.ndarray
) -> np.ndarray:
    return validator.predict_held_out(ridge, fractions) + _compute_bias(fractions)


def _compute_fitness(validator: CrossValidator, ridge: float, log_weights: np.ndarray) -> float:
    """Return the log G-mean, minus a penalty on unbalanced weights that decays with class size."""
    codes = validator.sample.codes
    scores = _predict_with_bias(validator, ridge, softmax(log_weights[None])[0])
    penalty = np.mean(1 / np.bincount(codes)) * log_weights.var() / LOG_WEIGHT_DEVIATION**2
    return float(np.log(_estimate_recalls(scores, codes)).mean() - LOG_WEIGHT_PENALTY * penalty)


def _estimate_recalls(scores: np.ndarray, codes: np.ndarray) -> np.ndarray:
    """Estimate each class's recall from a kernel density estimate of its margins.

    With exact counts the search would overfit the few rows of a rare class. The kernel is
    Student's t, whose tails are heavier for smaller classes.
    """
    is_true = codes[:, None] == np.arange(scores.shape[1])
    margins = scores[is_true] - np.where(is_true, -np.inf, scores).max(axis=1)
    counts = is_true.sum(axis=0)
    deviations = margins - (np.bincount(codes, margins) / counts)[codes]
    squares = np.bincount(codes, deviations**2)
    pooled_squares = POOLED_ROW_COUNT * np.mean(squares / counts)
    variances = (squares + pooled_squares) / (counts - 1 + POOLED_ROW_COUNT)
    bandwidths = BANDWIDTH_FACTOR * counts**-0.2 * np.sqrt(variances) + 1e-6
    hits = stdtr(np.maximum(counts - 1, 1)[codes], margins / bandwidths[codes])
    return (np.bincount(codes, hits) / counts).clip(1e-3)
