"""A plugin that lets tests observe, delay and crash workers. It is installed by PYTHONPATH."""

import ctypes
import os
import time

import cv2
import numpy as np

from cellflow.hooks import Offer, hookimpl
from cellflow.stages import Cells, Column, Extractor, Segmenter

POISON = (1, 2, 3)


@hookimpl
def cellflow_stages():
    return [
        Offer("segmenter", "blobs", "probe_stages:Blobs"),
        Offer("extractor", "counted", "probe_stages:Counted"),
        Offer("extractor", "from-the-future", "probe_stages:Counted", contract=99),
    ]


def log_call(line):
    if path := os.environ.get("PROBE_CALLS"):
        with open(path, "a") as calls:  # noqa: PTH123
            calls.write(line + "\n")


class Blobs(Segmenter):
    """Dark connected components. A POISON pixel triggers the fault that PROBE_FAULT names."""

    below: int = 150

    def halo_px(self, mpp, survey):
        return 24

    def segment(self, patch, survey):
        log_call(f"segment {patch.origin} {patch.shape} {int(patch.pixels.sum())}")
        time.sleep(float(os.environ.get("PROBE_DELAY", 0)))
        fault = os.environ.get("PROBE_FAULT")
        if fault and (patch.pixels == POISON).all(axis=2).any():
            {
                "crash": lambda: ctypes.string_at(0),
                "hang": lambda: ctypes.PyDLL(None).sleep(1000),  # holds the GIL
                "memory": lambda: np.ones(2**50, np.uint8),
                "raise": lambda: 1 / 0,
            }[fault]()
        dark = (patch.channel("grey") < self.below).view(np.uint8)
        return Cells.from_labels(nucleus=cv2.connectedComponents(dark)[1])


class Counted(Extractor):
    """Each nucleus's pixel count."""

    version = int(os.environ.get("PROBE_VERSION", 1))

    def columns(self):
        return [Column("counted", "Pixels", dimension=2, image_mean="mean_counted")]

    def measure(self, patch, cells, survey):
        log_call("measure")
        if os.environ.get("PROBE_FAULT") == "measure":
            raise RuntimeError("no licence")
        masks = cells.region("nucleus")
        return np.array([[masks[i][1].sum()] for i in range(len(cells))])
