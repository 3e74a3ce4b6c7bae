"""Kills, crashes, hangs and full disks."""

import random
import resource
import shutil
import signal
import subprocess
import time
from collections import Counter
from functools import partial

import pandas as pd
import psutil
import pytest
from support.images import draw_nuclei, write_archive, write_image
from support.runs import (
    Results,
    assert_same_results,
    build_command,
    build_environment,
    kill_at_rename,
    read_lines,
    read_run_status,
    run_cli,
    start_cli,
    train_model,
    wait_until,
)

import cellflow
from cellflow.runner.tasks import batch_task
from cellflow.store import commit

pytestmark = pytest.mark.slow

SLOW = ("--segmenter", "blobs", "--features", "shape", "--tile-size", 128)


@pytest.fixture(scope="module")
def reference_run(tmp_path_factory):
    directory = tmp_path_factory.mktemp("reference_run")
    images = write_archive(directory / "in", crop_count=20, slide_count=2)
    run_cli("run", images, "--out", directory / "out", *SLOW, "--workers", 1)
    return images, directory / "out"


def test_killed_run_repeats_only_tiles_in_flight(reference_run, tmp_path):
    command = ("run", reference_run[0], "--out", tmp_path / "out", *SLOW, "--workers", 2)
    calls = tmp_path / "calls"
    driver = start_cli(*command, PROBE_DELAY=0.2, PROBE_CALLS=calls)
    wait_until(lambda: len(read_lines(calls)) > 40)
    assert read_run_status(tmp_path / "out")["state"] == "running"
    assert "in use by another run" in run_cli(*command, exit_code=2)
    children = psutil.Process(driver.pid).children(recursive=True)
    driver.kill()
    driver.join()
    wait_until(lambda: all(map(has_exited, children)), 20)
    assert read_run_status(tmp_path / "out")["state"] == "interrupted"

    run_cli(*command, PROBE_CALLS=calls)
    slide_tiles = Counter(line for line in read_lines(calls) if "(90, 120)" not in line)
    assert slide_tiles.total() - len(slide_tiles) <= 2
    assert read_run_status(tmp_path / "out")["tiles"]["reused"] >= 10
    assert_same_results(reference_run[1], tmp_path / "out")
    assert pd.read_parquet(tmp_path / "out/cells").equals(
        pd.read_parquet(reference_run[1] / "cells")
    )


@pytest.mark.parametrize("changed", [False, True])
def test_killed_batch_resumes_from_checkpoint(tmp_path, monkeypatch, changed):
    images, out = write_archive(tmp_path / "in", crop_count=12, slide_count=0), tmp_path / "out"
    write_image(images / "blank.png", draw_nuclei(90, 120, centres=[]))
    model, opened = train_model(tmp_path / "a.model"), []

    def open_image(pipeline, record, source, real=batch_task.open_resampled_image):
        opened.append(record.image)
        if opened[9:] == ["crop008.png"]:
            raise KeyboardInterrupt
        return real(pipeline, record, source)

    monkeypatch.setattr(batch_task, "open_resampled_image", open_image)
    monkeypatch.setattr(batch_task, "_MAX_GROUP_S", 0)
    monkeypatch.setattr(batch_task, "_CHECKPOINT_INTERVAL_S", 0)
    with pytest.raises(KeyboardInterrupt):
        cellflow.run(images, out, model=model, mpp=0.5)
    if changed:
        write_image(images / "crop003.png", draw_nuclei(70, 70))
    cellflow.run(images, out, model=model, mpp=0.5)
    assert opened[10:] == [f"crop{i:03}.png" for i in [3] * changed + [8, 9, 10, 11]]
    assert not (out / ".cellflow/checkpoints").exists()
    cellflow.run(images, tmp_path / "whole", model=model, mpp=0.5)
    assert_same_results(tmp_path / "whole", out)


