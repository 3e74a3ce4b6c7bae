import asyncio
import shutil
import socket
import subprocess
import sys
import urllib.error
import urllib.request
from pathlib import Path

import cv2
import psutil
import pytest
import threadpoolctl
import zarr
from distributed import Client, LocalCluster
from distributed.comm import connect
from support.images import draw_nuclei, write_archive, write_image
from support.runs import (
    assert_same_results,
    read_lines,
    read_run_status,
    run_cli,
    start_cli,
    train_model,
    wait_until,
)

import cellflow
from cellflow.executors.resources import SINGLE_THREAD_ENVIRONMENT
from cellflow.runner.tasks import batch_task

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def in_process_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("in_process")
    images, model = (
        write_archive(directory / "in", crop_count=40),
        train_model(directory / "a.model"),
    )
    options = {"model": model, "mpp": 0.5, "tile_size": 200}
    cellflow.run(images, directory / "out", **options)
    return images, directory / "out", options


def read_table_bytes(out):
    return {path.name: path.read_bytes() for path in (out / "cells").glob("*.parquet")}


@pytest.mark.parametrize("workers", [1, 3])
def test_output_is_independent_of_worker_count(in_process_run, tmp_path, workers):
    images, expected, options = in_process_run
    cellflow.run(images, tmp_path, workers=workers, **options)
    assert read_table_bytes(tmp_path) == read_table_bytes(expected)
    assert_same_results(expected, tmp_path)


@pytest.fixture(scope="module")
def cluster():
    with LocalCluster(1, 2, host="127.0.0.1", dashboard_address="127.0.0.1:0") as running:
        yield running


def test_run_on_client_or_scheduler_address(in_process_run, cluster, tmp_path):
    images, expected, options = in_process_run
    with Client(cluster) as client:
        cellflow.run(images, tmp_path / "a", client=client, **options)
        assert client.submit(sum, [1, 2]).result() == 3
    cellflow.run(images, tmp_path / "b", scheduler=cluster.scheduler_address, **options)
    assert (
        read_table_bytes(tmp_path / "a")
        == read_table_bytes(tmp_path / "b")
        == read_table_bytes(expected)
    )


def test_error_names_worker_without_plugin(in_process_run, cluster, tmp_path):
    scheduler_option = ("--scheduler", cluster.scheduler_address)
    output = run_cli(
        "run",
        in_process_run[0],
        "--out",
        tmp_path,
        "--segmenter",
        "blobs",
        *scheduler_option,
        exit_code=2,
    )
    assert f"{socket.gethostname()} has no probe-stages" in output


def test_script_needs_no_main_guard(in_process_run, tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        f"import cellflow\ncellflow.run({str(in_process_run[0])!r}, 'out', workers=2)"
    )
    subprocess.run([sys.executable, script], cwd=tmp_path, check=True, timeout=200)
    assert read_run_status(tmp_path / "out")["state"] == "done"


def test_local_cluster_requires_tls_on_loopback(in_process_run, tmp_path):
    out, calls = tmp_path / "out", tmp_path / "calls"
    command = ("run", in_process_run[0], "--out", out, "--segmenter", "blobs", "--workers", 1)
    driver = start_cli(*command, PROBE_DELAY=60, PROBE_CALLS=calls, TMPDIR=tmp_path)
    try:
        wait_until(lambda: read_lines(calls))
        processes = [psutil.Process(driver.pid), *psutil.Process(driver.pid).children(True)]
        ports = [c.laddr for p in processes for c in p.net_connections() if c.status == "LISTEN"]
        assert {port.ip for port in ports} == {"127.0.0.1"}
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        for port in ports:
            with pytest.raises(OSError) as error:
                opener.open(f"http://127.0.0.1:{port.port}/info/main/logs.html", timeout=5)
            assert getattr(error.value, "code", 404) == 404
            with pytest.raises((OSError, TimeoutError)):
                asyncio.run(asyncio.wait_for(connect(f"tcp://127.0.0.1:{port.port}"), 0.5))
        keys = list(tmp_path.glob("cellflow-*/*.pem"))
        assert [key.stat().st_mode & 0o777 for key in keys] == [0o600, 0o600]
    finally:
        driver.terminate()
        driver.join()
        assert driver.exitcode == 130
    assert not any(key.exists() for key in keys)


def test_no_library_starts_a_thread_pool(in_process_run, tmp_path, monkeypatch):
    for name in SINGLE_THREAD_ENVIRONMENT:
        monkeypatch.delenv(name, raising=False)
    script = (
        "import psutil, sys; from cellflow.cli import main\n"
        "main(sys.argv[1:], standalone_mode=False)\n"
        "times = sorted(t.user_time + t.system_time for t in psutil.Process().threads())\n"
        "import threadpoolctl; print({p['num_threads'] for p in threadpoolctl.threadpool_info()})\n"
        "print(sum(times[:-1]) / times[-1])"
    )
    arguments = [
        "run",
        in_process_run[0],
        "--out",
        tmp_path,
        "--mpp",
        "0.5",
        "--model",
        in_process_run[2]["model"],
    ]
    output = subprocess.check_output([sys.executable, "-c", script, *arguments], text=True)
    pools, other_threads_fraction = output.splitlines()[-2:]
    assert pools == "{1}"
    assert float(other_threads_fraction) < 0.1


def test_each_run_limits_threads_and_restores_them(tmp_path, monkeypatch):
    def get_thread_counts():
        pools = threadpoolctl.threadpool_info()
        return {"cv2": cv2.getNumThreads()} | {p["filepath"]: p["num_threads"] for p in pools}

    def record_thread_counts(*arguments, process_tile=batch_task.process_tile):
        counts_in_tasks.append(set(get_thread_counts().values()))
        return process_tile(*arguments)

    counts_in_tasks, cv2_count = [], cv2.getNumThreads()
    monkeypatch.setattr(batch_task, "process_tile", record_thread_counts)
    image = write_image(tmp_path / "a.png", draw_nuclei(60, 60))
    [copy] = cellflow.ingest(image, tmp_path / "copies").images.values()
    with threadpoolctl.threadpool_limits(2), zarr.config.set({"threading.max_workers": None}):
        cv2.setNumThreads(2)
        expected = get_thread_counts()
        for _ in range(2):
            shutil.rmtree(tmp_path / "out", ignore_errors=True)
            cellflow.run(copy, tmp_path / "out", segmenter="whole-image", features=())
        assert get_thread_counts().items() >= expected.items()
        assert zarr.config.get("threading.max_workers") is None
    cv2.setNumThreads(cv2_count)
    assert counts_in_tasks == [{1}, {1}]


def test_run_with_read_only_home_and_installation(tmp_path):
    """Paths under a plain file cannot be written to even by root."""
    (tmp_path / "file").touch()
    installed = Path(cellflow.__file__).parent
    copy = shutil.copytree(installed, tmp_path / "site/cellflow", ignore=lambda *_: ["__pycache__"])
    for directory in {path.parent for path in copy.rglob("*.py")}:
        (directory / "__pycache__").touch()
    image = write_image(tmp_path / "a.png", draw_nuclei(60, 60))
    home = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "CELLFLOW_CACHE"], tmp_path / "file/home")
    command = ("run", image, "--out", "out", "--segmenter", "whole-image", "--features", "")
    variables = {"PYTHONPATH": tmp_path / "site", "TMPDIR": tmp_path, **home}
    run_cli(*command, cwd=tmp_path, new_interpreter=True, **variables)
    assert list(tmp_path.glob("cellflow-*/**/*.nbi"))
