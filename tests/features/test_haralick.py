import mahotas
import numpy as np
import pytest

from cellflow.features.haralick import MEASURES, haralick

OPTIONS = {"ignore_zeros": True, "return_mean": True, "use_x_minus_y_variance": True}


def quantize_region(image, mask, levels):
    values = image[mask].astype(float)
    low, high = values.min(), values.max()
    quantized = np.zeros(image.shape, int)
    quantized[mask] = 1 + np.minimum(
        (values - low) * levels / (high - low or 1), levels - 1
    ).astype(int)
    return quantized


@pytest.mark.parametrize(("levels", "distance"), [(32, 1), (8, 3)])
def test_agrees_with_mahotas(image, blobs, levels, distance):
    compared = 0
    for label, row in enumerate(haralick(image, blobs, levels=levels, distance_px=distance), 1):
        quantized = quantize_region(image, blobs == label, levels)
        try:
            expected = mahotas.features.haralick(quantized, distance=distance, **OPTIONS)
        except ValueError:  # mahotas refuses a region that has no pair in some direction
            continue
        np.testing.assert_allclose(row, expected, 1e-5, 1e-6)
        compared += 1
    assert compared > 20


@pytest.mark.parametrize("spread", [1, 3, 256])
def test_fixed_limits_give_the_raw_levels(spread):
    image = np.random.default_rng(0).integers(256 - spread, 256, (120, 90), np.uint8)
    expected = mahotas.features.haralick(image.astype(int) + 1, **OPTIONS)
    np.testing.assert_allclose(
        haralick(image, levels=256, limits=(0, 256))[0], expected, 1e-5, 1e-6
    )


def test_a_dim_12_bit_image_keeps_its_texture():
    image = np.random.default_rng(0).integers(0, 40, (20, 20), np.uint16)
    np.testing.assert_array_equal(haralick(image + 100), haralick(image * 100))


def test_a_line_uses_its_one_direction_and_a_pixel_has_none():
    line, pixel = haralick(np.array([[0, 9, 0, 5]]), np.array([[1, 1, 1, 2]]), levels=4)
    assert line[[measure.name for measure in MEASURES].index("contrast")] == 9
    assert np.isnan(pixel).all()
