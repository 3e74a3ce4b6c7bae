"""Label images as multiscale OME-Zarr, with one layer per mask region."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from cellflow.arrays.box import Box
from cellflow.stages import CELL, NUCLEUS
from cellflow.store.ome_zarr import (
    CHUNK_SIZE,
    OME_VERSION,
    PyramidLayout,
    build_multiscale,
    write_group,
)


def get_layer_name(region: str) -> str:
    return {NUCLEUS: "nuclei", CELL: "cells"}.get(region, region)


def write_label_metadata(
    path: Path,
    layout: PyramidLayout,
    mpp: float | None,
    regions: Sequence[str],
    scratch: Path,
    *,
    has_parent_image: bool = False,
    **attributes: Any,
) -> None:
    """Create a labels group with `attributes`, and the metadata of its layers and levels."""
    layers = [get_layer_name(region) for region in regions]
    write_group(path, scratch, ome={"version": OME_VERSION, "labels": layers}, **attributes)
    multiscale = build_multiscale("yx", mpp, [(d, d // 2) for d in layout.downsamples])
    source = {"source": {"image": "../../"}} if has_parent_image else {}
    for layer in layers:
        ome = {
            "version": OME_VERSION,
            "multiscales": [{"name": layer, **multiscale}],
            "image-label": {"version": OME_VERSION, **source},
        }
        write_group(path / layer, scratch, ome=ome)
        for level, downsample in enumerate(layout.downsamples):
            array = layout.get_array(path / layer / str(level), downsample, "uint32")
            array.write_metadata(scratch)


def write_label_shard(
    layer_path: Path,
    layout: PyramidLayout,
    shard: Box,
    rasterize: Callable[[np.ndarray, Box], None],
    scratch: Path,
) -> None:
    """Write `shard` in every level of one layer.

    `rasterize(out, window)` writes the full-resolution labels of `window` to the top left of the
    zeroed array `out`. Full resolution is streamed in bands.
    """
    height, width = (math.ceil(length / CHUNK_SIZE) * CHUNK_SIZE for length in shard.shape)
    band = np.empty((CHUNK_SIZE, width), np.uint32)
    reduced = {d: np.zeros((height // d, width // d), np.uint32) for d in layout.downsamples[1:]}
    with ExitStack() as stack:
        writers = {}
        for level, downsample in enumerate(layout.downsamples):
            array = layout.get_array(layer_path / str(level), downsample, "uint32")
            shard_context = array.open_shard(layout.get_shard_index(shard), scratch)
            writers[downsample] = stack.enter_context(shard_context)
        for row in range(0, height, CHUNK_SIZE):
            band[:], top = 0, shard.top + row
            rasterize(band, shard._replace(top=top, bottom=min(top + CHUNK_SIZE, shard.bottom)))
            writers[1].write_block(band, (row, 0))
            for d, labels in reduced.items():
                # Sampling creates no new ids, and block centres keep the levels aligned.
                labels[row // d : (row + CHUNK_SIZE) // d] = band[d // 2 :: d, d // 2 :: d]
        for downsample, labels in reduced.items():
            writers[downsample].write_block(labels, (0, 0))
