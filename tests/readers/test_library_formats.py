"""The readers on optional libraries. Only LIF, MCD and BIF files can be generated here."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest
import tifffile
from numpy.testing import assert_array_equal
from support.formats import write_lif, write_mcd

import cellflow
from cellflow.readers.discovery import list_input
from cellflow.readers.library_formats import SlideIoReader
from cellflow.readers.opening import list_scenes, open_image
from cellflow.stages import RGB, ImageError


def test_lif(tmp_path, fluorescence_image, read_image):
    stack = (
        np.random.default_rng(0).integers(0, 40, (2, 3, 2, 1, 1), np.uint16) + fluorescence_image
    )
    path = write_lif(tmp_path / "a.lif", stack)
    first, second = list_scenes(path)
    assert (first.scene, second.scene, first.channels) == ("t0", "t1", ("DAPI", "FITC"))
    assert (first.mpp, first.bit_depth) == (pytest.approx(0.5), 12)
    assert_array_equal(read_image(path, "t1"), stack[1].max(axis=0).transpose(1, 2, 0))
    path.write_bytes(path.read_bytes()[:-1000])
    with pytest.raises(ImageError, match=r"corrupt|truncated"):
        read_image(path, "t1")


def test_mcd(tmp_path, fluorescence_image, read_image):
    image = np.dstack([fluorescence_image, fluorescence_image // 2])[:20, :30].astype(np.float32)
    path = write_mcd(tmp_path / "a.mcd", image)
    [info] = list_scenes(path)
    assert (info.channels, info.mpp) == (("CD3_Er170", "DNA1_Ir191"), 1)
    assert_array_equal(read_image(path), image)


def test_bif_with_left_joints(tmp_path, brightfield_image, read_image):
    image, options = brightfield_image[:64, :128], {"tile": (64, 64), "metadata": None}
    scan = b'<Metadata><iScan Magnification="20" ScanRes="0.5"/></Metadata>'
    layout = (
        b'<EncodeInfo Ver="2"><SlideStitchInfo><ImageInfo AOIScanned="1" AOIIndex="0" NumRows="1" '
        b'NumCols="2" Width="64" Height="64" Pos-X="0" Pos-Y="0"><TileJointInfo FlagJoined="1" '
        b'Confidence="100" Direction="LEFT" Tile1="1" Tile2="2" OverlapX="0" OverlapY="0"/>'
        b'</ImageInfo></SlideStitchInfo><AoiOrigin><AOI0 OriginX="0" OriginY="0"/></AoiOrigin>'
        b"</EncodeInfo>"
    )
    with tifffile.TiffWriter(tmp_path / "a.bif", bigtiff=True) as file:
        for description, xmp in {"Label_Image": scan, "level=0 mag=20 quality=90": layout}.items():
            tags = [(700, 1, len(xmp), xmp)]
            file.write(
                image, description=description, extratags=tags, compression="jpeg", **options
            )
    assert list_scenes(tmp_path / "a.bif")[0].mpp == 0.5
    assert np.abs(read_image(tmp_path / "a.bif") - image.astype(int)).mean() < 3


@pytest.mark.parametrize("name", ["CMU-1-Small-Region.svs", "nuc_small.czi"])
def test_slideio_adapter_matches_the_builtin_readers(data, name):
    path = data / "formats" / name
    actual = SlideIoReader().open(path)
    with open_image(path) as expected:
        assert actual.info.mpp == pytest.approx(expected.info.mpp)
        assert (actual.info.height, actual.info.width) == (
            expected.info.height,
            expected.info.width,
        )
        assert (
            np.abs(actual.read(100, 70, 50, 90) - expected.read(100, 70, 50, 90).astype(int)).max()
            <= 2
        )


def test_isyntax_adapter_with_a_stub_library(tmp_path, brightfield_image, monkeypatch):
    rgba = np.dstack([brightfield_image, np.full((200, 300), 255, np.uint8)])

    def read_region(x, y, width, height, level):
        return rgba[:: 2**level, :: 2**level][y : y + height, x : x + width]

    sizes = [(300, 200), (150, 100)]
    slide = SimpleNamespace(read_region=read_region, level_dimensions=sizes, mpp_x=0.25, mpp_y=0.25)
    library = SimpleNamespace(ISyntax=SimpleNamespace(open=lambda path: slide))
    monkeypatch.setitem(sys.modules, "isyntax", library)
    (tmp_path / "a.isyntax").write_text('<DataObject ObjectType="DPUfsImport">')
    with open_image(tmp_path / "a.isyntax") as source:
        assert (source.info.channels, source.info.downsamples) == (RGB, (1, 2))
        assert_array_equal(source.read(5, 9, 20, 30, 1), brightfield_image[10:50:2, 18:78:2])


@pytest.mark.slow
def test_corrupt_files_fail_as_rows(tmp_path):
    (tmp_path / "in/_a_").mkdir(parents=True)
    (tmp_path / "in/_a_/frame_t.tif").touch()
    for suffix in "vsi", "zvi", "isyntax", "lif", "mcd", "afi", "ndpis":
        (tmp_path / f"in/a.{suffix}").write_bytes(b"not an image" * 99)
    assert len(list_input(tmp_path / "in").files) == 7
    images = cellflow.run(
        tmp_path / "in", tmp_path / "out", segmenter="watershed", features=()
    ).images
    assert list(images.status) == ["failed"] * 7
    assert images.error.str.contains("copy or export the file again").all(), list(images.error)
