"""dct, colour, sipakmed, relations and dab."""

import numpy as np
import pytest
from scipy import fft, stats
from skimage import color, measure

from cellflow.features import relations as relations_module
from cellflow.features.colour import colour
from cellflow.features.dab import Dab, dab
from cellflow.features.dct import dct
from cellflow.features.relations import relations
from cellflow.features.sipakmed import sipakmed


@pytest.fixture
def rgb(blobs):
    return np.random.default_rng(0).integers(0, 256, (*blobs.shape, 3), np.uint8)


@pytest.mark.slow
def test_dct_agrees_with_scipy(image, blobs):
    for row, region in zip(dct(image, blobs), measure.regionprops(blobs), strict=True):
        crop = image[region.slice].astype(float)
        filled = np.where(region.image, crop, crop[region.image].mean())
        spectrum = np.pad(abs(fft.dctn(filled, norm="ortho")) / np.sqrt(crop.size), (0, 6))
        expected = [spectrum[u, v] for u in range(6) for v in range(6 - u)]
        np.testing.assert_allclose(row, expected, 1e-4, 1e-5)


def test_colour_agrees_with_scikit_image(rgb, blobs):
    axes = np.dstack([color.rgb2lab(rgb), color.rgb2hsv(rgb)[..., 1]])
    for label, row in enumerate(colour(rgb, blobs), 1):
        values = axes[blobs == label]
        mean = values.mean(axis=0)
        skew = np.cbrt(((values - mean) ** 3).mean(axis=0))
        moments = np.column_stack([mean, values.std(axis=0), skew]).ravel()
        chroma, hue = np.hypot(*values[:, 1:3].T).mean(), mean[1:3] / np.hypot(*mean[1:3])
        np.testing.assert_allclose(row, [*moments, chroma, *hue], 5e-3, 0.03)


def test_sipakmed_gives_the_26_features(rgb, blobs):
    for row, region in zip(sipakmed(rgb, blobs), measure.regionprops(blobs), strict=True):
        expected = []
        for levels in rgb[blobs == region.label].T:
            values, frequencies = levels / 255, np.bincount(levels) / len(levels)
            expected += [
                values.mean(),
                values.std(),
                1 - 1 / (1 + values.var()),
                frequencies @ frequencies,
            ]
            expected += [((values - values.mean()) ** 3).mean(), stats.entropy(frequencies, base=2)]
        expected += [region.area, region.axis_major_length, region.axis_minor_length]
        expected += [region.eccentricity, region.equivalent_diameter_area]
        expected += [region.solidity, region.extent]
        np.testing.assert_allclose(np.delete(row, 22), expected, 1e-5, 1e-6)


@pytest.mark.parametrize("function", [colour, sipakmed, dab])
def test_values_are_invariant_to_bit_depth(function, rgb, blobs):
    for converted in (rgb.astype(np.uint16) * 257, rgb / 255):
        np.testing.assert_allclose(function(converted, blobs), function(rgb, blobs), 1e-3, 0.01)


def measure_relations(nucleus, cell):
    image = np.where(nucleus, 0.01, np.where(cell, 0.1, 1.0))
    names = (column.name.replace("_relations", "") for column in relations_module.COLUMNS)
    return dict(zip(names, relations(image, nucleus, cell)[0], strict=True))


@pytest.mark.parametrize("channel_count", [1, 2])
def test_relations_of_fluorescence_measure_the_nuclear_signal(channel_count):
    radii = np.hypot(*np.mgrid[-40:41, -40:41])
    nucleus, cell = np.uint8(radii < 8), np.uint8(radii < 14)
    image = np.dstack([np.uint16(10 + 90 * cell + 300 * np.uint16(nucleus))] * channel_count)
    names = [column.name for column in relations_module.COLUMNS]
    ratio = relations(image, nucleus, cell)[0, names.index("nucleus_relations_density_ratio")]
    assert ratio == pytest.approx(4)


def test_relations_of_an_oval_nucleus_in_a_lobed_cell():
    y, x = np.mgrid[-60:61, -60:61]
    nucleus = np.hypot(y - 3, (x - 4) / 2) < 8
    cell = np.hypot(y, x) < 42 + 8 * np.cos(8 * np.arctan2(y, x))
    inner, outer = nucleus.sum(), (cell & ~nucleus).sum()
    actual = measure_relations(nucleus, cell)
    assert actual.pop("cell_irregularity") > 1.3
    assert actual == pytest.approx(
        {
            "nucleus_area_ratio": inner / outer,
            "nucleus_area_share": inner / cell.sum(),
            "nucleus_offset": 5,
            "nucleus_relative_offset": 5 / np.sqrt(cell.sum() / np.pi),
            "nucleus_density_ratio": 2,
            "nucleus_integrated_density": 2 * inner,
            "cytoplasm_integrated_density": outer,
            "nucleus_irregularity": 1,
        },
        rel=0.02,
    )


def test_ratios_are_null_without_cytoplasm():
    nucleus = np.pad(np.ones((4, 4), bool), 2)
    missing = {
        name for name, value in measure_relations(nucleus, nucleus).items() if np.isnan(value)
    }
    assert missing == {"nucleus_area_ratio", "nucleus_density_ratio"}


def test_dab_grades_cells_and_ignores_the_counterstain():
    brown, blue = (v / np.linalg.norm(v) for v in np.array([(0.27, 0.57, 0.78), (0.65, 0.7, 0.29)]))
    amounts = np.array([0.0, 0.3, 0.5, 0.9])
    image = np.uint8(255 * 10 ** -(amounts[:, None] * brown + 0.5 * blue) + 0.5)[None]
    density, stained, positive, score = dab(image, np.array([[1, 2, 3, 4]])).T
    np.testing.assert_allclose(density, amounts, atol=0.02)
    assert stained.tolist() == positive.tolist() == [0, 1, 1, 1]
    assert score.tolist() == [0, 100, 200, 300]
    summaries = [column.image_mean for column in Dab().columns() if column.image_mean]
    assert summaries == ["nucleus_dab_positive_share", "nucleus_dab_h_score"]


def test_dab_is_undefined_without_colour():
    assert np.isnan(dab(np.full((4, 4), 60, np.uint8))).all()
