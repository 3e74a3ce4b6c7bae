import numpy as np
import pytest

from cellflow.segment.net import pap_detector
from cellflow.stages import Patch


@pytest.mark.parametrize(
    ("stated_mpp", "diameter_px", "expected_mpp", "expected_count"),
    [(0.5, 14, 0.5, 2), (0.5, 6.3, 1.0, 5), (None, 21, 0.3, 5)],
)
def test_samples_are_searched_until_the_stated_pixel_size_is_confirmed(
    monkeypatch, stated_mpp, diameter_px, expected_mpp, expected_count
):
    searched = []

    def measure_diameters(samples):
        searched.extend(samples)
        return np.full(10 * len(samples), diameter_px)

    monkeypatch.setattr(pap_detector, "measure_nuclear_diameters", measure_diameters)
    samples = [Patch.of(np.zeros((32, 32, 3), np.uint8), mpp=stated_mpp)] * 5
    assert pap_detector.estimate_mpp(samples) == pytest.approx(expected_mpp)
    assert len(searched) == expected_count
