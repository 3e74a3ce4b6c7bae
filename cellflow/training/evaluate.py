"""`cellflow.evaluate`."""

import os
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from cellflow.errors import CellflowError
from cellflow.pipeline.config import Pipeline, compute_fingerprint
from cellflow.pipeline.model import Model
from cellflow.pipeline.resolved import ResolvedPipeline
from cellflow.runner.fit_pool import open_fit_pool
from cellflow.segment.given.files import GEOJSON, find_outline_files
from cellflow.segment.given.stage import GivenMasks
from cellflow.stages import NUCLEUS
from cellflow.store.run_directory import RunDirectory
from cellflow.tables.class_names import ClassPatterns, format_names
from cellflow.training import evaluation_report
from cellflow.training.config import MAX_FOLDS, DataPaths, TrainingConfig
from cellflow.training.cross_validation import (
    Predictions,
    assign_folds,
    describe_folds,
    predict_out_of_fold,
)
from cellflow.training.datasets.builder import DatasetBuilder, check_class_count
from cellflow.training.datasets.labels import LabelledImages, make_no_classes_error
from cellflow.training.datasets.loading import to_absolute_paths
from cellflow.training.datasets.samples import Samples
from cellflow.training.fitting import predict_rows
from cellflow.training.plots import check_plot_directory, write_plots
from cellflow.training.scoring import (
    RANKING_METRIC,
    compare_counts,
    replace_non_finite,
    score_predictions,
)
from cellflow.training.screening import ScreeningTask
from cellflow.training.segmentation_scores import score_segmentation
from cellflow.training.slide_classifier import SlideClassifier, wrap_classifiers


def evaluate(
    data: DataPaths,
    pipeline: str | Path | Pipeline | None = None,
    client: Any = None,
    *,
    model: str | Path | Model | None = None,
    positive: ClassPatterns = (),
    folds: int = 5,
    plots: str | Path | None = None,
    report: str | Path | None = None,
    **options: Any,
) -> dict[str, Any]:
    """Cross-validate classifiers on labelled data, or score a stored model on it.

    If the images have outlines, the segmenter is scored against them too.

    Parameters
    ----------
    data, pipeline, client, **options
        As for `train`, except that `classifier` may name several.
    model : path or Model, optional
        A model to score instead of cross-validating.
    positive : str or sequence of str
        The classes that count as positive for sensitivity and specificity.
    folds : int
        The number of cross-validation folds.
    plots : path, optional
        A directory to write PNG plots to. Requires matplotlib.
    report : path, optional
        An HTML file to write.

    Returns
    -------
    dict
        What `cellflow evaluate --json` prints; see docs/training.md.
    """
    if not folds:
        raise CellflowError(f"--folds must be from 2 to {MAX_FOLDS}, got {folds}")
    config = TrainingConfig.from_keywords(
        data=data, pipeline=pipeline, client=client, folds=folds, **options
    )
    if model is not None and config.classifier:
        raise CellflowError("give --classifier to cross-validate or --model to score, not both")
    if plots is not None:
        check_plot_directory(Path(plots))
    if report is not None:
        evaluation_report.check_report_path(Path(report))
    model = Model.load(model) if isinstance(model, str | Path) else model
    # A cluster's nodes are more likely to share the working directory than the temporary one.
    scratch = Path.cwd() if os.access(".", os.W_OK) else Path(tempfile.gettempdir())
    builder = DatasetBuilder(config, model, scratch=scratch, skip=[Path(plots)] if plots else [])
    scores_outlines = _has_scorable_outlines(builder)
    scores_classes = _prepare_classification(builder, scores_outlines)
    task = None
    if scores_classes:
        task = ScreeningTask.create(builder.count_labels(), positive, builder.diagnoses)

    paths = to_absolute_paths(data)
    pipeline_id = ResolvedPipeline(builder.pipeline, builder.cell_model).id
    job_id = compute_fingerprint(*map(str, paths), pipeline_id, repr(builder.classifiers))
    result: dict[str, Any] = {"data": builder.report}
    details = {}
    hidden_path = scratch / f".cellflow-evaluate-{job_id}"
    with builder.open_work_directory(hidden_path, resume=False) as directory:
        builder.measure_images(directory)
        if scores_outlines:
            result["segmentation"] = _score_segmenter(builder)
        if scores_classes:
            samples = builder.build_samples(directory, list(task.slides) if task else [])
            if builder.slide_stage:
                result["level"] = "slide"
            if model:
                predictions = _apply_model(model, builder, samples)
            else:
                predictions = _cross_validate(builder, samples, directory)
                fold_count = int(next(iter(predictions.values())).folds.max()) + 1
                result |= {"folds": fold_count, "seed": config.seed}
            result["classes"] = samples.classes
            result["classifiers"] = _rank_classifiers(predictions, samples, task)
            if report is not None:
                details = evaluation_report.collect_details(
                    samples, predictions, builder.measurements
                )
    result = replace_non_finite(result)
    if report is not None:
        title = ", ".join(path.name for path in paths)
        evaluation_report.write_evaluation_report(Path(report), title, result, details)
        result["report"] = str(report)
    if plots is not None:
        result["plots"] = [str(path) for path in write_plots(result, Path(plots))]
    return result


