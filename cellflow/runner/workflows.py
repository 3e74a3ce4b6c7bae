"""The sequence of tasks for a partition: analysis, commit, and previews."""

import functools
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from cellflow.arrays.grid import Grid
from cellflow.errors import RunStoppedError
from cellflow.pipeline.resolved import ResolvedPipeline
from cellflow.readers.paths import as_path
from cellflow.runner.dispatcher import Task, Workflow
from cellflow.runner.failures import TaskError, logger
from cellflow.runner.progress import Progress
from cellflow.runner.report_update import update_previews
from cellflow.runner.tasks import slide_tasks
from cellflow.runner.tasks.batch_task import process_batch
from cellflow.runner.tasks.slide_tasks import PendingTile, Tiling
from cellflow.runner.tasks.sources import compute_input_signature
from cellflow.store import commit, files
from cellflow.store.checkpoints import get_checkpoint_name
from cellflow.store.ome_zarr import PyramidLayout
from cellflow.store.records import ImageRecord, Partition
from cellflow.store.run_directory import RunDirectory

_DEFAULT_TILES_PER_TASK, _MAX_TILES_PER_TASK = 6, 64
_WORKERS_PER_EXTRA_TILE = 8
_MIN_TASKS_PER_WORKER = 4
_RECENT_MTIME_S = 3600  # allows for clock skew between this node and the file server
_GROWTH_CHECK_DELAY_S = 2


