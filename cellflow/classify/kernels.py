"""Kernel functions, and decision functions that are weighted sums of kernel values."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from cellflow.classify.base import multiply_stably
from cellflow.stages import stored_as

GAMMAS = tuple(3.0 ** np.arange(-4, 3))
GRAM_BLOCK_ROWS = 128


@stored_as("core/kernel", "gamma", "linear", "quadratic")
@dataclass(frozen=True)
class Kernel:
    """A convex combination of Gaussian, linear and quadratic kernels.

    `gamma` multiplies the mean squared difference, so it does not depend on the column count.
    """

    gamma: float
    linear: float = 0.0
    quadratic: float = 0.0

    @property
    def is_gaussian(self) -> bool:
        return self.linear == self.quadratic == 0

    def __call__(self, values: np.ndarray, rows: np.ndarray, other_norms: np.ndarray) -> np.ndarray:
        """Convert `values`, the dot products of `rows` with other rows, to kernels in place."""
        column_count = rows.shape[1]
        polynomial = None if self.is_gaussian else self._compute_polynomial(values / column_count)
        values -= other_norms / 2
        values -= compute_squared_norms(rows)[:, None] / 2
        values *= float(2 * self.gamma / column_count)
        # The lower bound avoids subnormal numbers, which are slow to multiply.
        np.exp(values.clip(-50, 0, out=values), out=values)
        if polynomial is not None:
            values *= 1 - self.linear - self.quadratic
            values += polynomial
        return values

    def compute_gram(self, rows: np.ndarray) -> np.ndarray:
        """Return the float64 Gram matrix of `rows`."""
        gram = np.empty((len(rows), len(rows)))
        for block, values in self.iterate_gram_blocks(rows):
            gram[block] = values
        return gram

    def iterate_gram_blocks(self, rows: np.ndarray) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield the rows of the Gram matrix in blocks that fit the CPU cache."""
        norms = compute_squared_norms(rows)
        for start in range(0, len(rows), GRAM_BLOCK_ROWS):
            block = slice(start, start + GRAM_BLOCK_ROWS)
            yield block, self(rows[block] @ rows.T, rows[block], norms)

    def _compute_polynomial(self, products: np.ndarray) -> np.ndarray:
        return self.linear * products + self.quadratic * ((1 + products) / 2) ** 2


@stored_as("core/kernel-expansion", "kernel", "support", "norms", "coefficients", "intercepts")
@dataclass(frozen=True)
class KernelExpansion:
    """The function `kernel(x, support) @ coefficients + intercepts`."""

    kernel: Kernel
    support: np.ndarray
    norms: np.ndarray
    coefficients: np.ndarray
    intercepts: np.ndarray

    @classmethod
    def from_rows(
        cls, kernel: Kernel, rows: np.ndarray, coefficients: np.ndarray, intercepts: np.ndarray
    ) -> Self:
        """Build an expansion from the rows that have a non-zero coefficient."""
        is_support = coefficients.any(axis=1)
        support, coefficients = rows[is_support], coefficients[is_support].astype(np.float32)
        return cls(kernel, support, compute_squared_norms(support), coefficients, intercepts)

    def __call__(self, scaled: np.ndarray) -> np.ndarray:
        kernels = self.kernel(multiply_stably(scaled, self.support.T), scaled, self.norms)
        return multiply_stably(kernels, self.coefficients) + self.intercepts


def compute_squared_norms(rows: np.ndarray) -> np.ndarray:
    """Return the squared Euclidean norm of each row, as float32."""
    return np.square(rows, dtype=float).sum(axis=1).astype(np.float32)
