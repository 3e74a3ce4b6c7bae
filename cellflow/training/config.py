"""The options shared by `train` and `evaluate`, resolved to a pipeline and classifiers."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Self

from cellflow.arrays.crops import Crops
from cellflow.classify import DEFAULT_CLASSIFIER
from cellflow.errors import CellflowError
from cellflow.pipeline.config import Pipeline
from cellflow.pipeline.documents import read_pipeline
from cellflow.pipeline.model import Model
from cellflow.pipeline.parameters import Settings, parse_settings
from cellflow.pipeline.selection import choose_pipeline
from cellflow.plugins import registry
from cellflow.runner.options import RunOptions
from cellflow.store.export_metadata import ExportSource
from cellflow.tables.class_names import ClassPatterns

type DataPaths = str | Path | Sequence[str | Path]
type Merges = Mapping[str, ClassPatterns] | Iterable[str]
"""`{"abnormal": ["light", "severe"]}`, or in command-line form `["abnormal=light,severe"]`."""

MAX_SEED = 2**32 - 1
MAX_FOLDS = 1000


@dataclass(frozen=True)
class ClassifierConfig:
    """An unfitted estimator, and the per-image covariates or the pixel crops that it reads."""

    name: str
    estimator: Any
    covariates: list[str]
    crops: Crops | None = None

    @classmethod
    def create(cls, name: str, settings: Mapping[str, Any], *, seed: int) -> Self:
        """Instantiate the registered classifier `name`, and validate its parameters."""
        defaults = registry.make_classifier(name).get_params(deep=False)
        # Pipeline files give lower-case keys, but parameters such as the SVM's `C` are not.
        spellings = {key.lower(): key for key in defaults} | {key: key for key in defaults}
        parameters = {spellings.get(key, key): value for key, value in settings.items()}
        if "random_state" in defaults:
            parameters.setdefault("random_state", seed)
        if isinstance(parameters.get("covariates"), str):
            parameters["covariates"] = split_names(parameters["covariates"])
        try:
            estimator = registry.make_classifier(name, **parameters)
            if hasattr(estimator, "_parameter_constraints"):
                estimator._validate_params()
            crops = getattr(estimator, "crops", None)
        except ValueError as error:
            raise CellflowError(f"{name}: {error}") from None
        covariates = list(estimator.get_params().get("covariates") or ())
        if crops and covariates:
            raise CellflowError(f"{name} requests both crops and covariates; only one is supported")
        return cls(name, estimator, covariates, crops)


@dataclass(frozen=True, kw_only=True)
class TrainingConfig:
    """The keywords of `train` and `evaluate`; docs/training.md describes each of them.

    `exported_classifier` is set by `inherit_from_exports`, not by users.
    """

    data: DataPaths
    pipeline: str | Path | Pipeline | None = None
    classifier: str | Sequence[str] | None = None
    cell_model: str | Path | Model | None = None
    aggregators: str | Sequence[str] = ()
    segmenter: str | None = None
    features: str | Sequence[str] | None = None
    settings: Settings = ()
    classes: ClassPatterns = ()
    merge: Merges = ()
    folds: int = 0
    seed: int = 0
    match_um: float = 3.0
    regions: str | Path | None = None
    work: str | Path | None = None
    run_options: RunOptions = field(default_factory=RunOptions)
    exported_classifier: str | None = None

    def __post_init__(self) -> None:
        if self.folds and not 2 <= self.folds <= MAX_FOLDS:
            raise CellflowError(f"--folds must be from 2 to {MAX_FOLDS}, got {self.folds}")
        if not 0 <= self.seed <= MAX_SEED:
            raise CellflowError(f"--seed must be from 0 to {MAX_SEED}, got {self.seed}")
        if not 0 < self.match_um <= 100:
            raise CellflowError(f"--match-um must be > 0 and <= 100, got {self.match_um:g}")

    @classmethod
    def from_keywords(cls, **keywords: Any) -> Self:
        """Split `keywords` into this class's fields and those of `RunOptions`."""
        values = {f.name: keywords.pop(f.name) for f in fields(cls) if f.name in keywords}
        values["settings"] = _flatten_settings(values.get("settings", ()))
        return cls(**values, run_options=RunOptions(**keywords))

    def inherit_from_exports(self, sources: Sequence[ExportSource]) -> Self:
        """Default to the pipeline and classifier of the last exported run that has features."""
        usable = [s for s in sources if s.pipeline["extractors"] or "crops" in s.pipeline]
        if self.pipeline is not None or not usable:
            return self
        try:
            pipeline = Pipeline.restore(usable[-1].pipeline)
        except CellflowError as error:
            raise CellflowError(
                f"the export's pipeline cannot be restored, so name a --pipeline: {error}"
            ) from None
        # A preset given by name also brings its settings for stages that are not selected.
        base = pipeline.name if _equals_preset(pipeline) else pipeline
        return replace(self, pipeline=base, exported_classifier=usable[-1].classifier)

    def resolve_pipeline(
        self,
        classifiers: Sequence[str] = (),
        default_settings: Mapping[str, Any] | None = None,
        *,
        from_table: bool = False,
    ) -> Pipeline:
        """Apply the overrides to the base pipeline. `classifiers` may have settings too.

        Training on images adds the embedding to `histology`, which `run` alone has no use for.
        """
        source, features = self.pipeline or "histology", self.features
        if features is None and source == "histology" and not from_table:
            features = [*read_pipeline("histology").content["features"], "embedding"]
        return choose_pipeline(
            source,
            segmenter=self.segmenter,
            features=features,
            # Never those of a pipeline file or a run, which may need classes that cells lack yet.
            aggregators=self.aggregators,
            settings={**(default_settings or {}), **_flatten_settings(self.settings)},
            classifiers=classifiers,
        )

    def create_classifiers(self) -> list[ClassifierConfig]:
        """Instantiate the requested classifiers, or else the default one."""
        requested = split_names(self.classifier) or [self._get_default_classifier()]
        names = list(dict.fromkeys(map(str.lower, requested)))
        settings = self.resolve_pipeline(names).settings
        return [ClassifierConfig.create(n, settings.get(n, {}), seed=self.seed) for n in names]

    def _get_default_classifier(self) -> str:
        if explicit := _flatten_settings(self.settings).get("pipeline.classifier"):
            return str(explicit)
        base = replace(self, features=(), aggregators=(), settings=()).resolve_pipeline()
        preferred = self._get_extractor_classifier() or self.exported_classifier
        return preferred or base.classifier or DEFAULT_CLASSIFIER

    def _get_extractor_classifier(self) -> str | None:
        """Return the classifier recommended by an extractor that was added to a preset."""
        if isinstance(self.pipeline, Pipeline) or Path(self.pipeline or "").is_file():
            return None
        stages = (
            registry.find_stage("extractor", name).load() for name in split_names(self.features)
        )
        return next(filter(None, (getattr(s, "usual_classifier", None) for s in stages)), None)


def split_names(names: str | Sequence[str] | None) -> list[str]:
    """Return the distinct non-empty names of a sequence or a comma-separated string."""
    items = names.split(",") if isinstance(names, str) else names or ()
    return list(dict.fromkeys(filter(None, map(str.strip, items))))


def _flatten_settings(settings: Settings) -> dict[str, Any]:
    by_stage = parse_settings(settings).items()
    return {f"{stage}.{key}": value for stage, table in by_stage for key, value in table.items()}


def _equals_preset(pipeline: Pipeline) -> bool:
    try:
        preset = choose_pipeline(pipeline.name).fetched()
    except CellflowError:
        return False
    return preset.stages == pipeline.stages and pipeline.working_mpp in (None, preset.working_mpp)
