"""No mistaken command destroys results."""

import os
import random
import shutil
from contextlib import suppress
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from click.testing import CliRunner
from support.images import draw_nuclei, write_image
from support.runs import assert_same_results, kill_at_rename

import cellflow
from cellflow import CellflowError
from cellflow.cli import main
from cellflow.runner.prune import prune
from cellflow.store import commit, files

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("workspace")]

FAST = {"pipeline": "histology", "segmenter": "watershed", "features": "shape"}
RIGHT = {"model": "first.model", "default_mpp": 0.5}
ABSENT = ["crop001.png", "slide0.tif"]
MISTAKES = {
    "no options": {},
    "pipeline": {"pipeline": "texture", "features": "intensity"},
    "no model": FAST,
    "model": RIGHT | {"model": "second.model"},
    "mpp": RIGHT | {"mpp": 0.4},
    "default mpp": RIGHT | {"default_mpp": 0.4},
    "regions": RIGHT | {"regions": "narrow.geojson"},
    "segmenter": FAST | {"segmenter": "whole-image", "features": "intensity"},
    "setting": {"settings": ["watershed.expand_um=2"]},
    "features": {"features": "shape,intensity"},
    "reset": FAST | {"reset_config": True},
}


def run(inputs="in", out="out", **options):
    return cellflow.run(inputs, out, tile_size=128, **options)


def run_and_copy(inputs="in", **options):
    """Run into "out", and keep a copy of the results in "expected"."""
    run(inputs, **options)
    shutil.copytree("out", "expected")


def remove_images():
    for name in ABSENT:
        Path("in", name).unlink()


def assert_restores(inputs="in", **options):
    status = run(inputs, **options).status
    assert (status["state"], status["tiles"]["computed"]) == ("done", 0)
    assert_same_results("expected", "out")


@pytest.mark.parametrize("removal", ["before", "after"])
@pytest.mark.parametrize("mistake", MISTAKES)
def test_right_command_restores_results(mistake, removal):
    run_and_copy(**RIGHT)
    if removal == "before":
        remove_images()
    run(**MISTAKES[mistake])
    if removal == "after":
        remove_images()
    assert_restores(**RIGHT)
    assert cellflow.open_run("out").cells["class"].notna().all()


@pytest.mark.parametrize(
    ("right", "mistake"),
    [
        ({"regions": "wide.geojson"}, {"regions": "narrow.geojson"}),
        ({"mpp": 0.45}, {"mpp": 0.6}),
        ({}, {"mpp": 0.6, "regions": "narrow.geojson"}),
    ],
)
def test_right_command_restores_pixel_size_and_regions(right, mistake):
    run_and_copy(**FAST, **right)
    run(**FAST, **mistake)
    remove_images()
    assert_restores(**FAST, **right)
    assert Path("out/regions.csv").exists() == ("regions" in right)


def test_right_manifest_restores_results():
    run_and_copy("cohort.csv", **FAST)
    wrong = Path("cohort.csv").read_text().replace("0.5,P", "0.4,Q").replace("patient", "site")
    Path("wrong.csv").write_text(wrong)
    assert "site" in run("wrong.csv", **FAST).cells
    remove_images()
    assert_restores("cohort.csv", **FAST)


@pytest.mark.parametrize("seed", range(4))
def test_any_sequence_of_mistakes_and_kills_is_reversible(seed):
    rng = random.Random(seed)
    run_and_copy(**RIGHT)
    for index, name in enumerate(rng.sample(sorted(MISTAKES), 5)):
        with suppress(CellflowError):  # an override may not suit the previous mistake's pipeline
            kill_at_rename(run, rng.randrange(110), **MISTAKES[name])
        assert not pd.read_parquet("out/cells").duplicated(["image", "cell_id"]).any()
        if index == seed:
            remove_images()
    assert_restores(**RIGHT)


def test_absent_images_keep_every_column():
    before = run(**RIGHT)
    cells, images = before.cells, before.images
    remove_images()
    after = run(pipeline="texture", features="intensity")
    for expected, actual in ((cells, after.cells), (images.drop(columns="note"), after.images)):
        expected, actual = (table.set_index("image").loc[ABSENT] for table in (expected, actual))
        pd.testing.assert_frame_equal(actual[expected.columns], expected, check_exact=True)
    assert after.cells["class"].notna().equals(after.cells["image"].isin(ABSENT))
    assert after.labels("crop001.png").max().compute() == 6


def test_old_table_stays_until_new_one_is_complete(monkeypatch):
    old = run(**RIGHT).cells
    commit_partition, read_count = commit.commit_partition, 0

    def commit_and_read(*arguments, **keywords):
        nonlocal read_count
        commit_partition(*arguments, **keywords)
        pd.testing.assert_frame_equal(cellflow.open_run("out").cells, old)
        read_count += 1

    monkeypatch.setattr(commit, "commit_partition", commit_and_read)
    assert "class" not in run(**FAST, mpp=0.4).cells
    assert read_count >= 2


@pytest.mark.parametrize("can_exchange", [True, False])
def test_reader_that_spans_a_switch_gets_no_nulls(monkeypatch, can_exchange):
    from pyarrow import dataset

    if not can_exchange:
        monkeypatch.setattr(files, "exchange_directories", lambda first, second: False)
    run(**FAST)
    reader, expected = dataset.dataset("out/cells"), pd.read_parquet("out/cells")
    run(features="shape,intensity")
    pd.testing.assert_frame_equal(reader.to_table().to_pandas(), expected)
    reader = dataset.dataset("out/cells")
    run(features="shape")
    with pytest.raises(FileNotFoundError):
        reader.to_table()


