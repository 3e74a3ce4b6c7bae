"""Write a run directory's report outside a run, as `cellflow report` does."""

from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from cellflow.errors import CellflowError
from cellflow.pipeline.config import compute_fingerprint
from cellflow.report.cohort import CohortReport
from cellflow.report.flagging import FlaggedClasses
from cellflow.report.previews import PreviewMetrics, find_stale_partitions
from cellflow.runner.corrections import apply_corrections
from cellflow.runner.dispatcher import Workflow
from cellflow.runner.execution import Execution
from cellflow.runner.failures import logger
from cellflow.runner.options import RunOptions
from cellflow.runner.report_update import MISSING_PREVIEWS, log_errors, update_previews
from cellflow.runner.tasks.preview_tasks import PREVIEW_STEP
from cellflow.runner.tasks.worker_config import WorkerConfig, restore_pipeline
from cellflow.store import commit
from cellflow.store.lock import lock_directory
from cellflow.store.records import Partition
from cellflow.store.run_directory import RunDirectory
from cellflow.store.status import create_status, read_status
from cellflow.tables.class_names import ClassPatterns

_SECONDS_PER_PARTITION = 0.3


def write_report(path: str | Path, *, flag: ClassPatterns = (), **options: Any) -> Path:
    """Write the HTML report of a run directory, after making any missing previews.

    Saved corrections are applied first. While a run is using the directory, they are not, and the
    report shows the results committed so far.

    Parameters
    ----------
    path : str or Path
        The run directory.
    flag : str or sequence of str
        The classes by which images are ranked. Stored for later runs.
    **options
        `workers`, `cluster`, `scheduler` or `client`, as for `run`.

    Returns
    -------
    Path
        The path of report.html.
    """
    directory, run_options = RunDirectory.open(path), RunOptions(**options)
    apply_corrections(path)
    if not (description := directory.read_description()):
        raise CellflowError(f"{path} has no results yet; wait for the run to start")
    flagging = FlaggedClasses.from_directory(directory, flag).apply_stored_selection(directory)
    with ExitStack() as stack:
        try:
            stack.enter_context(lock_directory(directory))
        except CellflowError:
            partitions = commit.load_partitions(directory)
        else:
            commit.recover_directory(directory)
            partitions = commit.load_partitions(directory)
            flagged = flagging.flagged
            if stale := find_stale_partitions(directory, partitions, flagged, include_failed=True):
                with log_errors(MISSING_PREVIEWS):
                    _update_all_previews(directory, stale, flagged, run_options)
        _warn_of_missing_previews(partitions)
        stored = {record.stage_fingerprints for p in partitions for record in p.images}
        current = next((s for s in stored if compute_fingerprint(s) == description["recipe"]), ())
        status = read_status(directory.root)
        is_complete = status["state"] in ("done", "failed") and not status.get("error")
        CohortReport(partitions, flagging, current, is_complete).write(directory)
    return directory.report


def _update_all_previews(
    directory: RunDirectory,
    partitions: Sequence[Partition],
    flagged_classes: tuple[str, ...],
    options: RunOptions,
) -> None:
    pipeline = restore_pipeline(directory.read_description(), directory)
    config = WorkerConfig.create(directory, options, pipeline, flagged_classes=flagged_classes)
    status: dict[str, Any] = create_status("running") | {"phase": PREVIEW_STEP, "fraction": 0.0}
    status["images"]["total"] = sum(len(partition.finished) for partition in partitions)

    def update_with_progress(partition: Partition) -> Workflow:
        if options.progress:
            options.progress(status)
        yield from update_previews(directory, partition, flagged_classes)
        status["images"]["done"] += len(partition.finished)
        status["cells"] += sum(record.cell_count for record in partition.images)
        status["fraction"] = status["images"]["done"] / status["images"]["total"]

    with Execution(directory, options) as execution:
        cpu_seconds = _SECONDS_PER_PARTITION * len(partitions)
        execution.run_workflows(map(update_with_progress, partitions), config, cpu_seconds)


def _warn_of_missing_previews(partitions: Sequence[Partition]) -> None:
    errors = [
        (record.image, error)
        for partition in partitions
        for record in partition.finished
        if (error := PreviewMetrics(*record.preview_metrics).error)
    ]
    if errors:
        logger.warning("%d images lack some previews, such as %r: %s", len(errors), *errors[0])
