import numpy as np
import pytest
import zarr
from numpy.testing import assert_array_equal

from cellflow.readers.opening import list_scenes, open_image
from cellflow.stages import RGB, ImageError


@pytest.fixture(params=[2, 3], ids=["0.4", "0.5"])
def root(tmp_path, request):
    return zarr.open_group(tmp_path / "a.zarr", mode="w", zarr_format=request.param)


def set_ome_attributes(group, **attributes):
    group.attrs.update({"ome": attributes} if group.metadata.zarr_format == 3 else attributes)


def write_multiscale(group, array, axes, name="", **attributes):
    datasets = []
    for step in 1, 2:
        chunks = tuple(64 if axis in "yx" else 2 for axis in axes)
        group.create_array(str(step), data=array[..., ::step, ::step], chunks=chunks)
        scale = {"type": "scale", "scale": [500 * step if axis in "yx" else 1 for axis in axes]}
        datasets.append({"path": str(step), "coordinateTransformations": [scale]})
    described = [{"name": axis, "unit": "nanometer"} for axis in axes]
    pyramid = {"name": name, "axes": described, "datasets": datasets}
    set_ome_attributes(group, multiscales=[pyramid], **attributes)
    return group.store.root


def test_times_channels_z_and_levels(root, fluorescence_image, read_image):
    stack = np.stack([np.roll(fluorescence_image, 9 * n) for n in range(12)]).reshape(
        2, 2, 3, 200, 300
    )
    path = write_multiscale(
        root, stack, "tczyx", omero={"channels": [{"label": "GFP"}, {"label": "DAPI"}]}
    )
    first, second = list_scenes(path)
    assert (first.scene, second.scene, first.channels) == ("t0", "t1", ("GFP", "DAPI"))
    assert (first.mpp, first.downsamples, first.tiled) == (0.5, (1, 2), True)
    projected = stack[1].max(axis=1).transpose(1, 2, 0)
    assert_array_equal(read_image(path, "t1", level=1), projected[::2, ::2])
    with open_image(path, "t1") as source:
        assert_array_equal(source.read(70, 250, 90, 90), projected[70:160, 250:])


def test_unwritten_rgb_chunk_is_white(root, brightfield_image, read_image):
    image = brightfield_image.copy()
    image[64:128, :128] = 0
    path = write_multiscale(root, image.transpose(2, 0, 1), "cyx")
    image[64:128, :128] = 255
    assert list_scenes(path)[0].channels == RGB
    assert_array_equal(read_image(path), image)


def test_wells_and_fields(root, fluorescence_image, read_image):
    set_ome_attributes(root, plate={"wells": [{"path": "A/1"}, {"path": "A/10"}]})
    for number in 1, 10:
        well = root.require_group(f"A/{number}")
        set_ome_attributes(well, well={"images": [{"path": "0"}, {"path": "1"}]})
        for field in 0, 1:
            path = write_multiscale(
                well.create_group(str(field)), fluorescence_image + number + field, "yx"
            )
    assert [info.scene for info in list_scenes(path)] == ["A1_f0", "A1_f1", "A10_f0", "A10_f1"]
    assert_array_equal(read_image(path, "A10_f1")[..., 0], fluorescence_image + 11)


def test_bioformats2raw_label_is_skipped(root, brightfield_image, read_image):
    set_ome_attributes(root, **{"bioformats2raw.layout": 3})
    write_multiscale(root.create_group("0"), brightfield_image.transpose(2, 0, 1), "cyx")
    path = write_multiscale(
        root.create_group("1"), brightfield_image[:150].transpose(2, 0, 1), "cyx", "label image"
    )
    assert [info.scene for info in list_scenes(path)] == [""]
    assert_array_equal(read_image(path), brightfield_image)


def test_corrupt_chunk_is_refused(root, fluorescence_image, read_image):
    path = write_multiscale(root, fluorescence_image, "yx")
    chunk = next(file for file in (path / "1").rglob("*0") if file.is_file())
    chunk.write_bytes(chunk.read_bytes()[:10])
    with pytest.raises(ImageError, match=r"chunk .* corrupt"):
        read_image(path)


def test_oversized_array_is_refused(root, fluorescence_image):
    path = write_multiscale(root, fluorescence_image, "yx")
    root.create_array("1", shape=(10**7, 10**7), chunks=(64, 64), dtype="u2", overwrite=True)
    with pytest.raises(ImageError, match="over the limit"):
        list_scenes(path)


def test_plain_zarr_is_refused(root):
    with pytest.raises(ImageError, match="no OME-Zarr metadata"):
        list_scenes(root.store.root)


@pytest.mark.parametrize("axes", ["cyx", "tczyx"])
@pytest.mark.parametrize("is_sequence", [False, True])
def test_version_0_6(tmp_path, brightfield_image, read_image, axes, is_sequence):
    from ome_zarr_models.v06.multiscales import Multiscale

    types = {"t": "time", "c": "channel"}
    described = [{"name": a, "type": types.get(a, "space")} for a in axes]
    for axis in described[-2:]:
        axis["unit"] = "micrometer"
    transform = {"type": "scale", "scale": [0.25 if axis in "yx" else 1 for axis in axes]}
    if is_sequence:
        translation = {"type": "translation", "translation": [0] * len(axes)}
        transform = {"type": "sequence", "transformations": [transform, translation]}
    transform |= {"input": {"path": "0"}, "output": {"name": "physical"}}
    multiscale = {
        "coordinateSystems": [{"name": "physical", "axes": described}],
        "datasets": [{"path": "0", "coordinateTransformations": [transform]}],
    }
    Multiscale.model_validate(multiscale)
    attributes = {"ome": {"version": "0.6", "multiscales": [multiscale]}}
    array = brightfield_image.transpose(2, 0, 1)
    group = zarr.create_group(tmp_path / "a.zarr", attributes=attributes)
    group.create_array("0", data=array if axes == "cyx" else array[None, :, None])
    assert list_scenes(tmp_path / "a.zarr")[0].mpp == 0.25
    assert_array_equal(read_image(tmp_path / "a.zarr"), brightfield_image)


def test_huge_array_needs_some_stored_chunks(root, fluorescence_image):
    path = write_multiscale(root, fluorescence_image, "yx")
    array = root.create_array(
        "1", shape=(400_000,) * 2, chunks=(1024,) * 2, dtype="u1", overwrite=True
    )
    with pytest.raises(ImageError, match="stores only 0"):
        list_scenes(path)
    array[:4096, :4096] = 1
    assert list_scenes(path)[0].height == 400_000
