"""`cellflow.run` with each preset, on a directory of its kind of image."""

import functools
from collections.abc import Iterator

import cellflow
from everything.inputs import SPECIMENS, Inputs
from everything.timing import Case, Task

TYPICAL_IMAGE_COUNTS = {
    "histology": 14,
    "fluorescence": 5,
    "hep2": 20,
    "cervical-cell": 50,
    "cytology": 5,
    "blood": 20,
    "texture": 100,
    "leaf": 30,
}


def list_cases(inputs: Inputs) -> Iterator[Case]:
    def make_tasks(preset: str, images: float) -> tuple[Task, None]:
        directory, mpp = inputs.copy_images(preset, images), SPECIMENS[preset].mpp
        return lambda: cellflow.run(directory, inputs.make_unique_path(), preset, mpp=mpp), None

    for preset, count in TYPICAL_IMAGE_COUNTS.items():
        yield Case(
            f"`{preset}`", "images", (1, count, 10 * count), functools.partial(make_tasks, preset)
        )
