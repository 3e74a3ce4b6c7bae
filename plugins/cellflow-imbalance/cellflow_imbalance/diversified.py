"""DOVO and DECOC: decompositions that select a learner for each binary problem."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from joblib import Parallel, delayed

from cellflow import make_classifier
from cellflow.stages import stored_as
from cellflow_imbalance import code_matrices
from cellflow_imbalance.base import Classifier, Dataset
from cellflow_imbalance.selection import fit_best_learner

DEFAULT_LEARNERS = "svm", "logistic", "boosting", "forest", "mlp", "elm", "knn", "tree"
# Each learner is fitted many times, so its own hyperparameter search is reduced.
DEFAULT_LEARNER_PARAMS: dict[str, dict[str, Any]] = {
    "svm": {"folds": 3, "search_rows": 1000},
    "mlp": {"hidden": 16, "decay": 0.1},
}


@stored_as("imbalance/diversified", "code_matrix", "chosen", "losses", "learners")
@dataclass(kw_only=True, eq=False, repr=False)
class _Diversified(Classifier):
    _parameter_constraints: ClassVar[dict[str, Any]] = {
        "learners": [list, tuple],
        "learner_params": [dict, None],
    }

    learners: Sequence[str] = DEFAULT_LEARNERS
    learner_params: dict[str, dict[str, Any]] | None = None
    random_state: Any = None

    def _fit(self, data: Dataset) -> None:
        candidates = self._validate_candidates()
        self.code_matrix_ = self._build_matrix(data)
        results = Parallel()(
            delayed(fit_best_learner)(candidates, self._build_problem(data.derive_seed(i), signs))
            for i, signs in enumerate(self.code_matrix_)
        )
        self.chosen_, self.losses_, self.learners_ = map(list, zip(*results, strict=True))

    def _validate_candidates(self) -> dict[str, Any]:
        """Return each learner's parameters. An unknown name raises before any fitting."""
        overrides = self.learner_params or {}
        if not self.learners or overrides.keys() - set(self.learners):
            raise ValueError(
                "learners must not be empty and must include the keys of learner_params, "
                f"got {list(self.learners)} and {list(overrides)}"
            )
        candidates = {
            name: DEFAULT_LEARNER_PARAMS.get(name, {}) | overrides.get(name, {})
            for name in self.learners
        }
        for name, parameters in candidates.items():
            make_classifier(name, **parameters)
        return candidates

    def _predict_block(self, scaled: np.ndarray) -> np.ndarray:
        positive = code_matrices.predict_positive(self.learners_, scaled)
        return code_matrices.decode_probabilities(self.code_matrix_, positive, self._get_weights())

    def _build_matrix(self, data: Dataset) -> np.ndarray:
        raise NotImplementedError

    def _build_problem(self, data: Dataset, signs: np.ndarray) -> Dataset:
        return data.to_binary(signs)

    def _get_weights(self) -> np.ndarray | None:
        return None


@stored_as("dovo")
class DiversifiedOneVsOne(_Diversified):
    """One-vs-one, where cross-validation selects one of `learners` for each pair; see `chosen_`."""

    def _build_matrix(self, data: Dataset) -> np.ndarray:
        return code_matrices.build_one_vs_one(len(self.classes_))


@stored_as("decoc")
class DiversifiedCodes(_Diversified):
    """A sparse random code matrix, with one of `learners` selected for each problem.

    A problem's classes are resampled to equal size, so a learner needs no sample weights. Decoding
    gives more weight to problems with a lower held-out loss.
    """

    def _build_matrix(self, data: Dataset) -> np.ndarray:
        rng = np.random.default_rng(data.seed)
        return code_matrices.build_sparse_random(len(self.classes_), rng)

    def _build_problem(self, data: Dataset, signs: np.ndarray) -> Dataset:
        size = int(data.class_counts[signs != 0].mean())
        return data.with_groups().resize_classes(size * np.abs(signs)).to_binary(signs)

    def _get_weights(self) -> np.ndarray:
        return 1 / (np.array(self.losses_) + 0.05)
