"""Labels from a CSV of `image,class`, `image,x,y,class`, `image,geojson` or `image,diagnosis`."""

import math
import os
from collections import defaultdict
from pathlib import Path

from cellflow.errors import CellflowError
from cellflow.readers.paths import as_path
from cellflow.segment.given.files import is_unmodified_export
from cellflow.tables.class_names import format_names, normalize_spelling
from cellflow.tables.csv_reader import Table
from cellflow.tables.image_columns import get_image_paths, parse_pixel_sizes, resolve_file_name
from cellflow.tables.values import MISSING_VALUES, normalize_header, unify_spellings
from cellflow.training.datasets import qupath
from cellflow.training.datasets.labels import Label, LabelledImage, LabelledImages

LABEL_COLUMNS = frozenset(
    {"image", "x", "y", "class", "geojson", "group", "mpp", "slide", "diagnosis"}
)
_RELATIVE_PATH_HINT = "paths are relative to the table's directory"


def parse_label_table(table: Table, path: Path, covariates: list[str]) -> LabelledImages:
    """Group the rows by image. `covariates` are per-image numeric columns to read too."""
    if not len(table):
        raise CellflowError(f"{table.path} has no rows below its header")
    values = {name: _read_column(table, name) for name in ("slide", "diagnosis") if name in table}
    if "diagnosis" in values:
        values["diagnosis"] = unify_spellings(values["diagnosis"])
    for name in covariates:
        numbers = table.parse_numbers(name)
        values[normalize_header(name)] = ["" if math.isnan(n) else str(n) for n in numbers]
    pixel_sizes, geojson_names = parse_pixel_sizes(table), _read_column(table, "geojson")
    directory, entries = str(path.parent), get_image_paths(table)
    file_names = {entry: resolve_file_name(directory, entry) for entry in set(entries)}
    images: dict[str, LabelledImage] = {}
    first_rows, unreviewed_files = {}, []
    for row, (entry, label) in enumerate(zip(entries, _parse_labels(table), strict=True)):
        name, labels = file_names[entry], None
        if geojson_names[row]:
            file = path.parent / resolve_file_name(directory, geojson_names[row])
            if not file.is_file():
                raise table.make_row_error(row, f"there is no {file}; {_RELATIVE_PATH_HINT}")
            if is_unmodified_export(file):
                unreviewed_files.append(file)
                continue
            read = qupath.read_geojson_labels(file, image_path=str(Path(directory, name)))
            labels = [each._replace(group=label.group) for each in read]
        image_path = os.path.normpath(os.path.join(directory, name))  # noqa: PTH118
        if image_path not in images:
            images[image_path], first_rows[image_path] = LabelledImage(name, image_path), row
        image = images[image_path]
        if labels is None:
            _add_label(table, row, image, label)
        else:
            image.labels += labels
        if pixel_sizes[row] and image.mpp and pixel_sizes[row] != image.mpp:
            raise table.make_row_error(
                row, f"an earlier row gives {name} another mpp; keep one value"
            )
        image.mpp = image.mpp or pixel_sizes[row]
        for key, column in values.items():
            if (text := column[row]) and not _is_same_name(
                image.values.setdefault(key, text), text
            ):
                raise table.make_row_error(
                    row, f"an earlier row gives {name} another {key}; keep one value"
                )
    _check_files_exist(table, list(images.values()), first_rows)
    data = LabelledImages(path, list(images.values()), unreviewed_files=unreviewed_files)
    if data.get_diagnoses() and not data.list_class_labels():
        _split_mixed_groups(data.images)
        if blank := [image.name for image in data.images if "diagnosis" not in image.values]:
            data.notes.append(f"these images have no diagnosis: {format_names(blank, 3)}")
    _check_diagnoses(table, data.images, first_rows)
    return data


def _read_column(table: Table, column: str) -> list[str]:
    """Return the column's text, with empty strings for missing values or a missing column."""
    if column not in table:
        return [""] * len(table)
    return ["" if text.lower() in MISSING_VALUES else text for text in table[column]]


def _is_same_name(first: str, second: str) -> bool:
    return first == second or normalize_spelling(first) == normalize_spelling(second)


def _parse_labels(table: Table) -> list[Label]:
    """Return a label per row. With a `class` column, only rows with a diagnosis may omit it."""
    names, groups = (unify_spellings(_read_column(table, name)) for name in ("class", "group"))
    diagnoses = _read_column(table, "diagnosis")
    has_points = "x" in table or "y" in table
    xs, ys = (
        table.parse_numbers(axis).tolist() if has_points else [0.0] * len(table) for axis in "xy"
    )
    labels = []
    for row, (name, group, x, y) in enumerate(zip(names, groups, xs, ys, strict=True)):
        if not name and "class" in table and not diagnoses[row]:
            raise table.make_row_error(row, "the class is missing; fill it in or delete the row")
        if not group and "group" in table:
            raise table.make_row_error(row, "the group is missing; fill it in or delete the row")
        point = (x, y) if has_points and name else None
        if point and not math.isfinite(sum(point)):
            raise table.make_row_error(row, "x or y is missing; fill it in or delete the row")
        labels.append(Label(name, group, point))
    return labels


def _add_label(table: Table, row: int, image: LabelledImage, label: Label) -> None:
    if label.point or not image.labels:
        image.labels.append(label)
        return
    first = image.labels[0]
    is_duplicate = _is_same_name(first.name, label.name) and _is_same_name(first.group, label.group)
    if not (is_duplicate or image.has_positions):
        raise table.make_row_error(
            row,
            f"an earlier row gives {image.name} another class or group; keep one row for each "
            "image, or add the columns x and y to label several of its cells",
        )


def _check_files_exist(table: Table, images: list[LabelledImage], rows: dict[str, int]) -> None:
    if missing := [image for image in images if not as_path(image.path).exists()]:
        examples = ", ".join(image.name for image in missing[:3])
        raise table.make_row_error(
            rows[missing[0].path],
            f"{len(missing):,} of {len(images):,} images are missing, such as {examples}; "
            f"{_RELATIVE_PATH_HINT}",
        )


def _split_mixed_groups(images: list[LabelledImage]) -> None:
    """Make each image its own slide if its group, such as a patient, has several diagnoses."""
    diagnoses_by_group = defaultdict(set)
    for image in images:
        if diagnosis := image.values.get("diagnosis"):
            diagnoses_by_group[image.group].add(normalize_spelling(diagnosis))
    for image in images:
        if len(diagnoses_by_group[image.group]) > 1:
            image.values.setdefault("slide", image.name)


def _check_diagnoses(table: Table, images: list[LabelledImage], rows: dict[str, int]) -> None:
    by_slide: dict[str, str] = {}
    for image in images:
        diagnosis = image.values.get("diagnosis")
        if diagnosis and not _is_same_name(by_slide.setdefault(image.slide, diagnosis), diagnosis):
            raise table.make_row_error(
                rows[image.path],
                f"'{image.slide}' has the diagnoses {by_slide[image.slide]} and {diagnosis}; "
                "add a column 'slide' that identifies the slide of each diagnosis",
            )
