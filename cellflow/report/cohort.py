"""report.html and the QC flags, computed from the image records without reading any pixels."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from cellflow import __version__
from cellflow.pipeline.config import compute_fingerprint
from cellflow.pipeline.model import find_builtin_name
from cellflow.report import html, quality
from cellflow.report.flagging import FlaggedClasses
from cellflow.report.rendering import encode_base64
from cellflow.store import files, images_table
from cellflow.store.records import ImageRecord, Partition
from cellflow.store.run_directory import RunDirectory

_SIGNATURE_FILE = "report-stamp"
_MAX_INLINE_BYTES, _MAX_INLINE_PARTITIONS = 12_000_000, 200
_FLAG_NAMES = (*quality.QC_FLAGS, *quality.RESULT_FLAGS)
_SCRIPTS = ("cohort_data", "previews", "overview", "image_page", "cohort_page")
# The first of these per-image values that a run has replaces the flagged fraction in the ranking.
_RANKING_TITLES = {"diagnosis_score": "Diagnosis score", "screening_score": "Screening score"}
# The stored layout of `ImageRecord.preview_metrics`. Older records end before the last index.
_ERROR_INDEX, _SCALAR_INDICES, _MEAN_PROBABILITIES_INDEX = 1, slice(2, 9), 9
_SCALAR_NAMES = ("cell_score", "nucleus_px", "drift", "sharpness", "strength", "red", "blue")


@dataclass(frozen=True)
class CohortReport:
    """The cohort page. `fingerprints` are the current pipeline's; `complete` is false mid-run."""

    partitions: Sequence[Partition]
    flagging: FlaggedClasses
    fingerprints: tuple[str, ...]
    complete: bool

    def is_written(self, directory: RunDirectory) -> bool:
        """Return whether the existing page was written from the same inputs."""
        with suppress(OSError):
            stored = (directory.state / _SIGNATURE_FILE).read_text()
            return stored == self._compute_signature(directory)
        return False

    def write(self, directory: RunDirectory) -> None:
        """Write the page, with the previews of the highest-ranked partitions inline."""
        description = directory.read_description()
        records = [record for partition in self.partitions for record in partition.images]
        sizes = [len(partition.images) for partition in self.partitions]
        added_classes = description.get("added_classes", []) if self.flagging.classes else []
        classes = [*self.flagging.classes, *added_classes]
        numbers = collect_metrics(records, self.flagging.classes)
        numbers["partition"] = np.repeat(np.arange(len(sizes)), sizes)
        values = {n: [r.totals.get(n) for r in records] for n in description.get("totals", [])}
        texts = {n: column for n, column in values.items() if str in set(map(type, column))}
        numbers |= {f"total:{n}": np.array(values[n], float) for n in values if n not in texts}
        ranking_value = next((name for name in _RANKING_TITLES if name in values), None)
        if ranking_value:
            numbers["ranking_score"] = numbers[f"total:{ranking_value}"]
        order = self._rank_images(records, numbers).tolist()
        count_names = {f"count_{name}" for name in classes}
        data = {
            "title": directory.root.name,
            "complete": self.complete,
            "flagging": self.flagging.to_dict(),
            "classWeights": self.flagging.class_weights or [1] * len(self.flagging.classes),
            "priorityClass": self.flagging.priority_class,
            "pipeline": description["pipeline"]["name"],
            "segmenter": description["pipeline"]["segmenter"]["name"],
            "model": description["model"],
            "modelName": self.flagging.model and find_builtin_name(self.flagging.model),
            "addedClasses": added_classes,
            "qualityFlags": _FLAG_NAMES,
            "previewDirectory": directory.previews_directory.name,
            "partitions": [p.name if p.images else "" for p in self.partitions],
            "rankingValue": ranking_value,
            "rankingTitle": _RANKING_TITLES.get(ranking_value or ""),
            "values": [name for name in values if name not in count_names],
            "textValues": [(n, [column[i] or "" for i in order]) for n, column in texts.items()],
            "numbers": [(n, *_encode_column(column[order])) for n, column in numbers.items()],
            **self._collect_texts([records[index] for index in order], classes),
        }
        ranked = dict.fromkeys(numbers["partition"][order].tolist())
        previews = _read_inline_previews(directory, (self.partitions[i].name for i in ranked))
        with files.open_atomic(directory.report, directory.scratch, sync=False) as file:
            html.write_page(file, _SCRIPTS, data, previews)
        signature = self._compute_signature(directory)
        directory.write(directory.state / _SIGNATURE_FILE, signature, sync=False)

    def _compute_signature(self, directory: RunDirectory) -> str:
        stats = [path.stat() for path in (directory.report, directory.state / "records")]
        names = [directory.root.name, *(partition.name for partition in self.partitions)]
        settings = self.flagging.to_dict(), self.fingerprints, self.complete, names, __version__
        return compute_fingerprint(settings, [(stat.st_mtime_ns, stat.st_size) for stat in stats])

    def _rank_images(self, records: Sequence[ImageRecord], numbers: dict[str, Any]) -> np.ndarray:
        """Sort by the ranking score, the flagged fraction, the mean cell score, and the name."""
        by_name = np.array(sorted(range(len(records)), key=lambda i: records[i].image), int)
        keys = [numbers["ranking_score"]] if "ranking_score" in numbers else []
        if self.flagging.flagged:
            flagged = sum(numbers[f"total:count_{name}"] for name in self.flagging.flagged)
            keys += [flagged / np.where(numbers["cells"] > 0, numbers["cells"], np.nan)]
            keys += [numbers["cell_score"]]
        return by_name[np.lexsort([-key[by_name] for key in keys[::-1]])] if keys else by_name

    def _collect_texts(
        self, records: Sequence[ImageRecord], classes: Sequence[str]
    ) -> dict[str, Any]:
        """Return the text columns. Sparse ones are lists of (row, value) pairs."""
        rows = list(enumerate(records))
        notes = ((i, images_table.format_notes(record, self.fingerprints)) for i, record in rows)
        errors = ((i, r.preview_metrics[_ERROR_INDEX]) for i, r in rows if r.preview_metrics)
        names = sorted({name for record in records for name in record.covariates})
        return {
            "images": [record.image for record in records],
            "failed": [(i, r.error) for i, r in rows if r.status == "failed"],
            "waiting": [(i, r.error) for i, r in rows if r.status not in ("done", "failed")],
            "notes": [(i, note) for i, note in notes if note],
            "previewErrors": [(i, error) for i, error in errors if error],
            "regions": [(i, self._list_roi_counts(r, classes)) for i, r in rows if r.roi_digest],
            "manifest": [(n, [record.covariates.get(n, "") for record in records]) for n in names],
        }

    def _list_roi_counts(
        self, record: ImageRecord, classes: Sequence[str]
    ) -> list[tuple[Any, ...]]:
        """Return each ROI's name, specimen area, cell count and counts per class."""
        keys = ["cells", *(f"count_{name}" for name in classes)]
        return [
            (name, round(specimen_area), *map(totals.get, keys))
            for name, _, specimen_area, totals in record.list_rois()
        ]


