"""--keep-pixels as part of a run, and of pruning."""

import numpy as np
import pytest
import zarr
from support.images import write_archive
from support.runs import read_run_status, read_run_summary, run_cli, wait_until

import cellflow
from cellflow.errors import ImageError
from cellflow.readers.opening import list_scenes
from cellflow.runner import keep_pixels
from cellflow.runner.failures import RunCancelledError
from cellflow.runner.prune import prune

pytestmark = pytest.mark.slow

FAST_PIPELINE = {"segmenter": "watershed", "features": ()}


@pytest.fixture
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_archive(tmp_path / "in", crop_count=2, slide_count=0)
    return tmp_path


def test_later_runs_and_prune_update_copies(working_directory):
    cellflow.run("in", "out", keep_pixels=True, **FAST_PIPELINE)
    run = cellflow.run("in", "out", settings={"watershed.expand_px": 3}, **FAST_PIPELINE)
    copied_labels = zarr.open_array("out/pixels/crop000.png.ome.zarr/labels/cells/0")
    np.testing.assert_array_equal(copied_labels, run.labels("crop000.png", "cells"))
    (working_directory / "in/crop001.png").unlink()
    prune("out")
    assert [path.name for path in working_directory.glob("out/pixels/*")] == [
        "crop000.png.ome.zarr"
    ]


def test_failed_copy_fails_run_but_not_image(working_directory):
    cellflow.run("in", "out", **FAST_PIPELINE)
    (working_directory / "out/pixels/crop000.png.ome.zarr").mkdir(parents=True)
    assert cellflow.run("in", "out", **FAST_PIPELINE).status["state"] == "done"
    assert (
        len(list(working_directory.glob("out/pixels/*"))) == 1
    )  # a user's own directory does not enable copies
    options = "--segmenter", "watershed", "--features", "", "--keep-pixels"
    assert "pixels were not kept" in run_cli("run", "in", "--out", "out", *options, exit_code=1)
    status = read_run_status("out")
    assert (status["state"], status["images"]["done"]) == ("failed", 2)
    assert list(read_run_summary(working_directory / "out")["pixels_not_kept"]) == ["crop000.png"]


def test_run_can_be_cancelled_while_copying(working_directory, monkeypatch):
    original = keep_pixels.keep_pixels

    def cancel_and_copy(directory, *arguments):
        wait_until(lambda: read_run_status("out")["phase"] == "copying pixels")
        assert read_run_status("out")["state"] == "running"
        directory.cancel_request.touch()
        return original(directory, *arguments)

    monkeypatch.setattr(keep_pixels, "keep_pixels", cancel_and_copy)
    with pytest.raises(RunCancelledError):
        cellflow.run("in", "out", keep_pixels=True, **FAST_PIPELINE)
    assert read_run_status("out")["state"] == "cancelled"


def test_regular_file_is_rejected_as_ome_zarr(working_directory):
    (working_directory / "x.zarr").write_text("text")
    with pytest.raises(ImageError, match="is a directory"):
        list_scenes(working_directory / "x.zarr")
