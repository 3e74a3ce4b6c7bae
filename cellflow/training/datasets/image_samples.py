"""Assembly of `Samples` from the stored features, or pixel crops, of labelled cells."""

import collections
import hashlib
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq

from cellflow.errors import CellflowError
from cellflow.pipeline.config import Pipeline
from cellflow.pipeline.resolved import ResolvedPipeline
from cellflow.processing.image_stats import compute_calibration
from cellflow.processing.process_tile import iter_crop_batches
from cellflow.runner.tasks.sources import open_resampled_image
from cellflow.stages import CELL
from cellflow.store import masks
from cellflow.tables.class_names import normalize_spelling
from cellflow.tables.values import normalize_header
from cellflow.training.datasets.class_map import ClassMap
from cellflow.training.datasets.matching import UNMATCHED, Detections, assign_labels
from cellflow.training.datasets.measurement import MeasuredImage
from cellflow.training.datasets.samples import NO_CLASS, Samples, allocate_matrix, encode_names

MAX_CROP_BYTES = 2**35
_BATCH_ROWS = 8192
_CROP_WINDOW_PX = 1024


@dataclass
class CellSelection:
    """The cells selected from one image. `offset` is the first one's row in the samples."""

    image: MeasuredImage
    cell_indices: np.ndarray
    codes: np.ndarray
    groups: list[str]
    point_count: int = 0
    matched_point_count: int = 0
    offset: int = 0

    @property
    def rows(self) -> np.ndarray:
        return self.offset + np.arange(len(self.cell_indices))


def select_cells(
    images: list[MeasuredImage], class_map: ClassMap, match_um: float, slides: list[str]
) -> list[CellSelection]:
    """Select each image's labelled cells, and all the cells of fields that belong to `slides`."""
    slide_set = set(slides)
    by_index = {
        index: _select_image_cells(images[index], detections, class_map, match_um, slide_set)
        for index, detections in _read_detections(images)
    }
    return [by_index[index] for index in range(len(images))]


