"""Tiles an image, and segments and measures one tile.

A tile is a core plus a halo. It owns the cells whose anchor is in its core. An image that fits
in one tile is processed by the same code, with the whole image as the core.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from cellflow.arrays.box import Box
from cellflow.arrays.cell_batch import ON_BORDER, TRUNCATED, CellBatch
from cellflow.arrays.crops import Crops
from cellflow.arrays.grid import Grid
from cellflow.errors import ImageError, attribute_errors
from cellflow.pipeline.resolved import ResolvedPipeline
from cellflow.processing.image_stats import ImageStats
from cellflow.processing.pigment import find_pigment
from cellflow.processing.resampled_image import ResampledImage
from cellflow.stages import Appearance, Cells, ImageInfo, Patch

if TYPE_CHECKING:
    from cellflow.processing.roi import RoiSet

MIN_HALO_PX, MAX_HALO_PX = 8, 1024
MAX_UNTILED_PIXELS = 2**28
_DEFAULT_TILE_SIZE, _MIN_TILE_SIZE = 2048, 256
_MAX_TILE_BYTES = 2**26
_MAX_CROP_BATCH_BYTES = 2**24


def choose_tile_size(
    pipeline: ResolvedPipeline, info: ImageInfo, scale: float, requested_size: int | None
) -> int:
    """Return the core size in working pixels. `requested_size` is in full-resolution pixels."""
    if pipeline.segmenter.whole_image:
        if info.height * info.width > MAX_UNTILED_PIXELS * scale**2:
            raise ImageError(
                f"the segmenter {pipeline.pipeline.segmenter.name} cannot be tiled, and the image "
                f"({info.width} x {info.height}) exceeds {MAX_UNTILED_PIXELS:,} working pixels"
            )
        return int(max(info.height, info.width) / scale) + 1
    if requested_size:
        return max(1, round(requested_size / scale))
    size, pixel_bytes = _DEFAULT_TILE_SIZE, len(info.channels) * np.dtype(info.dtype).itemsize
    while size > _MIN_TILE_SIZE and size**2 * pixel_bytes > _MAX_TILE_BYTES:
        size //= 2
    return size


def list_tiles(
    grid: Grid,
    tile_size: int,
    pipeline: ResolvedPipeline,
    stats: ImageStats,
    rois: RoiSet | None = None,
) -> list[Box]:
    """Return the cores that intersect tissue and, if given, `rois`, in row-major order."""
    return [
        core
        for core in grid.box.split_into_tiles(tile_size)
        if (stats.tissue_mask is None or stats.tissue_mask.intersects(core))
        and _is_near_rois(core, grid, pipeline, stats, rois)
    ]


def process_tile(
    image: ResampledImage,
    core: Box,
    pipeline: ResolvedPipeline,
    stats: ImageStats,
    rois: RoiSet | None = None,
    cached_cells: CellBatch | None = None,
    cached_fingerprints: Sequence[str] = (),
) -> CellBatch:
    """Run every stage that needs pixels on one tile.

    A model that takes crops is applied here, so that crops are never stored or transferred.
    Other models are applied by `pipeline.classify`, which is faster on many tiles at once.

    Parameters
    ----------
    core : Box
        In working pixels.
    rois : RoiSet, optional
        Only cells whose centroid is inside an ROI are returned.
    cached_cells : CellBatch, optional
        An earlier segmentation of this tile. Its values are updated in place.
    cached_fingerprints : sequence of str
        Fingerprints of the stages whose results `cached_cells` already contains.

    Returns
    -------
    CellBatch
        The cells anchored in `core`, in row-major order of their anchors.
    """
    image.configure(stats.calibration.correction, stats.scale)
    image.has_model_scale = pipeline.pipeline.training.has_scale
    if cached_cells is not None:
        batch = cached_cells
    elif not _is_near_rois(core, image.grid, pipeline, stats, rois):
        batch = CellBatch.create_empty(pipeline.segmenter.regions(), len(pipeline.columns))
    else:
        batch = segment_tile(image, core, pipeline, stats)
        if rois:
            batch = batch.take(np.flatnonzero(rois.find_innermost(batch.centres) >= 0))
    if not len(batch):
        return batch
    _extract_features(image, batch, pipeline, stats, cached_fingerprints)
    if pipeline.crops and pipeline.needs_classes(cached_fingerprints):
        for rows, crops in iter_crop_batches(image, stats.appearance, batch.cells, pipeline.crops):
            pipeline.classify_rows(batch, rows, crops)
    return batch


def segment_tile(
    image: ResampledImage, core: Box, pipeline: ResolvedPipeline, stats: ImageStats
) -> CellBatch:
    """Return the cells anchored in `core`, in row-major order of their anchors.

    The halo is enlarged until no cell that intersects the core is near the patch boundary. At
    `MAX_HALO_PX`, cells that still touch the boundary are flagged `TRUNCATED`.
    """
    if stats.calibration.is_blank:
        return CellBatch.create_empty(pipeline.segmenter.regions(), len(pipeline.columns))
    image.configure(stats.calibration.correction, stats.scale)
    grid, image_box, tissue_mask = image.grid, image.grid.box, stats.tissue_mask
    core = tissue_mask.crop_background(core) if tissue_mask else core
    halo = _get_segmenter_halo(grid, pipeline, stats)
    margin = halo // 4
    while True:
        padded = core.pad(halo).intersection(image_box)
        patch = image.get_patch(padded, stats.appearance)
        if padded != core:
            patch = replace(patch, core=core.relative_to(padded))
        with attribute_errors(pipeline.pipeline.segmenter.name):
            cells = pipeline.segmenter.segment(patch, stats.stages[0])
            _validate_cells(cells, patch.shape, pipeline.segmenter.regions())
        max_chroma = stats.calibration.pigment_chroma
        if max_chroma and (is_pigment := find_pigment(patch, cells, max_chroma)).any():
            cells = cells.take(np.flatnonzero(~is_pigment))
        cells = cells.shifted(padded.top, padded.left)
        bounds = cells.bounds()
        if padded == image_box or halo >= MAX_HALO_PX:
            break
        is_near_boundary = _find_boundary_cells(bounds, padded, image_box, margin)
        if not (is_near_boundary & core.intersects(bounds)).any():
            break
        halo = min(3 * halo, MAX_HALO_PX)

    order = np.lexsort(cells.anchors.T[::-1])
    if core != image_box:
        order = order[core.contains_points(cells.anchors[order])]
    if tissue_mask:
        order = order[tissue_mask.contains_points(cells.anchors[order])]
    cells, bounds = cells.take(order), bounds[order]
    flags = (bounds == image_box).any(axis=1) * np.uint8(ON_BORDER)
    if padded != image_box:
        flags |= _find_boundary_cells(bounds, padded, image_box, 0) * np.uint8(TRUNCATED)
    centres = next(iter(cells.masks.values())).centroids()
    if grid.scale != 1:
        centres = np.clip((centres + 0.5) * grid.scale - 0.5, 0, (grid.height - 1, grid.width - 1))
    return CellBatch.from_cells(cells, centres, flags, len(pipeline.columns))


def iter_crop_batches(
    image: ResampledImage, appearance: Appearance, cells: Cells, crops: Crops
) -> Iterator[tuple[slice, np.ndarray]]:
    """Yield row ranges of `cells` with their crops. `crops` must have its defaults resolved."""
    patch, cells = _get_patch_for_cells(image, appearance, cells, crops.margin_px or 0)
    batch_size = max(1, _MAX_CROP_BATCH_BYTES // (4 * crops.row_length))
    for start in range(0, len(cells), batch_size):
        rows = slice(start, start + batch_size)
        yield rows, crops.cut(patch, cells.take(np.arange(*rows.indices(len(cells)))))


def _get_segmenter_halo(grid: Grid, pipeline: ResolvedPipeline, stats: ImageStats) -> int:
    return max(pipeline.segmenter.halo_px(grid.working_mpp, stats.stages[0]), MIN_HALO_PX)


def _is_near_rois(
    core: Box, grid: Grid, pipeline: ResolvedPipeline, stats: ImageStats, rois: RoiSet | None
) -> bool:
    """The halo is included because a non-convex cell's centroid can be far from its anchor."""
    return rois is None or rois.intersects(
        core.pad(_get_segmenter_halo(grid, pipeline, stats)), grid.scale
    )


