"""Score classifiers and reference libraries on the KEEL tables, with five stratified folds.

    python benchmarks/classifiers_accuracy.py --suite binary
    python benchmarks/classifiers_accuracy.py --suite multiclass --methods survey --cache scores

A score is the mean over folds, then over tables. The count ratio is the predicted over the true
count of a table's rarest class, as the median over tables. Defaults were chosen on the tuning half:
every other table in name order, starting with the first.
"""

import argparse
import json
from pathlib import Path

import numpy as np
from commands import print_table
from imblearn.ensemble import BalancedRandomForestClassifier
from sklearn.ensemble import RandomForestClassifier
from sklearn.impute import SimpleImputer
from sklearn.model_selection import StratifiedKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

import cellflow
from cellflow.metrics import classification_scores
from cellflow.training.datasets.feature_tables import read_feature_table

REFERENCES = {
    "scikit-learn forest": lambda: RandomForestClassifier(random_state=0),
    "scikit-learn balanced SVM": lambda: SVC(class_weight="balanced"),
    "imbalanced-learn forest": lambda: BalancedRandomForestClassifier(random_state=0),
}
METHOD_GROUPS = {
    "elms": "elm,weighted-elm,cs-elm,elm-adacx",
    "mlps": 'mlp,mlp:class_weight="balanced"',
    "survey": "ovo,ova,ovo-smote,ova-smote,all-and-one,oaho,dovo,decoc,fuzzy-imb,bbo",
    "peers": ",".join(REFERENCES),
}
SCORES = "accuracy", "kappa", "macro_f1", "auc", "g_mean"


def build_estimator(method, seed):
    """Return a reference, or a classifier with parameters, such as `elm-adacx:variant="C1"`."""
    if method in REFERENCES:
        return make_pipeline(SimpleImputer(), StandardScaler(), REFERENCES[method]())
    name, *settings = method.split(":")
    parameters = {key: json.loads(value) for key, value in (s.split("=") for s in settings)}
    return cellflow.make_classifier(name, random_state=seed, **parameters)


def cross_validate(method, path, seed):
    table = read_feature_table(path)
    X, y, folds, predicted_count = table.features, table.classes, [], 0
    classes, counts = np.unique(y, return_counts=True)
    for train, test in StratifiedKFold(5, shuffle=True, random_state=seed).split(X, y):
        model = build_estimator(method, seed).fit(X[train], y[train])
        predicted, has_probabilities = model.predict(X[test]), hasattr(model, "predict_proba")
        shape = len(test), len(model.classes_)
        probabilities = model.predict_proba(X[test]) if has_probabilities else np.zeros(shape)
        scores = classification_scores(y[test], predicted, probabilities, model.classes_)
        folds.append(scores if has_probabilities else scores | {"auc": np.nan})
        predicted_count += (predicted == classes[counts.argmin()]).sum()
    means = {name: float(np.mean([fold[name] for fold in folds])) for name in folds[0]}
    return means | {"count_ratio": float(predicted_count / counts.min())}


def get_scores(method, path, seed, cache_directory):
    if cache_directory is None:
        return cross_validate(method, path, seed)
    cache_file = cache_directory / f"{method} {path.stem} {seed}.json"
    if not cache_file.exists():
        cache_directory.mkdir(parents=True, exist_ok=True)
        cache_file.write_text(json.dumps(cross_validate(method, path, seed)))
    return json.loads(cache_file.read_text())


def format_row(label, values):
    return [label, *("" if np.isnan(value) else f"{value:.3f}" for value in values)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", type=Path, default=Path("../shared/data"))
    parser.add_argument("--suite", choices=["binary", "multiclass"], default="binary")
    parser.add_argument("--methods", default="elms,peers", help=f"names or {list(METHOD_GROUPS)}")
    parser.add_argument("--by-table", choices=[*SCORES, "count_ratio"], help="list it per table")
    parser.add_argument("--seed", type=int, default=0, help="of the folds and the classifiers")
    parser.add_argument("--cache", type=Path, help="a directory that caches finished scores")
    options = parser.parse_args()
    paths = sorted((options.data / "keel" / options.suite).iterdir())
    methods = ",".join(METHOD_GROUPS.get(name, name) for name in options.methods.split(","))

    results, rows = {}, []
    for method in methods.split(","):
        results[method] = [get_scores(method, path, options.seed, options.cache) for path in paths]
        columns = {
            name: [scores[name] for scores in results[method]] for name in results[method][0]
        }
        halves = [np.mean(columns["g_mean"][start::2]) for start in (0, 1)]
        means = [np.mean(columns[name]) for name in SCORES]
        rows.append(format_row(method, [*means, *halves, np.median(columns["count_ratio"])]))
    print_table(
        ["Method", *SCORES, "g_mean, tuning half", "g_mean, other half", "count ratio"], rows
    )
    if name := options.by_table:
        rows = [
            format_row(path.stem, [tables[index][name] for tables in results.values()])
            for index, path in enumerate(paths)
        ]
        print_table([name, *results], rows)


if __name__ == "__main__":
    main()
