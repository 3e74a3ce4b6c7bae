"""The task for a batch of small images, each of which is a single tile."""

import copy
import functools
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from cellflow.arrays.cell_batch import CellBatch
from cellflow.pipeline.config import compute_fingerprint
from cellflow.processing.process_tile import process_tile, segment_tile
from cellflow.runner.failures import to_task_error
from cellflow.runner.tasks.sources import (
    check_unchanged,
    decoded_images,
    has_stored_masks,
    iter_record_stats,
    open_resampled_image,
    store_image_stats,
)
from cellflow.runner.tasks.worker_config import TaskContext
from cellflow.store import files
from cellflow.store.checkpoints import get_checkpoint_name, read_checkpoint, write_checkpoint
from cellflow.store.partition_writer import PartitionWriter
from cellflow.store.records import ImageRecord, Partition
from cellflow.store.rois import load_rois
from cellflow.store.stored_cells import load_stored_cells

_MAX_GROUP_IMAGES, _MAX_GROUP_PIXELS, _MAX_GROUP_S = 32, 2**19, 1.0
_CHECKPOINT_INTERVAL_S = 10.0

type _CellsByImage = dict[str, CellBatch]


def process_batch(
    context: TaskContext, partition: Partition, staging: Path, classify_separately: bool
) -> list[ImageRecord]:
    """Analyse the pending images, stage the partition's files, and return its new records.

    Images are classified together, which is much faster. If that fails, a second attempt with
    `classify_separately` attributes the error to an image.
    """
    pipeline = context.pipeline
    cells = load_stored_cells(context.directory, partition, context.schema)
    # In the driver's process the records are its own, which only a commit may change.
    records = {record.image: copy.copy(record) for record in partition.images}
    checkpoints = _BatchCheckpoints(context, partition, cells)
    if not classify_separately:  # checkpointed images have not been classified
        records |= checkpoints.restore_records()
    for group in _iter_groups([record for record in records.values() if record.status == "due"]):
        _run_interleaved(
            context, [(r, _analyse_image(context, r, cells, classify_separately)) for r in group]
        )
        checkpoints.add_records(group)

    finished = [record for record in records.values() if record.status == "done"]
    context.watchdog.start_step("", "classifying")
    if not classify_separately:
        unclassified = [r for r in finished if pipeline.needs_classes(r.stage_fingerprints)]
        _classify_images(context, unclassified, cells)
    for record in finished:
        record.stage_fingerprints = pipeline.fingerprints
    context.watchdog.start_step("", "writing results")
    writer = PartitionWriter(context.directory, staging, list(records.values()))
    writer.write_batch(cells)
    _write_table(context, staging, records, cells)
    return list(records.values())


def _write_table(
    context: TaskContext, staging: Path, records: dict[str, ImageRecord], cells: _CellsByImage
) -> None:
    """Write and aggregate the table, and repeat that without any images whose aggregators fail."""
    while finished := [record for record in records.values() if record.status == "done"]:
        writer = PartitionWriter(context.directory, staging, list(records.values()))
        table_cells = CellBatch.join([cells[record.image] for record in finished])
        writer.write_table(context.schema, context.pipeline, [table_cells])
        start_image = functools.partial(context.watchdog.start_step, location="aggregating")
        if not (errors := writer.aggregate_table(context.schema, context.pipeline, start_image)):
            return
        for image, error in errors.items():
            task_error = to_task_error(error)
            records[image].mark_failed(task_error.message, permanent=task_error.permanent)


