import numpy as np
import pytest

from cellflow.arrays.box import Box
from cellflow.viewer.spatial_index import SpatialIndex


@pytest.mark.parametrize(("height", "width"), [(50, 50), (2000, 100_000), (65_536, 65_536)])
def test_queries_equal_a_full_scan(height, width):
    rng = np.random.default_rng(0)
    points = (rng.random((2000, 2)) * (height, width)).astype(np.float32)
    index = SpatialIndex(points[:, 1], points[:, 0], height, width)
    positions = np.vstack([points[::7, ::-1], (0.5, 0.25)])
    assert index.find_equal(positions) == [*range(0, 2000, 7), None]
    for _ in range(50):
        corners = np.sort(rng.uniform(-0.2, 1.2, (2, 2)), axis=0) * (height, width)
        box = Box(*corners.astype(int).ravel().tolist())
        assert index.query_box(box).tolist() == np.flatnonzero(box.contains_points(points)).tolist()
        y, x = corners[0]
        nearest = np.hypot(*(points - (y, x)).T).argmin()
        assert index.find_nearest(x, y, width).tolist() == [nearest]
