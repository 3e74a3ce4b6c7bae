"""The `deep` extractor."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import Field, PrivateAttr

from cellflow.stages import (
    CELL,
    CYTOPLASM,
    CellflowError,
    Cells,
    Column,
    Crops,
    Extractor,
    Patch,
    Survey,
)
from cellflow_deep import hub
from cellflow_deep.backbones import CnnBackbone, Embed, PretrainedBackbone
from cellflow_deep.pinning import PinnedStage

_BRIGHT_PERCENTILE = 99.9


class Deep(PinnedStage, Extractor):
    """A network's activations on each cell's crop, pooled over the crop and over each region."""

    locations = ("model", "revision")
    usual_classifier = "kernel-fusion"

    model: str = "facebook/dinov2-small"
    """A name on Hugging Face, a directory of such a model, or a model trained with `cnn`."""
    revision: str = ""
    """The branch, tag or commit on Hugging Face. By default the one in the cache, or the latest."""
    layers: tuple[Annotated[int, Field(ge=1)], ...] = ()
    """Blocks or stages, counted from 1. By default some early and middle ones."""
    turns: int = Field(2, ge=1, le=8)
    """How many of a crop's 8 rotations and reflections are averaged. Time is proportional."""
    side_px: int = Field(224, ge=32, le=512)
    """The side of the square that each cell's box is stretched to."""
    margin_px: int | None = Field(None, ge=0, le=512)
    """Context around the box, in working pixels. By default 8 for a nucleus, and otherwise 0."""
    planes: tuple[str, ...] = Field((), max_length=3)
    """The channels to show as red, green and blue. Needed if the image has more than three."""
    bfloat16: bool = True
    """Compute in bfloat16 where the hardware has it, which is faster and less precise."""

    _embed: Embed | None = PrivateAttr(None)
    _margin_px: int | None = PrivateAttr(None)

    def list_files(self) -> list[Path]:
        location = self._locate_model()
        return [location] if location.is_file() else hub.list_model_files(location)

    def pins(self) -> dict[str, str]:
        self.columns()  # validates the parameters against the model before any work starts
        return super().pins() | ({} if self.path else {"revision": self._locate_model().name})

    def setup(self) -> None:
        self.verify_digest()
        backbone = self._get_backbone()
        self._embed = backbone.load_embedder(self._resolve_layers(backbone), len(self.columns()))
        self._margin_px = backbone.crops.margin_px

    def get_crops(self) -> Crops:
        region = CELL if {CELL, CYTOPLASM} & set(self.regions) else self.regions[0]
        return Crops(self.side_px, self.margin_px, region, self.planes).resolve_defaults([region])

    def get_pooled_regions(self) -> tuple[str, ...]:
        """Return the regions to pool over, without the cell if its cytoplasm is among them."""
        return tuple(r for r in self.regions if r != CELL or CYTOPLASM not in self.regions)

    def columns(self) -> list[Column]:
        backbone = self._get_backbone()
        return [
            Column(
                f"{backbone.crops.region}_deep{layer}_{pool}_{channel}",
                f"Layer {layer} of the network, channel {channel}, over the {pool}",
            )
            for layer in self._resolve_layers(backbone)
            for pool in ("crop", *backbone.pooled_regions)
            for channel in range(backbone.widths[layer - 1])
        ]

    def survey(self, samples: Sequence[Patch]) -> Survey:
        """Estimate the white level: fluorescence is usually far below full scale."""
        appearance = samples[0].appearance
        if appearance.brightfield:
            return {"white": 1.0}
        brightest = max(np.percentile(each.pixels, _BRIGHT_PERCENTILE) for each in samples)
        return {"white": float(brightest / appearance.full_scale) if brightest > 0 else 1.0}

    def halo_px(self, mpp: float | None, survey: Survey) -> int:
        margin_px = (
            self._get_backbone().crops.margin_px if self._margin_px is None else self._margin_px
        )
        return margin_px or 0

    def measure(self, patch: Patch, cells: Cells, survey: Survey) -> np.ndarray:
        assert self._embed is not None, "call setup() first"
        return self._embed(patch, cells, survey["white"])

    def _locate_model(self) -> Path:
        return self.path or hub.get_snapshot(self.model, self.revision)

    def _get_backbone(self) -> PretrainedBackbone | CnnBackbone:
        location = self._locate_model()
        return (
            CnnBackbone(location, self)
            if location.is_file()
            else PretrainedBackbone(location, self)
        )

    def _resolve_layers(self, backbone: PretrainedBackbone | CnnBackbone) -> list[int]:
        if max(self.layers, default=0) > len(backbone.widths):
            raise CellflowError(
                f"layers must be from 1 to {len(backbone.widths)}, got {max(self.layers)}"
            )
        return sorted(set(self.layers)) or backbone.default_layers
