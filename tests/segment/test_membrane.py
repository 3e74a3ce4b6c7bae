import cv2
import numpy as np
import pytest
import tifffile
from PIL import Image
from segment.discs import assert_tile_invariant, f1_score, segment_pixels
from support.stains import add_camera_noise, draw_field

from cellflow.segment.given.stage import rasterize_masks
from cellflow.segment.net.stage import Net
from cellflow.segment.watershed import Watershed
from cellflow.stages import Cells

pytestmark = pytest.mark.slow


def draw_cells(marker, count=5):
    """Return DNA and a marker, and the labels of cells that are much wider than they are high."""
    cells = np.zeros((48 * count,) * 2, np.uint16)
    for label, (row, column) in enumerate(np.ndindex(count, count), 1):
        cv2.ellipse(cells, (48 * column + 24, 48 * row + 24), (22, 15), 0, 0, 360, label, -1)
    inside = (cells > 0).astype(np.uint8)
    signal = inside if marker == "cytoplasm" else inside - cv2.erode(inside, np.ones((5, 5)))
    planes = draw_field(count, pitch=48)[1], cv2.GaussianBlur(signal * 1.0, (0, 0), 0.7)
    return np.dstack([add_camera_noise(1000 * plane) for plane in planes]), cells


@pytest.mark.parametrize("method", [Net, Watershed])
@pytest.mark.parametrize("marker", ["cytoplasm", "membrane"])
def test_cells_follow_the_marker(method, marker):
    pixels, expected = draw_cells(marker)
    cells = segment_pixels(method(signal="fluorescence", channel="0", membrane=("1",)), pixels)
    actual = rasterize_masks(cells.masks["cell"], expected.shape) > 0
    assert len(cells) == 25
    assert (actual & (expected > 0)).sum() / (actual | (expected > 0)).sum() > 0.87


def test_cells_without_the_marker_are_expanded():
    pixels, _ = draw_cells("cytoplasm")
    pixels[..., 1] = add_camera_noise(np.zeros(pixels.shape[:2]))
    segmenter = Net(signal="fluorescence", channel="0", membrane=("1",), expand_px=4)
    masks = segment_pixels(segmenter, pixels).masks
    assert (masks["cell"].boxes - masks["nucleus"].boxes).tolist() == [[-4, -4, 8, 8]] * 25


def test_cells_are_tile_invariant():
    segmenter = Net(signal="fluorescence", channel="0", membrane=("1",))
    assert_tile_invariant(segmenter, draw_cells("membrane", 9)[0], None, 170)


def test_accuracy_on_bbbc007(data):
    scores = []
    for path in sorted((data / "bbbc007/images").iterdir()):
        pixels = np.moveaxis(tifffile.imread(path), 0, 2)
        cells = segment_pixels(Net(signal="fluorescence", channel="0", membrane=("1",)), pixels)
        truth = np.asarray(Image.open(data / "bbbc007/cells" / path.name.replace("ome.tif", "png")))
        scores.append(f1_score(truth, Cells(cells.anchors, {"nucleus": cells.masks["cell"]}), 1))
    assert np.mean(scores) >= 0.8
