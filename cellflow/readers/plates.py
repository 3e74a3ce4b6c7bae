"""Recognise high-content screening plates, which store each channel of a field in its own file."""

import functools
import re
from collections import defaultdict
from contextlib import suppress
from typing import NamedTuple
from xml.etree import ElementTree

from cellflow.readers import pixel_size
from cellflow.readers.paths import (
    DirectoryCache,
    as_path,
    format_signature,
    list_entries,
    replace_name,
    stat_path,
)

_GUID = r"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"
_WELL = r"(?P<well>(?:a[a-f]|[a-z])\d\d)"
# Files belong to one field if their names are equal without the groups channel, z, action and guid.
_LAYOUTS = {
    "imagexpress": rf"(?:.*_)?{_WELL}(?:_s(?P<site>\d+))?_(?P<channel>w\d+?)(?:_z(?P<z>\d+))?"
    rf"(?:_t\d+)?(?P<guid>{_GUID})?",
    "imagexpress, one channel": rf"(?:.*_)?{_WELL}(?:_s(?P<site>\d+?))?(?P<guid>{_GUID})",
    "metamorph": r".+_(?P<channel>w\d[^_]*)_s(?P<site>\d+)(?:_t\d+)?",
    "operetta": r"(?:.*[_-])?r(?P<row>\d\d)c(?P<column>\d\d)f(?P<site>\d+)(?:p(?P<z>\d+))?"
    r"(?:rc\d+)?-(?P<channel>ch\d+)(?:sk\d+fk\d+fl\d+|t\d+)?",
    "yokogawa": rf"(?:.*_)?{_WELL}_t\d+f(?P<site>\d+)l\d+a(?P<action>\d+)z(?P<z>\d+)"
    r"(?P<channel>c\d+)",
    "yokogawa cq1": r"(?P<well>w\d{4})f(?P<site>\d+)t\d+z(?P<z>\d+)(?P<channel>c\d+)",
    "cellomics": r"(?:.*_)?(?:i\d+t\d+)?(?P<well>[a-z]\d\d)f(?P<site>\d+)(?P<channel>d\d+)",
}
_PATTERNS = [re.compile(rf"{layout}\.(?:tiff?|png)", re.I) for layout in _LAYOUTS.values()]
# One cheap search rejects the names of ordinary files.
_HINT = re.compile(r"_w\d|-ch\d|\d[cd]\d+\.|-[0-9a-f]{12}\.", re.I)
_THUMBNAIL = re.compile(rf"(.*)_thumb({_GUID})?(\.(?:tiff?|png))", re.I)
_OVERLAY = re.compile(r"(.*\df\d+)o(\d+\.\w+)", re.I)
_INDEX_NAMES = ("index.idx.xml", "index.xml", "index.ref.xml", "measurementdetail.mrf")


class FieldFile(NamedTuple):
    """One channel and focal plane of a field. Instances sort by channel, then by z."""

    channel_number: int
    action: int
    z: int
    name: str
    channel: str
    well: str
    site: str
    field_key: str


class ChannelMetadata(NamedTuple):
    name: str = ""
    spacing: pixel_size.Spacing = None


def parse_field_file(name: str) -> FieldFile | None:
    """Parse a file name by the conventions of the supported instruments."""
    if not _HINT.search(name):
        return None
    match = next(filter(None, (pattern.fullmatch(name) for pattern in _PATTERNS)), None)
    if match is None:
        return None
    groups = defaultdict(str, {key: value for key, value in match.groupdict().items() if value})
    field_key = name
    spans = [match.span(key) for key in ("channel", "z", "action", "guid") if groups[key]]
    for start, end in sorted(spans, reverse=True):
        field_key = field_key[:start] + field_key[end:]
    well = groups["well"].upper()
    if groups["row"]:
        high, low = divmod(int(groups["row"]) - 1, 26)
        well = "A" * high + chr(ord("A") + low) + groups["column"]
    channel_number = re.search(r"\d+", groups["channel"] or "1")
    return FieldFile(
        int(channel_number[0]) if channel_number else 1,
        int(groups["action"] or 0),
        int(groups["z"] or 0),
        name,
        groups["channel"] or "w1",
        well,
        str(int(groups["site"] or 1)),
        field_key.lower(),
    )


