"""One DICOM file: its metadata, and the position of each frame on the slide and in the file."""

import functools
import itertools
import re
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from cellflow.readers import dicom_elements as dicom
from cellflow.readers import pixel_size
from cellflow.readers.dicom_pixels import FrameFormat
from cellflow.readers.validation import check_block, check_image, import_extra, make_corrupt_error

_PER_FRAME, _EXTENDED_OFFSETS, _PIXEL_DATA = 0x52009230, 0x7FE00001, 0x7FE00010
_ITEM_HEADER_BYTES, _SEQUENCE_DELIMITER = 8, b"\xfe\xff\xdd\xe0"
# A regex over the raw bytes avoids building a pydicom dataset for each of 100,000 frames.
_COLUMN = re.compile(rb"\x48\0\x1e\x02(?:SL\x04\0|\x04\0\0\0)(.{4})", re.S)
_ROW = re.compile(rb"\x48\0\x1f\x02(?:SL\x04\0|\x04\0\0\0)(.{4})", re.S)
_OPTICAL_PATH = re.compile(rb"\x48\0\x06\x01(?:SH(.)\0|(.)\0\0\0)(?=(.{0,64}))", re.S)
_CODESTREAM_STARTS = (b"\xff\xd8", b"\xff\x4f", b"\xff\x0a")


