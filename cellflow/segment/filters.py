"""Filters of uint16 planes that are exactly translation-invariant.

OpenCV's float filters round differently at the end of a row, which would make results depend on the
tile boundaries.
"""

import functools

import cv2
import numpy as np

from cellflow.stages import kernel


def gaussian_blur(plane: np.ndarray, *, sigma_px: float) -> np.ndarray:
    """Apply a Gaussian filter, truncated at 2.5 sigma, with replicated edges."""
    blurred = np.empty_like(plane)
    _convolve_separable(plane, _compute_gaussian_taps(sigma_px), blurred)
    return blurred


def local_max(plane: np.ndarray, *, radius_px: float) -> np.ndarray:
    return cv2.dilate(plane, _make_square_footprint(radius_px))


def local_min(plane: np.ndarray, *, radius_px: float) -> np.ndarray:
    return cv2.erode(plane, _make_square_footprint(radius_px))


def squared_distance_transform(mask: np.ndarray, *, limit_px: int) -> np.ndarray:
    """Return the squared distance to the nearest 0 of a uint8 mask, clipped at `limit_px`²."""
    column_distances = mask * np.uint8(limit_px)
    squared = np.empty(mask.shape, np.uint16)
    _compute_column_distances(column_distances)
    _compute_row_distances(column_distances, limit_px, squared)
    return squared


def _make_square_footprint(radius_px: float) -> np.ndarray:
    return np.ones((2 * round(radius_px) + 1,) * 2, np.uint8)


@functools.lru_cache(256)
def _compute_gaussian_taps(sigma_px: float) -> np.ndarray:
    taps = np.exp(-0.5 * (np.arange(max(1, round(2.5 * sigma_px)) + 1) / sigma_px) ** 2)
    return (taps / (2 * taps.sum() - 1)).astype(np.float32)


@kernel
def _convolve_separable(plane: np.ndarray, taps: np.ndarray, out: np.ndarray) -> None:
    height, width = plane.shape
    radius = len(taps) - 1
    padded, total = np.empty(width + 2 * radius, np.float32), np.empty(width, np.float32)
    line = padded[radius:]
    for y in range(height):
        row, tap = plane[y], taps[0]
        for x in range(width):
            line[x] = tap * np.float32(row[x])
        for k in range(1, radius + 1):
            above, below, tap = plane[max(y - k, 0)], plane[min(y + k, height - 1)], taps[k]
            for x in range(width):
                line[x] += tap * (np.float32(above[x]) + np.float32(below[x]))
        for k in range(radius):
            padded[k], line[width + k] = line[0], line[width - 1]
        tap = taps[0]
        for x in range(width):
            total[x] = tap * line[x] + np.float32(0.5)
        for k in range(1, radius + 1):
            left, right, tap = padded[radius - k :], padded[radius + k :], taps[k]
            for x in range(width):
                total[x] += tap * (left[x] + right[x])
        row = out[y]
        for x in range(width):
            row[x] = np.int32(total[x])


@kernel
def _compute_column_distances(column_distances: np.ndarray) -> None:
    for y in range(1, len(column_distances)):
        row, above = column_distances[y], column_distances[y - 1]
        for x in range(len(row)):
            row[x] = min(row[x], np.uint8(above[x] + 1))
    for y in range(len(column_distances) - 2, -1, -1):
        row, below = column_distances[y], column_distances[y + 1]
        for x in range(len(row)):
            row[x] = min(row[x], np.uint8(below[x] + 1))


@kernel
def _compute_row_distances(column_distances: np.ndarray, limit: int, squared: np.ndarray) -> None:
    width = column_distances.shape[1]
    padded = np.full(width + 2 * limit, limit * limit, np.uint16)
    line = padded[limit:]
    for y in range(len(column_distances)):
        row, out = column_distances[y], squared[y]
        for x in range(width):
            line[x] = out[x] = row[x] * row[x]
        for k in range(1, limit):
            left, right = padded[limit - k :], padded[limit + k :]
            for x in range(width):
                out[x] = min(out[x], np.uint16(min(left[x], right[x]) + k * k))
