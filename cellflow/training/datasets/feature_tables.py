"""Tables of features with a class per row, in CSV, Parquet or KEEL format."""

import collections
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from cellflow.errors import CellflowError
from cellflow.tables.class_names import normalize_spelling
from cellflow.tables.csv_reader import Table, read_table
from cellflow.tables.keel import read_keel
from cellflow.tables.values import (
    MISSING_VALUES,
    is_number,
    normalize_header,
    parse_plain_numbers,
    unify_spellings,
)
from cellflow.training.datasets import samples
from cellflow.training.datasets.class_map import ClassMap

MAX_CATEGORIES = 1000

_ID_COLUMNS = {"image", "cell_id", "id", "group"}
_NUMBER = re.compile(r"[+-]?\d[\d.,]*")
_INTEGRAL_FLOAT = re.compile(r"([+-]?\d+)[.,]0+")
_MAX_ORDINAL_LEVELS = 10


@dataclass(frozen=True)
class FeatureTable:
    """`features` is float32, with NaN for missing values and one-hot `name=value` columns.

    `holds_predictions` is true for a run's cell table in which no class was changed.
    """

    features: np.ndarray
    columns: list[str]
    classes: np.ndarray
    groups: np.ndarray | None
    holds_predictions: bool = False

    def to_samples(
        self, class_map: ClassMap, columns: list[str], covariates: list[str], scratch: Path
    ) -> samples.Samples:
        """Return the rows of the selected classes, with `columns` followed by `covariates`."""
        covariate_keys = set(map(normalize_header, covariates))
        columns = [name for name in columns if normalize_header(name) not in covariate_keys]
        features = self._select_columns([*columns, *covariates], scratch)
        names, indices = np.unique(self.classes, return_inverse=True)
        codes = np.array(list(map(class_map.get_code, names.tolist())))[indices]
        groups = np.arange(len(codes))
        if self.groups is not None:
            names, indices = np.unique(self.groups, return_inverse=True)
            groups = samples.encode_names(list(map(normalize_spelling, names.tolist())))[indices]
        return samples.Samples(
            *(features, codes, groups, class_map.names, columns, scratch, covariates),
            image_indices=None if self.groups is None else indices,
            image_names=[] if self.groups is None else names.tolist(),
        ).take_rows(np.flatnonzero(codes != samples.NO_CLASS))

    def _select_columns(self, names: list[str], scratch: Path) -> np.ndarray:
        """Select columns by name. A one-hot category that this table lacks is all zeros."""
        if names == self.columns:
            return self.features
        by_name = {normalize_header(name): index for index, name in enumerate(self.columns)}
        by_name |= {name: index for index, name in enumerate(self.columns)}
        indices = np.array([by_name.get(n, by_name.get(normalize_header(n), -1)) for n in names])
        categorical = {name.partition("=")[0] for name in self.columns if "=" in name}
        for name, index in zip(names, indices, strict=True):
            if index < 0 and name.partition("=")[0] not in categorical:
                raise CellflowError(
                    f"the table lacks the column '{name}' that the classifier reads"
                )
        features = samples.allocate_matrix(len(self.features), len(names), scratch)
        for block in samples.split_rows(*self.features.shape):
            features[block] = np.where(indices < 0, 0, self.features[block][:, indices])
        return features


@dataclass(frozen=True)
class _TableSource:
    """Column access for one format. `read_values` gives numbers, or text if categorical."""

    columns: Sequence[str]
    row_count: int
    read_text: Callable[[str], list[str]]
    read_values: Callable[[str], np.ndarray | list[str]]
    make_error: Callable[[int, str], CellflowError]
    target: str | None = None


def read_feature_table(path: Path, scratch: Path | None = None) -> FeatureTable:
    """Read a table. The class is the column `class`, or else the last; the group is `group`, or
    else `image`. With `scratch`, a large Parquet table is memory-mapped from that directory.
    """
    path = Path(path)
    if path.is_dir() or path.suffix.lower() in (".parquet", ".pq"):
        # After an error the table is read whole, so that the message has the right file and row.
        with suppress(CellflowError, OSError, pa.ArrowException):
            if scratch and (table := _read_parquet_in_blocks(path, scratch)):
                return table
        return _parse_table(path, _open_parquet(path))
    is_keel = path.suffix.lower() in (".dat", ".arff")
    return _parse_table(path, _open_keel(path) if is_keel else _open_csv(path))


