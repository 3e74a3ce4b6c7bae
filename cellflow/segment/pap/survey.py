"""Per-image decisions for Pap smears: the working pixel size, and crop or field."""

import math
from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np

from cellflow.segment.pap import field
from cellflow.segment.pap.crop import find_best_nucleus
from cellflow.segment.pap.polygons import compute_centroids_and_radii
from cellflow.segment.pap.pyramid import Pyramid
from cellflow.stages import ImageError, Patch, Survey

type Framing = Literal["auto", "crop", "field"]

_HALO_UM = 134.0
"""Covers a cell and its neighbours, so that cells of 100 µm never need a wider halo."""
_MAX_CROP_PX = 2048
_TYPICAL_NUCLEUS_UM = 7.5
_MIN_MEDIAN_NUCLEUS_UM, _MIN_NUCLEI_TO_OVERRIDE = 4.8, 8
DEFAULT_MPP = 0.3
_CROP_LIMITS_UM, _CROP_LIMITS_PX = (60.0, 180.0), (300, 1000)
"""The longer side up to which an image is always a crop, and above which it never is."""
_MIN_CROP_COVERAGE, _MIN_SPARSE_CROP_COVERAGE = 0.22, 0.1
"""The area fraction of the largest cell in a crop: in general, and among at most three cells."""
_MIN_CROP_NUCLEUS_SCORE = 0.15


def measure_nuclear_diameters(samples: Sequence[Patch]) -> np.ndarray:
    """Return the diameters in pixels of the clearest nuclei, which are searched at every scale."""
    nuclei = (field.find_nuclei(Pyramid(sample), mpp=None, min_score=0.8) for sample in samples)
    return 2 * np.concatenate([detections.radii for detections in nuclei])


def estimate_field_mpp(samples: Sequence[Patch]) -> float:
    """Return the pixel size for detection, which is never reported as that of the image.

    It is the stated one, unless there is none or it makes the median nucleus implausibly small.
    Then it is the pixel size at which the median nucleus has the typical diameter.
    """
    stated, diameters_px = samples[0].mpp, measure_nuclear_diameters(samples)
    if len(diameters_px) < (_MIN_NUCLEI_TO_OVERRIDE if stated else 1):
        return stated or DEFAULT_MPP
    width_px = float(np.median(diameters_px))
    if stated and stated * width_px >= _MIN_MEDIAN_NUCLEUS_UM:
        return stated
    return _TYPICAL_NUCLEUS_UM / width_px


def is_crop_coverage(coverage: np.ndarray) -> bool:
    """Return whether cells that cover these fractions of an image make it a single-cell crop."""
    threshold = _MIN_SPARSE_CROP_COVERAGE if len(coverage) <= 3 else _MIN_CROP_COVERAGE
    return bool(coverage.max() >= threshold)


def has_one_cell(patch: Patch) -> bool:
    """Return whether an image of intermediate size is a crop around one cell."""
    pyramid = Pyramid(patch)
    outlines = field.field_outlines(
        pyramid, mpp=patch.mpp or estimate_field_mpp([patch]), edges=None
    )
    cells = [cell for _, cell in outlines]
    if not cells:
        return find_best_nucleus(pyramid)[1] >= _MIN_CROP_NUCLEUS_SCORE
    radii = compute_centroids_and_radii(np.array(cells))[1]
    return is_crop_coverage(np.pi * radii**2 / pyramid.shape.prod())


def survey_smear(
    samples: Sequence[Patch],
    framing: Framing,
    estimate_mpp: Callable[[Sequence[Patch]], float] = estimate_field_mpp,
    is_single_cell: Callable[[Patch], bool] = has_one_cell,
) -> Survey:
    """Return {"crop_px": the longer side} for a crop, or {"mpp": the pixel size} for a field.

    Under "auto", small images are crops and large ones fields; `is_single_cell` decides the rest.
    """
    first = samples[0]
    is_whole = len(samples) == 1 and first.origin == (0, 0) and max(first.shape) <= _MAX_CROP_PX
    if framing == "crop" and not is_whole:
        raise ImageError("this image is too large to be one cell; set framing=auto")
    is_crop = framing == "crop"
    if framing == "auto" and is_whole:
        side = max(first.shape) * (first.mpp or 1)
        always, never = _CROP_LIMITS_UM if first.mpp else _CROP_LIMITS_PX
        is_crop = side <= always or (side <= never and is_single_cell(first))
    return {"crop_px": max(first.shape)} if is_crop else {"mpp": estimate_mpp(samples)}


def get_smear_halo_px(survey: Survey) -> int:
    return survey.get("crop_px") or math.ceil(_HALO_UM / survey["mpp"])
