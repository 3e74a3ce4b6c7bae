from dataclasses import replace

import numpy as np
import pytest
from cellflow_imbalance import learners
from cellflow_imbalance.neighbours import find_nearest
from cellflow_imbalance.trees import TreeEnsemble
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from sklearn.ensemble import GradientBoostingClassifier
from sklearn.tree import DecisionTreeClassifier

import cellflow

seeded = settings(deadline=None, derandomize=True, max_examples=25)


def generate_table(rows, classes, seed):
    rng = np.random.default_rng(seed)
    codes = rng.permutation(np.arange(rows) % classes)
    return np.float32(rng.standard_normal((rows, 5)) + np.eye(classes, 5)[codes]), codes, rng


@seeded
@given(st.integers(2, 4), st.integers(1, 4), st.integers(0, 999))
def test_flattened_trees_match_sklearn(classes, depth, seed):
    X, codes, rng = generate_table(500, classes, seed)
    weights = rng.uniform(0.1, 2, len(X))
    reference = DecisionTreeClassifier(max_depth=depth, random_state=0).fit(X, codes, weights)
    trees = TreeEnsemble.from_sklearn([reference, reference], [reference.tree_.value[:, 0] / 2] * 2)
    np.testing.assert_allclose(trees(X), reference.predict_proba(X), atol=1e-6)


@pytest.mark.parametrize("classes", [2, 3])
def test_boosting_matches_sklearn(classes, monkeypatch):
    monkeypatch.setattr(learners, "BOOSTING_COLUMN_FRACTION", 1.0)
    X, codes, _ = generate_table(400, classes, 0)
    model = cellflow.make_classifier("boosting", rounds=5, depth=2).fit(X, codes)
    reference = GradientBoostingClassifier(
        n_estimators=5, max_depth=2, learning_rate=0.15, min_samples_leaf=5, random_state=0
    )
    np.testing.assert_allclose(
        model.predict_proba(X), reference.fit(X, codes).predict_proba(X), atol=1e-6
    )


def test_boosting_limits_newton_step_for_rare_class():
    X = np.random.default_rng(0).standard_normal((3000, 3))
    rare = X[:, 0] >= np.sort(X[:, 0])[-5]
    model = cellflow.make_classifier("boosting", random_state=0).fit(X, rare)
    assert np.abs(model.trees_.values).max() < 5
    assert (model.predict(X) == rare).all()


def test_damaged_tree_raises():
    X, codes, _ = generate_table(50, 2, 0)
    tree = cellflow.make_classifier("tree").fit(X, codes).trees_
    for name in "roots", "columns", "children":
        with pytest.raises(IndexError):
            replace(tree, **{name: getattr(tree, name) + 10**6})(X)


@seeded
@given(st.integers(1, 300), st.integers(1, 9), st.sampled_from([0, 1000]))
def test_find_nearest_is_exact_with_ties_and_large_offset(rows, count, offset):
    X = np.random.default_rng(rows).integers(4, size=(rows + 200, 6)).astype(np.float32) + offset
    expected = cdist(X[200:], X[:200], "sqeuclidean").argsort(axis=1, kind="stable")[:, :count]
    assert (find_nearest(X[200:], X[:200], count) == expected).all()
