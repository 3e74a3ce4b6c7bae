import shutil

import cv2
import numpy as np
import pytest
import tifffile
from support.images import generate_centres, write_image
from support.reports import REPORT_PIPELINE, draw_two_class_field, train_two_class_model
from support.viewer import serve_run

import cellflow


@pytest.fixture(scope="session")
def inputs(tmp_path_factory):
    """A tiled slide without a pyramid, two images that are batched, and a corrupt file."""
    directory = tmp_path_factory.mktemp("inputs")
    write_image(directory / "slide.tif", draw_two_class_field(1100, 4200, 9)[0], mpp=0.5)
    write_image(directory / "a.png", draw_two_class_field(300, 400, 2, seed=1)[0])
    write_image(directory / "<img src=x>.png", draw_two_class_field(300, 300, 4, seed=2)[0])
    (directory / "broken.tif").write_bytes(b"II*\0nothing")
    return directory


@pytest.fixture(scope="session")
def classified_run(tmp_path_factory, inputs):
    directory = tmp_path_factory.mktemp("classified")
    model = train_two_class_model(directory)
    options = {"model": model, "mpp": 0.5, "aggregators": "hotspots"}
    cellflow.run(inputs, directory / "out", settings=["hotspots.area_mm2=0.01"], **options)
    return directory / "out"


@pytest.fixture(scope="session")
def cells(classified_run):
    return cellflow.open_run(classified_run).cells


@pytest.fixture
def run_copy(classified_run, tmp_path):
    return shutil.copytree(classified_run, tmp_path / "out", symlinks=True)


@pytest.fixture
def client(run_copy):
    with serve_run(run_copy) as opened:
        yield opened


@pytest.fixture
def unclassified_run(tmp_path):
    """A run without a model, of three images in tmp_path/in."""
    for seed in range(3):
        write_image(tmp_path / f"in/{seed}.png", draw_two_class_field(300, 300, seed=seed)[0])
    cellflow.run(tmp_path / "in", tmp_path / "first", mpp=0.5, **REPORT_PIPELINE)
    return tmp_path / "first"


@pytest.fixture(scope="session")
def fluorescence_run(tmp_path_factory):
    """Nuclei of 3,000 in the channel DAPI, and 1,000 in the left half of the channel CD3."""
    directory = tmp_path_factory.mktemp("fluorescence")
    planes = np.random.default_rng(0).integers(90, 110, (2, 256, 256), np.uint16)
    for y, x in generate_centres(256, 256).tolist():
        cv2.circle(planes[0], (x, y), 7, 3000, -1)
    planes[1, :, :128] = 1000
    metadata = {"axes": "CYX", "Channel": {"Name": ["DAPI", "CD3"]}}
    tifffile.imwrite(directory / "field.ome.tif", planes, metadata=metadata)
    options = {"pipeline": "fluorescence", "segmenter": "watershed", "features": "shape"}
    cellflow.run(directory / "field.ome.tif", directory / "out", mpp=0.5, **options)
    return directory / "out"
