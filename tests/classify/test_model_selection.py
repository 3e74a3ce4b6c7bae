import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.special import expit

from cellflow.classify.calibration import fit_inverse_temperature, fit_platt, softmax
from cellflow.classify.model_selection import assign_folds, draw_validation_sample, search_grid
from cellflow.classify.scaling import Scaler


@given(st.floats(1e-9, 1e9), st.floats(-100, 100))
def test_scaler_is_affine_invariant(factor, offset):
    X = np.random.default_rng(0).exponential(size=(50, 3))
    rescaled = (X + offset) * factor
    expected = Scaler.fit(X).transform(X)
    np.testing.assert_allclose(Scaler.fit(rescaled).transform(rescaled), expected, atol=1e-4)


def test_scaler_ignores_constant_columns():
    scaler = Scaler.fit(np.array([[np.nan, 5, 1], [np.nan, 5, 2]]))
    assert (scaler.transform(np.array([[3, 1e30, 1]]))[0, :2] == 0).all()


@given(st.lists(st.integers(2, 60), min_size=2, max_size=5), st.integers(1, 30))
def test_every_training_fold_has_every_class(counts, group_count):
    rng = np.random.default_rng(0)
    codes = np.repeat(np.arange(len(counts)), counts)
    folds = assign_folds(codes, rng.integers(group_count, size=len(codes)), 5, rng)
    assert all(len(set(codes[folds != fold])) == len(counts) for fold in range(5))


def test_sample_preserves_groups_and_class_fractions():
    codes, groups = np.repeat([0, 1], [980, 20]), np.arange(1000) // 4
    sample = draw_validation_sample(codes, groups, np.ones(1000), 5, 100, np.random.default_rng(0))
    assert (np.ptp(sample.all_folds.reshape(-1, 4), axis=1) == 0).all()
    assert list(np.bincount(sample.codes)) == [80, 20]
    np.testing.assert_allclose(np.bincount(sample.codes, sample.weights), [98, 2])


def test_calibration_recovers_true_coefficients():
    rng = np.random.default_rng(0)
    scores, weights = rng.standard_normal((20_000, 3)), np.ones(20_000)
    codes = (softmax(3 * scores).cumsum(axis=1) < rng.random((20_000, 1))).sum(axis=1)
    assert fit_inverse_temperature(scores, codes, weights)[1] == pytest.approx(3, rel=0.05)
    positive = rng.random(20_000) < expit(2 * scores[:, 0] - 1)
    np.testing.assert_allclose(fit_platt(scores[:, 0], positive, weights, 5), [2, -1], atol=0.08)


def test_grid_search_finds_convex_minimum():
    best, result = search_grid(
        lambda x, y: ((x - 1) ** 2 + (y - 7) ** 2, x + y), range(9), range(9)
    )
    assert (best, result) == ((1, 7), 8)
