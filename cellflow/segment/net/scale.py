"""Estimate an image's scale from the network's LOG_SCALE map."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np

from cellflow.segment.net.grid import NetworkGrid, compute_block_px
from cellflow.segment.net.instances import FOREGROUND, LOG_SCALE
from cellflow.segment.net.network import Network

_INITIAL_DOWNSAMPLES = (1.5, 1.0, 5.0, 0.6)
_TOLERANCE_OCTAVES, _MAX_ITERATIONS = 0.2, 4
_CONFIDENT_LOGIT, _MIN_CONFIDENT_PIXELS = 1.0, 4
_MIN_UPSAMPLING_GAIN = 1.1
_WINDOW_PX = 384  # in network pixels


class _Foreground(NamedTuple):
    """An image's count of confident map pixels, and the row and column where they are densest."""

    pixel_count: int
    densest_point: np.ndarray


@dataclass(frozen=True)
class ScaleEstimator:
    """Runs `network` on sample images at several scales. `to_planes` converts its input."""

    network: Network
    to_planes: Callable[[np.ndarray], np.ndarray]

    def estimate_downsample(self, images: Sequence[np.ndarray]) -> float | None:
        """Return image pixels per network pixel at the training scale; None without nuclei."""
        for downsample in _INITIAL_DOWNSAMPLES:
            octaves, foregrounds = self._measure_scale(images, downsample)
            if octaves is not None:
                break
        else:
            return None
        for _ in range(_MAX_ITERATIONS):
            downsample = self._round_downsample(downsample) * 2**octaves
            if abs(octaves) < _TOLERANCE_OCTAVES:
                break
            windows = _crop_windows(images, foregrounds, _WINDOW_PX * downsample)
            octaves = self._measure_scale(windows, downsample)[0] or 0
        return downsample

    def is_upsampling_useful(self, images: Sequence[np.ndarray], downsample: float) -> bool:
        """Return whether the confident foreground area is larger at `downsample` than at 1."""
        windows = _crop_windows(images, self._measure_scale(images, 1)[1], _WINDOW_PX)
        native_area, upsampled_area = (
            self._round_downsample(factor) ** 2
            * sum(foreground.pixel_count for foreground in self._measure_scale(windows, factor)[1])
            for factor in (1, downsample)
        )
        return bool(upsampled_area > _MIN_UPSAMPLING_GAIN * native_area)

    def _round_downsample(self, downsample: float) -> float:
        stride_px = self.network.config.stride_px
        return compute_block_px(downsample, stride_px) / stride_px

    def _measure_scale(
        self, images: Sequence[np.ndarray], downsample: float
    ) -> tuple[float | None, list[_Foreground]]:
        """Return the median LOG_SCALE of the confident pixels, and each image's foreground."""
        stride_px = self.network.config.stride_px
        block_px = compute_block_px(downsample, stride_px)
        log_scales, foregrounds = [], []
        for image in images:
            grid = NetworkGrid((image.shape[0], image.shape[1]), (0, 0), block_px, stride_px)
            maps = self.network.predict_image(image, grid, self.to_planes).maps
            is_confident = maps[FOREGROUND] > _CONFIDENT_LOGIT
            log_scales.append(maps[LOG_SCALE][is_confident])
            density = cv2.blur(is_confident.astype(np.float32), (_WINDOW_PX // 8,) * 2)
            point = 2 * grid.downsample * np.array(cv2.minMaxLoc(density)[3][::-1])
            foregrounds.append(_Foreground(int(is_confident.sum()), point))
        values = np.concatenate(log_scales)
        has_nuclei = len(values) >= _MIN_CONFIDENT_PIXELS
        return (float(np.median(values)) if has_nuclei else None), foregrounds


def _crop_windows(
    images: Sequence[np.ndarray], foregrounds: Sequence[_Foreground], side: float
) -> list[np.ndarray]:
    """Crop about `side` squared pixels in total from where the foreground is densest."""
    windows, remaining_area = [], side**2
    for index in sorted(range(len(images)), key=lambda index: -foregrounds[index].pixel_count):
        max_origin = np.maximum(np.array(images[index].shape[:2]) - side, 0)
        top, left = (foregrounds[index].densest_point - side / 2).clip(0, max_origin).astype(int)
        windows.append(images[index][top : top + int(side), left : left + int(side)])
        remaining_area -= windows[-1].shape[0] * windows[-1].shape[1]
        if remaining_area < side**2 / 4:
            break
    return windows
