"""Tasks for an image of several tiles: plan the tiles, process them, and merge their results."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cellflow.arrays.box import Box
from cellflow.arrays.cell_batch import CellBatch
from cellflow.pipeline.config import compute_fingerprint
from cellflow.processing.image_stats import ImageStats, run_stats_phases
from cellflow.processing.process_tile import choose_tile_size, list_tiles, process_tile
from cellflow.processing.rasterize import LabelRasterizer
from cellflow.processing.resampled_image import ResampledImage
from cellflow.runner.tasks.sources import (
    check_unchanged,
    has_stored_masks,
    iter_record_stats,
    open_resampled_image,
    open_tiled_source,
    store_image_stats,
)
from cellflow.runner.tasks.worker_config import TaskContext
from cellflow.store import commit, files, masks
from cellflow.store.checkpoints import (
    TileCheckpoints,
    get_checkpoint_name,
    get_tile_file_name,
    read_checkpoint,
    write_checkpoint,
)
from cellflow.store.partition_writer import PartitionWriter
from cellflow.store.records import ImageRecord, Partition
from cellflow.store.rois import load_rois

_TILE_SIZE_WITHOUT_PIXELS = 4096


class PendingTile(NamedTuple):
    """`other_checkpoint` names a checkpoint of this tile with the same segmenter, or is empty."""

    core: Box
    other_checkpoint: str


@dataclass(frozen=True)
class Tiling:
    """`record` is the image's record as it will be once `pending_tiles` are done and merged."""

    record: ImageRecord
    checkpoints: TileCheckpoints
    pending_tiles: list[PendingTile]


def plan_tiles(context: TaskContext, partition: Partition) -> Tiling:
    """Compute the image statistics, and list the tiles that have no checkpoint."""
    record, pipeline = replace(partition.images[0]), context.pipeline
    work_directory = _prepare_work_directory(context, partition)
    grid, tile_size = record.grid, _TILE_SIZE_WITHOUT_PIXELS
    rois = load_rois(context.directory, record)
    if pipeline.needs_pixels(record.stage_fingerprints):
        context.watchdog.start_step(record.image)
        with _open_slide(context, partition) as image:
            info, grid = image.source.info, image.grid
            if not (stats_path := _get_stats_path(context, partition)).exists():
                context.watchdog.start_step(record.image, "computing image statistics")
                stats = run_stats_phases(iter_record_stats(context, record, image))
                context.directory.write(stats_path, stats.to_bytes())
        stats = ImageStats.from_bytes(stats_path.read_bytes())
        store_image_stats(context.directory, record, stats)
        grid = replace(grid, scale=stats.scale)
        tile_size = choose_tile_size(pipeline, info, grid.scale, context.config.tile_size)
    cores = grid.box.split_into_tiles(tile_size)
    if not has_stored_masks(context.pipeline, record):
        # At least one checkpoint is needed, for its schema.
        cores = list_tiles(grid, tile_size, pipeline, stats, rois) or cores[:1]
        record.scale, record.tile_count = grid.scale, len(cores)
        record.regions = pipeline.segmenter.regions()

    covariates = record.covariates if pipeline.model and pipeline.model.card.covariates else {}
    inputs = record.input_fingerprint, record.mpp, record.status, covariates
    directory = work_directory / compute_fingerprint(*inputs, pipeline.fingerprints[0], tile_size)
    directory.mkdir(exist_ok=True)
    names = set(files.list_names(directory))
    names_by_tile = {name.partition(".")[0]: name for name in names}
    pending_tiles = [
        PendingTile(core, names_by_tile.get(name.partition(".")[0], ""))
        for core in cores
        if (name := get_tile_file_name(core, pipeline.id)) not in names
    ]
    record.status, record.stage_fingerprints = "done", pipeline.fingerprints
    return Tiling(record, TileCheckpoints(directory, cores, pipeline.id), pending_tiles)


def process_tiles(
    context: TaskContext, partition: Partition, directory: Path, tiles: Sequence[PendingTile]
) -> int:
    """Write a checkpoint to `directory` for each tile. Returns the number that were segmented."""
    [record], pipeline = partition.images, context.pipeline
    has_masks = has_stored_masks(context.pipeline, record)
    grid = record.grid if has_masks else pipeline.grid(record.height, record.width, record.mpp)
    image = None
    with ExitStack() as stack:
        for tile, cells in _iter_stored_cells(context, partition, tiles):
            x, y = (round(edge * grid.scale) for edge in (tile.core.left, tile.core.top))
            context.watchdog.start_step(record.image, f"the tile at x={x}, y={y}")
            path = directory / get_tile_file_name(tile.core, pipeline.id)
            if path.exists():  # written by an earlier attempt of this task
                continue
            cached: Sequence[str] = ()
            if cells is not None:
                cached = record.stage_fingerprints
            elif tile.other_checkpoint:
                checkpoint = read_checkpoint(directory / tile.other_checkpoint, pipeline.columns)
                cells, cached = checkpoint.cells, checkpoint.stage_fingerprints
            if cells is None or (len(cells) and pipeline.needs_pixels(cached)):
                if image is None:
                    image = stack.enter_context(_open_slide(context, partition))
                    stats = ImageStats.from_bytes(_get_stats_path(context, partition).read_bytes())
                rois = load_rois(context.directory, record)
                cells = process_tile(image, tile.core, pipeline, stats, rois, cells, cached)
            if pipeline.needs_classes(cached):
                pipeline.classify(cells, pipeline.covariates(record.covariates))
            write_checkpoint(path, cells, pipeline, context.directory.scratch)
    return 0 if has_masks else sum(not tile.other_checkpoint for tile in tiles)


