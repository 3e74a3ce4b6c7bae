"""Per-image statistics, computed once and passed to every tile."""

import io
import json
from collections.abc import Generator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np

from cellflow.arrays.appearance import detect_modality, standardize_pixels
from cellflow.arrays.box import Box
from cellflow.errors import attribute_errors
from cellflow.pipeline.config import Pipeline
from cellflow.processing import scale
from cellflow.processing.calibration import Calibration, calibrate_image
from cellflow.processing.pigment import choose_pigment_chroma
from cellflow.processing.resampled_image import MAX_READ_PIXELS, ResampledImage
from cellflow.processing.specimen import DEFAULT_MPP, SpecimenMask
from cellflow.processing.tissue_mask import Overview, TissueMask
from cellflow.stages import Appearance, Patch, Survey

if TYPE_CHECKING:
    from cellflow.processing.roi import RoiArea, RoiSet

_MAX_UNSAMPLED_PIXELS = 2048**2
_SAMPLE_COUNT, _SAMPLE_SIZE = 16, 320
_MAX_CROP_SIZE = 4 * _SAMPLE_SIZE + 4  # full-resolution pixels
# The results of the built-in extractors' surveys that are stored in the image's record.
_RECORDED_KEYS = ("backgrounds", "unsuited_for_dab")


@dataclass(frozen=True)
class ImageStats:
    """Statistics of one image.

    Attributes
    ----------
    scale : float
        Full-resolution pixels per working pixel.
    tissue_fraction : float
        Specimen area over image area. With ROIs, only specimen inside them counts.
    stages : list of Survey
        The result of each stage's `survey`, in pipeline order.
    tissue_mask : TissueMask or None
        None for a small image, which is processed whole.
    specimen_mask : SpecimenMask or None
        The mask for aggregators. None for a small image, or one whose overview was only sampled.
    """

    calibration: Calibration
    scale: float
    tissue_fraction: float
    stages: list[Survey]
    tissue_mask: TissueMask | None = None
    roi_areas: Sequence[RoiArea] = ()
    specimen_mask: SpecimenMask | None = None

    @property
    def appearance(self) -> Appearance:
        return self.calibration.appearance

    def to_bytes(self) -> bytes:
        mask, specimen = self.tissue_mask, self.specimen_mask
        metadata = {
            "calibration": self.calibration.to_dict(),
            "scale": self.scale,
            "tissue_fraction": self.tissue_fraction,
            "stages": self.stages,
            "roi_areas": list(self.roi_areas),
            "block_px": mask and mask.block_px,
            "specimen_downsample": specimen and specimen.downsample,
        }
        buffer, empty = io.BytesIO(), np.zeros((0, 0), bool)
        np.savez_compressed(
            buffer,
            allow_pickle=False,
            blocks=mask.blocks if mask else empty,
            specimen=specimen.mask if specimen else empty,
            json=json.dumps(metadata),
        )
        return buffer.getvalue()

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        arrays = np.load(io.BytesIO(data))
        values: dict[str, Any] = json.loads(arrays["json"].item())
        downsample = values["specimen_downsample"]
        return cls(
            Calibration.from_dict(values["calibration"]),
            values["scale"],
            values["tissue_fraction"],
            values["stages"],
            TissueMask(values["block_px"], arrays["blocks"]) if values["block_px"] else None,
            values["roi_areas"],
            SpecimenMask(downsample, arrays["specimen"]) if downsample else None,
        )


class _Sampling(NamedTuple):
    """A calibrated image's patches for the surveys, and its overview if it is large."""

    calibration: Calibration
    samples: list[Patch]
    overview: Overview | None


def compute_image_stats(image: ResampledImage, pipeline: Pipeline, **options: Any) -> ImageStats:
    """Run all phases of `iter_stats_phases`, which takes the same arguments."""
    return run_stats_phases(iter_stats_phases(image, pipeline, **options))


def run_stats_phases(phases: Generator[None, None, ImageStats]) -> ImageStats:
    try:
        while True:
            next(phases)
    except StopIteration as stop:
        return stop.value


