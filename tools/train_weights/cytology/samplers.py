"""Augmented cell crops for the embedding networks, sampled on the device.

A label is a likelihood vector over the classes, so that it can be uncertain: an unmarked nucleus
is probably not epithelial, and a cell of an ungraded field is probably normal.
"""

import math
from collections.abc import Sequence
from pathlib import Path

import cv2
import dataset
import numpy as np
import pandas as pd
import torch
from optimization import DEVICE
from scipy import spatial
from torch.nn import functional

from cellflow.features.embedding.crops import (
    BLOOD_CROP_DIAMETERS,
    CROP_SIDE_PX,
    PAP_CENTRE_MPP,
    PAP_MPP_GROWTH,
)
from cytology import pap_data
from cytology.augmentation import (
    augment_pap,
    perturb_stains,
    sample_normal,
    sample_uniform,
    simulate_camera,
    to_density,
)


def create_grid() -> torch.Tensor:
    """(1, y, x, 2): the x and y of each crop pixel, relative to the centre."""
    axis = torch.arange(CROP_SIDE_PX, device=DEVICE) - (CROP_SIDE_PX - 1) / 2
    return torch.stack(torch.meshgrid(axis, axis, indexing="xy"), -1)[None]


def transform_randomly(grid: torch.Tensor, log_zoom_sigma: torch.Tensor | float) -> torch.Tensor:
    """Flip, stretch, rotate and zoom each grid of a batch."""
    stretch = (0.5 * log_zoom_sigma * sample_normal(grid)).exp()
    x = grid[..., :1] * stretch * (2 * (sample_uniform(grid) < 0.5) - 1)
    y = grid[..., 1:] / stretch
    angle = sample_uniform(grid, 0, 2 * math.pi)
    rotated = torch.cat([angle.cos() * x - angle.sin() * y, angle.sin() * x + angle.cos() * y], -1)
    return rotated * (log_zoom_sigma * sample_normal(grid)).exp()


class CropSampler:
    """`cells` has a row for each sample, with its `group`; groups have fixed fractions."""

    classes: tuple[str, ...]

    def __init__(
        self, cells: pd.DataFrame, fractions: dict[str, float], likelihoods: np.ndarray
    ) -> None:
        self.cells = cells.reset_index(drop=True)
        is_training = self.cells["split"] == "train"
        group_sizes = is_training.groupby(self.cells["group"]).transform("sum").clip(lower=1)
        weights = (self.cells["group"].map(fractions) * is_training / group_sizes).to_numpy()
        self.cumulative_weights = torch.tensor(
            weights.cumsum() / weights.sum(), device=DEVICE
        ).float()
        self.likelihoods = torch.tensor(likelihoods, device=DEVICE).float()
        self.grid = create_grid()

    def sample_indices(self, count: int) -> torch.Tensor:
        indices = torch.searchsorted(self.cumulative_weights, torch.rand(count, device=DEVICE))
        return indices.clamp(max=len(self.cells) - 1)

    def crop_cells(self, indices: torch.Tensor, augment: bool) -> torch.Tensor:
        """RGB in 0..1, (cell, 3, y, x)."""
        raise NotImplementedError


PAP_LIKELIHOODS = {
    "NILM": (1, 0, 0, 0),
    "low-grade": (0, 1, 0, 0),
    "high-grade": (0, 0, 1, 0),
    "other": (0, 0, 0, 1),
    "abnormal": (0.02, 1, 1, 0.02),
    "mostly-normal": (1, 0.08, 0.02, 0.05),
    "epithelial": (1, 0.5, 0.5, 0.03),
    "unmarked": (0.15, 0.005, 0.005, 1),
    "unmarked-near-abnormal": (0.15, 0.3, 0.3, 1),
}
MILD_FRACTION, MILD_SEVERITY = 0.4, 0.35
"""Some Pap crops are augmented mildly, since the grade depends on nuclear size and darkness."""
PAP_FRACTIONS = {
    "cric NILM": 0.2, "cric low-grade": 0.14, "cric high-grade": 0.14,
    "herlev NILM": 0.04, "herlev low-grade": 0.015, "herlev high-grade": 0.035,
    "sipakmed NILM": 0.045, "sipakmed abnormal": 0.015, "sipakmed low-grade": 0.002,
    "bttfa": 0.05, "cervix93": 0.03, "isbi2014": 0.01, "synthetic": 0.01,
    "unmarked": 0.06, "unmarked difficult": 0.11, "liquid-based other": 0.05,
    "synthetic other": 0.06, "background": 0.03,
}  # fmt: skip


