"""Read regions of interest from QuPath, ASAP and ImageScope files, and match them to images."""

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import numpy as np
import shapely

from cellflow.errors import CellflowError, ImageError
from cellflow.readers.pairing import FilesByScene, find_files, pair_files, select_scene_file
from cellflow.readers.qupath_frame import QuPathFrame
from cellflow.readers.region_xml import Annotation, parse_annotation_xml
from cellflow.readers.validation import MAX_SIDE_PX
from cellflow.segment.given.polygons import Polygons, read_geojson
from cellflow.tables.values import compute_spelling_key, unify_spellings

SUFFIXES = (".geojson", ".json", ".xml")
type Regions = dict[str, shapely.Polygon | shapely.MultiPolygon]
"""Geometries by name, in full-resolution pixels with the origin at the image's corner."""

MAX_CROSSINGS = 20_000
_DEFAULT_NAME, _REMAINDER_NAME = "Region", "Rest"


def read_regions(path: str | Path, frame: QuPathFrame | None = None) -> Regions:
    """Read the regions of an annotation file.

    Parameters
    ----------
    path : str or Path
        A QuPath GeoJSON file, or an ASAP or ImageScope XML file.
    frame : QuPathFrame, optional
        The time point and orientation of the image, which apply to GeoJSON.

    Returns
    -------
    dict
        A valid shapely geometry for each region name. Shapes of one name are merged, and regions
        may overlap. A file with only negative shapes gives one region, "Rest", which extends beyond
        any image.
    """
    path = Path(path)
    try:
        data = path.read_bytes()
        annotations = (
            parse_annotation_xml(data)
            if path.suffix.lower() == ".xml"
            else _parse_geojson(data, frame)
        )
        regions = _combine_shapes(
            [
                (annotation, area)
                for annotation in annotations
                if (area := _to_geometry(annotation.outline))
            ]
        )
    except ImageError as error:
        raise ImageError(f"{path.name}: {error}") from None
    if not regions:
        raise ImageError(
            f"{path.name} has no annotation with an area; points, lines and cells are not regions"
        )
    return regions


def compute_name_key(name: str) -> str:
    """Return a key that all spellings of a region's name share, whatever their case and spacing.

    >>> compute_name_key("Tumour  Margin 2"), compute_name_key("core 1 2")
    ('tumourmargin2', 'core1 2')
    """
    return re.sub(r"(?<!\d) | (?!\d)", "", compute_spelling_key(" ".join(name.split()))).casefold()


def _parse_geojson(data: bytes, frame: QuPathFrame | None) -> Iterator[Annotation]:
    """QuPath's class Ignore* marks areas to exclude."""
    for shape in read_geojson(frame.convert_geojson(data) if frame else data):
        if shape.is_annotation:
            name = shape.name or shape.label.removesuffix("*")
            yield Annotation(name, shape.outline, is_negative=shape.label.lower() == "ignore*")


def _to_geometry(outline: Polygons) -> shapely.Geometry:
    """A self-intersecting outline is replaced by the area that it encloses."""
    polygons = [
        shapely.Polygon(outer, [hole for hole in holes if len(hole) > 2])
        for outer, *holes in outline
        if len(outer) > 2
    ]
    for polygon in polygons:
        if not polygon.is_valid:
            _check_crossings(polygon)
    return shapely.union_all(shapely.make_valid(polygons, method="structure", keep_collapsed=False))


def _check_crossings(polygon: shapely.Polygon) -> None:
    """`make_valid` takes time per intersection, and n vertices can have O(n²) of them."""
    rings = map(shapely.get_coordinates, shapely.get_rings(polygon))
    ends = np.concatenate([np.stack([ring[:-1], ring[1:]], axis=1) for ring in rings])
    edges = np.asarray(shapely.linestrings(ends))
    tree, crossing_count = shapely.STRtree(edges), 0
    for batch in np.split(edges, 2 ** np.arange(len(edges).bit_length())):
        crossing_count += tree.query(batch, "crosses").shape[1]
        if crossing_count > 2 * MAX_CROSSINGS:
            raise ImageError(f"an outline crosses itself over {MAX_CROSSINGS:,} times; redraw it")


def _combine_shapes(shapes: list[tuple[Annotation, shapely.Geometry]]) -> Regions:
    positive = [(annotation, area) for annotation, area in shapes if not annotation.is_negative]
    negative = [(annotation, area) for annotation, area in shapes if annotation.is_negative]
    if negative and not positive:
        positive = [(Annotation(_REMAINDER_NAME, []), shapely.box(0, 0, MAX_SIDE_PX, MAX_SIDE_PX))]
    layers = {annotation.layer for annotation, _ in positive}
    tree = shapely.STRtree([area for _, area in negative])
    by_name, numbers = defaultdict(list), itertools.count(1)
    names = [
        " ".join(item.name.split()) or f"{_DEFAULT_NAME} {next(numbers)}" for item, _ in positive
    ]
    names = unify_spellings(names, compute_name_key)
    for name, (annotation, area) in zip(names, positive, strict=True):
        overlapping = (negative[index] for index in tree.query(area))
        # A negative shape applies to its own layer, or to all if that layer has no positive shape.
        # A region that lies entirely inside a negative shape is an island, and is kept.
        holes = [
            hole
            for other, hole in overlapping
            if other.layer == annotation.layer or other.layer not in layers
        ]
        excluded = shapely.union_all([hole for hole in holes if not hole.contains_properly(area)])
        by_name[name].append(area - excluded)
    joined = {name: shapely.union_all(areas) for name, areas in by_name.items()}
    return {name: area for name, area in joined.items() if area.area}


@dataclass(frozen=True)
class RegionFiles:
    """The region file of each image: `path` itself, or a matching file in that directory."""

    path: Path
    by_image: dict[str, FilesByScene] = field(default_factory=dict)

    @classmethod
    def find(cls, path: str | Path, images: Iterable[str]) -> Self:
        """Match files to `images`, which are the names of the input files without scenes."""
        path = Path(path).absolute()
        if not path.exists():
            raise CellflowError(f"the regions path {path} does not exist")
        if not path.is_dir():
            read_regions(path)  # refuse an invalid file before any work starts
            return cls(path)
        by_image = pair_files(path, find_files(path, SUFFIXES), images)
        if not by_image:
            raise CellflowError(
                f"no file in {path} is named after an image; a.svs needs a.geojson or a.xml"
            )
        return cls(path, by_image)

    def get_path(self, image: str, scene: str = "") -> Path | None:
        """Return the file of an image, or None. A file that names no scene applies to all."""
        if not self.by_image:
            return self.path
        return select_scene_file(self.by_image.get(image, {}), scene)
