"""The teacher and student networks for nucleus segmentation and typing in stained tissue.

Both take absorbed light (1 - RGB / 255). The teacher works at 0.25 µm/px and the students at
0.5 µm/px. The teacher's LOG_SCALE map is log(nuclear radius in µm), and a student's is log2(zoom).
"""

import timm
import torch
from cellflow_deep.net.unet import ResidualBlock, create_conv_block, upsample_nearest
from torch import nn

CLASSES = ("epithelial", "inflammatory", "stromal")
TEACHER_BACKBONE = "convnext_tiny.in12k_ft_in1k"
STUDENTS = {
    "small": ([16, 32, 48, 64], [0, 0, 0, 2], [0, 1, 1]),
    "medium": ([16, 48, 64, 96], [0, 1, 1, 2], [1, 1, 1]),
    "large": ([32, 80, 128, 160], [1, 2, 2, 4], [1, 2, 2]),
}
"""The positional arguments of `UNet` for each size."""
STRIDE_PX = 16
BLOCKS_PX = {"medium": 12, "small": 16, "large": 12}
"""Pixels of 0.5 µm that each size upsamples to STRIDE_PX."""


class Teacher(nn.Module):
    """The first three stages of timm's ConvNeXt-Tiny, with a decoder that has `UNet`'s outputs."""

    def __init__(self, pretrained: bool) -> None:
        super().__init__()
        self.backbone = timm.create_model(
            TEACHER_BACKBONE,
            pretrained,
            features_only=True,
            out_indices=(0, 1, 2),
            drop_path_rate=0.1,
        )
        self.stem = nn.Sequential(create_conv_block(3, 48, 4, 2), create_conv_block(48, 48))
        widths = [48, 96, 192, 384]
        self.projections = nn.ModuleList(nn.Conv2d(widths[i + 1], widths[i], 1) for i in range(3))
        self.norms = nn.ModuleList(nn.BatchNorm2d(width) for width in widths)
        self.decoder = nn.ModuleList(ResidualBlock(width) for width in widths[:3])
        self.map_head = nn.Conv2d(widths[0], 5, 3, padding=1)
        self.class_head = nn.Conv2d(widths[1], len(CLASSES), 1)

    def forward(self, absorbed: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        normalized = (0.55 - absorbed) / 0.226
        levels = [self.stem(normalized), *self.backbone(normalized)]
        levels = [norm(level) for norm, level in zip(self.norms, levels, strict=True)]
        for level in (2, 1, 0):
            coarse = upsample_nearest(self.projections[level](levels[level + 1]))
            levels[level] = self.decoder[level](levels[level] + coarse)
        return self.map_head(levels[0]), levels[1]
