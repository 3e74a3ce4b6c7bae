"""Whole cells from membrane or cytoplasm markers, by geodesic propagation from the nuclei.

The method follows Jones, Carpenter and Golland (2005): each pixel joins the nucleus with the
cheapest path to it, and a path costs its length plus the intensity changes along it.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import cv2
import numpy as np

from cellflow.segment.expansion import MAX_EXPANSION_PX, ExpandingSegmenter, expand_labels
from cellflow.segment.nuclei.foreground import fill_holes
from cellflow.stages import CELL, NUCLEUS, Cells, Patch, Survey, kernel

# Lengths are in nuclear diameters, and intensities relative to the markers' bright level.
_MAX_WIDTH, _MIN_WIDTH = 1.5, 0.15
_DEFAULT_EXPANSION, _DEFAULT_EXPANSION_UM = 0.3, 3.0
_SMOOTHING = 0.06
_COST_PER_DIAMETER = 1.0
_PEAK_RADIUS, _BACKGROUND_RADIUS = 0.33, 0.7
_MIN_RISE, _MAX_RISE, _MAX_BACKGROUND = 0.15, 0.45, 0.5
_MAX_FRAGMENT_AREA, _MAX_DEBRIS_AREA = 0.35, 0.1  # relative to a typical nucleus
_MAX_SWEEPS = 8


class MembraneSegmenter(ExpandingSegmenter):
    """A nucleus segmenter that can derive whole cells from marker channels."""

    added: ClassVar[Mapping[str, Any]] = {"cytoplasm": False, "membrane": ()}

    cytoplasm: bool = False
    """Give whole cells even if no expansion is set: 3 µm around each nucleus, or without a pixel
    size 0.3 nuclear diameters."""
    membrane: tuple[str, ...] = ()
    """Membrane or cytoplasm channels that outline whole cells. A cell without any marker around
    its nucleus is expanded instead."""

    def regions(self) -> tuple[str, ...]:
        return (NUCLEUS, CELL) if self.cytoplasm or self.membrane else super().regions()

    def survey_cells(self, samples: Sequence[Patch], diameter_px: float) -> Survey:
        """Return the survey entries for `build_cells`, given the typical nuclear diameter."""
        if not (self.cytoplasm or self.membrane):
            return {}
        mpp = samples[0].mpp
        default_px = _DEFAULT_EXPANSION_UM / mpp if mpp else _DEFAULT_EXPANSION * diameter_px
        expand_px = self.expansion_px(mpp) or min(max(default_px, 1), MAX_EXPANSION_PX)
        levels = []
        for name in self.membrane:
            planes = (_smooth_plane(sample.channel(name), diameter_px) for sample in samples)
            values = np.concatenate([plane[::3, ::3].ravel() for plane in planes])
            low, median, high = np.quantile(values, [0.02, 0.5, 0.999]).tolist()
            # Over the marked pixels only, so that the level is independent of the confluence.
            marked = values[values >= low + 0.1 * (high - low)]
            bright = float(np.quantile(marked, 0.9))
            is_empty = high - median < 2 * (median - low) and high - low < 0.25 * abs(median)
            levels.append((low, 0 if is_empty or bright <= low else 1 / (bright - low)))
        return {"cells": {"levels": levels, "diameter_px": diameter_px, "expand_px": expand_px}}

    def get_cell_halo_px(self, mpp: float | None, survey: Survey) -> int:
        """Return the halo that includes every nucleus competing for a cell's pixels."""
        if "cells" not in survey:
            return self.expansion_halo_px(mpp)
        width_px = _get_max_width_px(survey["cells"]["diameter_px"]) if self.membrane else 0
        return math.ceil(2 * max(survey["cells"]["expand_px"], width_px))

    def build_cells(self, nuclei: np.ndarray, patch: Patch, survey: Survey) -> Cells:
        """Convert a label image of nuclei to cells, by the markers or else by expansion."""
        if "cells" not in survey:
            return self.cells_around(nuclei, patch.mpp)
        diameter_px, expand_px = survey["cells"]["diameter_px"], survey["cells"]["expand_px"]
        if not self.membrane:
            cells = expand_labels(nuclei, distance_px=expand_px)
            return Cells.from_labels(nucleus=nuclei, cell=cells)
        signal = np.zeros(patch.shape, np.float32)
        for name, (low, gain) in zip(self.membrane, survey["cells"]["levels"], strict=True):
            plane = (_smooth_plane(patch.channel(name), diameter_px) - low) * np.float32(gain)
            np.maximum(signal, plane, out=signal)
        nuclei = remove_fragments(nuclei, diameter_px)
        cells = propagate_cells(nuclei, signal, diameter_px, expand_px)
        return Cells.from_labels(nucleus=nuclei, cell=cells)


