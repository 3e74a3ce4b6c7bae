"""Detect the separator and the header row of a CSV file."""

import contextlib
import csv
import io
import itertools
from collections.abc import Sequence
from pathlib import Path

from cellflow.errors import CellflowError
from cellflow.tables.values import is_number, normalize_header

type Row = tuple[int, list[str]]
"""A line number and the cells of that row."""

_SEPARATORS = ",;\t|"
_PREVIEW_LINES, _PREVIEW_CHARACTERS = 60, 1 << 22


def find_header(path: Path, text: str, required: Sequence[str]) -> tuple[str, int, list[str]]:
    """Return the separator, and the line number and cells of the header."""
    preview = "".join(itertools.islice(io.StringIO(text[:_PREVIEW_CHARACTERS]), _PREVIEW_LINES))
    required_keys = set(map(normalize_header, required))
    candidates = []
    for separator in _SEPARATORS:
        rows = _parse_preview(preview, separator)
        for line, header in rows if required else _skip_title_rows(rows)[:1]:
            if required_keys <= set(map(normalize_header, header)):
                candidates.append((_score_header(header, rows), separator, line, header))
                break
    if candidates:
        return max(candidates, key=lambda candidate: candidate[0])[1:]
    if not required or not text.strip():
        raise CellflowError(f"{path} is empty; expected a header row and one row per item")
    _, _, header = find_header(path, text, ())
    header_keys = set(map(normalize_header, header))
    missing = [name for name in required if normalize_header(name) not in header_keys]
    raise make_missing_column_error(path, missing, header)


def _parse_preview(preview: str, separator: str) -> list[Row]:
    reader = csv.reader(io.StringIO(preview), delimiter=separator, skipinitialspace=True)
    rows = []
    # The full parse reports syntax errors.
    with contextlib.suppress(csv.Error):
        for row in reader:
            if "".join(row).strip():
                rows.append((reader.line_num, row))
    return rows


def _get_row_width(row: list[str]) -> int:
    """Return the number of cells up to the last non-blank one."""
    return max(index for index, cell in enumerate(row, 1) if cell.strip())


def _skip_title_rows(rows: list[Row]) -> list[Row]:
    """Drop leading rows that are narrower than the median row.

    A header with unnamed columns is narrow too. It is recognised by numbers in the next row.
    """
    widths = [_get_row_width(row) for _, row in rows]
    median_width = sorted(widths)[len(widths) // 2] if widths else 0
    for index, ((_, row), width) in enumerate(zip(rows, widths, strict=True)):
        next_row = rows[index + 1][1] if index + 1 < len(rows) else []
        precedes_data = width > 1 and any(is_number(cell.strip()) for cell in next_row)
        is_wide = width >= median_width or (precedes_data and 2 * width >= median_width)
        if is_wide and (precedes_data or not row[0].startswith("#")):
            return rows[index:]
    return []


def _score_header(header: list[str], rows: list[Row]) -> tuple[bool, bool, int, int]:
    """Return a sort key that prefers several names, and rows with as many cells as the header."""
    names = [name.strip() for name in header if name.strip()]
    has_other_separator = any(separator in name for name in names for separator in ";\t")
    matching_row_count = sum(len(row) == len(header) for _, row in rows)
    has_several_names = len(names) > 1 and not has_other_separator
    return has_several_names, len(header) > 1, matching_row_count, len(names)


def make_missing_column_error(
    path: Path, missing: Sequence[str], header: Sequence[str]
) -> CellflowError:
    present = ", ".join(repr(name.strip()[:40]) for name in header[:12] if name.strip())
    return CellflowError(
        f"{path} has no column {' or '.join(map(repr, missing))}; its header has {present}. "
        "Add or rename the column"
    )
