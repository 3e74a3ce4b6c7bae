"""The outlines supplied with an image, as ground truth for scoring or training a segmenter."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np

from cellflow.arrays.appearance import estimate_appearance
from cellflow.arrays.grid import Grid
from cellflow.errors import CellflowError, ImageError
from cellflow.pipeline.config import Pipeline
from cellflow.processing.resampled_image import ResampledImage
from cellflow.readers.opening import open_image
from cellflow.runner.options import RunOptions
from cellflow.segment.given import rasters
from cellflow.segment.given.files import HERLEV, MASK, find_outline_files
from cellflow.segment.given.stage import GivenMasks, rasterize_masks
from cellflow.stages import Patch
from cellflow.training.datasets.labels import LabelledImage, LabelledImages
from cellflow.training.datasets.resolution import get_pixel_size

MAX_PIXELS = 2**27
_SAMPLED_IMAGE_COUNT = 8


def has_outlines(image: LabelledImage) -> bool:
    return bool(find_outline_files(Path(image.path)))


def read_outlined_patch(
    image: LabelledImage, options: RunOptions | None = None, working_mpp: float | None = None
) -> Patch:
    """Read the whole image, with its outline files as the patch's companions."""
    try:
        with ExitStack() as stack:
            source = stack.enter_context(open_image(image.path))
            shape = source.info.height, source.info.width
            mpp = get_pixel_size(image, source.info.mpp, options or RunOptions())
            grid = Grid.from_mpp(*shape, mpp, working_mpp)
            if grid.box.area > MAX_PIXELS:
                raise ImageError(
                    f"outlines are scored or trained on for images of up to {MAX_PIXELS // 10**6} "
                    f"megapixels, got {grid.box.area // 10**6}; crop the outlined fields"
                )
            companions: dict[str, ResampledImage | bytes] = {}
            for kind, file in find_outline_files(Path(image.path)).items():
                if kind not in (MASK, HERLEV):
                    companions[kind] = file.read_bytes()
                    continue
                mask = stack.enter_context(open_image(file))
                if (mask_shape := (mask.info.height, mask.info.width)) != shape:
                    raise ImageError(f"{file.name} has the shape {mask_shape}, expected {shape}")
                companions[kind] = ResampledImage(mask, grid)
            resampled = ResampledImage(source, grid, companions)
            appearance = estimate_appearance(resampled.read_pixels(grid.box), source.info.channels)
            return resampled.make_patch(grid.box, appearance)
    except ImageError as error:
        raise ImageError(f"{image.name}: {error}") from None


def read_label_images(patch: Patch) -> tuple[np.ndarray, np.ndarray | None]:
    """Return label images of the nuclei, and of the whole cells if they are outlined."""
    nuclei, cells = GivenMasks().read_masks(patch)
    cell_labels = None if cells is None else rasterize_masks(cells, patch.shape)
    return rasterize_masks(nuclei, patch.shape), cell_labels


def read_semantic_mask(patch: Patch) -> np.ndarray:
    """Return 0 for background, 1 for cytoplasm, 2 for nucleus and 255 for unlabelled pixels."""
    plane = rasters.get_mask_plane(patch.companions)
    if plane is not None and rasters.detect_mask_kind([plane]) == "parts":
        return plane
    nuclei, cells = read_label_images(patch)
    mask = np.zeros(patch.shape, np.uint8) if cells is None else (cells > 0).astype(np.uint8)
    mask[nuclei > 0] = rasters.NUCLEUS_VALUE
    return mask


def outlines_only_nuclei(data: LabelledImages) -> bool:
    """Return whether a sample of the images has no whole-cell outline."""
    images = list(filter(has_outlines, data.images))
    try:
        patches = map(read_outlined_patch, images[:: 1 + len(images) // _SAMPLED_IMAGE_COUNT])
        return all(GivenMasks().read_masks(patch)[1] is None for patch in patches)
    except ImageError:  # reported when the image is processed
        return False


def fit_segmenter(pipeline: Pipeline, data: LabelledImages, options: RunOptions) -> Pipeline:
    """Return `pipeline` with its segmenter fitted to the images' masks or scribbles."""
    segmenter, images = pipeline.segmenter, list(filter(has_outlines, data.images))
    if not hasattr(segmenter.stage, "fit"):
        raise CellflowError(f"the segmenter {segmenter.name} cannot be trained; elm-pixels can")
    if not images:
        raise CellflowError(f"{data.source} has no masks to train the segmenter on, in masks/")
    patches = (read_outlined_patch(image, options, pipeline.working_mpp) for image in images)
    try:
        stage = segmenter.stage.fit((patch, read_semantic_mask(patch)) for patch in patches)
    except ValueError as error:
        raise CellflowError(f"{segmenter.name}: {error}") from error
    return replace(pipeline, segmenter=replace(segmenter, stage=stage))
