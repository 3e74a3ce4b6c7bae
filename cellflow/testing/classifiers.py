"""The checks of a classifier."""

import functools
import operator
import pickle
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.base import clone

from cellflow.arrays.crops import Crops
from cellflow.classify import storage
from cellflow.errors import CellflowError
from cellflow.pipeline.model import predict
from cellflow.plugins.registry import configure_classifier
from cellflow.stages import Cells, Patch
from cellflow.testing import sample_images
from cellflow.testing.base import (
    StageChecks,
    TimedTask,
    are_close,
    assert_contract,
    call_in_worker,
    find_differing_columns,
    measure_throughput,
)

_CLASS_SIZES = {"b": 30, "c": 14, "a": 10}
_TIMED_ROWS = 256


class ClassifierChecks(StageChecks):
    CHECK_NAMES = (
        *("parameters", "declared_classes", "empty_input", "one_row", "dtypes", "deterministic"),
        *("unchanged_input", "model_file", "worker", "tiling", "speed"),
    )

    def build_stage(self) -> Any:
        if isinstance(self.example, str | Path):
            raise CellflowError("a classifier takes no example file; in Python, give it (X, y)")
        seed = {"random_state": 0} if "random_state" in self.stage_class().get_params() else {}
        return configure_classifier(self.name, self.stage_class, seed | self.settings)

    @cached_property
    def crops(self) -> Crops | None:
        return getattr(self.build_stage(), "crops", None)

    @cached_property
    def table(self) -> tuple[np.ndarray, np.ndarray]:
        """The example, or three well-separated Gaussian clusters. Covariates come last."""
        if self.example is not None:
            return np.asarray(self.example[0], np.float32), np.asarray(self.example[1])
        rng = np.random.default_rng(0)
        codes = np.repeat(np.arange(len(_CLASS_SIZES)), list(_CLASS_SIZES.values()))
        y = np.array(list(_CLASS_SIZES))[codes]
        if self.crops:
            return _make_tinted_crops(self.crops, codes), y
        columns = 4 + len(self.build_stage().get_params().get("covariates") or ())
        X = rng.standard_normal((len(codes), columns)) + 8 * np.eye(codes.max() + 1, columns)[codes]
        return X.astype(np.float32), y

    def _fit_clone(self, X: np.ndarray, y: np.ndarray) -> Any:
        return clone(self.build_stage()).fit(X, y)

    @cached_property
    def stage(self) -> Any:
        return self._fit_clone(*map(np.copy, self.table))

    def make_task(self) -> Callable[[Any], Any]:
        return operator.methodcaller("predict_proba", self.table[0].copy())

    def _predict_and_validate(self, estimator: Any, X: np.ndarray) -> np.ndarray:
        values, shape = estimator.predict_proba(X.copy()), (len(X), len(estimator.classes_))
        assert_contract(
            values.shape == shape,
            f"predict_proba() returned the shape {values.shape}, expected {shape}",
        )
        assert_contract(
            (values >= 0).all() and np.allclose(values.sum(axis=1), 1, atol=1e-4),
            "predict_proba() must return rows of probabilities that sum to 1, and no NaN",
        )
        return values

    def check_parameters(self) -> None:
        """The version is an integer, all parameters have defaults, and `clone` works."""
        self.assert_integer_version()
        assert_contract(
            hasattr(clone(self.build_stage()), "predict_proba"), "predict_proba() is missing"
        )

    def check_declared_classes(self) -> None:
        """`classes_` has the labels, and `predict_proba` a column for each in that order."""
        X, y = self.table
        classes = np.asarray(self.stage.classes_)
        assert_contract(
            sorted(classes) == sorted(set(y)), "classes_ must hold the labels, once each"
        )
        self._predict_and_validate(self.stage, X)
        is_correct = classes[predict(self.stage, X.copy())[0]] == y
        assert_contract(
            self.example is not None or is_correct.mean() > 0.6,
            f"the training accuracy on separable data is only {is_correct.mean():.0%}; are the "
            "columns of predict_proba() in the order of classes_?",
        )

    def check_empty_input(self) -> None:
        """X may contain NaN, which marks an undefined feature, and a constant column."""
        X, y = self.table
        if self.crops:  # crops contain no NaN, but may be constant
            self._predict_and_validate(self.stage, np.ones_like(X[:2]))
            return
        incomplete = X.copy()
        incomplete[::5, 0], incomplete[1], incomplete[:, -1] = np.nan, np.nan, 7
        self._predict_and_validate(self.stage, incomplete)
        self._predict_and_validate(self._fit_clone(incomplete.copy(), y), incomplete)

    def check_one_row(self) -> None:
        """One row can be predicted. A class with one row can be fitted, or raises ValueError."""
        X, y = self.table
        self._predict_and_validate(self.stage, X[:1])
        rows = np.append(np.flatnonzero(y != y[-1]), len(y) - 1)
        with suppress(ValueError):
            self._predict_and_validate(self._fit_clone(X[rows], y[rows]), X)

    def check_dtypes(self) -> None:
        """Rows of float32 and of float64 get the same probabilities."""
        from_float64 = self._predict_and_validate(self.stage, self.table[0].astype(np.float64))
        assert_contract(
            np.allclose(self.reference_results, from_float64, atol=1e-3),
            "float64 rows differ from float32",
        )

    def check_deterministic(self) -> None:
        """With one `random_state`, training again gives the same probabilities."""
        assert_contract(
            are_close(
                self.reference_results, self.make_task()(self._fit_clone(*map(np.copy, self.table)))
            ),
            "two fits gave different models; seed all randomness from a random_state parameter",
        )

    def check_unchanged_input(self) -> None:
        """Fitting and predicting do not modify X or y, which the other folds share."""
        X, y = map(np.copy, self.table)
        before = pickle.dumps((X, y))
        self._fit_clone(X, y).predict_proba(X)
        assert_contract(
            pickle.dumps((X, y)) == before, "the classifier modified X or y; work on a copy"
        )

    def check_model_file(self) -> None:
        """The fitted state survives a round trip through a model file, which allows no pickle."""
        restored = storage.loads(storage.dumps(self.stage))
        assert_contract(
            are_close(self.reference_results, self.make_task()(restored)),
            "the probabilities change after saving and loading",
        )

    def check_worker(self) -> None:
        """The pickled estimator returns the same probabilities in another process."""
        worker_results = call_in_worker(self.make_task(), self.stage)
        assert_contract(
            are_close(self.reference_results, worker_results),
            "another process gave different results; keep all fitted state in the estimator",
        )

    def check_tiling(self) -> None:
        """A row's probabilities do not depend on the other rows of its batch."""
        batches = [
            self._predict_and_validate(self.stage, X) for X in np.array_split(self.table[0], 4)
        ]
        assert_contract(
            not len(find_differing_columns(self.reference_results, np.concatenate(batches))),
            "a row's probabilities depend on the other rows; learn scales and priors in fit()",
        )

    def check_speed(self) -> str:
        """The prediction time is at most linear in the number of rows."""

        def make_timed_task(scale: int) -> TimedTask:
            X = self.table[0].take(
                range((2 if self.crops else _TIMED_ROWS) * scale), axis=0, mode="wrap"
            )
            return functools.partial(self.stage.predict_proba, X), len(X)

        return measure_throughput(make_timed_task, "rows")


def _make_tinted_crops(crops: Crops, codes: np.ndarray) -> np.ndarray:
    """Return crops of synthetic cells, each darkened in the channel that its class code indexes."""
    shape = sample_images.SPACING_PX, sample_images.SPACING_PX * len(codes)
    nuclei, cells = sample_images.draw_labels(*shape)
    layers = {"nucleus": nuclei, "cell": cells} | ({crops.region: cells} if crops.region else {})
    rows = crops.cut(Patch.of(sample_images.draw_brightfield(*shape)), Cells.from_labels(**layers))[
        : len(codes)
    ]
    crops.split(rows)[0][np.arange(len(codes)), ..., codes] /= 2
    return rows
