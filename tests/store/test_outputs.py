import json

import numpy as np
import pandas as pd
import pytest
import tifffile
import zarr
from ome_zarr_models.v05.image_label import ImageLabel
from support.images import draw_nuclei, generate_centres, write_archive, write_image
from support.runs import assert_same_results, train_model

import cellflow
from cellflow import export_run

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def dense_run(tmp_path_factory):
    """More cells than 16 bits can number."""
    directory = tmp_path_factory.mktemp("dense_run")
    at = np.mgrid[12:4800:24, 12:8400:24].reshape(2, -1).T
    path = write_image(directory / "dense.tif", draw_nuclei(4801, 8401, centres=at), mpp=0.5)
    return cellflow.run(path, directory / "out", features="shape")


def test_ids_above_16_bits_are_preserved(dense_run, tmp_path):
    ids = np.arange(1, 70_001)
    np.testing.assert_array_equal(pd.read_parquet(dense_run.directory.cells)["cell_id"], ids)
    labels = dense_run.labels("dense.tif").compute()
    np.testing.assert_array_equal(
        np.bincount(labels.ravel())[1:], dense_run.cells["nucleus_area_px2"]
    )
    rows, columns = dense_run.cells[["y", "x"]].round().to_numpy(int).T
    np.testing.assert_array_equal(labels[rows, columns], ids)
    export_run(dense_run.directory.root, "masks", tmp_path)
    np.testing.assert_array_equal(tifffile.imread(tmp_path / "dense.tif.nuclei.tif"), labels)


def test_label_levels_are_aligned_and_valid_ome_zarr(dense_run):
    [path] = (dense_run.directory.root / "labels").glob("*/nuclei")
    group = zarr.open_group(path, mode="r")
    ImageLabel.from_zarr(group)
    datasets, full = group.attrs["ome"]["multiscales"][0]["datasets"], group["0"][:]
    assert len(datasets) == 3
    for dataset in datasets[1:]:
        scale, shift = (t[t["type"]][0] / 0.5 for t in dataset["coordinateTransformations"])
        expected = full[int(shift) :: int(scale), int(shift) :: int(scale)]
        level = group[dataset["path"]][:]
        np.testing.assert_array_equal(level[: len(expected), : expected.shape[1]], expected)
        assert np.count_nonzero(level) == np.count_nonzero(expected)


def test_finished_slide_has_few_files(dense_run):
    assert len(list(dense_run.directory.root.rglob("*"))) < 90
    assert json.loads((dense_run.directory.root / "run.json").read_text())["format_version"] == 2


@pytest.mark.parametrize("shape", [(1, 1), (50, 50), (2100, 2100)])
def test_image_without_cells_gives_empty_table_with_columns(tmp_path, shape):
    path = write_image(tmp_path / "blank.png", draw_nuclei(*shape, centres=[]))
    run = cellflow.run(path, tmp_path / "out", mpp=0.5)
    assert run.cells.empty
    assert {"image", "cell_id", "x", "y", "nucleus_area_um2"} <= set(run.cells)
    assert run.images[["status", "cells"]].to_numpy().tolist() == [["done", 0]]
    assert not run.labels("blank.png").compute().any()


def test_one_schema_holds_mixed_pixel_sizes(tmp_path):
    image = draw_nuclei(100, 100)
    write_image(tmp_path / "in/a.png", image)
    write_image(tmp_path / "in/b.tif", image.repeat(2, 0).repeat(2, 1), mpp=0.25)
    write_image(tmp_path / "in/_c.png", image[..., 1])
    cells = cellflow.run(tmp_path / "in", tmp_path / "out").cells
    assert cells.groupby("image").size().to_dict() == {"_c.png": 9, "a.png": 9, "b.tif": 9}
    assert cells["nucleus_area_um2"].notna().equals(cells["image"] == "b.tif")
    fine = cells[cells["image"] == "b.tif"].sort_values("x")
    np.testing.assert_allclose(fine["nucleus_area_um2"], fine["nucleus_area_px2"] / 16)
    np.testing.assert_allclose(
        fine["x"], np.sort(generate_centres(100, 100)[:, 1]) * 2 + 0.5, atol=1
    )


def test_manifest_columns_are_stored_as_text(tmp_path):
    for name in ("=SUM(1).png", "b.png"):
        write_image(tmp_path / name, nuclei := draw_nuclei(60, 60))
    manifest = tmp_path / "cohort.csv"
    manifest.write_text("Image;MPP;patient;class\n=SUM(1).png;0,5;007;@x\nb.png;;-3;\n")
    run = cellflow.run(manifest, tmp_path / "out")
    assert run.images["image"].tolist() == ["=SUM(1).png", "b.png"]
    assert run.images["patient"].tolist() == ["007", "-3"]
    assert run.images["mpp"].fillna(0).tolist() == [0.5, 0]
    assert run.cells["manifest_class"].dropna().unique().tolist() == ["@x"]
    exported = pd.read_csv(export_run(tmp_path / "out", "csv", tmp_path / "cells.csv"), dtype=str)
    assert len(exported) == len(run.cells) == 2 * len(cellflow.find_cells(nuclei))
    assert set(exported["image"]) == {"'=SUM(1).png", "b.png"}
    assert set(exported["patient"]) == {"007", "-3"}
    assert "\n'=SUM(1).png," in run.directory.images_csv.read_text()


def test_exported_masks_stay_inside_output_directory(tmp_path):
    write_image(tmp_path / "a.png", draw_nuclei(60, 70))
    (tmp_path / "lists").mkdir()
    (tmp_path / "lists/m.csv").write_text("image\n../a.png\n")
    settings = {"net.expand_px": 3}
    run = cellflow.run(tmp_path / "lists/m.csv", tmp_path / "out", settings=settings)
    export_run(tmp_path / "out", "masks", tmp_path / "masks")
    for layer in ("nuclei", "cells"):
        exported = tifffile.imread(tmp_path / f"masks/_up/a.png.{layer}.tif")
        np.testing.assert_array_equal(exported, run.labels("../a.png", layer).compute())
    with pytest.raises(cellflow.CellflowError, match="own results"):
        export_run(tmp_path / "out", "csv", tmp_path / "out/images.csv")


def test_model_classifies_and_requires_pixel_size(tmp_path):
    model, images = train_model(tmp_path / "a.model"), write_archive(tmp_path / "in", crop_count=2)
    run = cellflow.run(images, tmp_path / "out", model=model, tile_size=256)
    assert run.images["status"].tolist() == ["failed", "failed", "done"]
    assert "--default-mpp" in run.images["error"][0]
    np.testing.assert_allclose(run.cells["p_a"] + run.cells["p_b"], 1, atol=1e-5)
    assert run.cells["class"].eq("a").equals(run.cells["p_a"] >= run.cells["p_b"])
    assert run.images["count_a"][2] == run.cells["class"].eq("a").sum()
    with pytest.raises(cellflow.CellflowError, match="--default-mpp"):
        cellflow.run(images / "crop000.png", tmp_path / "other", model=model)


def test_large_untiled_image_matches_tiled_image(tmp_path):
    image = draw_nuclei(2200, 2300, spacing=90)
    write_image(tmp_path / "tiled/a.tif", image)
    (tmp_path / "strips").mkdir()
    tifffile.imwrite(tmp_path / "strips/a.tif", image, compression="zlib")
    for name in ("tiled", "strips"):
        cellflow.run(tmp_path / name, tmp_path / f"{name}-out", mpp=0.5)
    assert_same_results(tmp_path / "tiled-out", tmp_path / "strips-out")
    assert not list((tmp_path / "strips-out").rglob("*.zarr"))
