"""The real libraries with untrained weights. No test names a model that they would download."""

import importlib.util
import zipfile
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from cellflow_deep.blocks import BlockSegmenter

import cellflow
from cellflow import CellflowError
from cellflow.pipeline.config import StageConfig
from cellflow.stages import Cells, Patch
from cellflow.testing import check_stage

pytestmark = pytest.mark.slow


class Threshold(BlockSegmenter):
    """A threshold that depends on the window's size, as a network's output does."""

    model: str = ""

    def list_files(self):
        return []

    def get_input_channel_count(self):
        return 1

    def predict_labels(self, image):
        level = 0.4 + 0.1 * np.sin(image.size)
        return cv2.connectedComponents(np.uint8(image[..., 0] > level))[1]


def test_block_segmenter_is_tiling_invariant(field):
    wide = np.tile(field[0][:100], (1, 4, 1))
    results = check_stage(Threshold, parameters={"block_px": 64}, example=wide, skip=["worker"])
    assert {result.status for result in results} == {"passed"}


def test_cell_wider_than_margin_is_not_truncated():
    disc = cv2.circle(np.zeros((500, 500), np.uint8), (250, 250), 120, 200, -1)
    patch, stage = Patch.of(disc), Threshold(block_px=64)
    cells = stage.segment(patch, stage.survey([patch]))
    assert len(cells) == 1 and cells.masks["nucleus"].pixels.sum() == np.count_nonzero(disc)


class JitteredThreshold(Threshold):
    """Shifts its outlines by up to a pixel, depending on the window."""

    def predict_labels(self, image):
        shift = np.random.default_rng(int(image.sum()) + image.size).integers(-1, 2, 2)
        return np.roll(np.pad(super().predict_labels(image), 1), shift, (0, 1))[1:-1, 1:-1]


def draw_boundary_discs(seed):
    """Draw discs on edges and corners of 64-pixel blocks, and at the limits of the zones."""
    rng, image = np.random.default_rng(seed), np.zeros((300, 300), np.uint8)
    centres = np.mgrid[32:280:32, 32:280:32].reshape(2, -1).T
    centres += rng.choice([0, 0, 0, 1, -1, 4, -4, 12], centres.shape)
    for centre in centres.tolist():
        cv2.circle(image, centre, 4, int(rng.integers(180, 220)), -1)
    return Patch.of(image), len(centres)


@pytest.mark.parametrize("seed", range(8))
def test_cell_on_block_boundary_is_found_once(seed):
    stage, (patch, count) = JitteredThreshold(block_px=64), draw_boundary_discs(seed)
    anchors = stage.segment(patch, stage.survey([patch])).anchors
    assert len(anchors) == len(np.unique(np.rint(anchors / 32), axis=0)) == count


@pytest.mark.parametrize("stored", [{}, {"seams": False}, {"seams": True}])
def test_stored_seams_parameter_loads_with_released_fingerprint(stored):
    description = {"name": "cellpose", "version": 1, "parameters": {"model": "cpsam"} | stored}
    assert (
        StageConfig.restore("segmenter", description).compute_fingerprint("") == "9b4a6bcdeafb4721"
    )


@pytest.mark.parametrize("name", ["cellpose", "stardist"])
def test_missing_model_or_library_is_reported(name, field):
    with pytest.raises(CellflowError, match="needs the setting 'model'"):
        cellflow.find_cells(field[0], segmenter=name)
    message = "is neither" if importlib.util.find_spec(name) else rf"cellflow-deep\[{name}\]"
    with pytest.raises(CellflowError, match=message):
        cellflow.find_cells(field[0], segmenter=name, settings={f"{name}.model": "unheard-of"})


def normalize_planes(stage, patch, planes=("haematoxylin",)):
    survey, image = stage.survey([patch]), np.dstack([patch.channel(name) for name in planes])
    return ((image - survey["low"]) / survey["range"]).astype(np.float32).squeeze()


def assert_same_cells(stage, patch, labels):
    ours, theirs = stage.segment(patch, stage.survey([patch])), Cells.from_labels(nucleus=labels)
    assert len(theirs) > 0
    np.testing.assert_array_equal(ours.masks["nucleus"].boxes, theirs.masks["nucleus"].boxes)
    np.testing.assert_array_equal(ours.masks["nucleus"].pixels, theirs.masks["nucleus"].pixels)


@pytest.fixture(scope="module")
def small():
    pytest.importorskip("cellpose.vit", reason="needs cellpose")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).parent)
        yield importlib.import_module("small_cellpose")


@pytest.fixture(scope="module")
def cellpose_parameters(small, tmp_path_factory):
    from cellpose.vit import CPSAM

    torch.manual_seed(0)
    with small.patch_small_encoder():
        network = CPSAM()
    # Flows towards the middle of each 8-pixel token, so that random ones still gather objects.
    inwards = torch.linspace(3, -3, 8)
    network.out.bias.data.view(3, 8, 8)[:2] = torch.stack(
        torch.meshgrid(inwards, inwards, indexing="ij")
    )
    network.save_model(path := tmp_path_factory.mktemp("cellpose") / "untrained")
    return {"model": str(path), "flow_threshold": 0, "cellprob_threshold": -100}


