"""Built-in models, the logistic classifier behind them, and limits on model files."""

import json
import tracemalloc
import zipfile

import numpy as np
import pytest
from classify.synthetic import generate_blobs, make_seeded
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression

from cellflow import CellflowError
from cellflow.classify.logistic import Logistic
from cellflow.pipeline import model as model_module
from cellflow.pipeline.model import Model, ModelCard, balance_probabilities

WEIGHTS, BIAS = np.array([[1.0, -2.0], [0.5, 3.0], [0.0, 0.0]]), np.array([0.1, -0.2, 0.3])


def build_model(classes=("z", "a", "m"), **options):
    card = ModelCard(None, False, ["first", "second"], [], list(classes), "logistic", 1, {})
    return Model.of(card, Logistic.from_weights(classes, WEIGHTS, BIAS, **options))


def test_logistic_from_weights_is_softmax_layer():
    estimator = build_model(fill_values=[4, 5], class_prior=[6, 3, 1]).estimator
    probabilities = estimator.predict_proba([[1, 2], [np.nan, -1]])
    expected = softmax([[1, 2], [4, -1]] @ WEIGHTS.T + BIAS, axis=1)
    np.testing.assert_allclose(probabilities, expected)
    assert estimator.classes_.tolist() == ["z", "a", "m"]
    np.testing.assert_allclose(balance_probabilities(estimator, np.array([[0.6, 0.3, 0.1]])), 1 / 3)


def test_logistic_from_weights_checks_shapes():
    with pytest.raises(ValueError, match=r"each of 2 classes, got the shapes \(3, 2\)"):
        Logistic.from_weights(["a", "b"], WEIGHTS, BIAS)


@pytest.mark.parametrize("counts", [[40, 20], [40, 20, 10]])
def test_logistic_matches_sklearn(counts):
    X, y = generate_blobs(counts, gap=1.5)
    scaled = (X - np.median(X, axis=0)) / X.std(axis=0)
    expected = LogisticRegression(C=2).fit(scaled, y).predict_proba(scaled)
    actual = make_seeded("logistic", C=2).fit(X, y).predict_proba(X)
    np.testing.assert_allclose(actual, expected, atol=1e-3)


def test_builtin_name_resolves_unless_file_exists(tmp_path, monkeypatch):
    (tmp_path / "builtin").mkdir()
    (tmp_path / "builtin/cells.model").write_bytes(build_model().to_bytes())
    monkeypatch.setattr(model_module, "BUILTIN_DIRECTORY", tmp_path / "builtin")
    monkeypatch.chdir(tmp_path)
    assert Model.load("cells").digest == Model.load("Cells").digest == build_model().digest
    with pytest.raises(CellflowError, match="the built-in models are cells"):
        Model.load("cels")
    (tmp_path / "cells").mkdir()
    assert Model.load("cells").digest == build_model().digest
    (tmp_path / "cells").rmdir()
    (tmp_path / "cells").write_bytes(build_model(["x", "y", "z"]).to_bytes())
    assert Model.load("cells").card.classes == ["x", "y", "z"]


@pytest.mark.parametrize("declared_size", [None, 100])
@pytest.mark.parametrize("method", [zipfile.ZIP_DEFLATED, zipfile.ZIP_ZSTANDARD])
def test_zip_bomb_is_rejected_without_unpacking(tmp_path, method, declared_size):
    (source := tmp_path / "source.model").write_bytes(build_model().to_bytes())
    with zipfile.ZipFile(tmp_path / "bomb.model", "w", method) as archive:
        archive.writestr("model.json", zipfile.Path(source, "model.json").read_bytes())
        archive.writestr("classifier.bin", bytes(20_000_000))
        archive.getinfo("classifier.bin").file_size = declared_size or 20_000_000
    tracemalloc.start()
    try:
        with pytest.raises(CellflowError, match="not a cellflow model"):
            Model.load(tmp_path / "bomb.model")
        assert tracemalloc.get_traced_memory()[1] < 5_000_000
    finally:
        tracemalloc.stop()


def test_recompressed_model_keeps_digest(tmp_path):
    model = build_model()
    (source := tmp_path / "source.model").write_bytes(model.to_bytes())
    description = json.loads(zipfile.Path(source, "model.json").read_bytes())
    with zipfile.ZipFile(tmp_path / "small.model", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("model.json", json.dumps(description))
        archive.writestr("classifier.bin", model.weights)
    assert Model.load(tmp_path / "small.model").digest == model.digest
