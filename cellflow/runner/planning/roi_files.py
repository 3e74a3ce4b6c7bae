"""Find the ROIs of each image in the files of --regions."""

import functools
from collections.abc import Collection, Iterable
from pathlib import Path

from cellflow.errors import ImageError
from cellflow.pipeline.config import compute_fingerprint
from cellflow.processing.roi import RoiSet
from cellflow.readers.qupath_frame import QuPathFrame
from cellflow.readers.regions import RegionFiles, Regions, compute_name_key, read_regions
from cellflow.runner.failures import TaskError, to_task_error
from cellflow.store import rois
from cellflow.store.records import ImageRecord
from cellflow.store.run_directory import RunDirectory
from cellflow.tables.values import unify_spellings


class RoiNames:
    """One spelling for each region name of a run directory.

    A spelling in `stored_records` takes precedence, so that a new file changes no stored result.
    """

    def __init__(self, stored_records: Iterable[ImageRecord]) -> None:
        names = [areas[0] for record in stored_records for areas in record.roi_areas]
        unified = unify_spellings(names, compute_name_key)
        self._spellings = {compute_name_key(name): name for name in set(unified)}

    def rename_regions(self, regions: Regions) -> Regions:
        """Rename one file's regions. The first file that has a new name sets its spelling."""
        return {
            self._spellings.setdefault(compute_name_key(name), name): geometry
            for name, geometry in regions.items()
        }


class RoiFiles:
    """Reads each file once, and stores its ROIs in `directory` unless that is None."""

    def __init__(
        self, path: str, sources: Collection[str], directory: RunDirectory | None, names: RoiNames
    ) -> None:
        self._names = names
        self._files, self._directory = RegionFiles.find(path, sources), directory
        self._import_once = functools.cache(self._import_file)

    def get_digest(self, record: ImageRecord) -> str | TaskError:
        """Return a hash of the names and shapes of an image's ROIs.

        An image without a file fails, since neither all of its cells nor none were requested.
        """
        if path := self._files.get_path(record.source, record.scene):
            return self._import_once(path, QuPathFrame.from_image(record.path, record.scene))
        return TaskError("the --regions directory has no file for it; add one, or leave it out")

    def read_rois(self, record: ImageRecord) -> RoiSet | None:
        path = self._files.get_path(record.source, record.scene)
        frame = QuPathFrame.from_image(record.path, record.scene)
        return RoiSet(read_regions(path, frame)) if path else None

    def _import_file(self, path: Path, frame: QuPathFrame) -> str | TaskError:
        try:
            text = RoiSet(self._names.rename_regions(read_regions(path, frame))).to_json()
        except ImageError as error:
            return to_task_error(error, "its regions")
        except Exception as error:
            return to_task_error(error, f"its regions: {path.name}")
        digest = compute_fingerprint(text)
        if self._directory:
            rois.save_rois(self._directory, digest, text)
        return digest
