"""Polygon outlines, in full-resolution pixels from the image's top left corner."""

import functools
import itertools
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from cellflow.segment.given.files import GEOJSON
from cellflow.stages import ImageError, Masks, Patch, kernel

type Rings = list[np.ndarray]
"""Closed (x, y) rings, combined by the even-odd rule."""
type Polygons = list[Rings]
"""The polygons of a shape, each an exterior ring followed by its holes."""

_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError)


@dataclass(frozen=True, slots=True)
class Shape:
    """One GeoJSON object: an annotation or a detection, with its class `label` and its `name`."""

    outline: Polygons
    nucleus: Polygons
    points: Sequence[Sequence[float]] = ()
    label: str = ""
    is_annotation: bool = False
    name: str = ""


def flatten_rings(polygons: Polygons) -> Rings:
    return [ring for polygon in polygons for ring in polygon]


def read_geojson(data: bytes) -> list[Shape]:
    """Parse a QuPath export: a FeatureCollection, a list of features or a single feature."""
    shapes = []

    def collect_feature(item: dict[str, Any]) -> dict[str, Any]:
        # Convert each feature immediately: a slide's coordinates are too large as lists.
        if item.get("geometry"):
            shapes.append(_parse_feature(item))
        return {"geometry": None} if "geometry" in item else item

    try:
        document = json.loads(data, object_hook=collect_feature)
        features = document if isinstance(document, list) else document.get("features", [document])
        if not all("geometry" in feature for feature in features):
            raise KeyError("geometry")
    except _MALFORMED as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else str(error)
        raise ImageError(
            f"the GeoJSON cannot be read ({cause:.200}); export it again as a FeatureCollection"
        ) from None
    return shapes


def _parse_feature(feature: Mapping[str, Any]) -> Shape:
    geometry, properties = feature["geometry"], feature.get("properties") or {}
    label = properties.get("classification") or ""
    if isinstance(label, dict):
        label = label.get("name") or ": ".join(label.get("names", ()))
    kind = str(properties.get("objectType") or properties.get("object_type") or feature.get("id"))
    is_annotation = not any(word in kind.lower() for word in ("cell", "detection"))
    point_coordinates = geometry["type"].endswith("Point") and geometry["coordinates"]
    points = as_ring(point_coordinates).tolist() if point_coordinates else ()
    nucleus = _parse_polygons(feature["nucleusGeometry"]) if feature.get("nucleusGeometry") else []
    name = str(properties.get("name") or "")
    return Shape(_parse_polygons(geometry), nucleus, points, str(label), is_annotation, name)


def _parse_polygons(geometry: Mapping[str, Any]) -> Polygons:
    if geometry["type"] == "GeometryCollection":
        return [polygon for member in geometry["geometries"] for polygon in _parse_polygons(member)]
    if not geometry["type"].endswith("Polygon"):
        return []
    polygons = (
        [geometry["coordinates"]] if geometry["type"] == "Polygon" else geometry["coordinates"]
    )
    return [list(map(as_ring, polygon)) for polygon in polygons if polygon]


def as_ring(coordinates: Any) -> np.ndarray:
    ring = np.ascontiguousarray(np.array(coordinates, float, ndmin=2)[:, [0, 1]])
    if ring.ndim != 2 or not (np.abs(ring) < 2**30).all():
        raise ValueError("coordinates must be finite and below 2**30")
    return ring


def read_contour(data: bytes) -> np.ndarray:
    """Parse a SIPaKMeD .dat file, which has one x,y pair per line."""
    try:
        return as_ring([line.split(b",") for line in data.split()])
    except ValueError, IndexError:
        raise ImageError("a contour file must have one x,y on each line") from None


class CellOutlines:
    """The cells among an image's polygons. `has_nuclei` is true if any has a separate nucleus."""

    def __init__(self, shapes: list[Shape]) -> None:
        self._shapes, self.has_nuclei = shapes, any(shape.nucleus for shape in shapes)
        rings = [flatten_rings(shape.outline + shape.nucleus) for shape in shapes]
        points = np.concatenate([np.empty((0, 2)), *itertools.chain.from_iterable(rings)])
        starts = np.cumsum([0, *(sum(map(len, shape_rings)) for shape_rings in rings)])[:-1]
        self._low, self._high = (end.reduceat(points, starts) for end in (np.minimum, np.maximum))

    @classmethod
    def from_companions(cls, companions: Mapping[str, Any]) -> CellOutlines:
        if GEOJSON in companions:
            return _parse_geojson_cells(companions[GEOJSON])
        rings = {kind: [[read_contour(data)]] for kind, data in companions.items()}
        numbers = sorted(kind.removeprefix("nuc") for kind in rings if kind.startswith("nuc"))
        pairs = ((rings.get(f"cyt{number}"), rings[f"nuc{number}"]) for number in numbers)
        return cls(
            [Shape(cell, nucleus) if cell else Shape(nucleus, []) for cell, nucleus in pairs]
        )

    def find_intersecting(self, patch: Patch) -> list[Shape]:
        """Return the shapes whose bounding box intersects the patch."""
        start = np.array(patch.origin[::-1]) * patch.scale
        end = start + np.array(patch.shape[::-1]) * patch.scale
        intersects = ((self._high >= start) & (self._low <= end)).all(axis=1)
        return [self._shapes[index] for index in np.flatnonzero(intersects)]


