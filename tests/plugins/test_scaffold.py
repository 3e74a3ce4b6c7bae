"""The plugin author's workflow: `plugins new`, install, check, run, and change the stage."""

import re
import tomllib
from pathlib import Path
from typing import get_args

import numpy as np
import pytest
from support.images import write_archive
from support.plugins import install_plugin, install_scaffold, run_python
from support.runs import run_cli

import cellflow
from cellflow import CellflowError
from cellflow.hooks import Kind
from cellflow.plugins.scaffold import create_plugin

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
def test_scaffold_runs_on_two_workers(tmp_path, site):
    assert "pip install -e ./ring-texture" in run_cli(
        "plugins", "new", "ring-texture", cwd=tmp_path
    )
    install_plugin(tmp_path / "ring-texture", site)
    output = run_cli("plugins", "check", "ring-texture", PYTHONPATH=site)
    assert {line.split()[0] for line in output.splitlines()} == {"passed"}
    run_cli(
        *(
            "run",
            write_archive(tmp_path / "in", crop_count=2, slide_size=400),
            "--out",
            tmp_path / "out",
        ),
        *("--segmenter", "watershed", "--features", "shape,ring-texture"),
        *("--workers", 2, "--tile-size", 256),
        PYTHONPATH=site,
    )
    cells = cellflow.open_run(tmp_path / "out").cells
    assert len(cells) > 100
    assert cells["nucleus_ring_texture_area_px2"].equals(cells["nucleus_area_px2"])


@pytest.mark.slow
def test_scaffold_of_each_kind_passes_its_tests(tmp_path, site):
    for kind in get_args(Kind):
        install_scaffold(f"my-{kind}", site, kind)
    output = run_python(site, "-m", "pytest", "-q", "-k", "not speed", tmp_path / "sources")
    speed_check_count = len(get_args(Kind)) - 1  # exporters have none
    assert re.search(rf"\d\d passed, {speed_check_count} deselected", output), output


@pytest.mark.parametrize("name", ["Ring_2", "lambda", "np", "cellflow-x", "cellflow-3d", "a"])
def test_unusual_names_give_working_stages(name, site, restart):
    install_scaffold(name, site)
    restart()
    table = cellflow.measure(np.eye(3), np.ones((3, 3), int), [name.lower()])
    assert table.to_numpy().tolist() == [[1, 9]]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("../up", "not a valid stage name"),
        ("3d", "not a valid stage name"),
        ("", "not a valid stage name"),
        ("shape", "the extractor 'shape' of cellflow-imaging has that name"),
        ("imaging", "would replace cellflow-imaging"),
        ("cellflow", "reserved name"),
        ("mine", "exists already"),
    ],
)
def test_invalid_names_write_nothing(tmp_path, name, message):
    (tmp_path / "mine").mkdir()
    with pytest.raises(CellflowError, match=message):
        create_plugin(name, parent=tmp_path)
    assert [path.name for path in tmp_path.rglob("*")] == ["mine"]


def test_no_plugin_lists_cellflow_as_dependency(tmp_path):
    for directory in create_plugin("mine", parent=tmp_path), *(ROOT / "plugins").iterdir():
        project = tomllib.loads((directory / "pyproject.toml").read_text())["project"]
        requirements = [project["dependencies"], *project.get("optional-dependencies", {}).values()]
        assert not [
            n
            for group in requirements
            for n in group
            if re.match(r"cellflow(-imaging|\b[^-]|$)", n)
        ]


def test_tutorial_matches_example_plugin():
    directory = ROOT / "plugins" / "cellflow-example"
    files = [path for path in directory.rglob("*") if path.suffix in (".py", ".toml")]
    assert sum(len(path.read_text().splitlines()) for path in files) < 80
    source = (directory / "cellflow_example" / "__init__.py").read_text()
    assert source in (ROOT / "docs" / "plugins.md").read_text()
