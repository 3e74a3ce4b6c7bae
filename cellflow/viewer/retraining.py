"""Fits a classifier on the stored features of the labelled cells, and previews its classes."""

import functools
import secrets
import tempfile
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from cellflow.errors import CellflowError
from cellflow.pipeline.model import Model, ModelCard, predict
from cellflow.pipeline.training_calibration import summarize_training_images
from cellflow.report import drift
from cellflow.runner.tasks.worker_config import restore_pipeline
from cellflow.store.corrections import NOT_A_CELL
from cellflow.store.records import ImageRecord
from cellflow.tables.class_names import format_names
from cellflow.training.config import ClassifierConfig
from cellflow.training.cross_validation import (
    FoldError,
    assign_folds,
    describe_folds,
    predict_out_of_fold,
)
from cellflow.training.datasets import resolution
from cellflow.training.datasets.samples import NO_CLASS, Samples
from cellflow.training.fitting import fit_classifier
from cellflow.training.scoring import replace_non_finite, score_predictions
from cellflow.viewer.cache import MemoryCache
from cellflow.viewer.cells import ImageCells, stack_columns
from cellflow.viewer.labelling import Labels

_FOLD_COUNT, _SEED = 3, 0
_GROUP_SIZE_PX = 512
_MAX_TRAINING_VALUES = 2**24
_PREDICTION_BATCH_ROWS = 4096
_MAX_REFERENCE_IMAGES = 50
_NOT_PREDICTED = -2
_PREDICTION_CACHE = MemoryCache(32 * 2**20)


class _SerialPool:
    """Runs cross-validation fits in this thread, instead of a `FitPool`."""

    def run(self, jobs: Sequence[Callable[[], Any]], *, values: int) -> list[Any]:
        return [job() for job in jobs]


class FeatureStore:
    """Caches the features of labelled cells, which can be spread over every row group."""

    def __init__(self) -> None:
        self._rows: dict[object, dict[int, np.ndarray]] = {}
        self._lock = threading.Lock()

    def read_features(
        self, cells: ImageCells, rows: Sequence[int], columns: tuple[str, ...]
    ) -> np.ndarray:
        """Return the features of ascending `rows`."""
        with self._lock:
            cached = self._rows.setdefault((cells.key, columns), {})
            if missing := [row for row in rows if row not in cached]:
                features = stack_columns(cells.table.take_rows(np.array(missing), columns))
                cached.update(zip(missing, features, strict=True))
            return np.array([cached[row] for row in rows], np.float32).reshape(-1, len(columns))


