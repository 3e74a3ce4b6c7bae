"""Apply a pipeline's aggregators to a staged cell table, and store their masks and outlines.

Tissue masks and outlines are too large for a record. They are content-addressed files, which the
record refers to by digest, so a worker can write them before its partition is committed.
"""

import functools
import hashlib
import io
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.parquet as pq

from cellflow.aggregate.chain import AggregatorChain
from cellflow.errors import CellflowError
from cellflow.stages import Aggregation, Background, CellSchema, CellTable, RegionCells
from cellflow.store import files, rois
from cellflow.store.corrections import NOT_A_CELL
from cellflow.store.records import ImageRecord
from cellflow.store.run_directory import RunDirectory
from cellflow.store.tables import TableSchema, encode_result_column

_CACHED_SLIDE_COLUMNS = 4


def save_tissue_mask(directory: RunDirectory, mask: np.ndarray, downsample: float) -> str:
    """Store a mask whose pixels are `downsample` full-resolution pixels wide; return its digest."""
    buffer = io.BytesIO()
    np.savez_compressed(buffer, allow_pickle=False, mask=mask, downsample=downsample)
    return _save_blob(directory, buffer.getvalue())


def load_outlines(directory: RunDirectory, record: ImageRecord) -> dict[str, Any]:
    """Return the shapely geometries that the aggregators gave an image, by name."""
    if not record.outlines_digest:
        return {}
    import shapely

    encoded = _read_outlines(directory.blob_directory / record.outlines_digest).get(
        record.image, {}
    )
    return {name: shapely.from_wkb(text) for name, text in encoded.items()}


def delete_unused_blobs(directory: RunDirectory, records: Iterable[ImageRecord]) -> None:
    used = {digest for r in records for digest in (r.tissue_mask_digest, r.outlines_digest)}
    for name in set(files.list_names(directory.blob_directory)) - used:
        (directory.blob_directory / name).unlink()


def _save_blob(directory: RunDirectory, data: bytes) -> str:
    digest = hashlib.sha256(data).hexdigest()[:32]
    directory.make_directory(directory.blob_directory)
    directory.write(directory.blob_directory / digest, data)
    return digest


@functools.lru_cache(maxsize=1)
def _read_outlines(path: Path) -> dict[str, dict[str, str]]:
    return json.loads(path.read_bytes())


def aggregate_table(
    directory: RunDirectory,
    path: Path,
    schema: TableSchema,
    chain: AggregatorChain,
    records: Sequence[ImageRecord],
    start_image: Callable[[str], None],
    corrections: Mapping[int, str] | None = None,
) -> dict[str, CellflowError]:
    """Fill in the aggregators' columns of the table at `path`, and their values in `records`.

    `records` are the table's images, in row order. `start_image` is called with each one's name.
    `corrections` has the user's class of each corrected row. The aggregators do not see the rows
    that are `NOT_A_CELL`, which get nulls.
    Returns the error of each image that failed; if there is any, nothing has been changed.
    """
    results, errors, start = [], {}, 0
    corrected = _CorrectedRows(corrections or {}, chain.schema.classes, records)
    tables = open_cell_tables(directory, path, chain.input_schema, len(records), corrected)
    with tables as read_cell_table:
        for record in records:
            start_image(record.image)
            try:
                classes = corrected.codes[corrected.select_rows(record, start)]
                results.append(chain.run(read_cell_table(record, start), classes))
            except CellflowError as error:
                errors[record.image] = error
            start += record.row_count
    if errors:
        return errors
    if chain.outputs.cells:
        _rewrite_table(directory, path, schema, chain.schema, results, corrected.excluded)
    pairs = list(zip(records, results, strict=True))
    outlines = {
        record.image: {name: geometry.wkb_hex for name, geometry in result.outlines.items()}
        for record, result in pairs
        if result.outlines
    }
    digest = _save_blob(directory, json.dumps(outlines).encode()) if outlines else ""
    for record, result in pairs:
        record.totals, record.outlines_digest = record.totals | dict(result.image), digest
        region_pairs = zip(record.roi_totals, result.regions.values(), strict=True)
        record.roi_totals = tuple(totals | dict(values) for totals, values in region_pairs)
    return {}


class _CorrectedRows:
    """The corrections of a table's rows.

    Attributes
    ----------
    codes : ndarray of int16
        For each row, the index of the user's class, or -1.
    excluded : ndarray of int
        The rows that are not cells.
    """

    def __init__(
        self, corrections: Mapping[int, str], classes: Sequence[str], records: Sequence[ImageRecord]
    ) -> None:
        indices = {name: index for index, name in enumerate(classes)}
        self.codes = np.full(sum(record.row_count for record in records), -1, np.int16)
        self.codes[list(corrections)] = [indices.get(name, -1) for name in corrections.values()]
        self.excluded = np.array([r for r, name in corrections.items() if name == NOT_A_CELL], int)
        self._probability_codes = {f"p_{name}": index for name, index in indices.items()}

    def select_rows(self, record: ImageRecord, first_row: int) -> Any:
        """Return the index of an image's rows that are cells."""
        rows = slice(first_row, first_row + record.row_count)
        if not len(self.excluded):
            return rows
        return np.setdiff1d(np.arange(rows.start, rows.stop), self.excluded, assume_unique=True)

    def correct_column(self, name: str, values: np.ndarray) -> np.ndarray:
        """Give the user's class a probability of 1, so that scores follow the corrections too."""
        if (code := self._probability_codes.get(name)) is None:
            return values
        return np.where(self.codes < 0, values, self.codes == code)


