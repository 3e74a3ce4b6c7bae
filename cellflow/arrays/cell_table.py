"""One image's whole cell table, which is the input of an aggregator."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np


@dataclass(frozen=True)
class CellSchema:
    """The columns of a cell table, which are known before any image is processed.

    Attributes
    ----------
    columns : tuple of str
        The numeric columns: `x`, `y`, features, probabilities and earlier aggregators' columns.
    categories : mapping of str to tuple of str
        The labels of each categorical column, such as `class`.
    """

    columns: tuple[str, ...] = ("x", "y")
    categories: Mapping[str, tuple[str, ...]] = field(default_factory=dict)

    @property
    def classes(self) -> tuple[str, ...]:
        """The labels of the `class` column, or an empty tuple if cells have no classes."""
        return self.categories.get("class", ())


@dataclass(frozen=True)
class RegionCells:
    """One region of interest.

    Attributes
    ----------
    rows : ndarray of int
        The rows of the cells whose centroids it contains.
    tissue_area_px2 : float
        Its tissue area, in full-resolution pixels.
    geometry : shapely.Geometry
        Its outline in full-resolution pixels, with the origin at the image's top left corner.
    """

    rows: np.ndarray
    tissue_area_px2: float
    geometry: Any


class Background(NamedTuple):
    """The background of one channel around the cells, in the units of its intensity columns.

    Attributes
    ----------
    level : float
    noise : float
        The standard deviation of a pixel.
    """

    level: float
    noise: float


@dataclass(frozen=True)
class CellTable:
    """All cells of one image. `table[name]` is a column, with rows in the order of `cell_id`.

    Attributes
    ----------
    schema : CellSchema
    columns : mapping of str to ndarray
        The columns of `schema`, each of which may be read from disk on access. A categorical
        column holds indices into its labels, or -1. Do not modify them.
    mpp : float or None
        The size of a full-resolution pixel, in micrometres.
    height, width : int
        The image's size in full-resolution pixels.
    tissue_area_px2 : float
        The analysed tissue area, which is `specimen_area_px2` in images.csv.
    tissue_mask : ndarray of bool or None
        A low-resolution tissue mask, or None if there is none for this image.
    mask_downsample : float
        The width of a pixel of `tissue_mask`, in full-resolution pixels.
    regions : mapping of str to RegionCells
        The regions of interest, if the analysis was limited to them.
    image_values : mapping
        The image values of the aggregators that ran before this one.
    backgrounds : mapping of str to Background
        That of each marker that `intensity` measures, by the channel's name in the columns.
    """

    schema: CellSchema
    columns: Mapping[str, np.ndarray]
    mpp: float | None
    height: int
    width: int
    tissue_area_px2: float
    tissue_mask: np.ndarray | None = None
    mask_downsample: float = 1.0
    regions: Mapping[str, RegionCells] = field(default_factory=dict)
    image_values: Mapping[str, Any] = field(default_factory=dict)
    backgrounds: Mapping[str, Background] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.columns["x"])

    def __getitem__(self, name: str) -> np.ndarray:
        return self.columns[name]

    def get_points_um(self) -> np.ndarray:
        """Return the centroids in micrometres, as float64 rows of (x, y)."""
        if self.mpp is None:
            raise ValueError("mpp is None; set needs_mpp = True on the aggregator")
        return np.stack([self["x"], self["y"]], axis=1, dtype=float) * self.mpp

    def count_classes(self, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Return the number of cells of each of `schema.classes`, among all or the given rows."""
        return np.bincount(self["class"][rows] + 1, minlength=len(self.schema.classes) + 1)[1:]
