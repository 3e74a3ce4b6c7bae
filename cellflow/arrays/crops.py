"""Square image crops of cells, for classifiers and extractors that work on pixels."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import cv2
import numpy as np

from cellflow.arrays.masks import CELL, NUCLEUS, Cells, Masks
from cellflow.arrays.patch import Patch
from cellflow.errors import CellflowError, ImageError

MAX_SIDE_PX = MAX_MARGIN_PX = 512
NUCLEUS_MARGIN_PX = 8


@dataclass(frozen=True)
class Crops:
    """Settings for cropping each cell's bounding box and resizing it to a square.

    A classifier requests crops with an attribute `crops`. Its X then has one row of `cut` per cell.

    Parameters
    ----------
    side_px : int
        Side of the square, from 8 to 512.
    margin_px : int, optional
        Padding of the box in working pixels. The default is 8 around a nucleus and 0 around other
        regions, so that a cell in a field matches a single-cell image of it.
    region : str, optional
        Region that defines the box. The default is the cell if present, else the first region.
    planes : tuple of str
        Up to three channel names. The default is all channels.
    micrometres : bool
        Report sizes in micrometres instead of full-resolution pixels. Set by training.
    """

    side_px: int = 80
    margin_px: int | None = None
    region: str | None = None
    planes: tuple[str, ...] = ()
    micrometres: bool = False

    def __post_init__(self) -> None:
        if not 8 <= self.side_px <= MAX_SIDE_PX:
            raise ValueError(f"side_px must be from 8 to {MAX_SIDE_PX}, got {self.side_px}")
        if not 0 <= (self.margin_px or 0) <= MAX_MARGIN_PX:
            raise ValueError(f"margin_px must be from 0 to {MAX_MARGIN_PX}, got {self.margin_px}")
        names = self.planes.split(",") if isinstance(self.planes, str) else self.planes
        object.__setattr__(self, "planes", tuple(str(name).strip() for name in names))
        if len(self.planes) > 3:
            raise ValueError(f"planes must name at most three channels, got {self.planes}")

    def resolve_defaults(self, regions: Sequence[str]) -> Self:
        """Return a copy with `region` and `margin_px` set for cells that have `regions`."""
        region = self.region or (CELL if CELL in regions else regions[0])
        if region not in regions:
            raise CellflowError(
                f"the crops need the region '{region}', but the segmenter gives only "
                f"{', '.join(regions)}"
            )
        default_margin_px = NUCLEUS_MARGIN_PX if region == NUCLEUS else 0
        margin_px = default_margin_px if self.margin_px is None else self.margin_px
        return replace(self, region=region, margin_px=margin_px)

    @property
    def row_length(self) -> int:
        return 4 * self.side_px**2 + 2

    def split(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Split the rows that `cut` returns into images and sizes.

        Returns
        -------
        images : ndarray of shape (n, side_px, side_px, 4)
            Three colour planes, in which 1 is full scale, then the mean of the masks of the first
            region and of `region`.
        sizes : ndarray of shape (n, 2)
            Height and width of each box before resizing.
        """
        return rows[:, :-2].reshape(len(rows), self.side_px, self.side_px, 4), rows[:, -2:]

    def cut(self, patch: Patch, cells: Cells) -> np.ndarray:
        """Return the cells' crops as float32 rows of `row_length` values."""
        rows = np.empty((len(cells), self.row_length), np.float32)
        images, sizes = self.split(rows)
        crop_boxes = self.get_boxes(cells)
        pixel_size = patch.mpp if self.micrometres else patch.scale
        if pixel_size is None:
            raise ImageError("the crops' sizes are in micrometres; give the pixel size with --mpp")
        sizes[:] = crop_boxes[:, 2:] * pixel_size
        images[..., :3] = self.crop_pixels(patch, crop_boxes)
        regions = next(iter(cells.masks)), self.resolve_defaults(list(cells.masks)).region
        images[..., 3] = (
            sum(self.crop_masks(cells.masks[str(name)], crop_boxes) for name in regions) / 2
        )
        return rows

    def get_boxes(self, cells: Cells) -> np.ndarray:
        """Return (top, left, height, width) per crop; an empty `region` uses the first one."""
        crops = self.resolve_defaults(list(cells.masks))
        boxes = cells.region(str(crops.region)).boxes
        fallback_boxes = next(iter(cells.masks.values())).boxes
        boxes = np.where(boxes[:, 2:].all(axis=1, keepdims=True), boxes, fallback_boxes)
        return boxes + np.array([-1, -1, 2, 2]) * crops.margin_px

    def crop_pixels(self, patch: Patch, crop_boxes: np.ndarray) -> np.ndarray:
        """Return the boxes' pixels as float32 (n, side_px, side_px, 3).

        Edge pixels are replicated outside the image. Fewer than three planes are repeated.
        """
        images = np.empty((len(crop_boxes), self.side_px, self.side_px, 3), np.float32)
        if not self.planes and patch.pixels.shape[2] > 3:
            names = ", ".join(patch.appearance.channels)
            raise ImageError(f"a crop holds three channels; set planes to some of {names}")
        planes = [_get_plane(patch, name) for name in self.planes] or patch.pixels.transpose(
            2, 0, 1
        )
        full_scale = np.float32(patch.appearance.full_scale)
        for image, (top, left, height, width) in zip(images, crop_boxes.tolist(), strict=True):
            rows = np.arange(top, top + height).clip(0, patch.shape[0] - 1)[:, None]
            columns = np.arange(left, left + width).clip(0, patch.shape[1] - 1)
            window = np.dstack([planes[i % len(planes)][rows, columns] for i in range(3)])
            image[:] = _resize_square(window / full_scale, self.side_px)
        return images

    def crop_masks(self, masks: Masks, crop_boxes: np.ndarray) -> np.ndarray:
        """Return the masks' coverage of each crop pixel as float32 (n, side_px, side_px)."""
        coverage = np.empty((len(crop_boxes), self.side_px, self.side_px), np.float32)
        for index, (top, left, height, width) in enumerate(crop_boxes.tolist()):
            points = np.argwhere(masks[index][1]) + masks.boxes[index, :2] - (top, left)
            points = points[((points >= 0) & (points < (height, width))).all(axis=1)]
            mask = np.zeros((height, width), np.float32)
            mask[tuple(points.T)] = 1
            coverage[index] = _resize_square(mask, self.side_px).clip(0, 1)
        return coverage


def _get_plane(patch: Patch, name: str) -> np.ndarray:
    """Return a stored channel. Stains are rejected: optical density has another scale."""
    valid_names = [
        *patch.appearance.channels,
        *map(str, range(patch.pixels.shape[2])),
        "grey",
        "nuclear",
    ]
    if name.lower() not in map(str.lower, valid_names):
        raise ImageError(f"no plane '{name}' to crop; choose from {', '.join(valid_names)}")
    return patch.channel(name)


def _resize_square(image: np.ndarray, side: int) -> np.ndarray:
    """Resize each axis separately, because one may shrink while the other grows."""
    height, width = image.shape[:2]
    for size, length in ((side, height), width), ((side, side), height):
        interpolation = cv2.INTER_AREA if length > side else cv2.INTER_CUBIC
        image = cv2.resize(image, size, interpolation=interpolation)
    return image
