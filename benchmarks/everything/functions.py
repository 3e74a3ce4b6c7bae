"""The Python functions that the other groups do not call, in a warmed-up process."""

from collections.abc import Iterator

import dask.array
import numpy as np
import pandas as pd
import tifffile
import zarr
from ome_zarr.writer import write_image

import cellflow
from everything.inputs import ARRAY_MPX, SLIDE_MPX, Inputs
from everything.timing import Case, Task


def list_cases(inputs: Inputs) -> Iterator[Case]:
    def make_measure_tasks(megapixels: float) -> tuple[Task, Task]:
        rgb, peer = inputs.build_tissue(megapixels), inputs.fast_stack
        return (
            lambda: cellflow.measure(rgb, cellflow.find_cells(rgb, mpp=0.5).nuclei, mpp=0.5),
            lambda: peer.measure(rgb, peer.segment(rgb, 0.5)),
        )

    def make_lazy_array_tasks(megapixels: float) -> tuple[Task, None]:
        array = dask.array.from_array(inputs.build_tissue(megapixels), chunks=(512, 512, 3))
        return lambda: cellflow.find_cells(array, mpp=0.5).nuclei, None

    def load_classifiers() -> None:
        for name in ("tissue-cells", "pap-bethesda", "leukocytes"):
            cellflow.load_classifier(name)

    def make_cells_tasks(megapixels: float) -> tuple[Task, Task]:
        out = inputs.get_finished_run(megapixels)
        return (
            lambda: cellflow.open_run(out).cells,
            lambda: pd.read_parquet(out / "cells").sort_values(["image", "cell_id"]),
        )

    def make_labels_tasks(megapixels: float) -> tuple[Task, Task]:
        out, image = inputs.get_finished_run(megapixels), inputs.get_slide(megapixels).name
        array = next(out.glob("labels/**/nuclei/0"))
        return (
            lambda: cellflow.open_run(out).labels(image).compute(),
            lambda: dask.array.from_zarr(array).compute(),
        )

    def make_ingest_tasks(megapixels: float) -> tuple[Task, Task]:
        slide = inputs.get_slide(megapixels)

        def write_with_ome_zarr() -> None:
            pixels = np.moveaxis(tifffile.imread(slide, maxworkers=1), -1, 0)
            write_image(pixels, zarr.open_group(inputs.make_unique_path(".zarr")), axes="cyx")

        return lambda: cellflow.ingest(slide, inputs.make_unique_path()), write_with_ome_zarr

    def make_report_tasks(megapixels: float) -> tuple[Task, None]:
        out = inputs.get_finished_run(megapixels)
        return lambda: cellflow.write_report(out), None

    def make_train_tasks(rows: float) -> tuple[Task, None]:
        table = inputs.write_feature_table(rows)
        return lambda: cellflow.train(table, inputs.make_unique_path(".model")), None

    def make_evaluate_tasks(rows: float) -> tuple[Task, None]:
        table = inputs.write_feature_table(rows)
        return lambda: cellflow.evaluate(table), None

    yield Case("`find_cells`, then `measure`", "Mpx", ARRAY_MPX, make_measure_tasks, "fast_stack")
    yield Case("`find_cells` on a Dask array", "Mpx", ARRAY_MPX, make_lazy_array_tasks)
    yield Case("`load_classifier`", "call", (1,), lambda _: (load_classifiers, None))
    yield Case("`open_run().cells`", "Mpx", SLIDE_MPX, make_cells_tasks, "pandas")
    yield Case("`open_run().labels`", "Mpx", SLIDE_MPX, make_labels_tasks, "Dask")
    yield Case("`ingest`", "Mpx", (1, 4, 40), make_ingest_tasks, "ome-zarr")
    yield Case("`write_report`", "Mpx", SLIDE_MPX, make_report_tasks)
    yield Case("`train`", "rows", (300, 1000, 10_000), make_train_tasks)
    yield Case("`evaluate`", "rows", (300, 1000, 10_000), make_evaluate_tasks)
