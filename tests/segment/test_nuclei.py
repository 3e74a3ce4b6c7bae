"""Requirements common to the `net` and `watershed` segmenters."""

import cv2
import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from segment.discs import (
    STYLES,
    assert_tile_invariant,
    build_segmenter,
    disc_grid,
    f1_score,
    list_masks,
    render_crowd,
    render_mask,
    segment_pixels,
)

from cellflow.segment.net.stage import Net
from cellflow.segment.watershed import Watershed
from cellflow.stages import ImageError

each_segmenter = pytest.mark.parametrize("method", [Net, Watershed])
each_style = pytest.mark.parametrize("style", STYLES)
each_signal = pytest.mark.parametrize("signal", ["stain", "fluorescence"])
each_pixel_size = pytest.mark.parametrize("mpp", [None, 0.5])


@pytest.mark.slow
@each_segmenter
@each_style
@each_pixel_size
@pytest.mark.parametrize(("radius", "pitch"), [(3, 10), (5, 14), (8, 30), (20, 46)])
@pytest.mark.parametrize("count", [1, 4])
def test_one_cell_for_each_disc(method, style, mpp, radius, pitch, count):
    mask = disc_grid(radius, pitch, count)
    cells = segment_pixels(build_segmenter(method, style), render_mask(mask, style), mpp)
    assert len(cells) == count**2
    assert np.abs(cells.masks["nucleus"].centroids() % pitch - pitch // 2).max() < 1
    assert cells.masks["nucleus"].pixels.sum() == pytest.approx(mask.sum(), rel=0.3)


@each_segmenter
@each_style
def test_touching_discs_are_split(method, style):
    y, x = np.indices((60, 70))
    mask = (np.hypot(y - 30, x - 28) <= 8) | (np.hypot(y - 30, x - 42) <= 8)
    assert len(segment_pixels(build_segmenter(method, style), render_mask(mask, style), 0.5)) == 2


@pytest.mark.slow
@each_segmenter
@each_style
@each_pixel_size
@pytest.mark.parametrize("radius", [5, 20])
@pytest.mark.parametrize("surveyed", [np.zeros((200, 200), bool), disc_grid(6, 25, 8)])
def test_a_lone_nucleus_unlike_the_survey_is_one_cell(method, style, mpp, radius, surveyed):
    pixels = render_mask(disc_grid(radius, 300, 1), style, noise=3)
    assert (
        len(
            segment_pixels(
                build_segmenter(method, style), pixels, mpp, render_mask(surveyed, style, noise=3)
            )
        )
        == 1
    )


@pytest.mark.slow
@each_segmenter
@each_signal
@each_pixel_size
def test_noise_has_no_cells(method, signal, mpp):
    rng, shape = np.random.default_rng(0), (300, 300, 3)
    for values in (rng.normal(240, 4, shape), rng.normal(8, 4, shape), rng.uniform(0, 256, shape)):
        pixels = values.clip(0, 255).astype(np.uint8)
        jpeg = cv2.imdecode(cv2.imencode(".jpg", pixels)[1], cv2.IMREAD_COLOR)
        for image in (pixels, pixels[..., 0], jpeg, cv2.resize(pixels, None, fx=2, fy=2)):
            assert len(segment_pixels(method(signal=signal), image, mpp)) == 0


@each_segmenter
@each_style
def test_a_tile_of_noise_in_a_clean_image_has_no_cells(method, style, request):
    if (method, style) == (Net, "fluorescent"):
        request.applymarker(pytest.mark.xfail(reason="a known failure of net", strict=True))
    clean = render_mask(disc_grid(5, 25, 8), style)
    pixels = np.random.default_rng(0).integers(0, 256, (500, 500, clean.shape[2]), np.uint8)
    assert len(segment_pixels(build_segmenter(method, style), pixels, 0.5, clean)) == 0


@pytest.mark.slow
@each_segmenter
@each_signal
@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("shape", [(1, 1), (1, 1, 3), (1, 90), (90, 2, 3), (50, 50, 3)])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.float32])
def test_flat_images_have_no_cells(method, signal, shape, dtype):
    for value in (0, 90, 255):
        cells = segment_pixels(method(signal=signal, expand_px=2), np.full(shape, value, dtype))
        assert (len(cells), tuple(cells.masks)) == (0, ("nucleus", "cell"))


@pytest.mark.slow
@each_segmenter
def test_no_cells_on_slide_background(method, data):
    pixels = tifffile.imread(data / "formats/1065626.svs", selection=np.s_[:2048, 6144:8192])
    assert len(segment_pixels(method(), pixels, 0.5)) == 0


