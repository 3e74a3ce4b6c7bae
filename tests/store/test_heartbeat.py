"""The state of a driver on a node whose clock differs from this one's, or in Slurm's queue."""

import os
import threading
import time

import pytest

from cellflow.executors.batch_system import JobQueue, JobState
from cellflow.store.run_directory import RunDirectory
from cellflow.store.status import create_status, get_status_path, read_status


@pytest.mark.parametrize("skew_s", [-3600, 3600])
def test_state_of_remote_driver_is_independent_of_clock_skew(tmp_path, monkeypatch, skew_s):
    directory, stop = RunDirectory.create(tmp_path), threading.Event()

    def write_heartbeat():
        status = create_status("running") | {"driver": {"host": "node7", "pid": 1}}
        directory.write_json(
            get_status_path(directory), status | {"heartbeat": time.time() + skew_s}
        )

    def send_heartbeats():
        while not stop.wait(0.05):
            write_heartbeat()

    write_heartbeat()
    (thread := threading.Thread(target=send_heartbeats, daemon=True)).start()
    status = read_status(tmp_path)
    stop.set()
    thread.join()
    assert (status["state"], status["slow"]) == ("running", False)
    monkeypatch.setattr("cellflow.store.status._HEARTBEAT_WAIT_S", 0)
    os.utime(get_status_path(directory), (0, time.time() - 600))
    assert read_status(tmp_path)["state"] == "interrupted"


@pytest.mark.parametrize(
    ("reasons", "expected"), [(["", "Dependency"], ""), (["Priority"], "Priority")]
)
def test_starting_driver_job_has_no_wait_reason(tmp_path, monkeypatch, reasons, expected):
    directory = RunDirectory.create(tmp_path)
    directory.write_json(directory.request, {})
    directory.write_json(get_status_path(directory), create_status("queued") | {"slurm_name": "d"})
    jobs = {str(job_id): JobState(reason) for job_id, reason in enumerate(reasons)}
    monkeypatch.setattr(JobQueue, "list_jobs", lambda *_: jobs)
    status = read_status(tmp_path)
    assert (status["state"], status["wait_reason"]) == ("queued", expected)
