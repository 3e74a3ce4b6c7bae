"""Uneven illumination, modelled as a quadratic surface over the image."""

import functools
import math

import cv2
import numpy as np

_GRID_SIZE = 8
_MIN_SIDE_PX = 96
_MAX_RESIDUAL = 0.07  # root mean square, relative to the surface's range
_MIN_BRIGHT_RANGE = 0.12  # relative to the white level
_MIN_DARK_RANGE = 0.5  # relative to the signal

type Surface = list[float]
"""Coefficients of 1, y, x, y², yx and x², where y and x run from -1 to 1 over the image."""


def _get_centres(count: int) -> np.ndarray:
    return (np.arange(count) + 0.5) * 2 / count - 1


_Y, _X = np.meshgrid(_get_centres(_GRID_SIZE), _get_centres(_GRID_SIZE), indexing="ij")
_TERMS = np.stack([np.ones_like(_Y), _Y, _X, _Y * _Y, _Y * _X, _X * _X], axis=2).reshape(-1, 6)
_PROJECTION = np.linalg.pinv(_TERMS)


def evaluate_surface(
    surface: Surface,
    shape: tuple[int, ...],
    origin: tuple[int, int] = (0, 0),
    image_shape: tuple[int, ...] | None = None,
) -> np.ndarray:
    """Return the float32 surface on the window of `shape` at `origin` in an image."""
    y, x = (
        _get_centres((image_shape or shape)[axis])[origin[axis] : origin[axis] + shape[axis]]
        for axis in range(2)
    )
    constant, by_y, by_x, by_yy, by_yx, by_xx = surface
    values = np.outer((by_yx * y).astype(np.float32), x.astype(np.float32))
    values += (constant + by_y * y + by_yy * y * y).astype(np.float32)[:, None]
    values += (by_x * x + by_xx * x * x).astype(np.float32)
    return values


def subtract_trend(pixels: np.ndarray) -> np.ndarray:
    """Return (y, x, channel) pixels minus each channel's least-squares surface, as float32."""
    residuals = pixels.astype(np.float32)
    for plane in np.moveaxis(residuals, 2, 0):
        means = cv2.resize(plane, (_GRID_SIZE, _GRID_SIZE), interpolation=cv2.INTER_AREA)
        plane -= evaluate_surface((_PROJECTION @ means.ravel()).tolist(), plane.shape)
    return residuals


@functools.lru_cache(maxsize=16)
def _get_block_indices(height: int, width: int) -> np.ndarray:
    """Return the flat indices of the pixels that are sampled in each block of the grid."""
    rows, columns = (np.linspace(0, n - 1, 12 * _GRID_SIZE).astype(int) for n in (height, width))
    indices = (rows[:, None] * width + columns).reshape(_GRID_SIZE, 12, _GRID_SIZE, 12)
    return indices.swapaxes(1, 2).reshape(_GRID_SIZE**2, -1)


def fit_illumination(
    plane: np.ndarray, invalid: np.ndarray | None, *, brightfield: bool
) -> Surface | None:
    """Fit the background of one subsampled channel.

    Returns None unless the background is both markedly uneven and smooth. A specimen that covers
    part of the field fails the second condition.
    """
    if min(plane.shape) < _MIN_SIDE_PX:
        return None
    indices = _get_block_indices(*plane.shape)
    blocks, terms = np.sort(plane.take(indices).astype(np.float32)), _TERMS
    if invalid is not None:
        is_valid = ~invalid.take(indices).any(axis=1)
        if is_valid.sum() < _GRID_SIZE**2 / 4:
            return None
        blocks, terms = blocks[is_valid], terms[is_valid]
    levels = blocks[:, int((0.85 if brightfield else 0.15) * blocks.shape[1])]
    surface = (_PROJECTION if invalid is None else np.linalg.pinv(terms)) @ levels
    fitted = terms @ surface
    value_range = fitted.max() - fitted.min()
    residuals = levels - fitted  # their mean is 0
    if math.sqrt(residuals @ residuals / len(residuals)) >= _MAX_RESIDUAL * value_range:
        return None
    if brightfield:
        is_uneven = value_range > _MIN_BRIGHT_RANGE * fitted.max() and (_TERMS @ surface).min() > 0
    else:
        is_uneven = value_range > _MIN_DARK_RANGE * np.quantile(blocks[:, -5] - levels, 0.9)
    return surface.tolist() if is_uneven and np.ptp(levels) else None
