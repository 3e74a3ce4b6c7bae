"""Trace the cells of a partition as its label images show them, in batches."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from cellflow.arrays.box import Box
from cellflow.arrays.grid import Grid
from cellflow.export.tracing import trace_labels
from cellflow.processing.rasterize import LabelRasterizer
from cellflow.stages import Cells, Masks
from cellflow.store import masks
from cellflow.store.records import Partition

_WINDOW_PX = 1024
_MAX_BATCH_CELLS = 4096


def iter_partition_outlines(path: Path, partition: Partition) -> Iterator[pa.Table]:
    """Yield tables of x, y and one outline column per region, in the order of the cell table."""
    if not partition.is_batch:
        yield from _iter_slide_outlines(path, partition.images[0].grid)
        return
    stored, start = masks.read_file(path), 0
    for record in partition.images:
        if record.cell_count:
            ids = np.arange(record.cell_count, dtype=np.uint32)
            cells = stored.slice(start, record.cell_count)
            yield _trace_cells(
                cells, _compute_bounds(cells, record.grid), ids + 1, ids, record.grid
            )
        start += record.row_count


def _iter_slide_outlines(path: Path, grid: Grid) -> Iterator[pa.Table]:
    """Cells are stored top to bottom, so overlapping cells are in nearby row groups."""
    with pq.ParquetFile(path) as file:
        groups = [i for i in range(file.num_row_groups) if file.metadata.row_group(i).num_rows]
        sizes = [file.metadata.row_group(group).num_rows for group in groups]
        starts = np.cumsum([1, *sizes], dtype=np.uint32)

        def read_row_group(index: int) -> tuple[pa.Table, np.ndarray, np.ndarray]:
            table = file.read_row_group(groups[index], use_threads=False)
            ids = np.arange(starts[index], starts[index + 1], dtype=np.uint32)
            return table, _compute_bounds(table, grid), ids

        extents = np.array(
            [Box.from_bounds(read_row_group(index)[1]) for index in range(len(groups))]
        )
        for index, extent in enumerate(extents.tolist()):
            arrays = (
                read_row_group(other)
                for other in np.flatnonzero(Box(*extent).intersects(extents)).tolist()
            )
            tables, boxes, numbers = zip(
                *(_select_intersecting(Box(*extent), *p) for p in arrays), strict=True
            )
            table, bounds, ids = pa.concat_tables(tables), np.vstack(boxes), np.hstack(numbers)
            table = table.combine_chunks()
            selection = np.flatnonzero((ids >= starts[index]) & (ids < starts[index + 1]))
            for start in range(0, len(selection), _MAX_BATCH_CELLS):
                yield _trace_cells(
                    table, bounds, ids, selection[start : start + _MAX_BATCH_CELLS], grid
                )


def _select_intersecting(
    window: Box, table: pa.Table, bounds: np.ndarray, ids: np.ndarray
) -> tuple[pa.Table, np.ndarray, np.ndarray]:
    rows = np.flatnonzero(window.intersects(bounds))
    return (
        (table, bounds, ids)
        if len(rows) == len(ids)
        else (table.take(rows), bounds[rows], ids[rows])
    )


def _compute_bounds(table: pa.Table, grid: Grid) -> np.ndarray:
    """Return the full-resolution bounding box of each cell, without decoding its mask."""

    def stack_columns(prefix: str, *names: str) -> np.ndarray:
        return np.stack([table[prefix + name].to_numpy() for name in names], axis=1)

    boxes = {
        region: Masks(
            stack_columns(f"{region}.", "top", "left", "height", "width"), np.zeros(0, np.uint8)
        )
        for region in masks.list_regions(table.schema)
    }
    edges = Cells(stack_columns("anchor_", "y", "x"), boxes).bounds() * grid.scale
    size = np.array([grid.height, grid.width])
    starts, ends = np.floor(edges[:, :2]).clip(0, size - 1), np.ceil(edges[:, 2:]).clip(1, size)
    return np.hstack([starts, ends]).astype(np.int32)


def _trace_cells(
    table: pa.Table, bounds: np.ndarray, ids: np.ndarray, rows: np.ndarray, grid: Grid
) -> pa.Table:
    """Rasterize the cells of `rows` with their neighbours, one window at a time, and trace them."""
    window_keys = (
        bounds[rows, 0] // _WINDOW_PX * np.int64(grid.width) + bounds[rows, 1] // _WINDOW_PX
    )
    order = np.argsort(window_keys, kind="stable")
    traced: dict[str, list[pa.Array]] = {region: [] for region in masks.list_regions(table.schema)}
    for selection in np.split(rows[order], np.flatnonzero(np.diff(window_keys[order])) + 1):
        window = Box.from_bounds(bounds[selection])
        neighbours, _, neighbour_ids = _select_intersecting(window, table, bounds, ids)
        rasterizer = LabelRasterizer(grid, masks.from_arrow(neighbours).cells, neighbour_ids)
        for region, arrays in traced.items():
            labels = np.zeros(window.shape, np.uint32)
            rasterizer.rasterize(region, labels, window)
            arrays.append(
                trace_labels(labels, ids[selection], bounds[selection], origin=window[:2])
            )
    inverse_order = pa.array(np.argsort(order))
    columns = {
        f"{r}.outline": pa.concat_arrays(arrays).take(inverse_order) for r, arrays in traced.items()
    }
    return pa.table({axis: table[axis].take(rows) for axis in "xy"} | columns)
