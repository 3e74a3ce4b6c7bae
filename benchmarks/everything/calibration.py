"""The calibration of one image, for each way in which it is sampled and corrected."""

import functools
from collections.abc import Callable, Iterator

import numpy as np

from cellflow.processing.inspection import inspect_calibration
from cellflow.readers.opening import open_image
from cellflow.readers.sources import ArraySource
from everything.inputs import ARRAY_MPX, SLIDE_MPX, Inputs
from everything.timing import Case, Task, without_peer


def list_cases(inputs: Inputs) -> Iterator[Case]:
    def make_slide_task(megapixels: float) -> Task:
        def calibrate_slide() -> None:
            with open_image(path) as source:
                inspect_calibration(source)

        path = inputs.get_slide(megapixels)
        return calibrate_slide

    def make_array_task(build_pixels: Callable[[float], np.ndarray], megapixels: float) -> Task:
        return functools.partial(inspect_calibration, ArraySource(build_pixels(megapixels)))

    def build_padded_tissue(megapixels: float) -> np.ndarray:
        return np.pad(inputs.build_tissue(megapixels) * np.uint16(16), [(40, 40), (40, 40), (0, 0)])

    yield Case("A slide", "Mpx", SLIDE_MPX, without_peer(make_slide_task))
    for name, build_pixels in {
        "8-bit H&E": inputs.build_tissue,
        "12-bit H&E with padding": build_padded_tissue,
        "8 unnamed fluorescence channels": functools.partial(
            inputs.build_multiplex, channel_count=8
        ),
    }.items():
        yield Case(
            name, "Mpx", ARRAY_MPX, without_peer(functools.partial(make_array_task, build_pixels))
        )
