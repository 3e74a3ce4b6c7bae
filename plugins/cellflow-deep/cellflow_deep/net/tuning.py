"""Fine-tune or quantize the weights of `net` on a directory of outlined images."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

import cellflow
from cellflow.stages import CellflowError, make_segmenter
from cellflow_deep.net import pap_sampler, targets, weights
from cellflow_deep.net.nucleus_sampler import NucleusSampler, create_example
from cellflow_deep.net.optimization import BATCH_SIZE, Sample, fit_network
from cellflow_deep.net.quantization import build_int8_model
from cellflow_deep.net.unet import UNet

_LEARNING_RATE = 1e-3
_CALIBRATION_SAMPLE_COUNT = 400


@dataclass(frozen=True)
class TuningJob:
    """The options that `cellflow-net tune` and `quantise` share."""

    directory: Path
    signal: str
    out: Path
    size: str = "medium"
    mpp: float | None = None
    channel: str = "nuclear"
    start: Path | None = None
    log: Callable[[str], None] = print

    @cached_property
    def strategy(self) -> Any:
        """The `net` segmenter's implementation for `signal`, which defines the preprocessing."""
        if self.start and not self.start.is_file():
            raise CellflowError(f"--start {self.start} is not a file")
        parameters = {"channel": self.channel, "precision": "float32", "weights": self.start}
        size = self.size if self.signal == "stain" else "medium"
        segmenter: Any = make_segmenter("net", signal=self.signal, size=size, **parameters)
        return segmenter.strategy

    def tune_weights(self, steps: int) -> None:
        """Train for `steps` batches, and write float32 weights to `out`."""
        network, config = self._load_network()
        sampler = self._create_sampler(steps * BATCH_SIZE, config)
        loss = pap_sampler.compute_loss if self.signal == "pap" else targets.compute_loss
        fit_network(network, sampler, loss, steps=steps, learning_rate=_LEARNING_RATE, log=self.log)
        model = weights.build_float_model(network)
        weights.save_model(model, self.out, signal=self.signal, config=config)

    def quantize_weights(self) -> None:
        """Write 8-bit weights to `out`, calibrated on training samples from the images."""
        network, config = self._load_network()
        sampler = self._create_sampler(_CALIBRATION_SAMPLE_COUNT, config)
        samples = np.stack([sampler()[0] for _ in range(_CALIBRATION_SAMPLE_COUNT)])
        inputs = torch.from_numpy(samples).permute(0, 3, 1, 2)
        model = build_int8_model(network, inputs, rgb_input=self.signal == "stain")
        weights.save_model(model, self.out, signal=self.signal, config=config)

    def _load_network(self) -> tuple[UNet, dict[str, Any]]:
        path, signal = self.strategy.weights_path, self.strategy.network.signal
        if signal != self.signal:
            raise CellflowError(f"{path} is for --signal {signal}, not {self.signal}")
        network, config = weights.load_network(path)
        config.pop("projection", None)  # it is valid only for the shipped features
        return network, config

    def _create_sampler(self, sample_count: int, config: dict[str, Any]) -> Callable[[], Sample]:
        torch.manual_seed(0)
        rng, strategy = np.random.default_rng(0), self.strategy
        images = list(cellflow.read_labelled_images(self.directory, mpp=self.mpp))
        if not any(image.nuclei.any() for image in images):
            raise CellflowError(f"the outlines in {self.directory} are all empty")
        self.log(f"{len(images)} images, {sum(int(image.nuclei.max()) for image in images)} nuclei")
        if self.signal == "pap":
            crops = pap_sampler.extract_crops(images)
            return pap_sampler.PapSampler(strategy, crops, rng, sample_count)
        examples = [create_example(image.patch, image.nuclei, strategy) for image in images]
        zoom = None
        if self.signal == "stain":
            working_mpp = config.get("working_mpp")
            zoom = strategy.training_mpp / working_mpp if working_mpp else strategy.close_zoom
        return NucleusSampler(strategy, [examples], [1], rng, zoom)
