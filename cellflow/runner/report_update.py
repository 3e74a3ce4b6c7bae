"""Updates a run directory's previews and report."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from cellflow.report.cohort import CohortReport
from cellflow.report.previews import find_stale_partitions, mark_previews_failed
from cellflow.runner.dispatcher import Task, Workflow
from cellflow.runner.execution import Execution
from cellflow.runner.failures import RunCancelledError, TaskError, logger
from cellflow.runner.tasks.preview_tasks import write_previews
from cellflow.runner.tasks.worker_config import WorkerConfig
from cellflow.store import commit, files
from cellflow.store.checkpoints import get_checkpoint_name
from cellflow.store.records import Partition
from cellflow.store.run_directory import RunDirectory

_MAX_STALE_PARTITIONS = 32  # a run leaves more than this to `cellflow report`
MISSING_PREVIEWS = "some previews are missing from the report"


def update_previews(
    directory: RunDirectory, partition: Partition, flagged_classes: tuple[str, ...]
) -> Workflow:
    """Make and commit the previews of a committed partition, or record why that failed."""
    staging = commit.create_staging_directory(directory)
    try:
        [metrics] = yield [Task(write_previews, (partition, staging), same_worker=True)]
        for record, values in zip(partition.finished, metrics, strict=True):
            record.preview_metrics = values
    except TaskError as error:
        logger.info("no previews of %s: %s", partition.name, error.message)
        mark_previews_failed(partition, flagged_classes, error.message)
    commit.commit_partition(directory, partition, staging)
    files.remove_tree(directory.get_work_directory(get_checkpoint_name(partition)))


def update_stale_previews(
    execution: Execution, config: WorkerConfig, partitions: Iterable[Partition]
) -> None:
    """Make the stale previews of partitions that a run did not change, if they are few."""
    directory, flagged = execution.directory, config.flagged_classes or ()
    stale = find_stale_partitions(directory, partitions, flagged, include_failed=False)
    if 0 < len(stale) <= _MAX_STALE_PARTITIONS:
        with log_errors(MISSING_PREVIEWS):
            workflows = (update_previews(directory, partition, flagged) for partition in stale)
            execution.run_workflows(workflows, config, 0)


def write_cohort_report(
    directory: RunDirectory, cohort: CohortReport, *, is_unchanged: bool
) -> None:
    """Write report.html unless it is up to date. On failure, delete the outdated page."""
    with log_errors("the report could not be written; try `cellflow report`"):
        try:
            if not (is_unchanged and cohort.is_written(directory)):
                cohort.write(directory)
        except Exception:
            with suppress(OSError):
                directory.report.unlink()
            raise


@contextmanager
def log_errors(consequence: str) -> Iterator[None]:
    """A failure of the report does not fail the run."""
    try:
        yield
    except RunCancelledError:
        raise
    except Exception as error:
        logger.warning("%s: %s", consequence, error)
