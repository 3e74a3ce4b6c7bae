"""The contract of every built-in classifier."""

import functools
import json

import joblib
import numpy as np
import pytest
from classify.synthetic import (
    FAST_PARAMETERS,
    NAMES,
    generate_blobs,
    generate_irregular_blobs,
    make_seeded,
)
from sklearn.utils.estimator_checks import check_estimator

from cellflow.classify import DEFAULT_CLASSIFIER, storage

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
every_classifier = pytest.mark.parametrize("name", NAMES)
TRAIN, TEST = generate_irregular_blobs([50, 20, 2]), generate_irregular_blobs([300, 100, 5], seed=1)


@functools.cache
def get_fitted(name):
    return make_seeded(name).fit(*TRAIN)


def test_default_classifier_is_builtin():
    assert DEFAULT_CLASSIFIER in NAMES


@pytest.mark.slow
@every_classifier
def test_passes_sklearn_estimator_checks(name):
    check_estimator(make_seeded(name, **FAST_PARAMETERS.get(name, {})), on_skip=None)


@pytest.mark.slow
@every_classifier
def test_fits_with_missing_values_and_two_row_class(name):
    model, (X, y) = get_fitted(name), TEST
    probabilities = model.predict_proba(X)
    assert list(model.classes_) == ["a", "b", "c"]
    assert probabilities.min() >= 0
    np.testing.assert_allclose(probabilities.sum(axis=1), 1)
    decide = getattr(model, "decide", lambda values: values.argmax(axis=1))
    assert (model.predict(X) == model.classes_[decide(probabilities)]).all()
    assert model.score(X, y) > (0.6 if name == "least-cost" else 0.88)


@every_classifier
def test_predictions_are_batch_invariant(name):
    model, X = get_fitted(name), TEST[0]
    expected, order = model.predict_proba(X), np.random.default_rng(0).permutation(len(X))
    assert (model.predict_proba(X[order]) == expected[order]).all()
    assert (model.predict_proba(X[7:8]) == expected[7]).all()
    assert model.predict_proba(X[:0]).shape == (0, 3)


@every_classifier
def test_storage_round_trip_uses_no_python_names(name):
    model = get_fitted(name)
    loaded = storage.loads(storage.dumps(model))
    assert b"cellflow." not in storage.dumps(model) and b'"object"' not in storage.dumps(model)
    assert (loaded.predict_proba(TEST[0]) == model.predict_proba(TEST[0])).all()
    assert json.dumps(loaded.get_params()) == json.dumps(model.get_params())


@pytest.mark.slow
@every_classifier
def test_seed_fixes_result_on_any_backend(name):
    with joblib.parallel_config("threading", n_jobs=2):
        parallel = make_seeded(name).fit(*TRAIN)
    assert (parallel.predict_proba(TEST[0]) == get_fitted(name).predict_proba(TEST[0])).all()


@pytest.mark.slow
@every_classifier
@pytest.mark.parametrize(
    ("counts", "groups"), [([2, 2], 1), ([1, 1], 1), ([20, 1, 1], 2), ([12, 2], 3)]
)
@pytest.mark.parametrize("is_empty", [False, True])
def test_degenerate_tables_give_probabilities(name, counts, groups, is_empty):
    if name == "one-class" and max(counts) < 2:
        pytest.skip("refused: it needs two normal rows")
    X, y = generate_blobs(counts)
    X = np.full_like(X, np.nan) if is_empty else X
    model = make_seeded(name, **FAST_PARAMETERS.get(name, {})).fit(
        X, y, groups=np.arange(len(y)) % groups
    )
    np.testing.assert_allclose(model.predict_proba(TEST[0][:, :4]).sum(axis=1), 1)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["elm", "cs-elm", "kernel-elm", "svm", "fusion", "mlp"])
def test_confidence_matches_accuracy(name):
    model = make_seeded(name).fit(*generate_blobs([150, 150, 150], gap=1.5))
    X, y = generate_blobs([1000, 1000, 1000], gap=1.5, seed=1)
    assert model.predict_proba(X).max(axis=1).mean() == pytest.approx(model.score(X, y), abs=0.06)


@pytest.mark.parametrize("name", ["svm", "mixed-kernel-svm", "kernel-elm", "fusion-boost"])
def test_kernel_methods_reject_too_many_rows(name):
    with pytest.raises(ValueError, match=r"at most \d0,000 rows.*use elm"):
        make_seeded(name).fit(*generate_blobs([50_000, 1]))


@pytest.mark.parametrize(
    ("name", "parameters", "message"),
    [
        ("elm", {"hidden": 10**9}, "'hidden'"),
        ("svm", {"C": -1}, "'C'"),
        ("svm", {"class_weight": {"z": 2}}, "names 'z'"),
        ("svm", {"class_weight": {"a": 0}}, "positive"),
        ("elm-adacx", {"variant": "C4"}, "'variant'"),
        ("mixed-kernel-svm", {"linear": 0.8, "quadratic": 0.8}, "sum"),
        ("fusion", {"column_groups": [[0], [9]]}, "0 to 3"),
        ("least-cost", {"costs": [[0, 1, 1]]}, "row and column"),
        ("one-class", {"normal": "z"}, "names 'z'"),
        ("covariate-weighted", {"covariates": ["age"], "log_odds": {"a": {"ag": 1}}}, "keys"),
    ],
)
def test_invalid_parameter_is_named(name, parameters, message):
    with pytest.raises(ValueError, match=message):
        make_seeded(name, **parameters).fit(*generate_blobs([10, 10]))


def test_too_many_classes_are_rejected():
    X = generate_blobs([600])[0]
    with pytest.raises(ValueError, match="at most 100 classes"):
        make_seeded("svm").fit(X, np.arange(600) // 4)
