"""Integer-factor resampling on a grid that is aligned to the whole image."""

from dataclasses import dataclass

import cv2
import numpy as np

from cellflow.stages import kernel

BLOCK = 2
"""Side of the blocks on which local levels are computed, in downsampled pixels."""


@dataclass(frozen=True)
class Grid:
    """Maps a patch to a plane that is `factor` times smaller and padded to whole blocks."""

    shape: tuple[int, int]
    origin: tuple[int, int]
    factor: int

    def downsample_plane(self, plane: np.ndarray) -> np.ndarray:
        (top, bottom), (left, right) = self._get_padding(0), self._get_padding(1)
        padded = cv2.copyMakeBorder(plane, top, bottom, left, right, cv2.BORDER_REPLICATE)
        return padded if self.factor == 1 else block_means(padded, self.factor)

    @property
    def window(self) -> tuple[slice, slice]:
        """The slices of the downsampled plane that cover the patch."""
        rows, columns = (
            slice(before // self.factor, -(-(before + size) // self.factor))
            for before, size in zip(self._corner, self.shape, strict=True)
        )
        return rows, columns

    def clear_margin(self, downsampled: np.ndarray) -> None:
        """Zero the padding outside `window`, which is at least one block wide."""
        rows, columns = self.window
        downsampled[: rows.start] = downsampled[rows.stop :] = 0
        downsampled[:, : columns.start] = downsampled[:, columns.stop :] = 0

    def upsample_labels(self, labels: np.ndarray, votes: np.ndarray) -> np.ndarray:
        """Upsample labels to the patch's shape by a weighted bilinear vote."""
        upsampled = np.empty(self.shape, np.int32)
        top, left = (before % self.factor for before in self._corner)
        labels, votes = (np.pad(plane[self.window], 1, "edge") for plane in (labels, votes))
        _bilinear_vote(labels, votes, self.factor, top, left, upsampled)
        return upsampled

    @property
    def _corner(self) -> tuple[int, int]:
        return self._get_padding(0)[0], self._get_padding(1)[0]

    def _get_padding(self, axis: int) -> tuple[int, int]:
        step, start = BLOCK * self.factor, self.origin[axis]
        return step + start % step, step + -(start + self.shape[axis]) % step


def block_means(plane: np.ndarray, factor: int) -> np.ndarray:
    """Return the rounded mean of each complete block of a uint16 plane."""
    height, width = plane.shape[0] // factor, plane.shape[1] // factor
    if factor == 2:  # the only factor for which OpenCV uses integer arithmetic
        return cv2.resize(
            plane[: 2 * height, : 2 * width], (width, height), None, 0, 0, cv2.INTER_AREA
        )
    rows = plane[: height * factor].reshape(height, factor, -1).sum(axis=1, dtype=np.uint32)
    sums = sum(rows[:, k : width * factor : factor] for k in range(factor))
    return np.asarray((sums + factor**2 // 2) // factor**2, np.uint16)


@kernel
def _bilinear_vote(
    labels: np.ndarray, votes: np.ndarray, factor: int, top: int, left: int, out: np.ndarray
) -> None:
    """Give each pixel the label with the largest weight. The inputs are padded by one pixel."""
    denominator = 2 * factor
    for y in range(out.shape[0]):
        i, down = divmod(2 * (y + top) + 1 + factor, denominator)
        j, right = divmod(2 * left + 1 + factor, denominator)
        for x in range(out.shape[1]):
            a, b, c, d = labels[i, j], labels[i, j + 1], labels[i + 1, j], labels[i + 1, j + 1]
            out[y, x] = a
            if not a == b == c == d:
                for_a = votes[i, j] * (denominator - down) * (denominator - right)
                for_b = votes[i, j + 1] * (denominator - down) * right
                for_c = votes[i + 1, j] * down * (denominator - right)
                for_d = votes[i + 1, j + 1] * down * right
                max_weight = -1
                for label in (a, b, c, d):
                    weight = (a == label) * for_a + (b == label) * for_b
                    weight += (c == label) * for_c + (d == label) * for_d
                    if weight > max_weight:
                        max_weight, out[y, x] = weight, label
            right += 2
            if right >= denominator:
                j, right = j + 1, right - denominator
