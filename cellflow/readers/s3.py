"""Read-only access to S3, through s3fs and universal-pathlib. s3fs finds the credentials."""

import asyncio
import bisect
import errno
import functools
import io
import itertools
import os
import stat
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Self

from fsspec.asyn import sync
from fsspec.spec import AbstractBufferedFile

from cellflow.errors import CellflowError
from cellflow.readers.validation import import_extra

s3fs = import_extra("s3fs", "s3")
upath_cloud = import_extra("upath.implementations.cloud", "s3")

_MAX_GAP_BYTES = 1 << 15  # fetching a gap of this size is cheaper than another request
_MAX_CONCURRENT_REQUESTS = 16
_BLOCK_BYTES = 1 << 17

_stat_cache: dict[str, S3Entry] = {}


class S3Entry(NamedTuple):
    """An object or a prefix, with the interfaces of both `os.DirEntry` and `os.stat_result`."""

    path: str
    st_mode: int = stat.S_IFDIR
    st_size: int = 0
    etag: str = ""
    st_mtime_ns: int = 0
    st_ctime_ns: int = 0

    @classmethod
    def from_info(cls, info: dict[str, Any]) -> Self:
        url = f"s3://{info['name'].rstrip('/')}"
        if info["type"] == "directory":
            return cls(url)
        # LastModified is only a fallback: LIST reports it more precisely than HEAD does.
        etag = info.get("ETag", "").strip('"') or f"{info['LastModified']:%Y%m%d%H%M%S}"
        return cls(url, stat.S_IFREG, info["size"], etag)

    @property
    def name(self) -> str:
        return self.path.rpartition("/")[2]

    def is_dir(self) -> bool:
        return stat.S_ISDIR(self.st_mode)

    def is_file(self) -> bool:
        return not self.is_dir()

    def is_symlink(self) -> bool:
        return False

    def stat(self) -> Self:
        return self


def _translate_error(error: Exception, url: str) -> OSError:
    """Return an `OSError` with an errno, so that the failure is not reported as a corrupt file.

    The original message is dropped, because it can quote a signed request.
    """
    code = (getattr(error.__cause__, "response", None) or {}).get("Error", {}).get("Code")
    if code == "InvalidObjectState":
        cause = "the S3 object is archived (Glacier); restore it with `aws s3api restore-object`"
        return OSError(errno.EIO, cause, url)
    if isinstance(error, FileNotFoundError):
        return OSError(errno.ENOENT, "No such object or bucket", url)
    if isinstance(error, PermissionError) or "Credential" in type(error).__name__:
        hint = "give AWS credentials that may read it, or FSSPEC_S3_ANON=true if it is public"
        return OSError(errno.EACCES, f"S3 denied access ({hint})", url)
    return OSError(errno.EIO, f"S3 request failed ({type(error).__name__})", url)


def _wrap_errors(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    async def call_method(self: Any, path: str, *args: Any, **kwargs: Any) -> Any:
        try:
            return await method(self, path, *args, **kwargs)
        except MemoryError:
            raise
        except Exception as error:
            if isinstance(error, OSError) and error.filename:
                raise  # a local I/O error, or one that a nested call has translated
            if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT):
                raise CellflowError("TMPDIR has no space for a local copy of the file") from None
            raise _translate_error(error, f"s3://{self._strip_protocol(path)}") from None

    return call_method


class _FileSystem(s3fs.S3FileSystem):  # type: ignore[name-defined]
    _cat_file = _wrap_errors(s3fs.S3FileSystem._cat_file)
    _find = _wrap_errors(s3fs.S3FileSystem._find)
    _get_file = _wrap_errors(s3fs.S3FileSystem._get_file)
    _info = _wrap_errors(s3fs.S3FileSystem._info)
    _ls = _wrap_errors(s3fs.S3FileSystem._ls)


@functools.cache
def _connect(pid: int, asynchronous: bool) -> Any:
    return _FileSystem(
        asynchronous=asynchronous, use_listings_cache=False, skip_instance_cache=True
    )


