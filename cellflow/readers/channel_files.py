"""List the files of an image that stores each channel in a separate image file.

There are three kinds: a plate field, a vendor's index file (NDPIS, AFI), and a manifest row.
"""

import posixpath
import re
import urllib.parse
from collections.abc import Sequence
from pathlib import PureWindowsPath
from typing import NamedTuple
from xml.etree import ElementTree

from cellflow.readers import INDEX_SUFFIXES, pixel_size, plates
from cellflow.readers.paths import (
    CHANNELS_SEPARATOR,
    S3_PREFIX,
    as_path,
    is_s3,
    replace_name,
)
from cellflow.readers.selection import get_builtin_reader_name
from cellflow.readers.validation import make_corrupt_error, wrap_decode_errors

_MAX_INDEX_BYTES = 1 << 20
_NDPIS_ENTRY = re.compile(r"^\s*Image\d+\s*=(.+)$", re.M | re.I)


class Channel(NamedTuple):
    """The files of one channel, one per focal plane.

    `name` overrides the name in the file's metadata, and `fallback_name` replaces a missing one.
    """

    paths: Sequence[str]
    name: str = ""
    fallback_name: str = ""
    spacing: pixel_size.Spacing = None


def has_channel_files(path: str) -> bool:
    """Return whether `path` is a manifest's list of channel files or a file of a plate."""
    return CHANNELS_SEPARATOR in path or is_plate_file(path)


def is_plate_file(path: str) -> bool:
    return bool(plates.find_field_files(path) and get_builtin_reader_name(path))


def encode_channel_paths(paths_by_name: dict[str, str]) -> str:
    """Encode the channel files of a manifest row as one image path.

    The path starts with the first file. The others are relative to it, so the archive can move.
    """
    first = next(iter(paths_by_name.values()))
    relative = {
        name: posixpath.relpath(f"/{path}", f"/{posixpath.dirname(first)}")
        if is_s3(path) == is_s3(first)
        else path
        for name, path in paths_by_name.items()
    }
    return first + CHANNELS_SEPARATOR + urllib.parse.urlencode(relative, errors="surrogateescape")


def decode_channel_paths(path: str) -> list[Channel]:
    """Invert `encode_channel_paths`."""
    first, _, query = path.partition(CHANNELS_SEPARATOR)
    channels = []
    for name, file in urllib.parse.parse_qsl(query, errors="surrogateescape"):
        if not is_s3(file) and not file.startswith("/"):
            file = posixpath.normpath(replace_name(first, file)).replace(
                "s3:/", S3_PREFIX, is_s3(first)
            )
        channels.append(Channel([file], name))
    return channels


def read_index_file(path: str) -> list[str]:
    """Return the paths that a Hamamatsu .ndpis or an Aperio .afi file lists."""
    with wrap_decode_errors("the list of channel files"), as_path(path).open("rb") as file:
        data = file.read(_MAX_INDEX_BYTES)
        if path.lower().endswith(".afi"):
            names = [element.text or "" for element in ElementTree.fromstring(data).iter("Path")]
        else:
            names = _NDPIS_ENTRY.findall(data.decode("utf-8-sig"))
    if not names or "\0" in "".join(names):
        raise make_corrupt_error("the file lists no channel files")
    return [replace_name(path, PureWindowsPath(name.strip()).name) for name in names]


def list_channels(path: str) -> list[Channel]:
    """Return the channels of a manifest row, an index file or a plate field."""
    if CHANNELS_SEPARATOR in path:
        return decode_channel_paths(path)
    if path.lower().endswith(INDEX_SUFFIXES):
        stem = as_path(path).stem
        return [
            Channel([file], fallback_name=as_path(file).stem.removeprefix(stem).strip("-_ "))
            for file in read_index_file(path)
        ]
    return _list_plate_channels(path)


def _list_plate_channels(path: str) -> list[Channel]:
    by_channel: dict[tuple[int, int], list[plates.FieldFile]] = {}
    for file in plates.find_field_files(path):
        stack = by_channel.setdefault((file.channel_number, file.action), [])
        if stack and stack[-1].z == file.z:
            raise make_corrupt_error(
                f"{stack[-1].name} and {file.name} are the same channel of one field"
            )
        stack.append(file)
    metadata = {}
    if index_path := plates.find_plate_index(path):
        with wrap_decode_errors(posixpath.basename(index_path)):
            numbers = frozenset(number for number, _ in by_channel)
            metadata = plates.read_channel_metadata(index_path, numbers)
    channels = []
    for (number, _), stack in by_channel.items():
        name, spacing = metadata.get(number, plates.ChannelMetadata())
        paths = [replace_name(path, file.name) for file in stack]
        channels.append(Channel(paths, name, stack[0].channel, spacing))
    return channels
