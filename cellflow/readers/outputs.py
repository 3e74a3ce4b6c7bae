"""Recognise cellflow's own outputs, which discovery skips and later exports may replace."""

import json
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from cellflow.readers import FILE_SUFFIXES
from cellflow.readers.paths import as_path, format_signature

RUN_MARKER = ".cellflow"
INGEST_MARKER = ".ingest"
OUTPUT_INDEX = ".cellflow-outputs"
"""A JSON file with the signature of each file in its directory that `record_outputs` was given."""
MASK_METADATA = {"cellflow": "labels"}
"""Exported masks have these keys in their JSON ImageDescription."""
ANNDATA_ATTRIBUTES = {"written-by": "cellflow"}
"""Exported AnnData has these attributes on its root group."""

_IMAGE_NAME = rf".+({'|'.join(map(re.escape, (*FILE_SUFFIXES, '.zarr')))})(#\w+)?"
_MASK_OF_IMAGE = re.compile(rf"{_IMAGE_NAME}\.(nuclei|cells)\.tif", re.I)
_POSSIBLE_MASK = re.compile(rf".+\.(nuclei|cells)\.tif|{_IMAGE_NAME}\.(?!ome\.)[\w-]+\.tif", re.I)
_MASK_TAG = json.dumps(MASK_METADATA).strip("{}").encode()
_HEADER_BYTES = 1024


def has_mask_tag(path: str | Path) -> bool:
    """Return whether the header of a file contains `MASK_METADATA`."""
    with suppress(OSError), as_path(path).open("rb") as file:
        return _MASK_TAG in file.read(_HEADER_BYTES)
    return False


def is_exported_mask(path: str) -> bool:
    """Return whether `path` is a label image from `export --format masks`."""
    name = path.rpartition("/")[2]
    if name.count(".") < 2 or not _POSSIBLE_MASK.fullmatch(name):
        return False
    return bool(_MASK_OF_IMAGE.fullmatch(name)) or has_mask_tag(path)


def is_exported_anndata(path: str | Path) -> bool:
    """Return whether `path` is a Zarr directory from `export --format anndata`."""
    return ANNDATA_ATTRIBUTES.items() <= _read_json_object(as_path(path) / ".zattrs").items()


def is_ingest_copy(path: str) -> bool:
    """Return whether `path` is an OME-Zarr image that cellflow copied from another file."""
    return "cellflow" in _read_json_object(as_path(path) / "zarr.json").get("attributes", ())


def record_outputs(paths: Iterable[Path]) -> None:
    """Add files to the output index of their directories, for formats that cannot carry a tag."""
    indices: dict[Path, dict[str, str]] = {}
    for path in paths:
        if path.parent not in indices:
            indices[path.parent] = read_output_index(path.parent)
        indices[path.parent][path.name] = format_signature(path.stat())
    for directory, index in indices.items():
        temporary = directory / f"{OUTPUT_INDEX}.{os.getpid()}"
        temporary.write_text(json.dumps(index, indent=1))
        temporary.replace(directory / OUTPUT_INDEX)


def read_output_index(directory: str | Path) -> dict[str, str]:
    """Return the signature that each recorded output in `directory` had when it was written."""
    return _read_json_object(as_path(directory) / OUTPUT_INDEX)


def is_recorded_output(path: Path, output_index: dict[str, str]) -> bool:
    """Return whether `output_index` lists `path`, and the file is unchanged since."""
    return output_index.get(path.name) == format_signature(path.stat())


def _read_json_object(path: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError, TypeError, RecursionError):
        return dict(json.loads(path.read_bytes()))
    return {}
