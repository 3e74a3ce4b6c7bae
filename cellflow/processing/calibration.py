"""Per-image calibration: how stored pixels become the pixels that every stage receives."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Self

import numpy as np

from cellflow.arrays.appearance import (
    Appearance,
    Modality,
    detect_modality,
    estimate_appearance,
    estimate_full_scale,
    subsample_pixels,
)
from cellflow.arrays.channels import find_channel_index
from cellflow.arrays.correction import (
    Correction,
    Padding,
    detect_padding,
    estimate_hot_threshold,
    find_invalid_pixels,
    impute_pixels,
    is_blank,
)
from cellflow.arrays.illumination import fit_illumination
from cellflow.errors import ImageError
from cellflow.pipeline.config import Pipeline
from cellflow.pipeline.training_calibration import EIGHT_BITS
from cellflow.stages import NUCLEUS, ImageInfo, Patch

PIPELINE_FOR_MODALITY: dict[Modality, str] = {
    "brightfield": "histology",
    "fluorescence": "fluorescence",
}
_STANDARD_WHITE = 243  # a typical scanner's background
# A white level within these limits is left as it is, so that intensities keep their values.
_MIN_NEUTRAL_WHITE, _MAX_NEUTRAL_SPREAD = 230, 10


@dataclass(frozen=True)
class Calibration:
    """The calibration of one image.

    Attributes
    ----------
    appearance, source_appearance : Appearance
        Describe the corrected pixels, after and before the conversion of their range.
    correction : Correction
        Converts the stored pixels.
    is_blank : bool
        The image is a fluorescence field without any object.
    summary : dict
        JSON values for the image's record, in the file's own units.
    pigment_chroma : float
        Dark objects with less chroma than this are pigment. 0 keeps all objects.
    """

    appearance: Appearance
    source_appearance: Appearance
    correction: Correction
    is_blank: bool
    summary: dict[str, Any]
    pigment_chroma: float = 0.0

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Self:
        fields = dict(values)
        for key in ("appearance", "source_appearance"):
            sequences = {k: tuple(v) for k, v in values[key].items() if isinstance(v, list)}
            fields[key] = Appearance(**values[key] | sequences)
        padding = values["correction"]["padding"]
        fields["correction"] = Correction(
            **values["correction"] | {"padding": padding and Padding(**padding)}
        )
        return cls(**fields)


def calibrate_image(
    pixels: np.ndarray,
    crops: Sequence[np.ndarray],
    info: ImageInfo,
    pipeline: Pipeline,
    *,
    is_complete: bool = True,
) -> Calibration:
    """Calibrate an image, and check that its modality is the pipeline's.

    Parameters
    ----------
    pixels : ndarray of shape (y, x, channel)
        The stored pixels, with any NaN: of the whole image, or of an overview.
    crops : sequence of ndarray
        Stored pixels from across the specimen, if `pixels` is an overview.
    is_complete : bool
        False if `pixels` is a sample of the image, whose layout is lost.

    Raises
    ------
    ImageError
        If the image clearly has another modality than the segmenter needs.
    """
    segmenter, channels = pipeline.segmenter.stage, info.channels
    # A whole-image segmenter analyses textures and photographs, in which any value is data.
    is_microscopy = not segmenter.whole_image or segmenter.modality is not None
    padding = detect_padding(pixels, channels) if is_microscopy else None
    invalid = find_invalid_pixels(pixels, padding)
    valid_pixels = impute_pixels(pixels, invalid)
    valid_crops = [impute_pixels(crop, find_invalid_pixels(crop, padding)) for crop in crops]

    def estimate(image: np.ndarray, samples: Sequence[np.ndarray]) -> Appearance:
        options: dict[str, Any] = {
            "default_modality": segmenter.modality,
            "bit_depth": info.bit_depth,
        }
        return estimate_appearance(
            image, channels, samples=samples, rescore=_score_by_network, **options
        )

    appearance = estimate(valid_pixels, valid_crops)
    _check_modality(appearance, pipeline)
    correction = Correction(padding=padding, brightfield=appearance.brightfield)
    if is_microscopy and is_complete and (pipeline.white_balance or not appearance.brightfield):
        correction = _add_illumination(correction, pixels, invalid)
    samples = list(crops) or [pixels]
    if not appearance.brightfield:
        repair = replace(correction, fill=appearance.background, surfaces=())
        repaired = [repair.correct_pixels(sample)[0] for sample in samples]
        if is_microscopy:
            correction = _add_hot_thresholds(correction, repaired, appearance)
        if correction.hot_thresholds or (correction.surfaces and not crops):
            repair = replace(
                correction, fill=repair.fill, surfaces=() if crops else correction.surfaces
            )
            repaired = [repair.correct_pixels(sample)[0] for sample in samples]
        samples = repaired
    if correction.surfaces or correction.hot_thresholds:
        flat = replace(correction, fill=appearance.background).correct_pixels(pixels)[0]
        appearance = estimate(
            impute_pixels(flat, invalid), valid_crops if appearance.brightfield else samples
        )
    fill = appearance.white if appearance.brightfield else appearance.background
    correction = replace(correction, fill=fill)

    summary = _summarize_calibration(appearance, pixels.dtype, pipeline)
    corrections = {
        "padding": padding,
        "NaN": pixels.dtype.kind == "f" and not np.isfinite(pixels).all(),
        "hot pixels": correction.hot_thresholds,
        "uneven illumination": correction.surfaces,
    }
    if applied := [name for name, value in corrections.items() if value]:
        summary["corrected"] = applied
    blank = segmenter.modality == "fluorescence" and is_complete
    # Filled areas are flat, unlike the noise of a blank field.
    blank = blank and is_blank(samples if crops else [impute_pixels(samples[0], invalid)])
    summary |= {"blank": True} if blank else {}
    source_appearance = appearance
    if appearance.brightfield and (is_microscopy or appearance.rgb):
        appearance, correction = _convert_bright_field(
            appearance, correction, pixels.dtype, pipeline
        )
    else:
        appearance, correction = _match_training_range(
            appearance, correction, samples, info, pipeline
        )
    summary["range"] = [
        correction.dtype if correction.gains else pixels.dtype.name,
        appearance.full_scale,
    ]
    if key := pipeline.training.get_conversion_key(summary):
        summary["converted_for_model"] = key
    return Calibration(appearance, source_appearance, correction, blank, summary)


def detect_image_modality(pixels: np.ndarray, channels: tuple[str, ...]) -> Modality | None:
    """Return the modality of stored pixels, or None if they do not clearly show it."""
    invalid = find_invalid_pixels(pixels, detect_padding(pixels, channels))
    return detect_modality(impute_pixels(pixels, invalid), channels)


def _score_by_network(plane: np.ndarray) -> float:
    """Return the number of nuclei that `net` finds in a plane, times the fraction they cover."""
    from cellflow.segment.net.stage import Net

    segmenter, patch = Net(signal="fluorescence"), Patch.of(plane)
    nuclei = segmenter.segment(patch, segmenter.survey([patch])).masks[NUCLEUS]
    return len(nuclei) * np.count_nonzero(nuclei.pixels) / plane.size


def _check_modality(appearance: Appearance, pipeline: Pipeline) -> None:
    modality: Modality = "brightfield" if appearance.brightfield else "fluorescence"
    if pipeline.segmenter.stage.modality in (None, modality):
        return
    descriptions = {"brightfield": "a bright-field image", "fluorescence": "a fluorescence image"}
    raise ImageError(
        f"this is {descriptions[modality]}, which the pipeline {pipeline.name} cannot segment; "
        f"it needs --pipeline {PIPELINE_FOR_MODALITY[modality]}, in a run of its own"
    )


def _add_illumination(
    correction: Correction, pixels: np.ndarray, invalid: np.ndarray | None
) -> Correction:
    sample, brightfield = subsample_pixels(pixels), correction.brightfield
    surfaces = []
    for c in range(pixels.shape[2]):
        mask = None if invalid is None else subsample_pixels(invalid)[..., c]
        surfaces.append(fit_illumination(sample[..., c], mask, brightfield=brightfield))
        if brightfield and surfaces[-1] is None:  # a lamp affects all channels; a stain may not
            return correction
    return replace(correction, surfaces=surfaces) if any(surfaces) else correction


def _add_hot_thresholds(
    correction: Correction, samples: Sequence[np.ndarray], appearance: Appearance
) -> Correction:
    grey_level = min(appearance.full_scale, 255) / 255
    thresholds = [
        estimate_hot_threshold([sample[..., c] for sample in samples], background, grey_level)
        for c, background in enumerate(appearance.background)
    ]
    return replace(correction, hot_thresholds=thresholds) if any(thresholds) else correction


def _summarize_calibration(
    appearance: Appearance, dtype: np.dtype, pipeline: Pipeline
) -> dict[str, Any]:
    summary: dict[str, Any] = {"dtype": dtype.name, "full_scale": appearance.full_scale}
    if appearance.brightfield:
        white = [float(f"{level:.5g}") for level in appearance.white]
        return summary | {"modality": "brightfield", "white": white}
    requested = getattr(pipeline.segmenter.stage, "channel", "nuclear")
    index = find_channel_index(str(requested), appearance)
    name = str(requested) if index is None else appearance.channels[index]
    return summary | {"modality": "fluorescence", "nuclear_channel": name}


def _convert_bright_field(
    appearance: Appearance, correction: Correction, dtype: np.dtype, pipeline: Pipeline
) -> tuple[Appearance, Correction]:
    """Convert to 8 bits, or to the range of a model's training images, and balance the white."""
    target_dtype, full_scale = pipeline.training.pixel_range or EIGHT_BITS
    if not full_scale:
        target_dtype, full_scale = dtype.name, appearance.full_scale
    gains = np.full(len(appearance.channels), full_scale / appearance.full_scale)
    white = np.array(appearance.white) * 255 / appearance.full_scale
    if pipeline.white_balance:
        appearance = replace(appearance, is_balanced=True)
        if white.min() < _MIN_NEUTRAL_WHITE or np.ptp(white) > _MAX_NEUTRAL_SPREAD:
            gains *= _STANDARD_WHITE / white
    if dtype == target_dtype and (gains == 1).all():
        return appearance, correction
    return _apply_gains(appearance, correction, gains, target_dtype, full_scale)


