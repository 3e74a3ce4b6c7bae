"""An image pyramid on a grid that is aligned to the whole image."""

import math
from typing import NamedTuple

import cv2
import numpy as np


class Level(NamedTuple):
    """One level. `corner` is the row and column of its first pixel, at full resolution."""

    rgb: np.ndarray
    factor: int
    corner: tuple[int, int]


def build_pyramid(
    rgb: np.ndarray, *, max_factor: float, origin: tuple[int, int] = (0, 0)
) -> list[Level]:
    """Return levels downsampled by 1, 2, 4 and so on. Incomplete blocks are dropped."""
    levels = [Level(rgb, 1, (0, 0))]
    while 2 * levels[-1].factor <= max_factor and min(levels[-1].rgb.shape[:2]) >= 8:
        finer, factor, (top, left) = levels[-1]
        down, right = (origin[0] + top) // factor % 2, (origin[1] + left) // factor % 2
        height, width = (finer.shape[0] - down) // 2, (finer.shape[1] - right) // 2
        blocks = finer[down : down + 2 * height, right : right + 2 * width]
        halved = cv2.resize(blocks, (width, height), interpolation=cv2.INTER_AREA)
        levels.append(Level(halved, 2 * factor, (top + down * factor, left + right * factor)))
    return levels


class Window(NamedTuple):
    """A resized crop of the full-resolution rectangle with `corner` and `shape`."""

    rgb: np.ndarray
    corner: tuple[int, int]
    shape: tuple[int, int]

    @property
    def steps(self) -> np.ndarray:
        """Full-resolution pixels per window pixel, as (x, y)."""
        return np.divide(self.shape, self.rgb.shape[:2])[::-1]


def cut_window(levels: list[Level], centre: tuple[int, int], radius_px: int, side: int) -> Window:
    """Crop the square around `centre`, clipped to the image, at the scale that gives `side`."""
    step = 2 * radius_px / side
    rgb, factor, corner = levels[min(int(math.log2(max(step, 1))), len(levels) - 1)]
    top, left = (max((centre[i] - radius_px - corner[i]) // factor, 0) for i in (0, 1))
    bottom, right = ((centre[i] + radius_px - corner[i]) // factor for i in (0, 1))
    crop = rgb[top:bottom, left:right]
    shape = crop.shape[0] * factor, crop.shape[1] * factor
    size = [max(round(length / step), 2) for length in shape[::-1]]
    small = cv2.resize(crop, size, interpolation=cv2.INTER_AREA if step > 1 else cv2.INTER_LINEAR)
    return Window(small, (corner[0] + top * factor, corner[1] + left * factor), shape)
