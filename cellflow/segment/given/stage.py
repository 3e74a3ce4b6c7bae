"""The `masks` segmenter."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Literal

import numpy as np

from cellflow.segment.expansion import ExpandingSegmenter, expand_labels
from cellflow.segment.given import polygons, rasters
from cellflow.segment.given.files import HERLEV, find_outline_files
from cellflow.stages import CELL, NUCLEUS, Cells, ImageError, Masks, Patch, Survey

_HALO_PX = 64


class GivenMasks(ExpandingSegmenter):
    """Reads each image's outlines from its mask, contour or GeoJSON files."""

    kind: Literal["auto", "instances", "parts", "binary"] = "auto"
    """The mask's values: an id per nucleus; 1 cytoplasm and 2 nucleus; or non-zero for nuclei."""
    cytoplasm: bool = True
    """Also produce cell masks. A cell with no outline is its nucleus, expanded if so set."""

    def regions(self) -> tuple[str, ...]:
        return (NUCLEUS, CELL) if self.cytoplasm else super().regions()

    def companions(self, image: Path) -> Mapping[str, Path]:
        if files := find_outline_files(image):
            return files
        raise ImageError(
            f"there are no outlines for {image.name}; keep it in images/ with its mask in masks/, "
            f"put {image.stem}.geojson beside it, or choose another --segmenter"
        )

    def survey(self, samples: Sequence[Patch]) -> Survey:
        return {"kind": self._detect_kind(samples)}

    def halo_px(self, mpp: float | None, survey: Survey) -> int:
        return _HALO_PX + self.expansion_halo_px(mpp)

    def segment(self, patch: Patch, survey: Survey) -> Cells:
        nuclei, cells = self.read_masks(patch, survey["kind"])
        if CELL not in self.regions():
            return Cells.from_masks(nucleus=nuclei)
        if cells is None and (distance_px := self.expansion_px(patch.mpp)):
            expanded = expand_labels(rasterize_masks(nuclei, patch.shape), distance_px=distance_px)
            cells = Masks.from_labels(expanded, len(nuclei))
        return Cells.from_masks(nucleus=nuclei, cell=nuclei if cells is None else cells)

    def read_masks(self, patch: Patch, kind: str | None = None) -> tuple[Masks, Masks | None]:
        """Return the nuclei in a patch's companions, and the cells if they are outlined."""
        if not patch.companions:
            raise ImageError("this segmenter needs image files, with their outlines beside them")
        plane = rasters.get_mask_plane(patch.companions)
        if plane is not None:
            nuclei, cells = rasters.to_label_images(plane, kind or self._detect_kind([patch]))
            if cells is None:
                return Masks.from_labels(nuclei), None
            return Masks.from_labels(nuclei, int(cells.max())), Masks.from_labels(cells)
        outlined = polygons.CellOutlines.from_companions(patch.companions)
        shapes = outlined.find_intersecting(patch)
        outer = [polygons.flatten_rings(shape.outline) for shape in shapes]
        inner = [polygons.flatten_rings(shape.nucleus or shape.outline) for shape in shapes]
        if not outlined.has_nuclei:
            return polygons.rasterize_outlines(inner, patch), None
        return polygons.rasterize_outlines(inner, patch), polygons.rasterize_outlines(outer, patch)

    def _detect_kind(self, samples: Sequence[Patch]) -> str | None:
        if HERLEV in samples[0].companions:
            return "parts"
        if self.kind != "auto":
            return self.kind
        planes = (rasters.get_mask_plane(sample.companions) for sample in samples)
        present = [plane for plane in planes if plane is not None]
        return rasters.detect_mask_kind(present) if present else None


def rasterize_masks(masks: Masks, shape: tuple[int, int]) -> np.ndarray:
    """Return a label image numbered from 1. Where masks overlap, the later one wins."""
    labels = np.zeros(shape, np.int32)
    for index in range(len(masks)):
        window, mask = masks[index]
        labels[window][mask] = index + 1
    return labels
