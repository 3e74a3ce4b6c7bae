"""Detect changes to an image from the sizes and modification times of its files."""

import functools
import hashlib
import os
import stat
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from cellflow.readers.file_sets import find_member_files
from cellflow.readers.paths import (
    CHANNELS_SEPARATOR,
    CLUTTER,
    as_path,
    format_signature,
    get_inode_key,
    is_directory,
    is_s3,
    list_entries,
    stat_path,
)

_MIN_FILE_AGE_NS = 2_000_000_000


def compute_signature(path: str) -> str:
    """Return a string that changes when any file of the image at `path` changes.

    Run directories store it, so its format is fixed.
    """
    first, _, channel_list = path.partition(CHANNELS_SEPARATOR)
    signature = _compute_path_signature(first)
    if not (members := find_member_files(path)):
        return signature
    others = ((Path(member).name, _compute_path_signature(member)) for member in members)
    return _hash_signatures([(channel_list, signature), *others])


def _compute_path_signature(path: str) -> str:
    status = stat_path(path)
    if not stat.S_ISDIR(status.st_mode):
        return format_signature(status)
    if is_s3(path):
        from cellflow.readers.s3 import find_objects

        objects: list[Any] = find_objects(path)
        return _hash_signatures((o.path.removeprefix(path), format_signature(o)) for o in objects)
    return _hash_signatures(_walk_signatures(path, "", {get_inode_key(path)}))


def _hash_signatures(signatures: Iterable[tuple[str, str]]) -> str:
    digest = hashlib.blake2b(digest_size=12)
    for name, signature in signatures:
        digest.update(os.fsencode(f"{name}\0{signature}\0"))
    return digest.hexdigest()


def _walk_signatures(
    directory: str, prefix: str, ancestors: set[object]
) -> Iterator[tuple[str, str]]:
    for entry in list_entries(directory):
        if entry.name.lower() in CLUTTER or entry.name.startswith(("._", ".DS_Store")):
            continue
        if not is_directory(entry):
            yield prefix + entry.name, format_signature(entry.stat())
        elif (key := get_inode_key(entry.path)) not in ancestors:
            yield from _walk_signatures(entry.path, f"{prefix}{entry.name}/", ancestors | {key})


def load_cached[Result](load: Callable[[Path], Result], path: Path) -> Result:
    """Return `load(path)`, cached until a file of the image changes.

    Every task reopens its slide, whose tile index can have a million entries.
    """
    statuses = [stat_path(str(path))]
    for member in find_member_files(str(path)):
        status = stat_path(member)
        children = list_entries(member) if stat.S_ISDIR(status.st_mode) else ()
        statuses += [status, *(entry.stat() for entry in children)]
    # A file that was just written can change again within the timestamp resolution.
    if time.time_ns() - max(status.st_ctime_ns for status in statuses) < _MIN_FILE_AGE_NS:
        return load(path)
    return _load_keyed(load, path, tuple((format_signature(s), s.st_ctime_ns) for s in statuses))


@functools.lru_cache(maxsize=2)
def _load_keyed(load: Callable[[Path], Any], path: Path, key: object) -> Any:
    return load(path)


def localize_path(path: Path) -> Path:
    """Return `path`, or a local copy of the image if it is on S3."""
    if not is_s3(path):
        return path
    from cellflow.readers.local_cache import get_local_copy

    members = list(map(as_path, find_member_files(str(path))))
    return get_local_copy(path, members, compute_signature(str(path)))