def write_plate(directory, seed):
    """Write files whose names, sizes and modification times do not depend on `seed`."""
    for index, name in enumerate(["A01.bmp", "A02.bmp"]):
        image = draw_nuclei(90, 90, seed=2 * seed + index)
        os.utime(write_image(Path(directory, name), image), (9, 9))


@pytest.mark.parametrize("has_equal_times", [False, True])
@pytest.mark.parametrize("is_first_deleted", [False, True])
def test_other_input_with_same_file_names_is_refused(is_first_deleted, has_equal_times):
    write_plate("jan/images", 0)
    run_and_copy("jan/images", **FAST)
    write_plate("feb/images", 1)
    for path in () if has_equal_times else Path("feb/images").iterdir():
        path.touch()
    if is_first_deleted:
        shutil.rmtree("jan")
    with pytest.raises(CellflowError, match="would replace its results"):
        run("feb/images", **FAST)
    assert_same_results("expected", "out")


def test_plate_replaced_at_same_path_is_recomputed():
    write_plate("plate", 0)
    run_and_copy("plate", **FAST)
    write_plate("plate", 1)
    run("plate", **FAST)
    run("plate", "second", **FAST)
    assert_same_results("second", "out")
    write_plate("plate", 0)
    assert_restores("plate", **FAST)


@pytest.mark.parametrize("kind", ["mount point", "directory link", "file link", "automount"])
def test_prune_keeps_results_of_unmounted_share(kind):
    image = write_image(Path("share/a.png").absolute(), draw_nuclei(60, 60, seed=7))
    if kind == "directory link":
        Path("in/share").symlink_to(image.parent)
    elif kind == "file link":
        Path("in/a.png").symlink_to(image)
    else:
        shutil.copytree("share", "in/share")
    run_and_copy(**FAST)
    shutil.rmtree("share" if "link" in kind else "in/share")
    if kind == "mount point":
        Path("in/share").mkdir()
    result = prune("out")
    assert (result.removed, len(result.unreachable)) == ([], 1)
    assert_same_results("expected", "out")
    assert len(prune("out", unreachable_too=True).removed) == 1


def test_prune_deletes_superseded_results_and_reports_size():
    run(**RIGHT)
    run_and_copy(**FAST)
    size = files.measure_size(Path("out"))
    output = CliRunner().invoke(main, ["prune", "out", "--dry-run"]).output
    assert "would remove 0 images and 4 superseded results, which frees" in output
    assert files.measure_size(Path("out")) == size
    freed_bytes = prune("out").freed_bytes
    assert freed_bytes == size - files.measure_size(Path("out")) > 0
    assert_restores(**FAST)


def test_nightly_retries_of_a_failure_add_no_partitions():
    Path("cohort.csv").write_text(Path("cohort.csv").read_text() + "\nin/missing.png,,P9")
    for _ in range(3):
        assert run("cohort.csv", **FAST).status["images"]["failed"] == 1
    assert not list(Path("out/.cellflow/history").iterdir())


@pytest.mark.parametrize("mistake", [{"mpp": 0.4}, {"regions": "narrow.geojson"}])
def test_command_without_options_undoes_input_options(mistake):
    run(**FAST)
    run_and_copy()
    run(**mistake)
    assert_restores()


def test_results_return_to_image_that_moved_during_mistake():
    run_and_copy(**RIGHT)
    Path("in/slide0.tif").rename("in/renamed.tif")
    assert "renamed.tif" in run(**FAST).finished
    Path("in/renamed.tif").unlink()
    assert_restores(**RIGHT)


def test_segmenter_with_companion_files_is_reversible():
    labels = np.zeros((60, 60), np.uint8)
    labels[10:20, 10:20] = 1
    for name in ("a.png", "b.png"):
        write_image(Path("set/images", name), draw_nuclei(60, 60, seed=ord(name[0])))
        write_image(Path("set/masks", name), labels)
    run_and_copy("set", **FAST)
    assert len(run("set", segmenter="masks").cells) == 2
    Path("set/images/a.png").unlink()
    assert_restores("set", **FAST)


def test_results_return_to_input_that_is_now_empty():
    write_plate("plate", 0)
    run_and_copy(["in", "plate"], **FAST)
    run(["in", "plate"], mpp=0.4, **FAST)
    for path in Path("plate").iterdir():
        path.unlink()
    assert_restores(["in", "plate"], **FAST)


def test_absent_images_regain_previews_and_pixel_labels():
    def read_previews():
        return Path(run().directory.get_previews_path(run().finished["slide0.tif"][0])).read_text()

    run(keep_pixels=True, **RIGHT)
    expected = read_previews()
    Path("in/slide0.tif").unlink()
    run(**MISTAKES["segmenter"])
    Path("in/crop001.png").unlink()
    run(**RIGHT)
    assert read_previews() == expected
    assert len(list(Path("out/pixels").glob("*/labels/nuclei"))) == 4


def test_prune_removes_mistaken_input():
    run_and_copy(**RIGHT)
    write_plate("plate", 0)
    run("plate", **MISTAKES["pipeline"])
    run(**RIGHT)
    with pytest.raises(CellflowError, match="no input of this run"):
        prune("out", inputs=["plates"])
    assert prune("out", inputs=["plate"]).removed == ["A01.bmp", "A02.bmp"]
    assert_same_results("expected", "out")


def test_prune_keeps_work_of_unfinished_run(monkeypatch):
    def interrupt(*arguments, **keywords):
        raise KeyboardInterrupt

    run(**RIGHT)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(commit, "switch_partitions", interrupt)
        run(**MISTAKES["segmenter"])
    Path("in/crop001.png").unlink()
    for _ in range(2):
        prune("out")
    status = run().status
    assert (status["tiles"]["computed"], status["images"]["total"]) == (0, 3)
