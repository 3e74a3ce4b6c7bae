"""Peak memory and CPU time of each export, from a thousand cells to a million.

    python benchmarks/exports.py [--work DIR] [--cells 1000,100000,1000000]

The cells are those of one synthetic slide, run through the `histology` pipeline with the watershed.
"""

import argparse
import math
import os
import subprocess
import sys
import tempfile
from pathlib import Path

SPACING, TILE = 32, 256
FORMATS = {
    "csv": ("csv", "cells.csv"),
    "masks": ("masks", "masks"),
    "geojson": ("geojson", "geojson"),
    "anndata .h5ad": ("anndata", "cells.h5ad"),
    "anndata .zarr": ("anndata", "cells.zarr"),
}


def make_slide(path: str, cells: str) -> None:
    """Write a slide that repeats one tile of nuclei."""
    import cv2
    import imagecodecs
    import numpy as np
    import tifffile

    rng = np.random.default_rng(0)
    tile = np.full((TILE, TILE, 3), (242, 240, 243), np.uint8)
    for y, x in np.mgrid[16:TILE:SPACING, 16:TILE:SPACING].reshape(2, -1).T.tolist():
        axes = rng.integers(6, 10, 2).tolist()
        cv2.ellipse(tile, (x, y), axes, int(rng.integers(180)), 0, 360, (70, 40, 130), -1)
    encoded = imagecodecs.zstd_encode(tile)
    tiles_per_side = math.ceil(math.sqrt(int(cells)) * SPACING / TILE)
    layout = {
        "shape": (tiles_per_side * TILE, tiles_per_side * TILE, 3),
        "dtype": "u1",
        "tile": (TILE, TILE),
    }
    tifffile.imwrite(path, iter([encoded] * tiles_per_side**2), compression="zstd", **layout)


def measure_command(*arguments: object) -> tuple[float, float]:
    """Return the CPU seconds and peak megabytes of a cellflow command."""
    command = [sys.executable, "-m", "cellflow", *map(str, arguments)]
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"failed: {' '.join(command)}")
    return usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 1024


def prepare_run(work: Path, cells: int) -> Path:
    slide, out = work / f"{cells}.tif", work / f"run-{cells}"
    if not slide.exists():
        # In another process, since a child's peak memory starts at its parent's.
        subprocess.run([sys.executable, __file__, "--make", slide, str(cells)], check=True)
    measure_command("run", slide, "--out", out, "--segmenter", "watershed", "--mpp", 0.5)
    return out


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work", type=Path, help="keeps the runs, for the next call")
    parser.add_argument("--cells", default="1000,100000,1000000")
    parser.add_argument("--make", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.make:
        make_slide(*options.make)
        return
    with tempfile.TemporaryDirectory(dir=options.work) as scratch:
        counts = list(map(int, options.cells.split(",")))
        runs = [prepare_run(options.work or Path(scratch), cells) for cells in counts]
        print(f"| Format | {' | '.join(f'{n:,} cells' for n in counts)} | CPU s for the largest |")
        print("|---" * (len(counts) + 2) + "|")
        for name, (format_name, target) in FORMATS.items():
            costs = [
                measure_command(
                    "export", run, "--format", format_name, "--to", Path(scratch, run.name, target)
                )
                for run in (runs[0], *runs)  # the first call may compile
            ][1:]
            peaks = " | ".join(f"{megabytes:.0f} MB" for _, megabytes in costs)
            print(f"| {name} | {peaks} | {costs[-1][0]:.1f} |", flush=True)


if __name__ == "__main__":
    main()
