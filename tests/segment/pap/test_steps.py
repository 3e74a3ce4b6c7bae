import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from skimage.measure import points_in_poly

from cellflow.segment.pap import field, polar_grids, polygons, rays, snake
from cellflow.segment.pap.blobs import detect_blobs
from cellflow.segment.pap.published import cluster_grey_levels
from cellflow.segment.pap.pyramid import Pyramid
from cellflow.stages import Patch

seeds = st.integers(0, 2**16).map(np.random.default_rng)


def make_circle(radius, centre=(0.0, 0.0), points=64):
    return polygons.polar_to_outlines(np.array([centre], float), np.full((1, points), radius))[0]


def test_stack_refinement_matches_published_example():
    refined = rays.apply_stack_refinement(np.array([[10], [-4], [-4], [-4]]))
    assert refined.ravel().tolist() == [1, 0, 0, -2]


@given(seeds)
def test_stack_refinement_matches_reference(rng):
    differences = rng.integers(-9, 10, (2, 20, 5))
    expected = differences.astype(float)
    for cell, ray in np.ndindex(2, 5):
        stacked = 0
        for step, difference in enumerate(differences[cell, :, ray]):
            if difference > 0:
                stacked += difference * (difference >= 2)
                expected[cell, step, ray] = difference / 10
            elif difference <= -2:
                cancelled = min(stacked, -difference)
                stacked, expected[cell, step, ray] = stacked - cancelled, difference + cancelled
    np.testing.assert_allclose(rays.apply_stack_refinement(differences), expected, atol=1e-6)


def test_refined_edge_map_ignores_debris():
    ray = np.array([100] * 5 + [20] * 3 + [100] * 5 + [140] * 5, np.float32)[:, None]
    assert snake.compute_radiating_edges(ray, refined=False).argmax() < 9
    assert snake.compute_radiating_edges(ray, refined=True).argmax() in (12, 13)


@given(seeds)
def test_accumulate_max_matches_numpy(rng):
    values = rng.normal(size=(3, 7, 4)).astype(np.float32)
    np.testing.assert_array_equal(
        rays.accumulate_max(values), np.maximum.accumulate(values, axis=1)
    )


def test_closed_path_follows_ridge_and_ignores_isolated_peak():
    ridge = np.rint(10 + 4 * np.sin(np.arange(32) * np.pi / 16)).astype(int)
    gains = np.zeros((1, 30, 32))
    gains[0, ridge, np.arange(32)], gains[0, 28, 5] = 1, 3
    assert rays.find_closed_paths(gains, stiffness=0.1)[0].tolist() == ridge.tolist()


@given(seeds)
def test_gvf_matches_reference_iteration(rng):
    edges = ndimage.gaussian_filter(rng.random((12, 15)), 1)
    source = np.array(np.gradient(np.pad(edges, 1, "edge")))[:, 1:-1, 1:-1]
    flow = source.copy()
    for _ in range(20):
        laplacian = np.array([ndimage.laplace(part, mode="nearest") for part in flow])
        flow += 0.1 * laplacian - (source**2).sum(axis=0) * (flow - source)
    actual = snake.compute_gvf(edges, steps=20)
    np.testing.assert_allclose(actual, flow / np.hypot(*flow), atol=2e-2)


def test_snake_step_solves_semi_implicit_system():
    outline = make_circle(9) + np.random.default_rng(0).normal(size=(64, 2))
    bend = 2 * np.eye(64) - np.roll(np.eye(64), 1, 0) - np.roll(np.eye(64), -1, 0)
    moved = snake.evolve_snake(outline, np.ones((2, 4, 4), np.float32), snake.SnakeParams(steps=1))
    expected = np.linalg.solve(np.eye(64) + bend + bend @ bend, outline + 1)
    np.testing.assert_allclose(moved, expected, atol=1e-3)


@pytest.mark.parametrize("start", [13, 27])
def test_snake_converges_to_ring_from_either_side(start):
    edges = np.exp(-((np.hypot(*(np.indices((80, 80)) - 40)) - 20) ** 2))
    flow = snake.compute_gvf(edges)
    evolved = snake.evolve_snake(make_circle(start, (40, 40)), flow, snake.SnakeParams())
    assert np.abs(np.hypot(*(evolved - 40).T) - 20).max() < 1


