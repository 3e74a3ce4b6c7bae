import json
import runpy
from pathlib import Path

import cv2
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from support.labelled_data import (
    draw_crop,
    draw_labelled_nuclei,
    make_circle,
    make_feature,
    save_image,
    write_csv,
)

import cellflow
from cellflow.segment.given.polygons import points_in_ring, rasterize_outlines
from cellflow.segment.given.rasters import to_label_images
from cellflow.segment.given.stage import rasterize_masks
from cellflow.stages import Patch
from cellflow.training.segmentation_scores import compute_instance_scores

pytestmark = pytest.mark.slow


def run_with_mask(mask, out="out", **options):
    save_image(Path("images/a.png"), draw_labelled_nuclei(mask.shape[:2], [])[0])
    save_image(Path("masks/a.png"), mask)
    return cellflow.run("images", out, segmenter="masks", features="shape", **options).cells


@pytest.mark.parametrize(
    ("first", "second", "dtype"),
    [
        (7, 60_000, np.uint16),
        (1, 2, np.uint8),
        (255, 255, np.uint8),
        ((9, 0, 0), (0, 9, 0), np.uint8),
    ],
)
def test_instance_binary_and_coloured_masks(first, second, dtype):
    mask = np.zeros((40, 60, *np.shape(first)), dtype)
    mask[5:15, 5:15], mask[20:30, 30:50] = first, second
    assert run_with_mask(mask).nucleus_area_px2.tolist() == [100, 200]


def test_part_mask_with_a_lobed_nucleus_is_one_cell():
    mask = np.zeros((40, 60), np.uint8)
    mask[5:35, 5:45], mask[38:, 55:] = 1, 1
    mask[10:20, 10:20] = mask[10:20, 30:40] = 2
    [cell] = run_with_mask(mask).itertuples()
    assert (cell.nucleus_area_px2, cell.cell_area_px2, cell.cytoplasm_area_px2) == (200, 1200, 1000)


@pytest.mark.slow
def test_given_outlines_do_not_depend_on_tiles_and_follow_their_file():
    mask = draw_labelled_nuclei(
        (300, 300), [(x, y, "large") for x in range(20, 290, 31) for y in (64, 128, 157)]
    )[1]
    options = {"mpp": 0.25, "settings": ["masks.expand_um=3"]}
    whole = run_with_mask(mask, **options)
    assert len(whole) == 27 and (whole.cell_area_um2 > whole.nucleus_area_um2).all()
    assert whole.equals(run_with_mask(mask, "tiled", tile_size=64, **options))
    save_image(Path("masks/a.png"), mask * (mask < 5))
    assert len(cellflow.run("images", "out", segmenter="masks", **options).cells) == 4


def test_qupath_cells_keep_their_nuclei_and_may_overlap():
    def make_cell(x):
        nucleus = {"type": "Polygon", "coordinates": [make_circle(x, 40, 8)]}
        return make_feature(
            "Polygon", [make_circle(x, 40, 20)], None, "cell", nucleusGeometry=nucleus
        )

    save_image(Path("a.png"), draw_crop("small", 0)[0])
    region = make_feature("Polygon", [make_circle(40, 40, 39)])
    Path("a.geojson").write_text(json.dumps([region, make_cell(28), make_cell(52)]))
    cells = cellflow.run("a.png", "out", segmenter="masks").cells
    assert np.allclose(cells.x, [27.5, 51.5]) and np.allclose(cells.cell_area_px2, 1250, rtol=0.02)


@pytest.mark.slow
def test_image_without_outlines_fails_with_advice():
    run = cellflow.run(
        save_image(Path("a.png"), draw_crop("small", 0)[0]), "out", segmenter="masks"
    )
    assert "no outlines for a.png" in run.images.error[0]


@given(st.integers(0, 10_000))
def test_polygons_cover_the_pixels_whose_centres_they_hold(seed):
    ring = np.random.default_rng(seed).uniform(-10, 40, (7, 2))
    centres = np.argwhere(np.ones((30, 30)))[:, ::-1] + 0.5
    expected = [cv2.pointPolygonTest(ring.astype(np.float32), xy, False) > 0 for xy in centres]
    masks = rasterize_outlines([[ring]], Patch.of(np.zeros((30, 30), np.uint8)))
    assert (rasterize_masks(masks, (30, 30)).ravel() > 0).tolist() == expected
    assert points_in_ring(centres.copy(), ring).tolist() == expected


