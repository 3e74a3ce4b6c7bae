"""Chromatin lobes in a downsampled image. `diameter` is a red cell's, in that image's pixels."""

from collections.abc import Iterator
from typing import NamedTuple

import cv2
import numpy as np

ROUND_THICKNESS = 0.42
"""Inscribed radius, in red cell diameters, from which a lobe is a complete nucleus."""
_LEVELS = 200
_PEAK_FRACTION = 0.55
_MIN_AREA = 0.04
_NECK = 0.65


class Chromatin(NamedTuple):
    """One or more lobes: pixel (x, y) coordinates, inscribed radius and maximum signal."""

    points: np.ndarray
    thickness: float
    peak: float

    def enclosing_circle(self) -> tuple[np.ndarray, float]:
        """Return the minimum enclosing circle's centre and radius, independent of position."""
        corner = self.points.min(axis=0)
        centre, radius = cv2.minEnclosingCircle(self.points - corner)
        return corner + np.round(np.array(centre) * 16) / 16, radius + 0.5

    def merge_with(self, other: Chromatin) -> Chromatin:
        points = np.concatenate([self.points, other.points])
        return Chromatin(points, max(self.thickness, other.thickness), max(self.peak, other.peak))


def find_lobes(signal: np.ndarray, floor: float, diameter: float) -> list[Chromatin]:
    """Return the components above `floor` and near their local maximum, in row order."""
    levels = cv2.GaussianBlur((signal * _LEVELS).clip(0, 255).astype(np.uint8), (3, 3), 0)
    solid = cv2.erode(levels, np.ones((3, 3), np.uint8))
    peaks = cv2.dilate(solid, np.ones((2 * round(0.5 * diameter) + 1,) * 2, np.uint8))
    mask = (levels > int(_LEVELS * floor)) & (levels > peaks * np.float32(_PEAK_FRACTION))
    _, labels, boxes, _ = cv2.connectedComponentsWithStats(mask.view(np.uint8))
    lobes = []
    for label in np.flatnonzero(boxes[1:, 4] >= _MIN_AREA * diameter**2) + 1:
        left, top, width, height, _ = boxes[label].tolist()
        box = np.s_[top : top + height, left : left + width]
        component = (labels[box] == label).view(np.uint8)
        padded = cv2.copyMakeBorder(component, 1, 1, 1, 1, cv2.BORDER_CONSTANT)
        depth = cv2.distanceTransform(padded, cv2.DIST_L2, 5)[1:-1, 1:-1]
        for lobe_mask in _split_at_necks(depth, diameter):
            points = cv2.findNonZero(lobe_mask.view(np.uint8)).reshape(-1, 2) + boxes[label, :2]
            peak = float(levels[box][lobe_mask].max()) / _LEVELS
            lobes.append(Chromatin(points, float(depth[lobe_mask].max()), peak))
    return sorted(lobes, key=lambda lobe: lobe.points[0, ::-1].tolist())


def _split_at_necks(depth: np.ndarray, diameter: float) -> Iterator[np.ndarray]:
    """Yield one mask per touching round nucleus, or else the whole mask."""
    min_depth, max_depth = ROUND_THICKNESS * diameter, float(depth.max())
    if max_depth >= min_depth and max(depth.shape) > 4 * min_depth:
        _, cores = cv2.connectedComponents((depth > _NECK * max_depth).view(np.uint8))
        thick = np.unique(cores[depth >= max(min_depth, (1 + _NECK) / 2 * max_depth)])
        if len(thick) > 1:
            outside = np.isin(cores, thick, invert=True).view(np.uint8)
            _, nearest = cv2.distanceTransformWithLabels(outside, cv2.DIST_L2, 3)
            yield from ((nearest == core) & (depth > 0) for core in range(1, len(thick) + 1))
            return
    yield depth > 0
