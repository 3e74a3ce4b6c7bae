import cv2
import numpy as np
import pytest
from skimage.data import immunohistochemistry
from support.images import generate_centres

import cellflow
from cellflow.segment.watershed import Watershed
from cellflow.stages import Patch


@pytest.mark.parametrize("brown", [(190, 125, 80), (110, 70, 40)])
@pytest.mark.parametrize("dtype", [np.uint8, np.float32])
def test_brown_and_blue_nuclei_are_both_found(brown, dtype):
    image = np.full((200, 200, 3), (225, 222, 235), np.uint8)
    centres = generate_centres(200, 200)
    for index, (y, x) in enumerate(centres.tolist()):
        cv2.circle(image, (x, y), 7, (120, 125, 180) if index % 3 else brown, -1)
    labels = cellflow.find_cells(image.astype(dtype), mpp=0.5).nuclei
    assert sorted(labels[tuple(centres.T)]) == list(range(1, len(centres) + 1))


def test_brown_cytoplasm_is_not_taken_for_nuclei():
    assert not Watershed().survey([Patch.of(immunohistochemistry())])["brown"]
