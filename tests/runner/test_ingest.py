import os

import numpy as np
import pandas as pd
import pytest
import tifffile
import zarr
from click.testing import CliRunner
from ome_zarr_models.v05.image import Image
from support.images import draw_nuclei, write_archive, write_image
from support.runs import start_cli, wait_until

import cellflow
from cellflow import CellflowError
from cellflow.cli import main
from cellflow.readers.discovery import list_input
from cellflow.readers.opening import list_scenes, open_image
from cellflow.runner.ingest import ingest
from cellflow.store import pixels

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read_levels(path):
    group = zarr.open_group(path, mode="r")
    datasets = Image.from_zarr(group).ome_attributes.multiscales[0].datasets
    return [np.moveaxis(group[dataset.path][:], 0, 2) for dataset in datasets]


def read_shard_mtimes(directory):
    return {path: path.stat().st_mtime_ns for path in directory.rglob("c.*")}


@pytest.mark.parametrize("dtype", ["u1", ">u2", "i2", "u4", "f4", "f8"])
def test_copy_preserves_pixels_mpp_and_channel_names(tmp_path, dtype):
    planes = np.random.default_rng(0).uniform(0, 250, (2, 70, 1100)).astype(dtype)
    sizes = {"PhysicalSizeX": 0.325, "PhysicalSizeY": 0.325}
    metadata = {"axes": "CYX", "Channel": {"Name": ["DAPI", "CD3"]}, **sizes}
    tifffile.imwrite("a.ome.tif", planes, metadata=metadata)
    copy = ingest("a.ome.tif", "z").images["a.ome.tif"]
    [info], (full, reduced) = list_scenes(copy), read_levels(copy)
    assert (info.mpp, info.channels) == (0.325, ("DAPI", "CD3"))
    assert full.dtype.name == planes.dtype.name and (full == np.moveaxis(planes, 0, 2)).all()
    means = full[:68].reshape(17, 4, 275, 4, 2).mean(axis=(1, 3))
    assert reduced.shape == (18, 275, 2) and np.abs(reduced[:17] - means).max() <= 1


