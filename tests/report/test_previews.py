"""The previews that a run stores, and when they are made again."""

import json
import os
import shutil

import numpy as np
import pandas as pd
import pytest
import tifffile
from PIL import Image
from support.images import draw_nuclei, write_archive, write_image
from support.reports import (
    REPORT_PIPELINE,
    decode_base64_jpeg,
    read_previews,
    read_report_data,
    train_two_class_model,
)
from support.runs import assert_same_results, read_run_status, run_cli

import cellflow
from cellflow.readers.opening import open_image
from cellflow.runner.prune import prune
from cellflow.store.lock import lock_directory

pytestmark = pytest.mark.slow


@pytest.fixture
def run_copy(cohort, tmp_path):
    """A copy of the run, whose inputs stay where they were."""
    return shutil.copytree(cohort / "out", tmp_path / "out")


def remove_previews(out):
    shutil.rmtree(out / "report_files")
    (out / "report.html").unlink()
    for path in (out / ".cellflow/records").iterdir():
        unit = json.loads(path.read_text())
        for record in unit["images"]:
            del record["review"]
        path.write_text(json.dumps(unit))


def list_most_probable_ids(out, image, column, count):
    cells = cellflow.open_run(out).cells
    cells = cells[cells["image"] == image].sort_values(column, ascending=False, kind="stable")
    return cells["cell_id"].head(count).tolist()


def list_top_cell_ids(out, image):
    return [cell[0] for cell in read_previews(out)[image]["suspects"]]


def test_images_are_ranked_and_show_top_cells(cohort):
    out = cohort / "out"
    ranked = ["field.png", "crop.png", "slide.tif", "glass.png", "broken.tif"]
    assert read_report_data(out / "report.html")["images"] == ranked
    assert list_top_cell_ids(out, "slide.tif") == list_most_probable_ids(
        out, "slide.tif", "p_tumour", 16
    )
    assert list_top_cell_ids(out, "field.png") == list_most_probable_ids(
        out, "field.png", "p_tumour", 8
    )
    assert len(list((out / "report_files").iterdir())) == 2


def test_previews_match_image_pixels(cohort):
    for name, entry in read_previews(cohort / "out").items():
        image = np.array(Image.open(cohort / "in" / name)).astype(float)
        assert entry["views"]
        for top, left, bottom, right, jpeg in entry["views"]:
            assert np.abs(decode_base64_jpeg(jpeg) - image[top:bottom, left:right]).mean() < 5
        if "thumbnail" in entry["look"]:
            thumbnail = decode_base64_jpeg(entry["look"]["thumbnail"])
            expected = np.array(Image.fromarray(image.astype("u1")).resize(thumbnail.shape[1::-1]))
            assert np.corrcoef(thumbnail.ravel(), expected.ravel())[0, 1] > 0.85


def test_previews_are_independent_of_tiles_and_row_groups(cohort, tmp_path, model, monkeypatch):
    monkeypatch.setattr("cellflow.store.checkpoints.ROW_GROUP", 400)
    monkeypatch.setattr("cellflow.report.stored_cells._MAX_CACHED_CELLS", 0)
    cellflow.run(cohort / "in/slide.tif", tmp_path, model=model, tile_size=1100)
    streamed, whole = (read_previews(out)["slide.tif"] for out in (tmp_path, cohort / "out"))
    for key in ("look", "count", "suspects", "examples", "views"):
        assert streamed[key] == whole[key]


def test_unchanged_run_rewrites_neither_previews_nor_page(cohort, run_copy, model):
    cellflow.run(cohort / "in", run_copy, model=model, mpp=0.5)
    paths = [run_copy / "report.html", *(run_copy / "report_files").iterdir()]
    written = [path.stat().st_mtime_ns for path in paths]
    cellflow.run(cohort / "in", run_copy, model=model, mpp=0.5)
    assert written == [path.stat().st_mtime_ns for path in paths]
    (run_copy / "report.html").write_text("spoilt")
    paths[1].unlink()
    cellflow.run(cohort / "in", run_copy, model=model, mpp=0.5)
    assert read_previews(run_copy).keys() == read_previews(cohort / "out").keys()
    assert len(read_report_data(run_copy / "report.html")["images"]) == 5


