"""Parse the `image` and `mpp` columns, which manifests and label tables share."""

import math
import os
import posixpath
import re
import unicodedata
from collections.abc import Iterator

from cellflow.tables.csv_reader import Table
from cellflow.tables.values import normalize_header

WINDOWS_PATH = re.compile(r"[a-zA-Z]:/|//")
_QUOTES = "\"'\u201c\u201d\u2018\u2019"
_SPECIAL_PREFIX = re.compile(f"[~{_QUOTES}]|{WINDOWS_PATH.pattern}")
_MPP_HEADER = re.compile(r"mpp([_(\[]+(μm|um|microns?)(/(px|pixel))?[)\]]?)?")


def get_image_paths(table: Table) -> list[str]:
    """Return the `image` column, after checking that no cell is blank."""
    cells = table["image"]
    if "" in cells:
        raise table.make_row_error(
            cells.index(""), "the image is blank; name a file or delete the row"
        )
    if "\0" in "".join(cells):
        row = next(row for row, cell in enumerate(cells) if "\0" in cell)
        raise table.make_row_error(row, "the image path contains a NUL character; remove it")
    return cells


def resolve_file_name(directory: str, cell: str) -> str:
    """Convert a path from a table in `directory` to the spelling of the local file system."""
    name = posixpath.normpath(cell.replace("\\", "/"))
    if name.isascii() and not _SPECIAL_PREFIX.match(name):
        return name
    spellings = _iter_spellings(name, posixpath.basename(directory))
    return next((s for s in spellings if os.path.exists(posixpath.join(directory, s))), name)  # noqa: PTH110


def _iter_spellings(name: str, directory_name: str) -> Iterator[str]:
    yield name
    name = os.path.expanduser(name.strip(_QUOTES))  # noqa: PTH111
    # An absolute Windows path is made relative to the directory that contains the table.
    if WINDOWS_PATH.match(name) and name.count(f"/{directory_name}/") == 1:
        name = name.partition(f"/{directory_name}/")[2]
    yield name
    yield unicodedata.normalize("NFC", name)
    yield unicodedata.normalize("NFD", name)  # the form that macOS stores


def find_mpp_column(table: Table) -> str:
    """Return the name of the pixel size column, such as `MPP (µm)`, or "" if there is none."""
    names = (name for name in table.columns if _MPP_HEADER.fullmatch(normalize_header(name)))
    return min(names, key=len, default="")


def parse_pixel_sizes(table: Table) -> list[float | None]:
    """Return the pixel size of each row in µm, or None where it is missing."""
    if not (column := find_mpp_column(table)):
        return [None] * len(table)
    sizes = table.parse_numbers(column).tolist()
    for row, size in enumerate(sizes):
        if size <= 0 or size == math.inf:
            raise table.make_row_error(
                row, f"mpp is {size:g}; expected a finite value > 0 in µm, or a blank"
            )
    return [None if math.isnan(size) else size for size in sizes]
