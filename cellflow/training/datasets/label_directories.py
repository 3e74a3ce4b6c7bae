"""Labels from a directory: one subdirectory per class, GeoJSON files, or a published layout."""

import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from cellflow.errors import CellflowError, ImageError
from cellflow.readers.discovery import list_input
from cellflow.segment.given import polygons
from cellflow.segment.given.files import find_outline_files
from cellflow.tables.class_names import format_names
from cellflow.training.datasets import qupath
from cellflow.training.datasets.labels import Label, LabelledImage, LabelledImages

_HERLEV_NAME = re.compile(r"(?P<group>\d{9})-\d{9}-\d{3}\.\w+")
_SIPAKMED_NAME = re.compile(
    r"im_(?P<class>[^/]+)/(.*/)?(?P<field>\d{3})(?P<crop>_\d\d)?\.\w+", re.I
)
_SPLIT_NAMES = {"train", "training", "test", "testing", "val", "valid", "validation"}


def read_label_directory(directory: Path, skip: Sequence[Path]) -> LabelledImages:
    """Read the images under `directory`. If only some have labels, the others are dropped."""
    images = _list_images(directory, skip)
    others = [image.name for image in images if not _SIPAKMED_NAME.fullmatch(image.name)]
    if len(others) < len(images) / 2:
        notes = [f"skipped, as not in the SIPaKMeD layout: {format_names(others, 3)}"]
        return LabelledImages(directory, _label_sipakmed_images(images), notes if others else [])
    data = qupath.read_annotated_images(directory, images)
    if data is None:
        if not images:
            raise CellflowError(f"found no images in {directory}")
        _label_by_subdirectory(directory, images)
        data = LabelledImages(directory, images)
    labelled = [image for image in data.images if image.labels]
    unlabelled = [image.name for image in data.images if not image.labels]
    if not (labelled and unlabelled):
        return data
    note = f"{len(unlabelled):,} images have no class, such as {unlabelled[0]}"
    return replace(data, images=labelled, notes=[*data.notes, note])


def _list_images(directory: Path, skip: Sequence[Path]) -> list[LabelledImage]:
    """List the `images` subdirectory if there is one, and exclude mask files."""
    children = (path for path in directory.iterdir() if path.name.lower() == "images")
    files = list_input(next(filter(Path.is_dir, children), directory), skip=skip).files
    masks = {str(mask) for file in files for mask in find_outline_files(Path(file.path)).values()}
    return [
        LabelledImage(file.name, file.path)
        for file in files
        if file.path not in masks and not file.name.lower().endswith("-d.bmp")
    ]


def _label_by_subdirectory(directory: Path, images: list[LabelledImage]) -> None:
    for image in images:
        class_name, separator, file_name = image.name.partition("/")
        if separator:
            herlev = _HERLEV_NAME.fullmatch(file_name)
            image.labels = [Label(class_name, herlev["group"] if herlev else "")]
    names = sorted({label.name for image in images for label in image.labels})
    if names and {name.lower() for name in names} <= _SPLIT_NAMES:
        raise CellflowError(
            f"the subdirectories of {directory} are {' and '.join(names)}, which are splits and "
            f"not classes; give one of them, such as {directory / names[-1]}"
        )


def _label_sipakmed_images(images: list[LabelledImage]) -> list[LabelledImage]:
    """Use the crops if there are any, and otherwise the fields: both contain the same cells."""
    matches = [(i, match) for i in images if (match := _SIPAKMED_NAME.fullmatch(i.name))]
    matches = [(image, match) for image, match in matches if match["crop"]] or matches
    for image, match in matches:
        label = Label(match["class"], f"{match['class']}/{match['field']}")
        contours = {} if match["crop"] else find_outline_files(Path(image.path))
        points = [_read_centroid(file) for kind, file in contours.items() if kind.startswith("nuc")]
        image.labels = [label._replace(point=point) for point in points] or [label]
    return [image for image, _ in matches]


def _read_centroid(contour_file: Path) -> tuple[float, float]:
    try:
        return qupath.compute_centre([[polygons.read_contour(contour_file.read_bytes())]])
    except ImageError as error:
        raise CellflowError(f"{contour_file}: {error}") from None
