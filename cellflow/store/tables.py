"""The schema of the cell table, and conversion to and from it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from cellflow.arrays.cell_batch import NO_CLASS, ON_BORDER, TRUNCATED, CellBatch
from cellflow.pipeline.config import compute_fingerprint
from cellflow.store.records import ImageRecord

ROW_GROUP = 16384
CLASS_SOURCE, PREDICTED_CLASS = "class_source", "predicted_class"
_REGION = "region"
# Dictionary encoding is fast to write, and is read back as plain text.
_TEXT = pa.dictionary(pa.int32(), pa.string())
_INDEXED_COLUMNS = ["image", "cell_id", "x", "y"]

type ColumnTypes = tuple[tuple[str, bool], ...]
"""Each column's name, and whether it holds text rather than float32."""


@dataclass(frozen=True)
class TableSchema:
    """The columns of the cell table.

    Attributes
    ----------
    values : tuple of str
        The pipeline's features and class probabilities.
    covariates : tuple of str
        The manifests' columns.
    has_rois : bool
        Adds the column `region`.
    retained : tuple of (str, bool)
        Columns that only images with an earlier pipeline or with corrections have values in.
    aggregated : tuple of (str, bool)
        The aggregators' columns, which are null until `store.aggregation` fills them in.
    """

    values: tuple[str, ...]
    classes: tuple[str, ...]
    covariates: tuple[str, ...]
    has_rois: bool = False
    retained: ColumnTypes = ()
    aggregated: ColumnTypes = ()

    @property
    def _extra_columns(self) -> ColumnTypes:
        return self.aggregated + self.retained

    @cached_property
    def id(self) -> str:
        optional = [_REGION] * self.has_rois + list(self._extra_columns)
        return compute_fingerprint(self.values, self.classes, self.covariates, *optional)

    @property
    def result_columns(self) -> list[str]:
        """The names of the columns that stages compute."""
        extra_names = (name for name, _ in self._extra_columns)
        return [*["class"] * bool(self.classes), *self.values, *extra_names]

    @cached_property
    def arrow(self) -> pa.Schema:
        return pa.schema(
            [
                ("image", _TEXT),
                ("cell_id", pa.int64()),
                ("x", pa.float64()),
                ("y", pa.float64()),
                *([(_REGION, _TEXT)] if self.has_rois else []),
                *([("class", _TEXT)] if self.classes else []),
                *((name, pa.float32()) for name in self.values),
                *((name, _TEXT if text else pa.float32()) for name, text in self._extra_columns),
                ("on_border", pa.bool_()),
                ("truncated", pa.bool_()),
                *((self._get_column_name(name), _TEXT) for name in self.covariates),
            ]
        )

    def _get_column_name(self, covariate: str) -> str:
        is_taken = self.has_rois and covariate.lower() == _REGION
        return f"manifest_{covariate}" if is_taken else covariate

    def open_writer(self, file: BinaryIO) -> pq.ParquetWriter:
        return pq.ParquetWriter(
            file,
            self.arrow,
            use_dictionary=[column.name for column in self.arrow if column.type == _TEXT],
            write_statistics=_INDEXED_COLUMNS,
            store_schema=False,
        )

    def build_table(
        self,
        cells: CellBatch,
        images: Sequence[ImageRecord],
        image_indices: np.ndarray,
        ids: np.ndarray,
        roi_names: np.ndarray | None = None,
    ) -> pa.Table:
        """Build table rows. Each array has one item per cell."""
        names = _encode_text(image_indices, [record.image for record in images])
        columns = [names, ids, *cells.centres.T[::-1]]
        if self.has_rois:
            columns.append(pa.array(roi_names, pa.string()).dictionary_encode())
        if self.classes:
            columns.append(_encode_text(cells.classes, self.classes))
        columns += [pa.array(column, from_pandas=True) for column in cells.values.T.copy()]
        columns += [pa.nulls(len(cells), self.arrow.field(n).type) for n, _ in self._extra_columns]
        columns += [cells.flags & ON_BORDER > 0, cells.flags & TRUNCATED > 0]
        return pa.table(columns + self._build_covariates(images, image_indices), schema=self.arrow)

    def convert_table(
        self, table: pa.Table, images: Sequence[ImageRecord], image_indices: np.ndarray
    ) -> pa.Table:
        """Convert rows that were stored with another schema. Missing columns are null."""
        available = set(table.schema.names)
        if not any(record.roi_digest for record in images):
            available.discard(_REGION)  # if it is there, it is null or a manifest's column
        columns = [
            table[field.name].cast(field.type)
            if field.name in available
            else pa.nulls(len(table), field.type)
            for field in list(self.arrow)[: len(self.arrow) - len(self.covariates)]
        ]
        return pa.table(columns + self._build_covariates(images, image_indices), schema=self.arrow)

    def _build_covariates(
        self, images: Sequence[ImageRecord], image_indices: np.ndarray
    ) -> list[pa.Array]:
        return [
            _encode_text(image_indices, [record.covariates.get(name, "") for record in images])
            for name in self.covariates
        ]

    def fill(self, cells: CellBatch, table: pa.Table) -> CellBatch:
        """Return `cells` with the values of a table of any schema, matched by column name."""
        values = np.full((len(self.values), len(cells)), np.nan, np.float32)
        available = {column.name for column in table.schema if column.type == pa.float32()}
        probabilities = {f"p_{name}" for name in self.classes}
        # A subset of another model's classes would be misleading.
        has_classes = "class" in table.schema.names and probabilities <= available
        for index, name in enumerate(self.values):
            if name in available and (has_classes or name not in probabilities):
                values[index] = table[name].to_numpy()
        classes = np.full(len(cells), NO_CLASS, np.int16)
        if self.classes and has_classes:
            classes = self.class_codes(remove_corrections(table))
        return replace(cells, values=values.T.copy(), classes=classes)

    def class_codes(self, table: pa.Table) -> np.ndarray:
        """Return each row's index into `classes`."""
        column = table["class"].combine_chunks().dictionary_encode(null_encoding="encode")
        indices = {name: index for index, name in enumerate(self.classes)}
        codes = [indices.get(name, NO_CLASS) for name in column.dictionary.to_pylist()]
        return np.array(codes, np.int16)[column.indices.to_numpy()]


