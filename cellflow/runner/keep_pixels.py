"""`run --keep-pixels`: an OME-Zarr copy of each image that contains its labels, for napari."""

import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from cellflow.pipeline.config import compute_fingerprint
from cellflow.readers.discovery import Listing
from cellflow.runner.dispatcher import Task, Workflow
from cellflow.runner.failures import to_task_error
from cellflow.runner.options import RunOptions
from cellflow.runner.pixel_copy import Copier, get_copy_path, replace_directory
from cellflow.runner.planning.input_roots import InputRoots
from cellflow.runner.planning.inputs import name_files
from cellflow.runner.tasks.copy_tasks import ImageCopy, copy_labels
from cellflow.runner.tasks.sources import compute_input_signature
from cellflow.store import commit, files
from cellflow.store.pixels import read_provenance
from cellflow.store.records import ImageRecord, Partition
from cellflow.store.run_directory import RunDirectory


def has_copies(directory: RunDirectory) -> bool:
    return any(_iter_copies(directory.pixels))


def keep_pixels(
    directory: RunDirectory,
    listings: Mapping[str, Listing],
    options: RunOptions,
    on_progress: Callable[[float], None] | None = None,
) -> dict[str, str]:
    """Update pixels/ after a run of `listings`, and return the error of each failed image.

    Pixels are copied again only if the file has changed, and labels only if the masks have.
    The caller must hold the lock of `directory`.
    """
    paths = {file.name: file.path for file in name_files(listings, InputRoots.load(directory))}
    images = [(p, record) for p in commit.load_partitions(directory) for record in p.images]
    _remove_stale_copies(directory, [record for _, record in images])
    copier, copies = Copier(directory, options, on_progress), []
    get_signature = functools.cache(compute_input_signature)
    for partition, record in images:
        if record.status != "done":
            continue
        target, source = get_copy_path(directory.pixels, record.image), None
        try:
            if path := paths.get(record.source):
                source = replace(record, path=path, signature=get_signature(path))
        except OSError as error:
            if not target.exists():
                copier.record_failure(record.image, to_task_error(error).message)
        # The copy of an absent image cannot be made again, but its labels can.
        copy = ImageCopy(source or record, target, directory, copy_source_levels=False)
        needs_pixels = source is not None and not copy.is_up_to_date()
        if needs_pixels or (target.exists() and not (target / "labels").exists()):
            workflow = _copy_image(copier, copy, replace(partition, images=[record]), needs_pixels)
            copies.append((copy, workflow))
    copier.run_copies(copies)
    return copier.failures


def _copy_image(
    copier: Copier, copy: ImageCopy, partition: Partition, needs_pixels: bool
) -> Workflow:
    if needs_pixels:
        yield from copier.copy_pixels(copy)
    staging = commit.create_staging_directory(copier.directory)
    yield [Task(copy_labels, (partition, staging, _get_label_provenance(partition.images[0])))]
    replace_directory(staging, copy.target / "labels", copier.directory.scratch)


def _get_label_provenance(record: ImageRecord) -> dict[str, str]:
    inputs = record.input_fingerprint, record.mpp, record.stage_fingerprints[:1], record.row_count
    return {"cells": compute_fingerprint(*inputs)}


def _remove_stale_copies(directory: RunDirectory, records: list[ImageRecord]) -> None:
    """Remove the copies of pruned images, and labels that no longer match the results."""
    records_by_path = {get_copy_path(directory.pixels, record.image): record for record in records}
    for path in list(_iter_copies(directory.pixels)):
        if record := records_by_path.get(path):
            path /= "labels"
            if record.status == "done" and read_provenance(path) == _get_label_provenance(record):
                continue
        if path.exists():  # renamed first, so that a kill leaves no partial copy
            staging = commit.create_staging_directory(directory)
            path.rename(staging / "removed")
            files.remove_tree(staging)


def _iter_copies(parent: Path) -> Iterator[Path]:
    for path in (parent / name for name in files.list_names(parent)):
        if read_provenance(path):
            yield path
        elif path.is_dir() and not path.is_symlink():
            yield from _iter_copies(path)
