"""A pipeline with its optional model: everything that determines an image's results."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np

from cellflow.aggregate.chain import AggregatorChain
from cellflow.arrays.cell_batch import CellBatch
from cellflow.arrays.grid import MAX_ENLARGEMENT, Grid
from cellflow.errors import CellflowError, ImageError, attribute_errors
from cellflow.pipeline.config import Pipeline, compute_fingerprint
from cellflow.pipeline.documents import DEFAULT_PIPELINE, PipelineDocument
from cellflow.pipeline.measurement import Measurer, check_unique_columns
from cellflow.pipeline.model import Model
from cellflow.pipeline.parameters import configure_stage
from cellflow.pipeline.selection import PipelineSource, choose_pipeline, normalize_stage_names
from cellflow.pipeline.training_calibration import TrainingCalibration
from cellflow.stages import CellSchema
from cellflow.tables.values import (
    DECIMAL_MARKS,
    MISSING_VALUES,
    find_unparsable,
    normalize_header,
    parse_number,
)

# Raise this when resampling, image statistics or the tile boundary rule change results.
_ANALYSIS_VERSION = 1
_PREDICTION_BATCH_ROWS = 16384
FIXED_COLUMNS = ("image", "cell_id", "x", "y", "on_border", "truncated", "class")


class ResolvedPipeline:
    """A pipeline and an optional model, ready to run.

    Attributes
    ----------
    columns : list of str
        The columns of `CellBatch.values`: the features, then the class probabilities.
    spans : list of slice
        Each extractor's columns.
    total_names : list of str
        The class counts and feature means of each image.
    aggregators : list of StageConfig
        The pipeline's aggregators, and `density` if it runs by default.
    aggregation : AggregatorChain
        Those aggregators, bound to the cell table's columns.
    is_binding_deferred : bool
        `aggregation` is empty, because it needs channels that only `with_panel` can supply.
    """

    def __init__(self, pipeline: Pipeline, model: Model | None = None) -> None:
        if model:
            pipeline = replace(
                pipeline, training=TrainingCalibration(model.card.calibration, model)
            )
        self.pipeline, self.model = pipeline, model
        self.segmenter = pipeline.segmenter.stage
        self.measurers = [Measurer(config) for config in pipeline.extractors]
        self.classes = model.card.classes if model else []
        self.crops = pipeline.crops if model else None
        probabilities = [f"p_{name}" for name in self.classes]
        check_unique_columns(self.measurers, [*FIXED_COLUMNS, *probabilities])
        self.features = [column for measurer in self.measurers for column in measurer.columns]
        self.columns = [column.name for column in self.features] + probabilities
        ends = np.cumsum([0, *(len(measurer.columns) for measurer in self.measurers)]).tolist()
        self.spans = list(map(slice, ends[:-1], ends[1:], strict=True))
        self._model_inputs = self._find_features(model.card.columns) if model else []
        means = [column.image_mean for column in self.features if column.image_mean]
        self.total_names = [f"count_{name}" for name in self.classes] + means
        self.aggregators = list(pipeline.aggregators)
        self._optional_aggregators = []
        has_classes = self.classes or any(c.stage.assigns_classes for c in self.aggregators)
        is_named = any(config.name == "density" for config in self.aggregators)
        if self.pipeline.default_density and has_classes and not is_named:
            self.aggregators.insert(0, configure_stage("aggregator", "density", {}))
            self._optional_aggregators.append("density")
        self.is_binding_deferred = False
        try:
            self.aggregation = self.bind_aggregators()
        except CellflowError:
            assigns_classes = any(config.stage.assigns_classes for config in self.aggregators)
            if not (assigns_classes and pipeline.has_empty_panel):
                raise
            self.aggregation, self.is_binding_deferred = AggregatorChain({}, CellSchema()), True

    def bind_aggregators(self, added_classes: Sequence[str] = ()) -> AggregatorChain:
        """Bind the aggregators to the columns, with the classes that only the user assigns."""
        categories = {"class": tuple(self.classes)} if self.classes else {}
        return AggregatorChain(
            {config.name: config.stage for config in self.aggregators},
            CellSchema(("x", "y", *self.columns), categories),
            optional=self._optional_aggregators,
            added_classes=added_classes,
            reserved=[*set(FIXED_COLUMNS) - {"class"}, "region", *self.total_names],
        )

    @classmethod
    def choose(
        cls, pipeline: PipelineSource | None, model: str | Path | Model | None, **overrides: Any
    ) -> Self:
        """Resolve --pipeline and --model. `overrides` are the keywords of `choose_pipeline`.

        A `PipelineDocument` takes precedence over the model's own pipeline.
        """
        model = Model.load(model) if isinstance(model, str | Path) else model
        trained = Pipeline.restore(model.card.pipeline) if model and model.card.pipeline else None
        if trained and not isinstance(pipeline, PipelineDocument | None):
            raise CellflowError("the model carries its own pipeline; leave out --pipeline")
        if model and not trained and pipeline is None:
            raise CellflowError("the model was trained on a table; name its pipeline: --pipeline")
        if trained and isinstance(pipeline, PipelineDocument):
            # A parameter that is newer than the document has the value that the model needs.
            tables = {
                config.name: config.describe()["parameters"] | pipeline.content.get(config.name, {})
                for config in trained.stages
            }
            pipeline = pipeline._replace(content=pipeline.content | tables)
        if trained:
            trained = replace(trained, default_density=True)
            if (requested := overrides.get("aggregators")) is not None:
                # A slide classifier is one of the model's own aggregators.
                required = [config.name for config in trained.aggregators]
                extra = [name for name in normalize_stage_names(requested) if name not in required]
                overrides["aggregators"] = extra + required
        chosen = choose_pipeline(pipeline or trained or DEFAULT_PIPELINE, **overrides).fetched()
        if trained:
            _check_model_features(trained, chosen)
            chosen = chosen.with_crops(trained.crops)
        return cls(chosen, model if model and model.card.classes else None)

    def _find_features(self, names: Sequence[str]) -> list[int]:
        indices = {column.name: index for index, column in enumerate(self.features)}
        if missing := [name for name in names if name not in indices]:
            raise CellflowError(
                f"the model needs {len(missing)} features that this run does not measure, such "
                f"as '{missing[0]}'; --features must include the extractors it was trained on"
            )
        return [indices[name] for name in names]

    @cached_property
    def fingerprints(self) -> tuple[str, ...]:
        """The fingerprints of the segmenter, each extractor, the model and all aggregators.

        Each covers its upstream stages, so a stored result is valid if its fingerprint is here.
        """
        if not self.aggregators:
            return self.tile_fingerprints
        upstream = compute_fingerprint(self.tile_fingerprints)
        aggregators = [config.compute_fingerprint(upstream) for config in self.aggregators]
        return (*self.tile_fingerprints, compute_fingerprint(aggregators))

    @cached_property
    def tile_fingerprints(self) -> tuple[str, ...]:
        """The fingerprints of the segmenter, each extractor and the model, in that order."""
        options = ["white_balance"] if self.pipeline.white_balance else []
        grid = compute_fingerprint(_ANALYSIS_VERSION, self.pipeline.working_mpp, *options)
        segmenter = self.pipeline.segmenter.compute_fingerprint(grid)
        extractors = [config.compute_fingerprint(segmenter) for config in self.pipeline.extractors]
        if not self.model:
            return (segmenter, *extractors)
        classifier = compute_fingerprint(extractors, segmenter, self.model.digest)
        return (segmenter, *extractors, classifier)

    @cached_property
    def id(self) -> str:
        """Identifies the fingerprints together with the columns, which a panel also determines."""
        return compute_fingerprint(
            self.fingerprints, *self.columns if self.pipeline.uses_panel else ()
        )

    @property
    def needs_mpp(self) -> bool:
        """Whether the model or a requested aggregator rejects an image without a pixel size."""
        is_needed = any(config.stage.needs_mpp for config in self.pipeline.aggregators)
        return is_needed or bool(self.model and self.model.card.needs_mpp)

    def with_panel(self, panels: Iterable[tuple[str, ...]]) -> ResolvedPipeline:
        """Extend `channels=all` to the channel names of more images."""
        if not self.pipeline.uses_panel:
            return self
        return ResolvedPipeline(self.pipeline.with_panel(*set(panels)), self.model)

    def needs_pixels(self, stored_fingerprints: Sequence[str]) -> bool:
        """Whether any stage that reads pixels has no stored result."""
        count = len(self.tile_fingerprints if self.crops else self.pipeline.stages)
        return any(item not in stored_fingerprints for item in self.fingerprints[:count])

    def needs_classes(self, stored_fingerprints: Sequence[str]) -> bool:
        return self.model is not None and self.tile_fingerprints[-1] not in stored_fingerprints

    def setup(self) -> None:
        """Load the stages' resources and the model's estimator."""
        for config in self.pipeline.all_stages:
            with attribute_errors(f"setting up {config.name}"):
                config.stage.setup()
        if self.model:
            _ = self.model.estimator

    def grid(self, height: int, width: int, mpp: float | None) -> Grid:
        """Return an image's working grid. Raise `ImageError` if a stage cannot apply to it."""
        self.aggregation.check_pixel_size(mpp)
        working_mpp = self.pipeline.working_mpp
        if self.model and self.model.card.needs_mpp:
            if mpp is None:
                raise ImageError(
                    "the model was trained in micrometres and the image has no pixel size; "
                    "give it with --default-mpp or in a manifest's mpp column"
                )
            if working_mpp and mpp > MAX_ENLARGEMENT * working_mpp:
                raise ImageError(
                    f"pixels of {mpp:g} µm are too coarse for a model that works at "
                    f"{working_mpp:g} µm; if the file is wrong, correct it with --mpp"
                )
        return Grid.from_mpp(height, width, mpp, working_mpp)

    def covariates(self, manifest_values: Mapping[str, str]) -> list[float]:
        """Return the numbers in an image's manifest row that the model reads."""
        return parse_covariates(self.model.card.covariates if self.model else [], manifest_values)

    def classify(self, cells: CellBatch, covariates: Any) -> None:
        """Fill in classes and probabilities. `covariates` has one row, or one row per cell.

        A model that reads crops is applied during measurement instead.
        """
        assert self.model is not None
        if self.crops:
            return
        extra = np.asarray(covariates, np.float32)
        extra = np.broadcast_to(extra, (len(cells), len(self.model.card.covariates)))
        for start in range(0, len(cells), _PREDICTION_BATCH_ROWS):
            rows = slice(start, start + _PREDICTION_BATCH_ROWS)
            inputs = np.hstack([cells.values[rows].take(self._model_inputs, axis=1), extra[rows]])
            self.classify_rows(cells, rows, inputs)

    def classify_rows(self, cells: CellBatch, rows: slice, inputs: np.ndarray) -> None:
        assert self.model is not None
        with attribute_errors(self.model.card.classifier):
            classes, probabilities = self.model.predict(inputs)
            cells.classes[rows], cells.values[rows, len(self.features) :] = classes, probabilities


