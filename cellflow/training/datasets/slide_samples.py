"""Assembly of `Samples` with a row per image, for slide classifiers."""

import collections
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from cellflow.aggregate.diagnosis import MAX_CANDIDATES, Diagnosis
from cellflow.stages import CellSchema, CellTable
from cellflow.store.aggregation import open_cell_tables
from cellflow.tables.class_names import normalize_spelling
from cellflow.training.datasets.class_map import ClassMap
from cellflow.training.datasets.image_samples import merge_duplicate_groups
from cellflow.training.datasets.measurement import MeasuredImage
from cellflow.training.datasets.samples import NO_CLASS, Samples, allocate_matrix, encode_names


def build_slide_samples(
    images: list[MeasuredImage], stage: Diagnosis, class_map: ClassMap, scratch: Path
) -> Samples:
    """Pool the cells of each image that has both cells and a selected diagnosis.

    A row is the image's statistics, its number of candidate cells, and their zero-padded rows.
    """
    diagnoses = (image.labelled_image.values.get("diagnosis", "") for image in images)
    codes = np.array(list(map(class_map.get_code, diagnoses)))
    cell_counts = np.array([image.record.cell_count for image in images])
    indices = np.flatnonzero((codes != NO_CLASS) & (cell_counts > 0))
    selected = [images[index] for index in indices]
    bag_length = min(cell_counts[indices].max(initial=0), MAX_CANDIDATES) * len(stage.columns)
    features = allocate_matrix(len(selected), stage.statistic_count + 1 + bag_length, scratch)
    for row, cells in _read_cell_tables(selected, stage):
        statistics, candidates = stage.pool_cells(cells)
        values = np.r_[statistics, len(candidates), candidates.ravel()]
        features[row, : len(values)], features[row, len(values) :] = values, 0
    groups = encode_names([normalize_spelling(image.labelled_image.group) for image in selected])
    merge_duplicate_groups(groups, features, list(enumerate(selected)))
    columns = [""] * features.shape[1]
    names = [image.record.image for image in images]
    return Samples(
        *(features, codes[indices], groups, class_map.names, columns, scratch),
        image_indices=indices,
        image_names=names,
    )


def _read_cell_tables(
    images: list[MeasuredImage], stage: Diagnosis
) -> Iterator[tuple[int, CellTable]]:
    """Yield each image's index and cells, opening each partition's table once."""
    categories = {"class": stage.classes} if stage.classes else {}
    schema = CellSchema(("x", "y", *stage.columns), categories)
    by_path = collections.defaultdict(list)
    for index, image in enumerate(images):
        by_path[image.table_path].append(index)
    for path, indices in by_path.items():
        with open_cell_tables(
            images[indices[0]].directory, path, schema, len(indices)
        ) as read_table:
            for index in indices:
                record = images[index].record
                cells = read_table(record, images[index].table_offset)
                yield index, replace(cells, image_values=record.totals)
