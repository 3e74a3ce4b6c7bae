"""Apply overrides to a pipeline document, and configure its stages."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError
from pydantic_core import to_jsonable_python

from cellflow.errors import CellflowError
from cellflow.hooks import Kind
from cellflow.pipeline.config import Pipeline, describe_validation_error
from cellflow.pipeline.documents import PipelineDocument, read_pipeline
from cellflow.pipeline.parameters import (
    Settings,
    configure_extractor,
    configure_stage,
    load_stage,
    parse_settings,
    split_items,
)
from cellflow.plugins import registry

type PipelineSource = str | Path | Pipeline | PipelineDocument
type StageNames = str | Sequence[str]
type PinnedDefaults = dict[str, dict[str, Any]]
"""By stage name, the default of each parameter when a run directory first used the stage."""


def normalize_stage_names(names: Any) -> Any:
    """Convert "A,B" or a list of names to a list of distinct lower-case names."""
    if not isinstance(names, str | list | tuple):
        return names
    items = split_items(names) if isinstance(names, str) else names
    return list(dict.fromkeys(str(name).strip().lower() for name in items))


class _TopLevelKeys(BaseModel):
    """The schema of a pipeline document, without its tables."""

    model_config = ConfigDict(
        extra="forbid", allow_inf_nan=False, str_strip_whitespace=True, defer_build=True
    )

    working_mpp: float | None = Field(None, ge=0.001, le=1000)
    white_balance: bool = False
    segmenter: str
    features: Annotated[list[str], BeforeValidator(normalize_stage_names)] = []
    classifier: str | None = None
    aggregators: Annotated[list[str], BeforeValidator(normalize_stage_names)] = []
    default_density: bool = True


def choose_pipeline(
    source: PipelineSource,
    *,
    segmenter: str | None = None,
    features: StageNames | None = None,
    aggregators: StageNames | None = None,
    settings: Settings = (),
    classifiers: Sequence[str] = (),
    pinned_defaults: PinnedDefaults | None = None,
) -> Pipeline:
    """Resolve a pipeline, with overrides.

    Parameters
    ----------
    source : str, Path, Pipeline or PipelineDocument
        A preset's or plugin pipeline's name, a TOML file, or a pipeline to start from.
    segmenter, features, aggregators, settings
        The overrides --segmenter, --features, --aggregators and --set.
    classifiers : sequence of str
        The classifiers about to be trained, which `settings` may also address.
    pinned_defaults : dict, optional
        Defaults that take precedence over the stages' own. Missing ones are added to it.
    """
    name, content = _load_document(source)
    overrides = parse_settings(settings)
    if segmenter is not None:
        content["segmenter"] = segmenter
    for key, names in ("features", features), ("aggregators", aggregators):
        if names is not None:
            content[key] = names if isinstance(names, str) else list(names)
    content |= overrides.pop("pipeline", {})
    other_keys = [key for key in content if key not in _TopLevelKeys.model_fields]
    tables = {key: content.pop(key) for key in other_keys if isinstance(content[key], dict)}
    try:
        keys = _TopLevelKeys.model_validate(content)
    except ValidationError as error:
        valid_keys = ["base", *_TopLevelKeys.model_fields]
        raise describe_validation_error(error, f"the pipeline {name}", valid_keys) from None

    segmenter = keys.segmenter.lower()
    stage_names = [segmenter, *keys.features, *(classifiers or filter(None, [keys.classifier]))]
    stage_names += keys.aggregators
    installed = {entry.offer.name for entry in registry.list_entries()}
    if unknown := sorted(tables.keys() - installed - set(stage_names)):
        raise CellflowError(f"the pipeline {name} has a table [{unknown[0]}], which is no stage")
    if "segmenter" in overrides:
        overrides.setdefault(segmenter, {}).update(overrides.pop("segmenter"))
    for stage_name, values in overrides.items():
        _check_stage_is_used(stage_name, stage_names)
        tables[stage_name] = tables.get(stage_name, {}) | values

    def get_parameters(kind: Kind, stage_name: str) -> dict[str, Any]:
        defaults = (
            {} if pinned_defaults is None else pin_defaults(kind, stage_name, pinned_defaults)
        )
        return defaults | tables.get(stage_name, {})

    first = configure_stage("segmenter", segmenter, get_parameters("segmenter", segmenter))
    extractors = tuple(
        configure_extractor(feature, get_parameters("extractor", feature), first.stage.regions())
        for feature in keys.features
    )
    return Pipeline(
        name,
        keys.working_mpp,
        first,
        extractors,
        keys.classifier,
        tables,
        white_balance=keys.white_balance,
        aggregators=tuple(
            configure_stage("aggregator", item, get_parameters("aggregator", item))
            for item in keys.aggregators
        ),
        default_density=keys.default_density,
    )


def _check_stage_is_used(name: str, stage_names: Sequence[str]) -> None:
    if name in stage_names:
        return
    if registry.find_entries("segmenter", name):
        raise CellflowError(
            f"cannot set a parameter of '{name}', because the segmenter is '{stage_names[0]}'; "
            f"add --segmenter {name}"
        )
    hint = f"; add --aggregators {name}" if registry.find_entries("aggregator", name) else ""
    raise CellflowError(
        f"cannot set a parameter of '{name}': the stages are {', '.join(stage_names)}{hint}"
    )


def pin_defaults(kind: Kind, name: str, pinned_defaults: PinnedDefaults) -> dict[str, Any]:
    """Pin a stage's defaults, and return the pinned values that differ from the installed ones.

    A parameter that was `added` since the stage was first pinned takes its old value.
    """
    stage_class = load_stage(registry.find_stage(kind, name))
    # Paths and locations belong to one installation, and `regions` follows the segmenter.
    skipped = {"regions", *stage_class.locations}
    installed = {
        key: to_jsonable_python(field.default)
        for key, field in stage_class.model_fields.items()
        if not (key in skipped or field.is_required() or field.default_factory)
        and not isinstance(field.default, Path)
    }
    old_values = to_jsonable_python(stage_class.added) if name in pinned_defaults else {}
    pinned = pinned_defaults[name] = installed | old_values | pinned_defaults.get(name, {})
    return {key: pinned[key] for key in installed if pinned[key] != installed[key]}


def convert_to_document(pipeline: Pipeline) -> PipelineDocument:
    """Return a JSON-compatible document that resolves to `pipeline` from any working directory."""
    tables = {name: dict(table) for name, table in pipeline.settings.items()}
    for config in pipeline.all_stages:
        values = config.describe()["parameters"]
        values |= {key: str(v.absolute()) for key, v in config.stage if isinstance(v, Path)}
        tables[config.name] = {key: values[key] for key in tables.get(config.name, ())}
    content = _get_top_level_keys(pipeline) | {"classifier": pipeline.classifier} | tables
    return PipelineDocument(pipeline.name, to_jsonable_python(content))


def _load_document(source: PipelineSource) -> PipelineDocument:
    if isinstance(source, PipelineDocument):
        return PipelineDocument(source.name, dict(source.content))
    if isinstance(source, Pipeline):
        tables = {config.name: config.describe()["parameters"] for config in source.all_stages}
        return PipelineDocument(source.name, _get_top_level_keys(source) | tables)
    return read_pipeline(source)


def _get_top_level_keys(pipeline: Pipeline) -> dict[str, Any]:
    return {
        "working_mpp": pipeline.working_mpp,
        "white_balance": pipeline.white_balance,
        "segmenter": pipeline.segmenter.name,
        "features": [config.name for config in pipeline.extractors],
        "aggregators": [config.name for config in pipeline.aggregators],
        "default_density": pipeline.default_density,
    }
