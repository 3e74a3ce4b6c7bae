"""Read KEEL .dat files: @attribute lines, then comma-separated rows after @data."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from cellflow.errors import CellflowError
from cellflow.tables.csv_reader import Table, make_table, read_text, split_rows
from cellflow.tables.layout import Row
from cellflow.tables.values import normalize_header

_ATTRIBUTE = re.compile(r"""@attribute\s+('[^']+'|"[^"]+"|[^\s{'"][^\s{]*)\s*(.*)""", re.I)
_OUTPUTS = re.compile(r"@outputs?\s+(.+)", re.I)
_DATA = re.compile(r"@data\b", re.I)


class KeelDataset(NamedTuple):
    """A table, the names of its categorical columns, and its class column if declared."""

    table: Table
    nominal: set[str]
    target: str | None


def read_keel(path: Path) -> KeelDataset:
    lines = [line.strip() for line in read_text(path).split("\n")]
    data_line = next((n for n, line in enumerate(lines) if _DATA.match(line)), 0)
    attributes = [(m[1].strip("'\""), m[2]) for m in map(_ATTRIBUTE.match, lines[:data_line]) if m]
    if not attributes:
        raise CellflowError(
            f"{path} has no KEEL @attribute and @data lines; a CSV file needs the suffix .csv"
        )
    body = ("" if n <= data_line or line.startswith("%") else line for n, line in enumerate(lines))
    rows = _check_row_widths(path, split_rows(path, "\n".join(body), ","), len(attributes))
    table = make_table(path, [name for name, _ in attributes], rows, ",")
    nominal = {
        name.strip()
        for name, type_name in attributes
        if type_name.lower().startswith(("{", "string"))
    }
    return KeelDataset(table, nominal, _find_target(table, lines[:data_line]))


def _check_row_widths(path: Path, rows: Iterable[Row], width: int) -> Iterator[Row]:
    for line, row in rows:
        if len(row) < width:
            raise CellflowError(f"{path}, line {line}: {len(row)} values for {width} attributes")
        yield line, row


def _find_target(table: Table, header: list[str]) -> str | None:
    output = next((m[1].strip("'\"") for m in map(_OUTPUTS.match, header) if m), None)
    if output is None:
        return None
    for name in table.columns:
        if normalize_header(name) == normalize_header(output):
            return name
    raise CellflowError(f"{table.path}: @outputs is '{output}'; name one attribute, the class")
