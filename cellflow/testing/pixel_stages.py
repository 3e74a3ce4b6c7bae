"""The checks that segmenters and extractors share."""

import json
import pickle
from abc import abstractmethod
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np

from cellflow.errors import ImageError
from cellflow.stages import Patch, PixelStage, Survey
from cellflow.testing.base import (
    ContractViolation,
    StageChecks,
    are_close,
    assert_contract,
)
from cellflow.testing.sample_images import SampleImage


def compute_stored_survey(stage: PixelStage, patch: Patch) -> Survey:
    """Return the survey after a JSON round trip, as the tiles of a large image receive it."""
    survey = stage.survey([patch])
    try:
        return json.loads(json.dumps(survey))
    except TypeError as error:
        raise ContractViolation(
            f"survey() must return JSON values, so use float() or tolist(): {error}"
        ) from None


class PixelStageChecks(StageChecks):
    @property
    @abstractmethod
    def image(self) -> SampleImage:
        """The user's example, or a synthetic image."""

    @abstractmethod
    def run_and_validate(self, image: SampleImage) -> Any:
        """Run the stage on `image`, assert that the results are as declared, and return them."""

    @abstractmethod
    def make_inputs(self, patch: Patch) -> tuple[Any, ...]:
        """Return the arguments of `call_stage` that come between the patch and the survey."""

    @abstractmethod
    def call_stage(self, patch: Patch, *rest: Any) -> Any:
        """Call `segment` or `measure`."""

    def check_one_pixel(self) -> None:
        """An image of one pixel, row or column gives results or an ImageError."""
        for height, width in (1, 1), (1, 40), (40, 1):
            window = np.s_[:height, :width]
            with suppress(ImageError):
                self.run_and_validate(
                    self.image.map_pixels(lambda pixels, window=window: pixels[window])
                )

    def check_channels(self) -> None:
        """One channel, five channels and an unknown pixel size give results or an ImageError."""
        for image in *self.image.iter_channel_variants(), replace(self.image, mpp=None):
            with suppress(ImageError):
                self.run_and_validate(image)

    def check_survey(self) -> None:
        """The survey is JSON, and gives the same results after it has been stored."""
        patch = self.image.to_patch()
        stored = compute_stored_survey(self.stage, patch)
        halo = self.stage.halo_px(patch.mpp, stored)
        assert_contract(
            isinstance(halo, int | np.integer) and halo >= 0,
            f"halo_px() must return an int >= 0, got {halo!r}",
        )
        results = (
            self.call_stage(patch, *self.make_inputs(patch), s)
            for s in (stored, self.stage.survey([patch]))
        )
        assert_contract(are_close(*results), "results change when the survey is stored as JSON")

    def check_unchanged_input(self) -> None:
        """The stage does not modify its inputs, which other stages share."""
        patch, reference = self.image.to_patch(), self.image.to_patch()
        inputs = *self.make_inputs(patch), self.stage.survey([patch])
        before = self.serialize_inputs(inputs)
        self.call_stage(patch, *inputs)
        planes = [(plane, reference.channel(name)) for name, plane in patch._planes.items()]
        assert_contract(
            all(are_close(*pair) for pair in [(patch.pixels, reference.pixels), *planes]),
            "the stage modified the patch's pixels; work on a copy",
        )
        assert_contract(
            self.serialize_inputs(inputs) == before,
            "the stage modified the cells or the survey; work on a copy",
        )

    def serialize_inputs(self, inputs: tuple[Any, ...]) -> bytes:
        return pickle.dumps(inputs)
