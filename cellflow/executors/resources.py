"""CPU and memory limits. A run uses one single-threaded process per allocated core."""

import functools
import math
import os
from collections.abc import Hashable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

SINGLE_THREAD_ENVIRONMENT = {
    **{f"{library}_NUM_THREADS": "1" for library in ("OMP", "OPENBLAS", "MKL", "NUMBA")},
    "ZARR_THREADING__MAX_WORKERS": "1",
}
_ALLOCATION_VARIABLES = (
    *("SLURM_CPUS_PER_TASK", "SLURM_CPUS_ON_NODE"),
    *("NCPUS", "NSLOTS", "LSB_DJOB_NUMPROC"),
)
_BYTES_PER_WORKER = 2**30
_CGROUP_MEMBERSHIP, _CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_restore_callbacks = ExitStack()


@functools.lru_cache(maxsize=1)
def limit_threads(cache_key: Hashable = None) -> None:
    """Limit OpenCV and the loaded BLAS and OpenMP libraries to one thread.

    Scanning the libraries is slow, so repeated calls with the same `cache_key` do nothing.
    """
    import cv2
    import threadpoolctl

    _restore_callbacks.callback(cv2.setNumThreads, cv2.getNumThreads())
    cv2.setNumThreads(1)
    _restore_callbacks.enter_context(threadpoolctl.threadpool_limits(1))


@contextmanager
def restore_thread_limits() -> Iterator[None]:
    """On exit, undo every `limit_threads` call in this process."""
    try:
        yield
    finally:
        _restore_callbacks.close()
        limit_threads.cache_clear()


def get_allocated_worker_count() -> int:
    """Return the worker count that CPU affinity, cgroups, memory and the batch system allow."""
    limits = [os.process_cpu_count() or 1, get_memory_limit() // _BYTES_PER_WORKER]
    allocations = [os.environ.get(name, "") for name in _ALLOCATION_VARIABLES]
    limits += [int(value) for value in allocations if value.isdigit()][:1]
    for values in (
        *_read_cgroup_values("cpu", "cpu.max"),
        *_read_cgroup_values("cpu", "cpu.cfs_quota_us", "cpu.cfs_period_us"),
    ):
        limits.append(math.ceil(values[0] / values[1]))
    return max(1, min(limits))


def get_memory_limit() -> int:
    """Return the memory limit in bytes.

    Dask reads only the root cgroup. Batch systems and systemd set limits on nested ones.
    """
    from distributed.system import memory_limit

    names = "memory.max", "memory.high", "memory.limit_in_bytes"
    limits = [values[0] for name in names for values in _read_cgroup_values("memory", name)]
    return min([memory_limit(), *limits])


def _read_cgroup_values(controller: str, *file_names: str) -> Iterator[list[int]]:
    """Yield the numbers in `file_names` for this process's cgroup and each of its ancestors.

    Skips cgroups that lack the files or have no limit ("max" or -1).
    """
    lines = _CGROUP_MEMBERSHIP.read_text().splitlines() if _CGROUP_MEMBERSHIP.exists() else []
    for line in lines:
        _, controllers, path = line.split(":", 2)
        if controllers and controller not in controllers.split(","):
            continue
        group = Path(path.lstrip("/"))
        for ancestor in (group, *group.parents):
            directory = _CGROUP_ROOT / controllers / ancestor  # `controllers` is empty in v2
            with suppress(OSError, ValueError):
                text = " ".join((directory / name).read_text() for name in file_names)
                if min(values := [int(word) for word in text.split()]) > 0:
                    yield values
