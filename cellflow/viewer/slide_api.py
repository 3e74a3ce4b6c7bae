"""The API's handlers for one image: its metadata, tiles and cells."""

import functools
import math
from typing import Any

import numpy as np
import shapely
from starlette.responses import Response

from cellflow.arrays.box import Box
from cellflow.errors import CellflowError
from cellflow.pipeline.config import compute_fingerprint
from cellflow.store import aggregation, rois
from cellflow.store.records import ImageRecord
from cellflow.viewer import overlay, queries
from cellflow.viewer.cells import ImageCells
from cellflow.viewer.labelling import CellClasses
from cellflow.viewer.pixels import Channel, ImageOfflineError, open_pixels
from cellflow.viewer.session import Session

# The density of a larger image would need a prediction for millions of cells.
_MAX_PREVIEW_DENSITY_CELLS = 50_000
_CENTRE_TOLERANCE = 0.05  # exceeds the rounding error of the index's float32 coordinates
_THUMBNAIL_SIZE, _MAX_WINDOW_SIZE = 300, 320
_NON_MEASUREMENTS = {"image", "cell_id", "x", "y", "class", "class_source", "predicted_class"}


def open_classes(session: Session, cells: ImageCells, preview_id: str | None) -> CellClasses:
    if preview := session.get_preview(preview_id):
        predict_classes = functools.partial(preview.predict_classes, cells)
        return CellClasses(cells, session.get_labels(), predict_classes, preview.classes)
    return CellClasses(cells, session.get_labels())


def _open_cells(session: Session, query: queries.ImageQuery) -> ImageCells:
    return session.get_labels().cohort.open_cells(query.image)


def describe_image(session: Session, query: queries.ImageQuery) -> dict[str, Any]:
    labels = session.get_labels(reload=True)
    cells = labels.cohort.open_cells(query.image)
    record, preview = cells.record, session.get_preview(query.preview)
    try:
        pixels = open_pixels(session.directory, record)
        pixel_info = {"channels": pixels.channel_settings, "notice": pixels.notice}
    except ImageOfflineError as error:
        pixel_info = {"channels": [], "offline": str(error)}
    previews_density = record.row_count <= _MAX_PREVIEW_DENSITY_CELLS
    classes = open_classes(session, cells, query.preview)
    density_zooms = (
        z for z in range(4, -17, -1) if overlay.select_style(cells, 2.0**-z) == "density"
    )
    excluded = _NON_MEASUREMENTS | record.covariates.keys()
    revision = labels.get_image_revision(record.image), labels.classes, repr(cells.table.key)
    return {
        **{name: getattr(record, name) for name in ("image", "height", "width", "mpp", "regions")},
        **pixel_info,
        **labels.cohort.get_neighbours(record.image),
        "cell_size": float(cells.extents[0]),
        "max_density_zoom": next(density_zooms, -99),
        "previews_density": previews_density,
        "counts": classes.count_classes() if previews_density or not preview else [],
        "columns": [name for name in cells.table.schema.names if name not in excluded],
        "layers": _list_layers(session, record),
        "revision": compute_fingerprint(revision),
    }


def _list_layers(session: Session, record: ImageRecord) -> list[dict[str, Any]]:
    outlines = aggregation.load_outlines(session.directory, record)
    layers = [("outline", name, geometry) for name, geometry in outlines.items()]
    if roi_set := rois.load_rois(session.directory, record):
        layers += [("roi", name, roi_set.get_geometry(i)) for i, name in enumerate(roi_set.names)]
    return [
        {"kind": kind, "name": name, "geometry": geometry.__geo_interface__}
        for kind, name, geometry in layers
        if not geometry.is_empty
    ]


def render_pixel_tile(session: Session, query: queries.PixelQuery) -> Response:
    pixels = open_pixels(session.directory, session.get_labels().cohort.get_record(query.image))
    channels = None if query.channel is None else [Channel(*item) for item in query.channel]
    tile = 2**-query.zoom, query.column, query.row
    return Response(pixels.render_tile(tile, channels), media_type="image/jpeg")


def render_thumbnail(session: Session, query: queries.ImageQuery) -> Response:
    record = session.get_labels().cohort.get_record(query.image)
    box = Box(0, 0, record.height, record.width)
    jpeg = open_pixels(session.directory, record).render_window(box, _THUMBNAIL_SIZE)
    return Response(jpeg, media_type="image/jpeg")


def render_window(session: Session, query: queries.WindowQuery) -> Response:
    record = session.get_labels().cohort.get_record(query.image)
    box = Box(
        query.top, query.left, min(query.bottom, record.height), min(query.right, record.width)
    )
    if not box.area:
        raise CellflowError(f"the window {tuple(box)} is empty or outside the image")
    jpeg = open_pixels(session.directory, record).render_window(box, _MAX_WINDOW_SIZE)
    return Response(jpeg, media_type="image/jpeg")


def _parse_colours(colours: list[str]) -> np.ndarray:
    return np.frombuffer(bytes.fromhex("".join(colours)), np.uint8).reshape(-1, 3)


