import shutil
import sys

import numpy as np
import pandas as pd
import pytest
import tifffile
from click.testing import CliRunner
from export.conftest import NAMES
from support.images import draw_nuclei, write_image

import cellflow
from cellflow import CellflowError, export_run
from cellflow.cli import main
from cellflow.export import anndata_table, geojson
from cellflow.store import commit

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("suffix", ["h5ad", "zarr"])
def test_anndata_matches_cell_table(classified, tmp_path, monkeypatch, suffix):
    anndata = pytest.importorskip("anndata")
    monkeypatch.setattr(anndata_table, "_CHUNK_ROWS", 50)
    for _ in range(2):
        path = export_run(classified.directory.root, "anndata", tmp_path / f"cells.{suffix}")
    table, cells = getattr(anndata, f"read_{suffix}")(path), classified.cells
    assert table.obs_names.is_unique and [p.name for p in tmp_path.iterdir()] == [path.name]
    table = table[[f"{image}:{number}" for image, number in cells[["image", "cell_id"]].values]]
    np.testing.assert_array_equal(table.X, cells[table.var_names])
    np.testing.assert_array_equal(table.obsm["spatial"], cells[["x", "y"]])
    np.testing.assert_array_equal(table.obs["p_low-high"], cells["p_low/high"])
    assert table.obs["class"].dtype == "category" and table.obs.on_border.dtype == bool
    assert list(table.obs["class"]) == list(cells["class"])
    assert list(table.obs["-patient"].isna()) == list(cells.image != "slide.tif")
    assert table.var.unit["nucleus_area_um2"] == "um2"
    assert list(table.var.missing) == list(cells[table.var_names].isna().sum())


@pytest.mark.parametrize("suffix", ["h5ad", "zarr"])
@pytest.mark.parametrize(("centres", "features"), [([], "shape"), ([(30, 30)], ())])
def test_anndata_without_cells_or_features(tmp_path, suffix, centres, features):
    anndata = pytest.importorskip("anndata")
    image = write_image(tmp_path / "a.png", draw_nuclei(60, 60, centres=centres))
    cellflow.run(image, tmp_path / "out", segmenter="watershed", features=features, mpp=0.5)
    path = export_run(tmp_path / "out", "anndata", tmp_path / f"cells.{suffix}")
    table = getattr(anndata, f"read_{suffix}")(path)
    assert table.n_obs == len(centres) and bool(table.n_vars) == bool(features)


def test_anndata_names_its_extra(classified, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "anndata", None)
    with pytest.raises(CellflowError, match=r"anndata.*pip install"):
        export_run(classified.directory.root, "anndata", tmp_path)


def test_special_names_are_escaped_and_contained(classified, tmp_path):
    for kind in ("geojson", "masks", "csv"):
        line = [
            "export",
            str(classified.directory.root),
            "--format",
            kind,
            "--to",
            f"{tmp_path}/to/",
        ]
        line += ["--measurements", "nucleus_area_um2"] * (kind == "csv")
        assert CliRunner().invoke(main, line, catch_exceptions=False).exit_code == 0
    assert [path.name for path in tmp_path.iterdir()] == ["to"]
    for name in (name.replace("..", "_up") for name in NAMES):
        assert (tmp_path / f"to/{name}.geojson").exists()
        assert (tmp_path / f"to/{name}.nuclei.tif").exists()
    table = pd.read_csv(tmp_path / "to/cells.csv")
    assert "'=SUM(1).png" in set(table.image) and "'=1+1" in set(table[".patient"])
    assert [name for name in table if name.startswith("nucleus")] == ["nucleus_area_um2"]


def test_failed_export_keeps_earlier_files(classified, tmp_path, monkeypatch):
    def read_all_files():
        return {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}

    def raise_disk_full(*arguments):
        raise OSError("no space left")

    formats = [("geojson", tmp_path), ("anndata", tmp_path / "a.zarr")]
    for kind, to in formats:
        export_run(classified.directory.root, kind, to)
    before = read_all_files()
    monkeypatch.setattr(geojson, "format_export_suffix", raise_disk_full)
    monkeypatch.setattr(anndata_table, "_write_matrix", raise_disk_full)
    for kind, to in formats:
        with pytest.raises(OSError):
            export_run(classified.directory.root, kind, to)
    assert read_all_files() == before


def test_mismatched_table_and_masks_are_refused(classified, tmp_path):
    copy = shutil.copytree(classified.directory.root, tmp_path / "out")
    directory = cellflow.open_run(copy).directory
    first, second = (directory.get_table_path(p.name) for p in commit.load_partitions(directory))
    shutil.copy(first, second)
    with pytest.raises(CellflowError, match="unfinished"):
        export_run(copy, "geojson", tmp_path / "to")


def test_wide_mask_is_tiled(tmp_path):
    centres = [(20, 30), (20, 2048), (25, 8192), (20, 8280)]
    image = write_image(tmp_path / "a.tif", draw_nuclei(50, 8300, centres=centres), mpp=0.5)
    run = cellflow.run(image, tmp_path / "out", segmenter="watershed", features=())
    export_run(tmp_path / "out", "masks", tmp_path / "to")
    with tifffile.TiffFile(tmp_path / "to/a.tif.nuclei.tif") as tiff:
        assert tiff.pages[0].is_tiled and len(run.cells) == 4
        np.testing.assert_array_equal(tiff.asarray(), run.labels("a.tif").compute())
