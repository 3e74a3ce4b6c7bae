"""Migrate a run directory from format 1, which kept each partition's only table in cells/."""

from cellflow.store import files
from cellflow.store.run_directory import FORMAT_VERSION, RunDirectory


def migrate_directory(directory: RunDirectory) -> None:
    """Link the tables into the state directory. Safe to repeat after a kill; needs the lock.

    A change of columns that was interrupted left tables in `generations`. They are the newer ones.
    """
    generations = directory.state / "generations"
    if not generations.exists():
        return
    if description := directory.read_description():
        description["format_version"] = FORMAT_VERSION
        directory.write_json(directory.description_path, description)
    parents = {
        marker.read_text(): marker.parent
        for marker in [*generations.glob("*/_schema"), *directory.cells.glob("_schema")]
    }
    # A commit that was interrupted has the newer record.
    records = [
        *directory.state.glob("records/[!.]*.json"),
        *directory.state.glob("staging/*/unit.json"),
    ]
    for path in records:
        record = directory.read_json(path)
        name = f"{record['name']}.parquet"
        if record["schema"] in parents and (table := parents[record["schema"]] / name).exists():
            files.link_or_copy(table, directory.state / "tables" / name, directory.scratch)
    files.remove_tree(generations)
