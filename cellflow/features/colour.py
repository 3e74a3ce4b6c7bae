"""The `colour` extractor: CIELAB moments, hue and saturation."""

import math
from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from cellflow.features.base import Labels, RegionExtractor, as_masks, as_patch
from cellflow.features.primitives import (
    compute_central_moments,
    fill_array,
    float64,
    gather_pixels,
    index,
    leaf_kernel,
    max_box_size,
    write_values,
)
from cellflow.stages import RGB, Column, Masks, Patch, kernel

_AXES = {"lightness": "L*", "a": "a*", "b": "b*", "saturation": "HSV saturation"}
_MOMENTS = {"mean": "mean", "std": "standard deviation", "skew": "cube root of the third moment"}
MEASURES = (
    *(
        Column(f"{axis}_{moment}", f"{description} of {title}")
        for axis, title in _AXES.items()
        for moment, description in _MOMENTS.items()
    ),
    Column("chroma_mean", "mean distance from grey in the a*b* plane"),
    Column("hue_cos", "cosine of the mean colour's CIELAB hue angle"),
    Column("hue_sin", "sine of that angle"),
)

_STEPS = 255 * 16  # a multiple of 255, so 8-bit values need no interpolation
_ENCODED = np.arange(_STEPS + 2) / _STEPS
_LINEAR = np.where(_ENCODED > 0.04045, ((_ENCODED + 0.055) / 1.055) ** 2.4, _ENCODED / 12.92)
# Linear sRGB to XYZ, normalised to the white point.
_XYZ = np.array(
    [[0.412453, 0.357580, 0.180423], [0.212671, 0.715160, 0.072169], [0.019334, 0.119193, 0.950227]]
)
_XYZ /= _XYZ.sum(axis=1, keepdims=True)


class Colour(RegionExtractor):
    """Colour moments of each region. Pixels are interpreted as sRGB."""

    family: ClassVar[str] = "colour"

    def measures(self) -> Sequence[Column]:
        return MEASURES

    def measure_region(self, patch: Patch, masks: Masks) -> np.ndarray:
        red, green, blue = map(patch.channel, RGB)
        table = np.empty((len(masks), len(MEASURES)), np.float32)
        full_scale = patch.appearance.full_scale
        _measure_masks(
            (red, green, blue), masks.boxes, masks.offsets, masks.pixels, full_scale, table
        )
        return table


def colour(image: np.ndarray, labels: Labels = None) -> np.ndarray:
    """Measure the colour of each label.

    Parameters
    ----------
    image : ndarray of shape (y, x, 3)
        RGB pixels.
    labels : ndarray of shape (y, x) or Masks, optional
        Labels 1 to N, or one boolean mask. The default is the whole image.

    Returns
    -------
    float32 ndarray
        A row per label, with the columns of `MEASURES`.
    """
    patch = as_patch(image)
    return Colour().measure_region(patch, as_masks(labels, patch.shape))


@leaf_kernel
def _interpolate_table(table: np.ndarray, value: float) -> float:
    position = min(max(value, 0.0), 1.0) * _STEPS
    below = index(position)
    return table[below] + (table[below + index(1)] - table[below]) * (position - below)


@leaf_kernel
def _compute_cube_root(value: float) -> float:
    """Refine a fit for 0.008 to 1 by two Halley iterations, which unlike `pow` are vectorized."""
    square_root = np.sqrt(np.float32(value))
    root = float64(0.7239 * np.sqrt(square_root) + 0.3269 * square_root - 0.0466)
    for _ in range(2):
        cube = root * root * root
        root *= (cube + 2 * value) / (2 * cube + value)
    return root


@leaf_kernel
def _compute_lab_response(axis: int, red: float, green: float, blue: float) -> float:
    # Expressed relative to green, so that grey gives equal X, Y and Z and therefore no hue.
    value = green + _XYZ[axis, 0] * (red - green) + _XYZ[axis, 2] * (blue - green)
    root = _compute_cube_root(value)
    return root if value > 0.008856 else 7.787 * value + 16 / 116


@leaf_kernel
def _convert_to_lab(values: np.ndarray, count: int, full_scale: float, buffer: np.ndarray) -> float:
    """Convert rows of red, green and blue to the rows of `_AXES`, and return the mean chroma.

    `buffer` is float64 (6, n). Each step is a loop of its own, so that most are vectorized.
    """
    for c in range(3):
        for i in range(count):
            buffer[c, i] = values[c, i] / full_scale
    for i in range(count):
        rgb = buffer[0, i], buffer[1, i], buffer[2, i]
        values[3, i] = 1 - max(min(rgb), 0.0) / max(rgb) if max(rgb) > 0 else 0.0
    for c in range(3):
        for i in range(count):
            buffer[c, i] = _interpolate_table(_LINEAR, buffer[c, i])
    for axis in range(3):
        for i in range(count):
            linear = buffer[0, i], buffer[1, i], buffer[2, i]
            buffer[3 + axis, i] = _compute_lab_response(axis, linear[0], linear[1], linear[2])
    chroma = 0.0
    for i in range(count):
        x, y, z = buffer[3, i], buffer[4, i], buffer[5, i]
        a, b = 500 * (x - y), 200 * (y - z)
        values[0, i], values[1, i], values[2, i] = 116 * y - 16, a, b
        chroma += math.sqrt(a * a + b * b)
    return chroma / count


@kernel
def _measure_masks(
    planes: tuple[np.ndarray, np.ndarray, np.ndarray],
    boxes: np.ndarray,
    offsets: np.ndarray,
    pixels: np.ndarray,
    full_scale: float,
    table: np.ndarray,
) -> None:
    size = max_box_size(boxes, 0)
    values, indices = np.empty((4, size), np.float32), np.empty(size, np.uint32)
    buffer = np.empty((6, size))
    for i in range(len(boxes)):
        row, count = table[i], 0
        for c in range(3):
            count = gather_pixels(planes[c], boxes[i], pixels[offsets[i] :], 0, values[c], indices)
        if count == 0:
            fill_array(row, np.nan)
            continue
        chroma = _convert_to_lab(values, count, full_scale, buffer)
        for axis in range(4):
            mean, variance, third, _ = compute_central_moments(values[axis, :count])
            skew = math.copysign(abs(third) ** (1 / 3), third)
            write_values(row[3 * axis :], (mean, math.sqrt(variance), skew))
        a, b = float64(row[3]), float64(row[6])
        write_values(row[12:], (chroma, a / math.hypot(a, b), b / math.hypot(a, b)))
