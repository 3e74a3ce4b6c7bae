"""Format detection for the DATA paths, and the combination of several label sets."""

import math
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from cellflow.errors import CellflowError
from cellflow.readers.pairing import find_files
from cellflow.readers.selection import get_suffixes
from cellflow.runner.failures import TaskError
from cellflow.runner.planning.probing import probe_file
from cellflow.runner.run import as_paths
from cellflow.store import export_metadata
from cellflow.store.export_metadata import ExportSource
from cellflow.store.run_directory import RunDirectory
from cellflow.tables.class_names import format_names
from cellflow.tables.csv_reader import Table, read_table
from cellflow.tables.values import is_number, normalize_header
from cellflow.training.config import DataPaths
from cellflow.training.datasets.feature_tables import FeatureTable, read_feature_table
from cellflow.training.datasets.label_directories import read_label_directory
from cellflow.training.datasets.label_tables import LABEL_COLUMNS, parse_label_table
from cellflow.training.datasets.labels import LabelledImage, LabelledImages, make_no_classes_error
from cellflow.training.datasets.qupath import list_export_directories
from cellflow.training.datasets.run_labels import is_run_directory, read_run_labels

type LabelledData = LabelledImages | FeatureTable

_TEXT_SUFFIXES = (".csv", ".tsv", ".txt")
_FEATURE_SUFFIXES = (".parquet", ".pq", ".dat", ".arff")
_SAMPLED_ROW_COUNT = 20
_MIN_FEATURE_COUNT = 3
_MPP_TOLERANCE = 0.05


def to_absolute_paths(data: DataPaths) -> list[Path]:
    return list(dict.fromkeys(Path(os.path.abspath(path)) for path in as_paths(data)))  # noqa: PTH100


def find_export_sources(data: DataPaths) -> list[ExportSource]:
    """Return the runs that the GeoJSON files under `data` were exported from, or that it is."""
    roots = [p for p in to_absolute_paths(data) if p.is_dir() and find_files(p, (".geojson",))]
    directories = (directory for root in roots for directory in list_export_directories(root))
    runs = map(RunDirectory.open, filter(is_run_directory, to_absolute_paths(data)))
    sources = [export_metadata.describe_source(run) for run in runs if run.read_description()]
    return [*filter(None, map(export_metadata.read_source, directories)), *sources]


def load_labelled_data(
    data: DataPaths,
    *,
    mpp: float | None = None,
    covariates: Sequence[str] = (),
    skip: Sequence[Path] = (),
    scratch: Path = Path(),
) -> LabelledData:
    """Read one or more label sets, or one table of features.

    Directories in `skip` are not searched for images. A large table is memory-mapped from
    `scratch`. Unmodified exports hold a model's predictions, so they are never read as labels.
    """
    paths = to_absolute_paths(data)
    if not paths:
        raise CellflowError("DATA must name at least one directory or table of labelled data")
    if missing := [path for path in as_paths(data) if not Path(path).exists()]:
        raise CellflowError(f"there is no file or directory {missing[0]}")
    label_sets = []
    for path in paths:
        loaded = _load_path(path, covariates, skip, scratch)
        if isinstance(loaded, LabelledImages):
            label_sets.append(loaded)
        elif len(paths) > 1:
            raise CellflowError(f"{path} is a table of features, which must be the only DATA")
        else:
            return _reject_predictions(loaded, path)
    unreviewed = [file.name for each in label_sets for file in each.unreviewed_files]
    description = (
        f"{len(unreviewed):,} GeoJSON files are unreviewed exports, which hold a model's "
        f"predictions and not labels: {format_names(unreviewed, 3)}"
    )
    exported_mpp = {path: size for s in label_sets for path, size in s.exported_mpp.items()}
    for image in (image for each in label_sets for image in each.images) if exported_mpp else ():
        image.mpp = image.mpp or exported_mpp.get(os.path.realpath(image.path))
    label_sets = [each for each in label_sets if each.images]
    if not label_sets:
        raise CellflowError(f"{description}; check the cells in QuPath, and save them from there")
    combined = label_sets[0] if len(label_sets) == 1 else _combine_label_sets(label_sets, mpp)
    notes = [f"{description}; they are skipped"] if unreviewed else []
    return replace(combined, notes=notes + combined.notes)


