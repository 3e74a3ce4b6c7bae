"""The radiating GVF snake, on a small grid that is scaled to each contour."""

import functools
from dataclasses import dataclass

import numpy as np

from cellflow.segment.pap import rays, snake
from cellflow.segment.pap.polygons import compute_ray_distances, resample_outline
from cellflow.segment.pap.pyramid import Pyramid
from cellflow.segment.pap.snake import Edges, SnakeParams


@dataclass(frozen=True)
class SnakeRefiner:
    """A snake on a grid of `radius_px`, which sees only edges within about `band` of its start."""

    radius_px: int
    point_count: int
    snake: SnakeParams
    band: float = 0.9
    flow_steps: int = 4

    def __call__(
        self, pyramid: Pyramid, origins: np.ndarray, contours: np.ndarray, edges: Edges | None
    ) -> np.ndarray:
        """Move (cell, point, 2) `contours` to the nearest edges along rays from `origins`."""
        if edges is None:
            return contours
        distances = compute_ray_distances(origins, contours, rays=self.point_count)
        spacings = distances.max(axis=2, keepdims=True) / np.float32(self.radius_px - 3)
        weights = np.exp(-0.5 * ((self._steps - distances / spacings) / np.float32(self.band)) ** 2)
        offsets = (self._grid if edges == "gradient" else self._polar_offsets) * spacings[:, None]
        grey = _stretch_contrast(
            pyramid.sample(origins, offsets, spacings.ravel(), grey=True)[:, 0]
        )
        if edges == "gradient":
            pairs = zip(grey, weights, strict=True)
            maps = [
                snake.compute_gradient_edges(plane) * self._to_cartesian(band)
                for plane, band in pairs
            ]
        else:
            radial = snake.compute_radiating_edges(
                grey, refined=edges == "refined", weights=weights
            )
            maps = [self._to_cartesian(plane) for plane in radial]
        starts = (contours - origins[:, None]) / spacings + self.radius_px
        evolved = np.array([self._evolve_contour(*pair) for pair in zip(starts, maps, strict=True)])
        return (evolved - self.radius_px) * spacings + origins[:, None]

    def _evolve_contour(self, start: np.ndarray, edge_map: np.ndarray) -> np.ndarray:
        flow = snake.compute_gvf(edge_map, mu=0.2, steps=self.flow_steps)
        return snake.evolve_snake(resample_outline(start, self.point_count), flow, self.snake)

    def _to_cartesian(self, values: np.ndarray) -> np.ndarray:
        return snake.polar_to_cartesian(values, self._polar_map)

    @functools.cached_property
    def _steps(self) -> np.ndarray:
        return np.arange(self.radius_px + 1, dtype=np.float32)[:, None]

    @functools.cached_property
    def _polar_offsets(self) -> np.ndarray:
        return rays.radii_to_offsets(np.repeat(self._steps, self.point_count, axis=1))

    @functools.cached_property
    def _grid(self) -> np.ndarray:
        return np.indices((2 * self.radius_px + 1,) * 2, np.float32) - self.radius_px

    @functools.cached_property
    def _polar_map(self) -> tuple[np.ndarray, np.ndarray]:
        return snake.compute_polar_map(self._grid, rays=self.point_count)


refine_nuclei = SnakeRefiner(
    radius_px=16, point_count=32, snake=SnakeParams(0.0, 0.02, pull=0.1, steps=5, tether=0.3)
)
refine_cells = SnakeRefiner(
    radius_px=28, point_count=64, snake=SnakeParams(0.0, 0.05, pull=0.15, steps=5, tether=0.3)
)


def _stretch_contrast(grey: np.ndarray) -> np.ndarray:
    grey = grey - grey.min(axis=(1, 2), keepdims=True)
    return grey * (255 / (grey.max(axis=(1, 2), keepdims=True) + np.float32(1e-3)))
