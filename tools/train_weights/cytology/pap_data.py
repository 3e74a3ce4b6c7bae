"""Reads the output of `prepare_pap`, and completes its annotations with a tissue network.

CRIC marks a point in most epithelial nuclei and nothing else. The tissue network supplies an
outline for each point, and finds the unmarked nuclei: leukocytes, and some epithelial cells. These
outlines are model-labelled.
"""

from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import pandas as pd
import torch
from optimization import DEVICE
from scipy import ndimage, spatial
from torch.nn import functional

MPP = 0.375
"""The pixel size of loaded images. The detector's input is half that resolution."""
PROPOSAL_SETTINGS = ((0.5, 1), (0.7, 1), (1.0, 1), (0.55, 2.2), (0.6, 0.55))
"""The pixel sizes and gammas at which the tissue network proposes outlines. Coarser pixels suit
large nuclei, a high gamma pale ones, and a low gamma those in thick groups."""
MIN_PROPOSAL_SCORE = 0.25
IGNORE_LABEL = 65535


@dataclass
class Field:
    """A white-balanced RGB image at `MPP`, with the annotated `points` (x, y, label)."""

    name: str
    source: str
    split: str
    label: str
    image: np.ndarray
    points: pd.DataFrame
    nuclei: np.ndarray | None


def balance_white(image: np.ndarray) -> np.ndarray:
    """Scale each channel so that the brightest tenth of the pixels is white."""
    brightness = image.sum(axis=2, dtype=np.int32)
    white = np.median(image[brightness >= np.percentile(brightness, 90)], axis=0)
    return np.minimum(image * (255 / white), 255).astype(np.uint8)


def load_fields(directory: Path) -> list[Field]:
    points = pd.read_csv(directory / "points.csv")
    fields = []
    for row in pd.read_csv(directory / "images.csv", keep_default_na=False).itertuples():
        image = cv2.imread(str(directory / f"images/{row.name}.jpg"))[..., ::-1]
        size = [round(side * row.mpp / MPP / 2) * 2 for side in image.shape[1::-1]]
        own = points[points["name"] == row.name]
        own = own.assign(
            x=(own["x"] + 0.5) * size[0] / image.shape[1] - 0.5,
            y=(own["y"] + 0.5) * size[1] / image.shape[0] - 0.5,
        )
        image = cv2.resize(balance_white(image), size, interpolation=cv2.INTER_CUBIC)
        nuclei = None
        if (path := directory / f"masks/{row.name}.png").exists():
            nuclei = cv2.imread(str(path), cv2.IMREAD_UNCHANGED)
            nuclei = cv2.resize(nuclei, size, interpolation=cv2.INTER_NEAREST_EXACT)
        fields.append(Field(row.name, row.source, row.split, row.label, image, own, nuclei))
    return fields


@torch.no_grad()
def predict_at_scale(
    network: torch.nn.Module, image: np.ndarray, mpp: float, gamma: float = 1
) -> np.ndarray:
    """The network's maps, with the image resampled to `mpp`."""
    size = [round(side * MPP / mpp / 2) * 2 for side in image.shape[1::-1]]
    resized = cv2.resize(image, size, interpolation=cv2.INTER_AREA)
    resized = cv2.LUT(resized, np.uint8(np.rint(255 * np.linspace(0, 1, 256) ** gamma)))
    absorbed = 1 - torch.from_numpy(resized).to(DEVICE).permute(2, 0, 1)[None] / 255
    maps, _ = network(functional.pad(absorbed, (0, -size[0] % 16, 0, -size[1] % 16), "replicate"))
    return maps[0, :, : size[1] // 2, : size[0] // 2].cpu().numpy()


def decode_instances(maps: np.ndarray, shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Labels and foreground probability at `shape`. Each pixel joins the centre it points at."""
    step = shape[0] / maps.shape[1]
    logit, _, offset_y, offset_x = (cv2.resize(plane, shape[1::-1]) for plane in maps[:4])
    inside = logit > 0
    centres = np.argwhere(inside) + 4 * step * np.column_stack([offset_y[inside], offset_x[inside]])
    votes = np.histogram2d(*centres.T, bins=shape[:2], range=[(0, side) for side in shape[:2]])[0]
    votes = cv2.GaussianBlur(votes, None, 0.7 * step)
    is_peak = (votes == ndimage.maximum_filter(votes, round(3 * step) | 1)) & (votes > 0.6)
    labels = np.zeros(shape[:2], np.uint16)
    if is_peak.any():
        distances, indices = spatial.KDTree(np.argwhere(is_peak)).query(centres)
        labels[inside] = np.where(distances < 2 * step, indices + 1, 0)
    return labels, 1 / (1 + np.exp(-logit))


def score_proposal(mask: np.ndarray, probability: np.ndarray, point: np.ndarray) -> float:
    """High for a confident, elliptical outline that is centred on `point`."""
    pixels = np.argwhere(mask)
    if len(pixels) < 30:
        return 0
    ellipse_area = 4 * np.pi * np.sqrt(np.linalg.det(np.cov(pixels.T)))
    squared_offset = np.square(pixels.mean(axis=0) - point).sum() * np.pi / len(pixels)
    compactness = min(len(pixels) / ellipse_area, 1) ** 3
    return float(probability[mask].mean() * compactness * np.exp(-squared_offset / 0.7))


def outline_points(field: Field, proposals: list[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
    """A label for each point. Without a good proposal it is a small disc in an ignored ring."""
    labels = np.zeros(field.image.shape[:2], np.uint16)
    points = field.points[["y", "x"]].to_numpy().round().astype(int)
    points = points.clip(0, np.array(labels.shape) - 1)
    for index, point in enumerate(points, 1):
        box = tuple(slice(max(value - 45, 0), value + 46) for value in point)
        local_points = points - [box[0].start, box[1].start]
        local_points = local_points[
            ((local_points >= 0) & (local_points < labels[box].shape)).all(1)
        ]
        point = np.minimum(point, 45)
        best_score, best_mask = MIN_PROPOSAL_SCORE, None
        for instances, probability in proposals:
            label = instances[box][tuple(point)]
            mask = instances[box] == label
            if label and mask[tuple(local_points.T)].sum() == 1:
                score = score_proposal(mask, probability[box], point)
                if score > best_score:
                    best_score, best_mask = score, mask
        window = labels[box]
        if best_mask is None:
            distance = np.hypot(*(np.indices(window.shape) - point[:, None, None])) * MPP
            window[(distance < 7) & (window == 0)] = IGNORE_LABEL
            best_mask = distance < 3
        window[best_mask] = index
    return labels


def complete_labels(field: Field, maps_by_scale: list[np.ndarray]) -> tuple[np.ndarray, int]:
    """Instance labels, and the last label of an annotated nucleus. Higher ones are unmarked."""
    proposals = [decode_instances(maps, field.image.shape) for maps in maps_by_scale]
    labels = outline_points(field, proposals) if field.nuclei is None else field.nuclei.copy()
    last_marked = next_label = int(labels[labels != IGNORE_LABEL].max())
    instances, probability = proposals[0]
    for label, box in enumerate(ndimage.find_objects(instances), 1):
        if box is None:
            continue
        mask = instances[box] == label
        free = mask & (labels[box] == 0)
        if free.sum() > max(0.8 * mask.sum(), 40) and probability[box][mask].mean() > 0.72:
            next_label += 1
            labels[box][free] = next_label
    return labels, last_marked
