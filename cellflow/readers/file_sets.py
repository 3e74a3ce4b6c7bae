"""Resolve images that span several files, such as DICOM series, OME-TIFF sets and plate fields."""

from contextlib import suppress

from cellflow.errors import ImageError
from cellflow.readers import (
    DICOM_SUFFIXES,
    FILE_SUFFIXES,
    INDEX_SUFFIXES,
    OME_TIFF_SUFFIXES,
    channel_files,
    plates,
)
from cellflow.readers.dicom_series import scan_slides
from cellflow.readers.paths import CHANNELS_SEPARATOR, as_path, replace_name
from cellflow.readers.selection import get_builtin_reader_name

_MULTI_FILE_SUFFIXES = (".mrxs", ".vsi", *DICOM_SUFFIXES, *INDEX_SUFFIXES, *OME_TIFF_SUFFIXES)


def _get_multi_file_reader(path: str) -> str:
    """Return the built-in reader's name, or "" for a single-file format or a plugin's format."""
    name = path.lower()
    if name.endswith(FILE_SUFFIXES) and not name.endswith(_MULTI_FILE_SUFFIXES):
        return ""
    return get_builtin_reader_name(name)


def find_primary_files(path: str) -> list[str]:
    """Return the files under which the images that include `path` are listed. Usually [path]."""
    reader, names = _get_multi_file_reader(path), []
    if reader == "tiff":
        from cellflow.readers import ome_sets

        names = ome_sets.find_primary_names(path)
    elif reader == "dicom":
        names = list(_find_dicom_names(path)[:1])
    elif channel_files.is_plate_file(path):
        names = [plates.find_field_files(path)[0].name]
    return [replace_name(path, name) for name in names] or [path]


def find_member_files(path: str) -> list[str]:
    """Return the other existing files and directories that reading `path` requires."""
    if CHANNELS_SEPARATOR in path:
        files = (channel.paths[0] for channel in channel_files.decode_channel_paths(path))
        return [file for file in files if as_path(file).exists()]
    reader, names = _get_multi_file_reader(path), []
    if reader == "tiff":
        from cellflow.readers import ome_sets

        names = ome_sets.find_member_names(path)
    elif reader == "dicom":
        names = list(_find_dicom_names(path))
    elif reader == "channel-files":
        with suppress(ImageError, OSError):  # reported when the image is opened
            return [file for file in channel_files.read_index_file(path) if as_path(file).is_file()]
    elif reader and (name := get_data_directory_name(path.rpartition("/")[2])):
        names = [name] * as_path(replace_name(path, name)).is_dir()
    elif channel_files.is_plate_file(path):
        names = [file.name for file in plates.find_field_files(path)]
        if index_path := plates.find_plate_index(path):
            names.append(index_path.rpartition("/")[2])
    return [member for name in names if (member := replace_name(path, name)) != path]


def get_data_directory_name(file_name: str) -> str | None:
    """Return the name of the sibling directory that holds the pixels of an MRXS or VSI file."""
    stem, _, suffix = file_name.rpartition(".")
    return {"mrxs": stem, "vsi": f"_{stem}_"}.get(suffix.lower())


def _find_dicom_names(path: str) -> tuple[str, ...]:
    file = as_path(path)
    try:
        return scan_slides(file.parent).get(file.name, ())
    except FileNotFoundError, NotADirectoryError, PermissionError:
        return ()
