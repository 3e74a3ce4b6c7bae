"""A quick look at image files, to choose a pipeline for them or to show their calibration."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from cellflow.arrays.appearance import Modality, estimate_appearance, standardize_pixels
from cellflow.arrays.grid import Grid
from cellflow.pipeline.documents import DEFAULT_PIPELINE
from cellflow.pipeline.selection import choose_pipeline
from cellflow.processing.calibration import PIPELINE_FOR_MODALITY, detect_image_modality
from cellflow.processing.image_stats import compute_calibration
from cellflow.processing.resampled_image import ResampledImage
from cellflow.readers.opening import list_scenes, open_image
from cellflow.readers.paths import as_path
from cellflow.readers.selection import select_reader
from cellflow.stages import RGB, Source

_MAX_SAMPLED_FILES, _DECISIVE_LEAD = 9, 2
_MAX_DECODED_PIXELS = 2**26
_WINDOW_SIZE = 1024


def choose_preset(paths: Sequence[str], segmenter: str | None = None) -> str:
    """Return the preset for the modality of most of an even sample of `paths`.

    Only `net` and `watershed` serve both modalities, so another `segmenter` gets the default.
    """
    if not _serves_both_modalities(segmenter):
        return DEFAULT_PIPELINE
    votes: Counter[Modality] = Counter()
    # A golden-ratio sequence spreads every prefix of the sample over the list.
    fractions = np.arange(_MAX_SAMPLED_FILES) * (5**0.5 - 1) / 2 % 1
    for index in dict.fromkeys(int(fraction * len(paths)) for fraction in fractions if paths):
        with suppress(Exception):  # the run reports a file that cannot be read
            votes.update(_vote_on_file(paths[index]))
        if abs(votes["brightfield"] - votes["fluorescence"]) >= _DECISIVE_LEAD * _MAX_SAMPLED_FILES:
            break
    return PIPELINE_FOR_MODALITY[max(PIPELINE_FOR_MODALITY, key=votes.__getitem__)]


def choose_source_preset(source: Source, segmenter: str | None = None) -> str:
    """Return the preset for the modality of an open image. See `choose_preset`."""
    if not _serves_both_modalities(segmenter):
        return DEFAULT_PIPELINE
    [modality] = _vote_on_source(source)
    return PIPELINE_FOR_MODALITY[modality]


def _serves_both_modalities(segmenter: str | None) -> bool:
    return segmenter is None or segmenter.lower() in ("net", "watershed")


def _vote_on_file(path: str) -> dict[Modality, int]:
    info = list_scenes(path)[0]
    # A plugin's reader could crash this process.
    is_plugin = type(select_reader(as_path(path))).__module__.partition(".")[0] != "cellflow"
    if is_plugin or (not info.tiled and info.height * info.width > _MAX_DECODED_PIXELS):
        return {"brightfield" if info.channels == RGB else "fluorescence": 1}
    with open_image(path, info.scene) as source:
        return _vote_on_source(source)


def _vote_on_source(source: Source) -> dict[Modality, int]:
    """Return a modality with its weight: one clear image outweighs all unclear ones."""
    info, level = source.info, len(source.info.downsamples) - 1
    size = _WINDOW_SIZE if info.tiled else max(info.height, info.width)
    sides = [max(int(side / info.downsamples[level]), 1) for side in (info.height, info.width)]
    top, left = (max(side - size, 0) // 2 for side in sides)
    window = source.read(top, left, min(size, sides[0]), min(size, sides[1]), level)
    pixels = standardize_pixels(window, keep_nan=True)
    if modality := detect_image_modality(pixels, info.channels):
        return {modality: _MAX_SAMPLED_FILES}
    is_bright = estimate_appearance(standardize_pixels(pixels), info.channels).brightfield
    return {"brightfield" if is_bright else "fluorescence": 1}


def inspect_calibration(source: Source) -> dict[str, Any]:
    """Return the `Calibration.summary` of an image under the preset that fits it, and its name."""
    info = source.info
    # With `masks`, which needs no modality, the calibration follows the image alone.
    pipeline = choose_pipeline(DEFAULT_PIPELINE, segmenter="masks", features=[])
    grid = Grid(info.height, info.width, info.mpp)
    summary = compute_calibration(ResampledImage(source, grid), pipeline).summary
    return summary | {"pipeline": PIPELINE_FOR_MODALITY[summary["modality"]]}
