"""Exact fixed-radius neighbour queries by class, on a uniform grid."""

import numpy as np

from cellflow.stages import kernel


class NeighbourGrid:
    """An index of labelled points, in square bins that are at least `radius` wide.

    A point whose label is -1 is not a neighbour.
    """

    def __init__(self, points: np.ndarray, labels: np.ndarray, label_count: int, radius: float):
        self.radius, self.label_count = float(radius), label_count
        self._origin = points.min(axis=0) if len(points) else np.zeros(2)
        extent = points.max(axis=0) - self._origin if len(points) else np.zeros(2)
        # Wider bins keep their number linear in the number of points. The factor covers rounding.
        point_count = max(len(points), 1)
        min_sizes = np.sqrt(extent.prod() / point_count), extent.max() / point_count
        self._bin_size = 1.000001 * max(self.radius, *min_sizes)
        self._shape = (extent / self._bin_size).astype(np.int64) + 3  # with an empty border
        rows = np.flatnonzero(labels >= 0)
        bins = self._find_bins(points[rows])
        self._rows = rows[np.argsort(bins, kind="stable")]
        self._points, self._labels = points[self._rows], labels[self._rows].astype(np.int64)
        self._starts = np.r_[0, np.bincount(bins, minlength=self._shape.prod()).cumsum()]
        self._all_points = points

    def query_rows(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Search around the points with these indices, excluding each point itself.

        Returns two float32 arrays (label, query): the number of points within `radius`, inclusive,
        and the distance to the nearest of those, which is NaN if there is none.
        """
        queries = self._all_points[rows]
        bins = self._find_bins(queries)
        counts, distances = np.empty((2, self.label_count, len(rows)), np.float32)
        _search_bins(
            (queries, rows.astype(np.int64), bins, np.argsort(bins, kind="stable")),
            (self._points, self._rows, self._labels, self._starts),
            self._shape[0],
            self.radius**2,
            counts,
            distances,
        )
        return counts, distances

    def _find_bins(self, points: np.ndarray) -> np.ndarray:
        column, row = ((points - self._origin) / self._bin_size).astype(np.int64).T + 1
        return row * self._shape[0] + column


@kernel
def _search_bins(
    queries: tuple,
    index: tuple,
    bins_per_row: int,
    squared_radius: float,
    counts: np.ndarray,
    distances: np.ndarray,
) -> None:
    """Scan the 3 x 3 bins around each query, in the order of the bins for cache locality."""
    (centres, query_rows, query_bins, order), (points, rows, labels, starts) = queries, index
    totals, nearest = np.empty(len(counts), np.int64), np.empty(len(counts))
    for query in order:
        totals[:], nearest[:] = 0, np.inf
        x, y = centres[query, 0], centres[query, 1]
        for row_offset in range(-1, 2):
            middle = query_bins[query] + row_offset * bins_per_row
            for i in range(starts[middle - 1], starts[middle + 2]):
                if rows[i] != query_rows[query]:
                    squared = (points[i, 0] - x) ** 2 + (points[i, 1] - y) ** 2
                    totals[labels[i]] += squared <= squared_radius
                    nearest[labels[i]] = min(nearest[labels[i]], squared)
        for label in range(len(totals)):
            counts[label, query] = totals[label]
            distances[label, query] = np.sqrt(nearest[label]) if totals[label] else np.nan