@given(seeds)
def test_fill_polygon_matches_point_in_polygon(rng):
    outline, mask = rng.uniform(0, 30, (7, 2)), np.zeros((20, 22), bool)
    polygons.fill_polygon(outline, 4, 3, mask)
    pixels = np.argwhere(~np.zeros_like(mask)) + np.array([4, 3])
    np.testing.assert_array_equal(mask.ravel(), points_in_poly(pixels, outline))


@given(seeds)
def test_radii_round_trip_through_outlines(rng):
    centres, radii = rng.uniform(0, 1e5, (2, 2)), rng.uniform(5, 40, (2, 32))
    restored = polygons.compute_ray_distances(
        centres, polygons.polar_to_outlines(centres, radii), rays=32
    )
    np.testing.assert_allclose(restored[:, 0], radii, rtol=1e-3)


def test_centroid_radius_and_resampling_of_circle():
    uneven = make_circle(10, (70, 30), 200)[np.r_[0:100, 100:200:4]]
    centres, radii = polygons.compute_centroids_and_radii(uneven[None])
    np.testing.assert_allclose([*centres[0], radii[0]], [70, 30, 10], atol=0.02)
    star = polygons.polar_to_outlines(centres, np.tile([[10.0, 7.0]], 8))
    assert (
        polygons.compute_concavity(uneven[None]) < 1e-4 and polygons.compute_concavity(star) > 0.1
    )
    gaps = np.hypot(*np.diff(polygons.resample_outline(uneven, 20), axis=0).T)
    assert np.ptp(gaps) < 0.02


@given(seeds)
def test_samples_are_bilinear(rng):
    pixels = rng.integers(0, 256, (9, 11, 3), np.uint8)
    centre, offsets = np.array([[4.2, 5.1]]), rng.uniform(-8, 8, (1, 2, 4, 5))
    actual = Pyramid(Patch.of(pixels)).sample(centre, offsets, 1, grey=False)[0]
    coordinates = offsets[0] + centre[0, :, None, None]
    for plane, samples in zip(pixels.transpose(2, 0, 1), actual, strict=True):
        expected = ndimage.map_coordinates(plane, coordinates, float, order=1, mode="nearest")
        np.testing.assert_allclose(samples, expected, atol=1e-2)


@pytest.mark.parametrize("radius", [5, 11, 20])
def test_disc_is_detected_at_its_scale(radius):
    disc = np.hypot(*(np.indices((160, 160)) - 77)) < radius
    pyramid = Pyramid(Patch.of(np.where(disc, 80, 220).astype(np.uint8)))
    assert any(
        0.7 < size / radius < 1.4 and np.hypot(*(blobs - 77).T).min(initial=99) < 1.5
        for size, blobs in detect_blobs(pyramid, radii_px=(3, 30), min_response=0.1)
    )


@given(seeds)
def test_bisector_proximity_matches_voronoi_edges(rng):
    centres = rng.uniform(0, 150, (6, 2))
    centres = centres[np.argsort(centres[:, 0])]
    expected = np.zeros((6, polar_grids.FIELD_RAY_COUNT))
    for i, j in itertools.permutations(range(6), 2):
        gap = centres[j] - centres[i]
        if np.hypot(*gap) < polar_grids.MAX_CELL_RADIUS_UM:
            inverse_distance = (
                2 * gap @ rays.get_ray_directions(polar_grids.FIELD_RAY_COUNT) / (gap @ gap)
            )
            expected[i] = np.maximum(expected[i], inverse_distance)
    np.testing.assert_allclose(
        field.compute_bisector_proximity(centres, mpp=1.0), expected, atol=1e-6
    )


def test_spatial_kmeans_orders_three_levels():
    truth = np.repeat([1, 0, 2], 20)[None].repeat(30, axis=0)
    noise = np.random.default_rng(0).normal(0, 12, truth.shape)
    assert np.mean(cluster_grey_levels(np.uint8(50 + 75 * truth + noise)) == truth) > 0.95
