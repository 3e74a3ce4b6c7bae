"""Cross-validated scores of slide classifiers, on CRIC fields with or without a high-grade cell.

python benchmarks/slide_classifier.py [DATA] [--work DIRECTORY]

The `histology` pipeline's network and embedding were not trained on any Pap smear.
"""

import argparse
import tempfile
from pathlib import Path

import pandas as pd
from commands import print_table

import cellflow

HIGH_GRADE_CLASSES = ["ASC-H", "HSIL", "SCC"]
CRIC_MPP = 0.4


def write_diagnoses(cric: Path, path: Path) -> Path:
    """Reduce the cell labels to one diagnosis per field."""
    points = pd.read_csv(cric / "points.csv")
    points["is_positive"] = points["class"].isin(HIGH_GRADE_CLASSES)
    fields = points.groupby(["image", "group"], as_index=False)["is_positive"].any()
    fields["diagnosis"] = fields.pop("is_positive").map({True: "high-grade", False: "negative"})
    fields["image"] = [cric.absolute() / name for name in fields["image"]]
    fields.to_csv(path, index=False)
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", type=Path, default=Path("../shared/data"))
    parser.add_argument("--work", type=Path, help="a directory that caches the features")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        table = write_diagnoses(args.data / "cric", Path(scratch, "diagnoses.csv"))
        options = {"classifier": "kernel-fusion,logistic", "mpp": CRIC_MPP, "work": args.work}
        result = cellflow.evaluate(table, "histology", **options)
    keys = "auc", "sensitivity", "specificity"
    rows = [
        [each["name"], *(f"{each['two_class'][key]:.3f}" for key in keys)]
        for each in result["classifiers"]
    ]
    print_table(["Classifier", "AUC", "Sensitivity", "Specificity"], rows)


if __name__ == "__main__":
    main()
