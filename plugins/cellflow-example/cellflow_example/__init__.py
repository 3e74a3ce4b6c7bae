"""The `rim` extractor: whether a nucleus's stain lies at its edge or in its middle."""

from typing import Annotated

import numpy as np
from pydantic import Field
from scipy.ndimage import distance_transform_edt

from cellflow.stages import Column, per_cell

Depth = Annotated[float, Field(gt=0, lt=1, description="The rim's share of the way to the middle.")]


@per_cell(
    Column("rim_ratio", "Mean stain in the rim over that in the rest", image_mean="mean_rim_ratio"),
    Column("rim_width", "The rim's width", dimension=1),
    channel="haematoxylin",
    version=1,
)
def rim(pixels: np.ndarray, mask: np.ndarray, *, depth: Depth = 0.3) -> tuple[float, float]:
    """Margination of chromatin: how much more stain the rim of a nucleus holds than its core."""
    distance = distance_transform_edt(np.pad(mask, 1))[1:-1, 1:-1]
    width = max(depth * distance.max(), 1)
    core = distance > width
    if pixels[core].sum() <= 0:
        return np.nan, width
    return pixels[mask & ~core].mean() / pixels[core].mean(), width
