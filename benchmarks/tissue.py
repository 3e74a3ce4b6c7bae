"""Segmentation, typing and Ki-67 scores of each size of `net`, through the command line."""

import shutil
import sys
import tempfile
import tomllib
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
import tifffile
from commands import parse_shared_directory, print_table, run_cellflow
from scipy.spatial import KDTree
from sklearn.metrics import f1_score

import cellflow

SIZES = ("small", "medium", "large", "v1")
CLASSES = ["epithelial", "inflammatory", "stromal"]
MATCH_UM = 3
TRAINING_CONFIG = Path(__file__).parents[1] / "tools/train_weights/tissue/datasets.toml"
HALVED_SUFFIX = " at 20x"
DATASET_MPP = {
    "monuseg/test": 0.25,
    "consep/test": 0.25,
    "consep/test" + HALVED_SUFFIX: 0.5,
    "puma/test": 0.335,
    "nuinsseg": 0.35,
    "brca_m2c": 0.5,
    "ki67": 0.4,
}


def write_inputs(data: Path, directory: Path) -> pd.DataFrame:
    """Write a manifest of the test images, or of the held-out ones of a training dataset."""
    config, rows = tomllib.loads(TRAINING_CONFIG.read_text()), []
    for dataset, mpp in DATASET_MPP.items():
        name = dataset.removesuffix(HALVED_SUFFIX)
        patterns = config.get(name, {}).get("holdout", ["*"])
        for path in sorted(data.glob(f"{name}/images/*")):
            if not any(map(path.match, patterns)):
                continue
            image = directory / f"{len(rows)}.jpg"
            if name == dataset:
                shutil.copyfile(path, image)
            else:
                halved = cv2.resize(cv2.imread(str(path)), None, None, 0.5, 0.5, cv2.INTER_AREA)
                cv2.imwrite(str(image), halved, [cv2.IMWRITE_JPEG_QUALITY, 95])
            rows.append({"image": image.name, "mpp": mpp, "dataset": dataset, "source": path})
    manifest = pd.DataFrame(rows)
    manifest[["image", "mpp"]].to_csv(directory / "manifest.csv", index=False)
    return manifest


def score_outlines(images: pd.DataFrame, masks: Path) -> dict[str, str]:
    from score import instance_scores

    scores = []
    for image in images.itertuples():
        path = image.source.parents[1] / f"masks/{image.source.stem}.png"
        if not path.exists():
            return {}
        expected = cv2.imread(str(path), cv2.IMREAD_UNCHANGED).astype(np.int64)
        actual = tifffile.imread(next(masks.glob(f"{image.image}*.nuclei.tif"))).astype(np.int64)
        factor = len(expected) // len(actual)
        scores.append(instance_scores(expected, actual.repeat(factor, 0).repeat(factor, 1)))
    return {"F1; PQ": "{:.3f}; {:.3f}".format(*np.mean(scores, axis=0))}


def score_points(images: pd.DataFrame, cells: pd.DataFrame) -> dict[str, str]:
    """Score the nearest cell of each marked point, and each image's class fractions."""
    path = images.source.iloc[0].parents[1] / "points.csv"
    if not path.exists() or images.dataset.iloc[0].endswith(HALVED_SUFFIX):
        return {}
    points, matches, fraction_errors = pd.read_csv(path).replace("spindle", "stromal"), [], []
    for image in images.itertuples():
        marked = points[points.image == f"images/{image.source.name}"]
        detected = cells[cells.image == image.image]
        distances, nearest = KDTree(detected[["x", "y"]]).query(marked[["x", "y"]])
        predicted = detected["class"].to_numpy()[nearest]
        matches.append(marked.assign(predicted=predicted, hit=distances * image.mpp < MATCH_UM))
        counts = [table["class"].value_counts().reindex(CLASSES) for table in (marked, detected)]
        expected, actual = (count.fillna(0) / count.sum() for count in counts)
        fraction_errors.append((expected - actual).abs().mean())
    matched = pd.concat(matches)
    scores = {"points detected": f"{matched.hit.mean():.1%}"}
    typed = matched[matched.hit & matched["class"].isin(CLASSES)]
    if len(typed):
        scores["typing F1"] = f"{f1_score(typed['class'], typed.predicted, average='macro'):.3f}"
        scores["fraction error"] = f"{np.mean(fraction_errors):.3f}"
    return scores


def main(shared: Path) -> None:
    sys.path.append(str(shared / "tools"))
    rows: dict[tuple[str, str], list[str]] = {}
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        manifest = write_inputs(shared / "data", directory)
        for size in SIZES:
            out, masks = directory / size, directory / f"{size}-masks"
            options = "--model", "tissue-cells", "--set", f"net.size={size}"
            run_cellflow("run", directory / "manifest.csv", "--out", out, *options)
            run_cellflow("export", out, "--format", "masks", "--to", masks)
            cells = cellflow.open_run(out).cells
            for dataset, images in manifest.groupby("dataset", sort=False):
                scores = score_outlines(images, masks) | score_points(images, cells)
                scores["cells"] = f"{cells.image.isin(images.image).sum():,}"
                for measure, value in scores.items():
                    rows.setdefault((f"{dataset} ({len(images)})", measure), []).append(value)
    print_table(["Set (images)", "Measure", *SIZES], [[*key, *row] for key, row in rows.items()])


if __name__ == "__main__":
    main(parse_shared_directory(__doc__))