class TrainingSet:
    """The labelled cells of the images that have the run's current features."""

    def __init__(self, labels: Labels, features: FeatureStore) -> None:
        self.labels, self.cohort, self.notes = labels, labels.cohort, []
        if not labels.image_counts:
            raise CellflowError("there are no labels yet; label cells of two or more classes")
        self._resolved = resolved = restore_pipeline(self.cohort.description, self.cohort.directory)
        records = list(map(self.cohort.get_record, labels.image_counts))
        self.records = list(filter(self.has_features, records))
        if outdated := [record.image for record in records if not self.has_features(record)]:
            self.notes.append(
                f"Left out, because an earlier pipeline measured them: {format_names(outdated)}"
            )
        pipeline = replace(resolved.pipeline, aggregators=(), default_density=False, crops=None)
        self.pipeline = resolution.set_working_mpp(pipeline, {r.image: r.mpp for r in self.records})
        self.columns = tuple(resolution.select_pipeline_columns(self.pipeline))
        if not self.columns:
            raise CellflowError("the run has no features to train on; run again with --features")
        if labels.image_counts.total() * len(self.columns) > _MAX_TRAINING_VALUES:
            raise CellflowError(
                f"{labels.image_counts.total():,} labels of {len(self.columns)} features are too "
                "many for the viewer; use `cellflow train DIR`"
            )
        self.names: list[str] = []
        matrices, groups = [np.zeros((0, len(self.columns)), np.float32)], [np.zeros((0, 3), int)]
        for index, record in enumerate(self.records):
            cells = self.cohort.open_cells(record.image)
            labelled_rows, codes = labels.get_labels(cells)
            is_cell = codes != labels.codes[NOT_A_CELL]
            rows = labelled_rows[is_cell].tolist()
            self.names += [labels.classes[code] for code in codes[is_cell].tolist()]
            matrices.append(features.read_features(cells, rows, self.columns))
            blocks = (axis[rows] // _GROUP_SIZE_PX for axis in (cells.index.y, cells.index.x))
            groups.append(np.column_stack([np.full(len(rows), index), *blocks]).astype(int))
        self.features, self._groups = np.vstack(matrices), np.vstack(groups)

    def has_features(self, record: ImageRecord) -> bool:
        stage_count = len(self._resolved.pipeline.stages)
        return set(self._resolved.fingerprints[:stage_count]) <= set(record.stage_fingerprints)

    def build_samples(self) -> Samples:
        classes, codes = np.unique(self.names, return_inverse=True)
        if len(classes) < 2:
            labelled = f"only {format_names(classes.tolist())}" if len(classes) else "none"
            raise CellflowError(f"a classifier needs labels of two or more classes, got {labelled}")
        scratch = Path(tempfile.gettempdir())
        return Samples(
            self.features, codes, self._groups[:, 0], classes.tolist(), list(self.columns), scratch
        )

    def list_groupings(self) -> list[tuple[str, np.ndarray]]:
        """Return the ways to keep related cells in one fold, strictest first."""
        blocks = np.unique(self._groups, axis=0, return_inverse=True)[1].ravel()
        return [
            ("whole images", self._groups[:, 0]),
            (f"{_GROUP_SIZE_PX} px squares", blocks),
            ("single cells", np.arange(len(blocks))),
        ]


class Preview:
    """A classifier that was fitted on a training set, and is not part of the run."""

    def __init__(self, training_set: TrainingSet, classifier_name: str) -> None:
        self.id, self._training_set = secrets.token_hex(4), training_set
        self._classifier = ClassifierConfig.create(classifier_name, {}, seed=_SEED)
        self._samples = training_set.build_samples()
        self._estimator = fit_classifier(self._classifier, self._samples)
        self.classes: list[str] = [str(name) for name in self._estimator.classes_]
        self._scores: dict[str, Any] | None = None
        self._scores_lock = threading.Lock()

    def describe_model(self, labels: Labels) -> dict[str, Any]:
        notes = list(self._training_set.notes)
        if missing := [name for name in labels.classes if name not in self.classes]:
            notes.append(f"The new model lacks the classes without labels: {format_names(missing)}")
        return {
            "id": self.id,
            "classifier": self._classifier.name,
            "counts": list(self._samples.count_classes().items()),
            "notes": notes,
            "is_outdated": labels.revision != self._training_set.labels.revision,
        }

    def is_applicable(self, record: ImageRecord) -> bool:
        has_unit = record.mpp or not self._training_set.pipeline.working_mpp
        return bool(has_unit) and self._training_set.has_features(record)

    def predict_rows(self, cells: ImageCells, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the class indices and probabilities of one or more ascending `rows`."""
        features = stack_columns(cells.table.take_rows(rows, self._training_set.columns))
        return predict(self._estimator, features)

    def predict_classes(self, cells: ImageCells, rows: np.ndarray) -> np.ndarray:
        """Return indices into `classes`, or -1. Only the requested rows are ever predicted."""
        if not self.is_applicable(cells.record):
            return np.full(len(rows), NO_CLASS)
        allocate = functools.partial(np.full, cells.record.row_count, _NOT_PREDICTED, np.int8)
        codes = _PREDICTION_CACHE.get_or_compute((self.id, cells.key), allocate)
        missing = rows[codes[rows] == _NOT_PREDICTED]
        for start in range(0, len(missing), _PREDICTION_BATCH_ROWS):
            batch = missing[start : start + _PREDICTION_BATCH_ROWS]
            codes[batch] = self.predict_rows(cells, batch)[0]
        return codes[rows]

    def get_scores(self) -> dict[str, Any]:
        """Return the cross-validated scores, which the first call computes."""
        with self._scores_lock:
            self._scores = self._scores or replace_non_finite(self._cross_validate())
            return self._scores

    def _cross_validate(self) -> dict[str, Any]:
        samples = self._samples
        for index, (unit, groups) in enumerate(self._training_set.list_groupings()):
            try:
                folds = assign_folds(samples.codes, groups, folds=_FOLD_COUNT, seed=_SEED)
            except FoldError:
                continue
            samples = replace(samples, groups=groups)
            pool: Any = _SerialPool()
            [predictions] = predict_out_of_fold([self._classifier], samples, folds, pool)
            result, fold_count = score_predictions(samples, predictions), int(folds.max()) + 1
            notes = [
                note[0].upper() + note[1:] for note in describe_folds(samples, folds, fold_count)
            ]
            if index:
                notes.append(
                    "These scores are optimistic for other images. Label each class in "
                    "several images to hold whole images out."
                )
            method = {"method": f"{fold_count} folds of {unit}", "folds": fold_count}
            details = {key: result[key] for key in ("spread", "recall", "precision", "confusion")}
            return method | result["scores"] | details | {"notes": notes}
        return {"notes": ["There are too few labels to cross-validate."]}

    @functools.cached_property
    def model(self) -> Model:
        """The ordinary model, as `cellflow train` would describe it."""
        training_set, samples, scores = self._training_set, self._samples, self.get_scores()
        needs_mpp = training_set.pipeline.working_mpp is not None
        calibrations = [(r.get_calibration(), r.cell_count) for r in training_set.records]
        stored_scores = {
            k: v for k, v in scores.items() if k not in ("method", "notes", "precision")
        }
        card = ModelCard(
            pipeline=training_set.pipeline.describe(),
            needs_mpp=needs_mpp,
            columns=samples.columns,
            covariates=[],
            classes=self.classes,
            classifier=self._classifier.name,
            classifier_version=getattr(self._estimator, "version", 1),
            counts=samples.count_classes(),
            scores=stored_scores and stored_scores | {"seed": _SEED, "cells": len(samples.codes)},
            reference=self._fit_drift_reference(),
            calibration=summarize_training_images(calibrations, works_in_pixels=not needs_mpp),
        )
        return Model.of(card, self._estimator)

    def _fit_drift_reference(self) -> dict[str, Any]:
        """A run scores all cells of an image, so the reference samples unlabelled cells too."""
        training_set, matrices = self._training_set, []
        records = training_set.records[:: 1 + len(training_set.records) // _MAX_REFERENCE_IMAGES]
        for record in records:
            cells = training_set.cohort.open_cells(record.image)
            rows = cells.sample_rows(drift.MAX_REFERENCE_ROWS // len(records))
            matrices.append(stack_columns(cells.table.take_rows(rows, training_set.columns)))
        groups = np.repeat(np.arange(len(matrices)), list(map(len, matrices)))
        return drift.fit_reference(np.vstack(matrices), np.full(len(groups), NO_CLASS), groups)
