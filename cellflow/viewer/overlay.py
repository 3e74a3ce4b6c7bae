"""Renders cells as transparent tiles: outlines, then dots, then density as the zoom decreases."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import cv2
import imagecodecs
import numpy as np

from cellflow.arrays.box import Box
from cellflow.viewer.cells import Column, ImageCells, find_rows
from cellflow.viewer.pixels import TILE_SIZE, get_tile_box

HIDDEN = -1
# The ends of the colour map are too dark to see on a nucleus.
_SCALE_LEVELS = np.linspace(25, 235, 32).astype(np.uint8)[:, None]
COLOUR_SCALE = cv2.applyColorMap(_SCALE_LEVELS, cv2.COLORMAP_TURBO)[:, 0, ::-1]
_NULL_RGB = (150, 150, 150)
# The displayed diameter of the median cell, in pixels, from which each style is used.
_MIN_OUTLINE_DIAMETER, _MIN_DOT_DIAMETER = 7, 2
_MAX_CELLS_FOR_DOTS_ONLY = 5000
_DENSITY_BIN_SIZE, _DENSITY_PADDING_BINS, _MAX_DENSITY_ALPHA = 4, 4, 150
_PEAK_SAMPLE_SIZE = 20_000
_FRACTION_BITS = 4
_FILL_ALPHA = 110


@dataclass(frozen=True)
class Colouring:
    """Assigns colours to cells.

    Attributes
    ----------
    palette : ndarray of shape (colour_count, 3)
        RGB colours.
    get_codes : callable
        Maps ascending rows to indices into `palette`, or to `HIDDEN`.
    density_style : {"mode", "mean", "count"}
        Whether an area gets its most frequent colour, its mean colour on the scale, or the colour
        of its cell count.
    """

    palette: np.ndarray
    get_codes: Callable[[np.ndarray], np.ndarray]
    density_style: str = "mode"

    @classmethod
    def from_numbers(cls, column: Column) -> Colouring:
        (low, high), last = column.value_range, len(COLOUR_SCALE) - 1

        def get_codes(rows: np.ndarray) -> np.ndarray:
            scaled = (column.values[rows] - low) * (last / (high - low or 1))
            return np.nan_to_num(scaled.clip(0, last).round(), nan=last + 1).astype(np.int16)

        return cls(np.vstack([COLOUR_SCALE, _NULL_RGB]), get_codes, "mean")

    @classmethod
    def from_categories(cls, column: Column, colours: np.ndarray) -> Colouring:
        def get_codes(rows: np.ndarray) -> np.ndarray:
            values = column.values[rows]
            return np.where(values < 0, len(colours), values % len(colours))

        return cls(np.vstack([colours, _NULL_RGB]), get_codes)

    def filter_cells(self, is_visible: Callable[[np.ndarray], np.ndarray]) -> Colouring:
        return replace(
            self, get_codes=lambda rows: np.where(is_visible(rows), self.get_codes(rows), HIDDEN)
        )


def select_style(cells: ImageCells, downsample: float) -> str:
    """Return "outlines", "dots" or "density"."""
    diameter = cells.extents[0] / downsample
    if diameter >= _MIN_OUTLINE_DIAMETER:
        return "outlines"
    is_sparse = cells.record.row_count <= _MAX_CELLS_FOR_DOTS_ONLY
    return "dots" if diameter >= _MIN_DOT_DIAMETER or is_sparse else "density"


def render_overlay(
    cells: ImageCells,
    tile: tuple[float, int, int],
    colouring: Colouring,
    labelled_rows: np.ndarray,
    regions: Sequence[str],
) -> bytes:
    """Return the PNG of a (downsample, column, row) tile. `labelled_rows` are emphasised."""
    downsample, style = tile[0], select_style(cells, tile[0])
    box = Box(*map(round, get_tile_box(*tile)))  # type: ignore[arg-type]
    padding = _DENSITY_BIN_SIZE * _DENSITY_PADDING_BINS * downsample
    rows = cells.index.query_box(box.pad(math.ceil(max(padding, cells.extents[1]))))
    codes = colouring.get_codes(rows)
    if not (is_visible := codes != HIDDEN).all():
        rows, codes = rows[is_visible], codes[is_visible]
    x = (cells.index.x.take(rows) + (0.5 - box.left)) / downsample
    y = (cells.index.y.take(rows) + (0.5 - box.top)) / downsample
    is_labelled = np.zeros(len(rows), bool)
    is_labelled[find_rows(rows, labelled_rows)[0]] = True
    colours = [(*rgb, 255) for rgb in colouring.palette.tolist()]
    image = np.zeros((TILE_SIZE, TILE_SIZE, 4), np.uint8)
    if style == "outlines":
        # A value on a scale is hard to read from a thin line.
        has_fill = is_labelled | (colouring.density_style == "mean")
        upsampling = int(np.clip(cells.record.scale / downsample, 1, 4))
        for region in reversed(regions):
            outlines = cells.trace_contours(rows, region, upsampling)
            thickness = 2 if region == regions[0] and cells.extents[0] / downsample > 20 else 1
            for code in np.unique(codes).tolist():
                for is_filled in False, True:
                    selected = np.flatnonzero((codes == code) & (has_fill == is_filled))
                    rings = [ring for index in selected.tolist() for ring in outlines[index]]
                    rings = _project_rings(rings, cells.record.scale / upsampling, box, downsample)
                    _draw_rings(
                        image, rings, colours[code], thickness, is_filled and region == regions[0]
                    )
    else:
        if style == "dots":
            _draw_dots(
                image, x, y, np.array(colours, np.uint8)[codes], cells.extents[0] / downsample
            )
        else:
            image = _render_density(
                x, y, codes, colouring, _estimate_peak(cells, colouring) * downsample**2
            )
        for index in np.flatnonzero(is_labelled).tolist():
            centre = int(x[index]), int(y[index])
            cv2.circle(image, centre, 4, (255, 255, 255, 255), cv2.FILLED)
            cv2.circle(image, centre, 3, colours[codes[index]], cv2.FILLED)
    return bytes(imagecodecs.png_encode(image, level=1, filter=imagecodecs.PNG.FILTER.NONE))


def _project_rings(
    rings: list[np.ndarray], ring_scale: float, box: Box, downsample: float
) -> list[np.ndarray]:
    """Convert to OpenCV's fixed-point tile coordinates, whose origin is a pixel's centre."""
    if not rings:
        return []
    points = (np.concatenate(rings)[:, 0] + 0.5) * ring_scale
    points = (points - (box.left, box.top)) / downsample - 0.5
    fixed = (points * 2**_FRACTION_BITS).round().astype(np.int32)
    ends = np.cumsum([len(ring) for ring in rings]).tolist()
    return [fixed[start:end] for start, end in zip([0, *ends], ends, strict=False)]


def _draw_rings(
    image: np.ndarray, rings: list[np.ndarray], colour: tuple, thickness: int, is_filled: bool
) -> None:
    if rings and is_filled:
        cv2.fillPoly(image, rings, (*colour[:3], _FILL_ALPHA), cv2.LINE_8, _FRACTION_BITS)
    if rings:
        cv2.polylines(image, rings, True, colour, thickness, cv2.LINE_8, _FRACTION_BITS)


def _draw_dots(
    image: np.ndarray, x: np.ndarray, y: np.ndarray, colours: np.ndarray, diameter: float
) -> None:
    size = 4 if diameter >= 5 else 3
    for row_offset, column_offset in np.ndindex(size, size):
        rows = np.floor(y + (row_offset - size / 2 + 0.5)).astype(int)
        columns = np.floor(x + (column_offset - size / 2 + 0.5)).astype(int)
        is_inside = (np.minimum(rows, columns) >= 0) & (np.maximum(rows, columns) < TILE_SIZE)
        image[rows[is_inside], columns[is_inside]] = colours[is_inside]


def _estimate_peak(cells: ImageCells, colouring: Colouring) -> float:
    """Return the density that is drawn opaque. It is the same for every tile of a colouring."""
    rows = np.arange(0, cells.record.row_count, 1 + cells.record.row_count // _PEAK_SAMPLE_SIZE)
    visible_fraction = np.mean(colouring.get_codes(rows) != HIDDEN)
    # Classes cluster, so a class's peak falls more slowly than its fraction of the cells.
    return cells.index.peak_density * math.sqrt(max(visible_fraction, 0.001))


def _render_density(
    x: np.ndarray, y: np.ndarray, codes: np.ndarray, colouring: Colouring, peak: float
) -> np.ndarray:
    """Return RGBA whose opacity is the density relative to `peak` cells per tile pixel."""
    size = TILE_SIZE // _DENSITY_BIN_SIZE + 2 * _DENSITY_PADDING_BINS
    bin_x, bin_y = (
        (values / _DENSITY_BIN_SIZE + _DENSITY_PADDING_BINS).clip(0, size - 1).astype(np.int32)
        for values in (x, y)
    )
    bins = bin_y * size + bin_x

    def smooth_bins(sums: np.ndarray) -> np.ndarray:
        return cv2.GaussianBlur(sums.reshape(size, size).astype(np.float32), (5, 5), 1)

    def sum_bins(selected: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
        return smooth_bins(np.bincount(selected, weights, size**2))

    counts, last = sum_bins(bins), len(COLOUR_SCALE) - 1
    level = (counts / (peak * _DENSITY_BIN_SIZE**2)).clip(0, 1)
    alpha = np.sqrt(level)
    if colouring.density_style == "count":
        rgb, alpha = COLOUR_SCALE[(level * last).astype(int)], (6 * level).clip(0, 0.75)
    elif colouring.density_style == "mean":
        is_valid = codes <= last
        means = sum_bins(bins[is_valid], codes[is_valid]) / sum_bins(bins[is_valid]).clip(1e-6)
        rgb = COLOUR_SCALE[means.round().astype(int).clip(0, last)]
    else:
        by_code = np.bincount(
            codes.astype(np.intp) * size**2 + bins, minlength=len(colouring.palette) * size**2
        )
        layers = by_code.reshape(-1, size, size)
        present = np.flatnonzero(layers.any(axis=(1, 2)))
        smoothed = [smooth_bins(layers[code]) for code in present] or [counts]
        rgb = colouring.palette[np.append(present, 0)[np.argmax(smoothed, axis=0)]]
    image = np.dstack([rgb, alpha * _MAX_DENSITY_ALPHA]).astype(np.uint8)
    margin = _DENSITY_BIN_SIZE * _DENSITY_PADDING_BINS
    image = cv2.resize(image, None, fx=_DENSITY_BIN_SIZE, fy=_DENSITY_BIN_SIZE)
    return image[margin:-margin, margin:-margin]
