"""Detection and correction of encoding and acquisition artefacts.

A `Correction` is estimated once per image. It is a local operation, so a tile's corrected pixels
do not depend on the tiling.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np

from cellflow.arrays.appearance import RGB, detect_modality, is_eosin_colour, subsample_pixels
from cellflow.arrays.illumination import Surface, evaluate_surface, subtract_trend

_MIN_VALID_SIDE_PX = 96
_JPEG_BLACK = 6  # the largest 8-bit value of black padding after lossy compression
_SATURATED_VALUES = {1, 255, *(v for s in (2, 4, 6, 8) for v in (255 << s, (256 << s) - 1))}
_MIN_HOT_EXCESS, _MIN_HOT_SIGMAS = 50, 20
_NEIGHBOUR_OFFSETS = np.delete(np.argwhere(np.ones((3, 3))) - 1, 4, axis=0)


@dataclass(frozen=True)
class Padding:
    """A constant `colour`, matched within `tolerance`, that marks pixels with no data.

    With `is_blended`, interpolation has mixed it into the adjacent pixels, so they count too.
    """

    colour: Sequence[float]
    tolerance: float = 0
    is_blended: bool = False

    def find_pixels(self, pixels: np.ndarray) -> np.ndarray:
        """Return the (y, x) mask of the pixels that have this colour."""
        mask = np.ones(pixels.shape[:2], bool)
        for plane, value in zip(np.moveaxis(pixels, 2, 0), self.colour, strict=True):
            mask &= (plane >= value - self.tolerance) & (plane <= value + self.tolerance)
        return cv2.dilate(mask.view(np.uint8), None).view(bool) if self.is_blended else mask


@dataclass(frozen=True)
class Correction:
    """The conversion of an image's stored pixels to calibrated ones.

    Attributes
    ----------
    fill : sequence of float
        Each channel's background, which replaces padding and NaN. Empty means 0.
    padding : Padding or None
    hot_thresholds : sequence of float
        Per channel, the excess over its neighbours from which a pixel is hot; 0 for no filter.
    surfaces : sequence of Surface or None
        Per channel, the uneven illumination. It is divided out if `brightfield`, and otherwise
        subtracted.
    gains : sequence of float
        Per channel, the factor for bit depth and white balance. Empty means no conversion.
    dtype : str
        The data type after `gains`.
    """

    fill: Sequence[float] = ()
    padding: Padding | None = None
    hot_thresholds: Sequence[float] = ()
    surfaces: Sequence[Surface | None] = ()
    brightfield: bool = False
    gains: Sequence[float] = ()
    dtype: str = "uint8"

    def needs_neighbours(self, dtype: np.dtype) -> bool:
        """Return whether `correct_pixels` needs a margin of two pixels around a window."""
        return bool(self.padding or self.hot_thresholds or dtype.kind == "f")

    def correct_pixels(
        self,
        pixels: np.ndarray,
        origin: tuple[int, int] = (0, 0),
        image_shape: tuple[int, int] | None = None,
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """Correct a window of an image, without modifying `pixels`.

        Returns
        -------
        pixels : ndarray of shape (y, x, channel)
            Each invalid pixel is replaced by the median of its neighbourhood.
        invalid : bool ndarray of the same shape, or None if all pixels are valid
        """
        invalid = find_invalid_pixels(pixels, self.padding)
        if invalid is not None or self.hot_thresholds or self.surfaces:
            invalid = np.zeros(pixels.shape, bool) if invalid is None else invalid
            corrected = np.empty_like(pixels)
            for c in range(pixels.shape[2]):
                plane = pixels[..., c].copy()
                if self.surfaces and (surface := self.surfaces[c]):
                    light = evaluate_surface(surface, plane.shape, origin, image_shape)
                    plane = self._flatten_plane(plane, light, surface[0])
                corrected[..., c] = self._replace_invalid(plane, invalid[..., c], c)
            pixels, invalid = corrected, invalid if invalid.any() else None
        return scale_pixels(pixels, self.gains, self.dtype) if self.gains else pixels, invalid

    def _flatten_plane(self, plane: np.ndarray, light: np.ndarray, centre: float) -> np.ndarray:
        """Give the whole plane the illumination of the image's centre."""
        if self.brightfield:
            return _cast_values(plane * (np.float32(centre) / np.maximum(light, 1e-6)), plane.dtype)
        return _cast_values(plane - light + np.float32(centre), plane.dtype)

    def _replace_invalid(self, plane: np.ndarray, invalid: np.ndarray, index: int) -> np.ndarray:
        """Replace invalid and hot pixels in place, and add the hot ones to `invalid`."""
        threshold = self.hot_thresholds[index] if self.hot_thresholds else 0
        if not (threshold or invalid.any()):
            return plane
        background = self.fill[index] if self.fill else 0
        plane[invalid] = background
        median = cv2.medianBlur(plane, 3)
        if threshold:
            invalid[_find_hot_pixels(plane, median, background, threshold)] = True
        np.copyto(plane, median, where=invalid)
        return plane


