"""Train stain.onnx, fluorescence.onnx or pap.onnx from random weights, on a CPU or a GPU."""

import argparse
import csv
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import torch
from cellflow_deep.net import pap_sampler, targets, weights
from cellflow_deep.net.geometry import compute_median_diameter_px
from cellflow_deep.net.nucleus_sampler import NucleusSampler, create_example
from cellflow_deep.net.optimization import BATCH_SIZE, fit_network
from cellflow_deep.net.unet import UNet

import cellflow
from cellflow.stages import Patch, make_segmenter


@dataclass(frozen=True)
class TrainingConfig:
    """`datasets` maps each directory of public data to its fraction of the samples."""

    datasets: dict[str, float]
    in_channels: int
    map_count: int
    coarse_convs: int
    steps: int
    learning_rate: float


CONFIGS = {
    "stain": TrainingConfig(
        {"monuseg/train": 0.44, "consep/train": 0.36, "glioma": 0.09, "dsb2018/colour": 0.11},
        *(3, 5, 4, 60_000, 4e-3),
    ),
    "fluorescence": TrainingConfig(
        {"dsb2018/fluorescence/train": 0.68, "bsst265": 0.27, "dsb2018/colour": 0.05},
        *(2, 5, 4, 18_000, 5e-3),
    ),
    "pap": TrainingConfig({"herlev": 1}, *(4, 2, 6, 30_000, 5e-3)),
}
KNOWN_MPP = {"monuseg/train": 0.25, "consep/train": 0.25, "glioma": 0.25}
LARGE_NUCLEUS_PX, MIN_MPP = 24, 0.23
SECOND_ROUND_LEARNING_RATE = 1.5e-3


def create_public_example(image, dataset, strategy):
    patch, signal = image.patch, strategy.params.signal
    if signal == "fluorescence" and patch.appearance.brightfield:
        patch = Patch.of(cv2.bitwise_not(patch.channel("grey")))
    # These three MoNuSeg images were scanned at half the magnification of the others.
    mpp = 0.5 if image.path.name.startswith("TCGA-HE-") else KNOWN_MPP.get(dataset)
    diameter_px = compute_median_diameter_px(image.nuclei) or 0
    if signal == "stain" and not mpp and diameter_px > LARGE_NUCLEUS_PX:
        mpp = MIN_MPP  # large nuclei are more likely than a higher magnification
    return create_example(replace(patch, mpp=mpp), image.nuclei, strategy)


def read_herlev_training_images(directory):
    """Return all images but those of every fourth group, on which no Pap segmenter is fitted."""
    rows = list(csv.DictReader((directory / "labels.csv").read_text().splitlines()))
    test_groups = sorted({row["group"] for row in rows})[1::4]
    paths = {directory / row["image"] for row in rows if row["group"] not in test_groups}
    images = cellflow.read_labelled_images(directory / "images")
    return [image for image in images if image.path in paths]


def train_network(signal, data_directory, steps, excluded_datasets):
    config, strategy = CONFIGS[signal], make_segmenter("net", signal=signal).strategy
    torch.manual_seed(0)
    rng, steps = np.random.default_rng(0), steps or config.steps
    network = UNet(
        [16, 48, 64],
        [0, 1, config.coarse_convs],
        [1, 1],
        in_channels=config.in_channels,
        map_count=config.map_count,
    )
    fit = partial(fit_network, network, steps=steps, learning_rate=config.learning_rate)
    if signal == "pap":
        crops = pap_sampler.extract_crops(read_herlev_training_images(data_directory / "herlev"))
        sampler = pap_sampler.PapSampler(strategy, crops, rng, steps * BATCH_SIZE)
        fit(sampler, pap_sampler.compute_loss)
        return network
    names = [name for name in config.datasets if name not in excluded_datasets]
    datasets = [
        [
            create_public_example(image, name, strategy)
            for image in cellflow.read_labelled_images(data_directory / name / "images")
        ]
        for name in names
    ]
    sampler = NucleusSampler(strategy, datasets, [config.datasets[name] for name in names], rng)
    fit(sampler, targets.compute_loss)
    if signal == "stain":  # a second round of equal length, for look=close
        network.fold_batch_norm().requires_grad_()
        sampler = replace(sampler, rng=np.random.default_rng(1), working_zoom=strategy.close_zoom)
        fit(sampler, targets.compute_loss, learning_rate=SECOND_ROUND_LEARNING_RATE)
    return network


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory of the public datasets")
    parser.add_argument("--signal", choices=CONFIGS, default="stain")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--without", action="append", default=[], metavar="DATASET")
    parser.add_argument("--steps", type=int, help="default: as for the shipped weights")
    args = parser.parse_args()
    datasets = CONFIGS[args.signal].datasets
    if not set(args.without) < set(datasets):
        parser.error(f"--without must name some, but not all, of {', '.join(datasets)}")
    network = train_network(args.signal, args.data, args.steps, args.without)
    weights.save_model(weights.build_float_model(network), args.out, signal=args.signal, config={})


if __name__ == "__main__":
    main()
