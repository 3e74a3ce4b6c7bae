"""The hidden files in a GeoJSON export that let `train` find its images and its run."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cellflow.errors import CellflowError
from cellflow.store import files
from cellflow.store.records import ImageRecord
from cellflow.store.run_directory import RunDirectory

INDEX_FILE, SOURCE_FILE = ".cellflow-images", ".cellflow-run"

type Index = dict[str, tuple[str, float | None]]
"""By file name: the image's path, and its pixel size unless that was the file's own."""


@dataclass(frozen=True)
class ExportSource:
    """The path of the exported run directory, with its pipeline and classifier at that time."""

    run: str
    pipeline: dict[str, Any]
    classifier: str | None


def read_index(directory: Path) -> Index:
    try:
        entries = json.loads((directory / INDEX_FILE).read_bytes())
        return {name: (entry["path"], entry["mpp"]) for name, entry in entries.items()}
    except FileNotFoundError:
        return {}
    except ValueError, TypeError, KeyError, AttributeError:
        raise _make_damaged_error(directory / INDEX_FILE) from None


def update_index(directory: Path, records: Iterable[ImageRecord]) -> None:
    index = read_index(directory)
    for record in records:
        index[record.source] = record.path, record.mpp if record.mpp != record.file_mpp else None
    entries = {name: {"path": path, "mpp": mpp} for name, (path, mpp) in index.items()}
    files.write_atomic(directory / INDEX_FILE, json.dumps(entries, indent=1))


def read_source(directory: Path) -> ExportSource | None:
    try:
        values = json.loads((directory / SOURCE_FILE).read_bytes())
        return ExportSource(values["run"], values["pipeline"], values["classifier"])
    except FileNotFoundError:
        return None
    except ValueError, TypeError, KeyError:
        raise _make_damaged_error(directory / SOURCE_FILE) from None


def describe_source(run_directory: RunDirectory) -> ExportSource:
    description = run_directory.read_description()
    classifier = (description["model"] or {}).get("classifier")
    return ExportSource(str(run_directory.root), description["pipeline"], classifier)


def write_source(directory: Path, run_directory: RunDirectory) -> None:
    source = describe_source(run_directory)
    values = {"run": source.run, "pipeline": source.pipeline, "classifier": source.classifier}
    files.write_atomic(directory / SOURCE_FILE, json.dumps(values, indent=1))


def _make_damaged_error(path: Path) -> CellflowError:
    return CellflowError(f"{path} is damaged; delete it and export again")
