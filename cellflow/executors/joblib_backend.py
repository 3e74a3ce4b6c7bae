"""joblib's Dask backend, on a cluster whose batch jobs must be supervised while joblib waits."""

import functools
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, Future, wait
from contextlib import contextmanager
from typing import Any

import joblib
import threadpoolctl
from distributed import KilledWorker
from joblib._dask import DaskDistributedBackend

from cellflow.errors import RunStoppedError
from cellflow.executors.dask_executor import DaskExecutor


class _SupervisedBackend(DaskDistributedBackend):
    """Retrieves results by polling. With callbacks, joblib waits forever for a killed worker."""

    supports_retrieve_callback = False
    supports_return_generator = True

    def __init__(self, executor: DaskExecutor) -> None:
        super().__init__(client=executor.client)
        self._executor, self._capacity = executor, executor.capacity
        self._submitted_count = self._retrieved_count = 0

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        # Batch workers may still be queued, and with one job joblib would bypass the backend.
        return max(self._capacity, 2)

    def submit(self, func: Any, callback: Any = None) -> Future:
        # Bound arguments travel with the task. Scattered ones would be lost with their worker.
        func.items = [(functools.partial(_call_serially, *item), (), {}) for item in func.items]
        self._submitted_count += 1
        return super().submit(func, callback)

    def retrieve_result(self, out: Future, timeout: float | None = None) -> Any:
        while not wait([out], 0.2).done:
            pending_count = self._submitted_count - self._retrieved_count
            self._executor.scale_workers(pending_count, lambda: self._retrieved_count)
        self._retrieved_count += 1
        try:
            return self.retrieve_result_callback(out.result())
        except KilledWorker, CancelledError:
            raise RunStoppedError("a worker died during training; increase its memory") from None


def _call_serially(function: Callable[..., Any], arguments: tuple, keywords: dict) -> Any:
    """One thread fixes the order of floating-point sums, also on the user's own workers."""
    with threadpoolctl.threadpool_limits(1), joblib.parallel_config("sequential"):
        return function(*arguments, **keywords)


@contextmanager
def use_joblib_backend(executor: DaskExecutor) -> Iterator[None]:
    """Send the `joblib.Parallel` calls of this context to `executor`."""
    with warnings.catch_warnings(), joblib.parallel_config(_SupervisedBackend(executor), n_jobs=-1):
        warnings.filterwarnings("ignore", "Sending large graph")
        yield
