import json
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import shapely
from shapely import box
from support.images import draw_nuclei, write_archive, write_image
from support.reports import draw_two_class_field, read_report_data, train_two_class_model
from support.runs import assert_same_results, read_run_status, read_run_summary, run_cli, wait_until

import cellflow
from cellflow.processing.roi import RoiSet
from cellflow.readers.regions import read_regions
from cellflow.runner.estimate import estimate_run

pytestmark = pytest.mark.slow

OPTIONS = {"segmenter": "watershed", "tile_size": 256}
FAST = OPTIONS | {"features": "shape"}
RING = box(200, 180, 560, 520) - box(300, 300, 400, 400)
SLIDE = {"tumour": RING, "=edge": shapely.Polygon([(-50, -50), (330, 100), (220, 290)])}
CROP = {"007": box(0, 0, 60, 500)}


def write_rois(path, shapes):
    features = [
        {
            "type": "Feature",
            "geometry": shapely.geometry.mapping(shape),
            "properties": {"objectType": "annotation", "name": name},
        }
        for name, shape in shapes.items()
    ]
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps({"type": "FeatureCollection", "features": features}))
    return path


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_archive(tmp_path / "in", crop_count=2, slide_size=1100)
    write_rois(tmp_path / "drawn/slide0.geojson", SLIDE)
    for index in range(2):
        write_rois(tmp_path / f"drawn/crop00{index}.geojson", CROP)
    return tmp_path


def contains_cells(shape, cells):
    return shapely.contains_xy(shape, cells.x + 0.500001, cells.y + 0.500001)


def test_region_names_have_one_spelling_across_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def add_image(stem, name):
        write_image(tmp_path / f"in/{stem}.png", draw_nuclei(90, 120))
        write_rois(tmp_path / f"drawn/{stem}.geojson", {name: CROP["007"]})

    for stem, name in {"b": "Tumour core 1", "c": "TUMOUR  CORE1 ", "d": "Tumour core 2"}.items():
        add_image(stem, name)
    cellflow.run("in", "out", regions="drawn", **FAST)
    add_image("a", "tumourcore 1")
    run = cellflow.run("in", "out")
    expected = ["Tumour core 1"] * 3 + ["Tumour core 2"]
    assert run.regions["region"].tolist() == expected
    assert run.cells.groupby("image")["region"].first().tolist() == expected
    assert run.status["new"] == 1


def test_cells_in_rois_match_unrestricted_run(workspace):
    whole = cellflow.run("in", "whole", **OPTIONS)
    run = cellflow.run("in", "out", regions="drawn", **OPTIONS)
    assert run.status["tiles"]["computed"] < whole.status["tiles"]["computed"] / 2
    assert "region" not in whole.cells and not (workspace / "whole/regions.csv").exists()
    for image, cells in whole.cells.groupby("image"):
        shapes = SLIDE if image == "slide0.tif" else CROP
        expected = cells[contains_cells(shapely.union_all([*shapes.values()]), cells)].reset_index(
            drop=True
        )
        actual = run.cells[run.cells.image == image].reset_index(drop=True)
        assert 0 < len(actual) < len(cells) and run.labels(image).max().compute() == len(actual)
        pd.testing.assert_frame_equal(
            actual.drop(columns=["region", "cell_id"]), expected.drop(columns="cell_id")
        )
        rows = run.regions[run.regions.image == image].set_index("region")
        assert rows.cells.to_dict() == {
            name: contains_cells(s, cells).sum() for name, s in shapes.items()
        }
    slide = run.cells[run.cells.image == "slide0.tif"]
    assert (contains_cells(RING, slide) & contains_cells(SLIDE["=edge"], slide)).any()
    assert (
        slide.region == np.where(contains_cells(SLIDE["=edge"], slide), "=edge", "tumour")
    ).all()
    assert "slide0.tif,'=edge," in (workspace / "out/regions.csv").read_text()
    areas = run.regions.set_index("region")
    assert list(areas.area_px2["007"]) == [60 * 90] * 2
    assert areas.area_mm2["tumour"] == pytest.approx(RING.area / 4e6)
    table = pd.read_csv(cellflow.export_run("out", "csv", "cells.csv"), dtype=str)
    assert set(table.region) == {"007", "'=edge", "tumour"}