class Instance:
    """`paths` maps optical path identifiers to names. `origin_um` is in slide coordinates."""

    def __init__(self, path: Path) -> None:
        with path.open("rb") as file:
            if not dicom.is_dicom(file):
                raise make_corrupt_error(
                    "the file is not DICOM, and has no suffix of another format"
                )
            pydicom = import_extra("pydicom", "dicom")
            self._find_pixel_data(file)
            file.seek(0)
            header = pydicom.filereader.read_partial(file, lambda tag, *_: tag >= _PER_FRAME)
            self.file_bytes = file.seek(0, 2)
        self.path, self.header, self.format = path, header, FrameFormat.from_header(header)
        self.height = int(header.get("TotalPixelMatrixRows") or header.Rows)
        self.width = int(header.get("TotalPixelMatrixColumns") or header.Columns)
        self.frame_count = int(header.get("NumberOfFrames") or 1)
        self.spacing, self.origin_um = _read_spacing(header), _read_origin_um(header)
        self.paths = {
            str(item.get("OpticalPathIdentifier") or index): _get_path_name(item)
            for index, item in enumerate(header.get("OpticalPathSequence") or [{}])
        }
        rows, columns, samples = self.format.shape
        check_image(self.height, self.width, samples * len(self.paths), self.format.dtype)
        check_block(rows * columns, samples * self.format.dtype.itemsize, self.file_bytes)
        self._check_length()

    def _find_pixel_data(self, file: BinaryIO) -> None:
        """Reaching the Pixel Data element also proves that no earlier length exceeds the file."""
        spans = {}
        for element, next_element in itertools.pairwise(dicom.iter_elements(file)):
            if element.tag in (_PER_FRAME, _EXTENDED_OFFSETS):
                file.seek(element.start)
                spans[element.tag] = file.read(next_element.start - element.start)[: element.length]
            if next_element.tag == _PIXEL_DATA:
                self._pixel_data, self._per_frame = next_element, spans.get(_PER_FRAME, b"")
                self._extended_offsets = spans.get(_EXTENDED_OFFSETS, b"")
                return
        raise make_corrupt_error("the file is truncated or corrupt: it has no pixels")

    @property
    def is_encapsulated(self) -> bool:
        return self._pixel_data.length == dicom.UNDEFINED_LENGTH

    def decode_frame(self, data: bytes) -> np.ndarray:
        """Decode the bytes between two consecutive `frame_offsets`."""
        from pydicom.encaps import generate_fragments

        return self.format.decode(
            b"".join(generate_fragments(data)) if self.is_encapsulated else data
        )

    def _check_length(self) -> None:
        min_bytes = self.frame_count * (
            _ITEM_HEADER_BYTES if self.is_encapsulated else self.format.raw_bytes
        )
        if self.frame_count < 1 or min_bytes > min(
            self._pixel_data.length, self.file_bytes - self._pixel_data.start
        ):
            raise make_corrupt_error(
                f"the file is truncated: it lacks some of its {self.frame_count:,} frames"
            )

    @functools.cached_property
    def is_sparse(self) -> bool:
        full = self.header.get("DimensionOrganizationType") == "TILED_FULL"
        return not full and _ROW.search(self._per_frame) is not None

    @property
    def grid(self) -> tuple[int, int, int, int]:
        """The counts of optical paths, focal planes, tile rows and tile columns, in frame order."""
        rows, columns, _ = self.format.shape
        depth = int(self.header.get("TotalPixelMatrixFocalPlanes") or 1)
        return len(self.paths), depth, -(-self.height // rows), -(-self.width // columns)

    def locate_frames(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the optical path of each frame, and its top and left."""
        if not self.is_sparse:
            first = int(self.header.get("ConcatenationFrameOffsetNumber") or 0)
            count = min(self.frame_count, int(np.prod(self.grid)) - first)
            path, _, *tile = np.unravel_index(first + np.arange(count), self.grid)
            return np.array(list(self.paths))[path], np.stack(tile, 1) * self.format.shape[:2]
        rows, columns = (b"".join(tag.findall(self._per_frame)) for tag in (_ROW, _COLUMN))
        paths = [
            name[: ord(explicit or implicit)].decode("latin-1").strip("\0 ")
            for explicit, implicit, name in _OPTICAL_PATH.findall(self._per_frame)
        ] or [self._get_shared_path()] * self.frame_count
        if not len(rows) == len(columns) == 4 * len(paths) == 4 * self.frame_count:
            raise make_corrupt_error("the file lacks the position of some frames")
        corners = np.frombuffer(rows + columns, "<i4").reshape(2, -1).T
        return np.array(paths), corners.astype(np.int64) - 1

    def _get_shared_path(self) -> str:
        shared = _get_first_item(self.header, "SharedFunctionalGroups", "OpticalPathIdentification")
        return str(shared.get("OpticalPathIdentifier") or next(iter(self.paths)))

    @functools.cached_property
    def frame_offsets(self) -> np.ndarray:
        """The file offset of each frame, and the end of the last one."""
        from pydicom.encaps import parse_basic_offsets

        if not self.is_encapsulated:
            return self._pixel_data.start + self.format.raw_bytes * np.arange(self.frame_count + 1)
        with self.path.open("rb") as file:
            file.seek(self._pixel_data.start + 4)
            if int.from_bytes(file.read(4), "little") > self.file_bytes:
                raise make_corrupt_error("the file's frame offset table is corrupt")
            file.seek(self._pixel_data.start)
            table = parse_basic_offsets(file)
            first = file.tell()
            offsets = (
                np.frombuffer(self._extended_offsets, "<u8")
                if self._extended_offsets
                else np.array(table)
            )
            starts = first + offsets.astype(np.int64)
            # 32-bit offsets wrap around in a file of over 4 GB.
            if len(starts) == self.frame_count and (np.diff(starts, prepend=first - 1) > 0).all():
                return np.append(starts, _scan_fragments(file, int(starts[-1]))[-1])
            *fragments, end = _scan_fragments(file, first)
            if len(fragments) > self.frame_count:
                fragments = [start for start in fragments if _starts_codestream(file, start)]
        if len(fragments) != self.frame_count:
            raise make_corrupt_error(
                f"the file has {len(fragments):,} of its {self.frame_count:,} frames"
            )
        return np.array([*fragments, end])


def _scan_fragments(file: BinaryIO, start: int) -> list[int]:
    """Return the offset of each fragment from `start` on, and the end of the last one."""
    from pydicom.encaps import parse_fragments

    file.seek(start)
    if starts := parse_fragments(file)[1]:
        file.seek(starts[-1] + 4)
        end = starts[-1] + _ITEM_HEADER_BYTES + int.from_bytes(file.read(4), "little")
        file.seek(end)
        if file.read(4) == _SEQUENCE_DELIMITER:
            return [*starts, end]
    raise make_corrupt_error("the file's pixel data is truncated or corrupt")


def _starts_codestream(file: BinaryIO, start: int) -> bool:
    file.seek(start + _ITEM_HEADER_BYTES)
    return file.read(2) in _CODESTREAM_STARTS


def _get_first_item(dataset: Any, *sequences: str) -> Any:
    """Return the first item of nested sequences, or an empty mapping."""
    for name in sequences:
        dataset = (dataset.get(f"{name}Sequence") or [{}])[0]
    return dataset


def _read_spacing(header: Any) -> pixel_size.Spacing:
    measures = _get_first_item(header, "SharedFunctionalGroups", "PixelMeasures")
    y, x = measures.get("PixelSpacing") or header.get("PixelSpacing") or (0, 0)
    return pixel_size.from_size(float(x), float(y), "mm")


def _read_origin_um(header: Any) -> tuple[float, ...]:
    origin = _get_first_item(header, "TotalPixelMatrixOrigin")
    return tuple(1e3 * float(origin.get(f"{a}OffsetInSlideCoordinateSystem") or 0) for a in "XY")


def _get_path_name(path: Any) -> str:
    return str(path.get("OpticalPathDescription") or path.get("OpticalPathIdentifier") or "")