def _parse_table(path: Path, source: _TableSource) -> FeatureTable:
    if not source.row_count or not source.columns:
        raise CellflowError(f"{path} has no rows below its header")
    names = {normalize_header(name): name for name in source.columns}
    target = source.target or names.get("class", source.columns[-1])
    classes = _read_names(source, target)
    if normalize_header(target) in _ID_COLUMNS:
        raise CellflowError(f"{path} has no column 'class' and ends with '{target}'; add the class")
    excluded = (
        _ID_COLUMNS | {normalize_header(target)} | ({"x", "y"} if "image" in names else set())
    )
    excluded |= {normalize_header(f"p_{name}") for name in set(classes.tolist())}
    # A run's cell table also has the probabilities of classes that no row was assigned.
    probability_keys = [key for key in names if key.startswith("p_") and "cell_id" in names]
    columns: dict[str, np.ndarray] = {}
    for key, name in names.items():
        if key not in excluded and key not in probability_keys:
            columns |= _encode_column(path, name, source.read_values(name))
    if not columns:
        raise CellflowError(f"{path} has a class, '{target}', but no column of features")
    group_column = names.get("group", names.get("image"))
    return FeatureTable(
        np.stack(list(columns.values()), axis=1),
        list(columns),
        classes,
        _read_names(source, group_column) if group_column else None,
        _equals_predictions(source, classes, [names[key] for key in probability_keys]),
    )


def _equals_predictions(source: _TableSource, classes: np.ndarray, p_columns: list[str]) -> bool:
    """Return whether `classes` is `argmax(weights * p)` for some class weights, as a model's are.

    The log weights must satisfy one difference constraint per pair of classes, which is possible
    exactly if the graph of those constraints has no negative cycle.
    """
    names, columns = [name[2:] for name in p_columns], list(map(source.read_values, p_columns))
    is_numeric = all(isinstance(column, np.ndarray) for column in columns)
    if len(names) < 2 or not is_numeric or not np.isin(classes, names).all():
        return False
    log_p = np.log(np.nan_to_num(np.array(columns, float).T).clip(1e-30))
    margins = np.full((len(names), len(names)), np.inf)
    for code, name in enumerate(names):
        rows = log_p[classes == name]
        margins[code] = (rows[:, [code]] - rows).min(axis=0, initial=np.inf)
    for via in range(len(names)):  # Floyd-Warshall
        margins = np.minimum(margins, margins[:, [via]] + margins[via])
    return bool((margins.diagonal() > -1e-4).all())


def _read_names(source: _TableSource, column: str) -> np.ndarray:
    """Read a column of class or group names, in which `1.0` equals `1`."""
    texts = unify_spellings(source.read_text(column))
    names = {}
    for text in dict.fromkeys(texts):
        if text.lower() in MISSING_VALUES:
            message = f"'{column}' is missing; fill it in or delete the row"
            raise source.make_error(texts.index(text), message)
        names[text] = match[1] if (match := _INTEGRAL_FLOAT.fullmatch(text)) else text
    return np.array([names[text] for text in texts], str)


