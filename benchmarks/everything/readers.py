"""Each reader on a synthetic file, window by window, against the format's usual library.

The peer of a colour format returns RGB.
"""

import functools
import sys
from collections.abc import Iterator
from pathlib import Path

import cv2
import czifile
import liffile
import nd2
import numpy as np
import openslide
import readimc
import tifffile
import zarr
from PIL import Image
from pydicom.pixels import pixel_array

import cellflow
from cellflow.readers.opening import open_image
from everything.inputs import Inputs
from everything.timing import Case, Task

sys.path.insert(0, str(Path(__file__).parents[2] / "tests"))
from support.formats import (
    split_into_tiles,
    write_bif,
    write_czi,
    write_dicom,
    write_lif,
    write_mcd,
    write_nd2,
    write_philips,
    write_scn,
)

WINDOW = 2048
SIDES = {0.07: 256, 4.2: 2048, 42.6: 6528}


def iter_windows(side: int) -> Iterator[tuple[int, int, int, int]]:
    for y in range(0, side, WINDOW):
        for x in range(0, side, WINDOW):
            yield y, x, min(WINDOW, side - y), min(WINDOW, side - x)


def read_with_cellflow(path: Path, side: int) -> None:
    with open_image(path) as source:
        # A run decodes a format without windowed reads once.
        for window in iter_windows(side) if source.info.tiled else [(0, 0, side, side)]:
            source.read(*window)


def read_with_openslide(path: Path, side: int) -> None:
    with openslide.OpenSlide(path) as slide:
        left, top = (int(slide.properties.get(f"openslide.bounds-{a}", 0)) for a in "xy")
        for y, x, height, width in iter_windows(side):
            np.asarray(slide.read_region((left + x, top + y), 0, (width, height)).convert("RGB"))


def read_with_czifile(path: Path, side: int) -> None:
    with czifile.CziFile(path) as file:
        image = file.scenes[0]
        for y, x, height, width in iter_windows(side):
            image(roi=(x, y, width, height)).asarray(maxworkers=1)


def read_with_nd2(path: Path, side: int) -> None:
    with nd2.ND2File(path) as file:
        for y, x, height, width in iter_windows(side):
            cv2.cvtColor(file.read_frame(0)[y : y + height, x : x + width], cv2.COLOR_BGR2RGB)


def read_with_tifffile(path: Path, side: int) -> None:
    if side <= WINDOW:
        tifffile.imread(path, maxworkers=1)
        return
    with tifffile.imread(path, aszarr=True, maxworkers=1) as store:
        array = zarr.open_array(store, mode="r")
        for y, x, height, width in iter_windows(side):
            array[y : y + height, x : x + width]


def read_with_zarr(path: Path, side: int) -> None:
    array = zarr.open_array(path / "0", mode="r")
    for y, x, height, width in iter_windows(side):
        cv2.merge(list(array[:, y : y + height, x : x + width]))


def read_with_liffile(path: Path, side: int) -> None:
    with liffile.LifFile(path) as file:
        cv2.merge(list(file.images[0].asarray()))


def read_with_readimc(path: Path, side: int) -> None:
    with readimc.MCDFile(path) as file:
        cv2.merge(list(file.read_acquisition(file.slides[0].acquisitions[0])))


def read_channel_files(path: Path, side: int) -> None:
    cv2.merge([tifffile.imread(file, maxworkers=1) for file in sorted(path.parent.iterdir())])


PEERS = {
    "liffile": read_with_liffile,
    "readimc": read_with_readimc,
    "tifffile by channel": read_channel_files,
    "OpenSlide": read_with_openslide,
    "czifile": read_with_czifile,
    "nd2": read_with_nd2,
    "Zarr": read_with_zarr,
    "pydicom": lambda path, _: pixel_array(path),
    "tifffile": read_with_tifffile,
    "Pillow": lambda path, _: np.asarray(Image.open(path)),
}