def sample_all_cells(selections: list[CellSelection], max_count: int) -> list[CellSelection]:
    """Select about `max_count` cells, labelled or not, evenly from each image of `selections`."""
    rng, sampled = np.random.default_rng(0), []
    for selection in selections:
        codes = np.full(selection.image.record.cell_count, NO_CLASS)
        codes[selection.cell_indices] = selection.codes
        cells = np.sort(rng.permutation(len(codes))[: max(max_count // len(selections), 1)])
        sampled.append(CellSelection(selection.image, cells, codes[cells], [""] * len(cells)))
    return sampled


def build_image_samples(
    selections: list[CellSelection],
    pipeline: Pipeline,
    *,
    classes: list[str],
    columns: list[str],
    scratch: Path,
    covariates: Sequence[str] = (),
    slides: Sequence[str] = (),
) -> Samples:
    """Read the `columns`, the `covariates` and the pipeline's crops for the selected cells."""
    counts = [len(selection.cell_indices) for selection in selections]
    for previous, selection in itertools.pairwise(selections):
        selection.offset = previous.offset + len(previous.cell_indices)
    crop_start = len(columns) + len(covariates)
    crop_length = pipeline.crops.row_length if pipeline.crops else 0
    if 4 * crop_length * sum(counts) > MAX_CROP_BYTES:
        raise CellflowError(
            f"crops of this size are limited to {MAX_CROP_BYTES // (4 * crop_length):,} cells, got "
            f"{sum(counts):,}; label fewer, or give the classifier a smaller side_px"
        )
    features = allocate_matrix(sum(counts), crop_start + crop_length, scratch)
    non_empty = [selection for selection in selections if len(selection.cell_indices)]
    if crop_length:
        _copy_crops(non_empty, pipeline, features[:, crop_start:])
    if columns:
        _copy_columns(non_empty, columns, features)
    for selection in non_empty if covariates else ():
        values = selection.image.labelled_image.values
        numbers = [float(values.get(normalize_header(name), "nan")) for name in covariates]
        features[selection.rows, len(columns) : crop_start] = numbers
    groups = encode_names([normalize_spelling(name) for s in selections for name in s.groups])
    merge_duplicate_groups(groups, features, [(s.offset, s.image) for s in non_empty])
    slide_indices = {name: index for index, name in enumerate(slides)}
    image_slides = [slide_indices.get(s.image.labelled_image.slide, -1) for s in selections]
    codes = np.concatenate([selection.codes for selection in selections])
    return Samples(
        *(features, codes, groups, classes, columns, scratch, list(covariates)),
        slide_indices=np.repeat(image_slides, counts) if slides else None,
        image_indices=np.repeat(np.arange(len(selections)), counts),
        cell_indices=np.concatenate([selection.cell_indices for selection in selections]),
        image_names=[selection.image.record.image for selection in selections],
    )


def summarize_selections(selections: list[CellSelection]) -> dict[str, Any]:
    """Count the points that matched a cell, and the images with no cell or with several."""
    images = [selection.image for selection in selections]
    summary: dict[str, Any] = {"images_without_cell": sum(not i.record.cell_count for i in images)}
    if point_count := sum(selection.point_count for selection in selections):
        matched = sum(selection.matched_point_count for selection in selections)
        summary |= {
            "points": point_count,
            "points_matched": matched,
            "recall": matched / point_count,
        }
    if outside_count := sum(map(_count_points_outside, images)):
        summary["points_outside"] = outside_count
    crops = (s.image for s in selections if len(s.cell_indices) == 1)
    summary["images_with_several_cells"] = sum(
        image.record.cell_count > 1 and not image.labelled_image.has_positions for image in crops
    )
    return summary


def merge_duplicate_groups(
    groups: np.ndarray, features: np.ndarray, first_rows: list[tuple[int, MeasuredImage]]
) -> None:
    """Put byte-identical files in one group, so that no fold is tested on its training data.

    `first_rows` has each image's first row of `features`. Only files with equal rows are hashed.
    """
    by_content = collections.defaultdict(list)
    for row, image in first_rows:
        by_content[hash(features[row].tobytes())].append((row, Path(image.labelled_image.path)))
    for candidates in (members for members in by_content.values() if len(members) > 1):
        row_by_digest: dict[bytes, int] = {}
        for row, path in candidates:
            if path.is_file():
                with path.open("rb") as file:
                    digest = hashlib.file_digest(file, "sha1").digest()
                if (original := groups[row_by_digest.setdefault(digest, row)]) != groups[row]:
                    groups[groups == groups[row]] = original


def _read_detections(images: list[MeasuredImage]) -> Iterator[tuple[int, Detections]]:
    """Yield each image's index and cells, reading each partition's masks once."""
    by_path = collections.defaultdict(list)
    for index, image in enumerate(images):
        by_path[image.masks_path].append(index)
    for path, indices in by_path.items():
        with pq.ParquetFile(path) as file:
            regions = masks.list_regions(file.schema_arrow)
            inner_and_outer = regions[0], CELL if CELL in regions else regions[0]
            sides = [f"{name}.{side}" for name in inner_and_outer for side in ("height", "width")]
            table = file.read(list(dict.fromkeys(["x", "y", *sides])), use_threads=False)
        x, y, *lengths = (table[name].to_numpy().astype(float) for name in ("x", "y", *sides))
        centres = np.stack([x, y], axis=1)
        nucleus, cell = np.sqrt(lengths[0] * lengths[1]), np.sqrt(lengths[2] * lengths[3])
        for index in indices:
            record, offset = images[index].record, images[index].mask_offset
            rows = slice(offset, offset + record.cell_count)
            widths = nucleus[rows] * record.scale, cell[rows] * record.scale
            shape = record.height, record.width
            yield index, Detections(centres[rows], *widths, shape, record.mpp)


def _select_image_cells(
    image: MeasuredImage,
    detections: Detections,
    class_map: ClassMap,
    match_um: float,
    slides: set[str],
) -> CellSelection:
    labelled = image.labelled_image
    labels = labelled.labels
    if image.record.scene_count > 1 and any((e.point or e.area) and not e.scene for e in labels):
        raise CellflowError(
            f"{labelled.name} holds several scenes, so its label positions are ambiguous; "
            f"name the GeoJSON after its scene, as {image.record.image}.geojson, or save the "
            "labelled scene as a separate file"
        )
    label_indices, is_matched = assign_labels(labels, detections, match_um=match_um)
    # The appended entry is the one that the index UNMATCHED (-1) selects.
    label_codes = np.array([*(class_map.get_code(label.name) for label in labels), NO_CLASS])
    codes = label_codes[label_indices]
    selects_all = labelled.slide in slides and not labelled.main_cell_class
    cells = np.flatnonzero((codes != NO_CLASS) | selects_all)
    default = labelled.group
    groups = [
        default if i == UNMATCHED else labels[i].group or default for i in label_indices[cells]
    ]
    is_point = np.array([bool(e.point) for e in labels], bool) & (label_codes[:-1] != NO_CLASS)
    point_counts = int(is_point.sum()), int(is_matched[is_point].sum())
    return CellSelection(image, cells, codes[cells], groups, *point_counts)


def _copy_columns(selections: list[CellSelection], columns: list[str], out: np.ndarray) -> None:
    """Stream each partition's cell table, and copy the selected rows into `out`."""
    by_path = collections.defaultdict(list)
    for selection in selections:
        by_path[selection.image.table_path].append(selection)
    for path, members in by_path.items():
        source_rows = np.concatenate([s.image.table_offset + s.cell_indices for s in members])
        target_rows, start = np.concatenate([s.rows for s in members]), 0
        with pq.ParquetFile(path) as file:
            for batch in file.iter_batches(_BATCH_ROWS, columns=columns, use_threads=False):
                in_batch = (source_rows >= start) & (source_rows < start + len(batch))
                if in_batch.any():
                    values = batch.select(columns).to_tensor(null_to_nan=True).to_numpy()
                    out[target_rows[in_batch], : len(columns)] = values[
                        source_rows[in_batch] - start
                    ]
                start += len(batch)


def _copy_crops(selections: list[CellSelection], pipeline: Pipeline, out: np.ndarray) -> None:
    """Read the selected cells' pixel crops into `out`, one window of each image at a time."""
    assert pipeline.crops is not None
    resolved, masks_path = ResolvedPipeline(pipeline), None
    for selection in sorted(selections, key=lambda selection: selection.image.masks_path):
        image = selection.image
        if image.masks_path != masks_path:
            masks_path, table = image.masks_path, masks.read_file(image.masks_path)
        cells = masks.from_arrow(table.take(image.mask_offset + selection.cell_indices)).cells
        windows = np.unique(cells.anchors // _CROP_WINDOW_PX, axis=0, return_inverse=True)[1]
        try:
            with open_resampled_image(resolved, image.record) as source:
                appearance = compute_calibration(source, pipeline).appearance
                for window in range(windows.max() + 1):
                    rows = np.flatnonzero(windows == window)
                    batches = iter_crop_batches(
                        source, appearance, cells.take(rows), pipeline.crops
                    )
                    for batch, crops in batches:
                        out[selection.offset + rows[batch]] = crops
        except CellflowError as error:
            raise CellflowError(f"{image.record.image}: {error}") from error


def _count_points_outside(image: MeasuredImage) -> int:
    width, height = image.record.width, image.record.height
    points = (label.point for label in image.labelled_image.labels if label.point)
    return sum(not (-1 <= x <= width and -1 <= y <= height) for x, y in points)
