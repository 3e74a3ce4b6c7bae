import numpy as np
import pytest
from skimage.measure import label

from cellflow.segment.net.components import relabel_dominant_components


@pytest.mark.parametrize("seed", range(40))
def test_only_the_dominant_component_of_each_label_remains(seed):
    rng = np.random.default_rng(seed)
    labels = rng.choice(3, rng.integers(1, 14, 2), p=[0.1, 0.65, 0.25]).astype(np.int32)
    new_labels, areas = np.array([0, 7, 4], np.int32), np.bincount(labels.ravel(), minlength=3)
    components = label(labels, connectivity=1)
    is_dominant = 2 * np.bincount(components.ravel())[components] > areas[labels]
    expected = new_labels[labels] * is_dominant
    relabel_dominant_components(labels, new_labels, areas)
    np.testing.assert_array_equal(labels, expected)