@dataclass
class Workflows:
    """Creates the workflow of each pending partition.

    `commit_results(partition, staging)` is called once per partition, with None if no files are
    staged. If `flagged_classes` is None, no previews are made.
    """

    directory: RunDirectory
    pipeline: ResolvedPipeline
    commit_results: Callable[[Partition, Path | None], None]
    progress: Progress
    flagged_classes: tuple[str, ...] | None
    _created_at: float = field(default_factory=time.monotonic)

    def create_workflow(self, partition: Partition) -> Workflow:
        """Each record of `partition` is pending, or has already failed."""
        is_pending = any(record.status == "due" for record in partition.images)
        staging = None
        if partition.is_batch and (is_pending or partition.has_masks):
            staging = yield from self._process_batch(partition)
        elif is_pending:
            staging = yield from self._process_slide(partition)
        for record in partition.images:
            if record.status == "failed":
                if self._is_being_written(record):
                    record.status, record.permanent = "waiting", False
                    record.error = "the file is still being written"
                logger.info("%s: %s", record.image, record.error)
        self.commit_results(partition, staging)
        if finished := partition.finished:
            others = f" and {len(finished) - 1:,} more" * (len(finished) > 1)
            cell_count = sum(record.cell_count for record in finished)
            logger.info("finished %s%s: %d cells", finished[0].image, others, cell_count)
            name = get_checkpoint_name(partition)
            files.remove_tree(self.directory.checkpoints / name)
            if self.flagged_classes is not None:
                yield from update_previews(self.directory, partition, self.flagged_classes)
            files.remove_tree(self.directory.get_work_directory(name))

    def _process_batch(self, partition: Partition) -> Generator[list[Task], list[Any], Path]:
        """Retry without each image that crashes or hangs, until the task completes."""
        pending = [record for record in partition.images if record.status == "due"]
        pixel_count, classify_separately = sum(self._get_grid(r).box.area for r in pending), False
        while True:
            staging = commit.create_staging_directory(self.directory)
            try:
                [records] = yield [Task(process_batch, (partition, staging, classify_separately))]
                break
            except TaskError as error:
                files.remove_tree(staging)
                if failed := next((r for r in pending if r.image == error.image), None):
                    failed.mark_failed(error.message, permanent=False)
                elif classify_separately:
                    message = f"a batch of small images failed: {error.message}"
                    raise RunStoppedError(message) from None
                else:
                    classify_separately = True
        reused_count = sum(not self._needs_segmentation(record) for record in pending)
        self.progress.advance(
            pixel_count, computed=len(pending) - reused_count, reused=reused_count
        )
        for planned, record in zip(partition.images, records, strict=True):
            # Share these strings with the listing, instead of keeping the unpickled copies.
            record.image, record.source, record.path = planned.image, planned.source, planned.path
        partition.images = records
        return staging

    def _process_slide(self, partition: Partition) -> Generator[list[Task], list[Any], Path | None]:
        staging = commit.create_staging_directory(self.directory)
        try:
            [tiling] = yield [Task(slide_tasks.plan_tiles, (partition,))]
            yield self._create_tile_tasks(partition, tiling)
            # `partition` keeps the old record, which describes the reusable masks, until the end.
            record, tiles = tiling.record, tiling.checkpoints
            merge_task = Task(slide_tasks.merge_masks, (record, tiles, staging))
            [(record.row_count, max_extent)] = yield [merge_task]
            shards = PyramidLayout(record.height, record.width).list_shards()
            label_tasks = [
                Task(slide_tasks.write_label_shards, (record, staging, group, max_extent))
                for group in self._split_into_tasks(shards)
            ]
            table_task = Task(slide_tasks.write_cell_table, (record, tiles, staging))
            [finished_record, *_] = yield [table_task, *label_tasks]
        except TaskError as error:
            files.remove_tree(staging)
            self.progress.set_remaining(partition.name, 0, 0)
            partition.images[0].mark_failed(error.message, permanent=error.permanent)
            return None
        partition.images = [finished_record]
        return staging

    def _create_tile_tasks(self, partition: Partition, tiling: Tiling) -> list[Task]:
        name, [record] = partition.name, partition.images
        is_segmenting = self._needs_segmentation(record)
        tile_count = len(tiling.checkpoints.cores) if is_segmenting else 0
        pixel_count = sum(tile.core.area for tile in tiling.pending_tiles)
        self.progress.set_remaining(name, pixel_count, tile_count)
        if is_segmenting:
            self.progress.advance(
                0, reused=tile_count - len(tiling.pending_tiles), partition_name=name
            )

        def record_progress(tiles: Sequence[PendingTile], segmented_count: int) -> None:
            area = sum(tile.core.area for tile in tiles)
            reused_count = len(tiles) - segmented_count if is_segmenting else 0
            self.progress.advance(
                area, computed=segmented_count, reused=reused_count, partition_name=name
            )

        return [
            Task(
                slide_tasks.process_tiles,
                (partition, tiling.checkpoints.directory, tiles),
                functools.partial(record_progress, tiles),
            )
            for tiles in self._split_into_tasks(tiling.pending_tiles)
        ]

    def _split_into_tasks[Item](self, items: Sequence[Item]) -> Iterator[Sequence[Item]]:
        """Tasks grow with the worker count, to limit the driver's load, and shrink near the end."""
        worker_count, remaining_count = max(self.progress.capacity, 1), self.progress.tiles_left
        max_size = max(worker_count // _WORKERS_PER_EXTRA_TILE, _DEFAULT_TILES_PER_TASK)
        start = 0
        while start < len(items):
            size = (remaining_count - start) // (_MIN_TASKS_PER_WORKER * worker_count)
            size = min(max(size, 1), max_size, _MAX_TILES_PER_TASK)
            yield items[start : start + size]
            start += size

    def _get_grid(self, record: ImageRecord) -> Grid:
        working_mpp = self.pipeline.pipeline.working_mpp
        return Grid.from_mpp(record.height, record.width, record.mpp, working_mpp)

    def _needs_segmentation(self, record: ImageRecord) -> bool:
        return self.pipeline.fingerprints[0] not in record.stage_fingerprints

    def _is_being_written(self, record: ImageRecord) -> bool:
        """Called only for failed files, so that a complete file never waits for being recent."""
        try:
            path = as_path(record.path)
            if isinstance(path, Path) and time.time() - path.stat().st_mtime < _RECENT_MTIME_S:
                time.sleep(max(0, self._created_at + _GROWTH_CHECK_DELAY_S - time.monotonic()))
            return compute_input_signature(record.path, self.pipeline) != record.signature
        except OSError:
            return False
