"""Write the golden archive of run directories. Run with the interpreter of cellflow 0.3.0.

    python write_run_archive.py run_directories_0.3.0.zip

The archive is a record of that release's format: never regenerate it with a later one.
"""

import json
import os
import shutil
import sys
import tempfile
from importlib import import_module
from pathlib import Path

import cv2
import numpy as np
import tifffile

import cellflow

MTIME_S = 1_700_000_000
TILE_SIZE = 128
FAST = {"segmenter": "watershed", "features": "shape", "tile_size": TILE_SIZE}


def draw_nuclei(side, seed):
    rng = np.random.default_rng(seed)
    image = np.full((side, side, 3), (242, 240, 243), np.uint8)
    centres = np.mgrid[16 : side - 14 : 34, 16 : side - 14 : 34].reshape(2, -1).T
    for y, x in centres.tolist():
        axes = tuple(rng.integers(6, 10, 2).tolist())
        cv2.ellipse(image, (x, y), axes, int(rng.integers(180)), 0, 360, (70, 40, 130), -1)
    return image, centres


def write_inputs():
    Path("slides").mkdir()
    for index in range(3):
        cv2.imwrite(f"slides/crop{index}.png", draw_nuclei(70, index)[0][..., ::-1])
    image, centres = draw_nuclei(250, 9)
    resolution = {"resolution": (2e4, 2e4), "resolutionunit": "CENTIMETER"}
    tifffile.imwrite("slides/slide.tif", image, tile=(128, 128), compression="zlib", **resolution)
    for path in Path("slides").iterdir():
        os.utime(path, (MTIME_S, MTIME_S))
    rows = [f"slides/slide.tif,{x},{y},{'ab'[i % 2]}" for i, (y, x) in enumerate(centres)]
    Path("points.csv").write_text("\n".join(["image,x,y,class", *rows]))
    rows = [f"slides/crop{index}.png,0.5,P{index}" for index in range(3)]
    Path("cohort.csv").write_text("\n".join(["image,mpp,patient", *rows, "slides/slide.tif,,P9"]))
    polygon = {"type": "Polygon", "coordinates": [[[0, 0], [40, 0], [200, 240], [0, 240], [0, 0]]]}
    feature = {"type": "Feature", "geometry": polygon, "properties": {"name": "left"}}
    Path("left.geojson").write_text(json.dumps([feature]))


def run_until_call(output_directory, module_name, function_name, call_count, **options):
    """Interrupt a run at the given call of a function of the store."""
    module = import_module(f"cellflow.store.{module_name}")
    original, calls = getattr(module, function_name), []

    def interrupt(*arguments, **keywords):
        calls.append(None)
        if len(calls) == call_count:
            raise KeyboardInterrupt
        return original(*arguments, **keywords)

    setattr(module, function_name, interrupt)
    try:
        cellflow.run("slides", output_directory, **options)
    except KeyboardInterrupt:
        return
    finally:
        setattr(module, function_name, original)
    raise AssertionError("the run was not interrupted")


def write_runs():
    cellflow.train("points.csv", "cells.model", features="shape", classifier="elm", folds=0)
    cellflow.run("slides", "default", default_mpp=0.5, tile_size=TILE_SIZE)
    cellflow.run("cohort.csv", "manifest", model="cells.model", tile_size=TILE_SIZE)
    cellflow.run("slides", "regions", regions="left.geojson", mpp=0.48, **FAST)
    cellflow.run("slides", "completed", **FAST)
    # After two of the slide's four tiles.
    run_until_call("interrupted", "parts", "write", 3, **FAST)
    # During a change of columns, after one of the two partitions.
    cellflow.run("slides", "switching", **FAST | {"features": "shape,intensity"})
    run_until_call("switching", "commit", "commit", 2, **FAST)


if __name__ == "__main__":
    assert cellflow.__version__ == "0.3.0"
    archive = Path(sys.argv[1]).absolute()
    with tempfile.TemporaryDirectory() as root:
        os.chdir(root)
        write_inputs()
        write_runs()
        for path in Path().rglob("*"):
            if path.name in ("report.html", "log.txt"):
                path.unlink()
            elif path.suffix == ".json":
                path.write_text(path.read_text().replace(root, "/archive"))
        shutil.make_archive(str(archive.with_suffix("")), "zip", root)
