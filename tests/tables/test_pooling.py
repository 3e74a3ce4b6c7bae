import numpy as np
import pandas as pd
import pytest
from scipy import stats

from cellflow import CellflowError
from cellflow.tables.pooling import pool_images

SHARE = "nucleus_dab_positive_share"
IMAGES = pd.DataFrame(
    [
        ("a", "done", "P1", 10, 10, 0, 1.0, 1.0, 10, 1.0),
        ("b", "done", "P1 ", 90, 20, 70, 3.0, 0.1, 30, 0.2),
        ("c", "done", "P1", 0, 0, 0, 1.0, np.nan, 0, np.nan),
        ("d", "failed", "P1", 0, *[np.nan] * 6),
        ("e", "done", "P2", 5, 0, 5, np.nan, 0.0, 0, np.nan),
        ("f", "done", None, 7, np.nan, np.nan, 1.0, np.nan, np.nan, np.nan),
    ],
    columns=[
        *("image", "status", "Patient", "cells", "count_x", "count_y", "specimen_area_mm2"),
        *(SHARE, "tumour_cells", f"tumour_cells_{SHARE}"),
    ],
)


def test_pooled_values_come_from_summed_counts():
    row = pool_images(IMAGES, "patient").set_index("Patient").loc["P1"]
    assert (row["images"], row["failed_images"], row["cells"], row["count_x"]) == (3, 1, 100, 30)
    assert (row["fraction_x"], row["density_x_per_mm2"]) == (0.3, 6)
    assert row[SHARE] == pytest.approx(0.19)
    for name, count, total in ("fraction_x", 30, 100), (f"tumour_cells_{SHARE}", 16, 40):
        expected = stats.binomtest(count, total).proportion_ci(method="wilson")
        assert (row[f"{name}_low"], row[f"{name}_high"]) == pytest.approx(expected)
    assert stats.poisson.sf(29, 5 * row["density_x_per_mm2_low"]) == pytest.approx(0.025)
    assert stats.poisson.cdf(30, 5 * row["density_x_per_mm2_high"]) == pytest.approx(0.025)


def test_missing_values_give_nulls():
    pooled = pool_images(IMAGES, "Patient").set_index("Patient")
    assert list(pooled.index) == ["", "P1", "P2"]
    assert pooled.loc["P2", ["fraction_x", "fraction_x_low"]].tolist() == [0, 0]
    assert pd.isna(pooled.loc["P2", "density_y_per_mm2"])
    assert pooled.loc["", ["count_x", "fraction_x", SHARE]].isna().all()


def test_run_without_classes_is_pooled():
    pooled = pool_images(IMAGES[["status", "Patient", "cells"]], "Patient")
    assert pooled["cells"].tolist() == [7, 100, 5]


def test_unknown_column_is_named():
    with pytest.raises(CellflowError, match=r"no column 'slide'.*Patient"):
        pool_images(IMAGES, "slide")


def test_group_names_that_differ_in_case_are_one_group():
    images = pd.DataFrame({"Patient ID": ["P001", "p001", "P001"], "cells": [1, 2, 4]})
    pooled = pool_images(images.assign(status="done"), "patient_id")
    assert pooled[["Patient ID", "cells"]].to_numpy().tolist() == [["P001", 7]]
