"""List the image files of an input, which is a file, a directory or a manifest."""

import collections
import os
import posixpath
import stat
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from cellflow.errors import CellflowError
from cellflow.readers import DICOM_SUFFIXES, FILE_SUFFIXES, INDEX_SUFFIXES, outputs, plates
from cellflow.readers.dicom_series import may_be_dicom, scan_slides
from cellflow.readers.file_sets import (
    find_member_files,
    find_primary_files,
    get_data_directory_name,
)
from cellflow.readers.input_files import InputFile, Listing
from cellflow.readers.manifest import read_manifest
from cellflow.readers.paths import (
    CLUTTER,
    Entry,
    as_path,
    get_inode_key,
    is_directory,
    is_s3,
    list_entries,
    make_absolute,
)
from cellflow.readers.selection import UNSUPPORTED_SUFFIXES, get_builtin_reader_name, get_suffixes

__all__ = ["InputFile", "Listing", "list_input"]

_MANIFEST_SUFFIXES = (".csv", ".tsv", ".txt")
_WORKBOOK_SUFFIXES = (".xlsx", ".xls", ".ods", ".numbers")
_COPY_SUFFIX = ".ome.zarr"


class _Candidate(NamedTuple):
    """`ingest_root` is the enclosing output directory of `ingest`, or "" if there is none."""

    name: str
    entry: Entry
    ingest_root: str


def list_input(path: str | Path, *, skip: Sequence[Path] = ()) -> Listing:
    """List the image files of one input.

    Parameters
    ----------
    path : str or Path
        An image file, a directory or a manifest, local or on S3.
    skip : sequence of Path
        Directories that are not searched, in addition to run directories.

    Returns
    -------
    Listing
        One file per image. A directory's files are sorted by name.
    """
    plates.scan_plate.clear()
    try:
        return _list_path(make_absolute(path), skip).with_plate_columns()
    except OSError as error:
        raise CellflowError(
            f"cannot read {error.filename}: {error.strerror}; check the path and its permissions"
        ) from error


def _list_path(location: str, skip: Sequence[Path]) -> Listing:
    path = as_path(location)
    if is_s3(location):
        from cellflow.readers import s3

        s3.clear_stat_cache(location)
    if stat.S_ISDIR(path.stat().st_mode) and not _has_directory_format_suffix(path.name):
        skipped = {get_inode_key(str(directory)) for directory in skip if directory.is_dir()}
        candidates = _drop_duplicate_links(_drop_ingest_copies(_walk_tree(location, skipped)))
        files = sorted(InputFile(file.name, file.entry.path) for file in candidates)
        if files and not files[0].name:  # the directory is one DICOM slide
            return Listing("file", (), [files[0]._replace(name=posixpath.basename(location))])
        return Listing("directory", (), files)
    suffix = path.suffix.lower()
    if suffix in _MANIFEST_SUFFIXES:
        return read_manifest(path)
    if suffix in _WORKBOOK_SUFFIXES and suffix not in get_suffixes():
        raise CellflowError(f"{path} is a workbook; save it as 'CSV UTF-8' and give that file")
    primaries = find_primary_files(location)
    return Listing("file", (), [InputFile(posixpath.basename(file), file) for file in primaries])


def _walk_tree(root: str, skipped: set[object]) -> list[_Candidate]:
    """Visit each directory once. Symlinks come last, so a directory keeps its real name."""
    candidates = []
    visited = skipped - {get_inode_key(root)}
    queue = collections.deque([(root, "", "")])
    while queue:
        directory, prefix, ingest_root = queue.popleft()
        if (key := get_inode_key(directory)) in visited:
            continue
        visited.add(key)
        entries = list_entries(directory)
        hidden = {entry.name: entry for entry in entries if entry.name.startswith(".")}
        if outputs.RUN_MARKER in hidden and is_directory(hidden[outputs.RUN_MARKER]):
            if not prefix:
                raise CellflowError(
                    f"{root} is a cellflow run directory; give a directory of images"
                )
            continue
        if outputs.INGEST_MARKER in hidden:
            ingest_root = directory
        if outputs.OUTPUT_INDEX in hidden:
            entries = _drop_recorded_outputs(directory, entries)
        images, subdirectories = _classify_entries(directory, entries)
        if len(images) == 1 and not subdirectories and _is_dicom_series(images[0].path):
            candidates.append(_Candidate(prefix.rstrip("/"), images[0], ingest_root))
        else:
            candidates += [_Candidate(prefix + entry.name, entry, ingest_root) for entry in images]
        for entry in subdirectories:
            item = entry.path, f"{prefix}{entry.name}/", ingest_root
            if not entry.is_symlink():
                queue.appendleft(item)
            elif not Path(root).resolve().is_relative_to(Path(entry.path).resolve()):
                queue.append(item)
    return candidates