def write_tiff(path: Path, image: np.ndarray) -> Path:
    tifffile.imwrite(path, image, tile=(240, 240), compression="jpeg")
    return path


def write_with_pillow(path: Path, image: np.ndarray) -> Path:
    Image.fromarray(image).save(path, compress_level=1)
    return path


def write_zarr(path: Path, image: np.ndarray) -> Path:
    cellflow.ingest(write_tiff(path.with_suffix(".tif"), image), path)
    return next(path.glob("*.ome.zarr"))


def write_tiled_dicom(path: Path, image: np.ndarray) -> Path:
    frames = list(split_into_tiles(image, 256).values())
    attributes = {"PlanarConfiguration": 0, "BitsStored": 8, "HighBit": 7}
    return write_dicom(path, image, frames=frames, codec="jpeg", **attributes)


def write_tiled_czi(path: Path, image: np.ndarray) -> Path:
    subblocks = [
        (tile, y, x, {}) for (y, x), tile in split_into_tiles(image, min(1024, len(image))).items()
    ]
    return write_czi(path, subblocks, compression="zstd1")


def write_plate_field(path: Path, image: np.ndarray) -> Path:
    path.mkdir()
    for index, plane in enumerate(cv2.split(image.astype(np.uint16)), 1):
        tifffile.imwrite(path / f"plate_A01_s1_w{index}.tif", plane)
    return path / "plate_A01_s1_w1.tif"


def write_focal_stack(path: Path, image: np.ndarray) -> Path:
    planes = np.stack([cv2.blur(image, (side, side)) for side in (9, 5, 1, 5, 9)])
    tifffile.imwrite(path, planes, photometric="rgb", tile=(256, 256), metadata={"axes": "ZYXS"})
    return path


def write_two_channel_lif(path: Path, image: np.ndarray) -> Path:
    return write_lif(path, np.array(cv2.split(image)[:2], np.uint16)[None, None])


FORMATS = [
    ("LIF", ".lif", write_two_channel_lif, "liffile"),
    ("MCD", ".mcd", lambda path, image: write_mcd(path, np.float32(image[..., :2])), "readimc"),
    ("A plate's field", "", write_plate_field, "tifffile by channel"),
    ("Five focal planes, fused", ".ome.tif", write_focal_stack, ""),
    ("Tiled JPEG TIFF", ".tif", write_tiff, "tifffile"),
    ("PNG", ".png", write_with_pillow, "Pillow"),
    ("JPEG", ".jpg", write_with_pillow, "Pillow"),
    ("OME-Zarr", "", write_zarr, "Zarr"),
    ("DICOM", ".dcm", write_tiled_dicom, "pydicom"),
    ("CZI", ".czi", write_tiled_czi, "czifile"),
    ("ND2", ".nd2", lambda path, image: write_nd2(path, image[None]), "nd2"),
    ("SCN", ".scn", lambda path, image: write_scn(path, [(image, 512, 512)]), "OpenSlide"),
    ("BIF", ".bif", write_bif, "OpenSlide"),
    ("Philips", ".tiff", write_philips, "OpenSlide"),
]


def list_cases(inputs: Inputs) -> Iterator[Case]:
    @functools.cache
    def get_tissue(megapixels: float) -> np.ndarray:
        side = SIDES[megapixels]
        return np.ascontiguousarray(inputs.build_tissue(1.01 * megapixels)[:side, :side])

    def make_tasks(suffix, write, peer, megapixels: float) -> tuple[Task | None, ...]:
        path = write(inputs.make_unique_path(suffix), get_tissue(megapixels))

        def read_uncached(read) -> None:
            path.touch()  # invalidates cached headers
            read(path, SIDES[megapixels])

        readers = read_with_cellflow, PEERS.get(peer)
        return tuple(read and functools.partial(read_uncached, read) for read in readers)

    for name, suffix, write, peer in FORMATS:
        yield Case(
            name, "Mpx", tuple(SIDES), functools.partial(make_tasks, suffix, write, peer), peer
        )
