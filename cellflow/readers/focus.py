"""Extended depth of field: fuse a bright-field focal stack into one sharp image.

A minimum projection keeps the blur of every plane. Here each pixel is the mean of the planes,
weighted by the fourth power of their local Laplacian energy.
"""

from collections.abc import Iterable

import cv2
import numpy as np

_SMOOTHING_SIDE, _ENERGY_SIDE = 5, 17
HALO_PX = _SMOOTHING_SIDE // 2 + 1 + 2 * (_ENERGY_SIDE // 2)
"""The radius of the neighbourhood on which a fused pixel depends."""
_MIN_ENERGY = 1e-30


def fuse_planes(planes: Iterable[np.ndarray]) -> np.ndarray:
    """Fuse planes of shape (y, x, channel), whose channels share one weight map.

    Only one plane is held at a time. The result has the shape and dtype of a plane.
    """
    weighted_sum = weight_sum = np.zeros(())
    for plane in planes:
        # Channels come first, because NumPy is slow to broadcast over a short last axis.
        channels = plane.transpose(2, 0, 1).astype(np.float64, order="C")
        weights = _measure_sharpness(channels) + _MIN_ENERGY
        for _ in range(2):
            weights *= weights
        channels *= weights
        channels += weighted_sum
        weights += weight_sum
        weighted_sum, weight_sum = channels, weights
    weighted_sum /= weight_sum
    if plane.dtype.kind != "f":
        # The offset keeps exact ties, as from equal weights, from depending on rounding errors.
        weighted_sum += 0.500001
        np.floor(weighted_sum, out=weighted_sum)
    return np.dstack(list(weighted_sum.astype(plane.dtype)))


def _measure_sharpness(channels: np.ndarray) -> np.ndarray:
    """Return the local Laplacian energy. float64 sums keep it independent of the window."""
    grey = channels.sum(axis=0)
    grey[~np.isfinite(grey)] = 0
    smoothed = cv2.GaussianBlur(grey, (_SMOOTHING_SIDE,) * 2, 0)
    energy = np.square(cv2.Laplacian(smoothed, -1))
    for _ in range(2):
        energy = cv2.boxFilter(energy, -1, (_ENERGY_SIDE,) * 2, normalize=False)
    return energy
