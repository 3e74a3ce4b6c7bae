"""The students' targets: the teacher's maps, blended with the annotations."""

import dataset
import numpy as np
import point_labels
import torch
from dataset import FIRST_CLASS, FOREGROUND, VALID
from optimization import DEVICE, enable_autocast
from sources import SourceImage
from torch.nn import functional

OUTLINE_WEIGHT, CLASS_LABEL_WEIGHT = 0.3, 0.5


@torch.no_grad()
def predict_maps(network: torch.nn.Module, image: torch.Tensor) -> torch.Tensor:
    """Return five maps and the class logits for uint8 (y, x, 3), averaged over four flips."""
    height, width = image.shape[:2]
    absorbed = 1 - image.to(DEVICE).permute(2, 0, 1)[None] / 255
    absorbed = functional.pad(absorbed, (0, -width % 32, 0, -height % 32), mode="replicate")
    total = 0
    for transform in (0, 7, 3, 4):
        axes = [axis for axis, bit in ((2, 1), (3, 2)) if transform & bit]
        inputs = absorbed.flip(axes).transpose(2, 3) if transform & 4 else absorbed.flip(axes)
        with enable_autocast():
            maps, features = network(inputs.contiguous(memory_format=torch.channels_last))
            class_logits = network.class_head(features)
        class_logits = functional.interpolate(class_logits.float(), maps.shape[2:], mode="bilinear")
        maps = torch.cat([maps.float(), class_logits], 1)
        if transform & 4:
            maps = maps.transpose(2, 3)[:, [0, 1, 3, 2, *range(4, maps.shape[1])]]
        maps = maps.flip(axes)
        for axis in axes:
            maps[:, axis] *= -1  # OFFSET_Y and OFFSET_X are channels 2 and 3
        total = total + maps[0, :, : height // 2, : width // 2]
    return total / 4


def predict_targets(teacher: torch.nn.Module, image: np.ndarray) -> torch.Tensor:
    """Return the teacher's maps as target planes."""
    maps = predict_maps(teacher, torch.from_numpy(image))
    fraction = maps[:1].sigmoid()
    distance = torch.minimum(maps[1:2].sigmoid(), fraction)
    log_zoom, valid = torch.zeros_like(fraction), torch.ones_like(fraction)
    classes = maps[5:].softmax(0) * fraction
    return torch.cat([fraction, distance, maps[2:5] * fraction, log_zoom, valid, classes])


def blend_annotations(teacher: torch.nn.Module, example: dataset.Example) -> torch.Tensor:
    targets = predict_targets(teacher, example.image)
    annotated = torch.from_numpy(example.targets).to(DEVICE).float()
    classes = CLASS_LABEL_WEIGHT * annotated[FIRST_CLASS:]
    targets[FIRST_CLASS:] *= (1 - classes.sum(0)).clamp(min=0)
    targets[FIRST_CLASS:] += classes * targets[FOREGROUND]
    targets[:VALID].lerp_(annotated[:VALID], OUTLINE_WEIGHT * annotated[VALID])
    return targets.half()


def predict_immunostain(teacher: torch.nn.Module, image: np.ndarray) -> np.ndarray:
    """Return the targets with more foreground, of the image or of its haematoxylin recoloring."""
    plain = predict_targets(teacher, image)
    recolored = predict_targets(teacher, point_labels.recolor_as_haematoxylin(image))
    return plain.where(plain[FOREGROUND] > recolored[FOREGROUND], recolored).half().cpu().numpy()


def add_marked_nuclei(source: SourceImage, predicted: np.ndarray) -> np.ndarray:
    """Return the `predicted` targets with a nucleus at each of the source's points."""
    points = (source.points[:, :2] + 0.5) * source.mpp / dataset.IMAGE_MPP
    points = points.clip(0, 2 * np.array(predicted.shape[:0:-1]) - 1)
    return point_labels.add_marked_nuclei(predicted, source.read_pixels(), points)
