"""Benchmark inputs of any size, built from images on which no speed was tuned."""

import functools
import importlib
import itertools
import json
import math
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

import cv2
import numpy as np
import pandas as pd
import shapely
from commands import run_python
from PIL import Image

import cellflow

SLIDE_MPX = 1, 16, 160
ARRAY_MPX = 0.05, 1, 10


class Specimen(NamedTuple):
    images: str
    mpp: float | None


SPECIMENS = {
    "histology": Specimen("monuseg/test/images/*", 0.25),
    "fluorescence": Specimen("bsst265/images/*", None),
    "hep2": Specimen("dsb2018/fluorescence/test/images/*", None),
    "cervical-cell": Specimen("herlev/images/*/*", 0.201),
    "cytology": Specimen("sipakmed/fields/*", None),
    "blood": Specimen("blood/bccd/images/*", None),
    "texture": Specimen("kth_tips/*/*", None),
    "leaf": Specimen("leaves/*/*", None),
}


@dataclass(frozen=True)
class Inputs:
    shared: Path
    scratch: Path
    work: Path
    """Holds the slides and their runs, which are never modified."""

    def make_unique_path(self, suffix: str = "") -> Path:
        return self.scratch / f"{next(_numbers)}{suffix}"

    @functools.cached_property
    def fast_stack(self) -> ModuleType:
        sys.path.insert(0, str(self.shared / "tools"))
        module = importlib.import_module("fast_stack")
        module.cp_measure.set_accelerator("numba")
        return module

    def list_files(self, specimen: str) -> list[Path]:
        return sorted((self.shared / "data").glob(SPECIMENS[specimen].images))

    def copy_images(self, specimen: str, count: float) -> Path:
        """Copy `count` images into a new directory, cycling through the specimen's files."""
        directory = self.make_unique_path()
        directory.mkdir()
        for index, path in zip(range(int(count)), itertools.cycle(self.list_files(specimen))):
            shutil.copyfile(path, directory / f"{index}{path.suffix}")
        return directory

    def build_mosaic(self, specimen: str, megapixels: float, shrink: int = 1) -> np.ndarray:
        """Tile the specimen's images into a square of `megapixels`."""
        side, paths = int(math.sqrt(megapixels * 1e6)), itertools.cycle(self.list_files(specimen))
        first = Image.open(next(paths)).reduce(shrink)
        whole = Image.new(first.mode, (side, side))
        for corner in itertools.product(*(range(0, side, step) for step in first.size)):
            whole.paste(Image.open(next(paths)).reduce(shrink), corner)
        return np.array(whole)

    def build_tissue(self, megapixels: float) -> np.ndarray:
        """Return an H&E mosaic at 0.5 µm per pixel."""
        return self.build_mosaic("histology", megapixels, shrink=2)

    def build_multiplex(self, megapixels: float, channel_count: int) -> np.ndarray:
        """Return 12-bit fluorescence: nuclei, and then blurred copies of them as markers."""
        nuclei = np.atleast_3d(self.build_mosaic("hep2", megapixels))[..., 0].astype(np.uint16) * 15
        blurred = (cv2.blur(nuclei, (20 + index,) * 2) for index in range(1, channel_count))
        return np.dstack([nuclei, *blurred])

    def get_slide(self, megapixels: float) -> Path:
        path = self.work / f"slide-{megapixels}.svs"
        if not path.exists():
            side, fields = int(math.sqrt(megapixels * 1e6)), self.list_files("histology")[0].parent
            run_python(
                self.shared / "tools/make_slide.py", path, "--side", side, "--fields", fields
            )
        return path

    def get_finished_run(self, megapixels: float) -> Path:
        """Return the run directory of a slide under `tissue-cells`, which runs on first use."""
        out = self.work / f"run-{megapixels}"
        if not out.exists():
            cellflow.run(self.get_slide(megapixels), out, model="tissue-cells", workers=1)
        return out

    def copy_finished_run(self, megapixels: float) -> Path:
        return shutil.copytree(self.get_finished_run(megapixels), self.make_unique_path())

    def write_regions(self, megapixels: float) -> Path:
        """Write a circular region for each megapixel of a slide, with 1,000 vertices each."""
        offsets, path = (
            range(500, int(math.sqrt(megapixels * 1e6)), 1000),
            self.make_unique_path(".geojson"),
        )
        features = [
            {
                "type": "Feature",
                "geometry": shapely.Point(x, y).buffer(480, quad_segs=250).__geo_interface__,
                "properties": {"name": f"{x}-{y}"},
            }
            for x, y in itertools.product(offsets, repeat=2)
        ]
        path.write_text(json.dumps({"type": "FeatureCollection", "features": features}))
        return path

    def write_diagnoses(self, images: float) -> Path:
        """Write a manifest of H&E fields of 256 x 256 pixels, two of each patient."""
        directory, count = self.make_unique_path(), int(images)
        directory.mkdir()
        tissue, rng = self.build_tissue(4), np.random.default_rng(0)
        for index, (y, x) in enumerate(rng.integers(len(tissue) - 256, size=(count, 2))):
            Image.fromarray(tissue[y : y + 256, x : x + 256]).save(directory / f"{index}.jpg")
        rows = [(f"{i}.jpg", ("normal", "tumour")[i // 2 % 2], i // 2) for i in range(count)]
        table = pd.DataFrame(rows, columns=["image", "diagnosis", "group"])
        table.to_csv(directory / "slides.csv", index=False)
        return directory / "slides.csv"

    def write_points(self, images: float) -> Path:
        """Write a table of the labelled nuclei in `images` fields, at 0.25 µm per pixel."""
        source, directory = self.shared / "data/consep/test", self.make_unique_path()
        directory.mkdir()
        fields = itertools.cycle(pd.read_csv(source / "points.csv").groupby("image"))
        parts = []
        for index, (image, rows) in zip(range(int(images)), fields, strict=False):
            shutil.copyfile(source / image, directory / f"{index}.jpg")
            parts.append(rows.assign(image=f"{index}.jpg")[["image", "x", "y", "class"]])
        pd.concat(parts).to_csv(directory / "points.csv", index=False)
        return directory / "points.csv"

    def write_feature_table(self, rows: float) -> Path:
        rng, path = np.random.default_rng(1), self.make_unique_path(".csv")
        classes = rng.choice(3, int(rows), p=[0.7, 0.2, 0.1])
        values = rng.standard_normal((len(classes), 60)) + 0.3 * classes[:, None]
        table = pd.DataFrame(values).add_prefix("feature_").assign(**{"class": classes})
        table.to_csv(path, index=False, float_format="%.5g")
        return path


_numbers = itertools.count()
