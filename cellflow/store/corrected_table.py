"""Write a partition's table and totals with the user's corrections applied."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from cellflow.pipeline.resolved import ResolvedPipeline
from cellflow.store import aggregation, files, masks, rois, stored_cells
from cellflow.store.corrections import NOT_A_CELL, Correction, match_corrections
from cellflow.store.records import ImageRecord, Partition, Totals
from cellflow.store.run_directory import RunDirectory
from cellflow.store.tables import CLASS_SOURCE, PREDICTED_CLASS, TableSchema, remove_corrections

_COUNT_PREFIX = "count_"


def write_corrected_table(
    directory: RunDirectory,
    partition: Partition,
    corrections: Mapping[str, Sequence[Correction]],
    added_classes: Sequence[str],
    schema: TableSchema,
    pipeline: ResolvedPipeline | None,
    target: Path,
    start_image: Callable[[str], None],
) -> None:
    """Write a committed partition's table to `target`, and update the totals of its records.

    `corrections`, by image, replace any that the table has. `pipeline` is None if it is not the
    partition's own: then only the classes and their counts change. `added_classes` are those that
    only corrections assign, in any image of the run.
    """
    records = partition.finished
    classes = _match_rows(directory, partition, corrections)

    def correct_rows(table: pa.Table, start: int) -> pa.Table:
        return _set_classes(remove_corrections(table), start, classes)

    stored_cells.copy_table(directory, partition, schema, target, correct_rows)
    if pipeline:
        zero_counts = {_COUNT_PREFIX + name: 0 for name in pipeline.classes}
        for record in records:
            record.totals = dict.fromkeys(pipeline.total_names) | zero_counts
            record.roi_totals = [dict.fromkeys(["cells", *record.totals]) for _ in record.roi_areas]
    if pipeline and pipeline.aggregators:
        chain = pipeline.bind_aggregators(added_classes)
        errors = aggregation.aggregate_table(
            directory, target, schema, chain, records, start_image, classes
        )
        if errors:
            raise next(iter(errors.values()))
        if "class" in chain.outputs.categories:  # an aggregator has replaced the classes
            _reapply_classes(directory, target, schema, classes)
    means = [column for column in (pipeline.features if pipeline else ()) if column.image_mean]
    names = {"x", "y", *(column.name for column in means), *{"class"} & {*schema.arrow.names}}
    table, start = pq.read_table(target, columns=list(names), use_threads=False), 0
    for record in records:
        mean_names = {column.name: str(column.image_mean) for column in means}
        rows = table.slice(start, record.row_count)
        own_classes = pipeline.aggregation.schema.classes if pipeline else _list_classes(record)
        _update_totals(directory, record, rows, [*own_classes, *added_classes], mean_names)
        start += record.row_count


def _list_classes(record: ImageRecord) -> list[str]:
    counted = (name for name in record.totals if name.startswith(_COUNT_PREFIX))
    return [name.removeprefix(_COUNT_PREFIX) for name in counted]


def _match_rows(
    directory: RunDirectory, partition: Partition, corrections: Mapping[str, Sequence[Correction]]
) -> dict[int, str]:
    """Return the corrected classes by row of the partition's table."""
    path = directory.get_masks_path(partition.name)
    region = masks.list_regions(pq.read_schema(path))[0]
    names = ["y", "x", *(f"{region}.{name}" for name in ("top", "left", "height", "width"))]
    table = pq.read_table(path, columns=names, use_threads=False)
    values = np.column_stack([table[name].to_numpy() for name in names])
    classes: dict[int, str] = {}
    mask_start = table_start = 0
    for record in partition.segmented:
        rows = values[mask_start : mask_start + record.row_count]
        image_corrections = corrections.get(record.image, ())
        matches = match_corrections(image_corrections, rows[:, :2], rows[:, 2:] * record.scale)
        classes |= {table_start + row: name for row, name in matches.items()}
        mask_start, table_start = mask_start + record.row_count, table_start + record.cell_count
    return classes


def _set_classes(table: pa.Table, start: int, classes: Mapping[int, str]) -> pa.Table:
    """Apply corrections to a row group that begins at the row `start`."""
    if not any(start <= row < start + len(table) for row in classes):
        return table
    user = pa.array([classes.get(row) for row in range(start, start + len(table))], pa.string())
    null = pa.nulls(len(table), pa.string())
    predicted = table["class"].cast(pa.string()) if "class" in table.schema.names else null
    columns = dict(zip(table.schema.names, table.columns, strict=True))
    columns["class"] = pc.coalesce(user, predicted)
    columns[CLASS_SOURCE] = pc.if_else(user.is_valid(), "user", null)
    columns[PREDICTED_CLASS] = pc.if_else(user.is_valid(), predicted, null)
    return pa.table(columns)


def _reapply_classes(
    directory: RunDirectory, path: Path, schema: TableSchema, classes: Mapping[int, str]
) -> None:
    start = 0
    with (
        files.open_atomic(path, directory.scratch) as file,
        schema.open_writer(file) as writer,
        pq.ParquetFile(path) as source,
    ):
        for group in range(source.num_row_groups):
            table = source.read_row_group(group, use_threads=False)
            writer.write_table(_set_classes(table, start, classes).cast(schema.arrow))
            start += len(table)


def _update_totals(
    directory: RunDirectory,
    record: ImageRecord,
    table: pa.Table,
    class_names: Sequence[str],
    mean_names: Mapping[str, str],
) -> None:
    """Count the classes of an image and of its ROIs, and average the features of `mean_names`."""
    column = table["class"] if "class" in table.schema.names else pa.nulls(len(table), pa.string())
    classes = column.to_numpy(zero_copy_only=False)
    is_cell = classes != NOT_A_CELL
    keys = [_COUNT_PREFIX + name for name in class_names]
    # A few corrections do not make up for a threshold that `gating` could not estimate.
    is_unknown = any(record.totals.get(key, 0) is None for key in keys)

    def compute_totals(rows: np.ndarray) -> Totals:
        counts = Counter(_COUNT_PREFIX + name for name in classes[rows] if name)
        totals: Totals = {key: None if is_unknown else counts[key] for key in (*keys, *counts)}
        for name, mean_name in mean_names.items():
            mean = pc.mean(table[name].take(rows).cast(pa.float64()))
            totals[mean_name] = mean.as_py()
        return totals

    record.rejected_count = len(table) - int(is_cell.sum())
    record.totals = record.totals | compute_totals(np.flatnonzero(is_cell))
    if roi_set := rois.load_rois(directory, record):
        members = dict(roi_set.iter_members(np.column_stack([table["y"], table["x"]])))
        all_rows = (members.get(index, np.empty(0, int)) for index in range(len(record.roi_areas)))
        record.roi_totals = tuple(
            totals | {"cells": int(is_cell[rows].sum())} | compute_totals(rows[is_cell[rows]])
            for totals, rows in zip(record.roi_totals, all_rows, strict=True)
        )
