"""Selection of a fluorescence image's nuclear channel, by name and otherwise by content."""

import re
from collections.abc import Callable, Sequence

import cv2
import numpy as np

# In order of precedence. Names are matched in lower case, with punctuation replaced by spaces.
_NAME_PATTERNS = [
    re.compile(pattern)
    for pattern in (
        r"dapi|hoechst|hoescht|draq|sytox|\bsyto ?\d|to ?pro ?\d|toto ?\d|yoyo|propidium|7 ?aad"
        r"|(?<!\d)(33342|33258|34580)(?!\d)|(?<![a-z])ir ?19[13]|19[13] ?ir|iridium|nuc ?blue|^pi$",
        r"(?<![a-z])dna(?![a-z])|nucle(i|us|ar)\b|\bnuc\b|counterstain",
        r"h2b|histone|\bhh3\b",
        r"(?<![a-z\d])(ex|em|ch|w)? ?(350|365|38[57]|39[05]|40[58])( ?nm)?(?![a-z\d])|\buv\b",
    )
]
# Antibodies whose names contain a nuclear term, but which stain only some nuclei or other parts.
_MARKER_PATTERN = re.compile(
    r"dna ?(pk|pol|lig|dam|meth|topo|repair)|\banti|phospho|\bp ?h(h3|istone)|h2a ?x|h3 ?[ks]\d"
    r"|deacetyl|nuclear (pore|env|memb|lam|speck|factor|antigen)|(bv|alexa|af|fluor) ?\d+"
)
_CROP_SIZE, _MAX_CROPS = 384, 4
_MIN_AREA_PX, _FULL_WEIGHT_AREA_PX = 12, 100
_MIN_ELLIPSE_FIT, _MAX_ELONGATION = 0.88, 2.5
# Another channel must score this much higher than the conventional one.
_FIRST_CHANNEL_PRIOR, _BLUE_PRIOR = 1.3, 4.0


_MIN_LEAD, _DECISIVE_SCORE, _DECISIVE_RATIO = 2, 5, 1.5
_MIN_RESCORED_SIDE_PX = 80

type PlaneScorer = Callable[[np.ndarray], float]


def choose_nuclear_channel(
    channels: Sequence[str], samples: Sequence[np.ndarray], rescore: PlaneScorer | None = None
) -> int:
    """Return the index of the nuclear channel.

    `samples` are (y, x, channel) crops of the image. `rescore` is a slower measure of how nuclear
    a plane looks, for when the objects' shapes are inconclusive, as in dense tissue.
    """
    if len(channels) == 1:
        return 0
    if (index := find_nuclear_name(channels)) is not None:
        return index
    crops = [_crop_centre(sample) for sample in samples[:: 1 + (len(samples) - 1) // _MAX_CROPS]]
    scores = np.array(
        [[_score_nuclei(crop[..., c]) for c in range(len(channels))] for crop in crops]
    )
    likeness, contrast = scores.sum(axis=0).T
    names = [name.lower() for name in channels]
    default = names.index("blue") if "blue" in names else 0
    if "blue" in names:  # the channels of a colour image share one scale, and bleed through
        likeness *= contrast >= 0.1 * contrast.max()
    elif rescore and min(crops[0].shape[:2]) >= _MIN_RESCORED_SIDE_PX:
        second, best = np.sort(likeness)[-2:]
        if best < max(_DECISIVE_SCORE, _DECISIVE_RATIO * second):
            crop = crops[len(crops) // 2]
            likeness = np.array(
                [rescore(crop[..., c]) if contrast[c] else 0 for c in range(len(names))]
            )
    prior = _BLUE_PRIOR if "blue" in names else _FIRST_CHANNEL_PRIOR
    if likeness.max() > prior * likeness[default] + _MIN_LEAD:
        return int(likeness.argmax())
    if likeness[default] > 0:
        return default
    return default if contrast[default] >= 0.1 * contrast.max() else int(contrast.argmax())


def find_nuclear_name(channels: Sequence[str]) -> int | None:
    """Return the index of the channel that is named after a nuclear stain, or None.

    >>> find_nuclear_name(["DNA-PKcs", "Histone H3", "DNA1(Ir191Di)"])
    2
    """
    names = [re.sub(r"[\W_]+", " ", name.lower()).strip() for name in channels]
    for rank, pattern in enumerate(_NAME_PATTERNS):
        for index, name in enumerate(names):
            if pattern.search(name) and not (rank and _MARKER_PATTERN.search(name)):
                return index
    return None


def _crop_centre(pixels: np.ndarray) -> np.ndarray:
    """Crop a large image, after halving it once so that the crop contains more nuclei."""
    pixels = pixels[::2, ::2] if min(pixels.shape[:2]) >= 2 * _CROP_SIZE else pixels
    top, left = (max(side - _CROP_SIZE, 0) // 2 for side in pixels.shape[:2])
    return pixels[top : top + _CROP_SIZE, left : left + _CROP_SIZE]


def _score_nuclei(plane: np.ndarray) -> tuple[float, float]:
    """Return a weighted count of solid elliptical objects, and the contrast above the noise."""
    plane = plane.astype(np.float32)
    smooth = cv2.GaussianBlur(cv2.medianBlur(plane, 3), (5, 5), 1)
    values = np.sort(smooth[::2, ::2], axis=None)
    low, high = values[len(values) // 10], values[int(0.999 * (len(values) - 1))]
    noise = float(np.median(np.abs(plane - smooth)[::3, ::3]))
    if (contrast := float(high - low) - 5 * noise) <= 0:
        return 0, 0
    levels = np.clip((smooth - low) * (255 / (high - low)), 0, 255).astype(np.uint8)
    otsu = cv2.threshold(levels, 0, 1, cv2.THRESH_OTSU)[0]
    # The higher threshold separates nuclei that touch.
    masks = (levels > otsu, levels > min(1.4 * otsu, (otsu + 255) / 2))
    return max(map(_count_ellipses, masks)), contrast


def _count_ellipses(mask: np.ndarray) -> float:
    _, labels, stats, centres = cv2.connectedComponentsWithStats(mask.view(np.uint8), None, 4)
    areas = stats[1:, cv2.CC_STAT_AREA]
    if not len(areas):
        return 0
    y, x = np.nonzero(mask)
    owners = labels[y, x]
    dy, dx = y - centres[owners, 1], x - centres[owners, 0]
    yy, xx, yx = (np.bincount(owners, a * b)[1:] / areas for a, b in ((dy, dy), (dx, dx), (dy, dx)))
    spread = np.sqrt((yy + 1 / 12) * (xx + 1 / 12) - yx * yx)
    is_nucleus = (areas >= _MIN_AREA_PX) & (areas > _MIN_ELLIPSE_FIT * 4 * np.pi * spread)
    is_nucleus &= yy + xx < (_MAX_ELONGATION + 1 / _MAX_ELONGATION) * spread
    # Spots count little. Of two channels with one object per cell, the smaller is the nucleus.
    ratios = areas[is_nucleus] / _FULL_WEIGHT_AREA_PX
    count = np.minimum(ratios, ratios**-0.3).sum()
    return float(count * np.sqrt(areas[is_nucleus].sum() / areas.sum()))
