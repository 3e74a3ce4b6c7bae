"""The files and the architecture of a pretrained model, in a directory or on Hugging Face.

Only JSON and safetensors files are downloaded. Nothing here imports PyTorch, so planning is fast.
"""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from cellflow.stages import CellflowError

_FILE_PATTERNS = ["config.json", "preprocessor_config.json", "model*.safetensors*"]
_TRANSFORMERS = "dinov2", "dinov2_with_registers", "dinov3_vit", "vit"
_CONVOLUTIONAL = "resnet", "convnext", "convnextv2"
_TIMM_DEPTHS = {
    "resnet18": [2, 2, 2, 2],
    "resnet34": [3, 4, 6, 3],
    "resnet50": [3, 4, 6, 3],
    "resnet101": [3, 4, 23, 3],
    "resnet152": [3, 8, 36, 3],
}
_IMAGENET = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
# Early and middle layers describe texture. Late ones describe the objects in photographs.
_TRANSFORMER_DEPTHS, _CONVOLUTIONAL_DEPTHS = (3 / 12, 5 / 12, 7 / 12), (2 / 4, 3 / 4)


@dataclass(frozen=True)
class Architecture:
    """`config` is in the format of transformers. `widths` has each layer's channel count."""

    config: dict[str, Any]
    widths: list[int]
    mean: list[float]
    deviation: list[float]
    from_timm: bool

    @classmethod
    def from_directory(cls, directory: Path) -> Self:
        try:
            return cls._from_json(
                _read_json(directory / "config.json"),
                _read_json(directory / "preprocessor_config.json"),
            )
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise CellflowError(f"the JSON in {directory} is damaged: {error!r}") from None

    @classmethod
    def _from_json(cls, config: dict[str, Any], preprocessing: dict[str, Any]) -> Self:
        mean, deviation = map(
            preprocessing.get, ["image_mean", "image_std"], _IMAGENET, strict=True
        )
        if from_timm := config.get("architecture") in _TIMM_DEPTHS:
            preprocessing = config.get("pretrained_cfg", {})
            mean, deviation = map(preprocessing.get, ["mean", "std"], _IMAGENET, strict=True)
            config = _build_resnet_config(config["architecture"])
        kind = config.get("architecture") or config.get("model_type")
        if kind in _TRANSFORMERS:
            widths = [config["hidden_size"]] * config["num_hidden_layers"]
        elif kind in _CONVOLUTIONAL:
            widths = config["hidden_sizes"]
        else:
            known = ", ".join([*_TRANSFORMERS, *_CONVOLUTIONAL])
            raise CellflowError(
                f"the model is a {kind}; it must be one of {known}, or timm's "
                f"{', '.join(_TIMM_DEPTHS)}"
            )
        if config.get("num_channels", 3) != 3:
            raise CellflowError(f"the model's num_channels must be 3, got {config['num_channels']}")
        return cls(config, widths, mean, deviation, from_timm)

    @property
    def patch_px(self) -> int | None:
        """The side of a transformer's tokens; None for a convolutional network."""
        return self.config["patch_size"] if self.config["model_type"] in _TRANSFORMERS else None

    def get_default_layers(self) -> list[int]:
        depths = _TRANSFORMER_DEPTHS if self.patch_px else _CONVOLUTIONAL_DEPTHS
        return sorted({max(1, round(depth * len(self.widths))) for depth in depths})

    def truncate_config(self, layer: int) -> dict[str, Any]:
        """Return the config of the network without the layers after `layer`."""
        config = {
            key: value
            for key, value in self.config.items()
            if key not in ("out_features", "out_indices", "stage_names", "auto_map")
        }
        if self.patch_px:
            return config | {"num_hidden_layers": layer}
        stages = {key: config[key][:layer] for key in ("depths", "hidden_sizes")}
        return config | stages | ({"num_stages": layer} if "num_stages" in config else {})


def _read_json(path: Path) -> dict[str, Any]:
    return json.loads(path.read_bytes()) if path.exists() else {}


def _build_resnet_config(architecture: str) -> dict[str, Any]:
    basic = architecture in ("resnet18", "resnet34")
    return {
        "model_type": "resnet",
        "layer_type": "basic" if basic else "bottleneck",
        "depths": _TIMM_DEPTHS[architecture],
        "hidden_sizes": [(64 if basic else 256) * 2**stage for stage in range(4)],
    }


def list_model_files(directory: Path) -> list[Path]:
    files = [path for pattern in _FILE_PATTERNS for path in sorted(directory.glob(pattern))]
    if directory / "config.json" not in files or not any(p.suffix == ".safetensors" for p in files):
        raise CellflowError(
            f"{directory} needs config.json and model.safetensors; weights in a pickle, such as "
            "pytorch_model.bin, are not loaded"
        )
    return files


def get_snapshot(name: str, revision: str) -> Path:
    """Return the cached directory, which is named after the commit; download it if missing."""
    from huggingface_hub import snapshot_download

    def download_snapshot(*, offline: bool) -> Path:
        options = {"revision": revision or None, "allow_patterns": _FILE_PATTERNS}
        return Path(snapshot_download(name, local_files_only=offline, **options))  # type: ignore[call-overload]

    try:
        list_model_files(cached := download_snapshot(offline=True))
        return cached
    except OSError, ValueError, CellflowError:
        pass
    try:
        return download_snapshot(offline=False)
    except Exception as error:
        raise CellflowError(
            f"'{name}' is not a directory, is not in the Hugging Face cache and could not be "
            f"downloaded ({str(error).strip().splitlines()[0]}); check the name, and on a cluster "
            "set HF_HOME to a directory that the nodes share"
        ) from error
