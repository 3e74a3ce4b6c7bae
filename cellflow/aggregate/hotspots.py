"""The `hotspots` aggregator: the circle with the highest positive fraction or class density."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import shapely
from pydantic import Field, model_validator
from scipy.spatial import KDTree

from cellflow.aggregate import base
from cellflow.aggregate.base import UM2_PER_MM2, divide_or_nan
from cellflow.aggregate.neighbours import NeighbourGrid
from cellflow.stages import (
    Aggregation,
    Aggregator,
    AggregatorOutputs,
    CellflowError,
    CellSchema,
    CellTable,
    Column,
)

if TYPE_CHECKING:
    import pandas as pd

DEFAULT_CELL_COUNT, DEFAULT_AREA_MM2 = 500, 0.2
# Every cell is a candidate centre while the circles hold at most this many cells in total.
EXHAUSTIVE_CELL_VISITS = 5_000_000
# Otherwise each circle holds this many first-pass centres, and the best are then refined.
CENTRES_PER_CIRCLE, REFINED_CIRCLES, MAX_CENTRES_PER_REFINEMENT = 8, 10, 250
QUERY_BATCH_NEIGHBOURS = 2_000_000
_MEASURES = {
    "x": "x of the centre, in pixels",
    "y": "y of the centre, in pixels",
    "radius_um": "radius",
    "cells": "number of cells",
    "count": "number of target cells",
    "share": "fraction of target cells",
    "density_per_mm2": "target cells per mm² of the circle's area within the image",
}

type CircleScorer = Callable[[np.ndarray], np.ndarray]
"""Maps the row indices of centres to the scores of their circles."""


class Hotspots(Aggregator):
    """Finds the circle of a given area or cell count that is richest in each target."""

    needs_mpp = True

    targets: tuple[str, ...] = ()
    """Classes, or columns that are 1 for a positive cell. By default the first `dab` column of
    that kind, or else every class."""
    among: tuple[str, ...] | None = None
    """The classes that are counted; empty for all. By default the tumour classes if the target is
    a `dab` column, and otherwise all."""
    area_mm2: float | None = Field(None, gt=0, le=10)
    """The circle's area. By default 0.2 for a class."""
    cell_count: int | None = Field(None, ge=1, le=5000)
    """The circle's number of cells, in place of its area. By default 500 for a column."""
    min_cells: int = Field(100, ge=1)
    """The minimum number of cells for which a positive fraction is computed."""

    @model_validator(mode="after")
    def _check_size(self) -> Self:
        if self.area_mm2 and self.cell_count:
            raise ValueError(
                f"set area_mm2 or cell_count, not both; got {self.area_mm2} and {self.cell_count}"
            )
        return self

    def outputs(self, schema: CellSchema) -> AggregatorOutputs:
        cells, image = [], []
        for target in self._resolve_targets(schema):
            self._find_counted_classes(target, schema)
            cells.append(Column(f"in_hotspot_{target}", f"1 inside the hot spot of {target}"))
            image += [
                Column(f"hotspot_{target}_{name}", f"Hot spot of {target}: {description}")
                for name, description in _MEASURES.items()
            ]
        return AggregatorOutputs(cells, image)

    def aggregate(self, cells: CellTable) -> Aggregation:
        assert cells.mpp is not None
        points, columns, outlines = cells.get_points_um(), {}, {}
        values: dict[str, Any] = {}
        for target in self._resolve_targets(cells.schema):
            is_counted, is_target = self._select_cells(target, cells)
            is_class = target in cells.schema.classes
            circle = self._find_circle(points[is_counted], is_target[is_counted], is_class)
            columns[f"in_hotspot_{target}"] = is_inside = np.zeros(len(points), bool)
            if circle is None:
                continue
            centre, squared_radius = circle
            is_inside |= np.square(points - centre).sum(axis=1) <= squared_radius
            total, count = (
                (is_inside & is_counted).sum(),
                (is_inside & is_counted & is_target).sum(),
            )
            centre_px, radius = centre / cells.mpp, math.sqrt(squared_radius)
            outline = shapely.Point(centre_px + 0.5).buffer(radius / cells.mpp)
            area_um2 = math.pi * squared_radius * _compute_fraction_in_image(outline, cells)
            density = divide_or_nan(count, area_um2 / UM2_PER_MM2)
            measures = *centre_px, radius, total, count, count / total, density
            values |= {f"hotspot_{target}_{n}": v for n, v in zip(_MEASURES, measures, strict=True)}
            outlines[f"hotspot_{target}"] = outline
        return Aggregation(columns, values, outlines=outlines)

    def _resolve_targets(self, schema: CellSchema) -> list[str]:
        if not self.targets:
            stains = [name for name in schema.columns if name.endswith("_dab_positive")]
            if not stains and not schema.classes:
                raise CellflowError(
                    "it needs cell classes or positive cells; add a --model, the dab extractor "
                    "or the gating aggregator"
                )
            return stains[:1] or list(schema.classes)
        names = {name.casefold(): name for name in (*schema.columns, *schema.classes)}
        if unknown := [target for target in self.targets if target.casefold() not in names]:
            raise CellflowError(
                f"targets names '{unknown[0]}', which is neither a column nor one of the classes "
                f"({', '.join(schema.classes) or 'none'})"
            )
        return [name if name in schema.classes else names[name.casefold()] for name in self.targets]

    def _find_counted_classes(self, target: str, schema: CellSchema) -> list[int]:
        names = self.among
        if names is None and target.endswith("_dab_positive"):
            names = tuple(base.find_tumour_classes(schema))
        return base.find_class_indices(names, schema, "among") if names else []

    def _select_cells(self, target: str, cells: CellTable) -> tuple[np.ndarray, np.ndarray]:
        """Return the masks of the counted cells and of the target cells."""
        if target in cells.schema.classes:
            labels = cells["class"]
            is_counted, is_target = labels >= 0, labels == cells.schema.classes.index(target)
        else:
            values = cells[target]
            is_counted, is_target = ~np.isnan(values), values == 1
            if (is_counted & ~is_target & (values != 0)).any():
                raise ValueError(f"targets names '{target}', which has values other than 0 and 1")
        if classes := self._find_counted_classes(target, cells.schema):
            is_counted &= np.isin(cells["class"], classes)
        return is_counted, is_target

    def _find_circle(
        self, points: np.ndarray, is_target: np.ndarray, is_class: bool
    ) -> tuple[np.ndarray, float] | None:
        """Return the centre and squared radius of the best circle, or None if there is none."""
        if not len(points) or (is_class and not is_target.any()):
            return None
        tree = KDTree(points, balanced_tree=False, compact_nodes=False)
        if self.cell_count or not (self.area_mm2 or is_class):
            requested = self.cell_count or DEFAULT_CELL_COUNT
            if len(points) < min(requested, self.min_cells):
                return None
            size = min(requested, len(points))
            if size == len(points):  # all circles tie, so take one that fits the cells closely
                row = int(tree.query((tree.mins + tree.maxes) / 2)[1])
            else:
                row = _search_centres(tree, _make_count_scorer(tree, is_target, size), size)
            squared_distances = np.square(points - points[row]).sum(axis=1)
            return points[row], np.partition(squared_distances, size - 1)[size - 1]
        radius = math.sqrt((self.area_mm2 or DEFAULT_AREA_MM2) * UM2_PER_MM2 / math.pi)
        grid = NeighbourGrid(points, is_target, 2, radius)

        def count_cells(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
            others, targets = grid.query_rows(rows)[0].astype(float)
            return others + targets + 1, targets + is_target[rows]

        def score_circles(rows: np.ndarray) -> np.ndarray:
            totals, counts = count_cells(rows)
            return counts if is_class else np.where(totals >= self.min_cells, counts / totals, -1)

        typical_size = count_cells(tree.indices[:: len(points) // 100 + 1])[0].mean()
        # A rare class has its hot spot at one of its own cells, which a subsample can miss.
        extra_rows = np.flatnonzero(is_target) if is_class else np.empty(0, int)
        row = _search_centres(tree, score_circles, int(typical_size), extra_rows)
        return (points[row], radius**2) if score_circles(np.array([row]))[0] >= 0 else None


def _compute_fraction_in_image(outline: shapely.Geometry, cells: CellTable) -> float:
    """Return the fraction of the area of `outline` that lies within the image's bounds."""
    bounds = shapely.box(0, 0, cells.width, cells.height)
    if outline.is_empty or bounds.covers(outline):
        return 1.0
    return outline.intersection(bounds).area / outline.area


def _make_count_scorer(tree: KDTree, is_target: np.ndarray, size: int) -> CircleScorer:
    def score_circles(rows: np.ndarray) -> np.ndarray:
        batches = np.array_split(rows, len(rows) * size // QUERY_BATCH_NEIGHBOURS + 1)
        neighbours = (tree.query(tree.data[batch], size)[1].reshape(-1, size) for batch in batches)
        return np.concatenate([is_target[indices].sum(axis=1) for indices in neighbours])

    return score_circles


def _search_centres(
    tree: KDTree, score_circles: CircleScorer, circle_size: int, extra_rows: Any = ()
) -> int:
    """Return the row whose circle has the highest score; among equals, the first that is tried."""
    if tree.n * circle_size <= EXHAUSTIVE_CELL_VISITS:
        return int(score_circles(np.arange(tree.n)).argmax())
    stride = max(circle_size // CENTRES_PER_CIRCLE, 1)
    # Consecutive points of a k-d tree are close together, so this sample is spatially even.
    rows = tree.indices[::stride]
    rows = np.union1d(rows, extra_rows[:: len(extra_rows) // len(rows) + 1]).astype(int)
    best = rows[np.argsort(-score_circles(rows), kind="stable")[:REFINED_CIRCLES]]
    nearby = tree.query(tree.data[best], min(2 * stride, tree.n))[1]
    rows = np.union1d(best, nearby[:, :: 2 * stride // MAX_CENTRES_PER_REFINEMENT + 1])
    return int(rows[score_circles(rows).argmax()])


def find_hotspots(cells: pd.DataFrame, *, mpp: float, **parameters: Any) -> Aggregation:
    """Find the circle with the highest positive fraction or class density.

    Parameters
    ----------
    cells : DataFrame
        One image's cells, with the columns `x` and `y` in pixels, and `class` or a target column.
    mpp : float
        The pixel size in micrometres.
    **parameters
        The fields of `Hotspots`.

    Returns
    -------
    Aggregation
        Its `cells` is a data frame with the index of `cells`.

    Examples
    --------
    >>> import pandas as pd
    >>> cells = pd.DataFrame({"x": [0, 50, 90, 99], "y": 0, "ki67": [1, 0, 1, 1]})
    >>> find_hotspots(cells, mpp=1.0, targets=["ki67"], cell_count=2).image["hotspot_ki67_x"]
    90.0
    """
    return base.aggregate_frame(Hotspots(**parameters), cells, mpp)
