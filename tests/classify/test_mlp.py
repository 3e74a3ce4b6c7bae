import numpy as np
import pytest
from classify.synthetic import generate_blobs, make_seeded
from sklearn.neural_network import MLPClassifier

from cellflow import make_classifier
from cellflow.classify import DEFAULT_CLASSIFIER, calibration, mlp
from cellflow.pipeline.model import balance_probabilities, predict


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("present_codes", [[0, 1], [0, 2], [0, 1, 2]])
def test_extracted_weights_reproduce_sklearn(present_codes):
    X, y = generate_blobs([60] * len(present_codes), gap=1.5)
    codes = np.array(present_codes)[np.unique(y, return_inverse=True)[1]]
    weights = np.where(y == "a", 0.5, 1.5)
    network = mlp.Network.fit(X, codes, weights, 4, 10.0, class_count=3, seed=0)
    reference = MLPClassifier(4, "tanh", solver="lbfgs", alpha=10, max_iter=100, random_state=0)
    expected = reference.fit(X.astype(float), codes, weights).predict_proba(X)
    actual = calibration.softmax(network(X)[:, present_codes])
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.slow
def test_adam_agrees_with_lbfgs(monkeypatch):
    X, y = generate_blobs([1500, 500], gap=1.5)
    expected = make_seeded("mlp", hidden=8, decay=1.0).fit(X, y).predict_proba(X)
    monkeypatch.setattr(mlp, "LBFGS_MAX_ROWS", 1500)
    actual = make_seeded("mlp", hidden=8, decay=1.0).fit(X, y).predict_proba(X)
    assert 0 < np.abs(actual - expected).mean() < 0.05


@pytest.mark.slow
@pytest.mark.parametrize("counts", [[1500, 300, 60], [3000, 600, 120]])
def test_default_counts_follow_training_frequencies(counts):
    train, (X, _) = (
        generate_blobs(counts, gap=1.5),
        generate_blobs([5000, 1000, 200], gap=1.5, seed=1),
    )
    model = make_classifier(DEFAULT_CLASSIFIER, random_state=0, hidden=8, decay=10.0).fit(*train)
    classes, probabilities = predict(model, X)
    np.testing.assert_allclose(probabilities.sum(axis=0), [5000, 1000, 200], rtol=0.2)
    np.testing.assert_allclose(np.bincount(classes), [5000, 1000, 200], rtol=0.3)

    # Ranking sees exactly the probabilities of the class-balanced model, which overcounts.
    balanced = model.set_params(class_weight="balanced").fit(*train).predict_proba(X)
    assert np.bincount(balanced.argmax(axis=1))[2] > 3 * 200
    assert balance_probabilities(model, balanced) is balanced
    model.set_params(class_weight=None).fit(*train)
    np.testing.assert_allclose(balance_probabilities(model, probabilities), balanced, atol=1e-5)


def test_separable_classes_keep_argmax_decisions():
    model = make_seeded("mlp", hidden=4, decay=1.0).fit(*generate_blobs([200, 10], gap=6))
    assert (model.decision_weights_ == 1).all()


def test_uninformative_features_do_not_predict_rare_class():
    X, y = generate_blobs([400, 20], gap=0)
    assert (make_seeded("mlp", hidden=4, decay=100.0).fit(X, y).predict(X) == "a").all()
