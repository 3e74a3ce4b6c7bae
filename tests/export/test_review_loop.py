"""Export, correct as QuPath would save it, and train again."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import shapely
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from support.images import draw_nuclei
from support.labelled_data import make_circle, make_feature

import cellflow
from cellflow import CellflowError, export_run
from cellflow.segment.given import polygons
from cellflow.training.datasets.loading import load_labelled_data
from cellflow.training.datasets.qupath import read_geojson_labels

pytestmark = pytest.mark.slow

FAST_OPTIONS = {"segmenter": "watershed", "features": "shape", "classifier": "elm", "folds": 0}


@pytest.fixture(autouse=True)
def exported(classified, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    export_run(classified.directory.root, "geojson", "review")


def save_corrections(to, count=9):
    """Reclassify the first `count` cells as rare, and remove the next one's class."""
    features = json.loads(Path("review/slide.tif.geojson").read_bytes())["features"]
    for one in features[:count]:
        one["properties"]["classification"] = {"names": ["rare", "large"], "color": [1, 2, 3]}
        one["properties"]["measurements"]["Distance"] = float("nan")
    del features[count]["properties"]["classification"]
    Path(to).parent.mkdir(parents=True, exist_ok=True)
    Path(to).write_text(json.dumps({"type": "FeatureCollection", "features": features}, indent=2))
    return len(features) - 1


def count_rare_labels(data):
    return load_labelled_data(data).list_class_labels().count("rare: large")


def test_export_directory_is_labelled_data():
    label_count = save_corrections("review/slide.geojson")
    model = cellflow.train("review", "m", **FAST_OPTIONS)
    assert model.card.counts["rare: large"] == 9 and model.card.needs_mpp
    assert model.report["cells"] == label_count and model.report["recall"] == 1
    assert "5 GeoJSON files are unreviewed exports" in model.report["notes"][0]


@pytest.mark.parametrize("saved", ["review/slide.tif.geojson", "review/done/slide.geojson"])
def test_corrections_are_found_in_any_subdirectory(saved):
    labelled = save_corrections(saved)
    assert (
        count_rare_labels("review")
        == count_rare_labels(".")
        == count_rare_labels(Path(saved).parent)
        == 9
    )
    if "done" in saved:
        assert len(load_labelled_data("review/done").list_class_labels()) == labelled


@pytest.mark.parametrize("images", ["images", "slides", "."])
@pytest.mark.parametrize("directory", ["geojson", "corrected"])
def test_images_and_geojson_in_one_project(classified, images, directory):
    labelled = save_corrections(f"project/{directory}/slide.geojson")
    Path("project", images).mkdir(exist_ok=True)
    shutil.copy(classified.finished["slide.tif"][1].path, Path("project", images))
    shutil.copy("review/slide.tif.geojson", Path("project", images))
    Path("project/other.geojson").write_text("[]")
    data = load_labelled_data("project")
    assert count_rare_labels("project") == 9 and len(data.list_class_labels()) == labelled
    assert data.notes == ["no image takes its classes from other.geojson"]


def test_geojson_without_images_error_gives_remedies(classified):
    save_corrections("away/corrected/slide.geojson")
    with pytest.raises(CellflowError, match=r"link their directory as .*corrected/images"):
        load_labelled_data("away/corrected")
    with pytest.raises(CellflowError, match="give the directory"):
        load_labelled_data("away/corrected/slide.geojson")
    slide = Path(classified.finished["slide.tif"][1].path)
    Path("away/list.csv").write_text(f"image,geojson,group\n{slide},corrected/slide.geojson,p1")
    assert (
        count_rare_labels("away/list.csv") == 9
        and load_labelled_data("away/list.csv").images[0].group == "p1"
    )
    Path("away/corrected/images").symlink_to(slide.parent)
    assert count_rare_labels("away/corrected") == 9


def test_two_corrections_of_one_image_are_refused():
    save_corrections("review/first/slide.geojson")
    save_corrections("review/second/slide.geojson")
    with pytest.raises(CellflowError, match="keep one"):
        load_labelled_data("review")


def test_compressed_corrections_are_reported():
    save_corrections("review/slide.geojson")
    shutil.make_archive("review/slide", "zip", "review", "slide.geojson")
    assert count_rare_labels("review") == 9
    Path("review/slide.geojson").unlink()
    with pytest.raises(CellflowError, match=r"slide\.zip may hold corrections"):
        load_labelled_data("review")


def test_point_on_a_detection_corrects_it():
    cells = [
        make_feature("Polygon", [make_circle(x, 40, 20)], "normal", "detection") for x in (30, 80)
    ]
    marks = make_feature("MultiPoint", [[45, 40], [200, 9]], "rare")
    Path("a.geojson").write_text(json.dumps([marks, *cells]))
    labels = read_geojson_labels(Path("a.geojson"))
    assert [label.name for label in labels] == ["rare", "normal", "rare"]
    assert np.allclose(
        [label.point for label in labels], [[29.5, 39.5], [79.5, 39.5], [199.5, 8.5]]
    )


def test_labels_keep_their_scene():
    with tifffile.TiffWriter("two.ome.tif") as tiff:
        for seed in range(2):
            tiff.write(draw_nuclei(90, 90, seed=seed))
    cellflow.run("two.ome.tif", "out", segmenter="watershed", features=(), mpp=0.5)
    export_run("out", "geojson", "scenes")
    assert Path("scenes/two.ome.tif#s1.geojson").exists()
    Path("scenes/two.ome.tif#s1.geojson").write_text(json.dumps(make_feature("Point", [9, 9], "a")))
    [image] = load_labelled_data("scenes").images
    assert image.select_scene("s1").labels and not image.select_scene("s0").labels
    run = cellflow.open_run("out")
    for name, rows in run.cells.groupby("image"):
        marks = make_feature("MultiPoint", rows[["x", "y"]].values.tolist(), name[-2:])
        Path(f"scenes/{name}.geojson").write_text(json.dumps(marks))
    counts = cellflow.train("scenes", "m", **FAST_OPTIONS).card.counts
    assert list(counts.items()) == [("s0", run.images.cells[0]), ("s1", run.images.cells[1])]


@given(st.integers(0, 10_000))
def test_centre_of_a_lobed_nucleus_with_holes(seed):
    discs = shapely.buffer(shapely.points(np.random.default_rng(seed).uniform(0, 40, (5, 2))), 6)
    shape = shapely.union_all(discs[1:]) - discs[0].buffer(-3)
    text = json.dumps({"geometry": shapely.geometry.mapping(shape)})
    [read] = polygons.read_geojson(text.encode())
    assert np.allclose(polygons.compute_centroid(read.outline), shape.centroid.coords[0])
