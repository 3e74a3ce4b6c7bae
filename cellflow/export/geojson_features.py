"""Format cells as QuPath GeoJSON features, with vectorised Arrow string operations."""

import functools
import json
from collections.abc import Callable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cellflow.pipeline.config import compute_fingerprint
from cellflow.readers.qupath_frame import QuPathFrame
from cellflow.stages import CELL, NUCLEUS

# Visible on stained tissue and on a dark field. The palette repeats for further classes.
_CLASS_COLOURS = (
    *([0, 158, 115], [230, 159, 0], [0, 114, 178], [213, 35, 0], [240, 228, 66]),
    *([86, 220, 233], [150, 230, 60], [204, 0, 204], [140, 86, 40], [128, 128, 128]),
)
_PLACEHOLDER_RING = np.array([(0, 0), (0.25, 0), (0.25, 0.25), (0, 0.25), (0, 0)])


def format_features(
    cells: pa.RecordBatch, outlines: pa.Table, classes: Sequence[str], frame: QuPathFrame
) -> pa.Array:
    """Return the JSON text of a feature for each row, with the float32 columns as measurements."""
    regions = [name.removesuffix(".outline") for name in outlines.column_names[2:]]
    format_geometry = functools.partial(
        _format_geometry, outlines, _format_placeholders(cells, frame), frame
    )
    if NUCLEUS in regions and CELL in regions:
        object_type = "cell"
        geometries = [format_geometry(CELL), ',"nucleusGeometry":', format_geometry(NUCLEUS)]
    else:
        object_type, geometries = "detection", [format_geometry(regions[0])]
    cell_id = _to_strings(cells["cell_id"])
    uuid = _map_distinct(cells["image"], _format_uuid_prefix), pc.utf8_lpad(cell_id, 12, "0")
    properties = [f',"properties":{{"objectType":"{object_type}"']
    if "class" in cells.schema.names:
        properties.append(_map_distinct(cells["class"], functools.partial(_format_class, classes)))
    properties += [',"measurements":{"cell_id":', cell_id]
    properties += [
        _format_measurement(cells, c.name) for c in cells.schema if c.type == pa.float32()
    ]
    strings = '{"type":"Feature","id":"', *uuid, '","geometry":', *geometries, *properties, "}}}"
    return _concatenate_strings(*strings, null_handling="replace")


def _concatenate_strings(*strings: pa.Array | str, null_handling: str = "emit_null") -> pa.Array:
    return pc.binary_join_element_wise(*strings, "", null_handling=null_handling)


def _to_strings(numbers: pa.Array) -> pa.Array:
    return pc.cast(numbers, pa.string())


def _map_distinct(column: pa.Array, function: Callable[[str], str]) -> pa.Array:
    encoded = column.dictionary_encode()
    results = pa.array(map(function, encoded.dictionary.to_pylist()), pa.string())
    return results.take(encoded.indices)


def _format_uuid_prefix(image: str) -> str:
    """Return a UUID, which QuPath requires, without the last twelve digits: the cell_id."""
    digest = compute_fingerprint(image)
    return f"{digest[:8]}-{digest[8:12]}-8{digest[12:15]}-8000-"


def _format_class(classes: Sequence[str], name: str) -> str:
    colour = _CLASS_COLOURS[classes.index(name) % len(_CLASS_COLOURS) if name in classes else -1]
    return ',"classification":' + json.dumps({"name": name, "color": colour}, separators=(",", ":"))


def _format_measurement(cells: pa.RecordBatch, name: str) -> pa.Array:
    """Return null for a missing value: JSON has no NaN, and QuPath accepts only numbers."""
    values = pc.if_else(pc.is_finite(cells[name]), cells[name], None)
    return _concatenate_strings(f",{json.dumps(name)}:", _to_strings(values))


def _format_points(xy: np.ndarray, frame: QuPathFrame) -> pa.Array:
    columns = (_to_strings(pa.array(column)) for column in frame.to_qupath(xy).T)
    return pc.binary_join_element_wise(*columns, ",")


def _format_placeholders(cells: pa.RecordBatch, frame: QuPathFrame) -> pa.Array:
    """Return the ring for a fully occluded cell: a square too small to contain a pixel centre."""
    centres = np.rint(np.column_stack([cells[axis].to_numpy() for axis in "xy"]))
    corners = (_format_points(centres + offset, frame) for offset in _PLACEHOLDER_RING)
    return pc.binary_join_element_wise(*corners, "],[")


def _format_geometry(
    outlines: pa.Table, placeholders: pa.Array, frame: QuPathFrame, region: str
) -> pa.Array:
    cells = pa.concat_arrays(outlines[f"{region}.outline"].chunks)
    polygons, rings = cells.values, cells.values.values
    text = _format_points(rings.values.flatten().to_numpy().reshape(-1, 2), frame)
    for lists, separator in ((rings, "],["), (polygons, "]],[["), (cells, "]]],[[[")):
        text = pc.binary_join(pa.ListArray.from_arrays(lists.offsets, text), separator)
    polygon_counts = cells.value_lengths().to_numpy()
    end = f',"plane":{{"c":-1,"z":0,"t":{frame.time}}}}}' if frame.time else "}"
    is_multi = polygon_counts > 1
    return _concatenate_strings(
        pc.if_else(
            is_multi,
            '{"type":"MultiPolygon","coordinates":[[[[',
            '{"type":"Polygon","coordinates":[[[',
        ),
        pc.if_else(polygon_counts > 0, text, placeholders),
        pc.if_else(is_multi, "]]]]" + end, "]]]" + end),
    )
