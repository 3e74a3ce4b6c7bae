"""Synthetic brightfield images of nuclei."""

import cv2
import numpy as np
import tifffile
from PIL import Image

BACKGROUND_RGB, NUCLEUS_RGB = (242, 240, 243), (70, 40, 130)


def generate_centres(height, width, spacing=31, seed=0):
    """Return the (row, column) points of a jittered grid."""
    grid = np.mgrid[14 : height - 14 : spacing, 14 : width - 14 : spacing].reshape(2, -1).T
    return grid + np.random.default_rng(seed).integers(-3, 4, grid.shape)


def draw_nuclei(height, width, spacing=31, seed=0, centres=None):
    """Return a noisy RGB image with a dark ellipse at each of `centres` (default: a grid)."""
    rng = np.random.default_rng(seed)
    image = np.full((height, width, 3), BACKGROUND_RGB, np.uint8)
    for y, x in generate_centres(height, width, spacing, seed) if centres is None else centres:
        axes = tuple(rng.integers(6, 9, 2).tolist())
        cv2.ellipse(image, (int(x), int(y)), axes, int(rng.integers(180)), 0, 360, NUCLEUS_RGB, -1)
    return cv2.add(image, rng.integers(0, 5, image.shape, np.uint8))


def write_image(path, image, mpp=None, levels=(1,)):
    """Write a tiled pyramid if `path` ends in .tif, and any other format with Pillow."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix != ".tif":
        Image.fromarray(image).save(path)
        return path
    options = {"tile": (256, 256), "compression": "zstd"}
    if mpp:
        options |= {"resolution": (1e4 / mpp,) * 2, "resolutionunit": "CENTIMETER"}
    with tifffile.TiffWriter(path) as tiff:
        tiff.write(image, subifds=len(levels) - 1, **options)
        for factor in levels[1:]:
            level = cv2.resize(
                image, None, fx=1 / factor, fy=1 / factor, interpolation=cv2.INTER_AREA
            )
            tiff.write(level, subfiletype=1, **options)
    return path


def write_archive(directory, crop_count=5, slide_count=1, slide_size=700):
    """Write small crops, which are batched, and slides, which span several 256 px tiles."""
    for index in range(crop_count):
        write_image(directory / f"crop{index:03}.png", draw_nuclei(90, 120, seed=index))
    for index in range(slide_count):
        slide = draw_nuclei(slide_size, slide_size, seed=100 + index)
        write_image(directory / f"slide{index}.tif", slide, mpp=0.5)
    return directory
