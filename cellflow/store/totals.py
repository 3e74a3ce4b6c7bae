"""Class counts and feature means over the cells of an image, or of each of its ROIs."""

from typing import TYPE_CHECKING

import numpy as np

from cellflow.arrays.cell_batch import CellBatch
from cellflow.pipeline.resolved import ResolvedPipeline
from cellflow.store.records import Totals

if TYPE_CHECKING:
    from cellflow.processing.roi import RoiSet


class TotalsCalculator:
    """Reduces cells to vectors of `width` sums, which can be added across chunks.

    A vector has the count of unclassified cells and of each class, then the sum of each averaged
    feature, then the count of its defined values.
    """

    def __init__(self, pipeline: ResolvedPipeline) -> None:
        self.names = pipeline.total_names
        self._averaged = [i for i, column in enumerate(pipeline.features) if column.image_mean]
        self._count_width = len(pipeline.classes) + 1
        self.width = self._count_width + 2 * len(self._averaged)

    def sum_cells(self, cells: CellBatch, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        counts = np.bincount(cells.classes[rows] + 1, minlength=self._count_width)
        if not self._averaged:
            return counts
        values = cells.values[:, self._averaged][rows]
        sums = np.nansum(values, axis=0, dtype=np.float64)
        return np.concatenate([counts, sums, (~np.isnan(values)).sum(axis=0)])

    def count_cells(self, sums: np.ndarray) -> int:
        return int(sums[: self._count_width].sum())

    def compute_totals(self, sums: np.ndarray) -> Totals:
        """Convert a vector to named totals. Class counts are None if any cell is unclassified."""
        unclassified, *counts = sums[: self._count_width].astype(int).tolist()
        pairs = sums[self._count_width :].reshape(2, len(self._averaged)).T
        means = [float(total / count) if count else None for total, count in pairs]
        values = [*([None] * len(counts) if unclassified else counts), *means]
        return dict(zip(self.names, values, strict=True))


class RoiTotals:
    """Accumulates the totals of one image's ROIs. A cell counts in every ROI that contains it."""

    def __init__(self, calculator: TotalsCalculator, rois: RoiSet | None) -> None:
        self._calculator, self._rois = calculator, rois
        self._sums = np.zeros((len(rois.names) if rois else 0, calculator.width))

    def add_cells(self, cells: CellBatch) -> np.ndarray:
        """Add a chunk of cells, and return the name of each one's innermost ROI."""
        if self._rois is None:
            return np.full(len(cells), None)
        for index, rows in self._rois.iter_members(cells.centres):
            self._sums[index] += self._calculator.sum_cells(cells, rows)
        names = np.array([*self._rois.names, None], object)
        return names[self._rois.find_innermost(cells.centres)]

    def compute_totals(self) -> tuple[Totals, ...]:
        calculator = self._calculator
        return tuple(
            {"cells": calculator.count_cells(sums), **calculator.compute_totals(sums)}
            for sums in self._sums
        )
