"""The `leaf` segmenter, and the preprocessing that the extractors share with it."""

import cv2
import numpy as np
from pydantic import Field

from cellflow.stages import Cells, ImageError, Masks, Patch, Segmenter, Survey
from cellflow_leaf.outline import segment_leaf, segment_lesions

LEAF, LESION = "leaf", "lesion"
WORKING_SIDE_PX = 256


class LeafSegmenter(Segmenter):
    """The single leaf in a photo with a plain background, and all its lesions as one mask."""

    whole_image = True

    greenness: float = Field(0.4, gt=0, lt=1)
    """Tissue with less than this fraction of the healthy tissue's greenness is lesion."""

    def regions(self) -> tuple[str, ...]:
        return LEAF, LESION

    def segment(self, patch: Patch, survey: Survey) -> Cells:
        require_colour(patch)
        lab = rgb_to_lab(downsample_to_working_size(patch.pixels), patch.appearance.full_scale)
        leaf = segment_leaf(lab)
        lesion = segment_lesions(lab, leaf, greenness=self.greenness)
        return Cells.from_masks(
            leaf=_upsample_mask(leaf, patch), lesion=_upsample_mask(lesion, patch)
        )


def _upsample_mask(mask: np.ndarray, patch: Patch) -> Masks:
    return Masks.from_labels(cv2.resize(mask * np.uint8(255), patch.shape[::-1]) > 127, 1)


def downsample_to_working_size(array: np.ndarray) -> np.ndarray:
    """Limit the longer side to `WORKING_SIDE_PX`, for invariance to the camera's resolution."""
    scale = WORKING_SIDE_PX / max(array.shape[:2])
    if scale >= 1:
        return array
    size = [max(round(side * scale), 1) for side in array.shape[1::-1]]
    return cv2.resize(array, size, interpolation=cv2.INTER_AREA)


def rgb_to_lab(rgb: np.ndarray, white: float) -> np.ndarray:
    return cv2.cvtColor((rgb / np.float32(white)).clip(0, 1), cv2.COLOR_RGB2Lab)


def require_colour(patch: Patch) -> None:
    if not patch.appearance.rgb:
        raise ImageError("leaves and lesions are segmented by colour, so the image must be RGB")
