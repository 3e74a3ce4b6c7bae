from dataclasses import replace

import numpy as np
import pytest

from cellflow.segment.pap.pyramid import Pyramid
from cellflow.stages import Patch


@pytest.mark.parametrize("channel_count", [1, 3])
def test_grids_match_samples_at_the_same_points(channel_count):
    rng = np.random.default_rng(0)
    patch = Patch.of(rng.integers(0, 256, (70, 90, channel_count), np.uint8))
    pyramid = Pyramid(replace(patch, origin=(13, 6)))
    centres, spacings = rng.uniform(0, 100, (4, 2)), [0.5, 1.5, 2.5, 5]
    offsets = rng.uniform(-40, 40, (4, 2, 11)).astype(np.float32)
    points = np.array([np.meshgrid(*axes, indexing="ij") for axes in offsets])
    expected = pyramid.sample(centres, points, spacings, grey=False)
    np.testing.assert_allclose(
        pyramid.sample_grids(centres, offsets, spacings), expected, atol=1e-4
    )
