"""Stream the cell table in batches, select its measurements, and export it as CSV."""

import fnmatch
from collections.abc import Iterable, Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyarrow import csv

from cellflow.errors import CellflowError
from cellflow.stages import Destination, Exporter
from cellflow.store.images_table import FORMULA, escape_formula
from cellflow.store.results import Run

_BATCH_ROWS = 2048
_BUFFER_BYTES = 2**14
_EXAMPLE_NAME_COUNT = 6
_MAX_HEADER_BYTES = 1 << 16


def get_model_classes(run: Run) -> list[str]:
    return list((run.directory.read_description().get("model") or {}).get("classes", ()))


def iter_batches(paths: Iterable[Path], columns: list[str]) -> Iterator[pa.RecordBatch]:
    for path in paths:
        with pq.ParquetFile(path, buffer_size=_BUFFER_BYTES, pre_buffer=False) as table:
            for group in range(table.num_row_groups):
                yield from table.iter_batches(_BATCH_ROWS, [group], columns, use_threads=False)


class TableExporter(Exporter):
    """Base class of the exporters that write columns of the cell table."""

    measurements: tuple[str, ...] = ("*",)
    """The features to write, as names or patterns. Class probabilities are always written."""

    def select_schema(self, run: Run) -> pa.Schema:
        """Return the table's schema without the features that `measurements` omits."""
        schema = pq.read_schema(run.list_table_files()[0])
        features = [column.name for column in schema if column.type == pa.float32()]
        selected = {f"p_{name}" for name in get_model_classes(run)}
        default_patterns = type(self).model_fields["measurements"].default
        for pattern in self.measurements:
            matches = [pattern] if pattern in schema.names else fnmatch.filter(features, pattern)
            if not matches and pattern not in ("*", *default_patterns):
                examples = ", ".join(features[:_EXAMPLE_NAME_COUNT]) or "none"
                raise CellflowError(
                    f"--measurements '{pattern}' matches no column; the features include {examples}"
                )
            selected.update(matches)
        return pa.schema(c for c in schema if c.type != pa.float32() or c.name in selected)


class CsvExporter(TableExporter):
    """The cell table as one CSV file."""

    def export(self, run: Run, destination: Destination) -> Path:  # type: ignore[override]
        selected = self.select_schema(run)
        schema = pa.schema(column.with_name(escape_formula(column.name)) for column in selected)
        path = destination.get_file("cells.csv")
        with destination.open(path) as file, csv.CSVWriter(file, schema) as writer:
            for batch in iter_batches(run.list_table_files(), selected.names):
                writer.write(
                    pa.record_batch(list(map(_escape_formulas, batch.columns)), schema=schema)
                )
        return path

    def is_own_output(self, path: Path) -> bool:
        """Spreadsheets and pandas do not quote the header, so a file that they saved is kept."""
        if not path.is_file():
            return False
        with path.open("rb") as file:
            header = file.readline(_MAX_HEADER_BYTES)
        columns = (b',"cell_id",', b',"on_border"')
        return header.startswith(b'"image",') and all(column in header for column in columns)


def _escape_formulas(column: pa.Array) -> pa.Array:
    if column.type != pa.string():
        return column
    return pc.replace_substring_regex(column, f"(?s){FORMULA}", r"'\1")
