"""Build the 8-bit ONNX graph of a MobileNetV4 embedding, nearly twice as fast as float32."""

from dataclasses import replace

import numpy as np
import torch
from cellflow_deep.net.quantization import GraphBuilder, QuantizedTensor
from cellflow_deep.net.weights import RGB_INPUT
from timm.layers import ConvNormAct
from timm.models._efficientnet_blocks import ConvBnAct
from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from cytology.train_embedding import INPUT_MEAN, INPUT_STD, normalize_images

POOLED_STAGE_COUNT = 3
FLOAT_BLOCKS = {(2, 5), (3, 0), (4, 0)}
"""The stage and block indices at which channels differ too much in range for 8 bits."""


def add_layer(
    graph: GraphBuilder, tensor: QuantizedTensor, conv: nn.Conv2d, norm: nn.Module
) -> QuantizedTensor:
    """Add a convolution and its `norm`, which in timm includes the activation."""
    output = QuantizedTensor.from_activations(norm(conv(tensor.activations)))
    conv = fuse_conv_bn_eval(conv, norm).requires_grad_(False)
    if tensor.name == RGB_INPUT:
        return graph.add_conv(tensor, conv, output, input_pack=4, output_pack=2)
    if conv.kernel_size != (1, 1):
        return graph.add_conv(tensor, conv, output)
    # ONNX Runtime convolves one image at a time, which is slow for maps of a few pixels.
    height, width = output.activations.shape[2:]
    stacked = graph.add_node("Reshape", tensor.name, np.array([1, -1, width, conv.in_channels]))
    output = graph.add_conv(replace(tensor, name=stacked), conv, output)
    shape = np.array([-1, height, width, conv.out_channels])
    return replace(output, name=graph.add_node("Reshape", output.name, shape))


def list_layers(block: nn.Module) -> list[tuple[nn.Conv2d, nn.Module]]:
    if isinstance(block, ConvBnAct):
        return [(block.conv, block.bn1)]
    return [(layer.conv, layer.bn) for layer in block.children() if isinstance(layer, ConvNormAct)]


def add_int8_block(
    graph: GraphBuilder, tensor: QuantizedTensor, block: nn.Module
) -> QuantizedTensor:
    output = tensor
    for conv, norm in list_layers(block):
        output = add_layer(graph, output, conv, norm)
    if block.has_skip:
        return graph.add_sum(tensor, output, tensor.activations + output.activations)
    return output


def add_float_block(graph: GraphBuilder, name: str, block: nn.Module) -> str:
    output = name
    for conv, norm in list_layers(block):
        conv = fuse_conv_bn_eval(conv, norm).requires_grad_(False)
        options = {"group": conv.groups, "strides": conv.stride, "pads": 2 * conv.padding}
        output = graph.add_node("Conv", output, conv.weight.numpy(), conv.bias.numpy(), **options)
        if isinstance(norm.act, nn.ReLU):
            output = graph.add_node("Relu", output)
    return graph.add_node("Add", name, output) if block.has_skip else output


def add_dequantization(graph: GraphBuilder, tensor: QuantizedTensor) -> str:
    name = graph.add_node("Transpose", tensor.name, perm=[0, 3, 1, 2])
    return graph.add_node("DequantizeLinear", name, *tensor.parameters)


@torch.no_grad()
def add_backbone(
    graph: GraphBuilder, backbone: nn.Sequential, samples: torch.Tensor
) -> tuple[str, list[int]]:
    """Add the network for uint8 RGB (n, y, x, 3). `samples`, in 0..1, set the activations' ranges.

    Returns the name of the pooled features (n, feature, 1, 1), and the width of each group of
    them. An early stage has two groups, for the whole crop and its central third. The last
    layer's group comes last.
    """
    stem, norm, stages = backbone
    scale, zero_point = 1 / (255 * INPUT_STD), round(255 * INPUT_MEAN)
    tensor = QuantizedTensor(RGB_INPUT, normalize_images(samples), scale, zero_point)
    tensor, maps, widths = add_layer(graph, tensor, stem, norm), [], []
    activations, float_name = tensor.activations, None
    for stage_index, stage in enumerate(stages):
        for block_index, block in enumerate(stage):
            if (stage_index, block_index) in FLOAT_BLOCKS:
                name = float_name or add_dequantization(graph, tensor)
                activations, float_name = block(activations), add_float_block(graph, name, block)
                continue
            if float_name:
                tensor = graph.add_quantization(float_name, activations)
            tensor = add_int8_block(graph, tensor, block)
            activations, float_name = tensor.activations, None
        if stage_index < POOLED_STAGE_COUNT:
            name = float_name or add_dequantization(graph, tensor)
            width, side = activations.shape[1:3]
            bounds = np.full(2, side // 3), np.full(2, side - side // 3)
            maps += [name, graph.add_node("Slice", name, *bounds, np.array([2, 3]))]
            widths += [width, width]
    means = [graph.add_node("GlobalAveragePool", name) for name in (*maps, float_name)]
    return graph.add_node("Concat", *means, axis=1), [*widths, activations.shape[1]]
