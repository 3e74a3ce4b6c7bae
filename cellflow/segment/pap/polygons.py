"""Geometry and rasterization of closed outlines, as (point, 2) arrays of rows and columns."""

import math
from collections.abc import Sequence

import cv2
import numpy as np

from cellflow.segment.pap.rays import get_ray_directions
from cellflow.stages import CELL, NUCLEUS, Cells, Masks, Patch, kernel

_MIN_RADIUS = 0.5


def compute_centroids_and_radii(outlines: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the centroid and the equal-area radius of each of the (outline, point, 2) array."""
    points = outlines - outlines[:, :1]
    following = np.concatenate([points[:, 1:], points[:, :1]], axis=1)
    cross = points[..., 1] * following[..., 0] - points[..., 0] * following[..., 1]
    doubled = cross.sum(axis=1) + 1e-9
    shifts = ((points + following) * cross[..., None]).sum(axis=1) / (3 * doubled[:, None])
    return outlines[:, 0] + shifts, np.sqrt(np.abs(doubled) / (2 * np.pi)).clip(_MIN_RADIUS)


def compute_ray_distances(centres: np.ndarray, outlines: np.ndarray, *, rays: int) -> np.ndarray:
    """Return the distance from each centre to its outline along each ray, as (outline, 1, ray)."""
    radii = np.full((len(outlines), 1, rays), _MIN_RADIUS, np.float32)
    vectors = np.ascontiguousarray(outlines - centres[:, None], np.float32)
    _find_outermost_crossings(vectors, get_ray_directions(rays), radii)
    return radii


def compute_concavity(outlines: np.ndarray) -> np.ndarray:
    """Return each outline's perimeter divided by that of its convex hull, minus 1."""
    local = np.ascontiguousarray(outlines - outlines[:, :1], np.float32)
    perimeters = np.array([cv2.arcLength(outline, True) for outline in local])
    hulls = np.array([cv2.arcLength(cv2.convexHull(outline), True) for outline in local])
    return perimeters / (hulls + 1e-9) - 1


def polar_to_outlines(centres: np.ndarray, radii: np.ndarray) -> np.ndarray:
    """Return the outlines that lie at `radii`, of shape (outline, ray), from `centres`."""
    return centres[:, None] + radii[..., None] * get_ray_directions(radii.shape[1]).T.copy()


@kernel
def _find_outermost_crossings(
    vectors: np.ndarray, directions: np.ndarray, radii: np.ndarray
) -> None:
    down, right, tolerance = directions[0], directions[1], np.float32(1e-3)
    for i in range(len(vectors)):
        distances = radii[i, 0]
        for point in range(vectors.shape[1]):
            y0, x0 = vectors[i, point - 1, 0], vectors[i, point - 1, 1]
            y1, x1 = vectors[i, point, 0], vectors[i, point, 1]
            for ray in range(len(distances)):
                past, short = x0 * down[ray] - y0 * right[ray], y1 * right[ray] - x1 * down[ray]
                crossing = (x0 * y1 - x1 * y0) / (past + short)
                if past >= -tolerance and short >= -tolerance and past + short > tolerance:
                    distances[ray] = max(distances[ray], crossing)


@kernel
def resample_outline(outline: np.ndarray, points: int) -> np.ndarray:
    """Return `points` equally spaced points along `outline`."""
    count = len(outline)
    sides = np.empty(count)
    for i in range(count):
        j = (i + 1) % count
        sides[i] = math.sqrt(
            (outline[j, 0] - outline[i, 0]) ** 2 + (outline[j, 1] - outline[i, 1]) ** 2
        )
    spaced, gap = np.empty((points, 2)), sides.sum() / points
    i, offset = 0, 0.0
    for k in range(points):
        while offset > sides[i] and i < count - 1:
            i, offset = i + 1, offset - sides[i]
        fraction = offset / max(sides[i], 1e-12)
        for axis in range(2):
            spaced[k, axis] = outline[i, axis] + fraction * (
                outline[(i + 1) % count, axis] - outline[i, axis]
            )
        offset += gap
    return spaced


@kernel
def fill_polygon(outline: np.ndarray, top: int, left: int, mask: np.ndarray) -> None:
    """Set the pixels whose centres are inside the outline. `mask` starts at `top`, `left`."""
    height, width = mask.shape
    crossings = np.empty(len(outline), np.int64)
    for row in range(height):
        y, count = row + top, 0
        for i in range(len(outline)):
            y0, y1 = outline[i - 1, 0], outline[i, 0]
            if (y0 <= y) != (y1 <= y):
                x = outline[i - 1, 1] + (y - y0) / (y1 - y0) * (outline[i, 1] - outline[i - 1, 1])
                column, index = min(max(math.ceil(x) - left, 0), width), count
                while index and crossings[index - 1] > column:
                    crossings[index], index = crossings[index - 1], index - 1
                crossings[index], count = column, count + 1
        for i in range(0, count, 2):
            mask[row, crossings[i] : crossings[i + 1]] = True


def outlines_to_cells(outlines: Sequence[tuple[np.ndarray, np.ndarray]], patch: Patch) -> Cells:
    """Rasterize (nucleus, cell) outlines in image coordinates. A cell includes its nucleus."""
    nuclei = Masks.from_crops(rasterize_outlines(pair[:1], patch) for pair in outlines)
    cells = Masks.from_crops(rasterize_outlines(pair, patch) for pair in outlines)
    return Cells.from_masks(**{NUCLEUS: nuclei, CELL: cells})


def rasterize_outlines(outlines: Sequence[np.ndarray], patch: Patch) -> tuple[int, int, np.ndarray]:
    """Return the top and left in `patch`, and the mask, of the union of `outlines`."""
    rows, columns = np.concatenate(outlines).T
    top, bottom = _clip_range(rows, patch.origin[0], patch.shape[0])
    left, right = _clip_range(columns, patch.origin[1], patch.shape[1])
    mask = np.zeros((bottom - top, right - left), bool)
    for outline in outlines:
        fill_polygon(
            np.ascontiguousarray(outline), top + patch.origin[0], left + patch.origin[1], mask
        )
    x, y, width, height = cv2.boundingRect(mask.view(np.uint8))
    return top + y, left + x, mask[y : y + height, x : x + width]


def _clip_range(coordinates: np.ndarray, first: int, size: int) -> tuple[int, int]:
    low, high = (
        min(max(math.ceil(end) - first, 0), size) for end in (coordinates.min(), coordinates.max())
    )
    return low, high
