"""Each step of the method against a library or plain NumPy."""

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from cellflow.segment.expansion import expand_labels
from cellflow.segment.filters import gaussian_blur, squared_distance_transform
from cellflow.segment.nuclei.basins import label_basins
from cellflow.segment.nuclei.foreground import fill_holes
from cellflow.segment.nuclei.grid import Grid, block_means
from cellflow.segment.nuclei.merge_tree import build_merge_tree, compute_node_sums, find_best_cut

seeds = st.integers(0, 10_000)
shapes = st.tuples(st.integers(1, 40), st.integers(1, 70))


def make_noise(seed, shape):
    return np.random.default_rng(seed).integers(0, 65536, shape, np.uint16)


def make_elevation(seed):
    heights = gaussian_blur(make_noise(seed, (40, 50)), sigma_px=1.2)
    return np.pad(np.maximum(heights, 30_000) - 30_000, 2)


@given(seeds, shapes, st.sampled_from([0.7, 1.3, 4.0]))
def test_blur_is_gaussian(seed, shape, sigma):
    plane = make_noise(seed, shape)
    radius = round(2.5 * sigma)
    expected = ndimage.gaussian_filter(plane.astype(float), sigma, mode="nearest", radius=radius)
    assert np.abs(gaussian_blur(plane, sigma_px=sigma) - expected).max() < 0.6


@given(seeds, shapes, st.integers(1, 12))
def test_distance_transform_is_euclidean(seed, shape, limit):
    mask = (make_noise(seed, shape) > 1000).astype(np.uint8)
    mask[0, 0] = 0
    expected = np.minimum(ndimage.distance_transform_edt(mask), limit) ** 2
    assert np.array_equal(squared_distance_transform(mask, limit_px=limit), expected.round())


@given(seeds, shapes)
def test_only_small_fillable_holes_are_filled(seed, shape):
    mask, fillable = make_noise(seed, shape) > 25_000, make_noise(seed + 1, shape) > 5000
    holes, count = ndimage.label(ndimage.binary_fill_holes(mask) & ~mask)
    expected = mask.copy()
    for label in range(1, count + 1):
        hole = holes == label
        expected[hole] = hole.sum() <= 4 and fillable[hole].all()
    filled = mask.astype(np.uint8)
    fill_holes(filled, fillable, max_area_px=4)
    assert np.array_equal(filled, expected)


@given(seeds, st.integers(2, 7))
def test_block_means(seed, factor):
    plane = make_noise(seed, (3 * factor + 1, 37 * factor + 1))
    means = plane[:-1, :-1].reshape(3, factor, 37, factor).mean(axis=(1, 3))
    assert np.array_equal(block_means(plane, factor), np.floor(means + 0.5))


@given(seeds, st.integers(2, 6))
def test_upsampling_is_bilinear(seed, factor):
    labels = (make_noise(seed, (9, 11)) > 30_000).astype(np.int32)
    smooth = cv2.resize(labels.astype(float), None, fx=factor, fy=factor)
    downsampled = np.pad(labels, 2)
    upsampled = Grid(smooth.shape, (0, 0), factor).upsample_labels(
        downsampled, np.ones_like(downsampled)
    )
    decided = np.abs(smooth - 0.5) > 1e-4
    assert np.array_equal(upsampled[decided], smooth[decided] > 0.5)


@given(seeds)
def test_watershed_has_a_basin_for_each_peak(seed):
    heights = make_elevation(seed)
    labels = label_basins(heights).labels
    peaks = (heights == ndimage.maximum_filter(heights, 3)) & (heights > 0)
    assert np.array_equal(labels > 0, heights > 0)
    assert set(labels[peaks]) == set(range(1, labels.max() + 1))
    assert labels.max() >= ndimage.label(peaks, np.ones((3, 3)))[1] - 1


@pytest.mark.parametrize(("min_drop", "expected"), [(2, [1, 1, 1, 2, 2]), (3, [1] * 5)])
def test_a_shallow_saddle_joins_basins(min_drop, expected):
    heights = np.pad(np.array([[5, 9, 4, 7, 3]], np.uint16), 1)
    assert label_basins(heights, min_drop=min_drop).labels[1, 1:-1].tolist() == expected


@given(seeds)
def test_unions_have_the_sums_and_contacts_of_their_pixels(seed):
    heights = make_elevation(seed)
    basins = label_basins(heights)
    tree = build_merge_tree(basins, max_saddle_depth=0.5)
    sums = compute_node_sums(heights, basins, tree)
    masks = [basins.labels == node for node in range(len(tree.parents))]
    assert len(masks) > basins.labels.max() + 1
    for node, mask in list(enumerate(masks))[1:]:
        masks[tree.parents[node]] |= mask
        y, x = np.nonzero(mask)
        steps = [(0, 1), (0, -1), (1, 0), (-1, 0)]
        others = np.concatenate(
            [basins.labels[y + v, x + u][~mask[y + v, x + u]] for v, u in steps]
        )
        assert (sums.rim[node], tree.contacts[node]) == (sum(others == 0), sum(others > 0))
        assert (sums.area[node], sums.signal[node]) == (len(x), heights[mask].sum())
        assert (sums.xx[node], sums.xy[node], sums.yy[node]) == (x @ x, x @ y, y @ y)


@pytest.mark.parametrize(
    ("gains", "expected"),
    [([0.3, 0.3, 0.5], [2, 1, 0]), ([0.3, 0.1, 0.5], [1, 1, 1]), ([0.3, -0.2, 0.2], [1, 0, 0])],
)
def test_best_cut_weighs_a_union_against_its_parts(gains, expected):
    assert find_best_cut(np.array([0, 3, 3, 0]), np.array([0, *gains]))[1:].tolist() == expected


@given(seeds, shapes, st.floats(0, 9))
def test_expansion_takes_a_nearest_label(seed, shape, distance):
    labels = np.where(make_noise(seed, shape) < 1500, make_noise(seed + 1, shape) % 3 + 1, 0)
    labels.flat[0] = 1
    present = np.unique(labels[labels > 0])
    distances = {label: ndimage.distance_transform_edt(labels != label) for label in present}
    nearest = np.min(list(distances.values()), axis=0)
    expanded = expand_labels(labels, distance_px=distance)
    assert np.array_equal(expanded > 0, nearest <= distance)
    for label, label_distance in distances.items():
        assert np.array_equal(label_distance[expanded == label], nearest[expanded == label])
