"""One run: plan, process, publish, and write the summary."""

import heapq
import math
import time
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from itertools import batched, chain
from pathlib import Path
from typing import TYPE_CHECKING

from cellflow.errors import RunStoppedError
from cellflow.pipeline.resolved import ResolvedPipeline
from cellflow.readers.discovery import Listing
from cellflow.report.cohort import CohortReport, compute_qc_flags
from cellflow.report.flagging import FlaggedClasses
from cellflow.runner import report_update
from cellflow.runner.configuration import RunConfiguration
from cellflow.runner.dispatcher import Task, Workflow
from cellflow.runner.execution import Execution, estimate_cpu_seconds
from cellflow.runner.failures import RunCancelledError, TaskError, is_disk_full, logger
from cellflow.runner.input_options import InputOptionsResolver
from cellflow.runner.options import RunOptions
from cellflow.runner.partition_copies import convert_table, copy_partition, correct_table
from cellflow.runner.planning.plan import Plan
from cellflow.runner.planning.planner import Planner
from cellflow.runner.planning.probing import ContentDigests, Probe, probe_file, probe_files
from cellflow.runner.progress import Progress
from cellflow.runner.publishing import Publisher
from cellflow.runner.tasks.worker_config import WorkerConfig
from cellflow.runner.workflows import Workflows
from cellflow.store import commit, files, images_table
from cellflow.store.lock import DirectoryInUseError, lock_directory
from cellflow.store.logs import delete_empty_job_outputs, log_to_directory
from cellflow.store.records import Partition
from cellflow.store.run_directory import RunDirectory
from cellflow.store.status import get_status_path, write_final_status

if TYPE_CHECKING:
    from cellflow.executors.base import Executor

_MAX_LOCAL_PROBING_S = 1.5
_MIN_PROBE_BATCH, _MAX_PROBE_BATCH = 8, 500
_COPIED_CELLS_PER_SECOND, _SECONDS_PER_COPY = 200_000, 0.02


