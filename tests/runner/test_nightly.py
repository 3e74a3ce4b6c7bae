import errno
import json
import os
import shutil
import threading

import pytest
from support.images import draw_nuclei, write_archive, write_image
from support.runs import assert_same_results, read_lines, read_run_status, read_run_summary, run_cli

import cellflow
from cellflow.runner.prune import prune
from cellflow.store.commit import TABLE

pytestmark = pytest.mark.slow


def test_corrupt_files_fail_individually_until_retried(tmp_path):
    images, out = write_archive(tmp_path / "in", crop_count=2, slide_count=2), tmp_path / "out"
    write_image(images / "blank.png", draw_nuclei(60, 60, centres=[]))
    (images / "cut.png").write_bytes((images / "crop000.png").read_bytes()[:900])
    (images / "empty.tif").touch()
    with (images / "slide1.tif").open("r+b") as slide:
        slide.seek(200_000)
        slide.write(bytes(200_000))
    command = ("run", images, "--out", out, "--tile-size", 256)
    assert "cut.png" in run_cli(*command, exit_code=1)
    table = cellflow.open_run(out).images.set_index("image")
    failed = table[table["status"] == "failed"]
    assert failed.index.tolist() == ["cut.png", "empty.tif", "slide1.tif"]
    assert "the tile at" in failed["error"]["slide1.tif"]
    assert set(cellflow.open_run(out).cells["image"]) == {
        "crop000.png",
        "crop001.png",
        "slide0.tif",
    }

    run_cli(*command, exit_code=1)
    assert ", 0 to process" in read_lines(out / ".cellflow/log.txt")[-2]
    run_cli(*command, "--retry-failed", exit_code=1)
    assert ", 3 to process" in read_lines(out / ".cellflow/log.txt")[-5]
    write_image(images / "empty.tif", draw_nuclei(600, 600))
    run_cli(*command, exit_code=1)
    assert read_run_summary(out)["new"] == ["empty.tif"]
    assert cellflow.open_run(out).images["image"].is_unique


def test_transient_failure_is_retried(tmp_path):
    (tmp_path / "m.csv").write_text("image\nlate.png\n")
    assert cellflow.run(tmp_path / "m.csv", tmp_path / "out").status["state"] == "failed"
    write_image(tmp_path / "late.png", draw_nuclei(60, 60))
    assert cellflow.run(tmp_path / "m.csv", tmp_path / "out").status["state"] == "done"


