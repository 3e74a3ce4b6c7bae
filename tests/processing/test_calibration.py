"""The same specimen gives the same results, however it was scanned or saved."""

import json
from dataclasses import replace

import cv2
import numpy as np
import pytest
import tifffile
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st
from support.images import write_image
from support.stains import add_camera_noise, draw_field, render_ki67, render_stains, write_channels

import cellflow
from cellflow.arrays.grid import Grid
from cellflow.cli import main
from cellflow.errors import ImageError
from cellflow.pipeline.config import StageConfig
from cellflow.pipeline.model import Model
from cellflow.pipeline.selection import choose_pipeline
from cellflow.processing.image_stats import ImageStats, compute_image_stats
from cellflow.processing.resampled_image import ResampledImage
from cellflow.readers.sources import ArraySource

pytestmark = pytest.mark.slow

LABELS, SIGNAL = draw_field()
KI67, DNA = render_ki67(LABELS, SIGNAL), add_camera_noise(1000 * SIGNAL)
Y, X = np.indices(SIGNAL.shape)
ENCODINGS = {
    "8 bits": lambda rgb: rgb,
    "10 bits": lambda rgb: rgb.astype(np.uint16) << 2,
    "12 bits": lambda rgb: np.rint(rgb * (4095 / 255)).astype(np.uint16),
    "14 bits": lambda rgb: rgb.astype(np.uint16) << 6,
    "16 bits": lambda rgb: rgb * np.uint16(257),
    "float": lambda rgb: rgb / np.float32(255),
}


def write_rgb(path, pixels):
    metadata = {"PhysicalSizeX": 0.5, "PhysicalSizeY": 0.5}
    path.parent.mkdir(parents=True, exist_ok=True)
    tifffile.imwrite(path, pixels, photometric="rgb", ome=True, metadata=metadata)
    return path


def compute_stats(pixels, preset="histology", mpp=0.5, file_mpp=None):
    pipeline = choose_pipeline(preset, features=[])
    grid = Grid.from_mpp(*pixels.shape[:2], mpp, pipeline.working_mpp)
    return compute_image_stats(
        ResampledImage(ArraySource(pixels), grid), pipeline, file_mpp=file_mpp
    )


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """A model whose classes differ only in darkness, so that any intensity shift changes them."""
    directory = tmp_path_factory.mktemp("training")
    for seed in range(4):
        for name, density in ("pale", 0.45), ("dark", 0.6):
            write_rgb(
                directory / name / f"{seed}.tif", render_stains(density * draw_field(4, seed)[1])
            )
    path = tmp_path_factory.mktemp("model") / "darkness.model"
    rows = [
        f"{image.relative_to(directory)},{x},{y},{image.parent.name}"
        for image in directory.glob("*/*.tif")
        for y in range(16, 128, 32)
        for x in range(16, 128, 32)
    ]
    (directory / "labels.csv").write_text("\n".join(["image,x,y,class", *rows]))
    options = {"features": "intensity", "classifier": "elm"}
    cellflow.train(directory / "labels.csv", path, folds=0, **options)
    return path


def render_two_classes():
    return render_stains(np.where(Y < 64, 0.6, 0.45) * SIGNAL)


def test_default_network_finds_every_nucleus_beside_padding():
    pixels = np.pad(render_two_classes(), ((2, 23), (2, 23), (0, 0)))
    assert len(cellflow.find_cells(pixels, "histology", 0.5)) == 36


@settings(max_examples=8, deadline=None)
@given(
    encoding=st.sampled_from(list(ENCODINGS)),
    padding=st.tuples(st.integers(0, 50), st.integers(0, 50)),
    fill=st.sampled_from([0, 255]),
    tint=st.sampled_from([(1, 1, 1), (0.92, 0.82, 0.68), (0.7, 0.7, 0.72), (0.8, 0.9, 1)]),
)
def test_cells_and_classes_are_invariant(tmp_path_factory, model, encoding, padding, fill, tint):
    directory = tmp_path_factory.mktemp("invariance")
    pixels = np.rint(render_two_classes() * tint).astype(np.uint8)
    pixels = np.pad(pixels, (padding, padding, (0, 0)), constant_values=fill)
    path = write_rgb(directory / "a.tif", ENCODINGS[encoding](pixels))
    cells = cellflow.run(path, directory / "out", model=model).cells
    y, x = (np.rint(cells[axis] - padding[0]).astype(int) for axis in "yx")
    assert sorted(LABELS[y, x]) == list(range(1, 37))
    assert cells["class"].tolist() == np.where(y < 64, "dark", "pale").tolist()


