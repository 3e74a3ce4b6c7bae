"""Parse the OME-XML metadata of each image, and the TIFF page of each plane."""

import html
import itertools
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from cellflow.readers import pixel_size
from cellflow.readers.validation import MAX_PLANES, check_plane_count

_METADATA_FILE = re.compile(r"""<(?:\w+:)?BinaryOnly\s[^>]*MetadataFile\s*=\s*(["'])(.*?)\1""")
_ROOT_UUID = re.compile(r"""<(?:\w+:)?OME\s[^>]*?\bUUID\s*=\s*["']([^"']*)""")

type PlaneIndex = tuple[int, int, int]
"""The time, channel and z index of a plane."""


class PageRef(NamedTuple):
    file: str
    uuid: str
    number: int


@dataclass(frozen=True)
class OmeImage:
    """`plane_count` includes planes that were declared but never written."""

    title: str
    channel_names: list[str]
    spacing: pixel_size.Spacing
    pages: dict[PlaneIndex, PageRef]
    plane_count: int
    time_count: int
    bit_depth: int | None

    def get_files_by_time(self) -> dict[int, tuple[str, ...]]:
        """Return the file names of each time point, in plane order."""
        groups = itertools.groupby(sorted(self.pages.items()), lambda item: item[0][0])
        return {t: tuple(dict.fromkeys(page.file for _, page in pages)) for t, pages in groups}


def find_metadata_file(xml: str) -> str:
    """Return the file that a BinaryOnly element refers to, or "" if there is none."""
    match = _METADATA_FILE.search(xml) if "BinaryOnly" in xml else None
    return html.unescape(match[2]) if match else ""


def find_root_uuid(xml: str) -> str:
    return match[1] if (match := _ROOT_UUID.search(xml)) else ""


def parse_ome(
    xml: str, file_name: str = "", page_count: int = MAX_PLANES, *, uuid: str = ""
) -> list[OmeImage]:
    """Parse the XML of the file `file_name`. Its `uuid` identifies it even after a rename."""
    root = ElementTree.fromstring(xml)
    links = root.findall(".//{*}TiffData/{*}UUID")
    own_uuids: set[str | None] = {link.text for link in links if link.text == uuid}
    own_uuids = own_uuids or {link.text for link in links if link.get("FileName") == file_name}
    if not own_uuids and len({link.text for link in links}) == 1:  # renamed since it was written
        own_uuids = {links[0].text}
    images, plane_count = [], 0
    for image in root.iterfind("{*}Image"):
        pixels = image.find("{*}Pixels")
        if pixels is None:
            continue
        sizes = _parse_sizes(pixels)
        check_plane_count(plane_count := plane_count + math.prod(sizes.values()))
        pages: dict[PlaneIndex, PageRef] = {}
        for run, indices in _iter_runs(pixels, sizes):
            link, first = run.find("{*}UUID"), int(run.get("IFD", 0))
            if link is None or link.text in own_uuids:
                file, file_uuid = file_name, ""
                indices = indices if _get_run_length(run) else itertools.islice(indices, page_count)
            else:
                file, file_uuid = link.get("FileName", ""), link.text or ""
            pages |= {index: PageRef(file, file_uuid, first + n) for n, index in enumerate(indices)}
        images.append(
            OmeImage(
                image.get("Name", ""),
                [c.get("Name") or c.get("Fluor", "") for c in pixels.iterfind("{*}Channel")],
                _parse_spacing(pixels),
                pages,
                math.prod(sizes.values()),
                sizes["T"],
                int(pixels.get("SignificantBits") or 0) or None,
            )
        )
    return images


def _parse_sizes(pixels: Element) -> dict[str, int]:
    """Return the plane counts along C, Z and T, fastest axis first. An RGB plane counts once."""
    sizes = {
        axis: int(pixels.get(f"Size{axis}", 1)) for axis in pixels.attrib["DimensionOrder"][2:]
    }
    if min(sizes.values()) < 0:
        raise ValueError("a size is negative")
    channel = pixels.find("{*}Channel")
    samples = 1 if channel is None else int(channel.get("SamplesPerPixel", 1))
    return sizes | {"C": max(1, sizes["C"] // samples)}


def _get_run_length(run: Element) -> int:
    """Return the plane count of a TiffData element, or 0 if it covers all pages of its file."""
    return int(run.get("PlaneCount") or run.get("NumPlanes") or ("IFD" in run.attrib))


def _iter_runs(
    pixels: Element, sizes: dict[str, int]
) -> Iterator[tuple[Element, Iterator[PlaneIndex]]]:
    """Yield each TiffData element with the indices of its planes, up to the next element."""
    strides = {axis: math.prod(list(sizes.values())[:rank]) for rank, axis in enumerate(sizes)}
    runs = {
        sum(int(run.get(f"First{axis}", 0)) * stride for axis, stride in strides.items()): run
        for run in pixels.iterfind("{*}TiffData")
    }

    def unravel_index(plane: int) -> PlaneIndex:
        time, channel, z = (plane // strides[axis] % sizes[axis] for axis in "TCZ")
        return time, channel, z

    total = math.prod(sizes.values())
    for first, end in itertools.pairwise([*sorted(n for n in runs if 0 <= n < total), total]):
        end = min(end, first + (_get_run_length(runs[first]) or total))
        yield runs[first], map(unravel_index, range(first, end))


def _parse_spacing(pixels: Element) -> pixel_size.Spacing:
    x = float(pixels.get("PhysicalSizeX") or 0)
    y = float(pixels.get("PhysicalSizeY") or x)
    return pixel_size.from_size(x, y, pixels.get("PhysicalSizeXUnit", "um"))
