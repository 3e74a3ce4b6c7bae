"""Aggregators in a run: stored columns, reuse of tiles, failures, export and pooling."""

import io
import json

import cv2
import numpy as np
import pandas as pd
import pytest
import shapely
import tifffile
from click.testing import CliRunner
from scipy.spatial.distance import cdist
from support.images import draw_nuclei, generate_centres, write_archive, write_image
from support.reports import read_report_data

import cellflow
from cellflow import CellflowError
from cellflow.aggregate.proximity import Proximity
from cellflow.aggregate.screening import CLASSES
from cellflow.classify.logistic import Logistic
from cellflow.cli import main
from cellflow.pipeline.model import Model, ModelCard
from cellflow.pipeline.selection import choose_pipeline
from cellflow.store.corrections import Correction, save_edit

pytestmark = pytest.mark.slow
STAGES = {"segmenter": "watershed", "features": "shape"}
SPATIAL = "proximity,compartments,hotspots"


@pytest.fixture(scope="module")
def model():
    """Nuclei of over 145 pixels are tumour cells."""
    classes, pipeline = ["lymphocyte", "tumour"], choose_pipeline("histology", **STAGES).describe()
    card = ModelCard(pipeline, False, ["nucleus_area_px2"], [], classes, "logistic", 1, {})
    return Model.of(card, Logistic.from_weights(classes, [[0], [1]], [0, -145]))


@pytest.fixture
def archive(tmp_path):
    return write_archive(tmp_path / "in", crop_count=3, slide_size=520)


def run_in_process(inputs, out, **options):
    return cellflow.run(inputs, out, **{"tile_size": 256} | options)


def test_columns_match_brute_force_at_any_tile_size(archive, model, tmp_path):
    options = {"model": model, "aggregators": SPATIAL, "default_mpp": 0.5}
    tiled = run_in_process(archive, tmp_path / "tiled", **options)
    whole = run_in_process(archive, tmp_path / "whole", tile_size=1024, **options)
    pd.testing.assert_frame_equal(tiled.cells, whole.cells)
    pd.testing.assert_frame_equal(tiled.images, whole.images)
    images = tiled.images.set_index("image")
    for image, cells in tiled.cells.groupby("image"):
        distances = cdist(cells[["x", "y"]], cells[["x", "y"]]) / 2
        np.fill_diagonal(distances, np.inf)
        distances = distances[:, cells["class"] == "tumour"]
        np.testing.assert_allclose(cells["distance_to_tumour_um"], distances.min(axis=1), 1e-6)
        assert (cells["count_tumour_within_50um"] == (distances <= 50).sum(axis=1)).all()
        row = images.loc[image]
        expected_density = row["count_tumour"] / row["specimen_area_mm2"]
        assert row["density_tumour_per_mm2"] == pytest.approx(expected_density, rel=1e-4)
        in_tumour = (cells["compartment"] == "tumour") & (cells["class"] == "lymphocyte")
        assert row["tumour_count_lymphocyte"] == in_tumour.sum()


def test_changing_aggregators_computes_no_tile(archive, model, tmp_path):
    out = tmp_path / "out"
    first = run_in_process(archive, out, model=model, default_mpp=0.5)
    first_cells, first_images = first.cells, first.images
    added = run_in_process(archive, out, aggregators=SPATIAL)
    assert added.status["tiles"]["computed"] == 0
    pd.testing.assert_frame_equal(added.cells[first_cells.columns], first_cells)
    pd.testing.assert_frame_equal(added.images[first_images.columns], first_images)

    changed = run_in_process(archive, out, settings={"proximity.radius_um": 20})
    assert changed.status["tiles"]["computed"] == 0
    assert list(changed.cells.filter(like="count_tumour")) == ["count_tumour_within_20um"]
    expected = changed.cells
    pd.testing.assert_frame_equal(run_in_process(archive, out).cells, expected)

    (archive / "crop001.png").unlink()
    cells = run_in_process(archive, out, aggregators="hotspots").cells
    is_absent = cells["image"] == "crop001.png"
    assert (cells["compartment"].notna() == is_absent).all()


