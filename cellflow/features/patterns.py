"""Local pattern extractors: histograms of comparisons between a pixel and a ring around it."""

import functools
import itertools
from abc import abstractmethod
from collections.abc import Sequence
from typing import Annotated, ClassVar, Self

import numpy as np
from pydantic import Field, field_validator, model_validator

from cellflow.features import pattern_kernels
from cellflow.features.base import (
    ChannelExtractor,
    Labels,
    as_masks,
    as_patch,
    as_plane,
)
from cellflow.features.windows import tighten_masks
from cellflow.stages import Column, Masks, Survey

type Comparison = tuple[float, float, float]
type Radii = Annotated[tuple[Annotated[int, Field(ge=1, le=32)], ...], Field(min_length=1)]
type Points = Annotated[int, Field(ge=4, le=32, multiple_of=4)] | None

RADII_PX, WIDE_RADII_PX = (1, 2, 3), (1, 2, 4, 8)
THRESHOLDS = (-10.0, -3.0, 0.0, 3.0, 10.0)
_NO_LOOKUP = np.zeros(0, np.uint8)
_SIGN: Comparison = (1.0, 1.0, 0.0)


@functools.lru_cache(32)
def _compute_ring_offsets(
    radii: tuple[int, ...], points: tuple[int, ...], exact: bool
) -> np.ndarray:
    """Return the points' (y, x) offsets. With `exact`, multiples of 1/256 avoid rounding errors."""
    angles = 2 * np.pi * np.arange(max(points)) / np.array(points)[:, None]
    offsets = np.stack([-np.sin(angles), np.cos(angles)], axis=2) * np.array(radii)[:, None, None]
    return np.round(offsets * 256) / 256 if exact else np.round(offsets, 5)


