import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from sklearn.model_selection import StratifiedKFold

from cellflow.training.cross_validation import assign_folds
from cellflow.training.datasets.labels import Label
from cellflow.training.datasets.matching import (
    UNMATCHED,
    Detections,
    assign_labels,
    find_main_cell,
    match_points,
)
from cellflow.training.screening import find_best_threshold, threshold_out_of_fold

seeds = st.integers(0, 10_000)


@given(seeds, st.integers(2, 6))
def test_folds_keep_groups_whole_and_spread_a_rare_class(seed, folds):
    rng = np.random.default_rng(seed)
    groups = rng.integers(0, 40, 600)
    codes = np.where(groups < folds, 2, rng.integers(0, 2, 600))
    assigned = assign_folds(codes, groups, folds=folds, seed=seed)
    assert len(set(zip(groups, assigned, strict=True))) == len(set(groups))
    assert set(assigned[codes == 2]) == set(range(folds))
    assert np.bincount(assigned).max() < 1.35 * 600 / folds


def test_rows_without_groups_get_scikit_learns_folds():
    codes = np.repeat([0, 1, 2], [30, 12, 5])
    assigned = assign_folds(codes, np.arange(47), folds=5, seed=3)
    splits = StratifiedKFold(5, shuffle=True, random_state=3).split(codes, codes)
    assert all((assigned[test] == fold).all() for fold, (_, test) in enumerate(splits))


@given(seeds)
def test_points_match_one_to_one_and_leave_no_close_pair(seed):
    points, centres = np.random.default_rng(seed).uniform(0, 60, (2, 30, 2))
    matches = match_points(points, centres, radius_px=8)
    found = matches != UNMATCHED
    distances = np.linalg.norm(centres[:, None] - points, axis=2)
    assert len(set(matches[found])) == found.sum()
    assert (distances[found, matches[found]] <= 8).all()
    assert (np.delete(distances[~found], matches[found], axis=1) > 8).all()


def make_detections(centres, widths, mpp=None):
    return Detections(np.array(centres, float), np.array(widths), np.array(widths), (100, 100), mpp)


def test_match_radius_scales_with_pixel_size_or_nucleus_width():
    def is_matched(found):
        return assign_labels([Label("a", point=(50, 60))], found, match_um=3)[0][0] == 0

    assert is_matched(make_detections([(50, 50)], [8], 0.25)) and not is_matched(
        make_detections([(50, 50)], [30], 0.5)
    )
    assert is_matched(make_detections([(50, 50)], [30])) and not is_matched(
        make_detections([(50, 50)], [8])
    )


def test_main_cell_weighs_area_against_distance_from_centre():
    assert find_main_cell(make_detections([(50, 50), (58, 42), (92, 50)], [6, 25, 40])) == 1


def test_slide_threshold_is_fitted_out_of_fold():
    truth = np.array([False] * 4 + [True] * 4)
    scores = np.array([0, 0.01, 0.02, 0.1, 0.11, 0.8, 0.9, 1])
    assert 0.1 < find_best_threshold(truth, scores) < 0.11
    assert np.flatnonzero(threshold_out_of_fold(truth, scores) != truth).tolist() == [3, 4]
