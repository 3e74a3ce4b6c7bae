"""The checks of a segmenter."""

import functools
import math
import tempfile
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from cellflow.errors import ImageError
from cellflow.pipeline.config import Pipeline, StageConfig
from cellflow.pipeline.resolved import ResolvedPipeline
from cellflow.processing.image_stats import compute_image_stats
from cellflow.processing.process_tile import segment_tile
from cellflow.stages import Cells, Patch, Segmenter, Survey
from cellflow.testing import sample_images
from cellflow.testing.base import CheckSkipped, TimedTask, assert_contract, measure_throughput
from cellflow.testing.pixel_stages import PixelStageChecks
from cellflow.testing.sample_images import DEFAULT_MPP, SampleImage

_SHAPE = 210, 450
_TILES_ACROSS = 3
_MAX_TILING_MISMATCH = 0.001
_MAX_DTYPE_MISMATCH = 0.2


class SegmenterChecks(PixelStageChecks):
    CHECK_NAMES = (
        *("parameters", "declared_regions", "empty_input", "one_pixel", "dtypes", "channels"),
        *("deterministic", "unchanged_input", "survey", "worker", "tiling", "speed"),
    )

    @cached_property
    def image(self) -> SampleImage:
        if self.example is not None:
            return SampleImage.from_example(self.example, self.mpp, self.stage)
        if type(self.stage).companions is not Segmenter.companions:
            return self._make_image_with_masks()
        candidates = [
            SampleImage(draw(*_SHAPE), self.mpp or DEFAULT_MPP)
            for draw in (
                sample_images.draw_brightfield,
                sample_images.draw_fluorescence,
                sample_images.draw_blood_smear,
            )
        ]
        return next(filter(self._has_cells, candidates), candidates[0])

    def _has_cells(self, image: SampleImage) -> bool:
        try:
            return len(_segment_image(image, self.stage)) > 0
        except ImageError:
            return False

    def _make_image_with_masks(self) -> SampleImage:
        with tempfile.TemporaryDirectory() as directory:
            image, mask = (Path(directory, part, "sample.png") for part in ("images", "masks"))
            labels = sample_images.draw_labels(*_SHAPE)[0].astype(np.uint16)
            for path, pixels in (image, sample_images.draw_brightfield(*_SHAPE)), (mask, labels):
                path.parent.mkdir()
                Image.fromarray(pixels).save(path)
            try:
                return SampleImage.from_example(image, self.mpp or DEFAULT_MPP, self.stage)
            except ImageError, FileNotFoundError:
                raise CheckSkipped(
                    "the stage needs companion files; give an example that has them"
                ) from None

    def make_task(self) -> Callable[[Any], Any]:
        return functools.partial(_segment_to_arrays, self.image)

    def make_inputs(self, patch: Patch) -> tuple[Any, ...]:
        return ()

    def call_stage(self, patch: Patch, survey: Survey) -> Any:  # type: ignore[override]
        return _cells_to_arrays(self.stage.segment(patch, survey))

    def run_and_validate(self, image: SampleImage) -> Cells:
        cells = _segment_image(image, self.stage)
        assert_contract(
            isinstance(cells, Cells), "segment() must return Cells, as Cells.from_labels does"
        )
        returned, declared = list(cells.masks), list(self.stage.regions())
        assert_contract(
            returned == declared,
            f"segment() returned the regions {returned}, but regions() declares {declared}",
        )
        for name, masks in cells.masks.items():
            assert_contract(
                len(masks) == len(cells), f"segment() must return one {name} mask for each cell"
            )
            assert_contract(
                masks.fit(image.pixels.shape[:2]), f"a {name} mask lies outside the patch"
            )
        first = cells.masks[declared[0]]
        for (row, column), (_, mask) in zip(cells.anchors - first.boxes[:, :2], first, strict=True):
            inside = 0 <= row < mask.shape[0] and 0 <= column < mask.shape[1] and mask[row, column]
            assert_contract(inside, f"an anchor is not in its {declared[0]}; use Cells.from_masks")
        return cells

    @cached_property
    def reference_cells(self) -> Cells:
        cells = self.run_and_validate(self.image)
        if not len(cells):
            raise CheckSkipped(
                "the stage finds no cells in the image; give an example that has some"
            )
        return cells

    def check_declared_regions(self) -> str:
        """The masks are those of `regions`, lie inside the patch, and contain their anchors."""
        return f"cells found: {len(self.reference_cells)}"

    def check_empty_input(self) -> None:
        """A black or a white image raises no error."""
        for value in 0, int(self.image.to_patch().appearance.full_scale):
            self.run_and_validate(self.image.fill_with(value))

    def check_dtypes(self) -> None:
        """The cells are about the same for uint8, uint16 and float32 pixels."""
        for name, image in self.image.iter_dtype_variants():
            assert_contract(
                _compute_mismatch(self.reference_cells, self.run_and_validate(image), image)
                <= _MAX_DTYPE_MISMATCH,
                f"the cells differ when the image is converted to {name}; express thresholds as "
                "fractions of patch.appearance.full_scale",
            )

    def check_tiling(self) -> None:
        """Tiling gives the same cell count, and 99.9% identical mask pixels."""
        if self.stage.whole_image:
            raise CheckSkipped("whole_image is true, so the stage is never tiled")
        resolved = ResolvedPipeline(
            Pipeline(self.name, None, StageConfig("segmenter", self.name, self.stage), ())
        )
        view, whole = self.image.to_resampled(), self.reference_cells
        survey, image = compute_image_stats(view, resolved.pipeline), view.grid.box
        side = max(image.shape) // _TILES_ACROSS + 1
        halo = self.stage.halo_px(self.image.mpp, survey.stages[0])
        if side + halo >= max(image.shape):
            raise CheckSkipped(f"halo_px()={halo} needs a larger example")
        tiled = Cells.join(
            [segment_tile(view, c, resolved, survey).cells for c in image.split_into_tiles(side)]
        )
        mismatch = _compute_mismatch(whole, tiled, self.image)
        assert_contract(
            len(tiled) == len(whole) and mismatch <= _MAX_TILING_MISMATCH,
            f"the stage finds {len(whole)} cells in the whole image and {len(tiled)} in its tiles, "
            f"and {mismatch:.1%} of their pixels differ; compute thresholds and other statistics "
            "in survey(), and let halo_px() cover the radius of every filter",
        )

    def check_speed(self) -> str:
        """The run time is at most linear in the number of pixels."""
        survey = self.stage.survey([self.image.to_patch()])

        def make_timed_task(scale: int) -> TimedTask:
            # Tiling a companion mask would duplicate its label ids.
            side = 1 if self.image.companions else math.isqrt(scale)
            repeats = side, side, 1
            patch = self.image.map_pixels(lambda pixels: np.tile(pixels, repeats)).to_patch()
            return lambda: self.stage.segment(patch, survey), math.prod(patch.shape) / 1e6

        return measure_throughput(make_timed_task, "megapixels")


def _segment_image(image: SampleImage, stage: Segmenter) -> Cells:
    patch = image.to_patch()
    return stage.segment(patch, stage.survey([patch]))


def _segment_to_arrays(image: SampleImage, stage: Segmenter) -> list[Any]:
    return _cells_to_arrays(_segment_image(image, stage))


def _cells_to_arrays(cells: Cells) -> list[Any]:
    return [cells.anchors, *([name, m.boxes, m.pixels] for name, m in cells.masks.items())]


def _compute_mismatch(first: Cells, second: Cells, image: SampleImage) -> float:
    """Return 1 - IoU of the two segmentations' mask pixels, over all regions."""
    coverage = np.zeros((2, len(first.masks), *image.pixels.shape[:2]), bool)
    for layers, cells in zip(coverage, (first, second), strict=True):
        for layer, masks in zip(layers, cells.masks.values(), strict=True):
            for window, mask in masks:
                layer[window] |= mask
    return (coverage[0] != coverage[1]).sum() / coverage.any(axis=0).sum()
