"""The lock that allows one driver per run directory."""

import errno
import fcntl
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO

from cellflow.errors import CellflowError
from cellflow.store.run_directory import RunDirectory
from cellflow.store.status import read_status

_HANDOVER_TIMEOUT_S = 900  # `submit` holds the lock while it retries Slurm's commands


class DirectoryInUseError(CellflowError):
    """Another run holds the run directory."""


@contextmanager
def lock_directory(
    directory: RunDirectory, request_id: str | None = None, *, wait: bool = False
) -> Iterator[None]:
    """Hold a run directory for writing, with its permissions applied to new files.

    The system releases the lock of a dead driver. Some shared file systems lock within one node
    or not at all, so a queued run, or a recent heartbeat from another node, also counts as a lock.
    A submitted driver passes its `request_id`, and takes over from the process that queued it.
    With `wait`, a holder that is not a run, such as `cellflow report`, gets some time to finish.
    """
    with directory.inherit_permissions(), (directory.state / "lock").open("a") as file:
        deadline = time.monotonic() + (_HANDOVER_TIMEOUT_S if request_id or wait else 0)
        while (acquired := _try_lock(file)) is False and time.monotonic() < deadline:
            if not request_id and read_status(directory.root)["state"] in ("queued", "running"):
                break
            time.sleep(0.1)
        status = read_status(directory.root)
        driver = status.get("driver")
        is_released = acquired and driver and driver["host"] == socket.gethostname()
        is_claimed = status["state"] == "queued" or (
            status["state"] == "running" and not is_released
        )
        is_own_request = request_id and status.get("request") == request_id
        if acquired is False or (is_claimed and not is_own_request):
            owner = " (process {pid} on {host})".format(**driver) if driver else ""
            raise DirectoryInUseError(
                f"{directory.root} is in use by another run{owner}; wait for it, or stop it with "
                "`cellflow cancel`"
            )
        yield


def _try_lock(file: IO[str]) -> bool | None:
    """Return whether the lock was acquired, or None if the file system has no locks."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return False if error.errno in (errno.EAGAIN, errno.EACCES) else None
    return True
