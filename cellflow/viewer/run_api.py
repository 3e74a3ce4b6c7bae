"""The API's handlers for the whole run: the cohort, the gallery, labels and models."""

import json
import shlex
from collections import defaultdict
from dataclasses import replace
from datetime import datetime
from typing import TYPE_CHECKING, Any

import numpy as np
from starlette.responses import Response

from cellflow.errors import CellflowError
from cellflow.pipeline.config import Pipeline, StageConfig
from cellflow.pipeline.model import Model
from cellflow.pipeline.resolved import ResolvedPipeline
from cellflow.report.image_previews import compute_close_up_size, get_square_window
from cellflow.store import corrections, files
from cellflow.viewer import gallery, queries, slide_api
from cellflow.viewer.cohort import select_page
from cellflow.viewer.session import Session

if TYPE_CHECKING:
    from cellflow.viewer.retraining import Preview

_MAX_LISTED_INPUTS = 10


def describe_run(session: Session, query: queries.Query) -> dict[str, Any]:
    labels = session.get_labels(reload=True)
    cohort, directory = labels.cohort, session.directory
    notices = [session.applier.notice]
    if directory.unfinished_marker.exists():
        notices.append("The run has not finished. Images appear here as they complete.")
    return {
        "title": directory.root.name,
        "writable": session.is_writable,
        "notices": list(filter(None, notices)),
        "image_count": len(cohort.finished),
        "cell_count": cohort.cell_count,
        "classes": labels.classes,
        "model_classes": cohort.flagging.classes,
        "flagged": cohort.flagging.flagged,
        "label_counts": list(labels.class_counts.items()),
        "classifiers": queries.CLASSIFIERS,
        "preview": session.preview and session.preview.describe_model(labels),
        "revision": f"{labels.revision}{cohort.signature}",
    }


def list_images(session: Session, query: queries.ListingQuery) -> dict[str, Any]:
    labels = session.get_labels()
    return labels.cohort.list_images(
        query.search, query.sort, query.page, labels.image_counts, labels.classes
    )


def list_gallery(session: Session, query: queries.GalleryQuery) -> dict[str, Any]:
    cohort = session.get_labels().cohort
    ranker = gallery.Gallery(cohort, session.get_preview(query.preview))
    order = query.order if query.order in ranker.orders else next(iter(ranker.orders))
    ranked, paging = select_page(
        ranker.rank_cells(order, query.image), query.page, gallery.PAGE_SIZE
    )
    rows_by_image, items = defaultdict(list), {}
    for _, image, row in ranked:
        rows_by_image[image].append(row)
    for image, image_rows in rows_by_image.items():
        cells, rows = cohort.open_cells(image), np.sort(image_rows)
        classes = slide_api.open_classes(session, cells, query.preview)
        probabilities = slide_api.read_probabilities(session, cells, rows, query.preview)
        boxes = [cells.read_boxes(rows, region) for region in cells.record.regions]
        extents = np.max(boxes, axis=0)[:, 2:].max(axis=1).tolist()
        for index, item in enumerate(slide_api.describe_cells(cells, classes, rows)):
            size = compute_close_up_size(extents[index], cells.extents[0])
            item["box"] = get_square_window((item["y"], item["x"]), size, cells.record)
            item["probability"] = probabilities[index].get(item["label"])
            items[image, rows[index]] = item
    listing = [items[image, row] for _, image, row in ranked]
    return paging | {"order": order, "orders": list(ranker.orders.items()), "cells": listing}


class ReadOnlyError(CellflowError):
    """The request would write to a run directory that this user cannot write to."""


def _check_writable(session: Session) -> None:
    if not session.is_writable:
        raise ReadOnlyError(f"{session.directory.root} is read-only")


def save_labels(session: Session, edit: queries.LabelEdit) -> dict[str, Any]:
    _check_writable(session)
    items = ((cell.image, cell.x, cell.y, cell.label) for cell in edit.cells)
    edit_id = session.get_labels(reload=True).save_labels(items)
    session.get_labels(reload=True)
    session.schedule_updates()
    return {"id": edit_id}


def undo_labels(session: Session, edit: queries.UndoEdit) -> dict[str, Any]:
    _check_writable(session)
    was_undone = corrections.undo_edit(session.directory, edit.id)
    session.get_labels(reload=True)
    session.schedule_updates()
    return {"undone": was_undone}


def edit_classes(session: Session, edit: queries.ClassEdit) -> dict[str, Any]:
    _check_writable(session)
    with session.classes_lock:
        if edit.add is not None:
            session.get_labels(reload=True).add_class(edit.add)
        if edit.remove is not None:
            session.get_labels(reload=True).remove_class(edit.remove)
        return {"classes": session.get_labels(reload=True).classes}


def retrain_model(session: Session, query: queries.RetrainQuery) -> dict[str, Any]:
    return {"id": session.retrain_model(query.classifier).id}


def _require_preview(session: Session, query: queries.Query) -> Preview:
    if not (preview := session.get_preview(query.preview)):
        raise CellflowError("the server no longer has that model; retrain")
    return preview


def get_scores(session: Session, query: queries.Query) -> dict[str, Any]:
    return _require_preview(session, query).get_scores()


def download_model(session: Session, query: queries.Query) -> Response:
    model = _require_preview(session, query).model
    headers = {"Content-Disposition": f'attachment; filename="{model.digest[:8]}.model"'}
    return Response(model.to_bytes(), headers=headers, media_type="application/octet-stream")


def save_model(session: Session, query: queries.Query) -> dict[str, Any]:
    """Write the model to models/. The name includes its digest, so no other model is replaced."""
    _check_writable(session)
    model, directory = _require_preview(session, query).model, session.directory
    path = directory.root / "models" / f"{datetime.now():%Y-%m-%d}-{model.digest[:8]}.model"
    if not path.parent.exists():
        directory.make_directory(path.parent)
    files.write_atomic(path, model.to_bytes())
    roots = dict.fromkeys(record.input_root for record in session.get_labels().cohort.records)
    inputs = list(roots) if all(roots) and len(roots) <= _MAX_LISTED_INPUTS else ["INPUT..."]
    command = ["cellflow", "run", *inputs, "--out", str(directory.root), "--model", str(path)]
    configs, notes = _select_aggregators(session.get_labels().cohort.description, model)
    command += _list_aggregator_options(configs)
    return {"path": str(path), "command": shlex.join(command), "notes": notes}


def _select_aggregators(
    description: dict[str, Any], model: Model
) -> tuple[list[StageConfig[Any]], list[str]]:
    """Return the run's aggregators that work with `model`, and a note for each of the others."""
    assert model.card.pipeline
    pipeline, notes = Pipeline.restore(model.card.pipeline), []
    configs: list[StageConfig[Any]] = []
    for stored in description["pipeline"].get("aggregators", ()):
        if stored["name"] == "diagnosis":
            notes.append("It omits the slide classifier, which was fitted on the earlier classes.")
            continue
        config = StageConfig.restore("aggregator", stored)
        try:
            ResolvedPipeline(replace(pipeline, aggregators=(*configs, config)), model)
        except CellflowError as error:
            notes.append(f"It omits the aggregator {error}")
        else:
            configs.append(config)
    return configs, notes


def _list_aggregator_options(configs: list[StageConfig[Any]]) -> list[str]:
    """Return the options that keep these aggregators, which a new --model would reset."""
    options = ["--aggregators", ",".join(config.name for config in configs)] if configs else []
    for config in configs:
        for key, value in config.stage.model_dump(mode="json", exclude_defaults=True).items():
            options += ["--set", f"{config.name}.{key}={json.dumps(value)}"]
    return options
