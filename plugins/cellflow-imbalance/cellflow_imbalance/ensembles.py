"""Tree ensembles in which each tree is fitted on a class-balanced sample."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from scipy.special import softmax
from sklearn.tree import DecisionTreeClassifier

from cellflow.stages import stored_as
from cellflow_imbalance.base import CALIBRATION_ROWS_PER_CLASS, Dataset, fit_inverse_temperature
from cellflow_imbalance.learners import EnsembleClassifier, Forest
from cellflow_imbalance.trees import TreeEnsemble

BOOSTED_TREE_DEPTH = 3
ROUNDS_PER_SAMPLE = 10
RUSBOOST_LEARNING_RATE = 0.1
type WeightedTree = tuple[DecisionTreeClassifier, float]


def _draw_balanced_sample(data: Dataset, rng: np.random.Generator, *, replace: bool) -> np.ndarray:
    """Return each row's multiplicity when every class is sampled at the smallest class's size."""
    by_class = (np.flatnonzero(data.codes == code) for code in range(len(data.class_counts)))
    rows = [rng.choice(class_rows, data.class_counts.min(), replace) for class_rows in by_class]
    return np.bincount(np.concatenate(rows), minlength=len(data.X))


@stored_as("balanced-forest")
class BalancedForest(Forest):
    """A random forest in which each of the `trees` is fitted on a class-balanced bootstrap."""

    def _draw_bootstrap(self, data: Dataset, rng: np.random.Generator) -> np.ndarray:
        return _draw_balanced_sample(data, rng, replace=True)


@stored_as("balanced-bagging")
class BalancedBagging(Forest):
    """Bagging of `trees`, each fitted on all columns of an undersampled table."""

    max_features = None

    def _draw_bootstrap(self, data: Dataset, rng: np.random.Generator) -> np.ndarray:
        is_minority = data.codes == data.class_counts.argmin()
        return np.where(is_minority, 1, _draw_balanced_sample(data, rng, replace=True))


@stored_as("imbalance/adaboost", "inverse_temperature")
class _AdaBoost(EnsembleClassifier):
    def _fit(self, data: Dataset) -> None:
        trees = self._fit_trees(data, np.random.default_rng(data.seed))
        identity = np.eye(len(self.classes_))
        values = [alpha * identity[tree.tree_.value[:, 0].argmax(axis=1)] for tree, alpha in trees]
        self.trees_ = TreeEnsemble.from_sklearn([tree for tree, _ in trees], values)
        sample = data.limit_class_size(CALIBRATION_ROWS_PER_CLASS)
        self.inverse_temperature_ = fit_inverse_temperature(self.trees_(sample.X), sample.codes)

    def _fit_trees(self, data: Dataset, rng: np.random.Generator) -> list[WeightedTree]:
        raise NotImplementedError

    def _predict_block(self, scaled: np.ndarray) -> np.ndarray:
        return softmax(self.inverse_temperature_ * self.trees_(scaled), axis=1)


@stored_as("easy-ensemble")
class EasyEnsemble(_AdaBoost):
    """Ten rounds of AdaBoost on each of several undersampled tables, with `trees` in total."""

    def _fit_trees(self, data: Dataset, rng: np.random.Generator) -> list[WeightedTree]:
        sample_count, trees = max(1, self.trees // ROUNDS_PER_SAMPLE), []
        for _ in range(sample_count):
            sample = data.select_rows(_draw_balanced_sample(data, rng, replace=False) > 0)
            trees += _run_samme(sample, ROUNDS_PER_SAMPLE, 1.0, lambda: 1, rng)
        return [(tree, alpha / sample_count) for tree, alpha in trees]


@stored_as("rusboost")
class RusBoost(_AdaBoost):
    """AdaBoost with random undersampling before each of up to `trees` rounds."""

    def _fit_trees(self, data: Dataset, rng: np.random.Generator) -> list[WeightedTree]:
        draw_sample = partial(_draw_balanced_sample, data, rng, replace=False)
        return _run_samme(data, self.trees, RUSBOOST_LEARNING_RATE, draw_sample, rng)


def _run_samme(
    data: Dataset,
    rounds: int,
    learning_rate: float,
    draw_sample: Callable[[], Any],
    rng: np.random.Generator,
) -> list[WeightedTree]:
    """Run SAMME (Zhu, Zou, Rosset and Hastie 2009), and return trees whose weights sum to 1.

    Each round is fitted with the multiplicities from `draw_sample`, and evaluated on all rows. A
    round no better than chance is skipped, where imbalanced-learn's would stop or raise.
    """
    weights = np.full(len(data.X), 1 / len(data.X))
    trees: list[WeightedTree] = []
    for seed in rng.integers(2**31, size=rounds):
        tree = DecisionTreeClassifier(max_depth=BOOSTED_TREE_DEPTH, random_state=seed)
        is_error = (
            tree.fit(data.X, data.codes, weights * draw_sample()).predict(data.X) != data.codes
        )
        error = np.clip(weights[is_error].sum(), 1e-9, 1 - 1e-9)
        alpha = learning_rate * np.log((1 - error) / error * (len(data.class_counts) - 1))
        if alpha > 0 or not trees:
            trees.append((tree, max(alpha, 1e-6)))
        if not is_error.any():
            break
        weights = np.maximum(weights * np.exp(max(alpha, 0) * is_error), 1e-30)
        weights /= weights.sum()
    total = sum(alpha for _, alpha in trees)
    return [(tree, alpha / total) for tree, alpha in trees]
