"""Configured stages and pipelines, their stored descriptions, and their fingerprints."""

import difflib
import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from pydantic import BaseModel, PositiveFloat, ValidationError

from cellflow.arrays.channels import get_channel_keys
from cellflow.arrays.crops import Crops
from cellflow.errors import CellflowError, attribute_errors
from cellflow.hooks import Kind
from cellflow.pipeline.training_calibration import TrainingCalibration
from cellflow.plugins import registry
from cellflow.stages import Aggregator, Extractor, Segmenter, Stage

# The stored key of each attribute of `Crops`.
_CROP_KEYS = {name: name for name in ("side_px", "margin_px", "region", "planes", "micrometres")}


def compute_fingerprint(*values: object) -> str:
    """Return a 16-digit hash of JSON values."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:16]


def describe_validation_error(
    error: ValidationError, subject: str, valid_keys: list[str]
) -> CellflowError:
    """Convert pydantic's first error about `subject` to a message that names the key and value."""
    detail = error.errors()[0]
    location = [str(item) for item in detail["loc"]]
    key = ".".join(location[:1] + [item for item in location[1:] if item in valid_keys])
    if detail["type"] == "extra_forbidden":
        hint = f"it has {', '.join(valid_keys) or 'none'}"
        if matches := difflib.get_close_matches(location[-1], valid_keys, 1):
            hint = f"did you mean '{matches[0]}'?"
        return CellflowError(f"{subject} has no setting '{'.'.join(location)}'; {hint}")
    if detail["type"] == "missing":
        return CellflowError(f"{subject} needs the setting '{key}'")
    assignment = f"{key} = {detail['input']!r:.200}: " if key else ""
    cause = detail["msg"].removeprefix("Value error, ")
    if detail["type"] == "float_parsing":
        cause = "write a number with no unit, and decimals with a point"
    return CellflowError(f"{subject}: {assignment}{cause}")


def validate_parameters(name: str, stage_class: Any, parameters: Mapping[str, Any]) -> Any:
    """Instantiate a stage, or raise a `CellflowError` that names the invalid parameter."""
    try:
        return stage_class.model_validate(parameters)
    except ValidationError as error:
        raise describe_validation_error(error, name, list(stage_class.model_fields)) from None


class _StageDescription(BaseModel, defer_build=True):
    name: str
    version: int
    parameters: dict[str, Any]


class _PipelineDescription(BaseModel, defer_build=True):
    """The schema of `Pipeline.describe`, which models and run.json store."""

    name: str
    working_mpp: PositiveFloat | None
    white_balance: bool = False
    segmenter: _StageDescription
    extractors: list[_StageDescription]
    aggregators: list[_StageDescription] = []
    default_density: bool = False


@dataclass(frozen=True)
class StageConfig[StageType: Stage]:
    """A stage instance, with the kind and name under which it is registered."""

    kind: Kind
    name: str
    stage: StageType

    @classmethod
    def restore(cls, kind: Kind, description: Mapping[str, Any]) -> StageConfig[Any]:
        """Rebuild a described stage, which must be able to give the described version's results.

        A parameter that was `added` after the description takes the value that gives its results.
        """
        entry = registry.find_stage(kind, description["name"])
        stage_class = entry.load()
        previous_parameters = stage_class.previous_versions.get(description["version"])
        if stage_class.version != description["version"] and previous_parameters is None:
            raise CellflowError(
                f"version {description['version']} of the {kind} '{entry.offer.name}' is needed, "
                f"and version {stage_class.version} is installed; install the matching package, "
                "or train the model again"
            )
        parameters = {
            **stage_class.added,
            **description["parameters"],
            **(previous_parameters or {}),
        }
        parameters = {k: v for k, v in parameters.items() if k not in stage_class.removed}
        stage = validate_parameters(entry.offer.name, stage_class, parameters)
        return cls(kind, entry.offer.name, stage)

    @property
    def version(self) -> int:
        """The stage's version, or the previous one whose results the parameters reproduce."""
        for version, parameters in self.stage.previous_versions.items():
            if all(getattr(self.stage, key) == value for key, value in parameters.items()):
                return version
        return self.stage.version

    def fetched(self) -> Self:
        """Run the stage's downloads, and return it with the parameters that `pins` gives."""
        try:
            self.stage.fetch()
            pins = self.stage.pins()
        except CellflowError as error:
            raise CellflowError(f"{self.name}: {error}") from error
        except Exception:
            with attribute_errors(f"fetching for {self.name}"):
                raise
        return replace(self, stage=self.stage.model_copy(update=pins)) if pins else self

    @property
    def uses_panel(self) -> bool:
        """Whether the stage measures "all" channels, which its parameter `panel` then lists."""
        channels = getattr(self.stage, "channels", ()) if hasattr(self.stage, "panel") else ()
        return "all" in map(str.lower, channels)

    def with_panel(self, *panels: tuple[str, ...]) -> Self:
        """Add the channels of images to the stage's `panel`, if it uses one."""
        if not self.uses_panel:
            return self
        keys = set(dict(self.stage)["panel"]).union(*map(get_channel_keys, panels))
        return replace(self, stage=self.stage.model_copy(update={"panel": tuple(sorted(keys))}))

    def get_result_parameters(self) -> dict[str, Any]:
        """Return the parameters that affect results.

        This omits the stage's `locations`, and each `added` parameter that has its old value.
        It includes the `removed` parameters, so that fingerprints outlast their removal.
        """
        stage = self.stage
        omitted = {key for key, value in stage.added.items() if getattr(stage, key) == value}
        if self.uses_panel:  # other images' channels only add null columns to an image's results
            omitted.add("panel")
        omitted.update(stage.locations, stage.previous_versions.get(self.version, ()))
        return stage.model_dump(mode="json", exclude=omitted) | dict(stage.removed)

    def describe(self) -> dict[str, Any]:
        parameters = self.stage.model_dump(mode="json")
        return {"name": self.name, "version": self.version, "parameters": parameters}

    def compute_fingerprint(self, upstream: str) -> str:
        """Hash all that determines the stage's results. A file counts by content, not by path."""
        description = self.describe() | {"parameters": self.get_result_parameters()}
        for key, value in self.stage:
            if isinstance(value, Path) and value.is_file():
                with value.open("rb") as file:
                    description["parameters"][key] = hashlib.file_digest(file, "sha256").hexdigest()
        return compute_fingerprint(upstream, self.kind, description)


