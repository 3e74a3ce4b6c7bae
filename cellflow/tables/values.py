"""Parse the text of table cells: numbers with either decimal mark, missing values and names."""

import collections
import re
import unicodedata
from collections.abc import Callable, Iterable, Sequence

import numpy as np

MISSING_VALUES = frozenset({"", "?", "na", "n/a", "#n/a", "nan", "null", "<null>"})
DECIMAL_MARKS = ".,"

_DECIMAL = r"[+-]?(\d+({0}\d*)?|{0}\d+)(e[+-]?\d+)?"
_GROUPED = r"[+-]?[1-9]\d{{0,2}}([{1} '\u2019\u00a0\u202f]\d{{3}})+({0}\d*)?"
_NUMBER_PATTERNS = {
    mark: re.compile(f"{_DECIMAL}|{_GROUPED}".format(re.escape(mark), other), re.I)
    for mark, other in (".,", ",.")
}
_TO_FLOAT_SYNTAX = {
    ".": str.maketrans("", "", ", '\u2019\u00a0\u202f"),
    ",": str.maketrans(",", ".", ". '\u2019\u00a0\u202f"),
}
# The Unicode minus sign, and the full-width signs and decimal marks.
_TO_ASCII = str.maketrans("\u2212\uff0d\uff0b\uff0e\uff0c", "--+.,")


def normalize_header(name: str) -> str:
    """Return the lookup key of a column name: case-folded, with `_` for whitespace."""
    return "_".join(name.casefold().split())


def compute_spelling_key(name: str) -> str:
    """Return a key that ignores case, Unicode form and a final period."""
    key = unicodedata.normalize("NFKC", name)
    key = key.removesuffix(".") if len(key) > 3 else key
    # Codes of one or two characters, such as the genotypes Aa and AA, are case-sensitive.
    return key.casefold() if len(key) > 2 else key


def unify_spellings(
    cells: Sequence[str], compute_key: Callable[[str], str] = compute_spelling_key
) -> list[str]:
    """Map the names that have the same key to their most frequent form."""
    spelling_by_key: dict[str, str] = {}
    replacements = {}
    counts = collections.Counter(cells)
    for cell in sorted(counts, key=lambda cell: (-counts[cell], len(cell), cell.swapcase())):
        replacements[cell] = spelling_by_key.setdefault(compute_key(cell), cell)
    return [replacements[cell] for cell in cells]


def is_number(cell: str) -> bool:
    """Return whether `cell` is a number with either decimal mark."""
    return any(pattern.fullmatch(_normalize_signs(cell)) for pattern in _NUMBER_PATTERNS.values())


def parse_number(cell: str, decimal_mark: str) -> float:
    """Parse a cell that `find_unparsable` accepts for `decimal_mark`."""
    return float(_normalize_signs(cell).translate(_TO_FLOAT_SYNTAX[decimal_mark]))


def _normalize_signs(cell: str) -> str:
    return cell if cell.isascii() else cell.translate(_TO_ASCII)


def find_unparsable(cells: Iterable[str], decimal_mark: str) -> str | None:
    """Return the first cell that is not a number under `decimal_mark`, or None."""
    match = _NUMBER_PATTERNS[decimal_mark].fullmatch
    return next((cell for cell in cells if not match(_normalize_signs(cell))), None)


def parse_plain_numbers(cells: list[str]) -> np.ndarray | None:
    """Parse a column of finite floats in Python syntax. Return None for any other column."""
    try:
        values = np.array([float(cell or "nan") for cell in cells], np.float64)
    except ValueError:
        return None
    return None if "_" in "".join(cells) or np.isinf(values).any() else values
