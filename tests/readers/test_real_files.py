import json

import numpy as np
import pytest
import tifffile
import zarr
from numpy.testing import assert_allclose, assert_array_equal

from cellflow.readers.discovery import list_input
from cellflow.readers.focus import fuse_planes
from cellflow.readers.opening import list_scenes, open_image

TIME_COURSE = "181003_multi_pos_time_course_1_MMStack.ome.tif"
FLAT = [
    "CMU-1-Small-Region.svs",
    "tcga-cr-7395-01a-01-ts1.svs",
    "1065626.svs",
    "test3-DAPI-2-(387).ndpi",
    "small_vectra.qptiff",
    "smalltif.tif",
    "boxes.tiff",
    "grey10kx5k.tif",
    "cells-2c.ome.tif",
    "cells.ome.tif",
    "bf2raw_dataset_v5.ome.zarr",
    "plate-01.zarr",
    "dicom-BPAEC",
    "dicom-sparse",
    "sm_image.dcm",
    "nuc_small.czi",
]
# The array that holds each stack, its z axis and its projection.
STACKS = {
    "cells-2z.ome.tif": (None, 0, lambda stack, axis: fuse_planes(stack[..., None])),
    "6001240_labels_v0.5.zarr": ("2", 1, np.max),
    "plate_v0.5_hcs.zarr": ("A/1/0/0", 2, np.max),
}
SCENES = {TIME_COURSE: 20, "bf2raw_dataset_v5.ome.zarr": 2, "plate-01.zarr": 4}
SCENES["cluster.nd2"] = 3
EXTRAS = {"dicom": "pydicom", ".dcm": "pydicom", ".czi": "czifile", ".nd2": "nd2"}


def load_reference(data, name):
    for module in (module for mark, module in EXTRAS.items() if mark in name):
        pytest.importorskip(module)
    return json.loads((data / "expected.json").read_text())[f"formats/{name}"]


@pytest.mark.parametrize("name", [*FLAT, *STACKS, TIME_COURSE, "cluster.nd2"])
def test_header(data, name):
    reference, actual = load_reference(data, name), list_scenes(data / "formats" / name)
    assert len(actual) == SCENES.get(name, 1)
    info = actual[0]
    assert (info.height, info.width) == (reference["height"], reference["width"])
    assert (len(info.channels), info.dtype) == (reference["channels"], reference["dtype"])
    assert info.mpp == pytest.approx(reference["microns_per_pixel"])


@pytest.mark.slow
@pytest.mark.parametrize("name", FLAT)
def test_channel_means(data, name):
    path, reference = data / "formats" / name, load_reference(data, name)
    with open_image(path, list_scenes(path)[0].scene) as source:
        total = sum(band.sum(axis=0, dtype=float).sum(axis=0) for band in source.bands(512))
        means = total / (source.info.height * source.info.width)
    tolerance = 1.0 if name == "1065626.svs" else 0.001
    assert_allclose(means, reference["channel_means"], atol=tolerance)


def test_time_course_mean(data, read_image):
    path = data / "formats" / TIME_COURSE
    mean = np.mean([read_image(path, info.scene) for info in list_scenes(path)])
    assert_allclose(mean, load_reference(data, TIME_COURSE)["channel_means"], atol=0.001)


@pytest.mark.slow
@pytest.mark.parametrize("name", STACKS)
def test_z_reduction(data, read_image, name):
    path, (member, z, project) = data / "formats" / name, STACKS[name]
    stack = zarr.open_array(path / member, mode="r")[:] if member else tifffile.imread(path)
    reference = load_reference(data, name)
    assert_allclose(
        stack.reshape(reference["channels"], -1).mean(1), reference["channel_means"], atol=1e-3
    )
    projected = project(stack, axis=z).reshape(-1, reference["height"], reference["width"])
    assert_array_equal(read_image(path), projected.transpose(1, 2, 0))
    assert f"{stack.shape[z]} z planes" in list_scenes(path)[0].note


def test_nd2_z_projection(data, read_image):
    path, reference = data / "formats" / "cluster.nd2", load_reference(data, "cluster.nd2")
    stack = pytest.importorskip("nd2").imread(path)
    assert_allclose(stack.mean(axis=(0, 1, 3, 4)), reference["channel_means"], atol=1e-3)
    for time, planes in enumerate(stack):
        assert_array_equal(read_image(path, f"t{time}"), planes.max(axis=0).transpose(1, 2, 0))


def test_directory_lists_each_image_once(data):
    listed = [file.name.partition("/")[0] for file in list_input(data / "formats").files]
    assert listed == sorted(path.name for path in (data / "formats").iterdir())


@pytest.mark.parametrize("name", ["test3-DAPI-2-(387).ndpi", "boxes.tiff"])
def test_pyramid_levels(data, read_image, name):
    path = data / "formats" / name
    assert list_scenes(path)[0].downsamples == (1, 2, 4, 8)
    assert_array_equal(read_image(path, level=3), tifffile.imread(path, level=3))