def scale_pixels(pixels: np.ndarray, gains: Sequence[float], dtype: str = "uint8") -> np.ndarray:
    """Multiply each channel by its gain, and round and clip the result to `dtype`."""
    factors = np.array(gains, np.float32)
    if pixels.dtype == np.dtype(dtype) == np.uint8 and pixels.shape[2] == len(factors) <= 4:
        return cv2.transform(pixels, np.diag(factors)).reshape(pixels.shape)
    rows = pixels.reshape(len(pixels), -1) * np.tile(factors, pixels.shape[1])
    return _cast_values(rows, dtype).reshape(pixels.shape)


def _cast_values(values: np.ndarray, dtype: np.typing.DTypeLike) -> np.ndarray:
    if np.dtype(dtype).kind == "u":
        values = np.rint(values, out=values).clip(0, np.iinfo(dtype).max, out=values)  # type: ignore[type-var]
    return values.astype(dtype, copy=False)


def find_invalid_pixels(pixels: np.ndarray, padding: Padding | None = None) -> np.ndarray | None:
    """Return the (y, x, channel) mask of padding and of values that are not finite, or None."""
    invalid = ~np.isfinite(pixels) if pixels.dtype.kind == "f" else None
    if padding:
        is_padding = padding.find_pixels(pixels)[..., None].repeat(pixels.shape[2], axis=2)
        invalid = is_padding if invalid is None else invalid | is_padding
    return invalid if invalid is not None and invalid.any() else None


def impute_pixels(pixels: np.ndarray, invalid: np.ndarray | None) -> np.ndarray:
    """Replace `invalid` values with evenly sampled valid ones, which preserves the quantiles."""
    if invalid is None:
        return pixels
    pixels = pixels.copy()
    for plane, mask in zip(np.moveaxis(pixels, 2, 0), np.moveaxis(invalid, 2, 0), strict=True):
        values = plane[~mask]
        indices = np.linspace(0, len(values) - 1, mask.sum()).astype(int)
        plane[mask] = values[indices] if len(values) else 0
    return pixels


def detect_padding(pixels: np.ndarray, channels: tuple[str, ...]) -> Padding | None:
    """Detect a constant frame, or black areas that rotation or stitching left without data.

    A constant colour is not padding if it is the image's real background, as it is in clipped or
    background-subtracted images.
    """
    if min(pixels.shape[:2]) <= _MIN_VALID_SIDE_PX:
        return None
    sample = subsample_pixels(pixels)
    edges = pixels[0], pixels[-1], pixels[:, 0], pixels[:, -1]
    colours = {tuple(edge[0].tolist()) for edge in edges if (edge[1:] == edge[:-1]).all()}
    # Three channels must all be near black, so the first one is a quick test.
    tolerance = _JPEG_BLACK if channels == RGB and pixels.dtype == np.uint8 else 0
    candidates = [Padding(colour) for colour in sorted(colours) if max(colour) > tolerance]
    if np.count_nonzero(np.abs(sample[..., 0]) <= tolerance) > 0.003 * sample[..., 0].size:
        candidates.append(Padding((0,) * len(channels), tolerance))
    return next(filter(None, (_verify_padding(p, pixels, channels) for p in candidates)), None)


def _verify_padding(
    padding: Padding, pixels: np.ndarray, channels: tuple[str, ...]
) -> Padding | None:
    """Return the padding if the rest of the image has a background of its own."""
    sample = subsample_pixels(pixels)
    mask = padding.find_pixels(sample)
    valid = (~mask).view(np.uint8)
    left, top, width, height = cv2.boundingRect(valid)
    if not mask.any() or valid.mean() * pixels.shape[0] * pixels.shape[1] < _MIN_VALID_SIDE_PX**2:
        return None
    window = np.s_[top : top + height, left : left + width]
    is_frame = mask[window].mean() < 0.002 and width * height < 0.99 * mask.size
    is_black = not any(padding.colour)
    if not is_frame or padding.tolerance:
        padding = replace(padding, is_blended=not is_frame or bool(sample[mask].any()))
    if is_black and channels == RGB and mask.mean() > 0.1 and _is_bright_field(sample, mask):
        return padding
    if not (is_frame or (is_black and _has_solid_gaps(mask))):
        return None
    inner = impute_pixels(sample[window], find_invalid_pixels(sample[window], padding))
    return padding if _has_own_background(inner, channels, padding, is_frame) else None


def _has_own_background(
    inner: np.ndarray, channels: tuple[str, ...], padding: Padding, is_frame: bool
) -> bool:
    modality, is_black = detect_modality(inner, channels), not any(padding.colour)
    if is_black and not is_frame and modality == "fluorescence":
        # A background that is clipped at 0 also has solid zero areas.
        bottom, low = np.quantile(inner.max(axis=2), [0.01, 0.25])
        return bool(bottom > max(0.5 * low, 0.02 * inner.max() if inner.itemsize == 1 else 0))
    if is_black:  # otherwise the non-zero area is one masked object
        return modality is not None or (is_frame and inner.min() < inner.max())
    if modality != "brightfield":
        return modality == "fluorescence"
    bright = np.quantile(inner.reshape(-1, len(channels)), 0.95, axis=0).tolist()
    if channels == RGB and is_eosin_colour(bright):
        return False
    # A frame of any other bright colour is the slide's background around a block of tissue.
    is_saturated = min(padding.colour) in _SATURATED_VALUES
    return is_saturated or max(padding.colour) < 0.8 * max(bright)


