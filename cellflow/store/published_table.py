"""cells/: the tables of the active partitions, as hard links with one schema.

Any change other than an addition builds a new generation of the directory and swaps it in whole.
"""

import json
from collections.abc import Iterable
from pathlib import Path

from cellflow.store import files
from cellflow.store.records import PARTITION_NAME, get_base_name
from cellflow.store.run_directory import RunDirectory
from cellflow.store.tables import TableSchema

# Parquet readers skip names that start with an underscore.
_METADATA, _FORMAT_1_METADATA = "_generation", "_schema"
# Sorts first, and gives the columns even if there are no cells.
_EMPTY_TABLE = "0-columns.parquet"


def read_generation(directory: RunDirectory) -> dict[str, str]:
    """Return the published generation's `id`, `schema` and file name `suffix`, if there is one."""
    return directory.read_json(directory.cells / _METADATA)


def is_published(directory: RunDirectory, schema: TableSchema, names: Iterable[str]) -> bool:
    """Whether cells/ has this schema, and the tables of exactly these partitions."""
    generation = read_generation(directory)
    if generation.get("schema") != schema.id:
        return False
    expected = {_get_file_name(name, generation["suffix"]) for name in names}
    actual = set(filter(_is_own_file, files.list_names(directory.cells)))
    return actual == expected | {_METADATA, _EMPTY_TABLE}


def add_partition(directory: RunDirectory, name: str) -> None:
    """Publish a table that has the published schema and only new images."""
    if generation := read_generation(directory):
        target = directory.cells / _get_file_name(name, generation["suffix"])
        files.link_or_copy(directory.get_table_path(name), target, directory.scratch)


def stage_generation(
    directory: RunDirectory,
    staging: Path,
    schema: TableSchema,
    names: Iterable[str],
    *,
    keeps_values: bool,
) -> None:
    """Build the next cells/ in `staging`, which may hold newer tables of the named partitions.

    A reader that lists cells/ before the swap opens its files after it. So files keep their names
    only if the change `keeps_values` in all columns. Otherwise that reader gets an error, where it
    would have got nulls or a mixture.
    """
    suffix = (
        read_generation(directory).get("suffix", "") if keeps_values else f".{staging.name[:8]}"
    )
    (cells := staging / "cells").mkdir()
    for name in names:
        table = staging / f"{name}.parquet"
        table = table if files.path_exists(table) else directory.get_table_path(name)
        files.link_or_copy(table, cells / _get_file_name(name, suffix), directory.scratch)
    with files.open_atomic(cells / _EMPTY_TABLE, directory.scratch) as file:
        schema.open_writer(file).close()
    generation = {"id": staging.name, "schema": schema.id, "suffix": suffix}
    directory.write(cells / _METADATA, json.dumps(generation))


def publish_generation(directory: RunDirectory, staging: Path) -> None:
    """Swap in the staged generation, if there is one. Repeating the call changes nothing."""
    staged, replaced = staging / "cells", staging / "replaced"
    is_pending = files.path_exists(staged) and read_generation(directory).get("id") != staging.name
    if is_pending and not files.exchange_directories(staged, directory.cells):
        files.move_if_exists(directory.cells, replaced)
        staged.rename(directory.cells)
    for previous in (staged, replaced):
        for name in files.list_names(previous):
            if not _is_own_file(name) and not name.startswith(".nfs"):
                (previous / name).rename(directory.cells / name)


def _get_file_name(partition_name: str, suffix: str) -> str:
    return f"{get_base_name(partition_name)}{suffix}.parquet"


def _is_own_file(name: str) -> bool:
    is_table = name.endswith(".parquet") and PARTITION_NAME.fullmatch(name.partition(".")[0])
    return bool(is_table) or name in (_METADATA, _FORMAT_1_METADATA, _EMPTY_TABLE)
