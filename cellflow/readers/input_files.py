"""The result of listing an input: its image files, and their columns."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from cellflow.readers import plates
from cellflow.readers.channel_files import is_plate_file
from cellflow.tables.values import normalize_header

_PLATE_COLUMNS = ("well", "site")


class InputFile(NamedTuple):
    """An image file. `name` is relative to the input, and `values` match `Listing.columns`."""

    name: str
    path: str
    mpp: float | None = None
    values: tuple[str, ...] = ()


@dataclass(frozen=True)
class Listing:
    """The image files of one input. `columns` are a manifest's other columns, and a plate's."""

    kind: Literal["file", "directory", "manifest"]
    columns: tuple[str, ...]
    files: list[InputFile]

    def with_plate_columns(self) -> Listing:
        """Add the columns well and site if any file is a plate field, unless they exist."""
        fields = [
            plates.parse_field_file(file.path.rpartition("/")[2])
            if is_plate_file(file.path)
            else None
            for file in self.files
        ]
        existing = set(map(normalize_header, self.columns))
        added = tuple(column for column in _PLATE_COLUMNS if column not in existing)
        if not any(fields):
            return self
        files = [
            file._replace(values=file.values + tuple(getattr(field, name, "") for name in added))
            for file, field in zip(self.files, fields, strict=True)
        ]
        return Listing(self.kind, self.columns + added, files)
