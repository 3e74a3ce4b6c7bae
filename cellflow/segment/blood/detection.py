"""Leukocyte detection: chromatin lobes grouped into nuclei. Lengths are in red cell diameters."""

import math

import cv2
import numpy as np

from cellflow.segment.blood.colour import STAINED, Stain, local_density
from cellflow.segment.blood.lobes import ROUND_THICKNESS, Chromatin, find_lobes

_BACKGROUND_RADIUS = 1.6
_MAX_GAP = 0.7
_MAX_SPAN = 2.5
_MIN_AREA = 0.3
_MIN_THICKNESS = 0.16
_MAX_RADIUS = 3.0
_MIN_PEAK = 1.25
_CERTAIN_PEAK = 0.32
_CERTAIN_HUE = 0.65
_MIN_CONTRAST_RATIO = 1.7
_GRANULE_FRACTION = 0.55

type Pair = tuple[float, int, int]


def find_nuclei(rgb: np.ndarray, stain: Stain, diameter: float) -> list[Chromatin]:
    """Find the nuclei in an image whose red cell `diameter` is about 10 to 20 pixels."""
    densities = local_density(rgb, radius_px=_BACKGROUND_RADIUS * diameter)
    signal = stain.compute_signal(densities)
    green = densities[..., 1]
    background = green < 0.8 * STAINED
    unstained = np.maximum(background * np.uint8(2), signal < 0.3 * stain.floor)
    nuclei = _join_lobes(find_lobes(signal, stain.floor, diameter), unstained, diameter)
    return [
        nucleus
        for nucleus in nuclei
        if _is_plausible(nucleus, stain, diameter)
        and _has_contrast(nucleus, signal, green, diameter)
    ]


def _is_plausible(nucleus: Chromatin, stain: Stain, diameter: float) -> bool:
    """Reject platelets by area, precipitate by thickness, ink by radius and red cells by signal."""
    return (
        len(nucleus.points) >= _MIN_AREA * diameter**2
        and nucleus.thickness >= _MIN_THICKNESS * diameter
        and nucleus.peak >= _MIN_PEAK * stain.floor
        and nucleus.enclosing_circle()[1] <= _MAX_RADIUS * diameter
    )


def _has_contrast(
    nucleus: Chromatin, signal: np.ndarray, green: np.ndarray, diameter: float
) -> bool:
    """Reject overstained red cells, whose signal is no higher than their neighbours'."""
    pixels = nucleus.points[:, 1], nucleus.points[:, 0]
    if nucleus.peak > _CERTAIN_PEAK or signal[pixels].sum() > _CERTAIN_HUE * green[pixels].sum():
        return True
    centre, radius = nucleus.enclosing_circle()
    left, top = np.maximum(np.ceil(centre - _BACKGROUND_RADIUS * diameter), 0).astype(int)
    right, bottom = np.ceil(centre + _BACKGROUND_RADIUS * diameter).astype(int)
    box = np.s_[top:bottom, left:right]
    y, x = np.nonzero(green[box] > 2 * STAINED)
    is_outside = np.hypot(x + left - centre[0], y + top - centre[1]) > radius + 0.3 * diameter
    around = np.sort(signal[box][y[is_outside], x[is_outside]])
    return (
        len(around) < 0.7 * diameter**2
        or nucleus.peak > _MIN_CONTRAST_RATIO * around[len(around) * 2 // 3]
    )


def _join_lobes(lobes: list[Chromatin], unstained: np.ndarray, diameter: float) -> list[Chromatin]:
    """Merge lobes in order of distance, while the result fits in one cell."""
    groups, parents = dict(enumerate(lobes)), list(range(len(lobes)))
    pairs = _find_close_pairs(lobes, _MAX_GAP * diameter)
    granules = _find_granules(lobes, pairs, diameter)
    for _, i, j in sorted(pair for pair in pairs if granules.isdisjoint(pair[1:])):
        while parents[i] != i:
            i = parents[i]
        while parents[j] != j:
            j = parents[j]
        if i != j and _is_same_cell(groups[i], groups[j], unstained, diameter):
            groups[i], parents[j] = groups[i].merge_with(groups.pop(j)), i
    return [group for i, group in groups.items() if i not in granules]


def _find_granules(lobes: list[Chromatin], pairs: list[Pair], diameter: float) -> set[int]:
    """Return the indices of thin lobes near a much stronger one, such as eosinophil granules."""
    return {
        weak
        for _, i, j in pairs
        for weak, strong in ((i, j), (j, i))
        if lobes[weak].peak < _GRANULE_FRACTION * lobes[strong].peak
        and lobes[weak].thickness < ROUND_THICKNESS * diameter
    }


def _find_close_pairs(lobes: list[Chromatin], max_gap: float) -> list[Pair]:
    """Return (gap, i, j) for the lobes within `max_gap`. `lobes` must be in row order."""
    boxes = np.array([cv2.boundingRect(lobe.points) for lobe in lobes]).reshape(-1, 4)
    low, high = boxes[:, :2], boxes[:, :2] + boxes[:, 2:] + max_gap
    pairs = []
    for i, end in enumerate(np.searchsorted(low[:, 1], high[:, 1], "right").tolist()):
        overlaps = (low[i + 1 : end, 0] <= high[i, 0]) & (high[i + 1 : end, 0] >= low[i, 0])
        for j in (np.flatnonzero(overlaps) + i + 1).tolist():
            a, b = (lobes[k].points[:: 1 + len(lobes[k].points) // 256] for k in (i, j))
            gap = math.sqrt(((a[:, :1] - b[:, 0]) ** 2 + (a[:, 1:] - b[:, 1]) ** 2).min())
            if gap <= max_gap:
                pairs.append((gap, i, j))
    return pairs


def _is_same_cell(a: Chromatin, b: Chromatin, unstained: np.ndarray, diameter: float) -> bool:
    """Return whether two lobes are close, with little background inside their convex hull.

    `unstained` is 2 on background, and 1 on red cells and pale cytoplasm.
    """
    merged = a.merge_with(b)
    if 2 * merged.enclosing_circle()[1] > _MAX_SPAN * diameter:
        return False
    left, top, width, height = cv2.boundingRect(merged.points)
    hull = np.zeros((height, width), np.uint8)
    cv2.fillConvexPoly(hull, cv2.convexHull(merged.points) - (left, top), 1)
    between = unstained[top : top + height, left : left + width][hull.view(bool)]
    if min(a.thickness, b.thickness) >= ROUND_THICKNESS * diameter:
        return bool((between > 0).mean() < 0.01)
    return bool((between > 1).mean() < 0.03)
