import numpy as np
import pytest
from classify.synthetic import generate_blobs, make_seeded
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics.pairwise import linear_kernel, polynomial_kernel, rbf_kernel
from sklearn.svm import SVC

from cellflow.classify import svm_solver
from cellflow.classify.kernels import Kernel
from cellflow.classify.model_selection import draw_validation_sample
from cellflow.classify.one_vs_one import couple_pairs
from cellflow.classify.pairwise_vote import find_vote_winners
from cellflow.classify.rfe import list_remaining_counts
from cellflow.classify.svm import compute_memberships


@pytest.mark.parametrize("max_gram_rows", [3000, 20])
def test_decisions_match_multiclass_svc(max_gram_rows, monkeypatch):
    monkeypatch.setattr(svm_solver, "MAX_GRAM_ROWS", max_gram_rows)
    X, y = generate_blobs([60, 40, 30, 20], gap=1.5)
    model = make_seeded("svm", C=2.0, gamma=1.0).fit(X, y)
    scaled = model.scaler_.transform(X)
    reference = SVC(C=2, gamma=1 / 4, decision_function_shape="ovo").fit(scaled, y)
    expected = reference.decision_function(scaled)
    np.testing.assert_allclose(model.svm_.decision_function(scaled), expected, atol=0.03)


def test_held_out_decisions_match_per_fold_svc():
    X, y = generate_blobs([40, 30, 20], gap=1.5)
    codes, rng = np.unique(y, return_inverse=True)[1], np.random.default_rng(0)
    sample = draw_validation_sample(codes, None, np.ones(len(y)), 3, len(y), rng)
    decisions = svm_solver.predict_held_out(X, sample, svm_solver.Hyperparameters(2.0, Kernel(1.0)))
    for train, test in sample.iterate_splits():
        reference = SVC(C=2, gamma=1 / 4, decision_function_shape="ovo").fit(X[train], y[train])
        np.testing.assert_allclose(decisions[test], reference.decision_function(X[test]), atol=0.03)


@pytest.mark.parametrize("first_sign", [1, -1])
def test_weighted_binary_svm_equals_svc(first_sign):
    X, y = generate_blobs([30, 20], gap=1.5)
    signs = first_sign * np.where(y == y[0], 1.0, -1.0)
    weights, kernel = np.random.default_rng(0).uniform(0.1, 3, len(y)), Kernel(1.0)
    coefficients, intercept = svm_solver.fit_binary_svm(
        X, signs, weights, svm_solver.Hyperparameters(2.0, kernel)
    )
    reference = SVC(kernel="precomputed", tol=svm_solver.TOLERANCE)
    reference.fit(kernel.compute_gram(X), signs, sample_weight=2 * weights)
    assert np.count_nonzero(coefficients) == len(reference.support_)
    np.testing.assert_array_equal(coefficients[reference.support_], reference.dual_coef_[0])
    assert intercept == reference.intercept_[0]


def test_binary_svm_rejects_nan():
    X, signs = np.array([[0.0], [np.nan]]), np.array([1.0, -1.0])
    with pytest.raises(ValueError, match="must be finite"):
        svm_solver.fit_binary_svm(X, signs, np.ones(2), svm_solver.Hyperparameters(1, Kernel(1)))


def test_mixed_kernel_is_weighted_sum():
    X = generate_blobs([30])[0]
    quadratic = polynomial_kernel(X, degree=2, gamma=1 / 8, coef0=0.5)
    expected = 0.5 * rbf_kernel(X, gamma=2 / 4) + 0.3 * linear_kernel(X) / 4 + 0.2 * quadratic
    np.testing.assert_allclose(Kernel(2.0, 0.3, 0.2).compute_gram(X), expected, atol=1e-5)


def test_search_fits_checkerboard():
    X = np.random.default_rng(0).uniform(0, 4, (1200, 2))
    y = X.astype(int).sum(axis=1) % 2
    assert make_seeded("svm").fit(X[:700], y[:700]).score(X[700:], y[700:]) > 0.88


def test_groups_prevent_leakage_in_search():
    X, y = generate_blobs([40, 40], gap=0)
    copies = np.repeat(np.arange(80), 5)
    model = make_seeded("svm").fit(X[copies], y[copies], groups=copies)
    assert model.predict_proba(generate_blobs([200], seed=1, gap=0)[0]).max(axis=1).mean() < 0.65


@given(st.lists(st.floats(0.01, 1), min_size=2, max_size=8))
def test_coupling_recovers_consistent_probabilities(probabilities):
    first, second = np.triu_indices(len(probabilities), 1)
    logits = np.log(probabilities)[first] - np.log(probabilities)[second]
    np.testing.assert_allclose(
        couple_pairs(logits[None])[0], np.divide(probabilities, sum(probabilities)), atol=1e-6
    )


def test_margins_break_tied_vote():
    cyclic_decisions = np.array([[0.2, -0.3, 2.0]])
    assert find_vote_winners(cyclic_decisions) == 1
    np.testing.assert_allclose(compute_memberships(cyclic_decisions), [[-0.3, -0.2, -2]])
    assert find_vote_winners(np.array([[0.1, 0.1, 9.0]])) == 0


def test_each_pair_selects_own_columns():
    model = make_seeded("pairwise-vote", keep=2).fit(*generate_blobs([30, 30, 30], columns=40))
    assert [set(columns) for columns, _ in model.pairs_] == [{0, 1}, {0, 2}, {1, 2}]


def test_elimination_schedules():
    assert list_remaining_counts(5, "O", keep=2) == [4, 3, 2]
    assert list_remaining_counts(16, "H") == [8, 4, 2, 1]
    assert list_remaining_counts(60, "A", keep=10) == [30, 20, 15, 12, 10]


@pytest.mark.slow
@pytest.mark.parametrize("schedule", "OHA")
def test_elimination_selects_informative_columns(schedule):
    model = make_seeded("svm-rfe", schedule=schedule).fit(
        *generate_blobs([50, 50, 50], gap=2, columns=30)
    )
    assert set(model.columns_[:3]) == {0, 1, 2}
    assert len(model.columns_) < 15


@pytest.mark.slow
@pytest.mark.parametrize("name", ["fusion", "fusion-boost"])
def test_fusion_outperforms_descriptors_and_downweights_noise(name):
    train, test = (generate_blobs([n] * 4, gap=2.5, columns=8, seed=n) for n in (60, 500))
    descriptors = [[0, 1], [2, 3], [4, 5, 6, 7]]
    model = make_seeded(name, column_groups=descriptors, joint=False).fit(*train)
    singles = [
        make_seeded("svm").fit(train[0][:, columns], train[1]).score(test[0][:, columns], test[1])
        for columns in descriptors
    ]
    assert model.score(*test) > max(singles) + 0.1
    assert model.ensembles_[0].weights.argmin() == 2


def test_rfe_fuzzy_svm_combines_its_components():
    X, y = generate_blobs([30, 30, 30], columns=9)
    fixed = {"linear": 0.3, "quadratic": 0.2, "C": 2.0, "gamma": 0.5}
    model = make_seeded("rfe-fuzzy-svm", keep=3, **fixed).fit(X, y)
    assert sorted(model.columns_) == [0, 1, 2]
    mixed = make_seeded("mixed-kernel-svm", **fixed).fit(X[:, model.columns_], y)
    decisions = mixed.svm_.decision_function(mixed.scaler_.transform(X[:, model.columns_]))
    assert (model.predict(X) == model.classes_[compute_memberships(decisions).argmax(axis=1)]).all()
