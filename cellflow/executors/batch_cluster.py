"""Dask workers as batch jobs, which are scaled with the workload and replaced when they end.

Dask's `adapt` sees only connected workers. Polling the batch system also detects jobs that were
cancelled while pending, that can never start, or whose script fails.
"""

import itertools
import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from distributed import SpecCluster

from cellflow.errors import CellflowError, RunStoppedError
from cellflow.executors.base import ExecutorPaths
from cellflow.executors.batch_system import (
    WORKER_ROLE,
    BatchSystemUnavailableError,
    SubmissionError,
)
from cellflow.executors.cluster_file import ClusterFile
from cellflow.executors.scheduler import start_scheduler

_MIN_POLL_INTERVAL_S, _MAX_POLL_INTERVAL_S = 1.0, 30.0
_MAX_SUBMISSIONS_PER_POLL = 20
_IDLE_TIMEOUT_S = 30
_SUBMISSION_TIMEOUT_S = 3600
_MAX_INITIAL_FAILED_STARTS, _MAX_FAILED_STARTS = 3, 50  # before and after the first connection
_MAX_STALLED_GENERATIONS = 3
_logger = logging.getLogger("cellflow")


@dataclass
class _Job:
    """`progress` is the run's progress count when the job was submitted."""

    id: str
    progress: int


