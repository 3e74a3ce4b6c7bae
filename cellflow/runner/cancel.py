"""`cellflow cancel`, which signals through the run directory and so works from any node."""

import time
from pathlib import Path

from cellflow.errors import CellflowError
from cellflow.executors import batch_system
from cellflow.store.run_directory import RunDirectory
from cellflow.store.status import get_status_path, is_driver_alive, read_status

_TIMEOUT_S = 90


def cancel(path: str | Path) -> bool:
    """Stop the run and its jobs, and wait for them. Returns whether a run was active."""
    directory = RunDirectory.open(path)
    was_active = read_status(path)["state"] in ("queued", "running")
    directory.request.unlink(missing_ok=True)
    deadline = time.monotonic() + _TIMEOUT_S
    while is_driver_alive(directory, status := directory.read_json(get_status_path(directory))):
        if time.monotonic() > deadline:
            driver = "process {pid} on {host}".format(**status["driver"])
            raise CellflowError(
                f"the driver ({driver}) has not responded in {_TIMEOUT_S} s; "
                "it will stop when it does"
            )
        directory.cancel_request.touch()
        time.sleep(0.2)
    if system := status.get("batch_system") or ("slurm_name" in status and "slurm"):
        # A driver that has just stopped is still running its --on-finish command.
        excluded = status.get("slurm_job") if status["state"] == "cancelled" else None
        known_ids = [status["slurm_next_job"]] if "slurm_next_job" in status else []
        for role in (batch_system.DRIVER_ROLE, batch_system.WORKER_ROLE):
            name = batch_system.make_job_name(directory.root, role)
            queue = batch_system.JobQueue(system, name, tuple(status.get("batch_clusters", ())))
            job_ids = queue.list_jobs(known_ids) or ()
            queue.cancel_jobs([i for i in job_ids if i.partition(";")[0] != excluded])
    if was_active and status["state"] not in ("done", "cancelled"):
        with directory.inherit_permissions():
            directory.write_json(get_status_path(directory), status | {"state": "cancelled"})
    return was_active
