"""Convert between cellflow's coordinates and QuPath's.

cellflow analyses a JPEG after applying its EXIF orientation, and each time point as a scene.
QuPath shows the stored pixels, and keeps the time point in each geometry's `plane`.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from cellflow.errors import CellflowError
from cellflow.readers.opening import list_scenes
from cellflow.readers.paths import as_path
from cellflow.readers.planes import Orientation
from cellflow.segment.given.files import EXPORT_PREFIX

_JPEG_SUFFIXES = (".jpg", ".jpeg", ".jfif")
_TIME_IN_SCENE = re.compile(r"(?:^|_)t(\d+)(?:_|$)")
_TIME_IN_PLANE = re.compile(rb'"t"\s*:\s*(\d{1,9})')
_GEOMETRY_KEYS = ("geometry", "nucleusGeometry")


class QuPathFrame(NamedTuple):
    """The time index of a scene, or None, and the orientation and stored size of a JPEG."""

    time: int | None = None
    orientation: Orientation | None = None
    stored_size: tuple[int, int] = (0, 0)

    @classmethod
    def from_image(cls, path: str | Path, scene: str = "") -> Self:
        """Read the header of a JPEG. A file that cannot be read counts as unrotated."""
        time = int(match[1]) if (match := _TIME_IN_SCENE.search(scene)) else None
        if str(path).lower().endswith(_JPEG_SUFFIXES):
            from cellflow.readers.raster import read_jpeg_orientation

            with suppress(OSError, CellflowError):
                tag_value, height, width = read_jpeg_orientation(as_path(path))
                if orientation := Orientation.from_tag(tag_value):
                    return cls(time, orientation, (width, height))
        return cls(time)

    def to_qupath(self, xy: np.ndarray) -> np.ndarray:
        """Map (..., 2) points, whose origin is the image's corner, to the stored frame."""
        if not self.orientation:
            return xy
        return self._flip_points(xy[..., ::-1] if self.orientation.transpose else xy)

    def from_qupath(self, xy: np.ndarray) -> np.ndarray:
        """Invert `to_qupath`."""
        if not self.orientation:
            return xy
        xy = self._flip_points(xy)
        return xy[..., ::-1] if self.orientation.transpose else xy

    def _flip_points(self, xy: np.ndarray) -> np.ndarray:
        assert self.orientation
        is_flipped = self.orientation.flip_columns, self.orientation.flip_rows
        return np.where(is_flipped, np.subtract(self.stored_size, xy), xy)

    def convert_geojson(self, data: bytes, *, default_time: int | None = None) -> bytes:
        """Return QuPath's GeoJSON in cellflow's frame, without the features of other time points.

        QuPath omits `plane` at time 0. A file that has no plane at all belongs to `default_time`,
        or to every time point if that is None. Malformed input is returned unchanged.
        """
        if data.startswith(EXPORT_PREFIX) and b"cellflow_crc32" not in data[-64:]:
            return data  # an export from before the checksum is in cellflow's own frame
        has_planes = b'"plane"' in data
        if self.time is not None and not has_planes and default_time not in (None, self.time):
            return b"[]"
        if not self.orientation and not (has_planes and self.time is not None):
            return data
        with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
            document = json.loads(data)
            features = (
                document if isinstance(document, list) else document.get("features", [document])
            )
            times = [((f["geometry"] or {}).get("plane") or {}).get("t", 0) for f in features]
            if self.time is not None and (any(times) or default_time is not None):
                features = [f for f, time in zip(features, times, strict=True) if time == self.time]
            for geometry in (feature.get(key) for feature in features for key in _GEOMETRY_KEYS):
                self._convert_geometry(geometry or {})
            return json.dumps(features).encode()
        return data

    def _convert_geometry(self, geometry: dict[str, Any]) -> None:
        for member in geometry.get("geometries", ()):
            self._convert_geometry(member)
        if self.orientation and "coordinates" in geometry:
            geometry["coordinates"] = self._convert_coordinates(geometry["coordinates"])

    def _convert_coordinates(self, coordinates: list[Any]) -> list[Any]:
        first = coordinates[0] if coordinates else []
        if isinstance(first, list) and (not first or isinstance(first[0], list)):
            return list(map(self._convert_coordinates, coordinates))
        return self.from_qupath(np.array(coordinates, float)[..., :2]).tolist()


def split_geojson_by_scene(data: bytes, image_path: str, scene: str) -> Iterator[tuple[str, bytes]]:
    """Yield each scene that a QuPath file annotates, with its features in cellflow's frame.

    `scene` is the one that the file's name gives. If it has no time point and the image is a time
    series, each feature goes to the time point of its plane.
    """
    frame, names = QuPathFrame.from_image(image_path, scene), set()
    if image_path and frame.time is None and not frame.orientation:
        with suppress(OSError, CellflowError):  # reported when the image is measured
            names = {info.scene for info in list_scenes(image_path)}
    prefix = f"{scene}_" if f"{scene}_t0" in names else ""
    if f"{prefix}t0" not in names:
        yield scene, frame.convert_geojson(data)
        return
    for time in sorted({0, *map(int, _TIME_IN_PLANE.findall(data))}):
        yield f"{prefix}t{time}", QuPathFrame(time).convert_geojson(data, default_time=0)
