"""End-to-end accuracy of `pap-bethesda`, through the CLI with default settings.

    python benchmarks/pap_screening.py [SHARED_DIRECTORY] [--split validation] [--work DIRECTORY]

Scores the CRIC fields and Herlev groups that were left out of training, the normal liquid-based
fields, and the ranking score on simulated slides.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from commands import print_table, run_cellflow, run_python
from scipy.spatial import KDTree
from sklearn.metrics import f1_score, roc_auc_score

from cellflow.aggregate.screening import compute_screening_score

sys.path.append(str(Path(__file__).parents[1] / "tools/train_weights/cytology"))
import splits

GRADES = ["NILM", "low-grade", "high-grade"]
ABNORMAL = GRADES[1:]
MATCH_RADIUS_UM = 5
SLIDE_CELL_COUNT, SLIDE_COUNT = 50_000, 200


def run_model(paths: list[Path], mpp: float | None, directory: Path) -> pd.DataFrame:
    """Return the cells, with the file's stem as `image` and the image's `screening_score`."""
    manifest = directory.with_suffix(".csv")
    pd.DataFrame({"image": paths, "mpp": mpp}).to_csv(manifest, index=False)
    run_cellflow("run", manifest, "--model", "pap-bethesda", "--workers", 1, "--out", directory)
    images = pd.read_csv(directory / "images.csv")
    print(f"{directory.name}: {images['qc_flags'].notna().sum()} of {len(images)} images flagged")
    cells = pd.read_parquet(directory / "cells").astype({"image": str, "class": str})
    cells = cells.merge(images[["image", "screening_score"]])
    return cells.assign(image=cells["image"].map(lambda name: Path(name).stem))


def match_points(points: pd.DataFrame, cells: pd.DataFrame) -> np.ndarray:
    """Return the row of `cells` that is nearest to each point, or -1 beyond the match radius."""
    rows = pd.Series(-1, points.index)
    for image, marked in points.groupby("image"):
        detected = cells[cells["image"] == Path(image).stem]
        if len(detected):
            distances, nearest = KDTree(detected[["x", "y"]]).query(marked[["x", "y"]])
            is_match = distances * splits.CRIC_MPP <= MATCH_RADIUS_UM
            rows[marked.index] = np.where(is_match, detected.index[nearest], -1)
    return rows.to_numpy()


def score_cric(points: pd.DataFrame, cells: pd.DataFrame) -> None:
    grades = points["class"].map(splits.GRADE_BY_CLASS).to_numpy()
    rows = match_points(points, cells)
    predicted = np.where(rows >= 0, cells["class"].to_numpy()[rows], "missed")
    is_flagged, is_abnormal = np.isin(predicted, ABNORMAL), grades != "NILM"
    fields = pd.Series(is_abnormal).groupby([Path(name).stem for name in points["image"]]).any()
    scores = cells.groupby("image")["screening_score"].first().reindex(fields.index)
    measures = {
        "Marked nuclei detected": (rows >= 0).mean(),
        "Sensitivity, abnormal": is_flagged[is_abnormal].mean(),
        "Sensitivity, high-grade": is_flagged[grades == "high-grade"].mean(),
        "Specificity on marked normal cells": 1 - is_flagged[~is_abnormal].mean(),
        "Macro F1 of the three grades": f1_score(grades, predicted, labels=GRADES, average="macro"),
        "AUC for fields with an abnormal cell": roc_auc_score(fields, scores.fillna(-99)),
        "Unmarked detections called abnormal": cells.drop(rows[rows >= 0])["class"]
        .isin(ABNORMAL)
        .mean(),
    }
    print(f"{len(fields)} fields ({(~fields).sum()} normal), {len(points)} marked nuclei")
    print_table(["Measure", "Score"], [[name, f"{value:.3f}"] for name, value in measures.items()])
    confusion = pd.crosstab(points["class"].to_numpy(), predicted)
    print_table(["Marked as", *confusion], confusion.reset_index().to_numpy().tolist())
    normal_cells = cells[cells["image"].isin(fields.index[~fields])]
    score_slides(normal_cells, cells.loc[rows[(grades == "high-grade") & (rows >= 0)]])


def score_slides(normal_cells: pd.DataFrame, high_grade_cells: pd.DataFrame) -> None:
    """Simulate slides by sampling the cells of half the normal fields, plus high-grade ones."""
    rng, columns = np.random.default_rng(0), ["p_low-grade", "p_high-grade"]
    fields = [group[columns].to_numpy() for _, group in normal_cells.groupby("image")]

    def simulate_slide(high_grade_count: int) -> tuple[float, float]:
        pool = np.concatenate([fields[i] for i in rng.permutation(len(fields))[::2]])
        added = rng.choice(high_grade_cells[columns].to_numpy(), high_grade_count)
        slide = np.concatenate([rng.choice(pool, SLIDE_CELL_COUNT), added])
        return compute_screening_score(*slide.T), (slide.sum(axis=1) > 0.5).mean()

    rows, labels = [], np.repeat([False, True], SLIDE_COUNT)
    for count in (5, 20, 100):
        slides = np.array([simulate_slide(count * label) for label in labels])
        rows.append([count, *(f"{roc_auc_score(labels, values):.2f}" for values in slides.T)])
    print_table(["High-grade cells", "AUC of screening_score", "Of the abnormal fraction"], rows)


def score_herlev(labels: pd.DataFrame, cells: pd.DataFrame) -> None:
    is_abnormal = labels["class"].map(splits.GRADE_BY_CLASS) != "NILM"
    flagged = cells.loc[cells["class"].isin(ABNORMAL), "image"]
    is_correct = labels["image"].map(lambda name: Path(name).stem).isin(flagged) == is_abnormal
    scores = is_correct.mean(), is_correct[is_abnormal].mean(), is_correct[~is_abnormal].mean()
    header = ["Herlev cells", "Accuracy", "Sensitivity", "Specificity"]
    print_table(header, [[len(labels), *(f"{score:.3f}" for score in scores)]])


def score_adaptation(labels: pd.DataFrame, root: Path, work: Path) -> None:
    """Cross-validate the default pipeline on cells that its embedding has not seen."""
    table = labels.assign(image=[root / name for name in labels["image"]])
    table[["image", "class", "group"]].to_csv(work / "labels.csv", index=False)
    command = ["-m", "cellflow", "evaluate", work / "labels.csv", "--json", "--workers", 1]
    command += ["--pipeline", "cervical-cell", "--mpp", splits.HERLEV_MPP, "--work", work / "cv"]
    command += ["--merge", "normal=normal_*", "--merge", "abnormal=*"]
    scores = json.loads(run_python(*command))["classifiers"][0]["scores"]
    print_table(["Herlev, cross-validated"], [[f"{scores['accuracy']:.3f}"]])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shared", nargs="?", default="../shared", type=Path)
    parser.add_argument("--split", choices=["test", "validation"], default="test")
    parser.add_argument("--work", type=Path, help="an existing directory that keeps the runs")
    args = parser.parse_args()
    data = args.shared.resolve() / "data"
    with tempfile.TemporaryDirectory() as temporary_directory:
        work = args.work or Path(temporary_directory)
        points = splits.assign_cric_splits(data).query("split == @args.split")
        paths = [data / "cric" / name for name in points["image"].unique()]
        score_cric(points, run_model(paths, splits.CRIC_MPP, work / "cric"))
        if args.split == "test":
            labels = splits.assign_herlev_splits(data).query("split == 'test'")
            paths = [data / "herlev" / name for name in labels["image"]]
            score_herlev(labels, run_model(paths, splits.HERLEV_MPP, work / "herlev"))
            score_adaptation(labels, data / "herlev", work)
            cells = run_model(sorted(data.glob("lbc_fields/*.jpg")), None, work / "lbc_fields")
            counts = cells["class"].value_counts().reindex([*GRADES, "other"], fill_value=0)
            print_table(["Normal fields", *counts.index], [["lbc_fields", *counts]])


if __name__ == "__main__":
    main()