def _find_boundary_cells(
    bounds: np.ndarray, padded: Box, image_box: Box, margin: int
) -> np.ndarray:
    """Mark the `bounds` within `margin` of an edge of `padded` that is not an image edge."""
    inner = np.array(padded.pad(-margin))
    is_near_edge = np.hstack([bounds[:, :2] <= inner[:2], bounds[:, 2:] >= inner[2:]])
    return (is_near_edge & (np.array(padded) != image_box)).any(axis=1)


def _validate_cells(cells: Cells, shape: tuple[int, int], regions: Sequence[str]) -> None:
    """Kernels do not check bounds, so invalid plugin output must be rejected here."""
    if tuple(cells.masks) != tuple(regions):
        raise ValueError(f"returned the regions {list(cells.masks)}, declared {list(regions)}")
    for name, masks in cells.masks.items():
        if len(masks) != len(cells):
            raise ValueError(f"returned {len(masks)} '{name}' masks for {len(cells)} cells")
        if not masks.fit(shape):
            raise ValueError(
                f"returned '{name}' masks that lie outside the patch of shape {shape}, or whose "
                "pixels do not fill their boxes"
            )


def _extract_features(
    image: ResampledImage,
    batch: CellBatch,
    pipeline: ResolvedPipeline,
    stats: ImageStats,
    cached_fingerprints: Sequence[str],
) -> None:
    # Index 0 of `fingerprints` and of `stats.stages` is the segmenter's.
    pending = [
        (measurer, stats.stages[index + 1], pipeline.spans[index])
        for index, measurer in enumerate(pipeline.measurers)
        if pipeline.fingerprints[index + 1] not in cached_fingerprints
    ]
    if not pending:
        return
    mpp = image.grid.working_mpp
    halo = max(measurer.config.stage.halo_px(mpp, survey) for measurer, survey, _ in pending)
    patch, cells = _get_patch_for_cells(image, stats.appearance, batch.cells, halo)
    for measurer, survey, columns in pending:
        batch.values[:, columns] = measurer.measure_cells(patch, cells, survey)


def _get_patch_for_cells(
    image: ResampledImage, appearance: Appearance, cells: Cells, halo: int
) -> tuple[Patch, Cells]:
    """Return a patch that contains `cells` plus `halo`, and `cells` in its coordinates."""
    box = Box.from_bounds(cells.bounds()).pad(halo).intersection(image.grid.box)
    patch = image.get_enclosing_patch(box, appearance)
    if image.has_model_scale and patch.scale != 1:
        patch = replace(patch, scale=1.0)
    return patch, cells.shifted(-patch.origin[0], -patch.origin[1])
