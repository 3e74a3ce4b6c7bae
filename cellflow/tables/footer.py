"""Detect the summary rows, such as totals and means, that spreadsheets append to a table.

A label alone is not enough, because `SD` can be a class and `Max (2).tif` an image. A row is a
summary only if it cannot be a data row, or if its numbers are the statistic that the label names.
"""

import re
from collections.abc import Callable, Sequence

import numpy as np

from cellflow.tables.values import (
    DECIMAL_MARKS,
    MISSING_VALUES,
    find_unparsable,
    is_number,
    parse_number,
)

type Columns = Sequence[list[str]]

_MAX_FOOTER_ROWS = 12
_STATISTICS: dict[str, tuple[Callable[[np.ndarray], float], ...]] = {
    "(?:grand |sub)?totals?|totale|totaal|sum|summe|gesamt|合计|总计|合計|합계|итого": (
        np.sum,
        np.mean,
        len,
    ),
    "mean|average": (np.mean,),
    "median": (np.median,),
    "sd|std|stdev": (np.std, lambda values: values.std(ddof=min(1, len(values) - 1))),
    "min": (np.min,),
    "max": (np.max,),
    "count|```": (len,),
}
_LABEL = re.compile(rf"({'|'.join(_STATISTICS)})\.?(?: ?\([^()]*\))?( ?:.*)?", re.I)
_FILE_NAME = re.compile(r".+\.[a-z][a-z0-9]{1,7}", re.I)


def count_footer_rows(columns: Columns) -> int:
    """Return the number of trailing rows that summarise the rows above them."""
    row_count = len(columns[0]) if columns else 0
    labels = {}
    for row in range(row_count - 1, -1, -1)[:_MAX_FOOTER_ROWS]:
        if not (label := _find_label(columns, row)):
            break
        labels[row] = label
    for start in sorted(labels):
        data = [column[:start] for column in columns]
        footer = {row: [column[row] for column in columns] for row in range(start, row_count)}
        if all(_is_summary(data, cells, *labels[row]) for row, cells in footer.items()):
            return len(footer)
    return 0


def _is_text(cell: str) -> bool:
    return cell.lower() not in MISSING_VALUES and not is_number(cell)


def _find_label(columns: Columns, row: int) -> tuple[int, re.Match[str]] | None:
    """Return the column and match of the row's only text cell, if it is a unique summary label."""
    indices = [index for index, column in enumerate(columns) if _is_text(column[row])]
    if len(indices) != 1:
        return None
    column = columns[indices[0]]
    match = _LABEL.fullmatch(column[row])
    if not match or _FILE_NAME.fullmatch(column[row]):
        return None
    is_unique = sum(cell.lower() == match[0].lower() for cell in column) == 1
    return (indices[0], match) if is_unique else None


def _is_summary(data: Columns, cells: list[str], label_index: int, label: re.Match[str]) -> bool:
    above = data[label_index]
    if label[2] or not any(map(_is_text, above)) or all(map(_FILE_NAME.fullmatch, above)):
        return True
    others = [
        pair for index, pair in enumerate(zip(cells, data, strict=True)) if index != label_index
    ]
    if any(not _is_text(cell) and all(map(_is_text, column)) for cell, column in others):
        return True  # a column that is always text, such as the class, has none in this row
    functions = next(
        functions for names, functions in _STATISTICS.items() if re.fullmatch(names, label[1], re.I)
    )
    return bool(others) and all(
        _equals_statistic(cell, column, functions) for cell, column in others if cell
    )


def _equals_statistic(
    cell: str, column: list[str], functions: Sequence[Callable[[np.ndarray], float]]
) -> bool:
    """Return whether `cell` is one of `functions` of `column`, rounded to the cell's precision."""
    numbers = list(filter(is_number, column))
    for mark in DECIMAL_MARKS:
        if numbers and find_unparsable([cell, *numbers], mark) is None:
            values = np.array([parse_number(number, mark) for number in numbers])
            tolerance = 0.501 * 10.0 ** -len(cell.partition(mark)[2])
            with np.errstate(all="ignore"):
                statistics = [function(values) for function in functions]
                if np.isclose(statistics, parse_number(cell, mark), 1e-6, tolerance).any():
                    return True
    return False