class Driver:
    """Holds a run directory's lock while it brings the directory up to date.

    With `flagging`, it also updates the report. Without `configuration`, it applies `pipeline`,
    `options` and `regions` as given, and leaves the directory's stored configuration unchanged.
    """

    def __init__(
        self,
        directory: RunDirectory,
        pipeline: ResolvedPipeline,
        options: RunOptions,
        flagging: FlaggedClasses | None = None,
        *,
        regions: str | Path | None = None,
        configuration: RunConfiguration | None = None,
        keep_pixels: bool = False,
    ) -> None:
        self.directory, self.pipeline, self.options = directory, pipeline, options
        self._flagging, self._keep_pixels = flagging, keep_pixels
        self._configuration = configuration or RunConfiguration(
            pipeline, InputOptionsResolver(options.get_input_options(regions))
        )
        self.progress = Progress(directory, options.progress)
        self.progress.extra |= options.submitted_as
        if options.cluster_file:
            self.progress.extra["batch_system"] = options.cluster_file.system
            self.progress.extra["batch_clusters"] = options.cluster_file.clusters
        self._execution = Execution(directory, options, self._poll_executor)
        self._plan: Plan | None = None

    def run(self, listings: Mapping[str, Listing], removed: Collection[str] | None = None) -> None:
        """Process the inputs. For `prune`, `removed` names the images that leave the directory."""
        directory = self.directory
        request_id = self.options.submitted_as.get("request")
        with lock_directory(directory, request_id, wait=True), log_to_directory(directory):
            directory.cancel_request.unlink(missing_ok=True)
            with self.progress.send_heartbeats(), self._record_outcome():
                commit.recover_directory(directory)
                delete_empty_job_outputs(directory)
                with self._execution:
                    inputs = self._configuration.inputs
                    planner = Planner(directory, self.pipeline, self.options, inputs)
                    plan = planner.build_plan(listings, self._probe_files, removed or ())
                    del planner  # it refers to each pending record, which its result replaces
                    self._adopt_panel(plan.pipeline)
                    if removed is not None:
                        plan.listed = {record.image for record in plan.iter_records()}
                    self._execute_plan(plan, has_inputs=removed is None)
                if self._keep_pixels or directory.pixels.is_dir():
                    self._update_pixels(listings)

    def update_results(self) -> None:
        """Apply the saved corrections. The status and the summaries stay those of the last run."""
        directory = self.directory
        with lock_directory(directory), self._execution:
            directory.cancel_request.unlink(missing_ok=True)
            commit.recover_directory(directory)
            if directory.read_description()["recipe"] != self.pipeline.id:
                raise DirectoryInUseError(f"a run has just changed {directory.root}")
            planner = Planner(directory, self.pipeline, self.options, self._configuration.inputs)
            self._execute_plan(planner.build_plan({}, self._probe_files), has_inputs=False)
            status = directory.read_json(get_status_path(directory))
            if status.get("state") in ("done", "failed") and not status.get("error"):
                write_final_status(
                    directory, status | {"cells": self.progress.get_status()["cells"]}
                )

    def _adopt_panel(self, pipeline: ResolvedPipeline) -> None:
        """Continue with the planned pipeline, whose phenotypes depend on the images' channels."""
        self.pipeline = pipeline
        if self._flagging and self._flagging.classes != pipeline.aggregation.schema.classes:
            self._flagging = FlaggedClasses.from_pipeline(pipeline, self.options.flag)

    def _probe_files(self, paths: Sequence[str], digests: ContentDigests) -> list[Probe]:
        """Probe in this process while that is quick, and then on the workers."""
        probes: dict[str, Probe] = {}
        deadline = time.monotonic() + _MAX_LOCAL_PROBING_S
        for index, path in enumerate(paths):
            if index >= _MIN_PROBE_BATCH and time.monotonic() > deadline:
                batches = batched(paths[index:], min(index, _MAX_PROBE_BATCH), strict=False)
                workflows = (_probe_on_workers(batch, probes, digests) for batch in batches)
                config = WorkerConfig.create(self.directory, self.options)
                self._execution.run_workflows(workflows, config, math.inf)
                break
            probes[path], _ = probe_file(path), digests[path]
        return [probes[path] for path in paths]

    def _execute_plan(self, plan: Plan, *, has_inputs: bool) -> None:
        publisher = Publisher(plan)
        self._flagging = self._flagging and self._flagging.apply_stored_selection(self.directory)
        self.progress.start_plan(plan)
        self._check_cancellation()
        self._configuration.save(self.directory)
        self._report_configuration(plan)
        publisher.begin()
        if plan.pending:
            self.directory.unfinished_marker.touch()
        self._plan = plan
        logger.info("%d images listed, %d to process", len(plan.listed), len(plan.new))
        flagged = self._flagging.flagged if self._flagging else None
        config = WorkerConfig.create(
            self.directory, self.options, self.pipeline, publisher.schema, flagged
        )
        try:
            self.progress.phase = "processing"
            self._write_partitions(plan, publisher, config)
            corrected = self._correct_tables(plan, publisher, config)
        except BaseException:
            if publisher.is_incremental:  # otherwise the published results have not changed
                partitions = commit.load_partitions(self.directory)
                self._write_overviews(partitions, publisher, is_complete=False)
            raise
        self.progress.phase = "finishing"
        publisher.publish()
        if has_inputs:
            files.remove_tree(self.directory.checkpoints)  # of batches that are now regrouped
            self.directory.unfinished_marker.unlink(missing_ok=True)
        try:
            if flagged is not None:
                previews = (
                    report_update.update_previews(self.directory, partition, flagged)
                    for partition in corrected
                    if not plan.is_outdated(partition)
                    and not all(record.preview_metrics for record in partition.finished)
                )
                self._execution.run_workflows(previews, config, 0)
                # Results of another pipeline keep its previews, which cannot be made again.
                current = [p for p in plan.reused if not plan.is_outdated(p)]
                report_update.update_stale_previews(self._execution, config, current)
        finally:
            self._write_overviews(plan.partitions, publisher, is_complete=True)

    def _write_partitions(self, plan: Plan, publisher: Publisher, config: WorkerConfig) -> None:
        def commit_results(partition: Partition, staging: Path | None) -> None:
            publisher.commit_partition(partition, staging)
            self.progress.update_counts(partition)
            self.progress.new_count += sum(r.image in plan.new for r in partition.finished)

        directory, flagged = self.directory, config.flagged_classes
        analyses = Workflows(directory, self.pipeline, commit_results, self.progress, flagged)
        # Slides go first, so that the run ends on short tasks.
        pending = sorted(plan.pending, key=lambda partition: (partition.is_batch, partition.name))
        conversions = list(publisher.list_conversions())
        workflows = chain(
            map(analyses.create_workflow, pending),
            (copy_partition(directory, item, commit_results, flagged) for item in plan.copies),
            (convert_table(*conversion) for conversion in conversions),
        )
        copied = [*plan.copies, *(partition for partition, _ in conversions)]
        cpu_seconds = estimate_cpu_seconds(self.progress.pixels_left, len(plan.new))
        cpu_seconds += _estimate_copy_seconds(copied)
        # A plugin's stage could crash this process.
        has_plugins = self._configuration.has_plugins
        self._execution.run_workflows(workflows, config, cpu_seconds, isolate=has_plugins)

    def _correct_tables(
        self, plan: Plan, publisher: Publisher, config: WorkerConfig
    ) -> list[Partition]:
        """Stage the tables whose corrections have changed, and return their partitions."""
        partitions = list(filter(plan.needs_correction, plan.partitions))
        workflows = (
            correct_table(partition, plan, publisher.replace_table(partition))
            for partition in partitions
        )
        self._execution.run_workflows(workflows, config, _estimate_copy_seconds(partitions))
        for partition in partitions:
            self.progress.update_counts(partition)
        return partitions

    def _report_configuration(self, plan: Plan) -> None:
        """Put in the log and the status what this run takes from earlier ones, or supersedes."""
        notes = [self._configuration.describe_continuation()]
        previous = self.directory.read_description()
        is_changed = previous.get("recipe", self.pipeline.id) != self.pipeline.id
        # A wider panel changes the id, but supersedes no result.
        if self.pipeline.pipeline.uses_panel:
            records = (r for partition in plan.stored.active.values() for r in partition.finished)
            is_changed &= any(r.stage_fingerprints != self.pipeline.fingerprints for r in records)
        if plan.stored.active and is_changed:
            notes.append(
                f"The configuration has changed. The earlier results, of the pipeline "
                f"{previous['pipeline']['name']}, stay until `cellflow prune`; a run with their "
                "--pipeline or --model and options restores them."
            )
        if plan.restored:
            notes.append(f"The earlier results of {len(plan.restored):,} images are restored.")
        for note in filter(None, notes):
            logger.info("%s", note)
        self.progress.extra["notes"] = list(filter(None, notes))
        self.progress.extra |= self._configuration.describe_defaults()

    def _write_overviews(
        self, partitions: list[Partition], publisher: Publisher, *, is_complete: bool
    ) -> None:
        """Write images.csv, regions.csv and report.html for the active partitions."""
        records = [record for partition in partitions for record in partition.images]
        fingerprints, totals = self.pipeline.fingerprints, publisher.description["totals"]
        qc_flags = compute_qc_flags(records)
        flag_counts = Counter(chain.from_iterable(qc_flags.values()))
        self.progress.extra["qc_flags"] = dict(flag_counts.most_common())
        self.progress.extra["qc_examples"] = {
            flag: heapq.nsmallest(5, (image for image in qc_flags if flag in qc_flags[image]))
            for flag in flag_counts
        }
        covariates, region_totals = (
            publisher.schema.covariates,
            publisher.description["region_totals"],
        )
        images_table.write_images_csv(
            self.directory, records, fingerprints, totals, covariates, qc_flags
        )
        images_table.write_regions_csv(self.directory, records, region_totals)
        if self._flagging:
            cohort = CohortReport(partitions, self._flagging, fingerprints, is_complete)
            is_unchanged = is_complete and not publisher.has_changes
            report_update.write_cohort_report(self.directory, cohort, is_unchanged=is_unchanged)

    def _update_pixels(self, listings: Mapping[str, Listing]) -> None:
        """Once a directory has pixel copies, every run updates them, so that labels match."""
        from cellflow.runner.keep_pixels import has_copies, keep_pixels

        if self._keep_pixels or has_copies(self.directory):
            self.directory.make_directory(self.directory.pixels)
            self.progress.set_copied_fraction(0.0)
            self.progress.copy_failures = keep_pixels(
                self.directory, listings, self.options, self.progress.set_copied_fraction
            )

    def _poll_executor(self, executor: Executor) -> float:
        """Update the status, and return the estimated CPU seconds that are left."""
        self.progress.worker_count, self.progress.capacity = (
            executor.worker_count,
            executor.capacity,
        )
        self.progress.extra["wait_reason"] = executor.wait_reason
        self._check_cancellation()
        return estimate_cpu_seconds(self.progress.pixels_left)

    def _check_cancellation(self) -> None:
        if self.directory.cancel_request.exists():
            raise RunCancelledError("the run was cancelled")

    @contextmanager
    def _record_outcome(self) -> Iterator[None]:
        progress = self.progress
        try:
            yield
            progress.state = "failed" if progress.failed_count or progress.copy_failures else "done"
        except BaseException as error:
            progress.error = str(error) or "the run was interrupted"
            states = {RunCancelledError: "cancelled", KeyboardInterrupt: "interrupted"}
            progress.state = states.get(type(error), "failed")
            if isinstance(error, OSError) and is_disk_full(error):
                progress.error = f"cannot write to {self.directory.root}: {error.strerror}"
                message = f"{progress.error}; make room and run the same command"
                raise RunStoppedError(message) from None
            raise
        finally:
            counts = f"{progress.new_count:,} images processed, {progress.failed_count:,} failed"
            logger.info("the run ended as %s: %s", progress.state, progress.error or counts)
            if self._plan:
                with suppress(OSError):
                    progress.extra["summary"] = _write_summary(self._plan, progress)


