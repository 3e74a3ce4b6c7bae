import numpy as np
import pytest
import zarr
from ome_zarr_models.v05.image import Image
from ome_zarr_models.v05.image_label import ImageLabel
from support.images import draw_nuclei, write_archive, write_image
from support.runs import run_cli

import cellflow
from cellflow.readers.opening import open_image
from cellflow.runner.keep_pixels import keep_pixels
from cellflow.runner.options import RunOptions
from cellflow.runner.planning.inputs import list_inputs

pytestmark = pytest.mark.slow


@pytest.fixture
def input_directory(tmp_path):
    write_image(tmp_path / "in/sub/slide.tif", draw_nuclei(90, 2100), mpp=0.25)
    return write_archive(tmp_path / "in", crop_count=3, slide_count=0)


def run_and_keep(input_directory, **options):
    out, options = input_directory.parent / "out", {"features": (), **options}
    run = cellflow.run(input_directory, out, segmenter="watershed", tile_size=512, **options)
    assert keep_pixels(run.directory, list_inputs([input_directory], out), RunOptions()) == {}
    for name, (_, record) in run.finished.items():
        group = zarr.open_group(out / f"pixels/{name}.ome.zarr", mode="r")
        for layer in Image.from_zarr(group).labels.ome_attributes.labels:
            ImageLabel.from_zarr(group[f"labels/{layer}"])
            np.testing.assert_array_equal(group[f"labels/{layer}/0"], run.labels(name, layer))
        if (input_directory / name).exists():
            with open_image(input_directory / name) as source:
                pixels = source.read(0, 0, record.height, record.width)
            np.testing.assert_array_equal(np.moveaxis(group["0"][:], 0, 2), pixels)
    return {str(p.relative_to(out)): p.stat().st_mtime_ns for p in out.glob("pixels/**/c.*")}


def list_changed_shards(before, after):
    return {name for name in after if before.get(name) != after[name]}


def test_only_changed_pixels_and_labels_are_copied(input_directory):
    first = run_and_keep(input_directory)
    assert run_and_keep(input_directory, features="shape") == first
    second = run_and_keep(input_directory, settings={"watershed.expand_px": 3})
    assert list_changed_shards(first, second) == {name for name in second if "/labels/" in name}
    write_image(input_directory / "crop001.png", draw_nuclei(70, 70))
    (input_directory / "crop002.png").unlink()
    third = run_and_keep(input_directory, settings={"watershed.expand_px": 3})
    assert {name.split("/")[1] for name in list_changed_shards(second, third)} == {
        "crop001.png.ome.zarr"
    }


def test_labels_of_failed_and_copies_of_pruned_images_are_removed(input_directory):
    run_and_keep(input_directory)
    out = input_directory.parent / "out"
    (input_directory / "crop000.png").write_bytes(b"not an image")
    (input_directory / "crop001.png").unlink()
    run_and_keep(input_directory)
    assert not (out / "pixels/crop000.png.ome.zarr/labels").exists()
    run_cli("prune", out)
    run_and_keep(input_directory)
    assert not (out / "pixels/crop001.png.ome.zarr").exists()


def test_ome_zarr_package_reads_image_and_labels(input_directory):
    reader, io = map(pytest.importorskip, ("ome_zarr.reader", "ome_zarr.io"))
    run_and_keep(input_directory)
    nodes = reader.Reader(
        io.parse_url(input_directory.parent / "out/pixels/sub/slide.tif.ome.zarr")
    )()
    image, labels, *_ = (node for node in nodes if node.data)
    assert [level.shape[1:] for level in image.data] == [level.shape for level in labels.data]
    assert labels.data[0].max().compute() > 100
