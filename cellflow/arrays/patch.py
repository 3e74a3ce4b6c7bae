"""`Patch`: the calibrated pixels that a stage receives."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

import numpy as np

from cellflow.arrays.appearance import (
    Appearance,
    default_channel_names,
    estimate_appearance,
    standardize_pixels,
)
from cellflow.arrays.channels import extract_channel, find_channel_index
from cellflow.arrays.correction import Correction, find_invalid_pixels, impute_pixels, scale_pixels


@dataclass(frozen=True, eq=False)
class Patch:
    """A rectangle of an image at the working resolution. Stages must not modify it.

    Attributes
    ----------
    pixels : ndarray of shape (y, x, channel)
        Contiguous and finite; uint8, uint16 or float32.
    appearance : Appearance
        The calibration of the whole image.
    mpp : float or None
        The size of these pixels in micrometres, if known.
    origin : tuple of int
        Row and column of the first pixel in the whole image.
    scale : float
        Full-resolution pixels per pixel of the patch.
    companions : mapping
        The files that the segmenter requested: an image sampled at these pixels, or bytes.
    core : tuple of int or None
        Top, left, bottom and right of the area without the halo, if there is a halo.
    invalid : bool ndarray of the shape of `pixels`, or None
        Marks padding, NaN and hot pixels, whose values in `pixels` are interpolated.
    """

    pixels: np.ndarray
    appearance: Appearance
    mpp: float | None = None
    origin: tuple[int, int] = (0, 0)
    scale: float = 1.0
    companions: Mapping[str, np.ndarray | bytes] = field(default_factory=dict)
    core: tuple[int, int, int, int] | None = None
    invalid: np.ndarray | None = None
    _planes: dict[str, np.ndarray] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def of(cls, array: np.ndarray, *, mpp: float | None = None) -> Self:
        """Wrap a whole image, (y, x) or (y, x, channel), keeping its units."""
        pixels = standardize_pixels(np.asarray(array), keep_nan=True)
        invalid = find_invalid_pixels(pixels)
        channels = default_channel_names(pixels.shape[2])
        appearance = estimate_appearance(impute_pixels(pixels, invalid), channels)
        if invalid is not None:
            pixels = Correction(appearance.background).correct_pixels(pixels)[0]
        return cls(pixels, appearance, mpp, invalid=invalid)

    @property
    def shape(self) -> tuple[int, int]:
        """Height and width."""
        return self.pixels.shape[0], self.pixels.shape[1]

    def near_core(self, points: np.ndarray, reach: np.ndarray | float) -> np.ndarray:
        """Return which (row, column) `points` are within `reach` pixels of the core.

        A segmenter may omit a cell that cannot be anchored in the core.
        """
        if self.core is None:
            return np.ones(len(points), bool)
        distances = np.maximum(self.core[:2] - points, points - self.core[2:])
        return distances.max(axis=1) <= reach

    def channel(self, name: str) -> np.ndarray:
        """Return one plane, which is cached for all stages.

        Parameters
        ----------
        name : str
            A channel's name or index from 0, "nuclear", "grey", or a stain: "haematoxylin",
            "eosin", "dab" or "density".

        Returns
        -------
        ndarray of shape (y, x)
            Stains are float32 optical densities. Other planes have the units of `pixels`.
        """
        if name not in self._planes:
            self._planes[name] = extract_channel(self.pixels, name, self.appearance)
        return self._planes[name]

    def get_invalid_mask(self, name: str) -> np.ndarray | None:
        """Return the invalid pixels of the plane `name`, or None if the patch has none."""
        if self.invalid is None:
            return None
        index = find_channel_index(name, self.appearance)
        return self.invalid.any(axis=2) if index is None else self.invalid[..., index]

    def to_rgb8(self) -> np.ndarray:
        """Return uint8 RGB in which the image's white level is 255. Grey is replicated."""
        if self.appearance.rgb:
            return scale_pixels(self.pixels, [255 / white for white in self.appearance.white])
        gain = 255 / float(np.mean(self.appearance.white))
        return scale_pixels(self.channel("grey")[..., None], [gain]).repeat(3, axis=2)
