import itertools

import cv2
import numpy as np
import pytest
from support.images import BACKGROUND_RGB, NUCLEUS_RGB, draw_nuclei, write_image
from support.runs import assert_same_results, run_cli

import cellflow

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def single_tile_run(tmp_path_factory):
    """Cells on every edge and corner of 256-pixel tiles, and many others."""
    directory = tmp_path_factory.mktemp("tiles")
    centres = list(itertools.product(range(0, 1021, 32), range(0, 3001, 32)))
    image = write_image(directory / "odd.png", draw_nuclei(1021, 3001, centres=centres))
    cellflow.run(image, directory / "out", mpp=0.5, tile_size=4096)
    return image, directory / "out"


@pytest.mark.parametrize("tile_size", [97, 256, 1000, None])
def test_results_are_independent_of_tile_size(single_tile_run, tmp_path, tile_size):
    run = cellflow.run(single_tile_run[0], tmp_path, mpp=0.5, tile_size=tile_size)
    assert run.status["tiles"]["computed"] > 1
    assert len(run.cells) > 2900
    assert_same_results(single_tile_run[1], tmp_path)


def list_mask_pixels(labels):
    flat = np.asarray(labels).ravel()
    order = np.argsort(flat, kind="stable")
    return {
        indices.tobytes()
        for indices in np.split(order, np.flatnonzero(np.diff(flat[order])) + 1)[1:]
    }


@pytest.mark.parametrize(
    ("image", "options"),
    [
        ("formats/CMU-1-Small-Region.svs", {}),
        ("monuseg/train/images/TCGA-18-5592-01Z-00-DX1.jpg", {"mpp": 0.25}),
        ("consep/train/images/train_1.jpg", {"mpp": 0.3, "settings": ["net.expand_um=3"]}),
        ("formats/smalltif.tif", {"pipeline": "fluorescence"}),
    ],
)
def test_real_tissue_has_no_tile_boundary_artifacts(data, tmp_path, image, options):
    whole, tiled = (
        cellflow.run(data / image, tmp_path / str(size), tile_size=size, **options)
        for size in (4096, 300)
    )
    name = image.rpartition("/")[2]
    expected, actual = list_mask_pixels(whole.labels(name)), list_mask_pixels(tiled.labels(name))
    assert len(tiled.cells) == len(whole.cells) > 20
    assert len(expected & actual) >= 0.999 * len(expected)


def test_a_cell_wider_than_the_halo_is_whole_or_flagged(tmp_path):
    image = np.full((700, 4000, 3), BACKGROUND_RGB, np.uint8)
    cv2.circle(image, (500, 300), 200, NUCLEUS_RGB, -1)
    disc = (image[..., 0] < 100).sum()
    image[600:610] = NUCLEUS_RGB
    path = write_image(tmp_path / "wide.png", image)
    run_cli("run", path, "--out", tmp_path / "out", "--segmenter", "blobs", "--tile-size", 256)
    cells = cellflow.open_run(tmp_path / "out").cells
    assert cells[~cells["truncated"]]["nucleus_area_px2"].tolist() == [disc]
    assert cells["truncated"].any()


def test_isolated_cell_on_large_slide_is_found(tmp_path):
    slide = draw_nuclei(6000, 5000, centres=[(4100, 3070)])
    path = write_image(tmp_path / "smear.tif", slide, mpp=0.5, levels=(1, 4, 16))
    run = cellflow.run(path, tmp_path / "out", tile_size=1024)
    np.testing.assert_allclose(run.cells[["y", "x"]], [[4100, 3070]], atol=1)
    assert run.status["tiles"]["total"] <= 4


def test_background_has_no_cells(data, tmp_path):
    from cellflow.readers.opening import open_image

    path = data / "formats/1065626.svs"
    cells = cellflow.run(path, tmp_path, features=()).cells
    with open_image(path) as source:
        darkest = source.read(0, 0, 3000, 3000, level=1).min(axis=2)
    rows, columns = (cells[["y", "x"]].to_numpy().T / 4).astype(int)
    assert len(cells) > 10
    assert (cv2.erode(darkest, None)[rows, columns] < 225).all()
