"""The feature matrix and labels that classifiers are fitted on."""

import tempfile
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Self

import numpy as np

NO_CLASS = -1
MAX_IN_MEMORY_BYTES = 2**28
_BLOCK_BYTES = 2**24
_ROW_FIELDS = ("codes", "groups", "slide_indices", "image_indices", "cell_indices")


@dataclass(frozen=True)
class Samples:
    """A row per cell.

    Attributes
    ----------
    features : ndarray of float32
        The `columns`, then the `covariates`, then any pixel crop. A large matrix is
        memory-mapped from a file in `scratch`.
    codes : ndarray of int
        Indices into `classes`. A row of `NO_CLASS` is predicted only to score its slide.
    groups : ndarray of int
        Rows of one group stay in one cross-validation fold.
    column_groups : list of lists of int, optional
        The column indices of each extractor.
    slide_indices, image_indices, cell_indices : ndarray of int, optional
        Each row's diagnosed slide (or -1), its index in `image_names`, and its index in that image.
    """

    features: np.ndarray
    codes: np.ndarray
    groups: np.ndarray
    classes: list[str]
    columns: list[str]
    scratch: Path
    covariates: list[str] = field(default_factory=list)
    column_groups: list[list[int]] | None = None
    slide_indices: np.ndarray | None = None
    image_indices: np.ndarray | None = None
    cell_indices: np.ndarray | None = None
    image_names: list[str] = field(default_factory=list)

    @property
    def is_labelled(self) -> np.ndarray:
        return self.codes != NO_CLASS

    def count_classes(self) -> dict[str, int]:
        counts = np.bincount(self.codes[self.is_labelled], minlength=len(self.classes))
        return dict(zip(self.classes, counts.tolist(), strict=True))

    def take_rows(self, rows: np.ndarray) -> Self:
        """Return the subset at the strictly ascending indices `rows`."""
        if len(rows) == len(self.codes):
            return self
        features = allocate_matrix(len(rows), self.features.shape[1], self.scratch)
        for block in split_rows(*features.shape):
            features[block] = self.features[rows[block]]
        arrays = {name: getattr(self, name) for name in _ROW_FIELDS}
        subsets = {name: array[rows] for name, array in arrays.items() if array is not None}
        return replace(self, features=features, **subsets)


def allocate_matrix(row_count: int, column_count: int, scratch: Path) -> np.ndarray:
    """Allocate a float32 matrix, backed by an unlinked file in `scratch` if it is large."""
    if 4 * row_count * column_count <= MAX_IN_MEMORY_BYTES:
        return np.empty((row_count, column_count), np.float32)
    with tempfile.TemporaryFile(dir=scratch) as file:
        return np.memmap(file, np.float32, "w+", shape=(row_count, column_count))


def get_block_length(column_count: int) -> int:
    """Return the number of float32 rows in one block of bounded size."""
    return max(1, _BLOCK_BYTES // (4 * column_count))


def split_rows(row_count: int, column_count: int) -> list[slice]:
    """Split a float32 matrix's rows into blocks of bounded size."""
    length = get_block_length(column_count)
    return [slice(start, start + length) for start in range(0, row_count, length)]


def encode_names(names: list[str] | np.ndarray) -> np.ndarray:
    """Return each name's index among the sorted distinct names."""
    return np.unique(names, return_inverse=True)[1]
