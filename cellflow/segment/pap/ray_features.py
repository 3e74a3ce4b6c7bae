"""Features of the samples on a polar grid, for the MLPs that classify them as inside or out."""

import functools

import numpy as np

from cellflow.segment.pap import rays
from cellflow.segment.pap.mlp import soft_clip

_MIN_CONTRAST = np.float32(0.02)


def compute_ray_features(
    colours: np.ndarray, inner: np.ndarray, outer: np.ndarray
) -> dict[str, np.ndarray]:
    """Compute the features of optical densities `colours`, of shape (cell, channel, step, ray).

    `inner` and `outer`, of shape (cell, channel), are the typical densities inside and outside the
    object. Features are relative to the contrast between them, which makes them invariant to the
    stain's hue and strength, and valid for greyscale images.
    """
    gap = (inner - outer)[..., None, None]
    contrast = np.sqrt(_average_channels(gap**2)) + _MIN_CONTRAST
    relative = (colours - outer[..., None, None]) / contrast[:, None]
    from_inner = relative - gap / contrast[:, None]
    mean_square = _average_channels(from_inner**2)
    level = soft_clip(_average_channels(relative))
    hue = soft_clip(
        np.sqrt(np.abs(mean_square - _average_channels(from_inner) ** 2) + np.float32(1e-4))
    )
    tint = soft_clip(np.sqrt(_average_channels(relative**2)))

    steps, count = level.shape[1:]
    radial_blur, running_mean, slope = (
        _get_blur_matrix(steps, 1.0, False),
        _get_running_mean_matrix(steps),
        _get_gradient_matrix(steps),
    )
    narrow, wide = _get_blur_matrix(count, 0.7, True), _get_blur_matrix(count, count / 14, True)
    near, inner_distance = level @ narrow, soft_clip(np.sqrt(mean_square)) @ narrow
    smooth = radial_blur @ near
    edge = (
        rays.apply_stack_refinement(
            rays.compute_radial_differences(-near), threshold=0.02, damping=0
        )
        @ narrow
    )
    change = _average_channels((slope @ relative @ narrow) ** 2)
    sharpness = soft_clip(np.sqrt(change))
    grain = radial_blur @ np.abs(level - smooth) @ narrow
    return {
        "level": level,
        "level near": smooth,
        "level around": smooth @ wide,
        "level further in": _get_shift_matrix(steps, -2) @ smooth,
        "level further out": _get_shift_matrix(steps, 2) @ smooth,
        "level so far": running_mean @ near,
        "lowest so far": -rays.accumulate_max(-smooth),
        "lowest beyond": -rays.accumulate_max(-smooth[:, ::-1])[:, ::-1],
        "unlike inner": inner_distance,
        "unlike inner so far": running_mean @ inner_distance,
        "other hue": radial_blur @ hue @ narrow,
        "unlike outer": radial_blur @ tint @ narrow,
        "slope": slope @ near,
        "refined edges passed": _compute_cumulative_fraction(edge**2),
        "changes passed": _compute_cumulative_fraction(change**2),
        "sharpest so far": rays.accumulate_max(sharpness),
        "sharpest beyond": rays.accumulate_max(sharpness[:, ::-1])[:, ::-1],
        "grain": grain,
        "grain further out": _get_shift_matrix(steps, 3) @ grain,
        "contrast": np.log(contrast),
        "inner darker": _average_channels(gap) / contrast,
    }


def _average_channels(values: np.ndarray) -> np.ndarray:
    if values.shape[1] == 1:
        return values[:, 0]
    return (values[:, 0] + values[:, 1] + values[:, 2]) * np.float32(1 / 3)


def _compute_cumulative_fraction(amounts: np.ndarray) -> np.ndarray:
    cumulative = _get_cumsum_matrix(amounts.shape[1]) @ amounts
    return cumulative / (cumulative[:, -1:] + np.float32(1e-5))


# Filters are matrices, because on arrays this small a matrix product is the fastest call.


@functools.cache
def _get_blur_matrix(size: int, sigma: float, circular: bool) -> np.ndarray:
    distances = np.abs(np.subtract.outer(np.arange(size), np.arange(size)))
    distances = np.minimum(distances, size - distances) if circular else distances
    weights = np.exp(-0.5 * (distances / sigma) ** 2) * (distances <= 3 * sigma)
    return (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)


@functools.cache
def _get_shift_matrix(size: int, offset: int) -> np.ndarray:
    return np.eye(size, dtype=np.float32)[np.clip(np.arange(size) + offset, 0, size - 1)]


@functools.cache
def _get_gradient_matrix(size: int) -> np.ndarray:
    return _get_shift_matrix(size, 1) - _get_shift_matrix(size, -1)


@functools.cache
def _get_cumsum_matrix(size: int) -> np.ndarray:
    return np.tri(size, dtype=np.float32)


@functools.cache
def _get_running_mean_matrix(size: int) -> np.ndarray:
    return _get_cumsum_matrix(size) / np.arange(1, size + 1, dtype=np.float32)[:, None]
