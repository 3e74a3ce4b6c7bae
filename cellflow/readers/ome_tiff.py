"""Read OME-TIFF images, whose channels or z planes may be in sibling files."""

import functools
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from tifffile import TiffFile

from cellflow.readers import OME_TIFF_SUFFIXES
from cellflow.readers.ome_sets import has_sibling, load_set_xml
from cellflow.readers.ome_xml import OmeImage, PageRef, PlaneIndex, find_root_uuid, parse_ome
from cellflow.readers.scene import Scene, Series
from cellflow.readers.tiff_planes import TiffPlane, open_tiff
from cellflow.readers.validation import make_corrupt_error

type Pyramid = list[TiffPlane]


def read_ome_series(path: Path, tiff: TiffFile) -> list[Series]:
    """Return the images whose first plane is in this file, or else those that include it."""
    own_xml = tiff.pages.first.description
    # Discovery resolves sets only for these suffixes. Other names would list planes twice.
    is_set_member = path.name.lower().endswith(OME_TIFF_SUFFIXES)
    xml = load_set_xml(path, own_xml) if is_set_member else own_xml
    images = parse_ome(xml, path.name, len(tiff.pages), uuid=find_root_uuid(own_xml))

    @functools.cache
    def is_available(name: str) -> bool:
        return has_sibling(path, name) if is_set_member else name == path.name

    requested = _select_pages(images, path.name, is_available)
    pyramids = _read_pyramids(path, tiff, {page for pages in requested for page in pages.values()})
    if not pyramids:
        return []
    planes_by_image = [
        {index: pyramids[page] for index, page in pages.items()} for pages in requested
    ]
    pairs = zip(images, planes_by_image, strict=True)
    return [
        Series(_create_scenes(image, planes, is_available), image.title) for image, planes in pairs
    ]


def _select_pages(
    images: list[OmeImage], name: str, is_available: Callable[[str], bool]
) -> list[dict[PlaneIndex, PageRef]]:
    """Return, for each image, the pages of the time points that the file `name` represents."""
    shared = [
        {t: files for t, files in item.get_files_by_time().items() if name in files}
        for item in images
    ]
    owned = [{t for t in item if next(filter(is_available, item[t])) == name} for item in shared]
    return [
        {
            index: page
            for index, page in image.pages.items()
            if index[0] in times and is_available(page.file)
        }
        for image, times in zip(images, owned if any(owned) else map(set, shared), strict=True)
    ]


def _read_pyramids(path: Path, tiff: TiffFile, pages: set[PageRef]) -> dict[PageRef, Pyramid]:
    """Open one sibling file at a time, since a set can have thousands."""
    by_file = defaultdict(list)
    for page in sorted(pages):
        by_file[page.file].append(page)
    pyramids = {page: _read_pyramid(path, tiff, page) for page in by_file.pop(path.name, ())}
    for name, file_pages in by_file.items():
        with path.with_name(name).open("rb") as file, open_tiff(file) as other:
            if find_root_uuid(other.pages.first.description) not in ("", file_pages[0].uuid):
                raise make_corrupt_error(
                    f"{name} belongs to another set of OME-TIFF files than {path.name}"
                )
            pyramids |= {
                page: _read_pyramid(path.with_name(name), other, page) for page in file_pages
            }
    return pyramids


def _read_pyramid(path: Path, tiff: TiffFile, page: PageRef) -> Pyramid:
    if not 0 <= page.number < len(tiff.pages):
        raise make_corrupt_error(
            f"{path.name} is truncated: it has {len(tiff.pages)} pages and needs more"
        )
    full = tiff.pages[page.number].aspage()
    return [TiffPlane(path, level) for level in (full, *(full.pages or ()))]


def _create_scenes(
    image: OmeImage, planes: dict[PlaneIndex, Pyramid], is_available: Callable[[str], bool]
) -> list[Scene]:
    times: dict[int, dict[int, list[Pyramid]]] = defaultdict(lambda: defaultdict(list))
    for (time, channel, _), pyramid in sorted(planes.items(), key=lambda item: item[0]):
        times[time][channel].append(pyramid)
    scenes, files = [], image.get_files_by_time()
    reason = "are in other files" if len(planes) < len(image.pages) else "were not written"
    for time, channels in times.items():
        notes = [f"holds {len(planes)} of {image.plane_count} planes; the rest {reason}"]
        notes *= len(planes) < image.plane_count
        if missing := [name for name in files[time] if not is_available(name)]:
            notes.append(f"{len(missing)} file(s) of this image not read, such as '{missing[0]}'")
        elif len(files[time]) > 1:
            notes.append(f"joined from {len(files[time])} files")
        depth = min(len(pyramid) for channel in channels.values() for pyramid in channel)
        levels = [[[p[n] for p in channel] for channel in channels.values()] for n in range(depth)]
        names = [name for index, name in enumerate(image.channel_names) if index in channels]
        scenes.append(
            Scene(
                levels,
                f"t{time}" * (image.time_count > 1),
                names,
                image.spacing,
                tuple(notes),
                image.bit_depth,
            )
        )
    return scenes
