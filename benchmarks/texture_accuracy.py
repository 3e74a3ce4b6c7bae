"""Errors of the texture extractors on KTH-TIPS and Yale, under the `svm` classifier.

Scaling and tuning happen inside each fold, and duplicate images share a fold. Defaults were
chosen by the errors on a fixed half of each set, so the errors on the other half are shown too.
"""

import functools
import hashlib

import cv2
import numpy as np
from features_speed import parse_data_directory
from sklearn.model_selection import GridSearchCV, StratifiedGroupKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC

import cellflow
from cellflow.features.gabor import gabor
from cellflow.features.patterns import clbp, lbp, lmp, ltp, melmp

FOLDS, REPEATS = 5, 3
TEXTURES = {
    "`lbp`": lbp,
    "`lbp` on the rings of `melmp`": functools.partial(lbp, radii_px=(1, 2, 4, 8), points=8),
    "`ltp`": ltp,
    "`clbp`": clbp,
    "`lmp`": lmp,
    "`lmp`, not uniform": functools.partial(lmp, uniform=False),
    "`melmp`, uniform": functools.partial(melmp, uniform=True),
    "`melmp`, radii 1, 2, 3": functools.partial(melmp, radii_px=(1, 2, 3)),
    "`gabor`, pooled": gabor,
    **{f"`melmp`, {n} levels": functools.partial(melmp, levels=n) for n in (2, 4, 6, 8, 12)},
}
FACES = {
    f"`gabor`, {n} x {n} blocks": functools.partial(gabor, blocks=n, wavelength_px=16)
    for n in (1, 2, 4, 6, 10)
}


def load_dataset(directory):
    paths = sorted(directory.glob("*/*.png"))
    images = [cv2.imread(str(path), cv2.IMREAD_GRAYSCALE) for path in paths]
    groups = [hashlib.md5(image.tobytes()).hexdigest() for image in images]
    return images, np.array([path.parent.name for path in paths]), np.array(groups)


def make_folds(classes, groups, folds, seed):
    folding = StratifiedGroupKFold(folds, shuffle=True, random_state=seed)
    return folding.split(classes, classes, groups)


def make_cellflow_svm(columns):
    return cellflow.make_classifier("svm", random_state=0)


def make_sklearn_svc(columns):
    grid = {"svc__C": [10, 1000], "svc__gamma": np.array([0.01, 0.1, 1]) / columns}
    return GridSearchCV(make_pipeline(StandardScaler(), SVC()), grid, cv=3)


def compute_error_rates(classifier, table, classes, groups):
    """Return each image's out-of-fold error rate over the repeats."""
    wrong = np.zeros(len(classes))
    for seed in range(REPEATS):
        for train, test in make_folds(classes, groups, FOLDS, seed):
            svm = classifier(table.shape[1]).fit(table[train], classes[train])
            wrong[test] += svm.predict(table[test]) != classes[test]
    return wrong / REPEATS


def print_errors(directory, methods, classifier=make_cellflow_svm):
    images, classes, groups = load_dataset(directory)
    tuning, other = next(make_folds(classes, groups, 2, 0))
    total = f"Errors of {len(images)}"
    print(f"\n| {directory.name} | Columns | Accuracy | {total} | Tuning half | Other half |")
    print("|---|---|---|---|---|---|")
    for name, method in methods.items():
        table = np.vstack([method(image) for image in images])
        wrong = compute_error_rates(classifier, table, classes, groups)
        errors = " | ".join(f"{part.sum():.1f}" for part in (wrong, wrong[tuning], wrong[other]))
        print(f"| {name} | {table.shape[1]} | {1 - wrong.mean():.1%} | {errors} |", flush=True)


if __name__ == "__main__":
    data = parse_data_directory(__doc__)
    print_errors(data / "kth_tips", TEXTURES)
    print_errors(data / "yale", FACES)
    preset = {"The same 6 x 6, scikit-learn's SVC": FACES["`gabor`, 6 x 6 blocks"]}
    print_errors(data / "yale", preset, make_sklearn_svc)
