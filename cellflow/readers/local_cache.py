"""Local copies of S3 objects, for libraries and plugins that can only open a file system path.

The processes of a host share each copy. A process holds a shared lock on the copies that it used
last. Unlocked copies are deleted, including those of a killed worker.
"""

import atexit
import collections
import fcntl
import hashlib
import os
import shutil
import tempfile
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from cellflow.errors import CellflowError
from cellflow.readers import s3

_MAX_LOCKED_COPIES = 2  # an image and its mask
_locks: collections.OrderedDict[Path, BinaryIO] = collections.OrderedDict()
_thread_lock = threading.Lock()


def get_local_copy(path: Path, members: Sequence[Path], signature: str) -> Path:
    """Download `path`, with the sibling files or directories `members`, unless it is cached."""
    key = hashlib.blake2b(f"{path}\0{signature}".encode(), digest_size=12).hexdigest()
    directory = _get_cache_root() / key
    complete, partial = directory / "complete", directory / "partial"
    with _thread_lock:
        if directory not in _locks:
            if not _locks:
                atexit.register(release_copies)
            _locks[directory] = _acquire_lock(directory, "used", fcntl.LOCK_SH)
        _locks.move_to_end(directory)
        if not complete.exists() or len(_locks) > _MAX_LOCKED_COPIES:
            release_copies(keep_count=_MAX_LOCKED_COPIES)
        if not complete.exists():
            with _acquire_lock(directory, "writing", fcntl.LOCK_EX):
                if not complete.exists():
                    _download_files([path, *members], partial)
                    partial.rename(complete)
    return complete / path.name


def release_copies(keep_count: int = 0) -> None:
    """Unlock all but the `keep_count` most recent copies, and delete every unlocked copy."""
    while len(_locks) > keep_count:
        _locks.popitem(last=False)[1].close()
    for directory in _get_cache_root().iterdir():
        with suppress(OSError), _acquire_lock(directory, "used", fcntl.LOCK_EX | fcntl.LOCK_NB):
            shutil.rmtree(directory / "complete", ignore_errors=True)
            shutil.rmtree(directory)


def _get_cache_root() -> Path:
    root = Path(tempfile.gettempdir(), f"cellflow-copies-{os.getuid()}")
    root.mkdir(mode=0o700, exist_ok=True)
    if root.lstat().st_uid != os.getuid():
        raise CellflowError(
            f"{root} belongs to another user; set TMPDIR to a directory that you own"
        )
    return root


def _acquire_lock(directory: Path, name: str, operation: int) -> BinaryIO:
    """Lock a file in `directory`. Retry if another process deletes the directory meanwhile."""
    while True:
        directory.mkdir(exist_ok=True)
        with suppress(FileNotFoundError):
            file = (directory / name).open("a+b")
            try:
                fcntl.flock(file, operation)
            except OSError:
                file.close()
                raise
            if os.fstat(file.fileno()).st_nlink:
                return file
            file.close()


def _download_files(paths: Sequence[Path], target: Path) -> None:
    prefix = str(paths[0]).rpartition("/")[0] + "/"
    for path in paths:
        urls = [entry.path for entry in s3.find_objects(str(path))] if path.is_dir() else []
        for url in urls or [str(path)]:
            name = Path(url.removeprefix(prefix))
            if ".." not in name.parts:  # an object key can be any string
                (target / name).parent.mkdir(parents=True, exist_ok=True)
                s3.get_file_system().get_file(url, str(target / name))
