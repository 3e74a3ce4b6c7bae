import pickle
import pickletools
import zipfile

import numpy as np
import pandas as pd
import pytest
import torch

import cellflow
from cellflow import CellflowError
from cellflow.classify import storage
from cellflow.pipeline.model import Model
from cellflow.stages import Cells, Crops, Patch
from cellflow.testing import check_stage

pytestmark = pytest.mark.slow
TINY = {"side_px": 16, "width": 4, "steps": 10, "turns": 1}


@pytest.fixture(scope="module")
def example(field):
    pixels, labels, rows = field
    crops = Crops(TINY["side_px"]).cut(Patch.of(pixels), Cells.from_labels(nucleus=labels))
    return crops, np.array([row[2] for row in rows])


def test_contract():
    check_stage("cnn", parameters=TINY | {"steps": 40}, skip=["speed"])


def test_fit_restores_torch_state(example):
    before, threads = torch.get_rng_state(), torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        fitted = cellflow.make_classifier("cnn", **TINY).fit(*example)
        fitted.predict(example[0])
        assert torch.get_num_threads() == 2 and torch.equal(before, torch.get_rng_state())
    finally:
        torch.set_num_threads(threads)
    assert not any("torch" in str(text) for _, text, _ in pickletools.genops(pickle.dumps(fitted)))


def test_evaluate_compares_cnn_with_feature_classifier(points, small_cnn, tmp_path):
    result = cellflow.evaluate(points, classifier="cnn,elm", folds=2, work=tmp_path, **small_cnn)
    accuracy = {each["name"]: each["scores"]["accuracy"] for each in result["classifiers"]}
    assert accuracy["cnn"] > 0.9 > accuracy["elm"]  # shape is independent of chromatin
    assert cellflow.open_run(tmp_path).cells.shape[1] < 100


def test_model_stores_arrays_and_needs_no_columns(cnn_model, points, client):
    model = Model.load(cnn_model)
    assert model.card.columns == [] and model.card.pipeline["crops"]["micrometres"]
    assert zipfile.ZipFile(cnn_model).read("classifier.bin").startswith(storage.SIGNATURE)
    result = cellflow.evaluate(points, model=cnn_model, client=client)
    assert result["classifiers"][0]["scores"]["accuracy"] > 0.9


def test_classes_do_not_depend_on_workers_tiles_or_reuse(cnn_model, points, tmp_path, client):
    images = points.parent / "images"
    whole = cellflow.run(images, tmp_path / "whole", model=cnn_model, client=client).cells
    assert set(whole["class"]) == {"coarse", "fine"} and whole.shape[1] < 100
    tiled = cellflow.run(images, tmp_path / "tiled", model=cnn_model, workers=2, tile_size=100)
    pd.testing.assert_frame_equal(whole, tiled.cells, check_exact=True)
    for tile_size in None, 100:
        out, options = tmp_path / f"later{tile_size}", {"tile_size": tile_size, "client": client}
        cellflow.run(images, out, segmenter="watershed", features="shape", **options)
        later = cellflow.run(images, out, model=cnn_model, **options)
        assert later.status["tiles"]["computed"] == 0
        pd.testing.assert_frame_equal(whole, later.cells, check_exact=True)


def test_cnn_needs_no_extractor(points, small_cnn, tmp_path):
    options = small_cnn | {"features": [], "settings": {f"cnn.{k}": v for k, v in TINY.items()}}
    model = cellflow.train(points, tmp_path / "m", classifier="cnn", folds=0, **options)
    assert sum(model.card.counts.values()) > 70
    with pytest.raises(CellflowError, match="elm needs features"):
        cellflow.evaluate(points, classifier="cnn,elm", **options)


def test_unsupported_inputs_are_rejected(cnn_model, points, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = tmp_path / "table.csv"
    table.write_text("a,class\n" + "1,coarse\n2,fine\n" * 9)
    for options in {"classifier": "cnn"}, {"model": cnn_model}:
        with pytest.raises(CellflowError, match="needs images"):
            cellflow.evaluate(table, **options)
    with pytest.raises(CellflowError, match="side_px must be from"):
        cellflow.evaluate(points, classifier="cnn", settings={"cnn.side_px": 10**6})
    with pytest.raises(ValueError, match="train it on images"):
        cellflow.make_classifier("least-cost", learner="cnn").fit(np.eye(4), [0, 1, 0, 1])


def test_cnn_layers_as_deep_features(cnn_model, field):
    pixels, labels, rows = field
    settings = {"deep.model": str(cnn_model)}
    table = cellflow.measure(pixels, labels, "deep", mpp=0.5, settings=settings)
    assert table.columns[[0, -1]].tolist() == ["nucleus_deep4_crop_0", "nucleus_deep5_crop_63"]
    classes = [row[2] for row in rows]
    svm = cellflow.make_classifier("pca-svm", components=4).fit(table[:15], classes[:15])
    assert svm.score(table[15:], classes[15:]) >= 0.9
    check_stage("deep", parameters={"model": str(cnn_model)}, skip=["speed", "worker"])
