"""Ki-67 error, whole-cell F1 and overhead: python benchmarks/calibration.py DATA_DIRECTORY."""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import tifffile
from PIL import Image

import cellflow
from cellflow.arrays.grid import Grid
from cellflow.pipeline.resolved import ResolvedPipeline
from cellflow.processing import image_stats
from cellflow.processing.process_tile import list_tiles, process_tile
from cellflow.processing.resampled_image import ResampledImage
from cellflow.readers.opening import open_image


def compute_f1(expected, actual):
    """Return the F1 of two label images, with matches at an intersection over union above 0.5."""
    overlaps = pd.Series(1, [expected.ravel(), actual.ravel()]).groupby(level=[0, 1]).sum()
    first, second = (overlaps.groupby(level=level).transform("sum") for level in (0, 1))
    matches = (overlaps / (first + second - overlaps) > 0.5).drop(0, level=0).drop(0, level=1)
    counts = [np.count_nonzero(np.unique(labels)) for labels in (expected, actual)]
    return 2 * matches.sum() / sum(counts)


def score_ki67(data):
    points = pd.read_csv(data / "ki67/points.csv")
    expected = (
        (points["class"] == "positive").groupby(points.image.str.removeprefix("images/")).mean()
    )
    with tempfile.TemporaryDirectory() as out:
        run = cellflow.run(
            data / "ki67/images", out, "histology", mpp=0.4, features="dab", workers=1
        )
        errors = 100 * (run.images.set_index("image").nucleus_dab_positive_share - expected)
    print(f"ki67: mean absolute error {errors.abs().mean():.1f} points, bias {errors.mean():+.1f}")


def score_whole_cells(data):
    for settings in ({}, {"net.membrane": "1"}):
        scores = []
        for path in sorted((data / "bbbc007/images").iterdir(), key=lambda p: int(p.name[:-8])):
            pixels = np.moveaxis(tifffile.imread(path), 0, 2)
            cells = cellflow.find_cells(pixels, "fluorescence", settings=settings).cells
            expected = np.asarray(Image.open(data / f"bbbc007/cells/{path.name[:-8]}.png"))
            scores.append(compute_f1(expected, cells))
        tuning, held_out = np.mean(scores[::2]), np.mean(scores[1::2])
        print(f"bbbc007 {settings}: F1 {np.mean(scores):.3f}; halves {tuning:.3f}, {held_out:.3f}")


def measure_overhead(data):
    """Print the CPU time of calibration and the specimen mask, relative to the tiles'."""
    pipeline, seconds = ResolvedPipeline.choose("histology", None), []

    def record_time(function):
        def call_timed(*arguments, **keywords):
            start = time.process_time()
            result = function(*arguments, **keywords)
            seconds.append(time.process_time() - start)
            return result

        return call_timed

    for name in ("calibrate_image", "_compute_masks", "choose_pigment_chroma"):
        setattr(image_stats, name, record_time(getattr(image_stats, name)))
    for _ in range(2):  # the first pass loads the kernels
        seconds.clear()
        with open_image(data / "formats/CMU-1-Small-Region.svs") as source:
            image = ResampledImage(source, Grid(source.info.height, source.info.width, 0.5))
            stats = image_stats.compute_image_stats(image, pipeline.pipeline)
            start = time.process_time()
            for core in list_tiles(image.grid, 2048, pipeline, stats):
                process_tile(image, core, pipeline, stats)
            tile_seconds = time.process_time() - start
    print(
        f"calibration: {1e3 * sum(seconds):.0f} ms, {sum(seconds) / tile_seconds:.1%} of the tiles"
    )


if __name__ == "__main__":
    for benchmark in (score_ki67, score_whole_cells, measure_overhead):
        benchmark(Path(sys.argv[1]))
