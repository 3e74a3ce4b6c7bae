"""The nuclear mask, from a locally adaptive threshold, and its elevation map."""

from typing import NamedTuple

import cv2
import numpy as np

from cellflow.arrays.runs import find_true_indices
from cellflow.segment.filters import gaussian_blur, local_max, local_min, squared_distance_transform
from cellflow.segment.nuclei.basins import find_root
from cellflow.segment.nuclei.grid import BLOCK, block_means
from cellflow.segment.nuclei.params import WatershedParams
from cellflow.segment.nuclei.thresholds import Thresholds
from cellflow.stages import kernel

HEIGHT_PER_DIAMETER = 4096
_HOLE_FRACTION = 0.15  # holes below this fraction of the threshold are gaps between nuclei
_CORE_RADIUS = 0.6  # in diameters


class Levels(NamedTuple):
    """uint16 maps of local signal levels, with one value per block."""

    background: np.ndarray
    peak: np.ndarray
    threshold: np.ndarray


def compute_local_levels(
    smooth: np.ndarray, diameter_px: float, thresholds: Thresholds, params: WatershedParams
) -> Levels:
    blocks, diameter = block_means(smooth, BLOCK), diameter_px / BLOCK
    sigma_px, ceiling = params.level_blur * diameter, int(min(thresholds.max_background, 65535))
    low = local_min(blocks, radius_px=params.background_radius * diameter)
    background = gaussian_blur(
        cv2.threshold(low, ceiling, 0, cv2.THRESH_TRUNC)[1], sigma_px=sigma_px
    )
    near = local_max(blocks, radius_px=params.near_radius * diameter)
    far = gaussian_blur(
        local_max(blocks, radius_px=params.far_radius * diameter), sigma_px=sigma_px
    )
    mean = gaussian_blur(blocks, sigma_px=sigma_px)

    threshold = np.empty_like(blocks)
    coefficients = [
        params.near_weight,
        params.mean_weight,
        params.far_fraction,
        thresholds.min_rise,
    ]
    maps = (plane.ravel() for plane in (background, near, mean, far, threshold))
    _combine_levels(np.array(coefficients, np.float32), *maps)
    # Inside a very large nucleus, a local threshold would segment only its texture.
    threshold[local_min(blocks, radius_px=_CORE_RADIUS * diameter) > ceiling] = 0
    return Levels(background, far, threshold)


def compute_nuclear_mask(smooth: np.ndarray, levels: Levels, *, max_hole_px: float) -> np.ndarray:
    """Return a uint8 mask of the pixels above the threshold, with pale nuclear centres filled."""
    mask, fillable = np.empty(smooth.shape, np.uint8), np.empty(smooth.shape, bool)
    _apply_threshold(smooth, levels.background, levels.threshold, mask, fillable)
    fill_holes(mask, fillable, max_area_px=max_hole_px)
    return mask


@kernel
def upsample_row(blocks: np.ndarray, row: np.ndarray) -> None:
    """Upsample a row of blocks to pixels by repetition."""
    for x in range(len(blocks)):
        value = blocks[x]
        for k in range(BLOCK):
            row[np.uint64(BLOCK * x + k)] = value


@kernel
def _combine_levels(
    coefficients: np.ndarray,
    background: np.ndarray,
    near: np.ndarray,
    mean: np.ndarray,
    far: np.ndarray,
    threshold: np.ndarray,
) -> None:
    near_weight, mean_weight, far_fraction, min_rise = (
        coefficients[0],
        coefficients[1],
        coefficients[2],
        coefficients[3],
    )
    for i in range(len(threshold)):
        low = np.float32(background[i])
        rise = near_weight * (near[i] - low) + mean_weight * (mean[i] - low)
        rise = max(rise, far_fraction * (far[i] - low), min_rise)
        threshold[i] = np.int32(min(low + rise, np.float32(65535)))


