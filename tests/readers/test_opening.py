import subprocess
import sys

import numpy as np
import pytest
import zarr
from numpy.testing import assert_array_equal
from PIL import Image

from cellflow.hooks import Offer
from cellflow.plugins import registry
from cellflow.readers import opening, selection
from cellflow.readers.sources import ArraySource
from cellflow.stages import ImageError


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.docx", b"", r"no reader opens '\.docx'.*\.svs"),
        ("a.svs", b"", "empty"),
        ("a.png", b"<html>", "is no TIFF, PNG, JPEG or BMP"),
    ],
)
def test_non_image_files_are_refused(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ImageError, match=message):
        opening.list_scenes(tmp_path / name)


@pytest.mark.parametrize("name", ["a.png", "a.svs", "a.zarr"])
def test_file_system_errors_pass_through(tmp_path, name):
    with pytest.raises(FileNotFoundError):
        opening.list_scenes(tmp_path / name)


def test_plugin_adds_a_suffix(tmp_path, brightfield_image, read_image, monkeypatch):
    offer = Offer("reader", "x", "cellflow.readers.sniffing:RasterReader", suffixes=(".scan",))
    installed = [*registry.list_entries("reader"), registry.Entry(offer, "plugin", "1")]
    monkeypatch.setattr(registry, "list_entries", lambda kind: installed)
    for cached in "_get_entries_by_suffix", "get_suffixes":
        monkeypatch.setattr(selection, cached, getattr(selection, cached).__wrapped__)
    Image.fromarray(brightfield_image).save(tmp_path / "a.SCAN", "PNG")
    assert_array_equal(read_image(tmp_path / "a.SCAN"), brightfield_image)


@pytest.mark.slow
def test_png_needs_no_heavy_import(tmp_path, brightfield_image):
    Image.fromarray(brightfield_image).save(tmp_path / "a.png")
    code = (
        "import sys, pathlib; from cellflow.readers import discovery, opening\n"
        "with opening.open_image(pathlib.Path(sys.argv[1])) as source: source.read(0, 0, 9, 9)\n"
        "assert not {'tifffile', 'zarr', 'pandas', 'fsspec'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code, tmp_path / "a.png"], check=True)


@pytest.mark.parametrize("wrap", [np.asarray, zarr.array])
def test_array_source(fluorescence_image, wrap):
    source = ArraySource(wrap(fluorescence_image), mpp=0.5)
    assert (source.info.tiled, source.info.mpp, len(source.info.channels)) == (True, 0.5, 1)
    assert_array_equal(source.read(150, 20, 99, 30), fluorescence_image[150:, 20:50, None])
