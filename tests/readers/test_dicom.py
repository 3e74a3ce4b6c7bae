import cv2
import imagecodecs
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from support.formats import (
    downsample_image,
    make_dicom_dataset,
    split_into_tiles,
    write_dicom,
    write_dicom_slide,
)

from cellflow.readers.discovery import list_input
from cellflow.readers.opening import list_scenes, open_image
from cellflow.readers.signatures import compute_signature
from cellflow.stages import RGB, ImageError


def list_names(path):
    return [file.name for file in list_input(path).files]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"codec": "implicit"},
        {"codec": "jpegls", "table": "extended"},
        {"codec": "jpeg2k", "fragment_count": 2},
        {"codec": "jpeg2k", "fragment_count": 3, "table": None},
        {"codec": "jpegxl", "table": None},
    ],
)
def test_frame_encodings(tmp_path, brightfield_image, options):
    with open_image(write_dicom(tmp_path / "a.dcm", brightfield_image, **options)) as source:
        assert (source.info.mpp, source.info.channels, source.info.tiled) == (0.5, RGB, True)
        assert_array_equal(source.read(50, 70, 999, 99), brightfield_image[50:, 70:169])


def _rgb_jpeg(frame):
    data = imagecodecs.jpeg8_encode(frame, 95, colorspace="RGB", outcolorspace="RGB")
    return data[:2] + data[data.index(b"\xff\xdb") :]  # without the marker that says RGB


def _ycbcr_j2k(frame):
    ycbcr = cv2.cvtColor(frame, cv2.COLOR_RGB2YCrCb)[..., [0, 2, 1]].copy()
    return imagecodecs.jpeg2k_encode(ycbcr, 0, codecformat="j2k", mct=False)


@pytest.mark.parametrize(
    ("codec", "colours", "encode"),
    [
        ("jpeg", "YBR_FULL_422", None),
        ("jpeg", "RGB", _rgb_jpeg),
        ("jpeg2k", "YBR_RCT", None),
        ("jpeg2k", "YBR_ICT", _ycbcr_j2k),
    ],
)
def test_colour_spaces(tmp_path, brightfield_image, read_image, codec, colours, encode):
    options = {"codec": codec, "PhotometricInterpretation": colours, "encode": encode}
    pixels = read_image(write_dicom(tmp_path / "a.dcm", brightfield_image, **options))
    assert_allclose(pixels.mean((0, 1)), brightfield_image.mean((0, 1)), atol=0.7)


@pytest.mark.parametrize("name", ["{}.dcm", "{}.DCM", "{}_0"])
def test_series_is_one_image_without_label(tmp_path, brightfield_image, read_image, name):
    finest = write_dicom_slide(tmp_path / "case 1.2b", brightfield_image, name=name)
    (finest.parent / "README").write_text("notes")
    assert list_names(tmp_path) == list_names(finest.parent) == ["case 1.2b"]
    for path in finest.parent, finest.with_name(name.format("LABEL")):
        assert [file.path for file in list_input(path).files] == [str(finest)]
        [info] = list_scenes(path)
        assert (info.height, info.width, info.downsamples) == (200, 300, (1, 2))
        assert_array_equal(read_image(path), brightfield_image)
    assert_array_equal(read_image(finest, level=1), downsample_image(brightfield_image, 2))


def test_several_slides_in_one_directory(tmp_path, brightfield_image):
    first = write_dicom_slide(tmp_path, brightfield_image, "1.1", "x{}.dcm")
    before = compute_signature(str(first))
    write_dicom_slide(tmp_path, brightfield_image, "1.2", "y{}.dcm")
    write_dicom(
        tmp_path / "report.dcm", brightfield_image, SOPClassUID="1.2.840.10008.5.1.4.1.1.88.34"
    )
    (tmp_path / "empty.dcm").touch()
    assert list_names(tmp_path) == ["empty.dcm", "xb.dcm", "yb.dcm"]
    assert compute_signature(str(first)) == before
    (tmp_path / "xa.dcm").write_bytes((tmp_path / "xa.dcm").read_bytes() + bytes(2))
    assert compute_signature(str(first)) != before
    with pytest.raises(ImageError, match="3 DICOM slides"):
        list_scenes(tmp_path)


def test_manifest_accepts_directory_or_any_file(tmp_path, brightfield_image):
    finest = [str(write_dicom_slide(tmp_path / name, brightfield_image)) for name in "pq"]
    (tmp_path / "m.csv").write_text("image\np\nq/a.dcm\nq/b.dcm\n")
    files = list_input(tmp_path / "m.csv").files
    assert [file[:2] for file in files] == list(zip(["p", "q/a.dcm"], finest, strict=True))


