"""The `compartments` aggregator: tumour, margin and stroma from local class densities."""

import math
from typing import TYPE_CHECKING, Any

import cv2
import numpy as np
import shapely
from pydantic import Field

from cellflow.aggregate import base
from cellflow.aggregate.base import UM2_PER_MM2, divide_or_nan
from cellflow.stages import (
    Aggregation,
    Aggregator,
    AggregatorOutputs,
    CellflowError,
    CellSchema,
    CellTable,
    Column,
)

if TYPE_CHECKING:
    import pandas as pd

COMPARTMENTS = "tumour", "margin", "stroma"
# An image that needs more bins than this gets wider ones.
BIN_UM, MAX_BIN_COUNT = 10.0, 16_000_000
# Without a tissue mask or area, tissue is the area within this distance of a cell.
MAX_CELL_DISTANCE_UM = 50.0
# The suffix of each immunostain column, and the suffix of its mean over cells.
_SCORE_SUFFIXES = {"_dab_positive": "_dab_positive_share", "_dab_score": "_dab_h_score"}


class Compartments(Aggregator):
    """Divides the tissue into tumour, margin and stroma, and gives densities and scores in each."""

    needs_mpp = True

    tumour: tuple[str, ...] = ()
    """The tumour classes. By default, those named tumour, epithelial, carcinoma or similar."""
    sigma_um: float = Field(25.0, ge=5, le=500)
    """The standard deviation of the Gaussian kernel that estimates the local densities."""
    min_fraction: float = Field(0.5, ge=0, le=1)
    """The minimum local fraction of tumour cells in the tumour compartment."""
    min_density_per_mm2: float = Field(1000.0, gt=0)
    """The minimum local density of tumour cells in the tumour compartment."""
    margin_um: float = Field(50.0, ge=0)
    """The width of the margin, which lies outside the tumour compartment."""

    def outputs(self, schema: CellSchema) -> AggregatorOutputs:
        self._find_tumour_indices(schema)
        scores, image = _find_scores(schema).values(), []
        for name in COMPARTMENTS:
            image.append(Column(f"{name}_area_mm2", f"Area of the {name}"))
            for label in schema.classes:
                cells = f"{label} cells in the {name}"
                image.append(Column(f"{name}_count_{label}", cells))
                image.append(Column(f"{name}_density_{label}_per_mm2", f"{cells}, per mm²"))
            image += [Column(f"{name}_{score}", f"{score} in the {name}") for score in scores]
        image.append(Column("tumour_cells", "Number of cells of the tumour classes"))
        image += [Column(f"tumour_cells_{score}", f"{score} of tumour cells") for score in scores]
        cell_column = Column("compartment", "tumour, margin or stroma")
        return AggregatorOutputs([cell_column], image, categories={"compartment": COMPARTMENTS})

    def aggregate(self, cells: CellTable) -> Aggregation:
        assert cells.mpp is not None
        bin_px = max(BIN_UM / cells.mpp, math.sqrt(cells.height * cells.width / MAX_BIN_COUNT))
        shape = math.ceil(cells.height / bin_px), math.ceil(cells.width / bin_px)
        indices = [((cells[axis] + 0.5) / bin_px).astype(np.intp) for axis in "yx"]
        bins = np.ravel_multi_index(indices, shape, mode="clip")
        is_tumour_cell = np.isin(cells["class"], self._find_tumour_indices(cells.schema))
        raster = self._classify_bins(bins, is_tumour_cell, shape, bin_px * cells.mpp)
        labels = raster.ravel()[bins]
        is_tissue = _find_tissue(cells, bins, shape, bin_px)
        scores = {name: cells[column] for column, name in _find_scores(cells.schema).items()}
        values = {f"tumour_cells_{n}": _compute_mean(v[is_tumour_cell]) for n, v in scores.items()}
        values["tumour_cells"], outlines = int(is_tumour_cell.sum()), {}
        for index, name in enumerate(COMPARTMENTS):
            outlines[name] = _clip_to_image(
                trace_mask(is_tissue & (raster == index), bin_px), cells
            )
            area_mm2, rows = outlines[name].area * cells.mpp**2 / UM2_PER_MM2, labels == index
            values[f"{name}_area_mm2"] = area_mm2
            for label, count in zip(cells.schema.classes, cells.count_classes(rows), strict=True):
                values[f"{name}_count_{label}"] = count
                values[f"{name}_density_{label}_per_mm2"] = divide_or_nan(count, area_mm2)
            values |= {f"{name}_{n}": _compute_mean(v[rows]) for n, v in scores.items()}
        return Aggregation({"compartment": labels}, values, outlines=outlines)

    def _find_tumour_indices(self, schema: CellSchema) -> list[int]:
        classes = base.require_classes(schema)
        if not (names := self.tumour or base.find_tumour_classes(schema)):
            raise CellflowError(
                f"none of the classes {', '.join(classes)} is named like a tumour class; "
                "choose them with --set compartments.tumour=CLASS"
            )
        return base.find_class_indices(names, schema, "tumour")

    def _classify_bins(
        self, bins: np.ndarray, is_tumour_cell: np.ndarray, shape: tuple[int, int], bin_um: float
    ) -> np.ndarray:
        """Return each bin's index into `COMPARTMENTS`."""

        def estimate_density(selected_bins: np.ndarray) -> np.ndarray:
            counts = np.zeros(shape, np.float32)
            np.add.at(counts.ravel(), selected_bins, np.float32(UM2_PER_MM2 / bin_um**2))
            sigma = self.sigma_um / bin_um
            return cv2.GaussianBlur(counts, (0, 0), sigma, borderType=cv2.BORDER_REFLECT)

        tumour_density = estimate_density(bins[is_tumour_cell])
        is_tumour = tumour_density >= self.min_density_per_mm2
        is_tumour &= tumour_density >= self.min_fraction * estimate_density(bins)
        is_stroma = ~_dilate_mask(is_tumour, self.margin_um / bin_um)
        return (~is_tumour).astype(np.int8) + is_stroma


