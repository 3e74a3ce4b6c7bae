"""`cellflow.export_run` in each format, against a minimal script with the usual library."""

import functools
import json
from collections.abc import Iterator
from pathlib import Path

import anndata
import cv2
import numpy as np
import pandas as pd
import tifffile
import zarr
from scipy import ndimage

import cellflow
from everything.inputs import SLIDE_MPX, Inputs
from everything.timing import Case, Task


def read_labels(out: Path) -> np.ndarray:
    return zarr.open_array(next(out.glob("labels/**/nuclei/0")), mode="r")[:]


def export_with_pandas(out: Path, to: Path) -> None:
    pd.read_parquet(out / "cells").to_csv(to, index=False)


def export_with_tifffile(out: Path, to: Path) -> None:
    tifffile.imwrite(to, read_labels(out), tile=(512, 512), compression="zlib", maxworkers=1)


def export_with_opencv(out: Path, to: Path) -> None:
    labels, features = read_labels(out), []
    for label, box in enumerate(ndimage.find_objects(labels), 1):
        mask, corner = (labels[box] == label).view(np.uint8), (box[1].start, box[0].start)
        rings = cv2.findContours(mask, cv2.RETR_CCOMP, cv2.CHAIN_APPROX_SIMPLE, offset=corner)[0]
        outline = {"type": "Polygon", "coordinates": [ring[:, 0].tolist() for ring in rings]}
        features.append({"type": "Feature", "geometry": outline, "properties": {"name": label}})
    to.write_text(json.dumps({"type": "FeatureCollection", "features": features}))


def export_with_anndata(out: Path, to: Path) -> None:
    with pd.option_context("future.infer_string", False):  # anndata cannot write Arrow's strings
        table = pd.read_parquet(out / "cells").rename(index=str)
        names, coordinates = table[["image", "cell_id"]].copy(), table[["x", "y"]]
        values = table.drop(columns=[*names, *coordinates]).select_dtypes("number")
        data = anndata.AnnData(values, obs=names, obsm={"spatial": coordinates.to_numpy()})
        (data.write_zarr if to.suffix == ".zarr" else data.write_h5ad)(to)


FORMATS = {
    "csv": (".csv", "pandas", export_with_pandas),
    "masks": ("", "Zarr and tifffile", export_with_tifffile),
    "geojson": ("", "OpenCV and json", export_with_opencv),
    "anndata": (".h5ad", "anndata", export_with_anndata),
    "anndata .zarr": (".zarr", "anndata", export_with_anndata),
}


def list_cases(inputs: Inputs) -> Iterator[Case]:
    def make_tasks(name: str, megapixels: float) -> tuple[Task, Task]:
        out, (suffix, _, peer) = inputs.get_finished_run(megapixels), FORMATS[name]
        return (
            lambda: cellflow.export_run(out, name.split()[0], inputs.make_unique_path(suffix)),
            lambda: peer(out, inputs.make_unique_path(suffix)),
        )

    for name, (_, library, _) in FORMATS.items():
        yield Case(f"`{name}`", "Mpx", SLIDE_MPX, functools.partial(make_tasks, name), library)
