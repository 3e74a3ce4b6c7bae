import json
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
import transformers
from cellflow_deep import hub
from safetensors.torch import load_file

import cellflow
from cellflow import CellflowError
from cellflow.pipeline.model import Model
from cellflow.testing import check_stage

TOKENS = {"hidden_size": 32, "num_hidden_layers": 4, "num_attention_heads": 2, "patch_size": 8}
STAGES = {"hidden_sizes": [8, 12, 16, 20], "depths": [1, 1, 1, 1]}
FAMILIES = {
    "dinov2": TOKENS,
    "dinov2_with_registers": TOKENS,
    "dinov3_vit": TOKENS | {"intermediate_size": 32},
    "vit": TOKENS | {"intermediate_size": 32},
    "resnet": STAGES,
    "convnext": STAGES,
    "convnextv2": STAGES,
}
pytestmark = pytest.mark.slow
OPTIONS = {"segmenter": "watershed", "features": "shape,deep"}


def save_untrained_network(directory, family="dinov2", seed=0):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(family, **FAMILIES[family])
    network = transformers.AutoModel.from_config(config).eval()
    network.save_pretrained(directory)
    return network


def make_settings(model, **parameters):
    return {f"deep.{k}": v for k, v in {"model": str(model), "side_px": 32, **parameters}.items()}


@pytest.fixture
def directory(tmp_path):
    save_untrained_network(tmp_path / "net")
    return tmp_path / "net"


def download_or_skip(name):
    try:
        return hub.get_snapshot(name, "")
    except CellflowError as error:
        pytest.skip(str(error))


def test_contract(directory):
    check_stage("deep", parameters={"model": str(directory), "side_px": 32}, skip=["speed"])