def has_exited(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_random_kills_lose_and_duplicate_no_cells(tmp_path):
    images, out = write_archive(tmp_path / "in", crop_count=60, slide_count=4), tmp_path / "out"
    expected = cellflow.run(images, tmp_path / "whole", tile_size=128).cells.groupby("image").size()
    rng, log, kills = random.Random(0), out / ".cellflow/log.txt", 0
    while kills < 30:
        logged = len(read_lines(log))
        driver = start_cli("run", images, "--out", out, "--tile-size", 128)
        wait_until(lambda logged=logged: len(read_lines(log)) > logged)
        time.sleep(rng.uniform(0, 0.9))
        driver.kill()
        driver.join()
        kills += driver.exitcode == -signal.SIGKILL
        published = pd.read_parquet(out / "cells").groupby("image").size()
        assert published.to_dict() == expected[published.index].to_dict()
        if read_run_status(out)["state"] == "done":
            assert_same_results(tmp_path / "whole", out)
            shutil.rmtree(out)
    cellflow.run(images, out, tile_size=128)
    assert_same_results(tmp_path / "whole", out)


def test_kill_between_any_two_renames_is_recovered(tmp_path):
    """Covers the commits and the swap of generations, which random kills rarely hit."""
    images = write_archive(tmp_path / "in", crop_count=2, slide_size=200)
    options = {"tile_size": 128, "segmenter": "watershed", "features": "shape"}
    cellflow.run(images, tmp_path / "before", **options)
    change = options | {"settings": ["watershed.expand_px=2"]}
    cellflow.run(images, tmp_path / "after", **change)
    before, after = Results(tmp_path / "before"), Results(tmp_path / "after")

    for allowed in range(1000):
        out = shutil.copytree(tmp_path / "before", tmp_path / f"out{allowed}")
        if not kill_at_rename(partial(cellflow.run, images, out), allowed, **change):
            break
        back = shutil.copytree(out, tmp_path / f"back{allowed}")
        cellflow.run(images, out, **change)
        after.assert_equal(out)
        cellflow.run(images, back, **options)
        before.assert_equal(back)
    assert allowed > 25


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("crash", "crashed"), ("hang", "took over"), ("memory", "Memory"), ("raise", "ZeroDivision")],
)
def test_tile_fault_fails_only_its_image(tmp_path, fault, cause):
    images, out = write_archive(tmp_path / "in", slide_size=300), tmp_path / "out"
    for name, side, position in (("crop002.png", 90, (45, 45)), ("slide1.tif", 400, (320, 190))):
        image = draw_nuclei(side, side)
        image[position] = (1, 2, 3)
        write_image(images / name, image)
    command = ("run", images, "--out", out, *SLOW, "--workers", 2)
    run_cli(
        *command, "--tile-timeout", 20 if fault == "hang" else 300, exit_code=1, PROBE_FAULT=fault
    )
    failures = {failure["image"]: failure["error"] for failure in read_run_status(out)["failures"]}
    assert failures.keys() == {"crop002.png", "slide1.tif"}
    assert all(cause in error for error in failures.values())
    assert "the tile at x=128, y=256" in failures["slide1.tif"]
    assert read_run_status(out)["images"]["done"] == 5


def test_run_resumes_after_full_disk(reference_run, tmp_path):
    command = ("run", reference_run[0], "--out", tmp_path, *SLOW)
    full = subprocess.run(
        build_command(*command),
        env=build_environment(),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (30_000, 30_000)),
        capture_output=True,
        text=True,
    )
    assert full.returncode == 3
    assert "make room" in full.stderr
    assert "Traceback" not in full.stderr
    assert read_run_status(tmp_path)["images"]["failed"] == 0
    run_cli(*command)
    assert read_run_status(tmp_path)["tiles"]["reused"] > 0
    assert_same_results(reference_run[1], tmp_path)


def test_submitted_run_resumes_after_cancel(reference_run, tmp_path):
    command = ("submit", reference_run[0], "--out", tmp_path, *SLOW)
    run_cli(*command, PROBE_DELAY=0.5)
    assert "in use" in run_cli(*command, exit_code=2)
    wait_until(lambda: read_run_status(tmp_path)["tiles"]["computed"])
    assert "cancelled" in run_cli("cancel", tmp_path)
    assert read_run_status(tmp_path)["state"] == "cancelled"
    run_cli(*command)
    assert "state    done" in run_cli("status", tmp_path, "--watch")
    assert "the run ended as cancelled" in run_cli("logs", tmp_path)
    assert_same_results(reference_run[1], tmp_path)


@pytest.mark.parametrize(
    ("silent_s", "state"), [(1, "running"), (60, "running"), (600, "interrupted")]
)
def test_remote_driver_state_follows_heartbeat(tmp_path, silent_s, state):
    run = cellflow.run(write_archive(tmp_path / "in", 1, 0), tmp_path / "out")
    status = run.status | {"state": "running", "heartbeat": time.time() - silent_s}
    status["driver"]["host"] = "node7"
    run.directory.write_json(run.directory.state / "status.json", status)
    assert (run.status["state"], run.status.get("slow", False)) == (state, silent_s == 60)
    run_cli("run", tmp_path / "in", "--out", tmp_path / "out", exit_code=2 * (state == "running"))
    assert len(commit.load_partitions(run.directory)) == 1
