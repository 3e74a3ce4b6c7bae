"""The interface between the `embedding` extractor and its networks."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from cellflow.stages import Cells, Column, Patch, Segmenter, Survey


class Embedder(ABC):
    """The behaviour of `embedding` for one value of `network`.

    `segmenter` is the pipeline's, or None outside a pipeline.
    """

    def __init__(self, segmenter: Segmenter | None) -> None:
        self.segmenter = segmenter

    @abstractmethod
    def list_columns(self) -> list[Column]:
        """See `Extractor.columns`."""

    def survey_image(self, samples: Sequence[Patch]) -> Survey:
        """See `PixelStage.survey`."""
        return {}

    @abstractmethod
    def compute_halo_px(self, mpp: float | None, survey: Survey) -> int:
        """See `PixelStage.halo_px`."""

    @abstractmethod
    def embed_cells(self, patch: Patch, cells: Cells, survey: Survey) -> np.ndarray:
        """See `Extractor.measure`."""
