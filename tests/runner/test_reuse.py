"""Finished work is never repeated, and what has changed always is."""

import shutil

import pandas as pd
import pytest
from support.images import draw_nuclei, write_archive, write_image
from support.runs import assert_same_results, read_lines, read_run_summary, run_cli, train_model

import cellflow
from cellflow.pipeline.model import Model

pytestmark = pytest.mark.slow


@pytest.fixture
def images(tmp_path):
    return write_archive(tmp_path / "in")


def run(images, out, **options):
    return cellflow.run(images, out, **{"tile_size": 256, "mpp": 0.5} | options)


def count_computed_tiles(*arguments, **options):
    return run(*arguments, **options).status["tiles"]["computed"]


def test_unchanged_rerun_computes_no_tile(images, tmp_path):
    out = tmp_path / "out"
    assert run(images, out).status["tiles"] == {"total": 14, "computed": 14, "reused": 0}
    written = {path: path.stat().st_mtime_ns for path in (out / "cells").iterdir()}
    again = run(images.rename(tmp_path / "mounted"), out, tile_size=100)
    assert again.status["tiles"] == {"total": 14, "computed": 0, "reused": 14}
    assert written == {path: path.stat().st_mtime_ns for path in (out / "cells").iterdir()}


def test_only_new_and_changed_images_are_segmented(images, tmp_path):
    out = tmp_path / "out"
    run(images, out)
    write_image(images / "crop002.png", draw_nuclei(70, 70, seed=9))
    write_image(images / "deeper/added.png", draw_nuclei(70, 70))
    assert count_computed_tiles(images, out) == 2
    assert read_run_summary(out)["new"] == ["crop002.png", "deeper/added.png"]
    run(images, tmp_path / "fresh")
    assert_same_results(out, tmp_path / "fresh")


def test_image_changes_between_batch_and_tiled(images, tmp_path):
    out = tmp_path / "out"
    run(images, out)
    write_image(images / "crop001.png", draw_nuclei(400, 400))
    write_image(images / "slide0.tif", draw_nuclei(80, 80), mpp=0.5)
    assert count_computed_tiles(images, out) == 5
    run(images, tmp_path / "fresh")
    assert_same_results(out, tmp_path / "fresh")


@pytest.mark.parametrize("change", [{"mpp": 0.48}, {"settings": ["net.expand_um=1"]}])
def test_changed_parameter_recomputes_tiles(images, tmp_path, change):
    run(images, tmp_path / "out")
    assert count_computed_tiles(images, tmp_path / "out", **change) == 14
    run(images, tmp_path / "fresh", **change)
    assert_same_results(tmp_path / "out", tmp_path / "fresh")


def test_new_extractor_reuses_segmentation(images, tmp_path):
    run(images, tmp_path / "out", features="shape")
    assert (
        count_computed_tiles(images, tmp_path / "out", features="intensity,shape", tile_size=300)
        == 0
    )
    run(images, tmp_path / "fresh", features="intensity,shape")
    assert_same_results(tmp_path / "out", tmp_path / "fresh")


def test_new_model_reuses_segmentation_and_features(images, tmp_path, monkeypatch):
    first, second = (train_model(tmp_path / f"{seed}.model", seed=seed) for seed in (1, 2))
    before = run(images, tmp_path / "out", model=first).cells
    fresh = run(images, tmp_path / "fresh", model=second).cells
    monkeypatch.setattr("cellflow.processing.resampled_image.ResampledImage.read_source", None)
    after = run(images, tmp_path / "out", model=second).cells
    pd.testing.assert_frame_equal(after, fresh, atol=1e-5)
    assert not after["p_a"].equals(before["p_a"])


def test_raised_stage_version_recomputes_only_that_stage(images, tmp_path):
    calls = tmp_path / "calls"
    command = ("run", images, "--out", tmp_path / "out", "--segmenter", "blobs", "--tile-size", 256)
    run_cli(*command, "--features", "counted")
    run_cli(*command, "--features", "counted", PROBE_VERSION=2, PROBE_CALLS=calls)
    assert set(read_lines(calls)) == {"measure"}
    results = cellflow.open_run(tmp_path / "out")
    means = results.cells.groupby("image")["counted_px2"].mean()
    assert results.images["mean_counted_px2"].tolist() == pytest.approx(means.tolist())


def test_extractor_failure_preserves_masks(images, tmp_path):
    out = tmp_path / "out"
    count = len(run(images, out).cells)
    command = ("run", images, "--out", out, "--mpp", 0.5, "--features", "counted")
    assert "counted: RuntimeError: no licence" in run_cli(
        *command, exit_code=1, PROBE_FAULT="measure"
    )
    assert cellflow.open_run(out).cells.empty
    again = run(images, out, pipeline="histology")
    assert (again.status["tiles"]["computed"], len(again.cells)) == (0, count)


@pytest.mark.parametrize(
    ("deleted", "tiles"), [("cells", 0), ("labels", 0), (".cellflow/masks", 14)]
)
def test_deleted_result_files_are_rebuilt(images, tmp_path, deleted, tiles):
    run(images, tmp_path / "out")
    shutil.copytree(tmp_path / "out", tmp_path / "copy")
    shutil.rmtree(tmp_path / "out" / deleted)
    assert count_computed_tiles(images, tmp_path / "out") == tiles
    assert_same_results(tmp_path / "out", tmp_path / "copy")


def test_deleted_labels_of_unlisted_images_are_rebuilt(images, tmp_path):
    before = run(images, tmp_path / "out").cells
    shutil.rmtree(tmp_path / "out/labels")
    after = run(images / "crop000.png", tmp_path / "out")
    assert after.cells.equals(before)
    assert after.labels("slide0.tif").max().compute() > 0


def test_deleted_record_causes_no_duplicate_cells(images, tmp_path):
    run(images, tmp_path / "out")
    next((tmp_path / "out/.cellflow/records").glob("crop*")).unlink()
    write_image(images / "crop999.png", draw_nuclei(60, 60))
    assert not run(images, tmp_path / "out").cells.duplicated(["image", "cell_id"]).any()


def test_batch_falls_back_to_classifying_each_image(images, tmp_path, monkeypatch):
    model, predict = train_model(tmp_path / "a.model"), Model.predict

    def predict_small_batches_only(self, features):
        if len(features) > 10:
            raise MemoryError
        return predict(self, features)

    monkeypatch.setattr(Model, "predict", predict_small_batches_only)
    results = run(sorted(images.glob("*.png")), tmp_path / "out", model=model)
    assert len(results.cells) == results.cells["class"].count() == 30


def test_changed_manifest_value_computes_no_tile(images, tmp_path):
    manifest = images / "cohort.csv"
    for site in ("north", "south"):
        manifest.write_text(f"image,site\ncrop000.png,{site}\nslide0.tif,{site}\n")
        results = run(manifest, tmp_path / "out")
        assert set(results.cells["site"]) == {site}
    assert results.status["tiles"]["computed"] == 0


def test_user_files_in_run_directory_are_preserved(images, tmp_path):
    out = tmp_path / "out"
    (out / "labels").mkdir(parents=True)
    with pytest.raises(cellflow.CellflowError, match="did not write"):
        run(images, out)
    (out / "labels").rmdir()
    run(images, out)
    user_files = [out / "notes.txt", out / "cells/_mine.parquet", out / "labels/notes.txt"]
    for path in user_files:
        path.write_text("mine")
    run(images, out, features="shape", settings=["net.expand_um=1"])
    assert [path.read_text() for path in user_files] == ["mine"] * 3
