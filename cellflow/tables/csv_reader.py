"""Read a CSV file into text columns, whatever its separator, title rows and footer."""

import csv
import functools
import io
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from cellflow.errors import CellflowError
from cellflow.tables.footer import count_footer_rows
from cellflow.tables.layout import Row, find_header, make_missing_column_error
from cellflow.tables.values import (
    DECIMAL_MARKS,
    MISSING_VALUES,
    find_unparsable,
    is_number,
    normalize_header,
    parse_number,
    parse_plain_numbers,
)

MAX_TABLE_BYTES = 2 << 30

# Appended to the input to detect an unclosed quote. `str.strip` treats it as whitespace.
_SENTINEL = "\x1c"
_BATCH_ROWS = 256
_MAX_UNCHECKED_CELLS, _MAX_PADDING_RATIO = 10**7, 100
_NUL_PADDING = re.compile(r'(?<!\0)\0+(?![^,;\t|"\n])')


@dataclass(frozen=True)
class Table:
    """Columns of stripped text, indexed case-insensitively by name: `table["image"]`.

    Attributes
    ----------
    path : Path
        The source file.
    columns : tuple of str
        The column names as the file spells them.
    cells : sequence of list of str
        The cells of each column.
    lines : sequence of int
        The line number of each row.
    separator : str
        The field separator.
    """

    path: Path
    columns: tuple[str, ...]
    cells: Sequence[list[str]]
    lines: Sequence[int]
    separator: str = ","

    def __len__(self) -> int:
        return len(self.lines)

    def __contains__(self, column: str) -> bool:
        return normalize_header(column) in self._cells_by_key

    def __getitem__(self, column: str) -> list[str]:
        if column not in self:
            raise make_missing_column_error(self.path, [column], self.columns)
        return self._cells_by_key[normalize_header(column)]

    @functools.cached_property
    def _cells_by_key(self) -> dict[str, list[str]]:
        return dict(zip(map(normalize_header, self.columns), self.cells, strict=True))

    def make_row_error(self, row: int, message: str) -> CellflowError:
        """Return an error that prefixes `message` with the path and the line number of `row`."""
        return CellflowError(f"{self.path}, line {self.lines[row]}: {message}")

    def parse_numbers(self, column: str) -> np.ndarray:
        """Parse a column as float64, with NaN for missing values."""
        cells = self[column]
        values = parse_plain_numbers(cells) if self.separator == "," else None
        if values is not None:
            return values
        distinct = [cell for cell in dict.fromkeys(cells) if cell.lower() not in MISSING_VALUES]
        mark = self._infer_decimal_mark(column, distinct)
        parsed = {cell: parse_number(cell, mark) for cell in distinct}
        return np.array([parsed.get(cell, np.nan) for cell in cells], np.float64)

    def _infer_decimal_mark(self, column: str, distinct: list[str]) -> str:
        unparsable = {mark: find_unparsable(distinct, mark) for mark in DECIMAL_MARKS}
        if all(unparsable.values()):
            text = next((cell for cell in distinct if not is_number(cell)), None)
            cell = text or max(map(str, unparsable.values()), key=distinct.index)
            problem = (
                "is not a number; write a number or leave it blank"
                if text
                else "has a different format from the numbers above it; use one decimal mark"
            )
            raise self.make_row_error(
                self[column].index(cell), f"'{cell}' in column '{column}' {problem}"
            )
        if any(unparsable.values()):
            return "," if unparsable["."] else "."
        cell = next((cell for cell in distinct if "," in cell or "." in cell), "")
        if not cell:
            return "."
        # Every value is ambiguous, like 1,234 or 1.234, so the other columns decide.
        if len(self._consistent_decimal_marks) == 1:
            return self._consistent_decimal_marks[0]
        default_mark = "," if self.separator == ";" else "."
        if default_mark in cell:
            return default_mark
        raise self.make_row_error(
            self[column].index(cell),
            f"'{cell}' in column '{column}' could have a decimal mark or a thousands separator; "
            f"write {cell.replace(',', '.')}0 or {re.sub('[.,]', '', cell)}",
        )

    @functools.cached_property
    def _consistent_decimal_marks(self) -> list[str]:
        numbers = {cell for cells in self.cells for cell in cells[:1000] if is_number(cell)}
        return [mark for mark in DECIMAL_MARKS if not find_unparsable(numbers, mark)]


