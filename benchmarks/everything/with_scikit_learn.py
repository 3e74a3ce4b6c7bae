"""What `cellflow train` and `evaluate` do with a table, as a user of scikit-learn would write it.

A network's size and decay are searched on a sample, inside each fold.
"""

import sys

import pandas as pd
from sklearn.model_selection import GridSearchCV, StratifiedKFold
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

SEARCH_ROWS, FULL_BATCH_ROWS = 2000, 20_000
GRID = [{"hidden_layer_sizes": [8, 32, 128]}, {"hidden_layer_sizes": [32], "alpha": [0.1, 10]}]


def fit_network(X, classes):
    network = MLPClassifier(activation="tanh", solver="lbfgs", alpha=1, max_iter=100)
    search = GridSearchCV(network, GRID, cv=3, refit=False)
    search.fit(StandardScaler().fit_transform(X[:SEARCH_ROWS]), classes[:SEARCH_ROWS])
    network.set_params(**search.best_params_)
    if len(X) > FULL_BATCH_ROWS:
        network.set_params(solver="adam", early_stopping=True)
    return make_pipeline(StandardScaler(), network).fit(X, classes)


if __name__ == "__main__":
    command, table = sys.argv[1], pd.read_csv(sys.argv[2])
    classes, X = table.pop("class").to_numpy(), table.to_numpy("float32")
    for train, held_out in StratifiedKFold(3 if command == "train" else 5).split(X, classes):
        fit_network(X[train], classes[train]).predict_proba(X[held_out])
    if command == "train":
        fit_network(X, classes)
