"""Images whose channels are separate files: plates, index files and manifest rows."""

import numpy as np
import pytest
import tifffile
from numpy.testing import assert_array_equal
from support.images import draw_nuclei, generate_centres

import cellflow
from cellflow.readers.channel_files import list_channels
from cellflow.readers.discovery import list_input
from cellflow.readers.manifest import read_manifest
from cellflow.readers.opening import list_scenes
from cellflow.readers.signatures import compute_signature
from cellflow.stages import ImageError

GUID = "{0}E94C24B-45E4-450A-9919-257C714278F7"
LAYOUTS = {
    "imagexpress": ("plate 1_B07_s{site}_w{0}" + GUID + ".tif", ("w1", "w2", "w3")),
    "imagexpress export": ("plate_B07_s{site}_w{0}.TIF", ("w1", "w2", "w3")),
    "operetta": ("r02c07f0{site}p01-ch{0}sk1fk1fl1.tiff", ("ch1", "ch2", "ch3")),
    "yokogawa": ("p_B07_T0001F00{site}L01A0{0}Z01C0{0}.tif", ("C01", "C02", "C03")),
    "cellomics": ("MFGTMP_150_B07f0{site}d{0}.TIF", ("d1", "d2", "d3")),
}


def write_planes(directory, template, image, site=1):
    directory.mkdir(parents=True, exist_ok=True)
    paths = [directory / template.format(number, site=site) for number in (1, 2, 3)]
    for number, path in enumerate(paths, 1):
        tifffile.imwrite(path, image // number)
    return paths


@pytest.mark.parametrize("layout", LAYOUTS)
def test_plate_field_is_one_image(tmp_path, fluorescence_image, read_image, layout):
    template, channels = LAYOUTS[layout]
    fields = [write_planes(tmp_path, template, fluorescence_image + site, site) for site in (1, 2)]
    listing = list_input(tmp_path)
    assert listing.columns == ("well", "site")
    assert [(file.name, file.values) for file in listing.files] == [
        (fields[0][0].name, ("B07", "1")),
        (fields[1][0].name, ("B07", "2")),
    ]
    assert list_input(fields[1][2]).files == listing.files[1:]
    assert list_scenes(fields[1][0])[0].channels == channels
    expected = np.dstack([(fluorescence_image + 2) // number for number in (1, 2, 3)])
    assert_array_equal(read_image(fields[1][0]), expected)
    before = [compute_signature(file.path) for file in listing.files]
    tifffile.imwrite(fields[1][2], fluorescence_image[:9])
    after = [compute_signature(file.path) for file in listing.files]
    assert before[0] == after[0] and before[1] != after[1]
    with pytest.raises(ImageError, match="300 x 9 uint16"):
        list_scenes(fields[1][0])


def test_real_imagexpress_plate(data):
    [file] = list_input(data / "faults/plate").files
    [info] = list_scenes(file.path)
    assert (file.values, info.mpp, info.height) == (("E07", "1"), 1.3668, 512)
    assert info.channels == ("w1", "w2", "w3")  # all three were taken with one filter


def test_operetta_index_and_z_planes(tmp_path, fluorescence_image, read_image):
    for z, image in enumerate([fluorescence_image, fluorescence_image[::-1]], 1):
        paths = write_planes(tmp_path, f"r02c07f01p0{z}-ch{{0}}sk1fk1fl1.tiff", image)
    entries = "".join(
        f"<Image><ChannelID>{number}</ChannelID><ChannelName>{name}</ChannelName>"
        '<ImageResolutionX Unit="m">6.5E-07</ImageResolutionX></Image>'
        for number, name in enumerate(["Alexa 488", "HOECHST 33342", "Cy5"], 1)
    )
    (tmp_path / "Index.idx.xml").write_text(
        f'<Data xmlns="urn:x"><Images>{entries}</Images></Data>'
    )
    [file] = list_input(tmp_path).files
    [info] = list_scenes(paths[0])
    assert (info.channels[1], info.mpp) == ("HOECHST 33342", pytest.approx(0.65))
    expected = np.maximum(fluorescence_image, fluorescence_image[::-1])
    assert_array_equal(read_image(file.path)[..., 0], expected)


def test_yokogawa_pixel_size(tmp_path, fluorescence_image):
    paths = write_planes(tmp_path, LAYOUTS["yokogawa"][0], fluorescence_image)
    (tmp_path / "MeasurementDetail.mrf").write_text(
        '<b:Detail xmlns:b="urn:x"><b:MeasurementChannel b:Ch="1" '
        'b:HorizontalPixelDimension="0.325" b:VerticalPixelDimension="0.325"/></b:Detail>'
    )
    assert list_scenes(paths[0])[0].mpp == 0.325


def test_similar_names_are_not_joined(tmp_path, brightfield_image, fluorescence_image):
    write_planes(tmp_path, "P01_w{0}.tif", brightfield_image)
    write_planes(tmp_path, "mouse_w{0}.tif", fluorescence_image)
    listing = list_input(tmp_path)
    assert (len(listing.files), listing.columns) == (6, ())


def test_manifest_rows_of_one_field_are_merged(tmp_path, fluorescence_image):
    paths = write_planes(tmp_path, LAYOUTS["cellomics"][0], fluorescence_image)
    rows = [f"{path.name},drug,{stain}" for path, stain in zip(paths, "abc", strict=True)]
    (tmp_path / "m.csv").write_text("\n".join(["image,treatment,stain", *rows]))
    [file] = list_input(tmp_path / "m.csv").files
    assert file.values == ("drug", "a;b;c", "B07", "1")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.ndpis", "[Image Set]\r\nNoImages=2\r\nImage0=a-DAPI.svs\r\nImage1=a-FITC.svs\r\n"),
        (
            "a.afi",
            "<ImageList><Image><Path>D:\\scans\\a-DAPI.svs</Path></Image>"
            "<Image><Path>a-FITC.svs</Path></Image></ImageList>",
        ),
    ],
)
def test_index_file_is_one_image(tmp_path, fluorescence_image, read_image, name, text):
    grey = (fluorescence_image // 16).astype(np.uint8)
    tifffile.imwrite(tmp_path / "a-DAPI.svs", np.dstack([0 * grey, 0 * grey, grey]))
    tifffile.imwrite(tmp_path / "a-FITC.svs", np.dstack([0 * grey, grey // 2, 0 * grey]))
    (tmp_path / name).write_text(text)
    assert [file.name for file in list_input(tmp_path).files] == [name]
    assert list_scenes(tmp_path / name)[0].channels == ("DAPI", "FITC")
    assert_array_equal(read_image(tmp_path / name), np.dstack([grey, grey // 2]))


@pytest.mark.slow
@pytest.mark.parametrize("tile_size", [None, 64])
def test_manifest_joins_any_files(tmp_path, tile_size):
    dna = 255 - draw_nuclei(130, 130)[..., 1]
    for name, image in {"marker/a&b.tif": np.full_like(dna, 7), "dna/x.tif": dna}.items():
        (tmp_path / name).parent.mkdir()
        tifffile.imwrite(tmp_path / name, image)
    (tmp_path / "m.csv").write_text(
        "image,Channel: CD3,channel:DAPI,mpp,patient\n"
        "field 1,marker/a&b.tif,dna/x.tif,0.5,P1\n"
        "field 2,marker/a&b.tif,dna/missing.tif,0.5,P2\n"
    )
    options = {"pipeline": "fluorescence", "segmenter": "watershed", "features": "intensity"}
    options["settings"] = {"intensity.channels": "CD3"}
    run = cellflow.run(tmp_path / "m.csv", tmp_path / "out", tile_size=tile_size, **options)
    assert list(run.images.status) == ["done", "failed"] and "missing.tif" in run.images.error[1]
    assert set(run.cells.image) == {"field 1"} and len(run.cells) == len(generate_centres(130, 130))
    assert (run.cells.filter(regex="(?i)nucleus_cd3_mean").to_numpy() == 7).all(axis=0).any()
    copies = cellflow.ingest(tmp_path / "m.csv", tmp_path / "copies").images
    assert list_scenes(copies["field 1"])[0].channels == ("CD3", "DAPI")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("image,channel_DAPI\nf1,a.tif", "line 2: .* column 'channel_DAPI' .* 'channel:DAPI'"),
        ("image,channel:DAPI,channel: dapi\nf1,a.tif,b.tif", "two columns for the channel 'dapi'"),
        ("image,channel:DAPI\nf1,a.tif\nf1,b.tif", "line 3: the image 'f1' is also on line 2"),
    ],
)
def test_mistyped_channel_columns_are_named(tmp_path, text, message):
    (tmp_path / "m.csv").write_text(text)
    with pytest.raises(cellflow.CellflowError, match=message):
        read_manifest(tmp_path / "m.csv")


def test_missing_channel_file_may_be_written_as_na(tmp_path):
    (tmp_path / "m.csv").write_text("image,channel:DAPI,channel:CD3\nf1,a.tif,N/A")
    [file] = read_manifest(tmp_path / "m.csv").files
    assert [channel.name for channel in list_channels(file.path)] == ["DAPI"]
