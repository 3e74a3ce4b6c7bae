"""Pool per-image results by a manifest column, such as the fields of one slide or patient."""

import re
from collections.abc import Iterator

import numpy as np
import pandas as pd
from scipy.special import gammaincinv, ndtri

from cellflow.errors import CellflowError
from cellflow.tables.values import normalize_header, unify_spellings

CONFIDENCE = 0.95
_COMPARTMENTS = "tumour", "margin", "stroma"
_SCORE_NAME = re.compile(r".+_dab_(positive_share|h_score)")

type NamedColumns = Iterator[tuple[str, pd.Series]]


def pool_images(images: pd.DataFrame, by: str) -> pd.DataFrame:
    """Sum the counts and areas of each group of images, and derive its fractions and scores.

    Parameters
    ----------
    images : DataFrame
        The table of images.csv, as `open_run(...).images` gives it.
    by : str
        The name of the column that identifies a group.

    Returns
    -------
    DataFrame
        One row per group. A fraction has a 95% Wilson interval, and a density an exact Poisson
        interval, in the columns with the suffixes `_low` and `_high`. A value is null if one of
        the group's finished images lacks it.

    Examples
    --------
    >>> images = pd.DataFrame({"slide": "s1", "status": "done", "cells": [10, 90]})
    >>> images["count_a"], images["count_b"] = [10, 10], [0, 80]
    >>> pool_images(images, "slide").filter(like="fraction_a").round(3).values.tolist()
    [[0.2, 0.133, 0.289]]
    """
    column = _find_group_column(images, by)
    names = images[column].fillna("").astype(str).str.strip()
    # File names that differ only in case are different images.
    keys = names if column == "image" else pd.Series(unify_spellings(list(names)), names.index)
    is_done = images["status"] == "done"

    def sum_groups(values: pd.Series) -> pd.Series:
        return values.where(is_done, 0).groupby(keys.rename(column)).sum(skipna=False)

    columns = {
        "images": sum_groups(is_done.astype(int)),
        "failed_images": (~is_done).groupby(keys.rename(column)).sum(),
        "cells": sum_groups(images["cells"]),
    }
    numbers = images.select_dtypes("number")
    sums = numbers.filter(regex=r"(^|_)count_|_area_mm2$").apply(sum_groups)
    columns |= _pool_counts(sums, "", "specimen_area_mm2")
    columns |= _pool_counts(sums, "phenotype_", "")
    for name in _COMPARTMENTS:
        columns |= _pool_counts(sums, f"{name}_", f"{name}_area_mm2")
    for name in filter(_SCORE_NAME.fullmatch, numbers):
        weights = _count_scored_cells(numbers, name)
        total = sum_groups(weights)
        columns[name] = sum_groups((numbers[name] * weights).mask(weights == 0, 0)) / total
        if name.endswith("_positive_share"):
            columns |= _compute_wilson_interval(name, columns[name], total)
    return pd.DataFrame(columns).reset_index()


def _find_group_column(images: pd.DataFrame, by: str) -> str:
    text_columns = list(images.select_dtypes(exclude="number"))
    for candidate in (f"manifest_{by}", by):
        key = normalize_header(candidate)
        matches = [name for name in images if normalize_header(name) == key]
        if matches:
            return candidate if candidate in matches else matches[0]
    raise CellflowError(
        f"there is no column '{by}' to pool by; give it in a manifest, or choose one of "
        f"{', '.join(text_columns)}"
    )


def _pool_counts(sums: pd.DataFrame, prefix: str, area_column: str) -> NamedColumns:
    """Yield the area, and each class's count, fraction and density, for columns with `prefix`."""
    counts = sums.filter(regex=f"^{prefix}count_")
    total, area = counts.sum(axis=1, min_count=1), sums.get(area_column)
    if area is not None:
        yield area_column, area
    for name, count in counts.items():
        label = str(name).removeprefix(f"{prefix}count_")
        yield str(name), count.astype("Int64")
        yield f"{prefix}fraction_{label}", count / total
        yield from _compute_wilson_interval(f"{prefix}fraction_{label}", count / total, total)
        if area is not None:
            density_name, divisor = f"{prefix}density_{label}_per_mm2", area.where(area > 0)
            tail = (1 - CONFIDENCE) / 2
            yield density_name, count / divisor
            yield f"{density_name}_low", gammaincinv(count, tail).mask(count == 0, 0) / divisor
            yield f"{density_name}_high", gammaincinv(count + 1, 1 - tail) / divisor


def _count_scored_cells(numbers: pd.DataFrame, score: str) -> pd.Series:
    """Return the number of cells of each image that the mean named `score` is over."""
    if score.startswith("tumour_cells_"):
        return numbers["tumour_cells"]
    prefix = score.partition("_")[0]
    if prefix in _COMPARTMENTS:
        return numbers.filter(regex=f"^{prefix}_count_").sum(axis=1, min_count=1)
    return numbers["cells"]


def _compute_wilson_interval(name: str, fraction: pd.Series, total: pd.Series) -> NamedColumns:
    z_squared = ndtri((1 + CONFIDENCE) / 2) ** 2
    centre = (fraction * total + z_squared / 2) / (total + z_squared)
    variance = total * fraction * (1 - fraction) + z_squared / 4
    half_width = np.sqrt(z_squared * variance) / (total + z_squared)
    yield f"{name}_low", (centre - half_width).clip(0, fraction)
    yield f"{name}_high", (centre + half_width).clip(fraction, 1)
