import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from support.labelled_data import make_feature, save_image

import cellflow

pytestmark = pytest.mark.slow

FAST_OPTIONS = {"segmenter": "watershed", "features": "shape", "mpp": 0.25}


def draw_region(path, right=100):
    """Write a region that contains two columns of nuclei, and intersects the second."""
    box = [[0, 0], [right, 0], [right, 256], [0, 256], [0, 0]]
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(json.dumps(make_feature("Polygon", [box])))


def test_labels_outside_regions_are_excluded(rows, invoke_cli):
    draw_region("left.geojson")
    completed = invoke_cli(
        "train points.csv --regions left.geojson --mpp 0.25 --classifier elm --out m"
    )
    assert "32 labelled cells" in completed.stdout and "32 of 32 points" in completed.stdout
    result = cellflow.evaluate("points.csv", model="m", mpp=0.25, regions="left.geojson")
    assert result["data"]["cells"] == result["data"]["points"] == 32


def test_outlines_are_scored_within_the_regions(rows):
    draw_region("left.geojson")
    options = FAST_OPTIONS | {"classifier": "elm", "work": "work"}
    limited = cellflow.evaluate("points.csv", regions="left.geojson", **options)
    whole = cellflow.evaluate("points.csv", **options)
    assert (limited["data"]["cells"], whole["data"]["cells"]) == (32, 64)
    assert limited["segmentation"]["scores"] == pytest.approx(
        whole["segmentation"]["scores"], abs=0.02
    )


@pytest.mark.parametrize("rest", [0, 255])
def test_part_masks_and_scribbles_are_scored_within_the_regions(rows, rest):
    draw_region("left.geojson", right=128)
    for path in Path("masks").iterdir():
        nuclei = np.array(Image.open(path)) > 0
        rims = np.roll(nuclei, 2, axis=0)
        save_image(path, np.select([nuclei, rims], [2, 1], rest).astype(np.uint8))
    scores = cellflow.evaluate(".", regions="left.geojson", **FAST_OPTIONS)["segmentation"][
        "scores"
    ]
    assert scores["dice_nucleus"] > 0.85


def test_image_without_regions_fails_without_stopping_training(rows, invoke_cli):
    for name in "012":
        draw_region(f"drawn/{name}.geojson")
    completed = invoke_cli("train points.csv --regions drawn --mpp 0.25 --folds 0 --out m")
    assert completed.exit_code == 1 and "24 labelled cells" in completed.stdout
    assert "images/3.png: the --regions directory has no file" in completed.stderr


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("points.csv --regions gone", "does not exist"),
        ("points.csv --regions masks", "named after an image"),
        ("table.csv --regions left.geojson", "needs images"),
        ("points.csv --regions left.geojson --pipeline blood --fit-segmenter", "whole masks"),
    ],
)
def test_regions_that_cannot_apply_are_refused(rows, table, invoke_cli, line, message):
    draw_region("left.geojson")
    completed = invoke_cli(f"train {line} --out m")
    assert completed.exit_code == 2 and message in completed.stderr and not list(Path().glob(".*"))
