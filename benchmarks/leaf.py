"""Accuracy of the cellflow-leaf plugin: on photos, on weather tables, and on synthetic pairs.

python benchmarks/leaf.py [DATA] [--only photos|weather]
"""

import argparse
import itertools
import tempfile
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
from cellflow_leaf.incidence import IncidenceModel
from cellflow_leaf.outline import blur_within_mask, make_disc
from commands import print_table
from scipy.sparse.csgraph import connected_components
from sklearn.metrics import log_loss, roc_auc_score
from sklearn.model_selection import GroupKFold, StratifiedGroupKFold, cross_val_predict

import cellflow
from cellflow.pipeline.selection import choose_pipeline
from cellflow.stages import Patch

LEAF = choose_pipeline("leaf")
SAME_LEAF_MATCHES = 12
MOULD_WEATHER = slice("rainto35dap", "stsm_35dap_to_44dap")
MOULD_SITE = slice("t2m_mean_to_4dap", "stsm_35dap_to_44dap")


def group_duplicate_leaves(photos: list[np.ndarray], classes: np.ndarray) -> np.ndarray:
    """Return a group id per photo. The set has rotated, mirrored and recoloured duplicates."""
    sift, links = cv2.SIFT_create(200), np.zeros((len(photos),) * 2, bool)

    def detect_keypoints(photo: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        points, descriptors = sift.detectAndCompute(np.ascontiguousarray(photo[..., 1]), None)
        return cv2.KeyPoint_convert(points), descriptors / np.linalg.norm(
            descriptors, axis=1, keepdims=True
        )

    def count_inliers(first: tuple[np.ndarray, ...], second: tuple[np.ndarray, ...]) -> int:
        similarity = first[1] @ second[1].T
        nearest = similarity.argmax(axis=1)
        mutual = np.flatnonzero(similarity.argmax(axis=0)[nearest] == np.arange(len(nearest)))
        mutual = mutual[similarity[mutual, nearest[mutual]] > 0.95]
        if len(mutual) < SAME_LEAF_MATCHES:
            return 0
        pairs = first[0][mutual], second[0][nearest[mutual]]
        return cv2.estimateAffinePartial2D(*pairs, ransacReprojThreshold=2, maxIters=200)[1].sum()

    views = [(detect_keypoints(photo), detect_keypoints(photo[:, ::-1])) for photo in photos]
    for i, j in itertools.combinations(range(len(photos)), 2):
        if classes[i] == classes[j]:
            links[i, j] = any(count_inliers(views[i][0], v) >= SAME_LEAF_MATCHES for v in views[j])
    return connected_components(links, directed=False)[1]


def analyse_photo(photo: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the pipeline's features, which are NaN if it finds no leaf, and the leaf's mask."""
    patch, mask = Patch.of(photo), np.zeros(photo.shape[:2], np.uint8)
    cells = LEAF.segmenter.stage.segment(patch, {})
    values = np.hstack([config.stage.measure(patch, cells, {}) for config in LEAF.extractors])
    for window, leaf in cells.region("leaf"):
        mask[window] = leaf
    return (values[0] if len(cells) else np.full(values.shape[1], np.nan)), mask


def inpaint_leaf(photo: np.ndarray, leaf: np.ndarray) -> np.ndarray:
    """Return the photo with its leaf filled in from the surrounding colours."""
    background = cv2.dilate(leaf, make_disc(8)) == 0
    filling = blur_within_mask(photo[::8, ::8].astype(np.float32), background[::8, ::8], 5)
    return np.where(
        background[..., None], photo, cv2.resize(filling, leaf.shape[::-1]).astype(np.uint8)
    )


def paste_leaf(photo: np.ndarray, leaf: np.ndarray, background: np.ndarray) -> np.ndarray:
    return np.where(cv2.dilate(leaf, make_disc(2))[..., None], photo, background)


def measure_background(photo: np.ndarray, leaf: np.ndarray) -> np.ndarray:
    background = 1 - cv2.dilate(leaf, make_disc(8))
    return cellflow.measure(photo, background, ["colour", "haralick"]).to_numpy()[0]


def make_folds(classes: np.ndarray, groups: np.ndarray, seed: int = 0) -> list:
    return list(
        StratifiedGroupKFold(5, shuffle=True, random_state=seed).split(classes, classes, groups)
    )


def score_out_of_fold(
    name: str, X: np.ndarray, y: np.ndarray, leaves: np.ndarray, *others: np.ndarray
) -> list:
    """Return whether each row of X, and of each of `others`, is correct when held out."""
    is_correct = np.zeros((1 + len(others), len(y)), bool)
    for train, test in make_folds(y, leaves):
        model = cellflow.make_classifier(name, random_state=0).fit(
            X[train], y[train], leaves[train]
        )
        for row, rows in zip(is_correct, (X, *others), strict=True):
            row[test] = (model.predict(rows[test]) == y[test]) & np.isfinite(rows[test]).any(axis=1)
    return list(is_correct)


def print_photo_scores(data: Path) -> None:
    files = sorted((data / "leaves").glob("*/*.jpg"))
    y = np.array([file.parent.name for file in files])
    photos = [cv2.imread(str(file), cv2.IMREAD_COLOR_RGB) for file in files]
    leaves = group_duplicate_leaves(photos, y)
    counts = [[name, sum(y == name), len(set(leaves[y == name]))] for name in np.unique(y)]
    print_table(["Class", "Photos", "Leaves"], counts)

    values, masks = zip(*map(analyse_photo, photos), strict=True)
    X, rng = np.array(values), np.random.default_rng(0)
    donors = [rng.choice(np.flatnonzero(y != name)) for name in y]
    backgrounds = {
        "Moved onto another class's ground": [inpaint_leaf(photos[i], masks[i]) for i in donors],
        "Moved onto black": [np.zeros_like(photos[0])] * len(y),
    }
    moved = [
        np.array(
            [
                analyse_photo(paste_leaf(*subsets))[0]
                for subsets in zip(photos, masks, new, strict=True)
            ]
        )
        for new in backgrounds.values()
    ]
    rows = dict(
        zip(
            ["`leaf` pipeline", *backgrounds],
            score_out_of_fold(LEAF.classifier, X, y, leaves, *moved),
            strict=True,
        )
    )
    for name in "svm", "fuzzy-svm", "mixed-kernel-svm", "svm-rfe":
        rows[f"`{name}` alone"] = score_out_of_fold(name, X, y, leaves)[0]
    outside = np.array(list(map(measure_background, photos, masks, strict=False)))
    rows["The ground alone, with `svm`"] = score_out_of_fold("svm", outside, y, leaves)[0]

    # The method was tuned on the even-numbered files, so their copies count as seen too.
    tuning = np.isin(leaves, leaves[[int(file.stem) % 2 == 0 for file in files]])
    subsets = {"All": y == y, "Tuning half": tuning, "Other half": ~tuning}
    print_table(
        ["", *(f"{name} ({subset.sum()})" for name, subset in subsets.items())],
        [
            [name, *(f"{row[subset].mean():.3f}" for subset in subsets.values())]
            for name, row in rows.items()
        ],
    )
    model = cellflow.make_classifier(LEAF.classifier, random_state=0)
    score = model.fit(X[tuning], y[tuning], leaves[tuning]).score(X[~tuning], y[~tuning])
    print(f"Trained on the tuning half alone, the other half: {score:.3f}\n")
    print_synthetic_pair_scores(data, X, y, leaves)


def load_mould_fields(data: Path) -> tuple[pd.DataFrame, np.ndarray]:
    """Neighbouring fields that were sown together share their modelled weather, and so a site."""
    fields = pd.read_csv(data / "weather" / "white_mold_snap_bean.csv")
    return fields, np.unique(fields.loc[:, MOULD_SITE], axis=0, return_inverse=True)[1]


def print_weather_scores(data: Path) -> None:
    fields, sites = load_mould_fields(data)
    everything, weather = np.ones(len(fields), bool), fields.loc[:, MOULD_WEATHER]
    tuning = np.isin(sites, sites[::2])
    subsets = {"White mould": everything, "- tuning half": tuning, "- other half": ~tuning}
    rows = score_incidence(weather, fields["wm"], sites, subsets)
    for name, site in ("temperature", ["Tm"]), ("vpd", ["Tm", "RH"]):
        trials = pd.read_csv(data / "weather" / f"cucurbit_powdery_mildew_germination_{name}.csv")
        share = trials.iloc[:, -2] / trials.iloc[:, -2:].sum(axis=1)
        subsets = {f"Germination by {' and '.join(site)}": np.ones(len(trials), bool)}
        conditions = trials.groupby(site).ngroup().to_numpy()
        rows += score_incidence(trials[[*site, "i_period"]], share, conditions, subsets)
    print_table(["Table", "Rows", "Squared error", "Of the base rate", "Skill", "AUC"], rows)


def score_incidence(
    weather: pd.DataFrame, incidence: pd.Series, groups: np.ndarray, subsets: dict
) -> list:
    X, y = weather.to_numpy(float), incidence.to_numpy(float)
    folds = list(
        GroupKFold(min(10, groups.max() + 1), shuffle=True, random_state=0).split(X, y, groups)
    )
    predicted, base = cross_val_predict(IncidenceModel(random_state=0), X, y, cv=folds), y.copy()
    for train, test in folds:
        base[test] = y[train].mean()
    rows = []
    for name, subset in subsets.items():
        error, base_error = (np.mean((estimate - y)[subset] ** 2) for estimate in (predicted, base))
        auc = f"{roc_auc_score(y[subset], predicted[subset]):.2f}" if set(y) == {0, 1} else ""
        rows.append(
            [
                name,
                subset.sum(),
                f"{error:.4f}",
                f"{base_error:.4f}",
                f"{1 - error / base_error:.2f}",
                auc,
            ]
        )
    return rows


def print_synthetic_pair_scores(
    data: Path, X: np.ndarray, y: np.ndarray, leaves: np.ndarray
) -> None:
    """Late blight stands in for white mould: its photos get the weather of mouldy fields."""
    fields, sites = load_mould_fields(data)
    covariates, rng = list(fields.loc[:, MOULD_WEATHER]), np.random.default_rng(0)
    features = {"All": X, "Lesion share and count only": X[:, :2]}
    probabilities = np.zeros((len(features), 2, len(y), len(set(y))))
    blighted = y == "potato_late_blight"
    with tempfile.TemporaryDirectory() as directory:
        splits = zip(make_folds(y, leaves), make_folds(fields["wm"], sites), strict=True)
        for (train, test), (known, unseen) in splits:
            fields.iloc[known].to_csv(Path(directory, "weather.csv"))
            pools = [unseen[fields["wm"].iloc[unseen] == mould] for mould in (0, 1)]
            weather = fields[covariates].to_numpy()[[rng.choice(pools[int(b)]) for b in blighted]]
            for results, columns in zip(probabilities, features.values(), strict=True):
                model = cellflow.make_classifier(
                    "weather-weighted",
                    weather=str(Path(directory, "weather.csv")),
                    covariates=covariates,
                    incidence={"potato_late_blight": "wm"},
                    random_state=0,
                )
                paired = np.hstack([columns, weather])
                model.fit(paired[train], y[train], leaves[train])
                for strength in 0, 1:
                    results[strength, test] = model.set_params(strength=strength).predict_proba(
                        paired[test]
                    )
    rows = [
        [
            name,
            weighted,
            f"{np.mean(model.classes_[p.argmax(axis=1)] == y):.3f}",
            f"{log_loss(y, p):.3f}",
        ]
        for name, pair in zip(features, probabilities, strict=True)
        for weighted, p in zip(("no", "yes"), pair, strict=True)
    ]
    print_table(["Features", "Weather", "Accuracy", "Log loss"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", default="../shared/data", type=Path)
    parser.add_argument("--only", choices=["photos", "weather"])
    arguments = parser.parse_args()
    cv2.setNumThreads(1)
    for subset, scores in {"photos": print_photo_scores, "weather": print_weather_scores}.items():
        if arguments.only in (None, subset):
            scores(arguments.data)
