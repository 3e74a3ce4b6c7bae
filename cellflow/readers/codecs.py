"""JPEG and JPEG 2000 helpers that the TIFF, DICOM and raster readers share."""

import contextlib
import re

import numpy as np
import simplejpeg

from cellflow.readers.validation import check_file_size

JPEG_START, JPEG_END = b"\xff\xd8", b"\xff\xd9"
ADOBE_RGB_MARKER = b"\xff\xee\x00\x0eAdobe\x00\x64\x00\x00\x00\x00\x00"
"""An APP14 segment with transform 0, which declares that the components are R, G and B."""
_JFIF_SEGMENT = re.compile(rb"(\xff\xe0..)JFIF\0", re.S)
_DATA_LOSS_MESSAGE = re.compile(r"Premature end|Corrupt JPEG data(?!.*before marker 0x(?!d[0-79]))")
_J2K_CHROMA_SAMPLING = slice(46, 48)


def decode_jpeg(data: bytes, *, grey: bool) -> np.ndarray | None:
    """Decode strictly to (y, x, channel). By default libjpeg only warns about lost data.

    Return None for an unusual but intact stream, which needs a more lenient decoder.
    """
    try:
        with contextlib.suppress(KeyError):  # a subsampling that simplejpeg has no name for
            height, width, *_ = simplejpeg.decode_jpeg_header(data)
            check_file_size(height * width, len(data))
        return simplejpeg.decode_jpeg(data, "GRAY" if grey else "RGB", strict=True)
    except ValueError as error:
        if "Premature end" in str(error):
            raise ValueError("the JPEG data is truncated") from error
        if _DATA_LOSS_MESSAGE.search(str(error)):
            raise
        return None


def disable_jfif_marker(data: bytes) -> bytes:
    """Rename the JFIF segment, whose presence makes libjpeg convert from YCbCr."""
    return _JFIF_SEGMENT.sub(b"\\1NONE\0", data, count=1)


def looks_like_ycbcr(components: np.ndarray) -> bool:
    """Return whether 8-bit (pixel, 3) components are luma and chroma rather than RGB.

    Chroma lies near 128 and varies less than luma. Green and blue follow red.
    """
    first, others = components[:, :1].astype(float), components[:, 1:].astype(float)
    is_centred = np.abs(others - 128).mean() < np.abs(others - first).mean()
    return bool(is_centred and others.std(axis=0).mean() < 0.75 * first.std() + 2)


def convert_ycbcr_to_rgb(samples: np.ndarray) -> np.ndarray:
    import cv2

    return cv2.cvtColor(samples.take([0, 2, 1], axis=2), cv2.COLOR_YCrCb2RGB)


def is_j2k_subsampled(data: bytes) -> bool:
    """OpenJPEG converts Aperio's YCbCr codestreams to RGB only if their chroma is subsampled."""
    return data[_J2K_CHROMA_SAMPLING] != b"\1\1"
