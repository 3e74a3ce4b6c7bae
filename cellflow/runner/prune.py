"""`cellflow prune`: delete superseded results, and those of images that have left the inputs."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from cellflow.errors import CellflowError
from cellflow.readers.paths import as_path, make_absolute
from cellflow.readers.selection import get_suffixes
from cellflow.report.flagging import FlaggedClasses
from cellflow.runner.driver import Driver
from cellflow.runner.options import RunOptions
from cellflow.runner.planning.input_roots import InputRoots
from cellflow.runner.planning.inputs import list_inputs, name_files
from cellflow.runner.tasks.worker_config import restore_pipeline
from cellflow.store import aggregation, commit, files, rois
from cellflow.store.lock import lock_directory
from cellflow.store.records import ImageRecord, Partition
from cellflow.store.run_directory import RunDirectory

_MAX_LISTED_INPUTS = 10


@dataclass(frozen=True)
class PruneResult:
    """What `prune` deleted, or would delete.

    Attributes
    ----------
    removed : list of str
        The images that have left the inputs.
    unreachable : list of str
        Images that are kept because their directory is missing or empty, as when it is unmounted.
    superseded_count : int
        The number of superseded results of images.
    freed_bytes : int
        The disk space that is freed. An image's part of a batch's files is an estimate.
    """

    removed: list[str]
    unreachable: list[str]
    superseded_count: int
    freed_bytes: int


def prune(
    path: str | Path,
    *,
    inputs: Collection[str | Path] = (),
    unreachable_too: bool = False,
    dry_run: bool = False,
) -> PruneResult:
    """Delete superseded results, those of images that are gone, and all those of `inputs`."""
    directory = RunDirectory.open(path)
    if "pipeline" not in (description := directory.read_description()):
        raise CellflowError(f"the run in {path} has not started; there is nothing to prune")
    active = commit.load_partitions(directory)
    removed, unreachable = _find_missing_images(directory, active)
    if unreachable_too:
        removed, unreachable = sorted(removed + unreachable), []
    if inputs:
        selected = _list_images_of_inputs(directory, active, inputs)
        removed, unreachable = sorted({*removed, *selected}), sorted({*unreachable} - selected)
    superseded = _list_superseded(directory)
    freed_bytes = _measure_results(directory, superseded, None)
    freed_bytes += _measure_results(directory, active, set(removed))
    freed_bytes += sum(map(files.measure_size, _list_checkpoints(directory)))
    if removed and not dry_run:
        pipeline = restore_pipeline(description, directory)
        driver = Driver(directory, pipeline, RunOptions(), FlaggedClasses.from_pipeline(pipeline))
        driver.run({}, removed=set(removed))
    if not dry_run:
        _delete_inactive_results(directory)
    superseded_count = sum(len(partition.segmented) for partition in superseded)
    return PruneResult(removed, unreachable, superseded_count, freed_bytes)


def _list_images_of_inputs(
    directory: RunDirectory, partitions: list[Partition], inputs: Collection[str | Path]
) -> set[str]:
    roots, paths = InputRoots.load(directory), set(map(make_absolute, inputs))
    if unknown := sorted(paths - roots.prefixes.keys()):
        known = ", ".join(list(roots.prefixes)[:_MAX_LISTED_INPUTS])
        raise CellflowError(f"--input {unknown[0]} is no input of this run; it has {known}")
    first_paths = set(map(roots.get_first_path, paths))
    return {r.image for item in partitions for r in item.images if r.input_root in first_paths}


def _list_superseded(directory: RunDirectory) -> list[Partition]:
    """Return the inactive partitions, but for those that an unfinished run has yet to publish."""
    is_unfinished = directory.unfinished_marker.exists()
    inactive = commit.load_partitions(directory, inactive=True)
    return [partition for partition in inactive if partition.deactivated_at or not is_unfinished]


def _list_checkpoints(directory: RunDirectory) -> list[Path]:
    """Return the checkpoints that no unfinished run needs."""
    if directory.unfinished_marker.exists():
        return []
    parents = directory.state / "work", directory.checkpoints
    return [parent / name for parent in parents for name in files.list_names(parent)]


def _measure_results(
    directory: RunDirectory, partitions: list[Partition], images: set[str] | None
) -> int:
    """Return the bytes of the named images in active partitions, or of whole inactive ones."""
    total = 0.0
    for partition in partitions:
        selected = [r for r in partition.images if images is None or r.image in images]
        if selected:
            paths = commit.list_partition_files(directory, partition.name, inactive=images is None)
            total += sum(map(files.measure_size, paths)) * len(selected) / len(partition.images)
    return round(total)


def _delete_inactive_results(directory: RunDirectory) -> None:
    with lock_directory(directory):
        commit.recover_directory(directory)
        commit.delete_partitions(directory, [item.name for item in _list_superseded(directory)])
        for path in _list_checkpoints(directory):
            files.remove_tree(path)
        if not directory.unfinished_marker.exists():
            records = [r for item in commit.load_partitions(directory) for r in item.images]
            rois.delete_unused_rois(directory, records)
            aggregation.delete_unused_blobs(directory, records)


def _find_missing_images(
    directory: RunDirectory, partitions: list[Partition]
) -> tuple[list[str], list[str]]:
    """Return the images that have left the inputs, and those that may only be unreachable.

    An unmounted share leaves an empty directory, a broken link or nothing. So a missing file counts
    as deleted only if its directory still holds other images.
    """
    roots = InputRoots.load(directory)
    listed_roots, present, broken, directories = set(), set(), set(), set()
    for root in list(roots.prefixes):
        first_path = roots.get_first_path(root)
        try:
            listed_files = name_files(list_inputs([root], directory.root), roots)
        except CellflowError:
            if root.lower().endswith(get_suffixes()) and _is_deleted_file(as_path(root)):
                listed_roots.add(first_path)
                directories.add((first_path, PurePosixPath(roots.prefixes[root])))
            continue
        listed_roots.add(first_path)
        for file in listed_files:
            path = as_path(file.path)
            try:
                if files.path_exists(path):
                    present |= {file.name, file.path}
                    directories |= {(first_path, p) for p in PurePosixPath(file.name).parents}
                elif not _is_deleted_file(path):
                    broken.add(file.name)
            except OSError, CellflowError:
                broken.add(file.name)

    def is_deleted(record: ImageRecord) -> bool:
        if record.input_root not in listed_roots or record.source in broken:
            return False
        has_neighbours = (record.input_root, PurePosixPath(record.source).parent) in directories
        return has_neighbours or as_path(record.path).exists()  # or a manifest dropped its row

    records = (record for partition in partitions for record in partition.images)
    missing = [r for r in records if r.source not in present and r.path not in present]
    removed = {record.image for record in missing if is_deleted(record)}
    return sorted(removed), sorted({record.image for record in missing} - removed)


def _is_deleted_file(path: Path) -> bool:
    """Whether a file that does not exist is no broken link, and its directory is not empty."""
    try:
        return not path.is_symlink() and any(path.parent.iterdir())
    except OSError, CellflowError:
        return False
