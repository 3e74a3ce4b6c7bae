"""The user's labels: matching stored corrections to cells, and combining them with the model's."""

import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np

from cellflow.errors import CellflowError
from cellflow.pipeline.config import compute_fingerprint
from cellflow.store import corrections
from cellflow.store.corrections import NOT_A_CELL, Correction, CorrectionLog
from cellflow.store.run_directory import RunDirectory
from cellflow.viewer.cells import ImageCells, find_rows
from cellflow.viewer.cohort import Cohort

MAX_CLASS_COUNT = 100
_CANDIDATE_COUNT = 4

type Position = tuple[float, float]
type MatchCache = dict[object, dict[Position, int | None]]


def _get_classes_path(directory: RunDirectory) -> Path:
    return directory.state / "viewer-classes.json"


def read_added_classes(directory: RunDirectory) -> list[str]:
    """Return the classes that were added in the viewer, in the order of their shortcuts."""
    return list(directory.read_json(_get_classes_path(directory)).get("classes", ()))


class Labels:
    """A snapshot of the labels of a cohort.

    Attributes
    ----------
    classes : list of str
        The model's classes, then those added in the viewer, then any other that has labels.
    names, codes : list, dict
        The classes, `NOT_A_CELL`, and None for a cell without a class; and the index of each.
    class_counts, image_counts : Counter
        The number of labels of each class and in each image.
    """

    def __init__(self, cohort: Cohort, previous: Labels | None = None) -> None:
        self.cohort, self._added_classes = cohort, read_added_classes(cohort.directory)
        self._log: CorrectionLog = CorrectionLog(
            cohort.directory, previous._log if previous else None
        )
        self._matches: MatchCache = previous._matches if previous else defaultdict(dict)
        self._corrections = {
            record.image: items
            for record in cohort.finished
            if (items := self._log.list_corrections(record))
        }
        labelled = [
            (image, c.class_name)
            for image, items in self._corrections.items()
            for c in items
            if c.class_name
        ]
        self.image_counts = Counter(image for image, _ in labelled)
        self.class_counts = Counter(name for _, name in labelled)
        names = [*cohort.flagging.classes, *self._added_classes, *sorted(self.class_counts)]
        self.classes = [name for name in dict.fromkeys(names) if name != NOT_A_CELL]
        self.names: list[str | None] = [*self.classes, NOT_A_CELL, None]
        self.codes = {name: code for code, name in enumerate(self.names)}
        self.revision = compute_fingerprint(self._log.edit_ids)
        self._labels_by_image: dict[str, tuple[np.ndarray, np.ndarray]] = {}
        self._lock = threading.Lock()

    def is_current(self) -> bool:
        directory = self.cohort.directory
        has_same_edits = corrections.list_edits(directory) == self._log.edit_ids
        return has_same_edits and read_added_classes(directory) == self._added_classes

    def get_image_revision(self, image: str) -> str:
        return compute_fingerprint([item[1:4] for item in self._corrections.get(image, ())])

    def get_labels(self, cells: ImageCells) -> tuple[np.ndarray, np.ndarray]:
        """Return the ascending labelled rows, and their indices into `names`."""
        image = cells.record.image
        if image not in self._corrections:
            return np.zeros(0, np.int32), np.zeros(0, np.int16)
        with self._lock:
            if image not in self._labels_by_image:
                items, matches = self._corrections[image], self._matches[cells.key]
                if positions := list({(item.x, item.y) for item in items} - matches.keys()):
                    matches |= _match_positions(cells, positions)
                by_row = {matches[item.x, item.y]: item.class_name for item in items}
                rows = sorted(row for row, name in by_row.items() if name and row is not None)
                codes = [self.codes[by_row[row]] for row in rows]
                self._labels_by_image[image] = np.array(rows, np.int32), np.array(codes, np.int16)
            return self._labels_by_image[image]

    def save_labels(self, items: Iterable[tuple[str, float, float, str | None]]) -> str:
        """Store (image, x, y, label) items as one edit, and return its id. None removes a label."""
        edit, known = [], {*self.classes, NOT_A_CELL, None}
        for image, x, y, label in items:
            if label not in known:
                raise CellflowError(f"there is no class '{label}'; add it first")
            digest = self.cohort.get_record(image).content_digest
            edit.append(Correction(image, x, y, label or "", digest))
        return corrections.save_edit(self.cohort.directory, edit)

    def add_class(self, name: str) -> None:
        name = " ".join(name.split())
        if not name or not name.isprintable():
            raise CellflowError(f"a class name must be printable and not empty, got {name!r}")
        for other in (*self.classes, NOT_A_CELL):
            if other.casefold() == name.casefold():
                raise CellflowError(f"the class '{other}' exists already")
        if len(self.classes) >= MAX_CLASS_COUNT:
            raise CellflowError(f"a run can have at most {MAX_CLASS_COUNT} classes")
        self._write_classes([*self.classes, name])

    def remove_class(self, name: str) -> None:
        if count := self.class_counts[name]:
            raise CellflowError(f"the class '{name}' has {count} labels; remove those first")
        self._write_classes([other for other in self.classes if other != name])

    def _write_classes(self, names: Sequence[str]) -> None:
        directory, model_classes = self.cohort.directory, self.cohort.flagging.classes
        added = [name for name in names if name in self._added_classes or name not in model_classes]
        directory.write_json(_get_classes_path(directory), {"classes": added})