def _has_scorable_outlines(builder: DatasetBuilder) -> bool:
    """GeoJSON with classes marks examples, so it is not treated as a complete segmentation."""
    stage, data = builder.pipeline.segmenter.stage, builder.data
    if (
        builder.slide_stage
        or not isinstance(data, LabelledImages)
        or NUCLEUS not in stage.regions()
    ):
        return False
    kinds = {kind for image in data.images for kind in find_outline_files(Path(image.path))}
    if data.list_class_labels():
        return bool(kinds - {GEOJSON}) and not isinstance(stage, GivenMasks)
    return bool(kinds)


def _prepare_classification(builder: DatasetBuilder, scores_outlines: bool) -> bool:
    """Select the builder's feature columns, and return whether there are classes to score."""
    model = builder.model
    if builder.class_map.codes or (model and model.card.classes and builder.diagnoses):
        if model:
            builder.columns = model.card.columns
            _check_model_classes(model, builder)
        else:
            check_class_count(builder.class_map.names)
            builder.select_columns()
        return True
    assert isinstance(builder.data, LabelledImages)
    if builder.config.classifier or not scores_outlines:
        raise make_no_classes_error(builder.data)
    builder.pipeline = replace(builder.pipeline, extractors=())
    return False


def _check_model_classes(model: Model, builder: DatasetBuilder) -> None:
    stage = builder.slide_stage
    _ = stage.load_estimator() if stage else model.estimator  # raises if it is not installed
    class_map, model_classes = builder.class_map, stage.diagnoses if stage else model.card.classes
    label_codes = set(class_map.codes.values())
    unknown_codes = label_codes - set(class_map.model_codes)
    unknown = format_names(class_map.names[code] for code in unknown_codes)
    if label_codes and unknown_codes == label_codes:
        raise CellflowError(
            f"the model's classes are {format_names(model_classes)}, and the labels are "
            f"{unknown}; map them to each other with --merge NAME=CLASS,CLASS"
        )
    if unknown:
        builder.report["notes"].append(f"the model does not know {unknown}, which count as missed")


def _score_segmenter(builder: DatasetBuilder) -> dict[str, Any]:
    assert builder.measurements is not None
    segmenter = builder.pipeline.segmenter
    scores = score_segmentation(builder.measurements, segmenter.stage.regions())
    builder.measurements.check_runs_unchanged()
    builder.report["failures"] += scores.pop("failures")
    return {"segmenter": segmenter.name, **scores}


def _cross_validate(
    builder: DatasetBuilder, samples: Samples, directory: RunDirectory
) -> dict[str, Predictions]:
    config = builder.config
    check_class_count([name for name, count in samples.count_classes().items() if count])
    folds = assign_folds(samples.codes, samples.groups, folds=config.folds, seed=config.seed)
    builder.report["notes"] += describe_folds(samples, folds, config.folds)
    if builder.slide_stage:
        builder.classifiers = wrap_classifiers(builder.classifiers, builder.slide_stage, samples)
    with open_fit_pool(config.run_options, directory) as pool:
        predictions = predict_out_of_fold(builder.classifiers, samples, folds, pool)
    return dict(zip((each.name for each in builder.classifiers), predictions, strict=True))


def _apply_model(model: Model, builder: DatasetBuilder, samples: Samples) -> dict[str, Predictions]:
    if stage := builder.slide_stage:
        name, estimator = (
            model.card.scores["diagnosis"]["classifier"],
            SlideClassifier.from_stage(stage),
        )
    else:
        name, estimator = model.card.classifier, model.estimator
    model_codes, class_count = builder.class_map.model_codes, len(samples.classes)
    predicted = predict_rows(estimator, samples.features, model_codes, class_count)
    return {name: Predictions(np.zeros(len(samples.codes), int), *predicted)}


def _rank_classifiers(
    predictions: dict[str, Predictions], samples: Samples, task: ScreeningTask | None
) -> list[dict[str, Any]]:
    results = []
    for name, each in predictions.items():
        result: dict[str, Any] = {"name": name}
        if samples.is_labelled.any():
            result |= score_predictions(samples, each) | compare_counts(samples, each)
        results.append(result | (task.score_predictions(samples, each) if task else {}))
    return sorted(results, key=lambda result: -result.get("scores", {}).get(RANKING_METRIC, 0))
