"""Reduce wide descriptors by PCA. A descriptor is the group of columns of one extractor."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Self

import numpy as np

from cellflow.classify.base import Classifier, make_integer_range, multiply_stably
from cellflow.classify.scaling import Scaler, sample_rows
from cellflow.stages import stored_as

SAMPLE_ROWS = 2000
MIN_VARIANCE = 1e-6
PCA_CONSTRAINTS = {
    "components": [make_integer_range(1, SAMPLE_ROWS)],
    "column_groups": [list, tuple, None],
}


@stored_as("core/projection", "columns", "axes")
@dataclass(frozen=True)
class Projection:
    """A descriptor's column indices, and its principal `axes` if it is reduced."""

    columns: np.ndarray
    axes: np.ndarray | None

    @classmethod
    def fit(cls, scaled: np.ndarray, columns: np.ndarray, component_count: int) -> Self:
        if len(columns) <= component_count:
            return cls(columns, None)
        return cls(columns, fit_principal_axes(scaled[:, columns], component_count))

    @property
    def output_width(self) -> int:
        return len(self.columns) if self.axes is None else self.axes.shape[1]

    def transform(self, scaled: np.ndarray) -> np.ndarray:
        selected = scaled[:, self.columns]
        return selected if self.axes is None else multiply_stably(selected, self.axes)


def fit_principal_axes(centred: np.ndarray, component_count: int) -> np.ndarray:
    """Return the leading axes, scaled by one factor so that the mean component variance is 1.

    Whitening would give the noisy trailing components as much weight as the first.
    """
    from sklearn.decomposition import PCA

    if centred.var(axis=0).max() <= MIN_VARIANCE:
        return np.zeros((centred.shape[1], 1), np.float32)
    pca = PCA(min(component_count, *centred.shape), random_state=0).fit(centred.astype(float))
    variances = pca.singular_values_**2 / len(centred)
    selected = variances > MIN_VARIANCE
    return (pca.components_[selected].T / np.sqrt(variances[selected].mean())).astype(np.float32)


@stored_as("core/pca-scaler", "projections")
@dataclass(frozen=True)
class PCAScaler(Scaler):
    """Scales the columns, then concatenates the descriptors' projections."""

    projections: list[Projection]

    @classmethod
    def fit_groups(cls, X: np.ndarray, groups: list[np.ndarray], component_count: int) -> Self:
        X = sample_rows(X, SAMPLE_ROWS)
        scaler = Scaler.fit(X)
        scaled = scaler.transform(X)
        projections = [Projection.fit(scaled, columns, component_count) for columns in groups]
        return cls(**vars(scaler), projections=projections)

    def get_output_slices(self) -> list[slice]:
        """Return each descriptor's columns in the output of `transform`."""
        ends = np.cumsum([0, *(projection.output_width for projection in self.projections)])
        return [slice(start, end) for start, end in pairwise(ends.tolist())]

    def transform(self, X: np.ndarray) -> np.ndarray:
        starts = range(0, max(len(X), 1), SAMPLE_ROWS)
        blocks = (Scaler.transform(self, X[start : start + SAMPLE_ROWS]) for start in starts)
        return np.block([[p.transform(block) for p in self.projections] for block in blocks])


class PCAClassifier(Classifier):
    """A classifier whose input is at most `components` principal components of each descriptor."""

    components: int
    column_groups: list[list[int]] | None

    def _fit_scaler(self, X: np.ndarray) -> PCAScaler:
        groups = parse_column_groups(self.column_groups, X.shape[1])
        return PCAScaler.fit_groups(X, groups, self.components)


def parse_column_groups(groups: list[list[int]] | None, column_count: int) -> list[np.ndarray]:
    """Validate each descriptor's column indices. None is one descriptor of all columns."""
    arrays = [np.asarray(columns) for columns in groups or [list(range(column_count))]]
    for columns in arrays:
        is_index_array = columns.ndim == 1 and columns.dtype.kind in "iu"
        if not is_index_array or not np.isin(columns, np.arange(column_count)).all():
            raise ValueError(
                f"column_groups must be lists of column indices from 0 to {column_count - 1}, "
                f"got {columns.tolist()}"
            )
    return arrays
