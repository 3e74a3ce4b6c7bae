"""Synthetic Pap smears: overlapping single cells among leukocytes and debris.

A smear's optical density is the sum of its objects' densities.
"""

from collections.abc import Iterable
from typing import NamedTuple

import cv2
import numpy as np

from cellflow_deep.net.synthesis import draw_smooth_noise

CROP_MPP, MPP, _SIDE = 0.201, 0.5, 416
_NUCLEAR = np.array([1, 1.15, 0.75], np.float32)


class Smear(NamedTuple):
    """`nuclei` is a label image, and `cells` has a mask for each label."""

    pixels: np.ndarray
    nuclei: np.ndarray
    cells: list[np.ndarray]


def extract_cell_densities(
    crops: Iterable[tuple[np.ndarray, np.ndarray]],
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return the density and region map of each cell that contrasts with its background.

    `crops` are RGB pixels at `CROP_MPP`, and region maps: 1 is cytoplasm and 2 the nucleus.
    """
    cells = []
    for pixels, regions in crops:
        density = -np.log((pixels + np.float32(1)) / 256)
        background = density[regions == 0]
        density -= np.percentile(background, 12, axis=0).astype(np.float32)
        if (regions == 1).any() and np.median(density[regions == 1]) > 0.07:
            cells.append((density.clip(0) * (regions > 0)[..., None], regions))
    return cells


def synthesize_smear(cells: list[tuple[np.ndarray, np.ndarray]], rng: np.random.Generator) -> Smear:
    density = np.zeros((_SIDE, _SIDE, 3), np.float32)
    nuclei, masks = np.zeros((_SIDE, _SIDE), np.int32), []
    # Some smears are mostly of small abnormal cells, and some of large mature ones.
    weights = np.array([regions.size for _, regions in cells], float) ** rng.choice([-0.5, 0, 1.2])
    coverage, centre = np.zeros((_SIDE, _SIDE), bool), rng.uniform(0, _SIDE, 2)
    synthetic_fraction = rng.choice([0.1, 0.7])
    for _ in range(rng.integers(2, 30)):
        real = cells[rng.choice(len(cells), p=weights / weights.sum())]
        stain, regions = _draw_cell(rng) if rng.random() < synthetic_fraction else real
        step = (
            0.4
            * np.sqrt(regions.size)
            * np.array([np.sin(angle := rng.uniform(0, 7)), np.cos(angle)])
        )
        centre = (centre + step) % _SIDE if rng.random() < 0.6 else rng.uniform(0, _SIDE, 2)
        affine = _draw_affine(regions.shape, centre, rng)
        warped = cv2.warpAffine(regions, affine, (_SIDE, _SIDE), flags=cv2.INTER_NEAREST)
        cell, nucleus = warped > 0, warped == 2
        if (
            nucleus.sum() < 30
            or coverage[cell].mean() > 0.45
            or (nuclei[cell].any() and rng.random() < 0.7)
            or nuclei[nucleus].any()
        ):
            continue
        density += cv2.warpAffine(cv2.blur(stain, (2, 2)), affine, (_SIDE, _SIDE)) * rng.uniform(
            0.6, 1.4
        )
        masks.append(cell)
        nuclei[nucleus], coverage = len(masks), coverage | cell
    outside_nuclei = (1 - 2 * cv2.blur(np.float32(nuclei > 0), (9, 9))).clip(0)
    density += (_draw_leukocytes(rng) + _draw_debris(rng)) * outside_nuclei[..., None]
    return Smear(simulate_camera(density, rng), nuclei, masks)


def simulate_camera(density: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Convert densities to uint8 with uneven, tinted illumination, blur and noise."""
    light = rng.uniform(140, 255) * rng.uniform(0.85, 1, 3).astype(np.float32)
    shade = draw_smooth_noise(rng, _SIDE, 2)[..., None] * rng.uniform(0, 0.04)
    flare = rng.uniform(0, 0.3) * (rng.random() < 0.5)
    pixels = light * ((1 - flare) * np.exp(-density - shade) + flare)
    pixels = cv2.GaussianBlur(pixels, None, rng.uniform(0.3, 1.1))
    pixels += rng.standard_normal(pixels.shape, np.float32) * rng.uniform(0, 3)
    pixels = pixels.clip(0, 255).astype(np.uint8)
    return cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY) if rng.random() < 0.3 else pixels


