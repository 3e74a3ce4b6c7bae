"""List the images, masks and points of the datasets in datasets.toml."""

import csv
import tomllib
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np

CLASS_INDICES = {"epithelial": 0, "inflammatory": 1, "stromal": 2, "spindle": 2}
CLASS_INDICES |= {"positive": 0, "negative": 0}  # Ki-67 points mark tumour cells
DEFAULT_CONFIG = Path(__file__).with_name("datasets.toml")


@dataclass(frozen=True)
class SourceImage:
    """`points` is (n, 3): x and y in the image's pixels, and the class index or -1."""

    dataset: str
    path: Path
    mpp: float
    points: np.ndarray
    is_holdout: bool

    def read_pixels(self) -> np.ndarray:
        return cv2.cvtColor(cv2.imread(str(self.path)), cv2.COLOR_BGR2RGB)

    def read_labels(self) -> np.ndarray | None:
        path = self.path.parent.parent / "masks" / f"{self.path.stem}.png"
        return cv2.imread(str(path), cv2.IMREAD_UNCHANGED) if path.exists() else None


def read_config(path: Path = DEFAULT_CONFIG) -> dict[str, dict]:
    return tomllib.loads(path.read_text())


def list_images(data_directory: Path, dataset: str, settings: dict) -> list[SourceImage]:
    directory, points = data_directory / dataset, defaultdict(list)
    if (directory / "points.csv").exists():
        for row in csv.DictReader((directory / "points.csv").read_text().splitlines()):
            point = float(row["x"]), float(row["y"]), CLASS_INDICES.get(row["class"], -1)
            points[Path(row["image"]).stem].append(point)
    images = []
    for path in sorted(directory.glob("images/*")):
        overrides = settings.get("mpp_overrides", {})
        mpp = next((overrides[key] for key in overrides if path.match(key)), settings["mpp"])
        is_holdout = any(map(path.match, settings.get("holdout", ())))
        images.append(
            SourceImage(dataset, path, mpp, np.reshape(points[path.stem], (-1, 3)), is_holdout)
        )
    return images


def compute_row_weights(datasets: list[str], dataset_weights: dict[str, float]) -> np.ndarray:
    """Return weights of mean 1, whose sum for each dataset is proportional to its weight."""
    names, inverse, counts = np.unique(datasets, return_inverse=True, return_counts=True)
    row_weights = (np.array([dataset_weights[name] for name in names]) / counts)[inverse]
    return row_weights / row_weights.mean()
