"""Novelty detection with a one-class SVM fitted on normal cells."""

from dataclasses import dataclass
from typing import Any, ClassVar, Self

import numpy as np
from scipy.special import expit
from sklearn.svm import OneClassSVM
from sklearn.utils import Tags

from cellflow.classify.base import FRACTION, POSITIVE, RANDOM_STATE, Classifier
from cellflow.classify.kernels import Kernel, KernelExpansion
from cellflow.classify.model_selection import draw_validation_sample
from cellflow.classify.scaling import Scaler
from cellflow.stages import stored_as

SAMPLE_ROWS = 4000
UNUSUAL = "unusual"


@stored_as("one-class", "scaler", "is_normal", "class_fractions", "density", "threshold", "slope")
@dataclass(kw_only=True, eq=False, repr=False)
class OneClass(Classifier):
    """A one-class SVM on the normal classes.

    The other classes divide the outlier probability in proportion to their row counts. If there
    are none, the class "unusual" is added.

    Parameters
    ----------
    normal : label, list of labels, or None
        The normal classes. None is the most frequent class.
    false_alarms : float
        The expected fraction of unseen normal rows that are classified as outliers.
    gamma : float
        As in `svm`.
    random_state : int or None
    """

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        "normal": [str, int, list, tuple, None],
        "false_alarms": [FRACTION],
        "gamma": [POSITIVE],
        **RANDOM_STATE,
    }

    normal: Any = None
    false_alarms: float = 0.05
    gamma: float = 1.0
    random_state: Any = None

    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        """Fit the scaling and the SVM on the normal rows. See `Classifier.fit`."""
        data = self._validate_training_data(X, y, groups, min_classes=1)
        rows = np.flatnonzero(self._partition_classes(np.bincount(data.codes))[data.codes])
        if len(rows) < 2:
            raise ValueError("OneClass needs two or more normal rows, got 1 sample")
        groups = None if data.groups is None else data.groups[rows]
        codes, weights = np.zeros(len(rows), int), np.ones(len(rows))
        sample = draw_validation_sample(codes, groups, weights, 5, SAMPLE_ROWS, data.rng)
        self.scaler_ = Scaler.fit(data.X[rows[sample.rows]])
        scaled = self._scale(data.X[rows[sample.rows]])
        held_out = np.concatenate(
            [
                _compute_anomaly_scores(self._fit_density(scaled[train]), scaled[test])
                for train, test in sample.iterate_splits()
            ]
        )
        self.density_ = self._fit_density(scaled)
        self.threshold_ = float(np.quantile(held_out, 1 - self.false_alarms))
        self.slope_ = float(4 / max(held_out.std(), 1e-3))
        return self

    def score_samples(self, X: Any) -> np.ndarray:
        """Return the logit that each row is normal. Outliers have the lowest values."""
        blocks = self._iterate_scaled_blocks(self._validate_rows(X))
        return np.concatenate([np.empty(0), *map(self._compute_logits, blocks)])

    def _compute_logits(self, scaled: np.ndarray) -> np.ndarray:
        return self.slope_ * (self.threshold_ - _compute_anomaly_scores(self.density_, scaled))

    def _predict_block(self, scaled: np.ndarray) -> np.ndarray:
        fractions, is_normal = self.class_fractions_, self.is_normal_
        # With this offset, the largest normal and abnormal classes tie at the threshold.
        offset = np.log(fractions[~is_normal].max() / fractions[is_normal].max())
        p_normal = expit(self._compute_logits(scaled) + offset)[:, None]
        return np.where(is_normal, p_normal, 1 - p_normal) * fractions

    def _fit_density(self, scaled: np.ndarray) -> KernelExpansion:
        kernel = Kernel(self.gamma)
        svm = OneClassSVM(kernel="precomputed", nu=0.5).fit(kernel.compute_gram(scaled))
        coefficients = svm.dual_coef_.T / svm.dual_coef_.sum()
        return KernelExpansion.from_rows(kernel, scaled[svm.support_], coefficients, np.zeros(1))

    def _partition_classes(self, counts: np.ndarray) -> np.ndarray:
        """Set `is_normal_` and `class_fractions_`, and return which classes of y are normal."""
        is_normal = np.arange(len(counts)) == counts.argmax()
        if self.normal is not None:
            names = self.normal if isinstance(self.normal, list | tuple) else [self.normal]
            indices = [self._get_class_index("normal", name) for name in names]
            is_normal = np.isin(range(len(counts)), indices)
        self.is_normal_ = is_normal
        if is_normal.all():
            if not isinstance(self.classes_[0], str) or UNUSUAL in self.classes_:
                raise ValueError(
                    f"with one class or only normal classes, labels must be strings other than "
                    f"'{UNUSUAL}', got {self.classes_.tolist()}"
                )
            index = self.classes_.searchsorted(UNUSUAL)
            self.classes_ = np.array(sorted([*self.classes_, UNUSUAL]))
            self.is_normal_ = np.insert(is_normal, index, False)
            counts = np.insert(counts, index, 1)
        totals = np.bincount(self.is_normal_, counts)
        self.class_fractions_ = counts / totals[self.is_normal_.astype(int)]
        return is_normal

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.poor_score = True
        return tags


def _compute_anomaly_scores(density: KernelExpansion, scaled: np.ndarray) -> np.ndarray:
    return -np.log(density(scaled)[:, 0] + 1e-30)