@functools.cache
def _compute_rotation_classes(points: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the codes that are minimal under rotation, and each code's index among them."""
    codes, shifts = np.arange(1 << points)[:, None], np.arange(points)
    rotated = (codes >> shifts | codes << (points - shifts)) % (1 << points)
    minimal_codes, classes = np.unique(rotated.min(axis=1), return_inverse=True)
    return minimal_codes, classes.astype(np.uint8)


class LocalPatterns(ChannelExtractor):
    """For each radius and binary plane, the fraction of the region's pixels in each class."""

    rule: ClassVar[int] = pattern_kernels.FIXED

    radii_px: Radii = RADII_PX
    """The radius of each ring."""
    points: Points = None
    """Points on each ring. The default is 8 times its radius, up to 24."""
    uniform: bool = True
    """Merge all non-uniform codes into one class. False requires 4 or 8 points."""

    @model_validator(mode="after")
    def _check_point_count(self) -> Self:
        if not self.uniform and self.points not in (4, 8):
            raise ValueError(f"points must be 4 or 8 when uniform is false, got {self.points}")
        return self

    @field_validator("radii_px", "thresholds", check_fields=False)
    @classmethod
    def _check_increasing(cls, values: tuple[float, ...]) -> tuple[float, ...]:
        if any(low >= high for low, high in itertools.pairwise(values)):
            raise ValueError(f"values must be strictly increasing, got {values}")
        return values

    @abstractmethod
    def get_plane_names(self) -> Sequence[str]:
        """Return the name of each binary plane."""

    @abstractmethod
    def get_comparisons(self, grey_level: float) -> Sequence[Comparison]:
        """Return the comparisons for `pattern_kernels`. `grey_level` is full scale / 255."""

    def get_point_count(self, radius: int) -> int:
        return self.points or min(8 * radius, 24)

    def halo_px(self, mpp: float | None, survey: Survey) -> int:
        return max(self.radii_px)

    def measures(self) -> Sequence[Column]:
        return [
            Column(
                "_".join(filter(None, (f"r{radius}", plane, class_name))),
                f"fraction of {plane or 'sign'} patterns at radius {radius} that {description}",
            )
            for radius in self.radii_px
            for plane in self.get_plane_names()
            for class_name, description in self.describe_classes(self.get_point_count(radius))
        ]

    def describe_classes(self, points: int) -> list[tuple[str, str]]:
        """Return the name and description of each class."""
        if not self.uniform:
            return [
                (f"c{code:03}", f"rotate to {code:0{points}b}")
                for code in _compute_rotation_classes(points)[0]
            ]
        arcs = [(f"u{ones:02}", f"are one arc of {ones} ones") for ones in range(points + 1)]
        return [*arcs, ("mixed", "have several arcs of ones")]

    def measure_plane(self, plane: np.ndarray, masks: Masks, full_scale: float) -> np.ndarray:
        masks, comparisons = tighten_masks(masks), np.array(self.get_comparisons(full_scale / 255))
        points = tuple(map(self.get_point_count, self.radii_px))
        rings = _compute_ring_offsets(
            self.radii_px, points, self.rule != pattern_kernels.SCIKIT_IMAGE
        )
        lookup = _NO_LOOKUP if self.uniform else _compute_rotation_classes(points[0])[1]
        classes = sum(n + 2 if self.uniform else int(lookup[-1]) + 1 for n in points)
        table = np.empty((len(masks), len(self.get_plane_names()) * classes), np.float32)
        settings = rings, np.array(points), self.radii_px[-1], comparisons, self.rule, lookup
        pattern_kernels.count_patterns(
            plane, masks.boxes, masks.offsets, masks.pixels, *settings, table
        )
        return table


class Lbp(LocalPatterns):
    """Local binary patterns, as scikit-image's `local_binary_pattern` with method "uniform"."""

    family: ClassVar[str] = "lbp"
    rule: ClassVar[int] = pattern_kernels.SCIKIT_IMAGE

    def get_plane_names(self) -> Sequence[str]:
        return [""]

    def get_comparisons(self, grey_level: float) -> Sequence[Comparison]:
        return [_SIGN]


class Ltp(LocalPatterns):
    """Local ternary patterns: points brighter and darker than the centre by a threshold."""

    family: ClassVar[str] = "ltp"

    threshold: float = Field(5.0, gt=0)
    """The minimum difference, in units of full scale / 255."""

    def get_plane_names(self) -> Sequence[str]:
        return ["upper", "lower"]

    def get_comparisons(self, grey_level: float) -> Sequence[Comparison]:
        return [(sign, sign, self.threshold * grey_level) for sign in (1.0, -1.0)]


class Lmp(LocalPatterns):
    """Local multiple patterns: a binary plane for each of several fixed thresholds."""

    family: ClassVar[str] = "lmp"

    radii_px: Radii = WIDE_RADII_PX
    """The radius of each ring."""
    points: Points = 8
    """Points on each ring."""
    thresholds: tuple[float, ...] = Field(THRESHOLDS, min_length=1, max_length=31)
    """The differences at which each level starts, in units of full scale / 255."""

    def get_plane_names(self) -> Sequence[str]:
        return [f"t{number + 1}" for number in range(len(self.thresholds))]

    def get_comparisons(self, grey_level: float) -> Sequence[Comparison]:
        return [(1.0, 1.0, threshold * grey_level) for threshold in self.thresholds]


class Melmp(LocalPatterns):
    """Maximum-entropy LMP: the thresholds are quantiles of the region's own differences."""

    family: ClassVar[str] = "melmp"
    rule: ClassVar[int] = pattern_kernels.QUANTILES

    radii_px: Radii = WIDE_RADII_PX
    """The radius of each ring."""
    points: Points = 8
    """Points on each ring."""
    uniform: bool = False
    """Merge all non-uniform codes into one class. False requires 4 or 8 points."""
    levels: int = Field(8, ge=2, le=32)
    """The number of equally probable levels: the number of binary planes plus one."""

    def get_plane_names(self) -> Sequence[str]:
        return [f"t{number}" for number in range(1, self.levels)]

    def get_comparisons(self, grey_level: float) -> Sequence[Comparison]:
        return [_SIGN] * (self.levels - 1)


class Clbp(LocalPatterns):
    """Completed LBP: the signs, and the magnitudes jointly with the centre's brightness."""

    family: ClassVar[str] = "clbp"
    rule: ClassVar[int] = pattern_kernels.COMPLETED

    def get_plane_names(self) -> Sequence[str]:
        return ["sign", "magnitude_dark", "magnitude_bright"]

    def get_comparisons(self, grey_level: float) -> Sequence[Comparison]:
        return [_SIGN, (1.0, -1.0, 0.0)]


def _measure_scaled(extractor: LocalPatterns, image: np.ndarray, labels: Labels) -> np.ndarray:
    plane = as_plane(image)
    full_scale = as_patch(plane).appearance.full_scale
    return extractor.measure_plane(plane, as_masks(labels, plane.shape), full_scale)


def lbp(
    image: np.ndarray, labels: Labels = None, *, radii_px: Radii = RADII_PX, points: Points = None
) -> np.ndarray:
    """Measure the local binary patterns of each label.

    Parameters
    ----------
    image : ndarray of shape (y, x)
        One channel.
    labels : ndarray of shape (y, x) or Masks, optional
        Labels 1 to N, or one boolean mask. The default is the whole image.
    radii_px, points
        See `Lbp`.

    Returns
    -------
    float32 ndarray
        A row per label, with the columns of `Lbp.measures`.
    """
    return Lbp(radii_px=radii_px, points=points).measure_array(image, labels)


def ltp(
    image: np.ndarray,
    labels: Labels = None,
    *,
    radii_px: Radii = RADII_PX,
    points: Points = None,
    threshold: float = 5.0,
) -> np.ndarray:
    """Measure the local ternary patterns of each label.

    Parameters
    ----------
    image : ndarray of shape (y, x)
        One channel.
    labels : ndarray of shape (y, x) or Masks, optional
        Labels 1 to N, or one boolean mask. The default is the whole image.
    radii_px, points, threshold
        See `Ltp`.

    Returns
    -------
    float32 ndarray
        A row per label, with the columns of `Ltp.measures`.
    """
    extractor = Ltp(radii_px=radii_px, points=points, threshold=threshold)
    return _measure_scaled(extractor, image, labels)


def lmp(
    image: np.ndarray,
    labels: Labels = None,
    *,
    radii_px: Radii = WIDE_RADII_PX,
    points: Points = 8,
    uniform: bool = True,
    thresholds: tuple[float, ...] = THRESHOLDS,
) -> np.ndarray:
    """Measure the local multiple patterns of each label.

    Parameters
    ----------
    image : ndarray of shape (y, x)
        One channel.
    labels : ndarray of shape (y, x) or Masks, optional
        Labels 1 to N, or one boolean mask. The default is the whole image.
    radii_px, points, uniform, thresholds
        See `Lmp`.

    Returns
    -------
    float32 ndarray
        A row per label, with the columns of `Lmp.measures`.
    """
    extractor = Lmp(radii_px=radii_px, points=points, uniform=uniform, thresholds=thresholds)
    return _measure_scaled(extractor, image, labels)


def melmp(
    image: np.ndarray,
    labels: Labels = None,
    *,
    radii_px: Radii = WIDE_RADII_PX,
    points: Points = 8,
    uniform: bool = False,
    levels: int = 8,
) -> np.ndarray:
    """Measure the maximum-entropy local multiple patterns of each label.

    Parameters
    ----------
    image : ndarray of shape (y, x)
        One channel.
    labels : ndarray of shape (y, x) or Masks, optional
        Labels 1 to N, or one boolean mask. The default is the whole image.
    radii_px, points, uniform, levels
        See `Melmp`.

    Returns
    -------
    float32 ndarray
        A row per label, with the columns of `Melmp.measures`.
    """
    extractor = Melmp(radii_px=radii_px, points=points, uniform=uniform, levels=levels)
    return extractor.measure_array(image, labels)


def clbp(
    image: np.ndarray, labels: Labels = None, *, radii_px: Radii = RADII_PX, points: Points = None
) -> np.ndarray:
    """Measure the completed local binary patterns of each label.

    Parameters
    ----------
    image : ndarray of shape (y, x)
        One channel.
    labels : ndarray of shape (y, x) or Masks, optional
        Labels 1 to N, or one boolean mask. The default is the whole image.
    radii_px, points
        See `Clbp`.

    Returns
    -------
    float32 ndarray
        A row per label, with the columns of `Clbp.measures`.
    """
    return Clbp(radii_px=radii_px, points=points).measure_array(image, labels)