def is_plate_thumbnail(name: str) -> bool:
    """Return whether `name` is an ImageXpress thumbnail or a Cellomics overlay."""
    if "_thumb" in name.lower() and (match := _THUMBNAIL.fullmatch(name)):
        return parse_field_file("".join(filter(None, match.groups()))) is not None
    return bool((match := _OVERLAY.fullmatch(name)) and parse_field_file("d".join(match.groups())))


class _Plate(NamedTuple):
    fields: dict[str, tuple[FieldFile, ...]]
    index_name: str


@DirectoryCache
def scan_plate(directory: str) -> _Plate:
    """Group the files of `directory` by field, and map each file name to its field's files."""
    by_key, index_name = defaultdict(list), ""
    for entry in list_entries(directory):
        if entry.name.lower() in _INDEX_NAMES:
            index_name = index_name or entry.name
        elif not entry.name.startswith(".") and (file := parse_field_file(entry.name)):
            by_key[file.field_key].append(file)
    fields: dict[str, tuple[FieldFile, ...]] = {}
    is_multichannel = {}
    for key, files in by_key.items():
        # Names such as P01_w1.tif and P01_w2.tif also occur for colour images of different weeks.
        naming_scheme = re.sub(r"[a-z]?\d+", "", key)
        if naming_scheme not in is_multichannel:
            is_multichannel[naming_scheme] = _is_multichannel(
                f"{directory.rstrip('/')}/{files[0].name}"
            )
        if not is_multichannel[naming_scheme]:
            fields |= dict.fromkeys((file.name for file in files), tuple(sorted(files)))
    return _Plate(fields, index_name)


def _is_multichannel(path: str) -> bool:
    """Return whether a file has several channels. An unreadable file fails when it is opened."""
    import tifffile

    with suppress(Exception), as_path(path).open("rb") as file:
        header = file.read(26)
        if header.startswith(b"\x89PNG"):
            return header[25] in (2, 6)  # the colour types RGB and RGBA
        file.seek(0)
        return not {"C", "S"}.isdisjoint(tifffile.TiffFile(file).series[0].axes)
    return False


def find_field_files(path: str) -> tuple[FieldFile, ...]:
    """Return the files of the field that `path` belongs to, or () if it is not a plate file."""
    directory, _, name = path.rpartition("/")
    if parse_field_file(name) is None:
        return ()
    try:
        return scan_plate(directory or ".").fields.get(name, ())
    except FileNotFoundError, NotADirectoryError, PermissionError:
        return ()


def find_plate_index(path: str) -> str | None:
    """Return the path of the Operetta or Yokogawa metadata file beside the plate file `path`."""
    name = scan_plate(path.rpartition("/")[0] or ".").index_name
    return replace_name(path, name) if name else None


def read_channel_metadata(
    index_path: str, channel_numbers: frozenset[int]
) -> dict[int, ChannelMetadata]:
    """Return the name and pixel size of each channel that a plate's metadata file describes."""
    return _parse_index(index_path, format_signature(stat_path(index_path)), channel_numbers)


@functools.lru_cache(maxsize=8)
def _parse_index(
    path: str, signature: str, channel_numbers: frozenset[int]
) -> dict[int, ChannelMetadata]:
    """Stop once all `channel_numbers` are found, since Harmony repeats them for every image."""
    channels: dict[int, ChannelMetadata] = {}
    with as_path(path).open("rb") as file:
        for _, element in ElementTree.iterparse(file):
            tag = element.tag.rpartition("}")[2]
            if tag == "MeasurementChannel":
                values = {key.rpartition("}")[2]: value for key, value in element.items()}
                x, y = (
                    float(values.get(f"{a}PixelDimension", 0)) for a in ("Horizontal", "Vertical")
                )
                channels[int(values["Ch"])] = ChannelMetadata("", pixel_size.from_size(x, y, "um"))
            elif tag in ("Image", "Entry"):
                number = element.get("ChannelID") or element.findtext("{*}ChannelID")
                size = element.find("{*}ImageResolutionX")
                if number and size is not None:
                    x = float(size.text or 0)
                    y = float(element.findtext("{*}ImageResolutionY") or x)
                    spacing = pixel_size.from_size(x, y, size.get("Unit", "m"))
                    name = element.findtext("{*}ChannelName", "")
                    channels[int(number)] = ChannelMetadata(name, spacing)
                element.clear()
            if channel_numbers <= channels.keys():
                break
    return channels
