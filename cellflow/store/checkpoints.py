"""Checkpoints: the cells of one tile, or of several small images, until their partition commits.

A checkpoint is an Arrow IPC file with the columns of the masks file, plus `class` and `values`.
Its schema metadata holds JSON under stored keys: "columns" and "steps" (the stage fingerprints),
and for small images "records" and "planned" (a fingerprint of each record's inputs).
"""

import itertools
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from cellflow.arrays.box import Box
from cellflow.arrays.cell_batch import CellBatch
from cellflow.pipeline.config import compute_fingerprint
from cellflow.pipeline.resolved import ResolvedPipeline
from cellflow.store import files, masks
from cellflow.store.records import Partition
from cellflow.store.tables import ROW_GROUP

_TABLE_COLUMNS = ("anchor_y", "anchor_x", "y", "x", "flags", "class", "values")
_MERGE_BAND_ROWS = 2 * ROW_GROUP


@dataclass(frozen=True)
class Checkpoint:
    """`records` pairs an input fingerprint with each stored record, in the order of `cells`."""

    cells: CellBatch
    stage_fingerprints: Sequence[str]
    records: Sequence[tuple[str, dict[str, Any]]]


def get_checkpoint_name(partition: Partition) -> str:
    """Return the name of a partition's checkpoint directory.

    It depends only on the image names, so that a run with another pipeline finds it too.
    """
    names = [record.image for record in partition.images]
    prefix = re.sub(r"[^A-Za-z0-9]+", "-", names[0])[-48:].strip("-") or "image"
    return f"{prefix}-{compute_fingerprint(partition.is_batch, names)}"


def get_tile_file_name(core: Box, pipeline_id: str) -> str:
    return f"{core.top}-{core.left}.{pipeline_id}"


def write_checkpoint(
    path: Path,
    cells: CellBatch,
    pipeline: ResolvedPipeline,
    scratch: Path,
    records: Sequence[tuple[str, dict[str, Any]]] = (),
) -> None:
    offsets = np.arange(len(cells) + 1) * cells.values.shape[1] * cells.values.itemsize
    table = masks.to_arrow(cells).append_column("class", pa.array(cells.classes))
    table = table.append_column("values", masks.build_binary_column(offsets, cells.values.ravel()))
    metadata: dict[str, Any] = {"columns": pipeline.columns, "steps": pipeline.fingerprints}
    if records:
        metadata["planned"], metadata["records"] = zip(*records, strict=True)
    table = table.replace_schema_metadata({k: json.dumps(v) for k, v in metadata.items()})
    with files.open_atomic(path, scratch) as file, pa.ipc.new_file(file, table.schema) as stream:
        stream.write_table(table)


def read_checkpoint(path: Path, columns: Sequence[str]) -> Checkpoint:
    """Read a checkpoint of any pipeline. Its values are matched to `columns` by name."""
    table = _map_file(path)
    metadata = {key.decode(): json.loads(value) for key, value in table.schema.metadata.items()}
    cells = _to_cell_batch(table, len(metadata["columns"]))
    cells = cells.reindex_columns(metadata["columns"], columns)
    records = zip(metadata.get("planned", ()), metadata.get("records", ()), strict=True)
    return Checkpoint(cells, metadata["steps"], list(records))


@dataclass(frozen=True)
class TileCheckpoints:
    """The checkpoints of a slide's tiles `cores`, which are in row-major order.

    Iterating over them merges the tiles in row-major order of the anchors, in groups of
    `ROW_GROUP` cells. The result is therefore independent of the tile size.
    """

    directory: Path
    cores: Sequence[Box]
    pipeline_id: str

    def get_path(self, core: Box) -> Path:
        return self.directory / get_tile_file_name(core, self.pipeline_id)

    def read_mask_schema(self) -> pa.Schema:
        table = _map_file(self.get_path(self.cores[0]))
        return table.drop_columns(["class", "values"]).schema.remove_metadata()

    def iter_masks(self) -> Iterator[pa.Table]:
        return self._merge_tiles(self.read_mask_schema().names)

    def iter_values(self, column_count: int) -> Iterator[CellBatch]:
        """Yield the cells without their masks."""
        return (_to_cell_batch(table, column_count) for table in self._merge_tiles(_TABLE_COLUMNS))

    def _merge_tiles(self, columns: Sequence[str]) -> Iterator[pa.Table]:
        remainder: list[pa.Table] = []
        for _, row in itertools.groupby(self.cores, lambda core: core.top):
            tables = [_map_file(self.get_path(core)).select(columns) for core in row]
            for band in _iter_sorted_bands(tables):
                buffered = pa.concat_tables([*remainder, band.replace_schema_metadata()])
                while len(buffered) >= ROW_GROUP:
                    yield buffered.slice(0, ROW_GROUP)
                    buffered = buffered.slice(ROW_GROUP)
                remainder = [buffered]
        yield from filter(len, remainder)


def _iter_sorted_bands(tables: list[pa.Table]) -> Iterator[pa.Table]:
    """Merge one row of sorted tiles, in horizontal bands that are small enough to sort."""
    anchor_rows = [table["anchor_y"].to_numpy() for table in tables]
    edges = np.unique(np.sort(np.concatenate(anchor_rows))[::_MERGE_BAND_ROWS])
    offsets = [np.searchsorted(rows, [*edges, np.iinfo(np.int32).max]) for rows in anchor_rows]
    for i in range(len(edges)):
        band = pa.concat_tables(t[o[i] : o[i + 1]] for t, o in zip(tables, offsets, strict=True))
        yield band.take(np.argsort(band["anchor_y"].to_numpy(), kind="stable"))


def _to_cell_batch(table: pa.Table, column_count: int) -> CellBatch:
    values = masks.get_column_bytes(table["values"]).view(np.float32)
    classes = table["class"].to_numpy().copy()
    cells = masks.from_arrow(table)
    return replace(cells, values=values.reshape(len(table), column_count), classes=classes)


def _map_file(path: Path) -> pa.Table:
    with pa.memory_map(str(path)) as file:
        return pa.ipc.open_file(file, options=pa.ipc.IpcReadOptions(use_threads=False)).read_all()
