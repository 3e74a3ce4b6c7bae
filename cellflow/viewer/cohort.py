"""A snapshot of a run directory's committed results, and the list of its images."""

import functools
import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

from cellflow.errors import CellflowError
from cellflow.report.cohort import compute_qc_flags
from cellflow.report.flagging import FlaggedClasses
from cellflow.store import commit
from cellflow.store.records import ImageRecord
from cellflow.store.run_directory import RunDirectory
from cellflow.viewer.cells import ImageCells

PAGE_SIZE = 50


class UnknownImageError(CellflowError):
    """The run has no finished image of the requested name."""


def read_results_signature(directory: RunDirectory) -> tuple[int, ...]:
    """Return a value that changes with every commit."""
    paths = directory.records_directory, directory.description_path
    return tuple(path.stat().st_mtime_ns if path.exists() else 0 for path in paths)


class Cohort:
    """The results that were committed when it was created. `records` is sorted by image name."""

    def __init__(self, directory: RunDirectory) -> None:
        self.directory, self.signature = directory, read_results_signature(directory)
        self.description = directory.read_description()
        partitions = commit.load_partitions(directory)
        self.records = sorted((r for p in partitions for r in p.images), key=lambda r: r.image)
        self.partitions = [partition for partition in partitions if partition.has_table]
        self._finished = {r.image: (p, r) for p in partitions for r in p.finished}
        self.finished = [record for record in self.records if record.status == "done"]
        self.cell_count = sum(record.accepted_count for record in self.finished)
        self.flagging = FlaggedClasses.from_directory(directory).apply_stored_selection(directory)

    def get_record(self, image: str) -> ImageRecord:
        if image not in self._finished:
            raise UnknownImageError(f"the run has no finished image '{image}'")
        return self._finished[image][1]

    def open_cells(self, image: str) -> ImageCells:
        record = self.get_record(image)
        return ImageCells(self.directory, self._finished[image][0], record)

    def get_neighbours(self, image: str) -> dict[str, str | None]:
        """Return the names of the previous and the next finished image."""
        names = [None, *(record.image for record in self.finished), None]
        index = names.index(image)
        return {"previous": names[index - 1], "next": names[index + 1]}

    @functools.cached_property
    def _qc_flags(self) -> dict[str, list[str]]:
        return compute_qc_flags(self.records)

    def _compute_flagged_fraction(self, record: ImageRecord) -> float | None:
        counts = [record.totals.get(f"count_{name}") for name in self.flagging.flagged]
        cell_count = record.accepted_count
        return sum(filter(None, counts)) / cell_count if cell_count and None not in counts else None

    def list_images(
        self, search: str, sort: str, page: int, label_counts: Counter[str], classes: Sequence[str]
    ) -> dict[str, Any]:
        """Return a page of images. `sort` is a key, with a leading "-" for descending order."""
        sort_keys = {
            "name": lambda record: record.image.casefold(),
            "cells": lambda record: record.accepted_count,
            "labels": lambda record: label_counts[record.image],
            "flagged": lambda record: self._compute_flagged_fraction(record) or 0,
        }
        if sort.removeprefix("-") not in sort_keys:
            sort = "-flagged" if self.flagging.flagged else "name"
        words = search.casefold().split()

        def is_match(record: ImageRecord) -> bool:
            text = " ".join([record.image, *record.covariates.values()]).casefold()
            return all(word in text for word in words)

        matches = filter(is_match, self.records) if words else self.records
        records = sorted(matches, key=sort_keys[sort.removeprefix("-")], reverse=sort[0] == "-")
        shown, paging = select_page(records, page, PAGE_SIZE)
        images = [
            self._describe_record(r, classes) | {"labels": label_counts[r.image]} for r in shown
        ]
        return paging | {"sort": sort, "images": images}

    def _describe_record(self, record: ImageRecord, classes: Sequence[str]) -> dict[str, Any]:
        return {
            "image": record.image,
            "status": "pending" if record.status == "due" else record.status,
            "error": record.error,
            "manifest": " · ".join(filter(None, record.covariates.values())),
            "cells": record.accepted_count,
            "counts": [record.totals.get(f"count_{name}") or 0 for name in classes],
            "flagged": self._compute_flagged_fraction(record),
            "qc_flags": self._qc_flags.get(record.image, []),
        }


def select_page[Item](items: list[Item], page: int, size: int) -> tuple[list[Item], dict[str, Any]]:
    """Return the items of the nearest page that exists, and its description."""
    page = max(min(page, math.ceil(len(items) / size) - 1), 0)
    return items[page * size : (page + 1) * size], {
        "page": page,
        "page_size": size,
        "count": len(items),
    }
