"""Export the cell table as AnnData, for scanpy and squidpy.

anndata encodes everything but the feature matrix `X`, which is streamed to bound the memory.
"""

import importlib.util
import re
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cellflow.errors import CellflowError
from cellflow.export.cell_table import TableExporter, get_model_classes, iter_batches
from cellflow.readers.outputs import ANNDATA_ATTRIBUTES, is_exported_anndata
from cellflow.stages import Destination
from cellflow.store import files
from cellflow.store.results import Run

_CHUNK_ROWS = 4096
_UNIT_SUFFIX = re.compile(r"_((?:um|px)\d?)$")


class AnnDataExporter(TableExporter):
    """The cell table as AnnData: Zarr if the path ends in .zarr, and otherwise HDF5."""

    def export(self, run: Run, destination: Destination) -> Path:  # type: ignore[override]
        if not importlib.util.find_spec("anndata"):
            raise CellflowError("this format needs the extra 'anndata': pip install anndata")
        import anndata
        import pandas as pd

        schema, tables = self.select_schema(run), run.list_table_files()
        probabilities = {f"p_{name}" for name in get_model_classes(run)}
        features = [
            c.name for c in schema if c.type == pa.float32() and c.name not in probabilities
        ]
        obs_schema = pa.schema(column for column in schema if column.name not in features)
        is_zarr = destination.path.suffix == ".zarr"
        path = destination.get_file("cells.zarr" if is_zarr else "cells.h5ad")
        obs, spatial = _read_observations(tables, obs_schema)
        shape = len(obs), len(features)
        with _create_zarr(path) if is_zarr else _create_hdf5(destination, path) as root:
            anndata.io.write_elem(root, "/", anndata.AnnData(obs=obs, obsm={"spatial": spatial}))
            root.attrs.update(ANNDATA_ATTRIBUTES)
            if is_zarr:
                chunks = _CHUNK_ROWS, max(len(features), 1)
                matrix = root.create_array("X", shape=shape, dtype="f4", chunks=chunks)
            else:
                matrix = root.create_dataset("X", shape, "f4")
            matrix.attrs.update({"encoding-type": "array", "encoding-version": "0.2.0"})
            missing_counts = _write_matrix(matrix, tables, features)
            units = [match[1] if (match := _UNIT_SUFFIX.search(name)) else "" for name in features]
            index = pd.Index(features, object)
            var = {"unit": pd.Series(units, index, object), "missing": missing_counts}
            anndata.io.write_elem(root, "var", pd.DataFrame(var, index))
        return path

    def is_own_output(self, path: Path) -> bool:
        """anndata drops the root attribute when it saves, so an analysed copy is not replaced."""
        if path.is_dir():
            return is_exported_anndata(path)
        import h5py

        with suppress(OSError), h5py.File(path, locking=False) as file:
            return ANNDATA_ATTRIBUTES.items() <= dict(file.attrs).items()
        return False


def _read_observations(tables: list[Path], schema: pa.Schema) -> tuple[Any, np.ndarray]:
    """Return the `obs` frame, whose text columns are categorical, and the (x, y) coordinates."""
    import pandas as pd

    table = pa.Table.from_batches(iter_batches(tables, schema.names), schema)
    spatial = np.column_stack([table[axis].to_numpy() for axis in "xy"])
    index = pc.binary_join_element_wise(table["image"], table["cell_id"].cast(pa.string()), ":")
    obs = table.drop_columns(["x", "y"]).to_pandas(strings_to_categorical=True)
    # Object strings give the `string-array` encoding, which every version of anndata reads.
    for name in obs.select_dtypes("category"):
        categories = pd.Index(sorted(obs[name].cat.categories), object)
        obs[name] = obs[name].cat.set_categories(categories)
    obs.index = pd.Index(index.to_numpy(), object)
    obs.columns = _sanitize_keys(list(obs.columns))
    return obs, spatial


def _write_matrix(matrix: Any, tables: list[Path], features: list[str]) -> np.ndarray:
    """Fill `matrix`, and return the number of missing values in each column."""
    start, missing_counts = 0, np.zeros(len(features), np.int64)
    if not features:
        return missing_counts
    for batch in _align_batches(iter_batches(tables, features)):
        start += len(batch)
        if start <= matrix.shape[0]:
            values = batch.to_tensor(null_to_nan=True).to_numpy()
            matrix[start - len(batch) : start] = values
            missing_counts += np.isnan(values).sum(axis=0)
    if start != matrix.shape[0]:
        raise CellflowError("the run changed during the export; export it again when it ends")
    return missing_counts


def _align_batches(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Regroup into `_CHUNK_ROWS` rows, so that each Zarr chunk is written once."""
    buffered: list[pa.RecordBatch] = []
    for batch in batches:
        buffered.append(batch)
        if sum(map(len, buffered)) >= _CHUNK_ROWS:
            joined = pa.concat_batches(buffered)
            buffered = [joined[_CHUNK_ROWS:]]
            yield joined[:_CHUNK_ROWS]
    if any(map(len, buffered)):
        yield pa.concat_batches(buffered)


def _sanitize_keys(names: list[str]) -> list[str]:
    """Replace path separators and metadata prefixes, since column names become storage keys."""
    keys: list[str] = []
    for name in names:
        key = re.sub(r"[/\\]|^[._]|^$", "-", name)
        while key in keys or (key != name and key in names):
            key += "-"
        keys.append(key)
    return keys


@contextmanager
def _create_hdf5(destination: Destination, path: Path) -> Iterator[Any]:
    import h5py

    with destination.open(path) as file, h5py.File(file.name, "w", locking=False) as root:
        yield root


@contextmanager
def _create_zarr(path: Path) -> Iterator[Any]:
    """Write a Zarr format 2 group, which every version of anndata reads, and move it into place."""
    import zarr

    temporary = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        yield zarr.create_group(temporary / "new", zarr_format=2)
        if path.exists():
            path.rename(temporary / "old")
        (temporary / "new").rename(path)
    finally:
        files.remove_tree(temporary)
