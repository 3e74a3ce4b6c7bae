"""The checks of an extractor."""

import functools
import math
import pickle
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from cellflow.arrays.box import Box
from cellflow.errors import ImageError
from cellflow.pipeline.parameters import build_stage
from cellflow.pipeline.resolved import FIXED_COLUMNS
from cellflow.stages import CELL, CYTOPLASM, NUCLEUS, Cells, Column, Extractor, Patch, Survey
from cellflow.testing import sample_images
from cellflow.testing.base import (
    TimedTask,
    assert_contract,
    find_differing_columns,
    measure_throughput,
)
from cellflow.testing.pixel_stages import PixelStageChecks
from cellflow.testing.sample_images import DEFAULT_MPP, SampleImage

_SHAPE = 150, 210
_REGIONS = NUCLEUS, CELL, CYTOPLASM
_MAX_TILED_CELLS = 12


class ExtractorChecks(PixelStageChecks):
    CHECK_NAMES = (
        *("parameters", "declared_columns", "empty_input", "one_pixel", "dtypes", "channels"),
        *("deterministic", "unchanged_input", "survey", "worker", "tiling", "speed"),
    )

    def build_stage(self) -> Any:
        regions = {} if self.stage_class.fixed_regions else {"regions": _REGIONS}
        return build_stage(self.name, self.stage_class, regions | self.settings)

    @cached_property
    def image(self) -> SampleImage:
        if self.example is not None:
            return SampleImage.from_example(self.example, self.mpp, self.stage)
        candidates = [
            SampleImage(draw(*_SHAPE), self.mpp or DEFAULT_MPP)
            for draw in (sample_images.draw_brightfield, sample_images.draw_immunostain)
        ]
        return next(filter(self._has_values, candidates), candidates[0])

    def _has_values(self, image: SampleImage) -> bool:
        """Return False if the stage raises `ImageError` for `image`, or returns only NaN."""
        try:
            return not np.isnan(_measure_with_names(image, self.stage)[1]).all()
        except ImageError:
            return False

    def make_task(self) -> Callable[[Any], Any]:
        return functools.partial(_measure_with_names, self.image)

    def make_inputs(self, patch: Patch) -> tuple[Cells]:
        return (_make_cells_for_patch(patch, self.stage),)

    def serialize_inputs(self, inputs: tuple[Any, ...]) -> bytes:
        cells, survey = inputs
        masks = [cells.region(name) for name in self.stage.regions]
        return pickle.dumps((survey, cells.anchors, [(m.boxes, m.pixels) for m in masks]))

    def call_stage(self, patch: Patch, cells: Cells, survey: Survey) -> np.ndarray:  # type: ignore[override]
        values = np.asarray(self.stage.measure(patch, cells, survey), np.float32)
        expected = len(cells), len(self.stage.columns())
        assert_contract(
            values.shape == expected,
            f"measure() returned the shape {values.shape} for {expected[0]} cells and "
            f"{expected[1]} columns",
        )
        self._assert_no_columns(
            np.flatnonzero(np.isinf(values).any(axis=0)), "infinite; return NaN instead"
        )
        return values

    def run_and_validate(self, image: SampleImage, cells: Cells | None = None) -> np.ndarray:
        patch = image.to_patch()
        cells = _make_cells_for_patch(patch, self.stage) if cells is None else cells
        return self.call_stage(patch, cells, self.stage.survey([patch]))

    def _assert_no_columns(self, columns: Sequence[int] | np.ndarray, violation: str) -> None:
        if len(columns):
            others_note = f" (with {len(columns) - 1} more)" if len(columns) > 1 else ""
            assert_contract(
                False,
                f"the column {self.stage.columns()[columns[0]].name}{others_note} is {violation}",
            )

    def check_declared_columns(self) -> str:
        """The columns have unique names and descriptions, and `measure` returns values for them."""
        columns = self.stage.columns()
        assert_contract(
            columns and all(isinstance(c, Column) for c in columns),
            "columns() must return a non-empty list of Column",
        )
        counts = Counter([*FIXED_COLUMNS, *(column.name for column in columns)])
        for index, column in enumerate(columns):
            violations = {
                "a duplicate, or has a name that cellflow reserves": counts[column.name] > 1,
                "not described": not column.description,
                "not of dimension 0, 1, 2 or 3": column.dimension not in range(4),
            }
            for violation, present in violations.items():
                self._assert_no_columns([index] if present else [], violation)
        assert_contract(np.isfinite(self.run_and_validate(self.image)).any(), "every value is NaN")
        return f"columns: {len(columns)}"

    def check_empty_input(self) -> None:
        """Constant cells, and cells that have only their first region, each get a row."""
        for value in 0, int(self.image.to_patch().appearance.full_scale):
            self.run_and_validate(self.image.fill_with(value))
        nuclei, _ = sample_images.draw_labels(*self.image.pixels.shape[:2])
        for others in nuclei, np.zeros_like(nuclei):
            self.run_and_validate(self.image, _make_cells(self.stage, nuclei, others))

    def check_one_pixel(self) -> None:
        """A one-pixel cell gets a row. A one-pixel image gets a row or raises ImageError."""
        dots = np.zeros(self.image.pixels.shape[:2], np.int32)
        dots[0, 0], dots[len(dots) // 2, len(dots.T) // 2] = 1, 2
        for others in dots, dots + np.roll(dots, 1, axis=1):
            self.run_and_validate(self.image, _make_cells(self.stage, dots, others))
        super().check_one_pixel()

    def check_dtypes(self) -> None:
        """The stage accepts uint8, uint16 and float32 pixels, without integer overflow."""
        variants = dict(self.image.iter_dtype_variants())
        for image in variants.values():
            self.run_and_validate(image)
        # One channel, because conversion to grey rounds integers and not floats.
        grey = next(variants["uint8"].iter_channel_variants())
        try:
            integral = self.run_and_validate(grey)
        except ImageError:
            return
        floating = self.run_and_validate(replace(grey, pixels=grey.pixels.astype(np.float32)))
        self._assert_no_columns(
            find_differing_columns(integral, floating),
            "different for uint8 and float32 pixels of equal value; uint8 arithmetic overflows, "
            "so convert to float first",
        )

    def check_tiling(self) -> None:
        """A cell gets the same values alone, in the smallest tile that contains its halo."""
        patch = self.image.to_patch()
        cells, survey = _make_cells_for_patch(patch, self.stage), self.stage.survey([patch])
        whole, halo = self.call_stage(patch, cells, survey), self.stage.halo_px(patch.mpp, survey)
        isolated = whole.copy()
        for index in range(0, len(cells), math.ceil(len(cells) / _MAX_TILED_CELLS)):
            cell = cells.take(np.array([index]))
            box = Box.from_bounds(cell.bounds()).pad(halo).intersection(Box(0, 0, *patch.shape))
            tile = replace(patch, pixels=patch.pixels[box.to_slices()].copy(), origin=box[:2])
            isolated[index] = self.call_stage(tile, cell.shifted(-box.top, -box.left), survey)[0]
        self._assert_no_columns(
            find_differing_columns(whole, isolated),
            "different in another tile; compute image statistics in survey(), let halo_px() "
            "cover the radius of every filter, and do not depend on the other cells",
        )

    def check_speed(self) -> str:
        """The run time is at most linear in the number of cells."""
        survey = self.stage.survey([self.image.to_patch()])

        def make_timed_task(scale: int) -> TimedTask:
            repeats = math.isqrt(scale), math.isqrt(scale), 1
            patch = self.image.map_pixels(lambda pixels: np.tile(pixels, repeats)).to_patch()
            cells = _make_cells_for_patch(patch, self.stage)
            return lambda: self.stage.measure(patch, cells, survey), len(cells)

        return measure_throughput(make_timed_task, "cells")


def _make_cells(stage: Extractor, first: np.ndarray, others: np.ndarray) -> Cells:
    """Build cells with the stage's regions: labels `first` for the first, `others` for the rest."""
    has_standard_regions = set(stage.regions) <= set(_REGIONS)
    name, *rest = (NUCLEUS, CELL) if has_standard_regions else stage.regions
    return Cells.from_labels(**{name: first}, **dict.fromkeys(rest, others))


def _make_cells_for_patch(patch: Patch, stage: Extractor) -> Cells:
    nuclei, cells = sample_images.draw_labels(*patch.shape)
    if not nuclei.any():
        nuclei = cells = np.ones(patch.shape, np.int32)
    return _make_cells(stage, nuclei, cells)


def _measure_with_names(image: SampleImage, stage: Extractor) -> list[Any]:
    patch = image.to_patch()
    values = stage.measure(patch, _make_cells_for_patch(patch, stage), stage.survey([patch]))
    return [[column.name for column in stage.columns()], np.asarray(values, np.float32)]
