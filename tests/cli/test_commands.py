import json
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from support.images import write_archive
from support.runs import PLUGIN_DIRECTORY, read_lines, run_cli

pytestmark = pytest.mark.slow


def test_cli_import_loads_no_heavy_modules():
    script = "import sys, cellflow.cli; print({'numpy', 'pydantic', 'dask'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"


def test_run_status_inspect_and_export(tmp_path):
    write_archive(tmp_path / "in", crop_count=1)
    assert "2 of 2 images done" in run_cli("run", "in", "--out", "out", cwd=tmp_path)
    status = json.loads(run_cli("status", tmp_path / "out", "--json"))
    assert status["state"] == "done"
    assert status["images"].items() >= {"total": 2, "done": 2, "failed": 0}.items()
    run_cli("export", "out", "--format", "csv", "--to", "cells.csv", cwd=tmp_path)
    assert len(read_lines(tmp_path / "cells.csv")) == status["cells"] + 1
    info = json.loads(run_cli("inspect", tmp_path / "in/slide0.tif", "--json"))
    assert [info[key] for key in ("height", "width", "channels", "mpp")] == [700, 700, 3, 0.5]


def test_demo_classifies_cells_and_prints_report_path(tmp_path):
    assert run_cli("demo", "--out", tmp_path).count(f"The report is {tmp_path}/report.html") == 1
    counts = pd.read_parquet(tmp_path / "cells")["class"].value_counts()
    assert min(counts["epithelial"], counts["stromal"]) > 50


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run missing --out out", "missing: No such file"),
        ("run empty --out out", "found no images"),
        ("run in --out in", "input directory"),
        ("run in --out in/crop000.png/out", "cannot write"),
        ("run in --out out --pipeline nope", "neither a file nor one of"),
        ("run in --out out --model in/crop000.png", "not a cellflow model"),
        ("run in --out out --mpp 0", "micrometres per pixel"),
        ("run in --out out --mpp nan", "micrometres per pixel"),
        ("run in --out out --tile-size 0", "tile size"),
        ("run in --out out --workers 2 --scheduler x", "only one of"),
        ("run in --out out --features from-the-future", "probe-stages was written for"),
        ("run in --out out --flag a", "needs a run with a --model"),
        ("report in", "not a cellflow run directory"),
        ("status in", "not a cellflow run directory"),
        ("inspect missing.svs", "No such file"),
    ],
)
def test_invalid_input_prints_error_and_creates_nothing(tmp_path, arguments, message):
    write_archive(tmp_path / "in", crop_count=1, slide_count=0)
    (tmp_path / "empty").mkdir()
    assert message in run_cli(*arguments.split(), cwd=tmp_path, exit_code=2)
    assert not (tmp_path / "out").exists()


def test_newer_format_version_is_refused(tmp_path):
    (tmp_path / ".cellflow").mkdir()
    (tmp_path / "run.json").write_text('{"format_version": 99}')
    assert "newer cellflow" in run_cli("status", tmp_path, exit_code=2)


def test_broken_plugin_is_named_and_other_pipelines_run(tmp_path):
    site = shutil.copytree(PLUGIN_DIRECTORY, tmp_path / "site")
    listed = json.loads(run_cli("plugins", "list", "--json", PYTHONPATH=site))
    assert {"name": "blobs", "kind": "segmenter", "package": "probe-stages"} in listed
    (site / "probe_stages.py").write_text("import a_missing_library")
    command = ("run", write_archive(tmp_path / "in", 1, 0), "--out", tmp_path / "out")
    run_cli(*command, PYTHONPATH=site)
    output = run_cli(*command, "--segmenter", "blobs", exit_code=2, PYTHONPATH=site)
    assert "probe-stages failed to load" in output


def test_plugin_of_first_release_runs_on_workers(tmp_path):
    shutil.copytree(Path(__file__).parent / "first_release", tmp_path, dirs_exist_ok=True)
    metadata = tmp_path / "cellflow_spread-0.1.0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Name: cellflow-spread\nVersion: 0.1.0\n")
    (metadata / "entry_points.txt").write_text("[cellflow]\nspread = cellflow_spread\n")
    command = ("run", write_archive(tmp_path / "in", 1, 0), "--out", tmp_path / "out")
    run_cli(*command, "--features", "intensity,spread", "--workers", 2, PYTHONPATH=tmp_path)
    cells = pd.read_parquet(tmp_path / "out/cells")
    assert cells["nucleus_spread"].equals(cells["nucleus_grey_max"] - cells["nucleus_grey_min"])
    assert len(cells) == 6
