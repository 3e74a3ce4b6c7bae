"""Decide whether the pages of a TIFF without axis metadata are channels or separate images."""

import itertools
from collections.abc import Sequence

import numpy as np
from tifffile import TiffFile, TiffPageSeries

from cellflow.readers.planes import Plane, sample_pixels
from cellflow.readers.tiff_metadata import NUCLEAR_STAIN, read_imagej_labels, read_page_names

_MAX_CHANNEL_PAGES = 100
_MAX_LEVEL_RATIO = 1.5
_MIN_SEQUENCE_CORRELATION = 0.8
_INFERRED_NOTE = (
    "{} pages read as channels; if they are z planes or time points, save it as OME-TIFF"
)


def find_channel_pages(
    tiff: TiffFile, series: TiffPageSeries, axes: str, planes: Sequence[Plane]
) -> tuple[list[str], tuple[str, ...]] | None:
    """Return the channel names and notes if the pages of `series` are channels, or else None."""
    if len(axes) != 1 or planes[0].channel_count > 1 or len(planes) > _MAX_CHANNEL_PAGES:
        return None
    # ImageJ calls any plain stack "slices", so only its labels can reveal a stack of stains.
    labels = read_imagej_labels(tiff) if axes in "ZIQ" else []
    is_nuclear = {bool(NUCLEAR_STAIN.search(label)) for label in labels}
    if len(set(labels)) == len(planes) and is_nuclear == {True, False}:
        return labels, ()
    if axes not in "IQ":
        return None
    if len(series) == len(planes) and (names := read_page_names([p for p in series if p])):
        return names, ()
    samples = (np.nan_to_num(sample_pixels(plane)[:, 0].astype(float)) for plane in planes)
    # A stack that was saved as one array is one image, unless its pages form a smooth sequence.
    is_one_array = series.kind == "shaped"
    for first, second in itertools.pairwise(samples):
        if _differ_in_level(first, second) or (is_one_array and not _are_correlated(first, second)):
            return [], (_INFERRED_NOTE.format(len(planes)),)
    return None


def _differ_in_level(first: np.ndarray, second: np.ndarray) -> bool:
    """Adjacent z planes, time points and fields have similar histograms. Stains rarely do."""
    if not len(first) or not len(second):
        return False
    levels = np.abs([[sample.mean(), sample.std()] for sample in (first, second)])
    return bool((levels.max(axis=0) > _MAX_LEVEL_RATIO * levels.min(axis=0)).any())


def _are_correlated(first: np.ndarray, second: np.ndarray) -> bool:
    if len(first) != len(second) or not len(first) or not first.std() * second.std():
        return True
    return bool(np.corrcoef(first, second)[0, 1] > _MIN_SEQUENCE_CORRELATION)
