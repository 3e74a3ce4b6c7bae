"""Watershed by steepest ascent, with merging of basins that a shallow saddle separates.

Ties are broken by direction or row order, so the result is the same in every tile.
"""

from typing import NamedTuple

import numpy as np

from cellflow.arrays.runs import find_true_indices
from cellflow.stages import kernel

_CENTRE = 4  # the centre of a 3 x 3 neighbourhood, in row-major order


class Basins(NamedTuple):
    """Labelled basins, and the pairs of adjacent pixels on their shared boundaries."""

    labels: np.ndarray
    inside: np.ndarray
    """Flat indices of the labelled pixels."""
    peaks: np.ndarray
    """The maximum elevation of each label, starting with the background."""
    pairs: np.ndarray
    """The two labels of each contact, in order of decreasing elevation."""
    saddles: np.ndarray
    """The elevation of each contact."""


def label_basins(elevation: np.ndarray, *, min_drop: float = 0) -> Basins:
    """Label the basins of a uint16 elevation map that is 0 on the background and the border.

    A basin is merged into a higher one if its peak is at most `min_drop` above their saddle.
    """
    width, heights = elevation.shape[1], elevation.ravel()
    is_inside = heights > 0
    inside = find_true_indices(is_inside)
    directions, labels = np.empty(elevation.size, np.uint8), np.zeros(elevation.size, np.int32)
    _find_steepest_ascent(heights, width, directions)
    peak_indices = find_true_indices((directions == _CENTRE) & is_inside)
    labels[peak_indices] = np.arange(1, len(peak_indices) + 1)
    _label_by_peak(directions, inside, width, labels)
    peaks = np.concatenate([np.zeros(1, np.uint16), heights[peak_indices]])

    is_contact = np.empty((max(elevation.size - width, 0), 2), bool)
    _mark_contacts(labels, width, is_contact.view(np.uint16).ravel())
    pairs, saddles = _list_contacts(heights, labels, find_true_indices(is_contact), width)
    order = np.argsort(~saddles, kind="stable")
    pairs, saddles = pairs.take(order, axis=0), saddles[order]

    new_labels, peaks = _merge_shallow_basins(peaks, pairs, saddles, float(min_drop))
    relabel_pixels(labels, inside, new_labels)
    pairs = new_labels.take(pairs)
    distinct = np.flatnonzero(pairs[:, 0] != pairs[:, 1])
    pairs, saddles = pairs.take(distinct, axis=0), saddles[distinct]
    return Basins(labels.reshape(elevation.shape), inside, peaks, pairs, saddles)


@kernel
def relabel_pixels(labels: np.ndarray, inside: np.ndarray, new_labels: np.ndarray) -> None:
    for pixel in inside:
        labels[pixel] = new_labels[np.uint32(labels[pixel])]


@kernel
def find_root(parents: np.ndarray, node: int) -> int:
    while parents[node] != node:
        parents[node] = parents[parents[node]]
        node = parents[node]
    return node


@kernel
def _find_steepest_ascent(heights: np.ndarray, width: int, directions: np.ndarray) -> None:
    """Write the position of the maximum of each 3 x 3 neighbourhood, the first if tied."""
    above, level, below, out = (
        heights,
        heights[width:],
        heights[2 * width :],
        directions[width + 1 :],
    )
    for i in range(len(below) - 2):
        best = np.int32(0)
        for k in range(3):
            best = max(best, np.int32(above[i + k] * 16 + 15 - k))
            best = max(best, np.int32(level[i + k] * 16 + 12 - k))
            best = max(best, np.int32(below[i + k] * 16 + 9 - k))
        out[i] = 15 - (best & 15)


@kernel
def _label_by_peak(
    directions: np.ndarray, inside: np.ndarray, width: int, labels: np.ndarray
) -> None:
    """Give each pixel the label of the summit that it ascends to.

    The forward pass leaves a label, or the negated index of a pixel further up. The backward pass
    resolves most of those in one step, so that its loop condition is predictable.
    """
    offsets = np.empty(9, np.uint32)
    for k in range(9):
        offsets[k] = (k // 3 - 1) * width + k % 3 - 1
    for i in range(len(inside)):
        higher = np.uint32(inside[i] + offsets[directions[inside[i]]])
        label = labels[higher]
        labels[inside[i]] = label - (label == 0) * np.int32(higher)
    for i in range(len(inside) - 1, -1, -1):
        pixel = inside[np.uint64(i)]
        is_index = labels[pixel] >> 31  # a bit mask, which avoids a branch
        label = labels[np.uint32(-labels[pixel] & is_index | pixel & ~is_index)]
        while label < 0:
            label = labels[np.uint32(-label)]
        labels[pixel] = label


@kernel
def _mark_contacts(labels: np.ndarray, width: int, marks: np.ndarray) -> None:
    """Set a mark's first byte if the right neighbour is in another basin, and second if below."""
    right, below = labels[1:], labels[width:]
    for i in range(len(marks)):
        is_right = (labels[i] != 0) & (right[i] != 0) & (right[i] != labels[i])
        is_below = (labels[i] != 0) & (below[i] != 0) & (below[i] != labels[i])
        marks[i] = is_right + 256 * is_below


@kernel
def _list_contacts(
    heights: np.ndarray, labels: np.ndarray, contacts: np.ndarray, width: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the labels and saddle of `contacts`, which index the bytes of `_mark_contacts`."""
    pairs, saddles = np.empty((len(contacts), 2), np.int32), np.empty(len(contacts), np.uint16)
    for i in range(len(contacts)):
        pixel = np.uint32(contacts[i] >> 1)
        neighbour = np.uint32(pixel + 1 + (contacts[i] & 1) * (width - 1))
        pairs[i, 0], pairs[i, 1] = labels[pixel], labels[neighbour]
        saddles[i] = min(heights[pixel], heights[neighbour])
    return pairs, saddles


@kernel
def _merge_shallow_basins(
    peaks: np.ndarray, pairs: np.ndarray, saddles: np.ndarray, min_drop: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return each basin's new label, consecutive from 1, and the new labels' peak elevations."""
    parents = np.arange(len(peaks))
    for i in range(len(pairs)):
        high, low = find_root(parents, pairs[i, 0]), find_root(parents, pairs[i, 1])
        if peaks[high] < peaks[low]:
            high, low = low, high
        if peaks[low] - saddles[i] <= min_drop:
            parents[low] = high
    new_labels, merged, count = np.zeros(len(peaks), np.int32), np.zeros_like(peaks), 0
    for basin in range(1, len(peaks)):
        root = find_root(parents, basin)
        if new_labels[root] == 0:
            count += 1
            new_labels[root], merged[count] = count, peaks[root]
        new_labels[basin] = new_labels[root]
    return new_labels, merged[: count + 1]