def test_missing_classes_or_pixel_size_stop_before_any_tile(archive, model, tmp_path):
    with pytest.raises(CellflowError, match="proximity: it needs cell classes"):
        run_in_process(archive, tmp_path / "first", aggregators="proximity", **STAGES)
    assert not (tmp_path / "first").exists()
    crop = archive / "crop000.png"
    with pytest.raises(CellflowError, match=r"'density' works in micrometres.*--default-mpp"):
        run_in_process(crop, tmp_path / "second", model=model, aggregators="density")
    images = run_in_process(crop, tmp_path / "third", model=model).images
    assert images["status"].tolist() == ["done"]
    assert images["density_tumour_per_mm2"].isna().all()


def test_failure_affects_only_its_image(archive, model, tmp_path, monkeypatch):
    write_image(archive / "blank.png", np.full((60, 60, 3), 240, np.uint8))
    write_image(archive / "faulty.png", draw_nuclei(91, 120))
    aggregate = Proximity.aggregate

    def fail_some_images(self, cells):
        return 1 / 0 if cells.height in (91, 520) else aggregate(self, cells)

    options = {"model": model, "aggregators": SPATIAL, "default_mpp": 0.5}
    with monkeypatch.context() as patch:
        patch.setattr(Proximity, "aggregate", fail_some_images)
        run = run_in_process(archive, tmp_path / "out", **options)
    errors = run.images.set_index("image")["error"].dropna()
    assert list(errors.index) == ["faulty.png", "slide0.tif"]
    assert errors.str.contains("proximity: ZeroDivisionError").all()
    assert set(run.cells["image"]) == {f"crop00{index}.png" for index in range(3)}
    assert run.cells["distance_to_tumour_um"].notna().all()
    assert set(run_in_process(archive, tmp_path / "out").images["status"]) == {"done"}


def test_regions_outlines_and_retraining(archive, model, tmp_path):
    square = shapely.geometry.mapping(shapely.box(0, 0, 300, 400))
    feature = {"type": "Feature", "geometry": square, "properties": {"name": "left"}}
    (regions := tmp_path / "slide0.geojson").write_text(json.dumps([feature]))
    options = {"model": model, "aggregators": SPATIAL, "regions": regions}
    run = run_in_process(archive / "slide0.tif", tmp_path / "out", **options)
    [(_, region)], [(_, image)] = run.regions.iterrows(), run.images.iterrows()
    expected_density = region["count_tumour"] / region["specimen_area_mm2"]
    assert region["density_tumour_per_mm2"] == pytest.approx(expected_density, rel=1e-4)
    assert "tumour_area_mm2" not in region

    cellflow.export_run(tmp_path / "out", "geojson", tmp_path / "review")
    [path] = (tmp_path / "review").glob("*.geojson")
    features = json.loads(path.read_text())["features"]
    outlines = {
        item["properties"]["name"]: shapely.geometry.shape(item["geometry"])
        for item in features
        if item["properties"]["objectType"] == "annotation"
    }
    assert outlines["tumour"].area * 0.25e-6 == pytest.approx(image["tumour_area_mm2"])
    assert outlines["tumour"].within(shapely.box(0, 0, 300, 400))
    assert "hotspot_tumour" in outlines

    features[0]["properties"]["classification"]["name"] = "lymphocyte"
    path.write_text(json.dumps(features))
    trained = cellflow.train(tmp_path / "review", tmp_path / "a.model", classifier="elm", folds=0)
    assert sum(trained.card.counts.values()) == image["cells"]
    assert "aggregators" not in trained.card.pipeline


def test_large_image_keeps_its_tissue_mask_until_pruned(model, tmp_path):
    pixels = np.full((2100, 2100, 3), (242, 240, 243), np.uint8)
    pixels[:800, :800] = 225, 170, 205
    pixels[:200, :200] = np.minimum(draw_nuclei(200, 200), pixels[:200, :200])
    slide = write_image(tmp_path / "in/slide.tif", pixels, mpp=0.5, levels=(1, 4))
    out = tmp_path / "out"
    run_in_process(slide, out, model=model, tile_size=1024)
    [(_, image)] = run_in_process(slide, out, aggregators="compartments").images.iterrows()
    total_area = sum(image[f"{name}_area_mm2"] for name in ("tumour", "margin", "stroma"))
    assert total_area == pytest.approx(0.16, rel=0.1)
    assert len(list((out / ".cellflow/blobs").iterdir())) == 2  # the mask and the outlines
    run_in_process(slide, out, aggregators="")
    assert CliRunner().invoke(main, ["prune", str(out)]).exit_code == 0
    assert len(list((out / ".cellflow/blobs").iterdir())) == 1


