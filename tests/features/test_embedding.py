import cv2
import numpy as np
import pandas as pd
import pytest
from scipy.spatial import KDTree
from support.images import draw_nuclei, generate_centres, write_image

import cellflow
from cellflow.features.embedding import Embedding
from cellflow.segment.net.grid import NetworkGrid
from cellflow.segment.net.network import Network, get_shipped_path
from cellflow.segment.net.pooling import pool_features
from cellflow.stages import Masks, Patch, make_segmenter
from cellflow.training.config import TrainingConfig

SHAPE = 200, 330


@pytest.fixture
def forward_passes(monkeypatch):
    """A list that gains the network of each forward pass."""
    networks, predict_image = [], Network.predict_image

    def record_call(self, *arguments):
        networks.append(self)
        return predict_image(self, *arguments)

    monkeypatch.setattr(Network, "predict_image", record_call)
    return networks


def segment_and_embed(segmenter, patch):
    extractor = Embedding().bind_segmenter(segmenter)
    surveys = segmenter.survey([patch]), extractor.survey([patch])
    cells = segmenter.segment(patch, surveys[0])
    return cells, extractor.measure(patch, cells, surveys[1])


@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_pooling_equals_the_mean_of_the_upsampled_features(dtype):
    rng, grid = np.random.default_rng(0), NetworkGrid((40, 50), (7, 17), 12, 16)
    features, projection = rng.integers(256, size=(16, 20, 5)).astype(dtype), rng.random((6, 2))
    labels = cv2.resize(rng.choice([0, 1, 3], (8, 10)).astype(np.uint8), (50, 40), None, 0, 0, 0)
    upsampled = features.repeat(3, 0).repeat(3, 1)[7:47, 5:55].astype(float)
    means = np.array([upsampled[labels == label].mean(axis=0) for label in (1, 3)])
    actual = pool_features(features, grid, Masks.from_labels(labels), np.float32(projection))
    np.testing.assert_allclose(actual[::2], means @ projection[:-1] + projection[-1], rtol=1e-5)
    assert np.isnan(actual[1]).all()


@pytest.mark.parametrize("size", ["small", "medium", "large"])
def test_embedding_reuses_the_segmenters_forward_pass(size, forward_passes):
    patch = Patch.of(draw_nuclei(90, 120), mpp=0.5)
    cells, values = segment_and_embed(make_segmenter("net", size=size), patch)
    assert len(forward_passes) == 1
    assert values.shape == (len(generate_centres(90, 120)), len(Embedding().columns()))
    extractor = Embedding().bind_segmenter(make_segmenter("net", size=size))
    patch = Patch.of(patch.pixels.copy(), mpp=0.5)
    np.testing.assert_array_equal(
        extractor.measure(patch, cells, extractor.survey([patch])), values
    )
    assert len(forward_passes) == 2


@pytest.mark.parametrize(
    ("name", "parameters"),
    [("watershed", {}), ("net", {"size": "v1"}), ("net", {"weights": get_shipped_path("stain")})],
)
def test_other_segmenters_get_the_default_network(name, parameters):
    patch = Patch.of(draw_nuclei(90, 120), mpp=0.5)
    cells, values = segment_and_embed(make_segmenter(name, **parameters), patch)
    assert len(cells) == len(generate_centres(90, 120))
    expected = Embedding().measure(patch, cells, Embedding().survey([patch]))
    np.testing.assert_array_equal(values, expected)


def test_modified_array_is_not_served_from_the_cache():
    pixels = draw_nuclei(90, 120)
    labels = cellflow.find_cells(pixels, mpp=0.5).nuclei
    before = cellflow.measure(pixels, labels, "embedding", mpp=0.5)
    pixels[:] = 230
    assert not cellflow.measure(pixels, labels, "embedding", mpp=0.5).equals(before)


@pytest.mark.parametrize(
    ("keywords", "expected"),
    [({}, True), ({"features": "shape"}, False), ({"pipeline": "fluorescence"}, False)],
)
def test_training_adds_the_embedding_to_histology(keywords, expected):
    pipeline = TrainingConfig(data="labels.csv", **keywords).resolve_pipeline()
    assert ("embedding" in [config.name for config in pipeline.extractors]) == expected


@pytest.mark.slow
def test_tissue_cells_takes_one_pass_per_tile_and_is_independent_of_tiling(
    tmp_path, forward_passes
):
    image = write_image(tmp_path / "a.tif", draw_nuclei(*SHAPE), mpp=0.5)
    tiled = cellflow.run(image, tmp_path / "tiled", model="tissue-cells", tile_size=128)
    assert len(forward_passes) == tiled.status["tiles"]["computed"] == 6
    cellflow.run(image, tmp_path / "whole")
    on_stored_masks = cellflow.run(image, tmp_path / "whole", model="tissue-cells").cells
    assert len(on_stored_masks) == len(generate_centres(*SHAPE))
    assert on_stored_masks.equals(tiled.cells)
    probabilities = on_stored_masks[["p_epithelial", "p_inflammatory", "p_stromal"]]
    np.testing.assert_allclose(probabilities.sum(axis=1), 1, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("size", "min_accuracy"), [("small", 0.6), ("medium", 0.7), ("large", 0.7)]
)
def test_tissue_cells_types_marked_nuclei_at_each_size(tmp_path, data, size, min_accuracy):
    points = pd.read_csv(data / "brca_m2c/points.csv")
    name = min(name for name in points.image if name.startswith("images/val_"))
    points, settings = points[points.image == name], {"net.size": size}
    image = data / "brca_m2c" / name
    cells = cellflow.run(image, tmp_path, model="tissue-cells", mpp=0.5, settings=settings).cells
    distances, nearest = KDTree(cells[["x", "y"]]).query(points[["x", "y"]])
    is_correct = cells["class"].to_numpy()[nearest] == points["class"].to_numpy()
    assert is_correct[distances < 6].mean() > min_accuracy


@pytest.mark.slow
def test_tissue_cells_separates_tumour_from_other_cells_in_an_immunostain(tmp_path, data):
    paths = sorted(data.glob("ki67/images/*7.jpg"))  # held out of training
    cells = cellflow.run(paths, tmp_path, model="tissue-cells", mpp=0.4).cells
    points = pd.read_csv(data / "ki67/points.csv")
    for name, rows in cells.groupby("image", observed=True):
        tree = KDTree(points.loc[points.image == f"images/{name}", ["x", "y"]])
        cells.loc[rows.index, "distance_um"] = 0.4 * tree.query(rows[["x", "y"]])[0]
    is_epithelial = cells["class"] == "epithelial"
    assert is_epithelial[cells.distance_um < 3].mean() > 0.9
    # Only tumour cells are marked, so most cells far from every point are of another class.
    assert is_epithelial[cells.distance_um > 15].mean() < 0.5
