"""The plane abstraction from which every built-in reader assembles its images."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

type Window = tuple[int, int, int, int]
"""Top, left, height and width."""

OPAQUE = 255
MAX_TILE_PIXELS = 4096 * 4096
"""An image with larger tiles is not reported as `tiled`, because a window would cost too much."""
_SAMPLE_SIDE = 1024
_SAMPLE_TILE_COUNT, _SAMPLE_TILE_SIDE = 16, 512


class Block(NamedTuple):
    """Pixels of shape (y, x, channel). `opacity` is uint8 (y, x), or None if all are opaque."""

    pixels: np.ndarray
    opacity: np.ndarray | None = None


class Plane(ABC):
    """One stored two-dimensional plane with one or more channels.

    `block_height` is the number of rows that must be decoded at once.
    """

    height: int
    width: int
    channel_count: int
    dtype: np.dtype
    block_height: int = 1
    tiled: bool = False

    @abstractmethod
    def read(self, top: int, left: int, height: int, width: int) -> Block:
        """Read a non-empty window that lies within the plane."""

    def get_sample_windows(self) -> list[Window]:
        """Return a few fixed windows that are cheap to read and representative of the plane."""
        height, width = min(self.height, _SAMPLE_SIDE), min(self.width, _SAMPLE_SIDE)
        return [((self.height - height) // 2, (self.width - width) // 2, height, width)]


class WholePlane(Plane):
    """A plane that can only be decoded in full. It is decoded on first use and then cached."""

    def __init__(
        self, shape: tuple[int, int, int], dtype: np.dtype, decode: Callable[[], Block]
    ) -> None:
        self.height, self.width, self.channel_count = shape
        self.dtype, self._decode = dtype, decode
        self._block: Block | None = None

    def read(self, top: int, left: int, height: int, width: int) -> Block:
        if self._block is None:
            self._block = self._decode()
        pixels, opacity = self._block
        window = np.s_[top : top + height, left : left + width]
        return Block(pixels[window].copy(), None if opacity is None else opacity[window])

    def get_sample_windows(self) -> list[Window]:
        return [(0, 0, self.height, self.width)]


class MosaicPlane(Plane):
    """Tiles at arbitrary positions. `boxes` has the top, left, bottom and right of each."""

    def __init__(self, height: int, width: int, boxes: np.ndarray) -> None:
        self.height, self.width, self.boxes = height, width, boxes
        rows, columns = (boxes[:, 2:] - boxes[:, :2]).max(axis=0).tolist()
        self.block_height, self.tiled = max(rows, 1), rows * columns <= MAX_TILE_PIXELS

    def find_tiles(
        self, top: int, left: int, height: int, width: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices of the tiles in a window, and their boxes in window coordinates."""
        boxes = self.boxes
        indices = np.flatnonzero((boxes[:, 0] < top + height) & (boxes[:, 2] > top))
        indices = indices[(boxes[indices, 1] < left + width) & (boxes[indices, 3] > left)]
        return indices, np.clip(boxes[indices] - (top, left, top, left), 0, (height, width) * 2)

    def get_sample_windows(self) -> list[Window]:
        _, boxes = self.find_tiles(0, 0, self.height, self.width)
        count = min(len(boxes), _SAMPLE_TILE_COUNT)
        boxes = boxes[np.linspace(0, len(boxes) - 1, count).astype(int)]
        sides = np.minimum(boxes[:, 2:] - boxes[:, :2], _SAMPLE_TILE_SIDE)
        corners = (boxes[:, :2] + boxes[:, 2:] - sides) // 2
        return [tuple(window) for window in np.hstack([corners, sides]).tolist()]