@functools.lru_cache(maxsize=1)
def _parse_geojson_cells(data: bytes) -> CellOutlines:
    """Parse the cells. If there are detections, annotations are ROIs and are excluded."""
    shapes = [shape for shape in read_geojson(data) if shape.outline]
    return CellOutlines([shape for shape in shapes if not shape.is_annotation] or shapes)


def compute_centroid(polygons: Polygons) -> np.ndarray:
    """Return the (x, y) centroid of the polygons, excluding their holes."""
    total = np.zeros(3)
    for outer, *holes in polygons:
        total += _compute_ring_moments(outer) - sum(map(_compute_ring_moments, holes))
    return total[1:] / total[0] if total[0] > 0 else polygons[0][0].mean(axis=0)


@kernel
def _compute_ring_moments(ring: np.ndarray) -> np.ndarray:
    """Return a ring's area and first moments in x and y, independent of its winding order."""
    area = x = y = 0.0
    left, top = ring[0]
    for i in range(len(ring)):
        x0, y0 = ring[i - 1, 0] - left, ring[i - 1, 1] - top
        x1, y1 = ring[i, 0] - left, ring[i, 1] - top
        triangle = (x0 * y1 - x1 * y0) / 2
        area, x, y = area + triangle, x + triangle * (x0 + x1) / 3, y + triangle * (y0 + y1) / 3
    sign = 1.0 if area > 0 else -1.0
    return np.array([sign * area, sign * (x + area * left), sign * (y + area * top)])


def rasterize_outlines(outlines: Sequence[Rings], patch: Patch) -> Masks:
    """Return, for each outline, the mask of the patch's pixels whose centres are inside it."""
    return Masks.from_crops(_rasterize_rings(rings, patch) for rings in outlines)


def _rasterize_rings(rings: Rings, patch: Patch) -> tuple[int, int, np.ndarray]:
    corner = np.array(patch.origin[::-1])
    points = np.concatenate(rings) / patch.scale - corner
    low = np.maximum(np.floor(points.min(axis=0)), 0).astype(int)
    high = np.minimum(np.ceil(points.max(axis=0)), patch.shape[::-1]).astype(int)
    if (high <= low).any():
        return 0, 0, np.zeros((0, 0), bool)
    crossings = np.zeros((high - low)[::-1], np.uint8)
    left, top = (corner + low).tolist()
    for ring in rings:
        _mark_crossings(crossings, ring / patch.scale - 0.5, top, left)
    mask = np.bitwise_xor.accumulate(crossings, axis=1)
    rows, columns = np.flatnonzero(mask.any(axis=1)), np.flatnonzero(mask.any(axis=0))
    if not len(rows):
        return 0, 0, np.zeros((0, 0), bool)
    tight = mask[rows[0] : rows[-1] + 1, columns[0] : columns[-1] + 1]
    return low[1] + rows[0], low[0] + columns[0], tight


@kernel
def _mark_crossings(crossings: np.ndarray, ring: np.ndarray, top: int, left: int) -> None:
    """Toggle, in each row, the first pixel to the right of each edge."""
    height, width = crossings.shape
    for i in range(len(ring)):
        x0, y0, x1, y1 = ring[i - 1, 0], ring[i - 1, 1], ring[i, 0], ring[i, 1]
        first, last = int(np.ceil(min(y0, y1))), int(np.ceil(max(y0, y1)))
        for y in range(max(first, top), min(last, top + height)):
            x = max(int(np.ceil(x0 + (y - y0) * (x1 - x0) / (y1 - y0))) - left, 0)
            if x < width:
                crossings[y - top, x] ^= 1


@kernel
def points_in_ring(points: np.ndarray, ring: np.ndarray) -> np.ndarray:
    """Test (x, y) points against a ring, with the same boundary rule as `rasterize_outlines`."""
    inside = np.zeros(len(points), np.bool_)
    for i in range(len(ring)):
        x0, y0, x1, y1 = ring[i - 1, 0], ring[i - 1, 1], ring[i, 0], ring[i, 1]
        for p in range(len(points)):
            x, y = points[p, 0], points[p, 1]
            if (y0 <= y) != (y1 <= y) and x >= x0 + (y - y0) * (x1 - x0) / (y1 - y0):
                inside[p] = not inside[p]
    return inside
