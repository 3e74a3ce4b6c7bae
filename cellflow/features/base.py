"""Base classes that loop over regions and channels, and conversion of array arguments."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
from pydantic import field_validator

from cellflow.arrays.appearance import standardize_pixels
from cellflow.arrays.channels import STAINS, get_channel_keys, normalize_channel_name, to_snake_case
from cellflow.errors import CellflowError, ImageError
from cellflow.stages import Cells, Column, Extractor, Masks, Patch, Survey

type Labels = np.ndarray | Masks | None
"""Regions to measure: labels 1 to N, one boolean mask, or None for the whole image."""


def concatenate_columns(tables: Sequence[np.ndarray]) -> np.ndarray:
    return tables[0] if len(tables) == 1 else np.concatenate(tables, axis=1)


def prefix_columns(measures: Sequence[Column], prefix: str, subject: str) -> list[Column]:
    """Prefix the names and descriptions of `measures` with a region or channel."""
    prefix = to_snake_case(prefix)
    return [measure.with_prefix(prefix, subject) for measure in measures]


class RegionExtractor(Extractor):
    """An extractor that applies the same measures to each region."""

    family: ClassVar[str] = ""
    """Inserted before the measure in a column name, to avoid collisions between extractors."""

    @field_validator("regions", "channels", check_fields=False)
    @classmethod
    def _check_distinct(cls, names: tuple[str, ...]) -> tuple[str, ...]:
        if not names or len({to_snake_case(name) for name in names} - {""}) < len(names):
            raise ValueError(f"expected names that differ in their letters or digits, got {names}")
        return names

    @abstractmethod
    def measures(self) -> Sequence[Column]:
        """Return the columns of one region and channel, without their prefix."""

    @abstractmethod
    def measure_region(self, patch: Patch, masks: Masks) -> np.ndarray:
        """Return a float32 row for each mask."""

    def region_columns(self, region: str) -> list[Column]:
        return prefix_columns(self.measures(), f"{region}_{self.family}", region)

    def columns(self) -> list[Column]:
        return [column for region in self.regions for column in self.region_columns(region)]

    def measure(self, patch: Patch, cells: Cells, survey: Survey) -> np.ndarray:
        regions = (get_checked_region(patch, cells, name) for name in self.regions)
        return concatenate_columns([self.measure_region(patch, masks) for masks in regions])


class ChannelExtractor(RegionExtractor):
    """An extractor that applies the same measures to each channel of each region."""

    added: ClassVar[Mapping[str, Any]] = {"panel": ()}
    skips_invalid: ClassVar[bool] = False
    """Whether invalid pixels are left out of the masks, instead of being interpolated."""

    channels: tuple[str, ...] = ("grey",)
    """Planes to measure: a channel's name or index, grey, nuclear, a stain, or all."""
    panel: tuple[str, ...] = ()
    """The channels that "all" stands for. Set automatically to those of all the images; an image
    has nulls for the ones that it lacks."""

    def list_channels(self) -> list[str]:
        """Return `channels` with "all" replaced by the rest of `panel`."""
        named = {to_snake_case(name) for name in self.channels}
        others = [key for key in self.panel if key not in named]
        return [
            key for name in self.channels for key in (others if name.lower() == "all" else [name])
        ]

    @abstractmethod
    def measure_plane(self, plane: np.ndarray, masks: Masks, full_scale: float) -> np.ndarray:
        """Return float32 values with a row per mask and a column per measure."""

    def region_columns(self, region: str) -> list[Column]:
        return [
            column
            for channel in self.list_channels()
            for column in prefix_columns(
                self.measures(), f"{region}_{channel}_{self.family}", f"{region}, {channel}"
            )
        ]

    def resolve_channels(self, patch: Patch) -> dict[str, str | None]:
        """Map `list_channels` to names for `Patch.channel`, or to None if the image lacks one."""
        keys = get_channel_keys(patch.appearance.channels)
        indices = {key: f"#{index}" for index, key in enumerate(keys)}
        return {n: n if n in self.channels else indices.get(n) for n in self.list_channels()}

    def measure_region(self, patch: Patch, masks: Masks) -> np.ndarray:
        tables = []
        for name in self.resolve_channels(patch).values():
            if name is None:
                tables.append(np.full((len(masks), len(self.measures())), np.nan, np.float32))
                continue
            invalid = patch.get_invalid_mask(name) if self.skips_invalid else None
            plane, full_scale = patch.channel(name), get_full_scale(patch, name)
            tables.append(self.measure_plane(plane, masks.exclude_pixels(invalid), full_scale))
        return concatenate_columns(tables or [np.zeros((len(masks), 0), np.float32)])

    def measure_array(self, image: np.ndarray, labels: Labels) -> np.ndarray:
        """Measure a 2-D array. Only valid for measures that do not use `full_scale`."""
        plane = as_plane(image)
        masks = as_masks(labels, plane.shape)
        if self.skips_invalid and plane.dtype.kind == "f":
            masks = masks.exclude_pixels(~np.isfinite(image))
        return self.measure_plane(plane, masks, 1.0)


def is_stain(patch: Patch, name: str) -> bool:
    """Return whether `name` is an optical density derived from the stored channels."""
    key = name.lower()
    return normalize_channel_name(key) in STAINS and key not in map(
        str.lower, patch.appearance.channels
    )


def get_full_scale(patch: Patch, name: str) -> float:
    return 1.0 if is_stain(patch, name) else patch.appearance.full_scale


def get_checked_region(patch: Patch, cells: Cells, name: str) -> Masks:
    """Return a region's masks after a bounds check, which the kernels do not perform."""
    try:
        masks = cells.region(name)
    except KeyError:
        raise CellflowError(
            f"cannot measure the region '{name}' of cells that have {', '.join(cells.masks)}; "
            "change the extractor's regions or use a segmenter that gives it"
        ) from None
    if not masks.fit(patch.shape):
        raise ImageError(f"a {name} mask extends outside the image; the segmenter must clip it")
    return masks


def as_plane(image: np.ndarray) -> np.ndarray:
    image = np.asarray(image)
    if image.ndim != 2 or not image.size:
        raise CellflowError(f"expected one 2-D plane of pixels, not shape {image.shape}")
    return standardize_pixels(image)[..., 0]


def as_patch(image: np.ndarray) -> Patch:
    image = np.asarray(image)
    if image.ndim not in (2, 3) or not image.size:
        raise CellflowError(f"expected pixels as (y, x) or (y, x, channel), not {image.shape}")
    return Patch.of(image)


def as_masks(labels: Labels, shape: tuple[int, ...] | None = None) -> Masks:
    """Convert `labels` to masks, and check them against the image's `shape`."""
    if isinstance(labels, Masks):
        if shape and not labels.fit((shape[0], shape[1])):
            raise CellflowError(f"a mask extends outside the image, whose shape is {shape}")
        return labels
    if labels is None and shape:
        return Masks(np.array([[0, 0, *shape]], np.int32), np.ones(shape[0] * shape[1], np.uint8))
    labels = np.asarray(labels)
    if labels.ndim != 2 or labels.dtype.kind not in "biu":
        raise CellflowError(f"labels must be 2-D integers, not {labels.ndim}-D {labels.dtype}")
    if shape and labels.shape != shape:
        raise CellflowError(f"labels must have the image's shape {shape}, got {labels.shape}")
    return Masks.from_labels(labels, 1 if labels.dtype == bool else None)