@pytest.mark.parametrize(("name", "source_levels"), [("a.tif", (1, 2)), ("a.png", (1,))])
def test_large_image_is_sharded_with_source_levels(tmp_path, monkeypatch, name, source_levels):
    if name == "a.png":
        monkeypatch.setattr(pixels, "_MAX_READ_BYTES", 0)  # as if it had many channels
    image = np.tile(draw_nuclei(101, 211), (5, 43, 1))[:501, :9001]
    write_image(tmp_path / name, image, levels=source_levels)
    copy = ingest(name, "z", mpp=0.5).images[name]
    copied_levels = read_levels(copy)
    assert len(list(copy.glob("0/c.*"))) == 5 and max(copied_levels[-1].shape) <= 1024
    with open_image(tmp_path / name) as source:
        for level in range(len(source_levels)):
            np.testing.assert_array_equal(copied_levels[level], source.read(0, 0, 501, 9001, level))
    larger, smaller = copied_levels[-2:]
    height, width = (side // 4 for side in larger.shape[:2])
    means = larger[: 4 * height, : 4 * width].reshape(height, 4, width, 4, 3).mean(axis=(1, 3))
    assert np.abs(smaller[:height, :width] - means).max() <= 0.5 and list_scenes(copy)[0].mpp == 0.5


def test_ome_zarr_package_reads_copy(tmp_path):
    reader, io = map(pytest.importorskip, ("ome_zarr.reader", "ome_zarr.io"))
    image = draw_nuclei(60, 1100)
    copy = ingest(write_image(tmp_path / "a#1.tif", image, mpp=0.5), "z").images["a#1.tif"]
    [node] = reader.Reader(io.parse_url(copy))()
    assert len(node.data) == 2 and node.metadata["channel_names"] == ["red", "green", "blue"]
    np.testing.assert_array_equal(np.moveaxis(node.data[0].compute(), 0, 2), image)


def assert_same_cells(inputs):
    ingest(inputs, "z")
    options = {"segmenter": "watershed", "features": "shape,intensity"}
    original, copied = cellflow.run(inputs, "one", **options), cellflow.run("z", "two", **options)
    renamed = copied.cells.assign(image=copied.cells.image.str.removesuffix(".ome.zarr"))
    assert len(original.cells)
    pd.testing.assert_frame_equal(original.cells, renamed, check_exact=True)


def test_copy_gives_same_cells(tmp_path):
    assert_same_cells(write_archive(tmp_path / "in", crop_count=2, slide_size=300))


def test_copy_exposes_only_source_levels(tmp_path):
    image = draw_nuclei(600, 2100)
    image[:512, :512] = 0
    copy = cellflow.ingest(write_image(tmp_path / "a.tif", image), "z").images["a.tif"]
    with open_image(copy) as source:
        assert source.info.downsamples == (1,) and len(read_levels(copy)) == 2
        np.testing.assert_array_equal(source.read(0, 0, 600, 2100), image)


def test_copy_of_real_slide_gives_same_cells(data):
    assert_same_cells(data / "formats/CMU-1-Small-Region.svs")


def test_copy_omits_label_macro_and_description(tmp_path):
    header = "Aperio Image Library v11\n300x300 (256x256)|MPP = 0.5|Patient = SECRET"
    options = {"metadata": None, "photometric": "rgb"}
    with tifffile.TiffWriter("a.svs") as tiff:
        tiff.write(image := draw_nuclei(300, 300), description=header, tile=(256, 256), **options)
        for kind, subfile in (("", 0), ("label", 1), ("macro", 9)):
            text = f"Aperio Image Library v11\n{kind} 50x40 SECRET"
            tiff.write(np.ones((40, 50, 3), "u1"), description=text, subfiletype=subfile, **options)
    [copy] = ingest("a.svs", "z").images.values()
    written = [path for path in (tmp_path / "z").rglob("*") if path.is_file()]
    assert not any(b"SECRET" in path.read_bytes() for path in written)
    assert len([path for path in written if path.name.startswith("c.")]) == 1
    np.testing.assert_array_equal(read_levels(copy), [image])


def test_only_new_or_changed_files_are_copied(tmp_path):
    directory = write_archive(tmp_path / "in", crop_count=2, slide_count=0)
    assert len(ingest(directory, "z").copied) == 2
    before = read_shard_mtimes(tmp_path / "z")
    assert not ingest(directory.rename(tmp_path / "moved"), "z").copied
    assert read_shard_mtimes(tmp_path / "z") == before
    write_image(
        (tmp_path / "moved").rename(directory) / "crop001.png", image := draw_nuclei(50, 50)
    )
    other = write_image(tmp_path / "more/a.png", image).parent
    result = ingest([directory, other], "z")
    assert result.copied == ["crop001.png", "more/a.png"]
    np.testing.assert_array_equal(read_levels(result.images["crop001.png"]), [image])


def test_unrelated_target_is_not_replaced(tmp_path):
    ingest(write_image(tmp_path / "one/a.png", draw_nuclei(50, 50)), "z")
    write_image(tmp_path / "z/b.png.ome.zarr/own.png", draw_nuclei(50, 50))
    inputs = [write_image(tmp_path / f"two/{name}.png", draw_nuclei(60, 60)) for name in "ab"]
    failures = ingest(inputs, "z").failures
    assert "another file" in failures["a.png"] and "not written by cellflow" in failures["b.png"]
    assert list_scenes(tmp_path / "z/a.png.ome.zarr")[0].height == 50
    cellflow.run("two", "out", segmenter="watershed", features=())
    with pytest.raises(CellflowError, match="is a run directory"):
        ingest("two", "out")


def test_exit_statuses(tmp_path):
    directory = write_archive(tmp_path / "in", crop_count=1, slide_size=600)
    (directory / "empty.png").touch()
    with tifffile.TiffFile(slide := directory / "slide0.tif") as tiff, slide.open("r+b") as file:
        os.pwrite(file.fileno(), bytes(50), tiff.pages[0].dataoffsets[4])
    result = CliRunner().invoke(main, ["ingest", "in", "--out", "z"], catch_exceptions=False)
    assert result.exit_code == 1 and "1 images copied, 2 failed" in result.stdout
    assert "slide0.tif: the tile at" in result.stderr and "empty.png" in result.stderr
    assert [file.name for file in list_input(tmp_path / "z").files] == ["crop000.png.ome.zarr"]
    for line, status in (("in/crop000.png --out z", 0), ("nowhere --out z", 2)):
        assert CliRunner().invoke(main, ["ingest", *line.split()]).exit_code == status


def test_killed_ingest_resumes_and_exposes_no_partial_copy(tmp_path, monkeypatch):
    image = np.tile(draw_nuclei(101, 211), (4, 200, 1))
    write_image(tmp_path / "a.tif", image, mpp=0.5)
    process = start_cli("ingest", "a.tif", "--out", "z", "--workers", 2)
    try:
        wait_until(lambda: len(list(tmp_path.glob("z/.ingest/.cellflow/work/*/*/0/c.*"))) > 1)
    finally:
        process.kill()
        process.join()
    with pytest.raises(CellflowError, match="found no images"):
        cellflow.run("z", "out")
    finished = len(list(tmp_path.glob("z/.ingest/.cellflow/work/*/*/0/c.*")))
    written, write = [], pixels.ImagePyramid.write_shard
    monkeypatch.setattr(
        pixels.ImagePyramid, "write_shard", lambda *arguments: written.append(write(*arguments))
    )
    copy = ingest("a.tif", "z").images["a.tif"]
    assert len(written) <= len(list(copy.glob("0/c.*"))) - finished
    np.testing.assert_array_equal(read_levels(copy)[0], image)