@pytest.mark.parametrize("name", ["slide0.tif", "crop000.png"])
def test_growing_file_is_deferred_to_next_run(tmp_path, name):
    images, out = write_archive(tmp_path / "in"), tmp_path / "out"
    data, stop = (images / name).read_bytes(), threading.Event()

    def copy():
        with (images / name).open("ab", buffering=0) as file:
            while not stop.wait(0.2):
                file.write(data[file.tell() :][:1])
            file.write(data[file.tell() :])

    (images / name).write_bytes(data[: len(data) // 2])
    copier = threading.Thread(target=copy)
    copier.start()
    try:
        first = cellflow.run(images, out, tile_size=256)
    finally:
        stop.set()
        copier.join()
    assert (first.status["state"], len(first.images)) == ("done", 5)
    assert read_run_summary(out)["still_being_written"] == [name]
    cellflow.run(images, out, tile_size=256)
    assert read_run_summary(out)["new"] == [name]


def test_absent_images_remain_until_pruned(tmp_path):
    images, out = write_archive(tmp_path / "in", slide_count=2), tmp_path / "out"
    before = cellflow.run(images, out, tile_size=256, features="shape").cells
    deleted = ["crop001.png", "slide1.tif"]
    for name in deleted:
        (images / name).unlink()
    after = cellflow.run(images, out, "histology", tile_size=256).cells
    assert after[before.columns].equals(before)
    assert after["nucleus_grey_mean"].isna().equals(after["image"].isin(deleted))
    assert read_run_summary(out)["not_in_inputs"] == deleted

    images.rename(tmp_path / "unmounted")
    assert prune(out).removed == []
    (tmp_path / "unmounted").rename(images)
    assert "removed 2 images" in run_cli("prune", out)
    cellflow.run(images, tmp_path / "fresh", tile_size=256)
    assert_same_results(out, tmp_path / "fresh")
    assert not list(out.rglob("slide1*"))


def test_image_names_are_unique_and_stable(tmp_path):
    for seed, directory in enumerate(["a/day", "b/day", "c"]):
        write_image(tmp_path / directory / "x.png", draw_nuclei(60, 60, seed=seed))

    def run_and_list_names(out, *inputs):
        return cellflow.run([tmp_path / i for i in inputs], tmp_path / out).images["image"].tolist()

    assert (
        run_and_list_names("1", "a/day", "c")
        == run_and_list_names("1", "c")
        == ["c/x.png", "day/x.png"]
    )
    assert run_and_list_names("2", "a/day", "b/day") == ["a/day/x.png", "b/day/x.png"]
    assert run_and_list_names("3", "a/day/x.png", "c/x.png") == ["c/x.png", "day/x.png"]
    assert run_and_list_names("4", "c") == ["x.png"]
    with pytest.raises(cellflow.CellflowError, match="would replace its results"):
        run_and_list_names("4", "a/day")
    assert run_and_list_names("4", "c", "a/day") == ["day/x.png", "x.png"]
    shutil.copytree(tmp_path / "c", tmp_path / "mirror")
    assert run_and_list_names("4", "mirror") == ["day/x.png", "x.png"]


def test_name_collision_with_other_input_is_refused(tmp_path):
    for name in ("A/a.png", "B/b.png"):
        cellflow.run(write_image(tmp_path / name, draw_nuclei(60, 60)).parent, tmp_path / "out")
    write_image(tmp_path / "B/a.png", draw_nuclei(90, 90))
    with pytest.raises(cellflow.CellflowError, match="would replace its results"):
        cellflow.run(tmp_path / "B", tmp_path / "out")
    assert read_run_status(tmp_path / "out")["images"]["done"] == 2


def test_remounted_inputs_keep_their_prefixes(tmp_path):
    for site, side in (("A", 60), ("B", 100)):
        write_image(tmp_path / "m1" / site / "slides/a.png", draw_nuclei(side, side))
    before = cellflow.run(sorted(tmp_path.glob("m1/*/slides")), tmp_path / "out").cells
    (tmp_path / "m1").rename(tmp_path / "m2")
    (tmp_path / "m2/B/slides/a.png").touch()
    after = cellflow.run(sorted(tmp_path.glob("m2/*/slides")), tmp_path / "out")
    assert after.cells.equals(before)
    assert after.status["tiles"]["computed"] == 1


def test_file_listed_by_two_inputs_is_counted_once(tmp_path):
    cellflow.run(write_image(tmp_path / "d/sub/a.png", draw_nuclei(60, 60)), tmp_path / "out")
    assert cellflow.run(tmp_path / "d", tmp_path / "out").images["image"].tolist() == ["a.png"]


def test_unmounted_share_in_manifest_is_not_pruned(tmp_path):
    image = write_image(tmp_path / "share/a.png", draw_nuclei(60, 60))
    (tmp_path / "m.csv").write_text("image\nshare/a.png\n")
    cellflow.run(tmp_path / "m.csv", tmp_path / "out")
    image.unlink()
    assert cellflow.run(tmp_path / "m.csv", tmp_path / "out").status["images"]["absent"] == 1
    assert prune(tmp_path / "out").unreachable == ["share/a.png"]
    assert prune(tmp_path / "out", unreachable_too=True).removed == ["share/a.png"]
    assert cellflow.open_run(tmp_path / "out").cells.empty


def make_stat_fail(monkeypatch, name):
    def stat(path, *arguments, real=os.stat, **options):
        if str(path).endswith(name):
            raise OSError(errno.ESTALE, os.strerror(errno.ESTALE), str(path))
        return real(path, *arguments, **options)

    monkeypatch.setattr(os, "stat", stat)


def test_image_with_stat_error_is_not_pruned(tmp_path, monkeypatch):
    write_image(tmp_path / "share/a.png", draw_nuclei(60, 60))
    (tmp_path / "m.csv").write_text("image\nshare/a.png\n")
    cellflow.run(tmp_path / "m.csv", tmp_path / "out")
    make_stat_fail(monkeypatch, "a.png")
    assert prune(tmp_path / "out").unreachable == ["share/a.png"]


def test_stat_error_on_staged_table_aborts_commit(tmp_path, monkeypatch):
    image = write_image(tmp_path / "a.png", draw_nuclei(60, 60))
    cellflow.run(image, tmp_path / "out")
    write_image(image, draw_nuclei(90, 90, seed=1))
    with monkeypatch.context() as patch, pytest.raises(OSError, match="Stale"):
        make_stat_fail(patch, f"/{TABLE}")
        cellflow.run(image, tmp_path / "out")
    cellflow.run(image, tmp_path / "out")
    cellflow.run(image, tmp_path / "fresh")
    assert_same_results(tmp_path / "fresh", tmp_path / "out")


def test_on_finish_command_receives_summary(tmp_path):
    write_image(tmp_path / "in/$(touch pwned) 'é\" 细胞.png", draw_nuclei(60, 60))
    hook = 'cp "$CELLFLOW_SUMMARY" "$CELLFLOW_STATE.json"'
    run_cli("run", "in", "--out", "o $(touch pwned)", "--on-finish", hook, cwd=tmp_path)
    summary = json.loads((tmp_path / "done.json").read_text())
    assert summary["new"] == ["$(touch pwned) 'é\" 细胞.png"]
    assert not (tmp_path / "pwned").exists()


def test_default_mpp_does_not_override_file_mpp(tmp_path):
    images, out = write_archive(tmp_path / "in", crop_count=1, slide_size=300), tmp_path / "out"
    cellflow.run(images, out)
    run_cli("run", images, "--out", out, "--default-mpp", 0.4)
    assert cellflow.open_run(out).images["mpp"].tolist() == [0.4, 0.5]
    assert read_run_summary(out)["new"] == ["crop000.png"]
    assert cellflow.run(images, out, default_mpp=0.4).status["new"] == 0


def test_missing_extra_logs_no_traceback(tmp_path):
    write_archive(tmp_path / "in", crop_count=1, slide_count=0)
    (tmp_path / "in/a.nd2").write_bytes(b"\xda\xce\xbe\x0a" * 100)
    (tmp_path / "nd2.py").write_text("raise ImportError")
    run_cli("run", tmp_path / "in", "--out", tmp_path / "out", exit_code=1, PYTHONPATH=tmp_path)
    assert "needs the extra 'nd2'" in run_cli("logs", tmp_path / "out")
