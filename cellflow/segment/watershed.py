"""The `watershed` segmenter."""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np
from pydantic import Field

from cellflow.segment import signals
from cellflow.segment.expansion import resolve_length_px
from cellflow.segment.membrane import MembraneSegmenter
from cellflow.segment.nuclei import estimate_diameter_px, label_nuclei, params
from cellflow.segment.nuclei.thresholds import (
    Thresholds,
    estimate_fluorescence_thresholds,
    estimate_stain_thresholds,
)
from cellflow.stages import Cells, ImageError, Modality, Patch, Survey

_SECTIONED_DIAMETER_UM = 5.5
_WHOLE_DIAMETER_UM = 10
_UNKNOWN_DIAMETER_PX = 16
_MIN_DIAMETER_PX, _MAX_DIAMETER_PX = 4, 400
_HALO_DIAMETERS = 5.8
_MIN_NUCLEAR_DAB_FRACTION = 0.45


class Watershed(MembraneSegmenter):
    """Nuclei by a local threshold and a watershed, in stained or fluorescent images."""

    signal: Literal["stain", "fluorescence"] = "stain"
    """Whether nuclei are dark on a bright background (stain) or bright on a dark one."""
    channel: str = "nuclear"
    """A channel's name or index from 0, or "grey". "nuclear" is haematoxylin or the DNA stain."""
    diameter_um: float | None = Field(None, ge=1, le=200)
    """The typical nuclear diameter, instead of the automatic one. Needs a pixel size."""
    diameter_px: float | None = Field(None, ge=_MIN_DIAMETER_PX, le=_MAX_DIAMETER_PX)
    """The diameter in working pixels. If both are set, used for images with no pixel size."""

    @property
    def modality(self) -> Modality:
        return "fluorescence" if self.signal == "fluorescence" else "brightfield"

    def survey(self, samples: Sequence[Patch]) -> Survey:
        if self.signal == "stain":
            survey: Survey = {"brown": self._is_dab_nuclear(samples)}
            planes = [self._compute_signal(sample, survey) for sample in samples]
            thresholds = estimate_stain_thresholds(planes)
        else:
            stored = [sample.channel(self.channel) for sample in samples]
            zero, gain = signals.fluorescence_range(stored, samples[0].appearance.full_scale)
            survey = {"zero": zero, "gain": gain}
            planes = [self._compute_signal(sample, survey) for sample in samples]
            step = 1 if stored[0].dtype == np.float32 else max(gain, 1)
            thresholds = estimate_fluorescence_thresholds(planes, step=step)
        diameter_px = self._resolve_diameter_px(planes, thresholds, samples[0].mpp)
        return {
            **survey,
            **thresholds._asdict(),
            "diameter_px": diameter_px,
            **self.survey_cells(samples, diameter_px),
        }

    def halo_px(self, mpp: float | None, survey: Survey) -> int:
        return math.ceil(_HALO_DIAMETERS * survey["diameter_px"]) + self.get_cell_halo_px(
            mpp, survey
        )

    def segment(self, patch: Patch, survey: Survey) -> Cells:
        nuclei = label_nuclei(
            self._compute_signal(patch, survey),
            Thresholds(*(survey[name] for name in Thresholds._fields)),
            self._get_params(),
            diameter_px=survey["diameter_px"],
            origin=patch.origin,
        )
        return self.build_cells(nuclei, patch, survey)

    def _is_dab_nuclear(self, samples: Sequence[Patch]) -> bool:
        """Return whether the image is an immunostain with DAB mostly in nucleus-shaped objects.

        Cytoplasmic DAB only obscures nuclei, and brown in an H&E image is blood or pigment.
        """
        if not samples[0].appearance.rgb:
            return False
        counts = [list(map(np.count_nonzero, signals.find_dab_and_eosin(s, 3))) for s in samples]
        brown, eosin = np.sum(counts, axis=0)
        if 2 * brown <= eosin or not brown:
            return False
        planes = [self._compute_signal(sample, {"brown": True}) for sample in samples]
        thresholds = estimate_stain_thresholds(planes)
        diameter_px = self._resolve_diameter_px(planes, thresholds, samples[0].mpp)
        covered = []
        for sample, plane in zip(samples, planes, strict=True):
            labels = label_nuclei(plane, thresholds, params.STAIN, diameter_px=diameter_px)
            covered.append(labels[signals.find_dab_and_eosin(sample)[0]] > 0)
        return bool(np.concatenate(covered).mean() > _MIN_NUCLEAR_DAB_FRACTION)

    def _get_params(self) -> params.WatershedParams:
        return params.STAIN if self.signal == "stain" else params.FLUORESCENCE

    def _compute_signal(self, patch: Patch, survey: Survey) -> np.ndarray:
        if self.signal == "stain":
            return signals.stain_signal(patch, self.channel, brown=survey["brown"])
        plane = patch.channel(self.channel)
        return signals.fluorescence_signal(plane, zero=survey["zero"], gain=survey["gain"])

    def _resolve_diameter_px(
        self, planes: Sequence[np.ndarray], thresholds: Thresholds, mpp: float | None
    ) -> float:
        if requested_px := resolve_length_px("diameter", self.diameter_um, self.diameter_px, mpp):
            if not _MIN_DIAMETER_PX <= requested_px <= _MAX_DIAMETER_PX:
                raise ImageError(
                    f"diameter_um is {requested_px:.1f} pixels here, and must be from "
                    f"{_MIN_DIAMETER_PX} to {_MAX_DIAMETER_PX}; change it, or check the pixel size"
                )
            return requested_px
        if mpp and self.signal == "stain":
            diameter_px = _SECTIONED_DIAMETER_UM / mpp
        else:
            default_px = _WHOLE_DIAMETER_UM / mpp if mpp else _UNKNOWN_DIAMETER_PX
            diameter_px = estimate_diameter_px(planes, thresholds, self._get_params()) or default_px
        return min(max(diameter_px, _MIN_DIAMETER_PX), _MAX_DIAMETER_PX)
