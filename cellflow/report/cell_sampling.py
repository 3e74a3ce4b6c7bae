"""Chooses, in one streaming pass, which of an image's cells the report shows."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple, Self

import numpy as np

from cellflow.report.rendering import encode_base64

_DENSITY_BINS, _MIN_DENSITY_BIN_PX = 72, 64
_MAX_RANDOM_CELLS = 12


class CellSummary(NamedTuple):
    """Parallel arrays with what the report needs of each cell. Sizes are in full-resolution pixels.

    `rows` count from the image's first cell. `extents` is the longest side of any mask's box, and
    `diameters` the equal-area diameter of the first mask. `scores` orders the gallery: the
    `diagnosis_score`, else the flagged classes' score, else the diameter. `values` has a column
    for each of `PartitionCells.value_columns`.
    """

    rows: np.ndarray
    centres: np.ndarray
    extents: np.ndarray
    diameters: np.ndarray
    classes: np.ndarray
    probabilities: np.ndarray
    scores: np.ndarray
    values: np.ndarray

    def take(self, indices: np.ndarray | slice) -> CellSummary:
        return CellSummary(*[array[indices] for array in self])

    @classmethod
    def join(cls, summaries: Iterable[CellSummary]) -> Self:
        return cls(*map(np.concatenate, zip(*summaries, strict=True)))


class CellSampler:
    """Keeps the `top_count` highest-scoring cells, a random sample per class, and density maps.

    The sample key is a hash of the position, so the result is independent of the chunking.
    """

    def __init__(self, image_shape: tuple[int, int], top_count: int) -> None:
        self._top_count = top_count
        self._bin_px = max(max(image_shape) / _DENSITY_BINS, _MIN_DENSITY_BIN_PX)
        self._shape = tuple(math.ceil(length / self._bin_px) for length in image_shape)
        self._counts_by_class: dict[int, np.ndarray] = {}
        self._candidates: CellSummary | None = None

    def add_cells(self, cells: CellSummary) -> None:
        bins = (cells.centres / self._bin_px).astype(int)
        indices = bins[:, 0] * self._shape[1] + bins[:, 1]
        for code in (np.flatnonzero(np.bincount(cells.classes + 1)) - 1).tolist():
            counts = np.bincount(indices[cells.classes == code], minlength=math.prod(self._shape))
            self._counts_by_class[code] = self._counts_by_class.get(code, 0) + counts
        if self._candidates is not None:
            retained = self.select_cells(_MAX_RANDOM_CELLS * len(self._counts_by_class))
            retained = retained.take(np.unique(retained.rows, return_index=True)[1])
            cells = CellSummary.join([retained, cells])
        self._candidates = cells

    def select_cells(self, example_count: int) -> CellSummary:
        """Return the top cells by descending score, then about `example_count` random ones."""
        cells = self._candidates
        assert cells is not None
        class_count = len(self._counts_by_class) or 1
        per_class = min(math.ceil(example_count / class_count), _MAX_RANDOM_CELLS)
        keys, indices = _compute_sample_keys(cells), _find_smallest(-cells.scores, self._top_count)
        for code in sorted(self._counts_by_class) if per_class else ():
            members = np.flatnonzero(cells.classes == code)
            indices += members[_find_smallest(keys[members], per_class)].tolist()
        return cells.take(np.array(indices, int))

    def select_centres(self) -> list[list[float]]:
        """Return the centres of some random cells of any class."""
        cells = self._candidates
        assert cells is not None
        indices = _find_smallest(_compute_sample_keys(cells), _MAX_RANDOM_CELLS)
        return list(cells.centres[indices].tolist())

    def encode_density(self) -> dict[str, Any]:
        """Return a byte per class and bin: 255 for the class's maximum count, and 0 for none."""
        layers = [
            [code, int(c.max()), encode_base64(np.ceil(c / c.max() * 255).astype(np.uint8))]
            for code, c in self._counts_by_class.items()
        ]
        return {"step": self._bin_px, "shape": self._shape, "layers": layers}


def _compute_sample_keys(cells: CellSummary) -> np.ndarray:
    mixed = cells.centres[:, 0] * math.sqrt(2003) + cells.centres[:, 1] * math.sqrt(3001)
    return mixed - np.floor(mixed)


def _find_smallest(values: np.ndarray, count: int) -> list[int]:
    """Return the indices of the `count` smallest values, in stable ascending order."""
    indices = np.arange(len(values))
    if len(values) > count:
        indices = indices[values <= np.partition(values, count)[count]]
    return list(indices[np.argsort(values[indices], kind="stable")[:count]].tolist())
