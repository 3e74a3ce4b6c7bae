"""Image-wide estimates for a smear: the red cell diameter and the minimum nuclear signal."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import cv2
import numpy as np

from cellflow.segment.blood.colour import ROMANOWSKY, STAINED, Stain, levelled_density
from cellflow.segment.blood.pyramid import build_pyramid

_SAMPLE_SIDE = 512
_RED_CELL_PER_LEUKOCYTE = 0.6
_MIN_RED_CELLS = 3
_MIN_ISOLATED_DIAMETER_PX = 30
_RELIABLE_RED_CELLS = 12
_FLOOR_MARGIN = 1.3
_MAX_RED_CELL_SIGNAL = 2.2


class Calibration(NamedTuple):
    """The result of `calibrate`.

    Attributes
    ----------
    diameter_px : float or None
        Red cell diameter, or None if no cell was found.
    stain : Stain
        The stain, with its floor raised above the red cells' signal.
    is_reliable : bool
        Whether the diameter was measured on at least 12 red cells.
    """

    diameter_px: float | None
    stain: Stain
    is_reliable: bool


def calibrate(images: Sequence[np.ndarray], *, stain: Stain = ROMANOWSKY) -> Calibration:
    """Estimate a smear's scale and stain floor from red cells or leukocytes.

    Parameters
    ----------
    images : sequence of uint8 ndarray of shape (y, x, 3)
        RGB samples of one smear.
    stain : Stain
        The initial stain.

    Returns
    -------
    Calibration
    """
    cells = [cell for rgb in images for cell in _measure_cells(rgb, stain)]
    if not cells:
        return Calibration(None, stain, False)
    diameters, signals, greens = np.array(cells).T
    floor = _estimate_floor(
        signals[diameters > 0.5 * _weighted_median(diameters, diameters**2)], stain.floor
    )
    implied = np.where(signals > floor, _RED_CELL_PER_LEUKOCYTE * diameters, diameters)
    diameter = _weighted_median(implied, diameters**2)
    red = (signals <= floor) & (greens > 2 * STAINED) & (diameters > 0.5 * diameter)
    is_reliable = bool(red.sum() >= _RELIABLE_RED_CELLS)
    if not is_reliable:  # an isolated platelet differs from a lymphocyte only in size
        diameter = max(diameter, min(_MIN_ISOLATED_DIAMETER_PX, max(images[0].shape) / 4))
    return Calibration(diameter, stain._replace(floor=floor), is_reliable)


def _estimate_floor(signals: np.ndarray, min_floor: float) -> float:
    """Raise the floor above the median signal, which is a red cell's unless it is very high."""
    if len(signals) < _MIN_RED_CELLS:
        return min_floor
    typical = float(np.sort(signals)[(len(signals) - 1) // 2])
    return (
        max(min_floor, _FLOOR_MARGIN * typical)
        if typical < _MAX_RED_CELL_SIGNAL * min_floor
        else min_floor
    )


def _measure_cells(rgb: np.ndarray, stain: Stain) -> Iterator[tuple[float, ...]]:
    """Yield each cell's diameter and the 85th percentiles of its signal and green density."""
    small, factor, _ = build_pyramid(rgb, max_factor=(rgb.size / 3) ** 0.5 / _SAMPLE_SIDE)[-1]
    densities = levelled_density(cv2.blur(small, (5, 5)))
    signal = stain.compute_signal(densities)
    mask = cv2.medianBlur((densities[..., 1] > STAINED).view(np.uint8), 5)
    for y, x, radius in _find_inscribed_circles(_fill_convex(mask)):
        half_side = int(0.7 * radius)
        square = np.s_[y - half_side : y + half_side + 1, x - half_side : x + half_side + 1]
        yield (
            2 * factor * radius,
            _upper_percentile(signal[square]),
            _upper_percentile(densities[square][..., 1]),
        )


def _upper_percentile(values: np.ndarray) -> float:
    return float(np.sort(values, axis=None)[int(0.85 * values.size)])


def _fill_convex(mask: np.ndarray) -> np.ndarray:
    """Fill convex components and holes: isolated cells and the central pallor of red cells."""
    contours, hierarchy = cv2.findContours(mask, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE)
    for contour, (*_, parent) in zip(contours, hierarchy[0] if contours else (), strict=True):
        hull = cv2.convexHull(contour)
        if cv2.contourArea(contour) >= (0.88 if parent >= 0 else 0.8) * cv2.contourArea(hull):
            cv2.fillPoly(mask, [contour], 1)
    return mask


def _find_inscribed_circles(mask: np.ndarray) -> Iterator[tuple[int, int, float]]:
    """Yield (row, column, radius) of the largest non-overlapping circles inside `mask`."""
    depth = cv2.distanceTransform(np.pad(mask, 1), cv2.DIST_L2, 5)[1:-1, 1:-1]
    peaks = np.argwhere((depth == cv2.dilate(depth, np.ones((5, 5)))) & (depth > 3))
    covered = np.zeros_like(mask)
    for y, x in peaks[np.argsort(-depth[tuple(peaks.T)], kind="stable")].tolist():
        if not covered[y, x]:
            cv2.circle(covered, (x, y), round(1.3 * float(depth[y, x])), 1, cv2.FILLED)
            yield y, x, float(depth[y, x])


def _weighted_median(values: np.ndarray, weights: np.ndarray) -> float:
    return float(np.quantile(values, 0.5, weights=weights, method="inverted_cdf"))
