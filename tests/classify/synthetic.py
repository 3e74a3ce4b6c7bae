"""Synthetic tables for the classifier tests."""

import numpy as np

from cellflow import classify, make_classifier

NAMES = [offer.name for offer in classify.cellflow_stages()]
_FIXED_SVM = {"C": 2.0, "gamma": 0.5, "folds": 2}
# Parameters that skip the hyperparameter search, for tests that fit many times.
FAST_PARAMETERS = {
    "cs-elm": {"population": 2, "generations": 2},
    "elm-adacx": {"population": 2, "generations": 1, "rounds": 2},
    "svm": _FIXED_SVM,
    "pca-svm": _FIXED_SVM | {"components": 3},
    "kernel-fusion": {"components": 3},
    "fuzzy-svm": _FIXED_SVM,
    "mixed-kernel-svm": _FIXED_SVM | {"linear": 0.2, "quadratic": 0.2},
    "svm-rfe": _FIXED_SVM,
    "rfe-fuzzy-svm": _FIXED_SVM | {"linear": 0.2, "quadratic": 0.2},
    "pairwise-vote": {"keep": 3},
    "fusion": {"search_rows": 60},
    "fusion-boost": {"search_rows": 60, "rounds": 2},
    "mlp": {"hidden": 4, "decay": 1.0},
}


def make_seeded(name, **parameters):
    return make_classifier(name, random_state=0, **parameters)


def generate_blobs(counts, *, gap=3.0, columns=4, seed=0):
    """Class k, labelled "a", "b" and so on, is a unit normal shifted by `gap` along column k."""
    rng = np.random.default_rng(seed)
    codes = rng.permutation(np.repeat(np.arange(len(counts)), counts))
    X = rng.standard_normal((len(codes), columns)) + gap * np.eye(len(counts), columns)[codes]
    return X.astype(np.float32), np.array(list("abcdefgh"))[codes]


def generate_irregular_blobs(counts, *, seed=0):
    """Blobs with very different scales, missing values, an empty column and a constant column."""
    X, y = generate_blobs(counts, gap=5, columns=6, seed=seed)
    X *= np.float32([1e6, 1e-6, 1, 1, 1, 1])
    X[::3, 3], X[1, 3], X[:, 4], X[:, 5] = np.nan, np.inf, np.nan, 7
    return X, y