def _load_path(
    path: Path, covariates: Sequence[str], skip: Sequence[Path], scratch: Path
) -> LabelledData:
    if is_run_directory(path):
        return read_run_labels(path)
    if path.is_dir() and not next(path.glob("*.parquet"), None):
        if covariates:
            raise CellflowError(f"the classifier needs a label table with a '{covariates[0]}'")
        return read_label_directory(path, skip)
    suffix = path.suffix.lower()
    if path.is_dir() or suffix in _FEATURE_SUFFIXES:
        return read_feature_table(path, scratch)
    if suffix in _TEXT_SUFFIXES:
        return _load_text_table(path, list(covariates))
    if suffix == ".geojson":
        raise CellflowError(f"give the directory that holds the GeoJSON files, {path.parent}")
    raise CellflowError(
        f"{path} is not labelled data; give a directory of class directories or of images with "
        "outlines, a CSV of image,class or image,x,y,class, or a table of features"
    )


def _reject_predictions(table: FeatureTable, path: Path) -> FeatureTable:
    if table.holds_predictions:
        raise CellflowError(
            f"{path} is an unreviewed cell table: every class is the one that its model predicted; "
            "correct the classes, or delete the p_ columns to confirm that they were checked"
        )
    return table


def _load_text_table(path: Path, covariates: list[str]) -> LabelledData:
    try:
        table = read_table(path, required=("image",))
    except CellflowError:
        table = read_table(path)
        others = _list_other_columns(table)
        candidates = others or (["slide"] if "slide" in table else [])
        is_path_column = len(candidates) == 1 and len(table)
        if is_path_column and table[candidates[0]][0].lower().endswith(get_suffixes()):
            raise  # a label table whose image column has another name
    if "image" in table and not _is_feature_table(table):
        return parse_label_table(table, path, covariates)
    del table
    return read_feature_table(path)


def _list_other_columns(table: Table) -> list[str]:
    return [name for name in table.columns if normalize_header(name) not in LABEL_COLUMNS]


def _is_feature_table(table: Table) -> bool:
    """A table with an `image` column holds features if it has `cell_id` or no images."""
    samples = (table[name][:_SAMPLED_ROW_COUNT] for name in _list_other_columns(table))
    numeric_count = sum(any(map(is_number, sample)) for sample in samples)
    if "cell_id" in table and numeric_count > _MIN_FEATURE_COUNT:
        return True
    names = (name.replace("\\", "/") for name in table["image"][:_SAMPLED_ROW_COUNT])
    paths = (table.path.parent / name for name in names)
    return numeric_count >= _MIN_FEATURE_COUNT and not any(map(Path.exists, paths))


def _combine_label_sets(label_sets: Sequence[LabelledImages], mpp: float | None) -> LabelledImages:
    """Use each image file once, and give a later set's labels a higher priority."""
    unlabelled = [s for s in label_sets if not (s.list_class_labels() or s.get_diagnoses())]
    if 0 < len(unlabelled) < len(label_sets):
        raise make_no_classes_error(unlabelled[0])
    by_file: dict[str, LabelledImage] = {}
    names = set()
    for priority, label_set in enumerate(label_sets):
        for image in label_set.images:
            labels = [label._replace(priority=priority) for label in image.labels]
            image = replace(image, labels=labels, source=label_set.source)
            if earlier := by_file.get(file := os.path.realpath(image.path)):
                image = _merge_images(earlier, image)
            elif image.name in names:
                image.name = image.path
            by_file[file] = image
            names.add(image.name)
    images = list(by_file.values())
    if mpp:
        _check_mpp_override(images, mpp)
    return LabelledImages(label_sets[0].source, images, [n for s in label_sets for n in s.notes])


def _merge_images(earlier: LabelledImage, later: LabelledImage) -> LabelledImage:
    if earlier.mpp and later.mpp and earlier.mpp != later.mpp:
        raise CellflowError(
            f"{earlier.name} has the pixel size {earlier.mpp:g} in {earlier.source} and "
            f"{later.mpp:g} in {later.source}; correct one of them"
        )
    labels, values = earlier.labels + later.labels, earlier.values | later.values
    return replace(earlier, labels=labels, values=values, mpp=earlier.mpp or later.mpp)


def _check_mpp_override(images: list[LabelledImage], mpp: float) -> None:
    """Raise if the --mpp that one set needs would override the metadata of another set's file."""
    for image in (image for image in images if not image.mpp):
        scenes = probe_file(image.path)
        file_mpp = None if isinstance(scenes, TaskError) else scenes[0].mpp
        if file_mpp and not math.isclose(file_mpp, mpp, rel_tol=_MPP_TOLERANCE):
            raise CellflowError(
                f"--mpp {mpp:g} would replace the {file_mpp:g} of {image.name}; give "
                "--default-mpp, which applies only to images that have none, or an mpp column"
            )