def collect_metrics(
    records: Sequence[ImageRecord], classes: Sequence[str] = ()
) -> dict[str, np.ndarray]:
    """Return a numeric column per metric, with NaN where unknown, and the QC flag bits."""
    names = "cells", "height", "width", "mpp", "specimen", *_SCALAR_NAMES
    table = np.full((len(records), len(names) + len(classes)), np.nan)
    for row, record in zip(table, records, strict=True):
        cell_count = record.accepted_count if record.status == "done" else None
        row[:5] = cell_count, record.height, record.width, record.mpp, record.specimen_fraction
        if metrics := record.preview_metrics:
            row[5 : len(names)] = metrics[_SCALAR_INDICES]
            probabilities = next(iter(metrics[_MEAN_PROBABILITIES_INDEX:]), None) or ()
            row[len(names) :] = probabilities if len(probabilities) == len(classes) else np.nan
    columns = dict(zip([*names, *(f"mean_p:{name}" for name in classes)], table.T, strict=True))
    image_metrics = np.stack([columns["sharpness"], *map(columns.pop, _SCALAR_NAMES[-3:])], axis=1)
    columns["flags"] = quality.compute_flag_bits(
        columns["cells"], columns["specimen"], columns["drift"], image_metrics
    )
    result_bits = np.fromiter(map(_compute_result_bits, records), np.uint8, len(records))
    columns["flags"] |= result_bits << len(quality.QC_FLAGS)
    return columns


def _compute_result_bits(record: ImageRecord) -> int:
    """Return a bit for each of `quality.RESULT_FLAGS`."""
    if not record.accepted_count:
        return 0
    nulls = (name for name, value in record.totals.items() if value is None)
    lacks_threshold = any(name.startswith("threshold_") for name in nulls)
    return lacks_threshold | ('"unsuited_for_dab":' in record.calibration) << 1


def compute_qc_flags(records: Sequence[ImageRecord]) -> dict[str, list[str]]:
    """Return the names of the QC flags of each image that has any."""
    bit_fields = collect_metrics(records)["flags"].tolist()
    return {
        record.image: [name for bit, name in enumerate(_FLAG_NAMES) if bits >> bit & 1]
        for record, bits in zip(records, bit_fields, strict=True)
        if bits
    }


def _encode_column(column: np.ndarray) -> tuple[int, str]:
    """Return the bytes per value, and the values. float32 holds counts exactly up to 2**24."""
    byte_count = 8 if (np.abs(column, dtype=float) > 2**24).any() else 4
    return byte_count, encode_base64(column.astype(f"<f{byte_count}"))


def _read_inline_previews(
    directory: RunDirectory, names: Iterable[str]
) -> Iterator[tuple[str, str]]:
    """Yield the partitions' preview scripts, in order, up to the limits on count and size."""
    remaining_bytes = _MAX_INLINE_BYTES
    for name in itertools.islice(names, _MAX_INLINE_PARTITIONS):
        path = directory.get_previews_path(name)
        with suppress(FileNotFoundError, UnicodeError):
            remaining_bytes -= path.stat().st_size
            if remaining_bytes < 0:
                return
            if "<" not in (source := path.read_text("ascii")):
                yield name, source
