"""Detect the epithelial nuclei of a Pap smear in one forward pass.

The network outlines every nucleus, and its sixth map is the logit that one is epithelial. The
threshold on that map is low, so it drops only clear leukocytes and debris. A classifier sorts out
the rest.
"""

import math
from collections.abc import Sequence

import numpy as np
from scipy import ndimage

from cellflow.segment.net.grid import NetworkGrid, compute_block_px
from cellflow.segment.net.inputs import compute_stain_planes
from cellflow.segment.net.instances import DecodingParams, label_nuclei
from cellflow.segment.net.network import get_shipped_path, load_network
from cellflow.segment.pap.survey import DEFAULT_MPP, measure_nuclear_diameters
from cellflow.stages import Masks, Patch

NETWORK_MPP = 0.75
EPITHELIAL = 5
"""The index of the map of epithelial logits."""
_DECODING = DecodingParams(edge_logit=-0.25, min_score=0.02, min_drop=0.06)
_MIN_EPITHELIAL_PROBABILITY = 0.15
_TYPICAL_NUCLEUS_UM, _MIN_MEDIAN_NUCLEUS_UM, _MIN_NUCLEI_TO_OVERRIDE = 6.3, 3.9, 8
_MIN_NUCLEI_TO_CONFIRM = 16
"""The count of plausible nuclei that confirms a stated pixel size without the other samples."""
_TYPICAL_FIELD_UM, _FIELD_WEIGHT = 310.0, 0.65
"""The width of a camera's field at 40x, and its weight in the geometric mean of two estimates."""
_FIELD_OCTAVES = (-0.6, 1.0)
"""The disagreement between the two estimates within which an image counts as such a field."""
_PLAUSIBLE_MPPS = (0.12, 0.75)


def estimate_mpp(samples: Sequence[Patch]) -> float:
    """Return the pixel size for detection, which is never reported as that of the image.

    A stated one is used unless it makes the nuclei implausibly small. Otherwise the estimate
    gives the median nucleus its typical diameter. Abnormal nuclei are larger, so where a whole
    image could be one microscope field, the typical width of a field counts for more.
    """
    stated, diameters_px = samples[0].mpp, np.zeros(0)
    for sample in samples:
        diameters_px = np.append(diameters_px, measure_nuclear_diameters([sample]))
        is_conclusive = len(diameters_px) >= _MIN_NUCLEI_TO_CONFIRM
        if stated and is_conclusive and stated * np.median(diameters_px) >= _MIN_MEDIAN_NUCLEUS_UM:
            return stated
    median_px = float(np.median(diameters_px)) if len(diameters_px) else None
    if stated:
        is_plausible = not median_px or stated * median_px >= _MIN_MEDIAN_NUCLEUS_UM
        if is_plausible or len(diameters_px) < _MIN_NUCLEI_TO_OVERRIDE:
            return stated
    field_mpp = _TYPICAL_FIELD_UM / max(samples[0].shape) if len(samples) == 1 else None
    if not median_px:
        return float(np.clip(field_mpp or DEFAULT_MPP, *_PLAUSIBLE_MPPS))
    nuclear_mpp = _TYPICAL_NUCLEUS_UM / median_px
    octaves = math.log2((field_mpp or nuclear_mpp) / nuclear_mpp)
    is_field = _FIELD_OCTAVES[0] < octaves < _FIELD_OCTAVES[1]
    return nuclear_mpp * 2 ** (_FIELD_WEIGHT * octaves * is_field)


def detect_nuclei(patch: Patch, mpp: float, min_probability: float | None = None) -> Masks:
    """Return the nuclei that are probably epithelial and can be anchored in the patch's core."""
    network = load_network(get_shipped_path("pap-detector", "int8"))
    stride_px = network.config.stride_px
    block_px = compute_block_px(NETWORK_MPP / mpp, stride_px)
    grid = NetworkGrid(patch.shape, patch.origin, block_px, stride_px)
    maps = network.predict_image(patch.to_rgb8(), grid, compute_stain_planes).maps
    nuclei = Masks.from_labels(label_nuclei(maps, grid, _DECODING))
    centroids = nuclei.centroids()
    positions = (centroids + grid.offset + 0.5) / (2 * grid.downsample) - 0.5
    logits = ndimage.map_coordinates(maps[EPITHELIAL], positions.T, order=1, mode="nearest")
    threshold = min_probability or _MIN_EPITHELIAL_PROBABILITY
    is_selected = logits >= math.log(threshold / (1 - threshold))
    is_selected &= patch.near_core(centroids, nuclei.boxes[:, 2:].max(axis=1))
    return nuclei.take(np.flatnonzero(is_selected))
