"""Size limits for images, and the translation of library failures into cellflow's errors."""

import errno
import importlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from cellflow.errors import CellflowError, ImageError

MAX_SIDE_PX = 2_000_000
MAX_PIXELS = 200_000_000_000
MAX_CHANNELS = 1024
MAX_PLANES = 1_000_000
MAX_BLOCK_BYTES = 4 << 30
# Deflate compresses by at most 1,032:1, which is 8,256 one-bit pixels per byte.
_MAX_PIXELS_PER_BYTE = 10_000
_MAX_UNCHECKED_PIXELS = 1 << 26
MAX_PIXELS_PER_STORED_PIXEL = 10_000

EXTRAS = {
    "dicom": ("DICOM", "pydicom"),
    "czi": ("CZI", "czifile"),
    "nd2": ("ND2", "nd2"),
    "openslide": ("MRXS, SCN, BIF and Trestle TIFF", "openslide-python openslide-bin"),
    "fastslide": ("a BIF with LEFT or DOWN tile joints", "fastslide"),
    "isyntax": ("iSyntax", "pyisyntax"),
    "lif": ("LIF", "liffile"),
    "mcd": ("MCD", "readimc"),
    "slideio": ("VSI and ZVI", "slideio"),
    "s3": ("from S3", "s3fs universal-pathlib"),
}
"""The formats and the distributions of each optional extra."""


def import_extra(module: str, extra: str) -> Any:
    """Import an optional dependency.

    A missing one raises `CellflowError` and not `ImageError`, so the next run retries the image.
    """
    try:
        return importlib.import_module(module)
    except ImportError as error:
        formats, distributions = EXTRAS[extra]
        raise CellflowError(
            f"reading {formats} needs the extra '{extra}'; "
            f"install it with: pip install {distributions}"
        ) from error


def make_corrupt_error(cause: str) -> ImageError:
    return ImageError(f"{cause}; copy or export the file again")


@contextmanager
def wrap_decode_errors(subject: str) -> Iterator[None]:
    """Convert a library's exceptions to `ImageError`. I/O and import errors propagate."""
    try:
        yield
    except CellflowError, ImportError:
        raise
    except MemoryError as error:  # the file or the host may be the cause, so the next run retries
        raise CellflowError(
            f"out of memory while decoding {subject}; a length in the file may be corrupt, so "
            "copy or export it again, or raise the memory limit"
        ) from error
    except Exception as error:
        # EINVAL results from a seek to an invalid offset that was read from the file.
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            raise
        cause = f"{subject} is corrupt or unsupported ({str(error) or repr(error)})"
        raise make_corrupt_error(cause) from error


def check_image(height: int, width: int, channel_count: int, dtype: np.dtype) -> None:
    if min(height, width, channel_count) < 1:
        raise make_corrupt_error(
            f"the image is empty ({width} x {height} pixels, {channel_count} channels)"
        )
    is_too_large = max(height, width) > MAX_SIDE_PX or height * width > MAX_PIXELS
    if is_too_large or channel_count > MAX_CHANNELS:
        raise ImageError(
            f"the file declares {width:,} x {height:,} pixels in {channel_count:,} channels, over "
            f"the limit of {MAX_SIDE_PX:,} per side, {MAX_PIXELS:,} in total and {MAX_CHANNELS:,} "
            "channels; if it is not corrupt, split it"
        )
    if dtype.kind not in "uif":
        raise ImageError(f"pixel type {dtype} is not supported; export integers or floats")


def check_plane_count(plane_count: int) -> None:
    if plane_count > MAX_PLANES:
        raise ImageError(
            f"the file declares {plane_count:,} planes, over the limit of {MAX_PLANES:,}; "
            "if it is not corrupt, split it"
        )


def check_coverage(pixel_count: int, stored_pixel_count: int) -> None:
    """Refuse a sparse image whose declared size is implausible for the pixels that it stores."""
    if pixel_count > max(_MAX_UNCHECKED_PIXELS, MAX_PIXELS_PER_STORED_PIXEL * stored_pixel_count):
        raise make_corrupt_error(
            f"the file declares {pixel_count:,} pixels but stores only {stored_pixel_count:,}"
        )


def check_file_size(pixel_count: int, file_bytes: int) -> None:
    """Refuse an image whose declared size is implausible for the size of its file."""
    if pixel_count > max(_MAX_UNCHECKED_PIXELS, _MAX_PIXELS_PER_BYTE * file_bytes):
        raise make_corrupt_error(
            f"the file declares {pixel_count:,} pixels but has only {file_bytes:,} bytes"
        )


def check_block(pixel_count: int, bytes_per_pixel: int, file_bytes: int | None = None) -> None:
    """Refuse a frame, strip, tile or chunk that is too large to decode at once."""
    if file_bytes is not None:
        check_file_size(pixel_count, file_bytes)
    if pixel_count * bytes_per_pixel > MAX_BLOCK_BYTES:
        raise ImageError(
            f"the file stores {pixel_count:,} pixels in one block, over the limit of "
            f"{MAX_BLOCK_BYTES >> 30} GiB decoded; convert it to a tiled TIFF or OME-Zarr"
        )