def _find_scores(schema: CellSchema) -> dict[str, str]:
    """Map each immunostain column to the name of its mean."""
    return {
        column: column.removesuffix(suffix) + mean_suffix
        for column in schema.columns
        for suffix, mean_suffix in _SCORE_SUFFIXES.items()
        if column.endswith(suffix)
    }


def _compute_mean(values: np.ndarray) -> float:
    return divide_or_nan(np.nansum(values, dtype=float), np.isfinite(values).sum())


def _dilate_mask(mask: np.ndarray, radius: float) -> np.ndarray:
    if not mask.any():
        return mask
    return _compute_distances(mask) <= radius + 1e-3


def _compute_distances(mask: np.ndarray) -> np.ndarray:
    return cv2.distanceTransform((~mask).view(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_PRECISE)


def _find_tissue(
    cells: CellTable, bins: np.ndarray, shape: tuple[int, int], bin_px: float
) -> np.ndarray:
    """Return which bins are tissue. That includes every bin with a cell."""
    has_cell = np.zeros(shape, bool)
    has_cell.ravel()[bins] = True
    if (mask := cells.tissue_mask) is None:
        if np.isnan(cells.tissue_area_px2):
            return _dilate_mask(has_cell, MAX_CELL_DISTANCE_UM / (bin_px * (cells.mpp or 1)))
        return has_cell | _select_nearest_bins(cells, has_cell, bin_px)
    rows, columns = (
        ((np.arange(count) + 0.5) * bin_px / cells.mask_downsample).astype(int).clip(max=size - 1)
        for count, size in zip(shape, mask.shape, strict=True)
    )
    return has_cell | mask[np.ix_(rows, columns)]


def _select_nearest_bins(cells: CellTable, has_cell: np.ndarray, bin_px: float) -> np.ndarray:
    """Select the bins that are nearest to a cell, until their area is the tissue area."""
    y, x = (
        (np.arange(count + 1) * bin_px).clip(max=size)
        for count, size in zip(has_cell.shape, (cells.height, cells.width), strict=True)
    )
    areas = np.outer(np.diff(y), np.diff(x))
    if cells.regions:
        regions = shapely.union_all([region.geometry for region in cells.regions.values()])
        areas *= shapely.intersects_xy(regions, x[:-1] + bin_px / 2, y[:-1, None] + bin_px / 2)
    order = np.argsort(_compute_distances(has_cell), axis=None, kind="stable")
    areas = areas.ravel()[order]
    is_selected = np.zeros(has_cell.shape, bool)
    is_selected.ravel()[order] = np.cumsum(areas) - areas / 2 <= cells.tissue_area_px2
    return is_selected


def trace_mask(mask: np.ndarray, scale: float) -> shapely.MultiPolygon:
    """Return the polygons along the outer edges of a mask's pixels, which are `scale` wide."""
    # OpenCV traces pixel centres. In a mask of twice the size, those round to the pixels' corners.
    doubled = mask.view(np.uint8).repeat(2, axis=0).repeat(2, axis=1)
    contours, hierarchy = cv2.findContours(doubled, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE)
    rings: dict[int, list[np.ndarray]] = {}
    for index, contour in enumerate(contours):
        parent = int(hierarchy[0, index, 3])  # a shell precedes its holes
        rings.setdefault(index if parent < 0 else parent, []).append((contour[:, 0] + 1) // 2)
    polygons = np.array([shapely.Polygon(shell, holes) for shell, *holes in rings.values()], object)
    # A ring touches itself where two pixels meet at a corner.
    parts = shapely.get_parts(
        shapely.make_valid(polygons, method="structure", keep_collapsed=False)
    )
    return shapely.transform(shapely.MultiPolygon(parts.tolist()), lambda points: points * scale)


def _clip_to_image(geometry: shapely.Geometry, cells: CellTable) -> shapely.Geometry:
    """Clip to the image and, if the analysis was limited to regions, to those."""
    # Only the last row and column of bins extend beyond the image, so clamping is exact.
    geometry = shapely.transform(geometry, lambda xy: xy.clip(max=(cells.width, cells.height)))
    if not cells.regions:
        return geometry
    regions = shapely.union_all([region.geometry for region in cells.regions.values()])
    parts = shapely.get_parts(geometry.intersection(regions))
    return shapely.MultiPolygon(parts[shapely.area(parts) > 0].tolist())


def compute_compartments(cells: pd.DataFrame, *, mpp: float, **parameters: Any) -> Aggregation:
    """Divide the tissue into tumour, margin and stroma.

    Tissue is the area within 50 µm of a cell, up to the largest `x` and `y`.

    Parameters
    ----------
    cells : DataFrame
        One image's cells, with the columns `x` and `y` in pixels, and `class`.
    mpp : float
        The pixel size in micrometres.
    **parameters
        The fields of `Compartments`.

    Returns
    -------
    Aggregation
        Its `cells` is a data frame with the index of `cells`.
    """
    if (minimum := cells.filter(["x", "y"]).min(axis=None)) < -0.5:
        raise CellflowError(f"x and y must be pixel coordinates >= 0, got {minimum}")
    return base.aggregate_frame(Compartments(**parameters), cells, mpp)