def _infer_values(table: Table, column: str) -> np.ndarray | list[str]:
    """Parse a mostly numeric column as numbers, raising on any word; return others as text."""
    texts = table[column]
    sample = texts[:: 1 + len(texts) // 2000]
    if parse_plain_numbers(sample) is not None:
        return table.parse_numbers(column)
    counts = collections.Counter(text for text in sample if text.lower() not in MISSING_VALUES)
    number_count = sum(count for text, count in counts.items() if is_number(text))
    word_count = counts.total() - number_count
    has_few_levels = len(counts) <= _MAX_ORDINAL_LEVELS
    # Such as 2, 4 and "more", where the word is about as frequent as each number.
    is_ordinal = has_few_levels and word_count >= max(10, counts.total() / (2 * len(counts) or 1))
    is_nominal = word_count > number_count and (has_few_levels or not _are_quantities(list(counts)))
    return texts if is_nominal or is_ordinal else table.parse_numbers(column)


def _are_quantities(texts: list[str]) -> bool:
    """Return whether the texts are numbers with one common decoration, such as 12% or (0.5)."""
    forms = {_NUMBER.sub("0", text) for text in texts if not is_number(text)}
    return len(forms) == 1 and re.fullmatch(r"[($€£]?0\D*", forms.pop()) is not None


def _encode_column(path: Path, name: str, values: np.ndarray | list[str]) -> dict[str, np.ndarray]:
    """Return a numeric column as float32, or a categorical one as one-hot columns."""
    if isinstance(values, np.ndarray):
        in_range = np.abs(values) <= np.finfo(np.float32).max
        return {name: np.where(in_range, values, np.nan).astype(np.float32)}
    values = unify_spellings(values)
    categories = sorted(text for text in set(values) if text.lower() not in MISSING_VALUES)
    if len(categories) > MAX_CATEGORIES or len(categories) == len(values) > 20:
        raise CellflowError(
            f"{path}: the column '{name}' has {len(categories):,} different values, such as "
            f"'{categories[0]}', so it is not a feature; rename it 'id' or 'group', or remove it"
        )
    code_by_category = {category: code for code, category in enumerate(categories)}
    codes = np.array([code_by_category.get(text, -1) for text in values])
    return {
        f"{name}={category}": np.where(codes < 0, np.nan, codes == code).astype(np.float32)
        for category, code in code_by_category.items()
    }


def _open_csv(path: Path) -> _TableSource:
    table = read_table(path)
    if all(map(is_number, table.columns[:-1])) and any("." in name for name in table.columns[:-1]):
        raise CellflowError(f"{path} starts with numbers; add a header row that names the columns")
    return _TableSource(
        table.columns,
        len(table),
        table.__getitem__,
        lambda n: _infer_values(table, n),
        table.make_row_error,
    )


def _open_keel(path: Path) -> _TableSource:
    table, nominal, target = read_keel(path)

    def read_values(name: str) -> np.ndarray | list[str]:
        return table[name] if name in nominal else table.parse_numbers(name)

    return _TableSource(
        table.columns, len(table), table.__getitem__, read_values, table.make_row_error, target
    )


def _open_parquet(path: Path) -> _TableSource:
    try:
        return _wrap_arrow_table(path, pq.read_table(path, use_threads=False))
    except (OSError, pa.ArrowException) as error:
        raise CellflowError(f"cannot read {path} as Parquet: {error}") from error


def _wrap_arrow_table(path: Path, table: pa.Table) -> _TableSource:
    def read_text(name: str) -> list[str]:
        return ["" if value is None else str(value).strip() for value in table[name].to_pylist()]

    def read_values(name: str) -> np.ndarray | list[str]:
        dtype = table[name].type
        if pa.types.is_nested(dtype) or pa.types.is_temporal(dtype) or pa.types.is_binary(dtype):
            raise CellflowError(f"{path}: the column '{name}' has the type {dtype}; remove it")
        if pa.types.is_dictionary(dtype):
            return read_text(name)
        if pa.types.is_string(dtype) or pa.types.is_large_string(dtype):
            line_numbers = range(1, len(table) + 1)
            return _infer_values(Table(path, (name,), [read_text(name)], line_numbers), name)
        return table[name].cast(pa.float64(), safe=False).to_numpy()

    def make_error(row: int, message: str) -> CellflowError:
        return CellflowError(f"{path}, row {row + 1}: {message}")

    columns = [name for name in table.column_names if not name.startswith("__index_level_")]
    return _TableSource(columns, len(table), read_text, read_values, make_error)


def _read_parquet_in_blocks(path: Path, scratch: Path) -> FeatureTable | None:
    """Return None if the table fits in memory, or if its categories differ between blocks."""
    files = sorted(path.glob("[!._]*.parquet")) if path.is_dir() else [path]
    metadata = list(map(pq.read_metadata, files))
    row_count = sum(each.num_rows for each in metadata)
    column_count = max((each.num_columns for each in metadata), default=0)
    if 4 * row_count * column_count <= samples.MAX_IN_MEMORY_BYTES:
        return None
    columns, classes, groups, start, holds_predictions = None, [], [], 0, True
    for file in files:
        with pq.ParquetFile(file, buffer_size=2**16, pre_buffer=False) as source:
            for batch in source.iter_batches(
                samples.get_block_length(column_count), use_threads=False
            ):
                block = _parse_table(path, _wrap_arrow_table(path, pa.table(batch)))
                if columns is None:
                    columns = block.columns
                    features = samples.allocate_matrix(row_count, len(columns), scratch)
                if block.columns != columns:
                    return None
                features[start : start + len(batch)] = block.features
                start += len(batch)
                classes.append(block.classes)
                groups += [] if block.groups is None else [block.groups]
                holds_predictions &= block.holds_predictions
    assert columns is not None
    all_groups = np.concatenate(groups) if groups else None
    return FeatureTable(features, columns, np.concatenate(classes), all_groups, holds_predictions)
