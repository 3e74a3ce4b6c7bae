import tracemalloc

import joblib
import numpy as np
import pytest
from classify.synthetic import generate_blobs, make_seeded
from distributed import Client
from sklearn.kernel_ridge import KernelRidge

from cellflow import metrics
from cellflow.classify import elm_solver, kernel_elm
from cellflow.classify.cost_elm import ADACOST_VARIANTS, run_genetic_search, update_adacost_weights


def normalise_values(values):
    return values / np.linalg.norm(values)


@pytest.mark.parametrize("name", ["elm", "weighted-elm", "cs-elm"])
@pytest.mark.parametrize("nodes", [30, 500])
def test_output_weights_match_closed_form(name, nodes, monkeypatch):
    monkeypatch.setattr(elm_solver, "MAX_PARTITION_ROWS", 150)
    X, y = generate_blobs([400, 60, 20], gap=1.5)
    model = make_seeded(name, hidden=nodes, C=0.5).fit(X, y)
    is_class = y[:, None] == model.classes_
    by_class = {"elm": np.ones(3), "weighted-elm": len(y) / 3 / is_class.sum(axis=0)}
    weights = is_class @ (model.class_weights_ if name == "cs-elm" else by_class[name])
    H = model.hidden_layer_(model.scaler_.transform(X)).astype(float)
    penalties = np.diag([1e-3] + [1] * (nodes - 1)) / 0.5
    expected = np.linalg.solve(
        penalties + (H.T * weights) @ H, (H.T * weights) @ (2 * is_class - 1)
    )
    if name == "cs-elm":
        log_fractions = np.log(model.class_weights_ * is_class.sum(axis=0))
        expected[0] += 0.5 * (log_fractions - log_fractions.mean())
    np.testing.assert_allclose(
        normalise_values(H @ model.output_weights_), normalise_values(H @ expected), atol=3e-4
    )


def test_kernel_elm_matches_weighted_kernel_ridge():
    X, y = generate_blobs([60, 20], gap=1.5)
    model = make_seeded("kernel-elm", C=4.0, gamma=1.0).fit(X, y)
    scaled, weights = model.scaler_.transform(X), np.where(y == "a", 40 / 60, 40 / 20)
    reference = KernelRidge(alpha=1 / 4, kernel="rbf", gamma=1 / 4)
    expected = reference.fit(scaled, np.where(y == "a", 1, -1), weights).predict(scaled)
    np.testing.assert_allclose(
        normalise_values(model.outputs_(scaled)[:, 0]), normalise_values(expected), atol=1e-4
    )


def test_indefinite_gram_matrix_increases_ridge():
    matrix, targets = np.ones((3, 3)) - 0.005 * np.eye(3), np.eye(3)
    solution = kernel_elm._solve_ridge(matrix.copy(), targets, np.full(3, 1e9))
    np.testing.assert_allclose((matrix + 0.01 * np.eye(3)) @ solution, targets, atol=1e-9)


@pytest.mark.slow
def test_memory_mapped_table_is_not_copied(tmp_path):
    X, y = generate_blobs([150_000, 10_000], columns=200)
    np.save(tmp_path / "table.npy", X)
    on_disk = np.load(tmp_path / "table.npy", mmap_mode="r")
    in_memory = make_seeded("weighted-elm", hidden=100).fit(X, y)
    tracemalloc.start()
    model = make_seeded("weighted-elm", hidden=100).fit(on_disk, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 0.5 * X.nbytes
    assert (model.output_weights_ == in_memory.output_weights_).all()


@pytest.mark.slow
def test_dask_partitions_match_serial_result(monkeypatch):
    monkeypatch.setattr(elm_solver, "MAX_PARTITION_ROWS", 100)
    X, y = generate_blobs([400, 40])
    model = make_seeded("cs-elm", population=3, generations=2)
    serial = model.fit(X, y).predict_proba(X)
    with (
        Client(processes=False, n_workers=1, threads_per_worker=2, dashboard_address=None),
        joblib.parallel_config("dask"),
    ):
        assert (model.fit(X, y).predict_proba(X) == serial).all()


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("weighted-elm", {}),
        ("cs-elm", {}),
        *(("elm-adacx", {"variant": v}) for v in ADACOST_VARIANTS),
    ],
)
def test_class_weights_raise_g_mean(name, parameters):
    train, (X, y) = (
        generate_blobs([600, 15], gap=1.3),
        generate_blobs([1000, 1000], gap=1.3, seed=1),
    )

    def compute_g_mean(model):
        return metrics.g_mean(metrics.confusion_matrix(y, model.fit(*train).predict(X), ["a", "b"]))

    assert compute_g_mean(make_seeded(name, **parameters)) > max(
        0.75, compute_g_mean(make_seeded("elm")) + 0.1
    )


def test_genetic_search_finds_maximum():
    peak, rng = np.array([1.0, -1.5]), np.random.default_rng(0)
    best = run_genetic_search(
        lambda genes: -np.abs(genes - peak).sum(),
        np.ones(2),
        population=20,
        generations=15,
        rng=rng,
    )
    np.testing.assert_allclose(best, peak, atol=0.1)


@pytest.mark.parametrize("variant", ADACOST_VARIANTS)
def test_unit_costs_reduce_to_adaboost(variant):
    is_correct = np.arange(10) >= 2
    alpha, weights = update_adacost_weights(variant, np.full(10, 0.1), np.ones(10), is_correct)
    assert alpha == pytest.approx(0.5 * np.log(4))
    assert weights[~is_correct].sum() == pytest.approx(0.5)


def test_adacost_variants_match_formulas():
    D, c, s = np.array([0.5, 0.3, 0.2]), np.array([1, 0.5, 0.25]), np.array([1, 1, -1])
    r1, q, r3 = (c * s * D).sum(), (c * D).sum(), (c * c * s * D).sum()
    alphas = 0.5 * np.log([(1 + r1) / (1 - r1), 0.65 / 0.05, (q + r3) / (q - r3)])
    updates = D * np.exp(-alphas[0] * c * s), c * D * np.exp(-alphas[1] * s)
    updates += (c * D * np.exp(-alphas[2] * c * s),)
    for variant, alpha, update in zip(ADACOST_VARIANTS, alphas, updates, strict=True):
        actual, weights = update_adacost_weights(variant, D, c, s > 0)
        np.testing.assert_allclose([actual, *weights], [alpha, *update / update.sum()])