@pytest.mark.parametrize(("side", "mpp"), [(400, 0.25), (2200, 0.5)])
def test_specimen_area_is_limited_to_rois(tmp_path, side, mpp):
    image, half = draw_nuclei(side, side, centres=[]), side // 2
    image[:, :half] = 220, 160, 200
    shapes = {"across": box(half - 100, 0, half + 100, 300), "glass": box(half + 50, 0, side, 50)}
    shapes["within"] = box(half - 80, 10, half - 78, 12)
    slide, file = (
        write_image(tmp_path / "a.tif", image, mpp),
        write_rois(tmp_path / "a.json", shapes),
    )
    run = cellflow.run(slide, tmp_path / "out", regions=file, **FAST)
    assert list(run.regions.specimen_area_px2) == pytest.approx([30000, 0, 4], rel=0.2)
    assert run.images.specimen_area_px2[0] == pytest.approx(30000, rel=0.2)


def test_only_images_with_changed_rois_are_recomputed(workspace):
    def run_and_count(**options):
        cellflow.run("in", "out", **FAST | options)
        return read_run_summary(workspace / "out")["new"], read_run_status(workspace / "out")[
            "tiles"
        ]["computed"]

    run_and_count(regions="drawn")
    (workspace / "drawn").rename(workspace / "moved")
    write_rois(workspace / "moved/slide0.geojson", dict(reversed(SLIDE.items())))
    assert run_and_count(regions="moved") == ([], 0)
    write_rois(workspace / "moved/crop001.geojson", {"all": box(0, 0, 999, 999)})
    assert run_and_count(regions="moved") == (["crop001.png"], 1)
    write_rois(workspace / "moved/slide0.geojson", {"far": box(880, 880, 930, 930)})
    assert run_and_count(regions="moved")[0] == ["slide0.tif"]
    assert run_and_count(regions="moved", features="shape,intensity")[1] == 0
    fresh = cellflow.run("in", "fresh", regions="moved", **FAST | {"features": "shape,intensity"})
    assert_same_results("out", "fresh")
    pd.testing.assert_frame_equal(cellflow.open_run("out").regions, fresh.regions)

    run_and_count(reset_config=True)
    cellflow.run("in", "whole", **FAST)
    assert_same_results("out", "whole")
    assert not (workspace / "out/regions.csv").exists()


def test_image_without_valid_rois_fails_until_fixed(workspace):
    first = cellflow.run("in", "out", regions="drawn", **FAST).cells
    shutil.copytree("drawn", "good")
    (workspace / "drawn/slide0.geojson").unlink()
    (workspace / "drawn/crop000.geojson").write_text("{")
    for out in ("out", "out", "fresh"):
        run = cellflow.run("in", out, regions="drawn", **FAST)
        assert list(run.images.status) == ["failed", "done", "failed"]
        assert "crop000.geojson" in run.images.error[0] and "no file" in run.images.error[2]
        assert run.status["state"] == "failed" and list(run.regions.image) == ["crop001.png"]
    for out, reused in (("out", True), ("fresh", False)):
        run = cellflow.run("in", out, regions="good", **FAST)
        assert run.cells.equals(first) and (run.status["tiles"]["computed"] == 0) == reused
    for path in ("drawn/crop000.geojson", "nowhere"):
        with pytest.raises(cellflow.CellflowError, match=path.split("/")[-1]):
            cellflow.run("in", "never", regions=path, **FAST)
    assert not (workspace / "never").exists()


def test_rois_outside_image_are_noted(workspace):
    file = write_rois(workspace / "far.json", {"a": box(5000, 5000, 6000, 6000)})
    run = cellflow.run("in", "out", regions=file, **FAST)
    assert set(run.images.note) == {"its regions all lie outside it"}
    assert not len(run.cells) and list(run.regions.area_px2) == [0] * 3


