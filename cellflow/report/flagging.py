"""Selection of the flagged classes, by which the report ranks images and cells."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from cellflow.errors import CellflowError
from cellflow.pipeline.config import Pipeline
from cellflow.pipeline.model import Model, balance_probabilities
from cellflow.pipeline.resolved import ResolvedPipeline
from cellflow.store.run_directory import RunDirectory
from cellflow.tables.class_names import (
    BETHESDA_CLASSES,
    ClassPatterns,
    find_disease_classes,
    find_non_normal_classes,
    select_classes,
)

_TISSUE_CLASSES = {"epithelial", "inflammatory", "stromal"}


@dataclass(frozen=True)
class FlaggedClasses:
    """The `flagged` subset of a run's `classes`. `reason` names the rule that selected it."""

    classes: tuple[str, ...]
    flagged: tuple[str, ...]
    reason: str
    model: Model | None = field(default=None, compare=False, repr=False)

    @classmethod
    def from_pipeline(cls, pipeline: ResolvedPipeline, patterns: ClassPatterns = ()) -> Self:
        if pipeline.is_binding_deferred and not pipeline.model:  # the classes are not known yet
            return cls.choose(None)
        return cls.choose(pipeline.model, patterns, pipeline.aggregation.schema.classes)

    @classmethod
    def from_directory(cls, directory: RunDirectory, patterns: ClassPatterns = ()) -> Self:
        """Select as the last run did. Its stages are loaded only if they supply the classes."""
        description = directory.read_description()
        if model_info := description.get("model"):
            return cls.choose(Model.load(directory.get_model_path(model_info["digest"])), patterns)
        if description.get("pipeline", {}).get("aggregators"):
            pipeline = ResolvedPipeline(Pipeline.restore(description["pipeline"]), None)
            return cls.from_pipeline(pipeline, patterns)
        return cls.choose(None, patterns)

    @classmethod
    def choose(
        cls, model: Model | None, patterns: ClassPatterns = (), phenotypes: Sequence[str] = ()
    ) -> Self:
        """Select by `patterns`, else by the class names, else the rarest class in training.

        Without a model, the classes are an aggregator's `phenotypes`, and the first is the default.
        """
        if model is None:
            if patterns and not phenotypes:
                raise CellflowError("--flag names classes, so it needs a run with a --model")
            named = select_classes(patterns, phenotypes, "--flag") if patterns else phenotypes[:1]
            flagged = tuple(name for name in phenotypes if name in named)
            return cls(tuple(phenotypes), flagged, "named" if patterns else "first")
        classes, counts = model.card.classes, model.card.counts
        if patterns:
            selected, reason = select_classes(patterns, classes, "--flag"), "named"
        elif set(classes) == _TISSUE_CLASSES:
            selected, reason = {"epithelial"}, "epithelial"
        elif selected := find_non_normal_classes(classes):
            reason = "not normal"
        elif 0 < len(selected := find_disease_classes(classes)) < len(classes):
            reason = "abnormal"
        else:
            selected, reason = {min(reversed(classes), key=lambda n: counts.get(n, 0))}, "rarest"
        flagged = tuple(name for name in classes if name in selected)
        return cls(tuple(classes), flagged, reason, model)

    @cached_property
    def class_weights(self) -> tuple[float, ...]:
        """The factors that convert probabilities to a uniform class prior.

        They are computed on first use, because loading the estimator imports scikit-learn.
        """
        if self.model is None:
            return ()
        ones = np.ones((1, len(self.classes)))
        return tuple(balance_probabilities(self.model.estimator, ones)[0].tolist())

    def to_dict(self) -> dict[str, Any]:
        names = "classes", "flagged", "reason", "class_weights"
        return {name: getattr(self, name) for name in names}

    @property
    def priority_class(self) -> str | None:
        """The class whose cells precede all others in a gallery, while it is flagged."""
        return "high-grade" if set(self.classes) == BETHESDA_CLASSES else None

    def score_cells(self, codes: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
        """Return the probability of the flagged classes, plus 1 for the priority class.

        The class prior is uniform, so that a rare class is not outranked by a frequent one.
        """
        weighted = probabilities * (self.class_weights or 1)
        scores = weighted[:, np.isin(self.classes, self.flagged)].sum(axis=1) / weighted.sum(axis=1)
        if self.priority_class in self.flagged:
            scores += codes == self.classes.index(self.priority_class)
        return np.nan_to_num(scores)

    def apply_stored_selection(self, directory: RunDirectory) -> FlaggedClasses:
        """Store an explicit selection, or else load the one stored for the same classes."""
        path = directory.state / "flagged.json"
        if self.reason == "named":
            directory.write_json(path, {"classes": self.classes, "flagged": self.flagged})
            return self
        stored = directory.read_json(path)
        if stored and tuple(stored["classes"]) == self.classes:
            return replace(self, flagged=tuple(stored["flagged"]), reason="named")
        return self