class BatchWorkers:
    """The worker jobs of one driver. `wait_reason` is why some of them are pending."""

    def __init__(
        self, config: ClusterFile, paths: ExecutorPaths, cluster: SpecCluster, key_directory: Path
    ) -> None:
        self.cluster, self.capacity, self.wait_reason = cluster, config.cores * config.max_jobs, ""
        self._config, self._paths, self._key_directory = config, paths, key_directory
        self._queue = config.get_queue(paths.root, WORKER_ROLE)
        # Both are keyed by the name that a job gives its workers.
        self._jobs: dict[str, _Job] = {}
        self._connected_names: set[str] = set()
        self._unconfirmed_name = ""  # its submission timed out, but may have been accepted
        self._serial = itertools.count()
        self._failed_start_count = self._stalled_job_count = self._progress = 0
        self._earlier_logs = set(paths.job_logs.glob("*.txt"))
        self._started_at = self._needed_at = self._poll_at = self._had_jobs_at = time.monotonic()

    def scale_workers(self, worker_count: int, count_progress: Callable[[], int]) -> None:
        now = time.monotonic()
        workers = list(self.cluster.scheduler.workers.values())
        if new_names := {_get_job_name(worker.name) for worker in workers} - self._connected_names:
            self._connected_names |= new_names
            self._failed_start_count = 0
        if now < self._poll_at:
            return
        # Poll often at first, to report a bad cluster file quickly, and then back off.
        interval_s = _MIN_POLL_INTERVAL_S + (now - self._started_at) / 30
        self._poll_at = now + min(interval_s, _MAX_POLL_INTERVAL_S)
        if (progress := count_progress()) != self._progress:
            self._progress, self._stalled_job_count = progress, 0
        job_count = min(max(math.ceil(worker_count / self._config.cores), 1), self._config.max_jobs)
        self._update_jobs(job_count)
        self._submit_jobs(min(job_count - len(self._jobs), _MAX_SUBMISSIONS_PER_POLL))
        if len(self._jobs) <= job_count:
            self._needed_at = now
        elif now > self._needed_at + _IDLE_TIMEOUT_S:
            busy_names = {_get_job_name(worker.name) for worker in workers if worker.processing}
            self._release_idle_jobs(len(self._jobs) - job_count, busy_names)

    def cancel_all_jobs(self) -> None:
        known_ids = {job.id for job in self._jobs.values()}
        self._queue.cancel_jobs(known_ids.union(self._queue.list_jobs() or ()))

    def _update_jobs(self, target_count: int) -> None:
        """Adopt an unconfirmed job, remove ended and blocked ones, and check the failure limits."""
        if not (self._jobs or self._unconfirmed_name):
            return
        known_ids = {job.id for job in self._jobs.values()}
        if (states := self._queue.list_jobs(known_ids)) is None:  # unknown is not ended
            return
        if self._unconfirmed_name and (new_ids := states.keys() - known_ids):
            self._jobs[self._unconfirmed_name] = _Job(max(new_ids), self._progress)
        self._unconfirmed_name = ""
        self.wait_reason = ", ".join(sorted({state.reason for state in states.values()} - {""}))
        blocked_reason = ""
        for name, job in list(self._jobs.items()):
            if state := states.get(job.id):
                if not state.is_blocked:
                    continue
                blocked_reason = state.reason
                self._queue.cancel_jobs([job.id])
            _logger.info(
                "job %s %s", job.id, f"is blocked: {state.reason}" if state else "has ended"
            )
            del self._jobs[name]
            if name not in self._connected_names:
                self._failed_start_count += 1
            elif job.progress == self._progress:
                self._stalled_job_count += 1
        limit = _MAX_FAILED_STARTS if self._connected_names else _MAX_INITIAL_FAILED_STARTS
        if self._failed_start_count >= limit:
            if blocked_reason:
                raise self._make_error(f"the worker jobs can never start: {blocked_reason}")
            raise self._make_error(f"jobs end before a worker connects:\n{self._read_job_log()}")
        if self._stalled_job_count >= _MAX_STALLED_GENERATIONS * target_count:
            raise RunStoppedError(
                f"{self._stalled_job_count} consecutive worker jobs ended before any task made "
                f"progress; increase walltime (now {self._config.walltime}) in the cluster file"
            )

    def _submit_jobs(self, count: int) -> None:
        """A failed submission is retried at the next poll, unless it is the first and rejected."""
        for _ in range(0 if self._unconfirmed_name else count):
            name = f"job{next(self._serial)}"
            script = self._config.build_worker_script(
                self._paths, self.cluster.scheduler_address, self._key_directory, name
            )
            try:
                self._jobs[name] = _Job(self._queue.submit_job(script), self._progress)
            except SubmissionError as error:
                if isinstance(error, BatchSystemUnavailableError):
                    self._unconfirmed_name = name
                elif not (self._jobs or self._connected_names):
                    raise
                self.wait_reason = str(error)
                _logger.info("%s; retrying", error)
                break
            _logger.info("submitted job %s", self._jobs[name].id)
        if self._jobs:
            self._had_jobs_at = time.monotonic()
        elif time.monotonic() > self._had_jobs_at + _SUBMISSION_TIMEOUT_S:
            raise self._make_error(self.wait_reason)

    def _release_idle_jobs(self, count: int, busy_names: set[str]) -> None:
        """Pending jobs are released before connected ones."""
        names = sorted(self._jobs.keys() - busy_names, key=self._connected_names.__contains__)
        self._queue.cancel_jobs([self._jobs.pop(name).id for name in names[:count]])

    def _make_error(self, message: str) -> CellflowError:
        """Before any worker has connected, the run counts as not started."""
        return RunStoppedError(message) if self._connected_names else CellflowError(message)

    def _read_job_log(self) -> str:
        """Return the last lines of the newest non-empty log of this driver's jobs."""
        logs = set(self._paths.job_logs.glob("*.txt")) - self._earlier_logs
        if not (logs := {path for path in logs if path.stat().st_size}):
            return f"they wrote nothing; check that the nodes can access {self._paths.root}"
        newest = max(logs, key=lambda path: path.stat().st_mtime)
        return "\n".join(newest.read_text(errors="replace").splitlines()[-5:])


@contextmanager
def start_batch_cluster(config: ClusterFile, paths: ExecutorPaths) -> Iterator[BatchWorkers]:
    """Start the scheduler. Jobs are submitted by `scale_workers`, and cancelled on exit."""
    paths.job_logs.mkdir(exist_ok=True)
    scheduler = start_scheduler(
        host=config.host, interface=config.interface, key_parent=paths.scratch
    )
    with scheduler as (cluster, key_directory):
        workers = BatchWorkers(config, paths, cluster, key_directory)
        workers.cancel_all_jobs()  # left by a killed driver
        try:
            yield workers
        finally:
            workers.cancel_all_jobs()


def _get_job_name(worker_name: object) -> str:
    """Dask appends "-INDEX" to the name of each worker in a job."""
    return str(worker_name).partition("-")[0]
