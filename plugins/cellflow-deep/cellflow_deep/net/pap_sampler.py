"""Training samples for the Pap network: single-cell crops, and windows of synthetic smears."""

from collections.abc import Iterable, Sequence
from typing import Any

import cv2
import numpy as np
import torch
from torch.nn import functional

from cellflow.stages import CellflowError, make_segmenter
from cellflow_deep.net import smears
from cellflow_deep.net.geometry import draw_rotation, warp_square
from cellflow_deep.net.optimization import Sample
from cellflow_deep.net.stain_augmentation import compute_density, simulate_scanner
from cellflow_deep.net.synthesis import draw_smooth_noise

_MAX_SMEAR_COUNT = 400
_CYTOPLASM, _NUCLEUS, _OUTSIDE = 1, 2, 3


def extract_crops(images: Iterable[Any]) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return the RGB pixels and region map of each single-cell image, at `smears.CROP_MPP`."""
    stain_segmenter: Any = make_segmenter("net")
    crops = []
    for image in images:
        if not image.nuclei.any():
            continue
        if image.cells.max() != 1 or (image.cells == image.nuclei).all():
            raise CellflowError(
                f"{image.path}: --signal pap needs images of one cell, "
                "with its nucleus and cytoplasm outlined"
            )
        pixels = stain_segmenter.strategy.get_pixels(image.patch, {})
        regions = (image.cells > 0).astype(np.uint8) + (image.nuclei > 0)
        if mpp := image.patch.mpp:
            size = [round(side * mpp / smears.CROP_MPP) for side in regions.shape[::-1]]
            pixels = cv2.resize(pixels, size)
            regions = cv2.resize(regions, size, interpolation=cv2.INTER_NEAREST_EXACT)
        crops.append((pixels, regions))
    return crops


class PapSampler:
    """Draws the windows that `net`'s Pap `strategy` shows its network, from `extract_crops`."""

    def __init__(
        self,
        strategy: Any,
        crops: Sequence[tuple[np.ndarray, np.ndarray]],
        rng: np.random.Generator,
        sample_count: int,
    ) -> None:
        self.strategy, self.crops, self.rng = strategy, crops, rng
        densities = smears.extract_cell_densities(crops)
        smear_count = min(_MAX_SMEAR_COUNT, 1 + sample_count // 200) if densities else 0
        self.smear_cells = []
        for smear in (smears.synthesize_smear(densities, rng) for _ in range(smear_count)):
            pixels = np.atleast_3d(smear.pixels).repeat(1 if smear.pixels.ndim == 3 else 3, axis=2)
            for label, cell in enumerate(smear.cells, 1):
                regions = cell.astype(np.uint8) + (smear.nuclei == label)
                x, y, width, height = cv2.boundingRect(regions)
                cropped = regions[y : y + height, x : x + width].copy()
                self.smear_cells.append((pixels, cropped, (y, x)))

    def __call__(self) -> Sample:
        rng, strategy, variate = self.rng, self.strategy, self.rng.random()
        if variate < 0.3 and self.smear_cells:
            pixels, cropped, (top, left) = self.smear_cells[rng.integers(len(self.smear_cells))]
            regions = np.zeros(pixels.shape[:2], np.uint8)
            regions[top:, left:][: len(cropped), : cropped.shape[1]] = cropped
            if variate < 0.14:
                side = strategy.initial_window_um / smears.MPP
                return self._draw_window(pixels, regions, regions == _NUCLEUS, side=side)
            return self._draw_window(pixels, regions, regions > 0, strategy.cell_window_factor)
        pixels, regions = self.crops[int(rng.integers(len(self.crops)))]
        if variate < 0.52:
            factor = strategy.nucleus_window_factor
            return self._draw_window(pixels, regions, regions == _NUCLEUS, factor)
        return self._draw_whole_crop(pixels, regions, is_blank=variate > 0.985)

    def _draw_whole_crop(
        self, pixels: np.ndarray, regions: np.ndarray, *, is_blank: bool
    ) -> Sample:
        """Stretch the crop to the window, with a small random affine perturbation."""
        rng, size = self.rng, np.array(regions.shape[::-1])
        flip = np.eye(2)[rng.permutation(2)] * rng.choice([-1, 1], 2)
        shear = np.diag(np.exp(rng.normal(0, 0.04, 2)))
        shear += rng.normal(0, 0.05, (2, 2)) * (1 - np.eye(2))
        if rng.random() < 0.25:
            shear = shear @ draw_rotation(rng)
        matrix = np.diag(size / self.strategy.window_px) @ shear @ flip
        centre = (size - 1) / 2 + rng.normal(0, 0.02, 2) * size
        return self._render_sample(pixels, regions, matrix, centre, None, is_blank=is_blank)

    def _draw_window(
        self,
        pixels: np.ndarray,
        regions: np.ndarray,
        mask: np.ndarray,
        factor: float = 0,
        side: float = 0,
    ) -> Sample:
        """Draw a window around `mask`, of about `side` or `factor` times the mask's size."""
        rng = self.rng
        x, y, width, height = cv2.boundingRect(mask.view(np.uint8))
        side = (side or factor * max(width, height, 4)) * np.exp(rng.normal(0, 0.15))
        centre = np.array([x + (width - 1) / 2, y + (height - 1) / 2])
        centre += rng.normal(0, 0.06, 2) * max(width, height)
        x, y, width, height = cv2.boundingRect((regions == _NUCLEUS).view(np.uint8))
        marker = np.array([x, y]) + rng.normal(0.5, 0.08, 2) * (width, height) - 0.5
        matrix = draw_rotation(rng) * side / self.strategy.window_px
        return self._render_sample(pixels, regions, matrix, centre, marker)

    def _render_sample(
        self,
        pixels: np.ndarray,
        regions: np.ndarray,
        matrix: np.ndarray,
        centre: np.ndarray,
        marker: np.ndarray | None,
        is_blank: bool = False,
    ) -> Sample:
        rng, side = self.rng, self.strategy.window_px
        if rng.random() < 0.4:  # simulates a coarser scan
            pixels = cv2.GaussianBlur(pixels, (0, 0), rng.uniform(0.3, 1.2))
        border = cv2.BORDER_REFLECT if marker is None else cv2.BORDER_REPLICATE
        geometry = matrix / 2, centre, 2 * side
        pixels = warp_square(pixels, *geometry, cv2.INTER_LINEAR, borderMode=border)
        regions = warp_square(regions, *geometry, cv2.INTER_NEAREST, borderValue=_OUTSIDE)
        masks = regions == _NUCLEUS, np.isin(regions, (_CYTOPLASM, _NUCLEUS)), regions != _OUTSIDE
        pixels, targets = (
            cv2.resize(image, (side, side), interpolation=cv2.INTER_AREA)
            for image in (pixels, cv2.merge([mask.astype(np.float32) for mask in masks]))
        )
        density = compute_density(pixels)
        if is_blank:
            noise = rng.uniform(0, 0.03) * draw_smooth_noise(rng, side, int(rng.integers(1, 60)))
            density[:] = density.min(axis=(0, 1)) + noise[..., None]
            targets[..., :2] = 0
        elif rng.random() < 0.8:
            density *= _draw_chromatin(targets[..., 0], rng)[..., None]
            density = cv2.transform(density, np.eye(3) + rng.normal(0, 0.07, (3, 3)))
        offset = None if marker is None else np.linalg.solve(matrix, marker - centre)[::-1]
        absorbed = 1 - simulate_scanner(density, rng) / np.float32(255)
        return np.dstack([absorbed, self.strategy.create_marker_plane(offset)]), targets


def _draw_chromatin(nucleus: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return a density factor that makes some nuclei paler or darker, and coarsely clumped."""
    if rng.random() < 0.6:
        return np.ones_like(nucleus)
    clumps = rng.uniform(0, 0.22) * draw_smooth_noise(rng, len(nucleus), int(rng.integers(8, 40)))
    return np.exp(cv2.blur(nucleus, (3, 3)) * (clumps + np.float32(rng.normal(-0.03, 0.1))))


def compute_loss(maps: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """Return cross-entropy plus Dice loss for the nucleus and the cell, over the valid pixels."""
    logits = functional.interpolate(maps, scale_factor=2.0, mode="bilinear")
    masks, valid = targets[:, :2], targets[:, 2:]
    predicted = logits.sigmoid() * valid
    dice = (2 * (predicted * masks).sum((2, 3)) + 4) / ((predicted + masks).sum((2, 3)) + 4)
    cross_entropy = functional.binary_cross_entropy_with_logits(logits, masks, valid)
    return cross_entropy + 0.5 * (1 - dice.mean())
