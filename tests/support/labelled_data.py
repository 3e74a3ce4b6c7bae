"""Synthetic labelled images with two classes of nuclei: small dark and large pale."""

import csv

import cv2
import numpy as np
from PIL import Image

KINDS = {"small": (9, (60, 30, 110)), "large": (14, (115, 80, 155))}
PINK = (235, 205, 225)


def draw_labelled_nuclei(shape, nuclei, seed=0):
    """Return the image and the label image of (x, y, class) nuclei, at 0.25 µm per pixel."""
    pixels, labels = np.full((*shape, 3), PINK, np.uint8), np.zeros(shape, np.uint16)
    for number, (x, y, kind) in enumerate(nuclei, 1):
        radius, colour = KINDS[kind]
        cv2.circle(pixels, (x, y), radius, colour, -1)
        cv2.circle(labels, (x, y), radius, number, -1)
    noise = np.random.default_rng(seed).normal(0, 3, pixels.shape)
    return np.clip(cv2.GaussianBlur(pixels, (0, 0), 1) + noise, 0, 255).astype(np.uint8), labels


def save_image(path, pixels):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)
    return path


def write_csv(path, header, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([header.split(","), *rows])
    return path


def make_fields(directory, count=4, large_fraction=lambda index: 0.5):
    """Write images/, masks/ and points.csv, with 16 nuclei per image. Return the rows."""
    rows = []
    for index in range(count):
        rng = np.random.default_rng(index)
        kinds = np.where(rng.permutation(16) < 16 * large_fraction(index), "large", "small")
        nuclei = [(32 + 64 * (n % 4), 32 + 64 * (n // 4), str(kinds[n])) for n in range(16)]
        pixels, labels = draw_labelled_nuclei((256, 256), nuclei, index)
        save_image(directory / f"images/{index}.png", pixels)
        save_image(directory / f"masks/{index}.png", labels)
        rows += [(f"images/{index}.png", *nucleus) for nucleus in nuclei]
    write_csv(directory / "points.csv", "image,x,y,class", rows)
    return rows


def draw_crop(kind, seed):
    return draw_labelled_nuclei((80, 80), [(40, 40, kind)], seed)


def make_crops(directory, count=6):
    """Write one directory of crops per class, and return image,class rows."""
    rows = [(f"{kind}/{index}.png", kind) for kind in KINDS for index in range(count)]
    for seed, (name, kind) in enumerate(rows):
        save_image(directory / name, draw_crop(kind, seed)[0])
    return rows


def make_circle(x, y, radius):
    angles = np.linspace(0, 2 * np.pi, 33)
    return np.stack([x + radius * np.cos(angles), y + radius * np.sin(angles)], axis=1).tolist()


def make_feature(kind, coordinates, name=None, object_type="annotation", **more):
    properties = {"objectType": object_type} | ({"classification": {"name": name}} if name else {})
    geometry = {"type": kind, "coordinates": coordinates}
    return {"type": "Feature", "geometry": geometry, "properties": properties, **more}
