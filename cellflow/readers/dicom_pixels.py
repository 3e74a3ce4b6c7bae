"""Decode the bytes of a DICOM frame."""

from dataclasses import dataclass
from typing import Any, Self

import imagecodecs
import numpy as np

from cellflow.errors import ImageError
from cellflow.readers import codecs
from cellflow.readers.codecs import convert_ycbcr_to_rgb, is_j2k_subsampled
from cellflow.readers.validation import make_corrupt_error

_CODECS = {
    f"1.2.840.10008.1.2{suffix}": codec
    for codec, suffixes in {
        "raw": ("", ".1", ".1.98"),
        "jpeg8": (".4.50", ".4.51", ".4.57", ".4.70"),
        "jpegls": (".4.80", ".4.81"),
        "jpeg2k": (".4.90", ".4.91", ".4.201", ".4.202", ".4.203"),
        "jpegxl": (".4.110", ".4.111", ".4.112"),
    }.items()
    for suffix in suffixes
}
_PHOTOMETRICS = ("MONOCHROME2", "RGB", "YBR_FULL", "YBR_FULL_422", "YBR_ICT", "YBR_RCT")
_J2K_CODING_STYLE, _J2K_TRANSFORM_OFFSET = b"\xff\x52", 8


@dataclass(frozen=True)
class FrameFormat:
    """The encoding of a frame, whose `shape` is (y, x, sample)."""

    shape: tuple[int, int, int]
    dtype: np.dtype
    codec: str
    photometric: str
    is_planar: bool

    @classmethod
    def from_header(cls, header: Any) -> Self:
        syntax, photometric = header.file_meta.TransferSyntaxUID, header.PhotometricInterpretation
        if syntax not in _CODECS or photometric not in _PHOTOMETRICS or header.BitsAllocated % 8:
            raise ImageError(
                f"DICOM pixels in {syntax.name}, {header.BitsAllocated}-bit {photometric}, are not "
                "supported; export them uncompressed, as JPEG or as JPEG 2000"
            )
        shape = header.Rows, header.Columns, header.SamplesPerPixel
        if not all(shape):
            raise make_corrupt_error("the frames are empty")
        dtype = np.dtype(f"{'ui'[header.PixelRepresentation]}{header.BitsAllocated // 8}")
        return cls(
            shape, dtype, _CODECS[syntax], photometric, bool(header.get("PlanarConfiguration"))
        )

    @property
    def raw_bytes(self) -> int:
        return self.shape[0] * self.shape[1] * self.shape[2] * self.dtype.itemsize

    def decode(self, data: bytes) -> np.ndarray:
        is_ycbcr = self.photometric.startswith("YBR")
        if self.codec == "jpeg8":
            return self._decode_jpeg(data).reshape(self.shape)
        if self.codec == "raw":
            pixels: np.ndarray = np.frombuffer(data[: self.raw_bytes], self.dtype)
            pixels = pixels.reshape(self.shape[2], -1).T if self.is_planar else pixels
        else:
            pixels = getattr(imagecodecs, f"{self.codec}_decode")(data)
            is_ycbcr &= self.codec == "jpegls" or (
                self.codec == "jpeg2k" and _j2k_decodes_to_ycbcr(data)
            )
        pixels = pixels.reshape(self.shape)
        return convert_ycbcr_to_rgb(pixels) if is_ycbcr else pixels

    def _decode_jpeg(self, data: bytes) -> np.ndarray:
        if not data.startswith(codecs.JPEG_START):
            raise ValueError("it lacks the JPEG start marker")
        if self.photometric == "RGB":
            data = b"".join((codecs.JPEG_START, codecs.ADOBE_RGB_MARKER, memoryview(data)[2:]))
        pixels = codecs.decode_jpeg(data, grey=self.shape[2] == 1) if self.dtype == "u1" else None
        return imagecodecs.jpeg8_decode(data) if pixels is None else pixels


def _j2k_decodes_to_ycbcr(data: bytes) -> bool:
    """Converters copy Aperio's YCbCr tiles, which declare no colour transform."""
    has_transform = data[data.index(_J2K_CODING_STYLE) + _J2K_TRANSFORM_OFFSET]
    return not has_transform and not is_j2k_subsampled(data)
