"""Every installed classifier, fitting and predicting, on synthetic imbalanced tables.

A peer does the same job: it imputes, scales, gives calibrated probabilities and, where ours search
for their settings, tries as few as ours can; only hpelm does no search. A peer is left out at sizes
that take it many seconds.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import hpelm
import numpy as np
from imblearn import ensemble as balanced
from imblearn import over_sampling, under_sampling
from imblearn.pipeline import make_pipeline
from scipy.special import softmax
from sklearn import ensemble
from sklearn.base import BaseEstimator, ClassifierMixin, clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.feature_selection import RFECV, SelectKBest
from sklearn.impute import SimpleImputer
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, cross_val_predict
from sklearn.multiclass import OneVsOneClassifier, OneVsRestClassifier
from sklearn.neighbors import KNeighborsClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from sklearn.svm import SVC, LinearSVC, OneClassSVM
from sklearn.tree import DecisionTreeClassifier

import cellflow
from cellflow.plugins import registry
from everything.inputs import Inputs
from everything.timing import Case, Task

COLUMNS, CLASS_FRACTIONS = 60, (0.6, 0.25, 0.1, 0.05)
DESCRIPTORS = np.arange(COLUMNS).reshape(3, -1).tolist()
LARGE, MEDIUM, SMALL = (500, 2000, 20_000), (200, 500, 5000), (100, 200, 2000)
PREDICTED_ROWS = 50, 500, 5000


@cache
def generate_table(rows: int, columns: int) -> tuple[np.ndarray, np.ndarray]:
    """Each class is a mixture of five overlapping Gaussians, which are the same at any size."""
    centres = 0.4 * np.random.default_rng(0).standard_normal(
        (len(CLASS_FRACTIONS), 5, columns), np.float32
    )
    rng = np.random.default_rng(rows)
    codes = rng.permutation(
        np.searchsorted(np.cumsum(CLASS_FRACTIONS), (np.arange(rows) + 0.5) / rows)
    )
    X = rng.standard_normal((rows, columns), np.float32)
    return X + centres[codes, rng.integers(5, size=rows)], codes


class Hpelm(ClassifierMixin, BaseEstimator):
    """With as many nodes as `elm` has."""

    def fit(self, X, y):
        self.classes_ = np.unique(y)
        self.model_ = hpelm.ELM(COLUMNS, len(CLASS_FRACTIONS), norm=1.0)
        self.model_.add_neurons(min(1000, max(len(X) // 4, 10 * COLUMNS)), "tanh")
        self.model_.train(X, np.eye(len(CLASS_FRACTIONS))[y], "c")
        return self

    def decision_function(self, X):
        return self.model_.predict(X)

    def predict(self, X):
        return self.decision_function(X).argmax(axis=1)


class SearchedSVC(ClassifierMixin, BaseEstimator):
    def __init__(self, kernels=()):
        self.kernels = kernels

    def fit(self, X, y):
        grid = [{"C": [2, 8, 32]}, {"C": [8], "gamma": np.array([1 / 3, 3]) / X.shape[1]}]
        grid += [{"kernel": [kernel]} for kernel in self.kernels]
        best = GridSearchCV(SVC(), grid, refit=False).fit(X, y).best_params_
        self.svc_ = CalibratedClassifierCV(SVC(**best), ensemble=False).fit(X, y)
        self.classes_ = self.svc_.classes_
        return self

    def predict_proba(self, X):
        return self.svc_.predict_proba(X)


class SearchedKernelRidge(BaseEstimator):
    def __init__(self, ridges):
        self.ridges = ridges

    def fit(self, X, y):
        search = GridSearchCV(KernelRidge(kernel="rbf"), {"alpha": self.ridges})
        self.search_ = search.fit(X, np.eye(len(CLASS_FRACTIONS))[y])
        return self

    def predict_proba(self, X):
        return softmax(self.search_.predict(X), axis=1)


class Novelty(BaseEstimator):
    """A one-class SVM whose threshold comes from held-out rows."""

    def fit(self, X, y):
        held_out = cross_val_predict(OneClassSVM(), X[y == 0], method="decision_function")
        self.threshold_, self.svm_ = np.quantile(held_out, 0.05), OneClassSVM().fit(X[y == 0])
        return self

    def predict_proba(self, X):
        return softmax(np.outer(self.svm_.decision_function(X) - self.threshold_, [1, 0]), axis=1)


@dataclass(frozen=True)
class ClassifierCase:
    """`pairs` marks an exact kernel or neighbour method, whose cost is per pair of rows."""

    rows: tuple[int, int, int] = SMALL
    peer: str = ""
    steps: tuple[Any, ...] = ()
    peer_rows: int = 20_000
    pairs: bool = False
    settings: dict[str, Any] = field(default_factory=dict)


def list_classifier_cases() -> dict[str, ClassifierCase]:
    """A classifier that is not here is timed on the small tables, with no peer."""
    svc, tree = SearchedSVC(), DecisionTreeClassifier(max_depth=3)
    kernel = partial(ClassifierCase, SMALL, peer_rows=SMALL[1], pairs=True)
    mixed, grouped = SearchedSVC(["linear", "poly"]), {"column_groups": DESCRIPTORS}
    elm = ClassifierCase(LARGE, "hpelm", (CalibratedClassifierCV(Hpelm(), cv=3, ensemble=False),))
    rfe = RFECV(LinearSVC(C=0.1, tol=0.01), step=0.1)
    grid = [{"hidden_layer_sizes": [8, 32, 128]}, {"hidden_layer_sizes": [32], "alpha": [0.1, 10]}]
    network = MLPClassifier(activation="tanh", solver="lbfgs", alpha=1, max_iter=100)
    smote = over_sampling.SMOTE(k_neighbors=3)
    by_descriptor = [
        (str(n), make_pipeline(FunctionTransformer(partial(np.take, indices=part, axis=1)), svc))
        for n, part in enumerate([*DESCRIPTORS, range(COLUMNS)])
    ]
    voting = ensemble.VotingClassifier(by_descriptor, voting="soft")
    by_pair = OneVsOneClassifier(make_pipeline(SelectKBest(k=40), SVC()))
    samplers = {
        "smote": smote,
        "borderline-smote": over_sampling.BorderlineSMOTE(k_neighbors=3),
        "adasyn": over_sampling.ADASYN(n_neighbors=3),
        "random-over": over_sampling.RandomOverSampler(),
        "random-under": under_sampling.RandomUnderSampler(),
        "tomek-links": under_sampling.TomekLinks(),
        "enn": under_sampling.EditedNearestNeighbours(),
    }
    ensembles = {
        "forest": ensemble.RandomForestClassifier(),
        "boosting": ensemble.HistGradientBoostingClassifier(max_iter=60, max_depth=3),
        "balanced-forest": balanced.BalancedRandomForestClassifier(),
        "balanced-bagging": balanced.BalancedBaggingClassifier(n_estimators=100, bootstrap=False),
        "easy-ensemble": balanced.EasyEnsembleClassifier(
            10, ensemble.AdaBoostClassifier(tree, n_estimators=10)
        ),
        "rusboost": balanced.RUSBoostClassifier(tree, n_estimators=100, learning_rate=0.1),
    }
    learners = {
        "logistic": LogisticRegression(max_iter=300),
        "knn": KNeighborsClassifier(15, weights="distance"),
        "tree": DecisionTreeClassifier(max_depth=8, min_samples_leaf=2),
    }
    return {
        **dict.fromkeys(["elm", "weighted-elm", "least-cost"], elm),
        **dict.fromkeys(["cs-elm", "elm-adacx"], ClassifierCase(LARGE)),
        "covariate-weighted": ClassifierCase(LARGE, settings={"covariates": ["age"]}),
        "mlp": ClassifierCase(
            LARGE, "MLPClassifier", (GridSearchCV(network, grid, cv=3),), peer_rows=2000
        ),
        "one-class": ClassifierCase(LARGE, "OneClassSVM", (Novelty(),), peer_rows=2000, pairs=True),
        "kernel-elm": kernel("KernelRidge", (SearchedKernelRidge([0.1, 0.3, 1, 3, 10]),)),
        "kernel-fusion": kernel("KernelRidge", (SearchedKernelRidge([0.3]),), peer_rows=2000),
        "svm": ClassifierCase(LARGE, "SVC", (svc,), peer_rows=2000, pairs=True),
        **dict.fromkeys(["fuzzy-svm", "pca-svm", "ovo"], kernel("SVC", (svc,))),
        "mixed-kernel-svm": kernel("SVC of three kernels", (mixed,)),
        "svm-rfe": kernel("RFECV, SVC", (rfe, svc)),
        "rfe-fuzzy-svm": kernel("RFECV, SVC of three kernels", (rfe, mixed)),
        "pairwise-vote": kernel(
            "SelectKBest, SVC by pair", (CalibratedClassifierCV(by_pair, ensemble=False),)
        ),
        "fusion": kernel("VotingClassifier of SVCs", (voting,), settings=grouped),
        "fusion-boost": kernel(settings=grouped),
        "ova": kernel("OneVsRestClassifier of SVCs", (OneVsRestClassifier(svc),)),
        "ova-smote": kernel(
            "SMOTE, SVC by class", (OneVsRestClassifier(make_pipeline(smote, svc)),)
        ),
        **dict.fromkeys(["ovo-smote", "all-and-one", "oaho", "fuzzy-imb"], kernel()),
        "weather-weighted": kernel(),
        **{
            name: kernel(f"{_get_class_name(one)}, SVC", (one, svc))
            for name, one in samplers.items()
        },
        **{
            name: ClassifierCase(MEDIUM, _get_class_name(one), (one,))
            for name, one in ensembles.items()
        },
        **{
            name: ClassifierCase(LARGE, _get_class_name(one), (one,))
            for name, one in learners.items()
        },
        "decoc": ClassifierCase((40, 100, 1000)),
        "cnn": ClassifierCase(settings={"side_px": 16, "width": 8, "steps": 20, "turns": 1}),
    }


def _get_class_name(estimator: Any) -> str:
    return type(estimator).__name__


def list_cases_for(name: str, case: ClassifierCase) -> Iterator[Case]:
    ours = cellflow.make_classifier(name, **case.settings)
    peer = make_pipeline(SimpleImputer(strategy="median"), StandardScaler(), *case.steps)
    for model in ours, peer:
        model.set_params(**{key: 0 for key in model.get_params() if key.endswith("random_state")})
    columns = ours.crops.row_length if hasattr(ours, "crops") else COLUMNS
    sizes = {rows**2 / 1e6 if case.pairs else rows: rows for rows in case.rows}

    @cache
    def get_fitted(model: Any) -> Any:
        return fit_clone(model, case.rows[1])

    def fit_clone(model: Any, rows: int) -> Any:
        return clone(model).fit(*generate_table(rows, columns))

    def pair_with_peer(task: Callable[[Any], Task], rows: int) -> tuple[Task, Task | None]:
        return task(ours), task(peer) if case.peer and rows <= case.peer_rows else None

    def make_fit_tasks(size: float) -> tuple[Task, Task | None]:
        generate_table(sizes[size], columns)
        return pair_with_peer(lambda model: partial(fit_clone, model, sizes[size]), sizes[size])

    def make_predict_tasks(rows: float) -> tuple[Task, Task | None]:
        X = generate_table(int(rows), columns)[0]
        return pair_with_peer(
            lambda model: partial(get_fitted(model).predict_proba, X), case.rows[1]
        )

    unit = "million pairs of rows" if case.pairs else "rows"
    yield Case(f"`{name}` fit", unit, tuple(sizes), make_fit_tasks, case.peer)
    yield Case(f"`{name}` predict", "rows", PREDICTED_ROWS, make_predict_tasks, case.peer)


def list_cases(inputs: Inputs) -> Iterator[Case]:
    known = list_classifier_cases()
    for name in sorted(entry.offer.name for entry in registry.list_entries("classifier")):
        yield from list_cases_for(name, known.get(name, ClassifierCase()))
