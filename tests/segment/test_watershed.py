import cv2
import numpy as np
import pytest
from PIL import Image
from segment.discs import (
    STYLES,
    WHITE,
    assert_tile_invariant,
    build_segmenter,
    disc_grid,
    render_mask,
    segment_pixels,
)

from cellflow.plugins import registry
from cellflow.segment.watershed import Watershed
from cellflow.stages import Patch

STAIN, FLUORESCENCE = Watershed(), Watershed(signal="fluorescence")


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("mpp", [None, 0.5])
def test_very_large_nuclei_stay_whole(style, mpp):
    """`net` differs: it rejects large uniform objects as ink."""
    segmenter, grid = build_segmenter(Watershed, style), disc_grid(60, 150, 4)
    cells = segment_pixels(segmenter, render_mask(grid, style), mpp)
    assert len(cells) == 16
    assert cells.masks["nucleus"].pixels.sum() == pytest.approx(grid.sum(), rel=0.3)
    isolated = render_mask(disc_grid(90, 300, 1), style, noise=3)
    for surveyed in (np.zeros((200, 200), bool), disc_grid(6, 25, 8)):
        assert (
            len(segment_pixels(segmenter, isolated, mpp, render_mask(surveyed, style, noise=3)))
            == 1
        )


@pytest.mark.parametrize("style", ["on pink", "fluorescent"])
def test_seventy_thousand_discs(style):
    pixels = render_mask(disc_grid(3, 10, 265), style)
    assert (
        len(segment_pixels(build_segmenter(Watershed, style), pixels, surveyed=pixels[:256, :256]))
        == 265**2
    )


def test_grey_finds_brown_nuclei():
    pixels = np.where(disc_grid(6, 30, 4)[..., None], np.uint8((130, 80, 40)), np.uint8(WHITE))
    assert len(segment_pixels(Watershed(channel="grey"), pixels, 0.5)) == 16


@pytest.mark.parametrize("radius", [5, 12, 30, 90])
def test_the_diameter_is_estimated(radius):
    patch = Patch.of(render_mask(disc_grid(radius, 3 * radius, 3), "fluorescent", noise=4))
    assert FLUORESCENCE.survey([patch])["diameter_px"] == pytest.approx(1.8 * radius, rel=0.15)


def test_a_given_diameter_is_in_micrometres_where_it_can_be():
    pixels, both = np.zeros((9, 9), np.uint8), Watershed(diameter_um=10, diameter_px=14)
    assert both.survey([Patch.of(pixels, mpp=0.5)])["diameter_px"] == 20
    assert both.survey([Patch.of(pixels)])["diameter_px"] == 14


def test_tiles_of_mixed_tissue_give_the_same_cells(data):
    paths = sorted((data / "monuseg/train/images").iterdir())[::3][:9]
    fields = [np.asarray(Image.open(path).reduce(2)) for path in paths]
    mosaic = np.vstack([np.hstack(fields[row : row + 3]) for row in (0, 3, 6)])
    assert_tile_invariant(STAIN, mosaic, 0.5, 317)


def test_debris_on_background_is_rejected():
    pixels = render_mask(np.pad(disc_grid(6, 60, 1), ((0, 0), (0, 120))), "on white")
    pixels[29:31, 89:92] = 90
    cv2.circle(pixels, (150, 30), 7, (205, 200, 225), -1)
    assert segment_pixels(STAIN, pixels, 0.5).anchors.tolist() == [[30, 30]]


def test_the_whole_image_is_one_object():
    segmenter = registry.find_stage("segmenter", "whole-image").load()()
    cells = segment_pixels(segmenter, np.zeros((5, 7), np.uint8))
    assert segmenter.whole_image
    assert tuple(cells.masks) == segmenter.regions() == ("image",)
    assert cells.masks["image"].boxes.tolist() == [[0, 0, 5, 7]]
    assert cells.masks["image"].pixels.all()
