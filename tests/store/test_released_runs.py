"""Run directories that earlier releases wrote. Never regenerate these archives.

write_run_archive.py shows how those of 0.3.0 were made. That of 0.2.0 has a batch of three crops
and a tiled image, classified by a model. The paths in their JSON files lie under /archive.
"""

import os
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tifffile
from click.testing import CliRunner

import cellflow
from cellflow.cli import main

pytestmark = pytest.mark.slow

FAST = {"segmenter": "watershed", "features": "shape", "tile_size": 128}
COMMANDS = {
    "default": ("slides", {"default_mpp": 0.5}),
    "manifest": ("cohort.csv", {"model": "cells.model"}),
    "regions": ("slides", {"regions": "left.geojson", "mpp": 0.48, **FAST}),
    "completed": ("slides", FAST),
}


def unpack_archive(name, directory):
    shutil.unpack_archive(Path(__file__).with_name(name), directory)
    for path in (directory / "slides").rglob("*.*"):
        os.utime(path, (1_700_000_000,) * 2)


@pytest.fixture(autouse=True)
def archive(tmp_path, monkeypatch):
    unpack_archive("run_directories_0.3.0.zip", tmp_path)
    monkeypatch.chdir(tmp_path)


def read_results(name):
    run = cellflow.open_run(name)
    return run.cells, run.images, {image: run.labels(image).compute() for image in run.finished}


def assert_has_results(name, expected, recomputed=()):
    cells, images, labels = read_results(name)
    pd.testing.assert_frame_equal(cells, expected[0], check_exact=True)
    columns = expected[1].columns.drop(list(recomputed))
    pd.testing.assert_frame_equal(images[columns], expected[1][columns], check_exact=True)
    np.testing.assert_equal(labels, expected[2])


@pytest.mark.parametrize("repeats_options", [True, False])
@pytest.mark.parametrize("name", COMMANDS)
def test_run_computes_nothing_and_keeps_results(name, repeats_options):
    inputs, options = COMMANDS[name]
    expected = read_results(name)
    assert len(expected[0]) > 20
    for _ in range(2):
        status = cellflow.run(inputs, name, **(options if repeats_options else {})).status
        assert (status["state"], status["new"], status["tiles"]["computed"]) == ("done", 0, 0)
        assert_has_results(name, expected)


def test_named_preset_keeps_stored_defaults():
    expected = read_results("default")
    assert cellflow.run("slides", "default", "histology", default_mpp=0.5).status["new"] == 0
    assert_has_results("default", expected)


def test_directory_input_keeps_manifest_values():
    expected = read_results("manifest")
    cellflow.run("cohort.csv", "manifest")
    assert cellflow.run("slides", "manifest").status["new"] == 0
    assert_has_results("manifest", expected)


@pytest.mark.parametrize("name", COMMANDS)
def test_mistake_as_first_run_is_reversible(name):
    inputs, options = COMMANDS[name]
    expected = read_results(name)
    cellflow.run(inputs, name, "texture", features="shape", mpp=0.3)
    for image in ("crop1.png", "slide.tif"):
        Path("slides", image).unlink()
    options = options if name != "default" else options | {"pipeline": "histology"}
    assert cellflow.run(inputs, name, **options).status["tiles"]["computed"] == 0
    assert_has_results(name, expected)


def test_interrupted_run_reuses_finished_tiles():
    run = cellflow.run("slides", "interrupted", **FAST)
    assert run.status["tiles"] == {"total": 7, "computed": 5, "reused": 2}
    # An unfinished image is calibrated anew, which measures its specimen by today's definition.
    assert_has_results(
        "interrupted", read_results("completed"), ["specimen_area_mm2", "specimen_area_px2"]
    )


def test_interrupted_schema_change_completes():
    assert cellflow.run("slides", "switching", **FAST).status["tiles"]["computed"] == 0
    assert_has_results("switching", read_results("completed"))


def test_stored_masks_serve_another_extractor():
    before = cellflow.open_run("manifest").cells
    run = cellflow.run("cohort.csv", "manifest", model="cells.model", features="shape,intensity")
    assert run.status["tiles"]["computed"] == 0
    assert len(run.cells.columns) > len(before.columns)
    pd.testing.assert_frame_equal(run.cells[before.columns], before)


def test_status_report_and_exports_read_format_1():
    run = cellflow.open_run("regions")
    assert run.regions["cells"].sum() == len(run.cells)
    assert "4 of 4 images done" in CliRunner().invoke(main, ["status", "regions"]).output
    assert len(pd.read_csv(cellflow.export_run("regions", "csv", "cells.csv"))) == len(run.cells)
    cellflow.export_run("regions", "masks", "masks")
    labels = tifffile.imread("masks/slide.tif.nuclei.tif")
    np.testing.assert_array_equal(labels, run.labels("slide.tif").compute())
    cellflow.export_run("regions", "geojson", "outlines")
    assert len(list(Path("outlines").glob("*.geojson"))) == 4
    assert "slide.tif" in cellflow.write_report("regions").read_text()


def test_directory_of_0_2_0_is_reused_and_equals_a_new_run(tmp_path):
    unpack_archive("run_directory_0.2.0.zip", root := tmp_path / "0.2.0")
    expected = read_results(root / "results")
    assert expected[0].shape == (108, 70)
    assert expected[0]["class"].value_counts().to_dict() == {"a": 6, "b": 102}
    [model] = (root / "results/.cellflow/models").iterdir()
    assert cellflow.run(root / "slides", root / "results", model=model, mpp=0.5).status["new"] == 0
    assert_has_results(root / "results", expected)
    new_cells = cellflow.run(root / "slides", root / "new", model=model, mpp=0.5).cells
    pd.testing.assert_frame_equal(new_cells[expected[0].columns], expected[0], rtol=1e-3, atol=1e-3)
