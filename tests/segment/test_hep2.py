import cv2
import pytest
from support.blood import compute_dice
from support.hep2 import PATTERNS, draw_well

import cellflow


@pytest.mark.parametrize("pattern", PATTERNS)
@pytest.mark.parametrize(
    ("counterstain", "settings"),
    [(True, {}), (True, {"watershed.channel": "nuclear"}), (False, {"watershed.diameter_px": 42})],
)
def test_each_nucleus_is_found_whatever_its_pattern(pattern, counterstain, settings):
    rgb, labels = draw_well(pattern, 0, counterstain=counterstain)
    result = cellflow.find_cells(rgb, "hep2", settings=settings)
    assert len(result) == labels.max()
    assert compute_dice(result.nuclei > 0, labels > 0) > 0.9


@pytest.mark.slow
def test_synthetic_patterns_are_classified(tmp_path):
    for pattern in PATTERNS:
        (tmp_path / pattern).mkdir()
        for seed in range(20):
            rgb, _ = draw_well(pattern, seed, cells_per_side=1)
            cv2.imwrite(str(tmp_path / pattern / f"{seed}.png"), rgb[..., ::-1])
    [result] = cellflow.evaluate(tmp_path, "hep2")["classifiers"]
    assert result["name"] == "fusion-boost"
    assert result["scores"]["accuracy"] > 0.9


@pytest.mark.slow
def test_real_fluorescence_is_segmented(data):
    assert cellflow.evaluate(data / "bsst265", "hep2")["segmentation"]["scores"]["f1"] > 0.85
