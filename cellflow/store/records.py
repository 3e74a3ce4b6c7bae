"""Image records and partitions, and their JSON schema."""

import json
import operator
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from typing import Any, Literal, Self

from cellflow.arrays.grid import Grid
from cellflow.pipeline.config import compute_fingerprint

type Status = Literal["due", "done", "failed", "waiting"]
type Totals = dict[str, Any]

PARTITION_NAME = re.compile(r"[\w-]+-[0-9a-f]{16}(\.\d+)?")
_MANIFEST_SUFFIXES = (".csv", ".tsv", ".txt")

# The stored key of each attribute. Keys are part of the format: add to them, and never rename.
_RECORD_KEYS = {
    "image": "image",
    "source": "source",
    "path": "path",
    "signature": "stamp",
    "scene": "scene",
    "scene_count": "scenes",
    "input_root": "origin",
    "height": "height",
    "width": "width",
    "file_mpp": "file_mpp",
    "mpp": "mpp",
    "note": "note",
    "covariates": "covariates",
    "status": "status",
    "error": "error",
    "permanent": "permanent",
    "pipeline_id": "recipe",
    "stage_fingerprints": "steps",
    "regions": "regions",
    "scale": "scale",
    "row_count": "rows",
    "tile_count": "tiles",
    "label_offset": "corner",
    "specimen_fraction": "specimen_share",
    "totals": "totals",
    "preview_metrics": "review",
    "roi_digest": "drawn",
    "roi_areas": "drawn_areas",
    "roi_totals": "drawn_totals",
    "manifest_mpp": "manifest_mpp",
    "content_digest": "content_digest",
    "ctime_ns": "ctime_ns",
    "former_names": "former_names",
    "tissue_mask_digest": "tissue_mask",
    "outlines_digest": "outlines",
    "corrections_digest": "corrections",
    "rejected_count": "rejected",
    "channels": "channels",
    "calibration": "calibration",
}


@dataclass(slots=True)
class ImageRecord:
    """The input identity, status and stored results of one image.

    Attributes
    ----------
    image, source : str
        The names of the image and of its file, which differ by a ``#scene`` suffix.
    path, input_root : str
        Where the file was last read, and the input through which it was listed.
    signature : str
        The file's size, modification time and reader.
    status : {"due", "done", "failed", "waiting"}
        "due" is pending, and "waiting" means that the file was still being written.
    permanent : bool
        The failure is not retried until the input or the pipeline changes, or --retry-failed.
    pipeline_id : str
        The pipeline that was last applied.
    stage_fingerprints : tuple of str
        The stages whose results are stored, segmenter first.
    regions : tuple of str
        The names of each cell's masks.
    scale : float
        Full-resolution pixels per pixel of the stored masks.
    row_count : int
        The image's rows in the masks file.
    label_offset : tuple of int
        The image's top and left in the partition's label arrays.
    roi_digest : str
        Identifies the ROIs that limit the image. `roi_areas` and `roi_totals` have an item each.
    manifest_mpp : float or None
        The pixel size in the manifest that last listed the image.
    content_digest, ctime_ns
        A hash of a sample of the file's bytes, and the inode change time at which it was valid.
    former_names : tuple of str
        The image's names before its file was moved.
    corrections_digest, rejected_count
        Identifies the corrections in the table, and counts the rows marked as not a cell.
    tissue_mask_digest, outlines_digest : str
        The files of `store.aggregation`, or "" if the image has none.
    channels : tuple of str
        The channel names.
    calibration : str
        `Calibration.summary` as JSON, which takes far less memory than a dict. Empty if unknown.
    """

    image: str
    source: str
    path: str
    signature: str
    scene: str = ""
    scene_count: int = 1
    input_root: str = ""
    height: int = 0
    width: int = 0
    file_mpp: float | None = None
    mpp: float | None = None
    note: str = ""
    covariates: dict[str, str] = field(default_factory=dict)
    status: Status = "due"
    error: str = ""
    permanent: bool = False
    pipeline_id: str = ""
    stage_fingerprints: tuple[str, ...] = ()
    regions: tuple[str, ...] = ()
    scale: float = 1.0
    row_count: int = 0
    tile_count: int = 0
    label_offset: tuple[int, int] = (0, 0)
    specimen_fraction: float = 0.0
    totals: Totals = field(default_factory=dict)
    preview_metrics: tuple[Any, ...] = ()
    roi_digest: str = ""
    roi_areas: Sequence[tuple[str, float, float]] = ()
    roi_totals: Sequence[Totals] = ()
    manifest_mpp: float | None = None
    content_digest: str = ""
    ctime_ns: int = 0
    former_names: tuple[str, ...] = ()
    tissue_mask_digest: str = ""
    outlines_digest: str = ""
    corrections_digest: str = ""
    rejected_count: int = 0
    channels: tuple[str, ...] = ()
    calibration: str = ""

    @property
    def names(self) -> tuple[str, ...]:
        return (self.image, *self.former_names)

    @property
    def input_fingerprint(self) -> str:
        """Changes with the file's signature and with its ROIs."""
        return self.signature + self.roi_digest

    @property
    def cell_count(self) -> int:
        """The image's rows in the cell table."""
        return self.row_count if self.status == "done" else 0

    @property
    def accepted_count(self) -> int:
        """The image's cells, without those that the user has rejected."""
        return self.cell_count and self.cell_count - self.rejected_count

    @property
    def grid(self) -> Grid:
        """The grid of the stored masks."""
        return Grid(self.height, self.width, self.mpp, self.scale)

    def get_calibration(self) -> dict[str, Any]:
        return json.loads(self.calibration) if self.calibration else {}

    def set_calibration(self, summary: dict[str, Any]) -> None:
        self.calibration = json.dumps(summary, separators=(",", ":"))

    def list_rois(self) -> list[tuple[str, float, float, Totals]]:
        """Return the name, area, specimen area and totals of each ROI of a finished image."""
        if self.status != "done":
            return []
        pairs = zip(self.roi_areas, self.roi_totals, strict=True)
        return [(*areas, totals) for areas, totals in pairs]

    def mark_failed(self, error: str, *, permanent: bool) -> None:
        """Remove the image from the cell table. Its masks stay available to later runs."""
        self.status, self.error, self.permanent = "failed", error, permanent
        self.stage_fingerprints = self.stage_fingerprints[:1]
        self.totals, self.preview_metrics = {}, ()

    def __reduce__(self) -> tuple[Any, ...]:
        # Several times faster to pickle and copy than the default for a class with slots.
        return ImageRecord, _get_values(self)

    def to_dict(self) -> dict[str, Any]:
        return dict(zip(_STORED_KEYS, _get_values(self), strict=True))

    @classmethod
    def from_dict(cls, values: dict[str, Any]) -> Self:
        """Load a stored record. A key that an earlier release did not write takes its default."""
        record = cls(**{name: values[key] for name, key in _RECORD_KEYS.items() if key in values})
        if "manifest_mpp" not in values and record.input_root.lower().endswith(_MANIFEST_SUFFIXES):
            record.manifest_mpp = None if record.mpp == record.file_mpp else record.mpp
        # Interning saves memory: 100,000 records share a few of these strings.
        record.stage_fingerprints = tuple(map(sys.intern, record.stage_fingerprints))
        record.regions = tuple(map(sys.intern, record.regions))
        record.pipeline_id = sys.intern(record.pipeline_id)
        record.input_root = sys.intern(record.input_root)
        record.label_offset = (record.label_offset[0], record.label_offset[1])
        record.preview_metrics = tuple(record.preview_metrics)
        record.channels = tuple(map(sys.intern, record.channels))
        record.former_names = tuple(record.former_names)
        record.roi_areas, record.roi_totals = record.roi_areas or (), record.roi_totals or ()
        return record


