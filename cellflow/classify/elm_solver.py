"""An ELM's random hidden layer, and the ridge regression for its output weights.

H is the matrix of hidden activations, W the diagonal matrix of row weights, and T the ±1 targets.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np
from joblib import Parallel, delayed
from scipy.linalg import lapack

from cellflow.classify.base import TrainingData
from cellflow.classify.scaling import Scaler
from cellflow.stages import stored_as

MIN_GAIN, MAX_GAIN = 0.4, 1.5
# With inputs and weights quantised to these steps, float32 sums are exact up to 128, far into the
# saturation of tanh. The activations then do not depend on the summation order that BLAS chooses.
INPUT_STEP, WEIGHT_STEP = 2.0**-8, 2.0**-9
PARTITION_BYTES = 32 << 20
MIN_PARTITION_ROWS, MAX_PARTITION_ROWS = 2000, 100_000
GRAM_BLOCK_ROWS = 2048
# Up to this ratio a training fold has fewer rows than nodes, so the dual system is the smaller.
DUAL_MAX_ROWS_PER_NODE = 1.25
INTERCEPT_PENALTY = 1e-3


@stored_as("core/hidden-layer", "weights", "biases")
@dataclass(frozen=True)
class HiddenLayer:
    """Random tanh nodes. The first is constant, and provides the intercept."""

    weights: np.ndarray
    biases: np.ndarray

    @classmethod
    def draw_random(cls, feature_count: int, node_count: int, rng: np.random.Generator) -> Self:
        """Draw nodes of varied gain and fan-in, so that neither is a hyperparameter."""
        fan_in = np.rint(float(feature_count) ** rng.random(node_count))
        is_connected = rng.permuted(np.arange(feature_count)[:, None] < fan_in, axis=0)
        weights = rng.standard_normal((feature_count, node_count)) * is_connected
        gains = np.exp(rng.uniform(np.log(MIN_GAIN), np.log(MAX_GAIN), node_count))
        weights *= gains / np.linalg.norm(weights, axis=0)
        biases = gains * rng.standard_normal(node_count)
        weights[:, 0], biases[0] = 0, 20
        return cls(_quantise(weights, WEIGHT_STEP).astype(np.float32), biases.astype(np.float32))

    def __call__(self, scaled: np.ndarray) -> np.ndarray:
        activations = _quantise(scaled, INPUT_STEP) @ self.weights
        activations += self.biases
        return np.tanh(activations, out=activations)


def _quantise(values: np.ndarray, step: float) -> np.ndarray:
    return np.rint(values / step) * step


@dataclass(frozen=True)
class PrimalSystem:
    """HᵀWH by fold (and optionally by class), and the weighted row sums of H by fold and class."""

    grams: np.ndarray
    row_sums: np.ndarray

    def solve(
        self, ridge: float, fractions: np.ndarray | None = None, *, test_fold: int | None = None
    ) -> np.ndarray:
        """Return the output weights (ridge I + HᵀWH)⁻¹HᵀWT, with W normalised to sum to 1.

        `fractions` is each class's fraction of W, and needs Gram matrices by class. The rows of
        `test_fold` are left out.
        """
        fold_count, class_count, node_count = self.row_sums.shape
        is_training = np.arange(fold_count) != test_fold
        row_sums = self.row_sums[is_training].sum(axis=0)
        factors = _compute_class_factors(row_sums[:, 0], fractions)
        by_gram = factors if fractions is not None else np.full(self.grams.shape[1], factors.max())
        mixture = np.outer(is_training, by_gram).astype(np.float32).ravel()
        gram = (mixture @ self.grams.reshape(len(mixture), -1)).reshape(node_count, node_count)
        targets = (row_sums.T * factors) @ (2 * np.eye(class_count) - 1)
        penalties = ridge * np.r_[INTERCEPT_PENALTY, np.ones(node_count - 1)]
        return _solve_ridge(gram, targets, penalties).astype(np.float32)


@dataclass(frozen=True)
class DualSystem:
    """H and HHᵀ, for few rows. The intercept column of `hidden` is divided by its penalty."""

    data: TrainingData
    folds: np.ndarray
    hidden: np.ndarray
    gram: np.ndarray

    def solve(
        self, ridge: float, fractions: np.ndarray | None = None, *, test_fold: int | None = None
    ) -> np.ndarray:
        """Return the same weights as `PrimalSystem.solve`, as Hᵀ(ridge W⁻¹ + HHᵀ)⁻¹T."""
        rows, class_count = np.flatnonzero(self.folds != test_fold), self.data.class_count
        codes, weights = self.data.codes[rows], self.data.weights[rows]
        factors = _compute_class_factors(np.bincount(codes, weights, class_count), fractions)
        gram, targets = self.gram[rows].take(rows, axis=1), 2 * np.eye(class_count)[codes] - 1
        coefficients = np.zeros((len(self.folds), class_count))
        coefficients[rows] = _solve_ridge(gram, targets, ridge / (weights * factors[codes]))
        return (self.hidden.T @ coefficients).astype(np.float32)


type RidgeSystem = PrimalSystem | DualSystem


def build_ridge_system(
    data: TrainingData, folds: np.ndarray, scaler: Scaler, layer: HiddenLayer, *, by_class: bool
) -> RidgeSystem:
    """Build the smaller of the two systems. Solving with class fractions needs `by_class`.

    The primal system is accumulated one partition at a time, so X may be larger than memory.
    """
    X = data.X
    if len(X) <= DUAL_MAX_ROWS_PER_NODE * len(layer.biases):
        hidden = layer(scaler.transform(X)).astype(float)
        hidden[:, 0] = INTERCEPT_PENALTY**-0.5
        gram = hidden @ hidden.T
        hidden[:, 0] = 1 / INTERCEPT_PENALTY
        return DualSystem(data, folds, hidden, gram)
    shape = int(folds.max()) + 1, data.class_count if by_class else 1
    size = min(MAX_PARTITION_ROWS, max(MIN_PARTITION_ROWS, PARTITION_BYTES // (4 * X.shape[1])))
    arrays = X, data.codes, data.weights, folds
    partial_sums = Parallel(return_as="generator")(
        delayed(_accumulate_partition)(
            *(array[start : start + size] for array in arrays),
            *(scaler, layer, shape, data.class_count),
        )
        for start in range(0, len(X), size)
    )
    grams, row_sums = (np.require(array, requirements="W") for array in next(partial_sums))
    for partial_grams, partial_row_sums in partial_sums:
        grams += partial_grams
        row_sums += partial_row_sums
    return PrimalSystem(grams, row_sums)


def _accumulate_partition(
    X: np.ndarray,
    codes: np.ndarray,
    weights: np.ndarray,
    folds: np.ndarray,
    scaler: Scaler,
    layer: HiddenLayer,
    shape: tuple[int, int],
    class_count: int,
) -> tuple[np.ndarray, np.ndarray]:
    node_count = len(layer.biases)
    grams = np.zeros((*shape, node_count, node_count), np.float32)
    row_sums = np.zeros((shape[0], class_count, node_count))
    for fold, gram_index in np.ndindex(shape):
        members = np.flatnonzero((folds == fold) & (codes % shape[1] == gram_index))
        for start in range(0, len(members), GRAM_BLOCK_ROWS):
            rows = members[start : start + GRAM_BLOCK_ROWS]
            hidden = layer(scaler.transform(X[rows]))
            class_weights = (codes[rows] == np.arange(class_count)[:, None]) * weights[rows]
            row_sums[fold] += class_weights @ hidden
            hidden *= np.sqrt(weights[rows], dtype=np.float32)[:, None]
            # NumPy dispatches the product of an array and its own transpose to BLAS syrk.
            grams[fold, gram_index] += hidden.T @ hidden
    return grams, row_sums


def _compute_class_factors(totals: np.ndarray, fractions: np.ndarray | None) -> np.ndarray:
    """Return the factors that scale the classes' total weights to `fractions`, or to a sum of 1."""
    factors = 1 / totals.sum() if fractions is None else fractions / np.maximum(totals, 1e-12)
    return factors * (totals > 0)


def _solve_ridge(gram: np.ndarray, targets: np.ndarray, penalties: np.ndarray) -> np.ndarray:
    """Return `(gram + diag(penalties))⁻¹ targets` by Cholesky decomposition."""
    while True:
        system = gram.astype(float)
        system.flat[:: len(gram) + 1] += penalties
        _, solution, failed = lapack.dposv(system.T, targets, overwrite_a=True)
        if not failed:
            return solution
        # The ridge was smaller than the rounding error of the Gram matrix.
        penalties = 10 * penalties
