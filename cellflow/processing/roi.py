"""Regions of interest (ROIs): their intersection with tiles, cells and tissue.

This module imports shapely, so runs without ROIs do not import it.
"""

import json
from collections.abc import Iterator, Mapping
from typing import Self

import numpy as np
import shapely

from cellflow.arrays.box import Box
from cellflow.processing.specimen import SpecimenMask

# From a pixel index to its centre. The epsilons assign a point on a shared edge to one ROI.
_CENTRE_OFFSET = np.array([0.5 + 1e-7, 0.5 + 3e-7])
_SAMPLES_PER_AXIS, _MIN_SAMPLE_SPACING_PX = 128, 2

type RoiArea = tuple[str, float, float]
"""An ROI's name, its area inside the image and its tissue area, in full-resolution pixels."""


class RoiSet:
    """Named geometries in full-resolution pixel coordinates. They may overlap."""

    def __init__(self, geometries: Mapping[str, shapely.Geometry]) -> None:
        self.names = sorted(geometries)
        self._geometries = shapely.normalize([geometries[name] for name in self.names])
        self._tree = shapely.STRtree(self._geometries)
        shapely.prepare(self._geometries)

    def to_json(self) -> str:
        encoded = shapely.to_wkb(self._geometries, hex=True)
        return json.dumps(dict(zip(self.names, encoded, strict=True)))

    @classmethod
    def from_json(cls, text: bytes) -> Self:
        return cls({name: shapely.from_wkb(wkb) for name, wkb in json.loads(text).items()})

    def get_geometry(self, index: int) -> shapely.Geometry:
        return self._geometries[index]

    def intersects(self, box: Box, scale: float) -> bool:
        """`box` is in working pixels, which are `scale` full-resolution pixels wide."""
        top, left, bottom, right = np.multiply(box, scale)
        return bool(self._tree.query(shapely.box(left, top, right, bottom), "intersects").size)

    def iter_members(self, centres: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
        """Yield the index of each ROI near `centres`, and the rows of `centres` inside it."""
        if not len(centres):
            return
        y, x = (centres + _CENTRE_OFFSET).T
        for index in self._tree.query(shapely.box(x.min(), y.min(), x.max(), y.max())).tolist():
            left, top, right, bottom = self._geometries[index].bounds
            rows = np.flatnonzero((y > top) & (y < bottom) & (x > left) & (x < right))
            yield index, rows[shapely.contains_xy(self._geometries[index], x[rows], y[rows])]

    def find_innermost(self, centres: np.ndarray) -> np.ndarray:
        """Return the index of the smallest ROI that contains each of `centres`, or -1."""
        indices, areas = np.full(len(centres), -1), shapely.area(self._geometries)
        for index, rows in sorted(self.iter_members(centres), key=lambda m: (-areas[m[0]], -m[0])):
            indices[rows] = index
        return indices

    def compute_areas(
        self, height: int, width: int, sampler: SpecimenMask
    ) -> tuple[list[RoiArea], float]:
        """Return each ROI's areas, and the tissue area of the union of all ROIs."""
        clipped = shapely.intersection(self._geometries, shapely.box(0, 0, width, height))
        areas = [
            (name, geometry.area, _estimate_tissue_area(geometry, sampler))
            for name, geometry in zip(self.names, clipped, strict=True)
        ]
        if len(areas) == 1:
            return areas, areas[0][2]
        return areas, _estimate_tissue_area(shapely.union_all(clipped), sampler)


def _estimate_tissue_area(geometry: shapely.Geometry, sampler: SpecimenMask) -> float:
    min_spacing = max(sampler.downsample / 4, _MIN_SAMPLE_SPACING_PX)
    return sum(
        polygon.area * sampler.estimate_fraction(_sample_points(polygon, min_spacing))
        for polygon in shapely.get_parts(geometry)
        if polygon.area
    )


def _sample_points(polygon: shapely.Geometry, min_spacing: float) -> np.ndarray:
    """Return (row, column) of a regular grid of points inside `polygon`; at least one."""
    left, top, right, bottom = polygon.bounds
    step = max(min_spacing, ((bottom - top) * (right - left)) ** 0.5 / _SAMPLES_PER_AXIS)
    y, x = np.mgrid[top + step / 2 : bottom + step : step, left + step / 2 : right + step : step]
    inside = shapely.contains_xy(polygon, x, y)
    if inside.any():
        return np.column_stack([y[inside], x[inside]])
    return shapely.get_coordinates(polygon.point_on_surface())[:, ::-1]
