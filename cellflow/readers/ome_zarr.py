"""Read OME-Zarr 0.4 to 0.6: images, plates, wells and the bioformats2raw layout."""

import functools
import itertools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cellflow.errors import ImageError
from cellflow.readers import pixel_size
from cellflow.readers.ome_xml import parse_ome
from cellflow.readers.scene import (
    Scene,
    SceneReader,
    Series,
    join_scene_name,
    select_specimen_scenes,
)
from cellflow.readers.validation import check_plane_count, make_corrupt_error
from cellflow.readers.zarr_planes import ZarrArray, ZarrPlane, read_json

_AXIS_TYPES = {"time": "t", "channel": "c"}


class OmeZarrReader(SceneReader):
    """OME-Zarr 0.4 to 0.6, with a scene for each series, well, field and time point."""

    def find_scenes(self, path: Path, requested: str = "") -> Sequence[Scene]:
        path.stat()  # a missing path must raise FileNotFoundError, not ImageError
        if not path.is_dir():
            raise ImageError(
                "an OME-Zarr image is a directory, and this is a file; unzip it if it is zipped"
            )
        attributes = _read_attributes(path)
        if "plate" in attributes:
            wells = {well["path"].replace("/", ""): well for well in attributes["plate"]["wells"]}
            return [
                scene
                for name, well in wells.items()
                if requested.startswith(name + "_") or not requested
                for scene in _read_well(_get_child(path, well["path"]), name, requested)
            ]
        if "well" in attributes:
            return _read_well(path, "", requested)
        if "multiscales" in attributes:
            return _read_image(path).scenes
        if "bioformats2raw.layout" in attributes:
            return select_specimen_scenes(_read_bioformats2raw(path))
        raise ImageError(
            "the directory has no OME-Zarr metadata (multiscales, plate or bioformats2raw.layout); "
            "give the root directory of an OME-Zarr image"
        )


def _read_attributes(group: Path) -> dict[str, Any]:
    attributes = read_json(group / "zarr.json", group / ".zattrs") or {}
    attributes = attributes.get("attributes", attributes)
    return attributes.get("ome", attributes)


def _get_child(group: Path, name: str) -> Path:
    if Path(name).is_absolute() or ".." in Path(name).parts:
        raise make_corrupt_error(f"the OME-Zarr refers to '{name}', which is outside it")
    return group / name


def _read_well(well: Path, well_name: str, requested: str) -> list[Scene]:
    attributes = _read_attributes(well)
    if "well" not in attributes:
        raise make_corrupt_error(f"the well {well_name} is missing from the plate")
    scenes = []
    for index, image in enumerate(attributes["well"]["images"]):
        name = join_scene_name(well_name, f"f{index}")
        if f"{requested}_".startswith(name + "_") or not requested:
            scenes += [
                scene.with_prefix(name)
                for scene in _read_image(_get_child(well, image["path"])).scenes
            ]
    return scenes


def _read_bioformats2raw(root: Path) -> list[Series]:
    numbered = itertools.takewhile(lambda name: (root / name).is_dir(), map(str, itertools.count()))
    names = _read_attributes(root / "OME").get("series") or numbered
    series = [_read_image(_get_child(root, name)) for name in names]
    xml = root / "OME" / "METADATA.ome.xml"
    ome_images = parse_ome(xml.read_text("utf-8"), "", 0) if xml.exists() else []
    if len(ome_images) != len(series):
        return series
    pairs = zip(series, ome_images, strict=True)
    return [Series(item.scenes, image.title or item.title) for item, image in pairs]


def _read_image(group: Path) -> Series:
    attributes = _read_attributes(group)
    if not attributes.get("multiscales"):
        raise make_corrupt_error(f"the image '{group.name}' is missing from the OME-Zarr")
    multiscale = attributes["multiscales"][0]
    axes, scales = _parse_coordinates(multiscale)
    letters = "".join(_AXIS_TYPES.get(a.get("type", ""), a["name"].lower()) for a in axes)
    if len(letters) != len(set(letters) & set("tczyx")) or len(letters) != len(axes):
        names = ", ".join(axis["name"] for axis in axes)
        raise ImageError(f"the OME-Zarr has the axes {names}; only t, c, z, y and x are supported")
    arrays = [
        ZarrArray(_get_child(group, level["path"]), letters) for level in multiscale["datasets"]
    ]
    # A copy from `ingest` is read with its source's levels only, and has no unwritten chunk.
    source_level_count = (multiscale.get("metadata") or {}).get("source_levels")
    arrays, create_plane = (
        arrays[:source_level_count],
        functools.partial(ZarrPlane, is_complete=bool(source_level_count)),
    )
    arrays[0].check_coverage()
    time_count = arrays[0].shape.get("t", 1)
    check_plane_count(time_count * max(array.shape.get("z", 1) for array in arrays))
    channels = attributes.get("omero", {}).get("channels", [])
    scenes = [
        Scene(
            [[[create_plane(a, time, z) for z in range(a.shape.get("z", 1))]] for a in arrays],
            f"t{time}" * (time_count > 1),
            [str(channel.get("label") or "") for channel in channels],
            _compute_spacing(axes, scales, letters),
        )
        for time in range(time_count)
    ]
    return Series(scenes, str(multiscale.get("name") or ""))


def _parse_coordinates(
    multiscale: dict[str, Any],
) -> tuple[list[dict[str, Any]], list[list[float]]]:
    """Return the axes, and the scale vectors that map the first level to their units."""
    transforms = list(multiscale["datasets"][0].get("coordinateTransformations") or ())
    shared_transforms = multiscale.get("coordinateTransformations") or ()
    if systems := multiscale.get("coordinateSystems"):
        # In 0.6 each transform names its input and output coordinate systems.
        axes_by_name = {system["name"]: system["axes"] for system in systems}
        name = _get_system_name(transforms[0].get("output")) if transforms else None
        axes = axes_by_name.get(name, systems[0]["axes"])
        for transform in shared_transforms:
            target = axes_by_name.get(_get_system_name(transform.get("output")), ())
            is_unitless = not any(axis.get("unit") for axis in axes if axis.get("type") == "space")
            is_connected = _get_system_name(transform.get("input")) == name and len(target) == len(
                axes
            )
            if is_unitless and is_connected and _collect_scales([transform]):
                axes = target
                transforms.append(transform)
    else:
        # Before 0.4 the axes were plain names, and before 0.3 always these five.
        axes = [{"name": a} if isinstance(a, str) else a for a in multiscale.get("axes", "tczyx")]
        transforms += shared_transforms
    return axes, _collect_scales(transforms)


def _get_system_name(reference: Any) -> Any:
    return reference.get("name") if isinstance(reference, dict) else reference


def _collect_scales(transforms: Sequence[dict[str, Any]]) -> list[list[float]]:
    scales = []
    for transform in transforms:
        scales += [transform["scale"]] if "scale" in transform else []
        scales += _collect_scales(transform.get("transformations", ()))
    return scales


def _compute_spacing(
    axes: list[dict[str, Any]], scales: list[list[float]], letters: str
) -> pixel_size.Spacing:
    x, y = (math.prod(scale[letters.index(axis)] for scale in scales) for axis in "xy")
    return pixel_size.from_size(x, y, axes[letters.index("x")].get("unit")) if scales else None
