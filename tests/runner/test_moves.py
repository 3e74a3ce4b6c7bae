import os
import shutil

import pytest
from support.images import draw_nuclei, write_archive, write_image
from support.runs import assert_same_results, read_run_summary

import cellflow

pytestmark = pytest.mark.slow

FAST = {"tile_size": 256, "segmenter": "watershed", "features": "shape"}


@pytest.fixture
def images(tmp_path):
    cellflow.run(write_archive(tmp_path / "in", slide_size=300), tmp_path / "out", **FAST)
    (tmp_path / "in/seen").mkdir()
    return tmp_path / "in"


def assert_matches_new_run(images, **options):
    cellflow.run(images, images.parent / "fresh", **FAST | options)
    assert_same_results(images.parent / "fresh", images.parent / "out")


@pytest.mark.parametrize("features", ["shape", "shape,intensity"])
def test_moved_file_reuses_results(images, tmp_path, features):
    moves = {"crop001.png": "seen/crop001.png", "slide0.tif": "seen/case 7.tif"}
    moves["crop002.png"] = "renamed.png"
    for old, new in moves.items():
        (images / old).rename(images / new)
    run = cellflow.run(images, tmp_path / "out", **FAST | {"features": features})
    assert (run.status["tiles"]["computed"], run.status["images"]["absent"]) == (0, 0)
    assert read_run_summary(tmp_path / "out")["moved"] == moves
    assert_matches_new_run(images, features=features)
    assert (
        cellflow.run(images, tmp_path / "out", **FAST | {"features": features}).status["new"] == 0
    )


def test_new_file_can_reuse_name_of_moved_file(images, tmp_path):
    (images / "slide0.tif").rename(images / "seen/slide0.tif")
    cellflow.run(images, tmp_path / "out", **FAST)
    write_image(images / "slide0.tif", draw_nuclei(400, 400), mpp=0.5)
    cellflow.run(images, tmp_path / "out", **FAST)
    assert_matches_new_run(images)


def test_copy_is_not_treated_as_move(images, tmp_path):
    shutil.copy2(images / "slide0.tif", images / "seen/slide0.tif")
    cellflow.run(images, tmp_path / "out", **FAST)
    assert_matches_new_run(images)


@pytest.mark.parametrize("new_names", [["b.bmp"], ["x/a.bmp", "y/a.bmp"]])
def test_files_with_equal_signatures_are_distinguished(tmp_path, new_names):
    def write_file(name, seed):
        os.utime(write_image(tmp_path / "in" / name, draw_nuclei(90, 90, seed=seed)), (9, 9))

    write_file("a.bmp", 0)
    cellflow.run(tmp_path / "in", tmp_path / "out", **FAST)
    (tmp_path / "in/a.bmp").unlink()
    for name in new_names:
        write_file(name, 1)
    status = cellflow.run(tmp_path / "in", tmp_path / "out", **FAST).status
    assert (status["tiles"]["computed"], status["images"]["absent"]) == (len(new_names), 1)
