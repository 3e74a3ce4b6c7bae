"""A partition's previews file: a script that passes JPEGs and cell data to the report page.

The JSON keys and the order of the `PreviewMetrics` fields are part of the stored format.
"""

import functools
import json
import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from cellflow.arrays.box import Box
from cellflow.arrays.cell_batch import CellBatch
from cellflow.pipeline.config import compute_fingerprint
from cellflow.processing.resampled_image import ResampledImage
from cellflow.report.cell_sampling import CellSampler, CellSummary
from cellflow.report.html import to_script_json
from cellflow.report.image_previews import (
    ImagePreviews,
    compute_close_up_size,
    get_preview_budget,
    get_square_window,
    is_shown_whole,
)
from cellflow.report.rendering import encode_base64
from cellflow.report.stored_cells import PartitionCells
from cellflow.store import files
from cellflow.store.masks import pack_masks
from cellflow.store.records import ImageRecord, Partition
from cellflow.store.run_directory import RunDirectory

_OUTLINE_RESOLUTION = 1000
_SCRIPT_PREFIX, _SCRIPT_SUFFIX = "addPictures(", ");\n"


class PreviewMetrics(NamedTuple):
    """An image's values for the cohort table, stored in its record.

    `fingerprint` identifies the results and flagged classes that the previews show, and `error`
    says why some are missing. `mean_score` is the mean of `CellSummary.scores`. The four after
    `drift` are from `quality.measure_image_quality`.
    """

    fingerprint: str = ""
    error: str = ""
    mean_score: float | None = None
    nucleus_px: float | None = None
    drift: float | None = None
    sharpness: float | None = None
    strength: float | None = None
    red: float | None = None
    blue: float | None = None
    mean_probabilities: Sequence[float] = ()


@dataclass
class _Means:
    """Accumulates means over the `cell_count` cells of an image."""

    cell_count: int
    score: float = 0.0
    diameter: float = 0.0
    probabilities: Any = 0.0

    def add_cells(self, cells: CellSummary) -> None:
        count = self.cell_count or 1
        self.score += float(cells.scores.sum()) / count
        self.diameter += float(cells.diameters.sum()) / count
        self.probabilities += cells.probabilities.sum(axis=0, dtype=float) / count


class _Selection(NamedTuple):
    """What the page shows of one image. `galleries` are entries of the previews file."""

    means: _Means
    sample_boxes: Sequence[Box]
    close_up_boxes: Sequence[Box] = ()
    gallery_rows: Sequence[int] = ()
    galleries: dict[str, Any] | None = None


@functools.lru_cache(maxsize=64)
def _compute_preview_fingerprint(stages: tuple[str, ...], flagged_classes: tuple[str, ...]) -> str:
    return compute_fingerprint(stages, flagged_classes)[:8]


def mark_previews_failed(
    partition: Partition, flagged_classes: tuple[str, ...], error: str
) -> None:
    """Later runs do not retry failed previews; `cellflow report` does."""
    for record in partition.finished:
        fingerprint = _compute_preview_fingerprint(record.stage_fingerprints, flagged_classes)
        record.preview_metrics = tuple(PreviewMetrics(fingerprint, error or "unknown error"))


def find_stale_partitions(
    directory: RunDirectory,
    partitions: Iterable[Partition],
    flagged_classes: tuple[str, ...],
    *,
    include_failed: bool,
) -> list[Partition]:
    """Return those whose previews are missing, or show other results or flagged classes."""
    file_names = set(files.list_names(directory.previews_directory))

    def is_stale(partition: Partition, record: ImageRecord) -> bool:
        fingerprint, error = record.preview_metrics[:2] or ("", "")
        if fingerprint != _compute_preview_fingerprint(record.stage_fingerprints, flagged_classes):
            return True
        return include_failed if error else f"{partition.name}.js" not in file_names

    return [p for p in partitions if any(is_stale(p, record) for record in p.finished)]


