"""The background around the cells of one channel, which marker intensities are compared with."""

from collections.abc import Sequence

import cv2
import numpy as np

from cellflow.features.base import is_stain
from cellflow.stages import Background, Patch

_BIN_PX = 4
_WINDOW_UM, _DEFAULT_WINDOW_PX = 50.0, 128
_BACKGROUND_QUANTILE = 0.1
# The darkest bins of sparse counts are all zero, so the noise of the whole plane is a lower bound.
_MIN_RELATIVE_NOISE = 0.25
# An optical density is relative to white, and includes some crosstalk from the counterstain.
_STAIN_BACKGROUND = Background(0.0, 0.07)


def estimate_background(samples: Sequence[Patch], channel: str) -> Background | None:
    """Estimate the level and the pixel noise of a channel's background.

    The background is the darkest 10% of each window of several cell diameters. Windows are
    weighted by their nuclear contrast, so the result includes the autofluorescence of the tissue
    even if most of the image is empty.

    Returns
    -------
    Background or None
        None for a colour of a bright-field image, or if the samples are smaller than one bin.
    """
    if samples[0].appearance.brightfield:
        return _STAIN_BACKGROUND if is_stain(samples[0], channel) else None
    rows = [row for sample in samples for row in _measure_windows(sample, channel)]
    if not rows:
        return None
    values, weights = np.hsplit(np.array(rows), [2])
    weights = weights.ravel() if weights.any() else np.ones(len(rows))
    level, noise = np.quantile(values, 0.5, axis=0, weights=weights, method="inverted_cdf")
    return Background(float(f"{level:.4g}"), float(f"{noise:.4g}"))


def _measure_windows(sample: Patch, channel: str) -> list[tuple[float, float, float]]:
    """Return the background level, the noise and the nuclear contrast of each window."""
    height, width = (size // _BIN_PX for size in sample.shape)
    if not (height and width):
        return []

    def crop_plane(name: str) -> np.ndarray:
        return sample.channel(name)[: height * _BIN_PX, : width * _BIN_PX].astype(np.float32)

    def average_bins(values: np.ndarray) -> np.ndarray:
        return cv2.resize(values, (width, height), interpolation=cv2.INTER_AREA)

    plane = crop_plane(channel)
    # The four-neighbour Laplacian multiplies the variance of white noise by 20.
    variances = average_bins(cv2.Laplacian(plane, cv2.CV_32F) ** 2) / 20
    bins = np.stack([average_bins(plane), variances, average_bins(crop_plane("nuclear"))])
    window_bins = (_WINDOW_UM / sample.mpp if sample.mpp else _DEFAULT_WINDOW_PX) / _BIN_PX
    row_count, column_count = (max(round(n / max(window_bins, 4)), 1) for n in (height, width))
    results = []
    for band in np.array_split(bins, row_count, axis=1):
        for window in np.array_split(band, column_count, axis=2):
            means, variances, nuclear = window.reshape(3, -1)
            rank = int(_BACKGROUND_QUANTILE * len(means))
            darkest = np.argpartition(means, rank)[: rank + 1]
            variance = max(variances[darkest].mean(), _MIN_RELATIVE_NOISE**2 * variances.mean())
            results.append((means[darkest[-1]], variance**0.5, nuclear.std()))
    return results
