"""`cellflow.train`."""

import functools
import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from cellflow.errors import CellflowError
from cellflow.pipeline.config import Pipeline, StageConfig
from cellflow.pipeline.model import Model, ModelCard
from cellflow.runner.fit_pool import FitPool, open_fit_pool
from cellflow.store import files
from cellflow.training.config import DataPaths, TrainingConfig
from cellflow.training.cross_validation import (
    FoldError,
    assign_folds,
    describe_folds,
    predict_out_of_fold,
)
from cellflow.training.datasets import ground_truth
from cellflow.training.datasets.builder import DatasetBuilder, check_class_count
from cellflow.training.datasets.labels import LabelledImages, make_no_classes_error
from cellflow.training.datasets.samples import Samples
from cellflow.training.fitting import fit_classifier
from cellflow.training.scoring import replace_non_finite, score_predictions
from cellflow.training.screening import ScreeningTask
from cellflow.training.slide_classifier import SlideClassifier, wrap_classifiers

# Cross-validation uses a sample of this size, so that it costs less than the final fit.
MAX_SCORED_ROWS = 50_000


@dataclass(frozen=True)
class TrainedModel(Model):
    """A model, with a `report` on its training data that is not stored in the model file."""

    report: dict[str, Any] = field(default_factory=dict, repr=False)


def train(
    data: DataPaths,
    out: str | Path,
    pipeline: str | Path | Pipeline | None = None,
    client: Any = None,
    *,
    folds: int = 3,
    fit_segmenter: bool = False,
    **options: Any,
) -> TrainedModel:
    """Train a model on labelled data, and write it to a file.

    Parameters
    ----------
    data : path or sequence of paths
        Labelled data in any layout of docs/training.md. A later path corrects an earlier one.
    out : path
        The model file. An existing file is replaced only if it is a model.
    pipeline : str, path or Pipeline, optional
        A preset or a pipeline file.
    client : distributed.Client, optional
        The Dask client to compute on.
    folds : int
        Cross-validation folds for the recorded scores; 0 skips cross-validation.
    fit_segmenter : bool
        Whether to also train the segmenter on the images' masks.
    **options
        `classifier`, `segmenter`, `features`, `settings`, `classes`, `merge`, `seed`, `match_um`,
        `regions` and `work`; for a slide classifier `cell_model` and `aggregators`; and the
        keywords of `run` for pixel size and workers.

    Returns
    -------
    TrainedModel
        The model, with its cross-validated scores in `card.scores`. Images that failed are
        skipped, and listed in `report["failures"]`.
    """
    out = Path(out)
    config = TrainingConfig.from_keywords(
        data=data, pipeline=pipeline, client=client, folds=folds, **options
    )
    builder = DatasetBuilder(config, scratch=_check_output_path(out))
    if len(builder.classifiers) > 1:
        raise CellflowError("a model has one classifier; compare several with cellflow evaluate")
    if classes := builder.class_map.names:
        check_class_count(classes)
    elif isinstance(builder.data, LabelledImages) and not fit_segmenter:
        is_trainable = hasattr(builder.pipeline.segmenter.stage, "fit")
        has_masks = any(map(ground_truth.has_outlines, builder.data.images))
        if config.classifier or not (is_trainable and has_masks):
            raise make_no_classes_error(builder.data)
    builder.select_columns()
    if fit_segmenter or not classes:
        _fit_segmenter(builder)
    if not classes:
        card = ModelCard(builder.pipeline.describe(), False, [], [], [], "", 0, {})
        return _write_model(Model(card, b""), out, builder.report)

    with builder.open_work_directory(out.with_name(f".{out.name}.work"), resume=True) as directory:
        builder.measure_images(directory)
        samples = builder.drop_empty_classes(builder.build_samples(directory))
        if builder.slide_stage:
            builder.classifiers = wrap_classifiers(
                builder.classifiers, builder.slide_stage, samples
            )
        [classifier] = builder.classifiers
        with open_fit_pool(config.run_options, directory) as pool:
            scores = _cross_validate(builder, samples, pool) if folds else {}
            fit_job = functools.partial(fit_classifier, classifier, samples)
            [estimator] = pool.run([fit_job], values=samples.features.size)
        if builder.slide_stage:
            return _write_model(
                _create_slide_model(builder, estimator, scores), out, builder.report
            )
        card = ModelCard(
            pipeline=_describe_pipeline(builder, samples),
            needs_mpp=builder.needs_mpp,
            columns=[] if classifier.crops else samples.columns,
            covariates=classifier.covariates,
            classes=samples.classes,
            classifier=classifier.name,
            classifier_version=getattr(estimator, "version", 1),
            counts=samples.count_classes(),
            scores=scores,
            reference=None if classifier.crops else builder.fit_drift_reference(samples),
            calibration=builder.summarize_calibration(),
        )
        return _write_model(Model.of(card, estimator), out, builder.report)


