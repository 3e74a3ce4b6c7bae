"""`--dry-run`: plan a run, and estimate its cost from a few tiles. Writes nothing."""

import math
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from cellflow.executors.resources import limit_threads
from cellflow.pipeline.resolved import ResolvedPipeline
from cellflow.processing.image_stats import compute_image_stats
from cellflow.processing.process_tile import list_tiles, process_tile
from cellflow.runner.execution import get_executor_paths
from cellflow.runner.planning.plan import Plan
from cellflow.runner.planning.planner import Planner
from cellflow.runner.planning.probing import probe_file
from cellflow.runner.run import Inputs, prepare_run
from cellflow.runner.tasks.sources import open_resampled_image
from cellflow.store.records import ImageRecord
from cellflow.store.run_directory import RunDirectory

_SAMPLED_IMAGES, _SAMPLED_TILES, _SAMPLED_TILE_SIZE = 3, 4, 1024
# Measured on slides: writing multiplies the stages' time by this, and adds these bytes per cell.
_WRITE_OVERHEAD, _MASK_AND_LABEL_BYTES = 1.2, 130


@dataclass(frozen=True)
class Estimate:
    """`cpu_hours` and `disk_bytes` are None if no image could be sampled."""

    image_count: int
    pending_count: int
    failures: dict[str, str]
    megapixels: float
    cpu_hours: float | None
    disk_bytes: float | None
    job_script: str | None
    note: str


def estimate_run(
    inputs: Inputs, out: str | Path, *, keep_pixels: bool = False, **keywords: Any
) -> Estimate:
    """Estimate the cost of `run`, without the copies that `keep_pixels` makes."""
    listings, configuration, options = prepare_run(inputs, out, **keywords)
    directory, pipeline = RunDirectory.open_if_exists(out), configuration.pipeline
    planner = Planner(directory, pipeline, options, configuration.inputs, dry_run=True)
    plan = planner.build_plan(listings, lambda paths, digests: list(map(probe_file, paths)))
    pipeline = plan.pipeline
    listed = [record for record in plan.iter_records() if record.image in plan.listed]
    pending = [record for record in listed if record.status == "due"]
    rates = _measure_rates(planner, plan, pending) if pending else (0.0, 0.0)
    pixel_count, script = plan.count_pending_pixels(pending), None
    if cluster := options.cluster_file:
        paths = get_executor_paths(directory)
        script = cluster.build_worker_script(
            paths, "tls://DRIVER:PORT", paths.scratch / "KEYS", "job0"
        )
    return Estimate(
        len(listed),
        len(pending),
        {record.image: record.error for record in listed if record.status == "failed"},
        sum(record.height * record.width for record in pending) / 1e6,
        rates and pixel_count * rates[0] * _WRITE_OVERHEAD / 3600,
        rates and pixel_count * rates[1] * (4 * len(pipeline.columns) + _MASK_AND_LABEL_BYTES),
        script,
        configuration.describe_continuation(),
    )


def _measure_rates(
    planner: Planner, plan: Plan, pending: list[ImageRecord]
) -> tuple[float, float] | None:
    """Return the CPU seconds and the cells per working pixel, background included."""
    plan.pipeline.setup()
    limit_threads()
    samples = []
    for record in pending[:: math.ceil(len(pending) / _SAMPLED_IMAGES)]:
        try:
            cost = _estimate_image(planner, plan.pipeline, record)
        except Exception:  # the run itself will report it
            continue
        samples.append((*cost, plan.count_pending_pixels([record])))
    if not samples:
        return None
    seconds, cell_count, pixel_count = map(sum, zip(*samples, strict=True))
    return seconds / pixel_count, cell_count / pixel_count


def _estimate_image(
    planner: Planner, pipeline: ResolvedPipeline, record: ImageRecord
) -> tuple[float, float]:
    """Extrapolate the CPU seconds and the cell count of an image from a few of its tiles."""
    roi_files = planner.get_roi_files(record.input_root)
    rois = roi_files.read_rois(record) if roi_files else None
    with open_resampled_image(pipeline, record) as image:
        stats = compute_image_stats(image, pipeline.pipeline)
        is_whole = pipeline.segmenter.whole_image
        tile_size = max(image.grid.box.shape) if is_whole else _SAMPLED_TILE_SIZE
        tiles = list_tiles(image.grid, tile_size, pipeline, stats, rois)
        sampled = tiles[:: max(math.ceil(len(tiles) / _SAMPLED_TILES), 1)]
        start, cell_count = time.process_time(), 0
        for index, core in enumerate([*sampled[-1:], *sampled]):
            if index == 1:  # the first tile only warms up
                start, cell_count = time.process_time(), 0
            cells = process_tile(image, core, pipeline, stats, rois)
            if pipeline.model:
                pipeline.classify(cells, pipeline.covariates(record.covariates))
            cell_count += len(cells)
    factor = sum(core.area for core in tiles) / max(sum(core.area for core in sampled), 1)
    return (time.process_time() - start) * factor, cell_count * factor
