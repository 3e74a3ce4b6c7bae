import numpy as np
import pandas as pd
import pytest

from cellflow import CellflowError
from cellflow.aggregate.gating import Gating, assign_phenotypes
from cellflow.aggregate.marker_threshold import estimate_threshold
from cellflow.stages import Background

THRESHOLDS = {"CD3": 5, "CD8": 5, "PD-L1": 5}


def build_cells():
    means = {
        "dapi": [9, 9, 9, 9, 9],
        "cd3": [9, 9, 1, 1, np.nan],
        "cd8": [5, 1, 9, 1, 1],
        "pd_l1": [1, 1, 9, 1, 1],
    }
    columns = {f"cell_{k}_{name}": v for k, v in means.items() for name in ("mean", "median")}
    return pd.DataFrame({"x": 0, "y": 0, "cell_cd3_edge_mean": 0} | columns)


@pytest.mark.parametrize("helper", ["CD3+ CD8-", "cd3+cd8-", "CD8-CD3+", "CD3+ CD8\N{MINUS SIGN}"])
def test_first_matching_phenotype_is_class(helper):
    phenotypes = ["CD3+ CD8+", f"helper = {helper}", "CD3+", "PD-L1+"]
    result = assign_phenotypes(build_cells(), phenotypes=phenotypes, thresholds=THRESHOLDS)
    assert result.cells["class"][:4].tolist() == ["CD3+ CD8+", "helper", "PD-L1+", "other"]
    assert result.cells["class"].isna()[4]
    np.testing.assert_array_equal(result.cells["cd3_positive"], [1, 1, 0, 0, np.nan])
    assert (result.image["count_helper"], result.image["count_CD3+"]) == (1, 0)
    assert result.image["threshold_pd_l1"] == 5


def test_default_phenotypes_are_marker_combinations():
    result = assign_phenotypes(build_cells(), thresholds="CD3=5, CD8=5, PD-L1=5")
    assert result.cells["class"][:4].tolist() == ["cd3+ cd8+", "cd3+", "cd8+ pd_l1+", "other"]


def test_existing_classes_are_preserved():
    cells = build_cells().assign(**{"class": "tumour"})
    result = assign_phenotypes(cells, phenotypes=["CD3+"], thresholds={"CD3": 5})
    assert list(result.cells) == ["phenotype", "cd3_positive"]
    assert result.image["phenotype_count_CD3+"] == 2


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"phenotypes": ["CD3+ CD4+"]}, "marker 'CD4'; the measured channels are dapi, cd3"),
        ({"phenotypes": ["CD3+ CD8"]}, "end each marker with"),
        ({"phenotypes": ["other = CD3+"]}, "unique names"),
        ({"thresholds": {"CD4": 1}}, "thresholds names the marker 'CD4'"),
        ({"region": "nucleus"}, "intensities in the region 'nucleus'"),
    ],
)
def test_invalid_parameter_is_named(parameters, message):
    with pytest.raises(CellflowError, match=message):
        assign_phenotypes(build_cells(), **parameters)


@pytest.mark.parametrize("scale", [1e-3, 1, 500])
@pytest.mark.parametrize("positive_fraction", [0, 0.01, 0.3, 0.9, 0.98, 1])
def test_automatic_threshold_separates_populations(positive_fraction, scale):
    rng = np.random.default_rng(0)
    is_positive = rng.random(3000) < positive_fraction
    values = scale * rng.lognormal(np.where(is_positive, 2.5, 0), 0.4)
    threshold = estimate_threshold(values, Background(0.7 * scale, 0.2 * scale))
    assert ((values >= threshold) != is_positive).mean() < 0.004


@pytest.mark.parametrize("background", [None, Background(0.4, 0.1), Background(0.8, 0.001)])
def test_single_population_without_clear_contrast_has_no_threshold(background):
    values = np.random.default_rng(0).lognormal(0, 0.2, 300)
    assert np.isnan(estimate_threshold(values, background))


def test_two_populations_need_no_background():
    values = np.random.default_rng(0).lognormal(np.repeat([0, 2.5], 100), 0.2)
    assert (values >= estimate_threshold(values)).tolist() == [False] * 100 + [True] * 100


def test_weakly_and_strongly_stained_cells_are_all_positive():
    values = np.random.default_rng(0).lognormal(np.repeat([4, 5], [270, 30]), 0.15)
    assert (values >= estimate_threshold(values, Background(1, 1))).all()


def test_null_marker_does_not_select_a_later_phenotype():
    cells = build_cells().assign(cell_cd8_mean=9)
    result = assign_phenotypes(cells, phenotypes=["CD3+", "CD8+"], thresholds=THRESHOLDS)
    assert result.cells["class"].isna().tolist() == [False] * 4 + [True]


def test_missing_channel_gives_null_counts():
    cells = build_cells().assign(cell_cd3_mean=np.nan)
    result = assign_phenotypes(cells, phenotypes=["CD3+"], thresholds={"CD3": 5})
    assert result.image == dict.fromkeys(["count_CD3+", "count_other", "threshold_cd3"])


def test_automatic_threshold_on_degenerate_values():
    assert np.isnan(estimate_threshold(np.ones(5)))
    assert estimate_threshold(np.zeros(50)) > 0
    assert 0 < estimate_threshold(np.r_[np.zeros(90), np.linspace(20, 30, 10)]) < 20


@pytest.mark.parametrize("dim_values", [np.zeros(30), np.linspace(0.3, 0.7, 40)])
def test_dim_minority_does_not_make_background_positive(dim_values):
    values = np.r_[dim_values, np.random.default_rng(0).lognormal(0, 0.2, 300)]
    assert (values < estimate_threshold(values, Background(0.6, 0.2))).mean() > 0.99


def test_typed_thresholds_accept_semicolons_and_reject_decimal_commas():
    assert Gating(thresholds="CD3=12.5; CD8=4,").thresholds == {"CD3": 12.5, "CD8": 4}
    with pytest.raises(ValueError, match="expected MARKER=NUMBER pairs"):
        Gating(thresholds="CD3=12,5")
