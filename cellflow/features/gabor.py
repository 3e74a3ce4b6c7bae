"""The `gabor` extractor: mean and variance of filter magnitudes, pooled or per block."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import ClassVar, NamedTuple, Self

import numpy as np
from pydantic import Field, model_validator

from cellflow.features import gabor_kernels
from cellflow.features.base import ChannelExtractor, Labels, as_plane
from cellflow.features.primitives import safe_divide
from cellflow.features.windows import tighten_masks
from cellflow.stages import Column, Masks, Survey

_MAX_WAVELENGTH_PX = 256
_SUMS_PER_BATCH = 1 << 18
_POOLED = {
    "mean": "mean magnitude over all orientations",
    "variance": "variance of the magnitude, averaged over the orientations",
    "anisotropy": "relative amplitude of the first harmonic over orientations, 0 to 1",
    "crossing": "relative amplitude of the second harmonic over orientations, 0 to 1",
}
SIGMA_PER_WAVELENGTH = 0.56  # one octave of bandwidth


class FilterBank(NamedTuple):
    """Per scale: the filter radius, the taps from the centre outwards, and the DC bias."""

    padded_radii: np.ndarray
    taps: np.ndarray
    biases: np.ndarray


@functools.lru_cache(32)
def make_bank(wavelength_px: float, scales: int, orientations: int) -> FilterBank:
    wavelengths = wavelength_px * 2 ** (np.arange(scales) / 2)
    radii = np.ceil(3 * SIGMA_PER_WAVELENGTH * wavelengths)
    padded_radii = gabor_kernels.TAPS_PER_PASS * np.ceil(
        radii / gabor_kernels.TAPS_PER_PASS
    ).astype(np.int64)
    distances = np.arange(padded_radii[-1] + 1)
    multiplicity = np.where(distances, 2, 1)
    envelopes = np.exp(-0.5 * (distances / (SIGMA_PER_WAVELENGTH * wavelengths[:, None])) ** 2)
    envelopes *= distances <= radii[:, None]
    envelopes /= (envelopes @ multiplicity)[:, None]

    angles = math.pi * np.arange(orientations // 2 + 1) / orientations
    directions = np.stack([np.sin(angles), np.cos(angles)], axis=1)
    phases = np.einsum("s,ka,d->skad", 2 * math.pi / wavelengths, directions, distances)
    taps = np.stack([np.cos(phases), np.sin(phases)], axis=3) * envelopes[:, None, None, None]
    biases = (taps[:, :, :, 0] @ multiplicity).prod(axis=2)
    return FilterBank(
        padded_radii, np.ascontiguousarray(taps, np.float32), biases.astype(np.float32)
    )


class Gabor(ChannelExtractor):
    """Statistics of zero-mean Gabor filters whose wavelengths are half an octave apart."""

    family: ClassVar[str] = "gabor"

    blocks: int = Field(0, ge=0, le=16)
    """Blocks along each side of the region's box, or 0 for rotation-invariant pooling."""
    wavelength_px: float = Field(3.0, ge=2)
    """The shortest wavelength."""
    scales: int = Field(5, ge=1, le=12)
    """The number of wavelengths."""
    orientations: int = Field(8, ge=1, le=16)
    """The number of orientations in 180 degrees."""

    @model_validator(mode="after")
    def _check_max_wavelength(self) -> Self:
        if self.wavelength_px * 2 ** ((self.scales - 1) / 2) > _MAX_WAVELENGTH_PX:
            raise ValueError(
                f"the longest wavelength is over {_MAX_WAVELENGTH_PX} px; "
                f"lower wavelength_px ({self.wavelength_px}) or scales ({self.scales})"
            )
        return self

    def get_bank(self) -> FilterBank:
        return make_bank(self.wavelength_px, self.scales, self.orientations)

    def halo_px(self, mpp: float | None, survey: Survey) -> int:
        return int(self.get_bank().padded_radii[-1]) if self.blocks else 0

    def measures(self) -> Sequence[Column]:
        if not self.blocks:
            return [
                Column(f"s{scale}_{name}", f"{description}, at scale {scale}")
                for scale in range(self.scales)
                for name, description in _POOLED.items()
            ]
        counts = self.blocks, self.blocks, self.scales, self.orientations
        return [
            Column(
                f"y{y}_x{x}_s{scale}_o{orientation}_{name}",
                f"{name} of the relative magnitude in block ({y}, {x}), "
                f"at scale {scale} and orientation {orientation}",
            )
            for y, x, scale, orientation in itertools.product(*map(range, counts))
            for name in ("mean", "variance")
        ]

    def measure_plane(self, plane: np.ndarray, masks: Masks, full_scale: float) -> np.ndarray:
        masks, side = tighten_masks(masks), self.blocks or 1
        filters = side * side * self.scales * self.orientations
        width = 2 * filters if self.blocks else len(_POOLED) * self.scales
        table, batch_size = np.empty((len(masks), width), np.float32), _SUMS_PER_BATCH // filters
        for start in range(0, len(masks), batch_size):
            boxes = masks.boxes[start : start + batch_size]
            sums = np.zeros((len(boxes), side, self.scales, side, self.orientations, 3))
            regions = boxes, masks.offsets[start:], masks.pixels
            gabor_kernels.sum_blocks(plane, *regions, not self.blocks, *self.get_bank(), sums)
            values = (
                _summarize_blocks(sums) if self.blocks else _pool_orientations(sums[:, 0, :, 0])
            )
            table[start : start + batch_size] = values.reshape(len(boxes), width)
        return table


