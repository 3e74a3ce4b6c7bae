"""Optical densities of a smear, relative to the local background."""

from typing import NamedTuple

import cv2
import numpy as np

from cellflow.stages import Patch

STAINED = 0.05
"""Minimum green optical density of a stained pixel."""

# The offset models stray light, and limits the noise of near-black pixels.
_DENSITY = -np.log10((np.arange(256, dtype=np.float32) + 12) / 267)
_GRID = 32
_Y, _X = np.indices((_GRID, _GRID)).reshape(2, -1) * (2 / (_GRID - 1)) - 1
_LIGHT_TERMS = np.column_stack([np.ones_like(_X), _X, _Y, _X**2 + _Y**2])


class Stain(NamedTuple):
    """The nuclear signal: a weighted sum of optical densities, and its minimum in a nucleus."""

    weights: tuple[float, float, float]
    floor: float

    def compute_signal(self, density: np.ndarray) -> np.ndarray:
        # A matrix product's rounding would depend on the pixel's position in the tile.
        red, green, blue = self.weights
        return red * density[..., 0] + green * density[..., 1] + blue * density[..., 2]


ROMANOWSKY = Stain((0.1, 0.9, -1.15), 0.12)
"""Wright, Giemsa and related stains: chromatin transmits blue, and haemoglobin absorbs it."""


def to_rgb8(patch: Patch) -> np.ndarray:
    """Return the patch as uint8 RGB."""
    pixels = patch.pixels if patch.appearance.rgb else np.dstack([patch.channel("grey")] * 3)
    if pixels.dtype == np.uint8:
        return pixels
    return (pixels * np.float32(255 / patch.appearance.full_scale) + 0.5).clip(0, 255).astype("u1")


def compute_density(rgb: np.ndarray, background: np.ndarray) -> np.ndarray:
    """Return float32 optical densities relative to the uint8 colour `background`."""
    return cv2.LUT(rgb, _DENSITY[:, None, None] - _DENSITY[background])


def local_density(rgb: np.ndarray, *, radius_px: float) -> np.ndarray:
    """Return densities relative to the local maximum, which corrects uneven illumination."""
    square = np.ones((2 * round(radius_px) + 1,) * 2, np.uint8)
    background = cv2.dilate(cv2.medianBlur(rgb, 5), square)
    return cv2.LUT(rgb, _DENSITY) - cv2.LUT(background, _DENSITY)


def levelled_density(rgb: np.ndarray) -> np.ndarray:
    """Return densities relative to a background fitted with a slope and vignetting."""
    densities = compute_density(rgb, estimate_background(rgb))
    points = cv2.resize(densities, (_GRID, _GRID), interpolation=cv2.INTER_NEAREST).reshape(-1, 3)
    light = np.zeros_like(points)
    for _ in range(6):  # each iteration includes more of the background
        background = (points - light)[:, 1] < 0.3 * STAINED
        terms = _LIGHT_TERMS[background]
        weights = np.linalg.solve(terms.T @ terms + 0.3 * np.eye(4), terms.T @ points[background])
        light = (_LIGHT_TERMS @ weights).astype(np.float32)
    return densities - cv2.resize(light.reshape(_GRID, _GRID, 3), rgb.shape[1::-1])


def estimate_background(rgb: np.ndarray) -> np.ndarray:
    """Return the mean colour of the pixels between the 85th and 97th percentile of green."""
    colours = rgb[::2, ::2].reshape(-1, 3)
    order = np.argsort(colours[:, 1], kind="stable")
    bright = order[int(0.85 * len(order)) : int(0.97 * len(order)) + 1]
    return np.rint(cv2.mean(colours.take(bright, axis=0)[None])[:3]).astype(np.uint8)


def compute_otsu(values: np.ndarray) -> float:
    """Return Otsu's threshold, computed on 256 bins."""
    low, high = float(values.min()), float(values.max())
    step = max(high - low, 1e-6) / 255
    levels = ((values - low) / step).astype(np.uint8)
    return low + step * (cv2.threshold(levels, 0, 1, cv2.THRESH_OTSU)[0] + 1)
