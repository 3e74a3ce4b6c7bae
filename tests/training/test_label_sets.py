"""Training on several label sets, and reuse of a run's features."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import tifffile
from PIL import Image
from support.labelled_data import make_fields, write_csv

import cellflow
from cellflow import CellflowError
from cellflow.pipeline.model import Model
from cellflow.segment.watershed import Watershed
from cellflow.training.config import TrainingConfig
from cellflow.training.datasets import image_samples
from cellflow.training.datasets.loading import find_export_sources, load_labelled_data

pytestmark = pytest.mark.slow

FIRST_OPTIONS = {"segmenter": "watershed", "features": "shape", "classifier": "elm", "mpp": 0.25}


@pytest.fixture
def first(rows):
    """A model, its run on the training images, and an export in which 5 cells were corrected."""
    model = cellflow.train("points.csv", "first", folds=0, **FIRST_OPTIONS)
    cellflow.run("images", "results", model="first", mpp=0.25)
    cellflow.export_run("results", "geojson", "review")
    saved = json.loads(Path("review/0.png.geojson").read_bytes())
    for cell in saved["features"][:5]:
        cell["properties"]["classification"] = {"name": "rare", "color": [200, 0, 0]}
    Path("review/0.geojson").write_text(json.dumps(saved, indent=2))
    return model


def confirm_exports():
    """Save the remaining exports again, as QuPath does after a review."""
    for index in (1, 2, 3):
        collection = json.loads(Path(f"review/{index}.png.geojson").read_bytes())
        Path(f"review/{index}.geojson").write_text(json.dumps(collection, indent=2))


def test_unreviewed_exports_are_not_labels(first):
    assert cellflow.train("review", "m", folds=0).report["cells"] == 16
    Path("review/0.geojson").unlink()
    write_csv(Path("list.csv"), "image,geojson", [("images/0.png", "review/0.png.geojson")])
    for data in ("review", "list.csv"):
        with pytest.raises(CellflowError, match="unreviewed exports"):
            cellflow.train(data, "m")
        with pytest.raises(CellflowError, match="unreviewed exports"):
            cellflow.evaluate(data, model="first")
    model = cellflow.train(["points.csv", "review"], "m", folds=0, **FIRST_OPTIONS)
    assert model.digest == first.digest and "4 GeoJSON files are" in model.report["notes"][0]


@pytest.mark.parametrize("directory", ["review", "images"])
@pytest.mark.parametrize("name", ["0.png - resolution #1", "0.png - Image0"])
def test_corrections_under_qupaths_default_name_are_used(first, directory, name):
    Path("review/0.geojson").rename(f"{directory}/{name}.geojson")
    model = cellflow.train(directory, "m", folds=0, **FIRST_OPTIONS)
    assert model.card.counts["rare"] == 5 and model.report["cells"] == 16


def test_unreviewed_cell_table_is_not_labels(first):
    cells = cellflow.open_run("results").cells
    cells.to_csv("cells.csv", index=False)
    for data in ("results/cells", "cells.csv"):
        with pytest.raises(CellflowError, match="unreviewed cell table"):
            load_labelled_data(data)
    cells.loc[cells["p_large"].idxmax(), "class"] = "small"
    cells.to_csv("cells.csv", index=False)
    assert load_labelled_data("cells.csv").classes.tolist().count("small") == 33


@pytest.mark.parametrize("prefix", ["../images/", "link/", "{cwd}/images/"])
def test_work_directory_is_reused_through_another_path(rows, prefix):
    options = FIRST_OPTIONS | {"folds": 0, "work": "work"}
    expected = cellflow.train("points.csv", "m", **options)
    Path("other").mkdir()
    Path("other/link").symlink_to("../images")
    prefix = prefix.format(cwd=Path.cwd())
    moved = [(name.replace("images/", prefix), *rest) for name, *rest in rows]
    write_csv(Path("other/labels.csv"), "image,x,y,class", moved)
    assert cellflow.train("other/labels.csv", "m", **options).digest == expected.digest


def test_later_set_corrects_an_earlier_one(first, invoke_cli):
    completed = invoke_cli("train points.csv review --folds 0 --out m")
    assert (
        "64 labelled cells, 4 images" in completed.stdout and "80 of 80 points" in completed.stdout
    )
    assert cellflow.train(["points.csv", "review"], "m", folds=0).card.counts["rare"] == 5
    assert cellflow.train(["review", "points.csv"], "m", folds=0).card.counts == first.card.counts


def test_unreviewed_exports_do_not_override_labels(first, rows):
    write_csv(Path("points.csv"), "image,x,y,class", [(*row[:3], "mine") for row in rows[16:]])
    counts = cellflow.train(["points.csv", "review"], "m", folds=0).card.counts
    assert counts["mine"] == 48 and counts["rare"] == 5


def test_export_supplies_default_pipeline_and_classifier(first):
    confirm_exports()
    card = cellflow.train("review", "m", folds=0).card
    assert (card.pipeline, card.classifier) == (first.card.pipeline, "elm")
    assert cellflow.evaluate("review")["data"]["segmented_by"] == "watershed"
    named = cellflow.train("review", "m", "histology", segmenter="watershed", folds=0).card
    assert len(named.columns) > len(card.columns) and named.classifier != "elm"


def test_exported_preset_keeps_settings_for_other_stages(rows):
    cellflow.run("images/0.png", "results", "cytology", mpp=0.25)
    cellflow.export_run("results", "geojson", "review")
    config = TrainingConfig(data="review", segmenter="rgvf").inherit_from_exports(
        find_export_sources("review")
    )
    assert config.resolve_pipeline().segmenter.stage.framing == "field"


def test_exported_run_is_reused_read_only(first, monkeypatch):
    confirm_exports()
    before = Path("results/images.csv").read_bytes()
    with monkeypatch.context() as patch:
        patch.setattr(Watershed, "segment", None)
        reused = cellflow.train("review", "second", folds=0)
        assert "4 images were already measured" in reused.report["notes"][-1]
        again = cellflow.train("points.csv", "m", folds=0, work="results", **FIRST_OPTIONS)
        assert again.digest == first.digest and Path("results/images.csv").read_bytes() == before
        run = cellflow.run("images", "results", model="second", mpp=0.25)
        assert run.status["tiles"]["computed"] == 0 and "p_rare" in run.cells
    shutil.rmtree("results")
    assert cellflow.train("review", "m", folds=0).digest == reused.digest


def test_only_up_to_date_features_are_reused(first):
    def count_reused(data, **options):
        notes = cellflow.train(data, "m", folds=0, **options).report["notes"]
        return sum(int(note[0]) for note in notes if "already measured" in note)

    confirm_exports()
    assert count_reused("review", features="shape,intensity") == 0
    assert count_reused("points.csv", work="results", **FIRST_OPTIONS | {"mpp": 0.3}) == 0
    os.utime("images/1.png", (1e9, 1e9))
    assert count_reused("review") == 3


def test_concurrent_run_is_detected(first, monkeypatch):
    def select_cells_during_run(*arguments, select_cells=image_samples.select_cells, **options):
        cellflow.run("images", "results", model="first", mpp=0.25)
        return select_cells(*arguments, **options)

    monkeypatch.setattr(image_samples, "select_cells", select_cells_during_run)
    with pytest.raises(CellflowError, match="a run started"):
        cellflow.train("review", "m", folds=0)


def test_equal_image_names_in_two_sets_are_distinct(rows):
    make_fields(Path("other"), 2, lambda _: 0.25)
    report = cellflow.train(
        ["points.csv", "other/points.csv"], "m", folds=0, **FIRST_OPTIONS
    ).report
    assert (report["images"], report["groups"], report["cells"]) == (6, 6, 96)


def test_mpp_may_not_override_file_metadata_in_another_set(rows, invoke_cli):
    pixels = np.array(Image.open("images/0.png"))
    tifffile.imwrite("a.tif", pixels, resolution=(2e4, 2e4), resolutionunit="CENTIMETER")
    write_csv(Path("more.csv"), "image,x,y,class", [("a.tif", *rows[0][1:])])
    with pytest.raises(CellflowError, match=r"would replace the 0.5 of a.tif; give --default-mpp"):
        cellflow.train(["points.csv", "more.csv"], "m", **FIRST_OPTIONS)
    completed = invoke_cli(
        "train points.csv more.csv --default-mpp 0.25 --folds 0 --work work --out m"
    )
    assert completed.exit_code == 0 and Model.load("m").card.needs_mpp
    assert cellflow.open_run("work").images.mpp.tolist() == [0.5] + [0.25] * 4


def test_incompatible_label_sets_are_rejected(rows, table):
    for name, size in (("a.csv", 0.25), ("b.csv", 0.5)):
        write_csv(Path(name), "image,x,y,class,mpp", [(*rows[0], size)])
    for data, message in (
        (["a.csv", "b.csv"], "0.25 in .*a.csv and 0.5 in"),
        (["points.csv", table], "must be the only DATA"),
        (["points.csv", "images"], "have no classes"),
        (["points.csv", "gone"], "no file or directory gone"),
        ([], "at least one"),
    ):
        with pytest.raises(CellflowError, match=message):
            load_labelled_data(data)
