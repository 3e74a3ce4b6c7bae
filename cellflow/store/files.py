"""File operations that are atomic, or safe on network file systems."""

import ctypes
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

_AT_FDCWD, _RENAME_EXCHANGE = -100, 2


@contextmanager
def open_atomic(
    path: Path, scratch: Path | None = None, *, sync: bool = True
) -> Iterator[BinaryIO]:
    """Write to a temporary file in `scratch`, or beside `path`, and rename it on success."""
    temporary = (scratch or path.parent) / f".{uuid.uuid4().hex}.tmp"
    try:
        with temporary.open("wb") as file:
            yield file
            if sync:
                file.flush()
                os.fsync(file.fileno())
        temporary.replace(path)
    except BaseException:
        temporary.unlink(missing_ok=True)
        raise


def write_atomic(
    path: Path, data: bytes | str, scratch: Path | None = None, *, sync: bool = True
) -> None:
    with open_atomic(path, scratch, sync=sync) as file:
        file.write(data.encode() if isinstance(data, str) else data)


def path_exists(path: Path) -> bool:
    """Like `Path.exists`, but raise on I/O errors, which must not be taken for absence."""
    with suppress(FileNotFoundError, NotADirectoryError):
        path.stat()
        return True
    return False


def move_if_exists(source: Path, target: Path) -> None:
    """Move a file or a directory, replacing `target`. Repeating the call changes nothing."""
    if path_exists(source):
        if source.is_dir():
            remove_tree(target)
        source.replace(target)


def link_or_copy(source: Path, target: Path, scratch: Path) -> None:
    """Atomically make `target` a hard link to `source`, or a copy where links are refused."""
    temporary = scratch / f".{uuid.uuid4().hex}.tmp"
    try:
        try:
            temporary.hardlink_to(source)
        except OSError:
            shutil.copy2(source, temporary)
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)


def exchange_directories(first: Path, second: Path) -> bool:
    """Swap two directories atomically. Return False if the system cannot, as on NFS."""
    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None)
    arguments = _AT_FDCWD, os.fsencode(first), _AT_FDCWD, os.fsencode(second), _RENAME_EXCHANGE
    return renameat2 is not None and renameat2(*arguments) == 0


def remove_tree(path: Path) -> None:
    """Delete a directory, if it exists.

    It is renamed first: on NFS an open file makes the deletion fail, and the name must be free.
    """
    with suppress(OSError):
        path = path.rename(path.with_name(f".{uuid.uuid4().hex}.deleted"))
    shutil.rmtree(path, ignore_errors=True)


def list_names(directory: Path) -> list[str]:
    """Return the names in a directory, or none if it does not exist."""
    with suppress(FileNotFoundError):
        return os.listdir(directory)  # noqa: PTH208
    return []


def measure_size(path: Path) -> int:
    """Return the bytes in a file or under a directory, or 0 if it does not exist."""
    with suppress(FileNotFoundError):
        if path.is_dir() and not path.is_symlink():
            return sum(map(measure_size, path.iterdir()))
        return path.lstat().st_size
    return 0
