import numpy as np
from hypothesis import given, settings
from hypothesis.extra.numpy import array_shapes, arrays
from scipy import ndimage
from scipy.spatial import ConvexHull
from skimage.measure import regionprops

from cellflow.features.shape import COLUMN_INDEX, shape
from cellflow.stages import Masks

SHARED = [
    *("area", "area_bbox", "area_convex", "equivalent_diameter_area", "extent", "solidity"),
    *("perimeter", "perimeter_crofton", "euler_number", "feret_diameter_max"),
    *("axis_major_length", "axis_minor_length", "eccentricity"),
]


def compute_expected(region):
    values = {name: region[name] for name in SHARED}
    values |= {f"moments_hu_{i}": value for i, value in enumerate(region.moments_hu)}
    midpoints = region.coords[:, None] + [(0.5, 0), (-0.5, 0), (0, 0.5), (0, -0.5)]
    hull = ConvexHull(midpoints.reshape(-1, 2))
    depths = -(hull.points @ hull.equations[:, :2].T + hull.equations[:, 2])
    edge = np.argwhere(region.image & ~ndimage.binary_erosion(region.image))
    radii = np.linalg.norm(edge - region.centroid_local, axis=1)
    return values | {
        "perimeter_convex": hull.area,
        "convexity": hull.area / region.perimeter_crofton,
        "circularity": 4 * np.pi * region.area / region.perimeter_crofton**2,
        "feret_diameter_min": depths.max(axis=0).min(),
        "radius_mean": radii.mean(),
        "radius_std": radii.std(),
    }


def assert_matches_reference(labels):
    for row, region in zip(shape(labels), regionprops(labels), strict=True):
        values = compute_expected(region)
        assert set(values) == set(COLUMN_INDEX) - {"orientation"}
        for name, value in values.items():
            np.testing.assert_allclose(row[COLUMN_INDEX[name]], value, 1e-5, 1e-6, err_msg=name)
        if region.eccentricity > 1e-3:
            assert abs(np.sin(row[COLUMN_INDEX["orientation"]] - region.orientation)) < 1e-5


def test_agrees_with_scikit_image(blobs):
    assert_matches_reference(blobs)


@settings(max_examples=150)
@given(arrays(bool, array_shapes(min_dims=2, max_dims=2, max_side=12)))
def test_agrees_on_any_mask(mask):
    assert_matches_reference(mask.astype(np.uint8))


def test_values_are_invariant_to_box_padding(blobs):
    tight = Masks.from_labels(blobs)
    loose = Masks.from_crops((0, 0, blobs == label + 1) for label in range(len(tight)))
    np.testing.assert_array_equal(shape(loose), shape(tight))


def test_an_absent_label_has_no_area_and_no_shape():
    row = shape(np.array([[0, 2]]))[0]
    assert row[0] == 0
    assert np.isnan(row[1:]).all()
