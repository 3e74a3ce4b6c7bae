"""The `rgvf` segmenter."""

from collections.abc import Sequence
from typing import Literal

import numpy as np
from pydantic import Field

from cellflow.segment.pap.crop import MIN_NUCLEUS_SCORE, crop_outlines, find_best_nucleus
from cellflow.segment.pap.field import field_outlines
from cellflow.segment.pap.polygons import outlines_to_cells
from cellflow.segment.pap.published import outline_cell_published
from cellflow.segment.pap.pyramid import Pyramid
from cellflow.segment.pap.survey import Framing, get_smear_halo_px, survey_smear
from cellflow.stages import CELL, NUCLEUS, Cells, Modality, Patch, Segmenter, Survey


class RGVF(Segmenter):
    """Nucleus and cytoplasm of Pap-stained cells, by radiating gradient vector flow snakes."""

    framing: Framing = "auto"
    """A crop shows one cell, and a field has any number. "auto" decides for each image."""
    method: Literal["fitted", "published"] = "fitted"
    """How a crop's initial contours are found: by fitted MLPs, or by the published K-means."""
    edges: Literal["refined", "radiating", "gradient", "off"] = "refined"
    """The snakes' edge map: radiating with the stack refinement, without it, plain, or no snake."""
    min_score: float = Field(0.6, gt=0, lt=1)
    """The minimum probability that a blob in a field is an epithelial nucleus. Lower finds more."""
    min_cell_um: float = Field(10.0, ge=0, le=100)
    """Cells in a field that are narrower than this, and mostly nucleus, count as leukocytes."""

    @property
    def modality(self) -> Modality:
        return "brightfield"

    def regions(self) -> tuple[str, ...]:
        return (NUCLEUS, CELL)

    def survey(self, samples: Sequence[Patch]) -> Survey:
        return survey_smear(samples, self.framing)

    def halo_px(self, mpp: float | None, survey: Survey) -> int:
        return get_smear_halo_px(survey)

    def segment(self, patch: Patch, survey: Survey) -> Cells:
        return outlines_to_cells(self._find_outlines(patch, survey), patch)

    def _find_outlines(self, patch: Patch, survey: Survey) -> list[tuple[np.ndarray, np.ndarray]]:
        pyramid = Pyramid(patch)
        edges = None if self.edges == "off" else self.edges
        if "mpp" in survey:
            return field_outlines(
                pyramid,
                mpp=survey["mpp"],
                min_score=self.min_score,
                min_cell_um=self.min_cell_um,
                edges=edges,
                select=lambda centres, extents: patch.near_core(centres - patch.origin, extents),
            )
        if self.method == "published":
            empty = find_best_nucleus(pyramid)[1] < MIN_NUCLEUS_SCORE
            return [] if empty else outline_cell_published(pyramid.get_level(0)[0], edges=edges)
        return crop_outlines(pyramid, edges=edges)
