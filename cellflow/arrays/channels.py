"""Named planes of an image: stored channels, grey, and the optical densities of stains."""

import functools
import re
from collections import Counter
from collections.abc import Sequence

import cv2
import numpy as np

from cellflow.arrays.appearance import RGB, Appearance
from cellflow.arrays.jit import kernel
from cellflow.errors import ImageError

# Absorbance in red, green and blue, from Ruifrok and Johnston (2001).
HAEMATOXYLIN, EOSIN, DAB = (0.65, 0.70, 0.29), (0.07, 0.99, 0.11), (0.27, 0.57, 0.78)
_SPELLINGS = {"gray": "grey", "hematoxylin": "haematoxylin"}


def _compute_unmixing(stain: tuple[float, ...], counterstain: tuple[float, ...]) -> np.ndarray:
    basis = np.array([stain, counterstain, np.cross(stain, counterstain)])
    return np.linalg.inv(basis / np.linalg.norm(basis, axis=1, keepdims=True))[:, 0]


STAINS = {
    "haematoxylin": _compute_unmixing(HAEMATOXYLIN, EOSIN),
    "eosin": _compute_unmixing(EOSIN, HAEMATOXYLIN),
    "dab": _compute_unmixing(DAB, HAEMATOXYLIN),
    "density": np.full(3, 1 / 3),
}


def normalize_channel_name(name: str) -> str:
    """Return `name` in lower case and British spelling."""
    return _SPELLINGS.get(name.lower(), name.lower())


def to_snake_case(name: str) -> str:
    """Return `name` as it appears in a column name."""
    return re.sub(r"[\W_]+", "_", name.lower()).strip("_")


@functools.lru_cache(256)
def get_channel_keys(channels: tuple[str, ...]) -> tuple[str, ...]:
    """Return a distinct snake-case key per channel, by which markers are matched across images.

    >>> get_channel_keys(("DAPI", "PD-1", "DAPI", "?"))
    ('dapi', 'pd_1', 'dapi_2', 'channel3')
    """
    keys: list[str] = []
    counts = Counter(["nuclear", "all"])  # reserved names
    for index, name in enumerate(channels):
        key = stem = to_snake_case(name) or f"channel{index}"
        while counts[key]:
            counts[stem] += 1
            key = f"{stem}_{counts[stem]}"
        counts[key] += 1
        keys.append(key)
    return tuple(keys)


def find_channel_index(name: str, appearance: Appearance) -> int | None:
    """Return the index of the stored channel that `name` selects, or None."""
    key = normalize_channel_name(name)
    names = [normalize_channel_name(channel) for channel in appearance.channels]
    if key[:1] == "#" and key[1:].isdigit():  # an index, even if a channel is named by a number
        key, names = key[1:], [""] * len(names)
    if key in names:
        return names.index(key)
    if key.isdigit() and int(key) < len(names):
        return int(key)
    if key == "nuclear":
        return appearance.nuclear
    keys = get_channel_keys(appearance.channels)
    return keys.index(to_snake_case(name)) if to_snake_case(name) in keys else None


def extract_channel(pixels: np.ndarray, name: str, appearance: Appearance) -> np.ndarray:
    """Return a contiguous 2-D plane of `pixels`. See `Patch.channel`."""
    key, is_single = normalize_channel_name(name), len(appearance.channels) == 1
    if (index := find_channel_index(name, appearance)) is not None:
        return pixels[..., 0] if is_single else np.ascontiguousarray(pixels[..., index])
    if key == "grey" or (key in RGB and is_single):
        return _convert_to_grey(pixels, appearance)
    if key in STAINS and (appearance.rgb or is_single):
        white = appearance.white if appearance.is_balanced else (appearance.full_scale,) * 3
        return compute_optical_density(pixels, np.ones(1) if is_single else STAINS[key], white)
    raise ImageError(f"no channel '{name}'; the image has {', '.join(appearance.channels)}")


def _convert_to_grey(pixels: np.ndarray, appearance: Appearance) -> np.ndarray:
    if pixels.shape[2] == 1:
        return pixels[..., 0]
    if not appearance.rgb:
        return pixels.mean(axis=2).astype(pixels.dtype)
    if pixels.dtype != np.float32:
        return cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY)
    # OpenCV rounds floats differently at the end of a row, which would depend on the tiling.
    return pixels[..., 0] * 0.299 + pixels[..., 1] * 0.587 + pixels[..., 2] * 0.114


def compute_optical_density(
    pixels: np.ndarray, weights: np.ndarray, white: Sequence[float]
) -> np.ndarray:
    """Return the weighted sum over channels of -log10(pixel / white), as float32."""
    weights = weights.astype(np.float32)
    if pixels.dtype == np.uint8 and len(weights) == 3:
        return _sum_lookups(pixels, weights[:, None] * _build_density_tables(tuple(white)))
    densities = (_to_density(pixels[..., c], white[c]) * w for c, w in enumerate(weights))
    return sum(densities, np.zeros((), np.float32))


def _to_density(values: np.ndarray, white: float) -> np.ndarray:
    return -np.log10(np.maximum(values / np.float32(white), np.float32(1 / 255)))


@functools.lru_cache(16)
def _build_density_tables(white: tuple[float, ...]) -> np.ndarray:
    return np.array([_to_density(np.arange(256, dtype=np.uint8), level) for level in white])


@kernel
def _sum_lookups(pixels: np.ndarray, tables: np.ndarray) -> np.ndarray:
    total = np.empty(pixels.shape[:2], np.float32)
    flat, out = pixels.ravel(), total.ravel()
    for i in range(len(out)):
        out[i] = tables[0, flat[3 * i]] + tables[1, flat[3 * i + 1]] + tables[2, flat[3 * i + 2]]
    return total
