import numpy as np
import pandas as pd
import pytest
from scipy.spatial.distance import cdist

from cellflow import CellflowError
from cellflow.aggregate import hotspots
from cellflow.aggregate.hotspots import find_hotspots

KI67 = "nucleus_dab_positive"


def generate_cells(cell_count=1200):
    """A 600 µm square at 0.5 µm per pixel, with more positive and immune cells near (200, 400)."""
    rng = np.random.default_rng(0)
    points = rng.uniform(0, 600, (cell_count, 2))
    probability = 0.1 + 0.7 * np.exp(-np.square(points - (200, 400)).sum(axis=1) / 100**2)
    cells = pd.DataFrame(2 * points, columns=["x", "y"])
    cells[KI67] = (rng.random(cell_count) < probability).astype(np.float32)
    cells["class"] = np.where(rng.random(cell_count) < probability / 2, "immune", "tumour")
    return cells, cdist(points, points)


def test_fixed_count_matches_brute_force_among_tumour_cells():
    cells, distances = generate_cells()
    rows = np.flatnonzero(cells["class"] == "tumour")
    nearest = distances[np.ix_(rows, rows)].argsort(axis=1)[:, :100]
    counts = cells[KI67].to_numpy()[rows][nearest].sum(axis=1)
    result = find_hotspots(cells, mpp=0.5, cell_count=100)
    values = {name.removeprefix(f"hotspot_{KI67}_"): value for name, value in result.image.items()}
    assert (values["cells"], values["count"]) == (100, counts.max())
    assert values["share"] == pytest.approx(counts.max() / 100)
    centre = rows[counts.argmax()]
    assert (values["x"], values["y"]) == (cells.x[centre], cells.y[centre])
    is_inside = distances[centre] <= values["radius_um"] + 1e-9
    assert (result.cells[f"in_hotspot_{KI67}"] == is_inside).all()
    area_um2 = result.outlines[f"hotspot_{KI67}"].area / 4
    assert area_um2 == pytest.approx(np.pi * values["radius_um"] ** 2, rel=0.01)


@pytest.mark.slow
def test_fixed_area_matches_brute_force():
    cells, distances = generate_cells()
    is_inside = (distances <= np.sqrt(0.03e6 / np.pi)).astype(int)
    values = find_hotspots(
        cells, mpp=0.5, targets=["Immune", KI67], among=[], area_mm2=0.03, min_cells=90
    ).image
    expected_count = (is_inside @ (cells["class"] == "immune").to_numpy()).max()
    assert values["hotspot_immune_density_per_mm2"] == pytest.approx(expected_count / 0.03)
    totals = is_inside.sum(axis=1)
    expected_share = (is_inside @ cells[KI67].to_numpy() / totals)[totals >= 90].max()
    assert values[f"hotspot_{KI67}_share"] == pytest.approx(expected_share)


@pytest.mark.parametrize("parameters", [{"cell_count": 200}, {"targets": ["immune"]}])
def test_coarse_to_fine_search_is_close_to_exhaustive(parameters, monkeypatch):
    cells, _ = generate_cells(2000)
    expected = find_hotspots(cells, mpp=0.5, **parameters).image
    monkeypatch.setattr(hotspots, "EXHAUSTIVE_CELL_VISITS", 0)
    actual = find_hotspots(cells, mpp=0.5, **parameters).image
    (name,) = (name for name in expected if name.endswith("_count"))
    assert 0.98 * expected[name] <= actual[name] <= expected[name]


@pytest.mark.parametrize("target", [KI67, "immune"])
def test_density_excludes_area_outside_image(target):
    cells, _ = generate_cells(300)
    cells[["x", "y"]] /= 4  # a 150 µm square, which both default circles contain
    values = find_hotspots(cells, mpp=0.5, targets=[target], among=[]).image
    expected = values[f"hotspot_{target}_count"] / 0.15**2
    assert values[f"hotspot_{target}_density_per_mm2"] == pytest.approx(expected, rel=0.03)


def test_too_few_cells_give_no_hotspot():
    result = find_hotspots(generate_cells(50)[0], mpp=0.5)
    assert set(result.image.values()) == {None}
    assert not result.outlines


def test_default_targets_without_stain_are_classes():
    result = find_hotspots(generate_cells(50)[0].drop(columns=KI67), mpp=0.5)
    assert list(result.outlines) == ["hotspot_immune", "hotspot_tumour"]


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"targets": ["cd3"]}, "targets names 'cd3'"),
        ({"targets": ["x"]}, "values other than 0 and 1"),
        ({"among": ["stroma"]}, "among names 'stroma'"),
    ],
)
def test_invalid_parameter_is_named(parameters, message):
    with pytest.raises(CellflowError, match=message):
        find_hotspots(generate_cells(50)[0], mpp=0.5, **parameters)


def test_circle_of_all_cells_is_centred_among_them():
    cells = pd.DataFrame({"x": np.arange(101.0), "y": 0.0, KI67: np.arange(101) % 2})
    values = find_hotspots(cells, mpp=1.0).image
    assert [values[f"hotspot_{KI67}_{n}"] for n in ("x", "radius_um", "cells")] == [50, 50, 101]
