"""Reads windows of an open image, calibrated and at the working resolution."""

from collections.abc import Mapping

import numpy as np

from cellflow.arrays.appearance import standardize_pixels
from cellflow.arrays.box import Box
from cellflow.arrays.correction import Correction
from cellflow.arrays.grid import Grid
from cellflow.stages import Appearance, Patch, Source

MAX_READ_PIXELS = 2**25


class ResampledImage:
    """A `source` on a resampling `grid`. Caches the last patch, which all stages of a tile share.

    `companions` maps the names of the segmenter's companion files to an image of the same size,
    or to the file's bytes. With `has_model_scale`, the grid matches a model's training images, and
    sizes are measured in its pixels.
    """

    def __init__(
        self,
        source: Source,
        grid: Grid,
        companions: Mapping[str, ResampledImage | bytes] | None = None,
    ) -> None:
        self.source, self.grid, self.companions = source, grid, companions or {}
        self.correction, self.has_model_scale = Correction(), False
        self._decoded: np.ndarray | None = None
        self._cached_patch: tuple[Box, Patch] | None = None

    @property
    def source_box(self) -> Box:
        """The whole image, in full-resolution pixels."""
        return Box(0, 0, self.grid.height, self.grid.width)

    def configure(self, correction: Correction, scale: float) -> None:
        """Set the correction and the grid's scale for all later reads."""
        if correction != self.correction or scale != self.grid.scale:
            self.correction, self._cached_patch = correction, None
            self.grid = Grid(self.grid.height, self.grid.width, self.grid.mpp, scale)
            for companion in self.companions.values():
                if isinstance(companion, ResampledImage):
                    companion.grid = self.grid

    def read_source(self, box: Box, level: int = 0) -> np.ndarray:
        """Read stored pixels. A source without windowed reads is decoded once and cached."""
        if self.source.info.tiled:
            return self.source.read(box.top, box.left, *box.shape, level)
        if self._decoded is None:
            self._decoded = self.source.read(0, 0, self.grid.height, self.grid.width)
        return self._decoded[box.to_slices()]

    def read_raw(self, source_box: Box) -> np.ndarray:
        """Read full-resolution pixels in the standard layout, without correction."""
        return standardize_pixels(self.read_source(source_box), keep_nan=True)

    def read_pixels(self, box: Box) -> np.ndarray:
        """Read corrected working pixels."""
        return self._read_corrected(box)[0]

    def _read_corrected(
        self, box: Box, raw: np.ndarray | None = None
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """Return working pixels and their invalid mask. Large reads use bands, to bound memory."""
        padded = source_box = self.grid.get_source_box(box)
        if raw is None:
            band_height = max(1, int(MAX_READ_PIXELS / (box.shape[1] * self.grid.scale**2)))
            if band_height < box.shape[0]:
                tops = range(box.top, box.bottom, band_height)
                bands = (box._replace(top=t, bottom=min(t + band_height, box.bottom)) for t in tops)
                return np.concatenate([self.read_pixels(band) for band in bands]), None
            if self.correction.needs_neighbours(np.dtype(self.source.info.dtype)):
                padded = source_box.pad(2).intersection(self.source_box)
            raw = self.read_raw(padded)
        pixels, invalid = self.correction.correct_pixels(raw, padded[:2], self.source_box.shape)
        if padded != source_box:
            window = Box(*source_box.relative_to(padded)).to_slices()
            pixels = np.ascontiguousarray(pixels[window])
            invalid = None if invalid is None else invalid[window]
        if invalid is not None and self.grid.scale != 1:
            invalid = self._sample_nearest(invalid, box)
        return self.grid.resample(pixels, box), invalid

    def read_nearest(self, box: Box) -> np.ndarray:
        """Read working pixels by nearest-neighbour sampling, which preserves label values."""
        return self._sample_nearest(self.read_source(self.grid.get_source_box(box)), box)

    def _sample_nearest(self, pixels: np.ndarray, box: Box) -> np.ndarray:
        source = self.grid.get_source_box(box)
        rows, columns = (
            np.minimum((np.arange(box[i], box[i + 2]) + 0.5) * self.grid.scale, source[i + 2] - 1)
            for i in (0, 1)
        )
        return pixels[rows.astype(int) - source.top][:, columns.astype(int) - source.left]

    def make_patch(self, box: Box, appearance: Appearance, raw: np.ndarray | None = None) -> Patch:
        """Return the patch of `box`, without caching it.

        `raw` avoids the read if `read_raw` has already returned the source pixels of `box`.
        """
        pixels, invalid = self._read_corrected(box, raw)
        companions = {
            name: companion if isinstance(companion, bytes) else companion.read_nearest(box)
            for name, companion in self.companions.items()
        }
        mpp, scale = self.grid.working_mpp, self.grid.scale
        return Patch(pixels, appearance, mpp, box[:2], scale, companions, invalid=invalid)

    def get_patch(self, box: Box, appearance: Appearance, raw: np.ndarray | None = None) -> Patch:
        """Return the patch of `box` and cache it. See `make_patch`."""
        if self._cached_patch is None or self._cached_patch[0] != box:
            self._cached_patch = None  # release the old pixels before reading
            self._cached_patch = box, self.make_patch(box, appearance, raw)
        return self._cached_patch[1]

    def get_enclosing_patch(self, box: Box, appearance: Appearance) -> Patch:
        """Return the cached patch if it contains `box`, and otherwise the patch of `box`."""
        if self._cached_patch is not None and box.intersection(self._cached_patch[0]) == box:
            return self._cached_patch[1]
        return self.get_patch(box, appearance)
