"""`gating` with estimated thresholds, from pixels to counts."""

import cv2
import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from scipy.spatial import KDTree
from support.reports import read_quality_flags, read_report_data
from support.stains import add_camera_noise, draw_field, write_channels

import cellflow
from cellflow.cli import main
from cellflow.runner.corrections import apply_corrections
from cellflow.store.corrections import Correction, save_edit

pytestmark = pytest.mark.slow
CELL_COUNT = 36
VECTRA = "multiplex/FIHC4__0929309_HP_IM3_2"


def write_marker_field(path, positive_count, photons=2000, autofluorescence=0, count=6):
    labels, signal = draw_field(count)
    is_positive = (labels > 0) & (labels <= positive_count)
    marker = photons * cv2.dilate(is_positive * 1.0, np.ones((7, 7))) + autofluorescence
    planes = {"DAPI": 3000 * signal, "CD3": marker}
    write_channels(path, {name: add_camera_noise(plane) for name, plane in planes.items()})


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A run that names neither channels nor phenotypes."""
    root = tmp_path_factory.mktemp("gating")
    write_marker_field(root / "in/positive.ome.tif", CELL_COUNT)
    write_marker_field(root / "in/negative.ome.tif", 0)
    write_marker_field(root / "in/autofluorescent.ome.tif", 0, autofluorescence=600)
    write_marker_field(root / "in/mixed.ome.tif", 12)
    write_marker_field(root / "in/ambiguous.ome.tif", CELL_COUNT, photons=130)
    write_marker_field(root / "in/few.ome.tif", 4, count=4)
    arguments = ["run", root / "in", "--out", root / "out", "--aggregators", "gating,proximity"]
    result = CliRunner().invoke(main, [*map(str, arguments), "--flag", "cd3+"])
    assert result.exit_code == 0, result.output
    assert "no threshold: ambiguous.ome.tif, few.ome.tif" in result.output
    return cellflow.open_run(root / "out")


@pytest.mark.parametrize(
    ("name", "expected"),
    [("positive", CELL_COUNT), ("negative", 0), ("autofluorescent", 0), ("mixed", 12)],
)
def test_positive_cells_are_counted(run, name, expected):
    row = run.images.set_index("image").loc[f"{name}.ome.tif"]
    assert (row["count_cd3+"], row["count_other"]) == (expected, CELL_COUNT - expected)
    assert "no threshold" not in str(row["qc_flags"])


@pytest.mark.parametrize("image", ["ambiguous.ome.tif", "few.ome.tif"])
def test_image_without_threshold_is_null_and_flagged(run, image):
    row = run.images.set_index("image").loc[image]
    values = row.filter(regex="^(count|density|threshold|fraction|enrichment)_")
    assert len(values) == 10 and values.isna().all()
    cells = run.cells[run.cells["image"] == image]
    assert cells[["class", "cd3_positive", "count_other_within_50um"]].isna().all(axis=None)
    page = run.directory.report
    assert "no threshold" in read_quality_flags(page)[image]
    assert read_report_data(page)["images"][0] == "positive.ome.tif"


def test_later_aggregators_use_corrected_phenotypes(tmp_path):
    write_marker_field(tmp_path / "in/mixed.ome.tif", 12)
    write_marker_field(tmp_path / "in/few.ome.tif", 4, count=4)
    run = cellflow.run(tmp_path / "in", tmp_path / "out", aggregators="gating")
    positive = run.cells[run.cells["class"] == "cd3+"]
    cells = [*positive[:2].itertuples(), next(run.cells.itertuples())]
    names = "other", "new", "other"
    edit = [Correction(c.image, c.x, c.y, name) for c, name in zip(cells, names, strict=True)]
    save_edit(run.directory, edit)
    assert apply_corrections(tmp_path / "out")
    few, mixed = (row for _, row in cellflow.open_run(tmp_path / "out").images.iterrows())
    assert few.filter(regex="^(count|density)_").isna().all()
    for name, count in {"cd3+": 10, "other": 25, "new": 1}.items():
        assert mixed[f"count_{name}"] == count
        density = count / mixed["specimen_area_mm2"]
        assert mixed[f"density_{name}_per_mm2"] == pytest.approx(density, rel=1e-3)


def test_unknown_marker_is_refused_once_channels_are_known(tmp_path):
    write_marker_field(tmp_path / "a.ome.tif", 0)
    options = {"aggregators": "gating", "settings": {"gating.phenotypes": "CD8+"}}
    with pytest.raises(cellflow.CellflowError, match="measured channels are nuclear, cd3, dapi"):
        cellflow.run(tmp_path / "a.ome.tif", tmp_path / "out", **options)


def test_phenotypes_agree_with_inform(data, tmp_path):
    phenotypes = ["Cytotoxic T = Alexa 594+", "Helper T = FITC+", "B = Cy5+"]
    options = {"aggregators": "gating", "settings": {"gating.phenotypes": phenotypes}}
    cells = cellflow.run(data / f"{VECTRA}_component_data.tif", tmp_path, **options).cells
    expected = pd.read_csv(data / f"{VECTRA}_cell_seg_data.txt", sep="\t")
    rows = KDTree(cells[["x", "y"]]).query(expected[["Cell X Position", "Cell Y Position"]])[1]
    is_equal = expected["Phenotype"] == cells["class"].to_numpy()[rows]
    assert is_equal.mean() > 0.85
    assert is_equal.groupby(expected["Phenotype"]).mean().min() > 0.7
