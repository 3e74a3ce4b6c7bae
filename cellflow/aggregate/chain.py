"""Run aggregators in sequence, and validate their results against their declarations."""

import math
from collections import ChainMap
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from cellflow.errors import CellflowError, ImageError, attribute_errors
from cellflow.stages import (
    Aggregation,
    Aggregator,
    AggregatorOutputs,
    CellSchema,
    CellTable,
    Column,
)

type ImageValue = float | int | str | None


class AggregatorChain:
    """Aggregators bound to a schema. Each one receives the cell columns of those before it.

    Parameters
    ----------
    stages : mapping of str to Aggregator
        The aggregators by name, in order. Those that assign classes are moved to the front.
    schema : CellSchema
        The cell table before aggregation.
    optional : sequence of str
        The names of aggregators that the user did not ask for. They give nulls for an image
        without a pixel size, where the others reject it.
    reserved : sequence of str
        Column names that no aggregator may produce.
    added_classes : sequence of str
        Classes that only the user assigns. They follow the others, if the cells have any.

    Attributes
    ----------
    outputs : AggregatorOutputs
        The declarations of all aggregators.
    input_schema, schema : CellSchema
        The cell table before and after aggregation.

    Raises
    ------
    CellflowError
        If an aggregator cannot work with the schema, or a column name is not unique.
    """

    def __init__(
        self,
        stages: Mapping[str, Aggregator],
        schema: CellSchema,
        *,
        optional: Sequence[str] = (),
        reserved: Sequence[str] = (),
        added_classes: Sequence[str] = (),
    ) -> None:
        self._added_classes = added_classes
        self.stages = dict(sorted(stages.items(), key=lambda item: not item[1].assigns_classes))
        self.input_schema = self.schema = self._add_classes(schema)
        self.outputs, self._optional = AggregatorOutputs(), optional
        self._declarations: dict[str, tuple[CellSchema, AggregatorOutputs]] = {}
        for name, stage in self.stages.items():
            try:
                outputs = stage.outputs(self.schema)
            except CellflowError as error:
                raise CellflowError(f"{name}: {error}") from None
            except Exception:
                with attribute_errors(name):
                    raise
            self._add_outputs(name, outputs, reserved)

    def _add_classes(self, schema: CellSchema) -> CellSchema:
        if not schema.classes:
            return schema
        classes = tuple(dict.fromkeys([*schema.classes, *self._added_classes]))
        return replace(schema, categories={**schema.categories, "class": classes})

    def _add_outputs(self, name: str, outputs: AggregatorOutputs, reserved: Sequence[str]) -> None:
        schema, previous = self.schema, self.outputs
        for columns, existing in (
            (outputs.cells, [*schema.columns, *schema.categories]),
            (outputs.image, _list_names(previous.image)),
            (outputs.regions, _list_names(previous.regions)),
        ):
            used = {*existing, *reserved}
            for column in _list_names(columns):
                if column in used:
                    raise CellflowError(f"{name} produces the column '{column}', which exists")
                used.add(column)
        self._declarations[name] = schema, outputs
        names = _list_names(outputs.cells)
        numeric = [key for key in names if key not in outputs.categories]
        categories = {key: tuple(outputs.categories[key]) for key in names if key not in numeric}
        schema = CellSchema((*schema.columns, *numeric), {**schema.categories, **categories})
        self.schema = self._add_classes(schema)
        self.outputs = AggregatorOutputs(
            (*previous.cells, *outputs.cells),
            (*previous.image, *outputs.image),
            (*previous.regions, *outputs.regions),
            {**previous.categories, **outputs.categories},
        )

    def check_pixel_size(self, mpp: float | None) -> None:
        """Raise `ImageError` if `mpp` is None and a requested aggregator needs it."""
        for name, stage in self.stages.items():
            if mpp is None and stage.needs_mpp and name not in self._optional:
                raise ImageError(
                    f"the aggregator '{name}' works in micrometres and the image has no pixel "
                    "size; give it with --default-mpp or in a manifest's mpp column"
                )

    def run(self, table: CellTable, corrected_classes: np.ndarray | None = None) -> Aggregation:
        """Return a value for every declared column.

        Cell columns are float32, or int16 indices if categorical. Other values are JSON values,
        with None for NaN.

        If an aggregator assigns the classes, `corrected_classes` replaces them for the later ones:
        it has an index into `schema.classes` for each corrected cell, and otherwise -1. If it
        leaves all cells unclassified, the later ones give nulls instead of counts of 0.
        """
        self.check_pixel_size(table.mpp)
        cells: dict[str, np.ndarray] = {}
        image: dict[str, ImageValue] = {}
        regions: dict[str, dict[str, ImageValue]] = {name: {} for name in table.regions}
        outlines: dict[str, Any] = {}
        columns = ChainMap({}, cells, table.columns)  # type: ignore[arg-type]
        is_unclassified = False
        for name, stage in self.stages.items():
            schema, outputs = self._declarations[name]
            with attribute_errors(name):
                if is_unclassified or (table.mpp is None and stage.needs_mpp):
                    result = _make_null_result(outputs, len(table))
                else:
                    inputs = replace(table, schema=schema, columns=columns, image_values=image)
                    result = stage.aggregate(inputs)
                cells |= _convert_cell_columns(result.cells, outputs, len(table))
                image |= _convert_values(result.image, outputs.image, outputs)
                for region, values in regions.items():
                    values |= _convert_values(
                        result.regions.get(region, {}), outputs.regions, outputs
                    )
                outlines |= {
                    key: area for key, area in result.outlines.items() if not area.is_empty
                }
            if "class" in outputs.categories and len(table):
                is_unclassified = bool((cells["class"] < 0).all())
                if corrected_classes is not None:
                    is_corrected = corrected_classes >= 0
                    columns["class"] = np.where(is_corrected, corrected_classes, cells["class"])
        return Aggregation(cells, image, regions, outlines)


