"""Workflows that copy stored results without applying a pipeline to them."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import pyarrow.parquet as pq

from cellflow.errors import RunStoppedError
from cellflow.runner.dispatcher import Task, Workflow
from cellflow.runner.failures import TaskError
from cellflow.runner.planning.plan import Plan
from cellflow.runner.report_update import update_previews
from cellflow.runner.tasks.slide_tasks import write_label_shards
from cellflow.runner.tasks.worker_config import TaskContext
from cellflow.store import commit, stored_cells
from cellflow.store.corrections import Correction
from cellflow.store.partition_writer import PartitionWriter
from cellflow.store.records import ImageRecord, Partition
from cellflow.store.run_directory import RunDirectory


def copy_partition(
    directory: RunDirectory,
    partition: Partition,
    commit_results: Callable[[Partition, Path], None],
    flagged_classes: tuple[str, ...] | None,
) -> Workflow:
    """Write and commit a partition that holds some or all of the images of its source."""
    staging = commit.create_staging_directory(directory)
    if partition.has_masks:
        try:
            [partition.images] = yield [Task(stage_partition_copy, (partition, staging))]
        except TaskError as error:
            raise _make_copy_error(partition, error) from None
    commit_results(partition, staging)
    if partition.has_table and flagged_classes is not None:
        yield from update_previews(directory, partition, flagged_classes)


def convert_table(partition: Partition, target: Path) -> Workflow:
    """Write a stored partition's table to `target`, with the run's schema."""
    try:
        yield [Task(stage_table_copy, (partition, target))]
    except TaskError as error:
        raise _make_copy_error(partition, error) from None


def correct_table(partition: Partition, plan: Plan, target: Path) -> Workflow:
    """Write a committed partition's table to `target` with its corrections; update its records."""
    log = plan.corrections
    corrections = {record.image: log.list_corrections(record) for record in partition.finished}
    arguments = partition, corrections, plan.added_classes, target
    try:
        [partition.images] = yield [Task(stage_corrected_table, arguments)]
    except TaskError as error:
        image = partition.images[0].image
        raise RunStoppedError(f"cannot apply the corrections of {image}: {error.message}") from None
    for record in partition.finished:
        previous = record.corrections_digest
        record.corrections_digest = digest = plan.compute_corrections_digest(record)
        has_corrections = previous.partition("/")[0] or digest.partition("/")[0]
        if has_corrections and not plan.is_outdated(partition):
            record.preview_metrics = ()  # marks the previews as stale


def stage_corrected_table(
    context: TaskContext,
    partition: Partition,
    corrections: Mapping[str, Sequence[Correction]],
    added_classes: Sequence[str],
    target: Path,
) -> list[ImageRecord]:
    """Stage the table, and return the records with their new totals."""
    from cellflow.store.corrected_table import write_corrected_table

    def start_image(image: str) -> None:
        context.watchdog.start_step(image, "applying corrections")

    start_image("")
    fingerprints = context.pipeline.fingerprints
    is_current = all(record.stage_fingerprints == fingerprints for record in partition.finished)
    pipeline = context.pipeline if is_current else None
    write_corrected_table(
        context.directory,
        partition,
        corrections,
        added_classes,
        context.schema,
        pipeline,
        target,
        start_image,
    )
    return partition.images


def _make_copy_error(partition: Partition, error: TaskError) -> RunStoppedError:
    image = partition.images[0].image
    return RunStoppedError(f"cannot copy the stored results of {image}: {error.message}")


def stage_table_copy(context: TaskContext, partition: Partition, target: Path) -> None:
    context.watchdog.start_step("", "copying the cell table")
    stored_cells.copy_table(context.directory, partition, context.schema, target)


def stage_partition_copy(
    context: TaskContext, partition: Partition, staging: Path
) -> list[ImageRecord]:
    """Stage the table, masks and labels. Returns the records, with their new label offsets."""
    directory = context.directory
    if partition.has_table:
        stage_table_copy(context, partition, staging / commit.TABLE)
    writer = PartitionWriter(directory, staging, partition.images)
    if partition.is_batch:
        writer.write_batch(stored_cells.load_stored_cells(directory, partition, context.schema))
        return partition.images
    with pq.ParquetFile(directory.get_masks_path(partition.source)) as file:
        groups = (file.read_row_group(i, use_threads=False) for i in range(file.num_row_groups))
        _, max_extent = writer.write_masks(file.schema_arrow, groups)
    shards = writer.layout.list_shards()
    write_label_shards(context, partition.images[0], staging, shards, max_extent)
    return partition.images
