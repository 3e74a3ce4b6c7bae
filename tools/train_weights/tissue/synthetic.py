"""Synthetic examples: artifacts that are not nuclei, and the test patterns that users try first."""

import cv2
import numpy as np
from cellflow_deep.net import stain_augmentation as stain
from cellflow_deep.net import synthesis
from dataset import FOREGROUND, LOG_ZOOM, Example, compute_targets, resize_image
from sources import SourceImage

SIDE_PX, NUCLEUS_DIAMETER_PX = 112, 11  # at 0.5 µm/px


def add_padding(density: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Blank the last rows and columns in place; return the hidden mask."""
    is_padding = (SIDE_PX * rng.uniform(0.5, 1.1, 2) <= np.indices(density.shape[:2]).T).any(-1)
    density[is_padding] = 0
    return is_padding


ARTIFACT_PROBABILITIES = {
    stain.add_empty_slide: 0.15,
    add_padding: 0.04,
    stain.add_ink: 0.22,
    stain.add_fold: 0.13,
    stain.add_red_cells: 0.25,
    stain.add_carbon: 0.21,
}


def create_example(source: SourceImage, seed: int) -> Example:
    """Return a test pattern, or a crop of the outlined image `source` with an artifact."""
    rng = np.random.default_rng(seed)
    if rng.random() < 0.4:
        pixels, targets = create_pattern(rng)
    else:
        pixels, labels = crop_image(source, rng)
        index = rng.choice(len(ARTIFACT_PROBABILITIES), p=list(ARTIFACT_PROBABILITIES.values()))
        pixels, labels = add_artifact(pixels, labels, list(ARTIFACT_PROBABILITIES)[index], rng)
        targets = compute_targets(labels, {})
    return Example("synthetic", resize_image(pixels, [2 * SIDE_PX] * 2), targets)


def create_pattern(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return the pixels and targets, at 0.5 µm/px, of a test pattern with a random zoom."""
    log_zoom = rng.triangular(-1, 0, 2.4)
    pixels, labels = draw_pattern(rng, NUCLEUS_DIAMETER_PX * 2**log_zoom)
    targets = compute_targets(labels, {})
    targets[LOG_ZOOM] = log_zoom * targets[FOREGROUND]
    return pixels, targets


def draw_pattern(rng: np.random.Generator, diameter_px: float) -> tuple[np.ndarray, np.ndarray]:
    """Return noise or discs at 0.5 µm/px, and the labels at twice that resolution."""
    if rng.random() < 0.25:
        return synthesis.draw_noise_image(rng, SIDE_PX), np.zeros((2 * SIDE_PX,) * 2, np.int32)
    labels = synthesis.draw_disc_labels(rng, SIDE_PX, diameter_px=diameter_px)
    if rng.random() < 0.4:  # isolated nuclei
        labels *= (rng.random(labels.max() + 1) < 2 / max(labels.max(), 2))[labels]
    pixels = synthesis.render_stained(labels, rng)
    nuclear_pixels = pixels[labels[::2, ::2] > 0]
    is_colored = len(nuclear_pixels) and np.ptp(nuclear_pixels.mean(axis=0)) > 30
    if is_colored and rng.random() < 0.4:  # pale nuclei
        pixels = np.uint8(255 * (pixels / 255) ** rng.uniform(0.25, 1))
    if rng.random() < 0.3:
        return add_artifact(pixels, labels, add_padding, rng)
    if is_colored and rng.random() < 0.3:
        return add_artifact(pixels, labels, stain.add_carbon, rng)
    return pixels, labels


def crop_image(source: SourceImage, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return a random crop at 0.5 µm/px, and its labels at twice that resolution."""
    pixels = source.read_pixels()
    size = [max(round(side * source.mpp / 0.5), SIDE_PX) for side in pixels.shape[1::-1]]
    label_size = [2 * side for side in size]
    labels = cv2.resize(source.read_labels(), label_size, interpolation=cv2.INTER_NEAREST_EXACT)
    x, y = rng.integers(np.subtract(size, SIDE_PX - 1))
    pixels = resize_image(pixels, size)[y : y + SIDE_PX, x : x + SIDE_PX]
    return pixels, labels[2 * y : 2 * (y + SIDE_PX), 2 * x : 2 * (x + SIDE_PX)].astype(np.int32)


def add_artifact(pixels, labels, add_density, rng) -> tuple[np.ndarray, np.ndarray]:
    """Apply `add_density`, and remove the nuclei of which it hides more than half."""
    density = stain.compute_density(np.ascontiguousarray(pixels))
    is_hidden = add_density(density, rng).repeat(2, 0).repeat(2, 1)
    is_removed = 2 * np.bincount(labels.ravel(), is_hidden.ravel()) > np.bincount(labels.ravel())
    pixels = np.rint(255 * np.exp(-density)).clip(0, 255).astype(np.uint8)
    return pixels, np.where(is_removed[labels], 0, labels)
