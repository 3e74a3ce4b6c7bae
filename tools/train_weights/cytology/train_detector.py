"""Fine-tune the medium tissue network to find the epithelial nuclei of Pap smears.

    python -m cytology.train_detector PREPARED_DIRECTORY CHECKPOINT_DIRECTORY OUTPUT_DIRECTORY

Writes `pap-detector.pt`, and `candidates.csv` with the detections from which `train_embedding`
takes its unmarked objects. The network outlines all nuclei, and a sixth map gives the logit that
a nucleus is epithelial.
"""

import argparse
import multiprocessing
from pathlib import Path

import cv2
import dataset
import numpy as np
import pandas as pd
import torch
from cellflow_deep.net.unet import FOREGROUND, UNet
from optimization import (
    DEVICE,
    Optimizer,
    Trainer,
    compute_loss,
    enable_autocast,
    fit_models,
    save_checkpoint,
)
from scipy import ndimage
from torch import nn
from torch.nn import functional

from cellflow.segment.net.pap_detector import EPITHELIAL
from cytology import pap_data
from cytology.augmentation import augment_pap, sample_uniform

SOURCE_FRACTIONS = {
    "cric": 0.66,
    "bttfa": 0.1,
    "cervix93": 0.08,
    "isbi2014": 0.03,
    "synthetic": 0.13,
    "scattered": 0.14,
}
MARKED_PLANE, UNMARKED_PLANE = dataset.FIRST_CLASS, dataset.FIRST_CLASS + 1
UNMARKED_EPITHELIAL_RATE = 0.1
"""The assumed probability that an epithelial nucleus has no annotation."""
NOISE_FRACTION, CROP_SIDE_PX = 0.025, 256


def load_student(path: Path) -> UNet:
    return UNet.from_state_dict(torch.load(path)).to(DEVICE, memory_format=torch.channels_last)


def add_epithelial_map(network: nn.Module) -> nn.Module:
    network.class_head = nn.Identity()
    head = nn.Conv2d(network.map_head.in_channels, EPITHELIAL + 1, 3, padding=1)
    head = head.to(network.map_head.weight.device).requires_grad_(False)
    head.weight[:EPITHELIAL], head.bias[:EPITHELIAL] = (
        network.map_head.weight.data,
        network.map_head.bias.data,
    )
    network.map_head = head.requires_grad_()
    return network


def predict_proposals(tissue: nn.Module, field: pap_data.Field) -> list[np.ndarray]:
    """A field with masks needs only the first setting, which finds its unmarked nuclei."""
    settings = pap_data.PROPOSAL_SETTINGS[: None if field.nuclei is None else 1]
    return [pap_data.predict_at_scale(tissue, field.image, *setting)[:4] for setting in settings]


def build_example(field: pap_data.Field, maps_by_scale: list[np.ndarray]) -> dataset.Example:
    labels, last_marked = pap_data.complete_labels(field, maps_by_scale)
    classes = {label: int(label > last_marked) for label in np.unique(labels).tolist()}
    is_ignored = labels == pap_data.IGNORE_LABEL
    targets = dataset.compute_targets(np.where(is_ignored, 0, labels), classes)
    targets[dataset.VALID] = ~is_ignored[::2, ::2]
    return dataset.Example(field.source, field.image, targets)


