"""Models written by earlier releases, on synthetic data. Never regenerate these archives.

`<release>-<package>.zip` holds a model file for each classifier, with input rows and that release's
outputs. `estimators-*.zip` holds serialised estimators from before 0.3.0, or from the version of
scikit-learn in its name.
"""

import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest

from cellflow.classify import storage
from cellflow.pipeline.model import Model
from cellflow.plugins import registry
from cellflow.plugins.schemas import SCHEMAS_BY_TAG

GOLDEN = Path(__file__).with_name("golden")
SCHEMA_KEYS = json.loads((GOLDEN / "schemas.json").read_text())


def list_cases(pattern, suffix):
    return [
        pytest.param(
            path,
            name.removesuffix(suffix),
            id=f"{path.stem}-{name.removesuffix(suffix)}",
            marks=[pytest.mark.slow] * ("deep" in path.stem),
        )
        for path in sorted(GOLDEN.glob(pattern))
        for name in zipfile.Path(path).root.namelist()
        if name.endswith(suffix) and name not in ("rows.npy", "lab.model")
    ]


def check_golden_model(archive_path, name, directory):
    with zipfile.ZipFile(archive_path) as archive:
        path = Path(archive.extract(f"{name}.model", directory))
        expected = dict(np.load(archive.open(f"{name}.npz")))
    model = Model.load(path)
    assert model.digest == expected["digest"]
    assert model.to_bytes() == path.read_bytes()
    classes, probabilities = model.predict(expected["rows"])
    assert (classes == expected["classes"]).all()
    np.testing.assert_allclose(probabilities, expected["probabilities"], atol=1e-5)
    rewritten = storage.loads(storage.dumps(model.estimator))
    assert (rewritten.predict_proba(expected["rows"]) == probabilities).all()


@pytest.mark.slow
@pytest.mark.parametrize(("archive_path", "name"), list_cases("[0-9]*.zip", ".model"))
def test_released_model_keeps_digest_and_predictions(archive_path, name, tmp_path):
    check_golden_model(archive_path, name, tmp_path)


@pytest.mark.parametrize(("archive_path", "name"), list_cases("estimators-*.zip", ".npy"))
def test_older_estimator_keeps_predictions(archive_path, name):
    with zipfile.ZipFile(archive_path) as archive:
        estimator = storage.loads(archive.read(name))
        rows, expected = (np.load(archive.open(f"{stem}.npy")) for stem in ("rows", name))
    np.testing.assert_allclose(estimator.predict_proba(rows), expected, atol=1e-4)


@pytest.mark.slow
def test_third_party_model_without_schema_loads_and_saves(tmp_path):
    directory = GOLDEN.parent
    code = "import sys, test_golden_models as t; t.check_golden_model(*sys.argv[1:])"
    result = subprocess.run(
        [sys.executable, "-B", "-c", code, GOLDEN / "0.3.0-lab.zip", "lab", tmp_path],
        env=os.environ | {"PYTHONPATH": f"{directory}{os.pathsep}{directory / 'third_party'}"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize("name", sorted(SCHEMA_KEYS))
def test_released_tags_and_keys_still_exist(name):
    """A key or parameter in schemas.json may never be renamed or removed without a migration."""
    registry.find_stage("classifier", name).load()
    for tag, keys in SCHEMA_KEYS[name].items():
        schema = SCHEMAS_BY_TAG[tag]
        parameters = schema.cls().get_params() if hasattr(schema.cls, "get_params") else ()
        assert set(keys.split()) <= {*schema.attributes, *parameters}
