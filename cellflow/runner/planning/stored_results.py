"""An index of every stored version of every image's results."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import NamedTuple

from cellflow.store import commit, files
from cellflow.store.records import ImageRecord, Partition
from cellflow.store.run_directory import RunDirectory


class Version(NamedTuple):
    """One stored result of an image."""

    partition: Partition
    record: ImageRecord


class StoredResults:
    """The active partitions, and on demand the inactive ones.

    Attributes
    ----------
    by_source : dict
        The active version of each image, grouped by file name.
    damaged : set of str
        The partitions with deleted files. Their records are corrected in memory.
    """

    def __init__(self, directory: RunDirectory) -> None:
        self._directory = directory
        self.damaged: set[str] = set()
        self.active = {partition.name: partition for partition in self._load(inactive=False)}
        self.by_source: dict[str, list[Version]] = {}
        for version in _list_versions(self.active.values()):
            self.by_source.setdefault(version.record.source, []).append(version)

    @cached_property
    def _by_image(self) -> dict[str, list[Version]]:
        inactive = sorted(self._load(inactive=True), key=lambda item: -item.deactivated_at)
        by_image = defaultdict(list)
        for version in _list_versions([*self.active.values(), *inactive]):
            by_image[version.record.image].append(version)
        return by_image

    def find_versions(self, names: Iterable[str]) -> list[Version]:
        """Return the versions under each name: the active one, then the most recently active."""
        return [version for name in names for version in self._by_image.get(name, ())]

    def _load(self, *, inactive: bool) -> list[Partition]:
        directory = self._directory
        partitions = commit.load_partitions(directory, inactive=inactive)
        labels_parent = directory.history_directory if inactive else directory.labels_directory
        labels = set(files.list_names(labels_parent))
        masks = set(files.list_names(directory.state / "masks"))
        for partition in partitions:
            has_masks = f"{partition.name}.parquet" in masks
            has_table = files.path_exists(directory.get_table_path(partition.name))
            if partition.has_table and partition.name not in labels:
                self.damaged.add(partition.name)
            if partition.has_masks > has_masks or partition.has_table > has_table:
                self.damaged.add(partition.name)
                for record in partition.finished:
                    record.mark_failed("its results were deleted", permanent=False)
                for record in () if has_masks else partition.images:
                    record.stage_fingerprints, record.row_count = (), 0
        return partitions


def _list_versions(partitions: Iterable[Partition]) -> Iterator[Version]:
    return (Version(partition, record) for partition in partitions for record in partition.images)
