import shutil
from dataclasses import replace

import cv2
import numpy as np
import pandas as pd
import pytest
from scipy.spatial import KDTree
from support.images import draw_nuclei, generate_centres, write_image

import cellflow
from cellflow.errors import CellflowError
from cellflow.pipeline.config import StageConfig
from cellflow.segment.net.network import get_shipped_path
from cellflow.segment.net.stage import Net
from cellflow.stages import Masks, Patch


def get_downsample(segmenter, patch):
    return segmenter.survey([patch])["block_px"] / segmenter.strategy.network.config.stride_px


@pytest.mark.parametrize("radius", [5, 12, 30, 90])
def test_fluorescence_scale_is_estimated(radius):
    pixels = np.full((10 * radius, 10 * radius), 20, np.uint8)
    for centre in radius * (2 + 3 * np.indices((3, 3)).reshape(2, -1).T):
        cv2.circle(pixels, centre.tolist(), radius, 180, cv2.FILLED)
    patch = Patch.of(np.random.default_rng(0).normal(pixels, 4).clip(0).astype(np.uint8))
    segmenter = Net(signal="fluorescence")
    assert 2 * radius / get_downsample(segmenter, patch) == pytest.approx(18, rel=0.3)
    assert len(segmenter.segment(patch, segmenter.survey([patch]))) == 9


def test_diameter_sets_the_scale():
    segmenter, pixels = Net(diameter_um=11, diameter_px=22, look="quick"), np.zeros((9, 9), "u1")
    assert get_downsample(segmenter, Patch.of(pixels, mpp=0.25)) == 4
    assert get_downsample(segmenter, Patch.of(pixels)) == 2


@pytest.mark.parametrize(
    ("scale", "look", "expected"),
    [(2, "auto", 0.75), (1, "close", 0.75), (1, "auto", 1), (2, "quick", 1)],
)
def test_format_1_weights_upsample_only_fine_scans(scale, look, expected):
    patch = replace(Patch.of(np.zeros((9, 9), np.uint8), mpp=0.5), scale=scale)
    assert get_downsample(Net(look=look, weights=get_shipped_path("stain")), patch) == expected


@pytest.mark.slow
def test_custom_weights_are_identified_by_content_and_validated(tmp_path):
    image = write_image(tmp_path / "a.png", draw_nuclei(90, 120))
    custom, moved = tmp_path / "custom.onnx", tmp_path / "moved.onnx"

    def run_with(weights):
        return cellflow.run(image, tmp_path / "out", mpp=0.5, settings={"net.weights": weights})

    shutil.copy(get_shipped_path("stain"), custom)
    assert len(run_with(custom).cells) == len(generate_centres(90, 120))
    assert run_with(shutil.copy(custom, moved)).status["tiles"]["computed"] == 0
    pinned = Net(weights=custom).model_dump()
    shutil.copy(get_shipped_path("fluorescence"), custom)
    with pytest.raises(ValueError, match="has changed"):
        Net(**pinned)
    for weights, message in (
        (custom, "fluorescence"),
        (image, "not a weights file"),
        ("missing", "not exist"),
    ):
        with pytest.raises(CellflowError, match=message):
            run_with(weights)


@pytest.mark.parametrize("size", ["small", "medium", "large"])
def test_each_size_has_one_working_scale(size):
    patch = Patch.of(np.zeros((9, 9), np.uint8), mpp=0.5)
    segmenter = Net(size=size)
    expected = segmenter.strategy.network.config.working_mpp / 0.5
    assert get_downsample(segmenter, patch) == expected
    assert get_downsample(segmenter, replace(patch, scale=2)) == expected


def test_size_is_rejected_for_fluorescence():
    with pytest.raises(ValueError, match="size='large' applies only to signal='stain'"):
        Net(signal="fluorescence", size="large")


def test_stored_stage_without_a_size_keeps_the_released_weights():
    description = {"name": "net", "version": 1, "parameters": {"precision": "int8"}}
    config = StageConfig.restore("segmenter", description)
    assert config.stage.strategy.weights_path == get_shipped_path("stain", "int8")
    assert "size" not in config.get_result_parameters()


def test_grey_image_gives_the_same_nuclei_as_one_plane_or_three():
    grey = cv2.cvtColor(draw_nuclei(90, 120), cv2.COLOR_RGB2GRAY)
    one_plane, three_planes = (
        cellflow.find_cells(pixels, mpp=0.5) for pixels in (grey, np.dstack([grey] * 3))
    )
    assert len(one_plane) == len(generate_centres(90, 120))
    np.testing.assert_array_equal(one_plane.nuclei, three_planes.nuclei)


@pytest.mark.slow
def test_marked_nuclei_of_a_held_out_immunostain_are_detected(data):
    points = pd.read_csv(data / "ki67/points.csv").query("image == 'images/train_007.jpg'")
    pixels = cv2.imread(str(data / "ki67/images/train_007.jpg"), cv2.IMREAD_COLOR_RGB)
    centroids = Masks.from_labels(cellflow.find_cells(pixels, mpp=0.4).nuclei).centroids()
    distances_px = KDTree(centroids).query(points[["y", "x"]])[0]
    assert np.mean(distances_px * 0.4 < 3) > 0.85