def _drop_recorded_outputs(directory: str, entries: list[Entry]) -> list[Entry]:
    """Only sizes are compared, because copying an archive changes modification times."""
    index = outputs.read_output_index(directory)
    return [
        entry
        for entry in entries
        if entry.name not in index
        or entry.is_symlink()
        or not str(index[entry.name]).startswith(f"{entry.stat().st_size}-")
    ]


def _classify_entries(directory: str, entries: list[Entry]) -> tuple[list[Entry], list[Entry]]:
    """Return the primary file of each image, and the subdirectories to search."""
    suffixes = (*get_suffixes(), *UNSUPPORTED_SUFFIXES)
    images, subdirectories, dicom_files, members = [], [], [], set()
    for entry in entries:
        name = entry.name.lower()
        if name.startswith((".", "~$")) or name in CLUTTER:
            continue
        if is_directory(entry):
            if not _has_directory_format_suffix(name) or _is_run_directory(entry.path):
                subdirectories.append(entry)
            elif not outputs.is_exported_anndata(entry.path):
                images.append(entry)
        elif not (entry.is_symlink() or entry.is_file()):
            continue  # a broken symlink is listed, so that it is reported as a failed image
        elif not name.endswith(suffixes):
            dicom_files += [entry] * may_be_dicom(name)
        elif name.endswith(DICOM_SUFFIXES) and get_builtin_reader_name(name) == "dicom":
            dicom_files.append(entry)
        elif name.endswith(INDEX_SUFFIXES):
            images.append(entry)
            members.update(find_member_files(entry.path))
        elif not (outputs.is_exported_mask(entry.path) or plates.is_plate_thumbnail(entry.name)):
            images += [entry] * (entry.path in find_primary_files(entry.path))
    images = [entry for entry in images if entry.path not in members]
    if dicom_files:
        scan_slides.clear()
        slides = scan_slides(as_path(directory))
        images += [e for e in dicom_files if slides.get(e.name, ())[:1] == (e.name,)]
    if is_s3(directory):
        from cellflow.readers import s3

        s3.cache_stats(images)
    if subdirectories:
        data_names = {get_data_directory_name(entry.name) for entry in images}
        subdirectories = [entry for entry in subdirectories if entry.name not in data_names]
        if "images" in (entry.name.lower() for entry in subdirectories):
            subdirectories = [entry for entry in subdirectories if entry.name.lower() != "masks"]
    return images, subdirectories


def _drop_ingest_copies(candidates: list[_Candidate]) -> list[_Candidate]:
    """Drop the copies that `ingest` made of this input's own files.

    If one copy's original is listed, its whole ingest directory mirrors this input. Copies of files
    from elsewhere stay, because they are the only version of their images here.
    """
    names = {posixpath.basename(file.name) for file in candidates}
    copies = [file for file in candidates if file.name.endswith(_COPY_SUFFIX)]

    def has_listed_original(file: _Candidate) -> bool:
        original = posixpath.basename(file.name).removesuffix(_COPY_SUFFIX)
        return original in names or ("#" in original and original.rpartition("#")[0] in names)

    matched = {file.name for file in copies if has_listed_original(file)}
    mirrors = {file.ingest_root for file in copies if file.name in matched} - {""}
    dropped = {
        file.name
        for file in copies
        if (file.name in matched or file.ingest_root in mirrors)
        and outputs.is_ingest_copy(file.entry.path)
    }
    return [file for file in candidates if file.name not in dropped]


def _drop_duplicate_links(candidates: list[_Candidate]) -> list[_Candidate]:
    """Keep one name per file: a real name before a symlink, and an older symlink before a newer."""
    if not candidates or is_s3(candidates[0].entry.path):
        return candidates
    # The inode numbers of a directory listing need no system call, and usually show no duplicate.
    inodes = {file.entry.inode() for file in candidates if not file.entry.is_symlink()}
    if len(inodes) == len(candidates):
        return candidates

    def rank_name(file: _Candidate) -> tuple[int, int, str]:
        link_mtime_ns = os.lstat(file.entry.path).st_mtime_ns if file.entry.is_symlink() else 0
        return link_mtime_ns, file.name.count("/"), file.name

    unique: dict[object, _Candidate] = {}
    for file in sorted(candidates, key=rank_name):
        key: object = file.name
        with suppress(OSError):
            key = get_inode_key(file.entry.path)
        unique.setdefault(key, file)
    return list(unique.values())


def _is_run_directory(path: str) -> bool:
    return (as_path(path) / outputs.RUN_MARKER).is_dir()


def _is_dicom_series(path: str) -> bool:
    """Return whether `path` is one of several files of a slide, whose names are usually UIDs."""
    if get_builtin_reader_name(path) != "dicom":
        return False
    file = as_path(path)
    return sum(file.name in names for names in scan_slides(file.parent).values()) > 1


def _has_directory_format_suffix(name: str) -> bool:
    """Return True for a.zarr, and False for a directory that is named like a file, as a.tif is."""
    return name.lower().endswith(get_suffixes()) and not name.lower().endswith(FILE_SUFFIXES)
