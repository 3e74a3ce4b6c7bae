import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from cellflow_deep.net import targets, weights
from cellflow_deep.net.cli import main
from cellflow_deep.net.quantization import build_int8_model
from cellflow_deep.net.unet import OFFSET_UNIT_PX, UNet
from click.testing import CliRunner

import cellflow
from cellflow.segment.net.network import Network, get_shipped_path

pytestmark = pytest.mark.slow
RED, BACKGROUND = (190, 40, 40), (240, 240, 240)


def run_command(*arguments, exit_code=0):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result.output


def write_example(directory, name, pixels, mask):
    image = pixels[..., ::-1] if pixels.ndim == 3 else pixels
    for subdirectory, array in (("images", image), ("masks", mask)):
        (directory / subdirectory).mkdir(parents=True, exist_ok=True)
        cv2.imwrite(str(directory / subdirectory / f"{name}.png"), array)


def draw_discs(seed, side=160):
    labels = np.zeros((side, side), np.uint16)
    centres = np.mgrid[16 : side - 8 : 26, 16 : side - 8 : 26].reshape(2, -1).T
    centres += np.random.default_rng(seed).integers(-4, 5, centres.shape)
    for label, centre in enumerate(centres, 1):
        cv2.circle(labels, centre.tolist(), 6, label, -1)
    return labels


def render_labels(labels, colours=(BACKGROUND, RED)):
    return cv2.blur(np.uint8(colours)[np.sign(labels)], (2, 2))


def test_tuned_weights_detect_discs_that_the_shipped_ones_reject_as_red_cells(tmp_path):
    for seed in range(2):
        write_example(tmp_path / "data", seed, render_labels(draw_discs(seed)), draw_discs(seed))
    out, labels = tmp_path / "red.onnx", draw_discs(9)
    run_command("tune", tmp_path / "data", "--mpp", 0.5, "--steps", 80, "--out", out)
    before, after = (
        cellflow.find_cells(render_labels(labels), mpp=0.5, segmenter="net", settings=settings)
        for settings in ({}, {"net.weights": out})
    )
    assert len(before) < labels.max() / 2
    assert len(after) == labels.max()


def test_float_and_int8_graphs_match_the_network(tmp_path):
    torch.manual_seed(0)
    network = UNet([16, 32, 32, 48], [1, 2, 0, 3], [0, 2, 1], in_channels=2, class_count=3)
    planes = torch.rand(32, 2, 48, 64)
    for _ in range(10):  # updates the batch statistics
        network(planes[:4])
    maps, features = (output.detach().numpy() for output in network.eval()(planes))
    features = features.transpose(0, 2, 3, 1)
    models = {
        0.005: weights.build_float_model(network, with_features=True),
        0.05: build_int8_model(network, planes, rgb_input=False, with_features=True),
    }
    for tolerance, model in models.items():
        path = tmp_path / f"{tolerance}.onnx"
        weights.save_model(model, path, signal="fluorescence", config={"stride_px": 16})
        stored = Network(path)
        actual_maps, actual_features = stored._run_session(planes.numpy())
        assert stored.config.stride_px == 16
        assert np.abs(actual_maps - maps).mean() < tolerance * maps.std()
        errors = actual_features * stored.config.feature_scale - features
        assert np.abs(errors).mean() < tolerance * features.std()
    loaded, config = weights.load_network(tmp_path / "0.005.onnx")
    assert config == {"stride_px": 16}
    np.testing.assert_allclose(loaded(planes)[0].detach(), maps, atol=2e-3)


@pytest.mark.parametrize("name", ["stain", "fluorescence", "pap"])
def test_format_1_weights_load_into_pytorch(name):
    network, _ = weights.load_network(get_shipped_path(name))
    planes = torch.rand(1, network.in_channels, 32, 40, generator=torch.manual_seed(0))
    expected = Network(get_shipped_path(name)).predict_batch(planes.numpy())
    np.testing.assert_allclose(network(planes)[0].detach(), expected, atol=1e-3)


