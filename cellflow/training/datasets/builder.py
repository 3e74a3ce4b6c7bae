"""The dataset builder, which takes `train` and `evaluate` from their config to `Samples`."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from cellflow.aggregate.diagnosis import Diagnosis
from cellflow.arrays.channels import get_channel_keys
from cellflow.errors import CellflowError, ImageError
from cellflow.pipeline.config import Pipeline
from cellflow.pipeline.documents import DEFAULT_PIPELINE
from cellflow.pipeline.measurement import Measurer
from cellflow.pipeline.model import Model
from cellflow.pipeline.resolved import ResolvedPipeline
from cellflow.pipeline.training_calibration import summarize_training_images
from cellflow.processing.inspection import choose_preset
from cellflow.report import drift
from cellflow.runner.failures import TaskError
from cellflow.runner.planning.probing import probe_file
from cellflow.segment.given.stage import GivenMasks
from cellflow.stages import NUCLEUS
from cellflow.store import files
from cellflow.store.run_directory import RunDirectory
from cellflow.tables.class_names import format_names, infer_positive_classes
from cellflow.training.config import TrainingConfig
from cellflow.training.datasets import ground_truth, image_samples, resolution
from cellflow.training.datasets.class_map import ClassMap
from cellflow.training.datasets.feature_tables import FeatureTable
from cellflow.training.datasets.labels import LabelledImages
from cellflow.training.datasets.loading import LabelledData, find_export_sources, load_labelled_data
from cellflow.training.datasets.measurement import Measurements, measure_images
from cellflow.training.datasets.samples import NO_CLASS, Samples
from cellflow.training.datasets.slide_samples import build_slide_samples

DEFAULT_SLIDE_CLASSIFIER = "kernel-fusion"
# Above these, an image is a field or a slide, and not a crop around one cell.
_MAX_CELLS_PER_CROP, _MAX_CROP_PIXELS = 15, 10**8


class DatasetBuilder:
    """Loads labelled data, measures its images and assembles the samples.

    The constructor validates the config and the labels without processing an image. Callers
    then use `select_columns`, `measure_images` and `build_samples`, in that order.

    Parameters
    ----------
    config : TrainingConfig
    model : Model, optional
        A model to be scored, which then supplies the pipeline instead of `config`.
    scratch : Path
        The directory for memory-mapped tables.
    skip : sequence of Path
        Directories that are not searched for images.

    Attributes
    ----------
    report : dict
        Counts, notes and failures, which each method adds to.
    slide_stage : Diagnosis or None
        Set if the labels are diagnoses alone, so that a sample is an image instead of a cell.
    cell_model : Model or None
        The model whose cell classes a slide classifier pools.
    """

    def __init__(
        self,
        config: TrainingConfig,
        model: Model | None = None,
        *,
        scratch: Path,
        skip: Sequence[Path] = (),
    ) -> None:
        sources = find_export_sources(config.data)
        self.config = config if model else config.inherit_from_exports(sources)
        self.model = model
        self.classifiers = [] if model else self.config.create_classifiers()
        requested = (name for each in self.classifiers for name in each.covariates)
        self.covariates = model.card.covariates if model else list(dict.fromkeys(requested))
        self.data = load_labelled_data(
            config.data,
            mpp=config.run_options.mpp,
            covariates=self.covariates,
            skip=[*skip, Path(config.work)] if config.work else skip,
            scratch=scratch,
        )
        if not (model or self.config.pipeline) and isinstance(self.data, LabelledImages):
            paths = [image.path for image in self.data.images]
            if (preset := choose_preset(paths, self.config.segmenter)) != DEFAULT_PIPELINE:
                self.config = replace(self.config, pipeline=preset)
        self._label_counts: Counter[str] = Counter()
        self.diagnoses: dict[str, str] = {}
        self.slide_stage = _find_slide_stage(self.data, model)
        self.cell_model = self._load_cell_model()
        model_classes: Sequence[str] = model.card.classes if model else ()
        if isinstance(self.data, FeatureTable):
            self._label_counts.update(self.data.classes.tolist())
        elif self.slide_stage:
            diagnoses = (image.values.get("diagnosis") for image in self.data.images)
            self._label_counts.update(filter(None, diagnoses))
            model_classes = self.slide_stage.diagnoses
            if not (model or config.classifier):
                defaults = replace(self.config, classifier=DEFAULT_SLIDE_CLASSIFIER)
                self.classifiers = defaults.create_classifiers()
        elif not model or model.card.classes:
            self._label_counts.update(self.data.list_class_labels())
            self.diagnoses = self.data.get_diagnoses()
        self.class_map = ClassMap.from_labels(
            self._label_counts,
            merge=config.merge,
            include=config.classes,
            model_classes=model_classes,
        )
        fixed = model or self.cell_model
        self.pipeline = self._resolve_model_pipeline(fixed) if fixed else self._resolve_pipeline()
        self._check_image_sizes()
        self._check_regions()
        self.columns: list[str] = []
        self.needs_mpp = False
        self._markers: list[str] = []
        self.measurements: Measurements | None = None
        self.report: dict[str, Any] = {"failures": [], "notes": []}
        self._selections: list[image_samples.CellSelection] = []
        self._reusable_runs: list[str | Path] = [source.run for source in sources]

    def count_labels(self) -> dict[str, int]:
        """Return the number of labels of each class, after merging."""
        counts = dict.fromkeys(self.class_map.names, 0)
        for label, code in self.class_map.codes.items():
            counts[self.class_map.names[code]] += self._label_counts[label]
        return counts

    def select_columns(self) -> None:
        """Set the feature columns, and the length unit and resolution that the model will use."""
        if isinstance(self.data, FeatureTable):
            self.columns, self.needs_mpp = resolution.select_table_columns(self.data)
            return
        pixel_sizes = resolution.read_pixel_sizes(self.data, self.config.run_options)
        pipeline = resolution.set_working_mpp(self.pipeline, pixel_sizes)
        self.needs_mpp = pipeline.working_mpp is not None
        if crops := pipeline.crops:
            pipeline = pipeline.with_crops(replace(crops, micrometres=self.needs_mpp))
        pipeline = self._add_panel(pipeline, self.data)
        self.columns = resolution.select_pipeline_columns(pipeline)
        self.pipeline = self.pipeline if self.cell_model else pipeline
        if self.slide_stage:
            self._configure_slide_stage()
        if self.class_map.names and not (self.columns or self.pipeline.crops):
            raise CellflowError("the pipeline measures nothing; name extractors with --features")

    def _add_panel(self, pipeline: Pipeline, data: LabelledImages) -> Pipeline:
        """Expand `channels=all`, and record the markers that every image has."""
        panels = resolution.read_panels(data) if pipeline.uses_panel else set()
        channels = [dict(c.stage)["channels"] for c in pipeline.extractors if c.uses_panel]
        # A lone channel is the nuclear one, which the model then finds under any name.
        is_redundant = all(len(p) == 1 for p in panels) and all("nuclear" in c for c in channels)
        if is_redundant or not panels:
            return pipeline
        self._markers = sorted(set.intersection(*(set(get_channel_keys(p)) for p in panels)))
        return pipeline.with_panel(*panels)

    @contextmanager
    def open_work_directory(self, hidden_path: Path, *, resume: bool) -> Iterator[RunDirectory]:
        """Open `config.work`, or else `hidden_path`, which is deleted on success.

        `hidden_path` survives an interruption, and with `resume` also an error after measuring.
        If `config.work` is a run with a model, it is only read, so that it keeps its classes.
        """
        work = self.config.work
        if work is not None and not RunDirectory(Path(work)).read_description().get("model"):
            yield RunDirectory.create(work)
            return
        self._reusable_runs[:0] = [] if work is None else [work]
        is_foreign = hidden_path.exists() and not RunDirectory(hidden_path).state.is_dir()
        if is_foreign and files.list_names(hidden_path):
            raise CellflowError(f"{hidden_path} is not a run directory; move it, or give --work")
        directory = RunDirectory.create(hidden_path)
        is_resumed = directory.log.exists()
        try:
            yield directory
        except CellflowError as error:
            has_results = resume and files.list_names(directory.cells)
            if type(error) is CellflowError and not is_resumed and not has_results:
                files.remove_tree(hidden_path)
            raise
        files.remove_tree(hidden_path)

    def measure_images(self, directory: RunDirectory) -> None:
        """Segment and measure the images, if the data has any, into `directory`."""
        if isinstance(self.data, FeatureTable):
            return
        self.measurements = measurements = measure_images(
            self.data,
            ResolvedPipeline(self.pipeline, self.cell_model),
            directory,
            self.config.run_options,
            self.config.regions,
            self._reusable_runs,
        )
        self.report["images"] = len(measurements.done) + len(measurements.failed)
        self.report["failures"] += measurements.list_failures()
        self.report["notes"] += self.data.notes + measurements.notes
        self.report["pipeline"] = self.pipeline.name
        self.report["segmented_by"] = self.pipeline.segmenter.name

    def summarize_calibration(self) -> dict[str, Any]:
        """Return `ModelCard.calibration`: the value range and scale of the measured images."""
        records = [image.record for image in self.measurements.done] if self.measurements else []
        calibrations = [(record.get_calibration(), record.cell_count) for record in records]
        summary = summarize_training_images(calibrations, works_in_pixels=not self.needs_mpp)
        return summary | ({"markers": self._markers} if self._markers else {})

    def build_samples(self, directory: RunDirectory, slides: Sequence[str] = ()) -> Samples:
        """Assemble the labelled cells, and the unlabelled cells of `slides`."""
        if self.slide_stage:
            return self._build_slide_samples(self.slide_stage, directory)
        if isinstance(self.data, FeatureTable):
            if self.pipeline.crops or not self.columns:
                raise CellflowError("the classifier reads pixels, so it needs images, not a table")
            samples = self.data.to_samples(
                self.class_map, self.columns, self.covariates, directory.scratch
            )
        else:
            assert self.measurements is not None
            self._check_cell_counts(self.measurements)
            self._selections = selections = image_samples.select_cells(
                self.measurements.done, self.class_map, self.config.match_um, list(slides)
            )
            samples = image_samples.build_image_samples(
                selections,
                self.pipeline,
                classes=self.class_map.names,
                columns=self.columns,
                covariates=self.covariates,
                slides=slides,
                scratch=directory.scratch,
            )
            self.report |= image_samples.summarize_selections(selections)
            self.measurements.check_runs_unchanged()
        if not len(samples.codes):
            raise CellflowError(
                "no label has a cell: check that --pipeline suits these images, the pixel size, "
                "and that x and y are the column and row in full-resolution pixels"
            )
        counts = samples.count_classes()
        self.report |= {"cells": sum(counts.values()), "features": len(samples.columns)}
        self.report |= {"groups": len(np.unique(samples.groups)), "counts": counts}
        return replace(samples, column_groups=self._group_columns(samples.columns))

    def fit_drift_reference(self, samples: Samples) -> dict[str, Any]:
        """Return the statistics that a run compares its cells with, for the model card.

        A run scores all the cells of an image, so unlabelled cells are sampled here too.
        """
        if self._selections:
            samples = image_samples.build_image_samples(
                image_samples.sample_all_cells(self._selections, drift.MAX_REFERENCE_ROWS),
                self.pipeline,
                classes=self.class_map.names,
                columns=self.columns,
                scratch=samples.scratch,
            )
        images = samples.groups if samples.image_indices is None else samples.image_indices
        return drift.fit_reference(
            samples.features[:, : len(samples.columns)], samples.codes, images
        )

    def drop_empty_classes(self, samples: Samples) -> Samples:
        """Remove the classes whose labels matched no cell, and renumber the others."""
        counts = samples.count_classes()
        classes = [name for name, count in counts.items() if count]
        if empty := counts.keys() - classes:
            self.report["notes"].append(f"no cell was found for {format_names(empty)}")
        check_class_count(classes)
        new_codes = np.append(np.cumsum([count > 0 for count in counts.values()]) - 1, NO_CLASS)
        return replace(samples, codes=new_codes[samples.codes], classes=classes)

    def _load_cell_model(self) -> Model | None:
        model = self.config.cell_model
        if (model or self.config.aggregators) and (self.model or not self.slide_stage):
            raise CellflowError(
                "--cell-model and --aggregators are only for training on a table of image,diagnosis"
            )
        model = Model.load(model) if isinstance(model, str | Path) else model or self.model
        return model if self.slide_stage and model and model.card.classes else None

    def _configure_slide_stage(self) -> None:
        """Set the pooled columns, and the diagnoses that count as disease."""
        if unsupported := [each.name for each in self.classifiers if each.crops or each.covariates]:
            raise CellflowError(f"{unsupported[0]} reads crops or covariates, which a slide lacks")
        others = tuple(each for each in self.pipeline.aggregators if each.name != "diagnosis")
        self.pipeline = replace(self.pipeline, aggregators=others)
        resolved = ResolvedPipeline(self.pipeline, self.cell_model)
        self.columns += [f"p_{name}" for name in resolved.classes]
        outputs = resolved.aggregation.outputs
        # A position, such as a hot spot's, is no evidence of a diagnosis.
        values = [c.name for c in outputs.image if not c.name.endswith(("_x", "_y"))]
        counts = self.count_labels()
        positive = infer_positive_classes(counts) or counts.keys() - {max(counts, key=counts.get)}  # type: ignore[arg-type]
        self.slide_stage = Diagnosis(
            positive=tuple(sorted(positive)),
            columns=tuple(self.columns),
            classes=resolved.aggregation.schema.classes,
            values=tuple(name for name in values if name not in outputs.categories),
            micrometres=self.needs_mpp,
        )

    def _build_slide_samples(self, stage: Diagnosis, directory: RunDirectory) -> Samples:
        assert self.measurements is not None
        images = self.measurements.done
        samples = build_slide_samples(images, stage, self.class_map, directory.scratch)
        self.measurements.check_runs_unchanged()
        if not len(samples.codes):
            raise CellflowError("no image has a cell: check --pipeline and the pixel size")
        counts = samples.count_classes()
        self.report |= {"slides": sum(counts.values()), "features": len(stage.columns)}
        self.report |= {"groups": len(np.unique(samples.groups)), "counts": counts}
        self.report["images_without_cell"] = sum(not image.record.cell_count for image in images)
        cell_groups = self._group_columns(list(stage.columns), partial=True) or []
        return replace(samples, column_groups=stage.group_columns(cell_groups))

    def _check_image_sizes(self) -> None:
        """Raise, before hours of processing, if a whole slide is labelled as one cell."""
        if (
            isinstance(self.data, LabelledImages)
            and NUCLEUS in self.pipeline.segmenter.stage.regions()
        ):
            for image in [image for image in self.data.images if image.main_cell_class][:3]:
                scenes = probe_file(image.path)
                pixel_count = (
                    0 if isinstance(scenes, TaskError) else scenes[0].height * scenes[0].width
                )
                if pixel_count > _MAX_CROP_PIXELS:
                    raise _make_many_cells_error(
                        f"{image.name} has {pixel_count // 10**6:,} megapixels"
                    )

    def _check_cell_counts(self, measurements: Measurements) -> None:
        crops = (image for image in measurements.done if image.labelled_image.main_cell_class)
        counts = [image.record.cell_count for image in crops]
        if counts and (median := np.median(counts)) > _MAX_CELLS_PER_CROP:
            raise _make_many_cells_error(f"the images have a median of {median:,.0f} cells")

    def _resolve_pipeline(self) -> Pipeline:
        """Return the pipeline that produces the classifiers' inputs, with its weights fetched."""
        names = [classifier.name for classifier in self.classifiers]
        pipeline = self.config.resolve_pipeline(
            names, from_table=isinstance(self.data, FeatureTable)
        )
        stage = pipeline.segmenter.stage
        if isinstance(stage, GivenMasks) and isinstance(self.data, LabelledImages):
            if not any(map(ground_truth.has_outlines, self.data.images)):
                stage.companions(Path(self.data.images[0].path))  # raises, with the file layouts
            # Without cytoplasm features, the model also runs with a nuclei-only segmenter.
            is_default = "cytoplasm" not in stage.model_fields_set
            if is_default and ground_truth.outlines_only_nuclei(self.data):
                pipeline = self.config.resolve_pipeline(names, {"segmenter.cytoplasm": False})
        crops = {classifier.crops for classifier in self.classifiers if classifier.crops}
        if len(crops) > 1:
            raise CellflowError("the classifiers request different crops; evaluate one at a time")
        tabular = [classifier.name for classifier in self.classifiers if not classifier.crops]
        if crops and tabular and not pipeline.extractors:
            raise CellflowError(f"{tabular[0]} needs features; name extractors with --features")
        return pipeline.with_crops(next(iter(crops), None)).fetched()

    def _resolve_model_pipeline(self, model: Model) -> Pipeline:
        """Return the model's pipeline, after checking that it applies to every image."""
        config = self.config
        if isinstance(self.data, FeatureTable):
            if not model.card.classes:
                raise CellflowError("the model only segments, so it needs images with masks")
            return config.resolve_pipeline(from_table=True)
        resolved = ResolvedPipeline.choose(
            config.pipeline,
            model,
            segmenter=config.segmenter,
            features=config.features,
            aggregators=config.aggregators or None,
            settings=config.settings,
        )
        for name, mpp in resolution.read_pixel_sizes(self.data, config.run_options).items():
            try:
                resolved.grid(1, 1, mpp)
            except ImageError as error:
                raise CellflowError(f"{name}: {error}") from None
        return resolved.pipeline if self.slide_stage else replace(resolved.pipeline, aggregators=())

    def _check_regions(self) -> None:
        if self.config.regions is None:
            return
        if isinstance(self.data, FeatureTable):
            raise CellflowError("--regions needs images, got a table of features")
        from cellflow.readers.regions import RegionFiles

        RegionFiles.find(self.config.regions, (image.name for image in self.data.images))

    def _group_columns(
        self, columns: list[str], *, partial: bool = False
    ) -> list[list[int]] | None:
        """Return each extractor's column indices.

        Other columns form a last group if `partial`; otherwise they make the result None.
        """
        indices = {name: index for index, name in enumerate(columns)}
        groups = [
            [indices[column.name] for column in measurer.columns if column.name in indices]
            for measurer in map(Measurer, self.pipeline.extractors)
        ]
        others = sorted(set(indices.values()).difference(*groups))
        return list(filter(None, [*groups, others])) if partial or not others else None


def _find_slide_stage(data: LabelledData, model: Model | None) -> Diagnosis | None:
    """For labels that are diagnoses alone, return the model's stage, or else an untrained one."""
    if isinstance(data, FeatureTable) or data.list_class_labels() or not data.get_diagnoses():
        return None
    if model is None:
        return Diagnosis()
    aggregators = Pipeline.restore(model.card.pipeline).aggregators if model.card.pipeline else ()
    return next((each.stage for each in aggregators if isinstance(each.stage, Diagnosis)), None)


def _make_many_cells_error(cause: str) -> CellflowError:
    return CellflowError(
        f"{cause}, and a class per image labels only its central cell. To train a slide "
        "classifier, give a table of image,diagnosis; to label cells, one of image,x,y,class"
    )


def check_class_count(classes: Sequence[str]) -> None:
    if len(classes) < 2:
        raise CellflowError(
            f"there is only one class, {format_names(classes)}; a classifier needs two or more"
        )
