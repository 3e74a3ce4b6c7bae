"""Convert the samples of a TIFF page to intensities or RGB, by its photometric tag."""

import numpy as np
from tifffile import COMPRESSION, EXTRASAMPLE, PHOTOMETRIC, PLANARCONFIG, TiffPage

from cellflow.errors import ImageError
from cellflow.readers.codecs import convert_ycbcr_to_rgb
from cellflow.readers.planes import Block, split_alpha

_SUPPORTED = (
    PHOTOMETRIC.MINISWHITE,
    PHOTOMETRIC.MINISBLACK,
    PHOTOMETRIC.RGB,
    PHOTOMETRIC.PALETTE,
    PHOTOMETRIC.YCBCR,
)
_ALPHA_SAMPLES = ((EXTRASAMPLE.ASSOCALPHA,), (EXTRASAMPLE.UNASSALPHA,))
JPEG_COMPRESSIONS = (
    COMPRESSION.JPEG,
    COMPRESSION.OJPEG,
    COMPRESSION.ALT_JPEG,
    COMPRESSION.JPEG_LOSSY,
)
_J2K_COMPRESSIONS = (
    COMPRESSION.JPEG2000,
    COMPRESSION.APERIO_JP2000_YCBC,
    COMPRESSION.APERIO_JP2000_RGB,
)


class SampleConverter:
    """`channel_count` and `dtype` describe the result of `convert_samples`."""

    def __init__(self, page: TiffPage) -> None:
        if page.photometric not in _SUPPORTED:
            name = getattr(page.photometric, "name", page.photometric)
            raise ImageError(f"the TIFF's colour space is {name}; save it as RGB or grey")
        self._page = page
        self._alpha = _has_alpha(page)
        self._palette = _read_palette(page)
        self.channel_count = page.samplesperpixel - self._alpha if self._palette is None else 3
        is_8_bit = self._palette is not None or page.dtype == bool
        self.dtype = np.dtype(np.uint8 if is_8_bit else page.dtype)

    def convert_samples(self, samples: np.ndarray) -> Block:
        page, opacity = self._page, None
        if self._alpha:
            samples, opacity = split_alpha(
                samples, premultiplied=page.extrasamples == _ALPHA_SAMPLES[0]
            )
        if self._palette is not None:
            return Block(self._palette.take(samples[..., 0], axis=0), opacity)
        if page.photometric == PHOTOMETRIC.YCBCR and not _decodes_to_rgb(page):
            return Block(convert_ycbcr_to_rgb(samples), opacity)
        bits = page.bitspersample
        if isinstance(bits, int) and bits < 8:
            samples, bits = samples.astype(np.uint8) * np.uint8(255 // (2**bits - 1)), 8
        # tifffile reports an absent PhotometricInterpretation tag (262) as MINISWHITE.
        is_inverted = page.photometric == PHOTOMETRIC.MINISWHITE and 262 in page.tags
        if is_inverted and samples.dtype.kind == "u":
            samples = 2**bits - 1 - samples
        return Block(samples, opacity)


def _decodes_to_rgb(page: TiffPage) -> bool:
    return (
        page.compression in JPEG_COMPRESSIONS + _J2K_COMPRESSIONS
        and page.planarconfig == PLANARCONFIG.CONTIG
    )


def _has_alpha(page: TiffPage) -> bool:
    # By default tifffile writes any four-channel array as RGBA.
    is_rgba8 = page.dtype == np.uint8 and page.planarconfig == PLANARCONFIG.CONTIG
    is_intended = is_rgba8 or not (page.parent.is_shaped or page.parent.is_ome)
    return page.extrasamples in _ALPHA_SAMPLES and is_intended


def _read_palette(page: TiffPage) -> np.ndarray | None:
    """Return the RGB palette, or None if it is only a display look-up table for intensities."""
    if page.photometric != PHOTOMETRIC.PALETTE or page.colormap is None:
        return None
    if page.parent.is_ome or page.bitspersample > 8:
        return None
    table = page.colormap.T
    table = (table >> 8 if table.max() > 255 else table).astype(np.int16)
    steps = np.abs(np.diff(table, axis=0)).sum(axis=1)
    is_ramp = np.mean((steps > 0) & (steps <= 16)) > 0.75
    is_grey = (table == np.arange(len(table))[:, None]).all()
    return None if is_grey or (is_ramp and page.parent.is_imagej) else table.astype(np.uint8)
