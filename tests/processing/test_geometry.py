import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cellflow.arrays.box import Box
from cellflow.arrays.grid import Grid
from cellflow.processing.rasterize import LabelRasterizer
from cellflow.processing.resampled_image import ResampledImage
from cellflow.processing.tissue_mask import TissueMask
from cellflow.readers.sources import ArraySource
from cellflow.stages import Cells, Masks

seeds = st.integers(0, 2**32 - 1)


@given(st.integers(1, 90), st.integers(1, 90), st.integers(1, 100))
def test_every_anchor_has_exactly_one_tile(height, width, tile_size):
    anchors = np.argwhere(np.ones((height, width)))
    assert (
        sum(
            core.contains_points(anchors)
            for core in Box(0, 0, height, width).split_into_tiles(tile_size)
        )
        == 1
    ).all()


@given(
    st.sampled_from([0.1, 0.228, 0.25, 0.35, 0.5, 0.8, 1.3]),
    st.sampled_from([np.uint8, np.uint16, np.float32]),
    st.sampled_from([1, 2, 3]),
    st.integers(3, 40),
)
def test_resampling_does_not_depend_on_tiles(mpp, dtype, channels, tile_size):
    image = np.random.default_rng(0).integers(0, 255, (53, 77, channels)).astype(dtype)
    resampled = ResampledImage(ArraySource(image), Grid.from_mpp(53, 77, mpp, 0.5))
    whole = resampled.read_pixels(resampled.grid.box)
    for core in resampled.grid.box.split_into_tiles(tile_size):
        np.testing.assert_array_equal(resampled.read_pixels(core), whole[core.to_slices()])


@pytest.mark.parametrize(("mpp", "method"), [(1 / 3, cv2.INTER_AREA), (1.0, cv2.INTER_LINEAR)])
def test_resampling_agrees_with_opencv(mpp, method):
    image = np.random.default_rng(0).random((60, 90), np.float32)
    resampled = ResampledImage(ArraySource(image), Grid.from_mpp(60, 90, mpp, 0.5))
    expected = cv2.resize(image, resampled.grid.box.shape[::-1], interpolation=method)
    np.testing.assert_allclose(
        resampled.read_pixels(resampled.grid.box)[..., 0], expected, atol=1e-5
    )


def rasterize_cells(grid, cells, tile_size=1000):
    labels = np.zeros((grid.height, grid.width), np.uint32)
    rasterizer = LabelRasterizer(grid, cells, np.arange(1, len(cells) + 1, dtype=np.uint32))
    for window in Box(0, 0, grid.height, grid.width).split_into_tiles(tile_size):
        rasterizer.rasterize("nucleus", labels, window, window[:2])
    return labels


@given(seeds, st.integers(1, 30))
def test_labels_round_trip_through_masks(seed, tile_size):
    labels = np.random.default_rng(seed).integers(0, 6, (20, 25))
    np.testing.assert_array_equal(
        rasterize_cells(Grid(20, 25, None), Cells.from_labels(nucleus=labels), tile_size), labels
    )


@given(st.sampled_from([2.0, 4.0]), st.integers(5, 200))
def test_masks_are_upsampled_bilinearly(scale, tile_size):
    mask = cv2.circle(np.zeros((20, 30), np.uint8), (3, 10), 7, 1, -1)
    expected = cv2.resize(mask.astype(np.float32), None, fx=scale, fy=scale) >= 0.5
    grid = Grid(*expected.shape, None, scale)
    np.testing.assert_array_equal(
        rasterize_cells(grid, Cells.from_labels(nucleus=mask), tile_size), expected
    )


def test_overlapping_pixel_gets_label_of_nearest_anchor():
    square = np.ones((7, 7), bool)
    cells = Cells.from_masks(nucleus=Masks.from_crops([(0, 0, square), (0, 3, square)]))
    assert rasterize_cells(Grid(7, 10, None), cells)[3].tolist() == [1] * 5 + [2] * 5


def test_the_anchor_of_a_ring_is_on_the_ring():
    ring = cv2.circle(np.zeros((30, 30), np.uint8), (15, 15), 10, 1, 2)
    assert ring[tuple(Cells.from_labels(nucleus=ring).anchors[0])]


@given(seeds, st.floats(1, 9), st.integers(5, 60))
def test_crop_background_keeps_all_tissue_anchors(seed, block_px, tile_size):
    tissue_mask = TissueMask(block_px, np.random.default_rng(seed).random((6, 7)) < 0.1)
    anchors = np.argwhere(np.ones((60, 70)))
    anchors = anchors[tissue_mask.contains_points(anchors)]
    for core in Box(0, 0, 60, 70).split_into_tiles(tile_size):
        np.testing.assert_array_equal(
            tissue_mask.crop_background(core).contains_points(anchors),
            core.contains_points(anchors),
        )


def test_crop_background_shrinks_tile_to_tissue():
    blocks = np.zeros((10, 10), bool)
    blocks[2:4, 5] = True
    assert TissueMask(8, blocks).crop_background(Box(0, 0, 64, 64)) == Box(15, 39, 33, 49)