def test_manifest_region_column_is_prefixed_for_earlier_images(workspace):
    (workspace / "a.csv").write_text("image,region\nin/crop000.png,north\nin/slide0.tif,south\n")
    before = cellflow.run("a.csv", "out", **FAST).cells
    run = cellflow.run("in/crop001.png", "out", regions="drawn", **FAST)
    old = run.cells[run.cells.image != "crop001.png"]
    assert list(old.manifest_region) == list(before.region) and old.region.isna().all()
    (workspace / "in/slide0.tif").unlink()
    shutil.rmtree("drawn")
    run_cli("prune", "out")
    assert list(cellflow.open_run("out").regions.region) == ["007"]


def test_existing_regions_csv_is_preserved(workspace):
    cellflow.run("in/crop000.png", "out", **FAST)
    (workspace / "out/regions.csv").write_text("mine")
    cellflow.run("in/crop001.png", "out", **FAST)
    with pytest.raises(cellflow.CellflowError, match="did not write"):
        cellflow.run("in/crop000.png", "out", regions="drawn", **FAST)
    assert (workspace / "out/regions.csv").read_text() == "mine"


def test_classes_are_counted_per_region(workspace):
    write_image(workspace / "field.tif", draw_two_class_field(600, 700)[0], mpp=0.5)
    file = write_rois(
        workspace / "two.json", {"a": box(0, 0, 300, 600), "<b>": box(300, 0, 700, 300)}
    )
    model = train_two_class_model(workspace / "training")
    run = cellflow.run("field.tif", "out", model=model, regions=file, tile_size=256)
    counts = pd.crosstab(run.cells.region, run.cells["class"])
    assert run.regions[["count_normal", "count_tumour"]].values.tolist() == counts.values.tolist()
    [(_, rows)] = read_report_data(workspace / "out/report.html")["regions"]
    assert [row[3:] for row in rows] == counts.values.tolist()


def test_dry_run_applies_rois_and_writes_nothing(workspace):
    (workspace / "drawn/crop000.geojson").unlink()
    plan = estimate_run("in", "out", regions="drawn", **FAST)
    assert list(plan.failures) == ["crop000.png"] and not (workspace / "out").exists()
    assert 0 < plan.disk_bytes < estimate_run("in", "out", **FAST).disk_bytes / 4


def test_submit_supports_regions_and_keep_pixels(workspace):
    options = "--segmenter", "watershed", "--features", "shape", "--workers", 1
    run_cli("submit", "in", "--out", "out", "--regions", "drawn", "--keep-pixels", *options)
    wait_until(lambda: read_run_status("out")["state"] not in ("queued", "running"))
    assert read_run_status("out")["state"] == "done"
    assert len(list(workspace.glob("out/pixels/*/labels/nuclei"))) == 3
    assert len(cellflow.open_run("out").regions) == 4


def test_run_without_regions_does_not_import_shapely(workspace):
    run = f"import sys, cellflow; cellflow.run('in', 'out', **{FAST})"
    subprocess.run(
        [sys.executable, "-c", f"{run}; assert 'shapely' not in sys.modules"], check=True
    )


def test_adjacent_rois_partition_cells():
    drawn = RoiSet({"a": box(0, 0, 5, 10), "b": box(5, 0, 10, 5), "c": box(5, 5, 10, 10)})
    centres = np.mgrid[0:9.1:0.5, 0:9.1:0.5].reshape(2, -1).T
    rows = np.concatenate([rows for _, rows in drawn.iter_members(centres)])
    assert sorted(rows) == list(range(len(centres)))


def test_real_rois_round_trip_through_json(data):
    for name in ("CMU-1_classification.xml", "TCGA-EJ-5518-01Z-00-DX1.xml", "holed.geojson"):
        shapes = read_regions(data / "annotations" / name)
        stored = RoiSet.from_json(RoiSet(shapes).to_json())
        for region, shape in shapes.items():
            centre = shapely.get_coordinates(shape.point_on_surface())[:, ::-1] - 0.5
            assert region in [
                stored.names[i] for i, rows in stored.iter_members(centre) if len(rows)
            ]