def remove_fragments(nuclei: np.ndarray, diameter_px: float) -> np.ndarray:
    """Remove the pieces of nuclei that would each claim part of a cell.

    A small object is a fragment if another nucleus or the image's edge cuts it.
    """
    areas = np.bincount(nuclei.ravel()) / (np.pi / 4 * diameter_px**2)
    is_cut = np.zeros(len(areas), bool)
    for labels in (nuclei, nuclei.T):
        is_cut[labels[[0, -1]]] = True
        first, second = labels[:-2], labels[2:]
        is_contact = (first != second) & (first > 0) & (second > 0)
        is_cut[first[is_contact]] = is_cut[second[is_contact]] = True
    is_fragment = areas < np.where(is_cut, _MAX_FRAGMENT_AREA, _MAX_DEBRIS_AREA)
    return np.where(is_fragment[nuclei], 0, nuclei)


def propagate_cells(
    nuclei: np.ndarray, signal: np.ndarray, diameter_px: float, fallback_px: float
) -> np.ndarray:
    """Grow labelled `nuclei` into cells.

    Parameters
    ----------
    nuclei : ndarray of shape (y, x)
    signal : float32 ndarray of shape (y, x)
        The markers, from 0 at the background to about 1 where they are bright.
    diameter_px : float
        The typical nuclear diameter.
    fallback_px : float
        The expansion of a nucleus that has no marker around it.
    """
    width_px = _get_max_width_px(diameter_px)
    # Half-way up the local edge, which excludes the out-of-focus haze around bright cells.
    high = cv2.dilate(signal, _make_square(_PEAK_RADIUS * diameter_px))
    low = np.minimum(
        cv2.erode(signal, _make_square(_BACKGROUND_RADIUS * diameter_px)), _MAX_BACKGROUND
    )
    threshold = low + np.clip((high - low) / 2, _MIN_RISE, _MAX_RISE)
    mask = ((signal > threshold) | (nuclei > 0)).view(np.uint8)
    # The cytoplasm inside a membrane marker is dark.
    fill_holes(mask, np.ones(mask.shape, bool), max_area_px=np.pi * width_px**2)
    allowed = mask.view(bool) & (expand_labels(nuclei, distance_px=width_px) > 0)
    allowed |= expand_labels(nuclei, distance_px=min(fallback_px, _MIN_WIDTH * diameter_px)) > 0

    labels = np.pad(np.asarray(nuclei, np.int32), 1)
    costs = np.where(labels > 0, np.float32(0), np.float32(np.inf))
    # Unlike the intensity, its root makes the edges of dim cells as costly as those of bright ones.
    elevation = np.pad(np.sqrt(signal), 1)
    step_cost = np.float32(_COST_PER_DIAMETER / diameter_px)
    arrays = labels.ravel(), costs.ravel(), elevation.ravel()
    indices = np.flatnonzero(np.pad(allowed & (nuclei == 0), 1))
    for _ in range(_MAX_SWEEPS):
        if not _relax_paths(*arrays, indices, labels.shape[1], step_cost):
            break
    cells = labels[1:-1, 1:-1]

    marked = np.bincount(cells[(signal > _MIN_RISE) & (nuclei == 0)], minlength=nuclei.max() + 1)
    expanded = expand_labels(nuclei, distance_px=fallback_px)
    return np.where((cells == 0) & (marked < diameter_px)[expanded], expanded, cells)


def _make_square(radius_px: float) -> np.ndarray:
    return np.ones((2 * round(radius_px) + 1,) * 2, np.uint8)


def _get_max_width_px(diameter_px: float) -> float:
    return min(_MAX_WIDTH * diameter_px, MAX_EXPANSION_PX)


def _smooth_plane(plane: np.ndarray, diameter_px: float) -> np.ndarray:
    """Filter in float64, whose position-dependent rounding is lost in the cast to float32."""
    sigma_px = max(_SMOOTHING * diameter_px, 0.7)
    return cv2.GaussianBlur(plane.astype(np.float64), (0, 0), sigma_px).astype(np.float32)


@kernel
def _relax_paths(
    labels: np.ndarray,
    costs: np.ndarray,
    elevation: np.ndarray,
    indices: np.ndarray,
    stride: int,
    step_cost: np.float32,
) -> bool:
    """Relax the shortest paths in one forward and one backward pass. Return whether any changed."""
    is_changed = False
    offsets = (1, stride, stride - 1, stride + 1)
    for direction in (1, -1):
        for pixel in indices[::direction]:
            for k in range(4):
                other = pixel - direction * offsets[k]
                length = step_cost * np.float32(1 if k < 2 else math.sqrt(2))
                cost = costs[other] + length + abs(elevation[pixel] - elevation[other])
                if cost < costs[pixel]:
                    costs[pixel], labels[pixel], is_changed = cost, labels[other], True
    return is_changed
