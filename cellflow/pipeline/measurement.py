"""Runs an extractor and converts its size columns to physical and full-resolution units."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from cellflow.errors import CellflowError, attribute_errors
from cellflow.pipeline.config import StageConfig
from cellflow.stages import Cells, Column, Extractor, Patch, Survey

_EXPONENT_SUFFIXES = {1: "", 2: "2", 3: "3"}


class Measurer:
    """Wraps an extractor. Each column with a dimension becomes a µm column and a px column.

    Both always exist, so that one schema serves images with and without a pixel size.
    `units` has "um", "px" or "" for each of `columns`.
    """

    def __init__(self, config: StageConfig[Extractor]) -> None:
        self.config = config
        declared_columns = config.stage.columns()
        self.columns: list[Column] = []
        self.units: list[str] = []
        source_indices = []
        for index, column in enumerate(declared_columns):
            for unit in ("um", "px") if column.dimension else ("",):
                suffix = f"_{unit}{_EXPONENT_SUFFIXES[column.dimension]}" if unit else ""
                mean = column.image_mean and column.image_mean + suffix
                self.columns.append(
                    replace(column, name=column.name + suffix, image_mean=mean) if unit else column
                )
                self.units.append(unit)
                source_indices.append(index)
        self._declared_count = len(declared_columns)
        self._source_indices = np.array(source_indices, np.intp)
        self._factors: dict[tuple[float | None, float], np.ndarray] = {}

    def measure_cells(self, patch: Patch, cells: Cells, survey: Survey) -> np.ndarray:
        with attribute_errors(self.config.name):
            values = np.asarray(self.config.stage.measure(patch, cells, survey), np.float32)
            if values.shape != (expected := (len(cells), self._declared_count)):
                raise ValueError(f"measure returned shape {values.shape}, expected {expected}")
        key = patch.mpp, patch.scale
        if key not in self._factors:
            sizes = {"um": patch.mpp or np.nan, "px": patch.scale, "": 1.0}
            pairs = zip(self.units, self.columns, strict=True)
            self._factors[key] = np.array([sizes[u] ** c.dimension for u, c in pairs], np.float32)
        return values.take(self._source_indices, axis=1) * self._factors[key]


def check_unique_columns(measurers: Sequence[Measurer], reserved: Sequence[str] = ()) -> None:
    producers = dict.fromkeys(reserved, "cellflow itself")
    for measurer in measurers:
        for column in measurer.columns:
            if column.name in producers:
                raise CellflowError(
                    f"the column '{column.name}' is produced by both "
                    f"{producers[column.name]} and {measurer.config.name}"
                )
            producers[column.name] = measurer.config.name
