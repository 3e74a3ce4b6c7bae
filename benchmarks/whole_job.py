"""A whole run against the fastest hand-assembled library stack, on all-tissue slides.

Runs share one warm Dask worker, so that neither side's time includes imports or compilation. A
run's CPU time is that of the driver, the scheduler and the worker together.
"""

import argparse
import importlib
import itertools
import json
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

import cv2
import numpy as np
import psutil
import tifffile
from commands import print_table, run_python
from PIL import Image

import cellflow
from cellflow.executors.base import ExecutorPaths
from cellflow.executors.dask_executor import open_dask_executor

MPPS = {"20x": 0.5, "40x": 0.25}
JOBS: dict[str, dict[str, Any]] = {
    "watershed": {"segmenter": "watershed"},
    "small": {"settings": {"net.size": "small"}},
    "v1": {"settings": {"net.size": "v1"}},
    "medium": {},
    "tissue-cells": {"model": "tissue-cells"},
    "large": {"settings": {"net.size": "large"}},
    "cytology": {"pipeline": "cytology"},
}
TISSUES = {
    "monuseg": ("monuseg/train/images", 0.25),
    "consep": ("consep/train/images", 0.25),
    "cric": ("cric/images", 0.4),
}
"""The directory and pixel size of the images that make up a slide."""
MAX_IMAGE_COUNT = 100
WARM_UP_SIDE_PX, WARM_UP_TILE_PX = 960, 480

type Measurement = Callable[[Path, dict[str, Any]], float]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shared", nargs="?", default="../shared", type=Path)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=["watershed", "small", "medium"])
    parser.add_argument("--scans", nargs="+", choices=MPPS, default=list(MPPS))
    parser.add_argument("--tissue", choices=TISSUES, default="monuseg")
    parser.add_argument("--side", type=int, default=8192, help="the slide's side in pixels at 20x")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--avx2", action="store_true", help="hide AVX-512 from every library")
    return parser.parse_args()


def rerun_without_avx512(scratch: Path) -> None:
    """Run this command again, with CPUID masked in every process. Needs a C compiler."""
    library, source = scratch / "hide_avx512.so", Path(__file__).with_name("hide_avx512.c")
    subprocess.run(["cc", "-O2", "-shared", "-fPIC", source, "-o", library], check=True)
    # glibc selects its own functions before it loads the library.
    tunables = "glibc.cpu.hwcaps=-AVX512F,-AVX512VL,-AVX512BW,-AVX512DQ,-AVX512CD"
    environment = os.environ | {"LD_PRELOAD": str(library), "GLIBC_TUNABLES": tunables}
    arguments = [argument for argument in sys.argv if argument != "--avx2"]
    subprocess.run([sys.executable, *arguments], env=environment, check=True)


def load_fields(directory: Path, zoom: float, side: int) -> list[np.ndarray]:
    """Resize the images by `zoom`, and cut them into squares. A short image is mirrored."""
    fields = []
    for path in sorted(directory.glob("*.*"))[:MAX_IMAGE_COUNT]:
        image = np.asarray(Image.open(path).convert("RGB"))
        image = cv2.resize(image, None, fx=zoom, fy=zoom, interpolation=cv2.INTER_AREA)
        padding = [(0, max(side - length, 0)) for length in image.shape[:2]]
        image = np.pad(image, [*padding, (0, 0)], "reflect")
        starts = (range(0, length - side + 1, side) for length in image.shape[:2])
        fields += [image[y : y + side, x : x + side] for y, x in itertools.product(*starts)]
    return [np.rot90(field, turn) for field in fields for turn in range(4)]


def write_slide(path: Path, args: argparse.Namespace, side: int, mpp: float) -> Path:
    """Write an Aperio-style JPEG mosaic of `args.tissue`, like that of make_slide.py."""
    tool, (directory, image_mpp) = importlib.import_module("make_slide"), TISSUES[args.tissue]
    fields = load_fields(args.shared / "data" / directory, image_mpp / mpp, tool.FIELD)
    layout = tool.lay_out(side, 1.0, len(fields), seed=7)
    with tifffile.TiffWriter(path, bigtiff=True) as slide:
        for factor in (1, 4, 16):
            slide.write(
                tool.tiles(fields, layout, side, factor),
                shape=(side // factor, side // factor, 3),
                dtype="uint8",
                tile=(tool.TILE, tool.TILE),
                compression="jpeg",
                compressionargs={"level": 80},
                description=f"Aperio Image Library v12\r\n{side}x{side}|MPP = {mpp}",
                metadata=None,
            )
            if factor == 1:  # an Aperio file's second page is its thumbnail
                colours = np.array([field.mean((0, 1)) for field in fields], np.uint8)
                slide.write(colours[layout], description="Aperio Image Library v12", metadata=None)
    return path


def get_cpu_seconds() -> float:
    """Return the CPU time of this process and its running descendants."""
    processes = psutil.Process(), *psutil.Process().children(recursive=True)
    return sum(sum(process.cpu_times()[:2]) for process in processes)


def compare_jobs(args: argparse.Namespace, scratch: Path, measure_run: Measurement) -> None:
    area_mm2 = (args.side * 0.5e-3) ** 2
    slides = {
        scan: write_slide(scratch / f"{scan}.svs", args, round(args.side * 0.5 / mpp), mpp)
        for scan, mpp in MPPS.items()
        if scan in ("20x", *args.scans)
    }
    for scan in slides:
        small_slide = write_slide(scratch / "warm-up.svs", args, WARM_UP_SIDE_PX, MPPS[scan])
        for job in args.jobs:
            measure_run(small_slide, JOBS[job] | {"tile_size": WARM_UP_TILE_PX})

    peer_seconds, seconds = [], {(job, scan): [] for scan in slides for job in args.jobs}
    for _ in range(args.rounds):
        report = run_python(args.shared / "tools/fast_stack.py", slides["20x"])
        peer_seconds.append(json.loads(report)["cpu_s"])
        for job, scan in seconds:
            seconds[job, scan].append(measure_run(slides[scan], JOBS[job]))

    rows = [["fast_stack.py", "1.00", "", f"{median(peer_seconds) / area_mm2:.2f}"]]
    rows[0] += [""] * (len(slides) - 1)
    for job in args.jobs:
        ratios = np.divide(peer_seconds, seconds[job, "20x"])
        rows.append([job, f"{median(ratios):.2f}", f"{min(ratios):.2f} to {max(ratios):.2f}"])
        rows[-1] += [f"{median(seconds[job, scan]) / area_mm2:.2f}" for scan in slides]
    print_table(["", "Speed ratio", "Range", *(f"CPU s per mm², {scan}" for scan in slides)], rows)


def main(args: argparse.Namespace, scratch: Path) -> None:
    sys.path.append(str(args.shared / "tools"))
    paths = ExecutorPaths(scratch, scratch, scratch / "workers.log", scratch)
    with open_dask_executor(1, paths) as executor:

        def measure_run(slide: Path, options: dict[str, Any]) -> float:
            start = get_cpu_seconds()
            cellflow.run(slide, scratch / "out", client=executor.client, **options)
            cpu_seconds = get_cpu_seconds() - start
            shutil.rmtree(scratch / "out")
            return cpu_seconds

        compare_jobs(args, scratch, measure_run)


if __name__ == "__main__":
    arguments = parse_arguments()
    with tempfile.TemporaryDirectory() as directory:
        if arguments.avx2:
            rerun_without_avx512(Path(directory))
        else:
            main(arguments, Path(directory))