def _iter_groups(records: Sequence[ImageRecord]) -> Iterator[Sequence[ImageRecord]]:
    """Groups grow only while they are fast, because a kill loses a whole group."""
    max_area = max((record.height * record.width for record in records), default=1)
    max_size, size, start = min(max(_MAX_GROUP_PIXELS // max_area, 1), _MAX_GROUP_IMAGES), 1, 0
    while start < len(records):
        started_at = time.monotonic()
        yield records[start : start + size]
        start += size
        size = min(4 * size, max_size) if time.monotonic() - started_at < _MAX_GROUP_S else 1


def _run_interleaved(
    context: TaskContext, active: list[tuple[ImageRecord, Iterator[None]]]
) -> None:
    """Run each phase on all images before the next, which keeps its code in the CPU cache."""
    while active:
        for record, phases in active:
            context.watchdog.start_step(record.image)
            try:
                next(phases)
            except StopIteration:
                record.status = "done"
            except Exception as error:
                task_error = to_task_error(error)
                record.mark_failed(task_error.message, permanent=task_error.permanent)
        active = [(record, phases) for record, phases in active if record.status == "due"]


def _analyse_image(
    context: TaskContext, record: ImageRecord, cells: _CellsByImage, classify: bool
) -> Iterator[None]:
    """Update `record` and `cells`, yielding between phases."""
    pipeline, cached = context.pipeline, record.stage_fingerprints
    if pipeline.needs_pixels(cached):
        rois = load_rois(context.directory, record)
        is_read_again = context.config.flagged_classes is not None
        source = decoded_images.open_source(record) if is_read_again else None
        with open_resampled_image(pipeline, record, source) as image:
            yield
            batch = stored = cells[record.image] if has_stored_masks(pipeline, record) else None
            stats = yield from iter_record_stats(context, record, image)
            yield
            if stored is None and not rois:
                batch = segment_tile(image, image.grid.box, pipeline, stats)
                yield
            batch = process_tile(image, image.grid.box, pipeline, stats, rois, batch, cached)
            yield
        store_image_stats(context.directory, record, stats)
        if stored is None:
            check_unchanged(record, pipeline)
            cells[record.image], record.regions = batch, pipeline.segmenter.regions()
            record.stage_fingerprints, record.scale = pipeline.fingerprints[:1], image.grid.scale
            record.row_count, record.tile_count = len(batch), 1
    if classify and pipeline.needs_classes(cached):
        pipeline.classify(cells[record.image], pipeline.covariates(record.covariates))


def _classify_images(
    context: TaskContext, records: Sequence[ImageRecord], cells: _CellsByImage
) -> None:
    if not records:
        return
    batch = CellBatch.join([cells[record.image] for record in records])
    row_counts = [record.row_count for record in records]
    covariates = [context.pipeline.covariates(record.covariates) for record in records]
    context.pipeline.classify(batch, np.repeat(covariates, row_counts, axis=0))
    cells.update(zip((r.image for r in records), batch.split_rows(row_counts), strict=True))


class _BatchCheckpoints:
    """Saves finished images from `cells` periodically, and restores them into it."""

    def __init__(self, context: TaskContext, partition: Partition, cells: _CellsByImage) -> None:
        self._context, self._cells = context, cells
        self._directory = context.directory.checkpoints / get_checkpoint_name(partition)
        self._pending = {r.image: r for r in partition.images if r.status == "due"}
        self._unsaved: list[ImageRecord] = []
        self._saved_at = time.monotonic()

    def restore_records(self) -> dict[str, ImageRecord]:
        """Return the records of checkpointed images whose inputs have not changed since."""
        records = {}
        for name in files.list_names(self._directory):
            checkpoint = read_checkpoint(self._directory / name, self._context.pipeline.columns)
            saved = [ImageRecord.from_dict(values) for _, values in checkpoint.records]
            batches = checkpoint.cells.split_rows([record.row_count for record in saved])
            for (key, values), record, batch in zip(
                checkpoint.records, saved, batches, strict=True
            ):
                planned = self._pending.get(record.image)
                if planned and key == _compute_input_key(planned):
                    # Keys that an earlier release did not store keep their planned values.
                    record = ImageRecord.from_dict(planned.to_dict() | values)
                    if record.content_digest == planned.content_digest:
                        records[record.image], self._cells[record.image] = record, batch
        return records

    def add_records(self, records: Sequence[ImageRecord]) -> None:
        self._unsaved += [record for record in records if record.status == "done"]
        if not self._unsaved or time.monotonic() < self._saved_at + _CHECKPOINT_INTERVAL_S:
            return
        batch = CellBatch.join([self._cells[record.image] for record in self._unsaved])
        saved = [(_compute_input_key(self._pending[r.image]), r.to_dict()) for r in self._unsaved]
        with suppress(OSError):  # a full disk is reported when the results are staged
            self._directory.mkdir(parents=True, exist_ok=True)
            path, scratch = self._directory / uuid.uuid4().hex, self._context.directory.scratch
            write_checkpoint(path, batch, self._context.pipeline, scratch, saved)
        self._unsaved, self._saved_at = [], time.monotonic()


def _compute_input_key(record: ImageRecord) -> str:
    """Fingerprint a pending record's location, and everything that its results depend on."""
    inputs = record.path, record.input_root, record.input_fingerprint, record.mpp, record.covariates
    return compute_fingerprint((*inputs, record.pipeline_id, record.stage_fingerprints))
