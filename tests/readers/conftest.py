import cv2
import numpy as np
import pytest

from cellflow.readers.opening import open_image


@pytest.fixture(scope="session")
def brightfield_image():
    """Purple nuclei on a pale background."""
    random = np.random.default_rng(0)
    image = np.full((200, 300, 3), (238, 232, 240), np.uint8)
    for x, y in random.integers(0, (300, 200), (60, 2)).tolist():
        cv2.circle(image, (x, y), 6, (110, 60, 150), -1)
    return cv2.GaussianBlur(image, (0, 0), 1.5) + random.integers(0, 4, image.shape, np.uint8)


@pytest.fixture(scope="session")
def fluorescence_image(brightfield_image):
    """The same nuclei in fluorescence: 12 bits stored in 16."""
    return (240 - brightfield_image[..., 1]).astype(np.uint16) * 16


@pytest.fixture(scope="session")
def read_image():
    def read_whole_image(path, scene="", level=0):
        with open_image(path, scene) as source:
            return source.read(0, 0, source.info.height, source.info.width, level)

    return read_whole_image
