"""The `weather-weighted` classifier."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.validation import has_fit_parameter

from cellflow import make_classifier
from cellflow.stages import register_migrations, stored_as
from cellflow_leaf.incidence import IncidenceModel

register_migrations(
    "cellflow_leaf",
    {"weighting:WeatherWeighted": "weather-weighted", "incidence:IncidenceModel": "leaf/incidence"},
)


@stored_as("weather-weighted", "models", "learner")
@dataclass(kw_only=True, eq=False, repr=False)
class WeatherWeighted(ClassifierMixin, BaseEstimator):
    """Multiplies each disease's probability by its odds ratio in the photo's weather.

    `weather` is a CSV with the columns `covariates`, which manifests must have too, and for each
    disease a column of its incidence from 0 to 1. That column has the class's name, unless
    `incidence` maps classes to columns. Other classes have the factor 1, and `strength` is the
    exponent of all factors. `learner` classifies the photo, and does not see the weather.
    """

    version = 1

    weather: str | None = None
    covariates: Sequence[str] = ()
    incidence: dict[str, str] | None = None
    strength: float = 1.0
    learner: str = "rfe-fuzzy-svm"
    learner_params: dict[str, Any] | None = None
    random_state: Any = None

    def set_params(self, **parameters: Any) -> Self:
        """Make `weather` absolute, since workers may have another working directory."""
        if parameters.get("weather"):
            parameters["weather"] = str(Path(str(parameters["weather"])).expanduser().absolute())
        return super().set_params(**parameters)

    def fit(self, X: Any, y: Any, groups: Any = None) -> Self:
        """Fit the learner on X without its trailing covariates, and the odds on `weather`."""
        if not (isinstance(self.strength, int | float) and 0 <= self.strength <= 10):
            raise ValueError(f"strength must be from 0 to 10, got {self.strength!r}")
        if bool(self.weather) != bool(self.covariates):
            raise ValueError("set both weather, the table's file, and covariates, its columns")
        self.models_ = self._fit_incidence(list(map(str, np.unique(y)))) if self.weather else {}
        learner = make_classifier(self.learner, **self.learner_params or {})
        if learner.get_params().get("random_state", 0) is None:
            learner.set_params(random_state=self.random_state)
        grouping = {"groups": groups} if has_fit_parameter(learner, "groups") else {}
        self.learner_ = learner.fit(self._split_columns(X)[0], y, **grouping)
        self.classes_ = self.learner_.classes_
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        features, weather = self._split_columns(X)
        weighted = np.array(self.learner_.predict_proba(features), float)
        for column, name in enumerate(map(str, self.classes_)):
            if name in self.models_:
                weighted[:, column] *= (
                    self.models_[name].predict_odds_ratio(weather) ** self.strength
                )
        return weighted / weighted.sum(axis=1, keepdims=True)

    def predict(self, X: Any) -> np.ndarray:
        return self.classes_[self.predict_proba(X).argmax(axis=1)]

    def _split_columns(self, X: Any) -> list[np.ndarray]:
        return np.hsplit(np.asarray(X), [np.shape(X)[1] - len(self.covariates)])

    def _fit_incidence(self, classes: list[str]) -> dict[str, IncidenceModel]:
        try:
            table = pd.read_csv(str(self.weather)).rename(columns=lambda name: name.strip().lower())
        except OSError as error:
            raise ValueError(f"cannot read {self.weather}: {error.strerror}") from None
        weather = np.column_stack(
            [self._read_numeric_column(table, name) for name in self.covariates]
        )
        columns = self.incidence or {name: name for name in classes if name.lower() in table}
        if not isinstance(columns, dict) or not columns or columns.keys() - set(classes):
            raise ValueError(
                f"name a column of {self.weather} after one of the classes, which are "
                f'{", ".join(classes)}, or set incidence={{"CLASS": "COLUMN"}}'
            )
        models = {}
        for name, column in columns.items():
            incidence = self._read_numeric_column(table, column)
            known = ~np.isnan(incidence)
            model = IncidenceModel(random_state=self.random_state)
            models[name] = model.fit(weather[known], incidence[known])
        return models

    def _read_numeric_column(self, table: pd.DataFrame, name: str) -> np.ndarray:
        if name.lower() not in table:
            raise ValueError(f"{self.weather} has no column '{name}', only {', '.join(table)}")
        column = table[name.lower()]
        if not pd.api.types.is_numeric_dtype(column) or column.isna().all():
            raise ValueError(f"the column '{name}' of {self.weather} must hold numbers")
        return column.to_numpy(float)