def _list_names(columns: Sequence[Column]) -> list[str]:
    return [column.name for column in columns]


def _make_null_result(outputs: AggregatorOutputs, row_count: int) -> Aggregation:
    nulls = {
        name: -1 if name in outputs.categories else np.nan for name in _list_names(outputs.cells)
    }
    return Aggregation({name: np.full(row_count, null) for name, null in nulls.items()})


def _convert_cell_columns(
    columns: Mapping[str, Any], outputs: AggregatorOutputs, row_count: int
) -> dict[str, np.ndarray]:
    names = _list_names(outputs.cells)
    if mismatched := sorted(set(columns) ^ set(names)):
        raise ValueError(f"aggregate() and outputs() disagree on the cell columns {mismatched}")
    converted = {}
    for name in names:
        values, labels = np.asarray(columns[name]), outputs.categories.get(name)
        if values.shape != (row_count,):
            raise ValueError(f"'{name}' has the shape {values.shape}, expected {(row_count,)}")
        if labels is not None and not np.isin(values, np.arange(-1, len(labels))).all():
            raise ValueError(f"'{name}' must hold indices from -1 to {len(labels) - 1}")
        converted[name] = values.astype(np.float32 if labels is None else np.int16, copy=False)
    return converted


def _convert_values(
    values: Mapping[str, Any], columns: Sequence[Column], outputs: AggregatorOutputs
) -> dict[str, ImageValue]:
    converted: dict[str, ImageValue] = dict.fromkeys(_list_names(columns))
    for name, value in values.items():
        if name not in converted:
            raise ValueError(f"aggregate() returned '{name}', which outputs() does not declare")
        value = value.item() if isinstance(value, np.generic) else value
        if name in outputs.categories:
            if value not in (None, *outputs.categories[name]):
                raise ValueError(f"'{name}' must be one of its categories, got {value!r:.80}")
        elif not isinstance(value, float | int | None):
            raise ValueError(f"'{name}' must be a number or have categories, got {value!r:.80}")
        value = int(value) if isinstance(value, bool) else value
        converted[name] = None if isinstance(value, float) and not math.isfinite(value) else value
    return converted