_STORED_KEYS = [_RECORD_KEYS[item.name] for item in fields(ImageRecord)]
_get_values = operator.attrgetter(*(item.name for item in fields(ImageRecord)))


@dataclass(slots=True)
class Partition:
    """Images that share one set of result files: a tiled image, or a batch of small images.

    Attributes
    ----------
    schema : str
        The id of the `TableSchema` with which the partition's table was written.
    source : str
        The partition from which stored results are reused, or "". Not stored.
    null_columns : tuple of str
        Result columns of the table that belong to other partitions' pipelines.
    deactivated_at : float
        When the partition was last superseded, as a Unix time.
    deactivated_from : str
        The id of the directory's pipeline just before that.
    """

    name: str
    is_batch: bool
    schema: str
    images: list[ImageRecord]
    source: str = ""
    null_columns: tuple[str, ...] = ()
    deactivated_at: float = 0.0
    deactivated_from: str = ""

    @property
    def finished(self) -> list[ImageRecord]:
        """The images that have rows in the table, in row order."""
        return [record for record in self.images if record.status == "done"]

    @property
    def segmented(self) -> list[ImageRecord]:
        """The images that have rows in the masks file, in row order."""
        return [record for record in self.images if record.stage_fingerprints]

    @property
    def has_table(self) -> bool:
        return any(record.status == "done" for record in self.images)

    @property
    def has_masks(self) -> bool:
        return any(record.stage_fingerprints for record in self.images)

    def to_json(self) -> str:
        values = {
            "name": self.name,
            "packed": self.is_batch,
            "schema": self.schema,
            "null_columns": self.null_columns,
            "deactivated_at": self.deactivated_at,
            "deactivated_from": self.deactivated_from,
            "images": [record.to_dict() for record in self.images],
        }
        return json.dumps(values, separators=(",", ":"))

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        values = json.loads(text)
        images = list(map(ImageRecord.from_dict, values["images"]))
        return cls(
            values["name"],
            values["packed"],
            values["schema"],
            images,
            null_columns=tuple(values.get("null_columns", ())),
            deactivated_at=values.get("deactivated_at", 0.0),
            deactivated_from=values.get("deactivated_from", ""),
        )


def compute_base_name(image_names: Sequence[str], *, is_batch: bool) -> str:
    """Return the name of the first partition of these images. Later ones add ".1", ".2" ..."""
    prefix = re.sub(r"[^A-Za-z0-9]+", "-", image_names[0])[-48:].strip("-") or "image"
    return f"{prefix}-{compute_fingerprint(is_batch, image_names)}"


def get_base_name(partition_name: str) -> str:
    return partition_name.partition(".")[0]