def _estimate_copy_seconds(partitions: Sequence[Partition]) -> float:
    cell_count = sum(record.cell_count for partition in partitions for record in partition.images)
    return _SECONDS_PER_COPY * len(partitions) + cell_count / _COPIED_CELLS_PER_SECOND


def _probe_on_workers(
    paths: Sequence[str], probes: dict[str, Probe], digests: ContentDigests
) -> Workflow:
    """Probe files, and retry without each one that crashes its worker."""
    while paths := [path for path in paths if path not in probes]:
        try:
            [results] = yield [Task(probe_files, (paths,))]
            for path, result in zip(paths, results, strict=True):
                probes[path], digests[path] = result
        except TaskError as error:
            if not error.image:
                raise RunStoppedError(error.message) from None
            probes[error.image] = error


def _write_summary(plan: Plan, progress: Progress) -> str:
    """Write the per-run JSON summary, and return its path relative to the run directory."""
    status, directory = progress.get_status(), plan.directory
    started = datetime.fromtimestamp(status["started"], UTC)
    listed = [record for record in plan.iter_records() if record.image in plan.listed]
    processed = [record.image for record in listed if record.status != "due"]
    summary = {key: status[key] for key in ("state", "error", "cells", "images", "tiles")} | {
        "started": started.isoformat(timespec="seconds"),
        "seconds": round(status["heartbeat"] - status["started"], 1),
        "new": sorted(r.image for r in listed if r.status == "done" and r.image in plan.new),
        "restored": sorted(plan.restored),
        "failed": {r.image: r.error for r in listed if r.status == "failed"},
        "moved": {plan.moved[image]: image for image in processed if image in plan.moved},
        "still_being_written": sorted(r.image for r in listed if r.status == "waiting"),
        "not_in_inputs": sorted(r.image for r in plan.iter_records() if r.image not in plan.listed),
    }
    if progress.copy_failures:
        summary["pixels_not_kept"] = progress.copy_failures
    name = f"summaries/{started:%Y-%m-%dT%H%M%S.%f}Z.json"
    directory.make_directory(directory.root / "summaries")
    directory.write_json(directory.root / name, summary)
    return name