def _match_training_range(
    appearance: Appearance,
    correction: Correction,
    samples: Sequence[np.ndarray],
    info: ImageInfo,
    pipeline: Pipeline,
) -> tuple[Appearance, Correction]:
    """Keep the image's own units, unless a model was trained on another data type."""
    dtype = samples[0].dtype.name
    target_dtype, full_scale = pipeline.training.pixel_range or (dtype, 0)
    if dtype == target_dtype or not full_scale:
        return appearance, correction
    planes = [subsample_pixels(sample) for sample in samples]
    top = max(float(np.quantile(plane, 0.9999)) for plane in planes)
    own_scale = estimate_full_scale(samples, top, info.bit_depth)
    nuclear_top = max(float(np.quantile(plane[..., appearance.nuclear], 0.999)) for plane in planes)
    # Values that fit 8 bits, or counts stored as uint16 and as floats, need no conversion.
    is_deeper = target_dtype == "uint8" and nuclear_top > 400
    if not (is_deeper or dtype == "uint8" or 1 in (own_scale, full_scale)):
        return appearance, correction
    gains = np.full(len(appearance.channels), full_scale / own_scale)
    return _apply_gains(appearance, correction, gains, target_dtype, full_scale)


def _apply_gains(
    appearance: Appearance, correction: Correction, gains: np.ndarray, dtype: str, full_scale: float
) -> tuple[Appearance, Correction]:
    def convert_levels(levels: Sequence[float]) -> tuple[float, ...]:
        values = np.minimum(np.array(levels) * gains, full_scale)
        return tuple((values if dtype == "float32" else values.round()).tolist())

    appearance = replace(
        appearance,
        full_scale=full_scale,
        background=convert_levels(appearance.background),
        white=convert_levels(appearance.white),
    )
    return appearance, replace(correction, gains=gains.tolist(), dtype=dtype)
