"""`Masks` and `Cells`: anchors plus named masks, which may overlap between cells."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from cellflow.arrays import mask_kernels
from cellflow.arrays.runs import encode_runs

NUCLEUS, CELL, CYTOPLASM = "nucleus", "cell", "cytoplasm"


@dataclass(frozen=True, eq=False)
class Masks:
    """One binary mask per cell, packed into two arrays that a kernel can iterate over.

    In `for window, mask in masks`, the expression `plane[window][mask]` gives one cell's pixels.

    Attributes
    ----------
    boxes : int32 ndarray of shape (n, 4)
        Top, left, height and width. A cell without this mask has a box of size zero.
    pixels : uint8 ndarray
        The boxes' pixels, 0 or 1, in row-major order. Box i starts at `offsets[i]`.
    """

    boxes: np.ndarray
    pixels: np.ndarray

    @cached_property
    def offsets(self) -> np.ndarray:
        return mask_kernels.compute_offsets(self.boxes)

    def __len__(self) -> int:
        return len(self.boxes)

    def __getitem__(self, index: int) -> tuple[tuple[slice, slice], np.ndarray]:
        """Return one mask's slices into the image, and its boolean pixels."""
        top, left, height, width = self.boxes[index]
        flat = self.pixels[self.offsets[index] : self.offsets[index + 1]]
        window = (slice(top, top + height), slice(left, left + width))
        return window, flat.reshape(height, width).view(bool)

    def __iter__(self) -> Iterator[tuple[tuple[slice, slice], np.ndarray]]:
        return map(self.__getitem__, range(len(self)))

    @classmethod
    def from_labels(cls, labels: np.ndarray, count: int | None = None) -> Self:
        """Build the masks of labels 1 to `count`, which defaults to the largest label."""
        runs = encode_runs(np.require(labels, np.int32, ["C", "W"]))
        count = int(runs[:, 3].max(initial=0)) if count is None else count
        boxes = mask_kernels.find_run_boxes(runs, count)
        return cls(boxes, mask_kernels.fill_runs(runs, boxes))

    @classmethod
    def from_crops(cls, crops: Iterable[tuple[int, int, np.ndarray]]) -> Self:
        """Build masks from one (top, left, mask) tuple per cell."""
        crops = list(crops)
        boxes = np.array([(top, left, *mask.shape) for top, left, mask in crops], np.int32)
        pixels = np.concatenate([np.zeros(0, bool), *(mask.ravel() != 0 for *_, mask in crops)])
        return cls(boxes.reshape(-1, 4), pixels.view(np.uint8))

    @classmethod
    def join(cls, batches: Sequence[Masks]) -> Self:
        return cls(
            np.concatenate([batch.boxes for batch in batches]),
            np.concatenate([batch.pixels for batch in batches]),
        )

    def take(self, indices: np.ndarray) -> Masks:
        return Masks(
            self.boxes[indices], mask_kernels.take_masks(self.offsets, self.pixels, indices)
        )

    def shifted(self, down: int, right: int) -> Masks:
        return Masks(self.boxes + np.array([down, right, 0, 0], np.int32), self.pixels)

    def subtract(self, other: Masks) -> Masks:
        """Remove from each mask the pixels of the mask with the same index in `other`."""
        difference = mask_kernels.subtract_masks(self.boxes, self.pixels, other.boxes, other.pixels)
        return Masks(self.boxes, difference)

    def exclude_pixels(self, excluded: np.ndarray | None) -> Masks:
        """Remove from the masks the pixels that a boolean image marks."""
        if excluded is None or not excluded.any():
            return self
        pixels = self.pixels.copy()
        for index, (window, mask) in enumerate(self):
            if excluded[window].any():
                pixels[self.offsets[index] : self.offsets[index + 1]] = (
                    mask & ~excluded[window]
                ).ravel()
        return Masks(self.boxes, pixels)

    def fit(self, shape: tuple[int, int]) -> bool:
        """Return whether the boxes lie inside `shape` and their total size matches `pixels`."""
        return mask_kernels.check_boxes(self.boxes, len(self.pixels), *shape)

    def centroids(self) -> np.ndarray:
        """Return the mean row and column as float64 (n, 2), NaN for an empty mask."""
        return mask_kernels.compute_centroids(self.boxes, self.pixels)


@dataclass(frozen=True, eq=False)
class Cells:
    """Segmented cells.

    Attributes
    ----------
    anchors : int32 ndarray of shape (n, 2)
        Row and column of one pixel of each cell's first region. The tile that contains the anchor
        owns the cell.
    masks : mapping of str to Masks
        One entry per region. The first is usually the nucleus.
    """

    anchors: np.ndarray
    masks: Mapping[str, Masks]

    def __len__(self) -> int:
        return len(self.anchors)

    @classmethod
    def from_masks(cls, **masks: Masks) -> Cells:
        """Build cells, each anchored at its first region's pixel nearest to the centroid.

        Cells whose first region is empty are dropped.
        """
        first = next(iter(masks.values()))
        anchors, present = mask_kernels.find_anchors(first.boxes, first.pixels)
        cells = cls(anchors, masks)
        return cells if present.all() else cells.take(np.flatnonzero(present))

    @classmethod
    def from_labels(cls, **labels: np.ndarray) -> Cells:
        """Build cells from label images with matching ids: `from_labels(nucleus=a, cell=b)`."""
        masks: dict[str, Masks] = {}
        for name, image in labels.items():
            masks[name] = Masks.from_labels(image, next(map(len, masks.values()), None))
        return cls.from_masks(**masks)

    @classmethod
    def none(cls, regions: Iterable[str]) -> Self:
        return cls(np.zeros((0, 2), np.int32), dict.fromkeys(regions, Masks.from_crops([])))

    @classmethod
    def join(cls, batches: Sequence[Cells]) -> Self:
        masks = {
            name: Masks.join([batch.masks[name] for batch in batches]) for name in batches[0].masks
        }
        return cls(np.concatenate([batch.anchors for batch in batches]), masks)

    def region(self, name: str) -> Masks:
        """Return a stored region, or the cytoplasm as the cell minus its nucleus."""
        return self._cytoplasm if name == CYTOPLASM and name not in self.masks else self.masks[name]

    @cached_property
    def _cytoplasm(self) -> Masks:
        return self.masks[CELL].subtract(self.masks[NUCLEUS])

    def take(self, indices: np.ndarray) -> Cells:
        masks = {name: masks.take(indices) for name, masks in self.masks.items()}
        return Cells(self.anchors[indices], masks)

    def shifted(self, down: int, right: int) -> Cells:
        if not (down or right):
            return self
        masks = {name: masks.shifted(down, right) for name, masks in self.masks.items()}
        return Cells(self.anchors + np.array([down, right], np.int32), masks)

    def bounds(self) -> np.ndarray:
        """Return int32 (n, 4): top, left, bottom and right around all regions of each cell."""
        bounds = np.hstack([self.anchors, self.anchors + np.int32(1)])
        for masks in self.masks.values():
            mask_kernels.extend_bounds(bounds, masks.boxes)
        return bounds
