import cv2
import numpy as np
import pytest


@pytest.fixture(scope="session")
def blobs():
    """Labels of many sizes, with holes, several pieces, lines and lone pixels."""
    rng = np.random.default_rng(0)
    field = cv2.GaussianBlur(rng.random((150, 170)), (0, 0), 2) + 0.02 * rng.random((150, 170))
    _, labels = cv2.connectedComponents((field > 0.525).astype(np.uint8))
    labels[labels % 9 == 8] -= 1
    labels[:3, :40] = 0
    labels[1, 2:12], labels[1, 20] = 1000, 1001
    return np.unique(labels, return_inverse=True)[1].astype(np.int32)


@pytest.fixture(scope="session", params=["uint8", "uint16", "float32"])
def image(request, blobs):
    """A smooth but noisy plane under `blobs`. The 16-bit one is dim, the float one signed."""
    rng = np.random.default_rng(1)
    field = cv2.GaussianBlur(rng.normal(size=blobs.shape), (0, 0), 1) + 0.05
    field = {"uint8": 128 + 100 * field, "uint16": 600 + 400 * field}.get(request.param, field)
    return np.clip(field, -9, 255 if request.param == "uint8" else 4095).astype(request.param)
