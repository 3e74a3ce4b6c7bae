"""Reduce each label to its dominant connected component, on run-length encoded rows."""

import numpy as np

from cellflow.arrays.runs import encode_runs
from cellflow.stages import kernel


def relabel_dominant_components(
    labels: np.ndarray, new_labels: np.ndarray, areas: np.ndarray
) -> None:
    """Replace label i by `new_labels[i]` in place, in the component with over half of `areas[i]`.

    Its other 4-connected components become background.
    """
    runs = encode_runs(labels)
    roots, run_labels = _find_root_runs(runs), runs[:, 3]
    component_areas = np.bincount(roots, runs[:, 2] - runs[:, 1])[roots]
    _fill_runs(labels, runs, new_labels[run_labels] * (2 * component_areas > areas[run_labels]))


@kernel
def _find_root_runs(runs: np.ndarray) -> np.ndarray:
    """Return for each run the index of the first run of its component, by union-find."""
    roots, above = np.arange(len(runs)), 0
    for run in range(len(runs)):
        y, start, end, label = runs[run, 0], runs[run, 1], runs[run, 2], runs[run, 3]
        while runs[above, 0] < y - 1 or (runs[above, 0] < y and runs[above, 2] <= start):
            above += 1
        other = above
        while runs[other, 0] < y and runs[other, 1] < end:
            if runs[other, 3] == label:
                first, second = run, other
                while roots[first] != first or roots[second] != second:
                    first, second = roots[first], roots[second]
                roots[first] = roots[second] = roots[run] = min(first, second)
            other += 1
    for run in range(len(runs)):
        roots[run] = roots[roots[run]]
    return roots


@kernel
def _fill_runs(labels: np.ndarray, runs: np.ndarray, values: np.ndarray) -> None:
    for run in range(len(runs)):
        row, x = labels[runs[run, 0]], np.uint32(runs[run, 1])
        while x < runs[run, 2]:
            row[x] = values[run]
            x += np.uint32(1)
