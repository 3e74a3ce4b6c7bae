"""Trace label images into polygons along pixel edges, with the origin at the image's corner."""

import numpy as np
import pyarrow as pa

from cellflow.stages import kernel

# Pixel states. The last two mark the connected component that is being traced.
_UNVISITED, _CURRENT, _TOP_TRACED = 1, 2, 3


def trace_labels(
    labels: np.ndarray, ids: np.ndarray, bounds: np.ndarray, *, origin: tuple[int, int] = (0, 0)
) -> pa.Array:
    """Trace the outline of each label.

    Pixels that touch only at a corner become separate polygons, and no ring touches itself, so
    every outline is a valid multipolygon.

    Parameters
    ----------
    labels : ndarray of shape (y, x)
        The label image.
    ids : ndarray of shape (n,)
        The labels to trace.
    bounds : ndarray of shape (n, 4)
        The top, left, bottom and right that contain each label.
    origin : tuple of int
        The row and column of the first pixel of `labels`.

    Returns
    -------
    pyarrow.Array
        For each label a list of polygons, each an outer ring followed by its holes. A ring is a
        closed list of (x, y).
    """
    bounds = np.ascontiguousarray(bounds - np.tile(origin, 2), np.int64)
    labels, ids = np.require(labels, np.uint32, ["C", "W"]), np.array(ids, np.uint32)
    corners, *offsets = _trace_polygons(labels, ids, bounds)
    xy = corners.reshape(-1, 2) + np.array(origin[::-1], np.int32)
    nested = pa.FixedSizeListArray.from_arrays(xy.ravel(), 2)
    for starts in offsets:
        nested = pa.ListArray.from_arrays(starts.astype(np.int32), nested)
    return nested


@kernel
def _trace_polygons(
    labels: np.ndarray, ids: np.ndarray, bounds: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Return the flat vertex coordinates, and the offsets of each ring, polygon and cell."""
    corners, rings, polygons, cells = [np.int32(0)], [0], [0], [0]
    corners.pop()
    for cell in range(len(ids)):
        top, left, bottom, right = bounds[cell]
        stride = right - left + 2
        state = _make_padded_mask(labels[top:bottom, left:right], ids[cell])
        component = np.empty(len(state), np.int32)
        for seed in range(len(state)):
            if state[seed] != _UNVISITED:
                continue
            # The seed is the component's first pixel, so the outer ring comes before the holes.
            size = _flood_fill(state, stride, seed, component)
            for pixel in component[:size]:
                if state[pixel] == _CURRENT and state[pixel - stride] < _CURRENT:
                    _trace_ring(state, stride, pixel, top - 1, left - 1, corners)
                    rings.append(len(corners) // 2)
            for pixel in component[:size]:
                state[pixel] = 0
            polygons.append(len(rings) - 1)
        cells.append(len(polygons) - 1)
    return np.array(corners), np.array(rings), np.array(polygons), np.array(cells)


@kernel
def _make_padded_mask(labels: np.ndarray, label: int) -> np.ndarray:
    height, width = labels.shape
    state = np.zeros((height + 2) * (width + 2), np.uint8)
    for y in range(height):
        for x in range(width):
            state[(y + 1) * (width + 2) + x + 1] = labels[y, x] == label
    return state


@kernel
def _flood_fill(state: np.ndarray, stride: int, seed: int, component: np.ndarray) -> int:
    """Store the 4-connected component of `seed` in `component`, and return its size."""
    component[0], state[seed] = seed, _CURRENT
    size, visited_count = 1, 0
    while visited_count < size:
        pixel = component[visited_count]
        visited_count += 1
        for neighbour in (pixel + 1, pixel - 1, pixel + stride, pixel - stride):
            if state[neighbour] == _UNVISITED:
                component[size], state[neighbour] = neighbour, _CURRENT
                size += 1
    return size


@kernel
def _trace_ring(
    state: np.ndarray, stride: int, start: int, top: int, left: int, corners: list[np.int32]
) -> None:
    """Follow the boundary from the top edge of `start`, with the component on the right.

    Where the component touches itself diagonally the trace crosses over, which separates a hole
    from the outer ring.
    """
    steps, edge_ends = (1, stride, -1, -stride), (1, stride + 1, stride, 0)
    first, pixel, heading = len(corners), np.int64(start), 0
    while True:
        if heading == 0:
            state[pixel] = _TOP_TRACED
        ahead, corner, previous_heading = (
            pixel + steps[heading],
            pixel + edge_ends[heading],
            heading,
        )
        if state[ahead + steps[(heading + 3) % 4]] >= _CURRENT:
            heading = (heading + 3) % 4
            pixel = ahead + steps[heading]
        elif state[ahead] >= _CURRENT:
            pixel = ahead
        else:
            heading = (heading + 1) % 4
        if heading != previous_heading:
            corners.append(np.int32(left + corner % stride))
            corners.append(np.int32(top + corner // stride))
        if pixel == start and heading == 0:
            break
    corners.append(corners[first])
    corners.append(corners[first + 1])
