"""Random crops of labelled images, with rotation, reflection, zoom and shear."""

from dataclasses import dataclass
from typing import Self

import cv2
import numpy as np

IGNORE_LABEL = -1
"""The label of pixels outside the image, which the loss ignores."""


@dataclass(frozen=True)
class Example:
    """`pixels` (y, x, channel), float32 `labels`, and image pixels per network pixel."""

    pixels: np.ndarray
    labels: np.ndarray
    downsample: float

    @classmethod
    def from_image(cls, pixels: np.ndarray, labels: np.ndarray, downsample: float) -> Self:
        """Renumber the labels, and shrink a fine image to twice the network's resolution."""
        indices = np.unique(np.r_[0, labels.ravel()], return_inverse=True)[1][1:]
        labels = indices.reshape(labels.shape).astype(np.float32)
        if downsample > 2.5:
            size = [max(round(labels.shape[axis] * 2 / downsample), 1) for axis in (1, 0)]
            pixels = cv2.resize(pixels, size, interpolation=cv2.INTER_AREA).reshape(*size[::-1], -1)
            labels, downsample = cv2.resize(labels, size, interpolation=cv2.INTER_NEAREST_EXACT), 2
        return cls(pixels, labels, downsample)


def compute_median_diameter_px(labels: np.ndarray) -> float | None:
    areas = np.unique(labels[labels > 0], return_counts=True)[1]
    return float(np.sqrt(4 / np.pi * np.median(areas))) if len(areas) else None


def draw_rotation(rng: np.random.Generator, stretch: float = 0.12) -> np.ndarray:
    """Return an area-preserving 2 x 2 matrix. Half are right angles, which crop no corners."""
    angle = rng.uniform(0, 2 * np.pi) if rng.random() < 0.5 else rng.integers(4) * np.pi / 2
    cos, sin, aspect = np.cos(angle), np.sin(angle), np.exp(rng.normal(0, stretch / 2))
    scaling = np.diag([aspect * rng.choice([-1, 1]), 1 / aspect])
    return np.array([[cos, -sin], [sin, cos]]) @ scaling


def warp_square(
    image: np.ndarray,
    matrix: np.ndarray,
    centre: np.ndarray,
    side: int,
    flags: int,
    **border: object,
) -> np.ndarray:
    """Sample a square around `centre` (x, y). `matrix` maps its offsets to image offsets."""
    affine = np.column_stack([matrix, centre - matrix @ np.full(2, (side - 1) / 2)])
    return cv2.warpAffine(image, affine, (side, side), flags=flags | cv2.WARP_INVERSE_MAP, **border)


def draw_crop(
    example: Example, rng: np.random.Generator, *, side: int, zoom: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return pixels of `side`, and int32 labels of twice that, for subpixel outlines."""
    downsample = example.downsample / zoom
    size = np.array(example.labels.shape[::-1])
    margin = np.minimum(0.42 * side * downsample, size / 2)
    centre, matrix = rng.uniform(margin, size - margin) - 0.5, draw_rotation(rng) * downsample
    labels = warp_square(
        example.labels, matrix / 2, centre, 2 * side, cv2.INTER_NEAREST, borderValue=IGNORE_LABEL
    )
    factor = 2 if downsample > 1.3 else 1  # oversample to avoid aliasing
    pixels = warp_square(
        example.pixels,
        matrix / factor,
        centre,
        factor * side,
        cv2.INTER_LINEAR,
        borderMode=cv2.BORDER_REFLECT,
    )
    return cv2.resize(pixels, (side, side), interpolation=cv2.INTER_AREA), labels.astype(np.int32)
