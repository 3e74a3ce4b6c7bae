"""File system operations that work on local paths and on s3:// URLs.

The S3 module is imported only when a URL is used.
"""

import functools
import operator
import os
import re
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, cast

from cellflow.errors import CellflowError

S3_PREFIX = "s3://"
CHANNELS_SEPARATOR = "::channels="
"""Separates the first file of a manifest's multi-file image from the encoded list of its files."""
CLUTTER = frozenset(
    {
        "__macosx",
        "__pycache__",
        "@eadir",
        "@recycle",
        "@recently-snapshot",
        "#recycle",
        "#snapshot",
        "~snapshot",
        "$recycle.bin",
        "recycler",
        "lost+found",
        "system volume information",
        "thumbs.db",
        "desktop.ini",
    }
)
"""Lower-case names of files and directories that operating systems and NAS devices create."""

_URL = re.compile(r"([a-z][a-z0-9+.-]+)://([^/]*)", re.I)
_BUCKET = re.compile(r"[\w.-]+")
_DIRECTORY_CACHE_TTL_S = 60

type Entry = Any
"""An `os.DirEntry` or an `s3.S3Entry`."""


def is_s3(path: str | Path) -> bool:
    """Also accepts "s3:/bucket", which is how `pathlib.Path` normalises a URL."""
    return str(path).startswith("s3:/")


def as_path(path: str | Path) -> Path:
    """Return a path object for a file or URL. For a multi-file image, that is its first file."""
    text = str(path)
    if CHANNELS_SEPARATOR in text:
        path = text = text.partition(CHANNELS_SEPARATOR)[0]
    if is_s3(text):
        from cellflow.readers.s3 import S3Path

        return cast(Path, S3Path(S3_PREFIX + text.removeprefix("s3:").lstrip("/")))
    return path if isinstance(path, Path) else Path(path)


def parse_url(text: str) -> str | None:
    """Return the normalised S3 URL, or None for a local path.

    Error messages omit the URL, because it may contain credentials.
    """
    match = _URL.match(text.replace("s3:/", S3_PREFIX, 1) if re.match("s3:/[^/]", text) else text)
    if not match:
        return None
    if match[1].lower() != "s3":
        raise CellflowError(f"{match[1]}:// is not supported; give a path or an s3:// URL")
    if not _BUCKET.fullmatch(match[2]):
        raise CellflowError(
            "an S3 URL is s3://BUCKET/KEY; credentials go in the environment or in ~/.aws"
        )
    return S3_PREFIX + match.string[match.start(2) :].rstrip("/")


def make_absolute(path: str | Path) -> str:
    """Return an absolute path or URL. Symlinks are not resolved, as that would rename the file."""
    return parse_url(str(path)) or os.path.abspath(path)  # noqa: PTH100


def replace_name(path: str, name: str) -> str:
    """Return the path of the file `name` in the directory of `path`."""
    return path[: path.rfind("/") + 1] + name


def stat_path(path: str) -> os.stat_result:
    # Constructing a Path costs more than the system call.
    return as_path(path).stat() if is_s3(path) else os.stat(path)  # noqa: PTH116


def format_signature(status: os.stat_result) -> str:
    """Return the size with the modification time or ETag. Run directories store this string."""
    return f"{status.st_size}-{getattr(status, 'etag', status.st_mtime_ns)}"


def get_inode_key(path: str) -> object:
    """Return a key that is equal for all paths and links that lead to one file or directory."""
    if is_s3(path):
        return path
    status = stat_path(path)
    return (status.st_dev, status.st_ino) if status.st_ino else os.path.realpath(path)


def list_entries(directory: str | Path) -> list[Entry]:
    """Return the entries of `directory`, sorted by name."""
    if is_s3(directory):
        from cellflow.readers import s3

        return s3.list_prefix(str(as_path(directory)).rstrip("/"))
    with os.scandir(directory) as entries:
        return sorted(entries, key=operator.attrgetter("name"))


def is_directory(entry: Entry) -> bool:
    """Like `entry.is_dir()`, but False for a symlink that cannot be resolved, such as a loop."""
    return os.path.isdir(entry.path) if entry.is_symlink() else entry.is_dir()  # noqa: PTH112


def find_zarr_store(path: Path) -> Path | None:
    """Return the innermost Zarr group or array that is or contains the local `path`."""
    resolved = path.resolve()
    for parent in (resolved, *resolved.parents):
        if any((parent / name).is_file() for name in ("zarr.json", ".zgroup", ".zarray")):
            return parent
    return None


class DirectoryCache[Result]:
    """Caches a function of a directory until its modification time changes, for at most 60 s."""

    def __init__(self, function: Callable[[str], Result]) -> None:
        self._call = functools.lru_cache(maxsize=8)(lambda directory, *_: function(directory))
        self.clear = self._call.cache_clear

    def __call__(self, directory: str | Path) -> Result:
        directory = str(directory)
        mtime_ns = 0 if is_s3(directory) else stat_path(directory).st_mtime_ns
        return self._call(directory, mtime_ns, int(time.monotonic() / _DIRECTORY_CACHE_TTL_S))


def read_ranges(path: Path, starts: Sequence[int], sizes: Sequence[int]) -> Iterator[bytes]:
    """Yield byte ranges of a file. A range that passes the end of the file is truncated."""
    if is_s3(path):
        from cellflow.readers import s3

        yield from s3.read_ranges(str(path), starts, sizes)
        return
    with path.open("rb", buffering=0) as file:
        for start, size in zip(starts, sizes, strict=True):
            file.seek(start)
            yield file.read(size)
