"""`cellflow.run` with each built-in model, on a directory of its kind of image."""

import functools
from collections.abc import Iterator

import cellflow
from everything.inputs import SPECIMENS, Inputs
from everything.presets import TYPICAL_IMAGE_COUNTS
from everything.timing import Case, Task

PRESETS = {"tissue-cells": "histology", "pap-bethesda": "cytology", "leukocytes": "blood"}


def list_cases(inputs: Inputs) -> Iterator[Case]:
    def make_tasks(model: str, images: float) -> tuple[Task, None]:
        directory = inputs.copy_images(PRESETS[model], images)
        options = {"model": model, "mpp": SPECIMENS[PRESETS[model]].mpp}
        return lambda: cellflow.run(directory, inputs.make_unique_path(), **options), None

    for model, preset in PRESETS.items():
        count = TYPICAL_IMAGE_COUNTS[preset]
        yield Case(
            f"`{model}`", "images", (1, count, 10 * count), functools.partial(make_tasks, model)
        )
