"""Group the DICOM files of a directory into slides.

This does not use pydicom, so a slide has the same name before and after that extra is installed.
"""

import errno
import functools
import re
from collections import defaultdict
from typing import NamedTuple

from cellflow.readers import DICOM_SUFFIXES
from cellflow.readers import dicom_elements as dicom
from cellflow.readers.paths import (
    DirectoryCache,
    as_path,
    format_signature,
    is_directory,
    list_entries,
)

# Microscopic, slide-coordinates microscopic and whole-slide images.
_MICROSCOPIC_CLASSES = ("1.2.840.10008.5.1.4.1.1.77.1.2", "1.2.840.10008.5.1.4.1.1.77.1.3")
_WHOLE_SLIDE_CLASS = "1.2.840.10008.5.1.4.1.1.77.1.6"
_CLASS, _IMAGE_TYPE, _SERIES = 0x00020002, 0x00080008, 0x0020000E
_COLUMNS, _ROWS = 0x00480006, 0x00480007
_ASSOCIATED_IMAGE_TYPE = re.compile("LABEL|OVERVIEW|THUMBNAIL|LOCALIZER")
_NAME_WITHOUT_SUFFIX = re.compile(r"[^.]+(\.\d+)*")
_MAX_FAILED_PROBES = 16


class _FileInfo(NamedTuple):
    """A file without `series` is standalone. A `pixel_count` of 0 marks a non-specimen image."""

    series: str = ""
    pixel_count: int = 1


def may_be_dicom(name: str) -> bool:
    """Scanners also write DICOM files without a suffix, or named by a UID."""
    return name.lower().endswith(DICOM_SUFFIXES) or _NAME_WITHOUT_SUFFIX.fullmatch(name) is not None


@DirectoryCache
def scan_slides(directory: str) -> dict[str, tuple[str, ...]]:
    """Map each DICOM file name to the names of its slide's pixel files, finest first.

    Labels are never among those. A file that belongs to no slide maps to ().
    """
    files: dict[str, _FileInfo] = {}
    failed_probe_count = 0
    for entry in list_entries(directory):
        has_suffix = entry.name.lower().endswith(DICOM_SUFFIXES)
        if entry.name.startswith(".") or not may_be_dicom(entry.name) or is_directory(entry):
            continue
        # Zarr chunks have no suffix either, and there can be millions.
        if not has_suffix and not files and failed_probe_count >= _MAX_FAILED_PROBES:
            continue
        try:
            signature = format_signature(entry.stat())
            info = _probe_file(entry.path, signature) if entry.is_file() else None
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.EACCES, errno.EPERM, errno.ELOOP):
                raise
            info = None
        if info or has_suffix:  # an unreadable .dcm file is listed, so that its failure is reported
            files[entry.name] = info or _FileInfo()
        else:
            failed_probe_count += 1
    series = defaultdict(list)
    for name in sorted(files, key=lambda name: -files[name].pixel_count):
        if files[name].pixel_count:
            series[files[name].series or name].append(name)
    slides = {key: tuple(names) for key, names in series.items()}
    return {name: slides.get(file.series or name, ()) for name, file in files.items()}


@functools.lru_cache(maxsize=1 << 17)
def _probe_file(path: str, signature: str) -> _FileInfo | None:
    by_tag: dict[int, dicom.Element] = {}
    with as_path(path).open("rb") as file:
        if not dicom.is_dicom(file):
            return None
        for element in dicom.iter_elements(file):
            if element.tag > _ROWS:
                break
            by_tag[element.tag] = element
        sop_class, image_type, series = (
            dicom.read_text(file, by_tag[tag]) if tag in by_tag else ""
            for tag in (_CLASS, _IMAGE_TYPE, _SERIES)
        )
        columns, rows = (
            int.from_bytes(dicom.read_value(file, by_tag[tag])[:4], "little")
            if tag in by_tag
            else 0
            for tag in (_COLUMNS, _ROWS)
        )
    if _ASSOCIATED_IMAGE_TYPE.search(image_type) or sop_class not in (
        "",
        _WHOLE_SLIDE_CLASS,
        *_MICROSCOPIC_CLASSES,
    ):
        return _FileInfo(series, 0)
    return (
        _FileInfo(series, columns * rows)
        if columns * rows and sop_class == _WHOLE_SLIDE_CLASS
        else _FileInfo()
    )