def test_label_alone_is_not_an_image(tmp_path, brightfield_image):
    label = write_dicom(
        tmp_path / "a.dcm", brightfield_image, ImageType=["ORIGINAL", "PRIMARY", "LABEL"]
    )
    assert list_names(tmp_path) == []
    with pytest.raises(ImageError, match="no image of a specimen"):
        list_scenes(label)


@pytest.mark.parametrize("codec", ["raw", "implicit", "jpegls"])
def test_sparse_tiles_have_white_background(tmp_path, brightfield_image, read_image, codec):
    expected, frames = np.full_like(brightfield_image, 255), []
    for y, x in (130, 7), (0, 0), (30, 200), (40, 50):
        expected[y : y + 64, x : x + 64] = brightfield_image[y : y + 64, x : x + 64]
        frames.append((y, x, "1", brightfield_image[y : y + 64, x : x + 64].copy()))
    path = write_dicom(tmp_path / "a.dcm", brightfield_image, frames=frames, codec=codec)
    assert_array_equal(read_image(path), expected)
    assert not list_scenes(path)[0].note


@pytest.mark.parametrize("layout", ["full", "sparse", "files", "concatenation"])
def test_optical_paths_are_channels_and_focal_planes_are_projected(
    tmp_path, fluorescence_image, read_image, layout
):
    stack = np.array(
        [
            [fluorescence_image, fluorescence_image[::-1]],
            [fluorescence_image // 2, fluorescence_image[:, ::-1] // 2],
        ]
    )
    ids = {"7": "FITC", "10": "DAPI"}
    paths = [
        make_dicom_dataset(OpticalPathIdentifier=i, OpticalPathDescription=n)
        for i, n in ids.items()
    ]
    positioned_frames = [
        (*corner, key, tile)
        for key, planes in zip(ids, stack, strict=True)
        for plane in planes
        for corner, tile in split_into_tiles(plane, 64).items()
    ]
    frames = [frame[3] for frame in positioned_frames]
    files = {
        "full": [{"frames": frames}],
        "sparse": [{"frames": positioned_frames[::-1]}],
        "files": [
            {"frames": frames[40 * n :][:40], "OpticalPathSequence": [paths[n]]} for n in (0, 1)
        ],
        "concatenation": [
            {"frames": part, "ConcatenationUID": "5.5", "ConcatenationFrameOffsetNumber": first}
            for first, part in ((0, frames[:33]), (33, frames[33:]))
        ],
    }[layout]
    for index, options in enumerate(files):
        common = {"OpticalPathSequence": paths, "TotalPixelMatrixFocalPlanes": 2}
        write_dicom(tmp_path / f"{index}.dcm", fluorescence_image, **common | options)
    [info] = list_scenes(tmp_path)
    assert (info.channels, info.dtype, info.note[:10]) == (("FITC", "DAPI"), "uint16", "2 z planes")
    assert_array_equal(read_image(tmp_path), stack.max(axis=1).transpose(1, 2, 0))
    if layout == "concatenation":
        (tmp_path / "1.dcm").unlink()
        with pytest.raises(ImageError, match="missing"):
            list_scenes(tmp_path / "0.dcm")


def test_distinct_origins_are_scenes(tmp_path, brightfield_image, read_image):
    for x, image in enumerate([brightfield_image, brightfield_image[::-1]]):
        origin = [make_dicom_dataset(XOffsetInSlideCoordinateSystem=10 * x)]
        write_dicom(tmp_path / f"{x}.dcm", image, TotalPixelMatrixOriginSequence=origin)
    assert [info.scene for info in list_scenes(tmp_path)] == ["s0", "s1"]
    assert_array_equal(read_image(tmp_path, "s1"), brightfield_image[::-1])


@pytest.mark.parametrize("options", [{}, {"codec": "jpeg"}, {"codec": "jpeg", "table": None}])
@pytest.mark.parametrize("fraction", [0.001, 0.02, 0.5, 0.99])
def test_truncated_file_is_refused(tmp_path, brightfield_image, options, fraction):
    content = (path := write_dicom(tmp_path / "a.dcm", brightfield_image, **options)).read_bytes()
    path.write_bytes(content[: int(fraction * len(content))])
    with pytest.raises(ImageError, match="copy or export"), open_image(path) as source:
        source.read(0, 0, 9, 9)


def test_corrupt_tile_fails_only_its_window(tmp_path, brightfield_image):
    content = (
        path := write_dicom(tmp_path / "a.dcm", brightfield_image, codec="jpeg")
    ).read_bytes()
    path.write_bytes(content[:-120] + b"\xff\xd9" * 50 + content[-20:])
    with open_image(path) as source:
        assert source.read(0, 0, 192, 300).shape == (192, 300, 3)
        with pytest.raises(ImageError, match="tile at x 256, y 192"):
            source.read(0, 0, 200, 300)
