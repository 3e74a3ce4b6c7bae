"""Specimen and microscope augmentation for fluorescence images."""

import cv2
import numpy as np

from cellflow_deep.net.synthesis import draw_log_uniform, draw_smooth_noise, vary_focus

type LabelledCrop = tuple[np.ndarray, np.ndarray]
"""Intensity, with 0 for the background and 1 for bright nuclei, and labels of twice the size."""


def paste_nuclei(crop: LabelledCrop, other: LabelledCrop) -> LabelledCrop:
    """Paste the nuclei of `other` that overlap the crop's own by less than 22%."""
    (intensity, labels), (other_intensity, other_labels) = crop, other
    other_labels = np.maximum(other_labels, 0)
    overlaps = np.bincount(other_labels.ravel(), (labels != 0).ravel()) / np.bincount(
        other_labels.ravel()
    ).clip(1)
    is_pasted = overlaps < 0.22
    is_pasted[0] = False
    pasted = is_pasted[other_labels]
    extent = cv2.dilate(pasted[::2, ::2].astype(np.float32), np.ones((3, 3)))
    other_intensity = other_intensity * cv2.GaussianBlur(extent, (0, 0), 0.7)
    intensity = np.maximum(intensity, other_intensity) + 0.35 * np.minimum(
        intensity, other_intensity
    ).clip(0)
    return intensity, np.where(pasted & (labels == 0), other_labels + max(labels.max(), 0), labels)


