"""Unmounted inputs, full disks, shared directories and NFS."""

import errno
import os
import shutil
import stat
from pathlib import Path

import pytest
from support.runs import assert_same_results, read_run_status

import cellflow
from cellflow import CellflowError
from cellflow.runner.submit import submit
from cellflow.store import files

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("workspace")]

FAST = {"segmenter": "watershed", "features": "shape", "tile_size": 128}
HOOK = 'mkdir "hook-$CELLFLOW_STATE"'


@pytest.mark.parametrize("start", [cellflow.run, submit])
def test_unmounted_input_sets_failed_status_and_calls_hook(start):
    cell_count = len(cellflow.run("in", "out", **FAST).cells)
    shutil.rmtree("in")
    with pytest.raises(CellflowError, match="cannot read"):
        start("in", "out", on_finish=HOOK)
    status = read_run_status("out")
    assert (status["state"], status["cells"]) == ("failed", cell_count)
    assert "cannot read" in status["error"]
    assert Path("hook-failed").exists()


@pytest.mark.parametrize("start", [cellflow.run, submit])
def test_full_disk_sets_failed_status_and_calls_hook(start, monkeypatch):
    cellflow.run("in", "out", **FAST)
    shutil.copytree("out", "expected")

    def fail_to_write(*arguments, **keywords):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch, pytest.raises((CellflowError, OSError), match="No space"):
        patch.setattr(files, "open_atomic", fail_to_write)
        start("in", "out", on_finish=HOOK)
    status = read_run_status("out")
    assert (status["state"], status["images"]["done"]) == ("failed", 4)
    assert Path("hook-failed").exists()
    assert cellflow.run("in", "out").status["state"] == "done"
    assert_same_results("expected", "out")


@pytest.mark.parametrize(("umask", "mode"), [(0o022, 0o770), (0o077, 0o775), (0o002, 0o700)])
def test_new_files_follow_directory_permissions(umask, mode):
    Path("out").mkdir()
    Path("out").chmod(mode)
    group = 12345 if os.geteuid() == 0 else os.getegid()
    os.chown("out", -1, group)
    previous_umask = os.umask(umask)
    try:
        cellflow.run("in", "out", regions="wide.geojson", keep_pixels=True, **FAST)
        cellflow.run("in", "out", features="intensity")
    finally:
        assert os.umask(previous_umask) == umask
    for path in Path("out").rglob("*"):
        expected = mode if path.is_dir() else mode & 0o666
        assert (stat.S_IMODE(path.stat().st_mode) & 0o777, path.stat().st_gid) == (
            expected,
            group,
        ), path


def test_runs_survive_directories_that_cannot_be_deleted(monkeypatch):
    """On NFS, deleting an open file leaves a hidden file, so its directory remains."""
    cellflow.run("in", "expected", **FAST)
    monkeypatch.setattr(shutil, "rmtree", lambda path, **keywords: None)
    for options in ({}, {"mpp": 0.4}, {"settings": ["watershed.expand_px=2"]}, {}):
        assert cellflow.run("in", "out", **FAST | options).status["state"] == "done"
    assert_same_results("expected", "out")


def test_copied_directory_works_without_hard_links(monkeypatch):
    def refuse_link(*arguments, **keywords):
        raise PermissionError(errno.EPERM, os.strerror(errno.EPERM))

    monkeypatch.setattr(os, "link", refuse_link)
    cellflow.run("in", "expected", **FAST)
    shutil.copytree("expected", "out")
    cellflow.run("in", "out", features="intensity")
    cellflow.run("in", "out", **FAST)
    assert_same_results("expected", "out")
