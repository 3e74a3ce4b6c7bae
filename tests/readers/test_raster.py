import struct
import zlib

import cv2
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image, ImageOps

from cellflow.readers.opening import list_scenes
from cellflow.stages import ImageError

MODES = {"png": "1 L LA P RGB RGBA", "jpg": "L RGB CMYK", "bmp": "1 L P RGB RGBA"}


@pytest.mark.parametrize(("suffix", "mode"), [(e, m) for e in MODES for m in MODES[e].split()])
def test_pillow_modes(tmp_path, brightfield_image, read_image, suffix, mode):
    path = tmp_path / f"a.{suffix.upper()}"
    Image.fromarray(brightfield_image).convert(mode).save(path, dpi=(96, 96))
    with Image.open(path) as image:
        displayed = np.atleast_3d(image.convert("L" if mode in ("1", "L", "LA") else "RGB"))
    (info,) = list_scenes(path)
    assert (info.height, info.width, len(info.channels), info.mpp) == (*displayed.shape, None)
    assert np.abs(read_image(path) - displayed.astype(int)).max() <= (suffix == "jpg")


@pytest.mark.parametrize("weights", [[1], [1, 1, 1], [0, 0, 1]], ids=["grey", "as rgb", "blue"])
def test_twelve_bits_in_sixteen(tmp_path, fluorescence_image, read_image, weights):
    image = fluorescence_image[..., None] * np.array(weights, np.uint16)
    cv2.imwrite(tmp_path / "a.png", image[..., ::-1])
    assert list_scenes(tmp_path / "a.png")[0].dtype == "uint16"
    assert_array_equal(read_image(tmp_path / "a.png"), image)


@pytest.mark.parametrize("background", [255, 0])
def test_transparency_is_background(tmp_path, brightfield_image, read_image, background):
    image = brightfield_image if background else 245 - brightfield_image
    alpha = np.full((200, 300), 255, np.uint8)
    alpha[:120], alpha[120] = 0, 102
    Image.fromarray(np.dstack([image, alpha])).save(tmp_path / "a.png")
    pixels = read_image(tmp_path / "a.png")
    assert (pixels[:120] == background).all()
    assert np.abs(pixels[120] - (0.4 * image[120] + 0.6 * background)).max() <= 0.5
    assert_array_equal(pixels[121:], image[121:])


@pytest.mark.parametrize("suffix", ["jpg", "png"])
@pytest.mark.parametrize("orientation", [3, 6, 7])
def test_exif_rotation(tmp_path, brightfield_image, read_image, suffix, orientation):
    path, exif = tmp_path / f"a.{suffix}", Image.Exif()
    exif[274] = orientation
    Image.fromarray(brightfield_image).save(path, exif=exif)
    with Image.open(path) as image:
        assert np.abs(read_image(path) - np.asarray(ImageOps.exif_transpose(image), int)).max() <= 1


@pytest.mark.parametrize("suffix", MODES)
def test_truncated_file_is_refused(tmp_path, brightfield_image, read_image, suffix):
    path = tmp_path / f"a.{suffix}"
    Image.fromarray(brightfield_image).save(path)
    path.write_bytes(path.read_bytes()[:-1000])
    with pytest.raises(ImageError, match="truncated"):
        read_image(path)


@pytest.mark.parametrize("suffix", ["jpg", "png"])
def test_corrupt_data_is_refused(tmp_path, brightfield_image, read_image, suffix):
    path = tmp_path / f"a.{suffix}"
    Image.fromarray(brightfield_image).save(path)
    content = path.read_bytes()
    path.write_bytes(content[:1500] + bytes(1000) + content[2500:])
    with pytest.raises(ImageError, match="corrupt"):
        read_image(path)


def test_jpeg_header_padding_is_ignored(tmp_path, brightfield_image, read_image):
    path = tmp_path / "a.jpg"
    Image.fromarray(brightfield_image).save(path)
    clean = read_image(path)
    path.write_bytes(path.read_bytes().replace(b"\xff\xdb", b"\0\0\xff\xdb", 1))
    assert np.abs(read_image(path) - clean.astype(int)).max() <= 1


@pytest.mark.parametrize(("kind", "name"), [("PNG", "a.jpg"), ("TIFF", "a.png"), ("BMP", "a.tif")])
def test_content_overrides_suffix(tmp_path, brightfield_image, read_image, kind, name):
    Image.fromarray(brightfield_image).save(tmp_path / name, kind)
    assert_array_equal(read_image(tmp_path / name), brightfield_image)


def test_implausible_declared_size_is_refused(tmp_path, brightfield_image):
    path = tmp_path / "a.png"
    Image.fromarray(brightfield_image[:4, :4]).save(path)
    content = path.read_bytes()
    header = b"IHDR" + struct.pack(">II", 30_000, 30_000) + content[24:29]
    path.write_bytes(content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:])
    with pytest.raises(ImageError, match="declares 900,000,000 pixels"):
        list_scenes(path)


@pytest.mark.parametrize("suffix", MODES)
def test_pillow_size_limit_does_not_apply(
    tmp_path, brightfield_image, read_image, monkeypatch, suffix
):
    Image.fromarray(brightfield_image).save(tmp_path / f"a.{suffix}")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 100)
    assert read_image(tmp_path / f"a.{suffix}").shape == brightfield_image.shape
    assert Image.MAX_IMAGE_PIXELS == 100
