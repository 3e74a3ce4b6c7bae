import functools

import joblib
import numpy as np
import pytest
from cellflow_imbalance import cellflow_stages, code_matrices
from cellflow_imbalance.base import Dataset
from cellflow_imbalance.resamplers import oversample_classes
from sklearn.utils.estimator_checks import check_estimator

import cellflow
from cellflow import metrics
from cellflow.classify import storage
from cellflow.plugins import registry

NAMES = [offer.name for offer in cellflow_stages()]
every_classifier = pytest.mark.parametrize("name", NAMES)


def make_fast(name, **parameters):
    """Return a seeded classifier with fast learners and few trees."""
    model = cellflow.make_classifier(name, random_state=0)
    fast = {"learner": "logistic", "learners": ["logistic", "knn"], "trees": 10, "rounds": 5}
    defaults = model.get_params()
    return model.set_params(**{key: fast[key] for key in fast.keys() & defaults} | parameters)


def generate_blobs(counts, *, gap=5.0, seed=0):
    """Class k is shifted along column k. The last columns are partly NaN, all NaN and constant."""
    rng = np.random.default_rng(seed)
    classes = rng.permutation(np.repeat(np.arange(len(counts)), counts))
    X = rng.standard_normal((len(classes), 7)) + gap * np.eye(len(counts), 7)[classes]
    X[::3, 4], X[:, 5], X[:, 6] = np.nan, np.nan, 7
    return X.astype(np.float32), np.array(list("abcd"))[classes]


TRAIN, TEST = generate_blobs([50, 20, 2]), generate_blobs([150, 60, 5], seed=1)


@functools.cache
def get_fitted(name):
    return cellflow.make_classifier(name, random_state=0).fit(*TRAIN)


def test_entry_point_offers_every_classifier():
    assert {registry.find_stage("classifier", name).package for name in NAMES} == {
        "cellflow-imbalance"
    }


@pytest.mark.slow
@every_classifier
def test_passes_sklearn_estimator_checks(name):
    check_estimator(make_fast(name), on_skip=None)


@every_classifier
def test_fits_with_missing_values_and_two_row_class(name):
    model, (X, y) = get_fitted(name), TEST
    probabilities = model.predict_proba(X)
    np.testing.assert_allclose(probabilities.sum(axis=1), 1)
    assert (model.predict(X) == model.classes_[probabilities.argmax(axis=1)]).all()
    # Undersampling leaves two rows of each class here.
    assert model.score(X, y) > (0.6 if name in ("random-under", "easy-ensemble") else 0.85)


@every_classifier
def test_storage_round_trip_is_batch_invariant(name):
    expected = get_fitted(name).predict_proba(TEST[0])
    loaded = storage.loads(storage.dumps(get_fitted(name)))
    assert b"cellflow_imbalance" not in storage.dumps(loaded)
    assert (loaded.predict_proba(TEST[0][::-1]) == expected[::-1]).all()
    assert (loaded.predict_proba(TEST[0][7:8]) == expected[7]).all()


@every_classifier
def test_seed_fixes_result_on_any_backend(name):
    serial = make_fast(name).fit(*TRAIN).predict_proba(TEST[0])
    with joblib.parallel_config("threading", n_jobs=2):
        assert (make_fast(name).fit(*TRAIN).predict_proba(TEST[0]) == serial).all()


@every_classifier
@pytest.mark.parametrize(("counts", "groups"), [([2, 2], 1), ([20, 1, 1], 2), ([12, 2], 3)])
@pytest.mark.parametrize("is_empty", [False, True])
def test_degenerate_tables_give_probabilities(name, counts, groups, is_empty):
    X, y = generate_blobs(counts)
    X = np.full_like(X, np.nan) if is_empty else X
    model = make_fast(name).fit(X, y, groups=np.arange(len(y)) % groups)
    np.testing.assert_allclose(model.predict_proba(TEST[0]).sum(axis=1), 1)


