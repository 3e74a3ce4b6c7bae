import cv2
import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st

import cellflow
from cellflow.errors import ImageError
from cellflow.segment.pap.stage import RGVF
from cellflow.stages import Patch

PRESETS = ["cervical-cell", "cytology"]
segmenters = pytest.mark.parametrize("segmenter", ["rgvf", "net"])


def run_rgvf(pixels, mpp=None, **parameters):
    stage, patch = RGVF(**parameters), Patch.of(pixels, mpp=mpp)
    return stage.segment(patch, stage.survey([patch]))


def get_full_mask(masks, index, shape):
    full_mask = np.zeros(shape, bool)
    window, mask = masks[index]
    full_mask[window] = mask
    return full_mask


def draw_five_cells(smear, mpp=0.4):
    sample = smear(240, 240, mpp)
    for y, x in [(40, 40), (50, 130), (125, 60), (140, 170), (200, 100)]:
        sample.add_cell(y, x)
    return sample


@pytest.mark.slow
@pytest.mark.parametrize("mpp", [None, 0.2])
@pytest.mark.parametrize("method", ["fitted", "published"])
@pytest.mark.parametrize("diameter, nucleus", [(50, 7), (20, 12)])
def test_crop_segments_nucleus_and_cell(smear, dice, mpp, method, diameter, nucleus):
    side = 1.12 * diameter
    sample = smear(side, side, 0.2).add_cell(side / 2, side / 2, diameter, nucleus)
    result = cellflow.find_cells(
        sample.render(), "cervical-cell", mpp, segmenter="rgvf", settings={"rgvf.method": method}
    )
    assert len(result) == 1
    assert dice(result.nuclei > 0, sample.nuclei[0]) > 0.9
    assert dice(result.cells > 0, sample.cells[0]) > 0.93


@pytest.mark.parametrize("edges", ["refined", "radiating", "gradient", "off"])
def test_every_edge_map_segments_crop_with_neighbour(smear, dice, edges):
    sample = smear(50, 50).add_cell(25, 25).add_neutrophil(5, 5)
    cells = run_rgvf(sample.render(), 0.4, edges=edges)
    assert len(cells) == 1
    assert dice(get_full_mask(cells.masks["nucleus"], 0, sample.shape), sample.nuclei[0]) > 0.9


@pytest.mark.parametrize(
    "convert",
    [
        lambda rgb: cv2.cvtColor(rgb, cv2.COLOR_RGB2GRAY),
        lambda rgb: rgb.astype(np.uint16) * 257,
        lambda rgb: rgb / 255,
    ],
)
@pytest.mark.parametrize("preset", PRESETS)
def test_field_in_grey_uint16_and_float(smear, convert, preset):
    assert len(cellflow.find_cells(convert(draw_five_cells(smear).render()), preset, 0.4)) == 5


@pytest.mark.parametrize("mpp", [0.2, 0.5])
@pytest.mark.parametrize("known", [True, False])
@pytest.mark.parametrize("preset", PRESETS)
@segmenters
@pytest.mark.slow
def test_field_excludes_neutrophils(smear, dice, mpp, known, preset, segmenter):
    sample = draw_five_cells(smear, mpp)
    for y, x in [(20, 200), (90, 210), (210, 30), (215, 200), (100, 115), (207, 208)]:
        sample.add_neutrophil(y, x)
    result = cellflow.find_cells(
        sample.render(), preset, mpp if known else None, segmenter=segmenter
    )
    # net leaves a doubtful leukocyte to the classifier.
    assert 5 <= len(result) <= (6 if segmenter == "net" and not known else 5)
    for nucleus, cell in zip(sample.nuclei, sample.cells, strict=True):
        label = np.median(result.nuclei[nucleus])
        assert dice(result.nuclei == label, nucleus) > 0.85
        assert dice(result.cells == label, cell) > 0.9


def test_overlapping_cells_share_cytoplasm(smear, dice):
    sample = smear(200, 200).add_cell(100, 84, 50).add_cell(104, 118, 50)
    cells = run_rgvf(sample.render(), 0.4)
    left, right = (
        get_full_mask(cells.masks["cell"], i, sample.shape) for i in np.argsort(cells.anchors[:, 1])
    )
    assert dice(left, sample.cells[0]) > 0.85 and dice(right, sample.cells[1]) > 0.85
    assert (left & right).any()


def test_small_cell_with_large_nucleus_is_epithelial(smear):
    sample = draw_five_cells(smear).add_cell(200, 200, diameter=18, nucleus=12, shift=1)
    assert cellflow.find_cells(sample.render(), "cytology", 0.4).nuclei[502, 500]


def generate_empty_images(side):
    rng = np.random.default_rng(0)
    ramp = np.linspace(170, 240, side)[:, None, None]
    yield from (np.full((side, side, 3), level) for level in (0, 128, 255))
    yield from (rng.normal(215, sigma, (side, side, 3)) for sigma in (2, 10))
    yield rng.integers(0, 256, (side, side, 3))
    yield ramp + rng.normal(0, 2, (side, side, 3))