def iter_stats_phases(
    image: ResampledImage,
    pipeline: Pipeline,
    rois: RoiSet | None = None,
    *,
    file_mpp: float | None = None,
    keep_scale: bool = False,
) -> Generator[None, None, ImageStats]:
    """Calibrate `image`, configure it accordingly, and run the stages' surveys.

    The generator yields between phases, so that several images can be interleaved.

    Parameters
    ----------
    rois : RoiSet, optional
        Limits only the specimen area. Stages survey the whole image, so ROIs do not change cells.
    file_mpp : float, optional
        The pixel size that the file states, which the grid's may override.
    keep_scale : bool
        Do not resample to a model's training scale, because masks exist on the current grid.

    Raises
    ------
    ImageError
        If the image contradicts the pipeline's modality or its own pixel size.
    """
    mpp, segmenter = image.grid.mpp, pipeline.segmenter
    checked_mpp = mpp if segmenter.stage.modality and not keep_scale else None
    if checked_mpp and checked_mpp < scale.MIN_MPP:
        raise scale.describe_impossible_mpp(checked_mpp, "no light microscope is so fine")
    if not image.source.info.tiled:
        image.read_source(image.source_box)  # decodes and caches the whole image
        yield
    sampling = _sample_image(image, pipeline)
    yield
    if checked_mpp and scale.needs_mpp_check(checked_mpp, file_mpp):
        _check_pixel_size(image, sampling, pipeline, checked_mpp, file_mpp)

    with attribute_errors(segmenter.name):
        surveys = [segmenter.stage.survey(sampling.samples)]
    nucleus_px = (surveys[0].get("nucleus_px") or 0) * image.grid.scale
    if pipeline.training.has_scale:
        if "nucleus_px" not in surveys[0]:
            appearance = sampling.calibration.appearance
            nucleus_px = scale.estimate_nucleus_px(image, appearance, sampling.samples) or 0
        model_scale = pipeline.training.get_scale(nucleus_px)
        if model_scale != image.grid.scale and not keep_scale:
            image.configure(image.correction, model_scale)
            sampling = _sample_image(image, pipeline)
            with attribute_errors(segmenter.name):
                surveys = [segmenter.stage.survey(sampling.samples)]
    for config in pipeline.extractors:
        with attribute_errors(config.name):
            surveys.append(config.stage.survey(sampling.samples))

    yield
    calibration, grid = sampling.calibration, image.grid
    if (
        calibration.appearance.is_balanced
        and calibration.appearance.rgb
        and segmenter.stage.modality
    ):
        calibration = replace(calibration, pigment_chroma=choose_pigment_chroma(sampling.samples))
    for survey in surveys[1:]:
        calibration.summary.update({key: survey[key] for key in _RECORDED_KEYS if survey.get(key)})
    if nucleus_px:
        calibration.summary["nucleus_px"] = round(nucleus_px, 3)
    if pipeline.training.has_scale and grid.scale != 1:
        calibration.summary["rescaled_for_model"] = True
    specimen, tissue_mask = _compute_masks(image, sampling)
    stats = ImageStats(calibration, grid.scale, specimen.fraction, surveys, tissue_mask)
    if sampling.overview and sampling.overview.sampled.all():
        stats = replace(stats, specimen_mask=specimen)
    if not rois:
        return stats
    roi_areas, area = rois.compute_areas(grid.height, grid.width, specimen)
    return replace(stats, tissue_fraction=area / (grid.height * grid.width), roi_areas=roi_areas)


def compute_calibration(image: ResampledImage, pipeline: Pipeline) -> Calibration:
    """Calibrate and configure `image`, without running the stages' surveys."""
    return _sample_image(image, pipeline).calibration


def _sample_image(image: ResampledImage, pipeline: Pipeline) -> _Sampling:
    grid, info = image.grid, image.source.info
    image.has_model_scale = pipeline.training.has_scale
    is_small = grid.box.area <= _MAX_UNSAMPLED_PIXELS or pipeline.segmenter.stage.whole_image
    if is_small and image.source_box.area <= MAX_READ_PIXELS:
        raw = image.read_raw(image.source_box)
        calibration = calibrate_image(raw, [], info, pipeline)
        image.configure(calibration.correction, grid.scale)
        return _Sampling(
            calibration, [image.get_patch(grid.box, calibration.appearance, raw)], None
        )

    overview = Overview.from_image(image)
    boxes = overview.choose_sample_boxes(grid.box, _SAMPLE_COUNT, _SAMPLE_SIZE)
    # The overview is too coarse for the bit depth, hot pixels and the nuclear channel.
    source_boxes = [grid.get_source_box(box) for box in boxes]
    limits = (
        Box(b.top, b.left, b.top + _MAX_CROP_SIZE, b.left + _MAX_CROP_SIZE) for b in source_boxes
    )
    crops = [
        image.read_raw(b.intersection(limit)) for b, limit in zip(source_boxes, limits, strict=True)
    ]
    pixels = overview.get_sampled_pixels()
    calibration = calibrate_image(
        pixels, crops, info, pipeline, is_complete=bool(overview.sampled.all())
    )
    image.configure(calibration.correction, grid.scale)
    appearance = calibration.appearance
    if is_small:
        return _Sampling(calibration, [image.get_patch(grid.box, appearance)], None)
    samples = [
        image.make_patch(box, appearance, crop if crop.shape[:2] == source_box.shape else None)
        for box, source_box, crop in zip(boxes, source_boxes, crops, strict=True)
    ]
    return _Sampling(calibration, samples, overview)


def _check_pixel_size(
    image: ResampledImage,
    sampling: _Sampling,
    pipeline: Pipeline,
    mpp: float,
    file_mpp: float | None,
) -> None:
    """An image without content passes, since it has no evidence and no results."""
    appearance, samples = sampling.calibration.appearance, sampling.samples
    if mpp > scale.MAX_MPP:
        if any(detect_modality(standardize_pixels(s.pixels), appearance.channels) for s in samples):
            raise scale.describe_impossible_mpp(mpp, "a pixel would be larger than a cell")
    elif nucleus_px := scale.estimate_nucleus_px(image, appearance, samples):
        scale.check_mpp_against_nuclei(mpp, file_mpp, nucleus_px, pipeline.segmenter.stage)


def _compute_masks(
    image: ResampledImage, sampling: _Sampling
) -> tuple[SpecimenMask, TissueMask | None]:
    """Return the mask that measures the specimen, and the wider one that selects tiles."""
    calibration, grid, overview = sampling.calibration, image.grid, sampling.overview
    mpp = grid.working_mpp or DEFAULT_MPP
    if calibration.is_blank:
        return SpecimenMask(max(grid.height, grid.width), np.zeros((1, 1), bool)), None
    if overview is None:
        pixels = sampling.samples[0].pixels
        return SpecimenMask.from_pixels(pixels, calibration.appearance, grid.scale, mpp), None
    specimen = overview.compute_specimen_mask(calibration, grid.scale, mpp)
    return specimen, None if image.companions else overview.compute_tissue_mask(calibration)