@pytest.mark.parametrize(
    "name",
    [
        *("ovo-smote", "ova-smote", "decoc", "smote", "adasyn", "random-over", "random-under"),
        *("easy-ensemble", "balanced-bagging", "balanced-forest", "fuzzy-imb"),
    ],
)
def test_balancing_raises_minority_recall(name):
    train, (X, y) = generate_blobs([600, 20], gap=1.2), generate_blobs([300, 300], gap=1.2, seed=1)

    def compute_rare_recall(model):
        confusion = metrics.confusion_matrix(y, model.fit(*train).predict(X), ["a", "b"])
        return metrics.recalls(confusion)[1]

    assert compute_rare_recall(make_fast(name)) > compute_rare_recall(make_fast("logistic")) + 0.15


@pytest.mark.parametrize("learner", ["elm", "cs-elm", "forest", "smote"])
def test_any_registered_classifier_can_be_learner(learner):
    model = make_fast("ovo", learner=learner).fit(*TRAIN)
    assert type(model.learners_[0]) is type(cellflow.make_classifier(learner))
    assert model.score(*TEST) > 0.9


def test_misspelt_learner_is_named():
    with pytest.raises(cellflow.CellflowError, match="did you mean 'forest'"):
        make_fast("dovo", learners=["svm", "forrest"]).fit(*TRAIN)


def test_dovo_selects_best_learner():
    X = np.random.default_rng(0).uniform(-1, 1, (200, 2))
    assert make_fast("dovo").fit(X, X.prod(axis=1) > 0).chosen_ == ["knn"]


def test_oaho_predicts_first_positive_class():
    model = make_fast("oaho").fit(*generate_blobs([20, 60, 30, 40], gap=1))
    X = generate_blobs([100] * 4, gap=1, seed=1)[0]
    is_positive = np.c_[
        code_matrices.predict_positive(model.learners_, model._scale(X)) > 0.5, np.ones(len(X))
    ]
    assert (model.predict(X) == np.array(list("bdca"))[is_positive.argmax(axis=1)]).all()


@pytest.mark.parametrize(("classes", "length"), [(2, 1), (3, 6), (4, 25), (6, 39)])
def test_decoding_recovers_consistent_probabilities(classes, length):
    rng = np.random.default_rng(0)
    code, truth = (
        code_matrices.build_sparse_random(classes, rng),
        rng.dirichlet(np.ones(classes), 5),
    )
    assert len(np.unique(code, axis=0)) == length
    positive = (truth @ (code > 0).T) / (truth @ (code != 0).T)
    np.testing.assert_allclose(
        code_matrices.decode_probabilities(code, positive, rng.random(length)), truth, atol=1e-6
    )


def test_synthetic_rows_join_groups_of_their_class():
    X, labels = np.random.default_rng(0).random((30, 2), np.float32), np.repeat([0, 1], [26, 4])
    oversampled = oversample_classes(Dataset(X, labels, None, 0))
    assert list(oversampled.class_counts) == [26, 26]
    assert (labels[oversampled.groups] == oversampled.codes).all()


@pytest.mark.parametrize(
    ("name", "rows"), [("smote", "80,000"), ("enn", "52,000"), ("ova", "52,000")]
)
def test_learner_row_limit_is_checked_before_fitting(name, rows):
    with pytest.raises(ValueError, match=f"give {rows} rows to svm.*set learner to elm"):
        cellflow.make_classifier(name).fit(*generate_blobs([40_000, 12_000]))


def test_learner_over_row_limit_is_excluded_from_selection(monkeypatch):
    monkeypatch.setattr("cellflow_imbalance.learners.NearestNeighbours.max_rows", 150)
    X = np.random.default_rng(0).uniform(-1, 1, (200, 2))
    assert make_fast("dovo").fit(X, X.prod(axis=1) > 0).chosen_ == ["logistic"]
