"""Read the header and the content digest of input files."""

import functools
import hashlib
import os
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import batched
from pathlib import Path

from cellflow.errors import ImageError
from cellflow.readers.opening import list_scenes
from cellflow.readers.paths import as_path, is_s3
from cellflow.runner.failures import TaskError, to_task_error
from cellflow.runner.tasks.worker_config import TaskContext
from cellflow.stages import ImageInfo
from cellflow.store.records import ImageRecord

_SAMPLE_COUNT, _SAMPLE_BYTES = 16, 16384
_READ_THREADS, _FILES_PER_THREAD_TASK = 8, 64

type Probe = tuple[ImageInfo, ...] | TaskError


def probe_file(path: str) -> Probe:
    """Return the header of each image in a file, or the reason why it cannot be read."""
    try:
        if not (infos := tuple(list_scenes(path))):
            raise ImageError("the file holds no image")
        return _intern_infos(infos)
    except Exception as error:
        return to_task_error(error)


@functools.lru_cache(maxsize=256)
def _intern_infos(infos: tuple[ImageInfo, ...]) -> tuple[ImageInfo, ...]:
    """Make equal headers one object, in memory and when pickled."""
    return infos


def probe_files(context: TaskContext, paths: Sequence[str]) -> list[tuple[Probe, str]]:
    """Return the header and the content digest of each file."""
    results = []
    for path in paths:
        context.watchdog.start_step(path, "reading the header")
        results.append((probe_file(path), compute_content_digest(path)))
    return results


def compute_content_digest(path: str) -> str:
    """Hash evenly spaced blocks of a file, or of evenly spaced files of a directory.

    This tells apart files with equal names, sizes and modification times. Returns "" for a file
    that cannot be read, and for one on S3, whose signature has its ETag.
    """
    if is_s3(path):
        return ""
    digest, root = hashlib.sha256(), as_path(path)
    try:
        members = sorted(filter(Path.is_file, root.rglob("[!.]*"))) if root.is_dir() else [root]
        for member in members[:: 1 + len(members) // _SAMPLE_COUNT]:
            with member.open("rb", buffering=0) as file:
                size = os.fstat(file.fileno()).st_size
                for offset in range(0, size, max(size // _SAMPLE_COUNT, _SAMPLE_BYTES)):
                    digest.update(os.pread(file.fileno(), _SAMPLE_BYTES, offset))
    except OSError:
        return ""
    return digest.hexdigest()[:16]


def read_ctime(path: str) -> int:
    """Return the inode change time, which copying tools cannot preserve, or 0 if there is none."""
    with suppress(OSError):
        return 0 if is_s3(path) else as_path(path).stat().st_ctime_ns
    return 0


class ContentDigests(dict[str, str]):
    """Content digests by path, computed on first use."""

    def __missing__(self, path: str) -> str:
        digest = self[path] = compute_content_digest(path)
        return digest

    def prefetch(self, paths: Iterable[str]) -> None:
        """Compute digests concurrently, which hides the latency of a network file system."""
        batches = batched(paths, _FILES_PER_THREAD_TASK, strict=False)
        with ThreadPoolExecutor(_READ_THREADS) as pool:
            list(pool.map(lambda batch: [self[path] for path in batch], batches))

    def matches_record(self, path: str, record: ImageRecord) -> bool:
        """Return False if the file's content is known to differ from the record's.

        A record of format 1 has no digest, so its file is read if it still exists.
        """
        expected = record.content_digest or self[record.path]
        return not expected or self[path] in ("", expected)
