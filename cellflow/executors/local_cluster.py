"""A Dask cluster on this machine: TLS on loopback, and single-threaded worker processes."""

import os
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from distributed import SpecCluster

from cellflow.errors import RunStoppedError
from cellflow.executors import worker_process
from cellflow.executors.resources import get_memory_limit
from cellflow.executors.scheduler import start_scheduler
from cellflow.executors.worker_process import LOOPBACK

_SHUTDOWN_TIMEOUT_S = 5


@dataclass
class LocalWorkers:
    """A fixed number of workers under one supervisor `process`, which restarts them."""

    cluster: SpecCluster
    capacity: int
    process: subprocess.Popen
    log_file: Path
    wait_reason = ""

    def scale_workers(self, worker_count: int, count_progress: Callable[[], int]) -> None:
        if (code := self.process.poll()) is not None:
            raise RunStoppedError(f"the workers exited with status {code}; see {self.log_file}")


@contextmanager
def start_local_cluster(worker_count: int, log_file: Path) -> Iterator[LocalWorkers]:
    """Workers start as a subprocess, so that the caller's script needs no `__main__` guard."""
    with start_scheduler(host=LOOPBACK) as (cluster, key_directory):
        command = [
            *(sys.executable, "-P", "-m", worker_process.__name__, cluster.scheduler_address),
            *("--nworkers", str(worker_count), "--nthreads", "1", "--host", LOOPBACK),
            *("--memory-limit", str(get_memory_limit() // worker_count)),
            *("--local-directory", str(key_directory)),
            *worker_process.build_security_arguments(key_directory),
        ]
        environment = os.environ | {
            worker_process.LOCAL_DIRECTORY_VARIABLE: str(key_directory),
            # Killed workers leave their semaphores to the resource tracker, which would warn.
            "PYTHONWARNINGS": "ignore:resource_tracker",
            "PYTHONPATH": os.pathsep.join(filter(None, sys.path)),
        }
        with log_file.open("ab") as log:
            process = subprocess.Popen(
                command,
                env=environment,
                process_group=0,
                stdin=subprocess.PIPE,
                stdout=log,
                stderr=log,
            )
        try:
            yield LocalWorkers(cluster, worker_count, process, log_file)
        finally:
            try:
                process.communicate(timeout=_SHUTDOWN_TIMEOUT_S)  # closing stdin stops it
            except subprocess.TimeoutExpired:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.wait()
