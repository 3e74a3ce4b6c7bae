import numpy as np
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from support.blood import LOBED, ROUND, SMALL, Smear, draw_field

import cellflow
from cellflow.segment.blood.stage import ELMPixels
from cellflow.stages import Patch

pytestmark = pytest.mark.slow


def draw_crowded_smear(diameter_px):
    smear = Smear((601, 803), diameter_px).add_red_cells().add_platelets(30)
    for i, (y, x) in enumerate(np.mgrid[0:601:100, 0:803:100].reshape(2, -1).T):
        smear.add_leukocyte((y, x), (ROUND, LOBED, SMALL)[i % 3])
    return smear.render_rgb()


@pytest.mark.parametrize(("diameter_px", "mpp"), [(24, None), (42, 0.18)])
def test_results_are_tile_invariant(tmp_path, diameter_px, mpp):
    path = tmp_path / "smear.tif"
    tifffile.imwrite(path, draw_crowded_smear(diameter_px), tile=(128, 128))
    whole, tiled = (
        cellflow.run([path], tmp_path / str(size), "blood", mpp=mpp, tile_size=size)
        for size in (2000, 200)
    )
    assert len(whole.cells) >= 50
    assert whole.cells.equals(tiled.cells)
    assert (whole.labels("smear.tif") == tiled.labels("smear.tif")).all()


@settings(max_examples=10)
@given(st.integers(0, 90), st.integers(0, 90))
def test_a_cell_does_not_depend_on_where_its_patch_starts(top, left):
    whole = Patch.of(
        Smear((520, 520), 44).add_red_cells().add_leukocyte((290, 290), LOBED).render_rgb()
    )
    tile = Patch(whole.pixels[top:, left:].copy(), whole.appearance, origin=(top, left))
    stage = ELMPixels()
    survey = stage.survey([whole])
    expected, actual = stage.segment(whole, survey), stage.segment(tile, survey).shifted(top, left)
    assert len(expected) == 1
    for region in stage.regions():
        assert np.array_equal(actual.masks[region].boxes, expected.masks[region].boxes)
        assert np.array_equal(actual.masks[region].pixels, expected.masks[region].pixels)


@pytest.mark.parametrize("sample", [Smear((320, 320)).add_red_cells(), Smear((320, 320))])
def test_leukocytes_are_found_when_the_samples_have_none(sample):
    stage = ELMPixels()
    survey = stage.survey([Patch.of(sample.render_rgb())])
    assert len(stage.segment(Patch.of(draw_field().render_rgb()), survey)) == 2


def test_one_leukocyte_on_a_slide():
    smear = Smear((2100, 2200)).add_red_cells().add_platelets(200).add_leukocyte((2047, 700), LOBED)
    actual = cellflow.find_cells(smear.render_rgb(), "blood")
    assert len(actual) == actual.cells[2047, 700] == 1
