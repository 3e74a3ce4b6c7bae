import warnings

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import ndimage, stats
from skimage.measure import regionprops

from cellflow.features.intensity import MEASURES, intensity

NAMES = [measure.name for measure in MEASURES]
QUANTILES = {"p05": 5, "p10": 10, "p25": 25, "median": 50, "p75": 75, "p90": 90, "p95": 95}


def order_statistics(values):
    return {name: np.percentile(values, percent) for name, percent in QUANTILES.items()} | {
        "iqr": stats.iqr(values),
        "mad": stats.median_abs_deviation(values),
    }


@pytest.mark.slow
def test_agrees_with_scikit_image_and_scipy(image, blobs):
    regions = regionprops(blobs, image.astype(float))
    for row, region in zip(intensity(image, blobs), regions, strict=True):
        values = region.image_intensity[region.image]
        edge = region.image_intensity[region.image & ~ndimage.binary_erosion(region.image)]
        shift = np.subtract(region.centroid, region.centroid_weighted)
        with warnings.catch_warnings(action="ignore"):
            expected = order_statistics(values) | {
                **{name: region[f"intensity_{name}"] for name in ("mean", "std", "min", "max")},
                "integrated": values.sum(),
                "skewness": stats.skew(values),
                "kurtosis": stats.kurtosis(values),
                "edge_mean": edge.mean(),
                "edge_std": edge.std(),
                "mass_displacement": np.hypot(*shift),
            }
        np.testing.assert_allclose(row, [expected[name] for name in NAMES], 1e-5, 1e-6)


@given(
    arrays(np.float32, (1, 24), elements=st.floats(-(2.0**60), 2.0**60, width=32))
    | arrays(np.uint16, (3, 7))
)
def test_quantiles_of_any_values(image):
    row = dict(zip(NAMES, intensity(image)[0], strict=True))
    for name, value in order_statistics(image.ravel().astype(float)).items():
        np.testing.assert_allclose(row[name], value, 1e-5, 1e-30, err_msg=name)


def test_a_flat_region_lacks_only_skewness_and_kurtosis():
    row = intensity(np.full((9, 7), 0.1, np.float32))[0]
    assert [NAMES[i] for i in np.flatnonzero(np.isnan(row))] == ["skewness", "kurtosis"]
    assert row[NAMES.index("std")] == 0
