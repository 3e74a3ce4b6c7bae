"""The `whole-image` segmenter, for images that are classified as a whole."""

from typing import ClassVar

import numpy as np

from cellflow.stages import Cells, Masks, Patch, Segmenter, Survey

IMAGE = "image"


class WholeImage(Segmenter):
    """One object that covers the image."""

    whole_image: ClassVar[bool] = True

    def regions(self) -> tuple[str, ...]:
        return (IMAGE,)

    def segment(self, patch: Patch, survey: Survey) -> Cells:
        return Cells.from_masks(**{IMAGE: Masks.from_crops([(0, 0, np.ones(patch.shape, bool))])})
