"""Invariants of all extractors."""

import re
from pathlib import Path

import numpy as np
import pytest
from pydantic import ValidationError
from skimage.segmentation import expand_labels

from cellflow import features
from cellflow.errors import CellflowError, ImageError
from cellflow.features import intensity
from cellflow.features.embedding import Embedding
from cellflow.plugins import registry
from cellflow.stages import Cells, Masks, Patch

NAMES = [offer.name for offer in features.cellflow_stages()]
REGIONS = ("nucleus", "cytoplasm", "cell")
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def build_extractor(name, **options):
    return registry.find_stage("extractor", name).load()(**{"regions": REGIONS, **options})


@pytest.fixture(params=[*NAMES, "gabor-blocks"])
def extractor(request):
    return (
        build_extractor("gabor", blocks=2)
        if request.param == "gabor-blocks"
        else build_extractor(request.param)
    )


def make_rgb_patch(image):
    return Patch.of(np.dstack([image, image[::-1], image[:, ::-1]]))


def survey_image(extractor):
    """Return one survey for every patch, which only `embedding` needs."""
    if isinstance(extractor, Embedding):
        return extractor.survey([Patch.of(np.full((8, 8, 3), (200, 150, 200), np.uint8), mpp=0.5)])
    return {}


def measure_cells(extractor, patch, cells):
    table = extractor.measure(patch, cells, survey_image(extractor))
    assert table.dtype == np.float32
    assert table.shape == (len(cells), len(extractor.columns()))
    assert not np.isinf(table).any()
    return table


@pytest.mark.slow
def test_values_are_tile_invariant(extractor, image, blobs):
    patch, cells = (
        make_rgb_patch(image),
        Cells.from_labels(nucleus=blobs, cell=expand_labels(blobs, 2)),
    )
    whole = measure_cells(extractor, patch, cells)
    halo = extractor.halo_px(None, survey_image(extractor))
    for i, (top, left, bottom, right) in enumerate(cells.bounds().tolist()):
        top, left = max(top - halo - i % 3, 0), max(left - halo - i % 5, 0)
        pixels = patch.pixels[top : bottom + halo, left : right + halo].copy()
        cell = cells.take(np.array([i])).shifted(-top, -left)
        tile = Patch(pixels, patch.appearance, origin=(top, left))
        np.testing.assert_array_equal(measure_cells(extractor, tile, cell)[0], whole[i])


def test_values_are_invariant_to_box_padding(extractor, blobs):
    patch = make_rgb_patch(np.random.default_rng(0).integers(0, 256, blobs.shape, np.uint8))
    mask = blobs == np.bincount(blobs.ravel())[1:].argmax() + 1
    tight, loose = (
        measure_cells(extractor, patch, Cells.from_masks(nucleus=masks, cell=masks))
        for masks in (Masks.from_labels(mask), Masks.from_crops([(0, 0, mask)]))
    )
    np.testing.assert_allclose(loose, tight, 1e-5, 1e-9)


@pytest.mark.slow
@pytest.mark.parametrize("side", [1, 2, 40])
def test_empty_cytoplasm_gives_nulls(extractor, image, side):
    labels = np.ones((side, side), np.int32)
    patch = Patch.of(np.full((side, side, 3), image[0, 0]))
    row = measure_cells(extractor, patch, Cells.from_labels(nucleus=labels, cell=labels))[0]
    for column, value in zip(extractor.columns(), row, strict=True):
        if column.name.startswith("cytoplasm"):
            assert np.isnan(value) or (value == 0 and column.dimension == 2)


def test_an_ordinary_cell_has_no_nulls(extractor, image):
    cell = np.pad(np.ones((20, 24), np.int32), 65)[:, : image.shape[1]]
    nucleus = np.pad(np.ones((8, 10), np.int32), ((71, 71), (72, 72)))
    assert np.isfinite(
        measure_cells(
            extractor, make_rgb_patch(image), Cells.from_labels(nucleus=nucleus, cell=cell)
        )
    ).all()


