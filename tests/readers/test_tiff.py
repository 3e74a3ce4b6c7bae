import io
import struct

import numpy as np
import pytest
import tifffile
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal
from PIL import Image, ImageOps

from cellflow.readers import signatures
from cellflow.readers.focus import fuse_planes
from cellflow.readers.opening import list_scenes, open_image
from cellflow.readers.tiff_planes import TiffPlane
from cellflow.stages import RGB, ImageError

TILES = {"tile": (64, 64)}
LAYOUTS = {
    "raw": {},
    "strips": {"rowsperstrip": 7, "compression": "lzw", "predictor": True},
    "one strip": {"rowsperstrip": 200, "compression": "zlib"},
    "tiles": {"tile": (48, 64), "compression": "zstd", "bigtiff": True},
    "planar": {**TILES, "planarconfig": "separate"},
    "planar raw": {"planarconfig": "separate", "byteorder": ">"},
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "image.tif"


@pytest.mark.parametrize("layout", LAYOUTS)
def test_windows_and_bands(path, brightfield_image, layout):
    image, options = brightfield_image.astype(np.uint16) * 200, LAYOUTS[layout]
    stored = image.transpose(2, 0, 1) if "planarconfig" in options else image
    tifffile.imwrite(path, stored, photometric="rgb", **options)

    @given(*[st.integers(0, 320)] * 3, st.integers(1, 320))
    def check_example(top, left, width, height):
        window = image[top : top + height, left : left + width]
        assert_array_equal(source.read(top, left, height, width), window)
        bands = list(source.bands(height))
        assert {len(band) for band in bands[:-1]} <= {height}
        assert_array_equal(np.vstack(bands), image)

    with open_image(path) as source:
        assert (source.info.tiled, source.info.channels) == ("tile" in options, RGB)
        check_example()


def test_bands_decode_each_strip_once(path, brightfield_image, monkeypatch):
    tifffile.imwrite(path, brightfield_image, rowsperstrip=50, compression="zlib")
    decoded, piece = [], TiffPlane._decode_block
    monkeypatch.setattr(TiffPlane, "_decode_block", lambda *a: decoded.append(a[2]) or piece(*a))
    with open_image(path) as source:
        progress = [len(decoded) for _ in source.bands(30)]
    assert (progress, decoded) == ([1, 2, 2, 3, 3, 4, 4], [0, 1, 2, 3])


@pytest.mark.parametrize(
    "options",
    [
        {"compression": "jpeg"},
        {"compression": "jpeg", "compressionargs": {"outcolorspace": "rgb"}},
        {"compression": "jpeg2000"},
    ],
)
def test_compressed_colour(path, brightfield_image, read_image, options):
    tifffile.imwrite(path, brightfield_image, **TILES, **options)
    assert np.abs(read_image(path) - brightfield_image.astype(int)).mean() < 2.5


def test_ycbcr_without_jpeg(path, brightfield_image, read_image):
    ycbcr = np.asarray(Image.fromarray(brightfield_image).convert("YCbCr"))
    tifffile.imwrite(path, ycbcr, photometric="ycbcr", subsampling=(1, 1))
    assert np.abs(read_image(path) - brightfield_image.astype(int)).max() <= 4


@pytest.mark.parametrize("kind", ["brightfield", "fluorescence", "blue"])
def test_a_missing_tile_is_background(
    path, brightfield_image, fluorescence_image, read_image, kind
):
    blue = (fluorescence_image[..., None] // 16 * [0, 0, 1]).astype(np.uint8)
    image = {"brightfield": brightfield_image, "fluorescence": fluorescence_image, "blue": blue}[
        kind
    ][:128, :128].copy()
    tiles = [image[:64, :64], None, None, image[64:, 64:]]
    tifffile.imwrite(path, iter(tiles), shape=image.shape, dtype=image.dtype, **TILES)
    image[:64, 64:] = image[64:, :64] = 255 if kind == "brightfield" else 0
    assert_array_equal(read_image(path), np.atleast_3d(image))
    with open_image(path) as source:
        assert_array_equal(source.read(0, 64, 64, 64), np.atleast_3d(image)[:64, 64:])


def test_transparency_is_background(path, brightfield_image, read_image):
    alpha = np.full((200, 300), 255, np.uint8)
    alpha[:50] = 0
    tifffile.imwrite(path, np.dstack([brightfield_image * (alpha[..., None] > 0), alpha]))
    assert (read_image(path)[:50] == 255).all()
    assert_array_equal(read_image(path)[50:], brightfield_image[50:])


@pytest.mark.parametrize("count", [2, 4, 5])
def test_trailing_channel_axis_without_metadata(path, fluorescence_image, read_image, count):
    image = np.dstack([fluorescence_image + index for index in range(count)])
    tifffile.imwrite(path, image)
    assert_array_equal(read_image(path), image)


@pytest.mark.parametrize("compression", ["jpeg", "zlib"])
@pytest.mark.parametrize("start", [0, 0.7])
def test_corrupt_tile_fails_only_its_window(path, brightfield_image, compression, start):
    tifffile.imwrite(path, brightfield_image, compression=compression, **TILES)
    with tifffile.TiffFile(path) as file:
        offset, size = file.pages[0].dataoffsets[6], file.pages[0].databytecounts[6]
    with path.open("r+b") as file:
        file.seek(offset + int(start * size))
        file.write(bytes(size // 4))
    with open_image(path) as source:
        assert source.read(0, 0, 64, 300).shape == (64, 300, 3)
        with pytest.raises(ImageError, match="tile at x 64, y 64 is corrupt"):
            source.read(0, 0, 200, 300)


@pytest.mark.parametrize(
    "options",
    [{}, {"metadata": None}, {"ome": True}, {"imagej": True}, {"compression": "zlib", **TILES}],
)
@pytest.mark.parametrize("fraction", [0.00001, 0.3, 0.6, 0.9])
def test_truncation_is_detected_from_header(path, fluorescence_image, options, fraction):
    tifffile.imwrite(path, np.stack([fluorescence_image] * 5), **options)
    content = path.read_bytes()
    path.write_bytes(content[: max(6, int(len(content) * fraction))])
    with pytest.raises(ImageError, match=r"truncated|corrupt"):
        list_scenes(path)


@pytest.mark.parametrize("options", [{}, TILES, {"compression": "zlib"}])
def test_implausible_declared_size_is_refused(path, options):
    tifffile.imwrite(path, np.zeros((64, 64), np.uint8), metadata=None, **options)
    with tifffile.TiffFile(path, mode="r+b") as file:
        for tag in ("ImageWidth", "ImageLength", "RowsPerStrip"):
            if tag in file.pages[0].tags:
                file.pages[0].tags[tag].overwrite(1_000_000)
    with pytest.raises(ImageError, match=r"truncated|declares"):
        list_scenes(path)


@pytest.mark.parametrize(
    ("density", "unit", "mpp"),
    [
        (72, "inch", None),
        (96, "inch", None),
        (300, "inch", None),
        (4800, "inch", None),
        (28.3465, "centimeter", None),
        (40000, "none", None),
        (40000, "centimeter", 0.25),
        (50800, "inch", 0.5),
    ],
)
def test_resolution_tags(path, fluorescence_image, density, unit, mpp):
    tifffile.imwrite(path, fluorescence_image, resolution=(density, density), resolutionunit=unit)
    assert list_scenes(path)[0].mpp == pytest.approx(mpp)


def test_non_square_pixels_give_no_size(path, fluorescence_image):
    tifffile.imwrite(
        path, fluorescence_image, resolution=(40000, 20000), resolutionunit="centimeter"
    )
    assert (list_scenes(path)[0].mpp, "not square" in list_scenes(path)[0].note) == (None, True)


@pytest.mark.parametrize(
    "header", ["Aperio v12\r\n[42673,5576 300x200]|MPP = 0,25|Left = 25.7", ""]
)
def test_slide_is_one_image_without_associated_images(path, brightfield_image, read_image, header):
    with tifffile.TiffWriter(path) as file:
        file.write(brightfield_image, description=header, metadata=None, **TILES)
        file.write(brightfield_image[::5, ::5], description=header, metadata=None)
        file.write(brightfield_image[::2, ::2], description=header, metadata=None, **TILES)
        file.write(brightfield_image[:90, :90], description="label", metadata=None)
        file.write(brightfield_image[:40], metadata=None)
    (info,) = list_scenes(path)
    assert (info.scene, info.downsamples[:2], info.mpp) == ("", (1, 2), 0.25 if header else None)
    assert_array_equal(read_image(path), brightfield_image)


def test_ome_pyramid_with_a_label(path, brightfield_image, read_image):
    with tifffile.TiffWriter(path, ome=True) as file:
        size = {"PhysicalSizeX": 250, "PhysicalSizeXUnit": "nm"}
        file.write(brightfield_image, subifds=1, metadata=size, **TILES)
        file.write(brightfield_image[::4, ::4], subfiletype=1, **TILES)
        file.write(brightfield_image[:150], metadata={"Name": "label image"})
    (info,) = list_scenes(path)
    assert (info.mpp, info.downsamples, info.channels) == (0.25, (1, 4), RGB)
    assert_array_equal(read_image(path, level=1), brightfield_image[::4, ::4])


@pytest.mark.parametrize(
    "options", [{"ome": True}, {"imagej": True}, {"imagej": True, "truncate": True}, {}]
)
def test_times_are_scenes_and_z_is_projected(path, fluorescence_image, read_image, options):
    stack = np.stack([np.roll(fluorescence_image, 9 * n) for n in range(12)]).reshape(
        2, 3, 2, 200, 300
    )
    tifffile.imwrite(path, stack, metadata={"axes": "TZCYX"}, **options)
    assert [info.scene for info in list_scenes(path)] == ["t0", "t1"]
    assert "3 z planes" in list_scenes(path)[0].note
    assert_array_equal(read_image(path, "t1"), stack[1].max(axis=0).transpose(1, 2, 0))
    with pytest.raises(ImageError, match="choose from 't0', 't1'"):
        read_image(path)


def test_brightfield_channel_is_fused_and_fluorescence_is_projected(
    path, brightfield_image, read_image
):
    grey = np.stack([brightfield_image[..., 1], brightfield_image[::-1, :, 1]])
    names = {"axes": "CZYX", "Channel": {"Name": ["Trans", "DAPI"]}}
    tifffile.imwrite(path, np.stack([grey, 240 - grey]), ome=True, metadata=names)
    assert list_scenes(path)[0].channels == ("Trans", "DAPI")
    assert_array_equal(
        read_image(path), np.dstack([fuse_planes(grey[..., None]), 240 - grey.min(axis=0)])
    )


def test_renamed_ome_set_member_reads_own_planes(path, fluorescence_image, read_image):
    runs = "".join(
        f'<TiffData FirstT="{t}" IFD="0"><UUID FileName="{t}.tif">urn:{t}</UUID></TiffData>'
        for t in (0, 1)
    )
    xml = (
        '<?xml version="1.0"?><OME UUID="urn:1"><Image><Pixels DimensionOrder="XYZCT" '
        f'SizeT="2">{runs}</Pixels></Image></OME>'
    )
    tifffile.imwrite(path, fluorescence_image, description=xml, metadata=None)
    assert "in other files" in list_scenes(path)[0].note
    assert_array_equal(read_image(path)[..., 0], fluorescence_image)


def test_plain_pages_are_scenes(path, fluorescence_image, read_image):
    with tifffile.TiffWriter(path) as file:
        for page in fluorescence_image, fluorescence_image[::-1], fluorescence_image[:150]:
            file.write(page, metadata=None)
    assert [info.scene for info in list_scenes(path)] == ["s0_page0", "s0_page1", "s1"]
    assert_array_equal(read_image(path, "s0_page1")[..., 0], fluorescence_image[::-1])


def test_imagej_calibration_and_display_colours(path, brightfield_image, read_image):
    green = np.outer([0, 256, 0], np.arange(256)).astype(np.uint16)
    grey, unit = brightfield_image[..., 0], {"unit": "micron"}
    tifffile.imwrite(path, grey, imagej=True, colormap=green, resolution=(4, 4), metadata=unit)
    assert list_scenes(path)[0].mpp == 0.25
    assert_array_equal(read_image(path)[..., 0], grey)


@pytest.mark.parametrize(("mode", "displayed"), [("P", "RGB"), ("1", "L")])
def test_palette_and_bilevel(path, brightfield_image, read_image, mode, displayed):
    image = Image.fromarray(brightfield_image).convert(mode)
    image.save(path)
    assert_array_equal(read_image(path), np.atleast_3d(image.convert(displayed)))


def test_miniswhite_is_inverted(path, brightfield_image, read_image):
    tifffile.imwrite(path, 255 - brightfield_image[..., 0], photometric="miniswhite")
    assert_array_equal(read_image(path), brightfield_image[..., :1])


@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation(path, brightfield_image, orientation):
    tifffile.imwrite(path, brightfield_image, extratags=[(274, "H", 1, orientation)])
    image = Image.fromarray(brightfield_image)
    image.getexif()[274] = orientation
    displayed = np.asarray(ImageOps.exif_transpose(image))
    with open_image(path) as source:
        assert_array_equal(source.read(10, 30, 70, 50), displayed[10:80, 30:80])


def test_cached_header_is_invalidated(path, brightfield_image, monkeypatch):
    monkeypatch.setattr(signatures, "_MIN_FILE_AGE_NS", -(10**12))
    for height in 200, 100:
        tifffile.imwrite(path, brightfield_image[:height])
        assert list_scenes(path)[0].height == list_scenes(path)[0].height == height


def test_circular_page_chain_is_refused(path, fluorescence_image):
    tifffile.imwrite(path, fluorescence_image, metadata=None)
    with tifffile.TiffFile(path) as file:
        link, first = file.pages.next_page_offset, file.pages[0].offset
    with path.open("r+b") as file:
        file.seek(link)
        file.write(struct.pack("<I", first))
    with pytest.raises(ImageError, match="corrupt"):
        list_scenes(path)


@pytest.mark.parametrize("names", [("Blue", "Green", "Red"), ("G", "R", "B")])
def test_planes_named_as_colours_are_rgb(path, brightfield_image, read_image, names):
    planes = np.stack([brightfield_image[..., "RGB".index(name[0])] for name in names])
    metadata = {"axes": "CYX", "Channel": {"Name": names}}
    tifffile.imwrite(path, planes, ome=True, photometric="minisblack", metadata=metadata)
    assert list_scenes(path)[0].channels == RGB
    assert_array_equal(read_image(path), brightfield_image)


@pytest.mark.parametrize("metadata", [None, {}])
@pytest.mark.parametrize("tag", [285, 270])
def test_named_pages_are_channels(path, fluorescence_image, read_image, metadata, tag):
    pages = {"CD3(Er170Di)": fluorescence_image[::-1], "DNA1(Ir191Di)": fluorescence_image}
    with tifffile.TiffWriter(path) as file:
        for name, page in pages.items():
            options = {"extratags": [(285, "s", 0, name, False)], "metadata": metadata}
            file.write(page, **(options if tag == 285 else {"description": name, "metadata": None}))
    assert [info.channels for info in list_scenes(path)] == [tuple(pages)]
    assert_array_equal(read_image(path), np.dstack(list(pages.values())))


@pytest.mark.parametrize("metadata", [None, {}])
def test_unnamed_pages_are_channels_unless_they_form_a_sequence(path, fluorescence_image, metadata):
    options = {"photometric": "minisblack", "metadata": metadata}
    tifffile.imwrite(path, [fluorescence_image, fluorescence_image[::-1] // 3], **options)
    [info] = list_scenes(path)
    assert len(info.channels) == 2 and "read as channels" in info.note
    tifffile.imwrite(path, [np.roll(fluorescence_image, shift) for shift in range(5)], **options)
    assert len(list_scenes(path)) == 5


def test_imagej_slices_labelled_as_stains_are_channels(path, fluorescence_image):
    metadata = {"axes": "ZYX", "Labels": ["CD8", "DAPI"]}
    tifffile.imwrite(path, np.stack([fluorescence_image] * 2), imagej=True, metadata=metadata)
    assert list_scenes(path)[0].channels == ("CD8", "DAPI")


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, None),
        ({"ome": True, "metadata": {"SignificantBits": 12}}, 12),
        ({"ome": True, "metadata": {"SignificantBits": 16}}, None),
        ({"bitspersample": 12}, 12),
        ({"extratags": [(281, "H", 1, 16383)]}, 14),
        ({"extratags": [(281, "H", 1, 3000)]}, None),
    ],
)
def test_declared_bit_depth(path, fluorescence_image, options, expected):
    tifffile.imwrite(path, fluorescence_image, **options)
    assert list_scenes(path)[0].bit_depth == expected


@pytest.mark.parametrize("vendor", ["Motic V1.0.0", "Mikroscan Image Structure"])
def test_aperio_style_description_gives_pixel_size(path, brightfield_image, vendor):
    description = f"{vendor}\n300x200 (64x64) JPEG/RGB Q = 75|AppMag = 40|MPP = 0.2604|Date = 1"
    with tifffile.TiffWriter(path) as file:
        file.write(brightfield_image, description=description, metadata=None, **TILES)
        file.write(brightfield_image[::4, ::4], metadata=None)
        file.write(brightfield_image[::2, ::2], metadata=None, **TILES)
        file.write(brightfield_image[:150, :200], metadata=None)
    assert [(info.mpp, info.height) for info in list_scenes(path)] == [(0.2604, 200)]


def test_qptiff_channels_take_biomarker_names(path, fluorescence_image):
    biomarkers = {"DAPI": "", "Opal 520": "CD8", "Opal 570": "<Name>PanCK</Name>"}
    with tifffile.TiffWriter(path) as file:
        for name, biomarker in biomarkers.items():
            xml = f"<QPI><Name>{name}</Name><Biomarker>{biomarker}</Biomarker></QPI>"
            file.write(
                fluorescence_image, description=xml, software="PerkinElmer-QPI", metadata=None
            )
        file.write(np.zeros((20, 30, 3), np.uint8), software="PerkinElmer-QPI", metadata=None)
    assert list_scenes(path)[0].channels == ("DAPI", "CD8", "PanCK")


@pytest.mark.parametrize("stored_as", ["RGB", "YCbCr"])
def test_rgb_tiles_with_a_jfif_marker(path, brightfield_image, read_image, stored_as):
    def encode_tile(tile):
        # Declaring the input as YCbCr makes the encoder store the components unconverted.
        image, stream = Image.frombytes(declared_mode, (64, 64), tile.tobytes()), io.BytesIO()
        image.save(stream, "JPEG", quality=95, subsampling=0)
        return stream.getvalue()

    image, declared_mode = brightfield_image[:128, :128], "YCbCr" if stored_as == "RGB" else "RGB"
    tiles = (encode_tile(image[y : y + 64, x : x + 64]) for y in (0, 64) for x in (0, 64))
    tifffile.imwrite(path, tiles, shape=image.shape, dtype="u1", compression="jpeg", **TILES)
    with tifffile.TiffFile(path, mode="r+b") as file:
        file.pages[0].tags["PhotometricInterpretation"].overwrite(2)
    assert np.abs(read_image(path) - image.astype(int)).mean() < 2.5


def test_jpeg_with_two_samples(data, read_image):
    assert read_image(data / "faults/readable/small_la.tiff")[0, :, 0].tolist() == [0, 255]


def test_blocks_under_the_overlap_of_adjacent_windows_are_decoded_once(path, monkeypatch):
    image = np.random.default_rng(0).integers(0, 256, (64, 1024, 3), np.uint8)
    tifffile.imwrite(path, image, photometric="rgb", **TILES)
    indices, decode_block = [], TiffPlane._decode_block

    def record_call(plane, data, index):
        indices.append(index)
        return decode_block(plane, data, index)

    with open_image(path) as source:
        monkeypatch.setattr(TiffPlane, "_decode_block", record_call)
        source.read(0, 0, 64, 540)[:] = 0
        assert_array_equal(source.read(0, 484, 64, 540), image[:, 484:])
    assert indices == list(range(16))
