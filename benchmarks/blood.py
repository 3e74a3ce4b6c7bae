"""Accuracy and speed of the `blood` pipeline: python benchmarks/blood.py [DATA] [--only PART]"""

import argparse
import os
import tempfile
import time
import warnings
from dataclasses import dataclass, field
from pathlib import Path
from xml.etree import ElementTree

import cv2
import numpy as np
import tifffile
from threadpoolctl import threadpool_limits

import cellflow
from cellflow.segment.blood.calibration import calibrate
from cellflow.segment.blood.elm import ELMEnsemble
from cellflow.segment.blood.smear import find_leukocytes
from cellflow.segment.blood.stage import ELMPixels
from cellflow.stages import Patch

SETS = "jtsc", "cellavision"
HALVES = {"tuning": np.s_[::2], "held out": np.s_[1::2], "all": np.s_[:]}


def print_scores(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    for line in lines:
        print("|", " | ".join(f"{v:.3f}" if isinstance(v, float) else str(v) for v in line), "|")
    print()


def read_rgb(path):
    return cv2.cvtColor(cv2.imread(str(path)), cv2.COLOR_BGR2RGB)


def load_crops(directory):
    paths = sorted(directory.glob("images/*.png"))
    return [(read_rgb(p), cv2.imread(str(directory / "masks" / p.name), 0)) for p in paths]


def load_fields(directory):
    """Yield each field with the left, top, right and bottom of its leukocytes."""
    for path in sorted(directory.glob("images/*")):
        objects = ElementTree.parse(directory / "boxes" / f"{path.stem}.xml").iter("object")
        boxes = [element.find("bndbox") for element in objects if element.findtext("name") == "WBC"]
        sides = "xmin", "ymin", "xmax", "ymax"
        yield read_rgb(path), [[int(box.findtext(side)) for side in sides] for box in boxes]


def compute_dice(cells, parts):
    """Return the Dice of the nucleus and of the cell, over all detections in the image."""
    scores = []
    for region, truth in ("nucleus", parts == 2), ("cell", parts > 0):
        detected = np.zeros_like(truth)
        for i in range(len(cells)):
            window, mask = cells.masks[region][i]
            detected[window] |= mask
        scores.append(2 * (detected & truth).sum() / (detected.sum() + truth.sum()))
    return scores


def segment_image(rgb, stage=None):
    stage, patch = stage or ELMPixels(), Patch.of(rgb)
    return stage.segment(patch, stage.survey([patch]))


def add_noise(rgb, seed):
    noise = np.random.default_rng(seed).normal(0, 10, rgb.shape)
    return np.rint(rgb + noise).clip(0, 255).astype(np.uint8)


def report_outlines(data):
    rows = []
    for name in SETS:
        scores = []
        for seed, (rgb, parts) in enumerate(load_crops(data / name)):
            cells = segment_image(rgb)
            scores.append(
                [
                    *compute_dice(cells, parts),
                    *compute_dice(segment_image(add_noise(rgb, seed)), parts),
                    len(cells),
                ]
            )
        for half, part in HALVES.items():
            subset = np.array(scores)[part]
            rows.append(
                [name, half, len(subset), *subset.mean(axis=0)[:4], (subset[:, 4] == 1).sum()]
            )
    header = ["Nucleus", "Cell", "Nucleus, noise", "Cell, noise", "With one cell"]
    print_scores(["Set", "Half", "Images", *header], rows)


def count_matches(rgb, boxes):
    """Return the counts of hits, cells and boxes. Each nucleus centre can hit one box."""
    centres = segment_image(rgb).masks["nucleus"].centroids().tolist()
    detected = len(centres)
    for left, top, right, bottom in boxes:
        inside = [c for c in centres if top <= c[0] <= bottom and left <= c[1] <= right]
        if inside:
            centres.remove(inside[0])
    return detected - len(centres), detected, len(boxes)


def report_detection(data):
    counts = np.array([count_matches(*example) for example in load_fields(data / "bccd")])
    rows = []
    for half, part in HALVES.items():
        hits, detected, marked = counts[part].sum(axis=0)
        rows.append([half, len(counts[part]), marked, detected, hits / detected, hits / marked])
    print_scores(["Half of bccd", "Fields", "Marked", "Found", "Precision", "Recall"], rows)


def make_scribbles(parts):
    """Keep the labels of every twelfth row, and mark the rest as unlabelled."""
    return np.where(np.arange(len(parts))[:, None] % 12 == 6, parts, 255).astype(np.uint8)


def report_training(data):
    rows = []
    for name in SETS:
        examples = load_crops(data / name)
        stages = {"nothing": ELMPixels()}
        for source, sparsify in ("masks", np.asarray), ("scribbles", make_scribbles):
            stages[source] = ELMPixels().fit((Patch.of(x), sparsify(y)) for x, y in examples[::2])
        for source, stage in stages.items():
            scores = [
                compute_dice(segment_image(rgb, stage), parts) for rgb, parts in examples[1::2]
            ]
            rows.append([name, source, *np.mean(scores, axis=0)])
    print_scores(["Set, held-out half", "Trained on", "Nucleus", "Cell"], rows)


@dataclass(frozen=True)
class TimedELMs(ELMEnsemble):
    """Keeps the features as they are, so that the hidden layer counts as training time."""

    seconds: list = field(default_factory=list, compare=False)

    def compute_hidden(self, features):
        return features[None]

    def solve_weights(self, hidden, sample_indices, targets):
        start = time.process_time()
        model = self.fit(hidden[0][sample_indices], targets)
        self.seconds.append(time.process_time() - start)
        return model

    def fit(self, sampled, targets):
        every = np.tile(np.arange(sampled.shape[1]), (self.machines, 1))
        return ELMEnsemble.solve_weights(
            self, ELMEnsemble.compute_hidden(self, sampled), every, targets
        )

    def average_outputs(self, hidden, weights):
        return ELMEnsemble.average_outputs(
            self, ELMEnsemble.compute_hidden(self, hidden[0]), weights
        )


class TimedBackPropagation(TimedELMs):
    """One network with as many hidden nodes as the whole bag, on all of the bag's pixels."""

    def fit(self, sampled, targets):
        from sklearn.neural_network import MLPClassifier

        network = MLPClassifier(
            (self.machines * self.nodes,), "tanh", learning_rate_init=0.01, tol=1e-3, random_state=0
        )
        with warnings.catch_warnings(action="ignore"):
            return network.fit(np.concatenate(sampled), np.tile(targets[:, 0], self.machines))

    def average_outputs(self, hidden, weights):
        return 2 * weights.predict_proba(hidden[0])[:, 1:] - 1


def report_back_propagation(data):
    import sklearn.neural_network  # noqa: F401  (so that the import is not timed)

    rows = []
    for name in SETS:
        examples = load_crops(data / name)[1::2]
        ensembles = {"ELMs": TimedELMs(), "back-propagation": TimedBackPropagation()}
        for learner, ensemble in ensembles.items():
            scores = []
            for rgb, parts in examples:
                diameter_px, stain, _ = calibrate([rgb])
                cells = find_leukocytes(
                    rgb, diameter_px=diameter_px, stain=stain, ensemble=ensemble
                )
                scores.append(compute_dice(cells, parts))
            ratio = sum(ensemble.seconds) / sum(ensembles["ELMs"].seconds)
            milliseconds = 1e3 * sum(ensemble.seconds) / len(examples)
            rows.append([name, learner, *np.mean(scores, axis=0), milliseconds, f"{ratio:.0f}x"])
    print_scores(
        ["Set, held-out half", "Learner", "Nucleus", "Cell", "Training, ms", "Ratio"], rows
    )


def build_mosaic(images, side):
    """Tile random images of the most common shape into a square of about `side` pixels."""
    shapes = [image.shape for image in images]
    shape = max(set(shapes), key=shapes.count)
    same_shape = [image for image in images if image.shape == shape]
    sample_indices = np.random.default_rng(0).integers(
        len(same_shape), size=(side // shape[0], side // shape[1])
    )
    return np.vstack([np.hstack([same_shape[i] for i in row]) for row in sample_indices])


def time_run(slide, pipeline, mpp):
    with tempfile.TemporaryDirectory() as out:
        start = sum(os.times()[:4])
        cellflow.run([slide], out, pipeline=pipeline, mpp=mpp)
        return sum(os.times()[:4]) - start, len(cellflow.open_run(out).cells)


def report_speed(data):
    """Whole runs on tiled JPEG mosaics, which are just small enough to run in this process.

    The first is tissue, which `histology` is meant for.
    """
    rows, tissue = [], {}
    with tempfile.TemporaryDirectory() as directory:
        slide = Path(directory, "mosaic.tif")
        for name, pattern in (
            ("monuseg", "../monuseg/test/images/*"),
            ("bccd", "bccd/images/*"),
            ("cellavision", "cellavision/images/*"),
        ):
            rgb = build_mosaic([read_rgb(path) for path in sorted(data.glob(pattern))], 8200)
            tifffile.imwrite(slide, rgb, tile=(256, 256), compression="jpeg")
            megapixels = rgb.size / 3e6
            for mpp in None, 0.25 if name == "monuseg" else 0.1:
                peer = min(time_run(slide, "histology", mpp) for _ in range(2))[0] / megapixels
                if name == "monuseg":
                    tissue[bool(mpp)] = peer
                    continue
                seconds, cells = min(time_run(slide, "blood", mpp) for _ in range(2))
                own = seconds / megapixels
                ratios = own / peer, own / tissue[bool(mpp)]
                rows.append([name, mpp or "none", cells / megapixels, 1e3 * own, *ratios])
    header = ["Time over histology's on it", "Over histology's on tissue"]
    print_scores(["Mosaic", "µm/px", "Cells/Mpx", "CPU ms/Mpx", *header], rows)


if __name__ == "__main__":
    parts = {
        f.__name__.removeprefix("report_"): f
        for f in (
            report_outlines,
            report_detection,
            report_training,
            report_back_propagation,
            report_speed,
        )
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", nargs="?", type=Path, default=Path("../shared/data"))
    parser.add_argument("--only", choices=parts, action="append")
    arguments = parser.parse_args()
    cv2.setNumThreads(1)
    with threadpool_limits(1):
        for chosen in arguments.only or parts:
            parts[chosen](arguments.data / "blood")
