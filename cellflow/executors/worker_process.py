"""`python -m cellflow.executors.worker_process ADDRESS ...`: `dask worker`, with our settings."""

import logging
import multiprocessing
import os
import shutil
import socket
import ssl
import sys
import threading
import time
from pathlib import Path
from urllib.parse import urlsplit

from cellflow.executors.resources import SINGLE_THREAD_ENVIRONMENT
from cellflow.executors.tls import CERTIFICATE, KEY, IsolatedSocket
from cellflow.executors.watchdog import MANAGED_WORKER_VARIABLE, Watchdog

LOCAL_DIRECTORY_VARIABLE = "CELLFLOW_LOCAL_CLUSTER"
LOOPBACK = "127.0.0.1"
_CONNECT_TIMEOUT_S = 30

# By default glibc returns each tile's arrays to the kernel, and page-faults them in again.
_MALLOC_ENVIRONMENT = {
    "MALLOC_ARENA_MAX": "1",
    "MALLOC_MMAP_THRESHOLD_": str(2**25),
    "MALLOC_TRIM_THRESHOLD_": str(2**28),
}
DASK_CONFIG = {
    # TLS does not cover the HTTP ports, whose default routes serve logs.
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
    # The driver retries lost tasks, because only it can tell which task crashed the worker.
    "distributed.scheduler.allowed-failures": 0,
    "distributed.scheduler.worker-ttl": "1 hour",
    "distributed.scheduler.active-memory-manager.start": False,
    # Workers store no results, so spilling frees nothing and a paused worker never resumes.
    "distributed.worker.memory.target": False,
    "distributed.worker.memory.spill": False,
    "distributed.worker.memory.pause": False,
    "distributed.worker.memory.monitor-interval": "250ms",
    "distributed.worker.profile.enabled": False,
    # These logs keep recent messages, and with them the records in each task's arguments.
    "distributed.admin.low-level-log-length": 0,
    "distributed.admin.tick.interval": "500ms",
    "distributed.admin.tick.limit": "1 hour",
    "distributed.admin.system-monitor.interval": "5s",
    "distributed.admin.system-monitor.gil.enabled": False,
    "distributed.nanny.pre-spawn-environ": {
        **SINGLE_THREAD_ENVIRONMENT,
        **_MALLOC_ENVIRONMENT,
        MANAGED_WORKER_VARIABLE: "1",
    },
}


def build_security_arguments(key_directory: Path) -> list[str]:
    """Return the worker options that enable TLS and restrict the HTTP port to loopback."""
    certificate, key = str(key_directory / CERTIFICATE), str(key_directory / KEY)
    tls = ["--tls-ca-file", certificate, "--tls-cert", certificate, "--tls-key", key]
    return [*tls, "--no-dashboard", "--dashboard-address", f"{LOOPBACK}:0"]


def _exit_with_driver(local_directory: str) -> None:
    """Wait for standard input to close, which happens even if the driver gets SIGKILL."""
    os.read(sys.stdin.fileno(), 1)
    for worker in multiprocessing.active_children():
        worker.kill()
        worker.join()
    shutil.rmtree(local_directory, ignore_errors=True)
    os._exit(0)


def _require_scheduler(address: str) -> None:
    """Exit, and so release the node, unless `address` accepts a connection.

    Dask's `--death-timeout` cannot do this promptly, because it also has to cover imports.
    """
    url, deadline = urlsplit(address), time.monotonic() + _CONNECT_TIMEOUT_S
    while True:
        try:
            socket.create_connection((url.hostname, url.port or 0), _CONNECT_TIMEOUT_S).close()
            return
        except OSError as error:
            if time.monotonic() > deadline:
                sys.exit(
                    f"{socket.gethostname()} cannot connect to the driver at {address}: {error}; "
                    "if the driver is running, set host or interface in the cluster file"
                )
            time.sleep(1)


def _configure_connections() -> None:
    ssl.SSLContext.sslsocket_class = IsolatedSocket
    # Dask logs a traceback for each connection to a worker that is closing.
    logging.getLogger("tornado.application").addFilter(
        lambda record: "non-started TCPListener" not in record.getMessage()
    )


def _schedule_retirement() -> None:
    """This timer starts before Dask's, so it fires before Dask closes the worker."""
    if "--lifetime" in sys.argv:
        lifetime_s = float(sys.argv[sys.argv.index("--lifetime") + 1].removesuffix("s"))
        timer = threading.Timer(lifetime_s, Watchdog.mark_retiring)
        timer.daemon = True
        timer.start()


def main() -> None:
    os.environ.update(
        SINGLE_THREAD_ENVIRONMENT, DASK_LOGGING__DISTRIBUTED="error", DASK_LOGGING__CELLFLOW="info"
    )
    if local_directory := os.environ.pop(LOCAL_DIRECTORY_VARIABLE, None):
        threading.Thread(target=_exit_with_driver, args=(local_directory,), daemon=True).start()
    else:
        _require_scheduler(sys.argv[1])
    import dask

    dask.config.set(DASK_CONFIG)
    from distributed.cli.dask_worker import main as dask_worker

    dask_worker()


# multiprocessing imports this module as `__mp_main__` in each worker process.
if __name__ in ("__main__", "__mp_main__"):
    _configure_connections()
if __name__ == "__mp_main__":
    _schedule_retirement()
if __name__ == "__main__":
    main()
