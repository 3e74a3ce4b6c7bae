"""Time the ELMs and the MLP against hpelm, on one core.

    python benchmarks/classifiers_speed.py

The table is synthetic. Each method runs in a new process, whose CPU time and peak memory,
including the table and the imports, are reported.
"""

import argparse
import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np
from threadpoolctl import threadpool_limits

import cellflow

CLASS_FRACTIONS = 0.6, 0.25, 0.1, 0.05
NODE_COUNT = 1000
METHODS = "hpelm,elm,weighted-elm,cs-elm,elm-adacx,mlp"


def generate_table(rows, columns):
    """Return imbalanced classes, each a mixture of five overlapping Gaussians."""
    rng = np.random.default_rng(0)
    codes = rng.choice(len(CLASS_FRACTIONS), rows, p=CLASS_FRACTIONS)
    centres = 0.25 * rng.standard_normal((len(CLASS_FRACTIONS), 5, columns), np.float32)
    X = rng.standard_normal((rows, columns), np.float32)
    X += centres[codes, rng.integers(5, size=rows)]
    return X, codes


class Hpelm:
    """hpelm with its defaults, behind scikit-learn's interface."""

    def __init__(self, columns):
        import hpelm

        self.model = hpelm.ELM(columns, len(CLASS_FRACTIONS))
        self.model.add_neurons(NODE_COUNT, "tanh")

    def fit(self, X, codes):
        self.model.train(X, np.eye(len(CLASS_FRACTIONS))[codes], "c")

    def predict(self, X):
        return self.model.predict(X).argmax(axis=1)


def build_estimator(method, columns):
    if method == "hpelm":
        return Hpelm(columns)
    nodes = {"hidden": NODE_COUNT} if "elm" in method else {}
    return cellflow.make_classifier(method, random_state=0, **nodes)


def measure_method(method, rows, columns):
    X, codes = generate_table(rows + 10_000, columns)
    model = build_estimator(method, columns)
    with threadpool_limits(1):
        # A small fit first, so that neither side's time includes imports or compilation.
        build_estimator("hpelm" if method == "hpelm" else "elm", columns).fit(
            X[:2000], codes[:2000]
        )
        started = time.process_time()
        model.fit(X[:rows], codes[:rows])
        fitted = time.process_time()
        model.predict(X[:rows])
        predicted = time.process_time()
        accuracy = np.mean(model.predict(X[rows:]) == codes[rows:])
    peak_gb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    return fitted - started, predicted - fitted, peak_gb, accuracy


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", help="ignored")
    parser.add_argument("--rows", type=int, default=200_000)
    parser.add_argument("--columns", type=int, default=100)
    parser.add_argument("--methods", default=METHODS, help="the first is the baseline")
    options = parser.parse_args()
    print("| Method | Fit, s | Speed-up | Predict, µs/row | Speed-up | Peak, GB | Test accuracy |")
    print("|---" * 7 + "|")
    baseline = None
    for method in options.methods.split(","):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            result = pool.submit(measure_method, method, options.rows, options.columns).result()
        fit_s, predict_s, peak_gb, accuracy = result
        baseline = baseline or result
        print(
            f"| {method} | {fit_s:.2f} | {baseline[0] / fit_s:.1f}x "
            f"| {1e6 * predict_s / options.rows:.1f} | {baseline[1] / predict_s:.1f}x "
            f"| {peak_gb:.2f} | {accuracy:.3f} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
