"""Scan the elements of a DICOM file without decoding them, and without requiring pydicom."""

import struct
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

UNDEFINED_LENGTH = 0xFFFFFFFF
_SEQUENCE_END = 0xFFFEE0DD
_IMPLICIT_SYNTAX = "1.2.840.10008.1.2"
_ITEM_END, _TRANSFER_SYNTAX = 0xFFFEE00D, 0x00020010
_PREAMBLE_BYTES = 128
_LONG_VRS = frozenset(b"OB OD OF OL OV OW SQ SV UC UN UR UT UV".split())
_HEADER = struct.Struct("<HH2sH")
_MAX_VALUE_BYTES = 1024


class Element(NamedTuple):
    """`start` and `length` refer to the value field."""

    tag: int
    start: int
    length: int


def is_dicom(file: BinaryIO) -> bool:
    """Check the magic number, and leave the file position at the first element."""
    return file.read(_PREAMBLE_BYTES + 4)[_PREAMBLE_BYTES:] == b"DICM"


def iter_elements(file: BinaryIO) -> Iterator[Element]:
    """Yield the top-level elements from the current position. The caller may seek meanwhile."""
    position, depth, is_explicit = file.tell(), 0, True
    while True:
        file.seek(position)
        header = file.read(12)
        if len(header) < _HEADER.size:
            return
        group, number, vr, length = _HEADER.unpack_from(header)
        tag, position = group << 16 | number, position + _HEADER.size
        # A sequence with the VR UN holds implicit-VR elements, even in an explicit-VR file.
        if group == 0xFFFE or not ((is_explicit or group == 2) and vr.isalpha()):
            length = int.from_bytes(header[4:8], "little")
        elif vr in _LONG_VRS:
            length, position = int.from_bytes(header[8:], "little"), position + 4
        if not tag:
            return  # zero fill, as in a preallocated file that is still being written
        if tag == _TRANSFER_SYNTAX:
            is_explicit = read_text(file, Element(tag, position, length)) != _IMPLICIT_SYNTAX
        if not depth:
            yield Element(tag, position, length)
        if length == UNDEFINED_LENGTH:
            depth += 1
        elif tag in (_ITEM_END, _SEQUENCE_END):
            depth = max(depth - 1, 0)
        else:
            position += length


def read_value(file: BinaryIO, element: Element) -> bytes:
    """Read at most 1,024 bytes of the value."""
    file.seek(element.start)
    return file.read(min(element.length, _MAX_VALUE_BYTES))


def read_text(file: BinaryIO, element: Element) -> str:
    return read_value(file, element).decode("latin-1").strip("\0 ")