def list_pap_cells(
    field: pap_data.Field, candidates: pd.DataFrame, rng: np.random.Generator
) -> pd.DataFrame:
    """The annotated nuclei, the other detections, and some random positions between them."""
    if field.source == "sipakmed":
        is_epithelial = candidates["epithelial"] > 0.5
        marked = candidates[is_epithelial].assign(label=field.label)
        candidates = candidates[candidates["epithelial"] < 0.1]
    else:
        marked = field.points
    is_graded = field.source in ("cric", "herlev", "sipakmed")
    marked = marked.assign(
        group=f"{field.source} " + marked["label"] if is_graded else field.source
    )
    if field.source == "herlev" or marked.empty:
        return marked

    def measure_distance_um(points: pd.DataFrame, others: pd.DataFrame) -> np.ndarray:
        return spatial.KDTree(others[["x", "y"]]).query(points[["x", "y"]])[0] * pap_data.MPP

    positions = pd.DataFrame(rng.random((80, 2)) * field.image.shape[1::-1], columns=["x", "y"])
    is_stained = field.image[positions["y"].astype(int), positions["x"].astype(int)].mean(1) < 200
    is_clear = measure_distance_um(positions, pd.concat([marked, candidates])) > 10
    background = positions[is_stained & is_clear].assign(label="unmarked", group="background")
    unmarked = candidates[measure_distance_um(candidates, marked) > 6]
    abnormal = marked[marked["label"].isin(["low-grade", "high-grade", "abnormal"])]
    is_ambiguous = (measure_distance_um(unmarked, abnormal) < 40) & (unmarked["diameter_um"] > 6.5)
    unmarked = unmarked.assign(
        label=np.where(is_ambiguous, "unmarked-near-abnormal", "unmarked"),
        group=np.where(unmarked["epithelial"] > 0.08, "unmarked difficult", "unmarked"),
    )
    if field.source == "synthetic":
        unmarked = unmarked.assign(label="other", group="synthetic other")
        background = background.assign(label="other")
    elif field.source in ("bttfa", "cervix93", "isbi2014"):
        unmarked = unmarked.assign(group="liquid-based other")
    return pd.concat([marked, unmarked, background])


class PapSampler(CropSampler):
    classes = ("NILM", "low-grade", "high-grade", "other")

    def __init__(
        self, directory: Path, candidates_path: Path, held_out: Sequence[str] = ()
    ) -> None:
        fields = [f for f in pap_data.load_fields(directory) if f.source != "scattered"]
        fields.sort(key=lambda field: -len(field.image))  # the order of the atlas
        candidates, rng = pd.read_csv(candidates_path), np.random.default_rng(0)
        cells = pd.concat(
            list_pap_cells(field, candidates[candidates["name"] == field.name], rng).assign(
                image_index=index,
                name=field.name,
                split="validation" if field.source in held_out else field.split,
            )
            for index, field in enumerate(fields)
        )
        super().__init__(
            cells, PAP_FRACTIONS, np.array([PAP_LIKELIHOODS[x] for x in cells["label"]])
        )
        examples = [
            dataset.Example("all", field.image, np.zeros(1, np.float32)) for field in fields
        ]
        self.atlas = dataset.Atlas(examples, {"all": 1}, DEVICE)
        self.atlas.targets = None
        self.boxes = self.atlas.boxes[torch.tensor(cells["image_index"].to_numpy(int))]
        self.centres = torch.tensor(cells[["x", "y"]].to_numpy(np.float32), device=DEVICE)
        clutter = np.flatnonzero(
            cells["group"].isin(["unmarked", "background", "synthetic other"])
            & (cells["split"] == "train")
        )
        self.clutter_indices = torch.tensor(clutter, device=DEVICE)

    def _read_pixels(self, indices: torch.Tensor, offsets_um: torch.Tensor) -> torch.Tensor:
        """White outside the image, as in a run."""
        origin, size = self.boxes[indices][:, None, None].split(2, dim=-1)
        points = self.centres[indices][:, None, None] + 0.5 + offsets_um / pap_data.MPP
        inside = ((points > 0.5) & (points < size - 0.5)).all(-1)[:, None]
        grid = (origin + points) * (2 / self.atlas.size) - 1
        pixels = functional.grid_sample(
            self.atlas.images, grid.flatten(0, 1)[None], align_corners=False
        )
        return torch.where(inside, pixels[0].unflatten(1, (len(indices), -1)).transpose(0, 1), 1)

    def crop_cells(self, indices: torch.Tensor, augment: bool) -> torch.Tensor:
        grid = self.grid.expand(len(indices), -1, -1, -1)
        radius = grid.norm(dim=-1, keepdim=True) / (CROP_SIDE_PX / 2)
        plain_offsets = grid * (PAP_CENTRE_MPP + PAP_MPP_GROWTH * radius)
        if not augment:
            return self._read_pixels(indices, plain_offsets)
        severity = torch.where(sample_uniform(grid) < MILD_FRACTION, MILD_SEVERITY, 1)
        # The sources have few benign cells with little cytoplasm, so shrink that of normal cells.
        is_normal = self.likelihoods[indices, 0][:, None, None, None] == 1
        shrinkage = (
            is_normal * (sample_uniform(grid) < 0.25 * severity**2) * sample_uniform(grid, 0.2, 1.2)
        )
        offsets = plain_offsets * (1 + shrinkage * (2.5 * (radius - 0.22)).clamp(0, 1))
        offsets = transform_randomly(offsets, 0.14 * severity)
        jitter_um = 0.8 * torch.randn(len(indices), 1, 1, 2, device=DEVICE)
        images = self._read_pixels(indices, offsets + jitter_um)
        # Overlay leukocytes, debris and cytoplasm from elsewhere, away from the nucleus.
        others = self.clutter_indices[
            torch.randint(len(self.clutter_indices), indices.shape, device=DEVICE)
        ]
        clutter = self._read_pixels(others, transform_randomly(plain_offsets + 16, 0.1))
        opacity = (sample_uniform(images) < 0.2 * severity) * sample_uniform(images, 0.3, 1)
        images = images * (
            1 + opacity * (5 * radius - 1).clamp(0, 1).permute(0, 3, 1, 2) * (clutter - 1)
        )
        # Cut some to a small rectangle, so that the border of a single-cell image means nothing.
        low, high = 7 + 26 * torch.rand(2, len(indices), 1, 1, 2, device=DEVICE) ** 1.5
        low = torch.where(sample_uniform(grid) < 0.25, low - 5, low)  # at a field's corner
        cut_offsets = torch.where(sample_uniform(grid) < 0.5, plain_offsets, offsets)
        is_outside = ((cut_offsets < -low) | (cut_offsets > high)).any(-1)[:, None]
        return torch.where(
            is_outside & (sample_uniform(images) < 0.2 * severity), 1, augment_pap(images, severity)
        )


