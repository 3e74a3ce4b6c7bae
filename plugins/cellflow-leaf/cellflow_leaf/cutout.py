"""The masked crop of a leaf, which is the only input of the extractors."""

from abc import abstractmethod
from dataclasses import dataclass
from typing import Self

import numpy as np
from pydantic import field_validator

from cellflow.stages import RGB, Appearance, Cells, Column, Extractor, Masks, Patch, Survey
from cellflow_leaf.segmenter import LEAF, LESION, downsample_to_working_size, require_colour

_UNIT_RGB = Appearance(RGB, full_scale=1.0, brightfield=True, background=(1.0,) * 3, nuclear=0)


@dataclass(frozen=True)
class Cutout:
    """The leaf's bounding box at the working size, in 0..1, with the leaf's mean off the leaf."""

    rgb: np.ndarray
    leaf: np.ndarray
    lesion: np.ndarray

    @classmethod
    def from_cell(cls, patch: Patch, cells: Cells, index: int) -> Self:
        (window, leaf), (lesion_window, lesion_mask) = (
            cells.region(LEAF)[index],
            cells.region(LESION)[index],
        )
        lesion = np.zeros(patch.shape, np.uint8)
        lesion[lesion_window] = lesion_mask * np.uint8(255)
        coverage = downsample_to_working_size(leaf * np.uint8(255))
        rgb = downsample_to_working_size(patch.pixels[window] * leaf[..., None]) / np.float32(
            patch.appearance.full_scale
        )
        leaf = coverage == coverage.max()
        rgb[~leaf] = rgb[leaf].mean(axis=0)
        return cls(rgb, leaf, leaf & (downsample_to_working_size(lesion[window]) > 127))

    def apply_extractors(self, extractors: list[Extractor]) -> list[float]:
        """Run `extractors` on the regions leaf, lesion and green (leaf minus lesion)."""
        layers = {LEAF: self.leaf, LESION: self.lesion, "green": self.leaf & ~self.lesion}
        cells = Cells.from_masks(**{name: Masks.from_labels(a, 1) for name, a in layers.items()})
        patch = Patch(self.rgb, _UNIT_RGB)
        rows = [e.measure(patch, cells, e.survey([patch]))[0] for e in extractors]
        return np.concatenate(rows).tolist()


class CutoutExtractor(Extractor):
    """An extractor with columns of its own, followed by those of some built-in extractors."""

    fixed_regions = True

    regions: tuple[str, ...] = (LEAF, LESION)
    """The regions of the `leaf` segmenter. They cannot be changed."""

    @field_validator("regions")
    @classmethod
    def _check_regions(cls, regions: tuple[str, ...]) -> tuple[str, ...]:
        if regions != (LEAF, LESION):
            raise ValueError(f"regions must be {LEAF} and {LESION}")
        return regions

    @abstractmethod
    def get_own_columns(self) -> list[Column]: ...

    @abstractmethod
    def compute_own_values(self, cutout: Cutout) -> list[float]: ...

    @abstractmethod
    def get_delegates(self) -> list[Extractor]: ...

    def columns(self) -> list[Column]:
        return self.get_own_columns() + [
            c for delegate in self.get_delegates() for c in delegate.columns()
        ]

    def measure(self, patch: Patch, cells: Cells, survey: Survey) -> np.ndarray:
        require_colour(patch)
        delegates = self.get_delegates()
        cutouts = (Cutout.from_cell(patch, cells, index) for index in range(len(cells)))
        rows = [
            self.compute_own_values(cutout) + cutout.apply_extractors(delegates)
            for cutout in cutouts
        ]
        return np.array(rows, np.float32) if rows else np.zeros((0, len(self.columns())))
