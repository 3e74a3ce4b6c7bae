"""The `embedding` extractor: the learned features behind the built-in models."""

from collections.abc import Sequence
from typing import Literal, Self

import numpy as np

from cellflow.features.embedding.base import Embedder
from cellflow.features.embedding.crops import BloodEmbedder, PapEmbedder
from cellflow.segment.net.nuclei import StainStrategy
from cellflow.segment.net.stage import Net
from cellflow.stages import NUCLEUS, Cells, Column, Extractor, Patch, Segmenter, Survey

TISSUE_CLASSES = ("epithelial", "inflammatory", "stromal")
TISSUE_FEATURE_COUNT = 48


class TissueEmbedder(Embedder):
    """Class logits and features of the stain network, averaged over each nucleus.

    After `net` with shipped weights, it reuses that forward pass; otherwise it runs the default
    network. Each size projects its own features to the same columns.
    """

    @property
    def strategy(self) -> StainStrategy:
        strategy = self.segmenter.strategy if isinstance(self.segmenter, Net) else None
        if isinstance(strategy, StainStrategy) and strategy.has_embedding:
            return strategy
        return StainStrategy(Net())

    def list_columns(self) -> list[Column]:
        return [
            *(Column(f"embedding_{name}", f"Logit of the class {name}") for name in TISSUE_CLASSES),
            *(
                Column(f"embedding_{index:02}", f"Feature {index} of the tissue network")
                for index in range(TISSUE_FEATURE_COUNT)
            ),
        ]

    def survey_image(self, samples: Sequence[Patch]) -> Survey:
        return self.strategy.survey_image(samples)

    def compute_halo_px(self, mpp: float | None, survey: Survey) -> int:
        return self.strategy.compute_radius_px(survey)

    def embed_cells(self, patch: Patch, cells: Cells, survey: Survey) -> np.ndarray:
        region = NUCLEUS if NUCLEUS in cells.masks else next(iter(cells.masks))
        return self.strategy.embed_masks(patch, cells.masks[region], survey)


_EMBEDDERS: dict[str, type[Embedder]] = {
    "tissue": TissueEmbedder,
    "pap": PapEmbedder,
    "blood": BloodEmbedder,
}


class Embedding(Extractor):
    """Features that a shipped network has learned, which carry over between stains and scanners."""

    network: Literal["tissue", "pap", "blood"] = "tissue"
    """The shipped network: for nuclei in stained sections, for Pap cells, or for leukocytes."""

    _segmenter: Segmenter | None = None

    @property
    def embedder(self) -> Embedder:
        """The implementation for `network`."""
        return _EMBEDDERS[self.network](self._segmenter)

    def bind_segmenter(self, segmenter: Segmenter) -> Self:
        bound = self.model_copy()
        bound._segmenter = segmenter
        return bound

    def columns(self) -> list[Column]:
        return self.embedder.list_columns()

    def survey(self, samples: Sequence[Patch]) -> Survey:
        return self.embedder.survey_image(samples)

    def halo_px(self, mpp: float | None, survey: Survey) -> int:
        return self.embedder.compute_halo_px(mpp, survey)

    def measure(self, patch: Patch, cells: Cells, survey: Survey) -> np.ndarray:
        return self.embedder.embed_cells(patch, cells, survey)
