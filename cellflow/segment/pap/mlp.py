"""Inference for the small MLPs in weights.json, which tools/train_weights/fit_rgvf.py writes."""

import functools
import json
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

WEIGHTS_PATH = Path(__file__).with_name("weights.json")

type Features = Mapping[str, ArrayLike]
"""An MLP's inputs by name. Each broadcasts to the shape of the first."""


@dataclass(frozen=True)
class MLP:
    """ReLU layers and one logistic output. The last column of a layer is its bias."""

    features: list[str]
    layers: list[np.ndarray]

    def __call__(self, features: Features) -> np.ndarray:
        values = stack_features({name: features[name] for name in self.features})
        for layer in self.layers:
            activations = layer[:, :-1] @ values
            activations += layer[:, -1:]
            values = np.maximum(activations, 0, out=activations) if len(layer) > 1 else activations
        return (0.5 + 0.5 * np.tanh(0.5 * values)).reshape(np.shape(features[self.features[0]]))


def stack_features(features: Features) -> np.ndarray:
    """Stack features as float32 (feature, sample), or (cell, feature, sample) if they are 3-D.

    Each cell then gets its own matrix product, so its rounding does not depend on the batch.
    """
    shape = np.shape(next(iter(features.values())))
    batch_shape, sample_shape = (shape[:1], shape[1:]) if len(shape) == 3 else ((), shape)
    rows = np.empty((len(features), *shape), np.float32)
    for index, values in enumerate(features.values()):
        rows[index] = values
    return np.moveaxis(rows.reshape(len(features), *batch_shape, math.prod(sample_shape)), 0, -2)


@functools.cache
def load_mlp(name: str) -> MLP:
    stored = json.loads(WEIGHTS_PATH.read_text(encoding="utf-8"))[name]
    return MLP(stored["features"], [np.array(layer, np.float32) for layer in stored["layers"]])


def soft_clip(values: np.ndarray) -> np.ndarray:
    """Map values smoothly into (-3, 3), with slope 1 at zero."""
    return values / (1 + np.abs(values) * np.float32(1 / 3))
