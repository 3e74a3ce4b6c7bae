"""The `dab` extractor: immunostain density, positivity and H-score."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

import cv2
import numpy as np
from pydantic import field_validator

from cellflow.arrays.channels import DAB, HAEMATOXYLIN
from cellflow.features.base import Labels, RegionExtractor, as_masks, as_patch, is_stain
from cellflow.features.primitives import safe_divide, sum_regions
from cellflow.stages import Cells, Column, Masks, Patch, Survey

THRESHOLDS = (0.2, 0.4, 0.6)
MEASURES = (
    Column("density", "mean optical density of DAB"),
    Column("stained_share", "fraction of pixels that reach the first threshold"),
    Column("positive", "1 if the density reaches the first threshold", image_mean="positive_share"),
    Column("score", "100 for each threshold that the density reaches", image_mean="h_score"),
)
# The direction of optical density that no mixture of haematoxylin and DAB has.
_RESIDUAL = np.cross(DAB, HAEMATOXYLIN) / np.linalg.norm(np.cross(DAB, HAEMATOXYLIN))
_MIN_STAINED_DENSITY, _MAX_STAINED_DENSITY = 0.15, 1.8
_MIN_PINK_RESIDUAL, _MIN_PINK_FRACTION, _MIN_PINK_RATIO = 0.06, 0.1, 4


class Dab(RegionExtractor):
    """Grades each region from 0 to 3 by its mean DAB density."""

    version: ClassVar[int] = 2
    previous_versions: ClassVar[Mapping[int, Mapping[str, Any]]] = {1: {"calibrated": False}}
    added: ClassVar[Mapping[str, Any]] = {"calibrated": False}
    family: ClassVar[str] = "dab"

    channel: str = "dab"
    """The plane to grade: a stain, or a channel of a fluorescence image."""
    thresholds: tuple[float, float, float] = THRESHOLDS
    """The minimum mean values of weak, moderate and strong staining."""
    calibrated: bool = True
    """Measure densities against the image's own white, and give nulls for an image with another
    stain, such as H&E. False measures every colour image against full scale."""

    @field_validator("thresholds")
    @classmethod
    def _check_increasing(cls, values: tuple[float, float, float]) -> tuple[float, float, float]:
        if not values[0] < values[1] < values[2]:
            raise ValueError(f"weak, moderate and strong must be increasing, got {values}")
        return values

    def measures(self) -> Sequence[Column]:
        return MEASURES

    def survey(self, samples: Sequence[Patch]) -> Survey:
        """Give the reason why the image has no DAB values, if there is one."""
        if not self._is_dab(samples[0]):
            return {}
        if not samples[0].appearance.rgb:
            return {"unsuited_for_dab": "it has no colour"}
        if self.calibrated and has_other_stain(samples):
            return {"unsuited_for_dab": "it has a pink stain, such as the eosin of H&E"}
        return {}

    def measure(self, patch: Patch, cells: Cells, survey: Survey) -> np.ndarray:
        values = super().measure(patch, cells, survey)
        return np.full_like(values, np.nan) if survey.get("unsuited_for_dab") else values

    def measure_region(self, patch: Patch, masks: Masks) -> np.ndarray:
        if self.calibrated and not patch.appearance.is_balanced:
            patch = replace(patch, appearance=replace(patch.appearance, is_balanced=True))
        plane = patch.channel(self.channel)
        if self._is_dab(patch) and not patch.appearance.rgb:
            # Without colour, DAB is indistinguishable from the counterstain.
            return np.full((len(masks), len(MEASURES)), np.nan, np.float32)
        masks = masks.exclude_pixels(patch.get_invalid_mask(self.channel))
        area, total, stained = sum_regions(plane, masks, self.thresholds[0])
        density = safe_divide(total, area)
        grade = np.where(area, np.searchsorted(self.thresholds, density, "right"), np.nan)
        values = density, safe_divide(stained, area), np.minimum(grade, 1), 100 * grade
        return np.stack(values, axis=1, dtype=np.float32)

    def _is_dab(self, patch: Patch) -> bool:
        return self.channel.lower() == "dab" and is_stain(patch, "dab")


def has_other_stain(samples: Sequence[Patch]) -> bool:
    """Return whether RGB samples have much pink, which haematoxylin and DAB cannot produce."""
    reduced = [cv2.blur(sample.pixels, (3, 3))[::4, ::4].reshape(-1, 3) for sample in samples]
    colours = np.concatenate(reduced)
    colours = colours[:: 1 + len(colours) // 20_000] / np.array(samples[0].appearance.white)
    densities = -np.log10(np.clip(colours, 1 / 255, 1))
    norms = np.linalg.norm(densities, axis=1)
    is_stained = (norms > _MIN_STAINED_DENSITY) & (norms < _MAX_STAINED_DENSITY)
    red, green, blue = densities[is_stained].T
    pink_count = np.count_nonzero((densities @ _RESIDUAL > _MIN_PINK_RESIDUAL * norms)[is_stained])
    brown_count = np.count_nonzero((blue > green) & (green > 1.2 * red))
    return bool(pink_count > max(_MIN_PINK_FRACTION * len(red), _MIN_PINK_RATIO * int(brown_count)))


def dab(
    image: np.ndarray, labels: Labels = None, *, thresholds: tuple[float, float, float] = THRESHOLDS
) -> np.ndarray:
    """Grade the DAB staining of each label.

    Parameters
    ----------
    image : ndarray of shape (y, x, 3)
        RGB pixels. Their brightest colour is taken as white.
    labels : ndarray of shape (y, x) or Masks, optional
        Labels 1 to N, or one boolean mask. The default is the whole image.
    thresholds : tuple of float
        See `Dab`.

    Returns
    -------
    float32 ndarray
        A row per label, with the columns of `MEASURES`. NaN if the image has another stain.
    """
    patch, extractor = as_patch(image), Dab(thresholds=thresholds)
    values = extractor.measure_region(patch, as_masks(labels, patch.shape))
    return np.full_like(values, np.nan) if extractor.survey([patch]) else values
