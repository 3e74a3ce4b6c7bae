"""Classifiers that resample the training rows with imbalanced-learn, then fit a learner."""

from typing import Any, ClassVar

import numpy as np
from imblearn.over_sampling import ADASYN, SMOTE, BorderlineSMOTE, RandomOverSampler
from imblearn.under_sampling import EditedNearestNeighbours, RandomUnderSampler, TomekLinks
from sklearn.metrics import pairwise_distances_argmin

from cellflow.stages import stored_as
from cellflow_imbalance.base import Dataset, MetaClassifier, fit_learner

SMOTE_NEIGHBOURS = 5


def oversample_classes(data: Dataset, sampler_class: type = SMOTE) -> Dataset:
    """Oversample each class to the size of the largest.

    A synthetic row joins the group of the nearest real row. Otherwise the learner's inner
    cross-validation would test on near duplicates of its training rows, and favour overfitting.
    """
    data, size = data.with_groups(), data.class_counts.max()
    blocks, source_rows = [data.X], [np.arange(len(data.X))]
    for code in np.flatnonzero(data.class_counts < size).tolist():
        blocks.append(_generate_rows(data, code, size, sampler_class))
        real_rows = np.flatnonzero(data.codes == code)
        source_rows.append(real_rows[pairwise_distances_argmin(blocks[-1], data.X[real_rows])])
    sources = data.select_rows(np.concatenate(source_rows))
    return Dataset(np.concatenate(blocks), sources.codes, sources.groups, data.seed)


def _generate_rows(data: Dataset, code: int, size: int, sampler_class: Any) -> np.ndarray:
    neighbour_count = min(SMOTE_NEIGHBOURS, int(data.class_counts[code]) - 1)
    if neighbour_count == 0:
        sampler_class = RandomOverSampler
    sampler = sampler_class(sampling_strategy={code: size}, random_state=data.seed)
    limits = {
        "k_neighbors": neighbour_count,
        "n_neighbors": neighbour_count,
        "m_neighbors": min(2 * SMOTE_NEIGHBOURS, len(data.X) - 1),
    }
    sampler.set_params(**{key: limits[key] for key in limits.keys() & sampler.get_params()})
    try:
        synthetic = sampler.fit_resample(data.X, data.codes)[0][len(data.X) :]
    except RuntimeError, ValueError:
        if sampler_class is SMOTE:
            raise
        synthetic = data.X[:0]
    # ADASYN and Borderline-SMOTE generate nothing for a class with no neighbour in another class.
    return synthetic if len(synthetic) else _generate_rows(data, code, size, SMOTE)


def undersample_classes(data: Dataset, sampler: Any) -> Dataset:
    """Return the rows that `sampler` selects, and all rows of any class that it would remove."""
    sampler.fit_resample(data.X, data.codes)
    selected = np.isin(np.arange(len(data.X)), sampler.sample_indices_)
    return data.select_rows(selected | ~np.isin(data.codes, data.codes[selected]))


@stored_as("imbalance/resampler", "resampled_counts", "learner")
class _Resampler(MetaClassifier):
    def _fit(self, data: Dataset) -> None:
        resampled = self._resample(data)
        self.resampled_counts_ = resampled.class_counts
        self.learner_ = fit_learner(self.learner, self.learner_params, resampled)

    def _resample(self, data: Dataset) -> Dataset:
        raise NotImplementedError

    def _predict_block(self, scaled: np.ndarray) -> np.ndarray:
        return self.learner_.predict_proba(scaled)


@stored_as("smote")
class Smote(_Resampler):
    """Oversamples by interpolating between neighbours of the same class."""

    sampler_class: ClassVar[type] = SMOTE

    def _resample(self, data: Dataset) -> Dataset:
        return oversample_classes(data, self.sampler_class)

    def _count_learner_rows(self, class_counts: np.ndarray) -> int:
        return len(class_counts) * class_counts.max()


@stored_as("borderline-smote")
class BorderlineSmote(Smote):
    """SMOTE from the rows near a class boundary."""

    sampler_class = BorderlineSMOTE


@stored_as("adasyn")
class Adasyn(Smote):
    """SMOTE in proportion to the fraction of a row's neighbours that are in other classes."""

    sampler_class = ADASYN


@stored_as("random-over")
class RandomOver(Smote):
    """Oversamples by repeating rows of the smaller classes."""

    sampler_class = RandomOverSampler


@stored_as("random-under")
class RandomUnder(_Resampler):
    """Undersamples every class to the size of the smallest."""

    def _resample(self, data: Dataset) -> Dataset:
        return undersample_classes(data, RandomUnderSampler(random_state=data.seed))

    def _count_learner_rows(self, class_counts: np.ndarray) -> int:
        return len(class_counts) * class_counts.min()


@stored_as("tomek-links")
class TomekLinkRemoval(_Resampler):
    """Removes mutual nearest neighbours of different classes, except in the smallest class."""

    def _resample(self, data: Dataset) -> Dataset:
        return undersample_classes(data, TomekLinks())


@stored_as("enn")
class EditedNeighbours(_Resampler):
    """Removes rows with another class among their three nearest, except in the smallest class."""

    def _resample(self, data: Dataset) -> Dataset:
        sampler = EditedNearestNeighbours(n_neighbors=min(3, len(data.X) - 1))
        return undersample_classes(data, sampler)
