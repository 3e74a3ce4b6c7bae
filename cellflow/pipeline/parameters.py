"""Parse parameters as users type them, and instantiate stages with them."""

import json
import typing
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Literal

from cellflow.errors import CellflowError
from cellflow.hooks import Kind
from cellflow.pipeline.config import StageConfig, validate_parameters
from cellflow.plugins import registry
from cellflow.stages import BASE_CLASSES, CELL, CYTOPLASM, NUCLEUS, Extractor

_LITERALS = {"true": True, "false": False, "none": None}

type Settings = Mapping[str, Any] | Iterable[str]
"""{"net.expand_um": 3}, or as typed on the command line: ["net.expand_um=3"]."""


def parse_settings(settings: Settings) -> dict[str, dict[str, Any]]:
    """Group settings by stage. A typed value is parsed as JSON if possible, and else is text."""
    pairs: Iterable[tuple[str, Any]]
    if isinstance(settings, Mapping):
        pairs = settings.items()
    else:
        pairs = map(_parse_assignment, [settings] if isinstance(settings, str) else settings)
    by_stage: dict[str, dict[str, Any]] = {}
    for key, value in pairs:
        stage, dot, parameter = key.strip().partition(".")
        if not dot:
            raise CellflowError(f"the setting '{key}' must name its stage, as in STAGE.{key}")
        by_stage.setdefault(stage.lower(), {})[parameter] = value
    return by_stage


def _parse_assignment(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not equals:
        raise CellflowError(f"the setting '{text}' must have the form STAGE.KEY=VALUE")
    try:
        return key, json.loads(value)
    except ValueError, RecursionError:
        return key, _LITERALS.get(value.strip().lower(), value.strip())


def list_measurable_regions(segmented_regions: Sequence[str]) -> list[str]:
    """Return the segmenter's regions, plus the cytoplasm if it can be derived from them."""
    regions = list(segmented_regions)
    if NUCLEUS in regions and CELL in regions and CYTOPLASM not in regions:
        regions.append(CYTOPLASM)
    return regions


def configure_extractor(
    name: str, parameters: Mapping[str, Any], segmented_regions: Sequence[str]
) -> StageConfig[Extractor]:
    """Configure an extractor. Its `regions` default to all that can be measured."""
    available = list_measurable_regions(segmented_regions)
    if not load_stage(registry.find_stage("extractor", name)).fixed_regions:
        parameters = {"regions": available, **parameters}
    if isinstance(requested := parameters.get("regions"), str | list):
        regions = split_items(requested) if isinstance(requested, str) else requested
        parameters = {**parameters, "regions": [_match_case(str(r), available) for r in regions]}
    config = configure_stage("extractor", name, parameters)
    for region in config.stage.regions:
        if region not in available:
            raise CellflowError(
                f"{name} needs the region '{region}', and the segmenter gives only "
                f"{', '.join(available)}; segmenter.expand_um adds cell and cytoplasm"
            )
    return config


def configure_stage(kind: Kind, name: str, parameters: Mapping[str, Any]) -> StageConfig[Any]:
    entry = registry.find_stage(kind, name)
    return StageConfig(kind, entry.offer.name, build_stage(name, load_stage(entry), parameters))


def load_stage(entry: registry.Entry) -> Any:
    """Import a registered class, and check that it subclasses the base class of its kind."""
    target, base = entry.load(), BASE_CLASSES.get(entry.offer.kind)
    if base and not (isinstance(target, type) and issubclass(target, base)):
        alternative = ", or a function under @per_cell" if base is Extractor else ""
        raise CellflowError(
            f"{entry} must be a subclass of cellflow.stages.{base.__name__}{alternative}"
        )
    return target


def build_stage(name: str, stage_class: Any, parameters: Mapping[str, Any]) -> Any:
    """Instantiate a stage. A list parameter also accepts one value, or the text "a,b"."""
    annotations = {key: field.annotation for key, field in stage_class.model_fields.items()}
    coerced = {key: _coerce_value(value, annotations.get(key)) for key, value in parameters.items()}
    return validate_parameters(name, stage_class, coerced)


def _coerce_value(value: Any, annotation: Any) -> Any:
    origin = typing.get_origin(annotation)
    if isinstance(annotation, typing.TypeAliasType):
        return _coerce_value(value, annotation.__value__)
    if origin is typing.Annotated:
        return _coerce_value(value, annotation.__origin__)
    if origin in (tuple, list) and not isinstance(value, list | tuple):
        return split_items(value) if isinstance(value, str) else [value]
    if origin is Literal and isinstance(value, str):
        return _match_case(value, typing.get_args(annotation))
    return value


def _match_case(text: str, choices: Sequence[Any]) -> Any:
    """Return the choice that differs from `text` only in letter case, or else `text`."""
    matches = (choice for choice in choices if str(choice).lower() == text.strip().lower())
    return text if text in choices else next(matches, text)


def split_items(text: str) -> list[str]:
    return [item.strip() for item in text.split(",") if item.strip()]
