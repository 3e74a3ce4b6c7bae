"""CZI and ND2."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support.formats import downsample_image, split_into_tiles, write_czi, write_nd2

from cellflow.errors import CellflowError
from cellflow.readers import czi_file
from cellflow.readers.opening import list_scenes, open_image
from cellflow.stages import RGB, ImageError


@pytest.mark.parametrize("compression", [None, "zstd1"])
def test_czi_mosaic_with_offset_and_gap(tmp_path, brightfield_image, compression):
    corners = (0, 0), (0, 140), (100, 0)
    pieces = [
        (brightfield_image[y : y + 100, x : x + 160], y - 70_000, x + 90_000, {})
        for y, x in corners
    ]
    expected = brightfield_image.copy()
    expected[100:, 160:] = 255
    with open_image(write_czi(tmp_path / "a.CZI", pieces, compression=compression)) as source:
        info = source.info
        assert (info.height, info.width, info.channels, info.tiled) == (200, 300, RGB, True)
        assert info.mpp == pytest.approx(0.5)
        assert_array_equal(source.read(30, 41, 999, 999), expected[30:, 41:])


def test_czi_scenes_times_channels_and_planes(tmp_path, fluorescence_image, read_image):
    stack = (
        np.random.default_rng(0).integers(0, 40, (2, 2, 2, 3, 1, 1), np.uint16) + fluorescence_image
    )
    pieces = [
        (stack[at], 0, 50 * at[0], dict(zip("STCZ", at, strict=True)))
        for at in np.ndindex(stack.shape[:4])
    ]
    path = write_czi(tmp_path / "a.czi", pieces, {0: "EGFP", 1: "DAPI"}, mpp=0)
    actual = list_scenes(path)
    assert [info.scene for info in actual] == ["s0_t0", "s0_t1", "s1_t0", "s1_t1"]
    assert (actual[2].channels, actual[2].mpp) == (("EGFP", "DAPI"), None)
    assert "3 z planes" in actual[2].note
    assert_array_equal(read_image(path, "s1_t0"), stack[1, 0].max(axis=1).transpose(1, 2, 0))


def test_czi_colour_beside_fluorescence(
    tmp_path, brightfield_image, fluorescence_image, read_image
):
    pieces = [(brightfield_image, 0, 0, {"C": 0}), (fluorescence_image, 0, 0, {"C": 1})]
    path = write_czi(tmp_path / "a.czi", pieces, {0: "TL", 1: "DAPI"})
    assert list_scenes(path)[0].channels == ("TL red", "TL green", "TL blue", "DAPI")
    assert_array_equal(read_image(path), np.dstack([brightfield_image, fluorescence_image]))


@pytest.mark.parametrize("compression", [None, "zstd0", "zstd1", "jpegxr"])
@pytest.mark.parametrize("kind", ["u1", "u2", "f4", "3u1", "3u2"])
def test_czi_pixel_types(tmp_path, read_image, compression, kind):
    image = np.zeros((30, 41), kind)
    image[:] = np.random.default_rng(0).integers(0, 256 if kind[-1] == "1" else 2048, image.shape)
    path = write_czi(tmp_path / "a.czi", [(image, 0, 0, {})], compression=compression)
    assert_array_equal(read_image(path), np.atleast_3d(image), strict=True)


@pytest.mark.parametrize(
    ("indices", "row"), [((2, 0, 1), [1, 1, 3, 3]), ((None, None, None), [1, 2, 3, 3])]
)
def test_czi_overlap_order(tmp_path, read_image, indices, row):
    pieces = [(np.full((1, 2), x + 1, np.uint8), 0, x, {"M": m}) for x, m in enumerate(indices)]
    assert read_image(write_czi(tmp_path / "a.czi", pieces)).ravel().tolist() == row


def test_czi_wells_and_views(tmp_path, fluorescence_image):
    pieces = [(fluorescence_image, 0, 0, {"S": s, "V": v}) for s in (1, 0) for v in (0, 1)]
    actual = list_scenes(write_czi(tmp_path / "a.czi", pieces, wells=["A1", "B7"]))
    assert [info.scene for info in actual] == ["s0_v0", "s0_v1", "s1_v0", "s1_v1"]
    assert [info.note for info in actual] == ["well A1", "well A1", "well B7", "well B7"]


@pytest.mark.parametrize("factor", [2, 3])
def test_czi_pyramid(tmp_path, brightfield_image, factor):
    image = brightfield_image[:198]
    small = downsample_image(image, factor)
    path = write_czi(
        tmp_path / "a.czi", [(image, -7, 5, {}), (small, -7, 5, {"covers": (198, 300)})]
    )
    with open_image(path) as source:
        assert source.info.downsamples == (1, factor)
        assert_array_equal(source.read(0, 0, 198, 300), image)
        assert_array_equal(source.read(10, 20, 47, 999, 1), small[10:57, 20:])


def test_czi_level_falls_back_to_finer_tiles(tmp_path, brightfield_image, read_image):
    pieces = [
        (tile, *at, {})
        for at, tile in split_into_tiles(brightfield_image, 100).items()
        if at != (100, 0)
    ]
    small = downsample_image(brightfield_image[:, :200], 2)
    path = write_czi(tmp_path / "a.czi", [*pieces, (small, 0, 0, {"covers": (200, 200)})])
    expected = np.hstack([small, brightfield_image[::2, 200::2]])
    expected[50:, :50] = 255
    assert_array_equal(read_image(path, level=1), expected)


@pytest.mark.parametrize("compression", [None, "zstd1", "jpegxr"])
def test_czi_pyramid_tile_may_lack_last_row(tmp_path, fluorescence_image, read_image, compression):
    image, small = fluorescence_image[:199], fluorescence_image[:198:2, ::2]
    pieces = [(image, 0, 0, {}), (small, 0, 0, {"covers": (199, 300), "declares": (100, 150)})]
    path = write_czi(tmp_path / "a.czi", pieces, compression=compression)
    assert_array_equal(read_image(path, level=1)[..., 0], small)


def test_czi_tile_is_upsampled_to_covered_size(tmp_path, fluorescence_image, read_image):
    path = write_czi(tmp_path / "a.czi", [(fluorescence_image, 0, 0, {"covers": (400, 600)})])
    assert_array_equal(read_image(path)[..., 0], fluorescence_image.repeat(2, 0).repeat(2, 1))


@pytest.mark.parametrize("compression", [None, "zstd1"])
def test_czi_window_memory_is_bounded(tmp_path, monkeypatch, compression):
    image = np.random.default_rng(0).integers(0, 99, (2048, 2048, 1), np.uint8)
    pieces = [
        (tile, *at, {})
        for at, tile in split_into_tiles(image, 256 if compression else 2048).items()
    ]
    monkeypatch.setattr(czi_file, "_CACHE_BYTES", image.nbytes // 16)
    with open_image(write_czi(tmp_path / "a.czi", pieces, compression=compression)) as source:
        source.read(0, 0, 1, 1)
        tracemalloc.start()
        try:
            for y, x in 200 * np.argwhere(np.ones((10, 10))):
                assert (source.read(y, x, 200, 200) == image[y : y + 200, x : x + 200]).all()
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
    assert peak < image.nbytes / 4


@pytest.mark.parametrize("compression", [None, "zstd1"])
def test_truncated_czi_tile_is_refused(tmp_path, fluorescence_image, read_image, compression):
    pieces = [(fluorescence_image, 0, 0, {"declares": (201, 300)})]
    with pytest.raises(ImageError, match="200 of its 201 rows"):
        read_image(write_czi(tmp_path / "a.czi", pieces, compression=compression))


@pytest.mark.parametrize(
    ("offset", "value", "cause"),
    [(2, 12, "type GRAY32"), (14, 1, "multi-file"), (18, 100, "stored as CAMERARAW")],
)
def test_unsupported_czi_is_refused(tmp_path, fluorescence_image, offset, value, cause):
    path = write_czi(tmp_path / "a.czi", [(fluorescence_image, 0, 0, {})])
    content = bytearray(path.read_bytes())
    content[content.rindex(b"DV") + offset] = value
    path.write_bytes(content)
    with pytest.raises(ImageError, match=cause):
        list_scenes(path)


@pytest.mark.parametrize("compressed", [False, True])
def test_nd2_positions_times_channels_and_planes(tmp_path, fluorescence_image, compressed):
    stack = np.random.default_rng(0).integers(0, 40, (2, 2, 3, 1, 1, 2), np.uint16)
    stack = stack + fluorescence_image[..., None]
    loops, frames = [("T", 2), ("P", 2), ("Z", 3)], stack.reshape(12, 200, 300, 2)
    path = write_nd2(tmp_path / "a.nd2", frames, loops, ("GFP", "DAPI"), compressed=compressed)
    assert [info.scene for info in list_scenes(path)] == ["s0_t0", "s0_t1", "s1_t0", "s1_t1"]
    with open_image(path, "s1_t0") as source:
        assert (source.info.channels, source.info.mpp) == (("GFP", "DAPI"), 0.5)
        assert_array_equal(source.read(20, 30, 50, 999), stack[0, 1].max(axis=0)[20:70, 30:])


def test_nd2_bgr_order_and_missing_calibration(tmp_path, brightfield_image, read_image):
    path = write_nd2(
        tmp_path / "a.nd2", brightfield_image[None, ..., ::-1], names=("Camera",), mpp=None
    )
    assert (list_scenes(path)[0].channels, list_scenes(path)[0].mpp) == (RGB, None)
    assert_array_equal(read_image(path), brightfield_image)


def test_aborted_nd2_has_no_blank_frames(tmp_path, fluorescence_image):
    actual = list_scenes(
        write_nd2(tmp_path / "a.nd2", np.stack([fluorescence_image[..., None]] * 2), [("T", 5)])
    )
    assert [info.scene for info in actual] == ["t0", "t1"]
    assert "2 of 5 frames" in actual[0].note


@pytest.mark.parametrize("fraction", [0, 0.3, 0.99])
@pytest.mark.parametrize("suffix", ["czi", "nd2"])
def test_truncated_file_is_refused(tmp_path, fluorescence_image, read_image, suffix, fraction):
    path = tmp_path / f"a.{suffix}"
    write_czi(path, [(fluorescence_image, 0, 0, {})]) if suffix == "czi" else write_nd2(
        path, fluorescence_image[None, ..., None]
    )
    path.write_bytes(path.read_bytes()[: int(fraction * path.stat().st_size)])
    with pytest.raises(ImageError, match="copy or export"):
        read_image(path)


@pytest.mark.parametrize("compression", [None, "zstd1"])
@pytest.mark.parametrize(
    ("segment", "offset"), [(b"ZISRAWSUBBLOCK", 44), *((b"ZISRAWDIR", at) for at in (28, 32, 188))]
)
def test_corrupt_czi_length_is_refused(
    tmp_path, brightfield_image, read_image, compression, segment, offset
):
    path = write_czi(tmp_path / "a.czi", [(brightfield_image, 0, 0, {})], compression=compression)
    content = bytearray(path.read_bytes())
    at = content.index(segment) + offset
    content[at : at + 4] = b"\xff\xff\xff\x7f"
    path.write_bytes(content)
    with pytest.raises(ImageError, match="corrupt"):
        read_image(path)


def test_corrupt_nd2_length_is_refused(tmp_path, fluorescence_image):
    path = write_nd2(tmp_path / "a.nd2", fluorescence_image[None, ..., None])
    content = bytearray(path.read_bytes())
    content[content.index(b"ImageAttributesLV!") - 1] = 1
    path.write_bytes(content)
    with pytest.raises(CellflowError, match="a length in the file may be corrupt"):
        list_scenes(path)
