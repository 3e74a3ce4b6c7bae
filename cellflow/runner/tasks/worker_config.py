"""The configuration that is sent with each task, and the wrapper that runs a task on a worker."""

import functools
import gc
import json
import os
import socket
import threading
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from cellflow import __version__
from cellflow.errors import CellflowError
from cellflow.executors.resources import limit_threads
from cellflow.executors.watchdog import MANAGED_WORKER_VARIABLE, Watchdog
from cellflow.pipeline.config import Pipeline
from cellflow.pipeline.model import Model
from cellflow.pipeline.resolved import ResolvedPipeline
from cellflow.pipeline.training_calibration import TrainingCalibration
from cellflow.plugins import registry
from cellflow.runner.failures import TaskError, to_task_error
from cellflow.store.run_directory import RunDirectory
from cellflow.store.tables import TableSchema

if TYPE_CHECKING:
    from cellflow.runner.options import RunOptions

_setup_lock = threading.Lock()


@dataclass(frozen=True)
class WorkerConfig:
    """Small enough to be sent with every task, so that workers can join at any time.

    `pipeline_json` is empty for tasks that need no pipeline. `flagged_classes` is None if the
    run makes no previews.
    """

    root: str
    tile_size: int | None
    tile_timeout_s: float
    pipeline_json: str = ""
    schema: TableSchema | None = None
    flagged_classes: tuple[str, ...] | None = None

    @classmethod
    def create(
        cls,
        directory: RunDirectory,
        options: RunOptions,
        pipeline: ResolvedPipeline | None = None,
        schema: TableSchema | None = None,
        flagged_classes: tuple[str, ...] | None = None,
    ) -> Self:
        """The model file of `pipeline` must already be in `directory`."""
        return cls(
            str(directory.root),
            options.tile_size,
            options.tile_timeout_s,
            json.dumps(describe_pipeline(pipeline)) if pipeline else "",
            schema and replace(schema),  # a copy without cached properties, which is smaller
            flagged_classes,
        )

    def get_watchdog_path(self, task_key: str) -> Path:
        return RunDirectory(Path(self.root)).scratch / f"{task_key}.step"


@dataclass(frozen=True)
class TaskContext:
    """`pipeline` and `schema` are available only if `config` has a pipeline."""

    directory: RunDirectory
    config: WorkerConfig
    watchdog: Watchdog
    loaded: tuple[ResolvedPipeline, TableSchema] | None

    @property
    def pipeline(self) -> ResolvedPipeline:
        assert self.loaded
        return self.loaded[0]

    @property
    def schema(self) -> TableSchema:
        assert self.loaded
        return self.loaded[1]


def describe_pipeline(pipeline: ResolvedPipeline) -> dict[str, Any]:
    """Return the stored form of `pipeline`, with the package version of each of its stages."""
    entries = [
        registry.find_stage(stage.kind, stage.name) for stage in pipeline.pipeline.all_stages
    ]
    model = None
    if pipeline.model:
        card, keys = pipeline.model.card, ("classifier", "classifier_version", "classes")
        entries.append(registry.find_stage("classifier", card.classifier))
        model = {"digest": pipeline.model.digest} | {key: getattr(card, key) for key in keys}
    packages = {entry.package: entry.package_version for entry in entries}
    packages[registry.CORE_PACKAGE] = __version__
    stages = pipeline.pipeline.describe()
    description = {"recipe": pipeline.id, "pipeline": stages, "model": model, "packages": packages}
    if not model and (training := pipeline.pipeline.training.values):  # a model is being evaluated
        description["training_calibration"] = dict(training)
    return description


def restore_pipeline(description: dict[str, Any], directory: RunDirectory) -> ResolvedPipeline:
    model_info = description["model"]
    model = model_info and Model.load(directory.get_model_path(model_info["digest"]))
    pipeline = Pipeline.restore(description["pipeline"])
    training = TrainingCalibration(description.get("training_calibration"))
    return ResolvedPipeline(replace(pipeline, training=training), model)


def build_table_schema(
    pipeline: ResolvedPipeline, covariates: tuple[str, ...] = (), has_rois: bool = False
) -> TableSchema:
    return TableSchema(tuple(pipeline.columns), tuple(pipeline.classes), covariates, has_rois)


def execute_task(
    config: WorkerConfig, task_key: str, function: Callable[..., Any], arguments: tuple
) -> Any:
    """Call `function`. Its errors become `TaskError`; errors of the setup stop the run."""
    directory = RunDirectory(Path(config.root))
    if not directory.scratch.is_dir():
        raise CellflowError(f"the worker on {socket.gethostname()} cannot access {config.root}")
    with (
        directory.inherit_permissions(),
        closing(Watchdog(config.get_watchdog_path(task_key), config.tile_timeout_s)) as watchdog,
    ):
        watchdog.start_step("", "setting up")
        with _setup_lock:
            loaded = _load_pipeline(config) if config.pipeline_json else None
            limit_threads(config)  # after the setup, which loads libraries with thread pools
        watchdog.start_step("")
        try:
            return function(TaskContext(directory, config, watchdog, loaded), *arguments)
        except TaskError:
            raise
        except Exception as error:
            raise to_task_error(error, watchdog.location) from None


@functools.lru_cache(maxsize=2)
def _load_pipeline(config: WorkerConfig) -> tuple[ResolvedPipeline, TableSchema]:
    description = json.loads(config.pipeline_json)
    _check_package_versions(description["packages"])
    pipeline = restore_pipeline(description, RunDirectory(Path(config.root)))
    pipeline.setup()
    if MANAGED_WORKER_VARIABLE in os.environ:
        gc.freeze()  # otherwise each full collection traverses all of numba's objects
    return pipeline, config.schema or build_table_schema(pipeline)


def _check_package_versions(expected: dict[str, str]) -> None:
    installed = {entry.package: entry.package_version for entry in registry.list_entries()}
    installed[registry.CORE_PACKAGE] = __version__
    for package, version in expected.items():
        if installed.get(package) != version:
            actual = f"{package} {installed[package]}" if package in installed else f"no {package}"
            raise CellflowError(
                f"the worker on {socket.gethostname()} has {actual}, and the driver has "
                f"{package} {version}; install the same versions on both"
            )
