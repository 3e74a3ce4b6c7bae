"""Opens a record's image on a worker, and detects changes to its file."""

import math
import threading
import uuid
from collections.abc import Generator, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path

import numpy as np

from cellflow.errors import CellflowError, ImageError
from cellflow.pipeline.config import compute_fingerprint
from cellflow.pipeline.resolved import ResolvedPipeline
from cellflow.processing.image_stats import ImageStats, iter_stats_phases
from cellflow.processing.resampled_image import ResampledImage
from cellflow.readers.opening import open_image
from cellflow.readers.paths import as_path
from cellflow.readers.qupath_frame import QuPathFrame
from cellflow.readers.selection import get_reader_id, get_suffixes
from cellflow.readers.signatures import compute_signature
from cellflow.readers.sources import ArraySource
from cellflow.runner.tasks.worker_config import TaskContext
from cellflow.stages import Segmenter, Source
from cellflow.store import aggregation, files
from cellflow.store.ome_zarr import CHUNK_SIZE, ShardedArray
from cellflow.store.records import ImageRecord
from cellflow.store.rois import load_rois
from cellflow.store.run_directory import RunDirectory

FILE_CHANGED = "the file changed while it was being read"
_MAX_CHUNKS_PER_SHARD = 32
_MAX_CACHED_BYTES = 2**27


def compute_input_signature(path: str, pipeline: ResolvedPipeline | None = None) -> str:
    """Return a signature of the file, its reader, and the companions that `pipeline` reads."""
    signature = f"{compute_signature(path)}-{get_reader_id(path)}"
    if pipeline is None or type(pipeline.segmenter).companions is Segmenter.companions:
        return signature
    try:
        companions = pipeline.segmenter.companions(as_path(path))
        return compute_fingerprint(
            signature, {name: compute_signature(str(file)) for name, file in companions.items()}
        )
    except Exception:  # reported when the image is opened
        return signature


def check_unchanged(record: ImageRecord, pipeline: ResolvedPipeline) -> None:
    """Multi-scene files are skipped, for speed. The next run detects their changes."""
    if record.scene_count > 1:
        return
    if compute_input_signature(record.path, pipeline) != record.signature:
        raise CellflowError(FILE_CHANGED)


def has_stored_masks(pipeline: ResolvedPipeline, record: ImageRecord) -> bool:
    return pipeline.fingerprints[0] in record.stage_fingerprints


def iter_record_stats(
    context: TaskContext, record: ImageRecord, image: ResampledImage
) -> Generator[None, None, ImageStats]:
    """Compute the statistics of a record's image in phases. Stored masks keep their scale."""
    return iter_stats_phases(
        image,
        context.pipeline.pipeline,
        load_rois(context.directory, record),
        file_mpp=record.file_mpp,
        keep_scale=has_stored_masks(context.pipeline, record),
    )


def store_image_stats(directory: RunDirectory, record: ImageRecord, stats: ImageStats) -> None:
    # Stored masks keep the estimate that determined their scale.
    previous = {k: v for k, v in record.get_calibration().items() if k == "nucleus_px"}
    record.set_calibration(stats.calibration.summary | previous)
    record.specimen_fraction, record.roi_areas = stats.tissue_fraction, stats.roi_areas
    if specimen := stats.specimen_mask:
        digest = aggregation.save_tissue_mask(directory, specimen.mask, specimen.downsample)
        record.tissue_mask_digest = digest


@contextmanager
def open_resampled_image(
    pipeline: ResolvedPipeline,
    record: ImageRecord,
    source_context: AbstractContextManager[Source] | None = None,
) -> Iterator[ResampledImage]:
    """Open an image and its companions. `source_context` replaces the image's own file."""
    path, grid = as_path(record.path), pipeline.grid(record.height, record.width, record.mpp)
    if has_stored_masks(pipeline, record):
        grid = record.grid
    with ExitStack() as stack:
        source = stack.enter_context(source_context or open_image(record.path, record.scene))
        companions: dict[str, ResampledImage | bytes] = {}
        for name, file in pipeline.segmenter.companions(path).items():
            if not file.name.lower().endswith(get_suffixes()):
                data = file.read_bytes()
                if file.suffix.lower() == ".geojson":
                    data = QuPathFrame.from_image(path, record.scene).convert_geojson(data)
                companions[name] = data
                continue
            companion = stack.enter_context(open_image(file))
            if (companion.info.height, companion.info.width) != (record.height, record.width):
                raise ImageError(
                    f"{file.name} is {companion.info.width} x {companion.info.height} pixels, "
                    f"which is not the image's size of {record.width} x {record.height}"
                )
            companions[name] = ResampledImage(companion, grid)
        yield ResampledImage(source, grid, companions)


