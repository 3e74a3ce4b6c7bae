"""The value range and the scale of a model's training images, to which other images are matched."""

import math
import re
import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from cellflow.arrays.channels import get_channel_keys
from cellflow.errors import ImageError
from cellflow.pipeline.model import Model

_MIN_RESCALE_OCTAVES = 0.5
_RANGE_MARGIN = 1.1
_MIN_SCALE = 0.25
_MIN_CELLS_PER_IMAGE = 10
_INTENSITY_COLUMN = re.compile(r"[a-z]+_(grey|red|green|blue|nuclear)_max")


class PixelRange(NamedTuple):
    """A data type and its full scale. If that is 0, for unknown, images are not converted."""

    dtype: str
    full_scale: float


EIGHT_BITS = PixelRange("uint8", 255.0)


@dataclass(frozen=True)
class TrainingCalibration:
    """Interprets a `ModelCard.calibration`, which is None for a `model` of format 1.

    Without either, it requires nothing.
    """

    values: Mapping[str, Any] | None = None
    model: Model | None = None

    @property
    def _stored(self) -> Mapping[str, Any]:
        return self.values or {}

    def check_channels(self, channels: tuple[str, ...]) -> None:
        """Raise `ImageError` if an image lacks a marker that every training image had."""
        required = self._stored.get("markers", ())
        if missing := [key for key in required if key not in get_channel_keys(channels)]:
            raise ImageError(
                f"the model needs the channel '{missing[0]}'; the image has {', '.join(channels)}"
            )

    @cached_property
    def pixel_range(self) -> PixelRange | None:
        """The range in which stages saw the training images, if it is known."""
        if self.model is None or self.values is not None:
            return PixelRange(*self._stored["range"]) if "range" in self._stored else None
        # Models of format 1 do not store it, but their scaler has each column's median.
        columns = self.model.card.columns
        indices = [i for i, name in enumerate(columns) if _INTENSITY_COLUMN.fullmatch(name)]
        scaler = getattr(self.model.estimator, "scaler_", None) if indices else None
        if len(medians := getattr(scaler, "median", ())) < len(columns) or not indices:
            return None
        level = max(medians[index] for index in indices)
        return EIGHT_BITS if 20 < level <= 255 else PixelRange("float32", 0)

    @property
    def has_scale(self) -> bool:
        """Whether the model works in pixels, and records the size of its training nuclei."""
        return "nucleus_px" in self._stored

    def get_scale(self, nucleus_px: float | None) -> float:
        """Return the downsample that gives nuclei of `nucleus_px` their size in training."""
        if not (self.has_scale and nucleus_px):
            return 1.0
        low, median, high = self._stored["nucleus_px"]
        octaves = math.log2(nucleus_px / median)
        is_within_range = low / _RANGE_MARGIN <= nucleus_px <= high * _RANGE_MARGIN
        if is_within_range or abs(octaves) < _MIN_RESCALE_OCTAVES:
            return 1.0
        # Objectives differ by factors of 2. A smaller difference is more likely the tissue's.
        return max(2.0 ** round(octaves), _MIN_SCALE)

    def is_record_current(self, calibration: Mapping[str, Any], scale: float) -> bool:
        """Return whether results with this recorded `calibration` and `scale` suit the model."""
        if not calibration:
            return True
        expected_scale = self.get_scale(calibration.get("nucleus_px"))
        if (self.has_scale or calibration.get("rescaled_for_model")) and scale != expected_scale:
            return False
        if calibration["dtype"] == "uint8" and not self._stored:
            return "converted_for_model" not in calibration
        return calibration.get("converted_for_model") == self.get_conversion_key(calibration)

    def get_conversion_key(self, calibration: Mapping[str, Any]) -> list[Any] | None:
        """Return `pixel_range` if it affects an image with this calibration, and otherwise None."""
        if calibration["modality"] == "brightfield":
            is_default = self.pixel_range in (None, EIGHT_BITS)
        else:
            is_default = self.pixel_range is None or self.pixel_range.dtype == calibration["dtype"]
        if is_default or not self.pixel_range:
            return None
        is_unchanged = calibration["dtype"] == "uint8" or calibration["modality"] != "brightfield"
        return None if is_unchanged and not self.pixel_range.full_scale else list(self.pixel_range)


def summarize_training_images(
    calibrations: Sequence[tuple[Mapping[str, Any], int]], *, works_in_pixels: bool
) -> dict[str, Any]:
    """Return `ModelCard.calibration` for the training images' calibrations and cell counts."""
    summary: dict[str, Any] = {}
    ranges = [item["range"] for item, _ in calibrations if item]
    if ranges:
        dtype = Counter(dtype for dtype, _ in ranges).most_common(1)[0][0]
        summary["range"] = [dtype, max(scale for other, scale in ranges if other == dtype)]
    sizes = [
        item["nucleus_px"]
        for item, cell_count in calibrations
        if "nucleus_px" in item and cell_count >= _MIN_CELLS_PER_IMAGE
    ]
    # The size of a nucleus in a single-cell crop depends on its class, not on the magnification.
    if works_in_pixels and sizes and 2 * len(sizes) >= len(calibrations):
        summary["nucleus_px"] = [min(sizes), statistics.median(sizes), max(sizes)]
    return summary
