"""Decode PNG, JPEG and BMP files."""

import functools
import io
import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import BmpImagePlugin, ExifTags, Image, ImageFile, JpegImagePlugin, PngImagePlugin

from cellflow.errors import ImageError
from cellflow.readers import pixel_size
from cellflow.readers.codecs import decode_jpeg
from cellflow.readers.planes import Block, WholePlane, apply_orientation, split_alpha
from cellflow.readers.scene import Scene
from cellflow.readers.validation import check_block, make_corrupt_error, wrap_decode_errors

# libpng logs a warning per file about metadata that is not used here.
logging.getLogger("imagecodecs").addHandler(logging.NullHandler())

_CLASSES_BY_MAGIC: dict[bytes, type[ImageFile.ImageFile]] = {
    b"\x89P": PngImagePlugin.PngImageFile,
    b"\xff\xd8": JpegImagePlugin.JpegImageFile,
    b"BM": BmpImagePlugin.BmpImageFile,
}
_PNG_BIT_DEPTH_OFFSET, _PNG_COLOUR_TYPE_OFFSET = 24, 25
_pillow_limit_lock = threading.RLock()


@contextmanager
def _disable_pillow_limit() -> Iterator[None]:
    """Suspend Pillow's global limit of 179 megapixels. `check_block` applies instead."""
    with _pillow_limit_lock:
        limit, Image.MAX_IMAGE_PIXELS = Image.MAX_IMAGE_PIXELS, None
        try:
            yield
        finally:
            Image.MAX_IMAGE_PIXELS = limit


def read_raster_scene(path: Path, file: BinaryIO) -> Scene:
    """Read the header of the open `file`. The pixels are decoded on first use."""
    file_bytes = file.seek(0, io.SEEK_END)
    file.seek(0)
    if not (prefix := file.read(32)):
        raise make_corrupt_error("the file is empty")
    if prefix[:2] not in _CLASSES_BY_MAGIC:
        raise ImageError(
            f"the file is named {path.suffix} but is no TIFF, PNG, JPEG or BMP (it starts with "
            f"{prefix[:12]!r}); copy it again, or convert it to one of these"
        )
    header = _open_header(file, prefix)
    is_png = header.format == "PNG"
    is_grey = prefix[_PNG_COLOUR_TYPE_OFFSET] in (0, 4) if is_png else header.mode in ("1", "L")
    shape = header.height, header.width, 1 if is_grey else 3
    dtype = np.dtype(np.uint16 if is_png and prefix[_PNG_BIT_DEPTH_OFFSET] == 16 else np.uint8)
    check_block(shape[0] * shape[1], shape[2] * dtype.itemsize, file_bytes)
    if is_png and (frame_count := getattr(header, "n_frames", 1)) > 1:
        raise ImageError(
            f"the PNG is an animation of {frame_count} frames; save it as a TIFF stack"
        )
    decode = functools.partial(_decode_file, path, str(header.format), shape)
    plane = apply_orientation(WholePlane(shape, dtype, decode), _get_orientation_tag(header))
    x_dpi, y_dpi = header.info.get("dpi", (0, 0)) if is_png else (0, 0)
    return Scene([[[plane]]], spacing=pixel_size.from_density(x_dpi, y_dpi, pixel_size.INCH_UM))


def read_jpeg_orientation(path: Path) -> tuple[object, int, int]:
    """Return the EXIF Orientation value, and the stored height and width. (1, 0, 0) if no JPEG."""
    with wrap_decode_errors("the header"), path.open("rb") as file:
        if (prefix := file.read(2)) != b"\xff\xd8":
            return 1, 0, 0
        header = _open_header(file, prefix)
        return _get_orientation_tag(header), header.height, header.width


def _open_header(file: BinaryIO, prefix: bytes) -> ImageFile.ImageFile:
    file.seek(0)
    with _disable_pillow_limit():
        return _CLASSES_BY_MAGIC[prefix[:2]](file)


def _get_orientation_tag(header: ImageFile.ImageFile) -> object:
    return header.getexif().get(ExifTags.Base.Orientation) if "exif" in header.info else 1


def _decode_file(path: Path, format_name: str, shape: tuple[int, int, int]) -> Block:
    data, is_grey = path.read_bytes(), shape[2] == 1
    with wrap_decode_errors(f"the {format_name}"):
        pixels = None
        if format_name == "PNG":
            pixels = _decode_png(data)
        elif format_name == "JPEG":
            pixels = decode_jpeg(data, grey=is_grey)
        if pixels is None:
            with _disable_pillow_limit():
                image = _open_header(io.BytesIO(data), data)
                mode = "L" if is_grey else "RGBA" if image.has_transparency_data else "RGB"
                pixels = np.asarray(image if image.mode == mode else image.convert(mode))
        pixels = pixels.reshape(*shape[:2], -1)
    if pixels.shape[2] == shape[2]:
        return Block(pixels)
    # Some writers leave an unused alpha channel at zero.
    return split_alpha(pixels) if pixels[..., -1].any() else Block(pixels[..., :-1])


def _decode_png(data: bytes) -> np.ndarray:
    """Use libpng, because Pillow reduces 16-bit colour to 8 bits and skips the checksums."""
    from imagecodecs import png_decode

    if data.rfind(b"IEND") < 0:
        raise make_corrupt_error("the PNG is truncated")
    return png_decode(data)
