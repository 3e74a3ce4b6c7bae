"""Runs classifier fits in this process, or on Dask through joblib, with identical results."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import joblib
import threadpoolctl

from cellflow.executors.resources import get_allocated_worker_count
from cellflow.runner.execution import MAX_IN_PROCESS_S, Execution
from cellflow.runner.options import RunOptions
from cellflow.store.run_directory import RunDirectory
from cellflow.store.status import create_status

LARGE_TABLE = 2**24  # a table with more values than this is not copied to each worker


class FitPool:
    def __init__(self, options: RunOptions, execution: Execution) -> None:
        self._options, self._execution = options, execution
        self._uses_dask = execution.has_target

    def run[Result](self, jobs: Sequence[Callable[[], Result]], *, values: int) -> list[Result]:
        """Call each of `jobs`, which fit a table of `values` numbers, and return their results.

        Jobs are timed in this process until the remainder justifies workers. Several jobs on a
        small table are then distributed. Otherwise the jobs are called here, and their own
        `joblib.Parallel` calls are distributed.
        """
        if self._options.progress:
            self._options.progress(create_status("running") | {"phase": "fitting", "fraction": 0.0})
        results: list[Result] = []
        remaining_s = math.inf if values > LARGE_TABLE else 0.0
        while jobs and not self._should_use_dask(remaining_s):
            started_at = time.perf_counter()
            results.append(jobs[0]())
            jobs = jobs[1:]
            remaining_s = (time.perf_counter() - started_at) * len(jobs)
        if not jobs:
            return results
        from cellflow.executors.joblib_backend import use_joblib_backend

        executor: Any = self._execution.get_executor(math.inf)
        with use_joblib_backend(executor):
            if len(jobs) > 1 and values <= LARGE_TABLE:
                return results + list(joblib.Parallel()(joblib.delayed(job)() for job in jobs))
            return results + [job() for job in jobs]

    def _should_use_dask(self, remaining_s: float) -> bool:
        self._uses_dask |= remaining_s > MAX_IN_PROCESS_S and get_allocated_worker_count() > 1
        return self._uses_dask


@contextmanager
def open_fit_pool(options: RunOptions, directory: RunDirectory) -> Iterator[FitPool]:
    with Execution(directory, options) as execution, threadpoolctl.threadpool_limits(1):
        yield FitPool(options, execution)