@pytest.mark.slow
@pytest.mark.parametrize("side", [1, 5, 50, 200, 600])
@pytest.mark.parametrize("mpp", [None, 0.4])
@pytest.mark.parametrize("parameters", [{}, {"framing": "field"}, {"method": "published"}])
def test_empty_image_has_no_cells(side, mpp, parameters):
    for pixels in generate_empty_images(side):
        assert len(run_rgvf(pixels.clip(0, 255).astype(np.uint8), mpp, **parameters)) == 0


@given(
    st.integers(1, 90), st.integers(1, 90), st.integers(0, 999), st.sampled_from(["crop", "field"])
)
def test_cell_masks_contain_nucleus_masks(height, width, seed, framing):
    noise = np.random.default_rng(seed).integers(0, 256, (5, 5, 3), np.uint8)
    cells = run_rgvf(cv2.resize(noise, (width, height)), 0.4, framing=framing, min_score=0.01)
    assert all(masks.fit((height, width)) for masks in cells.masks.values())
    assert not cells.masks["nucleus"].subtract(cells.masks["cell"]).pixels.any()


def test_crop_framing_rejects_large_image():
    sample = Patch.of(np.full((50, 50), 200, np.uint8))
    with pytest.raises(ImageError, match="too large to be one cell"):
        RGVF(framing="crop").survey([sample, sample])


@pytest.mark.slow
def test_large_cells_on_tile_boundaries_are_tiling_invariant(smear, dice, tmp_path):
    sample = smear(408, 520)
    for y, x in [(102, 102), (102, 307), (205, 205), (307, 102), (307, 410), (200, 440)]:
        sample.add_cell(y, x, diameter=100 / 1.08, shift=6)
    sample.add_cell(330, 240).add_cell(335, 283)
    tifffile.imwrite(tmp_path / "field.tif", sample.render())
    runs = []
    for side in (2048, 256):
        out = tmp_path / str(side)
        cellflow.run(
            tmp_path / "field.tif", out, "cytology", segmenter="rgvf", mpp=0.4, tile_size=side
        )
        runs.append(cellflow.open_run(out).cells)
    assert len(runs[0]) == 8 and not runs[0].truncated.any()
    assert runs[0].equals(runs[1])
    labels = cellflow.find_cells(sample.render(), "cytology", 0.4, segmenter="rgvf").cells
    assert all(dice(labels == labels[cell].max(), cell) > 0.9 for cell in sample.cells[:6])


@pytest.mark.slow
def test_crop_model_classifies_field_at_other_pixel_size(smear, tmp_path):
    rng = np.random.default_rng(0)
    for name, (diameter, nucleus) in {"normal": (48, 7), "abnormal": (26, 13)}.items():
        (tmp_path / "cells" / name).mkdir(parents=True)
        for index, (a, n) in enumerate(rng.uniform(0.85, 1.15, (12, 2)) * (diameter, nucleus)):
            sample = smear(1.12 * a, 1.12 * a, 0.2).add_cell(0.56 * a, 0.56 * a, a, n)
            tifffile.imwrite(tmp_path / "cells" / name / f"{index}.tif", sample.render())
    model = tmp_path / "pap.model"
    cellflow.train(tmp_path / "cells", model, pipeline="cervical-cell", mpp=0.2, workers=1)
    sample = smear(220, 300, 0.5)
    for x in (50, 150, 250):
        sample.add_cell(50, x, 48, 7).add_cell(160, x, 26, 13)
    tifffile.imwrite(tmp_path / "field.tif", sample.render())
    cellflow.run(tmp_path / "field.tif", tmp_path / "run", model=model, mpp=0.5, workers=1)
    assert cellflow.open_run(tmp_path / "run").cells["class"].tolist() == 3 * ["normal"] + 3 * [
        "abnormal"
    ]


@pytest.mark.parametrize("mpp", [None, 0.201])
@segmenters
@pytest.mark.slow
def test_herlev_dice(data, dice, mpp, segmenter):
    scores = []
    for path in sorted(data.glob("herlev/images/*/*.png"))[::6]:
        class_map = cv2.imread(str(data / "herlev/masks" / path.parent.name / path.name), 0)
        result = cellflow.find_cells(
            cv2.imread(str(path), cv2.IMREAD_COLOR_RGB), "cervical-cell", mpp, segmenter=segmenter
        )
        scores.append(
            [dice(result.nuclei > 0, class_map == 2), dice(result.cells > 0, class_map > 0)]
        )
    assert (np.mean(scores, axis=0) >= (0.91, 0.90)).all()


@segmenters
@pytest.mark.slow
def test_real_field_is_tiling_invariant(data, tmp_path, segmenter):
    path, options = data / "isbi2014/real/images/EDF005.jpg", {"model": "pap-bethesda"}
    if segmenter == "rgvf":
        options = {"pipeline": "cytology", "segmenter": segmenter}
    whole, tiled = (
        cellflow.run(path, tmp_path / str(side), tile_size=side, **options).cells
        for side in (2048, 300)
    )
    epithelial = whole if segmenter == "rgvf" else whole[whole["class"] != "other"]
    assert 40 < len(epithelial) < 65 and whole.equals(tiled)