def test_a_model_without_calibration_gives_equal_values_at_any_bit_depth(tmp_path, model):
    stored = Model.load(model)
    card = replace(
        stored.card, calibration=None, pipeline=stored.card.pipeline | {"white_balance": False}
    )
    for name, encode in ENCODINGS.items():
        write_rgb(tmp_path / f"in/{name}.tif", encode(render_two_classes()))
    outlier = ENCODINGS["12 bits"](render_two_classes())
    outlier[0, 0] = 4200
    write_rgb(tmp_path / "in/outlier.tif", outlier)
    result = cellflow.run(tmp_path / "in", tmp_path / "out", model=replace(stored, card=card))
    means = result.cells.nucleus_grey_mean.to_numpy().reshape(7, 36)
    assert (means[:6] == means[0]).all()
    np.testing.assert_allclose(means[6], means[0], 0.01)
    assert sorted(result.images.bit_depth.dropna()) == [8, 10, 12, 12, 14, 16]


def test_dab_is_measured_against_white_and_only_where_it_can_be(tmp_path):
    carbon = np.zeros_like(SIGNAL)
    for y, x in np.argwhere(np.ones((5, 5)))[::3].tolist():
        cv2.circle(carbon, (32 * x + 32, 32 * y + 32), 6, 1, -1)
    carbon = cv2.GaussianBlur(carbon, (0, 0), 0.8)
    images = {
        "brown": render_ki67(LABELS, SIGNAL, white=(225, 175, 148)),
        "carbon": render_stains(0.5 * SIGNAL, pigment=carbon),
        "carbon_ki67": render_ki67(LABELS, SIGNAL, pigment=carbon),
        "eosin": render_stains(0.6 * SIGNAL, eosin=0.3 * (Y > 10)),
    }
    for name, pixels in images.items():
        write_rgb(tmp_path / f"in/{name}.tif", pixels)
    table = cellflow.run(tmp_path / "in", tmp_path / "out", features="dab").images
    assert table.cells.tolist() == [36] * 4
    np.testing.assert_array_equal(table.nucleus_dab_positive_share, [0.25, 0, 0.25, np.nan])


def test_dab_of_version_1_keeps_its_results_and_its_fingerprint():
    parameters = {"regions": ["nucleus"], "channel": "dab", "thresholds": [0.2, 0.4, 0.6]}
    config = StageConfig.restore(
        "extractor", {"name": "dab", "version": 1, "parameters": parameters}
    )
    assert (config.version, config.get_result_parameters()) == (1, parameters)
    assert StageConfig.restore("extractor", config.describe()) == config
    brown = render_ki67(LABELS, SIGNAL, white=(225, 175, 148))
    for calibrated, expected in (False, 1), (True, 0.25):
        table = cellflow.measure(brown, LABELS, "dab", settings={"dab.calibrated": calibrated})
        assert table.nucleus_dab_positive.mean() == expected


def test_the_pipeline_follows_the_images_and_a_contradiction_fails(tmp_path):
    for name in "abc":
        write_channels(tmp_path / f"in/{name}.ome.tif", {"DAPI": DNA})
    write_rgb(tmp_path / "in/stained.tif", KI67)
    table = cellflow.run(tmp_path / "in", tmp_path / "out").images
    assert table.cells.tolist() == [36, 36, 36, 0]
    assert table.nuclear_channel[0] == "DAPI"
    assert "--pipeline histology" in table.error[3]
    assert len(cellflow.find_cells(DNA)) == 36
    with pytest.raises(ImageError, match="--pipeline fluorescence"):
        cellflow.find_cells(DNA, "histology")


