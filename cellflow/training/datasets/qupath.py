"""Labels from QuPath's GeoJSON, and the pairing of those files with images."""

import os
import posixpath
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from cellflow.errors import CellflowError, ImageError
from cellflow.readers.pairing import FilesByScene, find_files, pair_files
from cellflow.readers.paths import as_path
from cellflow.readers.qupath_frame import split_geojson_by_scene
from cellflow.segment.given import polygons
from cellflow.segment.given.files import find_geojson_file, is_unmodified_export
from cellflow.store import export_metadata
from cellflow.tables.class_names import format_names
from cellflow.training.datasets.labels import Label, LabelledImage, LabelledImages
from cellflow.training.datasets.matching import find_points_inside

_COMPRESSED_SUFFIXES = (".zip", ".geojson.zip", ".geojson.gz")


def read_annotated_images(directory: Path, images: list[LabelledImage]) -> LabelledImages | None:
    """Label `images`, and those in the export index, from the GeoJSON under `directory`.

    An image whose only GeoJSON is an unmodified export is dropped. Returns None if no file
    belongs to any image.
    """
    files = find_files(directory, (".geojson",))
    paired = _pair_with_images(directory, files, images)
    used = {file for scenes in paired.values() for file in scenes.values()}
    names = {image.name for image in images}
    indexed = {i.name: i for i in _read_export_indexes(directory) if i.name not in names}
    paired |= pair_files(directory, [file for file in files if file not in used], indexed)
    if not paired:
        if files and not images:
            cause = f"the images of {format_names(map(str, files), 3)} were not found"
            raise _make_missing_images_error(directory, cause)
        return None
    used = {file for scenes in paired.values() for file in scenes.values()}
    unreviewed = set(filter(is_unmodified_export, used))
    _check_no_compressed_corrections(unreviewed)
    reviewed = {name for name, scenes in paired.items() if set(scenes.values()) - unreviewed}
    external = [indexed[name] for name in sorted(reviewed & indexed.keys())]
    if missing := [image.path for image in external if not as_path(image.path).exists()]:
        cause = f"the export's images are no longer at {format_names(missing, 3)}"
        raise _make_missing_images_error(directory, cause)
    images = [i for i in images if i.name in reviewed or (reviewed and i.name not in paired)]
    for image in images + external:
        for scene, file in paired.get(image.name, {}).items():
            if file not in unreviewed:
                image.labels += read_geojson_labels(file, scene, image.path)

    notes = []
    if unpaired := [f.name for f in files if f not in used and not is_unmodified_export(f)]:
        message = f"no image takes its classes from {format_names(unpaired, 3)}"
        if not reviewed:
            raise CellflowError(f"{message}; name each file after its image, as a.svs.geojson")
        notes.append(message)
    if sizes := {f"{image.mpp:g}" for image in external if image.mpp}:
        notes.append(f"the pixel size is the one that the run was given: {format_names(sizes, 3)}")
    exported_mpp = {os.path.realpath(i.path): i.mpp for i in indexed.values() if i.mpp}
    return LabelledImages(directory, images + external, notes, sorted(unreviewed), exported_mpp)


def list_export_directories(directory: Path) -> list[Path]:
    """Return the candidates for an export root: the parent, the children and `directory`."""
    children = sorted(file.parent for file in directory.glob(f"*/{export_metadata.INDEX_FILE}"))
    return [directory.parent, *children, directory]


def read_geojson_labels(file: Path, scene: str = "", image_path: str = "") -> list[Label]:
    """Read the classified objects, in the coordinate frame and scenes of the image."""
    by_scene = split_geojson_by_scene(file.read_bytes(), image_path, scene)
    try:
        return [label for name, data in by_scene for label in _parse_labels(data, name)]
    except ImageError as error:
        raise CellflowError(f"{file}: {error}") from None


def _parse_labels(data: bytes, scene: str) -> list[Label]:
    """As in QuPath, classes that end in `*` are ignored."""
    shapes = polygons.read_geojson(data)
    shapes = [shape for shape in shapes if not shape.label.endswith("*")]
    markers = [(shape.label, point) for shape in shapes if shape.label for point in shape.points]
    points = np.array([point for _, point in markers]).reshape(-1, 2)
    labels, unused = [], dict(enumerate(markers))
    for shape in (shape for shape in shapes if shape.outline):
        rings, name = polygons.flatten_rings(shape.outline), shape.label
        if shape.is_annotation:
            labels.append(Label(name, area=[ring - 0.5 for ring in rings], scene=scene))
            continue
        # A point marker inside a detection overrides the detection's class.
        for index in find_points_inside(points, rings).tolist() if markers else ():
            name = markers[index][0]
            unused.pop(index, None)
        labels.append(
            Label(name, point=compute_centre(shape.nucleus or shape.outline), scene=scene)
        )
    labels += [Label(name, point=_to_table_frame(xy), scene=scene) for name, xy in unused.values()]
    return [label for label in labels if label.name]


def compute_centre(outline: polygons.Polygons) -> tuple[float, float]:
    """Return the outline's centroid in the cell table's coordinate frame."""
    return _to_table_frame(polygons.compute_centroid(outline).tolist())


def _to_table_frame(point: Sequence[float]) -> tuple[float, float]:
    """Move the origin from the first pixel's corner to its centre."""
    return point[0] - 0.5, point[1] - 0.5


def _pair_with_images(
    directory: Path, files: list[Path], images: list[LabelledImage]
) -> dict[str, FilesByScene]:
    """A reviewed file beside an image takes precedence; other files are paired by name."""
    sidecars = {i.name: file for i in images if (file := find_geojson_file(Path(i.path)))}
    reviewed = {name: file for name, file in sidecars.items() if not is_unmodified_export(file)}
    # Without the images' common directory, so that slides/a.svs pairs with corrected/a.geojson.
    prefix_length = posixpath.commonprefix([image.name for image in images]).rfind("/") + 1
    names = {i.name[prefix_length:]: i.name for i in images if i.name not in reviewed}
    by_name = pair_files(directory, sorted(set(files) - set(reviewed.values())), names)
    paired = {name: {"": file} for name, file in sidecars.items()}
    return paired | {names[name]: scenes for name, scenes in by_name.items()}


def _read_export_indexes(directory: Path) -> list[LabelledImage]:
    index: export_metadata.Index = {}
    for candidate in list_export_directories(directory):
        index |= export_metadata.read_index(candidate)
    return [LabelledImage(name, path, mpp) for name, (path, mpp) in index.items()]


def _check_no_compressed_corrections(unreviewed_files: set[Path]) -> None:
    """Raise if an unmodified export has a compressed file of the same stem beside it."""
    for file in sorted(unreviewed_files):
        stems = file.stem, Path(file.stem).stem
        candidates = (file.with_name(s + suffix) for s in stems for suffix in _COMPRESSED_SUFFIXES)
        if compressed := next(filter(Path.is_file, candidates), None):
            raise CellflowError(
                f"{compressed} may hold corrections, but only .geojson files are read; "
                "decompress it or move it"
            )


def _make_missing_images_error(directory: Path, cause: str) -> CellflowError:
    return CellflowError(
        f"{cause}; link their directory as {directory / 'images'}, or give a CSV of image,geojson"
    )
