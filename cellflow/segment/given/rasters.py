"""Mask images: instance labels, class masks, binary masks and Herlev's colour coding."""

from collections.abc import Mapping, Sequence

import cv2
import numpy as np

from cellflow.segment.given.files import HERLEV, MASK
from cellflow.stages import Masks

BACKGROUND, CYTOPLASM_VALUE, NUCLEUS_VALUE, UNLABELLED = 0, 1, 2, 255


def get_mask_plane(companions: Mapping[str, np.ndarray | bytes]) -> np.ndarray | None:
    """Return the mask as one integer plane, or None if the outlines are polygons."""
    pixels = companions.get(HERLEV, companions.get(MASK))
    if not isinstance(pixels, np.ndarray):
        return None
    if HERLEV in companions:
        return decode_herlev(pixels)
    if pixels.dtype.kind == "f":
        pixels = np.nan_to_num(pixels)  # ImageJ stores the background as NaN
    if (pixels == pixels[..., :1]).all():
        return pixels[..., 0]
    return pixels[..., :3].astype(np.int64) @ (1 << 16 * np.arange(min(pixels.shape[2], 3)))


def decode_herlev(colours: np.ndarray) -> np.ndarray:
    """Decode Herlev's colours: bright blue is nucleus, dark blue and black are cytoplasm."""
    in_cell = colours[..., 0] < 64
    return in_cell.astype(np.uint8) + (in_cell & (colours[..., -1] > 191))


def detect_mask_kind(planes: Sequence[np.ndarray]) -> str | None:
    """Return "instances", "parts" or "binary" for samples of a mask, or None if all are empty."""
    values = set(np.concatenate([np.unique(plane) for plane in planes]).tolist()) - {BACKGROUND}
    if len(values) <= 1:
        return "binary" if values else None
    if planes[0].dtype == np.uint8 and values <= {CYTOPLASM_VALUE, NUCLEUS_VALUE, UNLABELLED}:
        # A nucleus touches its cytoplasm, whereas instances 1 and 2 are usually separate.
        return "parts" if UNLABELLED in values or any(map(_classes_touch, planes)) else "instances"
    return "instances"


def _classes_touch(plane: np.ndarray) -> bool:
    around_nuclei = cv2.dilate((plane == NUCLEUS_VALUE).view(np.uint8), None).view(bool)
    return bool((plane[around_nuclei] == CYTOPLASM_VALUE).any())


def to_label_images(plane: np.ndarray, kind: str | None) -> tuple[np.ndarray, np.ndarray | None]:
    """Return the labels of the nuclei, and those of the cells if the mask contains them.

    In a class mask each connected component is one cell, so a nucleus may have several lobes.
    """
    if kind == "parts":
        cells = _label_components((plane == CYTOPLASM_VALUE) | (plane == NUCLEUS_VALUE))
        return cells * (plane == NUCLEUS_VALUE), cells
    if kind == "binary":
        return _fill_contours(_label_components(plane != 0)), None
    labels, inside = np.zeros(plane.shape, np.int32), plane != 0
    labels[inside] = np.unique(plane[inside], return_inverse=True)[1] + 1
    return _fill_contours(labels), None


def _fill_contours(labels: np.ndarray) -> np.ndarray:
    """Fill the labels if they have no interior pixel, which means that they are contours."""
    if cv2.erode((labels > 0).view(np.uint8), None, borderValue=0).any():
        return labels
    from scipy.ndimage import binary_fill_holes

    for label, ((rows, columns), mask) in enumerate(Masks.from_labels(labels), 1):
        if mask.size:
            labels[rows, columns][binary_fill_holes(mask)] = label
    return labels


def _label_components(mask: np.ndarray) -> np.ndarray:
    return cv2.connectedComponents(np.ascontiguousarray(mask).view(np.uint8))[1]
