"""An export replaces only its own earlier output, and discovery skips what it wrote."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import tifffile
import zarr
from click.testing import CliRunner
from support.images import draw_nuclei, write_image

import cellflow
from cellflow import CellflowError, export_run
from cellflow.cli import main
from cellflow.readers.discovery import list_input
from cellflow.testing import check_stage

FORMATS = ("csv", "masks", "geojson", "anndata")
RUN_OPTIONS = {"segmenter": "watershed", "features": "shape", "mpp": 0.5}
pytestmark = pytest.mark.slow


def read_tree(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


@pytest.mark.parametrize("format_name", FORMATS)
def test_user_data_is_not_overwritten(classified, tmp_path, format_name):
    archive = Path(classified.finished["slide.tif"][1].path).parent
    shutil.copytree(archive, tmp_path / "in")
    shutil.copytree(classified.directory.root, tmp_path / "other", symlinks=True)
    zarr.create_group(tmp_path / "in/image.zarr")
    (tmp_path / "in/link.csv").symlink_to("list.csv")
    (tmp_path / "in/unmounted.svs").symlink_to("absent/a.svs")
    classified.cells.to_csv(tmp_path / "in/edited.csv", index=False)
    before = read_tree(tmp_path)
    for name in (
        *("in/slide.tif", "in/list.csv", "in/link.csv", "in/unmounted.svs", "in/edited.csv"),
        *("in/image.zarr", "in/image.zarr/0/", "in/slide.tif/sub", "other/cells", "other/run.json"),
    ):
        with pytest.raises(CellflowError):
            export_run(classified.directory.root, format_name, f"{tmp_path}/{name}")
    assert read_tree(tmp_path) == before


def test_only_unedited_masks_are_replaced(classified, tmp_path):
    path, labels = tmp_path / "slide.tif.nuclei.tif", np.ones((300, 300), np.uint16)
    tifffile.imwrite(path, labels)
    with pytest.raises(CellflowError, match=r"slide\.tif\.nuclei\.tif exists"):
        export_run(classified.directory.root, "masks", tmp_path)
    assert list(tmp_path.iterdir()) == [path]
    tifffile.imwrite(path, labels, compression="zlib", rowsperstrip=64)  # as version 0.3.0 wrote it
    export_run(classified.directory.root, "masks", tmp_path)
    assert tifffile.imread(path).max() > 1


def test_geojson_edited_in_a_text_editor_is_not_replaced(classified, tmp_path):
    export_run(classified.directory.root, "geojson", tmp_path)
    path = tmp_path / "slide.tif.geojson"
    path.write_bytes(path.read_bytes().replace(b'"name":"low/high"', b'"name":"high/low"', 1))
    with pytest.raises(CellflowError, match="may hold corrections"):
        export_run(classified.directory.root, "geojson", tmp_path)


def test_exports_inside_the_archive_are_not_listed(tmp_path):
    names = ["a.png", "x" * 250 + ".png"]
    for name in names:
        write_image(tmp_path / "in" / name, draw_nuclei(60, 60))
    cellflow.run(tmp_path / "in", tmp_path / "in/results", **RUN_OPTIONS)
    for to in tmp_path / "in", tmp_path / "in/exports":
        for format_name in (*FORMATS, *FORMATS):
            export_run(tmp_path / "in/results", format_name, f"{to}/")
        export_run(tmp_path / "in/results", "anndata", to / "cells.zarr")
        assert len(list(to.glob("*.nuclei.tif"))) == len(list(to.glob("*.geojson"))) == 2
    assert [file.name for file in list_input(tmp_path / "in").files] == names


@pytest.mark.parametrize("format_name", FORMATS)
def test_builtin_exporter_meets_the_contract(format_name):
    assert {result.status for result in check_stage(format_name, kind="exporter")} == {"passed"}


def test_format_option_lists_the_installed_exporters():
    output = CliRunner().invoke(main, ["export", "--help"]).output
    assert "[anndata|csv|geojson|masks]" in output


@pytest.mark.parametrize("command", ["run", "ingest"])
@pytest.mark.parametrize("name", ["a.png", "m.csv", "image.zarr", "image.zarr/sub"])
def test_out_option_refuses_user_data(tmp_path, command, name):
    image = write_image(tmp_path / "a.png", draw_nuclei(60, 60))
    (tmp_path / "m.csv").write_text("image\na.png\n")
    zarr.create_group(tmp_path / "image.zarr")
    before = sorted(tmp_path.rglob("*")), read_tree(tmp_path)
    with pytest.raises(CellflowError):
        getattr(cellflow, command)(image, tmp_path / name)
    assert (sorted(tmp_path.rglob("*")), read_tree(tmp_path)) == before


def test_plots_replace_only_earlier_plots(tmp_path):
    rows = (f"{index},{'ab'[index % 2]}" for index in range(20))
    (table := tmp_path / "table.csv").write_text("\n".join(["area,class", *rows]))
    for _ in range(2):
        paths = cellflow.evaluate(table, classifier="elm", folds=2, plots=tmp_path)["plots"]
    assert paths and not list_input(tmp_path).files
    image = write_image(Path(paths[0]), draw_nuclei(60, 60)).read_bytes()
    with pytest.raises(CellflowError, match="not an earlier plot"):
        cellflow.evaluate(table, classifier="elm", folds=2, plots=tmp_path)
    assert Path(paths[0]).read_bytes() == image