def test_inspect_shows_the_calibration(tmp_path):
    path = write_channels(tmp_path / "a.ome.tif", {"CD3": DNA // 2, "Ir191": DNA})
    description = json.loads(CliRunner().invoke(main, ["inspect", str(path), "--json"]).output)
    assert (description["nuclear_channel"], description["pipeline"]) == ("Ir191", "fluorescence")
    path = write_rgb(tmp_path / "b.tif", ENCODINGS["10 bits"](KI67))
    assert "bit depth   10" in CliRunner().invoke(main, ["inspect", str(path)]).output


@pytest.mark.parametrize(
    ("mpp", "file_mpp", "message"),
    [
        (500, 500, "impossible"),
        (0.002, None, "impossible"),
        (0.05, 0.05, "impossible"),
        (0.2, 0.5, "contradicts"),
    ],
)
def test_wrong_pixel_sizes_fail(mpp, file_mpp, message):
    with pytest.raises(ImageError, match=message):
        compute_stats(KI67, mpp=mpp, file_mpp=file_mpp)


def test_a_pixel_size_that_corrects_the_file_passes():
    assert compute_stats(KI67, mpp=0.5, file_mpp=0.1).scale == 1


def test_images_are_resampled_to_the_scale_of_a_model_in_pixels(tmp_path):
    def render_field(seed, pitch):
        rows = [draw_field(4, seed, radius * pitch / 32, pitch)[1] for radius in (8, 5.5)]
        return render_stains(0.6 * np.vstack(rows))

    rows = ["image,x,y,class"]
    for seed in range(3):
        write_image(tmp_path / f"{seed}.png", render_field(seed, 64))
        centres = np.argwhere(np.ones((8, 4))) * 64 + 32
        rows += [f"{seed}.png,{x},{y},{'large' if y < 256 else 'small'}" for y, x in centres]
    (tmp_path / "labels.csv").write_text("\n".join(rows))
    path, model = write_image(tmp_path / "half.png", render_field(7, 32)), tmp_path / "size.model"
    cellflow.train(tmp_path / "labels.csv", model, features="shape", classifier="elm", folds=0)
    cellflow.run(path, tmp_path / "out", features="shape")  # masks that must not be reused
    result = cellflow.run(path, tmp_path / "out", model=model)
    assert result.cells["class"].tolist() == ["large"] * 16 + ["small"] * 16
    assert "resampled by 2" in result.images.note[0]


def rotate_image(plane):
    return cv2.warpAffine(np.pad(plane, 40), cv2.getRotationMatrix2D((136, 136), 30, 1), (272, 272))


@pytest.mark.parametrize(
    ("plane", "expected"),
    [
        (np.pad(add_camera_noise(400 * SIGNAL, offset=2000), (0, 30)), 36),
        (np.pad(DNA, 20, constant_values=65535), 36),
        (rotate_image(add_camera_noise(400 * SIGNAL, offset=2000)), 36),
        (np.where(np.random.default_rng(0).random(DNA.shape) < 0.005, 4095, DNA).astype("u2"), 36),
        (add_camera_noise(400 * SIGNAL + 20 * X + 0.05 * Y**2), 36),
        (np.where((X > 185) | (X * Y % 501 == 7), np.nan, DNA), 36),
        (add_camera_noise(600 - 0.005 * ((X - 96) ** 2 + (Y - 96) ** 2)), 0),
        (
            add_camera_noise(
                200
                + 400 * cv2.GaussianBlur(np.random.default_rng(0).normal(size=X.shape), (0, 0), 5)
            ),
            0,
        ),
    ],
    ids=["border", "bright frame", "rotated", "hot", "slope", "nan", "vignette", "mottle"],
)
def test_invalid_pixels_and_empty_wells(plane, expected):
    assert len(cellflow.find_cells(plane, "fluorescence", 0.5)) == expected


def test_invalid_pixels_are_left_out_of_statistics(tmp_path):
    plane = np.where((X + 3 * Y) % 37 == 0, np.nan, DNA).astype(np.float32)
    result = cellflow.run(write_channels(tmp_path / "a.ome.tif", {"DAPI": plane}), tmp_path / "out")
    labels = np.asarray(result.labels("a.ome.tif"))
    expected = [np.nanmean(plane[labels == label]) for label in range(1, 37)]
    np.testing.assert_allclose(result.cells.nucleus_dapi_mean, expected, 1e-5)
    np.testing.assert_allclose(
        cellflow.measure(plane, labels, "intensity").nucleus_grey_mean, expected, 1e-5
    )
    assert result.images.note[0] == "corrected for NaN"


def test_corrections_do_not_depend_on_the_tiling():
    plane = add_camera_noise(400 * SIGNAL + 20 * X, offset=2000)
    plane[::13, ::17] = 65535
    plane = np.pad(plane, (0, 30))
    stats = ImageStats.from_bytes(compute_stats(plane, "fluorescence").to_bytes())
    assert len(stats.calibration.summary["corrected"]) == 3
    image = ResampledImage(ArraySource(plane), Grid(*plane.shape, None))
    image.configure(stats.calibration.correction, 1)
    whole = image.read_pixels(image.grid.box)
    for tile in image.grid.box.split_into_tiles(52):
        np.testing.assert_array_equal(image.read_pixels(tile), whole[tile.to_slices()])


@pytest.mark.parametrize("repeats", [1, 11], ids=["field", "slide"])
def test_specimen_area(repeats):
    walls = cv2.GaussianBlur(np.maximum((Y + 20) % 64 < 3, (X + 30) % 64 < 3) * 1.0, (0, 0), 0.8)
    fat, pale = render_stains(0 * walls, eosin=0.35 * walls), render_stains(0.15 * SIGNAL)
    for tissue in (fat, pale):
        tissue = np.tile(tissue, (repeats, repeats, 1))
        assert compute_stats(tissue).tissue_fraction > 0.9
        half = np.hstack([tissue, np.full_like(tissue, 243)])
        assert compute_stats(half).tissue_fraction == pytest.approx(0.5, abs=0.12)
    ink = np.full((192 * repeats, 192 * repeats, 3), 243, np.uint8)
    cv2.line(
        ink, (0, 96 * repeats), (len(ink), 80 * repeats), (30, 60, 190), min(110 * repeats, 800)
    )
    assert compute_stats(cv2.GaussianBlur(ink, (0, 0), 4)).tissue_fraction < 0.02


def test_every_marker_is_measured_with_one_schema(tmp_path):
    write_channels(tmp_path / "in/a.ome.tif", {"DAPI": DNA, "CD3": DNA // 2})
    first = cellflow.run(tmp_path / "in", tmp_path / "out").cells
    write_channels(tmp_path / "in/b.ome.tif", {"cd3": DNA // 4, "Hoechst": DNA, "PD-1": DNA // 8})
    result = cellflow.run(tmp_path / "in", tmp_path / "out")
    a, b = (result.cells[result.cells.image == name] for name in ("a.ome.tif", "b.ome.tif"))
    assert result.status["tiles"]["computed"] == 1
    np.testing.assert_array_equal(a.cell_cd3_mean, first.cell_cd3_mean)
    np.testing.assert_allclose(b.nucleus_cd3_mean, b.nucleus_nuclear_mean / 4, 0.01)
    assert a.cell_pd_1_mean.isna().all() and b.cell_dapi_mean.isna().all()
    assert b.cell_pd_1_mean.notna().all()
    assert cellflow.run(tmp_path / "in", tmp_path / "out").cells.equals(result.cells)


def test_all_channels_of_an_array():
    pixels, options = np.dstack([DNA, DNA // 2]), {"intensity.channels": "all"}
    table = cellflow.measure(pixels, LABELS, "intensity", settings=options)
    np.testing.assert_allclose(table.nucleus_channel0_mean, 2 * table.nucleus_channel1_mean, 0.01)


@pytest.mark.parametrize("name", ["E34", "G01", "J02"])
def test_histone_channel_of_dense_tissue_is_found_in_any_position(data, name):
    pixels = np.roll(np.dstack(tifffile.imread(data / f"multiplex/{name}_imc.tiff")), 2, axis=2)
    assert compute_stats(pixels, "fluorescence", mpp=1).appearance.nuclear == 2
