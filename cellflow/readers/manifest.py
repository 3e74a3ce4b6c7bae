"""Read a manifest: a CSV file with one row per image."""

import os
import posixpath
import re
from contextlib import suppress
from pathlib import Path

from cellflow.errors import CellflowError
from cellflow.readers.channel_files import encode_channel_paths, is_plate_file
from cellflow.readers.dicom_series import scan_slides
from cellflow.readers.file_sets import find_primary_files
from cellflow.readers.input_files import InputFile, Listing
from cellflow.readers.paths import CHANNELS_SEPARATOR, S3_PREFIX, as_path, is_s3, parse_url
from cellflow.readers.selection import get_suffixes
from cellflow.tables.csv_reader import Table, read_table
from cellflow.tables.image_columns import (
    WINDOWS_PATH,
    find_mpp_column,
    get_image_paths,
    parse_pixel_sizes,
    resolve_file_name,
)
from cellflow.tables.values import MISSING_VALUES, normalize_header

_CHANNEL_COLUMN = re.compile(r"channel\s*[:\N{FULLWIDTH COLON}]\s*(.+)", re.I)


def read_manifest(path: Path) -> Listing:
    """List the images of a manifest, each once."""
    table = read_table(path, required=("image",))
    channel_cells = _read_channel_columns(table)
    reserved = "image", normalize_header(find_mpp_column(table))
    columns = tuple(
        name
        for name in table.columns
        if normalize_header(name) not in reserved and not _CHANNEL_COLUMN.fullmatch(name)
    )
    values = zip(*(table[name] for name in columns), strict=True) if columns else [()] * len(table)
    rows = zip(get_image_paths(table), parse_pixel_sizes(table), values, strict=True)
    directory = str(path.parent).rstrip("/") or "/"
    files: dict[str, tuple[int, InputFile]] = {}
    first_channels: dict[str, tuple[int, dict[str, str]]] = {}
    for row, (image, mpp, row_values) in enumerate(rows):
        channels = {name: cells[row] for name, cells in channel_cells.items() if cells[row]}
        if channels:
            first_row, expected = first_channels.setdefault(image, (row, channels))
            if channels != expected:
                raise table.make_row_error(
                    row,
                    f"the image '{image}' is also on line {table.lines[first_row]}, with other "
                    "channel files; give each image one row and a unique name",
                )
        try:
            images = _resolve_row(directory, image, channels)
        except CellflowError as error:
            raise table.make_row_error(row, str(error)) from None
        for name, image_path in images:
            file, key = InputFile(name, image_path, mpp, row_values), os.path.normpath(image_path)
            first_row, first = files.setdefault(key, (row, file))
            if first[2:] != file[2:]:
                files[key] = first_row, _merge_rows(table, first_row, first, row, file)
    listed = [file for _, file in files.values()]
    if listed and all(map(_is_unresolved_windows_path, listed)):
        raise table.make_row_error(
            0, f"'{table['image'][0]}' is a Windows path; write paths relative to the manifest"
        )
    if listed and not channel_cells:
        _check_channel_headers(table, listed[0])
    if urls := [f.path for f in listed if is_s3(f.path) and CHANNELS_SEPARATOR not in f.path]:
        with suppress(CellflowError):  # a missing extra fails each image
            from cellflow.readers import s3

            s3.prefetch_stats(urls)
    return Listing("manifest", columns, listed)


def _read_channel_columns(table: Table) -> dict[str, list[str]]:
    """Return the paths of each `channel:NAME` column by NAME, with "" for a missing value."""
    paths: dict[str, list[str]] = {}
    for match in filter(None, map(_CHANNEL_COLUMN.fullmatch, table.columns)):
        if normalize_header(match[1]) in map(normalize_header, paths):
            raise CellflowError(
                f"{table.path} has two columns for the channel '{match[1]}'; rename one"
            )
        paths[match[1]] = ["" if c.lower() in MISSING_VALUES else c for c in table[match[0]]]
    return paths


def _check_channel_headers(table: Table, first: InputFile) -> None:
    """Raise if `image` is only a name, and the paths are in columns without the channel prefix."""
    suffixes = get_suffixes()
    columns = [name for name in table.columns if table[name][0].lower().endswith(suffixes)]
    if columns and not first.path.lower().endswith(suffixes) and not as_path(first.path).exists():
        raise table.make_row_error(
            0,
            f"the image '{first.name}' is not a file, but the column '{columns[0]}' has a path; "
            "name that column 'image', or name each channel's column as in 'channel:DAPI'",
        )


def _merge_rows(
    table: Table, first_row: int, first: InputFile, row: int, file: InputFile
) -> InputFile:
    """Merge rows that name different files of one plate field. Any other conflict is an error."""
    if first.name == file.name or first.mpp != file.mpp or not is_plate_file(file.path):
        raise table.make_row_error(
            row,
            f"the image of '{table['image'][row]}' is also on line {table.lines[first_row]}, with "
            "other values; keep one row for each image",
        )
    pairs = zip(first.values, file.values, strict=True)
    return first._replace(values=tuple(a if b in a.split(";") else f"{a};{b}" for a, b in pairs))


def _is_unresolved_windows_path(file: InputFile) -> bool:
    return bool(WINDOWS_PATH.match(file.name)) and not as_path(file.path).exists()


def _resolve_row(directory: str, image: str, channels: dict[str, str]) -> list[tuple[str, str]]:
    """Return the name and path of each image of a row.

    `image` may name any file of a multi-file image, or the directory of a DICOM slide. If the row
    has `channels`, it is only a name.
    """
    if channels:
        paths = {name: _resolve_path(directory, cell)[1] for name, cell in channels.items()}
        return [(posixpath.normpath(image.replace("\\", "/")), encode_channel_paths(paths))]
    name, path = _resolve_path(directory, image)
    primaries = find_primary_files(path)
    if not path.lower().endswith(get_suffixes()) and as_path(path).is_dir():
        slides = sorted({names[0] for names in scan_slides(as_path(path)).values() if names})
        primaries = [f"{path}/{slide}" for slide in slides] or primaries
        parent = name
    else:
        parent = posixpath.dirname(name)
    if len(primaries) == 1:
        return [(name, primaries[0])]
    return [(posixpath.join(parent, posixpath.basename(file)), file) for file in primaries]


def _resolve_path(directory: str, cell: str) -> tuple[str, str]:
    """Return the image name and the absolute path or URL for one cell."""
    if "\0" in cell:
        raise CellflowError("a path contains a NUL character; remove it")
    if ":/" in cell and (url := parse_url(cell)):
        return url, url
    name = resolve_file_name(directory, cell)
    if is_s3(directory) and not name.startswith("/"):
        return name, S3_PREFIX + posixpath.normpath(f"{directory.removeprefix(S3_PREFIX)}/{name}")
    return name, posixpath.join(directory, name)
