"""Corrupt files must give pixels or an `ImageError`, and no other exception."""

import contextlib
import json
import struct

import numpy as np
import pytest
import tifffile
import zarr
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support.formats import (
    write_bif,
    write_czi,
    write_dicom,
    write_mrxs,
    write_nd2,
    write_ome_set,
    write_philips,
)

from cellflow.errors import CellflowError
from cellflow.readers.discovery import list_input
from cellflow.readers.opening import list_scenes, open_image
from cellflow.readers.signatures import compute_signature
from cellflow.stages import ImageError
from cellflow.tables.csv_reader import read_table

IMAGE = np.random.default_rng(0).integers(180, 255, (64, 128, 3), np.uint8)
SPARSE = [(0, 0, "1", IMAGE[:, :64].copy()), (5, 70, "1", IMAGE[:, 64:].copy())]
NUMBERS = [0, 1, 2, 255, 2**15, 2**16 - 1, 2**20, 2**31 - 1, 2**31, 2**32 - 1]


def write_ome_zarr(path, shape=(64, 128), chunks=(64, 64)):
    pyramid = {"axes": ["y", "x"], "datasets": [{"path": "0"}]}
    group = zarr.create_group(path, attributes={"multiscales": [pyramid]})
    group.create_array("0", shape=shape, chunks=chunks, dtype="u1")
    return path


WRITERS = {
    "a.png": lambda path: Image.fromarray(IMAGE).save(path),
    "a.bmp": lambda path: Image.fromarray(IMAGE).save(path),
    "a.jpg": lambda path: Image.fromarray(IMAGE).save(path),
    "tiled.tif": lambda path: tifffile.imwrite(path, IMAGE, tile=(32, 32), compression="jpeg"),
    "imagej.tif": lambda path: tifffile.imwrite(path, np.stack([IMAGE[..., 0]] * 2), imagej=True),
    "a_t0_c0.ome.tif": lambda path: write_ome_set(path.parent, IMAGE.T[None, :2, None]),
    "philips.tif": lambda path: write_philips(path, IMAGE),
    "raw.dcm": lambda path: write_dicom(path, IMAGE),
    "jpeg.dcm": lambda path: write_dicom(path, IMAGE, codec="jpeg"),
    "sparse.dcm": lambda path: write_dicom(path, IMAGE, frames=SPARSE, codec="jpeg"),
    "a.czi": lambda path: write_czi(path, [(IMAGE[:8, :8], 0, 0, {})]),
    "zstd.czi": lambda path: write_czi(path, [(IMAGE[:8, :8], 0, 0, {})], None, 1, "zstd1"),
}


def read_all_images(directory):
    for file in list_input(directory).files:
        compute_signature(file.path)
        with contextlib.suppress(ImageError):
            for info in list_scenes(file.path)[:2]:
                with open_image(file.path, info.scene) as source:
                    pixels = source.read(0, 0, 100, 200)
                assert pixels.shape[:2] == (min(info.height, 100), min(info.width, 200))
                assert (pixels.shape[2], pixels.dtype) == (len(info.channels), info.dtype)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", WRITERS)
def test_mutated_header(tmp_path, name):
    WRITERS[name](path := tmp_path / name)
    original = path.read_bytes()
    words = st.sampled_from(NUMBERS).map(lambda number: struct.pack("<I", number))
    edits = st.tuples(st.integers(0, min(len(original), 2000) - 1), words | st.binary(max_size=3))

    @given(st.lists(edits, min_size=1, max_size=3))
    def check_example(edits):
        content = bytearray(original)
        for position, data in edits:
            content[position : position + len(data)] = data
        path.write_bytes(content)
        read_all_images(tmp_path)

    check_example()


def _iter_slots(value):
    for key, inner in value.items() if isinstance(value, dict) else enumerate(value):
        yield value, key
        if isinstance(inner, dict | list):
            yield from _iter_slots(inner)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("member", ["zarr.json", "0/zarr.json"])
def test_mutated_zarr_metadata(tmp_path, member):
    path = write_ome_zarr(tmp_path / "a.zarr") / member
    original = path.read_text()

    @given(st.data(), st.sampled_from([None, -1, 0, 2**40, 0.5, "", "..", "x", [], {}, [0, 0]]))
    def check_example(data, invalid_value):
        slots = list(_iter_slots(document := json.loads(original)))
        owner, key = slots[data.draw(st.integers(0, len(slots) - 1))]
        owner[key] = invalid_value
        path.write_text(json.dumps(document))
        read_all_images(tmp_path)

    check_example()


