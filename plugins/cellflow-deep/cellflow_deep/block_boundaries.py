"""Assign each cell to exactly one view, although overlapping views may outline it differently.

If blocks only abutted, both or neither could own a cell on their common edge. Each edge and each
corner therefore has a view of its own. A view owns the cells anchored in its zone. Zones of equal
rank (block, edge, corner) are disjoint and zones of different ranks overlap; a cell that two views
own goes to the one of higher rank.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from cellflow.stages import Cells

# Indexed by rank. The zones overlap by 8 pixels, by which two views may disagree on an anchor.
_BOUNDARY_HALF_WIDTHS_PX = 0, 12, 28
_BOUNDARY_INSETS_PX = 4, 20, 0
type Span = tuple[int, int]
"""Along one axis, a block's start and end, or a boundary's coordinate twice."""
type View = tuple[Span, ...]


@dataclass(frozen=True)
class BlockGrid:
    """For each axis, the patch coordinates at which blocks meet."""

    boundaries: tuple[range, ...]

    def iter_views(self, block: View) -> Iterator[View]:
        """Yield `block` itself, and the views of higher rank at its edges and corners."""
        spans = (
            dict.fromkeys([span, *((end, end) for end in span if end in boundaries)])
            for span, boundaries in zip(block, self.boundaries, strict=True)
        )
        return itertools.product(*spans)

    def owns_anchors(self, view: View, anchors: np.ndarray) -> np.ndarray:
        rank, inside = sum(start == end for start, end in view), np.ones(len(anchors), bool)
        for (start, end), boundaries, coordinates in zip(
            view, self.boundaries, anchors.T, strict=True
        ):
            inset = -_BOUNDARY_HALF_WIDTHS_PX[rank] if start == end else _BOUNDARY_INSETS_PX[rank]
            inside &= coordinates >= start + inset * (start in boundaries)
            inside &= coordinates < end - inset * (end in boundaries)
        return inside


def drop_duplicates(cells: Cells, others: Cells) -> Cells:
    """Remove the `cells` that share over half of the smaller mask with one of `others`."""
    (masks,), (other_masks,) = cells.masks.values(), others.masks.values()
    own, theirs = cells.bounds()[:, None], others.bounds()
    starts, ends = np.maximum(own, theirs)[..., :2], np.minimum(own, theirs)[..., 2:]
    keep = np.ones(len(cells), bool)
    for cell, other in np.argwhere((starts < ends).all(axis=2)):
        overlap = np.array([starts[cell, other], ends[cell, other]])
        first, second = masks[cell][1], other_masks[other][1]
        both = (
            first[_to_slices(overlap - own[cell, 0, :2])]
            & second[_to_slices(overlap - theirs[other, :2])]
        )
        keep[cell] &= 2 * both.sum() <= min(first.sum(), second.sum())
    return cells.take(np.flatnonzero(keep))


def _to_slices(corners: np.ndarray) -> tuple[slice, ...]:
    return tuple(map(slice, *corners, strict=True))
