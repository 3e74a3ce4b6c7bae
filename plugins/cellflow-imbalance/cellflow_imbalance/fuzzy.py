"""IFROWANN: fuzzy-rough nearest neighbours with ordered weighted averages."""

from dataclasses import dataclass
from itertools import combinations
from typing import Any, ClassVar

import numpy as np
from scipy.spatial.distance import cdist
from scipy.special import expit
from sklearn.utils._param_validation import StrOptions

from cellflow.stages import stored_as
from cellflow_imbalance.base import Classifier, Dataset, fit_inverse_temperature
from cellflow_imbalance.code_matrices import build_one_vs_one, decode_probabilities

# Further exponential weights are below float32 precision.
EXPONENTIAL_TERMS = 24
# Linear weights over this many neighbours have about the same mean rank as exponential weights.
LINEAR_TERMS = 6
CALIBRATION_ROWS = 1000


@stored_as("fuzzy-imb", "ranges", "class_rows", "inverse_temperature")
@dataclass(kw_only=True, eq=False, repr=False)
class FuzzyRoughNeighbours(Classifier):
    """For each class pair, a row's membership in one class is its distance from the other.

    That distance is an ordered weighted average, nearest first, of the mean of |x - y| / range.

    Parameters
    ----------
    weighting : {"adaptive", "exponential", "linear"}
        "adaptive" is exponential for the smaller class, and linear for the larger class over
        enough neighbours to compensate for its higher density.
    random_state : int or None
    """

    max_rows = 50_000
    _parameter_constraints: ClassVar[dict[str, Any]] = {
        "weighting": [StrOptions({"adaptive", "exponential", "linear"})]
    }

    weighting: str = "adaptive"
    random_state: Any = None

    def _fit(self, data: Dataset) -> None:
        ranges, class_count = np.ptp(data.X, axis=0), len(self.classes_)
        self.ranges_ = np.where(ranges > 0, ranges, 1) * len(ranges)
        self.class_rows_ = [
            data.X[data.codes == code] / self.ranges_ for code in range(class_count)
        ]
        sample = data.limit_class_size(CALIBRATION_ROWS // class_count)
        margins = self._compute_margins(sample.X, training_codes=sample.codes)
        signs = build_one_vs_one(class_count)[:, sample.codes].T
        scores, is_positive = np.outer(margins[signs != 0], [0, 1]), signs[signs != 0] > 0
        self.inverse_temperature_ = fit_inverse_temperature(scores, is_positive.astype(int))

    def _predict_block(self, scaled: np.ndarray) -> np.ndarray:
        positive = expit(self.inverse_temperature_ * self._compute_margins(scaled))
        return decode_probabilities(build_one_vs_one(len(self.classes_)), positive)

    def _compute_margins(
        self, scaled: np.ndarray, training_codes: np.ndarray | None = None
    ) -> np.ndarray:
        """Return each pair's margin, from -1 to 1. A training row is not its own neighbour."""
        queries = scaled / self.ranges_
        by_class = [np.sort(cdist(queries, rows, "cityblock")) for rows in self.class_rows_]
        if training_codes is not None:
            for code, distances in enumerate(by_class):
                distances[training_codes == code, :-1] = distances[training_codes == code, 1:]
        margins = []
        for first, second in combinations(by_class, 2):
            to_first = self._average_distances(first, second.shape[1])
            to_second = self._average_distances(second, first.shape[1])
            margins.append((to_second - to_first) / (to_second + to_first + 1e-12))
        return np.column_stack(margins)

    def _average_distances(self, distances: np.ndarray, other_class_size: int) -> np.ndarray:
        size = distances.shape[1]
        if self.weighting == "linear":
            weights = np.arange(size, 0.0, -1)
        elif self.weighting == "adaptive" and size > other_class_size:
            weights = np.arange(min(size, round(LINEAR_TERMS * size / other_class_size)), 0.0, -1)
        else:
            weights = 0.5 ** np.arange(min(size, EXPONENTIAL_TERMS))
        return (distances[:, : len(weights)] * weights).sum(axis=1) / weights.sum()
