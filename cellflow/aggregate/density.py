"""The `density` aggregator: cells of each class per square millimetre of tissue."""

from typing import TYPE_CHECKING, Any

import numpy as np

from cellflow.aggregate.base import UM2_PER_MM2, aggregate_frame, divide_or_nan, require_classes
from cellflow.stages import (
    Aggregation,
    Aggregator,
    AggregatorOutputs,
    CellSchema,
    CellTable,
    Column,
)

if TYPE_CHECKING:
    import pandas as pd


class Density(Aggregator):
    """The number of cells of each class per mm² of tissue, for the image and for each region."""

    needs_mpp = True

    def outputs(self, schema: CellSchema) -> AggregatorOutputs:
        columns = [
            Column(f"density_{name}_per_mm2", f"{name} cells per mm² of tissue")
            for name in require_classes(schema)
        ]
        return AggregatorOutputs(image=columns, regions=columns)

    def aggregate(self, cells: CellTable) -> Aggregation:
        names = [column.name for column in self.outputs(cells.schema).image]

        def compute_values(rows: np.ndarray | slice, area_px2: float) -> dict[str, Any]:
            area_mm2 = area_px2 * (cells.mpp or np.nan) ** 2 / UM2_PER_MM2
            return dict(zip(names, divide_or_nan(cells.count_classes(rows), area_mm2), strict=True))

        regions = {
            name: compute_values(region.rows, region.tissue_area_px2)
            for name, region in cells.regions.items()
        }
        image = compute_values(slice(None), cells.tissue_area_px2)
        return Aggregation(image=image, regions=regions)


def compute_density(cells: pd.DataFrame, *, tissue_area_mm2: float) -> Aggregation:
    """Compute the density of each class.

    Parameters
    ----------
    cells : DataFrame
        One image's cells, with the columns `x`, `y` and `class`.
    tissue_area_mm2 : float
        The area that they were counted in.

    Returns
    -------
    Aggregation

    Examples
    --------
    >>> import pandas as pd
    >>> cells = pd.DataFrame({"x": [0, 30, 90], "y": 0, "class": ["a", "b", "b"]})
    >>> compute_density(cells, tissue_area_mm2=0.5).image
    {'density_a_per_mm2': 2.0, 'density_b_per_mm2': 4.0}
    """
    return aggregate_frame(Density(), cells, 1.0, tissue_area_mm2)