@contextmanager
def open_tiled_source(
    context: TaskContext, record: ImageRecord, work_directory: Path
) -> Iterator[Source]:
    """Open a source with windowed reads: the file, or else a Zarr copy in `work_directory`."""
    path = work_directory / f"{compute_fingerprint(record.signature)}.zarr"
    if not path.exists():
        with open_image(record.path, record.scene) as source:
            if source.info.tiled:
                yield source
                return
            work_directory.mkdir(exist_ok=True)
            _copy_to_zarr(context, record, source, path)
    import zarr

    array = zarr.open_array(path, mode="r")
    attributes: dict = dict(array.attrs)
    yield ArraySource(array, channels=tuple(attributes["channels"]))


def _copy_to_zarr(context: TaskContext, record: ImageRecord, source: Source, path: Path) -> None:
    info, scratch = source.info, context.directory.scratch
    shard_width = CHUNK_SIZE * min(math.ceil(info.width / CHUNK_SIZE), _MAX_CHUNKS_PER_SHARD)
    depth = len(info.channels)
    array = ShardedArray(
        scratch / uuid.uuid4().hex,
        "yxc",
        (info.height, info.width, depth),
        info.dtype,
        (CHUNK_SIZE, CHUNK_SIZE, depth),
        (CHUNK_SIZE, shard_width, depth),
    )
    try:
        array.write_metadata(scratch, channels=info.channels)
        for row, band in enumerate(source.bands(CHUNK_SIZE)):
            context.watchdog.start_step(record.image, f"copying row {row * CHUNK_SIZE} into Zarr")
            for column, left in enumerate(range(0, info.width, shard_width)):
                with array.open_shard((row, column, 0), scratch) as writer:
                    writer.write_block(band[:, left : left + shard_width], (0, 0, 0))
        if not path.exists():
            array.path.rename(path)
    finally:
        files.remove_tree(array.path)


class DecodedImageCache:
    """Whole decoded images, so that a later task on the same worker need not decode them again.

    The oldest entries are evicted first.
    """

    def __init__(self) -> None:
        self._entries: dict[tuple[str, ...], tuple[np.ndarray, tuple[str, ...]]] = {}
        self._byte_count, self._lock = 0, threading.Lock()

    @contextmanager
    def open_source(self, record: ImageRecord) -> Iterator[Source]:
        """Open the image's file. A read of the whole image is added to the cache."""
        with open_image(record.path, record.scene) as source:
            yield _CachingSource(source, self, record)

    def add_image(self, record: ImageRecord, pixels: np.ndarray, channels: tuple[str, ...]) -> None:
        self.pop_source(record)
        with self._lock:
            self._entries[record.path, record.scene, record.signature] = pixels, channels
            self._byte_count += pixels.nbytes
            while self._byte_count > _MAX_CACHED_BYTES:
                self._byte_count -= self._entries.pop(next(iter(self._entries)))[0].nbytes

    def pop_source(self, record: ImageRecord) -> Source | None:
        with self._lock:
            entry = self._entries.pop((record.path, record.scene, record.signature), None)
            self._byte_count -= entry[0].nbytes if entry else 0
        return entry and ArraySource(entry[0], channels=entry[1])


class _CachingSource(Source):
    def __init__(self, source: Source, cache: DecodedImageCache, record: ImageRecord) -> None:
        self.info, self._source, self._cache, self._record = source.info, source, cache, record

    def read(self, top: int, left: int, height: int, width: int, level: int = 0) -> np.ndarray:
        pixels = self._source.read(top, left, height, width, level)
        if pixels.shape[:2] == (self.info.height, self.info.width):
            self._cache.add_image(self._record, pixels, self.info.channels)
        return pixels


decoded_images = DecodedImageCache()
