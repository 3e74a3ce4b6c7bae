from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cellflow.arrays.crops import Crops
from cellflow.errors import CellflowError, ImageError
from cellflow.pipeline.config import Pipeline
from cellflow.pipeline.selection import choose_pipeline
from cellflow.stages import Cells, Patch

IMAGE = np.random.default_rng(0).integers(0, 256, (60, 70, 3), np.uint8)


def make_cell(top, left, height, width):
    """A rectangle, whose nucleus is its first row."""
    cell = np.zeros(IMAGE.shape[:2], int)
    cell[top : top + height, left : left + width] = 1
    return Cells.from_labels(nucleus=cell * (np.arange(60) == top)[:, None], cell=cell)


def test_unscaled_crop_holds_pixels_mask_and_size():
    crops = Crops(16, micrometres=True)
    images, sizes = crops.split(crops.cut(Patch.of(IMAGE, mpp=0.5), make_cell(5, 9, 16, 16)))
    np.testing.assert_allclose(images[0, ..., :3], IMAGE[5:21, 9:25] / 255, atol=1e-6)
    np.testing.assert_array_equal(images[0, :, 0, 3], [1] + [0.5] * 15)
    assert sizes.tolist() == [[8, 8]]


def test_sizes_keep_the_unit_of_training():
    cells, coarse = make_cell(5, 9, 10, 20), replace(Patch.of(IMAGE, mpp=0.5), scale=2.0)
    assert Crops(8).cut(coarse, cells)[0, -2:].tolist() == [20, 40]
    with pytest.raises(ImageError, match="--mpp"):
        Crops(8, micrometres=True).cut(Patch.of(IMAGE), cells)


def test_image_border_is_replicated():
    crops = Crops(16, margin_px=4)
    image = crops.split(crops.cut(Patch.of(IMAGE), make_cell(0, 0, 8, 8)))[0][0]
    padded = np.pad(IMAGE, [(4, 0), (4, 0), (0, 0)], "edge")[:16, :16]
    np.testing.assert_allclose(image[..., :3], padded / 255, atol=1e-6)
    assert not image[:4, :, 3].any()


@given(st.integers(0, 30), st.integers(0, 30), st.integers(1, 30), st.integers(1, 40))
def test_crop_is_equal_in_field_and_single_cell_image(top, left, height, width):
    cells, alone = make_cell(top, left, height, width), IMAGE[top:, left:][:height, :width]
    np.testing.assert_array_equal(
        Crops(16).cut(Patch.of(IMAGE), cells),
        Crops(16).cut(Patch.of(alone), cells.shifted(-top, -left)),
    )


def test_nucleus_crop_has_default_margin():
    assert Crops().resolve_defaults(["nucleus"]) == Crops(80, 8, "nucleus")
    assert Crops().resolve_defaults(["nucleus", "cell"]) == Crops(80, 0, "cell")
    with pytest.raises(CellflowError, match="gives only nucleus"):
        Crops(region="cell").resolve_defaults(["nucleus"])


def test_extra_channels_require_planes():
    five, cells = Patch.of(np.dstack([IMAGE, IMAGE[..., :2] // 2])), make_cell(0, 0, 8, 8)
    with pytest.raises(ImageError, match="set planes"):
        Crops(8).cut(five, cells)
    with pytest.raises(ImageError, match="no plane 'dapi'"):
        Crops(8, planes=["dapi"]).cut(five, cells)
    crops = Crops(8, planes="channel4,0")
    expected = five.pixels[:8, :8, [4, 0, 4]] / 255
    np.testing.assert_allclose(crops.split(crops.cut(five, cells))[0][0, ..., :3], expected, 1e-6)


def test_pipeline_description_omits_absent_crops():
    plain = choose_pipeline("cervical-cell")
    assert "crops" not in plain.describe()
    cropped = plain.with_crops(Crops(planes=("red",)))
    assert Pipeline.restore(cropped.describe()).crops == Crops(80, 0, "cell", ("red",))
