"""The specimen's area: stained tissue with its enclosed spaces, such as fat, and without ink."""

import functools
from dataclasses import dataclass
from typing import Self

import cv2
import numpy as np

from cellflow.arrays.appearance import Appearance

DEFAULT_MPP = 0.5
_MASK_MPP = 2.0
_MAX_MASK_SIDE = 1024
_MIN_ABSORBANCE = 0.05  # fraction of the white level, in any channel
_MIN_SIGNAL = 0.05  # fraction of a dark field's range
_GAP_RADIUS_UM = 10
_MAX_HOLE_AREA_UM2 = np.pi * 90**2  # a large adipocyte
_INK_RADIUS_UM = 12
_MAX_INK_TRANSMITTANCE, _MAX_INK_VARIATION = 0.4, 0.07


@dataclass(frozen=True)
class SpecimenMask:
    """A low-resolution mask whose pixels are `downsample` full-resolution pixels wide.

    `sampled` marks the pixels that were read, if not all of them were. A point divided by
    `downsample`, plus `offset`, gives its index.
    """

    downsample: float
    mask: np.ndarray
    sampled: np.ndarray | None = None
    offset: float = 0

    @classmethod
    def from_pixels(
        cls, pixels: np.ndarray, appearance: Appearance, scale: float, mpp: float
    ) -> Self:
        """Compute the mask of a whole image at a working resolution of `mpp`."""
        height, width = pixels.shape[:2]
        factor = max(round(_MASK_MPP / mpp), -(-max(height, width) // _MAX_MASK_SIDE), 1)
        factor = min(factor, height, width)
        pixels = pixels[: height // factor * factor, : width // factor * factor]
        if factor > 1:
            planes = [pixels] if pixels.shape[2] <= 4 else pixels.transpose(2, 0, 1)
            size = width // factor, height // factor
            pixels = np.dstack([cv2.resize(p, size, interpolation=cv2.INTER_AREA) for p in planes])
        return cls(factor * scale, compute_specimen_mask(pixels, appearance, factor * mpp))

    @property
    def fraction(self) -> float:
        """The fraction of the image that is specimen."""
        mask = self.mask if self.sampled is None else self.mask[self.sampled]
        return int(np.count_nonzero(mask)) / mask.size

    def estimate_fraction(self, points: np.ndarray) -> float:
        """Return the fraction of (y, x) `points` on specimen, or `fraction` if none was sampled."""
        last_index = np.array(self.mask.shape) - 1
        indices = tuple(
            np.minimum((points / self.downsample + self.offset).astype(int), last_index).T
        )
        values = self.mask[indices]
        values = values if self.sampled is None else values[self.sampled[indices]]
        return float(values.mean()) if len(values) else self.fraction


def compute_specimen_mask(
    pixels: np.ndarray, appearance: Appearance, mpp: float, textured: np.ndarray | None = None
) -> np.ndarray:
    """Return the boolean specimen mask of a low-resolution image.

    `textured` marks the pixels of an overview that contain structures too thin to appear in
    `pixels`, such as the membranes of fat.
    """
    planes = list(pixels.transpose(2, 0, 1))
    is_ink = np.zeros(pixels.shape[:2], bool)
    if appearance.brightfield:
        levels = zip(planes, _get_white(appearance), strict=True)
        transmittances = [plane * np.float32(1 / white) for plane, white in levels]
        darkest = functools.reduce(np.minimum, transmittances)
        is_stained = darkest < 1 - _MIN_ABSORBANCE
        if appearance.rgb:
            is_ink = _find_ink(transmittances, darkest, mpp)
    else:
        excess = [
            plane - np.float32(low)
            for plane, low in zip(planes, appearance.background, strict=True)
        ]
        brightest = functools.reduce(np.maximum, excess)
        # Below the background there is only noise, which bounds the noise above it.
        noise = -float(np.quantile(brightest[::4, ::4], 0.01))
        is_stained = brightest > max(_MIN_SIGNAL * float(brightest.max()), 4 * noise)
    is_stained &= ~is_ink
    if textured is None:
        return _fill_spaces(is_stained, mpp) & ~is_ink
    # A textured pixel on the tissue's boundary is partly background.
    filled = _fill_spaces(is_stained | (textured & ~is_ink), mpp)
    return (is_stained | cv2.erode(filled.view(np.uint8), None).view(bool)) & ~is_ink


def _get_white(appearance: Appearance) -> list[float]:
    """Return the white level, limited in case a saturated area is brighter than the background."""
    return [min(white, 0.97 * appearance.full_scale) for white in appearance.white]


def _make_disc(radius_um: float, mpp: float) -> np.ndarray:
    side = 2 * min(max(round(radius_um / mpp), 1), 16) + 1
    return cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (side, side))


def _find_ink(transmittances: list[np.ndarray], darkest: np.ndarray, mpp: float) -> np.ndarray:
    """Mark wide, dark areas without texture, and their blurred edges."""
    red, green, blue = transmittances
    # Colloid and keratin are smooth too, but pink and paler than red ink.
    is_eosin = (green < red) & (green < blue) & (green > 0.15)
    candidates = (darkest < _MAX_INK_TRANSMITTANCE) & ~is_eosin
    side = len(disc := _make_disc(_INK_RADIUS_UM, mpp))
    if np.count_nonzero(candidates) < 2 * side**2:
        return np.zeros_like(candidates)
    square = np.ones((side, side), np.uint8)
    variation = cv2.morphologyEx((red + green + blue) / 3, cv2.MORPH_GRADIENT, square)
    cores = cv2.erode(candidates.view(np.uint8), square) & (variation < _MAX_INK_VARIATION)
    return cv2.dilate(cores, disc, iterations=3).view(bool) if cores.any() else cores.view(bool)


def _fill_spaces(mask: np.ndarray, mpp: float) -> np.ndarray:
    """Close the gaps between stained structures, and fill holes up to an adipocyte's size."""
    closed = cv2.morphologyEx(mask.view(np.uint8), cv2.MORPH_CLOSE, _make_disc(_GAP_RADIUS_UM, mpp))
    if closed.all() or not closed.any():
        return closed.view(bool)
    _, labels, stats, _ = cv2.connectedComponentsWithStats(1 - closed, None, 4)
    areas = stats[:, cv2.CC_STAT_AREA]
    is_filled = areas * mpp**2 <= _MAX_HOLE_AREA_UM2
    is_open = np.zeros(len(areas), bool)
    is_open[np.concatenate([labels[0], labels[-1], labels[:, 0], labels[:, -1]])] = True
    # A space that the image's edge cuts is a hole only if there are several of its size.
    peer_area = np.sort(areas[1:])[-4] if len(areas) > 4 else 0
    is_filled &= ~is_open | (areas <= 3 * peer_area) & (~is_open[1:]).any()
    is_filled[0] = True
    return is_filled[labels]
