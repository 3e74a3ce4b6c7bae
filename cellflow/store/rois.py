"""The run directory's copies of ROIs, named by their digests.

Workers read these, so editing or moving a file of --regions during a run has no effect on it.
"""

import functools
import threading
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from cellflow.errors import CellflowError
from cellflow.store import files
from cellflow.store.records import ImageRecord
from cellflow.store.run_directory import RunDirectory

if TYPE_CHECKING:
    from cellflow.processing.roi import RoiSet


def save_rois(directory: RunDirectory, digest: str, text: str) -> None:
    if not directory.roi_directory.exists():
        if directory.regions_csv.exists():
            raise CellflowError(f"cellflow did not write {directory.regions_csv}; move it")
        directory.roi_directory.mkdir()
    if not (directory.roi_directory / digest).exists():
        directory.write(directory.roi_directory / digest, text)


def load_rois(directory: RunDirectory, record: ImageRecord) -> RoiSet | None:
    if not record.roi_digest:
        return None
    return _read_rois(directory.roi_directory / record.roi_digest, threading.get_ident())


@functools.lru_cache(maxsize=64)
def _read_rois(path: Path, thread_id: int) -> RoiSet:
    """Cached per thread, because prepared geometries are not thread-safe."""
    from cellflow.processing.roi import RoiSet

    return RoiSet.from_json(path.read_bytes())


def delete_unused_rois(directory: RunDirectory, records: Iterable[ImageRecord]) -> None:
    used = {record.roi_digest for record in records}
    for name in set(files.list_names(directory.roi_directory)) - used:
        (directory.roi_directory / name).unlink()
