"""Helpers of the built-in aggregators: class lookup, and running one on a data frame."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from cellflow.aggregate.chain import AggregatorChain
from cellflow.errors import CellflowError
from cellflow.stages import Aggregation, Aggregator, Background, CellSchema, CellTable

if TYPE_CHECKING:
    import pandas as pd

UM2_PER_MM2 = 1e6
# Whole names only, since "non-tumour" and "tumour-associated macrophage" are no tumour cells.
_TUMOUR_NAME = re.compile(
    r"((invasive|malignant|neoplastic|dysplastic)[ _-])?"
    r"(tumou?r|cancer|carcinoma|malignant|neoplastic|epitheli(al|um))([ _-](cells?|nuclei))?",
    re.IGNORECASE,
)


def require_classes(schema: CellSchema) -> tuple[str, ...]:
    """Return the classes, or raise `CellflowError` if there are none."""
    if not schema.classes:
        raise CellflowError(
            "it needs cell classes; add a --model such as tissue-cells, or the gating aggregator"
        )
    return schema.classes


def find_class_indices(names: Sequence[str], schema: CellSchema, parameter: str) -> list[int]:
    """Return the index of each class in `names`, matching case-insensitively if need be."""
    classes = require_classes(schema)
    indices = {name.casefold(): index for index, name in enumerate(classes)}
    for name in names:
        if name.casefold() not in indices:
            raise CellflowError(f"{parameter} names '{name}'; the classes are {', '.join(classes)}")
    return [classes.index(name) if name in classes else indices[name.casefold()] for name in names]


def find_tumour_classes(schema: CellSchema) -> list[str]:
    """Return the classes whose names denote tumour or epithelial cells."""
    return [name for name in schema.classes if _TUMOUR_NAME.fullmatch(name)]


def divide_or_nan(numerator: Any, denominator: Any) -> Any:
    """Divide elementwise, with NaN where the denominator is 0."""
    return numerator / np.where(denominator > 0, denominator, np.nan)


def aggregate_frame(
    stage: Aggregator,
    cells: pd.DataFrame,
    mpp: float | None,
    tissue_area_mm2: float = np.nan,
    backgrounds: Mapping[str, Background] | None = None,
) -> Aggregation:
    """Run an aggregator on a data frame of one image's cells.

    Parameters
    ----------
    stage : Aggregator
    cells : DataFrame
        The columns `x` and `y` in pixels, and any others that `stage` reads, such as `class`.
    mpp : float or None
        The pixel size in micrometres.
    tissue_area_mm2 : float, optional
        The image's tissue area.
    backgrounds : mapping of str to Background, optional
        See `CellTable`.

    Returns
    -------
    Aggregation
        Its `cells` is a data frame with the index of `cells`.
    """
    import pandas as pd

    if "image" in cells and (image_count := cells["image"].nunique()) > 1:
        raise CellflowError(f'cells has {image_count} images; use cells.groupby("image")')
    if not {"x", "y"} <= set(cells) or not np.isfinite(cells[["x", "y"]].to_numpy(float)).all():
        raise CellflowError("cells must have the columns x and y, with no missing value")
    if not ((mpp is None and not stage.needs_mpp) or 0 < (mpp or 0) < np.inf):
        raise CellflowError(f"mpp must be a positive number, got {mpp}")
    names = [name for name, dtype in cells.dtypes.items() if dtype.kind in "biuf"]
    columns = {str(name): cells[name].to_numpy() for name in names if name != "class"}
    schema = CellSchema(tuple(columns))
    if "class" in cells and len((labels := pd.Categorical(cells["class"])).categories):
        columns["class"] = labels.codes.astype(np.int16)
        schema = replace(schema, categories={"class": tuple(map(str, labels.categories))})
    height, width = (int(columns[axis].max(initial=0) + 1.5) for axis in "yx")
    tissue_area_px2 = tissue_area_mm2 * UM2_PER_MM2 / (mpp or np.nan) ** 2
    chain = AggregatorChain({type(stage).__name__.lower(): stage}, schema)
    table = CellTable(schema, columns, mpp, height, width, tissue_area_px2)
    result = chain.run(replace(table, backgrounds=backgrounds or {}))
    categorical = {
        name: pd.Categorical.from_codes(result.cells[name], list(categories))
        for name, categories in chain.schema.categories.items()
        if name in result.cells
    }
    frame: Any = pd.DataFrame({**result.cells, **categorical}, index=cells.index)
    return replace(result, cells=frame)
