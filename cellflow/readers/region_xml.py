"""Parse the annotation XML of ASAP and ImageScope."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np

from cellflow.errors import ImageError
from cellflow.segment.given.polygons import Polygons, as_ring

_ASAP_AREAS = ("Polygon", "Spline", "Rectangle")
_RECTANGLE, _ELLIPSE = "1", "2"
_IMAGESCOPE_AREAS = ("0", _RECTANGLE, _ELLIPSE)  # the others are arrows, rulers and marks
_ELLIPSE_VERTEX_COUNT = 360


class Annotation(NamedTuple):
    """One shape. A negative one is subtracted from the other shapes of its `layer`."""

    name: str
    outline: Polygons
    is_negative: bool = False
    layer: int = 0


def parse_annotation_xml(data: bytes) -> list[Annotation]:
    try:
        root = ElementTree.fromstring(data)
        if root.tag not in ("ASAP_Annotations", "Annotations"):
            raise ImageError(
                "this XML is from neither ASAP nor ImageScope; give an annotation file of either"
            )
        return list(
            _parse_asap(root) if root.tag == "ASAP_Annotations" else _parse_imagescope(root)
        )
    except (ElementTree.ParseError, ValueError, LookupError) as error:
        raise ImageError(f"the XML cannot be read ({error}); save it again") from None


def _parse_asap(root: ElementTree.Element) -> Iterator[Annotation]:
    """A spline is approximated by the polygon through its control points."""
    for annotation in root.iter("Annotation"):
        points = sorted(annotation.iter("Coordinate"), key=lambda p: int(p.get("Order", 0)))
        if points and annotation.get("Type") in _ASAP_AREAS:
            group = annotation.get("PartOfGroup", "None")
            yield Annotation(
                annotation.get("Name", "") if group == "None" else group, [[_parse_ring(points)]]
            )


def _parse_imagescope(root: ElementTree.Element) -> Iterator[Annotation]:
    for number, layer in enumerate(root.iter("Annotation"), 1):
        layer_name = _get_layer_name(layer) or f"Layer {layer.get('Id', number)}"
        for region in layer.iter("Region"):
            shape_type, points = region.get("Type", "0"), region.findall("Vertices/Vertex")
            if points and shape_type in _IMAGESCOPE_AREAS:
                ring, is_negative = _parse_ring(points), region.get("NegativeROA") == "1"
                outline = [[_expand_corners(shape_type, ring) if len(ring) == 2 else ring]]
                yield Annotation(region.get("Text") or layer_name, outline, is_negative, number)


def _get_layer_name(layer: ElementTree.Element) -> str:
    """An unnamed layer is often identified by its first attribute."""
    attributes = layer.findall("Attributes/Attribute")
    names = (attribute.get("Value") or attribute.get("Name", "") for attribute in attributes)
    return layer.get("Name") or next((name for name in names if name != "Description"), "")


def _expand_corners(shape_type: str, corners: np.ndarray) -> np.ndarray:
    """Return the ellipse or rectangle that two opposite corners define."""
    if shape_type == _ELLIPSE:
        angles = np.linspace(0, 2 * np.pi, _ELLIPSE_VERTEX_COUNT, endpoint=False)
        unit_shape = np.stack([np.cos(angles), np.sin(angles)], axis=1)
    elif shape_type == _RECTANGLE:
        unit_shape = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]])
    else:
        return corners
    return corners.mean(axis=0) + unit_shape * np.ptp(corners, axis=0) / 2


def _parse_ring(points: Iterable[ElementTree.Element]) -> np.ndarray:
    """Both programs write decimal commas where the computer's language has them."""
    return as_ring([[point.attrib[axis].replace(",", ".") for axis in "XY"] for point in points])