@pytest.mark.parametrize("family", FAMILIES)
def test_truncated_network_matches_full_network(family, tmp_path):
    network = save_untrained_network(tmp_path, family)
    pixels = np.random.default_rng(0).integers(160, 256, (32, 32, 3), np.uint8)
    left = np.broadcast_to(np.arange(32) < 16, (32, 32)).astype(int)
    settings = make_settings(tmp_path, layers=2, turns=1, bfloat16=False)
    row = cellflow.measure(pixels, left, "deep", cells=np.ones_like(left), settings=settings)

    image = (pixels / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    options = {"interpolate_pos_encoding": True} if family == "vit" else {}
    with torch.no_grad():
        inputs = torch.tensor(image.transpose(2, 0, 1)[None], dtype=torch.float32)
        state = network(inputs, output_hidden_states=True, **options).hidden_states[2][0]
    if state.ndim == 2:
        state = torch.nn.functional.layer_norm(state, [32])
        summary, grid = state[0], state[-16:].reshape(4, 4, 32)
    else:
        summary, grid = state.mean((1, 2)), state.permute(1, 2, 0)
    expected = torch.cat([summary, grid[:, :2].mean((0, 1)), grid[:, 2:].mean((0, 1))])
    np.testing.assert_allclose(row.iloc[0], expected, atol=2e-4)


def test_eight_turns_are_rotation_invariant(directory, field):
    pixels, labels = field[0][:48, :48], field[1][:48, :48]
    settings = make_settings(directory, turns=8, bfloat16=False)
    first, second = (
        cellflow.measure(np.rot90(pixels, n), np.rot90(labels, n), "deep", settings=settings)
        for n in (0, 1)
    )
    np.testing.assert_allclose(first, second, atol=1e-4)


def test_fluorescence_gain_does_not_change_features(directory, field):
    fluorescence = 255 - field[0][..., 1].astype(np.uint16) - 40
    dim, bright = (
        cellflow.measure(
            fluorescence * gain, field[1], "deep", settings=make_settings(directory, bfloat16=False)
        )
        for gain in (np.uint16(2), np.uint16(200))
    )
    np.testing.assert_allclose(dim, bright, atol=1e-3)


def test_model_accepts_moved_weights_and_rejects_changed_ones(directory, points, tmp_path, client):
    path, images = tmp_path / "cells.model", points.parent / "images"
    options = OPTIONS | {"folds": 0, "client": client}
    trained = cellflow.train(points, path, settings=make_settings(directory), **options)
    assert trained.card.classifier == "kernel-fusion"
    first = cellflow.run(images, tmp_path / "out", model=path, client=client).cells
    tiled = cellflow.run(images, tmp_path / "tiled", model=path, client=client, tile_size=100)
    pd.testing.assert_frame_equal(first, tiled.cells, check_exact=True)

    moved = shutil.move(directory, tmp_path / "moved")
    with pytest.raises(CellflowError, match="set model to where it is now"):
        cellflow.run(images, tmp_path / "out", model=path)
    [table, *_] = (tmp_path / "out" / "cells").iterdir()
    written = table.stat().st_mtime_ns
    settings = {"deep.model": str(moved)}
    cellflow.run(images, tmp_path / "out", model=path, settings=settings, client=client)
    assert table.stat().st_mtime_ns == written

    save_untrained_network(directory, seed=1)
    with pytest.raises(CellflowError, match="do not match the recorded digest"):
        cellflow.run(images, tmp_path / "out", model=path)


def test_changed_weights_recompute_features(directory, points, tmp_path, client):
    image, options = (
        points.parent / "images/0.tif",
        OPTIONS | {"settings": make_settings(directory), "client": client},
    )
    before = cellflow.run(image, tmp_path / "out", **options).cells.filter(like="_deep")
    save_untrained_network(directory, seed=1)
    after = cellflow.run(image, tmp_path / "out", **options)
    assert after.status["tiles"]["computed"] == 0
    assert not np.allclose(before, after.cells.filter(like="_deep"))


def test_invalid_models_and_settings_are_rejected(directory, field, monkeypatch):
    def assert_rejected(message, model=directory, **parameters):
        with pytest.raises(CellflowError, match=message):
            cellflow.measure(*field[:2], "deep", settings=make_settings(model, **parameters))

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    assert_rejected("is not a directory, is not in the Hugging Face cache", "no/such/model")
    assert_rejected("layers must be from 1 to 4", layers=5)
    assert_rejected("multiple of 8", side_px=36)
    config = json.loads((directory / "config.json").read_text())
    (directory / "config.json").write_text(json.dumps(config | {"hidden_size": 64}))
    assert_rejected("do not fit")
    (directory / "config.json").write_text(json.dumps(config | {"model_type": "bert"}))
    assert_rejected("the model is a bert")
    (directory / "config.json").write_text("{")
    assert_rejected("damaged")
    (directory / "model.safetensors").rename(directory / "pytorch_model.bin")
    assert_rejected("pickle")


def test_remote_code_is_never_run(directory, field):
    config = json.loads((directory / "config.json").read_text())
    config["auto_map"] = {"AutoModel": "own.Model", "AutoConfig": "own.Config"}
    (directory / "config.json").write_text(json.dumps(config))
    (directory / "own.py").write_text("raise SystemExit")
    assert (
        cellflow.measure(*field[:2], "deep", settings=make_settings(directory))
        .notna()
        .all(axis=None)
    )


def test_timm_weight_conversion_classifies_cat():
    """timm's classification head on our features verifies the mapping of parameter names."""
    cat = pytest.importorskip("skimage.data").chelsea()[:, 75:375]
    head = load_file(download_or_skip("timm/resnet18.a1_in1k") / "model.safetensors")
    settings = make_settings("timm/resnet18.a1_in1k", side_px=224, layers=4, turns=1, margin_px=0)
    row = cellflow.measure(cat, np.ones(cat.shape[:2], int), "deep", settings=settings)
    scores = head["fc.weight"].numpy() @ row.filter(like="_crop_").iloc[0] + head["fc.bias"].numpy()
    assert scores.argmax() in range(281, 286)


def test_dinov2_is_pinned_and_runs_offline(points, tmp_path, monkeypatch, client):
    commit, path = download_or_skip("facebook/dinov2-small").name, tmp_path / "cells.model"
    settings = {"deep.side_px": 56, "deep.layers": 2, "deep.turns": 1}
    trained = cellflow.train(
        points, path, None, client, classifier="pca-svm", settings=settings, **OPTIONS
    )
    assert trained.card.scores["accuracy"] > 0.9
    pins = Model.load(path).card.pipeline["extractors"][1]["parameters"]
    assert pins["revision"] == commit and len(pins["digest"]) == 64
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    command = "run", points.parent / "images", "--model", path, "--out", tmp_path / "out"
    subprocess.run([sys.executable, "-m", "cellflow", *command, "--workers", "2"], check=True)
    assert set(cellflow.open_run(tmp_path / "out").cells["class"]) == {"coarse", "fine"}


def test_planning_imports_no_torch(directory):
    script = (
        "import sys; from cellflow.pipeline.resolved import ResolvedPipeline;"
        f"ResolvedPipeline.choose('cervical-deep', None, settings={make_settings(directory)!r});"
        "assert not {'torch', 'transformers'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
