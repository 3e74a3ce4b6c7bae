"""The strategy for Pap cells: detect the nuclei, then outline the cell around each."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from cellflow.segment.net import pap_detector, pap_windows
from cellflow.segment.net.cache import PatchCache
from cellflow.segment.net.pap_windows import create_cells, segment_crop, segment_cytoplasm
from cellflow.segment.net.parameters import SignalStrategy
from cellflow.segment.pap import field
from cellflow.segment.pap.polygons import rasterize_outlines
from cellflow.segment.pap.pyramid import Pyramid
from cellflow.segment.pap.survey import get_smear_halo_px, is_crop_coverage, survey_smear
from cellflow.stages import CELL, NUCLEUS, Cells, Patch, Survey

_MIN_FILL = 0.2
_V1_MIN_CELL_UM, _V1_MIN_SCORE, _V1_MIN_FILL = 10.0, 0.6, 0.45
_SURVEYS = PatchCache[Survey]()


class PapStrategy(SignalStrategy):
    """Nucleus and cytoplasm of Pap cells, in fields or single-cell crops.

    With `size="v1"`, the nuclei of a field are those that `rgvf` detects.
    """

    # cellflow-net builds its training windows from these.
    window_px: ClassVar[int] = pap_windows.WINDOW_PX
    initial_window_um: ClassVar[float] = pap_windows.INITIAL_WINDOW_UM
    nucleus_window_factor: ClassVar[float] = pap_windows.NUCLEUS_WINDOW_FACTOR
    cell_window_factor: ClassVar[float] = pap_windows.CELL_WINDOW_FACTOR

    @staticmethod
    def create_marker_plane(marker: np.ndarray | None) -> np.ndarray:
        """Return the input plane for a marker at an offset in pixels from the window's centre."""
        sides = np.full(2, pap_windows.WINDOW_PX)
        return pap_windows.Window(np.zeros(2), sides, marker).create_marker_plane()

    def validate_parameters(self) -> None:
        for name in ("expand_um", "expand_px", "diameter_um", "diameter_px"):
            if getattr(self.params, name):
                raise ValueError(f"{name} does not apply to signal='pap'")
        if self.params.size in ("small", "large"):
            raise ValueError(f"size='{self.params.size}' applies only to signal='stain'")

    def get_regions(self) -> tuple[str, ...]:
        return NUCLEUS, CELL

    def survey_image(self, samples: Sequence[Patch]) -> Survey:
        framing = self.params.framing
        if self.params.size == "v1":
            return survey_smear(samples, framing)

        def compute_survey() -> Survey:
            return survey_smear(samples, framing, pap_detector.estimate_mpp, self._has_one_cell)

        # The embedding asks for the same survey.
        return _SURVEYS.get_or_compute(samples[0], (framing, len(samples)), compute_survey)

    def compute_halo_px(self, mpp: float | None, survey: Survey) -> int:
        return get_smear_halo_px(survey)

    def segment_patch(self, patch: Patch, survey: Survey) -> Cells:
        if "mpp" not in survey:
            return segment_crop(patch, self.network)
        if self.params.size == "v1":
            return self._segment_v1_field(patch, survey["mpp"])
        return self._segment_field(patch, survey["mpp"])

    def _segment_field(self, patch: Patch, mpp: float) -> Cells:
        nuclei = pap_detector.detect_nuclei(patch, mpp, self.params.min_score)
        markers = nuclei.centroids() + patch.origin
        cells = segment_cytoplasm(Pyramid(patch), self.network, markers, mpp, _MIN_FILL)
        corners = (nuclei.boxes[:, :2] + patch.origin).tolist()
        crops = [(top, left, mask) for (top, left), (_, mask) in zip(corners, nuclei, strict=True)]
        return create_cells(list(zip(crops, cells, strict=True)), patch)

    def _has_one_cell(self, patch: Patch) -> bool:
        """Return whether an image of intermediate size is a crop around one cell."""
        cells = self._segment_field(patch, pap_detector.estimate_mpp([patch])).masks[CELL]
        areas = np.array([np.count_nonzero(mask) for _, mask in cells])
        return not len(cells) or is_crop_coverage(areas / np.prod(patch.shape))

    def _segment_v1_field(self, patch: Patch, mpp: float) -> Cells:
        pyramid, pairs = Pyramid(patch), []
        min_score = self.params.min_score or _V1_MIN_SCORE
        nuclei = field.find_nuclei(pyramid, mpp=mpp, min_score=min_score)
        extents = field.MAX_NUCLEUS_EXTENT * nuclei.radii
        coarse_outlines = nuclei.outlines[patch.near_core(nuclei.centres - patch.origin, extents)]
        for start in range(0, len(coarse_outlines), 16):
            outlines, markers = field.outline_nuclei(pyramid, coarse_outlines[start : start + 16])
            cells = segment_cytoplasm(
                pyramid, self.network, markers.astype(np.float64), mpp, _V1_MIN_FILL
            )
            radii = np.sqrt([np.count_nonzero(mask) / np.pi for *_, mask in cells])
            is_epithelial = field.is_epithelial(outlines, radii, min_cell_px=_V1_MIN_CELL_UM / mpp)
            for index in np.flatnonzero(is_epithelial):
                top, left, mask = rasterize_outlines([outlines[index]], patch)
                if mask.size:
                    nucleus = top + patch.origin[0], left + patch.origin[1], mask
                    pairs.append((nucleus, cells[index]))
        return create_cells(pairs, patch)
