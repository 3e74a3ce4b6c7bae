from itertools import permutations

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

from cellflow import CellflowError
from cellflow.aggregate.proximity import compute_proximity


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    st.integers(1, 300),
    st.sampled_from([(1, 1), (40, 40), (3000, 1), (400, 400), (100_000, 100_000)]),
    st.sampled_from([0.5, 5, 50, 500]),
)
def test_distances_and_counts_match_brute_force(cell_count, size, radius_um):
    rng = np.random.default_rng(cell_count)
    # Integer coordinates give duplicate points, and distances exactly equal to the radius.
    points = rng.integers(size, size=(cell_count, 2))
    labels = rng.choice(np.array(["a", "b", "c", None]), cell_count, p=[0.7, 0.2, 0.02, 0.08])
    cells = pd.DataFrame(points, columns=["x", "y"], index=np.arange(cell_count) + 7)
    cells["class"] = pd.Categorical(labels, ["a", "b", "c"])
    result = compute_proximity(cells, mpp=0.5, radius_um=radius_um)
    distances = cdist(points, points) / 2
    np.fill_diagonal(distances, np.inf)
    assert result.cells.index.equals(cells.index)
    for name in "abc":
        nearest = distances[:, labels == name].min(axis=1, initial=np.inf)
        expected = np.where(np.isinf(nearest), np.nan, nearest).astype(np.float32)
        np.testing.assert_array_equal(result.cells[f"distance_to_{name}_um"], expected)
        counts = (distances[:, labels == name] <= radius_um).sum(axis=1)
        np.testing.assert_array_equal(result.cells[f"count_{name}_within_{radius_um}um"], counts)
        if name != "a" and "a" in labels:
            fraction = (counts[labels == "a"] > 0).mean()
            assert result.image[f"fraction_a_near_{name}"] == pytest.approx(fraction)


@pytest.mark.parametrize("seed", range(3))
def test_enrichment_matches_exhaustive_permutation_test(seed):
    """squidpy's z-score of directed edge counts, over every permutation instead of a sample."""
    points, labels = np.random.default_rng(seed).uniform(0, 110, (7, 2)), np.array(list("aaabbbc"))
    cells = pd.DataFrame({"x": points[:, 0], "y": points[:, 1], "class": labels})
    values = compute_proximity(cells, mpp=1.0).image
    adjacency = (cdist(points, points) <= 50) - np.eye(7)
    permuted = np.array(list(permutations(labels)))
    for a, b in "aa", "ab", "ac", "bb", "bc":
        counts = np.einsum("pi,ij,pj->p", permuted == a, adjacency, permuted == b)
        expected = (counts[0] - counts.mean()) / counts.std()
        assert values[f"enrichment_{a}_with_{b}"] == pytest.approx(expected)
    assert values["enrichment_c_with_c"] is None


@pytest.mark.parametrize(
    ("change", "mpp", "message"),
    [
        ({"class": None}, 1, "needs cell classes"),
        ({"image": ["first", "second"]}, 1, "2 images"),
        ({"x": [0, np.nan]}, 1, "no missing value"),
        ({}, None, "mpp must be a positive number, got None"),
        ({}, np.nan, "mpp must be a positive number"),
    ],
)
def test_unusable_table_is_rejected(change, mpp, message):
    cells = pd.DataFrame({"x": [0, 1], "y": 0, "class": "a"} | change)
    with pytest.raises(CellflowError, match=message):
        compute_proximity(cells, mpp=mpp)
