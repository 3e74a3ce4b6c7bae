"""Cells with their measurements and classes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Self

import numpy as np

from cellflow.arrays.masks import Cells, Masks

ON_BORDER, TRUNCATED = 1, 2
NO_CLASS = -1


@dataclass(frozen=True)
class CellBatch:
    """Parallel arrays with one row per cell.

    Attributes
    ----------
    cells : Cells
        Anchors and masks, in working-resolution pixels.
    centres : (n, 2) float64
        Centroid row and column, in full-resolution pixels.
    flags : (n,) uint8
        Bit field of `ON_BORDER` and `TRUNCATED`.
    values : (n, column_count) float32
        Features, then class probabilities.
    classes : (n,) int16
        Indices into the model's classes, or `NO_CLASS`.
    """

    cells: Cells
    centres: np.ndarray
    flags: np.ndarray
    values: np.ndarray
    classes: np.ndarray

    def __len__(self) -> int:
        return len(self.cells)

    @classmethod
    def from_cells(
        cls, cells: Cells, centres: np.ndarray, flags: np.ndarray, column_count: int
    ) -> Self:
        """Create a batch whose values are NaN and whose classes are `NO_CLASS`."""
        values = np.full((len(cells), column_count), np.nan, np.float32)
        return cls(cells, centres, flags, values, np.full(len(cells), NO_CLASS, np.int16))

    @classmethod
    def create_empty(cls, regions: Sequence[str], column_count: int) -> Self:
        centres, flags = np.zeros((0, 2)), np.zeros(0, np.uint8)
        return cls.from_cells(Cells.none(regions), centres, flags, column_count)

    @classmethod
    def join(cls, batches: Sequence[CellBatch]) -> Self:
        """Concatenate `batches`. A batch that lacks a region gets empty masks for it."""
        regions = list(dict.fromkeys(name for batch in batches for name in batch.cells.masks))
        cells = Cells.join([_add_missing_regions(batch.cells, regions) for batch in batches])
        arrays = zip(*(batch._get_arrays() for batch in batches), strict=True)
        return cls(cells, *map(np.concatenate, arrays))

    def _get_arrays(self) -> tuple[np.ndarray, ...]:
        return self.centres, self.flags, self.values, self.classes

    def take(self, indices: np.ndarray) -> CellBatch:
        arrays = (array[indices] for array in self._get_arrays())
        return CellBatch(self.cells.take(indices), *arrays)

    def split_rows(self, row_counts: Sequence[int]) -> list[CellBatch]:
        """Split into consecutive batches of `row_counts` rows: the inverse of `join`."""
        offsets = accumulate(row_counts, initial=0)
        return [self.take(np.arange(start, stop)) for start, stop in pairwise(offsets)]

    def reindex_columns(self, old_columns: Sequence[str], new_columns: Sequence[str]) -> Self:
        """Reorder `values` by column name. Columns not in `old_columns` are NaN."""
        if list(old_columns) == list(new_columns):
            return self
        indices = {name: index for index, name in enumerate(old_columns)}
        padded = np.hstack([self.values, np.full((len(self), 1), np.nan, np.float32)])
        return replace(self, values=padded.take([indices.get(n, -1) for n in new_columns], axis=1))


def _add_missing_regions(cells: Cells, regions: Sequence[str]) -> Cells:
    if list(cells.masks) == regions:
        return cells
    empty = Masks(np.zeros((len(cells), 4), np.int32), np.zeros(0, np.uint8))
    return Cells(cells.anchors, {name: cells.masks.get(name, empty) for name in regions})
