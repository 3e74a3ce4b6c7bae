import numpy as np
import pytest

from cellflow.segment.net.grid import NetworkGrid
from cellflow.segment.net.instances import (
    OFFSET_UNIT,
    DecodingParams,
    find_candidates,
    label_nuclei,
)


@pytest.mark.parametrize(("block_px", "stride_px"), [(3, 8), (8, 8), (13, 8), (12, 16)])
def test_exact_maps_decode_to_their_nuclei(block_px, stride_px):
    grid = NetworkGrid((90, 120), (5, 7), block_px, stride_px)
    radius = 9.6 * grid.downsample
    centres = np.array([(40, 45), (44, 45 + 17.6 * grid.downsample)])
    map_shape = np.array(grid.resample_input(np.zeros(grid.shape, np.uint8)).shape) // 2
    positions = (np.indices(map_shape).T + 0.5) * 2 * grid.downsample - 0.5 - grid.offset
    all_offsets = centres[:, None, None] - positions
    nearest = np.hypot(*all_offsets.T).T.argmin(axis=0)
    offsets = np.take_along_axis(all_offsets, nearest[None, ..., None], 0)[0].T
    distance = 1 - np.hypot(*offsets) / radius
    offsets = offsets / (2 * grid.downsample * OFFSET_UNIT)
    maps = np.ascontiguousarray([30 * distance, 6 * distance - 3, *offsets, 0 * distance], "f4")

    labels = label_nuclei(maps, grid, DecodingParams(edge_logit=0, min_score=0.5))

    distances = np.hypot(*(np.indices(grid.shape).T - centres[:, None, None]).T)
    assert labels.max() == 2
    for index, centre in enumerate(centres.astype(int)):
        disc = (distances.min(axis=2) < radius) & (distances.argmin(axis=2) == index)
        assert ((labels == labels[*centre]) ^ disc).sum() < 0.1 * disc.sum()


@pytest.mark.parametrize(("peak_logit", "is_widened"), [(0.8, True), (12, False)])
def test_edge_gain_widens_only_weak_nuclei(peak_logit, is_widened):
    grid = NetworkGrid((64, 64), (0, 0), 16, 16)
    offsets = 15.5 - np.indices((32, 32))
    distance = 1 - np.hypot(*offsets) / 5
    planes = [peak_logit * distance, 6 * distance - 3, *offsets / OFFSET_UNIT, 0 * distance]
    plain, widened = (
        find_candidates(np.float32(planes), grid, DecodingParams(0, 0.5, edge_gain=gain)).areas[1]
        for gain in (0, 0.2)
    )
    assert widened > 1.5 * plain if is_widened else widened == plain
