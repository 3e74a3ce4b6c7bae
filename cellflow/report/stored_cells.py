"""Reads what the previews need from a partition's committed masks and cell table."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from cellflow.arrays.cell_batch import NO_CLASS, CellBatch
from cellflow.pipeline.resolved import ResolvedPipeline
from cellflow.report.cell_sampling import CellSummary
from cellflow.report.drift import DriftScorer
from cellflow.report.flagging import FlaggedClasses
from cellflow.store import masks
from cellflow.store.aggregation import load_outlines
from cellflow.store.records import Partition
from cellflow.store.run_directory import RunDirectory
from cellflow.store.tables import CLASS_SOURCE, ROW_GROUP, TableSchema

_MAX_CACHED_CELLS = 100_000
_VALUE_COLUMNS = ("diagnosis_score", "nucleus_dab_positive")
_DRIFT_ROW_GROUPS, _DRIFT_CELLS_PER_GROUP, _DRIFT_CELLS_PER_SMALL_IMAGE = 8, 256, 48


class PartitionCells:
    """The cells of `partition.finished`, which methods address by their index in that list.

    A large slide is streamed one row group at a time. Other partitions are read once.
    """

    def __init__(
        self,
        directory: RunDirectory,
        partition: Partition,
        pipeline: ResolvedPipeline,
        flagged_classes: tuple[str, ...],
    ) -> None:
        self.pipeline, self.flagged_classes, self._partition = pipeline, flagged_classes, partition
        self._flagging = replace(FlaggedClasses.from_pipeline(pipeline), flagged=flagged_classes)
        self.classes = self._flagging.classes
        self.load_outlines = partial(load_outlines, directory)
        self._masks_path = directory.get_masks_path(partition.name)
        self._table_path = directory.get_table_path(partition.name)
        self._table_metadata = pq.read_metadata(self._table_path)
        self._table_columns = set(self._table_metadata.schema.names)
        self.value_columns = [name for name in _VALUE_COLUMNS if name in self._table_columns]
        self._summary_columns = [*self._class_columns, *self.value_columns]
        self._summary_columns += {CLASS_SOURCE} & self._table_columns
        self._scales = np.array([record.scale for record in partition.finished])
        self._offsets = np.cumsum([0, *(record.row_count for record in partition.finished)])
        self._is_cached = partition.is_batch or self._offsets[-1] <= _MAX_CACHED_CELLS
        # The masks file also has rows for failed images that were segmented.
        segmented = [record for record in partition.images if record.stage_fingerprints]
        mask_offsets = np.cumsum([0, *(record.row_count for record in segmented)])
        self._mask_offsets = mask_offsets[:-1][[record.status == "done" for record in segmented]]

    def iter_summaries(self, image_index: int) -> Iterator[CellSummary]:
        """Yield consecutive chunks of one image's cells; at least one."""
        if self._is_cached:
            yield self._summary.take(slice(*self._offsets[image_index : image_index + 2]))
            return
        with (
            pq.ParquetFile(self._masks_path) as mask_file,
            self._open_table() as file,
        ):
            first_row = 0
            for group in range(mask_file.num_row_groups):
                mask_table = mask_file.read_row_group(group, use_threads=False)
                class_table = file.read_row_group(group, self._summary_columns, use_threads=False)
                yield self._summarize_cells(mask_table, class_table, first_row)
                first_row += len(mask_table)

    def read_masks(self, rows_by_image: Sequence[np.ndarray]) -> CellBatch:
        """Read the given ascending rows of each image."""
        offsets = np.repeat(self._mask_offsets, list(map(len, rows_by_image)))
        rows = np.concatenate(rows_by_image) + offsets
        if self._is_cached:
            return masks.from_arrow(self._mask_table.take(rows))
        return masks.read_rows(self._masks_path, rows)

    @cached_property
    def drifts(self) -> np.ndarray:
        """Each image's mean distance from the model's training data, on a sample; or NaN."""
        model, counts = self.pipeline.model, np.diff(self._offsets)
        if not (model and self._class_columns and self._table_columns >= {*model.card.columns}):
            return np.full(len(counts), np.nan)
        size = _DRIFT_CELLS_PER_SMALL_IMAGE if self._partition.is_batch else _DRIFT_CELLS_PER_GROUP
        strides, columns = 1 + np.minimum(counts, ROW_GROUP) // size, list(model.card.columns)
        inputs, image_indices = [], []
        with self._open_table() as file:
            sizes = [file.metadata.row_group(i).num_rows for i in range(file.num_row_groups)]
            for group in range(0, len(sizes), 1 + len(sizes) // _DRIFT_ROW_GROUPS):
                table = file.read_row_group(group, ["class", *columns], use_threads=False)
                images, rows = self._locate_rows(sum(sizes[:group]), len(table))
                is_sampled = (rows % strides[images] == 0) & np.array(
                    table["class"].is_valid(), bool
                )
                inputs.append(_stack_columns(table.filter(is_sampled), columns))
                image_indices.append(images[is_sampled])
        if not sum(map(len, inputs)):
            return np.full(len(counts), np.nan)
        sample = np.concatenate(inputs), np.concatenate(image_indices)
        return DriftScorer(model).score_images(*sample, len(counts))

    @cached_property
    def _class_columns(self) -> list[str]:
        """Empty unless the table has all classes of the current model."""
        columns = ["class", *(f"p_{name}" for name in self.pipeline.classes)]
        return columns if self.classes and self._table_columns >= {*columns} else []

    def _open_table(self) -> pq.ParquetFile:
        return pq.ParquetFile(self._table_path, metadata=self._table_metadata)

    @cached_property
    def _mask_table(self) -> pa.Table:
        return masks.read_file(self._masks_path)

    @cached_property
    def _summary(self) -> CellSummary:
        images, rows = self._locate_rows(0, self._offsets[-1])
        mask_table = self._mask_table
        if len(mask_table) != len(rows):
            mask_table = mask_table.take(rows + self._mask_offsets[images])
        with self._open_table() as file:
            return self._summarize_cells(mask_table, file.read(self._summary_columns, False), 0)

    def _locate_rows(self, first_row: int, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the image index, and the row within the image, of a range of table rows."""
        rows = np.arange(first_row, first_row + count)
        images = np.searchsorted(self._offsets, rows, "right") - 1
        return images, rows - self._offsets[images]

    def _summarize_cells(
        self, mask_table: pa.Table, class_table: pa.Table, first_row: int
    ) -> CellSummary:
        pipeline, regions = self.pipeline, masks.list_regions(mask_table.schema)
        images, rows = self._locate_rows(first_row, len(mask_table))
        sides = [f"{region}.{side}" for region in regions for side in ("height", "width")]
        extents = _stack_columns(mask_table, sides).max(axis=1) * self._scales[images]
        areas = _count_mask_pixels(mask_table, regions[0])
        scores = diameters = np.sqrt(4 / np.pi * areas) * self._scales[images]
        classes = np.full(len(rows), NO_CLASS, np.int16)
        probabilities = np.full((len(rows), len(self.classes)), np.nan, np.float32)
        if self._class_columns:
            classes = TableSchema((), self.classes, ()).class_codes(class_table)
            probabilities = _stack_columns(class_table, self._class_columns[1:])
            if not pipeline.model:  # an aggregator's classes are certain
                probabilities = np.eye(len(self.classes), dtype=np.float32)[classes]
        if self.flagged_classes:
            scores = self._flagging.score_cells(classes, probabilities)
            if CLASS_SOURCE in self._table_columns:  # the user's class is certain
                is_corrected = np.array(class_table[CLASS_SOURCE].is_valid(), bool)
                codes = classes[is_corrected]
                one_hot = np.eye(len(self.classes))[codes]
                scores[is_corrected] = self._flagging.score_cells(codes, one_hot) * (codes >= 0)
        values = _stack_columns(
            class_table if self.value_columns else mask_table, self.value_columns
        )
        if "diagnosis_score" in self.value_columns:
            scores = np.nan_to_num(values[:, 0])
        centres = _stack_columns(mask_table, ("y", "x"))
        return CellSummary(
            rows, centres, extents, diameters, classes, probabilities, scores, values
        )


def _count_mask_pixels(mask_table: pa.Table, region: str) -> np.ndarray:
    """Count the set bits of each packed mask. Each mask starts on a byte boundary."""
    box_areas = _stack_columns(mask_table, (f"{region}.height", f"{region}.width")).prod(axis=1)
    bit_counts = np.bitwise_count(masks.get_column_bytes(mask_table[f"{region}.mask"]))
    cumulative = np.concatenate([[0], np.cumsum(bit_counts, dtype=np.int64)])
    return np.diff(cumulative[np.cumsum((box_areas + 7) // 8)], prepend=0)


def _stack_columns(table: pa.Table, names: Sequence[str]) -> np.ndarray:
    if not names:
        return np.zeros((len(table), 0), np.float32)
    return np.stack([table[name].to_numpy() for name in names], axis=1)
