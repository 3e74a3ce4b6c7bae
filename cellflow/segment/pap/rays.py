"""Edge maps and closed paths on polar grids, which are (..., step, ray) arrays."""

import functools

import numpy as np

from cellflow.stages import kernel


@functools.cache
def get_ray_directions(rays: int) -> np.ndarray:
    """Return the unit vectors (dy, dx) of equally spaced rays, with the shape (2, ray)."""
    angles = np.arange(rays) * (2 * np.pi / rays)
    return np.array([np.sin(angles), np.cos(angles)], np.float32)


def radii_to_offsets(radii: np.ndarray) -> np.ndarray:
    """Convert (..., step, ray) distances to (..., 2, step, ray) offsets from the origin."""
    return radii[..., None, :, :] * get_ray_directions(radii.shape[-1])[:, None]


def compute_radial_differences(grey: np.ndarray) -> np.ndarray:
    """Return each sample minus the next: negative where a ray brightens, as on leaving a cell."""
    differences = np.zeros_like(grey)
    np.subtract(grey[..., :-1, :], grey[..., 1:, :], out=differences[..., :-1, :])
    return differences


def accumulate_max(values: np.ndarray) -> np.ndarray:
    """Return the cumulative maximum along each ray of a (cell, step, ray) array."""
    largest = np.array(values, np.float32, order="C")
    _accumulate_max(largest)
    return largest


def apply_stack_refinement(
    differences: np.ndarray, *, threshold: float = 2.0, damping: float = 0.1
) -> np.ndarray:
    """Cancel the exit from each dark blob against the entry to it, then damp the entries.

    `differences` comes from `compute_radial_differences`. Magnitudes below `threshold` are ignored.

    >>> apply_stack_refinement(np.array([[10], [-4], [-4], [-4]])).ravel().tolist()
    [1.0, 0.0, 0.0, -2.0]
    """
    refined = np.array(differences, np.float32, order="C")
    _cancel_paired_edges(
        refined.reshape(-1, *refined.shape[-2:]), np.float32(threshold), np.float32(damping)
    )
    return refined


def compute_edge_strength(differences: np.ndarray) -> np.ndarray:
    """Return the mean absolute difference around each sample, scaled to 0..1 on each ray."""
    sizes = np.abs(differences)
    sizes[..., 1:, :] += sizes[..., :-1, :].copy()
    return sizes / (sizes.max(axis=-2, keepdims=True) + np.float32(1e-6))


def find_closed_paths(gains: np.ndarray, *, stiffness: float) -> np.ndarray:
    """Return the step on each ray of the best closed path through each (step, ray) array.

    The path maximises the sum of `gains`, minus `stiffness` times the squared step change between
    adjacent rays. A change is at most three steps.
    """
    by_ray = np.ascontiguousarray(gains.transpose(0, 2, 1), np.float32)
    paths = np.empty(by_ray.shape[:2], np.int64)
    _run_circular_viterbi(
        by_ray, np.float32(stiffness) * np.arange(-3, 4, dtype=np.float32) ** 2, paths
    )
    return paths


@kernel
def _accumulate_max(grids: np.ndarray) -> None:
    for i in range(len(grids)):
        for step in range(1, grids.shape[1]):
            previous, current = grids[i, step - 1], grids[i, step]
            for ray in range(len(current)):
                current[ray] = max(current[ray], previous[ray])


@kernel
def _cancel_paired_edges(grids: np.ndarray, threshold: np.float32, damping: np.float32) -> None:
    for i in range(len(grids)):
        stacked = np.zeros(grids.shape[2], np.float32)
        for step in range(grids.shape[1]):
            differences = grids[i, step]
            for ray in range(len(differences)):
                drop = differences[ray]
                change = max(drop if abs(drop) >= threshold else np.float32(0), -stacked[ray])
                stacked[ray] += change
                differences[ray] = drop * damping if drop > 0 else drop - change


@kernel(fastmath=True)
def _run_circular_viterbi(gains: np.ndarray, costs: np.ndarray, paths: np.ndarray) -> None:
    """Viterbi from a third of a turn before the first ray to a third after the last."""
    rays, steps = gains.shape[1:]
    overlap = rays // 3
    totals = np.full((rays + 2 * overlap + 1, steps + 6), -1e9, np.float32)
    totals[0, 3:-3] = 0
    for i in range(len(gains)):
        for position in range(1, len(totals)):
            previous, current, gain = (
                totals[position - 1],
                totals[position, 3:],
                gains[i, (position - overlap) % rays],
            )
            for step in range(steps):
                best = previous[step] - costs[0]
                for move in range(1, 7):
                    best = max(best, previous[step + move] - costs[move])
                current[step] = best + gain[step]
        state = np.argmax(totals[-1])
        for position in range(len(totals) - 2, overlap - 1, -1):
            best_move, previous = 0, totals[position, state - 3 :]
            for move in range(1, 7):
                if previous[move] - costs[move] > previous[best_move] - costs[best_move]:
                    best_move = move
            state += best_move - 3
            paths[i, (position - overlap) % rays] = state - 3
