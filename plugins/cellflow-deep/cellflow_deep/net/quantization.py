"""Build an 8-bit ONNX graph of a network, which runs two to three times as fast as float32.

ONNX Runtime's own quantizer gives hardly any speedup: its fast integer convolution needs channels
last, input channels in multiples of 4 and output channels in multiples of 16, and its Resize is
slow.
"""

import json
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import onnx
import torch
from onnx import TensorProto, helper, numpy_helper
from torch import nn
from torch.nn import functional

from cellflow_deep.net.unet import ResidualBlock, UNet
from cellflow_deep.net.weights import PLANES_INPUT, RGB_INPUT

_CLIPPED_FRACTION = 2e-5
_MAX_LOGIT = 8.0
_HEAD_CHANNELS = 8
_MAX_PACKED_WIDTH = 16
# 7-bit weights cannot overflow on processors without VNNI, so all processors give the same sums.
_MAX_WEIGHT = 63
_DAMPING = 1e-4


@dataclass(frozen=True)
class QuantizedTensor:
    """A uint8 graph tensor (n, y, x, channel) that represents `(stored - zero_point) * scale`.

    `activations` has the float network's values for the calibration samples, (n, channel, y, x).
    """

    name: str
    activations: torch.Tensor
    scale: float
    zero_point: int

    @classmethod
    def from_activations(cls, activations: torch.Tensor, name: str = "") -> Self:
        low, high = np.quantile(activations.numpy(), [_CLIPPED_FRACTION, 1 - _CLIPPED_FRACTION])
        scale = max(high - min(low, 0), 1e-6) / 255
        return cls(name, activations, float(scale), round(-min(low, 0) / scale))

    @property
    def parameters(self) -> tuple[np.float32, np.uint8]:
        return np.float32(self.scale), np.uint8(self.zero_point)


@torch.no_grad()
def build_int8_model(
    network: UNet, samples: torch.Tensor, *, rgb_input: bool, with_features: bool = False
) -> onnx.ModelProto:
    """Quantize a network of up to 8 maps. Folds its batch normalizations in place.

    Parameters
    ----------
    network : UNet
    samples : torch.Tensor
        Calibration inputs, (n, channel, y, x), which set the range of each activation.
    rgb_input : bool
        Whether the graph takes uint8 RGB (n, y, x, 3) instead of the absorbed fractions.
    with_features : bool
        Whether to output the stride-4 features too, as uint8 (n, y, x, channel). Their scale is
        stored as `feature_scale` in the model's config.
    """
    layers: Any = network.fold_batch_norm()
    graph, levels = GraphBuilder(), []
    if rgb_input:
        tensor = QuantizedTensor(RGB_INPUT, samples, -1 / 255, 255)
    else:
        tensor = graph.add_quantization(PLANES_INPUT, samples)
    for stage in layers.encoder:
        tensor = graph.add_blocks(tensor, stage)
        levels.append(tensor)
    for level in reversed(range(len(layers.decoder))):
        tensor = graph.add_skip_connection(levels[level], tensor, layers.projections[level])
        levels[level] = tensor = graph.add_blocks(tensor, layers.decoder[level])
    outputs = {graph.add_head(tensor, layers.map_head): TensorProto.FLOAT}
    if with_features:
        outputs[levels[1].name] = TensorProto.UINT8
    model = graph.build_model(outputs)
    if with_features:
        helper.set_model_props(model, {"config": json.dumps({"feature_scale": levels[1].scale})})
    return model


