"""The `gating` aggregator: marker thresholds, and phenotypes as combinations of markers."""

import itertools
import re
from collections.abc import Collection, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from pydantic import field_validator

from cellflow.aggregate.base import aggregate_frame
from cellflow.aggregate.marker_threshold import estimate_threshold
from cellflow.stages import (
    CELL,
    NUCLEUS,
    Aggregation,
    Aggregator,
    AggregatorOutputs,
    Background,
    CellflowError,
    CellSchema,
    CellTable,
    Column,
)

if TYPE_CHECKING:
    import pandas as pd

OTHER, THRESHOLD_PREFIX = "other", "threshold_"
MAX_COMBINED_MARKERS = 4
_NON_MARKERS = re.compile(r"grey|nuclear|dapi|hoechst\d*|dna\d*|haematoxylin|eosin|density")
_SIGNS = {"+": True, "-": False, "\N{MINUS SIGN}": False, "\N{EN DASH}": False}

type Gates = dict[str, bool]
"""Whether each marker of a phenotype must be positive."""


class Gating(Aggregator):
    """Thresholds the mean intensity of each marker, and assigns each cell a phenotype."""

    assigns_classes = True

    phenotypes: tuple[str, ...] = ()
    """Definitions such as `CD3+ CD8+`, or with a name, `cytotoxic = CD3+ CD8+`. A cell gets the
    first that it matches, or `other`. By default, all combinations of up to four markers."""
    thresholds: dict[str, float] = {}  # noqa: RUF012
    """The minimum mean intensity of a positive cell, by marker. Others are estimated per image."""
    region: str | None = None
    """The region whose intensities are used. By default `cell` if measured, else `nucleus`."""

    @field_validator("thresholds", mode="before")
    @classmethod
    def _parse_thresholds(cls, value: Any) -> Any:
        """Accept `CD3=5,CD8=2.5`, with commas or semicolons, as well as a mapping."""
        if not isinstance(value, str):
            return value
        items = [item.strip() for item in re.split("[,;]", value) if item.strip()]
        if any(item.count("=") != 1 for item in items):
            raise ValueError(f"expected MARKER=NUMBER pairs such as CD3=12.5,CD8=4, got '{value}'")
        return dict(item.partition("=")[::2] for item in items)

    def outputs(self, schema: CellSchema) -> AggregatorOutputs:
        phenotypes, markers = self._resolve_gates(schema)
        labels, name = (*phenotypes, OTHER), "phenotype" if schema.classes else "class"
        prefix = "phenotype_count" if schema.classes else "count"
        counts = [Column(f"{prefix}_{label}", f"Number of {label} cells") for label in labels]
        thresholds = [Column(THRESHOLD_PREFIX + m, f"The threshold of {m}") for m in markers]
        return AggregatorOutputs(
            cells=[Column(name, "The cell's phenotype")]
            + [Column(f"{marker}_positive", f"1 if positive for {marker}") for marker in markers],
            image=counts + thresholds,
            regions=counts,
            categories={name: labels},
        )

    def aggregate(self, cells: CellTable) -> Aggregation:
        (phenotypes, markers), outputs = (
            self._resolve_gates(cells.schema),
            self.outputs(cells.schema),
        )
        fixed = {_find_marker(name, markers): value for name, value in self.thresholds.items()}
        columns, thresholds = {}, {}
        for marker, column in markers.items():
            values = cells[column]
            if (threshold := fixed.get(marker)) is None:
                threshold = estimate_threshold(values, cells.backgrounds.get(marker))
            elif len(values) and np.isnan(values).all():  # the image lacks the channel
                threshold = np.nan
            is_undefined = np.isnan(values) | np.isnan(threshold)
            columns[f"{marker}_positive"] = np.where(is_undefined, np.nan, values >= threshold)
            thresholds[THRESHOLD_PREFIX + marker] = threshold
        labels = _match_phenotypes(phenotypes.values(), columns, len(cells))
        gated = {marker for gates in phenotypes.values() for marker in gates}
        if len(cells) and any(np.isnan(thresholds[THRESHOLD_PREFIX + name]) for name in gated):
            labels.fill(-1)
            return Aggregation({outputs.cells[0].name: labels, **columns}, thresholds)

        def count_phenotypes(rows: np.ndarray | slice) -> dict[str, Any]:
            counts = np.bincount(labels[rows] + 1, minlength=len(phenotypes) + 2)[1:]
            return {c.name: count for c, count in zip(outputs.regions, counts, strict=True)}

        return Aggregation(
            cells={outputs.cells[0].name: labels, **columns},
            image=count_phenotypes(slice(None)) | thresholds,
            regions={name: count_phenotypes(region.rows) for name, region in cells.regions.items()},
        )

    def _resolve_gates(self, schema: CellSchema) -> tuple[dict[str, Gates], dict[str, str]]:
        """Return the gates of each phenotype, and the column of each marker in use."""
        available = self._find_marker_columns(schema)
        fixed = [_require_marker(name, available, "thresholds") for name in self.thresholds]
        if self.phenotypes:
            phenotypes = dict(_parse_phenotype(text, available) for text in self.phenotypes)
            if len(phenotypes) < len(self.phenotypes) or OTHER in phenotypes:
                raise CellflowError(
                    f"phenotypes must have unique names other than '{OTHER}', got {self.phenotypes}"
                )
        else:
            markers = [name for name in available if not _NON_MARKERS.fullmatch(name)]
            phenotypes = _combine_markers(markers)
        used = {*fixed, *(marker for gates in phenotypes.values() for marker in gates)}
        return phenotypes, {name: column for name, column in available.items() if name in used}

    def _find_marker_columns(self, schema: CellSchema) -> dict[str, str]:
        """Map each channel that `intensity` measures to the column of its mean."""
        for region in [self.region.lower()] if self.region else [CELL, NUCLEUS]:
            # `intensity` also has columns such as `edge_mean`, but a median only per channel.
            pattern = re.compile(rf"{re.escape(region)}_(.+)_median")
            channels = [match[1] for match in map(pattern.fullmatch, schema.columns) if match]
            columns = {name: f"{region}_{name}_mean" for name in channels}
            if columns := {name: c for name, c in columns.items() if c in schema.columns}:
                return columns
        raise CellflowError(
            f"it needs marker intensities in the region '{region}'; add intensity to --features, "
            "and name the markers, as in --set intensity.channels=CD3,CD8"
        )


