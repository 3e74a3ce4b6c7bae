import numpy as np
import pytest
from numpy.testing import assert_array_equal

from cellflow.arrays.correction import scale_pixels


@pytest.mark.parametrize("channel_count", [1, 2, 3, 4, 5])
@pytest.mark.parametrize("width", [1, 7, 257])
def test_scaled_bytes_are_rounded_to_even_at_every_position(channel_count, width):
    gains = np.float32([1.5, 255 / 243, 0.97, 1.1, 2.5][:channel_count])
    values = np.arange(256, dtype=np.uint8)[:, None, None]
    pixels = np.broadcast_to(values, (256, width, channel_count)).copy()
    assert_array_equal(scale_pixels(pixels, gains.tolist()), np.rint(pixels * gains).clip(0, 255))