def build_preview_script(
    partition: Partition,
    cells: PartitionCells,
    open_pixels: Callable[[ImageRecord], AbstractContextManager[ResampledImage]],
    earlier_paths: Iterable[Path],
) -> tuple[str, list[tuple]]:
    """Return the previews file's text, and the `preview_metrics` of each finished image.

    JPEGs in the previews files `earlier_paths` are reused, so `open_pixels` is called only for
    missing ones. If it fails, cells and outlines are shown without pixels.
    """
    earlier = {entry["image"]: entry for path in earlier_paths for entry in _read_entries(path)}
    entries, summaries, metrics = [], [], []
    for index, record in enumerate(partition.finished):
        selection = _select_previews(record, cells.iter_summaries(index))
        input_key = f"{record.input_fingerprint} {record.mpp} {record.stage_fingerprints[0]}"
        previews, error = ImagePreviews(record), ""
        if (entry := earlier.get(record.image)) and entry["basis"] == input_key:
            windows = {Box(*view[:4]): view[4] for view in entry["views"]}
            previews = ImagePreviews(record, entry["look"], windows)
        try:
            if previews.needs_pixels(selection.close_up_boxes):
                with open_pixels(record) as image:
                    previews.render_missing(image, selection.sample_boxes, selection.close_up_boxes)
        except Exception as cause:
            error = getattr(cause, "strerror", None) or str(cause) or repr(cause)
        chunks = [_filter_shown(c, selection, previews) for c in cells.iter_summaries(index)]
        summaries.append(CellSummary.join(chunks) if chunks[1:] else chunks[0])
        boxes = dict.fromkeys([*previews.sample_boxes, *selection.close_up_boxes])
        if error:  # the image may be gone, so no earlier window can be rendered again
            boxes |= previews.windows
        entries.append(
            {
                "image": record.image,
                "basis": input_key,
                "scale": record.scale,
                "count": len(summaries[-1].rows),
                "outlines": _encode_outlines(cells.load_outlines(record), record),
                "look": previews.overview,
                "views": [(*b, previews.windows[b]) for b in boxes if b in previews.windows],
                **(selection.galleries or {}),
            }
        )
        fingerprint = _compute_preview_fingerprint(record.stage_fingerprints, cells.flagged_classes)
        means = round(selection.means.score, 6), round(selection.means.diameter, 2)
        probabilities = [round(p, 6) for p in selection.means.probabilities.tolist() if p >= 0]
        drift = None if math.isnan(cells.drifts[index]) else round(float(cells.drifts[index]), 2)
        metrics.append(
            (
                fingerprint,
                error,
                *means,
                drift,
                *previews.quality,
                probabilities if record.row_count else [],
            )
        )
    shown = CellSummary.join(summaries)
    data = {
        "unit": partition.name,
        "classes": cells.classes,
        "flagged": cells.flagged_classes,
        "images": entries,
        "cells": {
            "ids": encode_base64((shown.rows + 1).astype("<i4")),
            "centres": encode_base64(shown.centres.astype("<f4")),
            "classes": encode_base64(shown.classes.astype("<i2")),
            "probabilities": encode_base64(shown.probabilities.astype("<f4")),
            "values": {
                name: encode_base64(column.astype("<f4"))
                for name, column in zip(cells.value_columns, shown.values.T, strict=True)
            },
            "masks": encode_masks(cells.read_masks([summary.rows for summary in summaries])),
        },
    }
    return f"{_SCRIPT_PREFIX}{to_script_json(data)}{_SCRIPT_SUFFIX}", metrics


def encode_masks(batch: CellBatch) -> list[dict[str, str]]:
    """Return each region's boxes and packed masks, from which the page traces outlines."""
    return [
        {
            "boxes": encode_base64(m.boxes.astype("<i4")),
            "bits": encode_base64(pack_masks(m)[1]),
        }
        for m in batch.cells.masks.values()
    ]


def _encode_outlines(outlines: dict[str, Any], record: ImageRecord) -> list[tuple[str, list]]:
    """Return each area's name and rings, as flat lists of x and y, simplified for a thumbnail."""
    if not outlines:
        return []
    import shapely

    tolerance, encoded = max(record.height, record.width) / _OUTLINE_RESOLUTION, []
    for name, area in outlines.items():
        polygons = shapely.get_parts(shapely.get_parts(area.simplify(tolerance)))
        rings = (ring for ring in shapely.get_rings(polygons) if ring.length > 4 * tolerance)
        encoded.append((name, [np.round(ring.coords, 1).ravel().tolist() for ring in rings]))
    return encoded


def _select_previews(record: ImageRecord, chunks: Iterable[CellSummary]) -> _Selection:
    means = _Means(record.row_count)
    if is_shown_whole(record):
        for chunk in chunks:
            means.add_cells(chunk)
        return _Selection(means, [Box(0, 0, record.height, record.width)])
    budget = get_preview_budget(record)
    sampler = CellSampler((record.height, record.width), budget.top_cell_count)
    for chunk in chunks:
        means.add_cells(chunk)
        sampler.add_cells(chunk)
    sample_boxes: list[Box] = []
    for centre in sampler.select_centres():
        box = get_square_window(centre, budget.sample_size, record)
        if not any(box.intersection(other).area for other in sample_boxes):
            sample_boxes.append(box)
    cells = sampler.select_cells(budget.example_count)
    close_up_boxes = [
        get_square_window(centre, compute_close_up_size(extent, means.diameter), record)
        for centre, extent in zip(cells.centres.tolist(), cells.extents.tolist(), strict=True)
    ]
    rows, top_count = cells.rows.tolist(), min(budget.top_cell_count, record.row_count)
    items = [(row + 1, *box) for row, box in zip(rows, close_up_boxes, strict=True)]
    galleries = {
        "suspects": items[:top_count],
        "examples": items[top_count:],
        "density": sampler.encode_density(),
    }
    return _Selection(means, sample_boxes[: budget.sample_count], close_up_boxes, rows, galleries)


def _filter_shown(
    cells: CellSummary, selection: _Selection, previews: ImagePreviews
) -> CellSummary:
    """Keep the cells of the galleries and of the sample windows; all, if the image is small."""
    if selection.galleries is None:
        return cells
    is_shown = np.isin(cells.rows, selection.gallery_rows)
    for box in previews.sample_boxes:
        is_shown |= box.pad(round(selection.means.diameter)).contains_points(cells.centres)
    return cells.take(np.flatnonzero(is_shown))


def _read_entries(path: Path) -> list[dict[str, Any]]:
    with suppress(OSError, ValueError):
        text = path.read_bytes()[len(_SCRIPT_PREFIX) : -len(_SCRIPT_SUFFIX)]
        return list(json.loads(text)["images"])
    return []