def _create_slide_model(
    builder: DatasetBuilder, estimator: SlideClassifier, scores: dict[str, Any]
) -> Model:
    """Return the cell model, if any, with the slide classifier as its last aggregator."""
    stage = StageConfig("aggregator", "diagnosis", estimator.to_stage())
    pipeline = replace(
        builder.pipeline, aggregators=(*builder.pipeline.aggregators, stage)
    ).describe()
    card = ModelCard(
        None, False, [], [], [], "", 0, {}, calibration=builder.summarize_calibration()
    )
    base = builder.cell_model or Model(card, b"")
    summary = {"classifier": builder.classifiers[0].name, "counts": builder.report["counts"]}
    builder.report["diagnosis"] = summary | scores
    scores = base.card.scores | {"diagnosis": builder.report["diagnosis"]}
    return Model(replace(base.card, pipeline=pipeline, scores=scores), base.weights)


def _check_output_path(out: Path) -> Path:
    """Raise unless `out` is absent or a model. Return its nearest existing parent."""
    if out.is_dir():
        raise CellflowError(f"--out {out} is a directory; name a file, such as {out / 'a.model'}")
    if out.exists() and not (out.is_file() and not out.stat().st_size):
        try:
            Model.load(out)
        except CellflowError:
            raise CellflowError(f"{out} exists and is not a model; choose another --out") from None
    parent = next(path for path in out.absolute().parents if path.exists())
    if not parent.is_dir() or not os.access(parent, os.W_OK | os.X_OK):
        raise CellflowError(f"cannot write {out}: {parent} is not a writable directory")
    return parent


def _fit_segmenter(builder: DatasetBuilder) -> None:
    data, config = builder.data, builder.config
    if not isinstance(data, LabelledImages):
        raise CellflowError("--fit-segmenter needs images with masks, got a table of features")
    if config.regions is not None:
        raise CellflowError(
            "a segmenter is trained on whole masks; instead of --regions, set the pixels to "
            "exclude to 255"
        )
    builder.pipeline = ground_truth.fit_segmenter(builder.pipeline, data, config.run_options)
    image_count = sum(map(ground_truth.has_outlines, data.images))
    builder.report["segmenter"] = {"name": builder.pipeline.segmenter.name, "images": image_count}


def _describe_pipeline(builder: DatasetBuilder, samples: Samples) -> dict[str, Any] | None:
    """A model from a table stores a pipeline only if one was named that measures its columns."""
    if isinstance(builder.data, LabelledImages):
        return builder.pipeline.describe()
    if builder.config.pipeline is None or not samples.column_groups:
        return None
    working_mpp = builder.pipeline.working_mpp if builder.needs_mpp else None
    return replace(builder.pipeline, working_mpp=working_mpp).describe()


def _cross_validate(builder: DatasetBuilder, samples: Samples, pool: FitPool) -> dict[str, Any]:
    """Return the scores for the model card, and add notes to `builder.report`."""
    config, report = builder.config, builder.report
    rows = np.random.default_rng(config.seed).permutation(len(samples.codes))[:MAX_SCORED_ROWS]
    samples = samples.take_rows(np.sort(rows))
    try:
        folds = assign_folds(samples.codes, samples.groups, folds=config.folds, seed=config.seed)
    except FoldError as error:
        report["notes"].append(f"the model is not cross-validated: {error}")
        return {}
    report["notes"] += describe_folds(samples, folds, config.folds)
    [predictions] = predict_out_of_fold(builder.classifiers, samples, folds, pool)
    result = score_predictions(samples, predictions)
    if task := ScreeningTask.create(samples.count_classes()):
        report |= replace_non_finite(task.score_predictions(samples, predictions))
    method = {"folds": int(folds.max()) + 1, "seed": config.seed, "cells": len(rows)}
    details = {key: result[key] for key in ("spread", "recall", "confusion")}
    return dict(replace_non_finite(method | result["scores"] | details))


def _write_model(model: Model, out: Path, report: dict[str, Any]) -> TrainedModel:
    out.parent.mkdir(parents=True, exist_ok=True)
    files.write_atomic(out, model.to_bytes())
    return TrainedModel(model.card, model.weights, report)
