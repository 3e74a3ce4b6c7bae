import cv2
import numpy as np
import pytest

import cellflow
from cellflow.testing import as_test

test_contract = as_test("rim")


@pytest.mark.slow
def test_dark_rim_is_measured_on_two_workers(tmp_path):
    image = np.full((600, 600, 3), 240, np.uint8)
    for x, core in [(100, (130, 40, 70)), (256, (160, 80, 105)), (500, (160, 80, 105))]:
        cv2.circle(image, (x, 256), 9, (130, 40, 70), cv2.FILLED)
        cv2.circle(image, (x, 256), 6, core, cv2.FILLED)
    cv2.imwrite(str(tmp_path / "field.png"), image)
    options = {"segmenter": "watershed", "features": "rim", "mpp": 0.5, "tile_size": 256}
    cellflow.run(tmp_path / "field.png", tmp_path / "out", workers=2, **options)
    cells = cellflow.open_run(tmp_path / "out").cells.sort_values("x")
    even, on_tile_boundary, whole = cells["nucleus_rim_ratio"]
    assert on_tile_boundary == pytest.approx(whole)
    assert whole > 1.2 * even