@contextmanager
def open_cell_tables(
    directory: RunDirectory,
    path: Path,
    schema: CellSchema,
    image_count: int,
    corrected: _CorrectedRows | None = None,
) -> Iterator[Callable[[ImageRecord, int], CellTable]]:
    """Yield a function from an image's record and first row in `path` to its `CellTable`."""
    table_schema = TableSchema((), schema.classes, ())
    with pq.ParquetFile(path) as file:
        # A batch's table is small, and each of its images reads the same columns.
        @functools.lru_cache(None if image_count > 1 else _CACHED_SLIDE_COLUMNS)
        def read_column(name: str) -> np.ndarray:
            table = file.read([name], use_threads=False)
            values = table_schema.class_codes(table) if name == "class" else table[name].to_numpy()
            return corrected.correct_column(name, values) if corrected else values

        def read_cell_table(record: ImageRecord, first_row: int) -> CellTable:
            rows = slice(first_row, first_row + record.row_count)
            rows = corrected.select_rows(record, first_row) if corrected else rows
            return _build_cell_table(directory, record, _ImageColumns(read_column, schema, rows))

        yield read_cell_table


class _ImageColumns(Mapping[str, np.ndarray]):
    """One image's rows of a table, read one column at a time."""

    def __init__(self, read_column: Callable[[str], np.ndarray], schema: CellSchema, rows: Any):
        self._read_column, self.schema, self._rows = read_column, schema, rows

    def __getitem__(self, name: str) -> np.ndarray:
        if name not in self.schema.categories and name not in self.schema.columns:
            raise KeyError(name)
        return self._read_column(name)[self._rows]

    def __iter__(self) -> Iterator[str]:
        return iter([*self.schema.columns, *self.schema.categories])

    def __len__(self) -> int:
        return len(self.schema.columns) + len(self.schema.categories)


def _build_cell_table(
    directory: RunDirectory, record: ImageRecord, columns: _ImageColumns
) -> CellTable:
    mask, downsample, regions = None, 1.0, {}
    if record.tissue_mask_digest:
        with np.load(directory.blob_directory / record.tissue_mask_digest) as arrays:
            mask, downsample = arrays["mask"], float(arrays["downsample"])
    if roi_set := rois.load_rois(directory, record):
        members = dict(roi_set.iter_members(np.column_stack([columns["y"], columns["x"]])))
        for index, (name, _, tissue_area) in enumerate(record.roi_areas):
            rows = members.get(index, np.empty(0, np.intp))
            regions[name] = RegionCells(rows, round(tissue_area), roi_set.get_geometry(index))
    size = record.height, record.width
    tissue_area = round(record.specimen_fraction * record.height * record.width)
    backgrounds = record.get_calibration().get("backgrounds", {})
    return CellTable(
        *(columns.schema, columns, record.mpp, *size, tissue_area, mask, downsample, regions),
        backgrounds={name: Background(*values) for name, values in backgrounds.items()},
    )


def _rewrite_table(
    directory: RunDirectory,
    path: Path,
    schema: TableSchema,
    cell_schema: CellSchema,
    results: Sequence[Aggregation],
    excluded_rows: np.ndarray,
) -> None:
    """Replace the null columns. Row groups stay aligned with those of a slide's masks."""
    columns = dict(results[0].cells)
    if len(results) > 1:
        columns = {name: np.concatenate([r.cells[name] for r in results]) for name in columns}
    if len(excluded_rows):
        indices = np.sort(excluded_rows) - np.arange(len(excluded_rows))
        for name, values in columns.items():
            columns[name] = np.insert(
                values, indices, -1 if name in cell_schema.categories else np.nan
            )
    start = 0
    with (
        files.open_atomic(path, directory.scratch) as target,
        schema.open_writer(target) as writer,
        pq.ParquetFile(path) as source,
    ):
        for group in range(source.num_row_groups):
            table = source.read_row_group(group, use_threads=False)
            rows = slice(start, start := start + len(table))
            arrays = [
                encode_result_column(columns[name][rows], cell_schema.categories.get(name))
                if name in columns
                else table[name]
                for name in table.column_names
            ]
            writer.write_table(table.from_arrays(arrays, table.column_names).cast(schema.arrow))
