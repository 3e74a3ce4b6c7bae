"""Separates tissue from background on a low-resolution overview. Uncertain blocks are tissue."""

import functools
import math
from dataclasses import dataclass, replace
from typing import Self

import cv2
import numpy as np

from cellflow.arrays.appearance import standardize_pixels
from cellflow.arrays.box import Box
from cellflow.arrays.grid import Grid
from cellflow.processing.calibration import Calibration
from cellflow.processing.resampled_image import ResampledImage
from cellflow.processing.specimen import SpecimenMask, compute_specimen_mask
from cellflow.stages import Appearance

_MAX_OVERVIEW_MPP = 4.2  # an isolated nucleus is still detectable at this pixel size
_DEFAULT_DOWNSAMPLE = 8  # for images without a pixel size
_BLOCK_SIZE = 4
_WINDOW_SIZE = 2048
# Above this many windows only a sample is read, or the tile tasks would wait for minutes.
_MAX_WINDOW_COUNT, _SAMPLED_WINDOW_COUNT = 256, 48
_MIN_CONTRAST = 0.04  # fraction of full scale


@dataclass(frozen=True)
class Overview:
    """Statistics of an image in square blocks that are `block_px` working pixels wide.

    `pixels` has the first pixel of each block, `minimum` its lowest value in any channel, and
    `contrast` its largest range within one channel. All are 0 where `sampled` is false.
    """

    block_px: float
    sampled: np.ndarray
    pixels: np.ndarray
    minimum: np.ndarray
    contrast: np.ndarray

    @classmethod
    def from_image(cls, image: ResampledImage) -> Self:
        grid, info = image.grid, image.source.info
        max_downsample = max(_MAX_OVERVIEW_MPP / grid.mpp, 1) if grid.mpp else _DEFAULT_DOWNSAMPLE
        downsamples = info.downsamples if info.tiled else (1.0,)
        level = max(i for i, factor in enumerate(downsamples) if factor <= max_downsample)
        factor = min(int(max_downsample / downsamples[level]), _WINDOW_SIZE // _BLOCK_SIZE)
        stride = factor * _BLOCK_SIZE
        # Writers round level sizes up or down. The mask's dilation covers an omitted last row.
        height, width = (max(int(n / downsamples[level]), 1) for n in (grid.height, grid.width))
        windows = Box(0, 0, height, width).split_into_tiles(_WINDOW_SIZE // stride * stride)
        if len(windows) > _MAX_WINDOW_COUNT:
            # A golden-ratio sequence does not alias with the row length.
            fractions = np.arange(_SAMPLED_WINDOW_COUNT) * (5**0.5 - 1) / 2 % 1
            windows = [windows[int(fraction * len(windows))] for fraction in fractions]
        shape = math.ceil(height / stride), math.ceil(width / stride)
        planes: list[np.ndarray] = []
        for box in windows:
            pixels = standardize_pixels(image.read_source(box, level))
            window_grid = Grid(pixels.shape[0], pixels.shape[1], None, float(factor))
            reduced = window_grid.resample(pixels, window_grid.box)
            corners = reduced[::_BLOCK_SIZE, ::_BLOCK_SIZE]
            extremes = _compute_block_extremes(reduced, _BLOCK_SIZE)
            blocks = np.ones(corners.shape[:2], bool), corners, *extremes
            planes = planes or [np.zeros(shape + b.shape[2:], b.dtype) for b in blocks]
            for plane, block in zip(planes, blocks, strict=True):
                target = plane[box.top // stride :, box.left // stride :]
                target[: block.shape[0], : block.shape[1]] = block
        return cls(stride * downsamples[level] / grid.scale, *planes)

    def get_sampled_pixels(self) -> np.ndarray:
        """Return `pixels`, or the sampled ones rearranged into a square image."""
        if self.sampled.all():
            return self.pixels
        pixels = self.pixels[self.sampled]
        size = math.isqrt(len(pixels))
        return pixels[: size * size].reshape(size, size, -1)

    def compute_tissue_mask(self, calibration: Calibration) -> TissueMask:
        """Exclude padding and uniform bright blocks, or in a dark field those without signal."""
        appearance = calibration.source_appearance
        full_scale = appearance.full_scale
        if appearance.brightfield:
            min_contrast = _MIN_CONTRAST * full_scale
            is_balanced = calibration.appearance.is_balanced and calibration.correction.gains
            white = min(appearance.white) if is_balanced else _estimate_white_level(appearance)
            threshold = min(white - min_contrast, 0.8 * full_scale)
            is_tissue = (self.contrast > min_contrast) | (self.minimum < threshold)
        else:
            has_signal = self.pixels != np.array(appearance.background, self.pixels.dtype)
            is_tissue = (self.contrast > 0) | has_signal.any(axis=2)
        if padding := calibration.correction.padding:
            is_tissue &= ~padding.find_pixels(self.pixels) | (self.contrast > padding.tolerance)
        blocks = cv2.dilate((is_tissue | ~self.sampled).view(np.uint8), None)
        return TissueMask(self.block_px, blocks.view(bool))

    def compute_specimen_mask(
        self, calibration: Calibration, scale: float, mpp: float
    ) -> SpecimenMask:
        """Return the specimen mask. A working pixel is `scale` pixels and `mpp` µm wide."""
        appearance = calibration.source_appearance
        pixels = replace(calibration.correction, gains=(), hot_thresholds=()).correct_pixels(
            self.pixels
        )[0]
        textured = None
        if appearance.brightfield:
            textured = self.contrast > 1.5 * _MIN_CONTRAST * max(appearance.white)
        if not self.sampled.all():
            pixels = np.where(
                self.sampled[..., None], pixels, np.array(calibration.correction.fill, pixels.dtype)
            )
        mask = compute_specimen_mask(pixels, appearance, self.block_px * mpp, textured)
        downsample = self.block_px * scale
        # Each value is from the start of its block, and so stands for the points around that.
        return SpecimenMask(downsample, mask, self.sampled, offset=0.5 - 0.5 / _BLOCK_SIZE)

    def choose_sample_boxes(self, image_box: Box, count: int, size: int) -> list[Box]:
        """Return up to `count` squares of `size` pixels, evenly spread over high-contrast areas."""
        span = max(1, round(size / self.block_px))
        energy = np.square(self.contrast, dtype=np.float32)
        shape = [max(1, length // span) for length in energy.shape]
        energy = energy[: shape[0] * span, : shape[1] * span]
        energy = cv2.resize(energy, shape[::-1], interpolation=cv2.INTER_AREA)
        candidates = np.argwhere(energy >= 0.1 * np.sort(energy, axis=None)[-count:].mean())
        indices = np.unique(((np.arange(count) + 0.5) * len(candidates) / count).astype(int))
        corners = (candidates[indices] * span * self.block_px).astype(int).tolist()
        return [Box(y, x, y + size, x + size).intersection(image_box) for y, x in corners]


@dataclass(frozen=True)
class TissueMask:
    """A boolean per block of `block_px` working pixels.

    Cells anchored outside the mask are dropped, so that results do not depend on the tiling.
    The last row and column of `blocks` extend to the edge of the image.
    """

    block_px: float
    blocks: np.ndarray

    def contains_points(self, points: np.ndarray) -> np.ndarray:
        return self.blocks[tuple(self._to_block_indices(points).T)]

    def intersects(self, box: Box) -> bool:
        return bool(self._get_blocks(box)[1].any())

    def crop_background(self, box: Box) -> Box:
        """Shrink `box` to the bounding box of its tissue."""
        first_index, blocks = self._get_blocks(box)
        if not blocks.any():
            return box
        indices = np.argwhere(blocks) + first_index
        start, stop = indices.min(axis=0), indices.max(axis=0) + 1
        top_left = (start * self.block_px - 1).astype(int).tolist()
        bottom_right = np.where(
            stop < self.blocks.shape, np.ceil(stop * self.block_px) + 1, box[2:]
        )
        return Box(*top_left, *map(int, bottom_right)).intersection(box)

    def _to_block_indices(self, points: np.ndarray) -> np.ndarray:
        return np.minimum((points / self.block_px).astype(int), np.array(self.blocks.shape) - 1)

    def _get_blocks(self, box: Box) -> tuple[np.ndarray, np.ndarray]:
        """Return the index of the first block under `box`, and all blocks under it."""
        first, last = self._to_block_indices(np.array([box[:2], box.pad(-1)[2:]]))
        return first, self.blocks[first[0] : last[0] + 1, first[1] : last[1] + 1]


def _estimate_white_level(appearance: Appearance) -> float:
    """Use a default if the image has no neutral background, or is padded with pure white."""
    measured, default = min(appearance.background), 0.94 * appearance.full_scale
    is_tinted = max(appearance.background) - measured > 0.08 * appearance.full_scale
    return default if is_tinted else min(measured, default)


def _compute_block_extremes(pixels: np.ndarray, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Return each block's lowest value in any channel, and its largest range in one channel."""
    low, high = (_reduce_blocks(pixels, size, function) for function in (np.minimum, np.maximum))
    return functools.reduce(np.minimum, low), functools.reduce(np.maximum, high - low)


def _reduce_blocks(pixels: np.ndarray, size: int, function: np.ufunc) -> np.ndarray:
    """Reduce (y, x, channel) pixels to a (channel, y, x) array with a value per block."""
    for _ in range(2):
        reduced = pixels[::size].copy()
        for offset in range(1, size):
            rows = pixels[offset::size]
            function(reduced[: len(rows)], rows, out=reduced[: len(rows)])
        pixels = reduced.swapaxes(0, 1)
    return pixels.transpose(2, 0, 1)
