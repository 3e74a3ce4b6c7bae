"""Stain, scanner and artifact augmentation for bright-field images."""

import cv2
import numpy as np

from cellflow_deep.net.synthesis import (
    compress_jpeg,
    draw_log_uniform,
    draw_smooth_noise,
    vary_focus,
)

# Absorbance in red, green and blue, from Ruifrok and Johnston (2001).
_HAEMATOXYLIN, _EOSIN, _DAB = np.array([[0.65, 0.70, 0.29], [0.07, 0.99, 0.11], [0.27, 0.57, 0.78]])
_STAINS = np.column_stack([_HAEMATOXYLIN, _EOSIN, np.cross(_HAEMATOXYLIN, _EOSIN)])
_UNMIX = np.linalg.inv(_STAINS)
_DENSITY = -np.log(np.maximum(np.arange(256, dtype=np.float32), 2) / 255)
_INKS = np.array([[1, 1, 1], [1, 0.3, 0.6], [1, 0.35, 0.3], [1, 0.7, 0.1], [0.1, 1, 0.9]])


def compute_density(pixels: np.ndarray) -> np.ndarray:
    return cv2.LUT(pixels, _DENSITY)


def degrade_section(pixels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Occasionally simulate an eosin-saturated frozen section, or an upsampled coarse scan."""
    if rng.random() < 0.07:
        stains = _STAINS.copy()
        stains[:, 0] += rng.uniform(0.4, 0.95) * (np.array([0.2, 0.9, 0.45]) - _HAEMATOXYLIN)
        stains[:, 1] += rng.random() * np.array([0.08, 0, 0.35])
        light = cv2.exp(
            cv2.transform(compute_density(pixels), -stains @ _UNMIX * rng.uniform(0.9, 1.4))
        )
        pixels = cv2.convertScaleAbs(light, alpha=255)
    if rng.random() < 0.06:
        side = round(len(pixels) / draw_log_uniform(rng, 1.5, 3))
        coarse = cv2.resize(pixels, (side, side), interpolation=cv2.INTER_AREA)
        pixels = cv2.resize(coarse, pixels.shape[:2])
    return pixels


def augment_stain(
    pixels: np.ndarray, labels: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return uint8 RGB, and the double-size labels without the nuclei that an artifact hides."""
    if rng.random() < 0.2:
        return pixels, labels
    density, variate = compute_density(pixels), rng.random()
    if variate < 0.08:
        density = _simulate_immunostain(density, labels[::2, ::2], rng)
    elif variate < 0.9:
        strength = rng.uniform(0.3, 1.2)
        stains = _STAINS + rng.normal(0, 0.09 * strength, (3, 3))
        amounts = np.exp(rng.normal(0, strength * np.array([0.22, 0.4, 0.3])))
        density = cv2.transform(density, stains * amounts @ _UNMIX)
    variate = rng.random()
    for threshold, add_artifact in (
        (0.98, add_empty_slide),
        (0.96, add_ink),
        (0.945, add_fold),
        (0.89, add_red_cells),
        (0.87, add_carbon),
    ):
        if variate > threshold:
            occluded = add_artifact(density, rng)
            labels = np.where(occluded.repeat(2, 0).repeat(2, 1), np.minimum(labels, 0), labels)
            break
    return simulate_scanner(density, rng), labels


def simulate_scanner(density: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Convert optical densities to uint8 RGB with a random scanner response."""
    saturation = rng.uniform(0.6, 1.25) if rng.random() > 0.04 else 0
    mix = (saturation * np.eye(3) + (1 - saturation) / 3) * -np.exp(rng.normal(0, 0.2))
    illumination = rng.normal(0, 0.025, 3) + rng.normal(0, 0.05)
    light = cv2.exp(cv2.transform(density, np.column_stack([mix, illumination])))
    light = vary_focus(light, rng, max_sigma_px=1.2)
    if rng.random() < 0.2:
        light += rng.uniform(0, 0.03) * rng.standard_normal(light.shape, np.float32)
    haze = rng.uniform(-0.12, 0.2) * (rng.random() < 0.4)
    pixels = cv2.addWeighted(light, 255 * (1 - haze), light, 0, 255 * haze, dtype=cv2.CV_8U)
    return compress_jpeg(pixels, rng) if rng.random() < 0.25 else pixels


def _simulate_immunostain(
    density: np.ndarray, labels: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Recolour H&E as a blue counterstain with nuclear or cytoplasmic DAB."""
    haematoxylin, eosin, _ = cv2.split(np.maximum(cv2.transform(density, _UNMIX), 0))
    if rng.random() < 0.6:
        dab_levels = rng.uniform(0.3, 1.5, labels.max() + 2).astype(np.float32)
        dab_levels *= rng.random(len(dab_levels)) < rng.random()
        dab_levels[[0, -1]] = 0
        brown = cv2.GaussianBlur(dab_levels[labels], (0, 0), 0.7)
        blue = haematoxylin * (1 - np.minimum(brown, 1) * rng.uniform(0.3, 0.9))
        brown *= haematoxylin + 0.3
    else:
        outside = cv2.GaussianBlur((labels <= 0).astype(np.float32), (0, 0), 1) * 0.8 + 0.2
        patches = np.clip(draw_smooth_noise(rng, len(labels), 4) + rng.normal(0.3), 0, 1.5)
        blue, brown = (
            haematoxylin,
            (eosin + 0.3 * haematoxylin) * outside * patches * rng.uniform(1, 3),
        )
    counterstain = np.array([0.72, 0.6, 0.3]) * rng.uniform(0.35, 1)
    stains = np.column_stack([counterstain, _DAB, np.full(3, rng.uniform(0, 0.15))])
    return cv2.transform(cv2.merge([blue, brown, eosin]), stains * rng.normal(1, 0.08, (3, 3)))


def add_empty_slide(density: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Replace the tissue by dust, smudges and perhaps a coverslip edge; return the hidden mask."""
    side = len(density)
    dust = np.zeros((side, side), np.float32)
    for _ in range(rng.integers(6)):
        corners = rng.uniform(0, side, 2) + rng.normal(0, draw_log_uniform(rng, 1, 8), (6, 2))
        cv2.fillPoly(dust, [corners.astype(np.int32)], draw_log_uniform(rng, 0.1, 3))
    if rng.random() < 0.3:
        start, end = rng.integers(-side, 2 * side, (2, 2)).tolist()
        cv2.line(dust, start, end, draw_log_uniform(rng, 0.1, 3), int(rng.integers(1, 16)))
    dust = cv2.GaussianBlur(dust, (0, 0), draw_log_uniform(rng, 0.6, 4))
    density[:] = dust[..., None] * rng.normal([1, 1, 1.05], 0.08) + rng.uniform(0, 0.12)
    return np.ones((side, side), bool)


def add_ink(density: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Add a black, green, blue or red ink stroke in place; return the hidden mask."""
    side = len(density)
    stroke = draw_smooth_noise(rng, side, 2) + rng.random() * draw_smooth_noise(
        rng, side, int(rng.integers(6, 30))
    )
    thickness = np.clip((stroke + rng.normal(0, 0.8)) * draw_log_uniform(rng, 0.7, 6), 0, 1)
    thickness *= np.exp(
        rng.uniform(0.1, 0.5) * draw_smooth_noise(rng, side, int(rng.integers(8, 40)))
    )
    thickness *= draw_log_uniform(rng, 0.6, 5)
    is_off_tissue = rng.random() < 0.5
    density *= not is_off_tissue
    density += thickness[..., None] * (rng.choice(_INKS) * rng.normal(1, 0.12, 3))
    return is_off_tissue | (thickness > 1.5)


def add_fold(density: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Add a defocused band of three tissue layers in place; return the hidden mask."""
    side, angle = len(density), rng.uniform(0, np.pi)
    y, x = np.ogrid[-side // 2 : side // 2, -side // 2 : side // 2]
    distance = (
        y * np.cos(angle)
        + x * np.sin(angle)
        + 6 * draw_smooth_noise(rng, side, 3)
        + rng.normal(0, 25)
    )
    band = np.clip((rng.uniform(10, 50) - np.abs(distance)) / 3, 0, 1)
    layers = cv2.GaussianBlur(density[::-1] + density[:, ::-1], (0, 0), rng.uniform(0.8, 2.5))
    density += band[..., None] * (layers + density.mean(axis=(0, 1))) * rng.uniform(0.8, 1.4)
    return band > 0.5


def add_red_cells(density: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Add a vessel full of red cells in place; return the hidden mask."""
    side = len(density)
    vessel = draw_smooth_noise(rng, side, 3) > rng.uniform(0, 1)
    cells = np.zeros((side, side), np.float32)
    positions = np.argwhere(vessel)[:, ::-1]
    for centre in rng.choice(positions, int(len(positions) / draw_log_uniform(rng, 60, 500))):
        axes = rng.uniform([8, 4], [13, 12]).tolist()
        cell = (centre.tolist(), axes, rng.uniform(0, 180))
        cv2.ellipse(cells, cell, rng.uniform(0.7, 1.1), cv2.FILLED)
        cv2.ellipse(cells, cell, rng.uniform(0.5, 1.2), 1)
    cells = cv2.GaussianBlur(cells, (0, 0), 0.8) * (
        1 + 0.1 * draw_smooth_noise(rng, side, side // 4)
    )
    red = rng.uniform([0.05, 1, 0.5], [0.35, 1, 1]) * rng.uniform(0.8, 2.2)
    density *= cv2.GaussianBlur(1 - 0.93 * vessel.astype(np.float32), (0, 0), 1)[..., None]
    density += cells[..., None] * red
    return vessel | (cells > 0.5)


def add_carbon(density: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Add black pigment in place, as specks and granular clumps; return the hidden mask."""
    side = len(density)
    pigment = np.zeros((side, side), np.float32)
    for centre in rng.integers(side, size=(int(draw_log_uniform(rng, 2, 25)), 2)).tolist():
        cv2.circle(pigment, centre, round(draw_log_uniform(rng, 1.5, 10)), 1, cv2.FILLED)
    pigment = cv2.GaussianBlur(pigment, (0, 0), 2)
    grain = draw_smooth_noise(rng, side, side // int(rng.integers(2, 7)))
    is_pigment = (pigment * (1 + draw_log_uniform(rng, 0.1, 1.2) * grain)) > 0.45
    pigment = cv2.GaussianBlur(is_pigment.astype(np.float32), (0, 0), rng.uniform(0.5, 1.1))
    density += pigment[..., None] * draw_log_uniform(rng, 1.3, 5) * rng.normal(1, 0.03, 3)
    return is_pigment
