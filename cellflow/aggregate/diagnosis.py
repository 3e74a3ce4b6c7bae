"""The `diagnosis` aggregator: a slide classifier on the pooled cells of an image."""

import base64
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from pydantic import BaseModel, ConfigDict, Field

from cellflow.errors import CellflowError
from cellflow.stages import (
    Aggregation,
    Aggregator,
    AggregatorOutputs,
    CellSchema,
    CellTable,
    Column,
)

MAX_CANDIDATES = 512
# Each cell scorer is pooled as the mean of this many of its highest scores.
TOP_COUNTS = (1, 3, 10, 30)
_GRID_UM, _GRID_PX = 50, 100


class CellScorer(BaseModel):
    """Linear scores of a cell's evidence for each diagnosis, against the reference diagnosis.

    A column `x` is standardized as `arcsinh((x - median) * gain)`, with 0 for a missing value.
    `weights` has a row per column, and `bias` a value per diagnosis but the reference.
    """

    model_config = ConfigDict(frozen=True, extra="forbid")

    median: list[float]
    gain: list[float]
    weights: list[list[float]]
    bias: list[float]

    def standardize_values(self, values: np.ndarray, columns: Any = slice(None)) -> np.ndarray:
        median, gain = (np.array(each, np.float32)[columns] for each in (self.median, self.gain))
        return np.nan_to_num(np.arcsinh((values - median) * gain), posinf=0, neginf=0)

    def pool_scores(self, candidates: np.ndarray) -> np.ndarray:
        """Return the means of the highest scores, and of all, for one image's candidate rows."""
        scores = (
            self.standardize_values(candidates) @ np.array(self.weights, np.float32) + self.bias
        )
        scores = -np.sort(-scores, axis=0)
        return np.concatenate([scores[:count].mean(axis=0) for count in (*TOP_COUNTS, None)])


