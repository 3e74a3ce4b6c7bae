"""The labelled Pap images, and the fixed split into what `rgvf` is and is not fitted on."""

import csv
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

from cellflow.segment.given.rasters import to_label_images

HERLEV_MPP = 0.201
ISBI_MPP = 0.4
"""An estimate, at which its squamous cells are 50 µm across. The set is often quoted at 0.185."""


@dataclass(frozen=True)
class Crop:
    """`parts` is 0 for background, 1 for cytoplasm and 2 for the nucleus."""

    pixels: np.ndarray
    parts: np.ndarray
    kind: str
    group: str
    fitted: bool
    unseen: bool

    def is_held_out_from(self, segmenter: str) -> bool:
        return self.unseen if segmenter == "net" else not self.fitted


@dataclass(frozen=True)
class Field:
    """`nuclei` is a label image, and `cells` has a mask for each label where they are known."""

    pixels: np.ndarray
    nuclei: np.ndarray
    cells: list[np.ndarray]
    fitted: bool = False


def read_rgb(path: Path) -> np.ndarray:
    return cv2.imread(str(path), cv2.IMREAD_COLOR_RGB)


def read_mask(path: Path) -> np.ndarray:
    return cv2.imread(str(path), cv2.IMREAD_UNCHANGED)


def load_herlev(data: Path) -> list[Crop]:
    """`rgvf` is fitted on every other group, in sorted order. No segmenter saw every fourth."""
    directory = data / "herlev"
    rows = list(csv.DictReader((directory / "labels.csv").read_text().splitlines()))
    groups = sorted({row["group"] for row in rows})
    return [
        Crop(
            read_rgb(directory / row["image"]),
            read_mask(directory / row["image"].replace("images", "masks", 1)),
            row["class"],
            row["group"],
            row["group"] in groups[::2],
            row["group"] in groups[1::4],
        )
        for row in rows
    ]


def load_isbi_real(data: Path) -> list[Field]:
    """Every other field is fitted on. The masks hold each nucleus's outline, which is filled."""
    fields = []
    for index, path in enumerate(sorted((data / "isbi2014/real/images").glob("*.jpg"))):
        outlines = read_mask(path.parents[1] / "masks" / f"{path.stem}.png")
        nuclei = to_label_images(outlines, "instances")[0]
        fields.append(Field(read_rgb(path), nuclei, [], index % 2 == 0))
    return fields


def load_isbi_synthetic(data: Path) -> list[Field]:
    directory = data / "isbi2014/synthetic"
    return [
        Field(
            read_rgb(path),
            read_mask(directory / "nuclei" / f"{path.stem}.png"),
            [read_mask(cell) > 0 for cell in sorted(directory.glob(f"cells/{path.stem}_*.png"))],
        )
        for path in sorted(directory.glob("images/*.jpg"))
    ]


def load_sipakmed_field(data: Path) -> Field:
    """The only field with contours. It is stored at a quarter of their size."""
    pixels = read_rgb(data / "sipakmed/fields_quarter_size/superficial_intermediate_007.png")
    blank, cells = np.zeros(pixels.shape[:2], np.uint8), []
    for path in sorted(data.glob("sipakmed/contours_007/*cyt*.dat")):
        points = np.rint(np.loadtxt(path, delimiter=",") / 4 - 0.5).astype(np.int32)
        cells.append(cv2.fillPoly(blank.copy(), [points], 1) > 0)
    return Field(pixels, blank, cells)


def compute_dice(a: np.ndarray, b: np.ndarray) -> float:
    return 2 * np.count_nonzero(a & b) / max(np.count_nonzero(a) + np.count_nonzero(b), 1)