def merge_masks(
    context: TaskContext, record: ImageRecord, tiles: TileCheckpoints, staging: Path
) -> tuple[int, int]:
    """Write the masks, whose order defines the cell ids. See `PartitionWriter.write_masks`."""
    context.watchdog.start_step(record.image, "merging masks")
    check_unchanged(record, context.pipeline)
    writer = PartitionWriter(context.directory, staging, [record])
    return writer.write_masks(tiles.read_mask_schema(), tiles.iter_masks())


def write_cell_table(
    context: TaskContext, record: ImageRecord, tiles: TileCheckpoints, staging: Path
) -> ImageRecord:
    """Write and aggregate the cell table, and return `record` with its totals."""

    def iter_chunks() -> Iterator[CellBatch]:
        for chunk in tiles.iter_values(len(context.schema.values)):
            context.watchdog.start_step(record.image, "writing the cell table")
            yield chunk

    writer = PartitionWriter(context.directory, staging, [record])
    writer.write_table(context.schema, context.pipeline, iter_chunks())
    start_image = functools.partial(context.watchdog.start_step, location="aggregating")
    if errors := writer.aggregate_table(context.schema, context.pipeline, start_image):
        raise errors[record.image]
    return record


def write_label_shards(
    context: TaskContext, record: ImageRecord, staging: Path, shards: Sequence[Box], max_extent: int
) -> None:
    """Rasterize the staged masks, none of which extends over `max_extent` from its anchor."""
    writer, grid = PartitionWriter(context.directory, staging, [record]), record.grid
    for shard in shards:
        location = f"writing the labels at x={shard.left}, y={shard.top}"
        context.watchdog.start_step(record.image, location)
        box = Box(*(math.floor(edge / grid.scale) for edge in shard)).pad(max_extent + 1)
        batch, ids = masks.read_box(staging / commit.MASKS, box)
        writer.write_label_shard(shard, [LabelRasterizer(grid, batch.cells, ids)])


def _get_work_directory(context: TaskContext, partition: Partition) -> Path:
    return context.directory.get_work_directory(get_checkpoint_name(partition))


def _prepare_work_directory(context: TaskContext, partition: Partition) -> Path:
    """Create the work directory, without checkpoints of another file with the same signature."""
    directory, digest = _get_work_directory(context, partition), partition.images[0].content_digest
    digest_path = directory / "content-digest"
    if digest_path.exists() and digest_path.read_text() != digest:
        files.remove_tree(directory)
    directory.mkdir(exist_ok=True)
    context.directory.write(digest_path, digest)
    return directory


def _get_stats_path(context: TaskContext, partition: Partition) -> Path:
    [record] = partition.images
    name = compute_fingerprint(record.input_fingerprint, record.mpp, context.pipeline.id)
    return _get_work_directory(context, partition) / f"{name}.stats"


def _open_slide(
    context: TaskContext, partition: Partition
) -> AbstractContextManager[ResampledImage]:
    [record] = partition.images
    source = open_tiled_source(context, record, _get_work_directory(context, partition))
    return open_resampled_image(context.pipeline, record, source)


def _iter_stored_cells(
    context: TaskContext, partition: Partition, tiles: Sequence[PendingTile]
) -> Iterator[tuple[PendingTile, CellBatch | None]]:
    """Pair each tile with its cells in the source partition, if their masks are reusable."""
    [record], directory = partition.images, context.directory
    if not has_stored_masks(context.pipeline, record):
        yield from ((tile, None) for tile in tiles)
        return
    has_values = len(record.stage_fingerprints) > 1
    masks_path = directory.get_masks_path(partition.source)
    table_path = directory.get_table_path(partition.source) if has_values else None
    # Stored cells are sorted by row, so a row of tiles shares one read.
    for _, group in itertools.groupby(tiles, lambda tile: tile.core.top):
        row = list(group)
        box = Box.from_bounds(np.array([tile.core for tile in row]))
        batch = masks.read_box(masks_path, box, context.schema, table_path)[0]
        for tile in row:
            yield tile, batch.take(np.flatnonzero(tile.core.contains_points(batch.cells.anchors)))
