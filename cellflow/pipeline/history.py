"""The pipelines of a run directory: the current one, and the one that each command selected."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

from pydantic_core import to_jsonable_python

from cellflow.errors import CellflowError
from cellflow.hooks import Kind
from cellflow.pipeline.config import Pipeline, compute_fingerprint
from cellflow.pipeline.documents import (
    PinnedPresets,
    PipelineDocument,
    find_named_pipeline,
    read_pipeline,
)
from cellflow.pipeline.model import Model, resolve_model_path
from cellflow.pipeline.parameters import (
    Settings,
    configure_stage,
    list_measurable_regions,
    load_stage,
    parse_settings,
)
from cellflow.pipeline.resolved import ResolvedPipeline
from cellflow.pipeline.selection import (
    PinnedDefaults,
    StageNames,
    choose_pipeline,
    convert_to_document,
    normalize_stage_names,
)
from cellflow.plugins import registry

type ModelLoader = Callable[[str], Model]


@dataclass(frozen=True)
class PipelineOptions:
    """The options of a command that select its pipeline. None means that one was left out."""

    pipeline: str | Path | Pipeline | None = None
    model: str | Path | Model | None = None
    segmenter: str | None = None
    features: StageNames | None = None
    settings: Settings = ()
    aggregators: StageNames | None = None

    @property
    def overrides(self) -> dict[str, Any]:
        stages = {"segmenter": self.segmenter, "features": self.features}
        return stages | {"aggregators": self.aggregators, "settings": self.settings}

    @property
    def is_empty(self) -> bool:
        named = self.pipeline, self.model, self.segmenter, self.features, self.aggregators
        return not self.settings and all(value is None for value in named)


class StoredPipeline(NamedTuple):
    """A pipeline document with its overrides applied, and the digest of its model."""

    name: str
    content: dict[str, Any]
    model_digest: str | None

    def load_document(self) -> PipelineDocument:
        """Return the document without the parameters that its stages have since `removed`."""
        content = dict(self.content)
        for kind, name in _list_stages(content):
            removed = load_stage(registry.find_stage(kind, name)).removed
            content[name] = {k: v for k, v in content[name].items() if k not in removed}
        return PipelineDocument(self.name, content)


@dataclass
class PipelineHistory:
    """Resolves each command's pipeline by the rules in docs/running.md.

    Attributes
    ----------
    pipelines : dict
        Every pipeline that the directory has used, by a key that the other attributes refer to.
    commands : dict
        The pipeline that each set of options selected, by the fingerprint of the options.
    imported : str
        The pipeline of a directory from before commands were recorded, or "".
    presets, defaults
        The named pipelines and the stages' defaults, as they were when first used.
    """

    pipelines: dict[str, StoredPipeline] = field(default_factory=dict)
    current: str = ""
    commands: dict[str, str] = field(default_factory=dict)
    imported: str = ""
    presets: PinnedPresets = field(default_factory=dict)
    defaults: PinnedDefaults = field(default_factory=dict)

    def to_dict(self) -> dict[str, Any]:
        return {
            "pipelines": {
                key: {"name": item.name, "document": item.content, "model": item.model_digest}
                for key, item in self.pipelines.items()
            },
            "current": self.current,
            "commands": self.commands,
            "imported": self.imported,
            "presets": self.presets,
            "defaults": self.defaults,
        }

    @classmethod
    def from_dict(cls, values: Mapping[str, Any]) -> Self:
        pipelines = {
            key: StoredPipeline(item["name"], item["document"], item["model"])
            for key, item in values["pipelines"].items()
        }
        keys = "current", "commands", "imported", "presets", "defaults"
        return cls(pipelines, *(values[key] for key in keys))

    @classmethod
    def from_description(cls, description: Mapping[str, Any], model_digest: str | None) -> Self:
        """Migrate a directory that has only the pipeline description in its run.json."""
        history, name = cls(), description["name"]
        preset = read_pipeline(name).content if find_named_pipeline(name) else {}
        # The preset's tables apply to stages that a later command selects.
        content: dict[str, Any] = {
            key: value for key, value in preset.items() if isinstance(value, dict)
        }
        aggregators = description.get("aggregators", [])
        stages = [description["segmenter"], *description["extractors"], *aggregators]
        content |= {stage["name"]: dict(stage["parameters"]) for stage in stages}
        content |= {"working_mpp": description["working_mpp"], "segmenter": stages[0]["name"]}
        content["features"] = [stage["name"] for stage in description["extractors"]]
        content["aggregators"] = [stage["name"] for stage in aggregators]
        content["default_density"] = description.get("default_density", False)
        history.defaults = {stage["name"]: {} for stage in stages}
        # A missing plugin is reported if the pipeline is used.
        with suppress(CellflowError):
            history._move_defaults_out(content, has_model=model_digest is not None)
        history.current = history.imported = history._add(name, content, model_digest)
        return history

    def _move_defaults_out(self, content: dict[str, Any], *, has_model: bool) -> None:
        """Remove the values in a full description that later overrides must be able to change."""
        regions = None
        for kind, stage_name in _list_stages(content):
            stage_class = load_stage(registry.find_stage(kind, stage_name))
            table = content[stage_name]
            content[stage_name] = table = {
                key: value for key, value in table.items() if key in stage_class.model_fields
            }
            if kind == "segmenter":
                segmenter = configure_stage(kind, stage_name, {**stage_class.added, **table}).stage
                regions = list_measurable_regions(segmenter.regions())
            elif table.get("regions") == regions and not (has_model or stage_class.fixed_regions):
                del table["regions"]
            for key, old_value in to_jsonable_python(stage_class.added).items():
                self.defaults[stage_name][key] = table.get(key, old_value)
                if not has_model:
                    table.pop(key, None)

    def _add(self, name: str, content: dict[str, Any], model_digest: str | None) -> str:
        key = compute_fingerprint(name, content, model_digest)
        self.pipelines[key] = StoredPipeline(name, content, model_digest)
        return key

    def reset(self) -> None:
        """Forget the current pipeline and the pinned defaults. Other commands keep theirs."""
        self.current, self.imported, self.presets, self.defaults = "", "", {}, {}

    def resolve(
        self, options: PipelineOptions, load_model: ModelLoader, get_default: Callable[[], str]
    ) -> tuple[ResolvedPipeline, str]:
        """Resolve a command's pipeline, and make it the current one.

        `load_model` loads a stored model by its digest. `get_default` names the pipeline of a new
        directory. Also returns the command's fingerprint.
        """
        if options.is_empty and self.current:
            return self._load(self.current, load_model), self.current
        source: Any = options.pipeline
        if isinstance(source, str | Path):
            source = read_pipeline(source, self.presets)
        model = options.model
        model = Model.load(model) if isinstance(model, str | Path) else model
        if model and model.card.pipeline and source is not None:
            raise CellflowError("the model carries its own pipeline; leave out --pipeline")
        command = _compute_command_fingerprint(options, source, model)
        if self.current and (key := self.commands.get(command)):
            pipeline = self._load(key, load_model)
        elif imported := self._match_imported(options, source, model, load_model):
            pipeline, key = imported, self.imported
        else:
            if source is None and model is None and self.current:
                stored = self.pipelines[self.current]
                source = stored.load_document()
                model = load_model(stored.model_digest) if stored.model_digest else None
            elif source is None and model is None:
                source = read_pipeline(get_default(), self.presets)
            pipeline = self._choose(source, model, **options.overrides)
            digest = pipeline.model.digest if pipeline.model else None
            key = self._add(*convert_to_document(pipeline.pipeline), digest)
        self.current = key
        if options.is_empty:
            return pipeline, key
        self.commands[command] = key
        return pipeline, command

    def _choose(self, source: Any, model: Model | None, **overrides: Any) -> ResolvedPipeline:
        return ResolvedPipeline.choose(source, model, pinned_defaults=self.defaults, **overrides)

    def _load(self, key: str, load_model: ModelLoader, **overrides: Any) -> ResolvedPipeline:
        stored = self.pipelines[key]
        try:
            model = load_model(stored.model_digest) if stored.model_digest else None
            return self._choose(stored.load_document(), model, **overrides)
        except CellflowError as error:
            raise CellflowError(
                f"cannot use the run directory's stored pipeline '{stored.name}': {error}. "
                "--reset-config replaces it with the command's"
            ) from error

    def _match_imported(
        self, options: PipelineOptions, source: Any, model: Model | None, load_model: ModelLoader
    ) -> ResolvedPipeline | None:
        """Return the imported pipeline if this command could be the one that selected it."""
        if not self.imported:
            return None
        stored = self.pipelines[self.imported]
        if source is not None and str(options.pipeline).lower() != stored.name:
            return None
        names_base = source is not None or model is not None
        if names_base and (model.digest if model else None) != stored.model_digest:
            return None
        with suppress(CellflowError):
            pipeline = self._load(self.imported, load_model)
            if self._load(self.imported, load_model, **options.overrides).id == pipeline.id:
                return pipeline
        return None

    def list_changed_defaults(self) -> list[str]:
        """Describe the installed defaults that the current pipeline does not use, as KEY=VALUE."""
        stored = self.pipelines[self.current]
        changes: dict[str, Any] = {}
        preset = stored.content if self.current == self.imported else self.presets.get(stored.name)
        with suppress(CellflowError):
            pairs = [(stored.load_document(),) * 2]
            if preset and not stored.model_digest and find_named_pipeline(stored.name):
                pairs.append((PipelineDocument(stored.name, preset), read_pipeline(stored.name)))
            for old_document, new_document in pairs:
                old = dict(_flatten(choose_pipeline(old_document, pinned_defaults=self.defaults)))
                new = dict(_flatten(choose_pipeline(new_document)))
                changes |= {key: new[key] for key in old.keys() & new if old[key] != new[key]}
        return [f"{key}={_format_value(value)}" for key, value in sorted(changes.items())]


def _list_stages(content: Mapping[str, Any]) -> list[tuple[Kind, str]]:
    extractors: list[tuple[Kind, str]] = [("extractor", name) for name in content["features"]]
    aggregators: list[tuple[Kind, str]] = [
        ("aggregator", n) for n in content.get("aggregators", ())
    ]
    return [("segmenter", content["segmenter"]), *extractors, *aggregators]


def _compute_command_fingerprint(options: PipelineOptions, source: Any, model: Model | None) -> str:
    """Hash the options. A built-in pipeline or model counts by name, and a file by content."""
    if isinstance(source, Pipeline):
        source = source.describe()
    elif source is not None and find_named_pipeline(str(options.pipeline).lower()):
        source = source.name
    model_key = model and model.digest
    if isinstance(name := options.model, str | Path) and resolve_model_path(name) != Path(name):
        model_key = str(name).lower()
    stages = map(normalize_stage_names, (options.segmenter, options.features, options.aggregators))
    values = source, model_key, *stages, parse_settings(options.settings)
    return compute_fingerprint(to_jsonable_python(values, fallback=str))


def _flatten(pipeline: Pipeline) -> Iterator[tuple[str, Any]]:
    yield "pipeline.working_mpp", pipeline.working_mpp
    yield "pipeline.white_balance", pipeline.white_balance
    yield "pipeline.white_balance", pipeline.white_balance
    yield "pipeline.segmenter", pipeline.segmenter.name
    yield "pipeline.features", [config.name for config in pipeline.extractors]
    yield "pipeline.aggregators", [config.name for config in pipeline.aggregators]
    for config in pipeline.all_stages:
        for key, value in config.describe()["parameters"].items():
            yield f"{config.name}.{key}", value


def _format_value(value: Any) -> str:
    """Format a value as --set accepts it."""
    if isinstance(value, list):
        return ",".join(map(str, value))
    return str(value).lower() if isinstance(value, bool | None) else str(value)
