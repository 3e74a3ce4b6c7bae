"""A uniform grid index over cell centres."""

import math

import numpy as np

from cellflow.arrays.box import Box

# Bucket keys then fit in uint16, which NumPy sorts in linear time.
_MAX_BUCKETS_PER_AXIS = 256
_MIN_BUCKET_SIZE = 128
_HASH_BITS, _HASH_FACTOR = 20, 2654435761


def _hash_points(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return (x.view(np.uint32) * _HASH_FACTOR + y.view(np.uint32)) * _HASH_FACTOR >> 32 - _HASH_BITS


class SpatialIndex:
    """Points at `x`, `y` in an image of `height` by `width` pixels, at 12 bytes each.

    `peak_density` is the 99th percentile of the points per pixel in the occupied buckets.
    """

    def __init__(self, x: np.ndarray, y: np.ndarray, height: int, width: int) -> None:
        self.x, self.y = x.astype(np.float32), y.astype(np.float32)
        extent = max(height, width)
        self.bucket_size = max(math.ceil(extent / _MAX_BUCKETS_PER_AXIS), _MIN_BUCKET_SIZE)
        self._stride = math.ceil(extent / self.bucket_size)
        keys = self._to_buckets(self.y) * self._stride + self._to_buckets(self.x)
        self._order = np.argsort(keys, kind="stable").astype(np.int32)
        counts = np.bincount(keys, minlength=self._stride**2)
        self._starts = np.concatenate([[0], np.cumsum(counts)])
        peak_count = np.percentile(counts[counts > 0], 99) if len(keys) else 1
        self.peak_density = float(peak_count) / self.bucket_size**2
        self.nbytes = 3 * self.x.nbytes + self._starts.nbytes

    def _to_buckets(self, coordinates: np.ndarray) -> np.ndarray:
        return (coordinates / self.bucket_size).clip(0, self._stride - 1).astype(np.uint16)

    def query_box(self, box: Box) -> np.ndarray:
        """Return the ascending rows of the points in `box`."""
        top, left, bottom, right = self._to_buckets(np.array(box, np.float32)).tolist()
        offsets = range(top * self._stride, (bottom + 1) * self._stride, self._stride)
        runs = [self._order[self._starts[i + left] : self._starts[i + right + 1]] for i in offsets]
        rows = np.sort(np.concatenate(runs)).astype(np.intp)  # other index types are slower
        x, y = self.x.take(rows), self.y.take(rows)
        return rows[(y >= box.top) & (y < box.bottom) & (x >= box.left) & (x < box.right)]

    def find_equal(self, positions: np.ndarray) -> list[int | None]:
        """Return the row at each (x, y) of `positions`, compared in float32, or else None."""
        x, y = positions.astype(np.float32).T
        # A table of hashes excludes almost every other point in one pass.
        is_requested = np.zeros(2**_HASH_BITS, bool)
        is_requested[_hash_points(x, y)] = True
        rows = np.flatnonzero(is_requested[_hash_points(self.x, self.y)])
        candidates = zip(self.x[rows].tolist(), self.y[rows].tolist(), strict=True)
        row_by_position = dict(zip(candidates, rows.tolist(), strict=True))
        return list(map(row_by_position.get, zip(x.tolist(), y.tolist(), strict=True)))

    def find_nearest(self, x: float, y: float, radius: float, count: int = 1) -> np.ndarray:
        """Return the rows of up to `count` points within `radius`, nearest first."""
        rows = self.query_box(Box(int(y), int(x), int(y), int(x)).pad(math.ceil(radius) + 1))
        distances = np.hypot(self.x[rows] - x, self.y[rows] - y)
        nearest = np.argsort(distances)[:count]
        return rows[nearest[distances[nearest] <= radius]]