def test_offset_targets_point_to_each_centroid():
    labels = np.zeros((80, 80), np.int32)
    labels[20:40, 10:30], labels[20:40, 30:70], labels[70:] = 1, 2, -1
    planes = targets.compute_targets(labels, zoom=1, weight=1, diameter_px=10).transpose(2, 0, 1)
    coverage, weight, distance, offset_y, offset_x, offset_weight, _ = planes
    rows, columns = np.nonzero(coverage)
    factor = OFFSET_UNIT_PX / offset_weight[rows, columns]
    np.testing.assert_allclose(rows + offset_y[rows, columns] * factor, 14.5, atol=1e-4)
    expected = np.where(columns < 15, 9.5, 24.5)
    np.testing.assert_allclose(columns + offset_x[rows, columns] * factor, expected, atol=1e-4)
    assert distance[14, 9] == 1 and distance[14, 14] == distance[14, 15] == 0
    assert weight[:35].all() and not weight[35:].any()


def test_fluorescence_and_pap_weights_are_tuned(tmp_path):
    write_example(tmp_path / "fluorescence", "a", np.uint8(draw_discs(0) > 0) * 200, draw_discs(0))
    regions = cv2.circle(np.zeros((120, 120), np.uint8), (60, 60), 50, 1, -1)
    cv2.circle(regions, (60, 60), 18, 2, -1)
    colours = np.uint8([BACKGROUND, (150, 180, 200), (70, 60, 120)])
    write_example(tmp_path / "pap", "a", colours[regions], regions)
    for signal in ("fluorescence", "pap"):
        out = tmp_path / f"{signal}.onnx"
        run_command("tune", tmp_path / signal, "--signal", signal, "--steps", 5, "--out", out)
        assert Network(out).signal == signal
        tuned, shipped = (weights.load_network(p)[0] for p in (out, get_shipped_path(signal)))
        assert not torch.equal(tuned.map_head.weight, shipped.map_head.weight)


def test_training_script_writes_weights_that_net_loads(tmp_path):
    write_example(tmp_path / "glioma", "a", render_labels(draw_discs(0)), draw_discs(0))
    script, out = Path(__file__).parents[3] / "tools/train_weights/train_v1.py", tmp_path / "a.onnx"
    without = [f"--without={name}" for name in ("monuseg/train", "consep/train", "dsb2018/colour")]
    subprocess.run(
        [sys.executable, script, tmp_path, *without, "--steps=3", "--out", out], check=True
    )
    assert Network(out).predict_batch(np.zeros((1, 3, 16, 24), "f4")).shape == (1, 5, 8, 12)


@pytest.mark.parametrize(
    ("mask", "options", "message"),
    [
        (None, [], "no image with outlines"),
        (np.zeros((160, 160), np.uint16), [], "all empty"),
        (draw_discs(0, side=100), [], "has shape (100, 100)"),
        (draw_discs(0), ["--signal", "pap"], "images of one cell"),
        (draw_discs(0), ["--start", get_shipped_path("pap")], "is for --signal pap"),
        (draw_discs(0), ["--start", get_shipped_path("stain", "int8")], "is in 8 bits"),
        (draw_discs(0), ["--start", "missing.onnx"], "is not a file"),
    ],
)
def test_invalid_input_is_a_usage_error(tmp_path, mask, options, message):
    if mask is not None:
        write_example(tmp_path, "a", render_labels(draw_discs(0)), mask)
    out = tmp_path / "a.onnx"
    assert message in run_command("tune", tmp_path, *options, "--out", out, exit_code=2)
    assert not out.exists()


@pytest.mark.parametrize("signal", ["stain", "fluorescence"])
def test_quantized_weights_find_the_same_nuclei(tmp_path, signal):
    colours = (BACKGROUND, (70, 40, 130)) if signal == "stain" else (5, 200)
    write_example(tmp_path / "data", "a", render_labels(draw_discs(0), colours), draw_discs(0))
    out, pixels = tmp_path / "int8.onnx", render_labels(draw_discs(1), colours)
    run_command("quantise", tmp_path / "data", "--signal", signal, "--out", out)
    expected, actual = (
        cellflow.find_cells(pixels, mpp=0.5, settings={"net.signal": signal, **settings})
        for settings in ({"net.precision": "float32"}, {"net.weights": out})
    )
    assert len(actual) == len(expected) == draw_discs(1).max()
    mismatch_count = np.sum((actual.nuclei > 0) != (expected.nuclei > 0))
    assert mismatch_count < 0.03 * np.sum(expected.nuclei > 0)
