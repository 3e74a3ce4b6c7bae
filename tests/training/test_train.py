import json
import shutil
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
import pytest
import tifffile
from PIL import Image
from support.labelled_data import make_crops, save_image, write_csv

import cellflow
from cellflow import CellflowError
from cellflow.pipeline.model import Model
from cellflow.segment.watershed import Watershed
from cellflow.training import cross_validation
from cellflow.training.datasets import builder, samples
from cellflow.training.datasets.loading import load_labelled_data

pytestmark = pytest.mark.slow


def list_hidden_files():
    return [path.name for path in Path().glob(".*")]


def test_model_trained_at_40x_applies_at_20x(rows, invoke_cli):
    completed = invoke_cli(
        "train points.csv --pipeline histology --mpp 0.25 --classifier elm --out m"
    )
    assert (
        completed.exit_code == 0
        and "64 of 64 points" in completed.stdout
        and not list_hidden_files()
    )
    card = Model.load("m").card
    assert card.needs_mpp and card.counts == {"large": 32, "small": 32}
    assert card.scores["folds"] == 3 and card.scores["macro_f1"] > 0.95
    assert "nucleus_area_um2" in card.columns
    assert not {"x", "y", "on_border", "nucleus_area_px2"} & set(card.columns)

    half = cv2.resize(
        np.array(Image.open("images/0.png")), (128, 128), interpolation=cv2.INTER_AREA
    )
    cells = cellflow.run(save_image(Path("half.png"), half), "out", model="m", mpp=0.5).cells
    found = {(int(c.x) // 32, int(c.y) // 32): c["class"] for _, c in cells.iterrows()}
    assert found == {(x // 64, y // 64): kind for _, x, y, kind in rows[:16]}


def test_without_a_pixel_size_the_model_is_in_pixels(rows):
    card = cellflow.train("points.csv", "m", folds=0).card
    assert not card.needs_mpp and card.pipeline["working_mpp"] is None and card.scores == {}
    assert "nucleus_area_px2" in card.columns and "nucleus_area_um2" not in card.columns


def test_working_mpp_defaults_to_image_resolution(rows):
    write_csv(Path("points.csv"), "image,x,y,class,mpp", [(*row, 0.25) for row in rows])
    card = cellflow.train("points.csv", "m", settings=["pipeline.working_mpp=none"], folds=0).card
    assert card.needs_mpp and card.pipeline["working_mpp"] == 0.25


def test_mix_of_pixel_sizes_is_refused(rows):
    pixels = np.array(Image.open("images/0.png"))
    tifffile.imwrite("a.tif", pixels, resolution=(4e4, 4e4), resolutionunit="CENTIMETER")
    write_csv(Path("points.csv"), "image,x,y,class", [*rows, ("a.tif", *rows[0][1:])])
    with pytest.raises(CellflowError, match="--mpp"):
        cellflow.train("points.csv", "m")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("missing.csv --out m", "line 2: 1 of 1 images are missing"),
        ("points.csv --out m --classes small", "only one class"),
        ("points.csv --out m --classes tiny", "the classes are large, small"),
        ("points.csv --out m --classifier elm --set elm.nodes=3", "no parameter 'nodes'"),
        ("points.csv --out m --classifier elm --set elm.hidden=-3", "hidden"),
        ("points.csv --out m --set svm.C=3", "cannot set a parameter of 'svm'"),
        ("points.csv --out m --classifier elm,svm", "one classifier"),
        ("points.csv --out m --folds 1", "--folds"),
        ("points.csv --out m --merge small", "NAME=CLASS"),
        ("points.csv --out m --features ,", "measures nothing"),
        ("points.csv --out m --fit-segmenter", "cannot be trained"),
        ("points.csv --out points.csv", "is not a model"),
        ("points.csv --out points.csv/m", "not a writable directory"),
        ("points.csv --out images", "is a directory"),
        (". --out m", "give a label table, such as"),
        ("images/0.png --out m", "not labelled data"),
    ],
)
def test_invalid_options_are_rejected_before_processing(
    rows, invoke_cli, monkeypatch, line, message
):
    write_csv(Path("missing.csv"), "image,class", [("gone.png", "a")])
    monkeypatch.delattr(builder, "measure_images")
    completed = invoke_cli(f"train {line}")
    assert completed.exit_code == 2 and message in completed.stderr
    assert not Path("m").exists() and not list_hidden_files()


def test_features_survive_an_interruption(rows, monkeypatch):
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(cross_validation, "fit_classifier", raise_interrupt)
        cellflow.train("points.csv", "m", mpp=0.25)
    assert list_hidden_files() == [".m.work"] and not Path("m").exists()
    monkeypatch.setattr(Watershed, "segment", None)
    assert cellflow.train("points.csv", "m", mpp=0.25, folds=0).report["cells"] == 64
    assert not list_hidden_files()


def test_model_is_independent_of_work_directory_contents(rows):
    write_csv(Path("some.csv"), "image,x,y,class", rows[32:])
    some = cellflow.train("some.csv", "m", mpp=0.25, folds=0, work="work")
    reused = cellflow.train("points.csv", "m", mpp=0.25, folds=0, work="work")
    assert cellflow.open_run("work").status["tiles"]["computed"] == 2
    assert reused.digest == cellflow.train("points.csv", "m", mpp=0.25, folds=0).digest
    assert some.digest == cellflow.train("some.csv", "m", mpp=0.25, folds=0, work="work").digest
    assert reused.digest != cellflow.train("points.csv", "m", mpp=0.25, folds=0, seed=1).digest


def test_large_table_stays_on_disk_and_gives_the_same_model(rows, monkeypatch):
    expected = cellflow.train("points.csv", "m", mpp=0.25, classifier="elm", work="work")
    monkeypatch.setattr(samples, "MAX_IN_MEMORY_BYTES", 0)
    monkeypatch.setattr(samples, "_BLOCK_BYTES", 2000)
    kinds, fit = set(), cross_validation.fit_classifier
    monkeypatch.setattr(
        cross_validation, "fit_classifier", lambda *a: kinds.add(type(a[1].features)) or fit(*a)
    )
    assert (
        cellflow.train("points.csv", "m", mpp=0.25, classifier="elm", work="work").digest
        == expected.digest
    )
    assert kinds == {np.memmap}


def test_corrupt_and_empty_images_are_reported_and_skipped(tmp_path, invoke_cli):
    make_crops(tmp_path / "crops")
    save_image(tmp_path / "crops/small/blank.png", np.full((80, 80, 3), 240, np.uint8))
    Path("crops/large/cut.png").write_bytes(Path("crops/large/0.png").read_bytes()[:200])
    completed = invoke_cli("train crops --classifier elm --mpp 0.25 --out models/m")
    assert completed.exit_code == 1 and "large/cut.png" in completed.stderr
    assert "1 images gave no cell" in completed.stdout
    assert Model.load("models/m").card.counts == {"large": 6, "small": 6}


def test_fusion_receives_column_groups_per_extractor(rows):
    model = cellflow.train(
        "points.csv", "m", classifier="fusion", features="shape,haralick", folds=0
    )
    shape, texture = ([model.card.columns[i] for i in g] for g in model.estimator.column_groups)
    assert shape + texture == model.card.columns
    assert "nucleus_area_px2" in shape and len(texture) == 13


def test_covariates_come_from_the_label_table_and_then_from_the_manifest(rows):
    write_csv(Path("points.csv"), "image,x,y,class,Age", [(*row, row[0][7]) for row in rows])
    chosen = {"classifier": "covariate-weighted", "settings": ["covariate-weighted.covariates=age"]}
    model = cellflow.train("points.csv", "m", mpp=0.25, folds=0, **chosen)
    assert model.card.covariates == ["age"]
    assert model.estimator.n_features_in_ == len(model.card.columns) + 1
    manifest = write_csv(Path("new.csv"), "image,age", [("images/0.png", 2)])
    cells = cellflow.run(manifest, "out", model="m", mpp=0.25).cells
    assert cells["class"].value_counts().tolist() == [8, 8]


def test_labelled_cell_table_trains_a_model_for_images(rows):
    cells = cellflow.run("images", "out", mpp=0.25).cells
    cells["class"] = np.where(cells.nucleus_area_um2 > cells.nucleus_area_um2.mean(), "big", "wee")
    cells.to_csv("cells.csv", index=False)
    card = cellflow.train("cells.csv", "m", "histology", folds=0).card
    from_images = cellflow.train("points.csv", "n", mpp=0.25, folds=0).card.columns
    assert card.needs_mpp and card.columns == [c for c in from_images if "embedding" not in c]
    again = cellflow.run("images", "out", model="m", mpp=0.25).cells
    assert again["class"].tolist() == cells["class"].tolist()


def test_model_from_given_nuclei_runs_with_another_segmenter(rows):
    cellflow.train("points.csv", "m", segmenter="masks", mpp=0.25, folds=0)
    shutil.rmtree("masks")
    result = cellflow.evaluate("points.csv", model="m", segmenter="watershed", mpp=0.25)
    assert result["data"]["recall"] == 1 and result["classifiers"][0]["scores"]["auc"] > 0.9


def test_pipeline_file_names_and_sets_the_classifier(table):
    Path("p.toml").write_text('base = "histology"\nclassifier = "svm"\n[svm]\nC = 3.0\n')
    model = cellflow.train(table, "m", "p.toml")
    assert model.card.classifier == "svm" and model.estimator.C == 3
    assert model.card.pipeline is None and json.dumps(model.card.scores, allow_nan=False)


def test_large_parquet_table_is_read_in_blocks(table, monkeypatch):
    frame = pd.read_csv(table).assign(group=np.arange(120) % 12)
    frame.to_parquet("table.parquet")
    expected = cellflow.train("table.parquet", "m", classifier="elm")
    monkeypatch.setattr(samples, "MAX_IN_MEMORY_BYTES", 0)
    monkeypatch.setattr(samples, "_BLOCK_BYTES", 1000)
    assert isinstance(load_labelled_data("table.parquet").features, np.memmap)
    assert (
        cellflow.train("table.parquet", "m", classifier="elm").digest == expected.digest
        and not list_hidden_files()
    )
    frame.loc[99, "class"] = None
    frame.to_parquet("table.parquet")
    with pytest.raises(CellflowError, match=r"table\.parquet, row 100"):
        cellflow.train("table.parquet", "m", classifier="elm")


def test_two_class_scores_are_reported_by_default(table, invoke_cli):
    assert (
        "mild, severe against the rest: accuracy"
        in invoke_cli(f"train {table} --classifier elm --out m").stdout
    )
    [scored] = cellflow.evaluate(table, classifier="elm")["classifiers"]
    assert scored["two_class"]["positive"] == ["mild", "severe"]


def test_output_names_the_pipeline_and_a_model_in_pixels(rows, invoke_cli):
    line = "train points.csv --segmenter watershed --folds 0 --out m"
    assert "Pipeline histology, segmenter watershed" in (output := invoke_cli(line).stdout)
    assert (
        "magnification" in output and "magnification" not in invoke_cli(f"{line} --mpp 0.25").stdout
    )
