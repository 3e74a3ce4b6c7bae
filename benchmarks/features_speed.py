"""CPU time of shape, intensity and haralick against cp_measure's numba back end."""

import argparse
import importlib
import sys
import warnings
from pathlib import Path

import cv2
import numpy as np
import tifffile
from everything.timing import measure_warm_cpu_seconds
from threadpoolctl import threadpool_limits

from cellflow.features.haralick import Haralick
from cellflow.features.intensity import Intensity
from cellflow.features.shape import Shape
from cellflow.stages import Cells, Patch


def parse_data_directory(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("data", nargs="?", default="../shared/data", type=Path)
    threadpool_limits(1)
    cv2.setNumThreads(1)
    warnings.simplefilter("ignore")
    return parser.parse_args().data.resolve()


def import_fast_stack(data):
    sys.path.insert(0, str(data.parent / "tools"))
    return importlib.import_module("fast_stack")


def load_tissue_tile(data):
    """1024 x 1024 pixels of a slide, and the nuclei that the baseline finds in them."""
    slide = tifffile.imread(data / "formats" / "CMU-1-Small-Region.svs")
    rgb = np.ascontiguousarray(slide[1800:2824, 650:1674])
    return rgb, import_fast_stack(data).segment(rgb, 0.5)


def main():
    data = parse_data_directory(__doc__)
    rgb, labels = load_tissue_tile(data)
    peer, appearance, count = import_fast_stack(data), Patch.of(rgb).appearance, labels.max()
    peer.cp_measure.set_accelerator("numba")

    def run_extractors(*extractors):
        patch, cells = Patch(rgb, appearance), Cells.from_labels(nucleus=labels)
        return [extractor.measure(patch, cells, {}) for extractor in extractors]

    baseline = measure_warm_cpu_seconds(lambda: peer.measure(rgb, labels))
    together = measure_warm_cpu_seconds(lambda: run_extractors(Shape(), Intensity(), Haralick()))
    print(f"{count} nuclei of {np.count_nonzero(labels) / count:.0f} px on average.")
    print("Both sides start from RGB pixels and a label image.\n")
    print("| Shape, intensity and Haralick | µs a nucleus | Speed |\n|---|---|---|")
    for name, seconds in (("cp_measure, numba", baseline), ("cellflow", together)):
        print(f"| {name} | {seconds / count * 1e6:.1f} | {baseline / seconds:.1f}x |")


if __name__ == "__main__":
    main()
