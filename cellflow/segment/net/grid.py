"""Resample a patch to a network's scale, on a grid that is fixed to the whole image."""

from dataclasses import dataclass

import cv2
import numpy as np

MIN_DOWNSAMPLE, MAX_DOWNSAMPLE = 3 / 8, 32


def compute_block_px(downsample: float, stride_px: int) -> int:
    """Return the block size closest to `downsample` patch pixels per network pixel."""
    return round(stride_px * min(max(downsample, MIN_DOWNSAMPLE), MAX_DOWNSAMPLE))


@dataclass(frozen=True)
class NetworkGrid:
    """Maps each `block_px` square of the image to a `stride_px` square of the network's input.

    Blocks are aligned to the image's origin, so the network's input does not depend on the tiling.
    `shape` and `origin` are those of the patch.
    """

    shape: tuple[int, int]
    origin: tuple[int, int]
    block_px: int
    stride_px: int

    @property
    def downsample(self) -> float:
        """Patch pixels per network pixel."""
        return self.block_px / self.stride_px

    @property
    def offset(self) -> tuple[int, int]:
        """Row and column of the patch's first pixel within its block."""
        return self.origin[0] % self.block_px, self.origin[1] % self.block_px

    def resample_input(self, pixels: np.ndarray) -> np.ndarray:
        """Pad the patch's pixels to whole blocks and resample them to the network's scale."""
        top, left = self.offset
        bottom, right = (
            -(start + size) % self.block_px
            for start, size in zip(self.offset, self.shape, strict=True)
        )
        if top or bottom or left or right:
            pixels = cv2.copyMakeBorder(pixels, top, bottom, left, right, cv2.BORDER_REPLICATE)
        if self.block_px == self.stride_px:
            return pixels
        size = [side // self.block_px * self.stride_px for side in pixels.shape[1::-1]]
        method = cv2.INTER_AREA if self.downsample > 1.3 else cv2.INTER_LINEAR
        return cv2.resize(pixels, size, interpolation=method)

    def resample_output(self, plane: np.ndarray) -> np.ndarray:
        """Resample one half-resolution output plane to the patch's pixels."""
        size = [2 * side // self.stride_px * self.block_px for side in plane.shape[::-1]]
        (top, left), (height, width) = self.offset, self.shape
        return np.ascontiguousarray(
            cv2.resize(plane, size)[top : top + height, left : left + width]
        )
