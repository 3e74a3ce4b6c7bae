"""Accuracy of whole pipelines: fusion against its descriptors, and nuclear classes on CoNSeP.

python benchmarks/classification.py [DATA] [--only kth_tips|fusion|test] [--textures A,B]
"""

import argparse
import csv
import tempfile
from pathlib import Path

import cv2

import cellflow
from cellflow.tables.toml_reader import read_toml

NUCLEI = Path(__file__).with_name("nuclear_classes.toml")
CONSEP = {"classes": "epithelial,inflammatory,spindle", "mpp": 0.25}


def print_titled_table(title: str, header: list[str], rows: list[list[str]]) -> None:
    lines = [header, ["---"] * len(header), *rows]
    print(f"\n{title}\n", *(f"| {' | '.join(line)} |" for line in lines), sep="\n", flush=True)


def compare_fusion_with_descriptors(
    data: Path, descriptors: list[str], work: Path, **options: object
) -> None:
    """Each descriptor alone gets the tuned SVM that it has inside the fusion."""
    trials = [(descriptors, "fusion-boost,svm"), *(([name], "svm") for name in descriptors)]
    rows = []
    for features, classifiers in trials:
        result = cellflow.evaluate(
            data, features=features, classifier=classifiers, work=work, **options
        )
        for each in result["classifiers"]:
            scores = [
                f"{each['scores'][name]:.3f} ± {each['spread'][name]:.3f}"
                for name in ("accuracy", "macro_f1")
            ]
            rows.append([", ".join(features), each["name"], *scores])
    title = f"{data}: {result['data']['cells']:,} objects, {result['folds']} folds"
    print_titled_table(title, ["Descriptors", "Classifier", "Accuracy", "Macro F1"], rows)


def downsample_dataset(source: Path, target: Path, suffix: str) -> Path:
    """Write the dataset at twice the pixel size, with images in the format of `suffix`."""
    for directory, method in (("images", cv2.INTER_AREA), ("masks", cv2.INTER_NEAREST_EXACT)):
        (target / directory).mkdir(parents=True)
        for path in (source / directory).iterdir():
            pixels = cv2.imread(str(path), cv2.IMREAD_UNCHANGED)
            half = cv2.resize(pixels, None, fx=0.5, fy=0.5, interpolation=method)
            name = path.stem + (suffix if directory == "images" else ".png")
            quality = [cv2.IMWRITE_JPEG_QUALITY, 90] if name.endswith(".jpg") else []
            cv2.imwrite(str(target / directory / name), half, quality)
    with (source / "points.csv").open() as old, (target / "points.csv").open("w") as new:
        writer = csv.writer(new)
        writer.writerow(["image", "x", "y", "class"])
        for row in csv.DictReader(old):
            x, y = ((float(row[axis]) + 0.5) / 2 - 0.5 for axis in "xy")
            writer.writerow([Path(row["image"]).with_suffix(suffix), x, y, row["class"]])
    return target / "points.csv"


def score_consep_test(consep: Path, scratch: Path) -> None:
    tests = [
        ("0.25 µm/px", 0.25, consep / "test/points.csv"),
        ("0.5 µm/px, PNG", 0.5, downsample_dataset(consep / "test", scratch / "png", ".png")),
        ("0.5 µm/px, JPEG 90", 0.5, downsample_dataset(consep / "test", scratch / "jpeg", ".jpg")),
    ]
    rows = []
    for segmenter in ("masks", "watershed"):
        model = cellflow.train(
            consep / "train/points.csv",
            scratch / "model",
            NUCLEI,
            segmenter=segmenter,
            folds=0,
            **CONSEP,
        )
        for images, mpp, points in tests:
            result = cellflow.evaluate(points, model=model, **CONSEP | {"mpp": mpp})
            [scored] = result["classifiers"]
            numbers = result["data"]["recall"], scored["scores"]["macro_f1"], *scored["f1"].values()
            rows.append([segmenter, images, *(f"{number:.3f}" for number in numbers)])
    header = ["Nuclei", "Images", "Recall of points", "Macro F1", *model.card.classes]
    print_titled_table(
        f"consep/test, {model.card.classifier} trained on consep/train", header, rows
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", type=Path, default=Path("../shared/data"))
    parser.add_argument("--only", choices=["kth_tips", "fusion", "test"])
    parser.add_argument(
        "--textures", default="melmp,lbp,gabor,haralick", help="descriptors for kth_tips"
    )
    arguments = parser.parse_args()
    data, only = arguments.data, arguments.only
    with tempfile.TemporaryDirectory() as directory:
        scratch = Path(directory)
        if only in (None, "kth_tips"):
            compare_fusion_with_descriptors(
                data / "kth_tips",
                arguments.textures.split(","),
                scratch / "kth",
                pipeline="texture",
            )
        if only in (None, "fusion"):
            descriptors, points = read_toml(NUCLEI)["features"], data / "consep/train/points.csv"
            options = CONSEP | {"pipeline": NUCLEI, "segmenter": "masks", "folds": 3}
            compare_fusion_with_descriptors(points, descriptors, scratch / "consep", **options)
        if only in (None, "test"):
            score_consep_test(data / "consep", scratch)


if __name__ == "__main__":
    main()
