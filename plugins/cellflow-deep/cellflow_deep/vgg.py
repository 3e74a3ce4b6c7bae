"""The `cnn` classifier's network, and its training."""

import itertools
import math
from collections.abc import Callable

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from cellflow_deep import devices

BATCH_SIZE = 32
_DENSE_WIDTH_FACTOR = 8
_STAIN_JITTER, _MAX_SHIFT_FRACTION = 0.15, 0.05


def get_layer_widths(width: int) -> list[int]:
    """Return the channel counts of the four blocks and of the first dense layer."""
    return [width, 2 * width, 4 * width, 8 * width, _DENSE_WIDTH_FACTOR * width]


class Vgg(nn.Module):
    """Four blocks of 3 x 3 convolutions, then two dense layers that also get the crop's size.

    Model files store the state dict, so the attribute names must not change.
    """

    def __init__(self, width: int, class_count: int) -> None:
        super().__init__()
        *widths, dense = get_layer_widths(width)
        self.blocks = nn.ModuleList([_make_conv_block(4, width, stride=2)])
        for in_channels, out_channels in itertools.pairwise(widths):
            convolutions = (
                _make_conv_block(in_channels, out_channels),
                _make_conv_block(out_channels, out_channels),
            )
            self.blocks.append(nn.Sequential(nn.MaxPool2d(2, ceil_mode=True), *convolutions))
        self.sizes = nn.Sequential(nn.Linear(2, dense), nn.Tanh())
        self.dense = nn.Linear(widths[-1] + dense, dense)
        self.output = nn.Sequential(nn.Dropout(0.2), nn.Linear(dense, class_count))

    def forward(self, images: torch.Tensor, sizes: torch.Tensor) -> list[torch.Tensor]:
        """Return each block's spatial mean, the first dense layer, and the class logits."""
        layers = []
        for block in self.blocks:
            images = block(images)
            layers.append(images.mean((2, 3)))
        dense = functional.relu(self.dense(torch.cat([layers[-1], self.sizes(sizes)], 1)))
        return [*layers, dense, self.output(dense)]


def _make_conv_block(in_channels: int, out_channels: int, stride: int = 1) -> nn.Module:
    convolution = nn.Conv2d(in_channels, out_channels, 3, stride, padding=1, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True))


def train_network(
    network: Vgg,
    load_inputs: Callable[[np.ndarray], tuple[np.ndarray, np.ndarray]],
    codes: np.ndarray,
    sampling_probabilities: np.ndarray,
    steps: int,
    learning_rate: float,
    rng: np.random.Generator,
) -> None:
    """Train with AdamW on weighted random batches, with linear warm-up and cosine decay."""
    device = devices.select_device()
    network.to(device, memory_format=torch.channels_last).train()  # type: ignore[call-overload]
    optimiser = torch.optim.AdamW(network.parameters(), weight_decay=0.05, fused=True)
    use_bfloat16 = devices.has_bfloat16(device)
    for step, rows in enumerate(
        rng.choice(len(codes), (steps, BATCH_SIZE), p=sampling_probabilities)
    ):
        schedule = min(10 * (step + 1) / steps, (1 + math.cos(math.pi * step / steps)) / 2)
        optimiser.param_groups[0]["lr"] = learning_rate * schedule
        images, sizes, targets = (
            torch.from_numpy(array).to(device) for array in (*load_inputs(rows), codes[rows])
        )
        with torch.autocast(device.type, torch.bfloat16, enabled=use_bfloat16):
            scores = network(_augment_batch(images, rng), sizes)[-1]
        optimiser.zero_grad()
        functional.cross_entropy(scores.float(), targets, label_smoothing=0.05).backward()
        optimiser.step()
    network.eval()


def _augment_batch(images: torch.Tensor, rng: np.random.Generator) -> torch.Tensor:
    """Apply a random shift, rotation or reflection, and stain jitter."""
    side = images.shape[-1]
    max_shift = round(_MAX_SHIFT_FRACTION * side)
    top, left = rng.integers(2 * max_shift + 1, size=2).tolist()
    padded = functional.pad(images, [max_shift] * 4, "replicate")
    shifted = padded[..., top : top + side, left : left + side]
    images = devices.apply_dihedral(shifted, int(rng.integers(8)))
    shape = 2, len(images), 4, 1, 1
    jitter = rng.normal(size=shape) / 2 + rng.normal(size=shape)[:, :, :1]
    jitter[:, :, 3] = 0
    gain, offset = images.new_tensor(_STAIN_JITTER * jitter)
    return (images * (1 + gain) + 2 * offset).contiguous(memory_format=torch.channels_last)
