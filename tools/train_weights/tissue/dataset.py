"""Training images packed into one GPU atlas, which is sampled without host synchronization."""

import math
from dataclasses import dataclass

import cv2
import numpy as np
import torch
from networks import CLASSES
from scipy import ndimage
from sources import SourceImage
from torch.nn import functional

FOREGROUND, DISTANCE, OFFSET_Y, OFFSET_X, LOG_RADIUS, LOG_ZOOM, VALID, FIRST_CLASS = range(8)
"""Target planes, at 0.5 µm/px. All but VALID are multiplied by the foreground fraction."""
PLANE_COUNT = FIRST_CLASS + len(CLASSES)
POINT_RADIUS_PX = 6
IMAGE_MPP, OFFSET_UNIT_UM = 0.25, 4.0


@dataclass
class Example:
    """`image` is uint8 RGB at 0.25 µm/px."""

    dataset: str
    image: np.ndarray
    targets: np.ndarray | torch.Tensor


def resize_image(image: np.ndarray, size: list[int]) -> np.ndarray:
    method = cv2.INTER_AREA if size[0] < image.shape[1] else cv2.INTER_CUBIC
    return cv2.resize(image, size, interpolation=method)


def load_example(source: SourceImage) -> Example:
    """Resample an image to IMAGE_MPP, and compute targets from its outlines and points."""
    image, labels, factor = source.read_pixels(), source.read_labels(), source.mpp / IMAGE_MPP
    half_size = [round(side * factor / 2) for side in image.shape[1::-1]]
    size = [2 * side for side in half_size]
    image = resize_image(image, size)
    points = ((source.points[:, :2] + 0.5) * factor).astype(int).clip(0, np.subtract(size, 1))
    classed = [
        (x, y, int(i)) for (x, y), i in zip(points, source.points[:, 2], strict=True) if i >= 0
    ]
    if labels is not None:
        labels = cv2.resize(labels, size, interpolation=cv2.INTER_NEAREST_EXACT)
        targets = compute_targets(labels, {int(labels[y, x]): index for x, y, index in classed})
    else:  # points supervise only the classes
        targets = np.zeros((PLANE_COUNT, *half_size[::-1]), np.uint8)
        for x, y, index in classed:
            centre = int(x // 2), int(y // 2)
            cv2.circle(targets[FIRST_CLASS + index], centre, POINT_RADIUS_PX, 1, cv2.FILLED)
    return Example(source.dataset, image, targets.astype(np.float16))


def compute_targets(labels: np.ndarray, class_by_label: dict[int, int]) -> np.ndarray:
    """Return the float16 target planes for labels at 0.25 µm/px."""
    planes = np.zeros((PLANE_COUNT, *labels.shape), np.float32)
    planes[VALID] = 1
    for label, box in enumerate(ndimage.find_objects(labels), 1):
        if box is None:
            continue
        mask, window = labels[box] == label, planes[:, box[0], box[1]]
        distance = (
            cv2.distanceTransform(np.pad(mask, 1).astype(np.uint8), cv2.DIST_L2, 3)[1:-1, 1:-1][
                mask
            ]
            - 0.5
        )
        window[FOREGROUND][mask], window[DISTANCE][mask] = 1, distance / distance.max()
        for plane, coordinates in zip((OFFSET_Y, OFFSET_X), np.nonzero(mask), strict=True):
            window[plane][mask] = (coordinates.mean() - coordinates) * IMAGE_MPP / OFFSET_UNIT_UM
        window[LOG_RADIUS][mask] = math.log(max(math.sqrt(mask.sum() / math.pi) * IMAGE_MPP, 1.0))
        if label in class_by_label:
            window[FIRST_CLASS + class_by_label[label]][mask] = 1
    return np.stack(
        [cv2.resize(plane, None, None, 0.5, 0.5, cv2.INTER_AREA) for plane in planes]
    ).astype(np.float16)


class Atlas:
    """Samples datasets by `dataset_weights`, and the images of a dataset by area."""

    WIDTH = 32768

    def __init__(
        self, examples: list[Example], dataset_weights: dict[str, float], device: str
    ) -> None:
        examples = sorted(examples, key=lambda example: -len(example.image))
        boxes, left, top, row_height = [], 0, 0, 0
        for example in examples:
            height, width = example.image.shape[:2]
            if left + width > self.WIDTH:
                left, top, row_height = 0, top + row_height, 0
            boxes.append((left, top, width, height))
            left, row_height = left + width, max(row_height, height)
        self.images = torch.zeros(1, 3, top + row_height, self.WIDTH, device=device)
        self.targets = torch.zeros(
            1, PLANE_COUNT, (top + row_height) // 2, self.WIDTH // 2, device=device
        )
        areas = dict.fromkeys(dataset_weights, 0)
        for example, (x, y, width, height) in zip(examples, boxes, strict=True):
            self.images[0, :, y : y + height, x : x + width] = (
                torch.from_numpy(example.image).to(device).permute(2, 0, 1) / 255
            )
            self.targets[0, :, y // 2 : (y + height) // 2, x // 2 : (x + width) // 2] = (
                torch.as_tensor(example.targets).to(device)
            )
            areas[example.dataset] += width * height
        weights = torch.tensor(
            [
                dataset_weights[e.dataset] * w * h / areas[e.dataset]
                for e, (_, _, w, h) in zip(examples, boxes, strict=True)
            ]
        )
        self.cumulative_weights = (weights.cumsum(0) / weights.sum()).to(device)
        self.boxes = torch.tensor(boxes, dtype=torch.float32, device=device)
        self.size = torch.tensor([self.WIDTH, top + row_height], dtype=torch.float32, device=device)

    def sample_crops(self, zoom: torch.Tensor, side: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Return random affine crops: RGB in 0..1 of `side` pixels, and targets of half that."""
        count, device = len(zoom), zoom.device
        uniform = torch.rand(7, count, device=device)
        index = torch.searchsorted(self.cumulative_weights, uniform[0]).clamp(
            max=len(self.boxes) - 1
        )
        origin, size = self.boxes[index][:, None, None].split(2, dim=-1)
        angle = (
            torch.where(uniform[1] < 0.5, uniform[2] * 4, (uniform[2] * 4).floor()) * math.pi / 2
        )
        stretch = (0.06 * torch.randn(count, device=device)).exp()
        scale_x, scale_y = stretch * (2 * (uniform[3] < 0.5) - 1) / zoom, 1 / stretch / zoom
        cos, sin, scale_x, scale_y = (
            value[:, None, None] for value in (angle.cos(), angle.sin(), scale_x, scale_y)
        )
        margin = torch.minimum(size / 2, 0.4 * side / zoom[:, None, None, None])
        center = margin + uniform[4:6].T[:, None, None] * (size - 2 * margin)

        def sample_planes(source: torch.Tensor, step: int) -> tuple[torch.Tensor, torch.Tensor]:
            axis = torch.arange(0, side, step, device=device) + (step - side) / 2
            x, y = axis[None, None, :] * scale_x, axis[None, :, None] * scale_y
            points = center + torch.stack([cos * x - sin * y, sin * x + cos * y], -1)
            mirrored = size - (points.remainder(2 * size) - size).abs()
            grid = (origin + torch.minimum(mirrored.clamp(min=step / 2), size - step / 2)) * (
                2 / self.size
            ) - 1
            values = functional.grid_sample(source, grid.flatten(0, 1)[None], align_corners=False)
            return values[0].unflatten(1, (count, -1)).transpose(0, 1), (
                (points >= 0) & (points <= size)
            ).all(-1)

        images, (targets, inside) = sample_planes(self.images, 1)[0], sample_planes(self.targets, 2)
        targets = targets.contiguous()
        offset_y, offset_x = targets[:, OFFSET_Y].clone(), targets[:, OFFSET_X].clone()
        targets[:, OFFSET_X] = (cos * offset_x + sin * offset_y) / scale_x
        targets[:, OFFSET_Y] = (cos * offset_y - sin * offset_x) / scale_y
        targets[:, LOG_RADIUS] += zoom.log()[:, None, None] * targets[:, FOREGROUND]
        targets[:, LOG_ZOOM] += zoom.log2()[:, None, None] * targets[:, FOREGROUND]
        targets[:, VALID:] *= inside[:, None]
        return images, targets