@pytest.mark.parametrize("planes", [(), ("haematoxylin",)])
def test_cellpose_matches_library(small, cellpose_parameters, field, planes):
    from cellflow_deep import devices
    from cellpose.models import CellposeModel

    stage = small.SmallCellpose(**cellpose_parameters, planes=planes)
    stage.setup()
    patch = Patch.of(field[0][:96, :120])
    image = normalize_planes(stage, patch, planes or ("red", "green", "blue"))
    thresholds = {key: value for key, value in cellpose_parameters.items() if key != "model"}
    use_bfloat16 = devices.has_bfloat16(torch.device("cpu"))
    with small.patch_small_encoder():
        library = CellposeModel(pretrained_model=stage.model, use_bfloat16=use_bfloat16)
    labels = library.eval(image, normalize=False, **thresholds)[0]
    assert_same_cells(stage, patch, labels)
    assert not np.array_equal(labels, library.eval(-image, normalize=False, **thresholds)[0])


def test_cellpose_contract(small, cellpose_parameters, field):
    options = {"parameters": cellpose_parameters, "example": field[0][:48, :48]}
    check_stage(small.SmallCellpose, **options, skip=["speed"])


def test_cellpose_pretrained_model_loads_from_cache(
    small, cellpose_parameters, tmp_path, monkeypatch
):
    monkeypatch.setattr("cellpose.models.MODEL_DIR", tmp_path)
    monkeypatch.setattr("cellpose.utils.download_url_to_file", None)
    cached = Path(cellpose_parameters["model"]).copy(tmp_path / "cpsam")
    stage = small.SmallCellpose(model="cpsam")
    assert stage.pins() == small.SmallCellpose(**cellpose_parameters).pins() | {"model": "cpsam"}
    stage.setup()
    assert stage._network.pretrained_model == str(cached)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ({"output.2.weight": torch.zeros(1)}, "CP3 models are not compatible"),
        ("text", "cannot load"),
    ],
)
def test_cellpose_rejects_invalid_weights(small, tmp_path, weights, message):
    torch.save(weights, tmp_path / "weights")
    with pytest.raises(CellflowError, match=message):
        small.SmallCellpose(model=str(tmp_path / "weights")).setup()


@pytest.fixture(scope="module")
def stardist_model(tmp_path_factory):
    models = pytest.importorskip("stardist.models", reason="needs stardist and tensorflow")
    import keras

    keras.utils.set_random_seed(0)
    config = models.Config2D(n_rays=8, grid=(2, 2), unet_n_depth=1, unet_n_filter_base=4)
    model = models.StarDist2D(config, "untrained", tmp_path_factory.mktemp("stardist"))
    distances = model.keras_model.get_layer("dist")
    distances.bias.assign(np.full(8, 6, np.float32))  # or every polygon would be a point
    model.keras_model.save_weights(str(model.logdir / "weights_best.h5"))
    return model


def test_stardist_matches_library(stardist_model, field):
    from cellflow_deep.stardist_stage import StarDist

    stage = StarDist(model=str(stardist_model.logdir), prob_threshold=0.3)
    stage.setup()
    patch = Patch.of(field[0][:60, :90])
    labels = stardist_model.predict_instances(normalize_planes(stage, patch), prob_thresh=0.3)[0]
    assert_same_cells(stage, patch, labels)


def test_stardist_contract(stardist_model, field):
    parameters = {"model": str(stardist_model.logdir), "prob_threshold": 0.3}
    check_stage("stardist", parameters=parameters, example=field[0][:48, :48], skip=["speed"])


def test_stardist_across_block_boundaries(stardist_model, field):
    from cellflow_deep.stardist_stage import StarDist

    stage = StarDist(model=str(stardist_model.logdir), prob_threshold=0.3, block_px=64)
    stage.setup()
    patch = Patch.of(field[0][:66, :70])  # small enough for every view to cover it
    labels = stardist_model.predict_instances(normalize_planes(stage, patch), prob_thresh=0.3)[0]
    ours, theirs = stage.segment(patch, stage.survey([patch])), Cells.from_labels(nucleus=labels)
    assert sorted(ours.anchors.tolist()) == sorted(theirs.anchors.tolist()) != []


def test_stardist_pretrained_model_is_fetched_and_pinned(stardist_model, tmp_path, monkeypatch):
    from cellflow_deep.stardist_stage import StarDist
    from csbdeep.models import register_model

    monkeypatch.setenv("KERAS_HOME", str(tmp_path))
    monkeypatch.setattr("keras.src.backend.config._KERAS_DIR", str(tmp_path))
    with zipfile.ZipFile(tmp_path / "served.zip", "w") as archive:
        for path in stardist_model.logdir.iterdir():
            archive.write(path, path.name)
    register_model(type(stardist_model), "served", (tmp_path / "served.zip").as_uri(), None)
    local = StarDist(model=str(stardist_model.logdir))
    assert StarDist(model="served").pins() == local.pins() | {"model": "served"}
