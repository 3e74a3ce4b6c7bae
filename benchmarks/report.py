"""Measure the report's share of a run's CPU time, and the accuracy of its quality flags."""

import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import cv2
import numpy as np
from commands import print_table
from PIL import Image

import cellflow
from cellflow.report import quality
from cellflow.report.cohort import collect_metrics
from cellflow.runner import report_update
from cellflow.store.commit import load_partitions

SETS = [
    ("MoNuSeg", "monuseg/train/images", "histology", 0.25),
    ("CoNSeP", "consep/train/images", "histology", 0.25),
    ("Glioma", "glioma/images", "histology", 0.25),
    ("Herlev", "herlev/images", "cervical-cell", 0.201),
    ("BCCD", "blood/bccd", "blood", None),
    ("DSB 2018", "dsb2018/fluorescence/train/images", "fluorescence", None),
]
DEGRADED_COUNT = 8
FAULTS: dict[str, tuple[str, Callable[[np.ndarray], np.ndarray]]] = {
    "Blur 2 px": ("blurred", lambda pixels: cv2.GaussianBlur(pixels, (0, 0), 2)),
    "Blur 4 px": ("blurred", lambda pixels: cv2.GaussianBlur(pixels, (0, 0), 4)),
    "Faded": ("odd stain", lambda pixels: (255 * (pixels / 255) ** 0.35).astype(np.uint8)),
    "Recoloured": ("odd stain", lambda pixels: np.roll(pixels, 1, axis=2)),
}


def list_images(directory: Path) -> list[Path]:
    return sorted(path for path in directory.rglob("*") if path.suffix in (".png", ".jpg"))


def instrument_cpu_time(owner: object, name: str, durations: list[float]) -> None:
    function = getattr(owner, name)

    def wrapper(*arguments: object, **options: object) -> object:
        start = time.process_time()
        try:
            return function(*arguments, **options)
        finally:
            durations.append(time.process_time() - start)

    setattr(owner, name, wrapper)


def measure_report_costs(data: Path, scratch: Path) -> Iterator[list[str]]:
    """Yield the report's CPU time relative to the rest of a run, in a warmed-up process."""
    durations: list[float] = []
    instrument_cpu_time(report_update, "write_previews", durations)
    instrument_cpu_time(report_update, "write_cohort_report", durations)
    nuclei = cellflow.train(data / "consep/train/points.csv", scratch / "a", mpp=0.25, folds=0)
    pap = cellflow.train(
        data / "herlev/labels.csv", scratch / "b", pipeline="cervical-cell", mpp=0.201, folds=0
    )
    for name, inputs, model, mpp in [
        ("CMU-1-Small-Region.svs", "formats/CMU-1-Small-Region.svs", nuclei, None),
        ("A TCGA slide", "formats/tcga-cr-7395-01a-01-ts1.svs", nuclei, 0.5),
        ("MoNuSeg's fields", "monuseg/train/images", nuclei, 0.25),
        ("Herlev's crops", "herlev/images", pap, 0.201),
    ]:
        for _ in range(2):
            shutil.rmtree(scratch / "out", ignore_errors=True)
            durations.clear()
            start = time.process_time()
            run = cellflow.run(data / inputs, scratch / "out", model=model, mpp=mpp)
            rest = time.process_time() - start - sum(durations)
        size = sum(path.stat().st_size for path in run.directory.previews_directory.iterdir())
        yield [name, f"{sum(durations) / rest:.1%}", f"{size / len(run.finished) / 1e3:.0f}"]


def measure_flag_rates(data: Path, scratch: Path) -> Iterator[list[str]]:
    """Yield the flag counts of degraded copies, each in a cohort of up to 30 original images."""
    for name, directory, pipeline, mpp in SETS:
        paths, root = list_images(data / directory)[1::2], scratch / name
        paths = paths[:: 1 + len(paths) // 31]
        (root / "in").mkdir(parents=True)
        faults = list(FAULTS)[: 2 if pipeline == "fluorescence" else None]
        for index, path in enumerate(paths):
            (root / "in" / f"untouched-{index}{path.suffix}").symlink_to(path.absolute())
            for fault in faults if index < DEGRADED_COUNT else ():
                degraded = FAULTS[fault][1](np.array(Image.open(path).convert("RGB")))
                Image.fromarray(degraded).save(root / "in" / f"{fault}-{index}.bmp")
        stages = {"segmenter": "watershed"} if pipeline in ("histology", "fluorescence") else {}
        run = cellflow.run(root / "in", root / "out", pipeline, mpp=mpp, features="shape", **stages)
        records = [
            record for partition in load_partitions(run.directory) for record in partition.images
        ]
        cohort = [record for record in records if record.image.startswith("untouched")]
        row = [
            name,
            *(
                format_flag_count(flag, collect_metrics(cohort)["flags"])
                for flag in ("blurred", "odd stain")
            ),
        ]
        for fault, (flag, _) in FAULTS.items():
            copies = [record for record in records if record.image.startswith(fault)]
            raised = np.array([collect_metrics([copy, *cohort])["flags"][0] for copy in copies])
            row.append(format_flag_count(flag, raised) if copies else "")
        yield row


def format_flag_count(flag: str, raised: np.ndarray) -> str:
    return f"{(raised >> quality.QC_FLAGS.index(flag) & 1).sum()} of {len(raised)}"


if __name__ == "__main__":
    data = Path(sys.argv[1] if len(sys.argv) > 1 else "../shared/data")
    with tempfile.TemporaryDirectory() as name:
        titles = ["Images", "Untouched: blurred", "Untouched: odd stain", *FAULTS]
        print_table(titles, list(measure_flag_rates(data, Path(name))))
        print_table(
            ["Input", "Added CPU time", "kB per image"],
            list(measure_report_costs(data, Path(name))),
        )
