"""The `elm-pixels` segmenter."""

import math
from collections.abc import Iterable, Sequence
from typing import Self

import numpy as np
from pydantic import Field

from cellflow.segment.blood.calibration import Calibration, calibrate
from cellflow.segment.blood.colour import ROMANOWSKY, Stain, to_rgb8
from cellflow.segment.blood.elm import ELMEnsemble
from cellflow.segment.blood.learning import PixelModel, fit_pixel_model
from cellflow.segment.blood.smear import find_leukocytes
from cellflow.stages import CELL, NUCLEUS, Cells, ImageError, Modality, Patch, Segmenter, Survey

_MIN_DIAMETER_PX, _MAX_DIAMETER_PX = 6, 500
_DEFAULT_DIAMETER_PX = 32
_MAX_DISAGREEMENT = 1.6
_HALO_DIAMETERS = 4


class ELMPixels(Segmenter):
    """Leukocytes in a stained blood smear, by ELMs that are trained on each cell's own pixels."""

    red_cell_um: float = Field(7.5, ge=2, le=30)
    """The red cell diameter, which sets the scale of an image with a pixel size."""
    red_cell_px: float | None = Field(None, ge=_MIN_DIAMETER_PX, le=_MAX_DIAMETER_PX)
    """The diameter for an image with no pixel size, instead of the automatic estimate."""
    machines: int = Field(ELMEnsemble.machines, ge=1, le=25)
    """The number of ELMs that vote on each pixel."""
    hidden_nodes: int = Field(ELMEnsemble.nodes, ge=5, le=200)
    """The number of hidden nodes in each ELM."""
    samples: int = Field(ELMEnsemble.samples, ge=300, le=50_000)
    """The number of training pixels per fit, divided among the ELMs."""
    learnt: PixelModel | None = Field(None, repr=False)
    """The state fitted on masks or scribbles. Set by `cellflow train`."""

    @property
    def modality(self) -> Modality:
        return "brightfield"

    def regions(self) -> tuple[str, ...]:
        return NUCLEUS, CELL

    def survey(self, samples: Sequence[Patch]) -> Survey:
        estimate = calibrate([to_rgb8(sample) for sample in samples], stain=self._get_stain())
        if estimate.diameter_px and not samples[0].appearance.rgb:
            raise ImageError("elm-pixels detects leukocytes by colour, and needs an RGB image")
        return {
            "diameter_px": self._resolve_diameter_px(estimate, samples[0].mpp),
            "floor": estimate.stain.floor,
        }

    def halo_px(self, mpp: float | None, survey: Survey) -> int:
        return math.ceil(_HALO_DIAMETERS * survey["diameter_px"])

    def segment(self, patch: Patch, survey: Survey) -> Cells:
        if not patch.appearance.rgb:
            return Cells.none(self.regions())
        return find_leukocytes(
            to_rgb8(patch),
            diameter_px=survey["diameter_px"],
            stain=self._get_stain()._replace(floor=survey["floor"]),
            ensemble=ELMEnsemble(self.machines, self.hidden_nodes, self.samples),
            model=self.learnt,
            origin=patch.origin,
            select=patch.near_core,
        )

    def fit(self, examples: Iterable[tuple[Patch, np.ndarray]]) -> Self:
        """Return a copy that is fitted on class masks, which may be scribbles.

        Each mask has its patch's shape: 0 background, 1 cytoplasm, 2 nucleus, 255 unlabelled.
        """
        learnt = fit_pixel_model(
            (to_rgb8(patch), class_mask, self.survey([patch])["diameter_px"])
            for patch, class_mask in examples
        )
        return self.model_copy(update={"learnt": learnt})

    def _get_stain(self) -> Stain:
        return Stain(self.learnt.stain, self.learnt.floor) if self.learnt else ROMANOWSKY

    def _resolve_diameter_px(self, estimate: Calibration, mpp: float | None) -> float:
        estimated_px = min(
            max(estimate.diameter_px or _DEFAULT_DIAMETER_PX, _MIN_DIAMETER_PX), _MAX_DIAMETER_PX
        )
        if mpp is None:
            return self.red_cell_px or estimated_px
        stated_px = self.red_cell_um / mpp
        if estimate.is_reliable and estimated_px > _MAX_DISAGREEMENT * stated_px:
            return estimated_px  # otherwise platelets would be detected as leukocytes
        if not _MIN_DIAMETER_PX <= stated_px <= _MAX_DIAMETER_PX:
            raise ImageError(
                f"a red cell would be {stated_px:.1f} pixels wide, and must be from "
                f"{_MIN_DIAMETER_PX} to {_MAX_DIAMETER_PX}; check the pixel size"
            )
        return stated_px
