"""The `relations` extractor: cytological measures of the nucleus relative to the cytoplasm."""

from typing import ClassVar

import numpy as np
from pydantic import field_validator

from cellflow.features.base import Labels, as_masks, as_patch, get_checked_region
from cellflow.features.primitives import safe_divide, sum_regions
from cellflow.features.shape import COLUMN_INDEX, shape
from cellflow.stages import CELL, CYTOPLASM, NUCLEUS, Cells, Column, Extractor, Masks, Patch, Survey

_IRREGULARITY = "perimeter over that of the ellipse of equal area and elongation"
COLUMNS = (
    Column("nucleus_relations_area_ratio", "area of the nucleus over that of the cytoplasm"),
    Column("nucleus_relations_area_share", "area of the nucleus over that of the cell"),
    Column("nucleus_relations_offset", "distance from the cell's centroid to the nucleus's", 1),
    Column("nucleus_relations_relative_offset", "offset over the cell's equivalent radius"),
    Column("nucleus_relations_density_ratio", "mean optical density over the cytoplasm's"),
    Column("nucleus_relations_integrated_density", "sum of the nucleus's optical density", 2),
    Column("cytoplasm_relations_integrated_density", "sum of the cytoplasm's optical density", 2),
    Column("nucleus_relations_irregularity", f"nucleus: {_IRREGULARITY}"),
    Column("cell_relations_irregularity", f"cell: {_IRREGULARITY}"),
)


class Relations(Extractor):
    """Area ratio, offset, integrated optical density and contour irregularity."""

    fixed_regions: ClassVar[bool] = True

    regions: tuple[str, ...] = (NUCLEUS, CELL)
    """Always the nucleus and the cell."""
    channel: str = "auto"
    """The plane used as optical density: a stain, or a channel of a fluorescence image. "auto" is
    the total density of a bright-field image, and otherwise the nuclear channel."""

    @field_validator("regions")
    @classmethod
    def _check_regions(cls, regions: tuple[str, ...]) -> tuple[str, ...]:
        if set(regions) - {CYTOPLASM} != {NUCLEUS, CELL}:
            raise ValueError(f"regions must be nucleus and cell, got {regions}; leave it unset")
        return regions

    def columns(self) -> list[Column]:
        return list(COLUMNS)

    def measure(self, patch: Patch, cells: Cells, survey: Survey) -> np.ndarray:
        regions = (get_checked_region(patch, cells, name) for name in (NUCLEUS, CELL, CYTOPLASM))
        return _measure_relations(_get_density(patch, self.channel), *regions)


def relations(
    image: np.ndarray, nuclei: Labels, cells: np.ndarray, *, channel: str = "auto"
) -> np.ndarray:
    """Measure each nucleus relative to its cell.

    Parameters
    ----------
    image : ndarray of shape (y, x) or (y, x, channel)
    nuclei, cells : ndarray of shape (y, x)
        Label images with matching ids.
    channel : str
        See `Relations`.

    Returns
    -------
    float32 ndarray
        A row per nucleus, with the columns of `COLUMNS`.
    """
    patch = as_patch(image)
    inner, outer = as_masks(nuclei, patch.shape), as_masks(cells, patch.shape)
    if len(outer) != len(inner):
        outer = Masks.from_labels(cells, len(inner))
    return _measure_relations(_get_density(patch, channel), inner, outer, outer.subtract(inner))


def _get_density(patch: Patch, channel: str) -> np.ndarray:
    if channel == "auto":
        channel = "density" if patch.appearance.brightfield else "nuclear"
    return patch.channel(channel)


def _measure_relations(
    density: np.ndarray, nuclei: Masks, cells: Masks, cytoplasm: Masks
) -> np.ndarray:
    area, mass, _ = sum_regions(density, nuclei)
    outer_area, outer_mass, _ = sum_regions(density, cytoplasm)
    cell_shapes = shape(cells)
    offset = np.hypot(
        *(_compute_local_centroids(nuclei, cells) - _compute_local_centroids(cells, cells)).T
    )
    values = (
        safe_divide(area, outer_area),
        safe_divide(area, cell_shapes[:, COLUMN_INDEX["area"]]),
        offset,
        2 * offset / cell_shapes[:, COLUMN_INDEX["equivalent_diameter_area"]],
        safe_divide(mass * outer_area, outer_mass * area),
        mass,
        outer_mass,
        _compute_irregularity(shape(nuclei)),
        _compute_irregularity(cell_shapes),
    )
    return np.stack(values, axis=1, dtype=np.float32)


def _compute_local_centroids(masks: Masks, reference: Masks) -> np.ndarray:
    """Return centroids relative to the boxes of `reference`, for position-invariant rounding."""
    boxes = masks.boxes.copy()
    boxes[:, :2] -= reference.boxes[:, :2]
    return Masks(boxes, masks.pixels).centroids()


def _compute_irregularity(shapes: np.ndarray) -> np.ndarray:
    names = "area", "perimeter_crofton", "axis_major_length", "axis_minor_length"
    area, perimeter, major, minor = (shapes[:, COLUMN_INDEX[name]] for name in names)
    # Add one pixel's second moment to each axis, so that a line has a non-zero width.
    elongation = np.sqrt((major * major + 4 / 3) / (minor * minor + 4 / 3))
    semi_minor = np.sqrt(area / (np.pi * elongation))
    semi_major = semi_minor * elongation
    ramanujan = np.pi * (
        3 * (semi_major + semi_minor)
        - np.sqrt((3 * semi_major + semi_minor) * (semi_major + 3 * semi_minor))
    )
    return perimeter / ramanujan
