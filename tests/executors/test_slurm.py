"""Runs on a real Slurm, whose node is in its own network namespace where that is permitted."""

import json
import os
import pwd
import shutil
import signal
import subprocess
import sys
import sysconfig
import tempfile
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
import zarr
from support.images import draw_nuclei, write_archive, write_image
from support.runs import (
    assert_same_results,
    build_environment,
    read_lines,
    read_run_status,
    run_cli,
    wait_until,
)
from support.slurm import (
    can_create_namespaces,
    cancel_all_jobs,
    enter_private_network,
    get_slurm_skip_reason,
    run_slurm_command,
    start_slurm,
)

from cellflow.arrays.jit import get_cache_root
from cellflow.store.run_directory import RunDirectory

pytestmark = pytest.mark.slow

STAGES = ("--segmenter", "blobs", "--features", "shape", "--tile-size", 128)
DEPLOY = Path(__file__).parents[2] / "deploy"
SHELL_METACHARACTERS = "o 'u\" $(touch pwned) %j 细"


@pytest.fixture(scope="module")
def node_prefix():
    """Start Slurm. The value is empty if the node has no network namespace of its own."""
    if reason := get_slurm_skip_reason():
        pytest.skip(reason)
    with ExitStack() as stack:
        prefix = stack.enter_context(enter_private_network()) if can_create_namespaces() else ()
        stack.enter_context(start_slurm(stack.enter_context(pytest.MonkeyPatch.context()), prefix))
        yield prefix


@pytest.fixture(autouse=True)
def empty_queue(node_prefix):
    yield
    cancel_all_jobs()


@pytest.fixture
def write_cluster_file(node_prefix, tmp_path):
    def write_file(lines="", directory=tmp_path):
        # The host name resolves to loopback, which the private network's node cannot reach.
        host = "" if node_prefix else 'host = "127.0.0.1"'
        path = directory / "cluster.toml"
        path.write_text(f'system = "slurm"\n{host}\ncores = 1\nmax_jobs = 2\n{lines}')
        return path

    return write_file


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    directory = write_archive(tmp_path_factory.mktemp("in"), crop_count=10, slide_count=3)
    write_image(directory / f"{SHELL_METACHARACTERS}.png", draw_nuclei(200, 200))
    return directory


def list_job_ids(role=""):
    jobs = run_slurm_command("squeue", "--all", "-h", "-t", "PD,R", "-o", "%i,%j")
    return [job.partition(",")[0] for job in jobs if job.endswith(role)]


def test_results_survive_cancelled_jobs_expiring_jobs_and_killed_driver(
    images, write_cluster_file, tmp_path
):
    out, calls = tmp_path / SHELL_METACHARACTERS, tmp_path / "calls"
    run_cli("run", images, "--out", tmp_path / "expected", *STAGES)
    cluster = write_cluster_file('walltime = "00:00:30"\n[driver]\nwalltime = "00:10:00"')
    command = ("submit", images, "--out", out, *STAGES, "--cluster", cluster)
    assert "Slurm job" in run_cli(*command, cwd=tmp_path, PROBE_DELAY=0.9, PROBE_CALLS=calls)

    def wait_for_more_tiles(count):
        target = len(read_lines(calls)) + count
        wait_until(lambda: len(read_lines(calls)) >= target)

    wait_for_more_tiles(5)
    run_slurm_command("scancel", *list_job_ids("-w"))
    wait_for_more_tiles(5)
    os.kill(read_run_status(out)["driver"]["pid"], signal.SIGKILL)
    wait_until(lambda: read_run_status(out)["state"] == "queued")
    wait_for_more_tiles(5)
    run_slurm_command("scancel", read_run_status(out)["slurm_job"])  # as its wall time would
    wait_until(lambda: read_run_status(out)["state"] not in ("queued", "running"), 400)

    assert read_run_status(out)["state"] == "done"
    last_driver_log = (out / ".cellflow/log.txt").read_text().rpartition("to process")[2]
    assert "has ended" in last_driver_log
    assert_same_results(tmp_path / "expected", out)
    wait_until(lambda: not list_job_ids(), 20)
    assert not list(tmp_path.rglob("pwned"))


def test_cancel_leaves_no_job(images, write_cluster_file, tmp_path):
    out = tmp_path / "out"
    run_cli(
        "submit", images, "--out", out, *STAGES, "--cluster", write_cluster_file(), PROBE_DELAY=1
    )
    wait_until(lambda: read_run_status(out)["workers"])
    run_cli("cancel", out)
    assert read_run_status(out)["state"] == "cancelled"
    wait_until(lambda: not list_job_ids(), 20)


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        ('queue = "nowhere"', "partition"),
        ('queue = "short"', "can never start: PartitionTimeLimit"),
        ('python = "/no/python"', "/no/python: No such file"),
        ('python = "/bin/false"', "they wrote nothing"),
    ],
)
def test_unusable_cluster_file_stops_run(images, write_cluster_file, tmp_path, lines, cause):
    directory = RunDirectory.create(tmp_path / "out")
    directory.job_logs.mkdir()
    (directory.job_logs / "old.txt").write_text("the error of an earlier run")
    options = "--out", directory.root, "--cluster", write_cluster_file(lines)
    assert cause in run_cli("run", images, *options, exit_code=2)
    assert not list_job_ids()


