"""The configuration that a run directory stores, and its resolution against a command's options."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from cellflow import __version__
from cellflow.errors import CellflowError
from cellflow.pipeline.history import PipelineHistory, PipelineOptions
from cellflow.pipeline.model import Model, find_builtin_name
from cellflow.pipeline.resolved import ResolvedPipeline
from cellflow.plugins import registry
from cellflow.runner.input_options import InputHistory, InputOptions, InputOptionsResolver
from cellflow.runner.tasks.worker_config import describe_pipeline
from cellflow.store.run_directory import RunDirectory


@dataclass
class RunConfiguration:
    """A command's pipeline and input options, completed from the directory's stored ones.

    `is_continued` is true if the command named neither a pipeline nor a model, and got stored ones.
    """

    pipeline: ResolvedPipeline
    inputs: InputOptionsResolver
    history: PipelineHistory | None = None
    is_continued: bool = False

    @classmethod
    def resolve(
        cls,
        directory: RunDirectory,
        pipeline_options: PipelineOptions,
        input_options: InputOptions,
        get_default_pipeline: Callable[[], str],
        *,
        reset: bool = False,
    ) -> Self:
        """Writes nothing. With `reset`, the options mean what they would in a new directory."""
        history, input_history = load_histories(directory)
        if reset:
            history.reset()
        names_nothing = pipeline_options.pipeline is None and pipeline_options.model is None
        is_continued = names_nothing and bool(history.current)
        pipeline, command = history.resolve(
            pipeline_options,
            lambda digest: Model.load(directory.get_model_path(digest)),
            get_default_pipeline,
        )
        inputs = InputOptionsResolver(
            input_options, input_history, command, reset, pipeline.needs_mpp
        )
        return cls(pipeline, inputs, history, is_continued)

    @property
    def has_plugins(self) -> bool:
        return describe_pipeline(self.pipeline)["packages"].keys() != {registry.CORE_PACKAGE}

    def save(self, directory: RunDirectory) -> None:
        """Store the model, and make this the configuration that later commands continue with."""
        if (model := self.pipeline.model) and not directory.get_model_path(model.digest).exists():
            directory.write(directory.get_model_path(model.digest), model.to_bytes())
        if self.history:
            values = {"pipeline": self.history.to_dict(), "inputs": self.inputs.history.to_dict()}
            directory.write_json(directory.configuration_path, values)

    def describe_continuation(self) -> str:
        """Say which stored options the command continues with. Call this after planning."""
        items = sorted(self.inputs.inherited)
        if self.is_continued:
            pipeline, model = self.pipeline.pipeline, self.pipeline.model
            stages = ", ".join(config.name for config in pipeline.all_stages)
            name = model and (find_builtin_name(model) or f"of {', '.join(model.card.classes)}")
            classifier = [f"the model {name}"] if model else []
            items = [f"the pipeline {pipeline.name} ({stages})", *classifier, *items]
        return f"Continuing with the stored configuration: {'; '.join(items)}." if items else ""

    def describe_defaults(self) -> dict[str, Any]:
        """Return the status entries that list the installed defaults which are not in use."""
        if not self.history:
            return {}
        # The list holds for this version of cellflow, unless a plugin can change separately.
        return {
            "changed_defaults": self.history.list_changed_defaults(),
            "defaults_version": None if self.has_plugins else __version__,
        }


def list_changed_defaults(path: str | Path) -> list[str]:
    """Describe the installed defaults that a run directory's configuration does not use."""
    history, _ = load_histories(RunDirectory.open(path))
    return history.list_changed_defaults() if history.current else []


def load_histories(directory: RunDirectory) -> tuple[PipelineHistory, InputHistory]:
    """Load the stored configuration. A directory without one gets that of its run.json."""
    if values := directory.read_json(directory.configuration_path):
        try:
            history = PipelineHistory.from_dict(values["pipeline"])
            return history, InputHistory.from_dict(values["inputs"])
        except KeyError, TypeError, AttributeError:
            path = directory.configuration_path
            raise CellflowError(f"{path} is damaged; delete it and run again") from None
    description = directory.read_description()
    if "pipeline" not in description:
        return PipelineHistory(), InputHistory()
    model_digest = description["model"] and description["model"]["digest"]
    return PipelineHistory.from_description(description["pipeline"], model_digest), InputHistory()
