"""Input images for the contract checks: synthetic ones, or the user's example."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import cv2
import numpy as np

from cellflow.arrays.appearance import estimate_appearance
from cellflow.arrays.grid import Grid
from cellflow.processing.resampled_image import ResampledImage
from cellflow.readers.opening import open_image
from cellflow.readers.selection import get_suffixes
from cellflow.readers.sources import ArraySource
from cellflow.stages import Patch, Segmenter

DEFAULT_MPP = 0.5
SPACING_PX = 56
_MAX_EXAMPLE_SIDE_PX = 1024
_BACKGROUND, _RED_CELL = (240, 237, 240), (215, 160, 160)
_CYTOPLASM, _CHROMATIN = (190, 175, 215), (70, 40, 130)
_DAB_CYTOPLASM, _HAEMATOXYLIN_CHROMATIN = (190, 160, 130), (70, 70, 130)


@dataclass(frozen=True)
class SampleImage:
    """An image in memory, with the companion files that a segmenter requested."""

    pixels: np.ndarray
    mpp: float | None
    companions: Mapping[str, np.ndarray | bytes] = field(default_factory=dict)
    channels: tuple[str, ...] | None = None

    @classmethod
    def from_example(cls, example: Any, mpp: float | None, stage: Any) -> Self:
        """Wrap an array, or read the top left corner of an image file."""
        if not isinstance(example, str | Path):
            return cls(Patch.of(example).pixels, mpp)
        with open_image(Path(example)) as source:
            pixels, info = (
                source.read(0, 0, _MAX_EXAMPLE_SIDE_PX, _MAX_EXAMPLE_SIDE_PX),
                source.info,
            )
        files = stage.companions(Path(example)) if isinstance(stage, Segmenter) else {}
        companions = {name: _read_companion(file) for name, file in files.items()}
        return cls(pixels, mpp or info.mpp, companions, info.channels)

    def to_resampled(self) -> ResampledImage:
        grid = Grid(self.pixels.shape[0], self.pixels.shape[1], self.mpp)
        companions = {
            name: companion
            if isinstance(companion, bytes)
            else ResampledImage(ArraySource(companion), grid)
            for name, companion in self.companions.items()
        }
        return ResampledImage(
            ArraySource(self.pixels.copy(), channels=self.channels), grid, companions
        )

    def to_patch(self) -> Patch:
        view = self.to_resampled()
        pixels = view.read_pixels(view.grid.box)
        return view.make_patch(
            view.grid.box, estimate_appearance(pixels, view.source.info.channels), pixels
        )

    def map_pixels(self, function: Any) -> Self:
        """Return a copy with `function` applied to the pixels and to the companion images."""
        companions = {
            name: companion if isinstance(companion, bytes) else function(companion)
            for name, companion in self.companions.items()
        }
        return replace(self, pixels=function(self.pixels), companions=companions)

    def fill_with(self, value: int) -> SampleImage:
        blank = self.map_pixels(np.zeros_like)
        return replace(blank, pixels=blank.pixels + np.array(value, self.pixels.dtype))

    def iter_dtype_variants(self) -> Iterator[tuple[str, SampleImage]]:
        """Yield the image converted to each supported dtype, with the dtype's name."""
        normalized = self.pixels / np.float32(self.to_patch().appearance.full_scale)
        for name, white in ("uint8", 255), ("uint16", 65535), ("float32", 1):
            scaled = normalized if white == 1 else (normalized.clip(0, 1) * white).round()
            yield name, replace(self, pixels=scaled.astype(name))

    def iter_channel_variants(self) -> Iterator[SampleImage]:
        for count in 1, 5:
            pixels = self.pixels.take(range(count), axis=2, mode="wrap")
            yield replace(self, pixels=pixels, channels=None)


def _read_companion(file: Path) -> np.ndarray | bytes:
    is_image = file.name.lower().endswith(get_suffixes())
    return SampleImage.from_example(file, None, None).pixels if is_image else file.read_bytes()


def draw_labels(height: int, width: int) -> tuple[np.ndarray, np.ndarray]:
    """Return label images of nuclei and of whole cells, some of which cross the border."""
    rng = np.random.default_rng(0)
    nuclei, cells = np.zeros((2, height, width), np.int32)
    centres = np.mgrid[8:height:SPACING_PX, 8:width:SPACING_PX].reshape(2, -1).T
    for label, (y, x) in enumerate((centres + rng.integers(-6, 1, centres.shape)).tolist(), 1):
        for labels, radii in (cells, (18, 24)), (nuclei, (6, 10)):
            axes, angle = rng.integers(*radii, 2).tolist(), int(rng.integers(180))
            cv2.ellipse(labels, (x, y), axes, angle, 0, 360, label, cv2.FILLED)
    return nuclei, cells


def draw_brightfield(height: int, width: int) -> np.ndarray:
    """Draw stained cells that fade to the right, so that each tile has different statistics."""
    nuclei, cells = draw_labels(height, width)
    return _render_class_map((cells > 0).astype(int) + (nuclei > 0))


def draw_immunostain(height: int, width: int) -> np.ndarray:
    """Draw the cells of `draw_brightfield` with DAB cytoplasm and haematoxylin nuclei."""
    nuclei, cells = draw_labels(height, width)
    palette = _BACKGROUND, _DAB_CYTOPLASM, _HAEMATOXYLIN_CHROMATIN
    return _render_class_map((cells > 0).astype(int) + (nuclei > 0), palette)


def draw_blood_smear(height: int, width: int) -> np.ndarray:
    """Draw a few leukocytes among red cells."""
    class_map = np.zeros((height, width), np.uint8)
    for index, (y, x) in enumerate(np.mgrid[15:height:27, 15:width:27].reshape(2, -1).T.tolist()):
        for class_index, radius in [(3, 8)] if index % 19 else [(1, 13), (2, 9)]:
            cv2.circle(class_map, (x, y), radius, class_index, cv2.FILLED)
    return _render_class_map(class_map)


def _render_class_map(
    class_map: np.ndarray,
    palette: Sequence[tuple[int, int, int]] = (_BACKGROUND, _CYTOPLASM, _CHROMATIN, _RED_CELL),
) -> np.ndarray:
    colours = np.array(palette, np.float32)
    stain = cv2.GaussianBlur((colours[0] - colours)[class_map], (0, 0), 1)
    stain *= np.linspace(1.1, 0.6, class_map.shape[1])[:, None]
    noise = np.random.default_rng(0).normal(0, 2, stain.shape)
    return (colours[0] - stain + noise).clip(0, 255).astype(np.uint8)


def draw_fluorescence(height: int, width: int) -> np.ndarray:
    """Draw the cells of `draw_brightfield`, bright on a dark background, in one channel."""
    return 255 - draw_brightfield(height, width)[..., 1:2]
