"""Multi-scale blob detection: the locations of possible nuclei."""

import math

import cv2
import numpy as np

from cellflow.segment.filters import gaussian_blur
from cellflow.segment.pap import rays
from cellflow.segment.pap.mlp import soft_clip
from cellflow.segment.pap.pyramid import Pyramid, to_optical_density
from cellflow.stages import kernel

_DENSITY_SCALE = 8192
_DENSITY_LUT = np.rint(_DENSITY_SCALE * to_optical_density(np.arange(256)).clip(0)).astype(
    np.uint16
)
_SIGMAS = (1.0, 1.6, 2.4)
_RADII = (2.0, 2.9)
"""The disc radius of maximal response for each difference of adjacent `_SIGMAS`."""
_RING_RADII = (0.45, 1.0, 1.6, 2.6)
_RING_OFFSETS = rays.radii_to_offsets(np.outer(_RING_RADII, np.ones(8)))


def detect_blobs(
    pyramid: Pyramid, *, radii_px: tuple[float, float], min_response: float
) -> list[tuple[float, np.ndarray]]:
    """Return (radius, peaks) for each scale in `radii_px`, from a difference of Gaussians.

    `peaks` has the shape (blob, 2). `min_response` is the peak threshold, in optical density.
    """
    low, high = radii_px
    blobs = []
    for level in range(max(0, math.ceil(math.log2(low / _RADII[-1]))), 12):
        if _RADII[0] * 2**level > high:
            break
        plane = cv2.LUT(pyramid.get_grey_level(level), _DENSITY_LUT)
        blurred = [gaussian_blur(plane, sigma_px=sigma) for sigma in _SIGMAS]
        for radius, fine, coarse in zip(_RADII, blurred, blurred[1:], strict=False):
            if low <= radius * 2**level <= high:
                response = cv2.subtract(fine, coarse, dtype=cv2.CV_16S)
                response = cv2.copyMakeBorder(response, 1, 1, 1, 1, cv2.BORDER_REFLECT_101)
                peaks = _find_isotropic_peaks(
                    response, int(min_response * _DENSITY_SCALE), pyramid.get_level(level)[1]
                )
                blobs.append((radius * 2**level, peaks * 2**level))
    return blobs


def compute_blob_features(
    pyramid: Pyramid, radius: float, blobs: np.ndarray, *, mpp: float | None
) -> dict[str, np.ndarray]:
    """Compute cheap features from four rings of samples, which suffice to reject most blobs."""
    rings = to_optical_density(
        pyramid.sample(blobs, radius * _RING_OFFSETS[None], radius / 4, grey=True)[:, 0]
    )
    rings = np.ascontiguousarray(np.sort(rings).transpose(1, 2, 0))
    outside = rings[2, 4]
    contrast = np.maximum(rings[0, 4] - outside, 0) + np.float32(0.02)
    levels = soft_clip((rings - outside) / contrast)
    return {
        "contrast": np.log(contrast),
        "stain": np.log((outside - np.float32(pyramid.background)).clip(0) + np.float32(0.05)),
        "size": np.full(len(blobs), math.log(radius * mpp / 4) if mpp else 0),
        "size known": np.full(len(blobs), mpp is not None),
    } | {
        f"ring {ring_radius:g} rank {rank}": levels[i, rank]
        for i, ring_radius in enumerate(_RING_RADII)
        for rank in (0, 2, 5, 7)
    }


@kernel
def _find_isotropic_peaks(padded: np.ndarray, min_response: int, origin: np.ndarray) -> np.ndarray:
    """Return local maxima with sub-pixel positions, except those on ridges such as folds."""
    peaks, count = np.empty((padded.size // 4 + 1, 2)), 0
    for y in range(len(padded) - 2):
        above, row, below = padded[y], padded[y + 1], padded[y + 2]
        for x in range(1, len(row) - 1):
            peak = row[x]
            if peak < min_response or peak <= max(row[x - 1], above[x - 1], above[x], above[x + 1]):
                continue
            if peak < max(row[x + 1], below[x - 1], below[x], below[x + 1]):
                continue
            yy, xx = 2.0 * peak - above[x] - below[x], 2.0 * peak - row[x - 1] - row[x + 1]
            xy = (above[x - 1] + below[x + 1] - above[x + 1] - below[x - 1]) / 4
            if (yy + xx) ** 2 < 10 * (yy * xx - xy**2):
                peaks[count, 0] = y + origin[0] + (below[x] - above[x]) / (2 * yy)
                peaks[count, 1] = x - 1 + origin[1] + (row[x + 1] - row[x - 1]) / (2 * xx)
                count += 1
    return peaks[:count]
