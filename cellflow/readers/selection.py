"""Select the registered reader for a file by its suffix."""

import functools
from pathlib import Path
from typing import TYPE_CHECKING

from cellflow.errors import ImageError
from cellflow.plugins import registry
from cellflow.readers.dicom_series import may_be_dicom

if TYPE_CHECKING:
    from cellflow.stages import Reader

_VENDOR_EXPORT = "export it as OME-TIFF, SVS or DICOM with the vendor's software"
_BIO_FORMATS = "convert it to OME-Zarr with bioformats2raw"
UNSUPPORTED_SUFFIXES = {
    suffix: f"{description} files are not supported; {conversion}"
    for conversion, formats in {
        _VENDOR_EXPORT: {
            "KFBIO": ".kfb .kfbf",
            "Sqray": ".sdpc .dyqx",
            "Philips iSyntax 2": ".i2syntax",
            "Motic MDS": ".mds .mdsx",
            "Unic TMAP": ".tmap",
            "Sakura": ".svslide",
            "These scanner": ".csp .dmetrix .ibl .rts .svx .szi .tron .zif .zyp",
            "Hamamatsu VMU": ".vmu",
        },
        _BIO_FORMATS: {
            "Hamamatsu VMS": ".vms",
            "Imaris": ".ims",
            "Olympus FluoView": ".oib .oif .oir",
            "Zeiss LSM": ".lsm",
            "Leica LOF and XLEF": ".lof .xlef",
            "Nuance and Vectra IM3": ".im3",
            "JPEG 2000": ".jp2 .jpx .j2k",
            "Cellomics": ".c01 .dib",
            "Opera Flex": ".flex",
            "DeltaVision": ".dv .r3d",
            "MetaMorph STK": ".stk",
        },
        "unzip it to a .zarr directory": {"Zipped OME-Zarr": ".ozx .zarr.zip"},
    }.items()
    for description, suffixes in formats.items()
    for suffix in suffixes.split()
}
"""Known image formats that no built-in reader opens. They are listed and fail with a hint."""


@functools.cache
def get_suffixes() -> tuple[str, ...]:
    """Return the lower-case suffixes of all installed readers, longest first."""
    return tuple(sorted(_get_entries_by_suffix(), key=lambda suffix: (-len(suffix), suffix)))


def get_reader_id(path: str) -> str:
    """Return the name and version of the reader for `path`. Input fingerprints include it."""
    entry = _find_entry(path)
    return f"{entry.offer.name}{_load_reader(entry).version}" if entry else ""


def get_builtin_reader_name(path: str) -> str:
    """Return the name of the reader for `path`, or "" if it has none or a plugin's."""
    entry = _find_entry(path)
    return entry.offer.name if entry and entry.package == registry.CORE_PACKAGE else ""


def select_reader(path: Path) -> Reader:
    """Return the reader instance for `path`."""
    if entry := _find_entry(path.name) or (path.is_dir() and _get_dicom_entry()):
        return _load_reader(entry)
    for suffix, message in UNSUPPORTED_SUFFIXES.items():
        if path.name.lower().endswith(suffix):
            raise ImageError(f"{message}, or install a reader plugin for '{suffix}'")
    message = (
        f"no reader opens '{path.suffix or path.name}' files; convert it to OME-TIFF or install "
        f"a reader plugin. Supported suffixes: {', '.join(sorted(get_suffixes()))}"
    )
    raise ImageError("\n".join([message, *registry.get_load_errors()]))


@functools.cache
def _get_entries_by_suffix() -> dict[str, registry.Entry]:
    # Later entries win, so a plugin overrides a built-in reader of the same suffix.
    readers = sorted(
        registry.list_entries("reader"),
        key=lambda entry: (entry.package != registry.CORE_PACKAGE, entry.offer.name),
    )
    return {suffix: entry for entry in readers for suffix in entry.offer.suffixes}


def _find_entry(path: str) -> registry.Entry | None:
    name = path.rpartition("/")[2].lower()
    for suffix in get_suffixes():
        if name.endswith(suffix):
            return _get_entries_by_suffix()[suffix]
    return _get_dicom_entry() if may_be_dicom(name) else None


def _get_dicom_entry() -> registry.Entry:
    """Return the DICOM reader, which also opens directories and files without a suffix."""
    return next(
        entry
        for entry in registry.list_entries("reader")
        if entry.package == registry.CORE_PACKAGE and entry.offer.name == "dicom"
    )


@functools.cache
def _load_reader(entry: registry.Entry) -> Reader:
    reader = entry.load()()
    reader.setup()
    return reader
