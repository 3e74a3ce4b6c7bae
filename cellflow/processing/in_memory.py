"""`find_cells` and `measure`: the pipeline on arrays, without a run directory."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from cellflow.arrays.box import Box
from cellflow.arrays.grid import check_mpp
from cellflow.errors import CellflowError
from cellflow.pipeline.measurement import Measurer, check_unique_columns
from cellflow.pipeline.parameters import Settings, configure_extractor, parse_settings
from cellflow.pipeline.resolved import ResolvedPipeline
from cellflow.pipeline.selection import choose_pipeline
from cellflow.processing.image_stats import compute_image_stats
from cellflow.processing.inspection import choose_source_preset
from cellflow.processing.process_tile import choose_tile_size, list_tiles, segment_tile
from cellflow.processing.rasterize import LabelRasterizer
from cellflow.processing.resampled_image import ResampledImage
from cellflow.readers.sources import ArraySource
from cellflow.stages import CELL, NUCLEUS, Cells, Patch

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class Segmentation:
    """The result of `find_cells`. Its length is the cell count.

    Label images have the input's resolution and the ids that `run` would assign. They are
    rasterized on first access.
    """

    _rasterizer: LabelRasterizer

    def __len__(self) -> int:
        return len(self._rasterizer.ids)

    def labels(self, region: str) -> np.ndarray | None:
        """Return the uint32 label image of `region`, or None if the segmenter has no such masks."""
        if region not in self._rasterizer.cells.masks:
            return None
        image_box = Box(0, 0, self._rasterizer.grid.height, self._rasterizer.grid.width)
        labels = np.zeros(image_box.shape, np.uint32)
        self._rasterizer.rasterize(region, labels, image_box)
        return labels

    @cached_property
    def nuclei(self) -> np.ndarray | None:
        """The label image of the nuclei."""
        return self.labels(NUCLEUS)

    @cached_property
    def cells(self) -> np.ndarray | None:
        """The label image of whole cells, or `nuclei` if the segmenter finds no cytoplasm."""
        return self.labels(CELL) if CELL in self._rasterizer.cells.masks else self.nuclei


def find_cells(
    array: Any,
    pipeline: str | Path | None = None,
    mpp: float | None = None,
    *,
    segmenter: str | None = None,
    settings: Settings = (),
) -> Segmentation:
    """Segment the cells of an image.

    Parameters
    ----------
    array : array_like, shape (y, x) or (y, x, channel)
        A Dask, Zarr or other lazy array is read one tile at a time.
    pipeline : str or Path, optional
        A preset or a pipeline file. The default is `histology` or `fluorescence`, whichever fits.
    mpp : float, optional
        Pixel size in micrometres.
    segmenter : str, optional
        Replaces the pipeline's segmenter.
    settings : mapping or sequence of str
        Stage parameters, as ``{"STAGE.KEY": value}`` or ``["STAGE.KEY=VALUE"]``.

    Returns
    -------
    Segmentation
        Has the label images `nuclei` and `cells`.
    """
    check_mpp(mpp)
    source = ArraySource(_validate_image(array), mpp)
    pipeline = pipeline or choose_source_preset(source, segmenter)
    config = choose_pipeline(pipeline, segmenter=segmenter, settings=settings)
    resolved = ResolvedPipeline(replace(config, extractors=(), aggregators=()).fetched())
    resolved.setup()
    grid = resolved.grid(source.info.height, source.info.width, mpp)
    image = ResampledImage(source, grid)
    stats = compute_image_stats(image, resolved.pipeline)
    tile_size = choose_tile_size(resolved, source.info, grid.scale, None)
    tile_cells = [
        segment_tile(image, core, resolved, stats).cells
        for core in list_tiles(grid, tile_size, resolved, stats)
    ]
    cells = Cells.join([Cells.none(resolved.segmenter.regions()), *tile_cells])
    cells = cells.take(np.lexsort(cells.anchors.T[::-1]))
    return Segmentation(LabelRasterizer(grid, cells, np.arange(1, len(cells) + 1, dtype=np.uint32)))


def measure(
    array: Any,
    labels: Any,
    features: str | Sequence[str] = ("shape", "intensity", "haralick"),
    *,
    mpp: float | None = None,
    cells: Any = None,
    settings: Settings = (),
) -> pd.DataFrame:
    """Measure labelled nuclei at the resolution of `array`.

    Parameters
    ----------
    array : array_like, shape (y, x) or (y, x, channel)
    labels : array_like of int, shape (y, x)
        Nucleus labels; 0 is background.
    features : str or sequence of str
        Extractor names. A string is split at commas.
    mpp : float, optional
        Pixel size in micrometres. Adds a micrometre column for each size in pixels.
    cells : array_like of int, shape (y, x), optional
        Whole-cell labels, with the same ids as `labels`.
    settings : mapping or sequence of str
        Extractor parameters, as ``{"STAGE.KEY": value}`` or ``["STAGE.KEY=VALUE"]``.

    Returns
    -------
    pandas.DataFrame
        One row per label, indexed by the label.
    """
    import pandas as pd

    check_mpp(mpp)
    patch = Patch.of(np.asarray(_validate_image(array)), mpp=mpp)
    layers = {NUCLEUS: labels} if cells is None else {NUCLEUS: labels, CELL: cells}
    ids, masks = _convert_labels(layers, patch.shape)
    names = [n.strip() for n in features.split(",")] if isinstance(features, str) else features
    parameters = parse_settings(settings)
    if unused := sorted(parameters.keys() - set(names)):
        raise CellflowError(f"settings names '{unused[0]}', which is not in features={names}")
    configs = (configure_extractor(name, parameters.get(name, {}), list(layers)) for name in names)
    measurers = [
        Measurer(config.fetched().with_panel(patch.appearance.channels)) for config in configs
    ]
    check_unique_columns(measurers)
    columns: list[str] = []
    tables = [np.zeros((len(masks), 0), np.float32)]
    for measurer in measurers:
        stage = measurer.config.stage
        stage.setup()
        values = np.zeros((0, len(measurer.columns)), np.float32)
        if len(masks):
            values = measurer.measure_cells(patch, masks, stage.survey([patch]))
        indices = [index for index, unit in enumerate(measurer.units) if mpp or unit != "um"]
        columns += [measurer.columns[index].name for index in indices]
        tables.append(values if len(indices) == len(measurer.units) else values[:, indices])
    return pd.DataFrame(np.hstack(tables), pd.Index(ids, name="label"), columns, copy=False)


def _validate_image(array: Any) -> Any:
    """Return a sliceable array. Anything with a NumPy dtype is returned without being loaded."""
    image = array if isinstance(getattr(array, "dtype", None), np.dtype) else np.asarray(array)
    shape = tuple(image.shape)
    if len(shape) not in (2, 3) or 0 in shape or image.dtype.kind not in "buif":
        raise CellflowError(
            "array must be numeric with shape (y, x) or (y, x, channel), "
            f"got {image.dtype} with shape {shape}"
        )
    if len(shape) == 3 and shape[0] <= 8 and shape[2] > 8 * shape[0]:
        raise CellflowError(
            f"array of shape {shape} has channels first; move them to the last axis"
        )
    return image


def _convert_labels(layers: dict[str, Any], shape: tuple[int, int]) -> tuple[np.ndarray, Cells]:
    """Return the ids in use and their cells. Sparse ids are renumbered, to bound memory."""
    arrays = {name: np.asarray(layer) for name, layer in layers.items()}
    for labels in arrays.values():
        if labels.shape != shape or labels.dtype.kind not in "biu" or labels.min() < 0:
            raise CellflowError(
                f"labels must be non-negative integers with shape {shape}, "
                f"got {labels.dtype} with shape {labels.shape}"
            )
    nuclei = arrays[NUCLEUS]
    if nuclei.max() > nuclei.size:
        ids = np.unique(nuclei[nuclei > 0])
        for name, labels in arrays.items():
            arrays[name] = np.where(np.isin(labels, ids), np.searchsorted(ids, labels) + 1, 0)
    cells = Cells.from_labels(**arrays)
    return nuclei[tuple(cells.anchors.T)].astype(np.int64), cells
