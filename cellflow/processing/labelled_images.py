"""Read images with their outlines into memory, for plugins that train a segmenter."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cellflow.arrays.appearance import estimate_appearance, standardize_pixels
from cellflow.errors import CellflowError, ImageError
from cellflow.readers.opening import open_image
from cellflow.readers.selection import get_suffixes
from cellflow.segment.given.stage import GivenMasks, rasterize_masks
from cellflow.stages import CELL, NUCLEUS, Patch

MAX_PIXELS = 10_000**2


class LabelledImage(NamedTuple):
    """`nuclei` and `cells` are label images, which are equal if no cytoplasm is outlined."""

    path: Path
    patch: Patch
    nuclei: np.ndarray
    cells: np.ndarray


def read_labelled_images(
    directory: str | Path, *, mpp: float | None = None
) -> Iterator[LabelledImage]:
    """Read every image below a directory that has outlines, at full resolution.

    Parameters
    ----------
    directory : str or Path
        Images and outlines in any layout that the `masks` segmenter reads.
    mpp : float, optional
        Micrometres per pixel, which overrides the files' pixel size.

    Yields
    ------
    LabelledImage
        The `path`, the pixels as a `patch`, and the label images `nuclei` and `cells`.

    Raises
    ------
    CellflowError
        If no image has outlines, or if one is unreadable or over 100 megapixels.
    """
    if not Path(directory).is_dir():
        raise CellflowError(f"{directory} is not a directory")
    segmenter, image_count = GivenMasks(), 0
    for path in sorted(Path(directory).rglob("*")):
        if not _is_image(path) or path.name.startswith("."):
            continue
        try:
            outline_files = dict(segmenter.companions(path))
        except ImageError:
            continue
        image_count += 1
        try:
            yield _read_labelled_image(path, outline_files, segmenter, mpp)
        except ImageError as error:
            raise CellflowError(f"{path}: {error}") from None
    if not image_count:
        raise CellflowError(
            f"{directory} has no image with outlines, such as images/a.png with masks/a.png"
        )


def _is_image(path: Path) -> bool:
    return path.name.lower().endswith(get_suffixes())


def _read_labelled_image(
    path: Path, outline_files: dict[str, Path], segmenter: GivenMasks, mpp: float | None
) -> LabelledImage:
    pixels, channels, file_mpp = _read_pixels(path)
    companions: dict[str, np.ndarray | bytes] = {}
    for name, file in outline_files.items():
        companions[name] = content = _read_pixels(file)[0] if _is_image(file) else file.read_bytes()
        if isinstance(content, np.ndarray) and content.shape[:2] != pixels.shape[:2]:
            raise ImageError(
                f"{file.name} has shape {content.shape[:2]}, and the image {pixels.shape[:2]}"
            )
    pixels = standardize_pixels(pixels)
    appearance = estimate_appearance(pixels, channels)
    patch = Patch(pixels, appearance, mpp or file_mpp, companions=companions)
    cells = segmenter.segment(patch, segmenter.survey([patch]))
    labels = (rasterize_masks(cells.masks[region], patch.shape) for region in (NUCLEUS, CELL))
    return LabelledImage(path, patch, *labels)


def _read_pixels(path: Path) -> tuple[np.ndarray, tuple[str, ...], float | None]:
    with open_image(path) as source:
        info = source.info
        if info.height * info.width > MAX_PIXELS:
            raise ImageError(
                f"{info.width} x {info.height} pixels exceed the limit of 100 megapixels; "
                "crop the regions that are fully outlined"
            )
        return source.read(0, 0, info.height, info.width), info.channels, info.mpp