def _is_bright_field(sample: np.ndarray, mask: np.ndarray) -> bool:
    """Return whether the RGB pixels outside `mask` are wide areas of bright, coloured tissue."""
    interior = cv2.erode((~mask).view(np.uint8), np.ones((21, 21), np.uint8))
    low, median, high = np.quantile(sample[~mask], [0.01, 0.5, 0.99], axis=0)
    is_bright = median.min() > 0.4 * high.max() and np.ptp(low) > 0.05 * high.max()
    return bool(is_bright and np.count_nonzero(interior) > 0.3 * np.count_nonzero(~mask))


def _has_solid_gaps(mask: np.ndarray) -> bool:
    """Return whether `mask` is a few large gaps in one field, at its border or rectangular."""
    _, _, stats, _ = cv2.connectedComponentsWithStats(mask.view(np.uint8), None, 4)
    left, top, width, height, areas = stats[1:].T
    touches = (left == 0) | (top == 0) | (left + width == mask.shape[1])
    touches |= top + height == mask.shape[0]
    is_long = (width > 0.2 * mask.shape[1]) | (height > 0.2 * mask.shape[0])
    is_rectangle = (areas > 0.97 * width * height) & (areas > 0.003 * mask.size)
    if areas[(touches & is_long) | is_rectangle].sum() < 0.9 * areas.sum():
        return False
    _, _, stats, _ = cv2.connectedComponentsWithStats((~mask).view(np.uint8), None, 8)
    field_areas = stats[1:, cv2.CC_STAT_AREA]
    return bool(field_areas.max() > max(0.95 * field_areas.sum(), 0.25 * mask.size))


def estimate_hot_threshold(planes: Sequence[np.ndarray], background: float, unit: float) -> float:
    """Return the threshold for hot pixels in samples of one channel, or 0 if they have none.

    `unit` is the value of one grey level.
    """
    planes = [np.ascontiguousarray(plane) for plane in planes]
    medians = [cv2.medianBlur(plane, 3) for plane in planes]
    smooth = np.concatenate([subsample_pixels(median, 64).ravel() for median in medians])
    values = np.concatenate([subsample_pixels(plane, 64).ravel() for plane in planes])
    noise = 1.48 * float(np.median(np.abs(values - smooth.astype(np.float32))))
    signal = float(np.sort(smooth)[int(0.998 * len(smooth))]) - background
    threshold = max(signal, _MIN_HOT_SIGMAS * noise, _MIN_HOT_EXCESS * unit)
    pairs = zip(planes, medians, strict=True)
    has_hot = any(len(_find_hot_pixels(*pair, background, threshold)[0]) for pair in pairs)
    return threshold if has_hot else 0


def _find_hot_pixels(
    plane: np.ndarray, median: np.ndarray, background: float, threshold: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows and columns of peaks that are too narrow to have passed through a lens."""
    points = np.argwhere(cv2.subtract(plane, median) > threshold)
    neighbours = (points[:, None] + _NEIGHBOUR_OFFSETS).clip(0, np.array(plane.shape) - 1)
    values = plane[neighbours[..., 0], neighbours[..., 1]] - np.float32(background)
    is_self = (neighbours == points[:, None]).all(axis=2)
    limits = 0.3 * (plane[tuple(points.T)] - np.float32(background))
    # One bright neighbour is allowed, since hot pixels can be adjacent.
    rows, columns = points[((values > limits[:, None]) & ~is_self).sum(axis=1) <= 1].T
    return rows, columns


def is_blank(samples: Sequence[np.ndarray]) -> bool:
    """Return whether fluorescence samples contain only noise and diffuse background.

    Both have a nearly Gaussian histogram at every scale, whereas nuclei add a bright tail or a
    dark floor.
    """
    if min(min(sample.shape[:2]) for sample in samples) < _MIN_VALID_SIDE_PX:
        return False
    return all(_is_gaussian(sample[..., c]) for sample in samples for c in range(sample.shape[2]))


def _is_gaussian(plane: np.ndarray) -> bool:
    values = np.sort(subsample_pixels(plane, 64), axis=None)
    low, median, high = (float(values[int(f * len(values))]) for f in (0.002, 0.5, 0.998))
    if high - median > 3 * (median - low):  # a quick exit for most images
        return False
    smooth = cv2.GaussianBlur(plane.astype(np.float32), (0, 0), 1.5)
    residuals = subtract_trend(smooth[2:-2:2, 2:-2:2, None])[..., 0]
    p1, p16, p50, p99 = np.quantile(subsample_pixels(residuals), [0.01, 0.16, 0.5, 0.99]).tolist()
    sigma = p50 - p16
    is_symmetric = p99 - p50 < 1.5 * (p50 - p1) and p50 - p1 > 1.8 * sigma
    return is_symmetric and residuals.max() - p50 < 6.5 * sigma and sigma < 0.2 * abs(median)
