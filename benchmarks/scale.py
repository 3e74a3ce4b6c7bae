"""Memory, files and overhead on a 50,000 x 50,000 slide, 100,000 crops and 10,000 slides."""

import argparse
import functools
import os
import shutil

os.environ["OPENBLAS_NUM_THREADS"] = os.environ["OMP_NUM_THREADS"] = "1"

import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from unittest import mock

import cv2
import numpy as np
from commands import print_table, run_cellflow, run_python
from PIL import Image

from cellflow import run
from cellflow.arrays.grid import Grid
from cellflow.pipeline.resolved import ResolvedPipeline
from cellflow.pipeline.selection import choose_pipeline
from cellflow.processing.image_stats import compute_image_stats
from cellflow.processing.process_tile import process_tile
from cellflow.processing.resampled_image import ResampledImage
from cellflow.readers.opening import open_image
from cellflow.stages import Patch, Source

CROP_PX, DISTINCT = 96, 2000
HEADER = ["Input", "Workers", "Wall s", "CPU s", "Driver MB", "Worker MB", "Files and folders"]


def make_crops(shared: Path, directory: Path, side: int, count: int) -> None:
    """Pieces of the training fields at 0.5 µm per pixel, each copied many times."""
    fields = sorted((shared / "data/monuseg/train/images").iterdir())
    fields = [np.asarray(Image.open(path).reduce(2)) for path in fields]
    rng = np.random.default_rng(0)
    directory.mkdir()
    for index in range(count):
        path = directory / f"{index:06}.png"
        if index < DISTINCT:
            top, left = rng.integers(500 - side, size=2)
            Image.fromarray(fields[index % 30][top : top + side, left : left + side]).save(path)
        else:
            shutil.copyfile(directory / f"{index % DISTINCT:06}.png", path)


def time_plain_loops(directory: Path) -> dict[str, float]:
    """Return the CPU seconds of each way to read and analyse every crop, keeping nothing."""
    cv2.setNumThreads(1)
    pipeline = ResolvedPipeline(choose_pipeline("histology", segmenter="watershed"), None)
    segmenter, *extractors = (config.stage for config in pipeline.pipeline.stages)
    paths = sorted(directory.iterdir())

    def call_stages(source: Source) -> None:
        patch = Patch.of(source.read(0, 0, CROP_PX, CROP_PX), mpp=0.5)
        cells = segmenter.segment(patch, segmenter.survey([patch]))
        for extractor in extractors:
            extractor.measure(patch, cells, extractor.survey([patch]))

    def calibrate_and_process(source: Source) -> None:
        image = ResampledImage(source, Grid(CROP_PX, CROP_PX, 0.5))
        process_tile(image, image.grid.box, pipeline, compute_image_stats(image, pipeline.pipeline))

    def time_loop(analyse: Callable[[Source], None]) -> float:
        """Extrapolate from the distinct crops, after ten that load the kernels."""
        for index, path in enumerate([*paths[:10], *paths[:DISTINCT]]):
            if index == 10:
                start = time.process_time()
            with open_image(path) as source:
                analyse(source)
        return (time.process_time() - start) * len(paths) / len(paths[:DISTINCT])

    return {
        "the stages alone": time_loop(call_stages),
        "calibration and the stages": time_loop(calibrate_and_process),
    }


def measure_run(name: str, path: Path, workers: int) -> tuple[list[str], float]:
    """A row of the table, and the CPU seconds that it took."""
    out = path.with_name(f"{path.stem}-out")
    cost = run_cellflow(
        "run",
        path,
        "--out",
        out,
        "--segmenter",
        "watershed",
        "--mpp",
        0.5,
        "--workers",
        workers,
        watch_memory=True,
    )
    figures = cost.wall_s, cost.cpu_s, cost.driver_mb, cost.worker_mb, len(list(out.rglob("*")))
    return [name, str(workers), *(f"{figure:.0f}" for figure in figures)], cost.cpu_s


def report_slide(shared: Path, scratch: Path) -> None:
    run_python(shared / "tools/make_slide.py", scratch / "slide.svs", "--side", 50_000)
    print_table(HEADER, [measure_run("50,000 x 50,000 slide", scratch / "slide.svs", 2)[0]])


def report_crops(shared: Path, scratch: Path, count: int) -> None:
    make_crops(shared, scratch / "crops", CROP_PX, count)
    for name in ("compile.png", "start.png"):
        shutil.copyfile(scratch / "crops/000000.png", scratch / name)
        start_up_s = measure_run("", scratch / name, 1)[1]
    row, cpu_s = measure_run(f"{count:,} crops", scratch / "crops", 1)
    print_table(HEADER, [row])
    for name, plain_s in time_plain_loops(scratch / "crops").items():
        added = (cpu_s - start_up_s) / plain_s - 1
        print(f"A plain loop over {name} takes {plain_s:.1f} s; a run adds {added:.0%}")
    print(flush=True)


def report_nightly_run(shared: Path, scratch: Path) -> None:
    slides, out = scratch / "slides", scratch / "night"
    slides.mkdir()
    run_python(shared / "tools/make_slide.py", slides / "0.svs", "--side", 80)
    for index in range(1, 10_000):
        shutil.copyfile(slides / "0.svs", slides / f"{index}.svs")
    # Batches of one give each tiny slide the record and the files that a real one has.
    with mock.patch("cellflow.runner.planning.plan._MAX_BATCH_IMAGES", 1):
        run(slides, out)
    rows = [
        ["A night with nothing new", f"{run_cellflow('run', slides, '--out', out).wall_s:.1f}"],
        ["`status`", f"{run_cellflow('status', out).wall_s:.2f}"],
    ]
    print_table(["10,000 slides", "Wall s"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shared", nargs="?", default="../shared", help="holds data/ and tools/")
    parser.add_argument("--only", choices=["slide", "crops", "night"])
    parser.add_argument("--crops", type=int, default=100_000, help="default: %(default)s")
    options = parser.parse_args()
    parts = {
        "slide": report_slide,
        "crops": functools.partial(report_crops, count=options.crops),
        "night": report_nightly_run,
    }
    for name in [options.only] if options.only else parts:
        with tempfile.TemporaryDirectory() as directory:
            parts[name](Path(options.shared).resolve(), Path(directory))


if __name__ == "__main__":
    main()
