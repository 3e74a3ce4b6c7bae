"""Resolve OME-TIFF sets, whose files each hold some channels or z planes of an image.

An image is listed under the file that has its first plane.
"""

import html
import re
import struct
from collections import defaultdict
from pathlib import Path
from typing import BinaryIO, NamedTuple

from cellflow.errors import ImageError
from cellflow.readers import FILE_SUFFIXES
from cellflow.readers.ome_xml import find_metadata_file, find_root_uuid, parse_ome
from cellflow.readers.paths import as_path, format_signature, stat_path
from cellflow.readers.validation import wrap_decode_errors

_DESCRIPTION_TAG = 270
_MAX_XML_BYTES = 1 << 30
_FILE_NAME = re.compile(r"""FileName\s*=\s*["']((?<=")[^"]*|[^']*)""")
_MAX_CACHE_ENTRIES = 1 << 18


class _Membership(NamedTuple):
    """`images` has the file names, in plane order, of each image that includes one file."""

    images: frozenset[tuple[str, ...]] = frozenset()
    companion: tuple[str, ...] = ()


_STANDALONE = _Membership()
_cache: dict[str, tuple[str, _Membership]] = {}


def find_primary_names(path: str) -> list[str]:
    """Return the names under which the planes of `path` are listed, or [] if it is standalone."""
    membership = _get_membership(path)
    if not membership.images:
        return []
    file = as_path(path)
    return sorted({_find_first_existing(file, names) for names in membership.images})


def find_member_names(path: str) -> list[str]:
    """Return the names of the other files that reading `path` requires."""
    membership = _get_membership(path)
    if not membership.images:
        return []
    file = as_path(path)
    owned = [names for names in membership.images if _find_first_existing(file, names) == file.name]
    names = {name for names in owned or membership.images for name in names} - {file.name}
    return [*membership.companion, *(name for name in sorted(names) if has_sibling(file, name))]


def has_sibling(path: Path, name: str) -> bool:
    is_plain_name = name == Path(name).name and name not in ("", "..") and "\0" not in name
    return name == path.name or (is_plain_name and path.with_name(name).is_file())


def _find_first_existing(path: Path, names: tuple[str, ...]) -> str:
    return next(name for name in names if has_sibling(path, name))


def load_set_xml(path: Path, xml: str) -> str:
    """Return `xml`, or the XML of the file that its BinaryOnly element refers to."""
    name = find_metadata_file(xml)
    if not name or not has_sibling(path, name):
        return xml
    if name.lower().endswith(FILE_SUFFIXES):
        return _read_description(path.with_name(name))
    return path.with_name(name).read_text("utf-8-sig")


def _get_membership(path: str) -> _Membership:
    """An unreadable file counts as standalone. Its error is reported when it is opened."""
    try:
        signature = format_signature(stat_path(path))
        if _cache.get(path, ("",))[0] != signature:
            if len(_cache) > _MAX_CACHE_ENTRIES:
                _cache.clear()
            with wrap_decode_errors("the header"):
                _cache[path] = signature, _read_membership(as_path(path))
    except ImageError, FileNotFoundError, PermissionError, IsADirectoryError:
        return _STANDALONE
    return _cache[path][1]


def _read_membership(path: Path) -> _Membership:
    """Parse the metadata of the set, and cache the result for all of its files."""
    own_xml = _read_description(path)
    xml = load_set_xml(path, own_xml)
    referenced = set(map(html.unescape, _FILE_NAME.findall(xml)))
    if len(referenced) < 2 and xml is own_xml:
        return _STANDALONE
    source = find_metadata_file(own_xml) if xml is not own_xml else ""
    companion = (source,) if source and not source.lower().endswith(FILE_SUFFIXES) else ()
    images: dict[str, set[tuple[str, ...]]] = defaultdict(set)
    for image in parse_ome(xml, path.name, uuid=find_root_uuid(own_xml)):
        for names in image.get_files_by_time().values():
            for name in names:
                images[name].add(names)
    if path.name in referenced:  # a renamed copy is not authoritative for the other files
        for name in images.keys() - {path.name}:
            if has_sibling(path, name):
                other = str(path.with_name(name))
                _cache[other] = (
                    format_signature(stat_path(other)),
                    _Membership(frozenset(images[name]), companion),
                )
    return _Membership(frozenset(images[path.name]), companion)


def _read_description(path: Path) -> str:
    """Read the first ImageDescription. tifffile would also read the tile offsets of each file."""
    with path.open("rb") as file:
        head = file.read(16)
        order, is_bigtiff = "<" if head.startswith(b"II") else ">", b"+" in head[2:4]
        count, number = (struct.Struct(order + code) for code in ("QQ" if is_bigtiff else "HI"))
        entry = struct.Struct(order + ("HHQQ" if is_bigtiff else "HHII"))
        file.seek(number.unpack_from(head, number.size)[0])
        tags = min(count.unpack(file.read(count.size))[0], _DESCRIPTION_TAG)
        for tag, _, length, offset in entry.iter_unpack(file.read(tags * entry.size)):
            if tag == _DESCRIPTION_TAG and length > number.size:
                return _read_text(file, offset, length)
    return ""


def _read_text(file: BinaryIO, offset: int, length: int) -> str:
    length = min(length, file.seek(0, 2), _MAX_XML_BYTES)
    file.seek(offset)
    return file.read(length).rstrip(b"\0").decode("utf-8", "replace")