def _match_phenotypes(
    phenotypes: Collection[Gates], columns: Mapping[str, np.ndarray], cell_count: int
) -> np.ndarray:
    """Return the index of each cell's first phenotype, or -1 if a null value leaves that open."""
    labels = np.full(cell_count, len(phenotypes), np.int16)
    for index, gates in reversed(list(enumerate(phenotypes))):
        errors = np.abs([columns[f"{marker}_positive"] - sign for marker, sign in gates.items()])
        labels[~(errors == 1).any(axis=0)] = -1
        labels[(errors == 0).all(axis=0)] = index
    return labels


def _find_marker(name: str, markers: dict[str, str]) -> str | None:
    """Match a name without regard to case and punctuation, which column names do not preserve."""
    key = re.sub(r"[\W_]", "", name).casefold()
    return next((marker for marker in markers if marker.replace("_", "").casefold() == key), None)


def _require_marker(name: str, markers: dict[str, str], parameter: str) -> str:
    if (marker := _find_marker(name, markers)) is None:
        raise CellflowError(
            f"{parameter} names the marker '{name}'; the measured channels are "
            f"{', '.join(markers)}, and --set intensity.channels adds others"
        )
    return marker


def _parse_phenotype(text: str, markers: dict[str, str]) -> tuple[str, Gates]:
    """Return a definition's name and gates. A hyphen is a sign only after a whole marker name."""
    name, _, definition = (part.strip() for part in text.rpartition("="))
    gates, start = {}, 0
    for index, character in enumerate(definition):
        if character in _SIGNS and (marker := _find_marker(definition[start:index], markers)):
            gates[marker], start = _SIGNS[character], index + 1
    if (remainder := definition[start:].strip()) or not gates:
        _require_marker(re.split(r"\+|-(?!\w)", remainder)[0], markers, "phenotypes")
        raise CellflowError(f"phenotypes has '{text}'; end each marker with + or -")
    return name or definition, gates


def _combine_markers(markers: list[str]) -> dict[str, Gates]:
    """Return a phenotype for each non-empty set of positive markers."""
    if not 1 <= len(markers) <= MAX_COMBINED_MARKERS:
        raise CellflowError(
            f"without phenotypes it combines 1 to {MAX_COMBINED_MARKERS} markers, got "
            f"{len(markers)}; choose them with --set intensity.channels=CD3,CD8, or define "
            'phenotypes, as in --set gating.phenotypes="CD3+ CD8+,CD3+ CD8-"'
        )
    return {
        " ".join(f"{name}+" for name in positive): {name: name in positive for name in markers}
        for count in range(1, len(markers) + 1)
        for positive in itertools.combinations(markers, count)
    }


def assign_phenotypes(
    cells: pd.DataFrame, backgrounds: Mapping[str, Background] | None = None, **parameters: Any
) -> Aggregation:
    """Threshold markers and assign phenotypes.

    Parameters
    ----------
    cells : DataFrame
        One image's cells, with `x`, `y` and the columns of the `intensity` extractor.
    backgrounds : mapping of str to Background, optional
        By the channel's name in the columns. Without it, a marker gets an estimated threshold
        only if the cells form two populations.
    **parameters
        The fields of `Gating`.

    Returns
    -------
    Aggregation
        Its `cells` is a data frame with the index of `cells`.
    """
    return aggregate_frame(Gating(**parameters), cells, None, backgrounds=backgrounds)
