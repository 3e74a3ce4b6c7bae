"""The training targets of a nucleus network for a label image, and the loss against them."""

import cv2
import numpy as np
import torch
from torch.nn import functional

from cellflow.stages import kernel
from cellflow_deep.net import unet
from cellflow_deep.net.unet import OFFSET_UNIT_PX

_COVERAGE, _WEIGHT, _DISTANCE, _OFFSET_Y, _OFFSET_X, _OFFSET_WEIGHT, _LOG_SCALE = range(7)


def compute_targets(
    labels: np.ndarray, *, zoom: float, weight: float, diameter_px: float
) -> np.ndarray:
    """Return float32 (side, side, 7) for labels of twice the input's side."""
    coverage = cv2.resize((labels > 0).astype(np.float32), None, None, 0.5, 0.5, cv2.INTER_AREA)
    labels = np.ascontiguousarray(labels[::2, ::2])
    distances = cv2.distanceTransform(_separate_nuclei(labels), cv2.DIST_L2, 3)
    targets = np.zeros((*labels.shape, 7), np.float32)
    _fill_targets(labels, distances, weight, diameter_px * zoom / 2, targets)
    targets[..., _COVERAGE], targets[..., _LOG_SCALE] = coverage, np.log2(zoom)
    return targets


@kernel
def _separate_nuclei(labels: np.ndarray) -> np.ndarray:
    """Return the foreground without the pixels where two nuclei touch."""
    mask = (labels > 0).astype(np.uint8)
    for y in range(len(labels) - 1):
        for x in range(labels.shape[1] - 1):
            for v, u in ((y + 1, x), (y, x + 1)):
                if labels[y, x] > 0 and labels[v, u] > 0 and labels[y, x] != labels[v, u]:
                    mask[y, x] = mask[v, u] = 0
    return mask


@kernel
def _fill_targets(
    labels: np.ndarray,
    distances: np.ndarray,
    weight: float,
    typical_radius: float,
    targets: np.ndarray,
) -> None:
    sums = np.zeros((max(labels.max(), 0) + 1, 4))
    for y in range(len(labels)):
        for x in range(labels.shape[1]):
            i = labels[y, x]
            if i > 0:
                sums[i, 0], sums[i, 1], sums[i, 2] = sums[i, 0] + 1, sums[i, 1] + y, sums[i, 2] + x
                sums[i, 3] = max(sums[i, 3], distances[y, x])
    for y in range(len(labels)):
        for x in range(labels.shape[1]):
            i = labels[y, x]
            targets[y, x, _WEIGHT] = weight * (i >= 0)
            if i > 0:
                area, radius = sums[i, 0], max(np.sqrt(sums[i, 0] / np.pi), 2.0)
                # Scores count nuclei, not pixels, so a small nucleus's pixels weigh more.
                size_weight = min(max(typical_radius / radius, 0.6), 2.0)
                targets[y, x, _WEIGHT] *= size_weight
                targets[y, x, _DISTANCE] = distances[y, x] / max(sums[i, 3], 1.0)
                targets[y, x, _OFFSET_WEIGHT] = factor = weight * size_weight / radius
                targets[y, x, _OFFSET_Y] = factor * (sums[i, 1] / area - y) / OFFSET_UNIT_PX
                targets[y, x, _OFFSET_X] = factor * (sums[i, 2] / area - x) / OFFSET_UNIT_PX


def compute_loss(maps: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    """Return the sum of the foreground, distance, offset and scale losses."""
    cross_entropy = functional.binary_cross_entropy_with_logits
    logits = maps[:, unet.FOREGROUND, None]
    logits = functional.interpolate(logits, scale_factor=2.0, mode="bilinear")[:, 0]
    loss = cross_entropy(logits, targets[:, _COVERAGE], targets[:, _WEIGHT])
    pooled = functional.avg_pool2d(targets, 2)
    loss += cross_entropy(maps[:, unet.DISTANCE], pooled[:, _DISTANCE], pooled[:, _WEIGHT])
    offsets = maps[:, unet.OFFSET_Y : unet.OFFSET_X + 1] * pooled[:, _OFFSET_WEIGHT, None]
    offset_errors = offsets - pooled[:, _OFFSET_Y : _OFFSET_X + 1]
    loss += 2 * OFFSET_UNIT_PX * (offset_errors.square().sum(1) + 1e-6).sqrt().mean()
    scale_errors = (maps[:, unet.LOG_SCALE] - pooled[:, _LOG_SCALE]).abs()
    return loss + 0.15 * (scale_errors * pooled[:, _COVERAGE]).mean()