def _draw_affine(
    shape: tuple[int, int], centre: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    centre = np.array(shape[::-1]) / 2
    zoom = CROP_MPP / MPP * rng.uniform(0.85, 1.2)
    affine = cv2.getRotationMatrix2D(centre.tolist(), rng.uniform(0, 360), zoom)
    affine[:, 2] += centre - centre
    return affine


def _draw_cell(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Synthesize what Herlev lacks: dense metaplastic cells, very large cells and faint nuclei."""
    radius = np.exp(rng.uniform(np.log(11), np.log(46))) / CROP_MPP
    side = int(2.6 * radius)
    regions = np.zeros((side, side), np.uint8)
    cv2.fillPoly(
        regions, [_draw_polygon((side / 2,) * 2, radius, int(rng.choice([7, 30])), 0.1, rng)], 1
    )
    cell, centre = regions.astype(np.float32), side / 2 + rng.uniform(-0.3, 0.3, 2) * radius
    size = min(rng.uniform(5, 12) / CROP_MPP, 0.8 * radius)
    axes = size * np.array([rng.uniform(1, 1.3), rng.uniform(0.7, 1)])
    cv2.ellipse(regions, (centre.tolist(), axes.tolist(), rng.uniform(0, 180)), 2, -1)
    nucleus = np.float32(regions == 2)

    def draw_grain(grain_px: float) -> np.ndarray:
        return draw_smooth_noise(rng, side, int(side / grain_px) + 1)

    depth = np.exp(rng.uniform(np.log(0.07), np.log(1.0)))
    dome = cv2.blur(cell, (int(radius * rng.uniform(0.1, 1)),) * 2)
    thickness = 1 + rng.uniform(-0.5, 1.3) * (dome - 0.8) + rng.uniform(0, 0.12) * draw_grain(50)
    thickness += rng.uniform(0, 0.12) * draw_grain(rng.uniform(5, 14))
    for _ in range(rng.integers(0, 5)):
        ends = rng.integers(0, side, (2, 2)).tolist()
        fold = cv2.line(np.zeros_like(cell), *ends, rng.uniform(0.1, 0.7), int(rng.integers(2, 12)))
        thickness += fold * (1 + 0.5 * draw_grain(40))
    chromatin = 1 + rng.uniform(0, 0.25) * draw_grain(rng.uniform(4, 9))
    chromatin += rng.uniform(0, 1) * (1 - cv2.blur(nucleus, (9, 9)))
    chromatin *= nucleus * (0.08 + 0.15 * depth + np.exp(rng.uniform(-3, 0.2)))
    hue = rng.dirichlet([4, 6, 3]).astype(np.float32) * 3
    stain = (cell * depth * thickness.clip(0.2))[..., None] * hue + chromatin[..., None] * _NUCLEAR
    return stain.astype(np.float32), regions


def _draw_polygon(
    centre: tuple[float, ...],
    radius: float,
    vertex_count: int,
    roughness: float,
    rng: np.random.Generator,
) -> np.ndarray:
    angles = (np.arange(vertex_count) + rng.uniform(-0.3, 0.3, vertex_count)) * (
        2 * np.pi / vertex_count
    )
    radii = 1 + roughness * sum(
        rng.normal() * np.sin(k * angles + rng.uniform(0, 7)) / (k - 1) for k in (2, 3, 4, 5)
    )
    points = radius * np.clip(radii, 0.4, 1.28) * np.array([np.sin(angles), np.cos(angles)])
    return (points.T + centre).astype(np.int32)


def _draw_leukocytes(rng: np.random.Generator) -> np.ndarray:
    """Return the density of lobed leukocytes: isolated, clustered or smeared into streaks."""
    lobes, rims = np.zeros((2, _SIDE, _SIDE), np.float32)
    centre, size = rng.uniform(0, _SIDE, 2), rng.uniform(2.4, 4.6) / MPP
    streak, lobe_separation = rng.uniform(-1, 1, 2) * rng.choice([0, 0.8]), rng.uniform(0.25, 0.55)
    for _ in range(int(np.exp(rng.uniform(1, 5.6)))):
        is_clustered = rng.random() < 0.55
        centre = centre + rng.normal(0, 1.5 * size, 2) if is_clustered else rng.uniform(0, _SIDE, 2)
        radius, depth = size * rng.uniform(0.8, 1.15), rng.uniform(0.6, 1.2)
        cv2.circle(rims, centre.astype(int).tolist(), round(radius), depth, -1)
        angle = rng.uniform(0, 7)
        for _ in range(rng.integers(2, 5)):
            angle += rng.uniform(1.2, 2.2)
            direction = (
                lobe_separation * np.array([np.sin(angle), np.cos(angle)]) + streak * rng.normal()
            )
            axes = (radius * (1.5 - lobe_separation) * rng.uniform(0.7, 1.1, 2)).tolist()
            lobe = (centre + radius * direction).tolist(), axes, rng.uniform(0, 180)
            cv2.ellipse(lobes, lobe, depth * rng.uniform(0.7, 1), -1)
    stain = np.exp(rng.uniform(-1.3, 0.7)) * (lobes + rims * rng.uniform(0, 0.5))
    return cv2.GaussianBlur(stain, None, rng.uniform(0.4, 1.4))[..., None] * _NUCLEAR


def _draw_debris(rng: np.random.Generator) -> np.ndarray:
    """Return the density of granular patches, mucus, dark flakes and specks."""
    patches = draw_smooth_noise(rng, _SIDE, int(rng.integers(5, 24))) + rng.uniform(
        0.2, 0.7
    ) * draw_smooth_noise(rng, _SIDE, 59)
    patches = (patches - rng.uniform(0.2, 3)).clip(0, rng.uniform(0.3, 1.2))
    grain = 1 + rng.uniform(0.15, 0.6) * draw_smooth_noise(rng, _SIDE, int(rng.integers(69, 219)))
    patches += (
        draw_smooth_noise(rng, _SIDE, int(rng.integers(14, 34))) - rng.uniform(0.5, 3)
    ).clip(0, 1) * (patches > 0)
    stain = patches * grain.clip(0) * rng.uniform(0.15, 0.9)
    stain += (
        draw_smooth_noise(rng, _SIDE, 5) + 0.2 * draw_smooth_noise(rng, _SIDE, 39) + 0.5
    ).clip(0) * rng.choice([0.01, 0.03, 0.15])
    flakes = np.zeros_like(stain)
    for position in rng.uniform(0, _SIDE, (rng.integers(0, 8), 2)):
        flake = _draw_polygon(position, rng.uniform(2, 14) / MPP, int(rng.integers(3, 7)), 0.5, rng)
        cv2.fillPoly(flakes, [flake], rng.uniform(0.3, 2))
    stain += flakes * (1 + 0.25 * draw_smooth_noise(rng, _SIDE, 59)).clip(0)
    for position in rng.integers(0, _SIDE, (rng.integers(0, 30), 2)).tolist():
        cv2.circle(stain, position, int(rng.integers(1, 3)), rng.uniform(0.2, 1), -1)
    return stain[..., None] * rng.uniform(0.5, 1.2, 3).astype(np.float32)
