"""Load a pretrained network, and average its layers within a cell's regions."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import load_file
from torch.nn import functional

from cellflow.stages import CellflowError
from cellflow_deep.devices import apply_dihedral
from cellflow_deep.hub import Architecture

# timm needs torchvision. Its plain ResNets equal those of transformers up to parameter names.
_TIMM_NAMES = {
    r"^conv1": "embedder.embedder.convolution",
    r"^bn1": "embedder.embedder.normalization",
    r"^layer(\d)": lambda match: f"encoder.stages.{int(match[1]) - 1}.layers",
    r"\.conv(\d)": lambda match: f".layer.{int(match[1]) - 1}.convolution",
    r"\.bn(\d)": lambda match: f".layer.{int(match[1]) - 1}.normalization",
    r"downsample\.0": "shortcut.convolution",
    r"downsample\.1": "shortcut.normalization",
}


def load_network(directory: Path, architecture: Architecture, last_layer: int) -> torch.nn.Module:
    """Load layers up to `last_layer`. Only built-in classes and safetensors are used."""
    config: Any = transformers.AutoConfig.for_model(**architecture.truncate_config(last_layer))
    if architecture.from_timm:
        network = transformers.ResNetModel(config)
        weights = {
            _convert_timm_key(k): v for k, v in load_file(directory / "model.safetensors").items()
        }
        missing = network.load_state_dict(weights, strict=False).missing_keys
    else:
        with _silence_transformers():
            network, report = transformers.AutoModel.from_pretrained(
                directory,
                config=config,
                trust_remote_code=False,
                use_safetensors=True,
                local_files_only=True,
                output_loading_info=True,
                # The head's width changes with the truncation, and the head is not used.
                ignore_mismatched_sizes=True,
                dtype=torch.float32,
            )
        missing = [*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])]
    if required_missing := sorted(
        key for key in missing if not key.startswith(("pooler.", "layernorm."))
    ):
        raise CellflowError(
            f"the weights in {directory} do not fit its config.json: {required_missing[0]}"
        )
    return network.eval()


def _convert_timm_key(key: str) -> str:
    for pattern, replacement in _TIMM_NAMES.items():
        key = re.sub(pattern, replacement, key)  # type: ignore[call-overload]
    return key


@contextmanager
def _silence_transformers() -> Iterator[None]:
    """Suppress each worker's progress bar, and its warning about the truncated layers."""
    logging = transformers.logging
    verbosity, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if bars:
            logging.enable_progress_bar()


class PooledLayers:
    """Maps images (n, y, x, 3) and masks (n, region, y, x) to one row per cell.

    For each layer, the row has a summary of the whole image and then the mean within each mask.
    """

    def __init__(
        self,
        network: torch.nn.Module,
        architecture: Architecture,
        layers: Sequence[int],
        turns: int,
    ) -> None:
        self.network, self.architecture, self.layers, self.turns = (
            network,
            architecture,
            layers,
            turns,
        )
        self.dtype = next(network.parameters()).dtype
        is_vit = architecture.config["model_type"] == "vit"
        self.options = {"interpolate_pos_encoding": True} if is_vit else {}

    def __call__(self, images: torch.Tensor, masks: torch.Tensor) -> torch.Tensor:
        mean, deviation = map(
            images.new_tensor, (self.architecture.mean, self.architecture.deviation)
        )
        images = ((images - mean) / deviation).permute(0, 3, 1, 2).to(self.dtype)
        images, masks = (
            torch.cat([apply_dihedral(each, turn) for turn in range(self.turns)])
            for each in (images, masks)
        )
        states = self.network(images, output_hidden_states=True, **self.options).hidden_states
        rows = torch.cat(
            [self._pool_layer(states[layer].float(), masks) for layer in self.layers], 1
        )
        return rows.unflatten(0, (self.turns, -1)).mean(0)

    def _pool_layer(self, state: torch.Tensor, masks: torch.Tensor) -> torch.Tensor:
        if self.architecture.patch_px:
            side = masks.shape[-1] // self.architecture.patch_px
            state = functional.layer_norm(state, state.shape[-1:])
            summary, tokens = state[:, :1], state[:, -(side**2) :]
        else:
            side, tokens = state.shape[-1], state.flatten(2).transpose(1, 2)
            summary = tokens.mean(1, keepdim=True)
        weights = functional.adaptive_avg_pool2d(masks, side).flatten(2)
        means = weights @ tokens / weights.sum(2, keepdim=True)  # NaN for a mask that is empty
        return torch.cat([summary, means], 1).flatten(1)