def test_no_cells(extractor):
    assert not len(
        measure_cells(extractor, Patch.of(np.zeros((5, 5), np.uint8)), Cells.none(REGIONS))
    )


@pytest.mark.slow
@pytest.mark.parametrize("name", NAMES)
def test_a_cell_that_fills_a_tile(name):
    patch = make_rgb_patch(np.random.default_rng(0).integers(0, 256, (2048, 2048), np.uint8))
    labels = np.ones(patch.shape, np.int32)
    extractor = (
        build_extractor(name) if name == "relations" else build_extractor(name, regions=("cell",))
    )
    row = measure_cells(extractor, patch, Cells.from_labels(nucleus=labels, cell=labels))[0]
    assert np.isnan(row).sum() == (2 if name == "relations" else 0)


def test_more_cells_than_one_gabor_batch():
    tile = np.random.default_rng(0).integers(0, 256, (4, 4), np.uint8)
    labels = np.arange(90 * 90).reshape(90, 90).repeat(4, 0).repeat(4, 1) + 1
    patch, cells = Patch.of(np.tile(tile, (90, 90))), Cells.from_labels(nucleus=labels)
    table = measure_cells(build_extractor("gabor", regions=("nucleus",)), patch, cells).reshape(
        90, 90, -1
    )
    assert (table[1:-1, 1:-1] == table[1, 1]).all()


def list_all_columns():
    return [
        c.name
        for e in [*map(build_extractor, NAMES), build_extractor("gabor", blocks=2)]
        for c in e.columns()
    ]


def test_names_are_snake_case_and_never_collide():
    stains = build_extractor("intensity", channels=("dab", "density", "CD8 (Opal 520)"))
    names = list_all_columns() + [column.name for column in stains.columns()]
    assert len(set(names)) == len(names)
    assert all(re.fullmatch(r"[a-z0-9]+(_[a-z0-9]+)+", name) for name in names)


def test_the_docs_define_every_column():
    text = (Path(__file__).parents[2] / "docs" / "features.md").read_text()
    placeholders = {"region": "|".join(REGIONS), "channel": "grey|red|green|blue", "n": r"\d+"}
    placeholders |= {"class": r"u\d\d|mixed|c\d{3}", "centre": "dark|bright"}
    patterns = []
    for section in text.split("\n## ")[1:]:
        if prefix := re.search(r"Columns start with `(.+?)`", section):
            rows = " ".join(re.findall(r"^\| (`.+?) \|", section, re.M))
            patterns += [prefix[1] + name for name in re.findall(r"`(.+?)`", rows)]
    defined = re.compile(
        "|".join(re.sub(r"{(\w+)}", lambda m: f"({placeholders[m[1]]})", p) for p in patterns)
    )
    assert [name for name in list_all_columns() if not defined.fullmatch(name)] == []


def test_bad_input_is_refused():
    patch, labels = Patch.of(np.zeros((4, 4), np.uint8)), np.ones((4, 4), np.int32)
    cells = Cells.from_labels(nucleus=labels)
    with pytest.raises(CellflowError, match="cytoplasm"):
        build_extractor("intensity").measure(patch, cells, {})
    with pytest.raises(ImageError, match="outside the image"):
        build_extractor("intensity").measure(patch, cells.shifted(1, 0), {})
    with pytest.raises(CellflowError, match="shape"):
        intensity.intensity(np.zeros((3, 4)), labels)
    with pytest.raises(CellflowError, match="2-D"):
        intensity.intensity(np.zeros((4, 4, 3)), labels)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("intensity", {"channels": ("Grey", "grey")}),
        ("shape", {"regions": ()}),
        ("haralick", {"limits": (5, 5)}),
        ("lbp", {"radii_px": (3, 1)}),
        ("melmp", {"points": 16}),
        ("lbp", {"points": 6}),
        ("gabor", {"wavelength_px": 100}),
        ("dab", {"thresholds": (0.4, 0.2, 0.6)}),
        ("relations", {"regions": ("nucleus",)}),
    ],
)
def test_bad_parameters_are_refused(name, options):
    with pytest.raises(ValidationError):
        build_extractor(name, **options)
