"""Copies images to OME-Zarr on the workers. Each copy appears atomically."""

import functools
import uuid
from collections.abc import Callable, Iterable
from pathlib import Path

from cellflow.errors import RunStoppedError
from cellflow.executors.base import Executor
from cellflow.readers.pairing import to_relative_path
from cellflow.runner.dispatcher import Task, Workflow
from cellflow.runner.execution import Execution
from cellflow.runner.failures import (
    RunCancelledError,
    TaskError,
    is_disk_full,
    logger,
    to_task_error,
)
from cellflow.runner.options import RunOptions
from cellflow.runner.tasks.copy_tasks import ImageCopy, begin_copy, copy_shard, finish_copy
from cellflow.runner.tasks.sources import FILE_CHANGED, compute_input_signature
from cellflow.runner.tasks.worker_config import WorkerConfig
from cellflow.store import files, pixels
from cellflow.store.run_directory import RunDirectory

_PIXELS_PER_SECOND, _MIN_SECONDS_PER_IMAGE = 15e6, 0.03


def get_copy_path(directory: Path, image_name: str) -> Path:
    return directory / f"{to_relative_path(image_name)}.ome.zarr"


def replace_directory(source: Path, target: Path, scratch: Path) -> None:
    replaced = scratch / uuid.uuid4().hex
    target.parent.mkdir(parents=True, exist_ok=True)
    if target.exists():
        target.rename(replaced)
    source.rename(target)
    files.remove_tree(replaced)


class Copier:
    """Runs copy workflows while the caller holds the lock of `directory`.

    `failures` maps image names to error messages. `on_progress` receives the fraction copied.
    """

    def __init__(
        self,
        directory: RunDirectory,
        options: RunOptions,
        on_progress: Callable[[float], None] | None = None,
    ) -> None:
        self.directory, self.options, self._on_progress = directory, options, on_progress
        self.failures: dict[str, str] = {}
        self._total_s = self._remaining_s = 0.0

    def run_copies(self, copies: Iterable[tuple[ImageCopy, Workflow]]) -> None:
        """Run each copy's workflow, largest first. A failed copy does not stop the others."""
        copies = sorted(copies, key=lambda pair: -_estimate_seconds(pair[0]))
        self._total_s = self._remaining_s = sum(_estimate_seconds(copy) for copy, _ in copies)
        workflows = (self._catch_failure(copy, workflow) for copy, workflow in copies)
        config = WorkerConfig.create(self.directory, self.options)
        try:
            with Execution(self.directory, self.options, self._check_cancellation) as execution:
                execution.run_workflows(workflows, config, self._total_s)
        except OSError as error:
            if is_disk_full(error):
                message = f"{error.strerror}; free some space and repeat the command"
                raise RunStoppedError(message) from None
            raise

    def copy_pixels(self, copy: ImageCopy) -> Workflow:
        """Each shard is written by one task, and only the driver moves the image to its target."""
        record = copy.record
        if copy.target.exists() and not pixels.read_provenance(copy.target):
            raise TaskError(f"{copy.target} was not written by cellflow; move it")
        [(pyramid, shards)] = yield [Task(begin_copy, (copy,))]
        if shards:
            on_done = functools.partial(self._add_progress, _estimate_seconds(copy) / len(shards))
            yield [Task(copy_shard, (copy, pyramid, *shard), on_done) for shard in shards]
            yield [Task(finish_copy, (copy, pyramid))]
        else:
            self._add_progress(_estimate_seconds(copy))
        # Checking a plate once per field is too slow; the next call detects its changes.
        changed = (
            record.scene_count == 1 and compute_input_signature(record.path) != record.signature
        )
        if not changed:
            replace_directory(copy.partial_path, copy.target, self.directory.scratch)
        files.remove_tree(copy.work_directory)
        if changed:
            raise TaskError(FILE_CHANGED)

    def record_failure(self, image_name: str, message: str) -> None:
        self.failures[image_name] = message
        logger.info("%s was not copied: %s", image_name, message)

    def _catch_failure(self, copy: ImageCopy, workflow: Workflow) -> Workflow:
        try:
            yield from workflow
        except TaskError as error:
            self.record_failure(copy.record.image, error.message)
        except OSError as error:
            self.record_failure(copy.record.image, to_task_error(error).message)

    def _add_progress(self, seconds: float, result: None = None) -> None:
        self._remaining_s -= seconds
        if self._on_progress:
            self._on_progress(1 - self._remaining_s / self._total_s)

    def _check_cancellation(self, executor: Executor) -> float:
        if self.directory.cancel_request.exists():
            raise RunCancelledError("the run was cancelled")
        return 0.0


def _estimate_seconds(copy: ImageCopy) -> float:
    return max(copy.record.height * copy.record.width / _PIXELS_PER_SECOND, _MIN_SECONDS_PER_IMAGE)
