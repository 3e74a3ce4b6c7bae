"""Random noise, blur and compression, and the synthetic test patterns that users try first."""

import cv2
import numpy as np


def draw_log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def draw_smooth_noise(rng: np.random.Generator, side: int, period_count: int) -> np.ndarray:
    """Return noise with a standard deviation near 1 and about `period_count` extrema per side."""
    coarse = rng.standard_normal((period_count + 1, period_count + 1), np.float32)
    return cv2.resize(coarse, (side, side), interpolation=cv2.INTER_CUBIC)


def draw_pixel_noise(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    """Return standard normal noise with a grain of 1 to 4 pixels."""
    grain = rng.choice([1, 1, 2, 2, 3, 4])
    coarse = rng.standard_normal((shape[0] // grain, shape[1] // grain, *shape[2:]), np.float32)
    return cv2.resize(coarse, shape[1::-1]).reshape(shape)


def vary_focus(pixels: np.ndarray, rng: np.random.Generator, *, max_sigma_px: float) -> np.ndarray:
    """Blur or sharpen `pixels`, or return them unchanged."""
    variate = rng.random()
    if variate < 0.3:
        return cv2.GaussianBlur(pixels, (0, 0), draw_log_uniform(rng, 0.4, max_sigma_px))
    if variate < 0.42:
        amount = rng.uniform(0.2, 1.2)
        return cv2.addWeighted(pixels, 1 + amount, cv2.GaussianBlur(pixels, (0, 0), 1), -amount, 0)
    return pixels


def compress_jpeg(pixels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Encode and decode uint8 pixels at a random JPEG quality."""
    quality = [cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(40, 95))]
    return cv2.imdecode(cv2.imencode(".jpg", pixels, quality)[1], cv2.IMREAD_UNCHANGED)


def draw_disc_labels(rng: np.random.Generator, side: int, *, diameter_px: float) -> np.ndarray:
    """Return int32 labels of twice `side`: a grid of ellipses, from touching to far apart."""
    labels = np.zeros((2 * side, 2 * side), np.int32)
    pitch = 2 * diameter_px * draw_log_uniform(rng, 0.95, 5)
    jitter = rng.choice([0, 0.12]) * max(pitch - 2 * diameter_px, 0)
    size_sigma = rng.choice([0, 0.15])
    rows, columns = (
        np.arange(start, 2 * side, pitch) for start in rng.uniform(0, min(pitch, side), 2)
    )
    for label, centre in enumerate(np.stack(np.meshgrid(rows, columns), -1).reshape(-1, 2), 1):
        axes = 2 * diameter_px * np.exp(rng.normal(0, size_sigma, 2))
        ellipse = rng.normal(centre, jitter).tolist(), axes.tolist(), rng.uniform(0, 180)
        cv2.ellipse(labels, ellipse, label, cv2.FILLED)
    return labels


def render_coverage(labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return the foreground at half the labels' size, with or without antialiasing."""
    foreground = (labels > 0).astype(np.float32)
    if rng.random() < 0.5:
        return foreground[::2, ::2]
    return cv2.resize(foreground, None, None, 0.5, 0.5)


def render_stained(labels: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return uint8 RGB: blue or purple on white or pink, or dark grey on light grey."""
    nucleus = rng.uniform([25, 10, 80], [130, 90, 190])
    background = rng.uniform(225, 262) - rng.choice([0, 1]) * rng.uniform([0, 20, 10], [20, 85, 45])
    if rng.random() < 0.3:
        nucleus, background = np.full(3, nucleus.mean()), np.full(3, background.mean())
    pixels = background + render_coverage(labels, rng)[..., None] * (nucleus - background)
    pixels += rng.choice([0, 2, 6]) * draw_pixel_noise(rng, pixels.shape)
    return pixels.clip(0, 255).astype(np.uint8)


def draw_noise_image(rng: np.random.Generator, side: int) -> np.ndarray:
    """Return uint8 RGB noise of a random mean and amplitude, in colour or grey."""
    mean = rng.choice([rng.uniform(0, 255), 128, 240]) + rng.normal(0, 8, 3) * rng.integers(2)
    amplitude = rng.uniform(0, 80) * rng.choice([0.1, 1])
    noise = draw_pixel_noise(rng, (side, side, int(rng.choice([1, 3]))))
    return (mean + amplitude * noise).clip(0, 255).astype(np.uint8)
