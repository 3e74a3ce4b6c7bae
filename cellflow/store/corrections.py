"""The user's corrections of cell classes: a journal with one file per edit.

Saving or undoing an edit is one rename, so it needs no lock and is safe during a run. Corrections
name a position rather than a cell id, and so outlast any change of the pipeline.
"""

import json
import math
import re
import time
import uuid
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from cellflow.errors import CellflowError
from cellflow.pipeline.config import compute_fingerprint
from cellflow.store import files
from cellflow.store.records import ImageRecord
from cellflow.store.run_directory import RunDirectory

NOT_A_CELL = "not a cell"
_EDIT_ID = re.compile(r"\d{20}-[0-9a-f]{8}")
_MAX_CLASS_LENGTH, _CANDIDATE_COUNT = 100, 4


class Correction(NamedTuple):
    """The class of the cell at a position.

    Attributes
    ----------
    x, y : float
        The position in full-resolution pixels, normally the cell's `x` and `y`.
    class_name : str
        Any class, `NOT_A_CELL`, or "" to return the cell to the model.
    content_digest : str
        That of the image's record. The correction does not apply to another file of that name.
    """

    image: str
    x: float
    y: float
    class_name: str
    content_digest: str = ""


def list_edits(directory: RunDirectory) -> list[str]:
    """Return the ids of the edits that are in force, oldest first."""
    names = (name.removesuffix(".json") for name in files.list_names(directory.corrections))
    return sorted(filter(_EDIT_ID.fullmatch, names))


def compute_edits_digest(edit_ids: Sequence[str]) -> str:
    return compute_fingerprint(edit_ids) if edit_ids else ""


def save_edit(directory: RunDirectory, corrections: Iterable[Correction]) -> str:
    """Durably store corrections as one edit, and return its id."""
    rows = [
        {"image": image, "x": float(x), "y": float(y), "class": name.strip(), "digest": digest}
        for image, x, y, name, digest in corrections
    ]
    for row in rows:
        _validate_row(row)
    # An edit sorts after all that exist, even if another node's clock is ahead.
    latest = max((int(edit[:20]) for edit in list_edits(directory)), default=0)
    edit_id = f"{max(time.time_ns(), latest + 1):020}-{uuid.uuid4().hex[:8]}"
    directory.make_directory(directory.corrections)
    path = directory.corrections / f"{edit_id}.json"
    # A starting run clears the scratch directory, so the temporary file is written beside `path`.
    files.write_atomic(path, json.dumps({"corrections": rows}))
    path.chmod(directory.root.stat().st_mode & 0o666)
    return edit_id


def _validate_row(row: dict) -> None:
    if not (math.isfinite(row["x"]) and math.isfinite(row["y"])):
        raise CellflowError(f"x and y must be finite, got {row['x']} and {row['y']}")
    if len(name := row["class"]) > _MAX_CLASS_LENGTH or not name.isprintable():
        raise CellflowError(
            f"a class name must be at most {_MAX_CLASS_LENGTH} printable characters, "
            f"got {name!r:.40}"
        )


def undo_edit(directory: RunDirectory, edit_id: str) -> bool:
    """Withdraw an edit, and return whether it was in force. Its file is kept."""
    if not _EDIT_ID.fullmatch(edit_id):
        return False
    path = directory.corrections / f"{edit_id}.json"
    try:
        path.rename(path.with_suffix(".undone"))
    except FileNotFoundError:
        return False
    return True


def _read_edit(directory: RunDirectory, edit_id: str) -> list[Correction]:
    rows = directory.read_json(directory.corrections / f"{edit_id}.json").get("corrections", ())
    keys = "image", "x", "y", "class", "digest"
    return [Correction(*(row[key] for key in keys)) for row in rows]


class CorrectionLog:
    """A snapshot of the corrections that are in force.

    Attributes
    ----------
    edit_ids : list of str
        The edits that the snapshot holds. It is outdated once `list_edits` differs.
    """

    def __init__(self, directory: RunDirectory, previous: CorrectionLog | None = None) -> None:
        """Edits never change, so those of a `previous` snapshot are not read again."""
        self.edit_ids = list_edits(directory)
        cached = previous._edits if previous else {}
        self._edits: dict[str, list[Correction]] = {
            edit_id: cached.get(edit_id) or _read_edit(directory, edit_id)
            for edit_id in self.edit_ids
        }
        self._by_image: dict[str, list[tuple[str, Correction]]] = defaultdict(list)
        for edit_id, edit in self._edits.items():
            for correction in edit:
                self._by_image[correction.image].append((edit_id, correction))

    def list_corrections(self, record: ImageRecord) -> list[Correction]:
        """Return the latest correction at each position of an image, oldest first."""
        if not self._by_image:
            return []
        edits = [item for name in record.names for item in self._by_image.get(name, ())]
        latest: dict[tuple[float, float], Correction] = {}
        for _, correction in sorted(edits, key=lambda item: item[0]):
            if len({correction.content_digest, record.content_digest} - {""}) < 2:
                latest.pop((correction.x, correction.y), None)
                latest[correction.x, correction.y] = correction
        corrections = list(latest.values())
        return corrections if any(item.class_name for item in corrections) else []

    def compute_digest(self, record: ImageRecord) -> str:
        """Return a hash of an image's corrections, or "" if it has none."""
        corrections = self.list_corrections(record)
        return compute_fingerprint([item[1:4] for item in corrections]) if corrections else ""


def match_corrections(
    corrections: Sequence[Correction], centres: np.ndarray, boxes: np.ndarray
) -> dict[int, str]:
    """Return the class of each corrected cell, by row index.

    A correction applies to the nearest cell whose box contains its position. `centres` has each
    cell's (y, x), and `boxes` its (top, left, height, width), in full-resolution pixels.
    """
    if not (corrections and len(centres)):
        return {}
    from scipy.spatial import KDTree

    points = np.array([(item.y, item.x) for item in corrections])
    ranks = range(1, min(_CANDIDATE_COUNT, len(centres)) + 1)
    tree = KDTree(centres, balanced_tree=False, compact_nodes=False)
    candidates = tree.query(points, list(ranks))[1]
    offsets = points[:, None] + 0.5 - boxes[candidates, :2]
    is_inside = ((offsets >= 0) & (offsets <= boxes[candidates, 2:])).all(axis=2)
    classes = {
        int(rows[inside.argmax()]): correction.class_name
        for correction, rows, inside in zip(corrections, candidates, is_inside, strict=True)
        if inside.any()
    }
    return {row: name for row, name in classes.items() if name}
