import itertools

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import ndimage

from cellflow.arrays.runs import encode_runs, find_true_indices
from cellflow.stages import Masks


@pytest.mark.parametrize("density", [0, 0.02, 0.5, 1])
@pytest.mark.parametrize("shape", [(0,), (1,), (63,), (64,), (65,), (37, 101)])
def test_true_indices_match_numpy(shape, density):
    flags = np.random.default_rng(0).random(shape) < density
    assert_array_equal(find_true_indices(flags), np.flatnonzero(flags))


@pytest.mark.parametrize("shape", [(0, 5), (5, 0), (1, 1), (9, 1), (1, 70), (23, 67)])
def test_runs_end_at_each_change_of_label_and_at_the_end_of_a_row(shape):
    labels = np.random.default_rng(0).choice(3, shape, p=[0.2, 0.7, 0.1]).astype(np.int32)
    expected = []
    for y, row in enumerate(labels):
        for label, group in itertools.groupby(range(len(row)), row.__getitem__):
            columns = list(group)
            expected += [[y, columns[0], columns[-1] + 1, label]] * bool(label)
    assert encode_runs(labels).tolist() == expected


@pytest.mark.parametrize("count", [None, 30, 90])
def test_masks_from_labels_match_scipy(count):
    labels = np.random.default_rng(0).integers(-3, 60, (9, 5)).repeat(2, axis=0).repeat(3, axis=1)
    masks = Masks.from_labels(labels, count)
    windows = ndimage.find_objects(labels, count or 0)
    for label, (expected, (window, mask)) in enumerate(zip(windows, masks, strict=True), 1):
        assert window == (expected or (slice(0, 0), slice(0, 0)))
        assert_array_equal(mask, labels[window] == label)
