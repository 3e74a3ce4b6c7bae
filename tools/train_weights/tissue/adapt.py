"""Fine-tune a student on a CPU, on the mean of the outlines and the exported large network's maps.

The student sees images as the pipeline gives them, white-balanced and upsampled from 0.5 µm/px. The
large network labels the unbalanced images, on which it was trained. This phase also adds the Ki-67
points and carbon pigment.
"""

import argparse
from pathlib import Path
from typing import NamedTuple

import cv2
import dataset
import numpy as np
import point_labels
import sources
import synthetic
import torch
from cellflow_deep.net.stain_augmentation import augment_stain
from cellflow_deep.net.unet import UNet
from dataset import (
    FIRST_CLASS,
    FOREGROUND,
    LOG_RADIUS,
    LOG_ZOOM,
    OFFSET_X,
    OFFSET_Y,
    VALID,
    resize_image,
)
from export import PIPELINE_MPP, Image
from networks import BLOCKS_PX, STRIDE_PX
from optimization import TYPICAL_RADIUS_UM, Optimizer, Trainer, compute_loss, fit_models

from cellflow.segment.net.inputs import compute_stain_planes
from cellflow.stages import Patch, make_segmenter

BATCH_SIZE, SIDE_PX, LEARNING_RATE = 12, 128, 3e-4
OUTLINE_WEIGHT, SYNTHETIC_COUNT = 0.5, 1500
TUNED_FRACTION = 0.85
"""The result interpolates the initial and tuned weights, which scores higher than either on H&E."""


class Example(NamedTuple):
    """uint8 RGB and float16 targets (plane, y, x) at PIPELINE_MPP."""

    pixels: np.ndarray
    targets: np.ndarray


def predict_targets(strategy, pixels: np.ndarray) -> np.ndarray:
    """Return the prediction of the `net` segmenter's `strategy` as target planes."""
    patch = Patch.of(pixels, mpp=PIPELINE_MPP)
    survey, projection = strategy.survey_image([patch]), strategy.network.projection
    maps, features = strategy.predict_patch(patch, survey)
    logits = cv2.resize(features @ projection[:-1, :3] + projection[-1, :3], None, None, 2, 2)
    grid = strategy.create_grid(patch, survey)
    maps = torch.from_numpy(
        np.stack([grid.resample_output(m) for m in (*maps, *cv2.split(logits))])
    )
    fraction, log_radius = maps[:1].sigmoid(), np.log(TYPICAL_RADIUS_UM)
    planes = [
        torch.minimum(maps[1:2].sigmoid(), fraction),
        maps[2:4] * grid.downsample * fraction,
        log_radius * fraction,
        torch.zeros_like(fraction),
        torch.ones_like(fraction),
        maps[5:].softmax(0) * fraction,
    ]
    return torch.cat([fraction, *planes]).half().numpy()


def load_example(strategy, source: sources.SourceImage, has_detection_points: bool) -> Example:
    image = Image(source)
    size = image.pixels.shape[1::-1]
    unbalanced = resize_image(source.read_pixels(), size)
    targets = predict_targets(strategy, unbalanced)
    if has_detection_points and len(source.points):
        recolored = predict_targets(strategy, point_labels.recolor_as_haematoxylin(unbalanced))
        targets = np.where(targets[FOREGROUND] > recolored[FOREGROUND], targets, recolored)
        points = (source.points[:, :2] + 0.5) * 2 / image.scale
        points = points.clip(0, 2 * np.array(size) - 1)
        targets = point_labels.add_marked_nuclei(targets, unbalanced, points)
    elif (labels := source.read_labels()) is not None:
        labels = cv2.resize(
            labels, (2 * size[0], 2 * size[1]), interpolation=cv2.INTER_NEAREST_EXACT
        )
        targets = blend_outlines(targets, dataset.compute_targets(labels, {}))
    return Example(image.pixels, targets)


def blend_outlines(predicted: np.ndarray, outlined: np.ndarray) -> np.ndarray:
    """Average the maps. The radii are the outlines', and the classes the prediction's."""
    predicted, outlined = np.float32(predicted), np.float32(outlined)
    targets = predicted + OUTLINE_WEIGHT * (outlined - predicted)
    log_radius = outlined[LOG_RADIUS] + (1 - outlined[FOREGROUND]) * np.log(TYPICAL_RADIUS_UM)
    targets[LOG_RADIUS] = log_radius * targets[FOREGROUND]
    targets[FIRST_CLASS:] = predicted[FIRST_CLASS:]
    return targets.astype(np.float16)


def create_pattern_example(rng: np.random.Generator) -> Example:
    return Example(*synthetic.create_pattern(rng))


