"""The executor on dask.distributed: the user's cluster, or one that cellflow starts."""

import functools
import logging
import time
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import CancelledError, Future, InvalidStateError
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import dask
from distributed import Client, KilledWorker, get_worker
from distributed.comm import CommClosedError

from cellflow.errors import CellflowError, RunStoppedError
from cellflow.executors.base import Executor, ExecutorPaths, TaskFuture
from cellflow.executors.batch_cluster import BatchWorkers, start_batch_cluster
from cellflow.executors.cluster_file import ClusterFile
from cellflow.executors.local_cluster import LocalWorkers, start_local_cluster
from cellflow.executors.tls import isolate_tls_errors
from cellflow.executors.worker_process import DASK_CONFIG

_CONNECT_TIMEOUT_S = 10
_COUNT_INTERVAL_S, _STARTUP_COUNT_INTERVAL_S = 2, 0.2


class DaskExecutor(Executor):
    """`managed_workers` is None if the cluster belongs to the user."""

    def __init__(
        self, client: Client, managed_workers: LocalWorkers | BatchWorkers | None = None
    ) -> None:
        self.client, self._managed_workers = client, managed_workers
        self._worker_count, self._counted_at = 0, -float("inf")
        self._preferred_workers: dict[TaskFuture, str] = {}

    @property
    def worker_count(self) -> int:
        self._poll_workers()
        return self._worker_count

    def _poll_workers(self) -> None:
        interval_s = _COUNT_INTERVAL_S if self._worker_count else _STARTUP_COUNT_INTERVAL_S
        if time.monotonic() > self._counted_at + interval_s:
            self._check_connection()
            with suppress(CommClosedError):  # the next check detects a permanent disconnection
                thread_counts = self.client.nthreads()
                self._worker_count = sum(thread_counts.values())
                self._cancel_stranded_tasks(thread_counts)
            self._counted_at = time.monotonic()

    def _cancel_stranded_tasks(self, addresses: Collection[str]) -> None:
        """Report the tasks whose preferred worker has left as lost, so that they are retried.

        If no worker is running when Dask schedules such a task, it gives it to no later worker.
        """
        for future, address in list(self._preferred_workers.items()):
            if future.done() or address not in addresses:
                future.cancel()
                del self._preferred_workers[future]

    @property
    def capacity(self) -> int:
        return max(
            self._managed_workers.capacity if self._managed_workers else 1, self.worker_count
        )

    @property
    def max_pending_tasks(self) -> int:
        return 2 * self.capacity

    @property
    def wait_reason(self) -> str:
        return self._managed_workers.wait_reason if self._managed_workers else ""

    def submit(
        self, key: str, function: Callable[..., Any], *arguments: Any, worker: str | None = None
    ) -> TaskFuture:
        # Binding the arguments keeps Dask from traversing them in search of futures.
        call = functools.partial(_call_on_worker, function, arguments)
        affinity = {"workers": worker, "allow_other_workers": True, "priority": 1} if worker else {}
        task, future = self.client.submit(call, key=key, **affinity), TaskFuture()
        if worker:
            self._preferred_workers[future] = worker

        def propagate_cancellation(_: Future) -> None:
            if future.cancelled() and task.status == "pending" and self.client.status == "running":
                task.cancel()

        future.add_done_callback(propagate_cancellation)
        self.client.loop.add_callback(self._forward_result, task, future)
        return future

    async def _forward_result(self, task: Any, future: TaskFuture) -> None:
        """`Client.get_executor` hangs if a result is lost and its recomputation fails."""
        with suppress(InvalidStateError):  # `future` was cancelled
            try:
                future.worker, result = await self.client.gather(task, asynchronous=True)
            except CancelledError, CommClosedError:
                future.cancel()
            except BaseException as error:
                future.set_exception(error)
            else:
                future.set_result(result)

    def is_lost(self, future: Future) -> bool:
        if future.cancelled():
            self._check_connection()
            return True
        return isinstance(future.exception(), KilledWorker)

    def scale_workers(self, worker_count: int, count_progress: Callable[[], int]) -> None:
        self._check_connection()
        self._poll_workers()
        if self._managed_workers:
            self._managed_workers.scale_workers(worker_count, count_progress)

    def _check_connection(self) -> None:
        if self.client.status != "running":
            raise RunStoppedError("the connection to the Dask scheduler was lost")


def _call_on_worker(function: Callable[..., Any], arguments: tuple) -> tuple[str, Any]:
    return get_worker().address, function(*arguments)


@contextmanager
def open_dask_executor(
    target: Client | str | ClusterFile | int, paths: ExecutorPaths
) -> Iterator[DaskExecutor]:
    """`target` is a client, a scheduler address, a cluster file or a count of local workers."""
    if not isinstance(target, str | ClusterFile | int):
        yield DaskExecutor(target)
        return
    with _silence_dask_logs(), isolate_tls_errors(), ExitStack() as stack:
        if isinstance(target, str):
            yield DaskExecutor(stack.enter_context(_connect_client(target)))
            return
        stack.enter_context(dask.config.set(DASK_CONFIG))
        workers: LocalWorkers | BatchWorkers
        if isinstance(target, ClusterFile):
            workers = stack.enter_context(start_batch_cluster(target, paths))
        else:
            workers = stack.enter_context(start_local_cluster(target, paths.log_file))
        client = stack.enter_context(Client(workers.cluster, set_as_default=False))
        yield DaskExecutor(client, workers)


def _connect_client(address: str) -> Client:
    try:
        return Client(address, timeout=_CONNECT_TIMEOUT_S, set_as_default=False)
    except (OSError, ValueError, TypeError) as error:
        raise CellflowError(f"cannot reach a Dask scheduler at {address}: {error}") from None


@contextmanager
def _silence_dask_logs() -> Iterator[None]:
    """Lost workers are routine, and the run's own log records their effect."""
    with ExitStack() as stack:
        for logger in map(logging.getLogger, ("distributed", "dask_jobqueue", "tornado")):
            stack.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.CRITICAL + 1)
        yield
