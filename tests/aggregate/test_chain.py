from dataclasses import replace
from typing import Any

import numpy as np
import pytest

from cellflow import CellflowError
from cellflow.aggregate.chain import AggregatorChain
from cellflow.aggregate.density import Density
from cellflow.aggregate.gating import Gating
from cellflow.aggregate.proximity import Proximity
from cellflow.errors import ImageError, StageError
from cellflow.stages import (
    Aggregation,
    Aggregator,
    AggregatorOutputs,
    CellSchema,
    Column,
    RegionCells,
)
from cellflow.testing import check_stage
from cellflow.testing.aggregators import generate_cell_table

TABLE = generate_cell_table()


class Constant(Aggregator):
    result: Any = None

    def outputs(self, schema):
        return AggregatorOutputs(
            [Column("group", "")], [Column("score", "")], (), {"group": ("a",)}
        )

    def aggregate(self, cells):
        return self.result


def test_density_uses_each_regions_cells_and_area():
    regions = {
        "first": RegionCells(np.arange(100), 2e6, None),
        "empty": RegionCells(np.arange(0), 0, None),
    }
    result = AggregatorChain({"density": Density()}, TABLE.schema).run(
        replace(TABLE, regions=regions, tissue_area_px2=8e6)
    )
    name, is_stromal = "density_stromal_per_mm2", TABLE["class"] == 2
    assert result.image[name] == is_stromal.sum() / 2
    assert result.regions["first"][name] == is_stromal[:100].sum() / 0.5
    assert result.regions["empty"][name] is None


def test_gating_runs_first_and_supplies_classes():
    schema = CellSchema(TABLE.schema.columns)
    chain = AggregatorChain({"density": Density(), "gating": Gating()}, schema)
    assert chain.schema.classes == ("cd3+", "other")
    values = chain.run(replace(TABLE, schema=schema, tissue_area_px2=4e6)).image
    assert values["density_cd3+_per_mm2"] == values["count_cd3+"] == pytest.approx(180, rel=0.15)


def test_missing_classes_are_reported_without_a_table():
    with pytest.raises(CellflowError, match="proximity: it needs cell classes"):
        AggregatorChain({"proximity": Proximity()}, CellSchema())


def test_missing_pixel_size_is_an_error_unless_optional():
    with pytest.raises(ImageError, match=r"'density'.*--default-mpp"):
        AggregatorChain({"density": Density()}, TABLE.schema).check_pixel_size(None)
    chain = AggregatorChain({"density": Density()}, TABLE.schema, optional=["density"])
    assert list(chain.run(replace(TABLE, mpp=None)).image.values()) == [None] * 3


def test_duplicate_column_is_rejected():
    with pytest.raises(CellflowError, match="second produces the column 'group'"):
        AggregatorChain({"first": Constant(), "second": Constant()}, TABLE.schema)
    with pytest.raises(CellflowError, match="'score'"):
        AggregatorChain({"first": Constant()}, TABLE.schema, reserved=["score"])


@pytest.mark.parametrize(
    ("cells", "image", "message"),
    [
        ({}, {}, r"disagree on the cell columns \['group'\]"),
        ({"group": np.zeros(3)}, {}, r"shape \(3,\), expected \(600,\)"),
        ({"group": np.ones(600)}, {}, "indices from -1 to 0"),
        ({"group": np.zeros(600)}, {"extra": 1}, "'extra', which outputs"),
        ({"group": np.zeros(600)}, {"score": [1]}, "a number or have categories"),
    ],
)
def test_undeclared_result_names_the_stage(cells, image, message):
    chain = AggregatorChain({"constant": Constant(result=Aggregation(cells, image))}, TABLE.schema)
    with pytest.raises(StageError, match=f"constant: .*{message}"):
        chain.run(TABLE)


def test_contract_checks_detect_violations():
    class Careless(Aggregator):
        def outputs(self, schema):
            return AggregatorOutputs(image=[Column("max_x", "")])

        def aggregate(self, cells):
            cells["y"][:] = 0
            return Aggregation(image={"max_x": cells["x"].max() * cells.mpp})

    with pytest.raises(AssertionError) as error:
        check_stage(Careless, skip=["worker", "speed", "declared_outputs", "deterministic"])
    failed = [line.partition(":")[0] for line in str(error.value).splitlines()]
    assert failed == ["empty_input", "missing_inputs", "unchanged_input"]