def compute_coverage(boxes: np.ndarray, height: int, width: int) -> np.ndarray | None:
    """Return the opacity of a window that `boxes` cover, or None if they cover all of it."""
    # The test runs on the grid of box edges, which is much smaller than the window.
    rows, columns = np.union1d(boxes[:, ::2], (0, height)), np.union1d(boxes[:, 1::2], (0, width))
    spans = np.hstack([rows.searchsorted(boxes[:, ::2]), columns.searchsorted(boxes[:, 1::2])])
    opacity = np.zeros((len(rows) - 1, len(columns) - 1), np.uint8)
    for top, bottom, left, right in spans.tolist():
        opacity[top:bottom, left:right] = OPAQUE
    if opacity.all():
        return None
    return opacity.repeat(np.diff(columns), axis=1).repeat(np.diff(rows), axis=0)


class Orientation(NamedTuple):
    """The flips, then the transposition, that turn stored pixels upright."""

    flip_rows: bool
    flip_columns: bool
    transpose: bool

    @classmethod
    def from_tag(cls, value: object) -> Orientation | None:
        """Parse an EXIF or TIFF Orientation value. Return None for 1 and for invalid values."""
        if not isinstance(value, int) or not 2 <= value <= 8:
            return None
        return cls(value in (3, 4, 6, 7), value in (2, 3, 7, 8), value > 4)


class _OrientedPlane(Plane):
    def __init__(self, stored: Plane, orientation: Orientation) -> None:
        self._stored, self._orientation = stored, orientation
        shape = stored.height, stored.width
        self.height, self.width = shape[::-1] if orientation.transpose else shape
        self.channel_count, self.dtype = stored.channel_count, stored.dtype
        self.block_height = self.height if orientation.transpose else stored.block_height

    def read(self, top: int, left: int, height: int, width: int) -> Block:
        if self._orientation.transpose:
            top, left, height, width = left, top, width, height
        if self._orientation.flip_rows:
            top = self._stored.height - top - height
        if self._orientation.flip_columns:
            left = self._stored.width - left - width
        pixels, opacity = self._stored.read(top, left, height, width)
        return Block(
            self._orient_array(pixels), opacity if opacity is None else self._orient_array(opacity)
        )

    def _orient_array(self, array: np.ndarray) -> np.ndarray:
        flip_rows, flip_columns, transpose = self._orientation
        array = array[:: -1 if flip_rows else 1, :: -1 if flip_columns else 1]
        return np.ascontiguousarray(array.swapaxes(0, 1) if transpose else array)


def apply_orientation(plane: Plane, tag_value: object) -> Plane:
    """Return `plane` as viewers display it, given its EXIF or TIFF Orientation value."""
    orientation = Orientation.from_tag(tag_value)
    return _OrientedPlane(plane, orientation) if orientation else plane


def split_alpha(pixels: np.ndarray, *, premultiplied: bool = False) -> Block:
    """Convert the last channel to opacity."""
    colours, alpha = pixels[..., :-1], pixels[..., -1]
    max_value = 1.0 if pixels.dtype.kind == "f" else np.iinfo(pixels.dtype).max
    if alpha.min() >= max_value:
        return Block(np.ascontiguousarray(colours))
    fraction = np.clip(alpha / np.float32(max_value), 0, 1)
    if premultiplied:
        colours = np.minimum(colours / np.maximum(fraction, 1e-6)[..., None], max_value)
    return Block(colours.astype(pixels.dtype), np.rint(fraction * OPAQUE).astype(np.uint8))


def sample_pixels(plane: Plane, max_side: int = 128) -> np.ndarray:
    """Return opaque pixels from the plane's sample windows, with shape (pixel, channel)."""
    samples = [np.empty((0, plane.channel_count), plane.dtype)]
    for window in plane.get_sample_windows():
        pixels, opacity = plane.read(*window)
        strides = np.s_[:: 1 + window[2] // max_side, :: 1 + window[3] // max_side]
        pixels = pixels[strides]
        if opacity is not None:
            pixels = pixels[opacity[strides] > OPAQUE // 2]
        samples.append(pixels.reshape(-1, plane.channel_count))
    return np.concatenate(samples)
