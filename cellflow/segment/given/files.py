"""Discovery of the files that contain an image's outlines."""

import functools
import os
import re
import time
import zlib
from collections import defaultdict
from pathlib import Path

MASK, HERLEV, GEOJSON = "mask", "herlev", "geojson"
MASK_DIRECTORIES = ("masks", "nuclei", "labels")
GEOJSON_DIRECTORIES = ("geojson", "annotations")
EXPORT_PREFIX = b'{"type":"FeatureCollection","features":[\n'
"""The first bytes of cellflow's GeoJSON exports. Other writers use different whitespace."""
_EXPORT_SUFFIX = re.compile(rb'\n\],"cellflow_crc32":"([0-9a-f]{8})"\}\s*\Z')
_MASK_SUFFIXES = (".png", ".tif", ".tiff", ".bmp")
_CONTOUR = re.compile(r"(.+)_((?:nuc|cyt)\d*)\.dat")
_MTIME_RESOLUTION_NS = 2 * 10**9


def find_outline_files(image: Path) -> dict[str, Path]:
    """Return an image's outline files by kind: `MASK`, `HERLEV`, `GEOJSON`, or nuc01, cyt01 ..."""
    names, contours = _get_index(image.parent)
    stem = normalize_stem(image.name)
    if herlev := names.get(f"{stem}-d.bmp"):
        return {HERLEV: image.with_name(herlev)}
    if stem in contours:
        return {kind: image.with_name(name) for kind, name in contours[stem].items()}
    if mask := _find_mask_file(image):
        return {MASK: mask}
    geojson = find_geojson_file(image)
    return {GEOJSON: geojson} if geojson else {}


def find_geojson_file(image: Path) -> Path | None:
    """Find a.svs.geojson or a.geojson beside a.svs or, for images/, in geojson/.

    A file that a user saved takes precedence over an unmodified export.
    """
    candidate = dict.fromkeys(
        f"{name}.geojson" for name in (image.name.lower(), normalize_stem(image.name))
    )
    paths = []
    for directory in (image.parent, *_find_sibling_directories(image, GEOJSON_DIRECTORIES)):
        names = _get_index(directory)[0]
        paths += [directory / names[name] for name in candidate if name in names]
    return min(paths, key=is_unmodified_export) if len(paths) > 1 else next(iter(paths), None)


def format_export_suffix(checksum: int) -> bytes:
    """Return the last bytes of a GeoJSON export, given the CRC-32 of its features."""
    return b'\n],"cellflow_crc32":"%08x"}\n' % checksum


def is_unmodified_export(file: Path) -> bool:
    """Return whether cellflow wrote `file`. Its checksum, if it has one, detects later edits."""
    with file.open("rb") as stream:
        if stream.read(len(EXPORT_PREFIX)) != EXPORT_PREFIX:
            return False
        tail_offset = stream.seek(max(stream.seek(0, os.SEEK_END) - 64, 0))
        if not (suffix := _EXPORT_SUFFIX.search(stream.read())):
            return True
        checksum, end = 0, tail_offset + suffix.start()
        for offset in range(stream.seek(len(EXPORT_PREFIX)), end, 1 << 20):
            checksum = zlib.crc32(stream.read(min(1 << 20, end - offset)), checksum)
        return checksum == int(suffix[1], 16)


def normalize_stem(name: str) -> str:
    """Return the lower-case name without suffixes: a for A.svs or a.ome.tif."""
    return os.path.splitext(name)[0].lower().removesuffix(".ome")  # noqa: PTH122


def _find_sibling_directories(image: Path, kinds: tuple[str, ...]) -> list[Path]:
    """Return the sibling directories of images/, such as masks/a for images/a/b.jpg."""
    images = next(
        (directory for directory in image.parents if directory.name.lower() == "images"), None
    )
    if images is None:
        return []
    siblings = filter(None, map(_get_index(images.parent)[0].get, kinds))
    return [images.with_name(sibling) / image.parent.relative_to(images) for sibling in siblings]


def _find_mask_file(image: Path) -> Path | None:
    """Find masks/a/b.png, or an exported masks/a/b.jpg.nuclei.tif, for images/a/b.jpg."""
    image_stem = normalize_stem(image.name)
    stems = image_stem, f"{image_stem}_mask", f"{image.name.lower()}.nuclei"
    for directory in _find_sibling_directories(image, MASK_DIRECTORIES):
        names = _get_index(directory)[0]
        for candidate in (stem + suffix for stem in stems for suffix in _MASK_SUFFIXES):
            if candidate in names:
                return directory / names[candidate]
    return None


type Index = tuple[dict[str, str], dict[str, dict[str, str]]]


def _get_index(directory: Path) -> Index:
    """Return a directory's entries by lower-case name, and its contour files by stem and kind."""
    try:
        mtime_ns = directory.stat().st_mtime_ns
        # A recently modified directory can change again within its mtime resolution.
        is_recent = abs(time.time_ns() - mtime_ns) < _MTIME_RESOLUTION_NS
        return _read_index(directory, time.time_ns() if is_recent else mtime_ns)
    except OSError:
        return {}, {}


@functools.lru_cache(maxsize=64)
def _read_index(directory: Path, mtime_ns: int) -> Index:
    names = {name.lower(): name for name in sorted(os.listdir(directory))}  # noqa: PTH208
    contours: dict[str, dict[str, str]] = defaultdict(dict)
    for key, name in names.items():
        if key.endswith(".dat") and (match := _CONTOUR.fullmatch(key)):
            contours[match[1]][match[2]] = name
    return names, dict(contours)
