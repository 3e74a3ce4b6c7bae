"""Ranks the cells of the whole cohort for review."""

import heapq
import threading
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import numpy as np

from cellflow.store.records import ImageRecord, Partition
from cellflow.store.tables import TableSchema
from cellflow.viewer.cells import ParquetRows, stack_columns
from cellflow.viewer.cohort import Cohort

if TYPE_CHECKING:
    from cellflow.viewer.retraining import Preview

PAGE_SIZE, MAX_CELL_COUNT = 48, 960
_MAX_CACHED_RANKINGS = 32
_MAX_PREVIEW_CELLS, _MAX_PREVIEW_IMAGES = 20_000, 200
_CLASS_PREFIX = "class:"

type RankedCell = tuple[float, str, int]
"""A score, an image and a row of that image."""

_RANKINGS: dict[object, list[RankedCell]] = {}
_RANKING_LOCK = threading.Lock()


class Gallery:
    """Computes and caches rankings. With a preview, they cover a sample of the cells."""

    def __init__(self, cohort: Cohort, preview: Preview | None) -> None:
        self._cohort, self._preview = cohort, preview
        has_model = preview or cohort.description.get("model")
        self._classes = (
            preview.classes if preview else list(cohort.flagging.classes) if has_model else []
        )
        self.orders = {"random": "Random sample"}
        if self._classes:
            by_class = {_CLASS_PREFIX + name: f"Most typical: {name}" for name in self._classes}
            self.orders = {"uncertain": "Most uncertain"} | by_class | self.orders
        if self._classes and not preview:
            title = f"Most suspicious: {', '.join(cohort.flagging.flagged)}"
            self.orders = {"suspicious": title} | self.orders

    def rank_cells(self, order: str, image: str | None) -> list[RankedCell]:
        """Return the best `MAX_CELL_COUNT` cells of `image` or of all images, best first."""
        partitions = self._cohort.partitions
        if image:
            record = self._cohort.get_record(image)
            partitions = [p for p in partitions if any(other is record for other in p.images)]
        flagged, preview_id = self._cohort.flagging.flagged, self._preview and self._preview.id
        key = (
            order,
            image,
            flagged,
            preview_id,
            self._cohort.directory,
            *(p.name for p in partitions),
        )
        with _RANKING_LOCK:
            if key not in _RANKINGS:
                if len(_RANKINGS) >= _MAX_CACHED_RANKINGS:
                    del _RANKINGS[next(iter(_RANKINGS))]
                _RANKINGS[key] = self._compute_ranking(order, image, partitions)
            return _RANKINGS[key]

    def _compute_ranking(
        self, order: str, image: str | None, partitions: Sequence[Partition]
    ) -> list[RankedCell]:
        if self._preview and order != "random":
            records = [self._cohort.get_record(image)] if image else self._cohort.finished
            chunks = self._score_sample(self._preview, order, records)
        else:
            chunks = (chunk for p in partitions for chunk in self._score_partition(p, order, image))
        best: list[RankedCell] = []
        for name, rows, scores in chunks:
            threshold = best[0][0] if len(best) == MAX_CELL_COUNT else -np.inf
            candidates = np.flatnonzero(scores > threshold)
            if len(candidates) > MAX_CELL_COUNT:
                order_by_score = np.argpartition(scores[candidates], -MAX_CELL_COUNT)
                candidates = candidates[order_by_score[-MAX_CELL_COUNT:]]
            for score, row in zip(
                scores[candidates].tolist(), rows[candidates].tolist(), strict=True
            ):
                push = heapq.heappushpop if len(best) == MAX_CELL_COUNT else heapq.heappush
                push(best, (score, name, row))
        return sorted(best, reverse=True)

    def _score_probabilities(self, order: str, probabilities: np.ndarray) -> np.ndarray:
        if order == "uncertain":
            ordered = np.sort(probabilities, axis=1)
            return ordered[:, -2] - ordered[:, -1]
        return probabilities[:, self._classes.index(order.removeprefix(_CLASS_PREFIX))]

    def _score_partition(
        self, partition: Partition, order: str, image: str | None
    ) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
        """Yield the name, rows and scores of each image."""
        row_count = sum(record.row_count for record in partition.finished)
        table = ParquetRows(self._cohort.directory.get_table_path(partition.name), 0, row_count)
        columns = [f"p_{name}" for name in self._classes]
        if order == "random":
            seed = [row_count, *partition.name.encode()]
            scores = np.random.default_rng(seed).random(row_count, np.float32)
        elif row_count and set(table.schema.names) >= {"class", *columns}:
            chunks, schema = [], TableSchema((), tuple(self._classes), ())
            for chunk in table.iter_chunks(["class", *columns]):
                probabilities = stack_columns(chunk.select(columns))
                if order == "suspicious":
                    chunks.append(
                        self._cohort.flagging.score_cells(schema.class_codes(chunk), probabilities)
                    )
                else:
                    chunks.append(self._score_probabilities(order, probabilities))
            scores = np.concatenate(chunks)
        else:
            return
        start = 0
        for record in partition.finished:
            if image in (None, record.image):
                yield (
                    record.image,
                    np.arange(record.row_count),
                    scores[start : start + record.row_count],
                )
            start += record.row_count

    def _score_sample(
        self, preview: Preview, order: str, records: Sequence[ImageRecord]
    ) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
        records = [
            record for record in records if record.row_count and preview.is_applicable(record)
        ]
        records = records[:: 1 + len(records) // _MAX_PREVIEW_IMAGES]
        for record in records:
            cells = self._cohort.open_cells(record.image)
            rows = cells.sample_rows(_MAX_PREVIEW_CELLS // len(records))
            yield (
                record.image,
                rows,
                self._score_probabilities(order, preview.predict_rows(cells, rows)[1]),
            )
