"""The status that a run's driver writes, which any node that sees the directory can read."""

import socket
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from cellflow.executors.batch_system import JobQueue
from cellflow.store.run_directory import RunDirectory

HEARTBEAT_INTERVAL_S = 1.0
_SLOW_AFTER_S, _DEAD_AFTER_S = 15.0, 120.0
_HEARTBEAT_WAIT_S = 3 * HEARTBEAT_INTERVAL_S
_OUTDATED_STATUS = "status.outdated"

type Status = dict[str, Any]


def get_status_path(directory: RunDirectory) -> Path:
    return directory.state / "status.json"


def identify_process(pid: int) -> dict[str, Any]:
    """Return a process's host, id and start time. Ids alone are reused."""
    started = psutil.Process(pid).create_time()
    return {"host": socket.gethostname(), "pid": pid, "process_started": started}


def create_status(state: str) -> Status:
    return {
        "state": state,
        "cells": 0,
        "images": {"total": 0, "done": 0, "failed": 0, "waiting": 0, "absent": 0},
        "tiles": {"total": 0, "computed": 0, "reused": 0},
        "failures": [],
    }


def write_final_status(directory: RunDirectory, status: Status) -> None:
    """Write a status. On a full disk, rename the previous one so that it reads as failed."""
    try:
        directory.write_json(get_status_path(directory), status)
    except OSError:
        with suppress(OSError):
            get_status_path(directory).replace(directory.state / _OUTDATED_STATUS)
        with suppress(OSError):
            (directory.state / _OUTDATED_STATUS).touch()


def _load_status(directory: RunDirectory) -> Status:
    if status := directory.read_json(get_status_path(directory)):
        return status
    if not (outdated := directory.state / _OUTDATED_STATUS).exists():
        return create_status("interrupted")
    stat = outdated.stat()
    previous = _get_counts(directory.read_json(outdated)) if stat.st_size else {}
    error = f"cannot write to {directory.root}; is its disk full?"
    return create_status("failed") | previous | {"error": error, "heartbeat": stat.st_ctime}


def read_previous_counts(directory: RunDirectory) -> Status:
    """Return the counts of the last run, which hold until the next run has a plan."""
    return _get_counts(_load_status(directory))


def _get_counts(status: Status) -> Status:
    return {key: status[key] for key in ("cells", "images", "failures") if key in status}


def is_driver_alive(directory: RunDirectory, status: Status) -> bool:
    return _get_heartbeat_age(directory, status) is not None


def _get_heartbeat_age(directory: RunDirectory, status: Status) -> float | None:
    """Return the seconds since the driver's last heartbeat, or None if there is no live driver.

    On the driver's own node its process is checked. On any other, only its heartbeat can be.
    """
    driver = status.get("driver")
    if status.get("state") not in ("queued", "running") or not driver:
        return None
    age_s: float = time.time() - status["heartbeat"]
    if driver["host"] == socket.gethostname():
        with suppress(psutil.Error):
            process = psutil.Process(driver["pid"])
            is_same = abs(process.create_time() - driver["process_started"]) < 2
            return age_s if is_same and process.status() != psutil.STATUS_ZOMBIE else None
        return None
    if abs(age_s) > _SLOW_AFTER_S:
        # The two clocks may differ, so watch for a new heartbeat.
        deadline = time.monotonic() + _HEARTBEAT_WAIT_S
        while time.monotonic() < deadline:
            time.sleep(0.1)
            if _load_status(directory).get("heartbeat") != status["heartbeat"]:
                return 0.0
        if age_s < 0:  # the file server's clock is the next best
            age_s = time.time() - get_status_path(directory).stat().st_mtime
    return age_s if age_s < _DEAD_AFTER_S else None


def read_status(path: str | Path) -> Status:
    """Return the status of a run directory. A run whose driver has died is "interrupted"."""
    directory = RunDirectory.open(path)
    status = _load_status(directory)
    if (age_s := _get_heartbeat_age(directory, status)) is not None:
        return status | {"slow": age_s > _SLOW_AFTER_S}
    if status["state"] not in ("queued", "running", "interrupted"):
        return status
    status |= {"state": "interrupted", "seconds_left": None, "workers": 0, "wait_reason": ""}
    if "slurm_name" not in status or not directory.request.exists():
        return status
    known_ids = [status["slurm_next_job"]] if "slurm_next_job" in status else []
    jobs = JobQueue("slurm", status["slurm_name"]).list_jobs(known_ids)
    if jobs is None:  # unknown is not ended
        return status | {"state": "queued", "wait_reason": "Slurm did not respond"}
    reason = ", ".join(sorted({job.reason for job in jobs.values()} - {""}))
    if not all(job.reason for job in jobs.values()):
        reason = ""  # a driver is starting, and the reason is only that of its successor
    if jobs and all(job.is_blocked for job in jobs.values()):
        return status | {"state": "failed", "error": f"the driver job can never start: {reason}"}
    return status | {"state": "queued", "wait_reason": reason} if jobs else status
