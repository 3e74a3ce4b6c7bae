"""Writes a partition's masks, cell table and labels to a staging directory.

A slide is a partition of one image whose cells arrive in several chunks. A batch is a partition
of many images whose cells arrive in one.
"""

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa

from cellflow.arrays.box import Box
from cellflow.arrays.cell_batch import CellBatch
from cellflow.errors import CellflowError
from cellflow.pipeline.resolved import ResolvedPipeline
from cellflow.processing.rasterize import LabelRasterizer
from cellflow.stages import Cells
from cellflow.store import aggregation, commit, files, labels, masks, rois
from cellflow.store.ome_zarr import PyramidLayout
from cellflow.store.records import ImageRecord
from cellflow.store.results import get_label_window
from cellflow.store.run_directory import RunDirectory
from cellflow.store.tables import TableSchema
from cellflow.store.totals import RoiTotals, TotalsCalculator


class PartitionWriter:
    """Sets the `label_offset`, `totals` and `roi_totals` of `records`.

    Masks and labels are written for the records that have `stage_fingerprints`, and table rows
    for the records that are done.
    """

    def __init__(
        self, directory: RunDirectory, staging: Path, records: Sequence[ImageRecord]
    ) -> None:
        self._directory, self._staging = directory, staging
        self._segmented = [record for record in records if record.stage_fingerprints]
        self._finished = [record for record in records if record.status == "done"]
        self.layout = _arrange_images(self._segmented)

    def write_masks(self, schema: pa.Schema, chunks: Iterable[pa.Table]) -> tuple[int, int]:
        """Write the masks file and the label metadata.

        Returns the row count, and the maximum distance of a mask pixel from its anchor.
        """
        scratch, row_count, max_extent = self._directory.scratch, 0, 0
        with (
            files.open_atomic(self._staging / commit.MASKS, scratch) as file,
            masks.open_writer(file, schema) as writer,
        ):
            for chunk in chunks:
                writer.write_table(chunk)
                row_count += len(chunk)
                max_extent = max(max_extent, masks.compute_max_extent(chunk))
        pixel_sizes = {record.mpp for record in self._segmented}
        labels.write_label_metadata(
            self._staging / commit.LABELS,
            self.layout,
            pixel_sizes.pop() if len(pixel_sizes) == 1 else None,
            masks.list_regions(schema),
            scratch,
            images={record.image: get_label_window(record) for record in self._segmented},
        )
        return row_count, max_extent

    def write_label_shard(self, shard: Box, rasterizers: Sequence[LabelRasterizer]) -> None:
        """Write `shard` in every layer. Each image's rasterizer has its cells near `shard`."""
        windows = np.array([get_label_window(record) for record in self._segmented])

        def rasterize_images(region: str, out: np.ndarray, band: Box) -> None:
            for index in np.flatnonzero(band.intersects(windows)).tolist():
                window = Box(*windows[index].tolist())
                overlap = window.intersection(band)
                offset = overlap.relative_to(band)[:2]
                rasterizers[index].rasterize(region, out, overlap.relative_to(window), offset)

        # A missing shard reads as zeros.
        for region in {name for item in rasterizers if len(item.ids) for name in item.cells.masks}:
            path = self._staging / commit.LABELS / labels.get_layer_name(region)
            rasterize = functools.partial(rasterize_images, region)
            labels.write_label_shard(path, self.layout, shard, rasterize, self._directory.scratch)

    def write_table(
        self, schema: TableSchema, pipeline: ResolvedPipeline, chunks: Iterable[CellBatch]
    ) -> None:
        """Write the cell table. `chunks` are consecutive rows of the finished images."""
        records, totals = self._finished, TotalsCalculator(pipeline)
        offsets = np.cumsum([0, *(record.row_count for record in records)])
        sums = np.zeros((len(records), totals.width))
        roi_totals = [
            RoiTotals(totals, rois.load_rois(self._directory, record))
            for record in (records if schema.has_rois else ())
        ]
        first_row = 0
        with (
            files.open_atomic(self._staging / commit.TABLE, self._directory.scratch) as file,
            schema.open_writer(file) as writer,
        ):
            for chunk in chunks:
                rows = np.arange(first_row, first_row + len(chunk))
                image_indices = np.searchsorted(offsets, rows, "right") - 1
                roi_names = np.full(len(chunk), None) if schema.has_rois else None
                bounds = (offsets - first_row).clip(0, len(chunk)).tolist()
                for index in np.unique(image_indices).tolist():
                    image_rows = slice(bounds[index], bounds[index + 1])
                    cells = _slice_without_masks(chunk, image_rows)
                    if totals.names:
                        sums[index] += totals.sum_cells(cells)
                    if roi_names is not None:
                        roi_names[image_rows] = roi_totals[index].add_cells(cells)
                ids = rows - offsets[image_indices] + 1
                writer.write_table(
                    schema.build_table(chunk, records, image_indices, ids, roi_names)
                )
                first_row += len(chunk)
        for index, record in enumerate(records):
            record.totals = totals.compute_totals(sums[index]) if totals.names else {}
            record.roi_totals = roi_totals[index].compute_totals() if schema.has_rois else ()

    def aggregate_table(
        self, schema: TableSchema, pipeline: ResolvedPipeline, start_image: Callable[[str], None]
    ) -> dict[str, CellflowError]:
        """Apply the aggregators to the written table. See `aggregation.aggregate_table`."""
        if not pipeline.aggregators:
            return {}
        path, chain = self._staging / commit.TABLE, pipeline.aggregation
        return aggregation.aggregate_table(
            self._directory, path, schema, chain, self._finished, start_image
        )

    def write_batch(self, cells_by_image: Mapping[str, CellBatch]) -> None:
        """Write the masks and labels of images whose cells are all in memory."""
        if not self._segmented:
            return
        batches = [cells_by_image[record.image] for record in self._segmented]
        table = masks.to_arrow(CellBatch.join(batches))
        self.write_masks(table.schema, [table])
        rasterizers = [
            LabelRasterizer(record.grid, batch.cells, np.arange(1, len(batch) + 1, dtype=np.uint32))
            for record, batch in zip(self._segmented, batches, strict=True)
        ]
        for shard in self.layout.list_shards():
            self.write_label_shard(shard, rasterizers)


def _slice_without_masks(batch: CellBatch, rows: slice) -> CellBatch:
    arrays = batch.centres, batch.flags, batch.values, batch.classes
    return CellBatch(Cells(batch.cells.anchors[rows], {}), *(array[rows] for array in arrays))


def _arrange_images(records: Sequence[ImageRecord]) -> PyramidLayout:
    """Set each `label_offset` by shelf packing, so that the images share one label array."""
    area = sum(record.height * record.width for record in records)
    shelf_width = max([math.isqrt(area), *(record.width for record in records)])
    top = left = height = width = 0
    for record in records:
        if left + record.width > shelf_width:
            top, left = height, 0
        record.label_offset = top, left
        left += record.width
        height, width = max(height, top + record.height), max(width, left)
    return PyramidLayout(height, width)
