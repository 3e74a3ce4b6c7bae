"""`cellflow submit`: start a detached driver, as a process or as a chain of Slurm jobs.

The request is a file in the run directory, so no user text is ever part of a job script.
"""

import json
import os
import signal
import subprocess
import sys
import time
import uuid
from collections.abc import Collection
from pathlib import Path
from typing import Any

from cellflow.errors import CellflowError
from cellflow.executors.batch_system import DRIVER_ROLE, PROBE_ROLE, JobQueue, make_job_name
from cellflow.executors.cluster_file import ClusterFile
from cellflow.runner.execution import get_executor_paths, read_cluster_file
from cellflow.runner.run import Inputs, as_paths, prepare_run, report_failed_start, run
from cellflow.store.lock import lock_directory
from cellflow.store.run_directory import RunDirectory
from cellflow.store.status import (
    create_status,
    get_status_path,
    identify_process,
    read_previous_counts,
)

_MODULE = "cellflow.runner.submit"
_MAX_STALLED_ATTEMPTS = 5
_RESOURCES_HINT = "check walltime, memory, queue and account in the cluster file"


def submit(inputs: Inputs, out: str | Path, *, keep_pixels: bool = False, **keywords: Any) -> str:
    """Check the command as `run` does, and start it detached. Returns its process or job."""
    try:
        cluster = prepare_run(inputs, out, **keywords).options.cluster_file
        request = {
            "id": uuid.uuid4().hex,
            "inputs": as_paths(inputs),
            "choices": keywords | {"keep_pixels": keep_pixels},
            "folder": Path.cwd(),
            "on_slurm": cluster is not None and cluster.system == "slurm",
        }
        return _start_driver(RunDirectory.create(out), request, cluster)
    except (CellflowError, OSError) as error:
        report_failed_start(out, error, keywords.get("on_finish"))
        raise


def _start_driver(
    directory: RunDirectory, request: dict[str, Any], cluster: ClusterFile | None
) -> str:
    with lock_directory(directory, wait=True):
        directory.cancel_request.unlink(missing_ok=True)
        _write_request(directory, request)
        status = create_status("queued") | {"request": request["id"], "heartbeat": time.time()}
        status |= read_previous_counts(directory)
        if cluster and request["on_slurm"]:
            job_id = _queue_first_driver(cluster, directory, request["id"])
            job, status["slurm_next_job"] = f"Slurm job {job_id}", job_id
            status["slurm_name"] = make_job_name(directory.root, DRIVER_ROLE)
        else:
            pid = _spawn_driver(directory, request["id"])
            job, status["driver"] = f"process {pid}", identify_process(pid)
        directory.write_json(get_status_path(directory), status)
    return job


def _write_request(directory: RunDirectory, request: dict[str, Any]) -> None:
    """Write the request for its owner only, since --on-finish may hold a secret."""
    previous_umask = os.umask(0o077)
    try:
        directory.write(directory.request, json.dumps(request, default=os.fspath))
    finally:
        os.umask(previous_umask)


def _build_arguments(directory: RunDirectory, request_id: str) -> list[str]:
    return ["-P", "-m", _MODULE, str(directory.root), request_id]


def _spawn_driver(directory: RunDirectory, request_id: str) -> int:
    with directory.log.open("ab") as log:
        command = [sys.executable, *_build_arguments(directory, request_id)]
        return subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, start_new_session=True
        ).pid


def _queue_first_driver(cluster: ClusterFile, directory: RunDirectory, request_id: str) -> str:
    """Queue the driver job, unless Slurm would never start it or its worker jobs."""
    probe_queue = cluster.get_queue(directory.root, PROBE_ROLE)
    probe_id = probe_queue.submit_with_retries(
        cluster.build_probe_script(get_executor_paths(directory))
    )
    reason = probe_queue.find_blocking_reason(probe_id)
    probe_queue.cancel_jobs({probe_id, *(probe_queue.list_jobs() or ())})
    if reason:
        raise CellflowError(f"the worker jobs can never start: {reason}; {_RESOURCES_HINT}")
    queue = cluster.get_queue(directory.root, DRIVER_ROLE)
    earlier_jobs = queue.list_jobs() or {}
    queue.cancel_jobs([job_id for job_id, state in earlier_jobs.items() if state.is_blocked])
    job_id = _queue_driver(cluster, directory, request_id, earlier_jobs)
    if reason := queue.find_blocking_reason(job_id):
        queue.cancel_jobs([job_id])
        hint = f"{_RESOURCES_HINT}, under [driver] too"
        raise CellflowError(f"the driver job can never start: {reason}; {hint}")
    return job_id


def _queue_driver(
    cluster: ClusterFile,
    directory: RunDirectory,
    request_id: str,
    other_ids: Collection[str],
    *options: str,
) -> str:
    directory.make_directory(directory.job_logs)
    arguments = _build_arguments(directory, request_id)
    script = cluster.build_driver_script(get_executor_paths(directory), arguments)
    queue = cluster.get_queue(directory.root, DRIVER_ROLE)
    return queue.submit_with_retries(script, "--no-requeue", *options, other_ids=other_ids)


def _queue_successor(directory: RunDirectory, request: dict[str, Any]) -> str:
    """Queue the next driver job before any work, so that it follows even a node failure."""
    status = directory.read_json(get_status_path(directory))
    cell_count, tile_count = status.get("cells"), status.get("tiles", {}).get("computed")
    is_stalled = request.get("cells") == cell_count and not tile_count
    stalled_count = request.get("stalled_count", 0) + 1 if is_stalled else 0
    if stalled_count >= _MAX_STALLED_ATTEMPTS:
        raise CellflowError(f"{_MAX_STALLED_ATTEMPTS} driver jobs in a row made no progress")
    _write_request(directory, request | {"cells": cell_count, "stalled_count": stalled_count})
    job_id = os.environ["SLURM_JOB_ID"]
    cluster = read_cluster_file(request["choices"]["cluster"])
    return _queue_driver(
        cluster, directory, request["id"], [job_id], f"--dependency=afterany:{job_id}"
    )


def _execute_request(directory: RunDirectory, request_id: str) -> int:
    """Run the request in the detached driver, and return the exit status."""
    request = directory.read_json(directory.request)
    if request.get("id") != request_id:
        return 0  # cancelled, or finished by an earlier job
    identity, keywords = {"request": request_id}, request["choices"]
    try:
        try:
            os.chdir(request["folder"])
            if request["on_slurm"]:
                identity["slurm_name"] = make_job_name(directory.root, DRIVER_ROLE)
                identity["slurm_job"] = os.environ["SLURM_JOB_ID"]
                identity["slurm_next_job"] = _queue_successor(directory, request)
        except (CellflowError, OSError) as error:
            report_failed_start(directory.root, error, keywords.get("on_finish"), request_id)
            raise
        results = run(request["inputs"], directory.root, submitted_as=identity, **keywords)
        exit_code = int(results.status["state"] != "done")
    except KeyboardInterrupt:
        return 130
    except (CellflowError, OSError) as error:
        print(error, file=sys.stderr)
        exit_code = 2
    if directory.read_json(directory.request).get("id") == request_id:
        directory.request.unlink(missing_ok=True)
    if "slurm_next_job" in identity:
        JobQueue("slurm", identity["slurm_name"]).cancel_jobs([identity["slurm_next_job"]])
    return exit_code


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.exit(_execute_request(RunDirectory.open(sys.argv[1]), sys.argv[2]))
