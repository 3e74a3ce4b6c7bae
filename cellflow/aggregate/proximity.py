"""The `proximity` aggregator: distances and counts between classes, and their enrichment."""

import math
from fractions import Fraction
from itertools import combinations_with_replacement, permutations
from typing import TYPE_CHECKING

import numpy as np
from pydantic import Field
from scipy.spatial import KDTree

from cellflow.aggregate.base import aggregate_frame, divide_or_nan, require_classes
from cellflow.aggregate.neighbours import NeighbourGrid
from cellflow.stages import (
    Aggregation,
    Aggregator,
    AggregatorOutputs,
    CellSchema,
    CellTable,
    Column,
)

if TYPE_CHECKING:
    import pandas as pd


class Proximity(Aggregator):
    """Each cell's distance to and neighbour count of every class, and neighbourhood enrichment."""

    needs_mpp = True

    radius_um: float = Field(50.0, gt=0, le=500)
    """The maximum distance between the centroids of two neighbours."""

    def outputs(self, schema: CellSchema) -> AggregatorOutputs:
        classes, radius = require_classes(schema), f"{self.radius_um:g}"
        distances = [
            Column(f"distance_to_{name}_um", f"Distance to the nearest other {name} cell")
            for name in classes
        ]
        counts = [
            Column(f"count_{name}_within_{radius}um", f"Other {name} cells within {radius} µm")
            for name in classes
        ]
        enrichments = [
            Column(f"enrichment_{a}_with_{b}", f"z-score of the number of {a} and {b} neighbours")
            for a, b in combinations_with_replacement(classes, 2)
        ]
        fractions = [
            Column(f"fraction_{a}_near_{b}", f"Fraction of {a} cells with a {b} neighbour")
            for a, b in permutations(classes, 2)
        ]
        return AggregatorOutputs(cells=distances + counts, image=enrichments + fractions)

    def aggregate(self, cells: CellTable) -> Aggregation:
        points, labels, sizes = cells.get_points_um(), cells["class"], cells.count_classes()
        grid = NeighbourGrid(points, labels, len(sizes), self.radius_um)
        counts, distances = grid.query_rows(np.arange(len(points)))
        del grid
        for label, row in enumerate(distances):
            _fill_far_distances(row, points, labels == label)

        def sum_by_class(values: np.ndarray) -> np.ndarray:
            return np.bincount(labels + 1, values, len(sizes) + 1)[1:]

        edge_counts = np.array([sum_by_class(row) for row in counts])
        near_fractions = np.array([divide_or_nan(sum_by_class(row > 0), sizes) for row in counts])
        degrees = counts.sum(axis=0)[labels >= 0].astype(np.int64)
        graph = len(degrees), int(degrees.sum()), int((degrees * (degrees - 1)).sum())
        values = [
            _compute_enrichment(int(edge_counts[a, b]), sizes[sorted({a, b})].tolist(), *graph)
            for a, b in combinations_with_replacement(range(len(sizes)), 2)
        ]
        values += [near_fractions[b, a] for a, b in permutations(range(len(sizes)), 2)]
        outputs = self.outputs(cells.schema)
        return Aggregation(
            cells={
                c.name: row for c, row in zip(outputs.cells, [*distances, *counts], strict=True)
            },
            image={c.name: value for c, value in zip(outputs.image, values, strict=True)},
        )


def _fill_far_distances(distances: np.ndarray, points: np.ndarray, is_member: np.ndarray) -> None:
    """Replace NaN by the distance to the nearest other member of the class, if there is one."""
    is_missing = np.isnan(distances)
    if not (is_missing.any() and is_member.any()):
        return
    tree = KDTree(points[is_member], balanced_tree=False)
    for rows, rank in (is_missing & ~is_member, 1), (is_missing & is_member, 2):
        distances[rows] = tree.query(points[rows], [rank])[0][:, 0]
    distances[np.isinf(distances)] = np.nan


def _compute_enrichment(
    observed: int, class_sizes: list[int], cell_count: int, edge_count: int, path_count: int
) -> float:
    """Return the z-score of a join count under random permutation of the cells' classes.

    The mean and variance are exact, so this is the limit of a permutation test. `observed` counts
    the directed edges from one class to another; `class_sizes` has one entry if they are the same.
    `edge_count` counts all directed edges, and `path_count` all ordered pairs of different edges
    that leave one cell. Rational arithmetic avoids cancellation in the variance.
    """

    def get_probability(*counts: int) -> Fraction:
        """The probability that specific distinct cells are of the classes, `counts` of each."""
        matches = math.prod(map(math.perm, class_sizes, counts, strict=True))
        return Fraction(matches, math.perm(cell_count, sum(counts)) or 1)

    if len(class_sizes) == 1:
        one_edge, disjoint = get_probability(2), get_probability(4)
        overlapping = 2 * edge_count * one_edge + 4 * path_count * get_probability(3)
    else:
        one_edge, disjoint = get_probability(1, 1), get_probability(2, 2)
        adjacent = get_probability(1, 2) + get_probability(2, 1)
        overlapping = edge_count * one_edge + path_count * adjacent
    disjoint_count = edge_count**2 - 2 * edge_count - 4 * path_count
    mean = edge_count * one_edge
    variance = overlapping + disjoint_count * disjoint - mean**2
    return float(observed - mean) / math.sqrt(variance) if variance > 0 else math.nan


def compute_proximity(cells: pd.DataFrame, *, mpp: float, radius_um: float = 50.0) -> Aggregation:
    """Compute nearest-neighbour distances, neighbour counts and enrichment by class.

    Parameters
    ----------
    cells : DataFrame
        One image's cells, with the columns `x` and `y` in pixels, and `class`.
    mpp : float
        The pixel size in micrometres.
    radius_um : float
        The maximum distance between two neighbours.

    Returns
    -------
    Aggregation
        Its `cells` is a data frame with the index of `cells`.

    Examples
    --------
    >>> import pandas as pd
    >>> cells = pd.DataFrame({"x": [0, 30, 90], "y": 0, "class": ["a", "b", "b"]})
    >>> compute_proximity(cells, mpp=1.0).cells["distance_to_b_um"].tolist()
    [30.0, 60.0, 60.0]
    """
    return aggregate_frame(Proximity(radius_um=radius_um), cells, mpp)
