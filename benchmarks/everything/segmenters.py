"""`cellflow.find_cells` with each segmenter, down to a label image."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import numpy as np
import tifffile

import cellflow
from everything.inputs import ARRAY_MPX, SPECIMENS, Inputs
from everything.timing import Case, Task

OTHERS = [
    ("net", "histology"),
    ("net", "fluorescence"),
    ("net", "cytology"),
    ("watershed", "fluorescence"),
    ("rgvf", "cytology"),
    ("elm-pixels", "blood"),
    ("whole-image", "texture"),
]


def make_find_task(pixels: np.ndarray, *arguments: object, **options: object) -> Task:
    return lambda: cellflow.find_cells(pixels, *arguments, **options).nuclei


def list_cases(inputs: Inputs) -> Iterator[Case]:
    def make_watershed_tasks(megapixels: float) -> tuple[Task, Task]:
        rgb = inputs.build_tissue(megapixels)
        ours = make_find_task(rgb, mpp=0.5, segmenter="watershed")
        return ours, lambda: inputs.fast_stack.segment(rgb, 0.5)

    @functools.cache
    def build_untrained_stardist() -> Any:
        """Build the published H&E architecture, whose cost does not depend on its weights."""
        from stardist.models import Config2D, StarDist2D

        with contextlib.redirect_stdout(None):
            model = StarDist2D(Config2D(grid=(2, 2), n_channel_in=3), "untrained", inputs.scratch)
        model.keras_model.save_weights(str(model.logdir / "weights_best.h5"))
        return model

    def make_net_tasks(size: str, megapixels: float) -> tuple[Task, Task | None]:
        rgb, model = inputs.build_tissue(megapixels), build_untrained_stardist()
        peer = (lambda: model.predict(rgb / np.float32(255))) if megapixels <= 1 else None
        return make_find_task(rgb, mpp=0.5, settings={"net.size": size}), peer

    def make_stardist_tasks(megapixels: float) -> tuple[Task, Task]:
        rgb, model = inputs.build_tissue(megapixels), build_untrained_stardist()
        settings = {"stardist.model": str(model.logdir), "stardist.prob_threshold": 0.99}
        return (
            make_find_task(rgb, mpp=0.5, segmenter="stardist", settings=settings),
            lambda: model.predict_instances(rgb / np.float32(255), prob_thresh=0.99),
        )

    def make_preset_tasks(name: str, preset: str, megapixels: float) -> tuple[Task, None]:
        pixels = inputs.build_mosaic(preset, megapixels)
        return make_find_task(pixels, preset, SPECIMENS[preset].mpp, segmenter=name), None

    def make_membrane_tasks(megapixels: float) -> tuple[Task, None]:
        pixels = inputs.build_multiplex(megapixels, 2)
        return make_find_task(pixels, "fluorescence", settings={"net.membrane": "1"}), None

    def make_masks_tasks(megapixels: float) -> tuple[Task, None]:
        rgb, directory = inputs.build_tissue(megapixels), inputs.make_unique_path()
        for name, pixels in (("images", rgb), ("masks", inputs.fast_stack.segment(rgb, 0.5))):
            (directory / name).mkdir(parents=True)
            tifffile.imwrite(directory / name / "a.tif", pixels)
        options = {"segmenter": "masks", "features": "shape"}
        return lambda: cellflow.run(
            directory / "images", inputs.make_unique_path(), **options
        ), None

    yield Case(
        "`watershed`, 20x tissue", "Mpx", ARRAY_MPX, make_watershed_tasks, "OpenCV's watershed"
    )
    for size in ("small", "medium", "large"):
        make_tasks = functools.partial(make_net_tasks, size)
        yield Case(
            f"`net.size={size}`, 20x tissue",
            "Mpx",
            ARRAY_MPX,
            make_tasks,
            "StarDist's network alone",
        )
    yield Case("`net.membrane`", "Mpx", ARRAY_MPX, make_membrane_tasks)
    yield Case("`stardist`", "Mpx", (0.05, 0.5, 5), make_stardist_tasks, "StarDist")
    for name, preset in OTHERS:
        make_tasks = functools.partial(make_preset_tasks, name, preset)
        yield Case(f"`{name}`, `{preset}`", "Mpx", (0.3, 3, 30), make_tasks)
    yield Case("`masks`, in a run", "Mpx", ARRAY_MPX, make_masks_tasks)
