"""Fixed training, validation and test splits of the graded Pap data sets."""

from pathlib import Path

import pandas as pd

CRIC_MPP, HERLEV_MPP = 0.4, 0.201
GRADE_BY_CLASS = {
    **dict.fromkeys(
        ["NILM", "normal_superficiel", "normal_intermediate", "normal_columnar"], "NILM"
    ),
    **dict.fromkeys(["ASC-US", "LSIL", "light_dysplastic"], "low-grade"),
    **dict.fromkeys(["ASC-H", "HSIL", "SCC"], "high-grade"),
    **dict.fromkeys(
        ["moderate_dysplastic", "severe_dysplastic", "carcinoma_in_situ"], "high-grade"
    ),
}


def assign_cric_splits(data: Path) -> pd.DataFrame:
    """CRIC's points with a `split` column. Of every ten fields, two are test and one validation."""
    points = pd.read_csv(data / "cric/points.csv")
    position = (points["group"].rank(method="dense") - 1) % 10
    return points.assign(
        split=position.map({0: "test", 5: "test", 3: "validation"}).fillna("train")
    )


def assign_herlev_splits(data: Path) -> pd.DataFrame:
    """Herlev's cells with a `split` column. Every fourth group, from the second, is test."""
    cells = pd.read_csv(data / "herlev/labels.csv", dtype=str)
    position = (cells["group"].rank(method="dense") - 1) % 4
    return cells.assign(split=position.map({1: "test"}).fillna("train"))
