"""GeoJSON is in QuPath's frame: a JPEG's stored pixels, and a plane for each time point."""

import json

import numpy as np
import pytest
import shapely
import tifffile
from export.geojson_checks import load_features
from PIL import Image
from support.images import draw_nuclei

import cellflow
from cellflow.training.datasets.qupath import read_geojson_labels

RUN_OPTIONS = {"segmenter": "watershed", "features": "shape", "mpp": 0.5}
pytestmark = pytest.mark.slow


def make_annotation(shape, time=0):
    return {"geometry": shapely.geometry.mapping(shape) | {"plane": {"t": time}}}


def save_as_qupath(features, path):
    for feature in features:
        feature["properties"]["classification"] = {"name": "a"}
    path.write_text(json.dumps({"type": "FeatureCollection", "features": features}, indent=1))


@pytest.mark.parametrize("orientation", [2, 6, 7])
def test_rotated_jpeg_round_trip(tmp_path, orientation):
    path, exif = tmp_path / "a.jpg", Image.Exif()
    exif[274] = orientation
    Image.fromarray(draw_nuclei(90, 140, centres=[(20, 30), (60, 45)])).save(path, exif=exif)
    cells = cellflow.run(path, tmp_path / "out", **RUN_OPTIONS).cells
    cellflow.export_run(tmp_path / "out", "geojson", tmp_path)
    features = load_features(tmp_path / "a.jpg.geojson")
    centres = sorted(shapely.geometry.shape(f["geometry"]).centroid.coords[0] for f in features)
    np.testing.assert_allclose(centres, [(30.5, 20.5), (45.5, 60.5)], atol=1)
    save_as_qupath(features, tmp_path / "a.geojson")
    labels = read_geojson_labels(tmp_path / "a.geojson", image_path=str(path))
    np.testing.assert_allclose([label.point for label in labels], cells[["x", "y"]], atol=0.5)
    outlined = cellflow.run(path, tmp_path / "outlined", segmenter="masks", features="shape").cells
    np.testing.assert_allclose(outlined[["x", "y"]], cells[["x", "y"]], atol=0.5)
    (tmp_path / "roi.json").write_text(json.dumps(make_annotation(shapely.box(0, 0, 60, 40))))
    limited = cellflow.run(path, tmp_path / "roi", regions=tmp_path / "roi.json", **RUN_OPTIONS)
    assert len(limited.cells) == 1


def test_time_points_round_trip(tmp_path):
    frames = [draw_nuclei(80, 80, centres=[(20, 20), (50, 50)][:count]) for count in (1, 2)]
    path = tmp_path / "a.ome.tif"
    tifffile.imwrite(path, np.stack(frames), metadata={"axes": "TYXS"})
    cellflow.run(path, tmp_path / "out", **RUN_OPTIONS)
    cellflow.export_run(tmp_path / "out", "geojson", tmp_path)
    features = [f for t in (0, 1) for f in load_features(tmp_path / f"a.ome.tif#t{t}.geojson")]
    planes = [feature["geometry"].get("plane") for feature in features]
    assert planes == [None, *[{"c": -1, "z": 0, "t": 1}] * 2]
    save_as_qupath(features, tmp_path / "a.geojson")
    labels = read_geojson_labels(tmp_path / "a.geojson", image_path=str(path))
    assert [label.scene for label in labels] == ["t0", "t1", "t1"]
    regions = [
        make_annotation(shapely.box(0, 0, 9, 9)),
        make_annotation(shapely.box(0, 0, 35, 35), 1),
    ]
    (tmp_path / "roi.json").write_text(json.dumps(regions))
    limited = cellflow.run(path, tmp_path / "roi", regions=tmp_path / "roi.json", **RUN_OPTIONS)
    assert list(limited.images.cells) == [0, 1]
