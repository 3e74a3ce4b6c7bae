"""An ensemble of extreme learning machines that classifies pixels, and its input features."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import cv2
import numpy as np

FEATURES = 8
_COLOUR_NOISE = 0.006
_ROUGHNESS_NOISE = 0.01
_GAIN = 0.35
_RIDGE = 0.002


@dataclass(frozen=True)
class ELMEnsemble:
    """`machines` ELMs of `nodes` hidden nodes, which divide `samples` training pixels.

    The random weights and samples depend only on these values, never on the image or position.
    """

    machines: int = 3
    nodes: int = 20
    samples: int = 1500

    def compute_hidden(self, features: np.ndarray) -> np.ndarray:
        """Return (machine, pixel, node) activations for float32 features whose last column is 1."""
        activations = features @ _make_input_weights(self, features.shape[-1])
        # Equivalent to a sigmoid: the output weights absorb the scale and offset.
        return np.tanh(activations, out=activations)

    def sample_indices(self, groups: Sequence[np.ndarray]) -> np.ndarray:
        """Sample (machine, sample) indices with replacement, equally many from each group."""
        fractions = zip(groups, _sample_fractions(self, len(groups)), strict=True)
        return np.hstack(
            [group[(fraction * len(group)).astype(np.intp)] for group, fraction in fractions]
        )

    def solve_weights(
        self, hidden: np.ndarray, sample_indices: np.ndarray, targets: np.ndarray
    ) -> np.ndarray:
        """Return (machine, node, output) weights, by ridge regression on each ELM's samples."""
        rows = sample_indices + hidden.shape[1] * np.arange(self.machines)[:, None]
        sampled = hidden.reshape(-1, self.nodes).take(rows, axis=0)
        transposed = sampled.transpose(0, 2, 1)
        gram = transposed @ sampled
        gram.reshape(self.machines, -1)[:, :: self.nodes + 1] += _RIDGE * sample_indices.shape[1]
        return np.linalg.solve(gram, transposed @ targets)

    def average_outputs(self, hidden: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Return (pixel, output) scores: the mean of the ELMs' outputs, clipped to [-1, 1]."""
        return (hidden @ weights).clip(-1, 1).sum(axis=0) / self.machines

    def fit_predict(
        self, hidden: np.ndarray, positive: np.ndarray, *negatives: np.ndarray
    ) -> np.ndarray:
        """Fit on groups of pixel indices, and score every pixel from -1 to 1 (`positive`).

        Each group of `negatives` gets the same number of samples. If either class is empty, all
        scores are 0.
        """
        nonempty = [group for group in negatives if len(group)]
        if not len(positive) or not nonempty:
            return np.zeros(hidden.shape[1], np.float32)
        sample_indices = self.sample_indices([positive] * len(nonempty) + nonempty)
        targets = np.repeat(np.array([[1], [-1]], np.float32), sample_indices.shape[1] // 2, axis=0)
        return self.average_outputs(hidden, self.solve_weights(hidden, sample_indices, targets))[
            :, 0
        ]


# RandomState's streams are frozen, so stored output weights stay valid after a NumPy upgrade.
@functools.lru_cache(16)
def _make_input_weights(ensemble: ELMEnsemble, inputs: int) -> np.ndarray:
    weights = np.random.RandomState(0).normal(size=(ensemble.machines, inputs, ensemble.nodes))
    weights[:, :-1] *= _GAIN
    weights[:, :-1, 0], weights[:, -1, 0] = 0, 3  # a constant node, as the output's bias
    return weights.astype(np.float32)


@functools.lru_cache(16)
def _sample_fractions(ensemble: ELMEnsemble, groups: int) -> np.ndarray:
    count = max(ensemble.samples // (ensemble.machines * groups), 1)
    return np.random.RandomState(1).random_sample((groups, ensemble.machines, count))


def compute_pixel_features(densities: np.ndarray) -> np.ndarray:
    """Return float32 rows: colour, local mean colour, roughness and 1. Edges are replicated."""
    # The square root expands the range of pale colours, which are the hardest to classify.
    colour = np.sqrt(np.maximum(densities + 0.06, 0.01))
    mean = cv2.blur(colour, (3, 3), borderType=cv2.BORDER_REPLICATE)
    detail = np.abs(colour[..., 1] - mean[..., 1])
    roughness = np.sqrt(cv2.blur(detail, (5, 5), borderType=cv2.BORDER_REPLICATE) + 1e-4)
    return cv2.merge([colour, mean, roughness, np.ones_like(roughness)]).reshape(-1, FEATURES)


def fit_whitening(rows: np.ndarray) -> np.ndarray:
    """Return the matrix that centres and whitens `rows`, which amplifies small colour changes."""
    moments = rows.T.astype(float) @ rows / len(rows)
    centre = moments[-1]
    covariance = moments - np.outer(centre, centre)
    variances, axes = np.linalg.eigh(covariance[:3, :3])
    matrix = np.eye(FEATURES, dtype=np.float32)
    matrix[:3, :3] = matrix[3:6, 3:6] = axes / np.sqrt(np.abs(variances) + _COLOUR_NOISE**2)
    matrix[6, 6] = 1 / (np.sqrt(abs(covariance[6, 6])) + _ROUGHNESS_NOISE)
    matrix[-1, :-1] = -centre[:-1] @ matrix[:-1, :-1]
    return matrix