def remove_corrections(table: pa.Table) -> pa.Table:
    """Return a table with the pipeline's own classes."""
    if CLASS_SOURCE not in table.schema.names:
        return table
    import pyarrow.compute as pc

    classes = pc.if_else(table[CLASS_SOURCE].is_valid(), table[PREDICTED_CLASS], table["class"])
    table = table.set_column(table.schema.get_field_index("class"), "class", classes)
    return table.drop_columns([CLASS_SOURCE, PREDICTED_CLASS])


def read_result_columns(path: Path) -> ColumnTypes:
    """Return the columns of a stored table that stages computed."""
    schema = pq.read_schema(path)
    fields = list(schema)[len(_INDEXED_COLUMNS) : schema.get_field_index("on_border")]
    return tuple((f.name, f.type != pa.float32()) for f in fields if f.name != _REGION)


def encode_result_column(values: np.ndarray, labels: Sequence[str] | None) -> pa.Array:
    """Convert float32 values with NaN for null, or else indices into `labels`."""
    return pa.array(values, from_pandas=True) if labels is None else _encode_text(values, labels)


def _encode_text(indices: np.ndarray, texts: Sequence[str]) -> pa.DictionaryArray:
    """Return `texts[indices]`, with null for an empty text or an index of -1."""
    codes = {text: code for code, text in enumerate(dict.fromkeys(filter(None, texts)))}
    row_codes = np.array([*(codes.get(text, -1) for text in texts), -1], np.int32)[indices]
    return pa.DictionaryArray.from_arrays(
        pa.array(row_codes, mask=row_codes < 0), pa.array(list(codes), pa.string())
    )
