"""The HTML report of an evaluation: scores, per-class curves and misclassified cells."""

import itertools
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.metrics import average_precision_score, precision_recall_curve

from cellflow import metrics
from cellflow.errors import CellflowError
from cellflow.processing.resampled_image import ResampledImage
from cellflow.readers.opening import open_image
from cellflow.report import html
from cellflow.report.image_previews import compute_close_up_size, get_square_window, render_close_up
from cellflow.report.previews import encode_masks
from cellflow.report.rendering import Display, select_display_channels
from cellflow.runner.failures import logger
from cellflow.store import files, masks
from cellflow.training.cross_validation import Predictions
from cellflow.training.datasets.measurement import MeasuredImage, Measurements
from cellflow.training.datasets.samples import Samples
from cellflow.training.scoring import replace_non_finite
from cellflow.training.screening import compute_roc_curve

_MAX_ERROR_COUNT = 36
_MAX_CURVE_COUNT = 14


def check_report_path(path: Path) -> None:
    """Raise unless `path` is writable, and absent or an earlier report."""
    if not (path.parent.is_dir() and os.access(path.parent, os.W_OK)) or path.is_dir():
        raise CellflowError(f"--report {path} must be a file in a writable directory")
    if path.exists() and path.stat().st_size:
        with path.open("rb") as file:
            if html.MARK.encode() not in file.read(1024):
                raise CellflowError(f"{path} is not a cellflow report; choose another name")


def collect_details(
    samples: Samples, predictions: Mapping[str, Predictions], measurements: Measurements | None
) -> dict[str, Any]:
    """Return each classifier's curves and worst errors, and thumbnails of those cells."""
    rows = np.flatnonzero(samples.is_labelled)
    errors = {name: _find_worst_errors(samples, each, rows) for name, each in predictions.items()}
    error_rows = {error["row"] for each in errors.values() for error in each}
    return {
        "curves": {name: _compute_curves(samples, p, rows) for name, p in predictions.items()},
        "errors": errors,
        "thumbnails": _render_thumbnails(measurements, samples, error_rows) if measurements else [],
    }


def write_evaluation_report(
    path: Path, title: str, result: dict[str, Any], details: dict[str, Any]
) -> None:
    """Write `result`, and the `details` from `collect_details`, as one HTML file."""
    with files.open_atomic(path) as file:
        data = replace_non_finite({"title": title, "result": result, "thumbnails": [], **details})
        html.write_page(file, ["evaluation"], data)


def _compute_curves(
    samples: Samples, predictions: Predictions, rows: np.ndarray
) -> list[dict[str, Any]]:
    """Return one-against-rest ROC and precision-recall curves of the most frequent classes."""
    counts = np.bincount(samples.codes[rows], minlength=len(samples.classes))
    curves = []
    for code in sorted(np.argsort(-counts, kind="stable")[:_MAX_CURVE_COUNT].tolist()):
        if 0 < counts[code] < len(rows):
            truth, scores = samples.codes[rows] == code, predictions.probabilities[rows, code]
            precision, recall, _ = precision_recall_curve(truth, scores, drop_intermediate=True)
            points = np.stack([recall, precision], axis=1)
            curves.append(
                {
                    "code": code,
                    "roc": compute_roc_curve(truth, scores),
                    "auc": metrics.binary_auc(truth, scores),
                    "precision_recall": points[:: 1 + len(points) // 400].round(4).tolist(),
                    "average_precision": float(average_precision_score(truth, scores)),
                }
            )
    return curves


def _find_worst_errors(
    samples: Samples, predictions: Predictions, rows: np.ndarray
) -> list[dict[str, Any]]:
    """Return the misclassified rows with the lowest probability of their true class."""
    rows = rows[predictions.codes[rows] != samples.codes[rows]]
    order = np.argsort(predictions.probabilities[rows, samples.codes[rows]], kind="stable")
    return [
        {
            "row": row,
            "name": _describe_row(samples, row),
            "true": int(samples.codes[row]),
            "predicted": int(predictions.codes[row]),
            "probabilities": predictions.probabilities[row].round(5).tolist(),
        }
        for row in rows[order[:_MAX_ERROR_COUNT]].tolist()
    ]


def _describe_row(samples: Samples, row: int) -> str:
    if samples.image_indices is None:
        return f"Labelled row {row + 1:,}"
    return f"{samples.image_names[samples.image_indices[row]]}, labelled row {row + 1:,}"


def _render_thumbnails(
    measurements: Measurements, samples: Samples, rows: set[int]
) -> list[dict[str, Any]]:
    """Render the cells of `rows`. An image that cannot be read is logged and skipped."""
    image_indices, cell_indices = samples.image_indices, samples.cell_indices
    if image_indices is None or cell_indices is None:
        return []
    thumbnails: list[dict[str, Any]] = []
    # Rows are in order of image, and then of cell.
    for image_index, group in itertools.groupby(sorted(rows), lambda row: image_indices[row]):
        image = measurements.done[image_index]
        try:
            thumbnails += _render_cells(image, {row: int(cell_indices[row]) for row in group})
        except Exception as error:
            logger.warning("the report has no thumbnails of %s: %s", image.record.image, error)
    return thumbnails


def _render_cells(image: MeasuredImage, cell_by_row: dict[int, int]) -> Iterator[dict[str, Any]]:
    record = image.record
    mask_rows = image.mask_offset + np.array(list(cell_by_row.values()))
    batch = masks.read_rows(image.masks_path, mask_rows)
    with open_image(record.path, record.scene) as source:
        pixel_source = ResampledImage(source, record.grid)
        for index, (row, cell_index) in enumerate(cell_by_row.items()):
            cell = batch.take(np.array([index]))
            sides = [each.boxes[0, 2:].max() * record.scale for each in cell.cells.masks.values()]
            y, x = cell.centres[0].tolist()
            box = get_square_window((y, x), compute_close_up_size(max(sides), sides[0]), record)
            pixels = select_display_channels(pixel_source.read_source(box))
            jpeg = render_close_up(pixels, Display.from_pixels(pixels, source.info.channels))
            yield {
                **{"row": row, "image": record.image, "id": cell_index + 1},
                **{"x": round(x), "y": round(y), "scale": record.scale, "mpp": record.mpp},
                **{"view": [*box, jpeg], "masks": encode_masks(cell)},
            }
