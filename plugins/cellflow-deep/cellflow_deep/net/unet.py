"""The U-Net architecture of every network that `net` runs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.fusion import fuse_conv_bn_eval

FOREGROUND, DISTANCE, OFFSET_Y, OFFSET_X, LOG_SCALE = range(5)
"""The maps of a nucleus network, in the order that `net` decodes."""
OFFSET_UNIT_PX = 8
"""Input pixels per unit of OFFSET_Y and OFFSET_X."""


def create_conv_block(
    in_channels: int, out_channels: int, kernel_size: int = 3, stride: int = 1
) -> nn.Sequential:
    """Return a convolution, a batch normalization and a ReLU."""
    padding = (kernel_size - 1) // 2
    conv = nn.Conv2d(in_channels, out_channels, kernel_size, stride, padding, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(out_channels, momentum=0.02), nn.ReLU(inplace=True))


def upsample_nearest(features: torch.Tensor) -> torch.Tensor:
    """Double the height and width. Autocast would promote `interpolate` to float32."""
    with torch.autocast(features.device.type, enabled=False):
        return functional.interpolate(features, scale_factor=2.0)


class ResidualBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.first = create_conv_block(width, width)
        self.second = create_conv_block(width, width)[:2]

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return functional.relu(features + self.second(self.first(features)))


class UNet(nn.Module):
    """A U-Net with one level per entry of `widths`, at strides 2, 4, 8 and so on.

    `encoder_convs` and `decoder_convs` count the 3 x 3 convolutions of each level after its
    resampling; pairs of them form residual blocks. `forward` returns the maps at stride 2 and the
    decoder's features at stride 4, which `class_head` takes if `class_count` is not 0.
    """

    def __init__(
        self,
        widths: Sequence[int],
        encoder_convs: Sequence[int],
        decoder_convs: Sequence[int],
        *,
        in_channels: int = 3,
        map_count: int = 5,
        class_count: int = 0,
    ) -> None:
        super().__init__()

        def create_blocks(width: int, conv_count: int) -> list[nn.Module]:
            blocks: list[nn.Module] = [create_conv_block(width, width)] if conv_count % 2 else []
            return blocks + [ResidualBlock(width) for _ in range(conv_count // 2)]

        self.in_channels, self.stride_px = in_channels, 2 ** len(widths)
        self.encoder, self.decoder = nn.ModuleList(), nn.ModuleList()
        self.projections = nn.ModuleList()
        for level, width in enumerate(widths):
            shape = (widths[level - 1], width, 3) if level else (in_channels, width, 4)
            blocks = create_blocks(width, encoder_convs[level])
            self.encoder.append(nn.Sequential(create_conv_block(*shape, stride=2), *blocks))
        for level, conv_count in enumerate(decoder_convs):
            self.projections.append(nn.Conv2d(widths[level + 1], widths[level], 1))
            self.decoder.append(nn.Sequential(*create_blocks(widths[level], conv_count)))
        self.map_head = nn.Conv2d(widths[0], map_count, 3, padding=1)
        self.class_head = nn.Conv2d(widths[1], class_count, 1) if class_count else nn.Identity()

    @classmethod
    def from_state_dict(cls, state: Mapping[str, torch.Tensor]) -> UNet:
        """Build the network, in evaluation mode, whose architecture the tensors' names imply."""

        def count_convs(prefix: str) -> int:
            return sum(name.startswith(prefix) and state[name].ndim == 4 for name in state)

        levels = range(count_convs("projections.") + 1)
        network = cls(
            [len(state[f"encoder.{level}.0.0.weight"]) for level in levels],
            [count_convs(f"encoder.{level}.") - 1 for level in levels],
            [count_convs(f"decoder.{level}.") for level in levels[:-1]],
            in_channels=state["encoder.0.0.0.weight"].shape[1],
            map_count=len(state["map_head.weight"]),
            class_count=len(state.get("class_head.weight", ())),
        )
        if "encoder.0.0.0.bias" in state:
            network.fold_batch_norm()
        network.load_state_dict(state)
        return network.eval().requires_grad_()

    @property
    def is_folded(self) -> bool:
        return not any(isinstance(module, nn.BatchNorm2d) for module in self.modules())

    def fold_batch_norm(self) -> UNet:
        """Merge each batch normalization into its convolution, in place."""
        for block in list(self.eval().modules()):
            layers = list(block.children())
            if isinstance(block, nn.Sequential) and any(
                isinstance(layer, nn.BatchNorm2d) for layer in layers
            ):
                block[0], block[1] = fuse_conv_bn_eval(*layers[:2]), nn.Identity()  # type: ignore[type-var, arg-type]
        return self

    def forward(self, planes: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        levels = []
        for stage in self.encoder:
            planes = stage(planes)
            levels.append(planes)
        for level in reversed(range(len(self.decoder))):
            coarse = upsample_nearest(self.projections[level](levels[level + 1]))
            levels[level] = self.decoder[level](levels[level] + coarse)
        return self.map_head(levels[0]), levels[1]
