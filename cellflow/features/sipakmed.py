"""The `sipakmed` extractor: the 26 features per region of Plissiti et al. (2018)."""

import math
from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from cellflow.features import shape
from cellflow.features.base import (
    ChannelExtractor,
    Labels,
    as_masks,
    as_patch,
    concatenate_columns,
    prefix_columns,
)
from cellflow.features.primitives import (
    compute_central_moments,
    fill_array,
    gather_pixels,
    index,
    leaf_kernel,
    max_box_size,
    write_values,
)
from cellflow.stages import CYTOPLASM, NUCLEUS, RGB, Column, Masks, Patch, kernel

MEASURES = (
    Column("mean", "mean value, as a fraction of the full scale"),
    Column("contrast", "standard deviation, as a fraction of the full scale"),
    Column("smoothness", "1 - 1 / (1 + contrast squared)"),
    Column("uniformity", "sum of the squared frequencies of 256 levels"),
    Column("third_moment", "third central moment, in units of the full scale"),
    Column("entropy", "entropy of 256 levels, in bits"),
)
_SHAPES = [
    shape.COLUMN_INDEX[name]
    for name in (
        *("area", "axis_major_length", "axis_minor_length", "eccentricity"),
        *("orientation", "equivalent_diameter_area", "solidity", "extent"),
    )
]


class Sipakmed(ChannelExtractor):
    """Six histogram statistics of each colour channel, and eight shape measures."""

    family: ClassVar[str] = "sipakmed"

    regions: tuple[str, ...] = (NUCLEUS, CYTOPLASM)
    """The regions to measure."""
    channels: tuple[str, ...] = RGB
    """Planes to measure: a channel's name or index, grey, nuclear, or a stain."""

    def measures(self) -> Sequence[Column]:
        return MEASURES

    def region_columns(self, region: str) -> list[Column]:
        shapes = [shape.MEASURES[position] for position in _SHAPES]
        return super().region_columns(region) + prefix_columns(shapes, f"{region}_sipakmed", region)

    def measure_plane(self, plane: np.ndarray, masks: Masks, full_scale: float) -> np.ndarray:
        table = np.empty((len(masks), len(MEASURES)), np.float32)
        _measure_masks(plane, masks.boxes, masks.offsets, masks.pixels, full_scale, table)
        return table

    def measure_region(self, patch: Patch, masks: Masks) -> np.ndarray:
        return concatenate_columns(
            [super().measure_region(patch, masks), shape.shape(masks)[:, _SHAPES]]
        )


def sipakmed(image: np.ndarray, labels: Labels = None) -> np.ndarray:
    """Measure the SIPaKMeD features of each label.

    Parameters
    ----------
    image : ndarray of shape (y, x, 3)
        RGB pixels.
    labels : ndarray of shape (y, x) or Masks, optional
        Labels 1 to N, or one boolean mask. The default is the whole image.

    Returns
    -------
    float32 ndarray of shape (n, 26)
        `MEASURES` for each colour channel, then the shape measures.
    """
    patch = as_patch(image)
    return Sipakmed().measure_region(patch, as_masks(labels, patch.shape))


@leaf_kernel
def _compute_uniformity_and_entropy(
    values: np.ndarray, full_scale: float, histogram: np.ndarray
) -> tuple[float, float]:
    fill_array(histogram, 0)
    for i in range(len(values)):
        histogram[index(min(max(values[i] * 255.0 / full_scale + 0.5, 0.0), 255.0))] += 1
    uniformity = entropy = 0.0
    for level in range(len(histogram)):
        if histogram[level]:
            frequency = histogram[level] / len(values)
            uniformity += frequency * frequency
            entropy -= frequency * math.log2(frequency)
    return uniformity, entropy


@kernel
def _measure_masks(
    plane: np.ndarray,
    boxes: np.ndarray,
    offsets: np.ndarray,
    pixels: np.ndarray,
    full_scale: float,
    table: np.ndarray,
) -> None:
    size = max_box_size(boxes, 0)
    values, indices = np.empty(size, np.float32), np.empty(size, np.uint32)
    histogram = np.empty(256, np.uint32)
    for i in range(len(boxes)):
        count = gather_pixels(plane, boxes[i], pixels[offsets[i] :], 0, values, indices)
        if count == 0:
            fill_array(table[i], np.nan)
            continue
        mean, variance, third, _ = compute_central_moments(values[:count])
        variance /= full_scale**2
        uniformity, entropy = _compute_uniformity_and_entropy(values[:count], full_scale, histogram)
        write_values(table[i], (mean / full_scale, math.sqrt(variance), variance / (1 + variance)))
        write_values(table[i, 3:], (uniformity, third / full_scale**3, entropy))
