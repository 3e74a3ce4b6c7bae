import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from scipy import ndimage
from skimage.feature import local_binary_pattern

from cellflow.features.patterns import Lmp, clbp, lbp, lmp, ltp, melmp

pytestmark = pytest.mark.filterwarnings("ignore:Applying `local_binary_pattern`")
SMALL_IMAGES = arrays(np.uint8, array_shapes(min_dims=2, max_dims=2, max_side=20))


def count_fractions(classes, points, area=None):
    return np.bincount(classes.astype(int), minlength=points + 2) / (area or len(classes))


def scikit_image_lbp(image, mask):
    codes = {8 * r: local_binary_pattern(image, 8 * r, r, "uniform") for r in (1, 2, 3)}
    return np.float32(np.hstack([count_fractions(codes[points][mask], points) for points in codes]))


def compute_differences(image, mask, radius):
    """(point, pixel) for eight points."""
    angles = np.pi * np.arange(8) / 4
    ring = np.round(256 * radius * np.stack([-np.sin(angles), np.cos(angles)])) / 256
    coordinates = np.array(np.nonzero(mask))[:, None] + ring[..., None]
    return (
        ndimage.map_coordinates(image.astype(float), coordinates, order=1, mode="mirror")
        - image[mask]
    )


def classify_uniform(bits):
    return np.where((bits != np.roll(bits, 1, axis=0)).sum(axis=0) <= 2, bits.sum(axis=0), 9)


def split_by_brightness(classes, values):
    bright = values >= values.mean(dtype=float)
    return [count_fractions(classes[side], 8, len(values)) for side in (~bright, bright)]


def test_lbp_of_an_image_equals_scikit_image(image):
    np.testing.assert_array_equal(
        lbp(image)[0], scikit_image_lbp(image, np.ones(image.shape, bool))
    )


@given(SMALL_IMAGES)
def test_lbp_breaks_ties_as_scikit_image_does(image):
    np.testing.assert_array_equal(
        lbp(image)[0], scikit_image_lbp(image, np.ones(image.shape, bool))
    )


def test_lbp_of_a_cell_equals_scikit_image_on_its_crop(image, blobs):
    for label, (row, box) in enumerate(
        zip(lbp(image, blobs), ndimage.find_objects(blobs), strict=True), 1
    ):
        crop = tuple(slice(max(side.start - 3, 0), side.stop + 3) for side in box)
        np.testing.assert_array_equal(row, scikit_image_lbp(image[crop], blobs[crop] == label))


def test_fixed_thresholds_follow_their_definitions(image, blobs):
    mask, ring = blobs > 0, {"radii_px": (2,), "points": 8}
    deltas = compute_differences(image, mask, 2)
    level = {"uint8": 255, "uint16": 4095, "float32": 1}[image.dtype.name] / 255
    ternary = [count_fractions(classify_uniform(sign * deltas >= 5 * level), 8) for sign in (1, -1)]
    np.testing.assert_allclose(ltp(image, mask, **ring)[0], np.hstack(ternary), atol=1e-7)
    multiple = [
        count_fractions(classify_uniform(deltas >= threshold * level), 8)
        for threshold in (-4, 0, 9)
    ]
    actual = lmp(image, mask, thresholds=(-4, 0, 9), **ring)[0]
    np.testing.assert_allclose(actual, np.hstack(multiple), atol=1e-7)


def test_clbp_follows_its_definition(image, blobs):
    mask = blobs > 0
    deltas = compute_differences(image, mask, 2)
    sizes = split_by_brightness(classify_uniform(abs(deltas) >= abs(deltas).mean()), image[mask])
    expected = np.hstack([count_fractions(classify_uniform(deltas >= 0), 8), *sizes])
    np.testing.assert_allclose(clbp(image, mask, radii_px=(2,), points=8)[0], expected, atol=1e-7)


def test_melmp_splits_the_differences_into_equal_masses(image, blobs):
    mask = blobs > 0
    deltas = compute_differences(image, mask, 2)
    cuts = np.quantile(deltas, [0.25, 0.5, 0.75])
    actual = melmp(image, mask, radii_px=(2,), levels=4, uniform=True)[0]
    np.testing.assert_allclose(
        actual,
        np.ravel([count_fractions(classify_uniform(deltas >= t), 8) for t in cuts]),
        atol=0.01,
    )


def test_non_uniform_classes_are_minimal_rotations(image, blobs):
    bits = compute_differences(image, blobs > 0, 2) >= 0
    min_codes = np.min(
        [2 ** np.arange(8) @ np.roll(bits, turn, axis=0) for turn in range(8)], axis=0
    )
    options = {"radii_px": (2,), "thresholds": (0,), "uniform": False}
    expected = [np.mean(min_codes == int(m.name[-3:])) for m in Lmp(**options).measures()]
    assert len(expected) == 36
    np.testing.assert_allclose(lmp(image, blobs > 0, **options)[0], expected, atol=1e-7)


@given(SMALL_IMAGES, st.floats(1e-3, 1e3), st.floats(-100, 100))
def test_melmp_ignores_brightness_and_contrast(image, gain, offset):
    np.testing.assert_array_equal(melmp(gain * (image + offset)), melmp(image))
    np.testing.assert_array_equal(melmp(image.astype(np.uint16) * 37 + 500), melmp(image))


@pytest.mark.parametrize("ring", [{}, {"points": None, "uniform": True}])
@pytest.mark.parametrize("rotations", [1, 2, 3])
def test_melmp_is_invariant_to_right_angle_rotation(image, blobs, rotations, ring):
    rotated = melmp(np.rot90(image, rotations), np.rot90(blobs, rotations), **ring)
    np.testing.assert_array_equal(rotated, melmp(image, blobs, **ring))
