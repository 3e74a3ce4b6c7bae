"""Tasks that copy an image to OME-Zarr, and a run's labels into that copy."""

import functools
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from cellflow.arrays.box import Box
from cellflow.errors import ImageError
from cellflow.pipeline.config import compute_fingerprint
from cellflow.readers.opening import open_image
from cellflow.readers.sources import ArraySource
from cellflow.runner.tasks.sources import FILE_CHANGED, open_tiled_source
from cellflow.runner.tasks.worker_config import TaskContext
from cellflow.stages import Source
from cellflow.store import files, labels
from cellflow.store.ome_zarr import PyramidLayout
from cellflow.store.pixels import ImagePyramid, read_provenance
from cellflow.store.records import ImageRecord, Partition
from cellflow.store.results import get_label_window
from cellflow.store.run_directory import RunDirectory

_MAX_SINGLE_TASK_PIXELS = 2048**2  # one shard
_LEVEL_PROBE_MARGIN_PX = 8


@dataclass(frozen=True)
class ImageCopy:
    """The copy of `record`'s image at `target`. It is built in `partial_path` and then renamed.

    With `copy_source_levels`, the source's pyramid levels are copied. Otherwise the levels match
    those of the run's labels.
    """

    record: ImageRecord
    target: Path
    directory: RunDirectory
    copy_source_levels: bool

    @functools.cached_property
    def provenance(self) -> dict[str, str]:
        """Hashed, because a path may name a patient. Computable without the file's header."""
        record = self.record
        mpp_override = None if record.mpp == record.file_mpp else record.mpp
        pixels = compute_fingerprint(record.signature, record.scene, mpp_override)
        return {"pixels": pixels, "file": compute_fingerprint(record.path), "note": record.note}

    @property
    def work_directory(self) -> Path:
        return self.directory.get_work_directory(f"pixels-{compute_fingerprint(self.record.image)}")

    @property
    def partial_path(self) -> Path:
        return self.work_directory / self.provenance["pixels"]

    def is_up_to_date(self) -> bool:
        return read_provenance(self.target).get("pixels") == self.provenance["pixels"]


def begin_copy(context: TaskContext, copy: ImageCopy) -> tuple[ImagePyramid, list[tuple[int, Box]]]:
    """Return the pyramid and its missing shards. A small image is completed here."""
    record = copy.record
    context.watchdog.start_step(record.image, "reading the image")
    if not copy.partial_path.exists():
        files.remove_tree(copy.work_directory)  # of an earlier version of the file
        copy.partial_path.mkdir(parents=True)
    with _open_source(context, copy) as source:
        info = source.info
        if (info.height, info.width) != (record.height, record.width):
            raise ImageError(FILE_CHANGED)
        downsamples = info.downsamples if copy.copy_source_levels else (1.0,)
        levels = tuple((d, _measure_level(source, level)) for level, d in enumerate(downsamples))
        pyramid = ImagePyramid(copy.partial_path, levels, info.channels, info.dtype)
        shards = pyramid.list_missing_shards()
        if shards and record.height * record.width > _MAX_SINGLE_TASK_PIXELS:
            return pyramid, shards
        for level, shard in shards:
            _write_shard(context, copy, source, pyramid, level, shard)
    finish_copy(context, copy, pyramid)
    return pyramid, []


def copy_shard(
    context: TaskContext, copy: ImageCopy, pyramid: ImagePyramid, level: int, shard: Box
) -> None:
    with _open_source(context, copy) as source:
        _write_shard(context, copy, source, pyramid, level, shard)


def finish_copy(context: TaskContext, copy: ImageCopy, pyramid: ImagePyramid) -> None:
    context.watchdog.start_step(copy.record.image, "writing the metadata")
    pyramid.write_metadata(copy.record.mpp, copy.provenance, context.directory.scratch)


def copy_labels(
    context: TaskContext, partition: Partition, staging: Path, provenance: dict[str, str]
) -> None:
    """Write a labels group for the one image in `partition`, cropped if it is from a batch."""
    import zarr

    [record], scratch = partition.images, context.directory.scratch
    context.watchdog.start_step(record.image, "copying the labels")
    layout = PyramidLayout(record.height, record.width)
    for layer in map(labels.get_layer_name, record.regions):
        stored = context.directory.get_labels_path(partition.name) / layer
        if not partition.is_batch:
            shutil.copytree(stored, staging / layer)
            continue
        array = zarr.open_array(stored / "0", mode="r")
        image_labels = np.asarray(array[get_label_window(record).to_slices()])
        (staging / layer).mkdir()
        for shard in layout.list_shards():
            rasterize = functools.partial(_copy_window, image_labels)
            labels.write_label_shard(staging / layer, layout, shard, rasterize, scratch)
    labels.write_label_metadata(
        staging,
        layout,
        record.mpp,
        record.regions,
        scratch,
        has_parent_image=True,
        cellflow=provenance,
    )


def _copy_window(array: np.ndarray, out: np.ndarray, window: Box) -> None:
    out[: window.shape[0], : window.shape[1]] = array[window.to_slices()]


@contextmanager
def _open_source(context: TaskContext, copy: ImageCopy) -> Iterator[Source]:
    """Open a source with windowed reads. A small image without them is decoded into memory."""
    record = copy.record
    if record.height * record.width > _MAX_SINGLE_TASK_PIXELS:
        with open_tiled_source(context, record, copy.work_directory) as source:
            yield source
        return
    with open_image(record.path, record.scene) as source:
        if source.info.tiled:
            yield source
        else:
            pixels = source.read(0, 0, record.height, record.width)
            yield ArraySource(pixels, channels=source.info.channels)


def _measure_level(source: Source, level: int) -> PyramidLayout:
    """Writers round level sizes up or down, so the size is found by reading the last pixels."""
    size, margin = (source.info.height, source.info.width), _LEVEL_PROBE_MARGIN_PX
    if not level:
        return PyramidLayout(*size)
    while True:
        top, left = (max(int(n / source.info.downsamples[level]) - margin, 0) for n in size)
        height, width = source.read(top, left, 2 * margin, 2 * margin, level).shape[:2]
        if (min(height, width) and max(height, width) < 2 * margin) or margin > max(size):
            return PyramidLayout(top + height, left + width)
        margin *= 4


def _write_shard(
    context: TaskContext,
    copy: ImageCopy,
    source: Source,
    pyramid: ImagePyramid,
    level: int,
    shard: Box,
) -> None:
    def read_block(box: Box) -> np.ndarray:
        x, y = (round(edge * source.info.downsamples[level]) for edge in (box.left, box.top))
        context.watchdog.start_step(copy.record.image, f"the tile at x={x}, y={y}")
        return source.read(box.top, box.left, *box.shape, level)

    pyramid.write_shard(level, shard, read_block, context.directory.scratch)
