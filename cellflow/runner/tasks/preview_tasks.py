"""The task that makes the report's previews from a partition's committed results."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from cellflow.errors import CellflowError
from cellflow.processing.resampled_image import ResampledImage
from cellflow.readers.opening import open_image
from cellflow.report.previews import build_preview_script
from cellflow.report.stored_cells import PartitionCells
from cellflow.runner.failures import TaskError
from cellflow.runner.tasks.sources import compute_input_signature, decoded_images, open_tiled_source
from cellflow.runner.tasks.worker_config import TaskContext
from cellflow.store import commit
from cellflow.store.checkpoints import get_checkpoint_name
from cellflow.store.records import ImageRecord, Partition

PREVIEW_STEP = "making previews"


def write_previews(context: TaskContext, partition: Partition, staging: Path) -> list[tuple]:
    """Stage the previews file, and return the `preview_metrics` of each finished image."""
    directory, pipeline = context.directory, context.pipeline
    get_signature = functools.cache(compute_input_signature)

    @contextmanager
    def open_pixels(record: ImageRecord) -> Iterator[ResampledImage]:
        if cached_source := decoded_images.pop_source(record):
            yield ResampledImage(cached_source, record.grid)
            return
        context.watchdog.start_step("", PREVIEW_STEP)
        if get_signature(record.path, pipeline) != record.signature:
            raise CellflowError("the file has changed since it was analysed")
        if partition.is_batch:
            source_context = open_image(record.path, record.scene)
        else:
            work_directory = directory.get_work_directory(get_checkpoint_name(partition))
            source_context = open_tiled_source(context, record, work_directory)
        with source_context as source:
            yield ResampledImage(source, record.grid)

    context.watchdog.start_step("", PREVIEW_STEP)
    flagged_classes = context.config.flagged_classes or ()
    earlier_paths = [
        directory.get_previews_path(n) for n in (partition.source, partition.name) if n
    ]
    try:
        cells = PartitionCells(directory, partition, pipeline, flagged_classes)
        script, metrics = build_preview_script(partition, cells, open_pixels, earlier_paths)
        directory.write(staging / commit.PREVIEWS, script)
    except OSError as error:  # even a full disk fails only the previews
        raise TaskError(error.strerror or str(error)) from None
    finally:
        for record in partition.images:  # release the images that were not needed
            decoded_images.pop_source(record)
    return metrics