@pytest.mark.parametrize(
    "lines", ['[driver]\nqueue = "short"', 'queue = "short"\n[driver]\nqueue = "main"']
)
def test_submit_refuses_job_that_can_never_start(images, write_cluster_file, tmp_path, lines):
    options = "--out", tmp_path / "out", "--cluster", write_cluster_file(lines)
    assert "can never start: Partition" in run_cli("submit", images, *options, exit_code=2)
    assert read_run_status(tmp_path / "out")["state"] == "failed"
    assert not list_job_ids()


def test_status_gives_wait_reason_and_blocked_driver_is_replaced(
    images, write_cluster_file, tmp_path
):
    out = tmp_path / "out"
    command = "submit", images, "--out", out, "--cluster", write_cluster_file('queue = "down"')
    run_cli(*command)
    assert "PartitionDown" in run_cli("status", out)
    [blocked_id] = list_job_ids()
    run_slurm_command("scontrol", "update", f"JobId={blocked_id}", "Partition=short")
    wait_until(lambda: read_run_status(out)["state"] == "failed", 30)
    assert "PartitionTimeLimit" in read_run_status(out)["error"]
    run_cli(*command)
    assert len(list_job_ids()) == 1 and list_job_ids() != [blocked_id]


def test_run_stops_if_walltime_is_shorter_than_task(images, write_cluster_file, tmp_path):
    cluster = write_cluster_file('walltime = "3s"')
    cluster.write_text(cluster.read_text().replace("max_jobs = 2", "max_jobs = 1"))
    options = "--out", tmp_path / "out", *STAGES, "--cluster", cluster
    output = run_cli("run", images / "crop000.png", *options, exit_code=3, PROBE_DELAY=4)
    assert "increase walltime" in output
    assert not list_job_ids()


def create_environment(home):
    """Return the interpreter of a new virtual environment that has this one's packages."""
    interpreter = Path(sys.executable).resolve()
    subprocess.run([interpreter, "-m", "venv", "--without-pip", home / "venv"], check=True)
    [site_packages] = home.glob("venv/lib/*/site-packages")
    packages = sysconfig.get_path("purelib")
    (site_packages / "packages.pth").write_text(f"import site; site.addsitedir({packages!r})")
    return home / "venv/bin/python"


def test_ordinary_user_with_hidden_partition_and_unreliable_sbatch(write_cluster_file):
    user = pwd.getpwnam("nobody")
    with tempfile.TemporaryDirectory() as name:
        home = Path(name)
        image = write_image(home / "a.png", draw_nuclei(90, 120))
        options = "--segmenter", "whole-image", "--features", ""
        run_cli("run", image, "--out", home / "expected", *options)
        shutil.copytree(get_cache_root(), home / "cache")  # avoids compiling the kernels again
        # Every other call reports a timeout, although the job was accepted.
        (home / "sbatch").write_text(
            f"#!/bin/sh\necho 'Maintenance on 12 March'\nrmdir {home}/failed 2>/dev/null && "
            f'exec {shutil.which("sbatch")} "$@"\n{shutil.which("sbatch")} "$@" >/dev/null\n'
            f"mkdir {home}/failed; echo 'sbatch: error: Socket timed out' >&2; exit 1\n"
        )
        (home / "sbatch").chmod(0o755)
        cluster, python = write_cluster_file('queue = "hidden"', home), create_environment(home)
        subprocess.run(["chown", "-R", str(user.pw_uid), home], check=True)
        variables = {"HOME": home, "CELLFLOW_CACHE": home / "cache", "SQUEUE_PARTITION": "main"}
        environment = build_environment(PATH=f"{home}:{os.environ['PATH']}", **variables)

        def run_as_user(*arguments):
            ids = {"user": user.pw_uid, "group": user.pw_gid, "extra_groups": []}
            return subprocess.run(
                [python, "-m", "cellflow", *arguments],
                cwd=home,
                env=environment,
                capture_output=True,
                **ids,
            )

        try:
            run_as_user("--version").check_returncode()
        except PermissionError, subprocess.CalledProcessError:
            pytest.skip("other users cannot access this Python environment")
        command = "submit", image, "--out", "out", *options, "--cluster", cluster
        run_slurm_command("scontrol", "update", "PartitionName=hidden", "State=DOWN")
        run_as_user(*command).check_returncode()
        status = json.loads(run_as_user("status", "out", "--json").stdout)
        assert (status["state"], status["wait_reason"]) == ("queued", "PartitionDown")
        assert b"cancelled" in run_as_user("cancel", "out").stdout
        assert not list_job_ids()

        run_slurm_command("scontrol", "update", "PartitionName=hidden", "State=UP")
        run_as_user(*command, "--on-finish", "touch finished").check_returncode()
        wait_until((home / "finished").exists)
        assert read_run_status(home / "out")["state"] == "done"
        assert_same_results(home / "expected", home / "out")
        wait_until(lambda: not list_job_ids(), 20)


def test_ingest_runs_on_slurm(write_cluster_file, tmp_path):
    image = np.tile(draw_nuclei(101, 211), (10, 20, 1))
    path = write_image(tmp_path / "a.tif", image)
    run_cli("ingest", path, "--out", tmp_path / "z", "--cluster", write_cluster_file())
    copy = zarr.open_array(tmp_path / "z/a.tif.ome.zarr/0")
    np.testing.assert_array_equal(np.moveaxis(copy[:], 0, 2), image)


def test_sbatch_example_runs(images, tmp_path):
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    command = ["sbatch", "--wait", DEPLOY / "one-node.sbatch", images, "--out", "out"]
    subprocess.run(command, cwd=tmp_path, env=build_environment(PATH=path), check=True, timeout=300)
    assert read_run_status(tmp_path / "out")["state"] == "done"
