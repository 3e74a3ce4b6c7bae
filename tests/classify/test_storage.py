import io
import json
import pickle
import subprocess
import sys

import numpy as np
import pytest
from classify.synthetic import generate_blobs, make_seeded
from hypothesis import given
from hypothesis import strategies as st
from sklearn.base import BaseEstimator
from sklearn.ensemble import RandomForestClassifier
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeClassifier

from cellflow import CellflowError
from cellflow.classify import storage
from cellflow.stages import stored_as

X, Y = generate_blobs([20, 20])


@pytest.fixture(scope="module")
def serialised():
    return storage.dumps(make_seeded("elm", hidden=8).fit(X, Y))


def encode_node(node, arrays=b""):
    return storage.SIGNATURE + json.dumps(node).encode() + b"\n" + arrays


@pytest.mark.parametrize("final_step", [LogisticRegression(), RandomForestClassifier(5)])
def test_sklearn_estimators_round_trip(final_step):
    model = make_pipeline(SimpleImputer(), StandardScaler(), final_step).fit(X, Y.astype(object))
    assert (storage.loads(storage.dumps(model)).predict_proba(X) == model.predict_proba(X)).all()


@pytest.mark.slow
def test_loading_elm_imports_no_training_code(serialised):
    code = (
        "import sys; from cellflow.classify import storage;"
        "storage.loads(sys.stdin.buffer.read()).predict([[0, 0, 0, 0]]);"
        "print(list(sys.modules.keys() & {'sklearn.svm', 'sklearn.model_selection', 'dask'}))"
    )
    result = subprocess.run([sys.executable, "-c", code], input=serialised, capture_output=True)
    assert result.stdout.strip() == b"[]", result.stderr


@given(st.floats(0, 1, exclude_max=True))
def test_truncated_data_is_rejected(serialised, fraction):
    with pytest.raises(CellflowError):
        storage.loads(serialised[: int(fraction * len(serialised))])


@pytest.mark.parametrize(
    "name",
    [
        "pathlib:Path",
        "this:s",
        "cellflow.plugins.registry:Entry",
        "cellflow.classify.storage:Any",
        "cellflow.classify.elm:search_grid",
        "sklearn:Bunch",
        "missing_plugin:Model",
    ],
)
def test_other_types_are_rejected_without_import(name):
    with pytest.raises(CellflowError, match="not part of an installed classifier"):
        storage.loads(encode_node({"object": [name, 1, None]}))
    assert "this" not in sys.modules


def test_malformed_data_is_rejected(serialised):
    objects, huge = io.BytesIO(), io.BytesIO()
    np.save(objects, np.array([{}]), allow_pickle=True)
    header = {"descr": "<f8", "fortran_order": False, "shape": (10**15,)}
    np.lib.format.write_array_header_1_0(huge, header)
    for content in (
        pickle.dumps(make_seeded("elm")),
        serialised + b"more",
        encode_node([1, 2]),
        encode_node({"array": None}, objects.getvalue()),
        encode_node({"array": None}, huge.getvalue()),
        storage.SIGNATURE + b"[" * 100_000,
    ):
        with pytest.raises(CellflowError):
            storage.loads(content)


def test_oversized_data_is_rejected(serialised, monkeypatch):
    monkeypatch.setattr(storage, "MAX_BYTES", 100)
    with pytest.raises(CellflowError, match="larger than"):
        storage.loads(serialised)


def test_newer_classifier_version_is_rejected(serialised):
    with pytest.raises(CellflowError, match="newer"):
        storage.loads(serialised.replace(b'"elm","version":1', b'"elm","version":2'))


def test_tree_index_out_of_range_is_rejected():
    model = DecisionTreeClassifier().fit(X, Y)
    model.tree_.children_left[0] = 10**6
    with pytest.raises(CellflowError, match="out of range"):
        storage.loads(storage.dumps(model))


def test_unsupported_type_is_named():
    model = make_seeded("elm").fit(X, Y)
    model.output_weights_ = print
    with pytest.raises(CellflowError, match="cannot hold a builtins:builtin_function"):
        storage.dumps(model)


def test_attribute_without_key_is_named():
    model = make_seeded("elm").fit(X, Y)
    model.extra_ = 1
    with pytest.raises(CellflowError, match="no key for the attribute 'extra_'"):
        storage.dumps(model)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b'"output_weights"', b'"predict"', "unknown keys"),
        (b'"hidden"', b'"predict"', "unknown keys"),
        (b'"type":"elm"', b'"type":"absent"', "not part of an installed classifier"),
    ],
)
def test_unknown_key_or_tag_is_rejected(serialised, old, new, message):
    with pytest.raises(CellflowError, match=message):
        storage.loads(serialised.replace(old, new))


def test_renamed_attribute_keeps_its_key():
    @stored_as("test/renamed", attributes={"old": "new_"})
    class Renamed(BaseEstimator):
        def predict_proba(self, X):
            return self.new_

    node = {"type": "test/renamed", "version": 1, "parameters": {}, "state": {"old": 3}}
    model = storage.loads(encode_node(node))
    assert model.predict_proba(X) == 3
    assert json.loads(storage.dumps(model).splitlines()[1]) == node


def test_duplicate_tag_is_rejected(serialised):
    with pytest.raises(ValueError, match=r"'elm'.*already used"):
        stored_as("elm")(type("Other", (), {}))
