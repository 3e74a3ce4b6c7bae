"""Outline Pap cells. They overlap, so the network segments one cell per window."""

import itertools
from dataclasses import dataclass
from typing import Self

import cv2
import numpy as np

from cellflow.segment.net.network import Network
from cellflow.segment.pap.pyramid import Pyramid
from cellflow.stages import CELL, NUCLEUS, Cells, Masks, Patch

WINDOW_PX = 80
INITIAL_WINDOW_UM, _MAX_WINDOW_UM = 110.0, 136.0
NUCLEUS_WINDOW_FACTOR, CELL_WINDOW_FACTOR = 2.0, 1.6
"""The side of a fitted window, as a multiple of the longer side of the mask in it."""
_NUCLEUS_MAP, _CELL_MAP = range(2)

_COORDINATES = (np.arange(WINDOW_PX, dtype=np.float32) + 0.5) / WINDOW_PX - 0.5
_MARKER_SIGMA = 0.04
_MAX_FILL = 0.85
_MIN_CROP_LOGIT = 0.5
_BATCH_SIZE = 16

type MaskCrop = tuple[int, int, np.ndarray]
"""The top and left of a mask in image coordinates, and the mask."""


@dataclass(frozen=True)
class Window:
    """A rectangle in image coordinates, resampled to the network's input size.

    `marker` is a point in the nucleus of the cell to segment. A single-cell crop needs none.
    """

    centre: np.ndarray
    sides: np.ndarray
    marker: np.ndarray | None = None

    @classmethod
    def from_mask(
        cls, crop: MaskCrop, factor: float, marker: np.ndarray, max_side: float = np.inf
    ) -> Self:
        """Return a square window of `factor` times the mask's longer side, centred on it."""
        side = min(factor * max(*crop[2].shape, 4), max_side)
        return cls(_get_centre(crop), np.full(2, side), marker)

    def create_marker_plane(self) -> np.ndarray:
        """Return a Gaussian at the marker, or zeros without one."""
        if self.marker is None:
            return np.zeros((WINDOW_PX, WINDOW_PX), np.float32)
        position = ((self.marker - self.centre) / self.sides).astype(np.float32)
        offsets = _COORDINATES - position[:, None]
        return np.outer(*np.exp(-0.5 * (offsets / np.float32(_MARKER_SIGMA)) ** 2))

    def resample_output(
        self, logits: np.ndarray, origin: np.ndarray, shape: np.ndarray, spacing: float = 1
    ) -> np.ndarray:
        """Resample one of this window's outputs to a grid in image coordinates."""
        zoom = len(logits) / self.sides
        shift = (origin - self.centre) * zoom + (len(logits) - 1) / 2
        affine = np.array([[spacing * zoom[1], 0, shift[1]], [0, spacing * zoom[0], shift[0]]])
        flags, size = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP, shape.astype(int)[::-1].tolist()
        return cv2.warpAffine(logits, affine, size, flags=flags, borderMode=cv2.BORDER_REPLICATE)

    def extract_mask(self, logits: np.ndarray, pyramid: Pyramid) -> MaskCrop:
        """Return the filled component nearest to the marker or, without one, to the max logit."""
        origin = np.maximum(np.ceil(self.centre - self.sides / 2), pyramid.origin).astype(int)
        end = np.minimum(np.ceil(self.centre + self.sides / 2), pyramid.origin + pyramid.shape)
        logits = self.resample_output(logits, origin, np.maximum(end - origin, 1))
        contours = cv2.findContours(
            (logits > 0).view(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE
        )[0]
        if not contours:
            return 0, 0, np.zeros((0, 0), bool)
        if self.marker is None:
            point = cv2.minMaxLoc(logits)[3]
        else:
            point = (self.marker - origin)[::-1].tolist()
        contour = max(contours, key=lambda contour: cv2.pointPolygonTest(contour, point, True))
        x, y, width, height = cv2.boundingRect(contour)
        mask = cv2.drawContours(
            np.zeros((height, width), np.uint8), [contour], 0, 1, -1, offset=(-x, -y)
        )
        return origin[0] + y, origin[1] + x, mask.view(bool)


def sample_windows(pyramid: Pyramid, windows: list[Window]) -> np.ndarray:
    """Return (window, 4, y, x): the absorbed fraction of each colour, and the marker plane."""
    centres = np.array([window.centre for window in windows], np.float64)
    sides = np.array([window.sides for window in windows], np.float32)
    spacings = sides.min(axis=1) / WINDOW_PX
    values = pyramid.sample_grids(centres, sides[..., None] * _COORDINATES, spacings)
    planes = np.empty((len(windows), 4, WINDOW_PX, WINDOW_PX), np.float32)
    np.subtract(1, np.divide(values, 255, out=values), out=planes[:, :3])
    for plane, window in zip(planes[:, 3], windows, strict=True):
        plane[:] = window.create_marker_plane()
    return planes


def segment_crop(patch: Patch, network: Network) -> Cells:
    """Segment the one cell of a single-cell crop, if it has one."""
    pyramid = Pyramid(patch)
    whole = Window(pyramid.origin + (pyramid.shape - 1) / 2, pyramid.shape)
    logits = _predict_with_flips(network, sample_windows(pyramid, [whole])[0])
    if logits[_NUCLEUS_MAP].max() < _MIN_CROP_LOGIT or pyramid.shape.min() < 8:
        return create_cells([], patch)
    coarse_nucleus = whole.extract_mask(logits[_NUCLEUS_MAP], pyramid)
    if not coarse_nucleus[2].size:
        return create_cells([], patch)
    marker = _get_centre(coarse_nucleus)
    window = Window.from_mask(coarse_nucleus, NUCLEUS_WINDOW_FACTOR, marker)
    fine_logits = _predict_with_flips(network, sample_windows(pyramid, [window])[0])[_NUCLEUS_MAP]
    # The first pass has the whole cell as context, and is weighted by its relative resolution.
    spacing = window.sides[0] / len(fine_logits)
    origin = window.centre - (window.sides - spacing) / 2
    coarse_logits = whole.resample_output(
        logits[_NUCLEUS_MAP], origin, np.array(fine_logits.shape), spacing
    )
    coarse_weight = min(window.sides[0] / whole.sides.mean(), 1)
    nucleus = window.extract_mask(fine_logits + coarse_logits * coarse_weight, pyramid)
    cell = Window(whole.centre, whole.sides, marker).extract_mask(logits[_CELL_MAP], pyramid)
    return create_cells([(nucleus if nucleus[2].size else coarse_nucleus, cell)], patch)


def segment_cytoplasm(
    pyramid: Pyramid, network: Network, markers: np.ndarray, mpp: float, min_fill: float
) -> list[MaskCrop]:
    """Segment the cell at each marker, again in a fitted window if the first fits it badly.

    `min_fill` is the fraction of the first window's side below which a cell is too small for it.
    """

    def segment_windows(windows: list[Window]) -> list[MaskCrop]:
        masks = []
        for batch in map(list, itertools.batched(windows, _BATCH_SIZE, strict=False)):
            outputs = network.predict_batch(sample_windows(pyramid, batch))[:, _CELL_MAP]
            pairs = zip(batch, outputs, strict=True)
            masks += [window.extract_mask(logits, pyramid) for window, logits in pairs]
        return masks

    side = INITIAL_WINDOW_UM / mpp
    cells = segment_windows([Window(marker, np.full(2, side), marker) for marker in markers])
    fitted_windows = {
        index: Window.from_mask(cell, CELL_WINDOW_FACTOR, markers[index], _MAX_WINDOW_UM / mpp)
        for index, cell in enumerate(cells)
        if cell[2].size and not min_fill < max(cell[2].shape) / side < _MAX_FILL
    }
    refined_cells = segment_windows(list(fitted_windows.values()))
    for index, cell in zip(fitted_windows, refined_cells, strict=True):
        cells[index] = cell
    return cells


def create_cells(pairs: list[tuple[MaskCrop, MaskCrop]], patch: Patch) -> Cells:
    """Return cells in patch coordinates from (nucleus, cell) pairs. A cell includes its nucleus."""
    nuclei = Masks.from_crops(nucleus for nucleus, _ in pairs)
    cells = Masks.from_crops(_merge_masks(*pair) for pair in pairs)
    return Cells.from_masks(**{NUCLEUS: nuclei, CELL: cells}).shifted(
        -patch.origin[0], -patch.origin[1]
    )


def _predict_with_flips(network: Network, planes: np.ndarray) -> np.ndarray:
    """Return the mean output over the four flips of one window."""
    flips = [(), (1,), (2,), (1, 2)]
    outputs = network.predict_batch(np.stack([np.flip(planes, axes) for axes in flips]))
    return np.mean([np.flip(*pair) for pair in zip(outputs, flips, strict=True)], axis=0)


def _get_centre(crop: MaskCrop) -> np.ndarray:
    top, left, mask = crop
    return np.array([top, left]) + (np.array(mask.shape) - 1) / 2


def _merge_masks(*crops: MaskCrop) -> MaskCrop:
    crops = tuple(crop for crop in crops if crop[2].size)
    top, left = min(y for y, _, _ in crops), min(x for _, x, _ in crops)
    bottom = max(y + len(mask) for y, _, mask in crops)
    right = max(x + mask.shape[1] for _, x, mask in crops)
    union = np.zeros((bottom - top, right - left), bool)
    for y, x, mask in crops:
        union[y - top :, x - left :][: len(mask), : mask.shape[1]] |= mask
    return top, left, union
