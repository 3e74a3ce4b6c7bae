"""Convert networks to and from the ONNX files that `net` runs."""

import io
import json
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper

from cellflow.stages import CellflowError
from cellflow_deep.net.unet import UNet

PLANES_INPUT, RGB_INPUT = "planes", "colours"
"""Stored names of a graph's input: float32 (n, channel, y, x), or uint8 RGB (n, y, x, 3)."""
_FORMAT_VERSION = 2
_FLOAT16_SUFFIX, _WRAPPER_PREFIX = ".half", "network."
_FORMAT_1_NAMES = {
    r"^fine\.": "encoder.0.0.",
    r"^middle\.": "encoder.1.",
    r"^coarse\.": "encoder.2.",
    r"^fine_out\.": "decoder.0.0.",
    r"^middle_out\.": "decoder.1.0.",
    r"^from_middle\.": "projections.0.",
    r"^from_coarse\.": "projections.1.",
    r"^head\.": "map_head.",
    r"\.conv\.": ".0.",
}


class _ExportWrapper(torch.nn.Module):
    def __init__(self, network: UNet, with_features: bool) -> None:
        super().__init__()
        self.network, self.with_features = network, with_features

    def forward(self, planes: torch.Tensor) -> tuple[torch.Tensor, ...]:
        maps, features = self.network(planes)
        return (maps, features.permute(0, 2, 3, 1)) if self.with_features else (maps,)


def build_float_model(network: UNet, *, with_features: bool = False) -> onnx.ModelProto:
    """Return a float32 graph whose weights are stored as float16. Folds `network` in place."""
    buffer, side = io.BytesIO(), 2 * network.stride_px
    with warnings.catch_warnings(action="ignore"):  # the tracing exporter is deprecated
        torch.onnx.export(
            _ExportWrapper(network.fold_batch_norm(), with_features).eval(),
            (torch.zeros(1, network.in_channels, side, side),),
            buffer,  # type: ignore[arg-type]
            input_names=[PLANES_INPUT],
            dynamic_axes={PLANES_INPUT: {0: "n", 2: "y", 3: "x"}},
            opset_version=17,
            dynamo=False,
        )
    return _store_as_float16(onnx.load_from_string(buffer.getvalue()))


def _store_as_float16(model: onnx.ModelProto) -> onnx.ModelProto:
    """Halve the size of a float32 model in place. Its weights are cast back when it is loaded."""
    for tensor in model.graph.initializer:
        name, values = tensor.name, numpy_helper.to_array(tensor).astype(np.float16)
        tensor.CopyFrom(numpy_helper.from_array(values, name + _FLOAT16_SUFFIX))
        cast = helper.make_node("Cast", [name + _FLOAT16_SUFFIX], [name], to=onnx.TensorProto.FLOAT)
        model.graph.node.insert(0, cast)
    return model


def read_config(model: onnx.ModelProto) -> dict[str, Any]:
    """Return the fields of the segmenter's `NetworkConfig` that the model stores."""
    metadata = {entry.key: entry.value for entry in model.metadata_props}
    return json.loads(metadata.get("config", "{}"))


def save_model(
    model: onnx.ModelProto, path: Path, *, signal: str, config: Mapping[str, Any]
) -> None:
    """Write the model atomically, with `config` merged over the one that it has."""
    text = json.dumps({**read_config(model), **config}, separators=(",", ":"))
    metadata = {"signal": signal, "cellflow_format": str(_FORMAT_VERSION), "config": text}
    helper.set_model_props(model, metadata)
    temporary_path = path.with_name(f".{path.name}.part")
    temporary_path.write_bytes(model.SerializeToString())
    temporary_path.replace(path)


def load_network(path: Path) -> tuple[UNet, dict[str, Any]]:
    """Return the network and the config in an unquantized file."""
    model, state = onnx.load_from_string(path.read_bytes()), {}
    for tensor in model.graph.initializer:
        name = tensor.name.removesuffix(_FLOAT16_SUFFIX).removeprefix(_WRAPPER_PREFIX)
        for pattern, replacement in _FORMAT_1_NAMES.items():
            name = re.sub(pattern, replacement, name)
        state[name] = torch.tensor(numpy_helper.to_array(tensor)).float()
    if "map_head.weight" not in state:
        raise CellflowError(f"{path} is in 8 bits; start from the file that it was quantized from")
    return UNet.from_state_dict(state), read_config(model)
