"""The tree of possible unions of adjacent basins, its per-node sums, and the best cut."""

from typing import NamedTuple

import numpy as np

from cellflow.segment.nuclei.basins import Basins
from cellflow.stages import kernel


class MergeTree(NamedTuple):
    """One node per basin, then one per union of two nodes. Node 0 is the background."""

    parents: np.ndarray
    """Index of the union that contains each node, always a later node; 0 for a root."""
    contacts: np.ndarray
    """Number of pixel edges shared with other basins."""
    saddle_depths: np.ndarray
    """Depth of the deepest saddle inside the node, as a fraction of the lower peak."""
    attachments: np.ndarray
    """Highest saddle on the node's boundary, as a fraction of its peak."""


def build_merge_tree(basins: Basins, *, max_saddle_depth: float) -> MergeTree:
    """Merge basins in pairs, highest saddle first, up to a depth of `max_saddle_depth`."""
    size = 2 * len(basins.peaks)
    tree = MergeTree(
        np.zeros(size, np.int64), np.zeros(size, np.int64), np.zeros(size), np.zeros(size)
    )
    peaks = np.resize(basins.peaks, size).astype(float)
    count = _merge_basins(peaks, basins.pairs, basins.saddles, float(max_saddle_depth), *tree)
    tree = MergeTree(*(column[:count] for column in tree))
    propagate_sums(tree.parents, tree.contacts.reshape(-1, 1))
    return tree


@kernel
def _merge_basins(
    peaks: np.ndarray,
    pairs: np.ndarray,
    saddles: np.ndarray,
    max_saddle_depth: float,
    parents: np.ndarray,
    contacts: np.ndarray,
    saddle_depths: np.ndarray,
    attachments: np.ndarray,
) -> int:
    count = len(peaks) // 2
    # Union-find without path compression. `link_nodes` has the union that created each link.
    leaders, nodes = np.arange(count), np.arange(count)
    sizes, link_nodes = np.ones(count, np.int64), np.full(count, len(peaks))
    for i in range(len(pairs)):
        big, small = _find_leader(leaders, pairs[i, 0]), _find_leader(leaders, pairs[i, 1])
        if big == small:
            continue
        if sizes[big] < sizes[small]:
            big, small = small, big
        a, b = nodes[big], nodes[small]
        for node in (a, b):
            attachments[node] = max(attachments[node], saddles[i] / peaks[node])
        saddle_depth = 1 - saddles[i] / min(peaks[a], peaks[b])
        if saddle_depth <= max_saddle_depth:
            parents[a] = parents[b] = nodes[big] = link_nodes[small] = count
            leaders[small], sizes[big] = big, sizes[big] + sizes[small]
            peaks[count] = max(peaks[a], peaks[b])
            saddle_depths[count] = max(saddle_depths[a], saddle_depths[b], saddle_depth)
            count += 1
    _count_contacts(pairs, leaders, link_nodes, contacts)
    return count


@kernel
def _find_leader(leaders: np.ndarray, basin: int) -> int:
    while leaders[basin] != basin:
        basin = leaders[basin]
    return basin


@kernel
def _count_contacts(
    pairs: np.ndarray, leaders: np.ndarray, link_nodes: np.ndarray, contacts: np.ndarray
) -> None:
    """Add each contact to both basins, and subtract it from their lowest common ancestor."""
    for i in range(len(pairs)):
        a, b = pairs[i, 0], pairs[i, 1]
        contacts[a] += 1
        contacts[b] += 1
        while True:
            if link_nodes[b] < link_nodes[a]:
                a, b = b, a
            if leaders[a] == b:
                contacts[link_nodes[a]] -= 2
            if leaders[a] in (a, b):
                break
            a = leaders[a]


@kernel
def propagate_sums(parents: np.ndarray, sums: np.ndarray) -> None:
    """Add each node's row of `sums` to its parent's."""
    for node in range(1, len(parents)):
        if parents[node]:
            for k in range(sums.shape[1]):
                sums[parents[node], k] += sums[node, k]


@kernel
def find_best_cut(parents: np.ndarray, gains: np.ndarray) -> np.ndarray:
    """Label from 1 the disjoint nodes with the maximum total gain, and their descendants."""
    child_gains = np.zeros(len(parents))
    for node in range(1, len(parents)):
        child_gains[parents[node]] += max(gains[node], child_gains[node])
    labels, count = np.zeros(len(parents), np.int32), 0
    for node in range(len(parents) - 1, 0, -1):
        labels[node] = labels[parents[node]]
        if labels[node] == 0 and gains[node] > child_gains[node]:
            count += 1
            labels[node] = count
    return labels


class NodeSums(NamedTuple):
    """Sums over each node's pixels. They are accumulated as integers, so unions are exact."""

    area: np.ndarray
    y: np.ndarray
    x: np.ndarray
    yy: np.ndarray
    xx: np.ndarray
    xy: np.ndarray
    signal: np.ndarray
    squares: np.ndarray
    rim: np.ndarray
    """Number of pixel edges adjacent to the background."""
    step: np.ndarray
    """Sum of the signal differences across those edges."""
    outside: np.ndarray
    """Sum of the signal two pixels outside those edges."""


def compute_node_sums(smooth: np.ndarray, basins: Basins, tree: MergeTree) -> NodeSums:
    """Compute `NodeSums`. Labelled pixels must be at least two pixels from the border."""
    sums = np.zeros((len(tree.parents), len(NodeSums._fields)), np.int64)
    labels, width = basins.labels.ravel(), smooth.shape[1]
    _accumulate_runs(smooth.ravel(), labels, basins.inside, width, sums)
    propagate_sums(tree.parents, sums)
    return NodeSums(*np.array(sums.T, float, order="C"))


@kernel
def _accumulate_runs(
    smooth: np.ndarray,
    labels: np.ndarray,
    inside: np.ndarray,
    width: int,
    sums: np.ndarray,
) -> None:
    """Accumulate per horizontal run. Unsigned indices avoid numba's wraparound check."""
    i = np.int64(0)
    while i < len(inside):
        start = pixel = np.int64(inside[i])
        label = labels[start]
        total = squares = rim = step = outside = np.int64(0)
        while labels[np.uint64(pixel)] == label:
            value = np.int64(smooth[np.uint64(pixel)])
            total += value
            squares += value * value
            for offset in (-width, width):
                is_background = labels[np.uint64(pixel + offset)] == 0
                rim += is_background
                step += is_background * (value - smooth[np.uint64(pixel + offset)])
                outside += is_background * np.int64(smooth[np.uint64(pixel + 2 * offset)])
            pixel += 1
        for end, offset in ((start, -1), (pixel - 1, 1)):
            is_background = labels[end + offset] == 0
            rim += is_background
            step += is_background * (np.int64(smooth[end]) - smooth[end + offset])
            outside += is_background * np.int64(smooth[end + 2 * offset])
        n = pixel - start
        y, left = divmod(start, width)
        x = n * left + n * (n - 1) // 2
        xx = n * left * (left + n - 1) + n * (n - 1) * (2 * n - 1) // 6
        run = (n, n * y, x, n * y * y, xx, x * y, total, squares, rim, step, outside)
        for k in range(len(run)):
            sums[label, k] += run[k]
        i += n
