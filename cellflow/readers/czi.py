"""Read Zeiss CZI through czifile. Labels and previews are attachments, which are not opened."""

import collections
import math
from collections.abc import Sequence
from pathlib import Path
from xml.etree import ElementTree

import numpy as np

from cellflow.arrays.appearance import RGB
from cellflow.readers import pixel_size
from cellflow.readers.czi_file import SCENE_AXES, CziTileFile, Tile
from cellflow.readers.czi_planes import CziPlane, ReducedPlane
from cellflow.readers.planes import Plane
from cellflow.readers.scene import Scene, SceneReader, join_scene_name
from cellflow.readers.signatures import load_cached
from cellflow.readers.sources import Level
from cellflow.readers.validation import check_coverage


class CziReader(SceneReader):
    """Zeiss CZI, with a scene for each position, well and time point."""

    needs_local_file = True

    def find_scenes(self, path: Path, requested: str = "") -> Sequence[Scene]:
        return load_cached(_read_scenes, path)


def _read_scenes(path: Path) -> list[Scene]:
    file = CziTileFile(path)
    all_tiles, xml = file.read_header()
    images: dict[tuple[int, ...], list[Tile]] = collections.defaultdict(list)
    for tile in all_tiles:
        images[tile.scene].append(tile)
    varying = [len(set(values)) > 1 for values in zip(*images, strict=True)]
    metadata = ElementTree.fromstring(xml)
    names = [
        element.get("Name", "") for element in metadata.iterfind("*/Information/Image/*/*/Channel")
    ]
    wells = {
        element.get("Index"): shape.get("Name")
        for element in metadata.iterfind("*/Information/Image/Dimensions/S/Scenes/Scene")
        for shape in element.iterfind("Shape[RowIndex]")
    }
    x, y = (metadata.findtext(f"*/Scaling/Items/Distance[@Id='{a}']/Value") or 0 for a in "XY")
    bit_depth = int(metadata.findtext("*/Information/Image/ComponentBitCount") or 0) or None
    spacing, scenes = pixel_size.from_size(float(x), float(y), "m"), []
    for key, tiles in sorted(images.items()):
        indices = zip(SCENE_AXES.lower(), key, varying, strict=True)
        name = join_scene_name(*(f"{axis}{index}" for axis, index, varies in indices if varies))
        notes = (f"well {well}",) if (well := wells.get(str(key[0]))) else ()
        levels, samples = _create_levels(file, tiles)
        scenes.append(
            Scene(levels, name, _expand_channel_names(names, samples), spacing, notes, bit_depth)
        )
    return scenes


def _create_levels(file: CziTileFile, tiles: list[Tile]) -> tuple[list[Level], dict[int, int]]:
    """Return the levels of a scene, and the number of samples of each channel."""
    finest, *factors = sorted({tile.factor for tile in tiles})
    full = [tile for tile in tiles if tile.factor == finest]
    tops, lefts, bottoms, rights = zip(*(tile.box for tile in full), strict=True)
    bounds = min(tops), min(lefts), max(bottoms), max(rights)
    height, width = bounds[2] - bounds[0], bounds[3] - bounds[1]
    check_coverage(height * width, sum(tile.shape[0] * tile.shape[1] for tile in full))
    dtype = np.result_type(*{tile.entry.pixel_type.dtype for tile in full})
    layers: dict[tuple[int, int, int], list[Tile]] = collections.defaultdict(list)
    depths: dict[int, list[int]] = collections.defaultdict(list)
    for tile in tiles:
        layers[tile.channel, tile.z, tile.factor].append(tile)
    for channel, z, factor in layers:
        if factor == finest:
            depths[channel].append(z)

    def create_plane(channel: int, z: int, factor: int) -> Plane:
        coarser_factors = [
            f for f in reversed(factors) if f <= factor and (channel, z, f) in layers
        ]
        sources = [
            CziPlane(file, layers[channel, z, f], bounds, factor, dtype)
            for f in (*coarser_factors, finest)
        ]
        return ReducedPlane(sources) if coarser_factors else sources[0]

    # A tiny edge tile can have a spurious factor from rounding, so keep powers of 2 and 3 only.
    exact_factors = [
        f for f in factors if f in (2 ** round(math.log2(f)), 3 ** round(math.log(f, 3)))
    ]
    levels: list[Level] = [
        [[create_plane(channel, z, factor) for z in depths[channel]] for channel in sorted(depths)]
        for factor in (1, *(f for f in exact_factors if f <= min(height, width)))
    ]
    pairs = zip(sorted(depths), levels[0], strict=True)
    return levels, {channel: planes[0].channel_count for channel, planes in pairs}


def _expand_channel_names(names: list[str], samples: dict[int, int]) -> list[str]:
    if list(samples.values()) == [len(RGB)]:
        return []
    names_by_index = dict(enumerate(names))
    return [
        f"{names_by_index.get(channel, '')} {colour}"
        for channel, count in samples.items()
        for colour in (RGB if count == len(RGB) else ("",))
    ]