@kernel
def _apply_threshold(
    smooth: np.ndarray,
    background: np.ndarray,
    threshold: np.ndarray,
    mask: np.ndarray,
    fillable: np.ndarray,
) -> None:
    height, width = smooth.shape
    low, cutoff = np.empty(width, np.float32), np.empty(width, np.float32)
    for y in range(height):
        if y % BLOCK == 0:
            upsample_row(background[y // BLOCK], low)
            upsample_row(threshold[y // BLOCK], cutoff)
        row, mask_row, fillable_row = smooth[y], mask[y], fillable[y]
        for x in range(width):
            value, hole_level = row[x], low[x] + np.float32(_HOLE_FRACTION) * (cutoff[x] - low[x])
            mask_row[x], fillable_row[x] = value > cutoff[x], value > hole_level


def fill_holes(mask: np.ndarray, fillable: np.ndarray, *, max_area_px: float) -> None:
    """Fill in place the 4-connected holes of at most `max_area_px` that are entirely `fillable`."""
    height, width = mask.shape
    padded = np.ones((height + 1, width + 1), bool)
    padded[1:, :width] = mask
    flat = padded.ravel()
    runs = (find_true_indices(flat[1:] != flat[:-1]) - np.int64(width)).reshape(-1, 2)
    _fill_runs(runs, mask, fillable, float(max_area_px))


@kernel
def _join_runs(runs: np.ndarray, stride: int) -> np.ndarray:
    parents = np.arange(len(runs))
    first = 0
    for i in range(len(runs)):
        while runs[first, 1] + stride <= runs[i, 0]:
            first += 1
        above = first
        while runs[above, 0] + stride < runs[i, 1]:
            a, b = find_root(parents, above), find_root(parents, i)
            parents[max(a, b)] = min(a, b)
            above += 1
    return parents


@kernel
def _fill_runs(runs: np.ndarray, mask: np.ndarray, fillable: np.ndarray, max_area: float) -> None:
    """Fill holes, given the start and end of each background run in rows of width + 1."""
    height, width = mask.shape
    parents = _join_runs(runs, width + 1)
    areas = np.zeros(len(runs))
    for i in range(len(runs)):
        parents[i] = hole = parents[parents[i]]
        if areas[hole] <= max_area:
            y, start = divmod(runs[i, 0], width + 1)
            end = start + runs[i, 1] - runs[i, 0]
            closed = 0 < y < height - 1 and start > 0 and end < width
            for x in range(start, end):
                closed &= fillable[y, x]
            areas[hole] += end - start if closed else np.inf
    for i in range(len(runs)):
        if areas[parents[i]] <= max_area:
            y, start = divmod(runs[i, 0], width + 1)
            mask[y, start : start + runs[i, 1] - runs[i, 0]] = 1


def compute_elevation(
    smooth: np.ndarray,
    mask: np.ndarray,
    levels: Levels,
    diameter_px: float,
    params: WatershedParams,
) -> np.ndarray:
    """Return the distance transform plus the relative signal inside `mask`, and 0 outside.

    Touching nuclei are separated by a neck in the former or a dark line in the latter.
    """
    elevation = squared_distance_transform(mask, limit_px=round(1.25 * diameter_px))
    depth_gain = np.float32(HEIGHT_PER_DIAMETER / diameter_px)
    signal_gain = np.float32(HEIGHT_PER_DIAMETER * params.signal_weight)
    _add_signal(elevation, smooth, levels.background, levels.peak, depth_gain, signal_gain)
    elevation = gaussian_blur(elevation, sigma_px=params.elevation_blur * diameter_px)
    elevation *= mask
    return elevation


@kernel
def _add_signal(
    elevation: np.ndarray,
    smooth: np.ndarray,
    background: np.ndarray,
    peak: np.ndarray,
    depth_gain: np.float32,
    signal_gain: np.float32,
) -> None:
    height, width = smooth.shape
    low, high = np.empty(width, np.float32), np.empty(width, np.float32)
    zero, one = np.float32(0), np.float32(1)
    for y in range(height):
        if y % BLOCK == 0:
            upsample_row(background[y // BLOCK], low)
            upsample_row(peak[y // BLOCK], high)
        for x in range(width):
            fraction = (smooth[y, x] - low[x]) / max(high[x] - low[x], one)
            depth = np.sqrt(np.float32(elevation[y, x]))
            elevation[y, x] = np.int32(
                depth_gain * depth + signal_gain * min(max(fraction, zero), one + one)
            )
