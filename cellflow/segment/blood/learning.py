"""Supervised training of the pixel ELMs on masks or scribbles."""

from collections.abc import Iterable
from typing import Self

import cv2
import numpy as np
from pydantic import BaseModel, ConfigDict, Field, model_validator

from cellflow.errors import CellflowError
from cellflow.segment.blood.colour import (
    ROMANOWSKY,
    STAINED,
    Stain,
    compute_density,
    estimate_background,
)
from cellflow.segment.blood.elm import FEATURES, ELMEnsemble, compute_pixel_features, fit_whitening

BACKGROUND, CYTOPLASM, NUCLEUS, UNLABELLED = 0, 1, 2, 255
_ENSEMBLE = ELMEnsemble(machines=3, nodes=60, samples=3 * 5500)
_RED_CELL_PX = 20
_TOLERATED_ERROR = 0.1
_MAX_SAMPLES = 20_000
_NUCLEAR_SIGNAL = 0.4


class PixelModel(BaseModel):
    """Fitted state: the stain that detects nuclei, and the ELM weights that classify pixels."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    stain: tuple[float, float, float]
    floor: float
    trust: float = Field(ge=0, le=1)
    equaliser: tuple[float, ...]
    weights: tuple[float, ...]

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        sizes = FEATURES**2, _ENSEMBLE.machines * _ENSEMBLE.nodes * 2
        if (len(self.equaliser), len(self.weights)) != sizes:
            raise ValueError("equaliser or weights has the wrong length; train again")
        return self

    def score_pixels(self, rows: np.ndarray) -> np.ndarray:
        """Return (cell, nucleus) scores from -1 to 1 for each row of pixel features."""
        matrix = np.array(self.equaliser, np.float32).reshape(FEATURES, FEATURES)
        weights = np.array(self.weights, np.float32).reshape(_ENSEMBLE.machines, _ENSEMBLE.nodes, 2)
        return _ENSEMBLE.average_outputs(_ENSEMBLE.compute_hidden(rows @ matrix), weights)


def fit_pixel_model(examples: Iterable[tuple[np.ndarray, np.ndarray, float]]) -> PixelModel:
    """Fit a model on (uint8 RGB, class mask, red cell diameter in pixels) per image."""
    unstained, red, cytoplasm, nucleus = _sample_pixels(examples)
    background = [group for group in (unstained, red) if len(group)]
    for name, size in ("background", background), ("cytoplasm", cytoplasm), ("nucleus", nucleus):
        if not len(size):
            raise CellflowError(
                f"the masks mark no {name}; mark some of each: {BACKGROUND} background, "
                f"{CYTOPLASM} cytoplasm, {NUCLEUS} nucleus"
            )
    groups = [background[0], background[-1], cytoplasm, nucleus]
    ends = np.cumsum([len(group) for group in groups])
    sample_indices = _ENSEMBLE.sample_indices(np.split(np.arange(ends[-1]), ends[:-1]))
    rows = np.concatenate(groups)[:, :FEATURES]
    matrix = fit_whitening(rows[: ends[2]])
    class_targets = np.array([[-1, -1], [-1, -1], [1, -1], [1, 1]], np.float32)
    targets = np.repeat(class_targets, sample_indices.shape[1] // len(groups), axis=0)
    weights = _ENSEMBLE.solve_weights(
        _ENSEMBLE.compute_hidden(rows @ matrix), sample_indices, targets
    )
    densities = nucleus[:, FEATURES:], background[-1][:, FEATURES:]
    fitted = _fit_stain(*densities)
    # If the standard stain fits, the self-seeded ELMs keep half the weight: they adapt per cell.
    is_standard = _compute_error_rate(ROMANOWSKY, *densities) <= max(
        _compute_error_rate(fitted, *densities), _TOLERATED_ERROR
    )
    stain = ROMANOWSKY if is_standard else fitted
    return PixelModel(
        stain=stain.weights,
        floor=stain.floor,
        trust=0.5 if is_standard else 1,
        equaliser=matrix.ravel().tolist(),
        weights=weights.ravel().tolist(),
    )


def _sample_pixels(examples: Iterable[tuple[np.ndarray, np.ndarray, float]]) -> list[np.ndarray]:
    """Return bounded uniform samples of unstained and stained background, cytoplasm and nucleus."""
    random = np.random.RandomState(0)
    pools = [np.zeros((0, FEATURES + 3), np.float32)] * 4
    sample_keys = [np.zeros(0)] * 4
    for rgb, class_mask, diameter_px in examples:
        for i, rows in enumerate(_describe_labelled_pixels(rgb, class_mask, diameter_px)):
            keys = np.concatenate([sample_keys[i], random.random_sample(len(rows))])
            selected = np.argsort(keys, kind="stable")[:_MAX_SAMPLES]
            pools[i], sample_keys[i] = np.concatenate([pools[i], rows])[selected], keys[selected]
    return pools


def _describe_labelled_pixels(
    rgb: np.ndarray, class_mask: np.ndarray, diameter_px: float
) -> list[np.ndarray]:
    """Return each class's rows of features and densities, at the scale of a cell's window."""
    if class_mask.shape != rgb.shape[:2]:
        raise CellflowError(
            f"a mask of shape {class_mask.shape} does not fit its image {rgb.shape[:2]}"
        )
    masks = [class_mask == value for value in (BACKGROUND, CYTOPLASM, NUCLEUS, UNLABELLED)]
    if not np.any(masks, axis=0).all():
        raise CellflowError(
            f"a class mask may hold only {BACKGROUND} background, {CYTOPLASM} cytoplasm, "
            f"{NUCLEUS} nucleus and {UNLABELLED} unlabelled"
        )
    size = [max(round(side * _RED_CELL_PX / diameter_px), 1) for side in class_mask.shape[::-1]]
    small = cv2.resize(rgb, size, interpolation=cv2.INTER_AREA)
    densities = compute_density(small, estimate_background(small))
    rows = np.hstack([compute_pixel_features(densities), densities.reshape(-1, 3)])
    # Area fractions preserve scribbles that are thinner than the downsampled pixels.
    coverage = [cv2.resize(m.astype("f4"), size, interpolation=cv2.INTER_AREA) for m in masks[:3]]
    labels = np.where(np.any(coverage, axis=0), np.argmax(coverage, axis=0), UNLABELLED).ravel()
    stained = densities[..., 1].ravel() > STAINED
    groups = [(labels == BACKGROUND) & ~stained, (labels == BACKGROUND) & stained]
    return [rows[group] for group in (*groups, labels == CYTOPLASM, labels == NUCLEUS)]


def _fit_stain(nuclei: np.ndarray, background: np.ndarray) -> Stain:
    """Fit density weights by least squares to a constant on nuclei and 0 on background."""
    scatter = nuclei.T @ nuclei / len(nuclei) + background.T @ background / len(background)
    weights = np.linalg.solve(scatter + 1e-4 * np.eye(3), _NUCLEAR_SIGNAL * nuclei.mean(axis=0))
    red, green, blue = weights.tolist()
    return Stain((red, green, blue), 0.3 * _NUCLEAR_SIGNAL)


def _compute_error_rate(stain: Stain, nuclei: np.ndarray, background: np.ndarray) -> float:
    missed, false_positive = (
        stain.compute_signal(nuclei) <= stain.floor,
        stain.compute_signal(background) > stain.floor,
    )
    return float(missed.mean() + false_positive.mean()) / 2