def load_datasets(data_directory: Path, config: dict[str, dict]) -> list[list[Example]]:
    strategy, datasets = make_segmenter("net", size="large").strategy, []
    for name, settings in config.items():
        if name == "synthetic":
            generators = np.random.default_rng(0).spawn(SYNTHETIC_COUNT)
            datasets.append(list(map(create_pattern_example, generators)))
            continue
        images = sources.list_images(data_directory, name, settings)[:: settings.get("adapt_step")]
        is_marked = settings.get("points_are_detections", False)
        datasets.append([load_example(strategy, i, is_marked) for i in images if not i.is_holdout])
    return datasets


def draw_sample(
    example: Example, working_zoom: float, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return the input planes and the targets of a random augmented crop."""
    pixels, targets = example
    is_outlier = rng.random() < 0.06  # these maintain the scale estimate
    zoom = 2 ** rng.uniform(-1.4, 1.5) if is_outlier else working_zoom * 2 ** rng.normal(0, 0.17)
    side = min(round(SIDE_PX / zoom), *pixels.shape[:2])
    zoom, size = SIDE_PX / side, (SIDE_PX, SIDE_PX)
    top, left = rng.integers(np.subtract(pixels.shape[:2], side - 1))
    window = np.s_[top : top + side, left : left + side]
    method = cv2.INTER_AREA if zoom < 0.77 else cv2.INTER_LINEAR
    pixels = cv2.resize(pixels[window], size, interpolation=method)
    targets = np.stack([cv2.resize(np.float32(plane[window]), size) for plane in targets])
    targets[[OFFSET_Y, OFFSET_X]] *= zoom
    targets[LOG_RADIUS] += np.log(zoom) * targets[FOREGROUND]
    targets[LOG_ZOOM] += np.log2(zoom) * targets[FOREGROUND]
    if rng.random() < 0.5:
        pixels, targets = pixels.transpose(1, 0, 2), targets.transpose(0, 2, 1)
        targets[[OFFSET_Y, OFFSET_X]] = targets[[OFFSET_X, OFFSET_Y]]
    for axis, plane in enumerate((OFFSET_Y, OFFSET_X)):
        if rng.random() < 0.5:
            pixels, targets = np.flip(pixels, axis), np.flip(targets, axis + 1)
            targets[plane] *= -1
    if rng.random() < 0.7:
        labels = cv2.connectedComponents(np.uint8(targets[FOREGROUND] > 0.2))[1]
        doubled = labels.repeat(2, 0).repeat(2, 1)
        pixels, visible = augment_stain(np.ascontiguousarray(pixels), doubled, rng)
        is_visible = visible[::2, ::2] == labels
        targets[:VALID] *= is_visible
        targets[FIRST_CLASS:] *= is_visible
    targets[VALID:] *= 0.3 if is_outlier else 1
    return compute_stain_planes(np.ascontiguousarray(pixels)), targets


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the directory of the public datasets")
    parser.add_argument("checkpoint", type=Path, help="small.pt, medium.pt or large.pt of train.py")
    parser.add_argument("--seconds", type=float, required=True)
    parser.add_argument("--out", type=Path, required=True)
    args = parser.parse_args()
    config = {n: row for n, row in sources.read_config().items() if "adapt" in row["weights"]}
    datasets, rng = load_datasets(args.data, config), np.random.default_rng(0)
    probabilities = np.array([row["weights"]["adapt"] for row in config.values()], float)
    probabilities /= probabilities.sum()
    # Folding is faster, and small batches would have noisy statistics.
    network = UNet.from_state_dict(torch.load(args.checkpoint)).fold_batch_norm().requires_grad_()
    initial_state = {name: value.clone() for name, value in network.state_dict().items()}
    network.to(memory_format=torch.channels_last)
    torch.set_flush_denormal(True)
    size = args.checkpoint.stem
    zoom = STRIDE_PX / BLOCKS_PX[size]

    def sample_loss() -> torch.Tensor:
        chosen = (datasets[i] for i in rng.choice(len(datasets), BATCH_SIZE, p=probabilities))
        samples = [
            draw_sample(examples[rng.integers(len(examples))], zoom, rng) for examples in chosen
        ]
        inputs, targets = (
            torch.from_numpy(np.array(column, "f4")) for column in zip(*samples, strict=True)
        )
        maps, features = network(inputs.contiguous(memory_format=torch.channels_last))
        return compute_loss(maps.contiguous(), network.class_head(features).contiguous(), targets)

    optimizer = Optimizer(network, LEARNING_RATE, use_muon=True)
    fit_models({size: Trainer(sample_loss, optimizer)}, args.seconds)
    state = network.state_dict()
    torch.save({n: initial_state[n].lerp(state[n], TUNED_FRACTION) for n in state}, args.out)


if __name__ == "__main__":
    main()