class GraphBuilder:
    """Accumulates the nodes of a graph whose tensors have their channels last."""

    def __init__(self) -> None:
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[onnx.TensorProto] = []

    def build_model(self, output_types: dict[str, Any]) -> onnx.ModelProto:
        input_name = self._nodes[0].input[0]
        input_type = TensorProto.UINT8 if input_name == RGB_INPUT else TensorProto.FLOAT
        inputs = [helper.make_tensor_value_info(input_name, input_type, None)]
        outputs = [helper.make_tensor_value_info(*item, None) for item in output_types.items()]
        graph = helper.make_graph(self._nodes, "net", inputs, outputs, self._constants)
        opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=8)

    def add_quantization(self, name: str, samples: torch.Tensor) -> QuantizedTensor:
        """Quantize the float tensor `name` (n, channel, y, x), whose values are like `samples`."""
        tensor = QuantizedTensor.from_activations(samples)
        if samples.min() >= 0 and samples.max() <= 1:
            tensor = replace(tensor, scale=1 / 255)  # lossless for 8-bit colours
        name = self.add_node("QuantizeLinear", name, *tensor.parameters)
        return replace(tensor, name=self.add_node("Transpose", name, perm=[0, 2, 3, 1]))

    def add_blocks(self, tensor: QuantizedTensor, blocks: nn.Sequential) -> QuantizedTensor:
        for block in blocks:
            if isinstance(block, ResidualBlock):
                residual = self._add_block(self._add_block(tensor, block.first), block.second)
                activations = (tensor.activations + residual.activations).relu()
                tensor = self.add_sum(tensor, residual, activations)
            else:
                tensor = self._add_block(tensor, block)
        return tensor

    def add_skip_connection(
        self, fine: QuantizedTensor, coarse: QuantizedTensor, projection: nn.Conv2d
    ) -> QuantizedTensor:
        """Add `projection(coarse)`, upsampled by 2, to `fine`.

        Duplicated filters repeat each pixel along its row, and broadcasting repeats the rows.
        """
        assert projection.bias is not None
        conv = _create_conv(projection.weight.repeat(2, 1, 1, 1), projection.bias.repeat(2))
        output = QuantizedTensor.from_activations(conv(coarse.activations))
        projected = self.add_conv(coarse, conv, output)
        upsampled = functional.interpolate(projection(coarse.activations), scale_factor=2.0)
        rows = self.add_node("Shape", coarse.name, end=2)
        row_pairs, single_rows = (
            self.add_node("Concat", rows, _to_int64(count, -1), axis=0) for count in (2, 1)
        )
        total = self.add_sum(
            replace(fine, name=self.add_node("Reshape", fine.name, row_pairs)),
            replace(projected, name=self.add_node("Reshape", projected.name, single_rows)),
            fine.activations + upsampled,
        )
        shape = self.add_node("Shape", fine.name)
        return replace(total, name=self.add_node("Reshape", total.name, shape))

    def add_head(self, tensor: QuantizedTensor, head: nn.Conv2d) -> str:
        """Add the last convolution, with one range per map, and return the float output's name."""
        maps = head(tensor.activations).clamp(-_MAX_LOGIT, _MAX_LOGIT).transpose(0, 1)
        ranges = [QuantizedTensor.from_activations(values) for values in maps]
        scales, zero_points = torch.tensor([(one.scale, one.zero_point) for one in ranges]).T
        weight = torch.zeros(_HEAD_CHANNELS, *head.weight.shape[1:])
        bias = torch.zeros(_HEAD_CHANNELS)
        weight[: len(maps)] = head.weight / scales[:, None, None, None]
        bias[: len(maps)] = head.bias / scales + zero_points
        conv = _create_conv(weight, bias, padding=1)
        output = QuantizedTensor("", conv(tensor.activations), 1, 0)
        name = self.add_conv(tensor, conv, output, output_pack=2).name
        name = self.add_node("Transpose", name, perm=[0, 3, 1, 2])
        name = self.add_node("Slice", name, _to_int64(0), _to_int64(len(maps)), _to_int64(1))
        parameters = scales.numpy(), zero_points.numpy().astype(np.uint8)
        return self.add_node("DequantizeLinear", name, *parameters, axis=1)

    def _add_block(self, tensor: QuantizedTensor, block: Any) -> QuantizedTensor:
        """Add a convolution. A ReLU needs no node, since a zero point of 0 clips negatives."""
        conv, output = block[0], QuantizedTensor.from_activations(block(tensor.activations))
        if conv.kernel_size[0] == 4:  # the first layer, which has few input channels
            return self.add_conv(tensor, conv, output, input_pack=4, output_pack=2)
        is_narrow = conv.out_channels <= _MAX_PACKED_WIDTH and conv.stride[0] == 1
        return self.add_conv(tensor, conv, output, output_pack=2 if is_narrow else 1)

    def add_sum(
        self, first: QuantizedTensor, second: QuantizedTensor, activations: torch.Tensor
    ) -> QuantizedTensor:
        total = QuantizedTensor.from_activations(activations)
        inputs = first.name, *first.parameters, second.name, *second.parameters, *total.parameters
        return replace(total, name=self.add_node("QLinearAdd", *inputs, domain="com.microsoft"))

    def add_conv(
        self,
        tensor: QuantizedTensor,
        conv: nn.Conv2d,
        output: QuantizedTensor,
        input_pack: int = 1,
        output_pack: int = 1,
    ) -> QuantizedTensor:
        """Add a convolution that packs adjacent input and output pixels into the channel axis."""
        quantize = quantize_weights if conv.groups == 1 else _quantize_depthwise_weights
        weight, scales, bias = quantize(conv, tensor.activations)
        stride, padding = conv.stride[0], int(conv.padding[0])
        if tensor.scale < 0:  # ONNX requires a positive scale
            weight, tensor = -weight, replace(tensor, scale=-tensor.scale)
        filters, row_padding = _pack_filters(weight, stride, padding, input_pack, output_pack)
        name = tensor.name
        if input_pack > 1:
            name = self._add_reshape(name, input_pack * weight.shape[1])
        name = self.add_node(
            "QLinearConv",
            name,
            *tensor.parameters,
            filters,
            np.tile(scales, output_pack).astype(np.float32),
            np.zeros(len(filters), np.int8),
            *output.parameters,
            np.tile(np.rint(bias / (scales * tensor.scale)), output_pack).astype(np.int32),
            domain="com.microsoft",
            channels_last=1,
            group=conv.groups,
            strides=[stride, stride * output_pack // input_pack],
            pads=[padding, row_padding, padding, row_padding],
        )
        if output_pack > 1:
            name = self._add_reshape(name, len(weight))
        return replace(output, name=name)

    def _add_reshape(self, name: str, channel_count: int) -> str:
        return self.add_node("Reshape", name, _to_int64(0, 0, -1, channel_count))

    def add_node(self, operator: str, *inputs: Any, **attributes: Any) -> str:
        """Add a node whose inputs are tensor names or constants, and return its output's name."""
        names = []
        for value in inputs:
            names.append(value if isinstance(value, str) else f"constant{len(self._constants)}")
            if not isinstance(value, str):
                self._constants.append(numpy_helper.from_array(np.asarray(value), names[-1]))
        output_name = f"{operator}{len(self._nodes)}"
        self._nodes.append(helper.make_node(operator, names, [output_name], **attributes))
        return output_name


def quantize_weights(
    conv: nn.Conv2d, activations: torch.Tensor
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return int8 weights, each filter's scale, and the bias that preserves the mean response.

    Inputs are correlated, so the weights that are not yet rounded compensate for each rounding
    error (GPTQ: Frantar, Ashkboos, Hoefler and Alistarh 2022).
    """
    side = conv.kernel_size[0]
    # Overlapping windows are costly, but a coarse level has too few others for the covariance.
    window_count = activations[:, 0].numel() / side**2
    stride = side if window_count > 10 * conv.weight[0].numel() else 1
    windows = functional.unfold(activations, side, padding=conv.padding, stride=stride)  # type: ignore[arg-type]
    inputs = windows.transpose(0, 1).flatten(1).numpy()
    covariance = np.cov(inputs)
    covariance += (_DAMPING * np.diag(covariance).mean() + 1e-12) * np.eye(len(inputs))
    corrections = np.linalg.cholesky(np.linalg.inv(covariance)).T

    exact = conv.weight.flatten(1).double().numpy()
    scales = np.maximum(np.abs(exact).max(axis=1), 1e-6) / _MAX_WEIGHT
    weight = exact / scales[:, None]
    for index, row in enumerate(corrections):
        rounded = np.rint(weight[:, index]).clip(-_MAX_WEIGHT, _MAX_WEIGHT)
        weight -= np.outer(weight[:, index] - rounded, row / row[index])
    weight = np.rint(weight)
    assert conv.bias is not None
    bias = conv.bias.numpy() + (exact - weight * scales[:, None]) @ inputs.mean(axis=1)
    return weight.astype(np.int8).reshape(conv.weight.shape), scales, bias


def _quantize_depthwise_weights(
    conv: nn.Conv2d, activations: torch.Tensor
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Like `quantize_weights`, with all 8 bits, since a depthwise convolution cannot overflow."""
    assert conv.bias is not None
    scales = conv.weight.abs().amax((1, 2, 3), keepdim=True).clamp(min=1e-6) / 127
    weight = (conv.weight / scales).round()
    errors = (conv.weight - weight * scales).sum((1, 2, 3)) * activations.mean((0, 2, 3))
    return weight.numpy().astype(np.int8), scales.flatten().numpy(), (conv.bias + errors).numpy()


def _pack_filters(
    weight: np.ndarray, stride: int, padding: int, input_pack: int, output_pack: int
) -> tuple[np.ndarray, int]:
    """Return the equivalent filters for packed pixels, and the row padding in packed pixels."""
    out_channels, in_channels, height, width = weight.shape
    row_padding = -(-padding // input_pack)
    if input_pack == output_pack == 1:
        return weight, row_padding
    packed_width = 2 * row_padding * input_pack + stride * output_pack
    packed = np.zeros((output_pack, out_channels, in_channels, height, packed_width), np.int8)
    for index in range(output_pack):
        start = row_padding * input_pack - padding + index * stride
        packed[index, ..., start : start + width] = weight
    packed = packed.reshape(output_pack * out_channels, in_channels, height, -1, input_pack)
    shape = output_pack * out_channels, input_pack * in_channels, height, -1
    return packed.transpose(0, 4, 1, 2, 3).reshape(shape), row_padding


def _create_conv(weight: torch.Tensor, bias: torch.Tensor, padding: int = 0) -> nn.Conv2d:
    conv = nn.Conv2d(weight.shape[1], len(weight), weight.shape[2], padding=padding)
    conv.load_state_dict({"weight": weight, "bias": bias})
    return conv.requires_grad_(False)


def _to_int64(*values: int) -> np.ndarray:
    return np.array(values, np.int64)
