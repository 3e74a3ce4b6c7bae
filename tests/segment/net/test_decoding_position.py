"""Decoding of the network's maps."""

import numpy as np
import pytest

from cellflow.segment.net.grid import NetworkGrid
from cellflow.segment.net.instances import FOREGROUND, DecodingParams, find_candidates


@pytest.mark.parametrize("block_px", [12, 20, 24])
def test_quantized_offsets_select_the_same_basin_at_any_position(block_px):
    """Quantized offsets can point exactly between two map pixels."""
    region = np.random.default_rng(0).integers(-4, 5, (5, 48, 48)) / 8
    region[FOREGROUND] = 5
    grid = NetworkGrid((32 * block_px,) * 2, (0, 0), block_px, stride_px=16)
    params, results = DecodingParams(edge_logit=0, min_score=0.5, min_drop=0), []
    for block_index in (1, 24):
        maps = np.zeros((5, 256, 256), np.float32)
        maps[FOREGROUND] = -7.3
        window = slice(8 * block_index, 8 * block_index + 48)
        maps[:, window, window] = region
        labels = find_candidates(maps, grid, params).labels
        window = slice(block_index * block_px, (block_index + 6) * block_px)
        results.append(labels[window, window])
    assert results[0].max() > 10
    np.testing.assert_array_equal(*results)
