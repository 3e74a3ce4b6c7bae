"""Synthetic two-class cohorts, and parsers of their HTML reports."""

import base64
import json
import re

import cv2
import numpy as np
import simplejpeg

import cellflow
from support.images import NUCLEUS_RGB, draw_nuclei, generate_centres, write_image

REPORT_PIPELINE = {"segmenter": "watershed", "features": "shape,intensity"}


def draw_two_class_field(height, width, every=3, seed=0):
    """Draw nuclei, each `every`th one large. Return the image, centres and `is_large`."""
    centres = generate_centres(height, width, 40, seed) + 6
    image, is_large = (
        draw_nuclei(height, width, centres=centres, seed=seed),
        np.arange(len(centres)) % every == 0,
    )
    for y, x in centres[is_large].tolist():
        cv2.circle(image, (x, y), 12, NUCLEUS_RGB, -1)
    return image, centres, is_large


def write_point_labels(directory, names=("normal", "tumour"), mislabelled=()):
    rows = ["image,x,y,class"]
    for seed in range(3):
        image, centres, is_large = draw_two_class_field(300, 300, seed=seed)
        write_image(directory / f"{seed}.png", image)
        for index, (y, x) in enumerate(centres):
            code = int(is_large[index]) ^ ((seed, index) in mislabelled)
            rows.append(f"{seed}.png,{x},{y},{names[code]}")
    (directory / "points.csv").write_text("\n".join(rows))
    return directory / "points.csv"


def train_two_class_model(directory, names=("normal", "tumour")):
    options = {"mpp": 0.5, "classifier": "elm", "folds": 0, **REPORT_PIPELINE}
    cellflow.train(write_point_labels(directory, names), directory / "a.model", **options)
    return directory / "a.model"


def read_report_data(page):
    text = re.search(r'id="data">(.*?)</script>', page.read_text())[1]
    return json.loads(text)


def read_cohort_columns(page):
    """Return each numeric column of the cohort table, keyed by image name."""
    cohort = read_report_data(page)
    images = cohort["images"]
    return {
        name: dict(zip(images, np.frombuffer(base64.b64decode(text), f"<f{size}"), strict=True))
        for name, size, text in cohort["numbers"]
    }


def read_quality_flags(page):
    names = read_report_data(page)["qualityFlags"]
    return {
        image: {name for bit, name in enumerate(names) if int(bits) >> bit & 1}
        for image, bits in read_cohort_columns(page)["flags"].items()
    }


def read_previews(out):
    """Return the preview entry of each image, keyed by image name."""
    scripts = (path.read_text() for path in (out / "report_files").glob("*.js"))
    partitions = (
        json.loads(script[script.index("(") + 1 : script.rindex(")")]) for script in scripts
    )
    return {entry["image"]: entry for partition in partitions for entry in partition["images"]}


def decode_base64_jpeg(jpeg):
    return simplejpeg.decode_jpeg(base64.b64decode(jpeg))