@dataclass(frozen=True)
class Pipeline:
    """A segmenter, extractors and aggregators, with every parameter resolved.

    Attributes
    ----------
    working_mpp : float or None
        The resolution of the analysis, in µm per pixel. None uses each image's own.
    classifier : str or None
        The classifier that training fits by default.
    settings : mapping
        By stage name, the parameters that a preset, a file or an option set explicitly.
    crops : Crops or None
        The crops of a classifier that reads pixels.
    white_balance : bool
        Whether tinted or dim bright-field images are rescaled to a neutral white.
    default_density : bool
        Whether `density` runs whenever cells have classes, even if `aggregators` omits it.
    training : TrainingCalibration
        The range and scale of a model's training images. Neither stored nor fingerprinted.
    """

    name: str
    working_mpp: float | None
    segmenter: StageConfig[Segmenter]
    extractors: tuple[StageConfig[Extractor], ...]
    classifier: str | None = None
    settings: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    crops: Crops | None = None
    white_balance: bool = False
    aggregators: tuple[StageConfig[Aggregator], ...] = ()
    default_density: bool = False
    training: TrainingCalibration = field(default_factory=TrainingCalibration, compare=False)

    def __post_init__(self) -> None:
        segmenter = self.segmenter.stage
        bound = (replace(c, stage=c.stage.bind_segmenter(segmenter)) for c in self.extractors)
        object.__setattr__(self, "extractors", tuple(bound))

    @cached_property
    def stages(self) -> tuple[StageConfig[Any], ...]:
        """The stages that read pixels, segmenter first."""
        return (self.segmenter, *self.extractors)

    @property
    def all_stages(self) -> tuple[StageConfig[Any], ...]:
        return (*self.stages, *self.aggregators)

    def fetched(self) -> Self:
        """Run every stage's downloads, so that workers need no network."""
        extractors = tuple(config.fetched() for config in self.extractors)
        aggregators = tuple(config.fetched() for config in self.aggregators)
        segmenter = self.segmenter.fetched()
        return replace(self, segmenter=segmenter, extractors=extractors, aggregators=aggregators)

    @property
    def uses_panel(self) -> bool:
        return any(config.uses_panel for config in self.extractors)

    @property
    def has_empty_panel(self) -> bool:
        """Whether a stage measures "all" channels, and no image has named any yet."""
        return any(c.uses_panel and not dict(c.stage)["panel"] for c in self.extractors)

    def with_panel(self, *panels: tuple[str, ...]) -> Self:
        """Extend `channels=all` to the channel names of more images."""
        extractors = tuple(config.with_panel(*panels) for config in self.extractors)
        return replace(self, extractors=extractors)

    def with_crops(self, crops: Crops | None) -> Self:
        return replace(self, crops=crops and crops.resolve_defaults(self.segmenter.stage.regions()))

    def describe(self) -> dict[str, Any]:
        """Return the JSON description that models and run.json store."""
        description = {
            "name": self.name,
            "working_mpp": self.working_mpp,
            "segmenter": self.segmenter.describe(),
            "extractors": [config.describe() for config in self.extractors],
        }
        if self.white_balance:
            description["white_balance"] = True
        if self.aggregators:
            description["aggregators"] = [config.describe() for config in self.aggregators]
        if self.default_density:
            description["default_density"] = True
        if self.crops:
            description["crops"] = {key: getattr(self.crops, n) for n, key in _CROP_KEYS.items()}
        return description

    @classmethod
    def restore(cls, description: Mapping[str, Any]) -> Self:
        """Rebuild a pipeline from the result of `describe`."""
        validate_parameters("the stored pipeline", _PipelineDescription, description)
        crops, aggregators = description.get("crops"), description.get("aggregators", ())
        return cls(
            description["name"],
            description["working_mpp"],
            StageConfig.restore("segmenter", description["segmenter"]),
            tuple(StageConfig.restore("extractor", item) for item in description["extractors"]),
            white_balance=description.get("white_balance", False),
            aggregators=tuple(StageConfig.restore("aggregator", item) for item in aggregators),
            default_density=description.get("default_density", False),
            crops=crops
            and Crops(**{n: crops[key] for n, key in _CROP_KEYS.items() if key in crops}),
        )