def draw_packed_nuclei(rng: np.random.Generator, side: int, *, diameter_px: float) -> LabelledCrop:
    """Synthesize touching nuclei, as in an epithelium or a tumour."""
    min_extent, labels = (
        np.ones((2 * side, 2 * side), np.float32),
        np.zeros((2 * side, 2 * side), np.int32),
    )
    centres, min_distance = np.zeros((0, 2)), rng.uniform(1.3, 1.9) * diameter_px
    for centre in rng.uniform(
        0, 2 * side, (int(draw_log_uniform(rng, 1, 8) * (side / diameter_px) ** 2), 2)
    ):
        if (np.hypot(*(centres - centre).T) > min_distance).all():
            centres = np.vstack([centres, centre])
    aspect_sigma, orientation = rng.uniform(0.05, 0.4), rng.uniform(0, np.pi)
    radius_noise = 1 + 0.06 * draw_smooth_noise(rng, 2 * side, int(2 * side / diameter_px))
    for label, centre in enumerate(centres, 1):
        radius = diameter_px * np.exp(rng.normal(0, 0.15))
        window = tuple(
            slice(max(int(c - 2 * radius), 0), min(int(c + 2 * radius), 2 * side)) for c in centre
        )
        y, x = np.ogrid[window]
        z = (
            ((y - centre[0]) + 1j * (x - centre[1]))
            * np.exp(1j * rng.normal(orientation, 0.7))
            / radius
        )
        stretch = np.exp(abs(rng.normal(0, aspect_sigma)))
        extent = np.hypot(z.real * stretch, z.imag / stretch) * radius_noise[window]
        labels[window][extent < min_extent[window]] = label
        np.minimum(min_extent[window], extent, out=min_extent[window])
    levels = np.exp(rng.normal(-0.5, rng.uniform(0.1, 0.4), len(centres) + 1)).astype(np.float32)
    levels[0] = 0
    label_values, footprint = labels.astype(np.float32), np.ones((3, 3))
    boundaries = cv2.dilate(label_values, footprint) != cv2.erode(label_values, footprint)
    intensity = (
        levels[labels]
        * (1 - rng.uniform(-0.4, 0.6) * min_extent**3)
        * (1 - rng.uniform(0.15, 0.9) * boundaries)
    )
    intensity = cv2.resize(intensity.astype(np.float32), (side, side), interpolation=cv2.INTER_AREA)
    intensity *= np.exp(
        rng.uniform(0.03, 0.2) * draw_smooth_noise(rng, side, side // int(rng.integers(2, 5)))
    )
    return cv2.GaussianBlur(intensity, (0, 0), rng.uniform(0.4, 1)), labels


def augment_intensity(crop: LabelledCrop, rng: np.random.Generator) -> np.ndarray:
    intensity, labels = crop
    side, foreground = len(intensity), (labels[::2, ::2] > 0).astype(np.float32)
    if rng.random() < 0.4:
        intensity = np.copysign(
            np.abs(intensity) ** np.float32(draw_log_uniform(rng, 0.65, 1.5)), intensity
        )
    if rng.random() < 0.3:
        intensity = intensity * np.exp(
            rng.uniform(0, 0.6) * draw_smooth_noise(rng, side, int(rng.integers(1, 5)))
        )
    if rng.random() < 0.25:
        intensity = intensity * _draw_chromatin(foreground, rng)
    if rng.random() < 0.3:  # out-of-focus or cytoplasmic signal
        haze = cv2.GaussianBlur(
            foreground if rng.random() < 0.5 else intensity, (0, 0), rng.uniform(2, 8)
        )
        texture = np.exp(0.25 * draw_smooth_noise(rng, side, int(rng.integers(4, 24))))
        intensity = intensity + haze * texture * np.float32(
            rng.uniform(0.2, 1) * _compute_mean_intensity(intensity, foreground)
        )
    if rng.random() < 0.3:
        intensity = intensity + np.abs(
            draw_smooth_noise(rng, side, int(rng.integers(1, 3)))
        ) * draw_log_uniform(rng, 0.02, 0.3)
    if rng.random() < 0.12:
        intensity = intensity + _draw_spots(
            rng, side, int(rng.integers(1, 25)), rng.uniform(0.4, 1.2)
        )
    intensity = vary_focus(intensity.astype(np.float32), rng, max_sigma_px=1.8)
    if rng.random() < 0.45:
        noise = rng.standard_normal(intensity.shape, np.float32)
        if rng.random() < 0.5:
            noise = cv2.GaussianBlur(noise, (0, 0), rng.uniform(0.5, 1.3)) * 2
        level = draw_log_uniform(rng, 0.02, 0.4) * _compute_mean_intensity(intensity, foreground)
        intensity += (
            noise
            * np.float32(level)
            * np.sqrt(intensity.clip(0, 2) * rng.random() + np.float32(0.5))
        )
    if rng.random() < 0.1:
        intensity = (
            np.minimum(
                intensity,
                np.float32(rng.uniform(0.8, 1.6) * _compute_mean_intensity(intensity, foreground)),
            )
            * 1.5
        )
    gain = draw_log_uniform(rng, 0.1, 6) if rng.random() < 0.15 else np.exp(rng.normal(0, 0.3))
    return ((intensity + rng.normal(0, 0.015)) * gain).astype(np.float32)


def _compute_mean_intensity(intensity: np.ndarray, foreground: np.ndarray) -> float:
    return max(cv2.mean(intensity, foreground.astype(np.uint8))[0], 0.05) if foreground.any() else 1


def _draw_chromatin(foreground: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return an intensity factor with nuclear texture, dark nucleoli or bright chromocentres."""
    side = len(foreground)
    spots = _draw_spots(rng, side, int(rng.integers(30, 250)), rng.uniform(0.8, 1.8)).clip(0, 1)
    texture = rng.uniform(0, 0.25) * draw_smooth_noise(rng, side, side // int(rng.integers(2, 7)))
    return np.exp(
        cv2.erode(foreground, np.ones((3, 3))) * (texture + spots * rng.uniform(-1.5, 1.2))
    )


def _draw_spots(rng: np.random.Generator, side: int, count: int, sigma_px: float) -> np.ndarray:
    points = np.zeros((side, side), np.float32)
    points[*rng.integers(side, size=(2, count))] = rng.uniform(0.2, 1.5, count)
    return cv2.GaussianBlur(points, (0, 0), sigma_px) * np.float32(2 * np.pi * sigma_px**2)
