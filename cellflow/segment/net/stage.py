"""The `net` segmenter."""

from collections.abc import Sequence
from typing import Self

from pydantic import model_validator

from cellflow.errors import CellflowError
from cellflow.segment.net.nuclei import FluorescenceStrategy, StainStrategy
from cellflow.segment.net.parameters import NetParameters, SignalStrategy
from cellflow.stages import Cells, Modality, Patch, Survey


class Net(NetParameters):
    """Nuclei in stained or fluorescent images, and Pap cells, by convolutional networks."""

    @property
    def strategy(self) -> SignalStrategy:
        """The implementation for `signal`."""
        if self.signal == "pap":
            from cellflow.segment.net.pap import PapStrategy  # imports all of segment.pap

            return PapStrategy(self)
        return StainStrategy(self) if self.signal == "stain" else FluorescenceStrategy(self)

    @property
    def modality(self) -> Modality:
        return "fluorescence" if self.signal == "fluorescence" else "brightfield"

    @model_validator(mode="after")
    def _validate_for_signal(self) -> Self:
        if self.membrane and self.signal != "fluorescence":
            raise ValueError(f"membrane needs signal=fluorescence, got signal={self.signal}")
        self.strategy.validate_parameters()
        return self

    def fetch(self) -> None:
        if self.weights and (signal := self.strategy.network.signal) != self.signal:
            raise CellflowError(f"{self.weights} is for net.signal={signal}, not {self.signal}")

    def regions(self) -> tuple[str, ...]:
        return self.strategy.get_regions()

    def survey(self, samples: Sequence[Patch]) -> Survey:
        return self.strategy.survey_image(samples)

    def halo_px(self, mpp: float | None, survey: Survey) -> int:
        return self.strategy.compute_halo_px(mpp, survey)

    def segment(self, patch: Patch, survey: Survey) -> Cells:
        return self.strategy.segment_patch(patch, survey)
