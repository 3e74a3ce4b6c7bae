"""Model-labelled outlines for immunostains whose nuclei are marked only by points.

All arrays are at 0.5 µm/px unless stated otherwise.
"""

import cv2
import numpy as np
from dataset import FOREGROUND, OFFSET_UNIT_UM, OFFSET_X, OFFSET_Y, VALID, compute_targets
from scipy import ndimage, spatial

HAEMATOXYLIN = np.array([0.65, 0.75, 0.33])
MAX_VOTE_DISTANCE_PX, MIN_DETECTED_AREA_PX = 7, 30
CORE_RADIUS_PX, MAX_RADIUS_PX, MAX_DARK_RADIUS_PX = 4.5, 8, 13
DARK_DENSITY = 0.8


def compute_total_density(image: np.ndarray) -> np.ndarray:
    """Return the mean optical density of the three colours, relative to the image's white."""
    density = -np.log(np.maximum(image, 4) / np.percentile(image, 97, axis=(0, 1)))
    return density.mean(axis=2).clip(0).astype(np.float32)


def recolor_as_haematoxylin(image: np.ndarray) -> np.ndarray:
    """Compress both stains into haematoxylin's range, where the network finds more nuclei."""
    density = np.log1p(7 * compute_total_density(image)) * 0.75
    return np.uint8(245 * np.exp(-density[..., None] * HAEMATOXYLIN))


def add_marked_nuclei(targets: np.ndarray, image: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Return a network's `targets` with a nucleus at each point. `points` are at 0.25 µm/px.

    A marked nucleus is the foreground that votes for the point, or else the stained area around it.
    """
    targets, points = targets.astype(np.float32), points[:, ::-1] / 2
    density = cv2.resize(compute_total_density(image), targets.shape[:0:-1])
    density = cv2.GaussianBlur(density, (0, 0), 0.8)
    positions, tree = np.moveaxis(np.indices(density.shape), 0, -1), spatial.KDTree(points)
    offsets = targets[[OFFSET_Y, OFFSET_X]] / targets[FOREGROUND].clip(0.01) * OFFSET_UNIT_UM / 0.5
    distances, nearest = tree.query(positions)
    vote_distances, voted = tree.query(positions + np.moveaxis(offsets, 0, -1))
    is_voter = (targets[FOREGROUND] > 0.35) & (vote_distances < MAX_VOTE_DISTANCE_PX)
    is_detected = np.bincount(voted[is_voter], minlength=len(points)) >= MIN_DETECTED_AREA_PX

    indices = tuple(points.astype(int).T)
    peaks = cv2.GaussianBlur(density, (0, 0), 2)[indices]
    backgrounds = ndimage.minimum_filter(cv2.blur(density, (5, 5)), 25)[indices]
    is_stained = density > np.minimum((peaks + backgrounds) / 2, DARK_DENSITY)[nearest]
    radii = np.where(
        is_detected, 0, np.where(peaks > DARK_DENSITY, MAX_DARK_RADIUS_PX, MAX_RADIUS_PX)
    )
    is_grown = (is_stained & (distances < radii[nearest])) | (
        (distances < CORE_RADIUS_PX) & ~is_detected[nearest]
    )
    labels = np.where(is_grown, nearest + 1, (voted + 1) * (is_voter & is_detected[voted]))
    labels = smooth_labels(labels)

    marked = compute_targets(labels, {})
    is_marked = cv2.dilate(np.uint8(labels[::2, ::2] > 0), np.ones((3, 3))) > 0
    targets[:VALID] = np.where(is_marked, marked[:VALID], targets[:VALID])
    # Only tumour cells are marked, so an unmarked dark object may or may not be a nucleus.
    targets[VALID] = is_marked | (density < DARK_DENSITY) | (targets[FOREGROUND] > 0.5)
    targets[VALID + 1 :] = 0
    return targets.astype(np.float16)


def smooth_labels(labels: np.ndarray) -> np.ndarray:
    """Return each label's largest component, smoothed and filled, at twice the resolution."""
    labels = np.pad(labels.repeat(2, 0).repeat(2, 1), 8, mode="edge")
    smoothed = np.zeros_like(labels)
    for label, box in enumerate(ndimage.find_objects(labels), 1):
        if box is not None:
            mask = ndimage.gaussian_filter(np.float32(labels[box] == label), 2, mode="constant")
            components = ndimage.label(ndimage.binary_fill_holes(mask > 0.45))[0]
            if components.any():
                smoothed[box][components == np.bincount(components.ravel())[1:].argmax() + 1] = (
                    label
                )
    return smoothed[8:-8, 8:-8]
