"""The size of an image's nuclei, as evidence for its pixel size and its scale."""

import math
from collections.abc import Sequence
from dataclasses import replace

from cellflow.arrays.box import Box
from cellflow.arrays.grid import Grid
from cellflow.errors import ImageError
from cellflow.processing.resampled_image import ResampledImage
from cellflow.stages import Appearance, Patch, Segmenter

MIN_MPP, MAX_MPP = 0.01, 50.0  # no light microscope resolves cells outside this range
_COMMON_MPP = (0.08, 3.0)
_MIN_DISAGREEMENT = 1.4
# The typical nuclear diameter of an image lies in this range, by the segmenter's `signal`.
_NUCLEUS_RANGES_UM = {"stain": (4.8, 9.8), "fluorescence": (5.0, 22.0)}
_DEFAULT_NUCLEUS_RANGE_UM = (3.5, 15.0)
_IMPOSSIBLE_FACTOR = 4
_WINDOW_COUNT, _WINDOW_SIZE = 4, 512


def describe_impossible_mpp(mpp: float, reason: str) -> ImageError:
    return ImageError(
        f"the pixel size of {mpp:g} µm is impossible: {reason}; give the right one with --mpp or "
        "in a manifest's mpp column"
    )


def estimate_nucleus_px(
    image: ResampledImage, appearance: Appearance, samples: Sequence[Patch]
) -> float | None:
    """Estimate the nuclear diameter in full-resolution pixels, ignoring any pixel size.

    Returns None if the network finds no nuclei.
    """
    from cellflow.segment.net.nuclei import FluorescenceStrategy, StainStrategy
    from cellflow.segment.net.stage import Net

    if (scale := image.grid.scale) != 1:
        native = ResampledImage(image.source, Grid(image.grid.height, image.grid.width, None))
        native.correction, boxes = image.correction, []
        for sample in samples[:: 1 + (len(samples) - 1) // _WINDOW_COUNT]:
            y, x = (
                int((a + b / 2) * scale) for a, b in zip(sample.origin, sample.shape, strict=True)
            )
            margin = _WINDOW_SIZE // 2 if len(samples) > 1 else _WINDOW_SIZE
            boxes.append(Box(y, x, y, x).pad(margin).intersection(image.source_box))
        boxes = [box for box in boxes if min(box.shape) > 0] or [image.source_box]
        samples = [native.make_patch(box, appearance) for box in boxes]
    samples = [replace(sample, mpp=None) for sample in samples]
    if appearance.brightfield:
        return StainStrategy(Net()).estimate_nucleus_px(samples)
    return FluorescenceStrategy(Net(signal="fluorescence")).estimate_nucleus_px(samples)


def needs_mpp_check(mpp: float, file_mpp: float | None) -> bool:
    """Return whether `mpp` is unusual, or overrides a different value in the file."""
    is_override = file_mpp is not None and abs(math.log(mpp / file_mpp)) > math.log(
        _MIN_DISAGREEMENT
    )
    return is_override or not _COMMON_MPP[0] <= mpp <= _COMMON_MPP[1]


def check_mpp_against_nuclei(
    mpp: float, file_mpp: float | None, nucleus_px: float, segmenter: Segmenter
) -> None:
    """Raise `ImageError` if the nuclei rule out `mpp`, or side with the file against it."""
    signal = getattr(segmenter, "signal", None)
    low, high = _NUCLEUS_RANGES_UM.get(str(signal), _DEFAULT_NUCLEUS_RANGE_UM)
    diameter_um = nucleus_px * mpp
    if low <= diameter_um <= high:
        return
    if file_mpp and low <= nucleus_px * file_mpp <= high:
        errors = [
            abs(math.log(nucleus_px * size / math.sqrt(low * high))) for size in (mpp, file_mpp)
        ]
        if errors[0] > errors[1]:
            raise ImageError(
                f"the given pixel size of {mpp:g} µm contradicts both the file, which states "
                f"{file_mpp:g}, and the nuclei, which would be {diameter_um:.1f} µm wide; leave "
                "out --mpp, or use --default-mpp for images that state none"
            )
    if not low / _IMPOSSIBLE_FACTOR <= diameter_um <= high * _IMPOSSIBLE_FACTOR:
        raise describe_impossible_mpp(mpp, f"the nuclei would be {diameter_um:.3g} µm wide")