def test_new_model_selects_new_top_cells(cohort, run_copy, tmp_path):
    other = train_two_class_model(tmp_path / "training", ("small", "normal"))
    assert (
        cellflow.run(cohort / "in", run_copy, model=other, mpp=0.5).status["tiles"]["computed"] == 0
    )
    assert list_top_cell_ids(run_copy, "slide.tif") == list_most_probable_ids(
        run_copy, "slide.tif", "p_small", 16
    )
    for name, entry in read_previews(run_copy).items():
        assert entry["look"] == read_previews(cohort / "out")[name]["look"]
        boxes = [view[:4] for view in entry["views"]]
        assert all(cell[1:] in boxes for cell in entry.get("suspects", ()))


def test_named_classes_stay_flagged(cohort, run_copy, model):
    run_cli("report", run_copy, "--flag", "NORM*", "--workers", 1)
    cellflow.run(cohort / "in", run_copy, model=model, mpp=0.5)
    assert read_report_data(run_copy / "report.html")["images"][0] == "slide.tif"
    assert list_top_cell_ids(run_copy, "field.png") == list_most_probable_ids(
        run_copy, "field.png", "p_normal", 8
    )
    with pytest.raises(cellflow.CellflowError, match="the classes are normal, tumour"):
        cellflow.write_report(run_copy, flag="tumor")


def test_report_command_makes_missing_previews(cohort, run_copy):
    remove_previews(run_copy)
    status = read_run_status(run_copy)
    assert cellflow.write_report(run_copy) == run_copy / "report.html"
    for name, entry in read_previews(run_copy).items():
        assert entry["views"] == read_previews(cohort / "out")[name]["views"]
    assert read_run_status(run_copy) == status
    assert_same_results(run_copy, cohort / "out")


@pytest.mark.parametrize("change", ["gone", "changed"])
def test_changed_or_missing_inputs_are_not_read(tmp_path, model, change):
    images, out = write_archive(tmp_path / "in", crop_count=1), tmp_path / "out"
    cellflow.run(images, out, model=model, mpp=0.5, tile_size=256)
    stored = read_previews(out)
    for path in images.iterdir():
        path.unlink() if change == "gone" else os.utime(path, (1, 1))
    cellflow.write_report(out)
    assert read_previews(out) == stored
    remove_previews(out)
    assert "2 images lack some previews" in run_cli("report", out)
    assert all(entry["count"] and not entry["views"] for entry in read_previews(out).values())


def test_report_of_locked_directory_makes_no_previews(run_copy):
    remove_previews(run_copy)
    with lock_directory(cellflow.open_run(run_copy).directory):
        assert len(read_report_data(cellflow.write_report(run_copy))["images"]) == 5
    assert not (run_copy / "report_files").exists()


@pytest.mark.parametrize(
    "failing_function",
    [
        "cellflow.report.previews.encode_masks",
        "cellflow.report.image_previews.downscale_pixels",
        "cellflow.report.cohort.CohortReport.write",
    ],
)
def test_report_failure_does_not_fail_run(cohort, tmp_path, model, monkeypatch, failing_function):
    monkeypatch.setattr(failing_function, None)
    run = cellflow.run(cohort / "in", tmp_path, model=model, mpp=0.5)
    pd.testing.assert_frame_equal(run.cells, cellflow.open_run(cohort / "out").cells)
    assert run.status["images"]["done"] == 4 and not run.status["error"]
    monkeypatch.undo()
    assert not read_report_data(cellflow.write_report(tmp_path))["previewErrors"]
    assert all(entry["views"] for entry in read_previews(tmp_path).values())


