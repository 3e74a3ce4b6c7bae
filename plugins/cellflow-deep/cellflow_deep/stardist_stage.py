"""The `stardist` segmenter."""

import functools
import io
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import Field, PrivateAttr

from cellflow.stages import CellflowError, ImageError
from cellflow_deep.blocks import BlockSegmenter, import_optional


class StarDist(BlockSegmenter):
    """StarDist's two-dimensional models, on TensorFlow."""

    model: str
    """A model directory, or the name of a pretrained StarDist model, such as 2D_versatile_he."""
    prob_threshold: float | None = Field(None, gt=0, lt=1)
    """Lower finds more objects. By default the model's own."""
    nms_threshold: float | None = Field(None, ge=0, le=1)
    """How much two objects may overlap. By default the model's own."""

    _network: Any = PrivateAttr(None)

    def list_files(self) -> list[Path]:
        directory = self.path or self._download_model()
        weights = sorted([*directory.glob("*.h5"), *directory.glob("*.hdf5")])
        if not weights or not (directory / "config.json").is_file():
            raise CellflowError(f"{directory} needs StarDist's config.json and weights_best.h5")
        # StarDist would choose among several files by mtime, which copying changes.
        best = min(weights, key=lambda path: "best" not in path.name)
        return [best, directory / "config.json", *directory.glob("thresholds.json")]

    def fetch(self) -> None:
        for name in "stardist", "tensorflow":
            import_optional(name, "stardist")
        super().fetch()

    def setup(self) -> None:
        tensorflow = import_optional("tensorflow", "stardist")
        with suppress(RuntimeError):  # TensorFlow is already initialised by the caller
            tensorflow.config.threading.set_intra_op_parallelism_threads(1)
            tensorflow.config.threading.set_inter_op_parallelism_threads(1)
            for gpu in tensorflow.config.list_physical_devices("GPU"):
                tensorflow.config.experimental.set_memory_growth(gpu, True)
        self._network = _load_network(self.list_files()[0].absolute(), self.verify_digest())

    def get_input_channel_count(self) -> int:
        return int(self._network.config.n_channel_in)

    def predict_labels(self, image: np.ndarray) -> np.ndarray:
        if image.shape[2] != self.get_input_channel_count():
            raise ImageError(
                f"the model takes {self.get_input_channel_count()} channels, got {image.shape[2]}; "
                "set planes"
            )
        thresholds = {"prob_thresh": self.prob_threshold, "nms_thresh": self.nms_threshold}
        return self._network.predict_instances(image, axes="YXC", **thresholds)[0]

    def _download_model(self) -> Path:
        model_class = import_optional("stardist.models", "stardist").StarDist2D
        pretrained = import_optional("csbdeep.models.pretrained", "stardist")
        try:
            pretrained.get_model_details(model_class, self.model)
        except ValueError:
            raise CellflowError(
                f"'{self.model}' is neither a directory nor a pretrained StarDist model"
            ) from None
        with redirect_stdout(io.StringIO()):
            return Path(pretrained.get_model_folder(model_class, self.model))


@functools.lru_cache(2)
def _load_network(weights: Path, digest: str) -> Any:
    """Build a network, which is slow. `digest` is in the cache key, in case the files change."""
    model_class = import_optional("stardist.models", "stardist").StarDist2D
    with redirect_stdout(io.StringIO()):
        network = model_class(None, weights.parent.name, weights.parent.parent)
    network.load_weights(weights.name)
    return network
