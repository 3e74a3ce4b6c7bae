import numpy as np
import pytest
from scipy import ndimage, signal

from cellflow.features.gabor import gabor, gabor_magnitudes


def convolve_gabor(image, wavelength, angle, edge="reflect", convolve=signal.fftconvolve):
    sigma = 0.56 * wavelength
    radius = int(np.ceil(3 * sigma))
    y, x = np.mgrid[-radius : radius + 1, -radius : radius + 1]
    envelope = np.exp(-(x * x + y * y) / (2 * sigma**2))
    envelope /= envelope.sum()
    wave = np.exp(2j * np.pi * (x * np.cos(angle) + y * np.sin(angle)) / wavelength)
    kernel = envelope * (wave - (envelope * wave).sum())
    return abs(convolve(np.pad(image.astype(float), radius, edge), kernel, "valid"))


def compute_bank(image, scales=5, orientations=8, **options):
    return np.array(
        [
            [
                convolve_gabor(image, 3 * 2 ** (s / 2), np.pi * k / orientations, **options)
                for k in range(orientations)
            ]
            for s in range(scales)
        ]
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "scales", "orientations"), [((7, 9), 5, 8), ((35, 260), 2, 3), ((1, 5), 1, 1)]
)
def test_agrees_with_direct_convolution(shape, scales, orientations):
    image = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    expected = compute_bank(image, scales, orientations, convolve=signal.convolve2d)
    actual = gabor_magnitudes(image, scales=scales, orientations=orientations)
    np.testing.assert_allclose(actual, expected, atol=2e-4)


def test_blocks_hold_the_relative_magnitudes_in_row_order(image):
    image = np.tile(image[:80], 2)
    mask = np.zeros(image.shape, bool)
    mask[3:74, 10:330] = image[3:74, 10:330] > np.quantile(image, 0.2)
    magnitudes = compute_bank(image)
    magnitudes /= magnitudes.mean(axis=1, keepdims=True) + 0.005 * image[mask].std()
    expected = []
    for rows in (slice(3, 38), slice(38, 74)):
        for columns in (slice(10, 170), slice(170, 330)):
            values = magnitudes[..., rows, columns][..., mask[rows, columns]]
            expected.append(np.stack([values.mean(axis=-1), values.var(axis=-1)], axis=-1))
    np.testing.assert_allclose(gabor(image, mask, blocks=2)[0], np.ravel(expected), 1e-3)


def test_pooled_values_use_only_region_pixels(image, blobs):
    label = np.bincount(blobs.ravel())[1:].argmax() + 1
    box = ndimage.find_objects(blobs)[label - 1]
    mask = blobs[box] == label
    values = compute_bank((image[box] - image[box][mask].mean()) * mask, edge="constant")[..., mask]
    means = values.mean(axis=-1)
    harmonics = abs(np.fft.rfft(means)[:, 1:3]) / means.sum(axis=1, keepdims=True)
    expected = np.column_stack([means.mean(axis=1), values.var(axis=-1).mean(axis=1), harmonics])
    np.testing.assert_allclose(gabor(image, blobs)[label - 1], expected.ravel(), 1e-3)


@pytest.mark.slow
def test_the_pooled_form_ignores_rotation(image, blobs):
    rotated = gabor(np.rot90(image), np.rot90(blobs))
    np.testing.assert_allclose(rotated, gabor(image, blobs), 1e-3, 1e-4)
    y, x = np.mgrid[-30:31, -30:31]
    horizontal, oblique = (
        gabor(np.sin(x * np.cos(angle) + y * np.sin(angle)), np.hypot(y, x) < 30)[0, 8:12]
        for angle in (0, 0.6)
    )
    np.testing.assert_allclose(oblique[[0, 2]], horizontal[[0, 2]], 0.03)