class Diagnosis(Aggregator):
    """Predicts an image's diagnosis. `cellflow train` on `image,diagnosis` sets its parameters."""

    diagnoses: tuple[str, ...] = Field((), description="The diagnoses, in the classifier's order")
    positive: tuple[str, ...] = Field((), description="The diagnoses that count as disease")
    columns: tuple[str, ...] = Field((), description="The cell columns that are pooled")
    classes: tuple[str, ...] = Field((), description="The cell classes that are pooled")
    values: tuple[str, ...] = Field((), description="The earlier aggregators' values that are read")
    micrometres: bool = Field(False, description="Whether it was trained with pixel sizes")
    scorer: CellScorer | None = Field(None, description="The fitted cell scorer")
    classifier: str = Field("", description="The fitted classifier, serialized as base64")

    @property
    def needs_mpp(self) -> bool:  # type: ignore[override]
        return self.micrometres

    @property
    def statistic_count(self) -> int:
        """The length of the statistics from `pool_cells`."""
        return (
            2 * len(self.columns)
            + len(self.classes)
            + 2
            + len(self.classes) ** 2
            + len(self.values)
        )

    def load_estimator(self) -> Any:
        """Deserialize `classifier`, once per process."""
        return _load_estimator(self.classifier)

    def outputs(self, schema: CellSchema) -> AggregatorOutputs:
        if self.scorer is None:
            raise CellflowError(
                "it must be trained: run cellflow train on a table of image,diagnosis, and give "
                "the result as --model"
            )
        if missing := [name for name in self.columns if name not in schema.columns]:
            raise CellflowError(f"it was trained on the column '{missing[0]}', which is missing")
        if self.classes != schema.classes[: len(self.classes)]:  # the user may have added others
            raise CellflowError(f"it was trained on the cell classes {', '.join(self.classes)}")
        return AggregatorOutputs(
            cells=[Column("diagnosis_score", "The cell's evidence for a positive diagnosis")],
            image=[
                Column("predicted_diagnosis", "The slide classifier's diagnosis"),
                *(Column(f"p_{name}", f"The probability of {name}") for name in self.diagnoses),
                Column("diagnosis_score", "The probability of a positive diagnosis"),
            ],
            categories={"predicted_diagnosis": self.diagnoses},
        )

    def aggregate(self, cells: CellTable) -> Aggregation:
        scorer = self.scorer
        assert scorer is not None
        scores = np.tile(np.array(scorer.bias, np.float32), (len(cells), 1))
        for index, name in enumerate(self.columns):
            values = scorer.standardize_values(cells[name], index)
            scores += values[:, None] * np.array(scorer.weights[index], np.float32)
        columns = {"diagnosis_score": scores.max(axis=1)}
        if not len(cells):
            return Aggregation(columns)
        statistics, candidates = self.pool_cells(cells)
        inputs = np.concatenate([statistics, scorer.pool_scores(candidates)], dtype=np.float32)
        estimator = self.load_estimator()
        probabilities = dict(
            zip(self.diagnoses, estimator.predict_proba(inputs[None])[0], strict=True)
        )
        image = {
            "predicted_diagnosis": str(estimator.predict(inputs[None])[0]),
            **{f"p_{name}": value for name, value in probabilities.items()},
            "diagnosis_score": sum(probabilities[name] for name in self.positive),
        }
        return Aggregation(columns, image)

    def pool_cells(self, cells: CellTable) -> tuple[np.ndarray, np.ndarray]:
        """Return the statistics of an image that has cells, and its candidate cells' rows.

        The statistics are each column's mean, each column's standard deviation, each class's
        fraction, the spatial values and `values`. The candidates are all cells if there are few;
        otherwise half are the image's most extreme cells, and half are evenly spaced.
        """
        means, deviations = np.full((2, len(self.columns)), np.nan)
        extremeness = np.zeros(len(cells), np.float32)
        for index, name in enumerate(self.columns):
            values = cells[name]
            if len(finite := values[np.isfinite(values)]):
                means[index], deviations[index] = finite.mean(dtype=float), finite.std(dtype=float)
                z_scores = (values - means[index]) / (deviations[index] or 1)
                extremeness += np.nan_to_num(z_scores, posinf=0, neginf=0) ** 2
        rows = np.argsort(-extremeness, kind="stable")
        if len(rows) > MAX_CANDIDATES:
            spaced = np.linspace(0, len(rows) - 1, MAX_CANDIDATES // 2).astype(int)
            rows = np.union1d(rows[: MAX_CANDIDATES // 2], spaced)
        candidates = np.stack([cells[name][rows] for name in self.columns], axis=1, dtype="f4")
        fractions = cells.count_classes()[: len(self.classes)] / len(cells) if self.classes else []
        grid_px = _GRID_UM / cells.mpp if self.micrometres and cells.mpp else _GRID_PX
        spatial = _compute_spatial_values(cells, grid_px, len(self.classes))
        if missing := [name for name in self.values if name not in cells.image_values]:
            raise ValueError(f"it was trained on the image value '{missing[0]}', which is missing")
        values = np.array([cells.image_values[name] for name in self.values], float)
        return np.concatenate([means, deviations, fractions, spatial, values]), candidates

    def group_columns(self, cell_groups: Sequence[Sequence[int]]) -> list[list[int]]:
        """Return the classifier's input columns by kind, given those of each cell extractor."""
        count, class_count = len(self.columns), len(self.classes)
        spatial_count = 2 + class_count**2 + len(self.values)
        score_count = (len(TOP_COUNTS) + 1) * len(self.positive)
        ends = np.cumsum([2 * count, class_count, spatial_count, score_count]).tolist()
        groups = [[*group, *(count + index for index in group)] for group in cell_groups]
        return list(
            filter(None, [*groups, *(list(range(*pair)) for pair in itertools.pairwise(ends))])
        )


def _compute_spatial_values(cells: CellTable, grid_px: float, class_count: int) -> np.ndarray:
    """Describe each cell's square of a grid: the mean and standard deviation of its log cell
    count, and for each pair of classes the second's mean fraction around the first.
    """
    x, y = ((np.maximum(cells[axis], 0) / grid_px).astype(np.int64) for axis in "xy")
    _, squares, counts = np.unique(y * (x.max() + 1) + x, return_inverse=True, return_counts=True)
    log_counts = np.log(counts)[squares]
    mixing = np.empty((0, 0))
    if class_count:
        keys = (squares * class_count + cells["class"])[cells["class"] < class_count]
        by_class = np.bincount(keys, minlength=len(counts) * class_count).reshape(-1, class_count)
        mixing = by_class.T @ (by_class / counts[:, None]) / by_class.sum(axis=0).clip(1)[:, None]
    return np.r_[log_counts.mean(), log_counts.std(), mixing.ravel()]


@functools.lru_cache(maxsize=2)
def _load_estimator(encoded: str) -> Any:
    from cellflow.classify import storage

    return storage.loads(base64.b64decode(encoded))
