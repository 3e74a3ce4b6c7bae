"""Commit a plan's partitions, and publish them as the run directory's results."""

import time
from collections.abc import Iterator
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

from cellflow.runner.planning.plan import Plan
from cellflow.runner.tasks.worker_config import describe_pipeline
from cellflow.store import commit, published_table
from cellflow.store.corrections import compute_edits_digest
from cellflow.store.records import Partition
from cellflow.store.run_directory import FORMAT_VERSION

_RECORDED_LIBRARIES = ("numpy", "numba", "tifffile", "imagecodecs", "pillow", "scikit-learn")


class Publisher:
    """Publishes additions at once, and all replacements in one switch when the run ends.

    So a run that is stopped leaves the earlier results in place, whole.

    Attributes
    ----------
    is_incremental : bool
        The published results have the plan's pipeline and schema, so additions can join them.
    """

    def __init__(self, plan: Plan) -> None:
        self._plan, self._directory = plan, plan.directory
        self.schema = plan.build_schema()
        self._active = dict(plan.stored.active)
        self._previous_description = self._directory.read_description()
        self.description = self._build_description()
        self.is_incremental = self._previous_description.get(
            "recipe"
        ) == plan.pipeline.id and self._is_published(list(self._active.values()))
        self._staging = commit.create_staging_directory(self._directory)
        self._converted: list[Partition] = []

    @property
    def has_changes(self) -> bool:
        """Whether the plan's partitions differ from those that were active."""
        names = {partition.name for partition in self._plan.partitions}
        return names != self._plan.stored.active.keys() or bool(self._converted)

    def _build_description(self) -> dict[str, Any]:
        description = {"format_version": FORMAT_VERSION, **describe_pipeline(self._plan.pipeline)}
        description["packages"] |= {name: version(name) for name in _RECORDED_LIBRARIES}
        description |= self._plan.describe_totals()
        description["added_classes"] = self._plan.added_classes
        description["corrections"] = self._previous_description.get("corrections", "")
        return description | {"inputs": self._plan.input_roots.to_dict()}

    def _is_published(self, partitions: list[Partition]) -> bool:
        names = (partition.name for partition in partitions if partition.has_table)
        return published_table.is_published(self._directory, self.schema, names)

    def begin(self) -> None:
        """Store what later runs need even if this one stops early."""
        directory, plan = self._directory, self._plan
        directory.write_json(
            directory.state / "recipes" / f"{plan.pipeline.id}.json", self.description
        )
        for partition in plan.modified.values():
            commit.commit_partition(directory, partition)
        if not any(partition.has_table for partition in self._active.values()):
            self._switch(commit.create_staging_directory(directory), [], [], [])
            self.is_incremental = True
        else:
            published = self.description if self.is_incremental else self._previous_description
            inputs = {"inputs": self.description["inputs"]}
            directory.write_json(
                directory.description_path, (published or self.description) | inputs
            )

    def commit_partition(self, partition: Partition, staging: Path | None) -> None:
        """Commit a new partition of the plan."""
        if partition.schema != self.schema.id:
            self._set_schema(partition)
        sources = self._plan.stored.by_source
        is_addition = not any(r.source in sources or r.former_names for r in partition.images)
        is_published = self.is_incremental and is_addition
        commit.commit_partition(self._directory, partition, staging, inactive=not is_published)
        if is_published:
            self._active[partition.name] = partition

    def _set_schema(self, partition: Partition) -> None:
        """Record that a partition's table now has the plan's schema."""
        null_columns = [name for name, _ in self.schema.retained]
        if partition.schema and partition.has_table:
            own = {name for name, _ in self._plan.get_result_columns(partition)}
            null_columns = [name for name in self.schema.result_columns if name not in own]
        partition.schema, partition.null_columns = self.schema.id, tuple(null_columns)

    def list_conversions(self) -> Iterator[tuple[Partition, Path]]:
        """Yield each reused partition with another schema, and the path for its converted table."""
        for partition in self._plan.reused:
            is_other_schema = partition.has_table and partition.schema != self.schema.id
            if is_other_schema and not self._plan.needs_correction(partition):
                yield partition, self.replace_table(partition)

    def replace_table(self, partition: Partition) -> Path:
        """Return the path for a table, with the plan's schema, that replaces a committed one."""
        self._converted.append(partition)
        return self._staging / f"{partition.name}.parquet"

    def publish(self) -> None:
        """Make the plan's partitions the active ones."""
        for partition in self._converted:
            if partition.schema != self.schema.id:
                self._set_schema(partition)
        self.description["corrections"] = compute_edits_digest(self._plan.corrections.edit_ids)
        target = {partition.name: partition for partition in self._plan.partitions}
        activated = [partition for name, partition in target.items() if name not in self._active]
        activated += [partition for partition in self._converted if partition.name in self._active]
        previous_id = self._previous_description.get("recipe", "")
        deactivated = [
            replace(partition, deactivated_at=time.time(), deactivated_from=previous_id)
            for name, partition in self._active.items()
            if name not in target
        ]
        self._switch(self._staging, list(target.values()), activated, deactivated)
        commit.delete_partitions(self._directory, self._list_retried(deactivated))

    def _switch(
        self,
        staging: Path,
        target: list[Partition],
        activated: list[Partition],
        deactivated: list[Partition],
    ) -> None:
        has_changed_tables = any(partition.has_table for partition in (*activated, *deactivated))
        if has_changed_tables or not self._is_published(target):
            current = {*self._plan.pipeline.fingerprints}
            replaced = (record for partition in deactivated for record in partition.finished)
            published_table.stage_generation(
                self._directory,
                staging,
                self.schema,
                [partition.name for partition in target if partition.has_table],
                keeps_values=all(current.issuperset(r.stage_fingerprints) for r in replaced),
            )
        commit.switch_partitions(
            self._directory,
            staging,
            activated=activated,
            deactivated=deactivated,
            description=self.description,
        )

    def _list_retried(self, deactivated: list[Partition]) -> Iterator[str]:
        """Yield the partitions of failures that were retried, and hold nothing that is now lost.

        Otherwise an image that fails every night would add a partition every night.
        """
        if not (failed := [partition for partition in deactivated if not partition.has_table]):
            return
        successors = {
            (r.image, r.pipeline_id, r.input_fingerprint, r.mpp): r.stage_fingerprints
            for r in self._plan.iter_records()
        }
        for partition in failed:
            for record in partition.images:
                key = record.image, record.pipeline_id, record.input_fingerprint, record.mpp
                if key not in successors or not {*record.stage_fingerprints} <= {*successors[key]}:
                    break
            else:
                yield partition.name
