"""The contract checks of an aggregator."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from cellflow.aggregate.chain import AggregatorChain
from cellflow.aggregate.screening import CLASSES as BETHESDA_CLASSES
from cellflow.errors import CellflowError
from cellflow.stages import Aggregator, CellSchema, CellTable
from cellflow.testing.base import (
    CheckSkipped,
    StageChecks,
    TimedTask,
    assert_contract,
    measure_throughput,
)

_CLASSES = "epithelial", "inflammatory", "stromal"
_CELL_COUNT, _MPP, _AREA_PER_CELL_PX2 = 600, 0.5, 800


def generate_cell_table(cell_count: int = _CELL_COUNT) -> CellTable:
    """Return random cells with the classes of `tissue-cells`, a size, a DAB score and a marker."""
    rng, size = np.random.default_rng(0), int((max(cell_count, 1) * _AREA_PER_CELL_PX2) ** 0.5)
    x, y = rng.uniform(0, size - 1, (2, cell_count))
    marker = rng.lognormal(np.where(rng.random(cell_count) < 0.3, 4, 2), 0.3)
    features = {
        "nucleus_area_um2": rng.lognormal(3.5, 0.3, cell_count),
        "nucleus_dab_positive": rng.random(cell_count) < 0.3,
        "nucleus_cd3_mean": marker,
        "nucleus_cd3_median": marker,
    }
    columns = {"x": x, "y": y} | {name: v.astype(np.float32) for name, v in features.items()}
    schema = CellSchema(tuple(columns), {"class": _CLASSES})
    columns["class"] = np.where(x < size / 2, 0, rng.integers(1, 3, cell_count)).astype(np.int16)
    return CellTable(schema, columns, _MPP, size, size, float(size**2))


def _generate_pap_table(cell_count: int) -> CellTable:
    """Return the cells of `generate_cell_table` with Bethesda classes and their probabilities."""
    table, rng = generate_cell_table(cell_count), np.random.default_rng(0)
    probabilities = rng.dirichlet(np.ones(len(BETHESDA_CLASSES)), cell_count).astype(np.float32)
    columns = {f"p_{name}": probabilities[:, index] for index, name in enumerate(BETHESDA_CLASSES)}
    schema = CellSchema((*table.schema.columns, *columns), {"class": BETHESDA_CLASSES})
    columns["class"] = probabilities.argmax(axis=1).astype(np.int16)
    return replace(table, schema=schema, columns={**table.columns, **columns})


def _run_aggregator(name: str, table: CellTable, stage: Aggregator) -> list[Any]:
    """Run with the validation of a real run, and return the results as comparable lists."""
    result = AggregatorChain({name: stage}, table.schema).run(table)
    outlines = [geometry.wkb for geometry in result.outlines.values()]
    return [list(result.cells.values()), list(result.image.values()), outlines]


class AggregatorChecks(StageChecks):
    CHECK_NAMES = (
        *("parameters", "declared_outputs", "empty_input", "one_cell", "missing_inputs"),
        *("deterministic", "unchanged_input", "worker", "speed"),
    )

    @functools.cached_property
    def table(self) -> CellTable:
        if not isinstance(self.example, CellTable | None):
            raise CellflowError("an aggregator takes no example file; in Python, pass a CellTable")
        return self._generate_table(_CELL_COUNT) if self.example is None else self.example

    def _generate_table(self, cell_count: int) -> CellTable:
        """Return the first synthetic table whose schema `outputs` accepts, or skip the check."""
        stage, errors = self.stage, []
        for generate in generate_cell_table, _generate_pap_table:
            table = generate(cell_count)
            try:
                stage.outputs(table.schema)
            except CellflowError as error:
                errors.append(error)
            else:
                return table
        raise CheckSkipped(f"outputs() rejects the synthetic tables: {errors[0]}")

    def make_task(self) -> Callable[[Any], Any]:
        return functools.partial(_run_aggregator, self.name, self._select_rows(slice(None)))

    def _select_rows(self, rows: slice) -> CellTable:
        columns = {name: values[rows].copy() for name, values in self.table.columns.items()}
        return replace(
            self.table, columns=columns, regions={} if rows.stop is not None else self.table.regions
        )

    def check_declared_outputs(self) -> None:
        """It declares at least one column, and returns what it declares."""
        cell_columns, image_values, _ = self.reference_results
        has_region_columns = self.stage.outputs(self.table.schema).regions
        assert_contract(
            cell_columns or image_values or has_region_columns, "outputs() declares no column"
        )

    def check_empty_input(self) -> None:
        """It accepts an image without cells, and features that are all NaN."""
        _run_aggregator(self.name, self._select_rows(slice(0)), self.stage)
        table = self._select_rows(slice(None))
        for name in set(table.schema.columns) - {"x", "y"}:
            table[name][:] = np.nan
        _run_aggregator(self.name, table, self.stage)

    def check_one_cell(self) -> None:
        """It accepts an image with one cell, in which other classes are absent."""
        _run_aggregator(self.name, self._select_rows(slice(1)), self.stage)

    def check_missing_inputs(self) -> None:
        """Without classes, features or a pixel size it works, or declares that it cannot."""
        table = self._select_rows(slice(None))
        numeric = {name: table[name] for name in table.schema.columns}
        variants = [
            replace(table, schema=CellSchema(table.schema.columns), columns=numeric),
            replace(table, schema=CellSchema(), columns={name: table[name] for name in "xy"}),
        ]
        for variant in variants if self.stage.needs_mpp else [*variants, replace(table, mpp=None)]:
            try:
                self.stage.outputs(variant.schema)
            except CellflowError:
                continue
            _run_aggregator(self.name, variant, self.stage)

    def check_unchanged_input(self) -> None:
        """It does not modify the columns, which later aggregators also read."""
        table = self._select_rows(slice(None))
        before = [values.tobytes() for values in table.columns.values()]
        _run_aggregator(self.name, table, self.stage)
        assert_contract(
            before == [values.tobytes() for values in table.columns.values()],
            "it modified a column of the table; work on a copy",
        )

    def check_speed(self) -> str:
        """Its time is about linear in the number of cells, at a constant density."""
        if self.example is not None:
            raise CheckSkipped("it is timed only on the synthetic table")

        def make_timed_task(scale: int) -> TimedTask:
            table = self._generate_table(5 * _CELL_COUNT * scale)
            return functools.partial(_run_aggregator, self.name, table, self.stage), len(table)

        return measure_throughput(make_timed_task, "cells")
