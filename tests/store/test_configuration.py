"""A run directory remembers its configuration."""

import shutil
from pathlib import Path
from typing import ClassVar

import pytest
from click.testing import CliRunner
from support.images import draw_nuclei, write_image
from support.runs import assert_same_results

import cellflow
from cellflow.cli import main
from cellflow.pipeline import documents
from cellflow.pipeline.resolved import ResolvedPipeline
from cellflow.plugins import registry
from cellflow.runner.tasks import worker_config
from cellflow.segment.watershed import Watershed

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("workspace")]

FAST = {"segmenter": "watershed", "features": "shape"}


def invoke_cli(*arguments):
    result = CliRunner().invoke(main, arguments)
    assert result.exit_code == 0, result.output
    return result.output


def test_run_without_options_continues_and_says_so():
    options = {"model": "first.model", "mpp": 0.45, "regions": "wide.geojson"}
    cellflow.run("in", "out", **options)
    write_image(Path("in/added.png"), draw_nuclei(90, 90, seed=9))
    cellflow.run("in", "expected", **options)
    Path("first.model").unlink()
    output = invoke_cli("run", "in", "--out", "out")
    assert "Continuing with the stored configuration: the pipeline histology" in output
    assert "the model of a, b; --mpp 0.45; --regions" in output
    assert_same_results("expected", "out")


def test_override_applies_to_stored_pipeline():
    cellflow.run("in", "out", model="first.model", mpp=0.5)
    run = cellflow.run("in", "out", features="shape,intensity")
    assert {"class", "nucleus_grey_mean"} <= set(run.cells)
    assert run.status["tiles"]["computed"] == 0


def test_extractors_follow_regions_that_a_later_setting_adds():
    cellflow.run("in", "out", **FAST)
    assert "cell_area_px2" in cellflow.run("in", "out", settings=["watershed.expand_px=2"]).cells


def test_directory_input_keeps_manifest_values():
    cellflow.run("cohort.csv", "out", **FAST)
    shutil.copytree("out", "expected")
    assert cellflow.run("in", "out").status["new"] == 0
    assert_same_results("expected", "out")
    run = cellflow.run("in", "out", features="intensity")
    assert run.images["patient"].tolist() == ["P0", "P0", "P1", "P1"]
    assert set(run.images["mpp"]) == {0.5}


def test_stored_mpp_does_not_override_files_of_another_input():
    cellflow.run("in", "out", mpp=0.45, **FAST)
    write_image(Path("other/a.tif"), draw_nuclei(60, 60), mpp=0.25)
    write_image(Path("other/b.png"), draw_nuclei(60, 60))
    mpp = cellflow.run("other", "out").images.set_index("image")["mpp"]
    assert (mpp["a.tif"], mpp["b.png"], mpp["slide0.tif"]) == (0.25, 0.45, 0.45)


def test_reset_config_drops_stored_options():
    cellflow.run("cohort.csv", "out", model="first.model", regions="wide.geojson")
    cells = cellflow.run("in", "out", reset_config=True, **FAST).cells
    assert cells.drop(columns="image").equals(
        cellflow.run("in", "new", **FAST).cells.drop(columns="image")
    )
    assert cellflow.run("in", "out").status["new"] == 0


@pytest.fixture
def upgrade_watershed(monkeypatch):
    """Return a function that installs a subclass of the segmenter, as a new release would."""
    entry, load = registry.find_stage("segmenter", "watershed"), registry.Entry.load

    def install(namespace):
        upgraded = type("Upgraded", (load(entry),), {"__module__": __name__, **namespace})
        monkeypatch.setattr(registry.Entry, "load", lambda e: upgraded if e == entry else load(e))
        monkeypatch.setattr("cellflow.cli.monitoring.__version__", "9.0.0")
        worker_config._load_pipeline.cache_clear()

    yield install
    worker_config._load_pipeline.cache_clear()


@pytest.mark.parametrize(
    ("namespace", "change"),
    [
        ({"__annotations__": {"expand_px": float}, "expand_px": 2.0}, "watershed.expand_px=2.0"),
        (
            {
                "__annotations__": {"weights": str, "added": ClassVar[dict]},
                "weights": "new",
                "added": {**Watershed.added, "weights": "old"},
            },
            "watershed.weights=new",
        ),
    ],
)
def test_new_defaults_apply_only_on_request(upgrade_watershed, namespace, change):
    cellflow.run("in", "out", **FAST)
    model_id = ResolvedPipeline.choose(None, "first.model").id
    upgrade_watershed(namespace)
    assert change in invoke_cli("status", "out")
    for options in ({}, FAST, FAST | {"pipeline": "histology", "features": "intensity"}):
        assert cellflow.run("in", "out", **options).status["tiles"]["computed"] == 0
    assert ResolvedPipeline.choose(None, "first.model").id == model_id
    assert cellflow.run("in", "out", reset_config=True, **FAST).status["tiles"]["computed"] == 4
    assert cellflow.run("in", "out", **FAST).status["new"] == 0
    assert "defaults" not in invoke_cli("status", "out")


def test_raised_stage_version_recomputes(upgrade_watershed):
    cellflow.run("in", "out", **FAST)
    upgrade_watershed({"__annotations__": {"version": ClassVar[int]}, "version": 99})
    assert cellflow.run("in", "out").status["tiles"]["computed"] == 4


def test_changed_preset_applies_only_on_request(monkeypatch):
    monkeypatch.setattr(documents, "PRESETS", Path.cwd())
    Path("preset.toml").write_text('segmenter = "watershed"\nfeatures = ["shape"]')
    cellflow.run("in", "out", "preset")
    Path("preset.toml").write_text('segmenter = "watershed"\nfeatures = ["intensity"]')
    status = cellflow.run("in", "out", "preset").status
    assert (status["new"], status["changed_defaults"]) == (0, ["pipeline.features=intensity"])
    assert "nucleus_grey_mean" in cellflow.run("in", "out", "preset", reset_config=True).cells


def test_edited_pipeline_file_applies():
    for feature, column in (("shape", "nucleus_area_px2"), ("intensity", "nucleus_grey_mean")):
        Path("own.toml").write_text(f'segmenter = "watershed"\nfeatures = ["{feature}"]')
        assert column in cellflow.run("in", "out", "own.toml").cells


def test_float32_precision_keeps_fingerprint_of_0_2_0():
    from cellflow.pipeline.history import PipelineHistory, PipelineOptions

    description = ResolvedPipeline.choose("histology", None).pipeline.describe()
    stage = registry.find_stage("segmenter", "net").load()
    for key in stage.added:
        del description["segmenter"]["parameters"][key]
    history = PipelineHistory.from_description(description, None)
    pipeline, _ = history.resolve(PipelineOptions(), None, None)
    assert pipeline.segmenter.precision == "float32"