def render_overlay_tile(session: Session, query: queries.OverlayQuery) -> Response:
    cells, downsample = _open_cells(session, query), 2.0**-query.zoom
    is_density = overlay.select_style(cells, downsample) == "density"
    is_too_large = is_density and cells.record.row_count > _MAX_PREVIEW_DENSITY_CELLS
    classes = open_classes(session, cells, None if is_too_large else query.preview)
    colours = dict(query.palette.labels)
    is_visible = np.array([name in colours for name in classes.names])
    if query.colour:
        column = cells.read_column(query.colour)
        if column.categories is None:
            colouring = overlay.Colouring.from_numbers(column)
        else:
            colouring = overlay.Colouring.from_categories(
                column, _parse_colours(query.palette.categories or ["ffffff"])
            )
        if not is_visible.all():
            colouring = colouring.filter_cells(lambda rows: is_visible[classes.get_codes(rows)])
    else:
        palette = _parse_colours([colours.get(name, "000000") for name in classes.names])
        lookup = np.where(is_visible, np.arange(len(palette)), overlay.HIDDEN).astype(np.int16)
        has_classes = session.get_preview(query.preview) is not None
        has_classes = (
            not is_too_large if has_classes else bool(session.get_labels().cohort.flagging.classes)
        )
        style = "mode" if has_classes else "count"
        colouring = overlay.Colouring(
            palette, lambda rows: lookup.take(classes.get_codes(rows)), style
        )
    regions = [name for name in cells.record.regions if name in query.region]
    labelled_rows = classes.labelled_rows[:0] if query.colour else classes.labelled_rows
    tile = downsample, query.column, query.row
    png = overlay.render_overlay(cells, tile, colouring, labelled_rows, regions)
    return Response(png, media_type="image/png")


def describe_legend(session: Session, query: queries.LegendQuery) -> dict[str, Any]:
    column = _open_cells(session, query).read_column(query.column)
    if column.categories is not None:
        return {"column": query.column, "categories": column.categories}
    scale = overlay.COLOUR_SCALE.tolist()
    return {"column": query.column, "range": column.value_range, "scale": scale}


def select_cells(session: Session, query: queries.SelectionQuery) -> dict[str, Any]:
    cells = _open_cells(session, query)
    classes = open_classes(session, cells, query.preview)
    if query.polygon:
        polygon = shapely.make_valid(shapely.Polygon(query.polygon))
        left, top, right, bottom = map(math.floor, polygon.bounds)
        rows = cells.index.query_box(Box(top, left, bottom, right).pad(2))
        shapely.prepare(polygon)
        rows = rows[
            shapely.contains_xy(polygon, cells.index.x[rows] + 0.5, cells.index.y[rows] + 0.5)
        ]
        if len(rows) > queries.MAX_SELECTED_CELLS:
            raise CellflowError(
                f"the lasso holds {len(rows):,} cells, and the limit is "
                f"{queries.MAX_SELECTED_CELLS:,}; draw a smaller one"
            )
    elif query.centre:
        rows = cells.index.find_nearest(*query.centre, _CENTRE_TOLERANCE)
        rows = rows if len(rows) else cells.find_cell(*query.centre, 1)
    elif query.point:
        rows = cells.find_cell(*query.point, query.tolerance)
    else:
        raise CellflowError("a selection needs a point, a centre or a polygon")
    if query.visible is not None and not query.centre:
        rows = rows[
            np.array([name in query.visible for name in classes.names])[classes.get_codes(rows)]
        ]
    details = describe_details(session, cells, rows, query.preview) if len(rows) == 1 else None
    return {"cells": describe_cells(cells, classes, rows), "details": details}


def describe_cells(cells: ImageCells, classes: CellClasses, rows: np.ndarray) -> list[dict]:
    """Return the position, class and outline of each of the ascending `rows`."""
    outlines = cells.trace_outlines(rows, cells.record.regions[0], 2 if len(rows) < 100 else 1)
    codes, is_labelled = classes.get_codes(rows), np.isin(rows, classes.labelled_rows)
    return [
        {
            "image": cells.record.image,
            "x": x,
            "y": y,
            "label": classes.names[codes[index]],
            "is_labelled": bool(is_labelled[index]),
            "outline": [ring.round(2).tolist() for ring in outlines[index]],
        }
        for index, (y, x) in enumerate(cells.read_centres(rows).tolist())
    ]


def read_probabilities(
    session: Session, cells: ImageCells, rows: np.ndarray, preview_id: str | None
) -> list[dict[str, float]]:
    """Return each row's probability by class, from the previewed model or else the run's."""
    if preview := session.get_preview(preview_id):
        if not preview.is_applicable(cells.record):
            return [{}] * len(rows)
        matrix = preview.predict_rows(cells, rows)[1].tolist()
        return [dict(zip(preview.classes, values, strict=True)) for values in matrix]
    names = (f"p_{name}" for name in session.get_labels().cohort.flagging.classes)
    if not (columns := tuple(name for name in names if name in cells.table.schema.names)):
        return [{}] * len(rows)
    return [
        {name.removeprefix("p_"): value for name, value in values.items() if value is not None}
        for values in cells.table.take_rows(rows, columns).to_pylist()
    ]


def describe_details(
    session: Session, cells: ImageCells, rows: np.ndarray, preview_id: str | None
) -> dict[str, Any]:
    [values] = cells.table.take_rows(rows).to_pylist()
    [probabilities] = read_probabilities(session, cells, rows, preview_id)
    model_classes = session.get_labels().cohort.flagging.classes
    excluded = _NON_MEASUREMENTS | {f"p_{name}" for name in model_classes}
    return {
        "cell_id": values["cell_id"],
        "probabilities": list(probabilities.items()),
        "values": [
            (name, None if isinstance(value, float) and not math.isfinite(value) else value)
            for name, value in values.items()
            if name not in excluded
        ],
    }