def _match_positions(cells: ImageCells, positions: list[Position]) -> dict[Position, int | None]:
    """Return the rows that the store will correct. Masks are read only after a re-segmentation."""
    matches = dict(zip(positions, cells.index.find_equal(np.array(positions)), strict=True))
    unmatched = (position for position, row in matches.items() if row is None)
    # In order of y, so that each row group is read once.
    for x, y in sorted(unmatched, key=lambda position: position[1]):
        rows = np.sort(cells.index.find_nearest(x, y, 2 * cells.extents[1], _CANDIDATE_COUNT))
        geometry = cells.read_centres(rows), cells.read_boxes(rows, cells.record.regions[0])
        indices = corrections.match_corrections([Correction("", x, y, NOT_A_CELL)], *geometry)
        matches[x, y] = next((int(rows[index]) for index in indices), None)
    return matches


class CellClasses:
    """The displayed class of an image's cells: the user's label, or else the model's class.

    `predict_classes` replaces the stored classes. It maps ascending rows to indices into
    `predicted_names`. Codes are indices into `names`, which are those of `labels`.
    """

    def __init__(
        self,
        cells: ImageCells,
        labels: Labels,
        predict_classes: Callable[[np.ndarray], np.ndarray] | None = None,
        predicted_names: Sequence[str] = (),
    ) -> None:
        self.names, self._codes = labels.names, labels.codes
        self._cells, self._predict_classes = cells, predict_classes
        self._predicted_codes = self._encode_names(predicted_names)
        self.labelled_rows, self._labelled_codes = labels.get_labels(cells)

    def _encode_names(self, names: Iterable[str]) -> np.ndarray:
        """Return the codes of `names`, followed by that of None, which index -1 selects."""
        none = self._codes[None]
        return np.array([*(self._codes.get(name, none) for name in names), none], np.int16)

    def _read_codes(self, column_name: str, rows: np.ndarray) -> np.ndarray:
        if column_name not in self._cells.table.schema.names:
            return np.full(len(rows), self._codes[None], np.int16)
        column = self._cells.read_column(column_name)
        return self._encode_names(column.categories or ()).take(column.values.take(rows))

    def get_codes(self, rows: np.ndarray) -> np.ndarray:
        """Return the class codes of ascending `rows`."""
        if self._predict_classes:
            codes = self._predicted_codes[self._predict_classes(rows)]
        else:
            codes = self._read_codes("class", rows)
            # The table may hold labels that have been undone since they were applied.
            if "class_source" in self._cells.table.schema.names:
                is_applied = self._cells.read_column("class_source").values[rows] >= 0
                codes[is_applied] = self._read_codes("predicted_class", rows[is_applied])
        indices, is_present = find_rows(rows, self.labelled_rows)
        codes[indices] = self._labelled_codes[is_present]
        return codes

    def count_classes(self) -> list[tuple[str | None, int]]:
        codes = self.get_codes(np.arange(self._cells.record.row_count, dtype=np.int32))
        counts = np.bincount(codes, minlength=len(self.names)).tolist()
        return list(zip(self.names, counts, strict=True))
