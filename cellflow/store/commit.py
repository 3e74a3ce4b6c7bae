"""Commit partitions, and switch which of them are active.

Workers write to staging directories, and the driver alone moves files out of them. A commit adds
a partition and replaces no other. Each operation first writes a journal into its staging
directory, and then only renames files, so `recover_directory` can complete it after a kill.
"""

import json
import uuid
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from cellflow.errors import CellflowError
from cellflow.store import files, migrations, published_table
from cellflow.store.records import PARTITION_NAME, Partition
from cellflow.store.run_directory import RunDirectory

TABLE, MASKS, LABELS, PREVIEWS = "cells.parquet", "masks.parquet", "labels", "pictures.js"
_RECORD, _INACTIVE_RECORD, _SWITCH = "unit.json", "inactive.json", "switch.json"
_ZARR_GROUP = {"zarr_format": 3, "node_type": "group", "attributes": {}}


def create_staging_directory(directory: RunDirectory) -> Path:
    """Create a uniquely named directory, so that a worker that outlives its driver is harmless."""
    staging = directory.state / "staging" / uuid.uuid4().hex
    staging.mkdir()
    return staging


def load_partitions(directory: RunDirectory, *, inactive: bool = False) -> list[Partition]:
    """Load the records of the active partitions, or of the inactive ones."""
    parent = directory.history_directory if inactive else directory.records_directory
    partitions = []
    for name in sorted(files.list_names(parent)):
        if name.endswith(".json") and not name.startswith("."):
            try:
                partitions.append(Partition.from_json((parent / name).read_bytes()))
            except FileNotFoundError:
                continue  # a reader without the lock saw a switch in progress
            except ValueError, TypeError, KeyError:
                raise CellflowError(
                    f"{parent / name} is damaged; delete it and run again"
                ) from None
    return partitions


def commit_partition(
    directory: RunDirectory,
    partition: Partition,
    staging: Path | None = None,
    *,
    inactive: bool = False,
) -> None:
    """Store a partition's record, with any files in `staging`.

    A new partition is published at once unless `inactive`. An existing one keeps its state.
    """
    staging = staging or create_staging_directory(directory)
    inactive = inactive and not files.path_exists(directory.get_record_path(partition.name, False))
    inactive = inactive or directory.is_inactive(partition.name)
    directory.write(staging / (_INACTIVE_RECORD if inactive else _RECORD), partition.to_json())
    _apply_commit(directory, partition, staging, inactive=inactive)


def _apply_commit(
    directory: RunDirectory, partition: Partition, staging: Path, *, inactive: bool
) -> None:
    name = partition.name
    is_new = not files.path_exists(directory.get_record_path(name, inactive))
    if partition.has_masks:
        _create_public_directories(directory)
        files.move_if_exists(staging / LABELS, directory.get_labels_path(name, inactive))
        files.move_if_exists(staging / MASKS, directory.get_masks_path(name))
    if partition.has_table:
        files.move_if_exists(staging / TABLE, directory.get_table_path(name))
        if is_new and not inactive:
            published_table.add_partition(directory, name)
        with suppress(OSError):  # the next run makes missing previews
            files.move_if_exists(staging / PREVIEWS, directory.get_previews_path(name, inactive))
    record = staging / (_INACTIVE_RECORD if inactive else _RECORD)
    record.replace(directory.get_record_path(name, inactive))
    files.remove_tree(staging)


def _create_public_directories(directory: RunDirectory) -> None:
    if not (group := directory.labels_directory / "zarr.json").exists():
        directory.make_directory(directory.labels_directory)
        directory.write(group, json.dumps(_ZARR_GROUP))
    with suppress(OSError):
        directory.make_directory(directory.previews_directory)


def switch_partitions(
    directory: RunDirectory,
    staging: Path,
    *,
    activated: Sequence[Partition],
    deactivated: Sequence[Partition],
    description: dict[str, Any],
) -> None:
    """Publish the table in `staging`, and make the partitions and run.json match it.

    The records of both lists are stored too. `staging` may hold a replacement for the table of an
    `activated` partition, under the partition's name, and that partition may be active already.
    """
    for partition in (*activated, *deactivated):
        directory.write(staging / f"{partition.name}.json", partition.to_json())
    directory.write_json(staging / directory.description_path.name, description)
    journal = {
        "activated": [partition.name for partition in activated],
        "deactivated": [partition.name for partition in deactivated],
    }
    directory.write_json(staging / _SWITCH, journal)
    _apply_switch(directory, staging)


def _apply_switch(directory: RunDirectory, staging: Path) -> None:
    journal = directory.read_json(staging / _SWITCH)
    published_table.publish_generation(directory, staging)
    if journal["activated"]:
        _create_public_directories(directory)
    for key, inactive in (("deactivated", True), ("activated", False)):
        for name in journal[key]:
            files.move_if_exists(staging / f"{name}.parquet", directory.get_table_path(name))
            get_labels, get_previews = directory.get_labels_path, directory.get_previews_path
            files.move_if_exists(get_labels(name, not inactive), get_labels(name, inactive))
            with suppress(OSError):
                files.move_if_exists(get_previews(name, not inactive), get_previews(name, inactive))
            record = directory.get_record_path(name, inactive)
            files.move_if_exists(directory.get_record_path(name, not inactive), record)
            files.move_if_exists(staging / f"{name}.json", record)
    files.move_if_exists(staging / directory.description_path.name, directory.description_path)
    (staging / _SWITCH).unlink()
    files.remove_tree(staging)


def list_partition_files(directory: RunDirectory, name: str, *, inactive: bool) -> list[Path]:
    """Return the paths of a partition's files, record first. They need not all exist."""
    return [
        directory.get_record_path(name, inactive),
        directory.get_labels_path(name, inactive),
        directory.get_previews_path(name, inactive),
        directory.get_table_path(name),
        directory.get_masks_path(name),
    ]


def delete_partitions(directory: RunDirectory, names: Iterable[str]) -> None:
    """Delete partitions that are not active."""
    for name in names:
        record, labels, *others = list_partition_files(directory, name, inactive=True)
        record.unlink(missing_ok=True)
        files.remove_tree(labels)
        for path in others:
            path.unlink(missing_ok=True)


def recover_directory(directory: RunDirectory) -> None:
    """Complete the operations of a killed driver, and migrate the format. Needs the lock."""
    directory.create_state_directories()
    files.remove_tree(directory.scratch)
    directory.make_directory(directory.scratch)
    migrations.migrate_directory(directory)
    for staging in list((directory.state / "staging").iterdir()):
        if files.path_exists(staging / _SWITCH):
            _apply_switch(directory, staging)
        for name, inactive in ((_RECORD, False), (_INACTIVE_RECORD, True)):
            if files.path_exists(staging / name):
                partition = Partition.from_json((staging / name).read_bytes())
                _apply_commit(directory, partition, staging, inactive=inactive)
        files.remove_tree(staging)
    _delete_unrecorded_files(directory)


def _delete_unrecorded_files(directory: RunDirectory) -> None:
    """Delete the files of partitions whose record is gone, which cannot be interpreted."""
    parents = directory.records_directory, directory.history_directory
    recorded = {name for parent in parents for name in files.list_names(parent)}
    for file_name in files.list_names(directory.state / "masks"):
        name = file_name.removesuffix(".parquet")
        if f"{name}.json" not in recorded and PARTITION_NAME.fullmatch(name):
            files.remove_tree(directory.get_labels_path(name, False))
            directory.get_previews_path(name, False).unlink(missing_ok=True)
            delete_partitions(directory, [name])
