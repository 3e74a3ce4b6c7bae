import cv2
import numpy as np
import pytest
import tifffile

import cellflow
from cellflow.errors import CellflowError


def find_cells_with_net(pixels, preset, mpp):
    return cellflow.find_cells(pixels, preset, mpp, segmenter="net")


@pytest.mark.parametrize("mpp", [None, 0.2])
@pytest.mark.parametrize("diameter, nucleus", [(50, 7), (20, 12)])
def test_crop_segments_nucleus_and_cell(smear, dice, mpp, diameter, nucleus):
    side = 1.12 * diameter
    sample = smear(side, side, 0.2).add_cell(side / 2, side / 2, diameter, nucleus)
    result = find_cells_with_net(sample.render(), "cervical-cell", mpp)
    assert len(result) == 1
    assert dice(result.nuclei > 0, sample.nuclei[0]) > 0.88
    assert dice(result.cells > 0, sample.cells[0]) > 0.93


@pytest.mark.slow
@pytest.mark.parametrize("side", [1, 5, 50, 200, 600])
@pytest.mark.parametrize("preset", ["cervical-cell", "cytology"])
def test_empty_image_has_no_cells(side, preset):
    rng, shape = np.random.default_rng(0), (side, side, 3)
    ramp = np.linspace(170, 240, side)[:, None, None] + rng.normal(0, 2, shape)
    flat = [np.full(shape, level) for level in (0, 128, 255)]
    for pixels in (*flat, ramp, rng.normal(215, 10, shape), rng.integers(0, 256, shape)):
        assert len(find_cells_with_net(pixels.clip(0, 255).astype(np.uint8), preset, None)) == 0


@pytest.mark.slow
def test_large_cells_on_tile_boundaries_are_tiling_invariant(smear, dice, tmp_path):
    sample = smear(408, 520)
    for y, x in [(102, 102), (102, 307), (205, 205), (307, 410)]:
        sample.add_cell(y, x, diameter=100 / 1.08, shift=6)
    sample.add_cell(330, 140).add_cell(335, 183).add_neutrophil(30, 450)
    tifffile.imwrite(path := tmp_path / "field.tif", sample.render())
    whole, tiled = (
        cellflow.run(
            path, tmp_path / str(side), "cytology", segmenter="net", mpp=0.4, tile_size=side
        ).cells
        for side in (2048, 256)
    )
    assert len(whole) == 6 and not whole.truncated.any()
    assert whole.equals(tiled)
    labels = find_cells_with_net(sample.render(), "cytology", 0.4).cells
    assert all(dice(labels == np.median(labels[cell]), cell) > 0.85 for cell in sample.cells)


@pytest.mark.parametrize("is_grey", [False, True])
def test_field_finds_crowded_cells_with_little_cytoplasm(smear, is_grey):
    sample = smear(160, 160)
    centres = [(50 + 15 * row, 50 + 15 * column) for row in range(4) for column in range(4)]
    for y, x in centres:
        sample.add_cell(y, x, diameter=15, nucleus=11)
    pixels = sample.render()
    pixels = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY) if is_grey else pixels
    labels = find_cells_with_net(pixels, "cytology", 0.4).nuclei
    assert len({labels[round(y / 0.4), round(x / 0.4)] for y, x in centres} - {0}) == 16


def test_nucleus_only_parameters_are_rejected():
    with pytest.raises(CellflowError, match="expand_um does not apply"):
        cellflow.find_cells(
            np.zeros((9, 9)), "cytology", segmenter="net", settings="net.expand_um=2"
        )


@pytest.mark.slow
def test_herlev_held_out_dice(data, dice):
    paths, scores = sorted(data.glob("herlev/images/*/*.png")), []
    groups = sorted({path.name.split("-")[0] for path in paths})[1::4]
    for path in (path for path in paths if path.name.split("-")[0] in groups):
        parts = cv2.imread(str(data / "herlev/masks" / path.parent.name / path.name), 0)
        result = find_cells_with_net(
            cv2.imread(str(path), cv2.IMREAD_COLOR_RGB), "cervical-cell", None
        )
        scores.append([dice(result.nuclei > 0, parts == 2), dice(result.cells > 0, parts > 0)])
    assert (np.mean(scores, axis=0) >= (0.94, 0.92)).all()
