"""The radiating GVF snake as Li, Lu, Liu and Yin published it (Pattern Recognition, 2012)."""

import math

import cv2
import numpy as np

from cellflow.segment.pap import rays, snake
from cellflow.segment.pap.polygons import resample_outline
from cellflow.segment.pap.snake import Edges, SnakeParams

_LONG_SIDE, _RAY_COUNT = 200, 720
_MIN_CIRCULARITY = 0.7


def outline_cell_published(
    pixels: np.ndarray, *, edges: Edges | None = "refined"
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Outline the nucleus and the cell in a uint8 (y, x, channel) crop of one cell.

    If `edges` is None, return the initial contours without running the snakes.
    """
    shape = np.array(pixels.shape[:2])
    small = np.maximum(np.rint(shape * _LONG_SIDE / shape.max()).astype(int), 8)
    grey = _compute_lightness(pixels, small)
    clusters = cluster_grey_levels(grey)
    cell = max(_find_contours(clusters < 2), key=cv2.contourArea)
    dark = _find_contours((clusters == 0) & _fill_contour(cell, grey.shape))
    if not dark:
        return []
    nucleus = max(
        dark,
        key=lambda c: (
            _compute_circularity(c) >= _MIN_CIRCULARITY and len(c) > 16,
            cv2.contourArea(c),
        ),
    )
    outlines = [_contour_to_outline(contour) for contour in (nucleus, cell)]
    if edges:
        inside = _fill_contour(nucleus, grey.shape)
        origin = np.average(np.argwhere(inside), axis=0, weights=grey[inside] + 1.0)
        flow = snake.compute_gvf(_compute_edge_map(grey.astype(np.float32), origin, edges))
        outlines = [snake.evolve_snake(outline, flow, SnakeParams()) for outline in outlines]
    inner, outer = ((outline + 0.5) * shape / small - 0.5 for outline in outlines)
    return [(inner, outer)]


def cluster_grey_levels(grey: np.ndarray) -> np.ndarray:
    """Label pixels 0 to 2, dark to light, by K-means on value, 5 x 5 median and 5 x 5 mean."""
    points = np.dstack([grey, cv2.medianBlur(grey, 5), cv2.blur(grey, (5, 5))]).reshape(-1, 3)
    thirds = np.minimum(points[:, :1] // 85, 2).astype(np.int32)
    criteria = cv2.TERM_CRITERIA_EPS + cv2.TERM_CRITERIA_MAX_ITER, 30, 0.5
    flags = cv2.KMEANS_USE_INITIAL_LABELS
    _, labels, centres = cv2.kmeans(points.astype(np.float32), 3, thirds, criteria, 1, flags)
    return np.argsort(np.argsort(centres.sum(axis=1)))[labels].reshape(grey.shape)


def _compute_lightness(pixels: np.ndarray, shape: np.ndarray) -> np.ndarray:
    """Return L*, resized to `shape`, contrast-stretched and denoised."""
    small = cv2.resize(pixels, shape[::-1].tolist(), interpolation=cv2.INTER_AREA)
    light = small if small.ndim == 2 else cv2.cvtColor(small, cv2.COLOR_RGB2Lab)[..., 0]
    stretched = cv2.normalize(light, None, 0, 255, cv2.NORM_MINMAX)
    return cv2.fastNlMeansDenoising(stretched, None, 10, 7, 7)


def _compute_edge_map(grey: np.ndarray, origin: np.ndarray, edges: Edges) -> np.ndarray:
    if edges == "gradient":
        return snake.compute_gradient_edges(grey)
    steps = np.arange(math.ceil(math.hypot(*grey.shape)), dtype=np.float32)
    offsets = rays.radii_to_offsets(np.repeat(steps[:, None], _RAY_COUNT, axis=1))
    down, right = offsets + origin[:, None, None].astype(np.float32)
    profiles = cv2.remap(grey, right, down, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REPLICATE)
    polar_map = snake.compute_polar_map(
        np.indices(grey.shape) - origin[:, None, None], rays=_RAY_COUNT
    )
    return snake.polar_to_cartesian(
        snake.compute_radiating_edges(profiles, refined=edges == "refined"), polar_map
    )


def _find_contours(mask: np.ndarray) -> list[np.ndarray]:
    return list(cv2.findContours(mask.view(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)[0])


def _fill_contour(contour: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    return cv2.fillPoly(np.zeros(shape, np.uint8), [contour], 1).view(bool)


def _compute_circularity(contour: np.ndarray) -> float:
    return 4 * math.pi * cv2.contourArea(contour) / max(cv2.arcLength(contour, True), 1) ** 2


def _contour_to_outline(contour: np.ndarray) -> np.ndarray:
    return resample_outline(
        np.ascontiguousarray(contour[:, 0, ::-1], np.float64), max(len(contour), 8)
    )
