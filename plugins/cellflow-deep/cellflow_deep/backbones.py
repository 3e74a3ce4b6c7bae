"""The two kinds of network behind the `deep` extractor: a pretrained one, and a fitted `cnn`."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

import cellflow
from cellflow.stages import CellflowError, Cells, Crops, Patch
from cellflow_deep.hub import Architecture

if TYPE_CHECKING:
    from cellflow_deep.extractor import Deep

type Embed = Callable[[Patch, Cells, float], np.ndarray]
"""Maps a patch, its cells and the white level (a fraction of full scale) to one row per cell."""


class PretrainedBackbone:
    def __init__(self, directory: Path, stage: Deep) -> None:
        self.directory, self.stage, self.architecture = (
            directory,
            stage,
            Architecture.from_directory(directory),
        )
        self.widths, self.default_layers = (
            self.architecture.widths,
            self.architecture.get_default_layers(),
        )
        self.crops, self.pooled_regions = stage.get_crops(), stage.get_pooled_regions()
        if stage.side_px % (self.architecture.patch_px or 1):
            raise CellflowError(
                f"side_px must be a multiple of {self.architecture.patch_px}, got {stage.side_px}"
            )

    def load_embedder(self, layers: Sequence[int], column_count: int) -> Embed:
        import torch

        from cellflow_deep import devices, pretrained

        device = devices.select_device()
        use_bfloat16 = self.stage.bfloat16 and devices.has_bfloat16(device)
        with devices.limit_to_one_thread():
            network = pretrained.load_network(self.directory, self.architecture, max(layers))
            network.to(device, torch.bfloat16 if use_bfloat16 else torch.float32)
        pooled = pretrained.PooledLayers(network, self.architecture, layers, self.stage.turns)

        def embed_cells(patch: Patch, cells: Cells, white: float) -> np.ndarray:
            boxes = self.crops.get_boxes(cells)

            def load_inputs(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
                masks = (cells.region(name).take(rows) for name in self.pooled_regions)
                coverage = np.stack([self.crops.crop_masks(each, boxes[rows]) for each in masks], 1)
                return (self.crops.crop_pixels(patch, boxes[rows]) / white).clip(0, 1), coverage

            return devices.predict_in_fixed_batches(
                pooled, load_inputs, (len(cells), column_count), device
            )

        return embed_cells


class CnnBackbone:
    """A fitted `cnn`. It uses its training crops, and ignores the extractor's crop parameters."""

    pooled_regions: tuple[str, ...] = ()

    def __init__(self, path: Path, stage: Deep) -> None:
        self.cnn, crops = cellflow.load_classifier(path)
        if crops is None or not hasattr(self.cnn, "compute_activations"):
            raise CellflowError(f"{path} was not trained with --classifier cnn")
        self.crops: Crops = crops
        self.turns, self.widths = stage.turns, self.cnn.get_layer_widths()
        self.default_layers = [len(self.widths) - 1, len(self.widths)]

    def load_embedder(self, layers: Sequence[int], column_count: int) -> Embed:
        def embed_cells(patch: Patch, cells: Cells, white: float) -> np.ndarray:
            crops = (self.crops.cut(patch, cells.take(np.array([i]))) for i in range(len(cells)))
            rows = [self.cnn.compute_activations(crop, layers, turns=self.turns) for crop in crops]
            return np.reshape(rows, (len(cells), column_count))

        return embed_cells