def get_file_system(*, asynchronous: bool = False) -> Any:
    """Return this process's fsspec file system."""
    return _connect(os.getpid(), asynchronous)


class _File(AbstractBufferedFile):
    """Re-raises a failed request on exit, since parsers catch it and report a truncated file."""

    _error: OSError | None = None

    def _fetch_range(self, start: int, end: int) -> bytes:
        try:
            return self.fs.cat_file(self.path, start=start, end=end) if start < self.size else b""
        except OSError as error:
            self._error = error
            raise

    def __exit__(self, *exception: object) -> None:
        self.close()
        if self._error:
            raise self._error


class S3Path(upath_cloud.S3Path):  # type: ignore[name-defined]
    """A universal path on the shared connection, whose `stat` result has the ETag."""

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        return object.__new__(cls)  # skip protocol dispatch, which would need a global registration

    @property
    def fs(self) -> Any:
        return get_file_system()

    def stat(self, **options: Any) -> S3Entry:
        url = str(self).rstrip("/")
        return _stat_cache.pop(url, None) or S3Entry.from_info(self.fs.info(url))

    def open(self, mode: str = "r", encoding: str | None = None, **options: Any) -> Any:
        size = self.stat().st_size
        file = _File(
            self.fs, self.path, block_size=_BLOCK_BYTES, cache_type="blockcache", size=size
        )
        return file if mode == "rb" else io.TextIOWrapper(file, encoding)

    def read_bytes(self) -> bytes:
        return self.fs.cat_file(self.path)


def list_prefix(url: str) -> list[S3Entry]:
    entries = map(S3Entry.from_info, get_file_system().ls(url, detail=True))
    # Some clients store an empty marker object for each directory.
    return sorted({entry for entry in entries if entry.path.startswith(f"{url}/")})


def find_objects(url: str) -> list[S3Entry]:
    """List the objects below a prefix recursively."""
    infos = get_file_system().find(url, detail=True)
    return sorted(S3Entry.from_info(info) for key, info in infos.items() if not key.endswith("/"))


def cache_stats(entries: Sequence[S3Entry]) -> None:
    """Let a listing answer the next `stat` of each object, which saves a request."""
    _stat_cache.update((entry.path, entry) for entry in entries if entry.is_file())


def clear_stat_cache(prefix: str) -> None:
    """Discard what earlier listings cached for the URLs that start with `prefix`."""
    for url in [url for url in _stat_cache if url.startswith(prefix)]:
        del _stat_cache[url]


def prefetch_stats(urls: Sequence[str]) -> None:
    """Fill the stat cache concurrently. An object that fails here fails again when it is read."""
    file_system = get_file_system()
    for url in urls:
        _stat_cache.pop(url, None)

    async def fetch_infos(batch: Sequence[str]) -> list[Any]:
        return await asyncio.gather(*map(file_system._info, batch), return_exceptions=True)

    for batch in itertools.batched(urls, _MAX_CONCURRENT_REQUESTS, strict=False):
        infos = sync(file_system.loop, fetch_infos, batch)
        cache_stats([S3Entry.from_info(info) for info in infos if isinstance(info, dict)])


def read_ranges(url: str, starts: Sequence[int], sizes: Sequence[int]) -> Iterator[bytes]:
    """Fetch byte ranges concurrently. Nearby ranges are merged into one request."""
    span_starts: list[int] = []
    span_ends: list[int] = []
    for start, size in sorted(zip(starts, sizes, strict=True)):
        if span_ends and start <= span_ends[-1] + _MAX_GAP_BYTES:
            span_ends[-1] = max(span_ends[-1], start + size)
        else:
            span_starts.append(start)
            span_ends.append(start + size)
    spans = get_file_system().cat_ranges(
        [url] * len(span_ends), span_starts, span_ends, batch_size=_MAX_CONCURRENT_REQUESTS
    )
    for span in spans:
        if isinstance(span, Exception):
            raise span
    for start, size in zip(starts, sizes, strict=True):
        index = bisect.bisect_right(span_starts, start) - 1
        offset = start - span_starts[index]
        yield spans[index][offset : offset + size]
