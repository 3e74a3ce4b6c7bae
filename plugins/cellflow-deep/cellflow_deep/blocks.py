"""The base class of the Cellpose and StarDist adapters, which makes them tiling-invariant."""

import functools
import importlib
import itertools
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any, ClassVar

import numpy as np
from pydantic import Field

from cellflow.stages import NUCLEUS, CellflowError, Cells, Patch, Segmenter, Survey
from cellflow_deep.block_boundaries import BlockGrid, View, drop_duplicates
from cellflow_deep.pinning import PinnedStage

# The context around a view. The second is used if the first truncates a cell.
_MARGINS_PX = 64, 256


def import_optional(name: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise CellflowError(f"{error.name} is missing; install cellflow-deep[{extra}]") from None


class BlockSegmenter(PinnedStage, Segmenter):
    """Runs a network on fixed blocks of the image, because its output depends on the window."""

    removed: ClassVar[Mapping[str, Any]] = {"seams": True}

    planes: tuple[str, ...] = Field((), max_length=16)
    """The channels or stains to feed the network. By default, chosen by its input channels."""
    region: str = Field(NUCLEUS, pattern="^[a-z_]+$")
    """What the model outlines, such as nucleus or cell."""
    block_px: int = Field(1024, ge=64, le=2048, multiple_of=64)
    """The side of the blocks, in working pixels. Tiles of a multiple of it waste no work."""

    @abstractmethod
    def get_input_channel_count(self) -> int:
        """Return the number of planes that the network takes."""

    @abstractmethod
    def predict_labels(self, image: np.ndarray) -> np.ndarray:
        """Return the label image, with 0 as background, of a normalised (y, x, plane) `image`."""

    def regions(self) -> tuple[str, ...]:
        return (self.region,)

    def survey(self, samples: Sequence[Patch]) -> Survey:
        """Compute one intensity range per image; a per-tile range would amplify noise."""
        planes = zip(*map(self._select_planes, samples), strict=True)
        values = [np.concatenate([plane.ravel() for plane in each]) for each in planes]
        low, high = np.transpose([np.percentile(each, [1, 99.8]) for each in values])
        # With very few cells, the upper percentile is noise, so the maximum bounds it from below.
        ranges = np.maximum(high, (low + [each.max() for each in values]) / 2) - low
        return {"low": low.tolist(), "range": np.where(ranges > 0, ranges, 1).tolist()}

    def halo_px(self, mpp: float | None, survey: Survey) -> int:
        return self.block_px + _MARGINS_PX[-1]

    def segment(self, patch: Patch, survey: Survey) -> Cells:
        side, core = self.block_px, np.array(patch.core or (0, 0, *patch.shape))
        first = (core[:2] - (core[:2] + patch.origin) % side).tolist()
        spans = ([(at, at + side) for at in range(first[a], core[a + 2], side)] for a in (0, 1))
        boundaries = (range(first[a] % side or side, patch.shape[a], side) for a in (0, 1))
        grid = BlockGrid(tuple(boundaries))
        views = (view for block in itertools.product(*spans) for view in grid.iter_views(block))
        owned = {view: self._segment_view(patch, survey, grid, view) for view in sorted(set(views))}
        batches = [Cells.none(self.regions())]
        for view, cells in owned.items():
            overriding = (owned[other] for other in grid.iter_views(view) if other != view)
            batches.append(functools.reduce(drop_duplicates, overriding, cells))
        return Cells.join(batches)

    def _segment_view(self, patch: Patch, survey: Survey, grid: BlockGrid, view: View) -> Cells:
        """Segment `view` with a margin, and return the cells whose anchors it owns."""
        for margin in _MARGINS_PX:
            start = np.maximum(np.array(view)[:, 0] - margin, 0)
            end = np.minimum(np.array(view)[:, 1] + margin, patch.shape)
            window = tuple(map(slice, start, end, strict=True))
            image = np.dstack([plane[window] for plane in self._select_planes(patch)])
            image = ((image - survey["low"]) / survey["range"]).astype(np.float32)
            if np.ptp(image, axis=(0, 1)).max() == 0:
                return Cells.none(self.regions())
            labels = self.predict_labels(image).reshape(image.shape[:2])
            cells = Cells.from_labels(**{self.region: labels}).shifted(*start.tolist())
            cells = cells.take(np.flatnonzero(grid.owns_anchors(view, cells.anchors)))
            edges = np.r_[start, end]
            if not ((cells.bounds() == edges) & (edges != (0, 0, *patch.shape))).any():
                break
        return cells

    def _select_planes(self, patch: Patch) -> list[np.ndarray]:
        """Return the input planes. A one-channel network needs bright objects, so a density."""
        appearance = patch.appearance
        if self.planes or (appearance.rgb and self.get_input_channel_count() == 3):
            return [patch.channel(name) for name in self.planes or appearance.channels]
        stain = "haematoxylin" if appearance.rgb else "density"
        return [patch.channel(stain if appearance.brightfield else "nuclear")]
