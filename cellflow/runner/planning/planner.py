"""Compare the inputs with the stored results, and choose a result for every image."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

from cellflow.arrays.grid import check_mpp
from cellflow.errors import CellflowError
from cellflow.pipeline.resolved import FIXED_COLUMNS, ResolvedPipeline
from cellflow.processing.process_tile import choose_tile_size
from cellflow.readers.discovery import Listing
from cellflow.runner.failures import TaskError
from cellflow.runner.input_options import UNKNOWN_REGIONS, InputOptions, InputOptionsResolver
from cellflow.runner.options import RunOptions
from cellflow.runner.planning.input_roots import InputRoots
from cellflow.runner.planning.inputs import NamedFile, name_files
from cellflow.runner.planning.moves import find_moved_files
from cellflow.runner.planning.plan import Plan
from cellflow.runner.planning.probing import ContentDigests, Probe, read_ctime
from cellflow.runner.planning.stored_results import StoredResults, Version
from cellflow.runner.tasks.sources import compute_input_signature
from cellflow.stages import ImageInfo
from cellflow.store import images_table
from cellflow.store.records import ImageRecord, Partition
from cellflow.store.run_directory import RunDirectory

if TYPE_CHECKING:
    from cellflow.runner.planning.roi_files import RoiFiles, RoiNames

_RESERVED_COLUMNS = {*FIXED_COLUMNS, *images_table.COLUMNS}

type Prober = Callable[[Sequence[str], ContentDigests], Sequence[Probe]]
"""Returns the headers of files. It may add their digests to its second argument."""


@dataclass(slots=True)
class _InputFile:
    """A listed file with its active results. `signature` is "" if the file is unreachable."""

    file: NamedFile
    current: list[Version]
    signature: str = ""
    ctime_ns: int = 0


class Planner:
    """Builds a `Plan`. It writes only the ROIs of --regions, and with `dry_run` nothing."""

    def __init__(
        self,
        directory: RunDirectory,
        pipeline: ResolvedPipeline,
        options: RunOptions,
        resolver: InputOptionsResolver,
        *,
        dry_run: bool = False,
    ) -> None:
        self._directory, self._pipeline, self._options = directory, pipeline, options
        self._resolver, self._dry_run = resolver, dry_run
        self._stored, self._digests = StoredResults(directory), ContentDigests()
        versions = chain.from_iterable(self._stored.by_source.values())
        self._pipeline = pipeline = pipeline.with_panel(record.channels for _, record in versions)
        self._plan = Plan(directory, pipeline, InputRoots.load(directory), self._stored)
        self._is_new_pipeline = directory.read_description().get("recipe") != pipeline.id
        self._root_options: dict[str, InputOptions] = {}
        self._roi_files: dict[str, RoiFiles] = {}
        self._selected: list[Version] = []
        self._pending: list[tuple[ImageRecord, Partition | None, bool]] = []
        self._file_names: set[str] = set()
        self._rejected: list[ImageRecord] = []

    def build_plan(
        self, listings: Mapping[str, Listing], prober: Prober, removed: Collection[str] = ()
    ) -> Plan:
        """Plan a run of `listings`. The images named in `removed` leave the directory."""
        plan, inputs = self._plan, self._list_files(listings)
        names = {item.file.name for item in inputs}
        unlisted = {name: v for name, v in self._stored.by_source.items() if name not in names}
        self._resolve_options(listings, inputs, [*names, *unlisted])
        self._file_names = names | unlisted.keys()
        self._attach_moved_results(inputs, unlisted)
        self._digests.prefetch(item.file.path for item in inputs if _needs_digest(item))
        changed = [item for item in inputs if not self._keep_current(item)]
        probes = prober([item.file.path for item in changed], self._digests)
        infos = chain.from_iterable(probe for probe in probes if not isinstance(probe, TaskError))
        self._pipeline = plan.pipeline = self._pipeline.with_panel(info.channels for info in infos)
        for item, probe in zip(changed, probes, strict=True):
            self._add_changed_file(item, probe)
        if self._rejected and len(self._rejected) == len(plan.listed):
            raise CellflowError(f"{self._rejected[0].image}: {self._rejected[0].error}")
        for versions in unlisted.values():
            self._selected += [self._select_absent(version, None) for version in versions]
        plan.add_stored(
            version for version in self._selected if version.record.image not in removed
        )
        plan.add_pending(self._pending)
        plan.name_partitions()
        return plan

    def get_roi_files(self, input_root: str) -> RoiFiles | None:
        return self._roi_files.get(self._root_options[input_root].regions or "")

    @cached_property
    def _roi_names(self) -> RoiNames:
        from cellflow.runner.planning.roi_files import RoiNames

        return RoiNames(r for partition in self._stored.active.values() for r in partition.images)

    def _list_files(self, listings: Mapping[str, Listing]) -> list[_InputFile]:
        by_source, roots = self._stored.by_source, self._plan.input_roots
        records = {name: versions[0].record for name, versions in by_source.items()}
        roots.match_new_roots(listings, records, self._is_same_file)
        names_by_path = {record.path: name for name, record in records.items()}
        inputs: dict[str, _InputFile] = {}
        for file in name_files(listings, roots):
            if file.name not in by_source and file.path in names_by_path:
                file = file._replace(name=names_by_path[file.path])  # listed by another input
            item = _InputFile(file, by_source.get(file.name, []))
            if inputs.setdefault(file.name, item) is item:
                item.ctime_ns = read_ctime(file.path)
                item.signature = self._compute_signature(file.path)
        return list(inputs.values())

    def _compute_signature(self, path: str) -> str:
        try:
            return compute_input_signature(path, self._pipeline)
        except OSError:
            return ""

    def _is_same_file(self, path: str, record: ImageRecord) -> bool:
        """Whether a file at a new path is the record's, though perhaps with a new time."""
        if record.content_digest and self._digests[path]:
            return self._digests[path] == record.content_digest
        is_unchanged = self._compute_signature(path) == record.signature
        return is_unchanged and self._digests.matches_record(path, record)

    def _resolve_options(
        self, roots: Collection[str], inputs: Sequence[_InputFile], sources: Sequence[str]
    ) -> None:
        stored: dict[str, list[tuple[float | None, ImageRecord]]] = {
            self._plan.input_roots.get_first_path(root): [] for root in roots
        }
        for item in inputs:
            self._merge_manifest_values(item)
            stored[item.file.input_root] += [(item.file.mpp, record) for _, record in item.current]
        for root, records in stored.items():
            options = self._resolver.resolve(root, self._pipeline.id, records)
            if (path := options.regions) and path not in self._roi_files:
                if path == UNKNOWN_REGIONS or not Path(path).exists():
                    options = options._replace(regions=UNKNOWN_REGIONS)
                else:
                    from cellflow.runner.planning.roi_files import RoiFiles

                    directory = None if self._dry_run else self._directory
                    self._roi_files[path] = RoiFiles(path, sources, directory, self._roi_names)
            self._root_options[root] = options

    def _merge_manifest_values(self, item: _InputFile) -> None:
        """Rename reserved columns. A file that no manifest lists keeps its last manifest's row."""
        file = item.file
        if file.covariates:
            covariates = {
                f"manifest_{name}" if name.lower() in _RESERVED_COLUMNS else name: value
                for name, value in file.covariates.items()
            }
            file = file._replace(covariates=covariates)
        if item.current and not (file.is_from_manifest or self._resolver.reset):
            record = item.current[0].record
            file = file._replace(
                mpp=record.manifest_mpp, covariates=record.covariates | file.covariates
            )
        item.file = file

    def _attach_moved_results(
        self, inputs: Sequence[_InputFile], unlisted: dict[str, list[Version]]
    ) -> None:
        """Only this run's roots count: the files of other roots may merely be unmounted."""
        first_versions = (versions[0] for versions in unlisted.values())
        if missing := [v for v in first_versions if v.record.input_root in self._root_options]:
            new = {item.file.name: item for item in inputs if not item.current}
            new_files = [(item.file, item.signature) for item in new.values()]
            for old_name, name in list(find_moved_files(missing, new_files, self._digests)):
                new[name].current = unlisted.pop(old_name)
                self._merge_manifest_values(new[name])

    def _keep_current(self, item: _InputFile) -> bool:
        """Select stored results for a file whose header need not or cannot be read."""
        if not item.current:
            return False
        first = item.current[0].record
        if not item.signature and first.height:
            self._selected += [self._select_absent(version, item.file) for version in item.current]
            return True
        if first.stage_fingerprints:
            self._check_name_collision(item, first)
        is_complete = len(item.current) == first.scene_count and first.source == item.file.name
        if not (is_complete and all(self._is_up_to_date(v, item) for v in item.current)):
            return False
        for version in item.current:
            self._select_listed(version, item)
        return True

    def _check_name_collision(self, item: _InputFile, record: ImageRecord) -> None:
        file = item.file
        if file.input_root == record.input_root or self._has_same_content(item, record):
            return
        if Path(file.path).resolve() != Path(record.path).resolve():
            raise CellflowError(
                f"'{file.name}' in this run directory came from {record.input_root}, and "
                f"{file.path} would replace its results; rename the file, or choose another --out"
            )

    def _has_same_content(self, item: _InputFile, record: ImageRecord) -> bool:
        if record.signature != item.signature:
            return False
        is_untouched = (record.path, record.ctime_ns) == (item.file.path, item.ctime_ns)
        return is_untouched or self._digests.matches_record(item.file.path, record)

    def _get_roi_digest(
        self, options: InputOptions, image: ImageRecord, current: Sequence[Version]
    ) -> str | TaskError:
        if options.regions != UNKNOWN_REGIONS:
            roi_files = self._roi_files.get(options.regions or "")
            return roi_files.get_digest(image) if roi_files else ""
        for _, record in current:
            if record.scene == image.scene and record.roi_digest:
                return record.roi_digest
        return TaskError("the directory's --regions path is missing or unknown; give it again")

    def _is_up_to_date(self, version: Version, item: _InputFile) -> bool:
        """Whether a stored result is what processing the file would give."""
        (partition, record), file = version, item.file
        options = self._root_options[file.input_root]
        if partition.name in self._stored.damaged or not self._has_same_content(item, record):
            return False
        mpp = options.resolve_mpp(file.mpp, record.file_mpp)
        if (record.mpp, record.covariates) != (mpp, file.covariates):
            return False
        # An image without a size could not be read, whatever its ROIs are.
        if record.height:
            moved = replace(record, source=file.name, path=file.path)
            roi_digest = self._get_roi_digest(options, moved, item.current)
            if roi_digest != record.roi_digest:
                return isinstance(roi_digest, TaskError) and roi_digest.message == record.error
        if record.status == "done":
            is_same_stages = record.stage_fingerprints == self._pipeline.fingerprints
            return is_same_stages and self._is_calibration_current(record)
        is_same_pipeline = record.pipeline_id == self._pipeline.id
        return record.permanent and is_same_pipeline and not self._options.retry_failed

    def _is_calibration_current(self, record: ImageRecord) -> bool:
        """Whether a stored result has the value range and the scale that the model needs."""
        training = self._pipeline.pipeline.training
        if not (training.values or training.model or "_for_model" in record.calibration):
            return True  # the common case, without parsing
        return training.is_record_current(record.get_calibration(), record.scale)

    def _select_listed(self, version: Version, item: _InputFile) -> None:
        self._update_file_metadata(version, item)
        self._plan.listed.add(version.record.image)
        self._selected.append(version)

    def _update_file_metadata(self, version: Version, item: _InputFile) -> None:
        """Record the present path of an unchanged file, so that its content is not read again."""
        (partition, record), file = version, item.file
        metadata = file.path, item.ctime_ns, file.mpp
        if (record.path, record.ctime_ns, record.manifest_mpp) != metadata:
            record.path, record.ctime_ns, record.manifest_mpp = metadata
            record.content_digest = record.content_digest or self._digests[file.path]
            if partition.name not in self._stored.damaged:
                self._plan.modified[partition.name] = partition

    def _select_absent(self, current: Version, file: NamedFile | None) -> Version:
        """Choose among the stored results of an image whose file is not available.

        In order of preference: the result that this command would compute, the one that was active
        when the directory last had this pipeline, and the active one.
        """
        record = current.record
        if self._matches_command(record, current, file, record.input_root):
            return current
        # The signature is no test of content here, because it depends on the segmenter.
        versions = [
            Version(partition, stored)
            for partition, stored in self._stored.find_versions(record.names)
            if len({stored.content_digest, record.content_digest} - {""}) < 2
            and (stored.image == record.image or stored.source not in self._file_names)
        ]
        for version in versions:
            if self._matches_command(version.record, current, file, version.record.input_root):
                return version
        for version in versions[1:] if self._is_new_pipeline else ():
            if version.partition.deactivated_from == self._pipeline.id:
                return version
        return current

    def _matches_command(
        self, record: ImageRecord, current: Version, file: NamedFile | None, input_root: str
    ) -> bool:
        """Whether an absent image's stored result has this command's pipeline and options."""
        if record.status != "done" or record.stage_fingerprints != self._pipeline.fingerprints:
            return False
        active = current.record
        if record.covariates != (file or active).covariates:
            return False
        options = self._root_options.get(file.input_root if file else input_root)
        if options is None:
            return (record.mpp, record.roi_digest) == (active.mpp, active.roi_digest)
        if record.mpp != options.resolve_mpp(
            file.mpp if file else record.manifest_mpp, record.file_mpp
        ):
            return False
        roi_digest = self._get_roi_digest(options, record, [current])
        # The ROI file may have left together with the image.
        is_unknown = isinstance(roi_digest, TaskError)
        return bool(record.roi_digest) if is_unknown else record.roi_digest == roi_digest

    def _add_changed_file(self, item: _InputFile, probe: Probe) -> None:
        file, current = item.file, {version.record.scene: version for version in item.current}
        for version in item.current:
            if version.record.source == file.name and self._has_same_content(item, version.record):
                self._update_file_metadata(version, item)
        template = ImageRecord(
            *(file.name, file.name, file.path, item.signature),
            input_root=file.input_root,
            covariates=file.covariates,
            pipeline_id=self._pipeline.id,
            manifest_mpp=file.mpp,
            content_digest=self._digests[file.path],
            ctime_ns=item.ctime_ns,
        )
        # The images of a file that has become unreadable keep their names.
        infos: Sequence[ImageInfo | None] = [None] * max(len(current), 1)
        scenes = list(current) or [""]
        if not isinstance(probe, TaskError):
            infos, scenes = probe, [info.scene for info in probe]
        for scene, info in zip(scenes, infos, strict=True):
            name = f"{file.name}#{scene}" if scene else file.name
            record = replace(template, image=name, scene=scene, scene_count=len(scenes))
            if previous := current.get(scene):
                record.former_names = tuple(n for n in previous.record.names if n != name)
                if previous.record.image != name:
                    self._plan.moved[name] = previous.record.image
            if info is None and isinstance(probe, TaskError):
                record.mark_failed(probe.message, permanent=probe.permanent)
            self._add_image(record, info, item)

    def _add_image(self, record: ImageRecord, info: ImageInfo | None, item: _InputFile) -> None:
        """Restore a stored result that is up to date, or else add the image as pending."""
        for version in self._stored.find_versions([record.image]):
            if self._is_up_to_date(version, item):
                self._select_listed(version, item)
                return
        self._plan.listed.add(record.image)
        options = self._root_options[record.input_root]
        record.file_mpp = info.mpp if info else None
        record.mpp = options.resolve_mpp(record.manifest_mpp, record.file_mpp)
        is_small = True
        if info:
            record.height, record.width, record.note = info.height, info.width, info.note
            record.channels = info.channels
            is_small = self._check_image(record, info)
            roi_digest = self._get_roi_digest(options, record, item.current)
            if isinstance(roi_digest, TaskError):
                record.mark_failed(roi_digest.message, permanent=False)
            else:
                record.roi_digest = roi_digest
        if record.status == "due":
            self._pending.append((record, self._reuse_stages(record, item), is_small))
        else:
            self._pending.append((record, None, True))

    def _check_image(self, record: ImageRecord, info: ImageInfo) -> bool:
        """Fail an image that the pipeline cannot apply to. Return whether it fits in one tile."""
        try:
            check_mpp(record.mpp)
            grid = self._pipeline.grid(record.height, record.width, record.mpp)
            self._pipeline.covariates(record.covariates)
            self._pipeline.pipeline.training.check_channels(info.channels)
            tile_size = choose_tile_size(self._pipeline, info, grid.scale, self._options.tile_size)
        except CellflowError as error:
            record.mark_failed(str(error), permanent=True)
            self._rejected.append(record)
            return True
        return max(grid.box.shape) <= tile_size

    def _reuse_stages(self, record: ImageRecord, item: _InputFile) -> Partition | None:
        """Give a pending record the most stage results that a stored version has for it."""
        fingerprints, model = self._pipeline.tile_fingerprints, self._pipeline.model

        def list_valid_stages(stored: ImageRecord) -> tuple[str, ...]:
            reads_other_row = (
                model and model.card.covariates and stored.covariates != record.covariates
            )
            required = fingerprints[:-1] if reads_other_row else fingerprints
            return tuple(filter(required.__contains__, stored.stage_fingerprints))

        candidates = [
            Version(partition, stored)
            for partition, stored in self._stored.find_versions(record.names)
            if fingerprints[0] in stored.stage_fingerprints
            and (stored.mpp, stored.roi_digest) == (record.mpp, record.roi_digest)
            and self._has_same_content(item, stored)
            and self._is_calibration_current(stored)
        ]
        if not candidates:
            return None
        partition, stored = max(candidates, key=lambda v: len(list_valid_stages(v.record)))
        record.stage_fingerprints, record.regions = list_valid_stages(stored), stored.regions
        record.scale, record.row_count = stored.scale, stored.row_count
        record.tile_count, record.roi_areas = stored.tile_count, stored.roi_areas
        record.specimen_fraction, record.calibration = stored.specimen_fraction, stored.calibration
        record.tissue_mask_digest = stored.tissue_mask_digest
        return partition


def _needs_digest(item: _InputFile) -> bool:
    """Whether only its content can show that a file is unchanged."""
    if not item.current:
        return False
    record = item.current[0].record
    is_untouched = (record.path, record.ctime_ns) == (item.file.path, item.ctime_ns)
    return record.signature == item.signature and not is_untouched
