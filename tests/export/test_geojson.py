import json
import uuid

import numpy as np
import pytest
import shapely
from export.geojson_checks import assert_outlines_match_masks, load_features, rasterize_with_shapely
from hypothesis import given
from hypothesis import strategies as st
from support.images import draw_nuclei, write_archive, write_image
from support.labelled_data import make_circle, make_feature

import cellflow
from cellflow import CellflowError, export_run
from cellflow.export import outlines
from cellflow.export.tracing import trace_labels
from cellflow.store import checkpoints

pytestmark = pytest.mark.slow


def run_with_mask(directory, mask, **options):
    write_image(directory / "images/a.png", draw_nuclei(*mask.shape, centres=[]))
    write_image(directory / "masks/a.png", mask.astype(np.uint16))
    options |= {"segmenter": "masks", "features": "shape"}
    return cellflow.run(directory / "images", directory / "out", **options)


@given(st.integers(0, 10_000), st.floats(0.3, 0.9))
def test_random_labels_give_valid_polygons(seed, fraction):
    rng = np.random.default_rng(seed)
    labels = np.where(rng.random((23, 17)) < fraction, 1, rng.integers(0, 3, (23, 17)))
    bounds = np.array([[5, 9, 28, 26]] * 3)
    *traced, absent = trace_labels(labels, [1, 2, 3], bounds, origin=(5, 9)).to_pylist()
    shapes = [shapely.MultiPolygon([(outer, holes) for outer, *holes in cell]) for cell in traced]
    assert absent == [] and all(piece.exterior.is_ccw for piece in shapes[0].geoms)
    np.testing.assert_array_equal(rasterize_with_shapely(shapes, (28, 26))[5:, 9:], labels)


def test_holes_single_pixels_and_diagonal_contact(tmp_path):
    mask = np.zeros((40, 60), int)
    mask[2:14, 2:14], mask[5:11, 5:11], mask[7:9, 7:9] = 1, 0, 2
    mask[0, 59] = 3
    mask[20:25, 20:25] = mask[25:30, 25:30] = 4
    mask[30:40, 30:40] = 5
    assert_outlines_match_masks(run_with_mask(tmp_path, mask), tmp_path / "to")
    shapes = [
        shapely.geometry.shape(f["geometry"]) for f in load_features(tmp_path / "to/a.png.geojson")
    ]
    by_area = {shape.area: shape for shape in shapes}
    assert by_area[1].bounds == (59, 0, 60, 1) and len(by_area[108].interiors) == 1
    assert len(by_area[50].geoms) == 2


@pytest.mark.parametrize("mpp", [0.5, 0.25, 0.31, 0.8])
def test_outlines_match_masks_across_tile_boundaries(tmp_path, monkeypatch, mpp):
    monkeypatch.setattr(checkpoints, "ROW_GROUP", 23)
    monkeypatch.setattr(outlines, "_MAX_BATCH_CELLS", 10)
    monkeypatch.setattr(outlines, "_WINDOW_PX", 100)
    write_image(tmp_path / "in/slide.tif", draw_nuclei(130, 2130, spacing=26))
    write_archive(tmp_path / "in", crop_count=2, slide_count=0)
    settings = {"watershed.expand_um": 5, "pipeline.working_mpp": 0.5}
    options = {"segmenter": "watershed", "features": "shape", "settings": settings}
    run = cellflow.run(tmp_path / "in", tmp_path / "out", mpp=mpp, tile_size=300, **options)
    assert run.finished["slide.tif"][1].cell_count > 200
    assert_outlines_match_masks(run, tmp_path / "to")


@pytest.mark.parametrize("tile_size", [None, 32])
def test_overlapping_and_occluded_cells(tmp_path, tile_size):
    def make_cell(x, y, radius):
        nucleus = {"type": "Polygon", "coordinates": [make_circle(x, y, radius / 3)]}
        return make_feature(
            "Polygon", [make_circle(x, y, radius)], None, "cell", nucleusGeometry=nucleus
        )

    write_image(tmp_path / "a.png", draw_nuclei(100, 100, centres=[]))
    cells = [
        make_cell(30, 40, 22),
        make_cell(52, 47, 25),
        make_cell(52, 47, 25),
        make_cell(40, 70, 20),
    ]
    (tmp_path / "a.geojson").write_text(json.dumps(cells))
    options = {"segmenter": "masks", "features": "shape", "tile_size": tile_size}
    run = cellflow.run(tmp_path / "a.png", tmp_path / "out", **options)
    assert len(run.cells) == 4
    assert_outlines_match_masks(run, tmp_path / "to")


def test_features_match_qupath_schema_and_cell_table(classified, tmp_path):
    export_run(classified.directory.root, "geojson", tmp_path, measurements="*")
    features = load_features(tmp_path / "slide.tif.geojson")
    rows = classified.cells.query("image == 'slide.tif'").to_dict("records")
    assert len({uuid.UUID(feature["id"]) for feature in features}) == len(rows)
    for exported, row in zip(features, rows, strict=True):
        properties = exported["properties"]
        assert properties["objectType"] == (
            "cell" if "nucleusGeometry" in exported else "detection"
        )
        assert properties["classification"]["name"] == row["class"]
        assert len(properties["classification"]["color"]) == 3
        assert {"p_low/high", "nucleus_area_um2"} <= properties["measurements"].keys()
        assert all(np.float32(v) == row[name] for name, v in properties["measurements"].items())
    assert load_features(tmp_path / "blank.png.geojson") == []


def test_missing_values_are_omitted_and_measurements_selected(tmp_path):
    run_with_mask(tmp_path, np.pad(np.ones((5, 5)), 9), settings={"masks.cytoplasm": False})

    def export_properties(**options):
        export_run(tmp_path / "out", "geojson", tmp_path / "to", **options)
        return load_features(tmp_path / "to/a.png.geojson")[0]["properties"]

    expected = {"cell_id": 1, "nucleus_area_px2": 25}
    assert export_properties(measurements="nucleus_area_??2") == {
        "objectType": "detection",
        "measurements": expected,
    }
    assert export_properties(measurements=[])["measurements"] == {"cell_id": 1}
    assert expected.items() <= export_properties()["measurements"].items()
    with pytest.raises(CellflowError, match=r"'aera'.*nucleus_"):
        export_properties(measurements="aera")


def test_corrections_are_not_overwritten(classified, tmp_path):
    export_run(classified.directory.root, "geojson", tmp_path)
    export_run(classified.directory.root, "geojson", tmp_path)
    file = tmp_path / "slide.tif.geojson"
    file.write_text(saved := json.dumps(json.loads(file.read_bytes()), separators=(",", ":")))
    with pytest.raises(CellflowError, match="may hold corrections"):
        export_run(classified.directory.root, "geojson", tmp_path)
    assert file.read_text() == saved


def test_real_slide(data, tmp_path):
    slide = data / "formats/CMU-1-Small-Region.svs"
    run = cellflow.run(slide, tmp_path / "out", segmenter="watershed", features="shape")
    assert len(run.cells) > 1000
    assert_outlines_match_masks(run, tmp_path / "to")
