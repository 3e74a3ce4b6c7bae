"""The user's corrections are results."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from scipy.spatial.distance import cdist
from support.images import draw_nuclei, write_image
from support.reports import read_cohort_columns, read_report_data
from support.runs import assert_same_results

import cellflow
from cellflow.cli import main
from cellflow.runner.corrections import apply_corrections
from cellflow.runner.prune import prune
from cellflow.store.corrections import NOT_A_CELL, Correction, list_edits, save_edit, undo_edit
from cellflow.store.lock import lock_directory
from cellflow.store.run_directory import RunDirectory

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("workspace")]

NO_MODEL = {"pipeline": "histology", "segmenter": "watershed", "features": "shape"}
MODEL = {"model": "first.model"}
GATING = {"intensity.channels": "red", "gating.phenotypes": "bright = red+"}
GATING |= {"gating.thresholds": "red=100"}
CLASSES = {
    ("crop001.png", 1): "b",
    ("crop001.png", 2): NOT_A_CELL,
    ("slide0.tif", 1): NOT_A_CELL,
    ("slide0.tif", 2): "new",
    ("slide0.tif", 3): "a",
}


def run(**options):
    return cellflow.run("in", "out", tile_size=128, **{"default_mpp": 0.5} | options)


def save_classes(results, classes):
    cells = results.cells.set_index(["image", "cell_id"])
    corrections = [
        Correction(
            key[0], *cells.loc[key, ["x", "y"]], name, results.finished[key[0]][1].content_digest
        )
        for key, name in classes.items()
    ]
    return save_edit(results.directory, corrections)


def read_corrected_classes():
    results = cellflow.open_run("out")
    assert not any(record.preview_metrics[1] for _, record in results.finished.values())
    cells = results.cells.set_index(["image", "cell_id"])
    return cells.loc[cells["class_source"] == "user", "class"].to_dict()


def assert_counts_match_cells(table, keys):
    cells = cellflow.open_run("out").cells.query("`class` != @NOT_A_CELL")
    table = table.set_index(keys)
    assert table["cells"].to_dict() == cells.groupby(keys).size().to_dict()
    assert table["count_new"].notna().all()
    for (*key, name), count in cells.groupby([*keys, "class"]).size().items():
        assert table[f"count_{name}"][key[0] if len(key) == 1 else tuple(key)] == count


@pytest.mark.parametrize(
    "options", [NO_MODEL, MODEL, MODEL | {"regions": "wide.geojson", "aggregators": "proximity"}]
)
def test_corrections_apply_offline_and_undo_restores_results(options):
    before = run(**options)
    edit_id, status = save_classes(before, CLASSES), before.status
    shutil.copytree("out", "expected")
    shutil.rmtree("in")
    assert apply_corrections("out")
    after = cellflow.open_run("out")
    assert read_corrected_classes() == CLASSES
    assert after.status == status | {"cells": len(before.cells) - 2}
    assert_counts_match_cells(after.images, ["image"])
    if "regions" in options:
        assert_counts_match_cells(after.regions, ["image", "region"])
        assert after.cells["count_a_within_50um"].isna().equals(after.cells["class"] == NOT_A_CELL)
        cells = after.cells.query("image == 'slide0.tif' and `class` != @NOT_A_CELL")
        distances = 0.5 * cdist(cells[["x", "y"]], cells.loc[cells["class"] == "a", ["x", "y"]])
        nearest = np.where(distances > 0, distances, np.inf).min(axis=1)
        assert cells["distance_to_a_um"].tolist() == pytest.approx(nearest, rel=1e-4)
    if "model" in options:
        is_corrected = after.cells["class_source"].notna()
        assert after.cells["predicted_class"][is_corrected].equals(
            before.cells["class"][is_corrected]
        )
        expected = after.images["count_a"] / after.images["specimen_area_mm2"]
        assert after.images["density_a_per_mm2"].tolist() == pytest.approx(expected, rel=1e-3)
    assert undo_edit(after.directory, edit_id) and not undo_edit(after.directory, edit_id)
    assert apply_corrections("out")
    assert_same_results("expected", "out")


def test_added_class_has_aggregator_columns_in_every_image():
    results = run(**MODEL, aggregators="proximity,hotspots", regions="wide.geojson")
    save_classes(results, {("slide0.tif", 1): "new", ("slide0.tif", 2): "new"})
    write_image(Path("in/later.png"), draw_nuclei(90, 120, seed=50))
    results = run()
    for table in results.images, results.regions:
        expected_counts = 2 * (table["image"] == "slide0.tif")
        assert table["count_new"].tolist() == expected_counts.tolist()
        expected = (expected_counts / table["specimen_area_mm2"]).tolist()
        assert table["density_new_per_mm2"].tolist() == pytest.approx(expected, rel=1e-3)
    assert results.images["hotspot_new_count"].max() == 2
    for _, cells in results.cells.groupby("image"):
        distances = 0.5 * cdist(cells[["x", "y"]], cells.loc[cells["class"] == "new", ["x", "y"]])
        expected_counts = ((distances > 0) & (distances <= 50)).sum(axis=1)
        assert cells["count_new_within_50um"].tolist() == expected_counts.tolist()
    assert read_report_data(results.directory.report)["addedClasses"] == ["new"]
    report_counts = read_cohort_columns(results.directory.report)["total:count_new"]
    assert report_counts == results.images.set_index("image")["count_new"].to_dict()
    exported = pd.read_csv(cellflow.export_run("out", "csv", "cells.csv"))
    assert exported["distance_to_new_um"].count() == results.cells["distance_to_new_um"].count() > 0


def test_restored_results_aggregate_corrections_made_while_outdated():
    run(**MODEL)
    Path("in/slide0.tif").rename("slide0.tif")
    save_classes(run(model="second.model"), {("slide0.tif", 1): NOT_A_CELL})
    apply_corrections("out")
    Path("slide0.tif").rename("in/slide0.tif")
    row = run(**MODEL).images.iloc[-1]
    density = row["density_a_per_mm2"] + row["density_b_per_mm2"]
    assert density * row["specimen_area_mm2"] == pytest.approx(row["cells"], rel=1e-3)


@pytest.mark.parametrize(
    "write", [cellflow.write_report, lambda out: cellflow.export_run(out, "csv", "cells.csv")]
)
def test_report_and_export_functions_apply_pending_corrections(write):
    save_classes(run(**NO_MODEL), CLASSES)
    path = write("out")
    assert read_corrected_classes() == CLASSES
    if path.suffix == ".csv":
        assert (pd.read_csv(path)["class_source"] == "user").sum() == len(CLASSES)
    else:
        assert "count_new" in path.read_text()


def test_corrections_override_gating_classes():
    results = run(**NO_MODEL | {"features": "intensity"}, aggregators="gating", settings=GATING)
    save_classes(results, CLASSES)
    apply_corrections("out")
    assert '"flagged":["bright"]' in Path("out/report.html").read_text()
    assert read_corrected_classes() == CLASSES
    assert_counts_match_cells(cellflow.open_run("out").images, ["image"])


def test_corrections_outlast_other_models_and_segmentations():
    save_classes(run(**MODEL), CLASSES)
    assert run(model="second.model").status["tiles"]["computed"] == 0
    assert read_corrected_classes() == CLASSES
    positions = cellflow.open_run("out").cells.query("class_source == 'user'")[["x", "y"]]
    Path("in/crop001.png").unlink()
    moved = run(**NO_MODEL, settings=["pipeline.working_mpp=0.4"]).cells.query(
        "class_source == 'user'"
    )
    assert sorted(moved["class"]) == sorted(CLASSES.values())
    assert sorted(moved["x"]) == pytest.approx(sorted(positions["x"]), abs=1.5)
    prune("out", unreachable_too=True)
    assert len(read_corrected_classes()) == 3


def test_reused_classes_are_the_models_own():
    expected = run(**MODEL).cells["class"]
    edit_id = save_classes(cellflow.open_run("out"), CLASSES)
    results = run(aggregators="proximity")
    run(aggregators="density,proximity")
    undo_edit(results.directory, edit_id)
    assert run().cells["class"].equals(expected)


def test_later_edit_wins_and_empty_class_returns_cell_to_model():
    results = run(**MODEL)
    save_classes(results, CLASSES)
    save_classes(results, {("slide0.tif", 1): "b", ("slide0.tif", 2): ""})
    apply_corrections("out")
    expected = CLASSES | {("slide0.tif", 1): "b"}
    del expected["slide0.tif", 2]
    assert read_corrected_classes() == expected


def test_corrections_follow_moved_file_but_not_replaced_one():
    save_classes(run(**MODEL), CLASSES)
    Path("in/slide0.tif").rename("in/moved.tif")
    write_image(Path("in/crop001.png"), draw_nuclei(90, 120, seed=50))
    run()
    assert [image for image, _ in read_corrected_classes()] == ["moved.tif"] * 3


def test_concurrent_edits_are_saved_while_directory_is_locked():
    results = run(**NO_MODEL)
    edits = [{("slide0.tif", index + 1): "a"} for index in range(8)]
    with lock_directory(results.directory), ThreadPoolExecutor(4) as pool:
        ids = list(pool.map(lambda classes: save_classes(results, classes), edits))
        assert not apply_corrections("out")
    assert list_edits(results.directory) == sorted(ids)
    assert apply_corrections("out")
    assert len(read_corrected_classes()) == 8


@pytest.mark.parametrize("correction", [("a", float("nan"), 0, "x"), ("a", 0, 0, "x\ny")])
def test_invalid_correction_is_refused(correction):
    with pytest.raises(cellflow.CellflowError, match="must be"):
        save_edit(RunDirectory.create("out"), [Correction(*correction)])


@pytest.mark.parametrize("options", [NO_MODEL, MODEL])
def test_exports_include_corrections_that_were_only_saved(options):
    save_classes(run(**options), CLASSES)
    for name, target in (("csv", "cells.csv"), ("geojson", "review"), ("anndata", "cells.zarr")):
        result = CliRunner().invoke(main, ["export", "out", "--format", name, "--to", target])
        assert result.exit_code == 0, result.output
    assert pd.read_csv("cells.csv")["class_source"].count() == len(CLASSES)
    features = json.loads(Path("review/slide0.tif.geojson").read_text())["features"]
    assert features[1]["properties"]["classification"]["name"] == "new"


def test_train_learns_from_corrections_with_images_offline():
    results = run(**NO_MODEL)
    with pytest.raises(cellflow.CellflowError, match="no corrected cells"):
        cellflow.train("out", "own.model")
    cells = results.cells.set_index(["image", "cell_id"])
    is_large = cells["nucleus_area_px2"] > cells["nucleus_area_px2"].median()
    classes = is_large.map({True: "large", False: "small"}).to_dict()
    save_classes(results, classes | {("slide0.tif", 1): NOT_A_CELL})
    Path("in").rename("offline")
    cellflow.train("out", "own.model", classifier="elm", folds=0)
    Path("offline").rename("in")
    results = run(model="own.model")
    assert results.status["tiles"]["computed"] == 0
    assert {"p_large", "p_small"} == {name for name in results.cells if name.startswith("p_")}
    assert (results.cells["predicted_class"] == results.cells["class"]).mean() > 0.8
