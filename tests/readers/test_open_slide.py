"""MRXS, SCN and BIF; and Philips TIFF, for which OpenSlide is the reference."""

import shutil

import numpy as np
import pytest
import tifffile
from numpy.testing import assert_array_equal
from support.formats import downsample_image, write_bif, write_mrxs, write_philips, write_scn

from cellflow.readers.discovery import list_input
from cellflow.readers.opening import list_scenes, open_image
from cellflow.readers.signatures import compute_signature
from cellflow.stages import ImageError


def test_mrxs_is_cropped_and_has_white_background(tmp_path, brightfield_image, read_image):
    image = brightfield_image[:192, :256]
    path = write_mrxs(tmp_path / "a.mrxs", image, absent=[(64, 64), (64, 128)])
    expected = image.copy()
    expected[64:128, 64:192] = 255
    [info] = list_scenes(path)
    assert (info.mpp, "x 256, y 128 of the slide" in info.note) == (0.5, True)
    assert_array_equal(read_image(path), expected)


def test_mrxs_directory_is_part_of_the_image(tmp_path, brightfield_image):
    path = write_mrxs(tmp_path / "a.mrxs", brightfield_image)
    before = compute_signature(str(path))
    shutil.copy(path, tmp_path / "a" / "label.jpg")
    assert [file.name for file in list_input(tmp_path).files] == ["a.mrxs"]
    assert compute_signature(str(path)) != before
    shutil.rmtree(tmp_path / "a")
    with pytest.raises(ImageError, match=r"directory 'a'.* is missing"):
        list_scenes(path)


@pytest.mark.parametrize("name", ["a.scn", "a.tif"])
def test_each_scn_region_is_a_scene(tmp_path, brightfield_image, read_image, name):
    path = write_scn(
        tmp_path / name, [(brightfield_image, 3000, 4000), (brightfield_image[:100], 6000, 100)]
    )
    assert [(info.scene, info.mpp) for info in list_scenes(path)] == [("s0", 0.5), ("s1", 0.5)]
    assert_array_equal(read_image(path, "s0"), brightfield_image)
    assert_array_equal(
        read_image(path, "s1", level=1), downsample_image(brightfield_image[:100], 2)
    )


@pytest.mark.parametrize("name", ["a.bif", "a.tif"])
def test_bif_label_is_skipped(tmp_path, brightfield_image, read_image, name):
    path = write_bif(tmp_path / name, brightfield_image)
    [info] = list_scenes(path)
    assert (info.mpp, info.downsamples) == (0.5, (1, 2))
    assert_array_equal(read_image(path), brightfield_image)


def test_corrupt_tile_fails_only_its_window(tmp_path, brightfield_image):
    path = write_bif(tmp_path / "a.bif", brightfield_image)
    with tifffile.TiffFile(path) as file:
        offset = file.pages[1].dataoffsets[-1]
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(bytes(40))
    with open_image(path) as source:
        with pytest.raises(ImageError, match="corrupt"):
            source.read(0, 0, 200, 300)
        assert_array_equal(source.read(0, 0, 64, 64), brightfield_image[:64, :64])


def test_philips_matches_openslide(tmp_path, brightfield_image, read_image):
    path = write_philips(tmp_path / "a.tiff", np.tile(brightfield_image, (1, 2, 1))[:192, :320])
    [info] = list_scenes(path)
    assert (info.height, info.width, info.mpp, info.downsamples) == (192, 320, 0.5, (1, 2, 4))
    with pytest.importorskip("openslide").OpenSlide(path) as slide:
        properties = slide.properties
        assert (properties["openslide.vendor"], float(properties["openslide.mpp-x"])) == (
            "philips",
            0.5,
        )
        for level, size in enumerate(slide.level_dimensions):
            expected = slide.read_region((0, 0), level, size).convert("RGB")
            assert_array_equal(read_image(path, level=level), expected)


def test_trestle_tile_overlaps_are_removed(tmp_path, brightfield_image, read_image):
    starts = range(0, 3 * 56, 56)
    stored = np.vstack(
        [np.hstack([brightfield_image[y : y + 64, x : x + 64] for x in starts]) for y in starts]
    )
    description = "Background Color=FFFFFF;Objective Power=20;OverlapsXY= 8 8"
    options = {"software": "MedScan v3", "description": description, "metadata": None}
    tifffile.imwrite(tmp_path / "a.tif", stored, tile=(64, 64), resolution=(0.5, 0.5), **options)
    assert list_scenes(tmp_path / "a.tif")[0].mpp == 0.5
    assert_array_equal(read_image(tmp_path / "a.tif"), brightfield_image[:176, :176])
