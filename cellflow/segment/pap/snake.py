"""Gradient vector flow, and the snake that it moves (Xu and Prince 1998; Li et al. 2012)."""

import functools
import math
from typing import Literal, NamedTuple

import cv2
import numpy as np
from numpy.typing import ArrayLike

from cellflow.segment.pap import rays
from cellflow.segment.pap.polygons import resample_outline
from cellflow.stages import kernel

type Edges = Literal["refined", "radiating", "gradient"]
_RESAMPLE_INTERVAL = 5


class SnakeParams(NamedTuple):
    """`tension`, `rigidity` and `pull` are the published alpha, beta and kappa.

    `tether` is the strength of a spring from each point to its initial position.
    """

    tension: float = 1.0
    rigidity: float = 1.0
    pull: float = 1.0
    steps: int = 80
    tether: float = 0.0


def compute_radiating_edges(
    grey: np.ndarray, *, refined: bool, weights: ArrayLike = 1.0
) -> np.ndarray:
    """Return the edge map of (..., step, ray) grey values in 0..255.

    `refined` applies the stack refinement. `weights` is a prior on the edge's position.
    """
    differences = rays.compute_radial_differences(grey)
    return rays.compute_edge_strength(
        (rays.apply_stack_refinement(differences) if refined else differences) * weights
    )


def compute_polar_map(offsets: np.ndarray, *, rays: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the fractional ray and step indices of pixels at (2, y, x) `offsets`."""
    ray = np.arctan2(*offsets) * (rays / (2 * np.pi)) % rays
    return ray.astype(np.float32), np.hypot(*offsets).astype(np.float32)


def polar_to_cartesian(values: np.ndarray, polar_map: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
    """Interpolate (step, ray) `values` at the pixels of `polar_map`."""
    return cv2.remap(np.hstack([values, values[:, :1]]), *polar_map, cv2.INTER_LINEAR)


def compute_gradient_edges(grey: np.ndarray) -> np.ndarray:
    """Return the edge map of a plain GVF snake: the gradient magnitude, scaled to 0..1."""
    size = np.hypot(cv2.Sobel(grey, cv2.CV_32F, 0, 1), cv2.Sobel(grey, cv2.CV_32F, 1, 0))
    return size / (size.max() + np.float32(1e-6))


def compute_gvf(edges: np.ndarray, *, mu: float = 0.1, steps: int = 100) -> np.ndarray:
    """Return the gradient vector flow of `edges` as unit vectors, with the shape (2, y, x)."""
    padded = cv2.copyMakeBorder(np.asarray(edges, np.float32), 1, 1, 1, 1, cv2.BORDER_REPLICATE)
    return _compute_unit_flow(padded, np.float32(mu), steps)[:, 1:-1, 1:-1].copy()


def evolve_snake(outline: np.ndarray, flow: np.ndarray, snake: SnakeParams) -> np.ndarray:
    """Move a closed (point, 2) outline through the flow by semi-implicit steps."""
    smoothing = _compute_smoothing_taps(len(outline), snake.tension, snake.rigidity)
    start = np.ascontiguousarray(outline, np.float64)
    return _evolve_points(start, flow, smoothing, snake.pull, snake.tether, snake.steps)


@functools.lru_cache(16)
def _compute_smoothing_taps(points: int, tension: float, rigidity: float) -> np.ndarray:
    """Return the centred row of the inverse of the internal-force matrix, which is circulant."""
    bend = 2 - 2 * np.cos(2 * np.pi * np.fft.fftfreq(points))
    row = np.fft.ifft(1 / (1 + tension * bend + rigidity * bend**2)).real
    radius = min(int(np.sum(np.abs(row[1 : points // 2]) > 1e-5)) + 1, (points - 1) // 2)
    taps = np.roll(row, radius)[: 2 * radius + 1]
    return taps / taps.sum()


@kernel(fastmath=True)
def _compute_unit_flow(padded: np.ndarray, mu: np.float32, steps: int) -> np.ndarray:
    height, width = padded.shape
    flow, weights = np.zeros((2, height, width), np.float32), np.zeros((height, width), np.float32)
    for y in range(1, height - 1):
        for x in range(width - 2):
            dy = np.float32(0.5) * (padded[y + 1, x + 1] - padded[y - 1, x + 1])
            dx = np.float32(0.5) * (padded[y, x + 2] - padded[y, x])
            flow[0, y, x + 1], flow[1, y, x + 1], weights[y, x + 1] = dy, dx, dy * dy + dx * dx
    _diffuse_gradient(flow[0], weights, mu, steps)
    _diffuse_gradient(flow[1], weights, mu, steps)
    down, right = flow[0].ravel(), flow[1].ravel()
    for i in range(len(down)):
        length = np.sqrt(down[i] ** 2 + right[i] ** 2) + np.float32(1e-10)
        down[i], right[i] = down[i] / length, right[i] / length
    return flow


@kernel(fastmath=True)
def _diffuse_gradient(field: np.ndarray, weights: np.ndarray, mu: np.float32, steps: int) -> None:
    """Diffuse `field` in place. Its outermost pixels are padding that replicates the border."""
    width = field.shape[1]
    flat, data_weights = field.ravel(), weights.ravel()[width:]
    source, count = flat[width:].copy(), field.size - 2 * width
    moved = np.empty(count, np.float32)
    above, left, centre, right, below = (
        flat,
        flat[width - 1 :],
        flat[width:],
        flat[width + 1 :],
        flat[2 * width :],
    )
    for _ in range(steps):
        for y in range(len(field)):
            field[y, 0], field[y, -1] = field[y, 1], field[y, -2]
        for x in range(width):
            field[0, x], field[-1, x] = field[1, x], field[-2, x]
        for i in range(count):
            laplacian = above[i] + below[i] + left[i] + right[i] - np.float32(4) * centre[i]
            moved[i] = centre[i] + mu * laplacian - data_weights[i] * (centre[i] - source[i])
        for i in range(count):
            centre[i] = moved[i]


@kernel
def _interpolate_flow(plane: np.ndarray, y: float, x: float) -> float:
    height, width = plane.shape
    y, x = min(max(y, 0.0), height - 1.001), min(max(x, 0.0), width - 1.001)
    row, column = math.floor(y), math.floor(x)
    upper = plane[row, column] + (x - column) * (plane[row, column + 1] - plane[row, column])
    lower = plane[row + 1, column] + (x - column) * (
        plane[row + 1, column + 1] - plane[row + 1, column]
    )
    return upper + (y - row) * (lower - upper)


@kernel(fastmath=True)
def _evolve_points(
    start: np.ndarray, flow: np.ndarray, taps: np.ndarray, pull: float, tether: float, steps: int
) -> np.ndarray:
    count, radius = len(start), len(taps) // 2
    points, displaced = start.copy(), np.empty((2, count + 2 * radius))
    for step in range(1, steps + 1):
        for axis in range(2):
            line = displaced[axis]
            for i in range(count):
                force = pull * _interpolate_flow(flow[axis], points[i, 0], points[i, 1])
                line[radius + i] = (
                    points[i, axis] + force + tether * (start[i, axis] - points[i, axis])
                )
            for i in range(radius):
                line[i], line[radius + count + i] = line[count + i], line[radius + i]
        for axis in range(2):
            for i in range(count):
                total, window = 0.0, displaced[axis, i:]
                for k in range(len(taps)):
                    total += taps[k] * window[k]
                points[i, axis] = total
        if tether == 0 and step % _RESAMPLE_INTERVAL == 0:
            points = resample_outline(points, count)
    return points