def test_arbitrary_text_as_table(tmp_path):
    cells = ["image", "mpp", "a.png", "a.dcm", "0,5", "1.234", "1e999", "-", "x/../..", "\u0663"]
    marks = [*",;\t|\"\n\r\0 '#\\/\x1c\ufeff", "://"]
    path = tmp_path / "m.csv"

    @given(st.sampled_from(["", "image,mpp\n"]), st.lists(st.sampled_from(cells + marks)))
    def check_example(header, pieces):
        path.write_text(header + "".join(pieces), newline="")
        with contextlib.suppress(CellflowError):
            table = read_table(path)
            assert all(len(table.parse_numbers(name)) == len(table) for name in table.columns)
        with contextlib.suppress(CellflowError):
            for file in list_input(path).files:
                assert file.mpp is None or 0 < file.mpp < np.inf
                with contextlib.suppress(OSError):
                    compute_signature(file.path)

    check_example()


def _write_oversized_czi(path, key):
    write_czi(path, [(IMAGE, 0, 0, {key: (60_000, 60_000)})])


def _write_oversized_bif(path):
    with tifffile.TiffFile(write_bif(path, IMAGE), mode="r+b") as file:
        for tag in "ImageWidth", "ImageLength":
            file.pages[1].tags[tag].overwrite(60_000)


def _write_oversized_bmp(path):
    WRITERS["a.bmp"](path)
    content = path.read_bytes()
    path.write_bytes(content[:18] + struct.pack("<ii", 30_000, 30_000) + content[26:])


MATRIX = {"TotalPixelMatrixRows": 400_000, "TotalPixelMatrixColumns": 400_000}
SIDES = {"uiWidth": 60_000, "uiHeight": 60_000}
OVERSIZED_WRITERS = {
    "full.dcm": lambda path: write_dicom(path, IMAGE, **MATRIX),
    "sparse.dcm": lambda path: write_dicom(path, IMAGE, frames=SPARSE, **MATRIX),
    "frame.dcm": lambda path: write_dicom(path, IMAGE, codec="jpeg", Rows=60_000, Columns=60_000),
    "frames.dcm": lambda path: write_dicom(path, IMAGE, codec="jpeg", NumberOfFrames=2**30),
    "apart.czi": lambda path: write_czi(path, [(IMAGE, 0, 0, {}), (IMAGE, 400_000, 400_000, {})]),
    "stretched.czi": lambda path: _write_oversized_czi(path, "covers"),
    "tile.czi": lambda path: _write_oversized_czi(path, "declares"),
    "raw.nd2": lambda path: write_nd2(path, IMAGE[None], **SIDES),
    "packed.nd2": lambda path: write_nd2(path, IMAGE[None], compressed=True, **SIDES),
    "frames.nd2": lambda path: write_nd2(path, IMAGE[None], [("T", 2**30)]),
    "a.bif": _write_oversized_bif,
    "a.mrxs": lambda path: write_mrxs(path, IMAGE, side=60_000),
    "a.bmp": _write_oversized_bmp,
    "a.zarr": lambda path: write_ome_zarr(path, (3_000_000, 3_000_000)),
    "chunk.zarr": lambda path: write_ome_zarr(path, (90_000, 90_000), (90_000, 90_000)),
}


@pytest.mark.parametrize("name", OVERSIZED_WRITERS)
def test_implausible_declared_size_is_refused(tmp_path, name):
    OVERSIZED_WRITERS[name](tmp_path / name)
    with pytest.raises(ImageError, match=r"declares|truncated|limit|missing"):
        list_scenes(tmp_path / name)


def test_implausible_jpeg_frame_size_is_refused(tmp_path, read_image):
    content = write_dicom(path := tmp_path / "a.dcm", IMAGE, codec="jpeg").read_bytes()
    start = b"\xff\xc0\x00\x11\x08"
    path.write_bytes(content.replace(start + b"\0\x40\0\x40", start + b"\xff\0\xff\0"))
    with pytest.raises(ImageError, match="declares 4,261,478,400 pixels"):
        read_image(path)


def test_implausible_jpeg_xr_tile_size_is_refused(tmp_path, read_image):
    path = write_czi(tmp_path / "a.czi", [(IMAGE, 0, 0, {})], compression="jpegxr")
    content = bytearray(path.read_bytes())
    struct.pack_into(">HH", content, content.index(b"WMPHOTO") + 12, 30_000, 30_000)
    path.write_bytes(content)
    with pytest.raises(ImageError, match=r"corrupt.*smaller than requested"):
        read_image(path)
