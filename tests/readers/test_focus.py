import cv2
import numpy as np
import pytest
import tifffile
from numpy.testing import assert_array_equal

from cellflow.readers.opening import open_image


@pytest.fixture
def focal_stack(tmp_path, brightfield_image):
    """Each third of the image is in focus in one of three planes."""
    stack = np.stack([cv2.GaussianBlur(brightfield_image, (0, 0), 5)] * 3)
    for z in range(3):
        stack[z, :, 100 * z : 100 * z + 100] = brightfield_image[:, 100 * z : 100 * z + 100]
    path = tmp_path / "a.ome.tif"
    tifffile.imwrite(path, stack, photometric="rgb", tile=(64, 64), metadata={"axes": "ZYXS"})
    return path, stack


def test_fused_image_is_sharper_than_any_plane(focal_stack, brightfield_image, read_image):
    path, stack = focal_stack
    fused_error, *other_errors = (
        np.abs(image - brightfield_image.astype(int)).mean()
        for image in (read_image(path), stack.min(axis=0), *stack)
    )
    assert fused_error < 0.2 * min(other_errors)


def test_fusion_does_not_depend_on_the_window(focal_stack, read_image):
    whole = read_image(focal_stack[0])
    with open_image(focal_stack[0]) as source:
        for top, left in (0, 0), (37, 81), (150, 260):
            assert_array_equal(source.read(top, left, 53, 47), whole[top:, left:][:53, :47])
        assert_array_equal(np.vstack(list(source.bands(30))), whole)
