"""Cell boundaries as optimal closed paths on a polar grid, by dynamic programming."""

import functools

import cv2
import numpy as np

from cellflow.stages import kernel

_RAYS = 64
_ANGLES = np.arange(_RAYS) * (2 * np.pi / _RAYS)
_DIRECTIONS = np.stack([np.cos(_ANGLES), np.sin(_ANGLES)], axis=1).astype(np.float32)
_NEXT, _PREVIOUS = np.roll(np.arange(_RAYS), -1), np.roll(np.arange(_RAYS), 1)
_STEP_PX = 0.75
_JUMP_COSTS = (0.2 * np.abs(np.arange(-6, 7)) ** 1.9).astype(np.float32)
_EDGE_WEIGHT = 4.0
_INCREASE_WEIGHT = 0.2
_INSET = 0.2


def find_best_outline(
    score: np.ndarray, log_density: np.ndarray, edge_mask: np.ndarray, centre: np.ndarray
) -> np.ndarray:
    """Return (x, y) of the smooth boundary around `centre` that encloses the maximum `score`.

    Where `edge_mask` is 1, it is attracted to outward decreases of `log_density`, and less to
    increases. All planes are float32.
    """
    grid = cv2.add(
        _make_polar_grid(int(0.55 * max(score.shape) / _STEP_PX) + 2), (*centre.tolist(), 0, 0)
    )
    scores = cv2.remap(score, grid, None, cv2.INTER_LINEAR, None, cv2.BORDER_CONSTANT, -0.01)
    densities = cv2.remap(log_density, grid, None, cv2.INTER_LINEAR, None, cv2.BORDER_REPLICATE)
    decrease = densities[:, :-1] - densities[:, 1:]
    edges = np.maximum(decrease, -_INCREASE_WEIGHT * decrease)
    edges *= cv2.remap(edge_mask, grid, None, cv2.INTER_NEAREST)[:, 1:]
    steps = find_best_path(scores[:, :-1].cumsum(axis=1) + _EDGE_WEIGHT * edges, _JUMP_COSTS)
    smooth = (2 * steps + steps[_NEXT] + steps[_PREVIOUS]) / 4
    return centre + _DIRECTIONS * (_STEP_PX * (smooth + _INSET))[:, None]


def fill_outline(outline: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Rasterize a boundary to a uint8 mask."""
    mask = np.zeros(shape, np.uint8)
    return cv2.fillPoly(mask, [np.rint(outline * 16).astype(np.int32)], 1, shift=4)


@functools.lru_cache(64)
def _make_polar_grid(steps: int) -> np.ndarray:
    return _DIRECTIONS[:, None] * (np.arange(steps, dtype=np.float32) * _STEP_PX)[:, None]


@kernel
def find_best_path(gains: np.ndarray, jumps: np.ndarray) -> np.ndarray:
    """Return the step on each ray that maximises the gain minus the cost of jumps.

    The path covers two revolutions and its middle is returned, which removes the ends' influence.
    """
    rays, steps = gains.shape
    max_jump = len(jumps) // 2
    totals = np.full((2 * rays + 1, steps + 2 * max_jump), -np.inf, np.float32)
    for r in range(steps):
        totals[0, max_jump + r] = 0
    for i in range(2 * rays):
        best, gain = totals[i + 1, max_jump:], gains[i % rays]
        for k in range(len(jumps)):
            previous, cost = totals[i, k:], jumps[k]
            for r in range(steps):
                best[r] = max(best[r], previous[r] - cost + gain[r])
    path, step = np.empty(rays, np.int64), 0
    for r in range(steps):
        if totals[-1, max_jump + r] > totals[-1, max_jump + step]:
            step = r
    for i in range(2 * rays - 1, rays // 2 - 1, -1):
        path[i % rays], choice = step, max_jump
        for k in range(len(jumps)):
            if totals[i, step + k] - jumps[k] > totals[i, step + choice] - jumps[choice]:
                choice = k
        step += choice - max_jump
    return path
