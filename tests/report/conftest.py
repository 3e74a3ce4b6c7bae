import pytest
from support.browser import find_chromium, launch_chromium
from support.images import draw_nuclei, write_image
from support.reports import draw_two_class_field, train_two_class_model

import cellflow


@pytest.fixture(scope="session")
def page():
    if not find_chromium():
        pytest.skip("needs Chromium on PATH")
    with launch_chromium() as opened:
        yield opened


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return train_two_class_model(tmp_path_factory.mktemp("training"))


@pytest.fixture(scope="session")
def cohort(tmp_path_factory, model):
    """A folder of `in` and `out`, with a tiled slide, a field, two crops and a broken file."""
    home = tmp_path_factory.mktemp("cohort")
    write_image(
        home / "in/slide.tif", draw_two_class_field(2200, 2000, 9)[0], mpp=0.5, levels=(1, 4)
    )
    write_image(home / "in/field.png", draw_two_class_field(600, 700, 2)[0])
    write_image(home / "in/crop.png", draw_two_class_field(200, 200, 4)[0])
    write_image(home / "in/glass.png", draw_nuclei(100, 100, centres=[]))
    (home / "in/broken.tif").write_bytes(b"II*\0nothing")
    cellflow.run(home / "in", home / "out", model=model, mpp=0.5)
    return home
