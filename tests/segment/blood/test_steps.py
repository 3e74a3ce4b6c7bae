import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import Ridge
from support.blood import Smear

from cellflow.segment.blood.calibration import calibrate
from cellflow.segment.blood.elm import _RIDGE, ELMEnsemble, fit_whitening
from cellflow.segment.blood.outline import find_best_path


def make_features(count=2000):
    features = np.random.default_rng(0).normal(size=(count, 8)).astype(np.float32)
    features[:, -1] = 1
    return features


def test_each_elm_equals_ridge_regression_on_its_sample():
    ensemble, features = ELMEnsemble(), make_features()
    hidden, sample_indices = (
        ensemble.compute_hidden(features),
        ensemble.sample_indices([np.arange(len(features))]),
    )
    targets = np.sign(features[sample_indices[0], :1])
    weights = ensemble.solve_weights(hidden, sample_indices, targets)
    assert not np.array_equal(sample_indices[0], sample_indices[1])
    for machine, sampled in enumerate(sample_indices):
        reference = Ridge(_RIDGE * len(sampled), fit_intercept=False).fit(
            hidden[machine, sampled], targets
        )
        np.testing.assert_allclose(weights[machine].ravel(), reference.coef_.ravel(), atol=1e-3)


def test_ensemble_fits_a_curved_boundary():
    ensemble, features = ELMEnsemble(), make_features()
    features[:, 2:-1] = 0
    inside = np.hypot(features[:, 0], features[:, 1]) < 1.2
    score = ensemble.fit_predict(
        ensemble.compute_hidden(features), np.flatnonzero(inside), np.flatnonzero(~inside)
    )
    assert np.mean((score > 0) == inside) > 0.9


def test_whitening_centres_and_decorrelates_colours():
    features = make_features()
    features[:, :3] = features[:, :3] @ [[1, 0.9, 0.8], [0, 0.3, 0.2], [0, 0, 0.2]] + 3
    whitened = features @ fit_whitening(features)
    np.testing.assert_allclose(whitened.mean(axis=0), [0] * 7 + [1], atol=1e-3)
    np.testing.assert_allclose(np.cov(whitened[:, :3].T), np.eye(3), atol=0.01)


@given(st.integers(0, 1000))
def test_the_best_path_is_that_of_plain_dynamic_programming(seed):
    gains = np.random.default_rng(seed).integers(0, 2**16, (12, 9)).astype(np.float32)
    jumps = np.array([9001, 2003, 0, 2003, 9001], np.float32)
    change = np.subtract.outer(np.arange(9), np.arange(9))
    costs = np.where(abs(change) <= 2, jumps[np.clip(change + 2, 0, 4)], np.inf)
    totals, sources = np.zeros(9), []
    for gain in [*gains, *gains]:
        sources.append((totals - costs).argmax(axis=1))
        totals = (totals - costs).max(axis=1) + gain
    path = [totals.argmax()]
    for source in sources[:0:-1]:
        path.insert(0, source[path[0]])
    assert find_best_path(gains, jumps).tolist() == path[12:18] + path[6:12]


@pytest.mark.parametrize("diameter_px", [14, 32, 90])
def test_red_cells_give_the_scale(diameter_px):
    estimate = calibrate(
        [Smear((640, 640), diameter_px).add_red_cells().add_platelets(10).render_rgb()]
    )
    assert estimate.is_reliable
    assert estimate.diameter_px == pytest.approx(diameter_px, rel=0.15)
