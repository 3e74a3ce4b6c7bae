import sys

import pytest
from support.formats import write_czi, write_dicom_slide, write_mrxs, write_nd2
from support.images import draw_nuclei, generate_centres, write_image

import cellflow

pytestmark = pytest.mark.slow

RUN_OPTIONS = {"segmenter": "watershed", "features": "shape"}


def test_missing_extra_is_named_and_retried_after_install(tmp_path, monkeypatch):
    directory, image = tmp_path / "in", draw_nuclei(192, 256)
    write_image(directory / "a.png", image)
    write_czi(directory / "b.czi", [(image, 0, 0, {})])
    write_dicom_slide(directory / "c", image, name="{}_0")
    write_mrxs(directory / "d.mrxs", image)
    write_nd2(directory / "e.nd2", image[None, ..., ::-1])
    with monkeypatch.context() as patch:
        for module in "czifile", "pydicom", "openslide", "nd2":
            patch.setitem(sys.modules, module, None)
        before = cellflow.run(directory, tmp_path / "out", mpp=0.5, **RUN_OPTIONS).images
    commands = [error.partition("pip install ")[2] for error in before["error"][1:]]
    assert commands == [
        "czifile",
        "pydicom",
        "openslide-python openslide-bin",
        "nd2",
    ]
    after = cellflow.run(directory, tmp_path / "out", mpp=0.5, **RUN_OPTIONS).images
    assert list(after["image"]) == list(before["image"])
    assert set(after["cells"]) == {len(generate_centres(192, 256))}
