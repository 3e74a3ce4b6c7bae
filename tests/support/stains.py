"""Synthetic fields of elliptical nuclei: stained, and fluorescent with camera noise."""

import cv2
import numpy as np
import tifffile

HAEMATOXYLIN, DAB, EOSIN = np.array([(0.65, 0.7, 0.29), (0.27, 0.57, 0.78), (0.2, 0.8, 0.4)])


def draw_field(count=6, seed=0, radius=8, pitch=32):
    """Return the labels of count² nuclei, and a textured signal that is about 1 inside them."""
    rng, labels = np.random.default_rng(seed), np.zeros((count * pitch,) * 2, np.uint16)
    for label, position in enumerate(np.ndindex(count, count), 1):
        y, x = (np.array(position) + rng.uniform(0.42, 0.58, 2)) * pitch
        size = 2 * radius * rng.uniform(0.9, 1.1)
        cv2.ellipse(labels, ((x, y), (1.1 * size, size / 1.1), rng.uniform(0, 180)), label, -1)
    texture = 1 + 0.5 * cv2.GaussianBlur(rng.normal(size=labels.shape), (0, 0), pitch / 27)
    return labels, cv2.GaussianBlur((labels > 0) * texture, (0, 0), pitch / 36)


def render_stains(haematoxylin, dab=0.0, eosin=0.0, pigment=0.0, white=(243, 243, 243)):
    """Return uint8 RGB for maps of optical density."""
    pairs = zip(
        (haematoxylin, dab, eosin, pigment), (HAEMATOXYLIN, DAB, EOSIN, np.ones(3)), strict=True
    )
    density = sum(np.multiply.outer(amount, colour) for amount, colour in pairs)
    noise = np.random.default_rng(0).normal(0, 1.5, density.shape)
    return (np.array(white) * 10**-density + noise).clip(0, 255).astype(np.uint8)


def render_ki67(labels, signal, **options):
    """Return an immunostain in which every fourth nucleus is positive."""
    positive = cv2.GaussianBlur(((labels % 4 == 0) & (labels > 0)) * 1.0, (0, 0), 0.9)
    return render_stains(0.5 * signal * (1 - 0.7 * positive), 0.8 * positive * signal, **options)


def add_camera_noise(photons, offset=100):
    rng = np.random.default_rng(0)
    counts = rng.poisson(np.maximum(photons, 0)) + rng.normal(offset, 3, photons.shape)
    return counts.clip(0, 65535).astype(np.uint16)


def write_channels(path, planes, mpp=0.5):
    """Write an OME-TIFF from a mapping of channel names to planes."""
    path.parent.mkdir(parents=True, exist_ok=True)
    metadata = {"axes": "CYX", "PhysicalSizeX": mpp, "PhysicalSizeY": mpp}
    metadata["Channel"] = {"Name": list(planes)}
    tifffile.imwrite(
        path, np.stack([*planes.values()]), photometric="minisblack", metadata=metadata
    )
    return path