def read_table(path: Path, *, required: Sequence[str] = ()) -> Table:
    """Read a CSV file. Its header is the first row that has all `required` columns."""
    text = read_text(path)
    if "\0" in text:  # fixed-width exports pad their cells with NUL
        text = _NUL_PADDING.sub("", text)
    separator, header_line, header = find_header(path, text, required)
    # Concatenated files repeat the header.
    rows = (
        row
        for row in split_rows(path, text, separator)
        if row[0] > header_line and row[1] != header
    )
    return make_table(path, header, rows, separator, drop_footer=True)


def read_text(path: Path) -> str:
    try:
        if path.stat().st_size > MAX_TABLE_BYTES:
            raise CellflowError(f"{path} is over the limit of 2 GiB for a text table; split it")
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError as error:
        raise CellflowError(f"{path} is not UTF-8 text; save it as 'CSV UTF-8'") from error
    except OSError as error:
        raise CellflowError(f"cannot read {path}: {error.strerror}") from error


def split_rows(path: Path, text: str, separator: str) -> Iterator[Row]:
    """Yield each non-empty row with the number of its first line."""
    lines = itertools.chain(io.StringIO(text), [_SENTINEL])
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True)
    line = 1
    try:
        for row in reader:
            if reader.line_num > line and any(cell.endswith(_SENTINEL) for cell in row):
                raise csv.Error("a quotation mark is not closed")
            if "".join(row).strip():
                yield line, row
            line = reader.line_num + 1
    except csv.Error as error:
        raise CellflowError(f"{path}, line {line}: {error}; check the quotation marks") from error


def make_table(
    path: Path,
    header: Sequence[str],
    rows: Iterable[Row],
    separator: str,
    *,
    drop_footer: bool = False,
) -> Table:
    """Transpose `rows` into columns. Short rows are padded, and unnamed columns must be empty."""
    width, cell_count = len(header), 0
    columns: list[list[str]] = [[] for _ in header]
    lines: list[int] = []
    # Batching bounds the number of live row lists, and with it the garbage collector's work.
    for batch in itertools.batched(rows, _BATCH_ROWS, strict=False):
        lines += [line for line, _ in batch]
        cell_count += sum(len(row) for _, row in batch)
        if len(lines) * width > max(_MAX_UNCHECKED_CELLS, _MAX_PADDING_RATIO * cell_count):
            raise CellflowError(
                f"{path} has {width:,} columns in its header and far fewer in its rows; "
                "remove the unused columns"
            )
        padded = [row if len(row) == width else _pad_row(path, n, row, width) for n, row in batch]
        for column, cells in zip(columns, zip(*padded, strict=True), strict=True):
            column += map(str.strip, cells)
    if drop_footer and (footer_count := count_footer_rows(columns)):
        del lines[-footer_count:]
        for column in columns:
            del column[-footer_count:]
    named = _select_named_columns(path, [name.strip() for name in header], columns, lines)
    return Table(path, tuple(named), list(named.values()), lines, separator)


def _pad_row(path: Path, line: int, row: list[str], width: int) -> list[str]:
    if "".join(row[width:]).strip():
        raise _make_unnamed_column_error(path, line, "".join(row[width:]))
    return row[:width] + [""] * (width - len(row))


def _make_unnamed_column_error(path: Path, line: int, cell: str) -> CellflowError:
    return CellflowError(
        f"{path}, line {line}: '{cell.strip()[:60]}' is in a column with no name; name the column, "
        "or quote the value that contains the separator"
    )


def _select_named_columns(
    path: Path, header: list[str], columns: list[list[str]], lines: list[int]
) -> dict[str, list[str]]:
    named, keys = {}, set()
    for index, (name, cells) in enumerate(zip(header, columns, strict=True)):
        if name and normalize_header(name) in keys:
            raise CellflowError(f"{path} has two columns called '{name}'; rename one")
        if name:
            named[name] = cells
            keys.add(normalize_header(name))
        elif index > 0 and any(cells):  # pandas and R write row names in an unnamed first column
            row = next(row for row, cell in enumerate(cells) if cell)
            raise _make_unnamed_column_error(path, lines[row], cells[row])
    return named
