"""Classifiers that fit one binary learner for each row of a fixed code matrix."""

from typing import Any, ClassVar

import numpy as np
from joblib import Parallel, delayed

from cellflow.stages import stored_as
from cellflow_imbalance import code_matrices
from cellflow_imbalance.base import Dataset, MetaClassifier, fit_learner
from cellflow_imbalance.code_matrices import build_one_vs_all, build_one_vs_one, predict_positive
from cellflow_imbalance.resamplers import oversample_classes


@stored_as("imbalance/decomposition", "code_matrix", "learners")
class _Decomposition(MetaClassifier):
    uses_smote: ClassVar[bool] = False

    def _fit(self, data: Dataset) -> None:
        self.code_matrix_ = self._build_matrix(data.class_counts)
        self.learners_ = Parallel()(
            delayed(_fit_problem)(
                self.learner,
                self.learner_params,
                data.to_binary(signs).derive_seed(index),
                self.uses_smote,
            )
            for index, signs in enumerate(self.code_matrix_)
        )

    def _count_learner_rows(self, class_counts: np.ndarray) -> int:
        matrix = self._build_matrix(class_counts)
        return code_matrices.count_max_rows(matrix, class_counts, balanced=self.uses_smote)

    def _build_matrix(self, class_counts: np.ndarray) -> np.ndarray:
        raise NotImplementedError


def _fit_problem(name: str, parameters: dict[str, Any] | None, data: Dataset, smote: bool) -> Any:
    return fit_learner(name, parameters, oversample_classes(data) if smote else data)


@stored_as("ovo")
class OneVsOne(_Decomposition):
    """One `learner` for each pair of classes, combined by pairwise coupling."""

    def _build_matrix(self, class_counts: np.ndarray) -> np.ndarray:
        return build_one_vs_one(len(class_counts))

    def _predict_block(self, scaled: np.ndarray) -> np.ndarray:
        positive = predict_positive(self.learners_, scaled)
        return code_matrices.decode_probabilities(self.code_matrix_, positive)


@stored_as("ova")
class OneVsAll(_Decomposition):
    """One `learner` for each class against all others. The highest probability decides."""

    def _build_matrix(self, class_counts: np.ndarray) -> np.ndarray:
        return build_one_vs_all(len(class_counts))

    def _predict_block(self, scaled: np.ndarray) -> np.ndarray:
        return predict_positive(self.learners_, scaled)


@stored_as("ovo-smote")
class SmoteOneVsOne(OneVsOne):
    """One-vs-one, with each pair balanced by SMOTE."""

    uses_smote = True


@stored_as("ova-smote")
class SmoteOneVsAll(OneVsAll):
    """One-vs-all, with each problem balanced by SMOTE."""

    uses_smote = True


@stored_as("all-and-one")
class AllAndOne(_Decomposition):
    """One-vs-all selects the top two classes, and their pairwise learner decides between them."""

    def _build_matrix(self, class_counts: np.ndarray) -> np.ndarray:
        return np.vstack([build_one_vs_all(len(class_counts)), build_one_vs_one(len(class_counts))])

    def _predict_block(self, scaled: np.ndarray) -> np.ndarray:
        count = len(self.classes_)
        probabilities = predict_positive(self.learners_[:count], scaled).clip(1e-12)
        top_two = np.sort(np.argsort(-probabilities, axis=1, kind="stable")[:, :2], axis=1)
        for signs, learner in zip(self.code_matrix_[count:], self.learners_[count:], strict=True):
            pair = np.flatnonzero(signs)
            rows = np.flatnonzero((top_two == pair).all(axis=1))
            if len(rows):
                entries = np.ix_(rows, pair)
                totals = probabilities[entries].sum(axis=1, keepdims=True)
                probabilities[entries] = totals * learner.predict_proba(scaled[rows])[:, ::-1]
        return probabilities


@stored_as("oaho", "order")
class OneVsHigherOrder(_Decomposition):
    """A cascade of each class against all smaller ones. The first positive prediction decides."""

    def _build_matrix(self, class_counts: np.ndarray) -> np.ndarray:
        self.order_ = np.argsort(-class_counts, kind="stable")
        ranks, levels = self.order_.argsort(), np.arange(len(class_counts) - 1)[:, None]
        return (ranks == levels).astype(int) - (ranks > levels)

    def _predict_block(self, scaled: np.ndarray) -> np.ndarray:
        rows, ones = np.arange(len(scaled)), np.ones((len(scaled), 1))
        conditional = np.hstack([predict_positive(self.learners_, scaled), ones])
        joint = conditional * np.hstack([ones, np.cumprod(1 - conditional[:, :-1], axis=1)])
        # Swap two values where needed, so that the argmax is the first positive prediction.
        indices = np.stack([joint.argmax(axis=1), (conditional > 0.5).argmax(axis=1)])
        joint[rows, indices] = joint[rows, indices[::-1]]
        return joint[:, self.order_.argsort()]