def _compute_mean_and_variance(sums: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    mean = safe_divide(sums[..., 1], sums[..., 0])
    return mean, np.maximum(safe_divide(sums[..., 2], sums[..., 0]) - mean * mean, 0)


def _summarize_blocks(sums: np.ndarray) -> np.ndarray:
    return np.stack(_compute_mean_and_variance(sums), axis=-1).swapaxes(2, 3)


def _pool_orientations(sums: np.ndarray) -> np.ndarray:
    """Pool the orientations. A rotation shifts them cyclically, which preserves their harmonics."""
    mean, variance = _compute_mean_and_variance(sums)
    count, total = mean.shape[-1], mean.sum(axis=-1)
    phases = 2 * np.pi * np.outer((1, 2), np.arange(count)) / count
    cos, sin = ((mean[..., None, :] * wave(phases)).sum(axis=-1) for wave in (np.cos, np.sin))
    harmonics = safe_divide(np.sqrt(cos * cos + sin * sin), total[..., None])
    return np.dstack([total / count, variance.mean(axis=-1), harmonics])


def gabor(
    image: np.ndarray,
    labels: Labels = None,
    *,
    blocks: int = 0,
    wavelength_px: float = 3.0,
    scales: int = 5,
    orientations: int = 8,
) -> np.ndarray:
    """Measure the Gabor texture of each label.

    Parameters
    ----------
    image : ndarray of shape (y, x)
        One channel.
    labels : ndarray of shape (y, x) or Masks, optional
        Labels 1 to N, or one boolean mask. The default is the whole image.
    blocks, wavelength_px, scales, orientations
        See `Gabor`.

    Returns
    -------
    float32 ndarray
        A row per label, with the columns of `Gabor.measures`.
    """
    bank = Gabor(
        blocks=blocks, wavelength_px=wavelength_px, scales=scales, orientations=orientations
    )
    return bank.measure_array(image, labels)


def gabor_magnitudes(
    image: np.ndarray, *, wavelength_px: float = 3.0, scales: int = 5, orientations: int = 8
) -> np.ndarray:
    """Filter a 2-D image, mirrored at its edges, and return (scale, orientation, y, x)."""
    plane = as_plane(image)
    bank = Gabor(wavelength_px=wavelength_px, scales=scales, orientations=orientations).get_bank()
    magnitudes = np.empty((scales, orientations, *plane.shape), np.float32)
    gabor_kernels.filter_image(plane, *bank, magnitudes)
    return magnitudes
