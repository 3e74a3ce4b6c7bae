"""Decides whether work runs in this process or on Dask, and manages the executor's lifetime."""

import functools
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Self

from cellflow.executors.base import Executor, ExecutorPaths
from cellflow.executors.resources import get_allocated_worker_count, restore_thread_limits
from cellflow.runner.dispatcher import TaskDispatcher, Workflow
from cellflow.runner.tasks.worker_config import WorkerConfig
from cellflow.store.run_directory import RunDirectory

if TYPE_CHECKING:
    from cellflow.executors.cluster_file import ClusterFile
    from cellflow.runner.options import RunOptions

MAX_IN_PROCESS_S = 10.0  # starting workers does not pay off below this many CPU seconds
_SECONDS_PER_LOCAL_WORKER, _SECONDS_PER_BATCH_WORKER = 2.0, 25.0
_PIXELS_PER_SECOND, _IMAGES_PER_SECOND = 8e6, 200
_TICK_INTERVAL_S = 0.2


def estimate_cpu_seconds(pixel_count: float, image_count: int = 0) -> float:
    """Roughly estimate the cost of analysing images with `pixel_count` working pixels in total."""
    return pixel_count / _PIXELS_PER_SECOND + image_count / _IMAGES_PER_SECOND


def get_executor_paths(directory: RunDirectory) -> ExecutorPaths:
    return ExecutorPaths(directory.root, directory.scratch, directory.log, directory.job_logs)


def read_cluster_file(path: str | Path) -> ClusterFile:
    from pydantic import ValidationError

    from cellflow.executors.cluster_file import ClusterFile
    from cellflow.pipeline.config import describe_validation_error
    from cellflow.tables.toml_reader import read_toml

    try:
        return ClusterFile.model_validate(read_toml(Path(path)))
    except ValidationError as error:
        raise describe_validation_error(error, str(path), list(ClusterFile.model_fields)) from None


class Execution:
    """A context in which Dask is started at most once, when it is first needed.

    `on_tick(executor)` is called five times a second while workflows run. It may raise to stop
    them, and returns an estimate of the remaining CPU seconds, which scales the batch jobs.
    """

    def __init__(
        self,
        directory: RunDirectory,
        options: RunOptions,
        on_tick: Callable[[Executor], float] = lambda executor: 0.0,
    ) -> None:
        self.directory, self._on_tick = directory, on_tick
        targets = options.client, options.scheduler, options.cluster_file, options.workers
        self._target = next((target for target in targets if target is not None), None)
        self._stack = ExitStack()
        self._dask_executor: Executor | None = None
        self._ticked_at = -_TICK_INTERVAL_S

    def __enter__(self) -> Self:
        self._stack.enter_context(restore_thread_limits())
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.close()

    @property
    def has_target(self) -> bool:
        """Whether the options name workers, a cluster, a scheduler or a client."""
        return self._target is not None

    def get_executor(self, cpu_seconds: float, *, isolate: bool = False) -> Executor:
        """Return the executor for work that is estimated to take `cpu_seconds`.

        Dask is used if the options name a target, if the work exceeds `MAX_IN_PROCESS_S`, or
        with `isolate`, for code that could crash the process. It is never started for 0 seconds.
        """
        needs_dask = self.has_target or isolate or cpu_seconds > MAX_IN_PROCESS_S
        if self._dask_executor is None and cpu_seconds and needs_dask:
            from cellflow.executors.dask_executor import open_dask_executor

            target = self._target
            if target is None:
                useful_count = 1 + cpu_seconds / _SECONDS_PER_LOCAL_WORKER
                target = int(min(get_allocated_worker_count(), useful_count))
            context = open_dask_executor(target, get_executor_paths(self.directory))
            self._dask_executor = self._stack.enter_context(context)
        return self._dask_executor or Executor()

    def run_workflows(
        self,
        workflows: Iterable[Workflow],
        config: WorkerConfig,
        cpu_seconds: float,
        *,
        isolate: bool = False,
    ) -> None:
        executor = self.get_executor(cpu_seconds, isolate=isolate)
        on_poll = functools.partial(self._supervise_executor, executor)
        TaskDispatcher(config, executor, on_poll).run_workflows(workflows)

    def _supervise_executor(self, executor: Executor, dispatcher: TaskDispatcher) -> None:
        if time.monotonic() > self._ticked_at + _TICK_INTERVAL_S:
            self._ticked_at = time.monotonic()
            useful_count = int(self._on_tick(executor) / _SECONDS_PER_BATCH_WORKER)
            worker_count = max(dispatcher.submitted_count, useful_count)
            executor.scale_workers(worker_count, dispatcher.count_progress)
