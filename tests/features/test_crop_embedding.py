import cv2
import numpy as np
import pandas as pd
import pytest
from scipy.special import logit, softmax
from support.pap import Smear

import cellflow
from cellflow.features.embedding import Embedding
from cellflow.segment.net.network import get_shipped_path, load_network
from cellflow.stages import Cells, Masks, Patch

LEUKOCYTE_CLASSES = ["neutrophil", "eosinophil", "basophil", "lymphocyte", "monocyte"]


def embed_cells(network, pixels, masks, mpp, survey_mpp=None):
    cells = Cells.from_labels(**{name: np.int32(mask) for name, mask in masks.items()})
    stage, patch = Embedding(network=network), Patch.of(pixels, mpp=mpp)
    return stage.measure(patch, cells, {"mpp": survey_mpp or mpp})


def draw_cell(mpp, diameter=40, nucleus=8):
    sample = Smear(120, 120, mpp).add_cell(60, 60, diameter, nucleus)
    return sample.render(), {"nucleus": sample.nuclei[0], "cell": sample.cells[0]}


@pytest.mark.parametrize("network", ["pap", "blood"])
def test_embedding_depends_on_the_cell_more_than_on_resolution_or_tint(network):
    pixels, masks = draw_cell(0.5)
    expected = embed_cells(network, pixels, masks, 0.5)
    other_cell = embed_cells(network, *draw_cell(0.5, diameter=18, nucleus=13), 0.5)
    finer = embed_cells(network, *draw_cell(0.25), 0.25)
    tinted = embed_cells(network, np.uint8(pixels * [0.9, 0.8, 0.65]), masks, 0.5)
    assert expected.shape == (1, 128)
    limit = 0.5 * np.linalg.norm(other_cell - expected)
    assert np.linalg.norm(finer - expected) < limit
    assert np.linalg.norm(tinted - expected) < limit


def test_only_ambiguous_pap_cells_are_averaged_over_rotations():
    cells = [draw_cell(0.4, size, nucleus)[0] for size in (20, 30, 45) for nucleus in range(6, 17)]
    crops = np.stack(cells)[:, 106:202, 100:196]
    embedder = Embedding(network="pap").embedder
    network = load_network(get_shipped_path("pap-embedding", "int8"))
    views = np.stack([network.predict_batch(np.rot90(crops, turns, (1, 2))) for turns in range(4)])
    probabilities = softmax(views[0, :, :4], axis=1)[:, 1:3].sum(axis=1, keepdims=True)
    is_ambiguous = abs(logit(probabilities)) < 1.5
    assert 0 < is_ambiguous.sum() < len(crops)
    expected = np.where(is_ambiguous, views.mean(axis=0), views[0])
    np.testing.assert_allclose(embedder.embed_crops(crops), expected, atol=1e-4)
    single_rows = [embedder.embed_crops(crop[None])[0] for crop in crops]
    np.testing.assert_array_equal(single_rows, embedder.embed_crops(crops))


def test_cell_without_the_crop_region_has_null_values():
    pixels, masks = draw_cell(0.5)
    nuclei = Masks.from_crops([(0, 0, np.ones((3, 3))), (0, 0, masks["nucleus"])])
    regions = Masks.from_crops([(0, 0, np.zeros((0, 0))), (0, 0, masks["cell"])])
    cells = Cells.from_masks(nucleus=nuclei, cell=regions)
    values = Embedding(network="blood").measure(Patch.of(pixels), cells, {})
    assert np.isnan(values[0]).all()
    np.testing.assert_array_equal(values[1:], embed_cells("blood", pixels, masks, None))


@pytest.mark.slow
def test_leukocytes_model_finds_mostly_neutrophils_in_another_laboratory(data, tmp_path):
    paths = sorted(data.glob("blood/bccd/images/*.jpg"))[::3]
    cells = cellflow.run(paths, tmp_path, model="leukocytes").cells
    assert list(cells.filter(regex="^p_")) == [f"p_{name}" for name in LEUKOCYTE_CLASSES]
    fractions = cells["class"].value_counts(normalize=True)
    assert fractions["neutrophil"] > 0.5 and fractions["eosinophil"] < 0.2


@pytest.mark.slow
def test_pap_model_flags_held_out_high_grade_cells_at_any_bit_depth(data, tmp_path):
    points = pd.read_csv(data / "cric/points.csv")
    points = points[points["group"].rank(method="dense") % 5 == 1]  # the test fields
    is_high_grade = points["class"].isin(["ASC-H", "HSIL", "SCC"])
    fractions = is_high_grade.groupby(points["image"]).mean()
    normal_fractions = (points["class"] == "NILM").groupby(points["image"]).mean()
    (tmp_path / "in").mkdir()
    for name, image in {"high": fractions.idxmax(), "normal": normal_fractions.idxmax()}.items():
        pixels = cv2.imread(str(data / "cric" / image))
        cv2.imwrite(str(tmp_path / f"in/{name}.png"), pixels)
        cv2.imwrite(str(tmp_path / f"in/{name}-12.png"), pixels.astype(np.uint16) << 4)
    run = cellflow.run(tmp_path / "in", tmp_path / "out", model="pap-bethesda", mpp=0.4)
    images = pd.read_csv(tmp_path / "out/images.csv", index_col="image")
    high, normal = images.loc["high.png"], images.loc["normal.png"]
    assert high["screening_score"] > max(normal["screening_score"], 0)
    assert high["count_high-grade"] > 0 and normal["count_high-grade"] <= 1
    is_squamous = (run.cells["image"] == "normal.png") & (run.cells["class"] != "other")
    assert normal["squamous_cell_count"] == is_squamous.sum() > 0
    assert images.loc["high-12.png", "count_high-grade"] == pytest.approx(
        high["count_high-grade"], abs=1
    )