def test_gating_gives_classes_that_pool_by_patient(tmp_path):
    centres, lines = generate_centres(200, 200), ["image,patient"]
    for index, positive_count in enumerate([5, 10, 20]):
        planes = np.random.default_rng(index).integers(90, 110, (2, 200, 200)).astype(np.uint16)
        for rank, (y, x) in enumerate(centres.tolist()):
            cv2.circle(planes[0], (x, y), 8, 3000, -1)
            if rank < positive_count:
                cv2.circle(planes[1], (x, y), 10, 2000, -1)
        metadata = {"axes": "CYX", "Channel": {"Name": ["DAPI", "CD3"]}}
        tifffile.imwrite(tmp_path / f"{index}.ome.tif", planes, metadata=metadata)
        lines.append(f"{index}.ome.tif,{'=p1' if index < 2 else 'p2'}")
    (tmp_path / "cohort.csv").write_text("\n".join(lines))
    settings = {"intensity.channels": "CD3", "gating.phenotypes": "T = CD3+"}
    options = {"segmenter": "watershed", "features": "intensity", "aggregators": "gating"}
    out = tmp_path / "out"
    run = run_in_process(
        tmp_path / "cohort.csv", out, pipeline="fluorescence", mpp=0.5, settings=settings, **options
    )
    assert run.images["count_T"].tolist() == [5, 10, 20]
    assert (run.cells["class"] == "T").sum() == 35
    for page in (out / "report.html", cellflow.write_report(out)):
        report = read_report_data(page)
        assert report["flagging"]["flagged"] == ["T"] and not report["previewErrors"]
        assert report["images"][0] == "2.ome.tif"
    assert run.images["density_T_per_mm2"].notna().all()

    def invoke_pool(*arguments):
        return CliRunner().invoke(main, ["pool", str(out), "--by", "Patient", *map(str, arguments)])

    pooled = pd.read_csv(io.StringIO(invoke_pool().stdout))
    assert pooled["patient"].tolist() == ["'=p1", "p2"]
    assert pooled["fraction_T"].tolist() == pytest.approx(np.divide([7.5, 20], len(centres)))
    for _ in range(2):
        assert invoke_pool("--to", tmp_path / "pooled.csv").exit_code == 0
    for path in tmp_path / "cohort.csv", out / "images.csv":
        assert "not an earlier output" in invoke_pool("--to", path).output


def test_repeated_command_keeps_the_default_mpp_that_completed_its_images(archive, model, tmp_path):
    options = {"model": model, "aggregators": "proximity"}
    assert run_in_process(archive, tmp_path, **options).status["images"]["failed"] > 0
    run_in_process(archive, tmp_path, default_mpp=0.5, **options)
    status = run_in_process(archive, tmp_path, **options).status
    assert (status["images"]["failed"], status["new"]) == (0, 0)
    assert "--default-mpp 0.5" in status["notes"][0]


def test_screening_score_follows_corrected_classes(tmp_path):
    classes, pipeline = sorted(CLASSES), choose_pipeline("histology", **STAGES).describe()
    card = ModelCard(pipeline, False, ["nucleus_area_px2"], [], classes, "logistic", 1, {})
    biases = [5.0 * (name == "high-grade") for name in classes]
    model = Model.of(card, Logistic.from_weights(classes, [[0]] * 4, biases))
    crop = write_image(tmp_path / "crop.png", draw_nuclei(90, 120))
    run = run_in_process(crop, tmp_path / "out", model=model, aggregators="screening")
    assert run.images["screening_score"].item() > 4
    save_edit(
        run.directory, [Correction(c.image, c.x, c.y, "mucus") for c in run.cells.itertuples()]
    )
    images = run_in_process(crop, tmp_path / "out").images
    assert images["screening_score"].item() < -4
    assert images["squamous_cell_count"].item() == 0