@each_segmenter
@pytest.mark.parametrize(
    "encode",
    [
        lambda grey: np.dstack([grey] * 3),
        lambda grey: np.dstack([0 * grey, 0 * grey, grey]),
        lambda grey: grey * np.uint16(16),
        lambda grey: grey * np.uint16(200) + np.uint16(9000),
        lambda grey: grey + np.uint16(100),
        lambda grey: grey / 255,
        lambda grey: grey * 1e-6,
        lambda grey: grey - 500.0,
    ],
)
def test_fluorescence_is_invariant_to_encoding(method, encode):
    segmenter = method(signal="fluorescence")
    grey = render_mask(disc_grid(9, 30, 5), "fluorescent", noise=4)[..., 0]
    cells, expected = segment_pixels(segmenter, encode(grey)), segment_pixels(segmenter, grey)
    assert len(cells) == len(expected) == 25
    area = int(expected.masks["nucleus"].pixels.sum())
    assert int(cells.masks["nucleus"].pixels.sum()) == pytest.approx(area, rel=0.02)


@each_segmenter
def test_stain_is_invariant_to_encoding(method):
    pixels = render_crowd("on pink", 6, 150)
    expected = list_masks(segment_pixels(method(), pixels, 0.5))
    assert len(expected) > 10
    assert list_masks(segment_pixels(method(), pixels * np.uint16(257), 0.5)) == expected
    assert list_masks(segment_pixels(method(), pixels / 255, 0.5)) == expected


@each_segmenter
def test_the_channel_is_chosen(method):
    pixels = np.dstack([disc_grid(6, 30, 4), disc_grid(6, 40, 3)]) * np.uint8(200)
    assert [
        len(segment_pixels(method(signal="fluorescence", channel=c), pixels)) for c in "01"
    ] == [16, 9]
    with pytest.raises(ImageError, match="no channel 'gfp'"):
        segment_pixels(method(signal="fluorescence", channel="gfp"), pixels)


@each_segmenter
@pytest.mark.parametrize("length", [{"diameter_um": 10}, {"expand_um": 2}])
def test_micrometres_need_a_pixel_size(method, length):
    pixels = render_mask(disc_grid(6, 30, 2), "on white")
    with pytest.raises(ImageError, match="--mpp"):
        segment_pixels(method(**length), pixels)
    with pytest.raises(ImageError, match="check the pixel size"):
        segment_pixels(method(**length), pixels, 0.001)


@each_segmenter
def test_expanded_cell_contains_its_nucleus(method):
    segmenter = method(expand_um=2)
    cells = segment_pixels(segmenter, render_mask(disc_grid(6, 30, 3), "on white"), 0.5)
    nuclei, whole = cells.masks["nucleus"], cells.masks["cell"]
    assert segmenter.regions() == ("nucleus", "cell")
    assert not nuclei.subtract(whole).pixels.any()
    assert (whole.boxes - nuclei.boxes).tolist() == [[-4, -4, 8, 8]] * 9


@pytest.mark.slow
@each_segmenter
@pytest.mark.parametrize(
    ("style", "radius", "mpp"),
    [
        ("on pink", 6, 0.5),
        ("on pink", 12, None),
        ("fluorescent", 6, None),
        ("fluorescent", 24, None),
    ],
)
@settings(max_examples=3)
@given(tile=st.integers(150, 500))
def test_tiles_give_the_same_cells(method, style, radius, mpp, tile):
    assert_tile_invariant(
        build_segmenter(method, style, expand_px=3), render_crowd(style, radius, 801), mpp, tile
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("segmenter", "directory", "factor", "mpp", "min_f1"),
    [
        (Net(), "monuseg/test", 2, 0.5, 0.84),
        (Net(), "monuseg/test", 1, None, 0.83),
        (Net(), "consep/test", 2, 0.5, 0.6),
        (Net(signal="fluorescence"), "dsb2018/fluorescence/test", 1, None, 0.9),
        (Watershed(), "monuseg/test", 2, 0.5, 0.76),
        (Watershed(), "monuseg/test", 1, None, 0.76),
        (Watershed(signal="fluorescence"), "dsb2018/fluorescence/test", 1, None, 0.82),
    ],
)
def test_accuracy_does_not_fall(data, segmenter, directory, factor, mpp, min_f1):
    scores = []
    for path in sorted((data / directory / "images").iterdir()):
        cells = segment_pixels(segmenter, np.asarray(Image.open(path).reduce(factor)), mpp)
        truth = np.asarray(Image.open(data / directory / "masks" / f"{path.stem}.png"))
        scores.append(f1_score(truth, cells, factor))
    assert np.mean(scores) >= min_f1