def compute_detector_loss(maps: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """The tissue loss, plus a positive-unlabelled loss on the epithelial map."""
    planes = functional.avg_pool2d(targets, 2)
    marked, unmarked = planes[:, MARKED_PLANE], planes[:, UNMARKED_PLANE]
    background = (planes[:, dataset.VALID] - planes[:, dataset.FOREGROUND]).clamp(min=0)
    logit = maps[:, EPITHELIAL]
    unmarked_loss = -(1 - (1 - UNMARKED_EPITHELIAL_RATE) * logit.sigmoid()).log()
    loss = 2 * marked * functional.softplus(-logit) + (unmarked + 0.01 * background) * unmarked_loss
    # Missed epithelial nuclei cost more than any other error of the foreground map.
    loss = loss + 0.7 * marked * functional.softplus(-maps[:, FOREGROUND])
    no_class_logits = torch.zeros_like(planes[:, MARKED_PLANE:])
    return compute_loss(maps, no_class_logits, targets) + 1.5 * loss.mean()


def list_candidates(field: pap_data.Field, maps: np.ndarray) -> pd.DataFrame:
    """The centroid, diameter and epithelial probability of every detected nucleus."""
    labels, _ = pap_data.decode_instances(maps, field.image.shape)
    indices, areas = np.unique(labels[labels > 0], return_counts=True)
    logits = cv2.resize(maps[EPITHELIAL], labels.shape[::-1])
    y, x = np.reshape(ndimage.center_of_mass(labels > 0, labels, indices), (-1, 2)).T
    probability = 1 / (1 + np.exp(-ndimage.mean(logits, labels, indices))) if len(indices) else []
    diameter = 2 * np.sqrt(areas / np.pi) * pap_data.MPP
    columns = {"x": x, "y": y, "diameter_um": diameter, "epithelial": probability}
    return pd.DataFrame(columns).assign(name=field.name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("data", "checkpoints", "output_directory"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--seconds", type=float, default=900)
    parser.add_argument("--batch-size", type=int, default=12)
    parser.add_argument("--resume", type=Path, help="a checkpoint to continue from")
    args = parser.parse_args()
    cv2.setNumThreads(0)
    pool = multiprocessing.get_context("fork").Pool()  # before CUDA is initialised
    fields = pap_data.load_fields(args.data)
    training = [f for f in fields if f.source in SOURCE_FRACTIONS and f.split == "train"]
    tissue = load_student(args.checkpoints / "large.pt").eval()
    args.output_directory.mkdir(parents=True, exist_ok=True)
    maps = [predict_proposals(tissue, field) for field in training]
    examples = pool.starmap(build_example, zip(training, maps, strict=True))
    atlas = dataset.Atlas(examples, SOURCE_FRACTIONS, DEVICE)
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    network = add_epithelial_map(load_student(args.checkpoints / "medium.pt")).train()
    if args.resume:
        network.load_state_dict(torch.load(args.resume), strict=False)
    rate = 3e-3 * (args.batch_size / 64) ** 0.5

    def sample_loss() -> torch.Tensor:
        uniform = torch.rand(2, args.batch_size, device=DEVICE)
        is_outlier = uniform[0] < 0.15
        octaves = 0.2 * torch.randn(args.batch_size, device=DEVICE)
        zoom = torch.where(is_outlier, 2.6 * uniform[1] - 1.2, octaves).exp2()
        images, targets = atlas.sample_crops(zoom, CROP_SIDE_PX)
        is_noise = sample_uniform(images) < NOISE_FRACTION
        images = augment_pap(functional.avg_pool2d(images, 2))
        noise = 0.5 + (torch.rand_like(images[:1]) - 0.5) * sample_uniform(images, 0.2, 1.1)
        absorbed = 1 - torch.where(is_noise, noise.clamp(0, 1), images)
        targets *= ~is_noise
        targets[:, dataset.VALID] += is_noise[:, 0]
        with enable_autocast():
            maps, _ = network(absorbed.contiguous(memory_format=torch.channels_last))
        return compute_detector_loss(maps.float(), targets)

    fit_models({"detector": Trainer(sample_loss, Optimizer(network, rate, True))}, args.seconds)
    torch.backends.cudnn.benchmark = False
    save_checkpoint(network, args.output_directory / "pap-detector.pt")
    fields = [field for field in fields if field.source != "herlev"]
    detections = [
        pap_data.predict_at_scale(network.eval(), f.image, 2 * pap_data.MPP) for f in fields
    ]
    candidates = pd.concat(pool.starmap(list_candidates, zip(fields, detections, strict=True)))
    candidates.round(3).to_csv(args.output_directory / "candidates.csv", index=False)


if __name__ == "__main__":
    main()
