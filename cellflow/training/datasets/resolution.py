"""Selection of a model's length unit (micrometres or pixels) and working resolution."""

import re
import statistics
from dataclasses import replace

import numpy as np

from cellflow.errors import CellflowError
from cellflow.pipeline.config import Pipeline
from cellflow.pipeline.measurement import Measurer
from cellflow.runner.failures import TaskError
from cellflow.runner.options import RunOptions
from cellflow.runner.planning.probing import probe_file
from cellflow.training.datasets.feature_tables import FeatureTable
from cellflow.training.datasets.labels import LabelledImage, LabelledImages
from cellflow.training.datasets.samples import split_rows

_FLAG_COLUMNS = ("on_border", "truncated")
_MICROMETRE_COLUMN = re.compile(r"(.*_)um([23]?)")


def get_pixel_size(
    image: LabelledImage, file_mpp: float | None, options: RunOptions
) -> float | None:
    return options.get_input_options().resolve_mpp(image.mpp, file_mpp)


def read_pixel_sizes(data: LabelledImages, options: RunOptions) -> dict[str, float | None]:
    """Return each image's pixel size. Files are opened only if needed; bad ones are omitted."""
    sizes = {}
    for image in data.images:
        if image.mpp or options.mpp:
            sizes[image.name] = get_pixel_size(image, None, options)
        elif not isinstance(scenes := probe_file(image.path), TaskError):
            sizes[image.name] = get_pixel_size(image, scenes[0].mpp, options)
    return sizes


def read_panels(data: LabelledImages) -> set[tuple[str, ...]]:
    """Return the distinct channel names of the readable images."""
    probes = (probe_file(image.path) for image in data.images)
    return {info.channels for probe in probes if not isinstance(probe, TaskError) for info in probe}


def set_working_mpp(pipeline: Pipeline, pixel_sizes: dict[str, float | None]) -> Pipeline:
    """Default `working_mpp` to the images' median, or clear it if they have no pixel size."""
    known = {name: size for name, size in pixel_sizes.items() if size}
    if not known:
        return replace(pipeline, working_mpp=None)
    if len(known) < len(pixel_sizes):
        unknown = next(name for name in pixel_sizes if name not in known)
        raise CellflowError(
            f"{next(iter(known))} has a pixel size and {unknown} has none, so their sizes cannot "
            "be compared; give it with --default-mpp, or --mpp for all, or in an mpp column"
        )
    median = statistics.median_low(known.values())
    return replace(pipeline, working_mpp=pipeline.working_mpp or median)


def select_pipeline_columns(pipeline: Pipeline) -> list[str]:
    """Return the pipeline's feature columns, with each size in the model's unit only."""
    excluded_unit = "px" if pipeline.working_mpp else "um"
    return [
        column.name
        for measurer in map(Measurer, pipeline.extractors)
        for column, unit in zip(measurer.columns, measurer.units, strict=True)
        if unit != excluded_unit
    ]


def select_table_columns(table: FeatureTable) -> tuple[list[str], bool]:
    """Return a table's columns with each size in one unit, and whether that is micrometres."""
    matches = filter(None, map(_MICROMETRE_COLUMN.fullmatch, table.columns))
    pairs = {m[0]: f"{m[1]}px{m[2]}" for m in matches if f"{m[1]}px{m[2]}" in table.columns}
    indices = [list(map(table.columns.index, names)) for names in (pairs, pairs.values())]
    has_micrometres = lacks_micrometres = False
    for block in split_rows(*table.features.shape) if pairs else ():
        in_um, in_px = (~np.isnan(table.features[block][:, columns]) for columns in indices)
        has_micrometres |= bool(in_um.any())
        lacks_micrometres |= bool((in_px & ~in_um).any())
    if has_micrometres and lacks_micrometres:
        raise CellflowError(
            "only some rows of the table have sizes in micrometres; measure them all with --mpp"
        )
    excluded = {*_FLAG_COLUMNS, *(pairs.values() if has_micrometres else pairs)}
    return [n for n in table.columns if n.partition("=")[0] not in excluded], has_micrometres
