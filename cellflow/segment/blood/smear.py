"""Detection and segmentation of all leukocytes in an image."""

import math
from collections.abc import Callable

import cv2
import numpy as np

from cellflow.segment.blood.colour import ROMANOWSKY, Stain
from cellflow.segment.blood.detection import find_nuclei
from cellflow.segment.blood.elm import ELMEnsemble
from cellflow.segment.blood.learning import PixelModel
from cellflow.segment.blood.leukocyte import Leukocyte
from cellflow.segment.blood.lobes import Chromatin
from cellflow.segment.blood.outline import fill_outline
from cellflow.segment.blood.pyramid import Level, Window, build_pyramid, cut_window
from cellflow.stages import Cells, Masks

_COARSE_DIAMETER_PX = 10
_WINDOW_PX = 76
_CYTOPLASM_WIDTH = 1.2

type Crop = tuple[int, int, np.ndarray]


def find_leukocytes(
    rgb: np.ndarray,
    *,
    diameter_px: float,
    stain: Stain = ROMANOWSKY,
    ensemble: ELMEnsemble | None = None,
    model: PixelModel | None = None,
    origin: tuple[int, int] = (0, 0),
    select: Callable[[np.ndarray, float], np.ndarray] | None = None,
) -> Cells:
    """Segment the nucleus and the cell of each leukocyte.

    Parameters
    ----------
    rgb : uint8 ndarray of shape (y, x, 3)
    diameter_px : float
        Red cell diameter, as estimated by `calibrate`.
    stain : Stain
        The nuclear stain, as fitted by `calibrate`.
    ensemble : ELMEnsemble, optional
        Size of the per-cell ELMs.
    model : PixelModel, optional
        Result of supervised training.
    origin : tuple of int
        Position of the first pixel in the whole image.
    select : callable, optional
        `select(centres, radius)` returns which cells to segment, like `Patch.near_core`.

    Returns
    -------
    Cells
    """
    levels = build_pyramid(rgb, max_factor=diameter_px / _COARSE_DIAMETER_PX, origin=origin)
    coarse = levels[-1]
    detections = find_nuclei(coarse.rgb, stain, diameter_px / coarse.factor)
    labels = np.zeros(coarse.rgb.shape[:2], np.int32)
    for label, nucleus in enumerate(detections, 1):
        labels[nucleus.points[:, 1], nucleus.points[:, 0]] = label
    nuclei, cells = [], []
    for label, nucleus in enumerate(detections, 1):
        (x, y), radius = nucleus.enclosing_circle()
        centre = np.array([[y, x]]) * coarse.factor + coarse.corner
        if select and not select(centre, (radius + 2) * coarse.factor + diameter_px / 2)[0]:
            continue
        window = _crop_nucleus_window(nucleus, levels, diameter_px)
        seed = _make_seed(labels, label, coarse, window)
        if (seed == 1).any():
            leukocyte = Leukocyte(window.rgb, seed, ensemble or ELMEnsemble(), model)
            outline = leukocyte.trace_outline()
            nucleus_crop, cell_crop = _upsample_masks(
                leukocyte.score_nucleus(outline), outline, window
            )
            nuclei.append(nucleus_crop)
            cells.append(cell_crop)
    return Cells.from_masks(nucleus=Masks.from_crops(nuclei), cell=Masks.from_crops(cells))


def _crop_nucleus_window(nucleus: Chromatin, levels: list[Level], diameter_px: float) -> Window:
    _, factor, corner = levels[-1]
    centre, radius = nucleus.enclosing_circle()
    x, y = np.floor((centre + 0.5) * factor).astype(int).tolist()
    size = max(diameter_px, 0.8 * factor * math.sqrt(len(nucleus.points)))
    radius_px = round(radius * factor + _CYTOPLASM_WIDTH * size)
    return cut_window(levels, (corner[0] + y, corner[1] + x), radius_px, _WINDOW_PX)


def _make_seed(labels: np.ndarray, label: int, coarse: Level, window: Window) -> np.ndarray:
    """Resample the coarse labels to the window: 1 for `label`, and 2 for other nuclei."""
    offset = np.subtract(window.corner, coarse.corner)
    top, left = np.maximum(offset // coarse.factor - 1, 0)
    bottom, right = (offset + window.shape) // coarse.factor + 2
    near = labels[top:bottom, left:right]
    zoom = coarse.factor / window.steps
    shift = (np.array([left, top]) * coarse.factor - offset[::-1]) / window.steps + (zoom - 1) / 2
    matrix = np.array([[zoom[0], 0, shift[0]], [0, zoom[1], shift[1]]])
    seed = np.zeros(window.rgb.shape[:2], np.uint8)
    for value, mask in (2, (near != label) & (near > 0)), (1, near == label):
        if mask.any():
            seed[cv2.warpAffine(mask * np.uint8(255), matrix, seed.shape[::-1]) > 127] = value
    return seed


def _upsample_masks(score: np.ndarray, outline: np.ndarray, window: Window) -> tuple[Crop, Crop]:
    """Return the nucleus and cell masks at full resolution."""
    cell = fill_outline((outline + 0.5) * window.steps - 0.5, window.shape)
    nucleus = (cv2.resize(score, window.shape[::-1]) > 0) & cell.view(bool)
    return _crop_to_bounds(nucleus.view(np.uint8), window), _crop_to_bounds(cell, window)


def _crop_to_bounds(mask: np.ndarray, window: Window) -> Crop:
    left, top, width, height = cv2.boundingRect(mask)
    crop = mask[top : top + height, left : left + width].copy()
    return window.corner[0] + top, window.corner[1] + left, crop