def parse_covariates(names: Sequence[str], manifest_values: Mapping[str, str]) -> list[float]:
    """Return the named columns of a manifest row as numbers, with NaN for a blank."""
    if not names:
        return []
    values = {normalize_header(name): text for name, text in manifest_values.items()}
    if missing := [name for name in names if normalize_header(name) not in values]:
        raise ImageError(f"the classifier needs a manifest with the column '{missing[0]}'")
    return [_parse_covariate(name, values[normalize_header(name)]) for name in names]


def _parse_covariate(name: str, text: str) -> float:
    if text.casefold() in MISSING_VALUES:
        return math.nan
    marks = [mark for mark in DECIMAL_MARKS if find_unparsable([text], mark) is None]
    if not marks:
        raise ImageError(f"the manifest's {name} is '{text}', not a number")
    if len(marks) > 1 and "," in text:
        raise ImageError(
            f"the manifest's {name} is '{text}', where the comma may mark decimals or thousands; "
            "write it with a decimal point, or with no comma"
        )
    return parse_number(text, marks[0])


def _check_model_features(trained: Pipeline, chosen: Pipeline) -> None:
    """Refuse overrides that change the model's inputs. Regions and channels only add columns."""
    ignored = dict.fromkeys(["regions", "channels", "panel"])
    actual = {config.name: config.get_result_parameters() | ignored for config in chosen.extractors}
    for config in trained.extractors:
        expected = config.get_result_parameters() | ignored
        if actual.get(config.name, expected) != expected:
            raise CellflowError(f"the model was trained with other settings for {config.name}")
    if chosen.white_balance != trained.white_balance:
        raise CellflowError(f"the model was trained with white_balance={trained.white_balance}")
    if chosen.working_mpp != trained.working_mpp:
        raise CellflowError(
            f"the model was trained at another working resolution: working_mpp must be "
            f"{trained.working_mpp}, got {chosen.working_mpp}"
        )
