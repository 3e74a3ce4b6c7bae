"""Stored masks: a Parquet file per partition, whose rows are in the order of the cell table."""

from pathlib import Path
from typing import BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from cellflow.arrays.box import Box
from cellflow.arrays.cell_batch import CellBatch
from cellflow.stages import Cells, Masks, kernel
from cellflow.store.tables import TableSchema

_BOX_COLUMNS = ("top", "left", "height", "width")


def pack_masks(masks: Masks) -> tuple[np.ndarray, np.ndarray]:
    """Pack masks at 8 pixels per byte, lowest bit first. Each mask starts on a new byte.

    Returns the byte offset of each mask, and the bytes.
    """
    starts = np.concatenate([[0], np.cumsum((np.diff(masks.offsets) + 7) // 8)])
    padded = np.zeros(8 * starts[-1], np.uint8)
    _copy_masks(masks.pixels, masks.offsets, padded, 8 * starts, masks.offsets)
    return starts, np.packbits(padded, bitorder="little")


def unpack_masks(boxes: np.ndarray, data: np.ndarray) -> Masks:
    sizes = boxes[:, 2].astype(np.int64) * boxes[:, 3]
    starts = np.concatenate([[0], np.cumsum((sizes + 7) // 8)])
    if starts[-1] != len(data):
        raise ValueError(f"the stored masks are damaged: {len(data)} bytes, expected {starts[-1]}")
    masks = Masks(boxes, np.empty(sizes.sum(), np.uint8))
    padded = np.unpackbits(data, bitorder="little")
    _copy_masks(padded, 8 * starts, masks.pixels, masks.offsets, masks.offsets)
    return masks


@kernel
def _copy_masks(
    source: np.ndarray,
    source_starts: np.ndarray,
    target: np.ndarray,
    target_starts: np.ndarray,
    offsets: np.ndarray,
) -> None:
    for i in range(len(offsets) - 1):
        mask, out = source[source_starts[i] :], target[target_starts[i] :]
        for j in range(offsets[i + 1] - offsets[i]):
            out[j] = mask[j]


def to_arrow(batch: CellBatch) -> pa.Table:
    """Convert everything but the values and the classes."""
    anchors, centres = batch.cells.anchors.T, batch.centres.T
    columns = {"anchor_y": anchors[0], "anchor_x": anchors[1], "y": centres[0], "x": centres[1]}
    columns["flags"] = batch.flags
    for region, masks in batch.cells.masks.items():
        columns |= {f"{region}.{name}": masks.boxes[:, i] for i, name in enumerate(_BOX_COLUMNS)}
        columns[f"{region}.mask"] = build_binary_column(*pack_masks(masks))
    return pa.table(columns)


def from_arrow(table: pa.Table, column_count: int = 0) -> CellBatch:
    """Convert to cells that have `column_count` values, all NaN."""

    def stack_columns(*names: str) -> np.ndarray:
        return np.stack([table[name].to_numpy() for name in names], axis=1)

    masks = {
        region: unpack_masks(
            stack_columns(*(f"{region}.{name}" for name in _BOX_COLUMNS)),
            get_column_bytes(table[f"{region}.mask"]),
        )
        for region in list_regions(table.schema)
    }
    cells = Cells(stack_columns("anchor_y", "anchor_x"), masks)
    flags = table["flags"].to_numpy().copy()
    return CellBatch.from_cells(cells, stack_columns("y", "x"), flags, column_count)


def compute_max_extent(table: pa.Table) -> int:
    """Return the maximum distance along an axis from a cell's anchor to the edge of its mask."""
    extent = 0
    for region in list_regions(table.schema):
        for anchor, start, size in (("anchor_y", "top", "height"), ("anchor_x", "left", "width")):
            sizes = table[f"{region}.{size}"].to_numpy()
            offsets = table[anchor].to_numpy() - table[f"{region}.{start}"].to_numpy()
            extent = np.maximum(offsets, sizes - offsets).max(where=sizes > 0, initial=extent)
    return int(extent)


def list_regions(schema: pa.Schema) -> list[str]:
    return [name.removesuffix(".mask") for name in schema.names if name.endswith(".mask")]


def build_binary_column(offsets: np.ndarray, data: np.ndarray) -> pa.Array:
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(data)]
    return pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, buffers)


def get_column_bytes(column: pa.ChunkedArray) -> np.ndarray:
    """Return the concatenated bytes of all rows of a binary column."""
    arrays = [np.zeros(0, np.uint8)]
    for chunk in filter(len, column.chunks):
        _, offsets, data = chunk.buffers()
        start, end = np.frombuffer(offsets, np.int64)[[chunk.offset, chunk.offset + len(chunk)]]
        if end > start:
            arrays.append(np.frombuffer(data, np.uint8)[start:end])
    return np.concatenate(arrays)


def open_writer(file: BinaryIO, schema: pa.Schema) -> pq.ParquetWriter:
    options = {"use_dictionary": False, "write_statistics": ["anchor_y"], "compression_level": 1}
    return pq.ParquetWriter(file, schema, compression="zstd", **options)


def read_file(path: Path) -> pa.Table:
    with pq.ParquetFile(path) as file:
        return file.read(use_threads=False)


def read_rows(path: Path, rows: np.ndarray) -> CellBatch:
    """Read the cells at the given row indices, which must be ascending."""
    with pq.ParquetFile(path) as file:
        batches, start = [from_arrow(file.schema_arrow.empty_table())], 0
        for index in range(file.num_row_groups):
            row_count = file.metadata.row_group(index).num_rows
            selected = rows[(rows >= start) & (rows < start + row_count)] - start
            if len(selected):
                table = file.read_row_group(index, use_threads=False)
                batches.append(from_arrow(table.take(selected)))
            start += row_count
    return CellBatch.join(batches)


def read_box(
    path: Path, box: Box, schema: TableSchema | None = None, table_path: Path | None = None
) -> tuple[CellBatch, np.ndarray]:
    """Read the cells of a tiled image whose anchors are in `box`, and their ids.

    With `table_path`, they also get that table's values. Both files have the same row groups.
    """
    column_count = len(schema.values) if schema else 0
    with pq.ParquetFile(path) as file:
        batches = [from_arrow(file.schema_arrow.empty_table(), column_count)]
        ids, next_id = [np.zeros(0, int)], 1
        table_metadata = pq.read_metadata(table_path) if table_path else None
        for index in range(file.num_row_groups):
            group = file.metadata.row_group(index)
            first_id, next_id = next_id, next_id + group.num_rows
            anchor_rows = group.column(0).statistics
            if not group.num_rows or anchor_rows.max < box.top or anchor_rows.min >= box.bottom:
                continue
            rows = file.read_row_group(index, use_threads=False)
            anchors = np.column_stack([rows["anchor_y"].to_numpy(), rows["anchor_x"].to_numpy()])
            inside = np.flatnonzero(box.contains_points(anchors))
            batch = from_arrow(rows.take(inside), column_count)
            if schema and table_path:
                with pq.ParquetFile(table_path, metadata=table_metadata) as table:
                    values = table.read_row_group(index, use_threads=False)
                batch = schema.fill(batch, values.take(inside))
            batches.append(batch)
            ids.append(first_id + inside)
    return CellBatch.join(batches), np.concatenate(ids).astype(np.uint32)
