import cv2
import numpy as np
import pytest
from support.blood import CHROMATIN, LOBED, SMALL, Smear, compute_dice, draw_field

import cellflow
from cellflow.errors import ImageError


def find_leukocytes(rgb, mpp=None, **settings):
    settings = {f"elm-pixels.{key}": value for key, value in settings.items()}
    return cellflow.find_cells(rgb, "blood", mpp, settings=settings)


@pytest.mark.parametrize("diameter_px", [16, 32, 75])
@pytest.mark.parametrize("with_pixel_size", [False, True])
@pytest.mark.parametrize("noise", [2, 10])
def test_a_field_at_any_scale(diameter_px, with_pixel_size, noise):
    smear = draw_field(diameter_px)
    result = find_leukocytes(
        smear.render_rgb(noise), 7.5 / diameter_px if with_pixel_size else None
    )
    assert len(result) == 2
    assert compute_dice(result.nuclei > 0, smear.parts == 2) > 0.9
    assert compute_dice(result.cells > 0, smear.parts > 0) > 0.93
    assert np.array_equal(result.cells[result.nuclei > 0], result.nuclei[result.nuclei > 0])


def test_the_lobes_of_a_lone_cell_are_one_nucleus():
    result = find_leukocytes(Smear((120, 120), 40).add_leukocyte((60, 60), LOBED).render_rgb())
    assert len(result) == 1
    assert cv2.connectedComponents((result.nuclei > 0).view(np.uint8))[0] - 1 == 3


@pytest.mark.parametrize(("kind", "distance"), [(SMALL, 1.2), (SMALL, 1.0), (LOBED, 1.9)])
def test_touching_leukocytes_stay_apart(kind, distance):
    positions = (128, 120), (128, 120 + round(32 * distance))
    smear = (
        Smear((256, 320))
        .add_red_cells()
        .add_leukocyte(positions[0], kind)
        .add_leukocyte(positions[1], kind)
    )
    result = find_leukocytes(smear.render_rgb())
    assert len(result) == 2
    assert {result.cells[position] for position in positions} == {1, 2}
    assert compute_dice(result.cells > 0, smear.parts > 0) > 0.9


def test_an_eosinophils_granules_are_no_second_cell():
    smear = Smear((400, 400), 40).add_red_cells().add_leukocyte((200, 200), (1.5, [(0, -0.8, 0.6)]))
    cv2.ellipse(smear.colours, (222, 200), (12, 54), 0, 0, 360, (190, 115, 180), cv2.FILLED)
    result = find_leukocytes(smear.render_rgb())
    assert len(result) == 1
    assert compute_dice(result.nuclei > 0, smear.parts == 2) > 0.9


def test_a_leukocyte_cut_by_the_edge_is_found():
    assert (
        len(find_leukocytes(Smear((256, 256)).add_red_cells().add_leukocyte((3, 100)).render_rgb()))
        == 1
    )


def draw_debris():
    smear = Smear((400, 400)).add_red_cells().add_disc((80, 80), 0.7, (40, 40, 40))
    smear.add_disc((80, 250), 0.7, (120, 80, 40))
    cv2.line(smear.colours, (30, 300), (200, 330), CHROMATIN, 4)
    return smear.render_rgb()


@pytest.mark.parametrize(
    "image",
    [
        Smear((200, 200)).render_rgb(10),
        Smear((300, 300)).add_red_cells().add_platelets(12).render_rgb(),
        Smear((300, 300)).add_red_cells((170, 110, 165)).render_rgb(),
        Smear((200, 200)).add_platelets(3).render_rgb(),
        draw_debris(),
        np.random.default_rng(0).integers(0, 256, (200, 200, 3), np.uint8),
        np.zeros((50, 50, 3), np.uint8),
        np.full((50, 50), 255, np.uint8),
        np.full((1, 1, 3), 200, np.uint8),
        np.full((2, 300, 3), CHROMATIN, np.uint8),
    ],
    ids=["glass", "red", "purple", "platelets", "debris", "noise", "black", "grey", "dot", "strip"],
)
@pytest.mark.parametrize("mpp", [None, 0.25])
def test_no_leukocyte_gives_no_cell(image, mpp):
    assert len(find_leukocytes(image, mpp)) == 0


def test_uneven_light_and_a_colour_cast_change_little():
    smear = draw_field()
    light = np.linspace(0.7, 1, smear.parts.shape[1])[:, None] * (1, 0.95, 0.7)
    result = find_leukocytes((smear.render_rgb() * light).astype(np.uint8))
    assert len(result) == 2
    assert compute_dice(result.cells > 0, smear.parts > 0) > 0.9


@pytest.mark.parametrize("convert", [lambda a: a * np.uint16(257), lambda a: a / np.float32(255)])
def test_masks_are_invariant_to_dtype(convert):
    rgb = draw_field().render_rgb()
    assert np.array_equal(find_leukocytes(convert(rgb)).cells, find_leukocytes(rgb).cells)


def test_red_cells_overrule_a_pixel_size_that_would_make_platelets_leukocytes():
    assert len(find_leukocytes(draw_field(75).render_rgb(), 0.25)) == 2


def test_a_given_scale_replaces_the_estimate():
    tiny = Smear((300, 300), 12).add_leukocyte((100, 100)).render_rgb()
    assert [len(find_leukocytes(tiny)), len(find_leukocytes(tiny, red_cell_px=12))] == [0, 1]


def test_a_grey_smear_and_an_absurd_pixel_size_are_refused():
    with pytest.raises(ImageError, match="RGB"):
        find_leukocytes(draw_field().render_rgb()[..., 1])
    with pytest.raises(ImageError, match="check the pixel size"):
        find_leukocytes(Smear((64, 64)).render_rgb(), 20)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["jtsc", "cellavision"])
def test_published_outlines(data, name):
    scores = []
    for path in sorted((data / "blood" / name / "images").iterdir()):
        parts = cv2.imread(str(path.parents[1] / "masks" / path.name), 0)
        result = find_leukocytes(cv2.imread(str(path))[..., ::-1])
        scores.append(
            [compute_dice(result.nuclei > 0, parts == 2), compute_dice(result.cells > 0, parts > 0)]
        )
    assert (np.mean(scores, axis=0) >= (0.93, 0.95)).all()
