"""Rejects black pigment, such as carbon, that a segmenter mistook for nuclei."""

import numpy as np

from cellflow.stages import Cells, Patch

_MAX_TRANSMITTANCE = 0.3
# Chroma is the range of the optical densities over their mean.
_MAX_CHROMA, _MAX_CHROMA_WITH_DAB = 0.18, 0.06
_MIN_DAB_FRACTION = 0.02
_MIN_IMAGE_CHROMA = 6 / 255
_RIM_PX = 2


def find_pigment(patch: Patch, cells: Cells, max_chroma: float) -> np.ndarray:
    """Return which cells of a bright-field RGB patch are dark and colourless, rim included.

    A nucleus that is saturated with DAB or haematoxylin can be black too, but the stain's hue
    shows at its rim.
    """
    white = np.array(patch.appearance.white, np.float32)
    colours = patch.pixels[tuple(cells.anchors.T)] / white
    brightest = colours.max(axis=1)
    is_pigment = (brightest < _MAX_TRANSMITTANCE) & (brightest - colours.min(axis=1) < 0.08)
    masks = next(iter(cells.masks.values()))
    for index in np.flatnonzero(is_pigment).tolist():
        (rows, columns), mask = masks[index]
        core = patch.pixels[rows, columns][mask].mean(axis=0) / white
        top, left = max(rows.start - _RIM_PX, 0), max(columns.start - _RIM_PX, 0)
        window = patch.pixels[top : rows.stop + _RIM_PX, left : columns.stop + _RIM_PX] / white
        window = window.reshape(-1, 3)
        # Relative to the surrounding tissue, whose own stain would otherwise colour the rim.
        brightness = window.mean(axis=1)
        surround = window[brightness >= np.quantile(brightness, 0.8)].mean(axis=0)
        is_rim = (brightness > 0.2 * surround.mean()) & (brightness < 0.6 * surround.mean())
        is_pigment[index] = (
            is_rim.any()
            and _compute_chroma(core / surround) < max_chroma
            and _compute_chroma(window[is_rim].mean(axis=0) / surround) < max_chroma
        )
    return is_pigment


def choose_pigment_chroma(samples: list[Patch]) -> float:
    """Return the `max_chroma` for an image: 0 if it is grey, and low if it contains DAB."""
    colours = np.concatenate([s.pixels[::5, ::5].reshape(-1, 3) for s in samples])
    red, green, blue = colours.T / np.array(samples[0].appearance.white, np.float32)[:, None]
    low, high = np.minimum(np.minimum(red, green), blue), np.maximum(np.maximum(red, green), blue)
    is_coloured = (low < 0.7) & (high - low > _MIN_IMAGE_CHROMA)
    coloured_count = np.count_nonzero(is_coloured)
    if coloured_count <= 0.3 * np.count_nonzero(low < 0.7):
        return 0.0
    brown_count = np.count_nonzero(is_coloured & (red > green) & (green > blue + _MIN_IMAGE_CHROMA))
    return _MAX_CHROMA_WITH_DAB if brown_count > _MIN_DAB_FRACTION * coloured_count else _MAX_CHROMA


def _compute_chroma(transmittances: np.ndarray) -> float:
    densities = -np.log10(np.maximum(transmittances, 1 / 255))
    return float(np.ptp(densities) / max(densities.mean(), 1e-3))
