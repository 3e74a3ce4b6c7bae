from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import shapely
from hypothesis import given, settings
from hypothesis import strategies as st

from cellflow import CellflowError
from cellflow.aggregate.chain import AggregatorChain
from cellflow.aggregate.compartments import (
    COMPARTMENTS,
    Compartments,
    compute_compartments,
    trace_mask,
)
from cellflow.stages import CellSchema, CellTable, RegionCells
from cellflow.testing.aggregators import generate_cell_table


def generate_tumour_disc(mpp):
    """A 1 mm square with a tumour of radius 250 µm, whose cells are all DAB positive."""
    rng = np.random.default_rng(0)
    points = rng.uniform(0, 1000, (8000, 2))
    radii = np.linalg.norm(points - 500, axis=1)
    is_tumour = (radii < 250) & (rng.random(8000) < 0.95)
    cells = pd.DataFrame(points / mpp, columns=["x", "y"])
    cells["class"] = np.where(is_tumour, "Tumor", "lymphocyte")
    cells["nucleus_dab_positive"] = is_tumour.astype(np.float32)
    return cells, radii


@pytest.mark.parametrize("mpp", [0.25, 1.0])
def test_disc_has_expected_compartments(mpp):
    cells, radii = generate_tumour_disc(mpp)
    result = compute_compartments(cells, mpp=mpp)
    labels, values = result.cells["compartment"], result.image
    assert (labels[radii < 225] == "tumour").all()
    assert (labels[(radii > 265) & (radii < 280)] == "margin").all()
    assert (labels[radii > 315] == "stroma").all()
    assert values["tumour_area_mm2"] == pytest.approx(np.pi * 0.25**2, rel=0.05)
    assert values["margin_area_mm2"] == pytest.approx(np.pi * (0.3**2 - 0.25**2), rel=0.1)
    assert sum(values[f"{name}_area_mm2"] for name in COMPARTMENTS) == pytest.approx(1, rel=0.01)
    assert values["stroma_density_lymphocyte_per_mm2"] == pytest.approx(8000, rel=0.05)
    assert values["tumour_cells_nucleus_dab_positive_share"] == 1
    for name in COMPARTMENTS:
        members = cells[labels == name]
        assert values[f"{name}_count_Tumor"] == (members["class"] == "Tumor").sum()
        expected = members["nucleus_dab_positive"].mean()
        assert values[f"{name}_nucleus_dab_positive_share"] == pytest.approx(expected)
        assert shapely.intersects_xy(result.outlines[name], members.x + 0.5, members.y + 0.5).all()


def test_isolated_tumour_cell_is_in_stroma():
    cells = pd.DataFrame({"x": [200, 900], "y": 300, "class": ["tumour", "other"]})
    result = compute_compartments(cells, mpp=1.0)
    assert list(result.outlines) == ["stroma"]
    assert result.image["tumour_area_mm2"] == 0
    assert result.image["tumour_density_other_per_mm2"] is None


def test_areas_are_limited_to_tissue_mask_and_regions():
    table = generate_cell_table()

    def get_total_area(**changes):
        chain = AggregatorChain({"compartments": Compartments()}, table.schema)
        values = chain.run(replace(table, **changes)).image
        return sum(values[f"{name}_area_mm2"] for name in COMPARTMENTS)

    image_area = table.height * table.width * 0.25e-6
    wide = {"width": 3 * table.width, "mask_downsample": table.width}
    assert get_total_area(**wide, tissue_mask=np.array([[True, True, False]])) == pytest.approx(
        2 * image_area, rel=0.02
    )
    region = RegionCells(np.arange(0), 0.0, shapely.box(0, 0, 100, 400))
    assert get_total_area(regions={"a": region}) == pytest.approx(0.01)


@pytest.mark.parametrize("area_mm2", [0.02, 0.6, 1.0])
@pytest.mark.parametrize("region_width", [None, 1000])
def test_areas_without_tissue_mask_add_up_to_tissue_area(area_mm2, region_width):
    schema = CellSchema(categories={"class": ("tumour",)})
    columns = {"x": np.array([200.0, 900]), "y": np.array([300.0, 300]), "class": np.zeros(2, int)}
    table = CellTable(schema, columns, 1.0, 1000, 1995, area_mm2 * 1e6)
    if region_width:
        region = RegionCells(np.arange(2), area_mm2 * 1e6, shapely.box(0, 0, region_width, 1000))
        table = replace(table, regions={"a": region})
    values = AggregatorChain({"compartments": Compartments()}, schema).run(table).image
    assert values["stroma_area_mm2"] == pytest.approx(area_mm2, rel=0.01)


@settings(max_examples=30, deadline=None, derandomize=True)
@given(st.integers(1, 20), st.integers(1, 20), st.floats(0, 1))
def test_traced_polygons_equal_union_of_pixels(height, width, fraction):
    mask = np.random.default_rng(height * width).random((height, width)) < fraction
    y, x = np.nonzero(mask)
    geometry = trace_mask(mask, 2.0)
    assert geometry.is_valid
    expected = shapely.union_all(shapely.box(2 * x, 2 * y, 2 * x + 2, 2 * y + 2))
    assert geometry.symmetric_difference(expected).area == 0


@pytest.mark.parametrize(
    ("parameters", "message"),
    [({}, "compartments.tumour=CLASS"), ({"tumour": ["cancer"]}, "tumour names 'cancer'")],
)
def test_unknown_tumour_class_is_rejected(parameters, message):
    cells = pd.DataFrame({"x": [0, 1], "y": 0, "class": ["non-tumour", "tumour macrophage"]})
    with pytest.raises(CellflowError, match=message):
        compute_compartments(cells, mpp=1.0, **parameters)
