"""One image's stored cells. Positions stay in memory; all else is read by row group."""

import functools
import itertools
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from cellflow.errors import CellflowError
from cellflow.store import masks
from cellflow.store.records import ImageRecord, Partition
from cellflow.store.run_directory import RunDirectory
from cellflow.viewer.cache import MemoryCache
from cellflow.viewer.spatial_index import SpatialIndex

_ROW_GROUP_CACHE, _COLUMN_CACHE = MemoryCache(64 * 2**20), MemoryCache(128 * 2**20)
_MAX_OPEN_TABLES = 8
_RANGE_SAMPLE_SIZE, _RANGE_PERCENTILES = 50_000, (2, 98)
_SAMPLE_BAND_COUNT, _SAMPLE_BAND_ROWS = 8, 8192
_HIT_CANDIDATE_COUNT = 8
_BOX_SIDES = ("top", "left", "height", "width")


@dataclass(frozen=True)
class Column:
    """A column of one image: numbers, or else indices into `categories` with -1 for null."""

    values: np.ndarray
    categories: Sequence[str] | None = None

    @property
    def nbytes(self) -> int:
        return self.values.nbytes

    @functools.cached_property
    def value_range(self) -> tuple[float, float]:
        """The range of the colour scale, which excludes outliers."""
        sample = self.values[:: 1 + len(self.values) // _RANGE_SAMPLE_SIZE]
        if not len(sample := sample[np.isfinite(sample)]):
            return 0.0, 1.0
        low, high = np.percentile(sample, _RANGE_PERCENTILES).tolist()
        return (low, high) if high > low else (float(sample.min()), float(sample.max()))


class _OpenTable:
    """An open Parquet file. It stays readable when applying corrections replaces its path."""

    def __init__(self, path: Path) -> None:
        self._file, self._thread_state = pa.OSFile(str(path)), threading.local()
        self._metadata = metadata = pq.read_metadata(self._file)
        sizes = [metadata.row_group(index).num_rows for index in range(metadata.num_row_groups)]
        self.group_starts, self.schema = np.cumsum([0, *sizes]), metadata.schema.to_arrow_schema()

    def read_group(self, group: int, columns: Sequence[str] | None) -> pa.Table:
        state = self._thread_state
        if not hasattr(state, "reader"):  # creating one takes longer than reading a column
            state.reader = pq.ParquetFile(self._file, metadata=self._metadata, pre_buffer=False)
        return state.reader.read_row_group(group, columns and list(columns), use_threads=False)


@functools.lru_cache(_MAX_OPEN_TABLES)
def _open_table(path: Path, signature: tuple[int, int]) -> _OpenTable:
    return _OpenTable(path)


class ParquetRows:
    """Random access to the `row_count` rows of a Parquet file from `first_row`."""

    def __init__(self, path: Path, first_row: int, row_count: int) -> None:
        stat = path.stat()
        self.key = path, (stat.st_ino, stat.st_mtime_ns)
        self._table, self._row_count = _open_table(*self.key), row_count
        self._group_starts, self.schema = self._table.group_starts - first_row, self._table.schema

    def iter_chunks(self, columns: Sequence[str]) -> Iterator[pa.Table]:
        """Yield all rows, a row group at a time, without caching them."""
        starts = self._group_starts.tolist()
        for group in range(len(starts) - 1):
            start, stop = max(starts[group], 0), min(starts[group + 1], self._row_count)
            if start < stop:
                table = self._table.read_group(group, columns)
                yield table.slice(start - starts[group], stop - start)

    def take_rows(self, rows: np.ndarray, columns: tuple[str, ...] | None = None) -> pa.Table:
        """Read `rows`, which must be ascending."""
        groups, tables = np.searchsorted(self._group_starts, rows, "right") - 1, []
        for group in np.unique(groups).tolist():
            read_group = functools.partial(self._table.read_group, group, columns)
            table = _ROW_GROUP_CACHE.get_or_compute((self.key, group, columns), read_group)
            tables.append(table.take(rows[groups == group] - self._group_starts[group]))
        if not tables:
            return self.schema.empty_table().select(columns or self.schema.names)
        return pa.concat_tables(tables)


def stack_columns(table: pa.Table) -> np.ndarray:
    """Convert numeric columns to a float32 matrix, with NaN for null."""
    return np.stack([column.to_numpy() for column in table.columns], axis=1, dtype=np.float32)


def find_rows(rows: np.ndarray, queries: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices in ascending `rows` of the `queries` that occur, and a mask of those."""
    indices = np.searchsorted(rows, queries.astype(rows.dtype))
    is_present = indices < len(rows)
    is_present[is_present] = rows[indices[is_present]] == queries[is_present]
    return indices[is_present], is_present


class ImageCells:
    """The cells of a finished image. Rows count from the image's first cell."""

    def __init__(self, directory: RunDirectory, partition: Partition, record: ImageRecord) -> None:
        def open_rows(path: Path, records: Sequence[ImageRecord]) -> ParquetRows:
            index = [other.image for other in records].index(record.image)
            return ParquetRows(path, sum(r.row_count for r in records[:index]), record.row_count)

        self.record = record
        self.table = open_rows(directory.get_table_path(partition.name), partition.finished)
        self._masks = open_rows(directory.get_masks_path(partition.name), partition.segmented)
        # Identifies the cells and their features, which corrections do not change.
        self.key = self._masks.key, record.image

    @functools.cached_property
    def index(self) -> SpatialIndex:
        def build_index() -> SpatialIndex:
            chunks = map(stack_columns, self.table.iter_chunks(["x", "y"]))
            x, y = np.vstack([np.zeros((0, 2), np.float32), *chunks]).T
            return SpatialIndex(x, y, self.record.height, self.record.width)

        return _COLUMN_CACHE.get_or_compute(self.key, build_index)

    @functools.cached_property
    def extents(self) -> np.ndarray:
        """The median and the maximum size of a sample of cells, in full-resolution pixels."""

        def measure_extents() -> np.ndarray:
            count = self.record.row_count
            if not count:
                return np.ones(2)
            table = self._masks.take_rows(np.arange(count // 2, min(count // 2 + 2000, count)))
            sides = [f"{r}.{side}" for r in self.record.regions for side in ("height", "width")]
            sizes = stack_columns(table.select(sides)) * self.record.scale
            return np.array([np.median(sizes[:, :2]), sizes.max()], float).clip(1)

        return _COLUMN_CACHE.get_or_compute((self.key, "extents"), measure_extents)

    def read_column(self, name: str) -> Column:
        if name not in self.table.schema.names:
            raise CellflowError(f"the cell table of {self.record.image} has no column '{name}'")
        return _COLUMN_CACHE.get_or_compute(
            (self.table.key, self.record.image, name), lambda: self._decode_column(name)
        )

    def _decode_column(self, name: str) -> Column:
        column_type, chunks = self.table.schema.field(name).type, self.table.iter_chunks([name])
        if pa.types.is_floating(column_type) or pa.types.is_integer(column_type):
            arrays = [chunk[name].to_numpy().astype(np.float32) for chunk in chunks]
            return Column(np.concatenate([np.zeros(0, np.float32), *arrays]))
        codes: dict[str, int] = {}
        arrays = [np.zeros(0, np.int16)]
        for chunk in chunks:
            encoded = chunk[name].cast(pa.string()).combine_chunks()
            encoded = encoded.dictionary_encode(null_encoding="encode")
            texts = encoded.dictionary.to_pylist()
            lookup = [-1 if text is None else codes.setdefault(text, len(codes)) for text in texts]
            arrays.append(np.array(lookup, np.int16)[encoded.indices.to_numpy()])
        categories = sorted(codes)
        ranks = np.array([*np.argsort([codes[text] for text in categories]), -1], np.int16)
        return Column(ranks[np.concatenate(arrays)], categories)

    def sample_rows(self, max_count: int) -> np.ndarray:
        """Return ascending rows from a few bands of the image, so that few row groups are read."""
        count = self.record.row_count
        band_starts = np.linspace(0, count, _SAMPLE_BAND_COUNT + 1, dtype=int).tolist()
        bands = itertools.pairwise(band_starts)
        rows = np.concatenate([np.arange(a, min(a + _SAMPLE_BAND_ROWS, b)) for a, b in bands])
        return np.sort(np.random.default_rng(0).permutation(rows)[:max_count])

    def read_boxes(self, rows: np.ndarray, region: str) -> np.ndarray:
        """Return the top, left, height and width of ascending `rows`, at full resolution."""
        table = self._take_masks(rows, region).drop_columns(f"{region}.mask")
        return stack_columns(table) * self.record.scale

    def _take_masks(self, rows: np.ndarray, region: str) -> pa.Table:
        return self._masks.take_rows(rows, tuple(f"{region}.{n}" for n in (*_BOX_SIDES, "mask")))

    def read_centres(self, rows: np.ndarray) -> np.ndarray:
        """Return the exact (y, x) of ascending `rows`. The index has them in float32."""
        table = self.table.take_rows(rows, ("y", "x"))
        return np.column_stack([column.to_numpy() for column in table.columns])

    def trace_contours(
        self, rows: np.ndarray, region: str, upsampling: int
    ) -> list[Sequence[np.ndarray]]:
        """Return the OpenCV contours of each of the ascending `rows`, in upsampled mask pixels.

        Contours pass through boundary pixel centres, so `upsampling` moves them towards the edge.
        """
        table = self._take_masks(rows, region)
        sides = (column.to_numpy().tolist() for column in table.columns[:-1])
        packed = masks.get_column_bytes(table[f"{region}.mask"])
        bits, start, contours = np.unpackbits(packed, bitorder="little"), 0, []
        mode = cv2.RETR_LIST, cv2.CHAIN_APPROX_SIMPLE
        for top, left, height, width in zip(*sides, strict=True):
            mask = bits[start : start + height * width].reshape(height, width)
            start += (mask.size + 7) // 8 * 8
            if mask.size and upsampling > 1:
                mask = cv2.resize(mask * 255, None, fx=upsampling, fy=upsampling) >> 7
            offset = left * upsampling, top * upsampling
            contours.append(cv2.findContours(mask, *mode, offset=offset)[0] if mask.size else ())
        return contours

    def trace_outlines(
        self, rows: np.ndarray, region: str, upsampling: int = 1
    ) -> list[list[np.ndarray]]:
        """Return the (x, y) rings of each of the ascending `rows`, in full-resolution pixels."""
        factor = self.record.scale / upsampling
        return [
            [(contour[:, 0] + 0.5) * factor for contour in contours]
            for contours in self.trace_contours(rows, region, upsampling)
        ]

    def find_cell(self, x: float, y: float, tolerance: float) -> np.ndarray:
        """Return the row of the cell that contains a point, or is nearest within `tolerance`.

        The result has one item or none. The origin of `x` and `y` is the first pixel's centre.
        """
        radius = max(self.extents[1], tolerance)
        rows = np.sort(self.index.find_nearest(x, y, radius, _HIT_CANDIDATE_COUNT))
        best_rows, best_depth, point = rows[:0], -tolerance, (x + 0.5, y + 0.5)
        for region in self.record.regions:
            for index, rings in enumerate(self.trace_outlines(rows, region)):
                for ring in rings:
                    depth = cv2.pointPolygonTest(ring.astype(np.float32), point, True)
                    if depth > best_depth:
                        best_rows, best_depth = rows[index : index + 1], depth
            if best_depth >= 0:
                break
        return best_rows