def compute_reference_aji(true, found):
    shared = union = 0
    unused = set(np.unique(found)) - {0}
    for ours in (true == label for label in set(np.unique(true)) - {0}):
        partners = {label: found == label for label in np.unique(found[ours]) if label}
        if not partners:
            union += ours.sum()
            continue
        best = max(partners, key=lambda k: (ours & partners[k]).sum() / (ours | partners[k]).sum())
        shared += (ours & partners[best]).sum()
        union += (ours | partners[best]).sum()
        unused.discard(best)
    return shared / (union + np.isin(found, list(unused)).sum())


@given(st.integers(0, 10_000))
def test_aggregated_jaccard_index(seed):
    rng = np.random.default_rng(seed)
    true, found = (
        draw_labelled_nuclei(
            (120, 120), [(*rng.integers(0, 120, 2).tolist(), "large") for _ in range(8)]
        )[1]
        for _ in range(2)
    )
    assert compute_instance_scores(true, found)["aji"] == pytest.approx(
        compute_reference_aji(true, found)
    )
    assert compute_instance_scores(true, 3 * true) == {"f1": 1, "pq": 1, "aji": 1}


@pytest.mark.slow
def test_segmentation_is_scored_without_classes_and_a_failed_image_scores_zero(rows, invoke_cli):
    scores = cellflow.evaluate(".", mpp=0.25)["segmentation"]["scores"]
    assert scores["f1"] == 1 and 0.7 < scores["pq"] < scores["dice_nucleus"] < 1
    Path("images/0.png").write_bytes(Path("images/0.png").read_bytes()[:200])
    completed = invoke_cli("evaluate . --mpp 0.25 --json")
    assert (
        completed.exit_code == 1
        and json.loads(completed.stdout)["segmentation"]["scores"]["f1"] == 0.75
    )


@pytest.mark.slow
def test_scores_agree_with_the_reference_script(data, invoke_cli):
    source = data / "dsb2018/fluorescence/test"
    for name in sorted(path.name for path in (source / "images").iterdir())[:6]:
        for directory in map(Path, ("images", "masks")):
            directory.mkdir(exist_ok=True)
            (directory / name).symlink_to(source / directory / name)
    scores = cellflow.evaluate(".", "fluorescence", work="work")["segmentation"]["scores"]
    assert invoke_cli("export work --format masks --to found").exit_code == 0
    reference = runpy.run_path(data.parent / "tools/score.py")["score_folder"]
    assert (scores["f1"], scores["pq"]) == pytest.approx(reference(Path("masks"), Path("found")))


def write_scribbled_smears(data):
    """Write six leukocytes whose masks label every third row, and their class table."""
    source = data / "blood/jtsc"
    rows = [line.split(",") for line in (source / "labels.csv").read_text().split()[1:]]
    rows = [
        row
        for kind in ("lymphocyte", "neutrophil")
        for row in [r for r in rows if r[1] == kind][:3]
    ]
    for name, _ in rows:
        save_image(Path(name), np.array(Image.open(source / name)))
        parts = np.array(Image.open(source / "masks" / Path(name).name))
        parts[np.arange(len(parts)) % 3 > 0] = 255
        save_image(Path("masks") / Path(name).name, parts)
    return write_csv(Path("labels.csv"), "image,class", rows)


@pytest.mark.slow
def test_scribbles_without_classes_train_the_segmenter(data):
    write_scribbled_smears(data)
    card = cellflow.train(".", "m", segmenter="elm-pixels").card
    assert not card.classes and card.pipeline["segmenter"]["parameters"]["learnt"]
    scores = cellflow.evaluate(".", model="m")["segmentation"]["scores"]
    assert scores["dice_nucleus"] > 0.8 and "f1" not in scores
    assert "class" not in cellflow.run("images", "out", model="m").cells


@pytest.mark.slow
def test_with_classes_the_segmenter_is_trained_only_on_request(data):
    table = write_scribbled_smears(data)
    for fit_segmenter in (False, True):
        card = cellflow.train(
            table, "m", segmenter="elm-pixels", fit_segmenter=fit_segmenter, folds=0
        ).card
        assert (
            card.classes
            and bool(card.pipeline["segmenter"]["parameters"]["learnt"]) == fit_segmenter
        )


@pytest.mark.parametrize("kind", ["instances", "binary"])
def test_thin_outlines_are_filled_and_solid_rings_are_not(kind):
    def draw_circle(thickness):
        return cv2.circle(np.zeros((40, 40), np.uint8), (20, 20), 12, 1, thickness)

    np.testing.assert_array_equal(to_label_images(draw_circle(1), kind)[0], draw_circle(-1))
    np.testing.assert_array_equal(to_label_images(draw_circle(5), kind)[0], draw_circle(5))