class BloodSampler(CropSampler):
    classes = (
        "neutrophil",
        "eosinophil",
        "basophil",
        "lymphocyte",
        "monocyte",
        "erythroblast",
        "ig",
    )

    def __init__(self, directory: Path, held_out: Sequence[str] = ()) -> None:
        cells = pd.read_csv(directory / "images.csv")
        cells["split"] = np.where(cells["source"].isin(held_out), "validation", "train")
        cells["group"] = cells["source"] + " " + cells["label"]
        sizes = cells["group"].value_counts()
        fractions = {
            group: size**0.5 * (0.4 if group.split()[1] in self.classes[5:] else 1)
            for group, size in sizes.items()
        }
        super().__init__(
            cells, fractions, cells["label"].to_numpy()[:, None] == np.array(self.classes)
        )
        planes = []
        for name in cells["name"]:
            image = pap_data.balance_white(
                cv2.imread(str(directory / f"images/{name}.jpg"))[..., ::-1]
            )
            parts = cv2.imread(str(directory / f"masks/{name}.png"), 0)
            masks = [cv2.GaussianBlur(np.float32(parts >= level), None, 1.2) for level in (1, 2)]
            planes.append(np.dstack([image / np.float32(255), *masks]))
        self.planes = torch.tensor(np.stack(planes), device=DEVICE).permute(0, 3, 1, 2)

    def _read_planes(self, indices: torch.Tensor, augment: bool) -> torch.Tensor:
        # Prepared crops are 2.5 cell diameters wide.
        grid = self.grid.expand(len(indices), -1, -1, -1) * (
            2 * BLOOD_CROP_DIAMETERS / 2.5 / CROP_SIDE_PX
        )
        if augment:
            # Some outlines have only the nucleus, or include a red cell.
            error = 1 + 1.2 * (sample_uniform(grid) < 0.2)
            shift = 0.035 * error * torch.randn(len(indices), 1, 1, 2, device=DEVICE)
            grid = transform_randomly(grid, 0.12 * error) + shift
        return functional.grid_sample(
            self.planes[indices], grid, padding_mode="border", align_corners=False
        )

    def crop_cells(self, indices: torch.Tensor, augment: bool) -> torch.Tensor:
        images, cell, nucleus = self._read_planes(indices, augment).split([3, 1, 1], 1)
        if not augment:
            return images
        other_images, other_cell, _ = self._read_planes(
            self.sample_indices(len(indices)), True
        ).split([3, 1, 1], 1)
        density = to_density(images)
        other_background = to_density(other_images) * (1 - 2 * other_cell).clamp(min=0)
        background = torch.where(sample_uniform(images) < 0.5, density, other_background)
        # Laboratories differ in each compartment's colour separately.
        strength = sample_uniform(images, 0, 1.4)
        background = perturb_stains(background, 1.2 * strength)
        nuclear = perturb_stains(density, 0.8 * strength)
        nuclear[:, 2:] *= (0.45 * strength * sample_normal(images)).exp()  # from blue to red-purple
        cytoplasmic = perturb_stains(density, 0.5 * strength)
        density = background * (1 - cell) + cytoplasmic * (cell - nucleus) + nuclear * nucleus
        images = simulate_camera(perturb_stains(density, strength), strength, 0.02)
        coarse = functional.interpolate(
            functional.avg_pool2d(images, 3), scale_factor=3.0, mode="bilinear"
        )
        return torch.where(sample_uniform(images) < 0.15, coarse, images)
