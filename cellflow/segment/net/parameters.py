"""The parameters of the `net` segmenter, and the interface of its per-signal strategies."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

from pydantic import Field, model_validator

from cellflow.segment.membrane import MembraneSegmenter
from cellflow.segment.net.network import Network, get_shipped_path, load_network
from cellflow.stages import Cells, Patch, Survey


class NetParameters(MembraneSegmenter):
    """The fields of `Net`, which its strategies read."""

    added: ClassVar[Mapping[str, Any]] = {
        **MembraneSegmenter.added,
        "precision": "float32",
        "size": "v1",
    }

    signal: Literal["stain", "fluorescence", "pap"] = "stain"
    """Sections stained with haematoxylin, bright nuclei on a dark field, or Pap smears."""
    size: Literal["small", "medium", "large", "v1"] = "medium"
    """The network for a stain. Larger is more accurate and slower; "v1" is that of 0.3.0."""
    channel: str = "nuclear"
    """A channel's name or index from 0, or "grey". "nuclear" is all colours, or the DNA stain."""
    diameter_um: float | None = Field(None, ge=1, le=200)
    """The typical nuclear diameter, which overrides the automatic scale. Needs a pixel size."""
    diameter_px: float | None = Field(None, ge=4, le=400)
    """The same in working pixels. With both set, it applies to images without a pixel size."""
    min_score: float | None = Field(None, gt=0, lt=1)
    """The detection threshold, which overrides the network's default. Lower finds more nuclei."""
    look: Literal["auto", "quick", "close"] = "auto"
    """For a stain, "quick" runs at 0.5 µm/px, "close" at 0.375, and "auto" at the size's own."""
    framing: Literal["auto", "crop", "field"] = "auto"
    """For Pap smears: a crop contains one cell, and a field any number."""
    precision: Literal["int8", "float32"] = "int8"
    """The precision of the shipped weights. "float32" is unquantized and much slower."""
    weights: Path | None = None
    """A file from `cellflow-net tune`, which replaces the shipped weights."""
    weights_sha256: str | None = None
    """The digest of `weights`, set automatically so that a model rejects a modified file."""

    @model_validator(mode="before")
    @classmethod
    def _pin_weights(cls, values: Any) -> Any:
        if not (isinstance(values, dict) and isinstance(values.get("weights"), str | Path)):
            return values
        path = Path(values["weights"]).expanduser().absolute()
        if not path.is_file():
            raise ValueError(f"the weights file {path} does not exist")
        digest = hashlib.sha256(path.read_bytes()).hexdigest()
        if values.get("weights_sha256") not in (None, digest):
            raise ValueError(f"{path} has changed since the model was trained; train it again")
        return values | {"weights": path, "weights_sha256": digest}


@dataclass(frozen=True)
class SignalStrategy(ABC):
    """The behaviour of `net` for one value of `signal`."""

    params: NetParameters

    @property
    def shipped_name(self) -> str:
        """The name of the shipped weights that the parameters select."""
        return self.params.signal

    @property
    def weights_path(self) -> Path:
        return self.params.weights or get_shipped_path(self.shipped_name, self.params.precision)

    @property
    def network(self) -> Network:
        return load_network(self.weights_path, self.params.weights_sha256)

    def validate_parameters(self) -> None:  # noqa: B027
        """Raise `ValueError` for a parameter that does not apply to this signal."""

    @abstractmethod
    def get_regions(self) -> tuple[str, ...]:
        """See `Segmenter.regions`."""

    @abstractmethod
    def survey_image(self, samples: Sequence[Patch]) -> Survey:
        """See `PixelStage.survey`."""

    @abstractmethod
    def compute_halo_px(self, mpp: float | None, survey: Survey) -> int:
        """See `PixelStage.halo_px`."""

    @abstractmethod
    def segment_patch(self, patch: Patch, survey: Survey) -> Cells:
        """See `Segmenter.segment`."""
