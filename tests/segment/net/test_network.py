import hashlib
import os
import subprocess
import sys

import numpy as np
import pytest

from cellflow.segment.net import inputs, network
from cellflow.segment.net.grid import NetworkGrid
from cellflow.segment.net.stage import Net


@pytest.mark.parametrize("precision", ["float32", "int8"])
@pytest.mark.parametrize("name", ["stain", "stain-v2-small", "stain-v2-medium", "stain-v2-large"])
def test_bands_give_the_same_outputs(monkeypatch, name, precision):
    pixels = np.random.default_rng(0).integers(256, size=(800, 64, 3), dtype=np.uint8)
    stain = network.load_network(network.get_shipped_path(name, precision))
    stride_px = stain.config.stride_px
    arguments = pixels, NetworkGrid((800, 64), (0, 0), stride_px, stride_px)
    expected = stain.predict_image(*arguments, inputs.compute_stain_planes)
    monkeypatch.setattr(network, "_BAND_PIXELS", dict.fromkeys(network._BAND_PIXELS, 20_000))
    np.testing.assert_equal(stain.predict_image(*arguments, inputs.compute_stain_planes), expected)


@pytest.mark.parametrize(
    ("precision", "digest"), [("float32", "58d6a4ddc7926030"), ("int8", "7aaa23e20768fd09")]
)
def test_released_weights_are_unchanged(precision, digest):
    """Models and run directories identify shipped weights by the stage's parameters alone."""
    paths = (network.get_shipped_path(name, precision) for name in ("fluorescence", "pap", "stain"))
    content = b"".join(path.read_bytes() for path in paths)
    assert (Net.version, hashlib.sha256(content).hexdigest()[:16]) == (1, digest)


@pytest.mark.slow
def test_inference_imports_no_pytorch_and_disables_telemetry_first():
    code = """
import os, sys, numpy, cellflow
class ImportObserver:
    def find_spec(self, name, *_):
        if name == "onnxruntime":
            print(os.environ["ORT_DISABLE_TELEMETRY"])
sys.meta_path.insert(0, ImportObserver())
cellflow.find_cells(numpy.zeros((40, 40, 3), "u1"))
assert "torch" not in sys.modules
"""
    environment = {key: os.environ[key] for key in os.environ.keys() - {"ORT_DISABLE_TELEMETRY"}}
    output = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert output == "1\n"


def test_shipped_weights_are_under_25_mb():
    assert sum(path.stat().st_size for path in network.WEIGHTS_DIRECTORY.iterdir()) < 25e6
