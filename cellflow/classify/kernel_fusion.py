"""Classifiers for descriptors of very different widths, such as an embedding and shape features."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from cellflow.classify.base import FRACTION, TrainingData
from cellflow.classify.calibration import softmax
from cellflow.classify.kernel_elm import KernelELM, fit_kernel_elm
from cellflow.classify.model_selection import get_candidates
from cellflow.classify.reduction import PCA_CONSTRAINTS, PCAClassifier
from cellflow.classify.svm import SVM
from cellflow.stages import stored_as

WIDTH_POWERS = 0.0, 0.5, 1.0


@stored_as("kernel-fusion", "scaler", "outputs")
@dataclass(kw_only=True, eq=False, repr=False)
class KernelFusion(PCAClassifier):
    """A kernel ELM on a weighted sum of Gaussian kernels, one for each descriptor.

    Parameters
    ----------
    components : int
        A descriptor with more columns is reduced to this many by PCA.
    width_power : float or None
        A kernel's weight is its descriptor's column count to this power.
    C, gamma : float or None
        As in `kernel-elm`. None cross-validates these and `width_power`, which is less accurate
        than the defaults on a few hundred rows.
    column_groups : list of list of int, or None
        The column indices of each descriptor.
    class_weight : "balanced", dict or None
    random_state : int or None
    """

    max_rows = KernelELM.max_rows
    _parameter_constraints: ClassVar[dict[str, Any]] = {
        **KernelELM._parameter_constraints,
        **PCA_CONSTRAINTS,
        "width_power": [FRACTION, None],
    }

    components: int = 256
    width_power: float | None = 0.3
    C: float | None = 4.0
    gamma: float | None = 0.7
    column_groups: list[list[int]] | None = None
    class_weight: str | dict[Any, float] | None = "balanced"
    random_state: Any = None

    def _fit(self, data: TrainingData) -> None:
        slices = self.scaler_.get_output_slices()
        widths = np.array([len(projection.columns) for projection in self.scaler_.projections])
        powers = get_candidates(self.width_power, WIDTH_POWERS if len(slices) > 1 else [0.0])
        mixtures = [widths**power / (widths**power).sum() for power in powers]
        self.outputs_ = fit_kernel_elm(self._scale_data(data), slices, mixtures, self.C, self.gamma)

    def _predict_block(self, scaled: np.ndarray) -> np.ndarray:
        pairs = zip(self.outputs_, self.scaler_.get_output_slices(), strict=True)
        return softmax(np.sum([output(scaled[:, columns]) for output, columns in pairs], axis=0))


@stored_as("pca-svm")
@dataclass(kw_only=True, eq=False, repr=False)
class PCASVM(PCAClassifier, SVM):
    """An `svm` after PCA of each descriptor in `column_groups` to at most `components` columns."""

    _parameter_constraints: ClassVar[dict[str, Any]] = {
        **SVM._parameter_constraints,
        **PCA_CONSTRAINTS,
    }

    components: int = 256
    column_groups: list[list[int]] | None = None
