"""Base learners for the decompositions: k-NN, a decision tree, a forest and gradient boosting."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
from scipy.special import softmax
from sklearn.tree import DecisionTreeClassifier, DecisionTreeRegressor

from cellflow.stages import stored_as
from cellflow_imbalance.base import COUNT, Classifier, Dataset
from cellflow_imbalance.neighbours import find_nearest
from cellflow_imbalance.trees import TreeEnsemble

LEARNING_RATE = 0.15
BOOSTING_COLUMN_FRACTION = 0.35
# The Newton step is unbounded in a leaf of confident, wrong predictions, as for a rare class.
# scikit-learn's GradientBoostingClassifier has no such limit.
MAX_NEWTON_STEP = 20.0


@stored_as("knn", "rows", "codes")
@dataclass(kw_only=True, eq=False, repr=False)
class NearestNeighbours(Classifier):
    """A vote of the nearest `neighbours`, in which the nth nearest has the weight 1/n."""

    max_rows = 50_000
    _parameter_constraints: ClassVar[dict[str, Any]] = {"neighbours": [COUNT]}

    neighbours: int = 15
    random_state: Any = None

    def _fit(self, data: Dataset) -> None:
        self.rows_, self.codes_ = data.X, data.codes

    def _predict_block(self, scaled: np.ndarray) -> np.ndarray:
        count = min(self.neighbours, len(self.rows_))
        votes = np.eye(len(self.classes_))[self.codes_[find_nearest(scaled, self.rows_, count)]]
        return (votes / np.arange(1, count + 1)[:, None]).sum(axis=1) + 0.02


@stored_as("tree", "trees")
@dataclass(kw_only=True, eq=False, repr=False)
class DecisionTree(Classifier):
    """A tree of at most `depth` levels, with leaf counts smoothed towards the class frequencies."""

    _parameter_constraints: ClassVar[dict[str, Any]] = {"depth": [COUNT]}

    depth: int = 8
    random_state: Any = None

    def _fit(self, data: Dataset) -> None:
        model = DecisionTreeClassifier(
            max_depth=self.depth, min_samples_leaf=2, random_state=data.seed
        ).fit(data.X, data.codes)
        counts = model.tree_.value[:, 0] * model.tree_.n_node_samples[:, None]
        self.trees_ = TreeEnsemble.from_sklearn([model], [counts + data.class_counts / len(data.X)])

    def _predict_block(self, scaled: np.ndarray) -> np.ndarray:
        return self.trees_(scaled)


@stored_as("imbalance/tree-classifier", "trees")
@dataclass(kw_only=True, eq=False, repr=False)
class EnsembleClassifier(Classifier):
    """The base class of ensembles whose size is `trees`."""

    _parameter_constraints: ClassVar[dict[str, Any]] = {"trees": [COUNT]}

    trees: int = 100
    random_state: Any = None


@stored_as("forest")
class Forest(EnsembleClassifier):
    """A random forest of this many `trees`."""

    max_features: ClassVar[str | None] = "sqrt"

    def _fit(self, data: Dataset) -> None:
        rng, models = np.random.default_rng(data.seed), []
        for seed in rng.integers(2**31, size=self.trees):
            model = DecisionTreeClassifier(max_features=self.max_features, random_state=seed)
            models.append(model.fit(data.X, data.codes, self._draw_bootstrap(data, rng)))
        values = [model.tree_.value[:, 0] / self.trees for model in models]
        self.trees_ = TreeEnsemble.from_sklearn(models, values)

    def _draw_bootstrap(self, data: Dataset, rng: np.random.Generator) -> np.ndarray:
        """Return each row's multiplicity in one tree's sample."""
        return np.bincount(rng.integers(len(data.X), size=len(data.X)), minlength=len(data.X))

    def _predict_block(self, scaled: np.ndarray) -> np.ndarray:
        return self.trees_(scaled) + 0.1 / self.trees


@stored_as("boosting", "log_prior", "trees")
@dataclass(kw_only=True, eq=False, repr=False)
class Boosting(Classifier):
    """Gradient boosting, with `rounds` of trees of `depth` levels."""

    _parameter_constraints: ClassVar[dict[str, Any]] = {"rounds": [COUNT], "depth": [COUNT]}

    rounds: int = 60
    depth: int = 3
    random_state: Any = None

    def _fit(self, data: Dataset) -> None:
        count = len(self.classes_)
        options = {
            "max_depth": self.depth,
            "max_features": BOOSTING_COLUMN_FRACTION,
            "min_samples_leaf": min(5, data.class_counts.min()),
            "random_state": np.random.RandomState(data.seed),
        }
        # A round fits one tree for each class or, with two classes, only for the second.
        outputs, damping = ([1], 1.0) if count == 2 else (range(count), 1 - 1 / count)
        self.log_prior_ = np.log(data.class_counts)
        scores, models, values = np.tile(self.log_prior_, (len(data.X), 1)), [], []
        for _ in range(self.rounds):
            probabilities = softmax(scores, axis=1).T
            for code in outputs:
                residuals = (data.codes == code) - probabilities[code]
                models.append(DecisionTreeRegressor(**options).fit(data.X, residuals))
                leaves = models[-1].apply(data.X, check_input=False)
                hessians = np.bincount(leaves, probabilities[code] * (1 - probabilities[code]))
                steps = damping * np.bincount(leaves, residuals) / np.maximum(hessians, 1e-30)
                steps = LEARNING_RATE * steps.clip(-MAX_NEWTON_STEP, MAX_NEWTON_STEP)
                scores[:, code] += steps[leaves]
                values.append(np.outer(steps, np.arange(count) == code))
        self.trees_ = TreeEnsemble.from_sklearn(models, values)

    def _predict_block(self, scaled: np.ndarray) -> np.ndarray:
        return softmax(self.trees_(scaled) + self.log_prior_, axis=1)
