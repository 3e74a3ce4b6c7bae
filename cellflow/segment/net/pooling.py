"""Average a network's feature map over cell masks."""

import numpy as np

from cellflow.segment.net.grid import NetworkGrid
from cellflow.segment.net.network import FEATURE_STRIDE_PX
from cellflow.stages import Masks, kernel


def pool_features(
    features: np.ndarray, grid: NetworkGrid, masks: Masks, projection: np.ndarray
) -> np.ndarray:
    """Return the affine `projection` of each mask's mean feature vector; NaN for an empty mask.

    `features` is (y, x, feature), and the last row of `projection` (feature + 1, column) is the
    bias. Unlike a BLAS product, each row is rounded identically in any batch of cells.
    """
    rows, columns = (
        (2 * (np.arange(size) + start) + 1)
        * grid.stride_px
        // (2 * grid.block_px * FEATURE_STRIDE_PX)
        for start, size in zip(grid.offset, grid.shape, strict=True)
    )
    result = np.full((len(masks), projection.shape[1]), np.nan, np.float32)
    mask_arrays = masks.boxes, masks.offsets, masks.pixels
    _pool_masks(features, rows, columns, *mask_arrays, projection, result)
    return result


@kernel
def _pool_masks(
    features: np.ndarray,
    rows: np.ndarray,
    columns: np.ndarray,
    boxes: np.ndarray,
    offsets: np.ndarray,
    pixels: np.ndarray,
    projection: np.ndarray,
    result: np.ndarray,
) -> None:
    """`rows` and `columns` map a patch's pixel indices to those of `features`."""
    sums, counts = np.empty(features.shape[2], np.float32), np.zeros(features.shape[1], np.int32)
    for cell in range(len(boxes)):
        top, left, height, width = boxes[cell]
        sums[:], area = 0, 0
        for y in range(height):
            for x in range(width):
                counts[columns[left + x]] += pixels[offsets[cell] + y * width + x]
            if width and (y == height - 1 or rows[top + y + 1] != rows[top + y]):
                for column in range(columns[left], columns[left + width - 1] + 1):
                    vector, weight = features[rows[top + y], column], np.float32(counts[column])
                    for k in range(len(sums)):
                        sums[k] += weight * np.float32(vector[k])
                    area += counts[column]
                    counts[column] = 0
        if area:
            values = result[cell]
            values[:] = projection[-1]
            for k in range(len(sums)):
                mean, coefficients = sums[k] / np.float32(area), projection[k]
                for index in range(len(values)):
                    values[index] += mean * coefficients[index]
