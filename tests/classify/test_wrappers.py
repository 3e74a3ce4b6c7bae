import numpy as np
import pytest
from classify.synthetic import generate_blobs, make_seeded

from cellflow import metrics


@pytest.mark.parametrize("costs", [{"b": 9}, {"b": {"a": 9}}, [[0, 1], [9, 0]]])
def test_costs_shift_decision_threshold(costs):
    model = make_seeded("least-cost", costs=costs).fit(*generate_blobs([50, 50]))
    assert list(model.decide(np.array([[0.91, 0.09], [0.89, 0.11]]))) == [0, 1]


def generate_temperature_table(seed):
    """Disease is common only in images taken near 20 degrees."""
    rng = np.random.default_rng(seed)
    images = np.repeat(np.arange(200), 5)
    temperature = rng.uniform(5, 35, 200)[images]
    ill = rng.random(len(images)) < np.where(abs(temperature - 20) < 7, 0.9, 0.1)
    X = np.column_stack([ill + rng.standard_normal(len(ill)), temperature])
    return X, np.where(ill, "ill", "well"), images


def test_covariates_reweight_learner():
    (X, y, images), (test_X, truth, _) = (
        generate_temperature_table(0),
        generate_temperature_table(1),
    )
    model = make_seeded("covariate-weighted", covariates=["temperature"]).fit(X, y, groups=images)
    assert model.score(test_X, truth) > model.learner_.score(test_X[:, :1], truth) + 0.1
    test_X[:, 1] = np.nan
    np.testing.assert_allclose(
        model.predict_proba(test_X), model.learner_.predict_proba(test_X[:, :1])
    )


def test_log_odds_are_applied_without_fitting():
    X, y, _ = generate_temperature_table(0)
    log_odds = {"ill": {"temperature": 0.1, "intercept": -2}}
    model = make_seeded("covariate-weighted", covariates=["temperature"], log_odds=log_odds).fit(
        X, y
    )
    after, before = model.predict_proba(X), model.learner_.predict_proba(X[:, :1])
    factors = after[:, 0] / after[:, 1] / (before[:, 0] / before[:, 1])
    np.testing.assert_allclose(factors, np.exp(0.1 * X[:, 1] - 2), rtol=1e-5)


def test_one_class_fits_only_normal_rows():
    X, y = generate_blobs([400, 30], gap=4)
    test_X, truth = generate_blobs([1000, 200], gap=4, seed=1)
    model = make_seeded("one-class").fit(X[y == "a"], y[y == "a"])
    assert list(model.classes_) == ["a", "unusual"]
    assert np.mean(model.predict(test_X[truth == "a"]) == "unusual") == pytest.approx(
        0.05, abs=0.03
    )
    assert metrics.binary_auc(truth == "a", model.score_samples(test_X)) > 0.98
    multiclass = make_seeded("one-class", normal="a").fit(X, y)
    assert (multiclass.predict_proba(test_X) == model.predict_proba(test_X)).all()
