"""Synthetic immunofluorescence: green nuclei in five staining patterns."""

import cv2
import numpy as np

PATTERNS = "homogeneous", "speckled", "nucleolar", "centromere", "membrane"
_SIDE = 72


def _draw_spots(random, depth, count, radius):
    spots = np.zeros(depth.shape, np.float32)
    for y, x in random.permutation(np.argwhere(depth > radius + 2))[:count].tolist():
        cv2.circle(spots, (x, y), radius, 1, cv2.FILLED)
    return spots


def draw_nucleus(pattern, random):
    """Return one nucleus's intensity, from 0 to about 1, and its mask."""
    mask, axes = np.zeros((_SIDE, _SIDE), np.uint8), random.integers((20, 16), (27, 21)).tolist()
    cv2.ellipse(mask, (_SIDE // 2,) * 2, axes, random.uniform(0, 180), 0, 360, 1, cv2.FILLED)
    depth = cv2.distanceTransform(mask, cv2.DIST_L2, 3)
    texture = cv2.GaussianBlur(random.normal(size=mask.shape), (0, 0), 1.3)
    intensity = {
        "homogeneous": 0.8 + 0.1 * texture,
        "speckled": 0.6 + 0.9 * texture,
        "nucleolar": 0.3 + 0.7 * _draw_spots(random, depth, random.integers(2, 6), 4),
        "centromere": 0.3 + 0.9 * _draw_spots(random, depth, 40, 1),
        "membrane": 0.45 + 0.5 * np.exp(-depth / 3),
    }[pattern]
    return cv2.GaussianBlur(intensity * mask, (0, 0), 0.8), mask


def draw_well(pattern, seed, *, cells_per_side=4, counterstain=False):
    """An RGB field of one pattern at a random exposure, and its nuclei's labels."""
    random = np.random.default_rng([seed, PATTERNS.index(pattern)])
    grid = [
        [draw_nucleus(pattern, random) for _ in range(cells_per_side)]
        for _ in range(cells_per_side)
    ]
    intensity = np.block([[g * random.uniform(0.7, 1) for g, _ in row] for row in grid])
    mask = np.block([[m for _, m in row] for row in grid])
    blue = 150 * cv2.GaussianBlur(mask * float(counterstain), (0, 0), 1)
    rgb = np.dstack([0 * intensity, intensity * random.uniform(80, 200), blue])
    noisy = rgb + random.normal(8, 2, rgb.shape)
    return noisy.clip(0, 255).astype(np.uint8), cv2.connectedComponents(mask)[1]
