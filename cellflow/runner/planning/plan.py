"""The target state of a run directory, and the partitions that must be written to reach it."""

import copy
import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from cellflow.aggregate.chain import AggregatorChain
from cellflow.arrays.grid import Grid
from cellflow.errors import CellflowError
from cellflow.pipeline.config import compute_fingerprint
from cellflow.pipeline.resolved import ResolvedPipeline
from cellflow.runner.planning.input_roots import InputRoots
from cellflow.runner.planning.stored_results import StoredResults, Version
from cellflow.store import files, images_table
from cellflow.store.corrections import NOT_A_CELL, CorrectionLog
from cellflow.store.records import ImageRecord, Partition, compute_base_name, get_base_name
from cellflow.store.run_directory import RunDirectory
from cellflow.store.tables import (
    CLASS_SOURCE,
    PREDICTED_CLASS,
    ColumnTypes,
    TableSchema,
    read_result_columns,
)

_MIN_BATCH_PIXELS, _MAX_BATCH_PIXELS = 2**20, 2**24
_MIN_BATCH_IMAGES, _MAX_BATCH_IMAGES = 16, 1000
_MIN_BATCH_COUNT, _TARGET_BATCH_COUNT = 8, 64


@dataclass
class Plan:
    """When the run ends, the active partitions are `reused`, `copies` and `pending`.

    Attributes
    ----------
    reused : list of Partition
        Stored partitions, active or not, whose images all keep their results.
    copies : list of Partition
        New partitions that hold the results of a subset of a stored partition's images.
    pending : list of Partition
        New partitions whose images must be processed.
    modified : dict
        Stored partitions whose records have new file metadata, by name.
    listed : set of str
        The images that this run found in its inputs.
    new, restored : set of str
        The images of `pending`, and those whose results return from inactive partitions.
    moved : dict
        The previous name of each image whose file has moved, by its new name.
    """

    directory: RunDirectory
    pipeline: ResolvedPipeline
    input_roots: InputRoots
    stored: StoredResults
    reused: list[Partition] = field(default_factory=list)
    copies: list[Partition] = field(default_factory=list)
    pending: list[Partition] = field(default_factory=list)
    modified: dict[str, Partition] = field(default_factory=dict)
    listed: set[str] = field(default_factory=set)
    new: set[str] = field(default_factory=set)
    restored: set[str] = field(default_factory=set)
    moved: dict[str, str] = field(default_factory=dict)
    _result_columns: dict[tuple, ColumnTypes] = field(default_factory=dict)

    @cached_property
    def corrections(self) -> CorrectionLog:
        return CorrectionLog(self.directory)

    @cached_property
    def added_classes(self) -> list[str]:
        """The classes that only corrections assign. Read this once the plan has all its images."""
        own = {NOT_A_CELL, *self.pipeline.aggregation.schema.classes}
        return sorted(self._list_corrected_classes() - own)

    @cached_property
    def aggregation(self) -> AggregatorChain:
        """The pipeline's aggregators, with `added_classes`."""
        if not self.added_classes or self.pipeline.is_binding_deferred:
            return self.pipeline.aggregation
        return self.pipeline.bind_aggregators(self.added_classes)

    def compute_corrections_digest(self, record: ImageRecord) -> str:
        """Identify an image's corrections, followed by all else that its corrected totals need.

        Every image has columns for `added_classes`, and only the current pipeline can aggregate.
        """
        digest = self.corrections.compute_digest(record)
        if not (digest or self.added_classes):
            return ""
        is_current = record.stage_fingerprints == self.pipeline.fingerprints
        return f"{digest}/{compute_fingerprint(self.added_classes, is_current)}"

    def needs_correction(self, partition: Partition) -> bool:
        """Whether a partition's table has other corrections than the saved ones."""
        digest = self.compute_corrections_digest
        return any(record.corrections_digest != digest(record) for record in partition.finished)

    def _list_corrected_classes(self) -> set[str]:
        corrections = map(self.corrections.list_corrections, self.iter_records())
        return {item.class_name for items in corrections for item in items} - {""}

    @property
    def partitions(self) -> list[Partition]:
        return [*self.reused, *self.copies, *self.pending]

    def iter_records(self) -> Iterator[ImageRecord]:
        return (record for partition in self.partitions for record in partition.images)

    def add_stored(self, versions: Iterable[Version]) -> None:
        """Add the images that keep a stored result."""
        groups = defaultdict(list)
        for version in versions:
            groups[version.partition.name].append(version)
        for name, group in groups.items():
            partition, images = group[0].partition, {record.image for _, record in group}
            if name not in self.stored.active:
                self.restored |= images
            if len(images) == len(partition.images) and name not in self.stored.damaged:
                self.reused.append(partition)
                continue
            records = [copy.copy(record) for record in partition.images if record.image in images]
            subset = Partition("", partition.is_batch, partition.schema, records, name)
            subset.null_columns = partition.null_columns
            self.copies.append(subset)

    def add_pending(self, images: Sequence[tuple[ImageRecord, Partition | None, bool]]) -> None:
        """Add images to process, each with its source partition and whether it fits in a batch."""
        by_source: dict[str, list[ImageRecord]] = defaultdict(list)
        unassigned: list[ImageRecord] = []
        for record, source, is_small in images:
            self.new.add(record.image)
            if source.is_batch if source else is_small:
                (by_source[source.name] if source else unassigned).append(record)
            else:
                self.pending.append(
                    Partition("", False, "", [record], source.name if source else "")
                )
        self.pending += [Partition("", True, "", group, name) for name, group in by_source.items()]
        # Images that have already failed are kept apart, so that retrying them splits no batch.
        for status in ("due", "failed"):
            records = [record for record in unassigned if record.status == status]
            batches = _split_into_batches(records, len(self.listed))
            self.pending += [Partition("", True, "", batch) for batch in batches]

    def name_partitions(self) -> None:
        """Give each new partition a name that no stored one has."""
        parents = self.directory.records_directory, self.directory.history_directory
        taken = {name.removesuffix(".json") for p in parents for name in files.list_names(p)}
        # cells/ names its files by base name, and in format 1 a moved image kept its partition.
        published = {get_base_name(partition.name) for partition in self.reused}
        for partition in (*self.copies, *self.pending):
            names = [record.image for record in partition.images]
            while (base := compute_base_name(names, is_batch=partition.is_batch)) in published:
                names.append(base)
            candidates = (f"{base}.{index}" if index else base for index in itertools.count())
            partition.name = next(name for name in candidates if name not in taken)

    def build_schema(self) -> TableSchema:
        """Return the schema with the columns of all images, whichever pipeline gave them."""
        pipeline = self.pipeline
        outputs = self.aggregation.outputs
        aggregated = {column.name: column.name in outputs.categories for column in outputs.cells}
        own = {*pipeline.columns, *aggregated, *(["class"] if pipeline.classes else [])}
        retained = {
            name: is_text
            for partition in self._list_outdated()
            for name, is_text in self.get_result_columns(partition)
            if name not in own
        }
        # A copy needs the columns until its earlier corrections have been removed.
        copied = (record for partition in self.copies for record in partition.images)
        if self._list_corrected_classes() or any(record.corrections_digest for record in copied):
            retained |= {n: True for n in ("class", CLASS_SOURCE, PREDICTED_CLASS) if n not in own}
        covariates = {name for record in self.iter_records() for name in record.covariates}
        if collisions := sorted(covariates & {*own, *retained, *self.describe_totals()["totals"]}):
            raise CellflowError(
                f"the manifest's column '{collisions[0]}' is also a result column; rename it"
            )
        return TableSchema(
            tuple(pipeline.columns),
            tuple(pipeline.classes),
            tuple(sorted(covariates)),
            any(record.roi_digest for record in self.iter_records()),
            tuple(retained.items()),
            tuple(aggregated.items()),
        )

    def describe_totals(self) -> dict[str, list[str]]:
        """Return the result columns of images.csv and regions.csv, and those that hold text.

        They include the columns of earlier pipelines.
        """
        own, outputs = self.pipeline.total_names, self.aggregation.outputs
        image = dict.fromkeys([*own, *(column.name for column in outputs.image)])
        region = dict.fromkeys([*own, *(column.name for column in outputs.regions)])
        fixed = {*images_table.COLUMNS, *images_table.ROI_AREA_COLUMNS}
        if collisions := sorted(fixed & {*image, *region}):
            raise CellflowError(f"a stage produces the column '{collisions[0]}', which is reserved")
        text = outputs.categories.keys() & {*image, *region}
        for partition in self._list_outdated():
            for record in partition.finished:
                image |= dict.fromkeys(record.totals)
                for totals in record.roi_totals:
                    region |= dict.fromkeys(totals)
                for totals in record.totals, *record.roi_totals:
                    text.update(name for name, value in totals.items() if type(value) is str)
        for name in self.added_classes:
            image[f"count_{name}"] = region[f"count_{name}"] = None
        region.pop("cells", None)
        return {"totals": list(image), "region_totals": list(region), "text_totals": sorted(text)}

    def get_result_columns(self, partition: Partition) -> ColumnTypes:
        """Return the table columns that a reused or copied partition's own pipeline computed."""
        key = partition.schema, partition.null_columns
        if key not in self._result_columns:
            path = self.directory.get_table_path(partition.source or partition.name)
            columns = read_result_columns(path)
            self._result_columns[key] = tuple(c for c in columns if c[0] not in key[1])
        return self._result_columns[key]

    def _list_outdated(self) -> list[Partition]:
        """Return the partitions that hold results of another pipeline, in a stable order."""
        outdated = filter(self.is_outdated, (*self.reused, *self.copies))
        return sorted(outdated, key=lambda partition: partition.images[0].image)

    def is_outdated(self, partition: Partition) -> bool:
        """Whether a stored partition holds results of another pipeline."""
        current = self.pipeline.fingerprints
        return any(record.stage_fingerprints != current for record in partition.finished)

    def count_pending_pixels(self, records: Iterable[ImageRecord]) -> int:
        """Count the working pixels of the records that are pending."""
        working_mpp = self.pipeline.pipeline.working_mpp
        pending = (record for record in records if record.status == "due")
        return sum(Grid.from_mpp(r.height, r.width, r.mpp, working_mpp).box.area for r in pending)


def _split_into_batches(
    records: Sequence[ImageRecord], job_image_count: int
) -> Iterator[list[ImageRecord]]:
    """Group small images. A batch's end depends only on its own images and on the job's size.

    So a resumed run forms the same batches, with any number of workers. Tiny images form fewer
    batches, because writing a batch's files would cost as much as analysing them.
    """
    target_size, max_size = (
        min(max(job_image_count // count, _MIN_BATCH_IMAGES), _MAX_BATCH_IMAGES)
        for count in (_TARGET_BATCH_COUNT, _MIN_BATCH_COUNT)
    )
    batch: list[ImageRecord] = []
    pixel_count = 0
    for record in records:
        batch.append(record)
        pixel_count += record.height * record.width if record.status == "due" else 0
        size_limit = target_size if pixel_count >= _MIN_BATCH_PIXELS else max_size
        if len(batch) >= size_limit or pixel_count >= _MAX_BATCH_PIXELS:
            yield batch
            batch, pixel_count = [], 0
    if batch:
        yield batch
