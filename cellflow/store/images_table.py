"""Write images.csv and regions.csv from the records."""

import csv
import io
import math
import operator
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from cellflow.store import files
from cellflow.store.records import ImageRecord
from cellflow.store.run_directory import RunDirectory

COLUMNS = (
    *("image", "status", "error", "mpp", "cells", "specimen_area_mm2", "specimen_area_px2"),
    *("height", "width", "note", "qc_flags"),
    *("detected_modality", "bit_depth", "white_level", "nuclear_channel"),
)
NUMERIC_COLUMNS = ("mpp", "specimen_area_mm2", "specimen_area_px2", "height", "width", "bit_depth")
ROI_AREA_COLUMNS = ("area_mm2", "area_px2", "specimen_area_mm2", "specimen_area_px2")
# Spreadsheets evaluate text that starts like a formula. A signed number is harmless.
FORMULA = r"^('*(?:[=@\t\r]|[+-].*[^0-9.,]))"
_FORMULA_PATTERN = re.compile(FORMULA, re.S)
_get_image = operator.attrgetter("image")


def escape_formula(value: str) -> str:
    return f"'{value}" if _FORMULA_PATTERN.match(value) else value


def unescape_formula(value: str) -> str:
    return value[1:] if value.startswith("'") and _FORMULA_PATTERN.match(value) else value


def write_csv(
    directory: RunDirectory, path: Path, columns: Sequence[str], rows: Iterable[Iterable[object]]
) -> None:
    """Write a CSV file atomically, with all text escaped for spreadsheets."""
    with files.open_atomic(path, directory.scratch) as file:
        text = io.TextIOWrapper(file, "utf-8", "backslashreplace", newline="")
        writer = csv.writer(text, lineterminator="\n")
        writer.writerow(map(escape_formula, columns))
        for row in rows:
            writer.writerow([escape_formula(v) if v and type(v) is str else v for v in row])
        text.detach()


def write_images_csv(
    directory: RunDirectory,
    records: Iterable[ImageRecord],
    fingerprints: tuple[str, ...],
    total_names: Sequence[str],
    covariates: Sequence[str],
    qc_flags: Mapping[str, Sequence[str]],
) -> None:
    """Write a row for each image that is done or has failed."""
    rows = (
        [
            *(record.image, record.status, record.error, record.mpp, record.accepted_count),
            *_get_specimen_areas(record),
            *(record.height or None, record.width or None),
            format_notes(record, fingerprints),
            ";".join(qc_flags.get(record.image, ())),
            *format_calibration(record.get_calibration()).values(),
            *map(record.totals.get, total_names),
            *map(record.covariates.get, covariates),
        ]
        for record in sorted(records, key=_get_image)
        if record.status in ("done", "failed")
    )
    write_csv(directory, directory.images_csv, [*COLUMNS, *total_names, *covariates], rows)


def write_regions_csv(
    directory: RunDirectory, records: Iterable[ImageRecord], total_names: Sequence[str]
) -> None:
    """Write a row for each ROI of each finished image, or delete the file if no image has ROIs."""
    if not (limited := [record for record in records if record.roi_digest]):
        if directory.roi_directory.exists():  # otherwise a file of that name is the user's
            directory.regions_csv.unlink(missing_ok=True)
        return
    names = ["cells", *total_names]
    rows = (
        [
            *(record.image, name),
            *convert_area(area, record.mpp),
            *convert_area(specimen_area, record.mpp),
            *map(totals.get, names),
        ]
        for record in sorted(limited, key=_get_image)
        for name, area, specimen_area, totals in record.list_rois()
    )
    columns = ["image", "region", *ROI_AREA_COLUMNS, *names]
    write_csv(directory, directory.regions_csv, columns, rows)


def convert_area(area_px: float, mpp: float | None) -> tuple[float | None, int]:
    """Return an area in square millimetres, and in whole pixels."""
    return round(round(area_px) * mpp**2 / 1e6, 9) if mpp else None, round(area_px)


def _get_specimen_areas(record: ImageRecord) -> tuple[float | None, int | None]:
    if record.status != "done":
        return None, None
    return convert_area(record.specimen_fraction * record.height * record.width, record.mpp)


def format_calibration(summary: Mapping[str, Any]) -> dict[str, Any]:
    """Return the images.csv columns of a `Calibration.summary`, which is empty if unknown."""
    is_integer = summary.get("dtype", "").startswith("uint")
    return {
        "detected_modality": summary.get("modality"),
        "bit_depth": math.ceil(math.log2(summary["full_scale"] + 1)) if is_integer else None,
        "white_level": ";".join(f"{level:g}" for level in summary.get("white", ())),
        "nuclear_channel": summary.get("nuclear_channel"),
    }


def format_notes(record: ImageRecord, fingerprints: tuple[str, ...]) -> str:
    """Return the `note` column of an image. `fingerprints` are the current pipeline's."""
    notes = [record.note] if record.note else []
    if record.mpp and record.file_mpp and abs(record.mpp / record.file_mpp - 1) > 0.1:
        notes.append(f"the file's own pixel size is {record.file_mpp:g}")
    if record.status == "done" and record.stage_fingerprints != fingerprints:
        notes.append("results are from an earlier pipeline")
    calibration = record.get_calibration() if record.status == "done" else {}
    if corrected := calibration.get("corrected"):
        notes.append(f"corrected for {' and '.join(corrected)}")
    if calibration.get("rescaled_for_model"):
        notes.append(
            f"resampled by {1 / record.scale:g} to the model's scale, _px columns included"
        )
    if reason := calibration.get("unsuited_for_dab"):
        notes.append(f"DAB is not measured, because {reason}")
    if calibration.get("blank"):
        notes.append("the image has only background")
    if record.roi_digest and record.status == "done":
        overlaps = any(area for _, area, _ in record.roi_areas)
        notes.append("limited to its regions" if overlaps else "its regions all lie outside it")
    return "; ".join(notes)
