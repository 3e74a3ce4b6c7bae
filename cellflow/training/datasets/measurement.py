"""Segmentation and measurement of labelled images, reusing finished runs where possible."""

import collections
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from cellflow.errors import CellflowError
from cellflow.pipeline.resolved import ResolvedPipeline
from cellflow.runner.driver import Driver
from cellflow.runner.options import RunOptions
from cellflow.runner.planning.input_roots import InputRoots
from cellflow.runner.planning.inputs import name_files
from cellflow.runner.tasks.sources import compute_input_signature
from cellflow.store import commit
from cellflow.store.records import ImageRecord
from cellflow.store.rois import load_rois
from cellflow.store.run_directory import RunDirectory
from cellflow.store.status import read_status
from cellflow.training.datasets.labels import LabelledImage, LabelledImages
from cellflow.training.datasets.resolution import get_pixel_size

if TYPE_CHECKING:
    from cellflow.processing.roi import RoiSet


@dataclass(frozen=True)
class StoredImage:
    """An image's record, and the offsets of its rows in its partition's masks and cell table."""

    record: ImageRecord
    directory: RunDirectory
    partition_name: str
    mask_offset: int
    table_offset: int

    @property
    def masks_path(self) -> Path:
        return self.directory.get_masks_path(self.partition_name)

    @property
    def table_path(self) -> Path:
        return self.directory.get_table_path(self.partition_name)

    def load_rois(self) -> RoiSet | None:
        return load_rois(self.directory, self.record)


@dataclass(frozen=True)
class MeasuredImage(StoredImage):
    """A stored image, with the labels that lie in its scene and ROIs."""

    labelled_image: LabelledImage


@dataclass
class Measurements:
    """The measured images. `run_start_times` identifies the state of each run that was reused."""

    done: list[MeasuredImage] = field(default_factory=list)
    failed: list[MeasuredImage] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    run_start_times: dict[Path, float] = field(default_factory=dict)

    def list_failures(self) -> list[dict[str, str]]:
        pairs = sorted((image.record.image, image.record.error) for image in self.failed)
        return [{"image": n, "error": error or "it is still being written"} for n, error in pairs]

    def check_runs_unchanged(self) -> None:
        """Raise if a reused run has restarted. They are read unlocked, so as not to block them."""
        for root, started in self.run_start_times.items():
            if read_status(root)["started"] != started:
                raise CellflowError(f"a run started in {root} while it was read; try again")

    def add_image(self, stored: StoredImage, labelled: LabelledImage) -> None:
        labelled = labelled.select_scene(stored.record.scene)
        if rois := stored.load_rois():
            labelled = _drop_points_outside(labelled, rois)
        image = MeasuredImage(**vars(stored), labelled_image=labelled)
        (self.done if stored.record.status == "done" else self.failed).append(image)


def measure_images(
    data: LabelledImages,
    pipeline: ResolvedPipeline,
    directory: RunDirectory,
    options: RunOptions,
    regions: str | Path | None = None,
    reusable_runs: Sequence[str | Path] = (),
) -> Measurements:
    """Process, in `directory`, the images for which `reusable_runs` have no current results."""
    measurements, pending = Measurements(), list(data.images)
    for path in reusable_runs if regions is None else ():
        run = RunDirectory(Path(path).absolute())
        pending = _reuse_run(run, pipeline, options, pending, measurements)
    if pending:
        listings = replace(data, images=pending).to_listings()
        Driver(directory, pipeline, options, regions=regions).run(listings)
        names = {file.path: file.name for file in name_files(listings, InputRoots.load(directory))}
        by_name, by_file = _index_stored_images(directory)
        for image in pending:
            # A file that was first reached by another path keeps its first name.
            scenes = by_name.get(names.get(image.path, ""))
            for stored in scenes or by_file.get(os.path.realpath(image.path), []):
                measurements.add_image(stored, image)
    if not measurements.done:
        causes = ["{image}: {error}".format(**each) for each in measurements.list_failures()]
        raise CellflowError("; ".join(["every image failed", *causes[:1]]))
    # The order of samples must not depend on where or how the images were stored.
    measurements.done.sort(key=lambda image: (image.labelled_image.name, image.record.scene))
    return measurements


def _iter_stored_images(directory: RunDirectory) -> Iterator[StoredImage]:
    for partition in commit.load_partitions(directory):
        mask_offset = table_offset = 0
        for record in partition.images:
            yield StoredImage(record, directory, partition.name, mask_offset, table_offset)
            mask_offset, table_offset = (
                mask_offset + record.row_count,
                table_offset + record.cell_count,
            )


def _index_stored_images(
    directory: RunDirectory,
) -> tuple[dict[str, list[StoredImage]], dict[str, list[StoredImage]]]:
    """Return the scenes of each input file, by its name in the run and by its real path."""
    by_name = collections.defaultdict(list)
    for stored in _iter_stored_images(directory):
        by_name[stored.record.source].append(stored)
    return by_name, {os.path.realpath(s[0].record.path): s for s in by_name.values()}


def _reuse_run(
    run: RunDirectory,
    pipeline: ResolvedPipeline,
    options: RunOptions,
    images: list[LabelledImage],
    measurements: Measurements,
) -> list[LabelledImage]:
    """Add the images whose features in `run` are up to date, and return the other images."""
    if not os.access(run.state, os.R_OK | os.X_OK):
        return images
    status, run_pipeline_id = read_status(run.root), run.read_description().get("recipe")
    if status["state"] not in ("done", "failed") or status["error"]:
        return images
    by_file, pending = _index_stored_images(run)[1], []
    for image in images:
        scenes = by_file.get(os.path.realpath(image.path), [])
        is_current = all(
            (record.status, record.pipeline_id, record.roi_digest) == ("done", run_pipeline_id, "")
            and record.mpp == get_pixel_size(image, record.file_mpp, options)
            and not pipeline.needs_pixels(record.stage_fingerprints)
            and not pipeline.needs_classes(record.stage_fingerprints)
            and _is_unchanged(record, image.path, pipeline)
            for record in (stored.record for stored in scenes)
        )
        if not (scenes and is_current):
            pending.append(image)
            continue
        for stored in scenes:
            measurements.add_image(stored, image)
    if reused_count := len(images) - len(pending):
        measurements.run_start_times[run.root] = status["started"]
        measurements.notes.append(f"{reused_count:,} images were already measured, in {run.root}")
    return pending


def _is_unchanged(record: ImageRecord, path: str, pipeline: ResolvedPipeline) -> bool:
    """An image that is offline counts as unchanged, so that its stored features are used."""
    try:
        return record.signature == compute_input_signature(path, pipeline)
    except OSError:
        return True


def _drop_points_outside(image: LabelledImage, rois: RoiSet) -> LabelledImage:
    """Drop point labels outside every ROI, which would otherwise count as missed."""
    points = np.array([label.point or (0, 0) for label in image.labels], float).reshape(-1, 2)
    pairs = zip(image.labels, rois.find_innermost(points[:, ::-1]) >= 0, strict=True)
    return replace(image, labels=[label for label, inside in pairs if inside or not label.point])
