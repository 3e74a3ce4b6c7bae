import cv2
import numpy as np
import pytest
from support.stains import add_camera_noise, draw_field, render_ki67, render_stains

from cellflow.arrays.appearance import RGB, detect_modality, standardize_pixels
from cellflow.arrays.correction import detect_padding, estimate_hot_threshold, is_blank
from cellflow.arrays.nuclear_channel import choose_nuclear_channel, find_nuclear_name
from cellflow.stages import Patch

LABELS, SIGNAL = draw_field()
KI67, DNA = render_ki67(LABELS, SIGNAL), add_camera_noise(1000 * SIGNAL)


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["DNA-PKcs", "DAPI"], 1),
        (["DNA-PKcs", "DNA"], 1),
        (["CD3", "Ir191"], 1),
        (["CD3", "193Ir_DNA2"], 1),
        (["CD3", "H33342"], 1),
        (["pHH3", "Histone H3"], 1),
        (["Histone H3", "Hoechst 33258"], 1),
        (["488", "405"], 1),
        (["GFP", "Ex405nm"], 1),
        (["CD4", "Nuclei"], 1),
        (["Nuclear pore", "anti-dsDNA", "CD405x", "Alexa 405", "DNase I"], None),
    ],
)
def test_nuclear_channel_is_found_by_name(names, expected):
    assert find_nuclear_name(names) == expected


@pytest.mark.parametrize(
    "marker",
    [
        3000 * SIGNAL * (cv2.dilate(LABELS, np.ones((7, 7))) % 6 == 0),
        2000 * cv2.morphologyEx(cv2.dilate(SIGNAL, np.ones((9, 9))), cv2.MORPH_GRADIENT, None),
        2000 * cv2.dilate(SIGNAL, cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (13, 13))),
        0 * SIGNAL,
    ],
    ids=["few cells", "membrane", "cytoplasm", "empty"],
)
def test_nuclear_channel_is_found_by_content(marker):
    for nuclear, planes in enumerate(
        [(DNA, add_camera_noise(marker)), (add_camera_noise(marker), DNA)]
    ):
        assert choose_nuclear_channel(("a", "b"), [np.dstack(planes)]) == nuclear


@pytest.mark.parametrize(
    ("pixels", "expected"),
    [
        (KI67, "brightfield"),
        (KI67[..., 1], "brightfield"),
        (KI67.astype(np.uint16) << 2, "brightfield"),
        (render_stains(0.5 * SIGNAL, eosin=0.5 * (np.indices(SIGNAL.shape)[0] > 3)), "brightfield"),
        (DNA, "fluorescence"),
        (add_camera_noise(400 * SIGNAL, offset=3300), "fluorescence"),
        (add_camera_noise(400 * SIGNAL + np.linspace(0, 4000, len(SIGNAL))), "fluorescence"),
        (np.dstack([0 * DNA, 0 * DNA, DNA]), "fluorescence"),
        (add_camera_noise(0 * SIGNAL + 600), None),
        (render_stains(0 * SIGNAL), None),
    ],
)
def test_modality(pixels, expected):
    pixels = standardize_pixels(pixels)
    assert detect_modality(pixels, RGB if pixels.shape[2] == 3 else ("a",)) == expected


def test_public_images_keep_their_modality(data):
    sets = dict.fromkeys(["herlev", "nuinsseg", "ki67", "cervix93", "pbc"], "brightfield")
    for name, expected in (sets | {"dsb2018/fluorescence": "fluorescence"}).items():
        paths = [p for p in sorted((data / name).rglob("*.[pj][np]g")) if "masks" not in p.parts]
        for path in paths[:: 1 + len(paths) // 12]:
            pixels = cv2.imread(str(path))[..., ::-1].copy()
            assert detect_modality(pixels, RGB) in (expected, None), path


def test_white_level_ignores_pure_white_fill():
    tinted = render_ki67(LABELS, SIGNAL, white=(223, 200, 165))
    filled = np.pad(tinted, ((0, 60), (40, 0), (0, 0)), constant_values=255)
    for pixels in (tinted, filled):
        assert Patch.of(pixels).appearance.white == pytest.approx((223, 200, 165), abs=2)
    assert np.median(Patch.of(tinted).to_rgb8()[LABELS == 0]) >= 253


def test_eosin_is_not_taken_for_a_tint():
    white = Patch.of(render_stains(0.5 * SIGNAL, eosin=0.2)).appearance.white
    assert white[0] == white[1] == white[2]


@pytest.mark.parametrize("radius", [8, 70])
def test_zero_background_is_not_padding(radius):
    labels, signal = draw_field(1 if radius > 8 else 6, radius=radius, pitch=4 * radius)
    assert (
        detect_padding((add_camera_noise(1000 * signal) * (labels > 0))[..., None], ("a",)) is None
    )


def test_diffraction_limited_spots_are_not_hot_pixels():
    spots = np.zeros_like(SIGNAL)
    spots[::20, ::20] = 50_000
    plane = add_camera_noise(cv2.GaussianBlur(spots, (0, 0), 0.8))
    assert estimate_hot_threshold([plane], 100, 1) == 0
    assert estimate_hot_threshold([add_camera_noise(spots)], 100, 1) > 0


def test_one_dim_nucleus_is_not_blank():
    photons = np.full((300, 300, 1), 600.0)
    assert is_blank([add_camera_noise(photons)])
    assert not is_blank([add_camera_noise(cv2.circle(photons, (90, 90), 8, 660, -1))])
