"""Synthetic nuclei, and helpers that run a segmenter on them."""

import json

import cv2
import numpy as np

from cellflow.stages import Patch

PURPLE, WHITE, PINK = (80, 45, 130), (245, 245, 245), (235, 190, 215)
STYLES = {
    "on white": (PURPLE, WHITE),
    "on pink": (PURPLE, PINK),
    "grey": ((60,), (220,)),
    "fluorescent": ((200,), (5,)),
}


def disc_grid(radius, pitch, count):
    y, x = np.indices((pitch, pitch)) - pitch // 2
    return np.tile(y * y + x * x <= radius**2, (count, count))


def render_mask(mask, style, noise=0):
    nucleus, background = STYLES[style]
    pixels = np.where(mask[..., None], np.uint8(nucleus), np.uint8(background))
    if noise:
        pixels = np.random.default_rng(0).normal(pixels, noise).clip(0, 255).astype(np.uint8)
    return pixels


def render_crowd(style, radius, side):
    """Overlapping ellipses, unevenly lit."""
    rng, mask = np.random.default_rng(1), np.zeros((side, side), np.uint8)
    for _ in range(side**2 // (12 * radius**2)):
        axes = (radius * rng.uniform(0.7, 1.3, 2)).astype(int).tolist()
        centre, angle = rng.integers(side, size=2).tolist(), rng.uniform(0, 180)
        cv2.ellipse(mask, centre, axes, angle, 0, 360, 1, -1)
    light = np.linspace(0.75, 1, side)[:, None]
    return (render_mask(mask > 0, style, noise=6) * light).astype(np.uint8)


def build_segmenter(method, style, **parameters):
    return method(signal="fluorescence" if style == "fluorescent" else "stain", **parameters)


def segment_pixels(segmenter, pixels, mpp=None, surveyed=None):
    patch = Patch.of(pixels, mpp=mpp)
    survey = segmenter.survey([patch if surveyed is None else Patch.of(surveyed, mpp=mpp)])
    return segmenter.segment(patch, json.loads(json.dumps(survey, allow_nan=False)))


def list_masks(cells):
    return [
        tuple((*masks.boxes[i], masks[i][1].tobytes()) for masks in cells.masks.values())
        for i in range(len(cells))
    ]


def assert_tile_invariant(segmenter, pixels, mpp, tile):
    whole = Patch.of(pixels, mpp=mpp)
    survey = segmenter.survey([whole])
    halo, tiled = segmenter.halo_px(mpp, survey), []
    for top in range(0, whole.shape[0], tile):
        for left in range(0, whole.shape[1], tile):
            y, x = max(top - halo, 0), max(left - halo, 0)
            window = whole.pixels[y : top + tile + halo, x : left + tile + halo].copy()
            cells = segmenter.segment(Patch(window, whole.appearance, mpp, (y, x)), survey)
            cells = cells.shifted(y, x)
            owned = (cells.anchors // tile * tile == (top, left)).all(axis=1)
            tiled += list_masks(cells.take(np.flatnonzero(owned)))
    expected = list_masks(segmenter.segment(whole, survey))
    assert len(tiled) == len(expected) > 50
    assert len(set(tiled) & set(expected)) >= 0.999 * len(expected)


def f1_score(truth, cells, factor):
    areas, matches = np.bincount(truth.ravel()), 0
    for i in range(len(cells)):
        (rows, columns), mask = cells.masks["nucleus"][i]
        window = truth[rows.start * factor :, columns.start * factor :]
        y, x = np.nonzero(mask.repeat(factor, 0).repeat(factor, 1))
        shared = np.bincount(window[y, x], minlength=len(areas))
        matches += (shared / (areas + len(y) - shared))[1:].max() > 0.5
    return 2 * matches / (len(cells) + np.count_nonzero(areas[1:]))