def test_prune_removes_previews_and_names(tmp_path):
    images, out = write_archive(tmp_path / "in", crop_count=3, slide_count=2), tmp_path / "out"
    cellflow.run(images, out, tile_size=256, **REPORT_PIPELINE)
    before = read_previews(out)
    for name in ("crop001.png", "slide1.tif"):
        (images / name).unlink()
    prune(out)
    remaining = ["crop000.png", "crop002.png", "slide0.tif"]
    assert read_previews(out) == {name: before[name] for name in remaining}
    for path in [out / "report.html", *(out / "report_files").iterdir()]:
        assert "crop001" not in path.read_text() and "slide1" not in path.read_text()


def test_images_without_cells_have_previews(tmp_path, model):
    for name, side in (("field.png", 600), ("slide.tif", 1100)):
        write_image(tmp_path / "in" / name, draw_nuclei(side, side, centres=[]))
    cellflow.run(tmp_path / "in", tmp_path / "out", model=model, mpp=0.5, tile_size=1024)
    entries = read_previews(tmp_path / "out").values()
    assert [(len(entry["views"]), entry["count"]) for entry in entries] == [(1, 0), (1, 0)]


def test_dim_channels_are_stretched_and_coloured(tmp_path):
    nuclei = (draw_nuclei(200, 200)[..., 1] < 100) * 700
    stack = np.stack([np.roll(nuclei, 15, axis=1), nuclei]).astype(np.uint16) + 100
    metadata = {"axes": "CYX", "Channel": {"Name": ["FITC", "DAPI"]}}
    tifffile.imwrite(tmp_path / "a.ome.tif", stack, metadata=metadata)
    cellflow.run(tmp_path / "a.ome.tif", tmp_path / "out", "fluorescence", **REPORT_PIPELINE)
    decoded = decode_base64_jpeg(read_previews(tmp_path / "out")["a.ome.tif"]["views"][0][4])
    dapi, fitc = stack[1] > stack[0], stack[0] > stack[1]
    assert decoded[dapi, 2].mean() > 200 > 100 > decoded[fitc, 2].mean()
    assert decoded[fitc, 1].mean() > 200


@pytest.mark.parametrize("side", [400, 1500, 2300])
def test_label_and_macro_images_reach_no_output(tmp_path, side):
    """They are green and yellow, and no part of the specimen has more green than blue."""
    image, head = draw_nuclei(side, side, 60), "Aperio Image Library v12.0.15\n"
    with tifffile.TiffWriter(tmp_path / "a.svs") as svs:
        about = f"{head}{side}x{side}|MPP = 0.5|Patient = Zq Example"
        svs.write(image, tile=(256, 256), description=about, metadata=None)
        svs.write(image[::8, ::8], description=f"{head}thumbnail", metadata=None)
        for kind, name, colour in ((1, "label", (0, 255, 0)), (9, "macro", (255, 255, 0))):
            pixels = np.full((side // 4, side // 4, 3), colour, np.uint8)
            svs.write(pixels, subfiletype=kind, description=f"{head}{name}", metadata=None)
    out = cellflow.run(tmp_path / "a.svs", tmp_path / "out", **REPORT_PIPELINE).directory.root
    for _ in ("from the run", "from the command"):
        [entry] = read_previews(out).values()
        for jpeg in {*(view[4] for view in entry["views"]), entry["look"].get("thumbnail")} - {
            None
        }:
            decoded = decode_base64_jpeg(jpeg).astype(int)
            assert (decoded[..., 1] - decoded[..., 2]).max() < 60
        assert not any(b"Zq Example" in p.read_bytes() for p in out.rglob("*") if p.is_file())
        remove_previews(out)
        cellflow.write_report(out)


def test_thumbnail_matches_real_slide(data, tmp_path):
    path = data / "formats/CMU-1-Small-Region.svs"
    cellflow.run(path, tmp_path, **REPORT_PIPELINE)
    [entry] = read_previews(tmp_path).values()
    thumbnail = decode_base64_jpeg(entry["look"]["thumbnail"])
    with open_image(path) as source:
        expected = Image.fromarray(source.read(0, 0, 2967, 2220)).resize(thumbnail.shape[1::-1])
    assert np.corrcoef(thumbnail.ravel(), np.array(expected).ravel())[0, 1] > 0.97
