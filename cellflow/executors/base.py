"""The executor interface, and its in-process implementation. Importing it does not import Dask."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class ExecutorPaths:
    """Paths that a cluster uses. All but `log_file` must be visible on every node.

    `root` identifies the run in job names. `scratch` receives the TLS key.
    """

    root: Path
    scratch: Path
    log_file: Path
    job_logs: Path


class TaskFuture(Future):
    """`worker` identifies the worker that computed the result, once there is one."""

    worker: str | None = None


class Executor:
    """Runs each task synchronously in the calling process. Subclasses run them elsewhere."""

    @property
    def worker_count(self) -> int:
        """The number of connected workers."""
        return 1

    @property
    def capacity(self) -> int:
        """The maximum number of workers."""
        return 1

    @property
    def max_pending_tasks(self) -> int:
        """The number of tasks to keep submitted."""
        return 1

    @property
    def wait_reason(self) -> str:
        """The batch system's reason why jobs are pending, if it gives one."""
        return ""

    def submit(
        self, key: str, function: Callable[..., Any], *arguments: Any, worker: str | None = None
    ) -> TaskFuture:
        """Schedule `function(*arguments)`, preferably as the next task of `worker`.

        `key` must be unique. It names the task in Dask's dashboard and logs.
        """
        future = TaskFuture()
        try:
            future.set_result(function(*arguments))
        except Exception as error:
            future.set_exception(error)
        return future

    def is_lost(self, future: Future) -> bool:
        """Return whether `future` ended because its worker died."""
        return False

    def scale_workers(self, worker_count: int, count_progress: Callable[[], int]) -> None:
        """Request `worker_count` workers. Must be called several times a second.

        `count_progress` returns a number that increases whenever any task makes progress.
        Raises `CellflowError` if workers cannot be obtained, or never make progress.
        """
