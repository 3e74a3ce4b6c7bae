"""The `cellpose` segmenter."""

from pathlib import Path
from typing import Any

import numpy as np
from pydantic import Field, PrivateAttr

from cellflow.stages import CellflowError
from cellflow_deep.blocks import BlockSegmenter, import_optional


class Cellpose(BlockSegmenter):
    """Cellpose 4."""

    model: str
    """A file of weights, or the name of one of Cellpose's own models, such as cpsam."""
    diameter_px: float | None = Field(None, ge=4, le=256)
    """The typical object diameter in working pixels. By default, what the model was trained on."""
    flow_threshold: float = Field(0.4, ge=0, le=100)
    """The maximum flow error of an object; 0 keeps every object."""
    cellprob_threshold: float = Field(0.0, ge=-100, le=100)
    """Lower finds more and larger objects."""

    _network: Any = PrivateAttr(None)

    def list_files(self) -> list[Path]:
        models = import_optional("cellpose.models", "cellpose")
        if self.path and self.path.is_file():
            return [self.path]
        # For an unknown name, Cellpose would silently use its default model.
        if self.model not in models.MODEL_NAMES:
            names = ", ".join(models.MODEL_NAMES)
            raise CellflowError(f"the model '{self.model}' is neither a file nor one of {names}")
        return [Path(models.cache_model_path(self.model))]

    def setup(self) -> None:
        from cellflow_deep import devices

        self.verify_digest()
        models, device = import_optional("cellpose.models", "cellpose"), devices.select_device()
        options = {
            "pretrained_model": str(self.list_files()[0]),
            "use_bfloat16": devices.has_bfloat16(device),
        }
        try:
            with devices.limit_to_one_thread():
                network = models.CellposeModel(gpu=device.type == "cuda", device=device, **options)
        except Exception as error:  # Cellpose has no specific exception for invalid weights
            raise CellflowError(f"Cellpose cannot load {self.model}: {error}") from error
        self._network = network

    def get_input_channel_count(self) -> int:
        return 3

    def predict_labels(self, image: np.ndarray) -> np.ndarray:
        from cellflow_deep import devices

        if (padding := self.get_input_channel_count() - image.shape[2]) < 0:
            raise CellflowError(f"planes must name at most 3 channels, got {image.shape[2]}")
        with devices.limit_to_one_thread():
            return self._network.eval(
                np.pad(image, [(0, 0), (0, 0), (0, padding)]),
                channel_axis=2,
                normalize=False,
                diameter=self.diameter_px,
                flow_threshold=self.flow_threshold,
                cellprob_threshold=self.cellprob_threshold,
            )[0]
