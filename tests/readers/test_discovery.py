import os

import pytest
from support.images import draw_nuclei, write_image

import cellflow
from cellflow.errors import CellflowError
from cellflow.readers.discovery import InputFile, list_input
from cellflow.readers.outputs import record_outputs
from cellflow.readers.signatures import compute_signature


def create_files(directory, *names):
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()


def list_names(path, **options):
    return [file.name for file in list_input(path, **options).files]


def test_only_images_are_listed(tmp_path):
    create_files(tmp_path, "b.SVS", "a/c.Png", "d.ome.zarr/0/x.png", "scans.tif/e.jpg", "notes.txt")
    create_files(
        tmp_path, ".a.png", "a/._c.Png", "__MACOSX/b.svs", "Thumbs.db", "a/@eaDir/c.Png/t.jpg"
    )
    create_files(
        tmp_path, ".git/a.png", "out/a.png", "old/.cellflow/x", "old/labels/a.zarr/zarr.json"
    )
    actual = list_names(tmp_path, skip=[tmp_path / "out", tmp_path / "not yet"])
    assert actual == ["a/c.Png", "b.SVS", "d.ome.zarr", "scans.tif/e.jpg"]
    with pytest.raises(CellflowError, match="run directory"):
        list_input(tmp_path / "old")


def test_single_file_input(tmp_path, monkeypatch):
    create_files(tmp_path, "d.zarr/zarr.json")
    monkeypatch.chdir(tmp_path)
    listing = list_input(tmp_path.relative_to(tmp_path) / "d.zarr")
    assert (listing.kind, listing.files) == ("file", [InputFile("d.zarr", f"{tmp_path}/d.zarr")])
    with pytest.raises(CellflowError, match=r"gone\.svs: No such file"):
        list_input(tmp_path / "gone.svs")


def test_directory_symlinks_are_visited_once(tmp_path):
    create_files(tmp_path, "in/real/a.png", "elsewhere/b.png", "unrelated.png")
    links = {"alias": "real", "far": "../elsewhere", "real/loop": "..", "up": "..", "c.png": "no"}
    for name, target in links.items():
        (tmp_path / "in" / name).symlink_to(target)
    assert list_names(tmp_path / "in") == ["c.png", "far/b.png", "real/a.png"]


def test_unreadable_subdirectory_is_an_error(tmp_path, monkeypatch):
    create_files(tmp_path, "private/a.png")
    scandir = os.scandir

    def deny_private(path):  # permissions do not stop root, which containers run as
        if path.endswith("private"):
            raise PermissionError(13, "Permission denied", path)
        return scandir(path)

    with monkeypatch.context() as patched, pytest.raises(CellflowError, match="private: Perm"):
        patched.setattr(os, "scandir", deny_private)
        list_input(tmp_path)


def test_manifest(tmp_path):
    path = tmp_path / "m.csv"
    path.write_text("Patient ID;Image;MPP\n007;a\\b.png;0,25\n8;./c.svs;\n007;a/b.png;0,25\n")
    listing = list_input(path)
    assert (listing.kind, listing.columns) == ("manifest", ("Patient ID",))
    assert listing.files == [
        InputFile("a/b.png", f"{tmp_path}/a/b.png", 0.25, ("007",)),
        InputFile("c.svs", f"{tmp_path}/c.svs", None, ("8",)),
    ]


@pytest.mark.parametrize(
    ("row", "message"),
    [("./a.png,2", "also on line 2"), ("b.png,0", "mpp is 0"), (",1", "the image is blank")],
)
def test_invalid_manifest_rows(tmp_path, row, message):
    (tmp_path / "m.csv").write_text(f"image,mpp\na.png,1\n{row}\n")
    with pytest.raises(CellflowError, match=f"line 3: .*{message}"):
        list_input(tmp_path / "m.csv")


@pytest.mark.parametrize("name", ["a.zarr", "a.zarr/0/c/0"])
def test_signature_tracks_mtime_and_size_only(tmp_path, name):
    create_files(tmp_path, "a.zarr/0/c/0")
    member, signatures = tmp_path / "a.zarr/0/c/0", set()
    for content, seconds in (b"a", 1), (b"a", 2), (b"ab", 2):
        member.write_bytes(content)
        os.utime(member, (seconds, seconds))
        signatures.add(compute_signature(str(tmp_path / name)))
    create_files(tmp_path, "a.zarr/.DS_Store")
    assert len(signatures | {compute_signature(str(tmp_path / name))}) == len(signatures) == 3


@pytest.mark.parametrize(
    "listed",
    [
        "march\\\u00e9.png",
        "march/e\u0301.png",
        '"""march\\\u00e9.png"""',
        "\u201cmarch/\u00e9.png\u201d",
        "D:\\work\\study\\march\\\u00e9.png",
        "\\\\server\\study\\march\\\u00e9.png",
    ],
)
def test_foreign_path_spellings(tmp_path, listed):
    create_files(tmp_path, "study/march/\u00e9.png")
    path = tmp_path / "study/m.csv"
    path.write_text(f"image,MPP (\u00b5m/px)\n{listed},0.5\nTotal,0.5\n", "utf-8")
    expected = InputFile("march/\u00e9.png", f"{path.parent}/march/\u00e9.png", 0.5)
    assert list_input(path).files == [expected]


def test_unusable_manifests_are_refused(tmp_path):
    for name, message in ("m.csv", "line 2: .* is a Windows path"), ("m.xlsx", "CSV UTF-8"):
        (tmp_path / name).write_text("image\nC:\\scans\\a.png\n")
        with pytest.raises(CellflowError, match=message):
            list_input(tmp_path / name)


def test_directory_with_image_suffix_is_searched(tmp_path):
    create_files(tmp_path, "scans.tif/a.png")
    assert list_names(tmp_path / "scans.tif") == ["a.png"]


def test_masks_beside_images_directory_are_skipped(tmp_path):
    create_files(tmp_path, "a/Images/x.png", "a/masks/x.png", "a/nuclei/x.png", "b/masks/y.png")
    assert list_names(tmp_path) == ["a/Images/x.png", "a/nuclei/x.png", "b/masks/y.png"]
    assert list_names(tmp_path / "a/masks") == ["x.png"]


def test_links_to_one_file_are_one_image(tmp_path):
    create_files(tmp_path, "in/m.png", "in/other.png", "outside.png")
    (tmp_path / "in/a.png").symlink_to("m.png")
    (tmp_path / "in/copies").mkdir()
    (tmp_path / "in/copies/hard.png").hardlink_to(tmp_path / "in/m.png")
    for seconds, name in enumerate(["z_older.png", "b_newer.png"], 1):
        (tmp_path / "in" / name).symlink_to("../outside.png")
        os.utime(tmp_path / "in" / name, (seconds, seconds), follow_symlinks=False)
    assert list_names(tmp_path / "in") == ["m.png", "other.png", "z_older.png"]


@pytest.mark.slow
def test_symlink_loops_and_unsupported_formats_fail_alone(tmp_path):
    write_image(tmp_path / "in/a.png", draw_nuclei(60, 60))
    for name in "loop", "loop.svs", "loop.dcm", "loop.zarr":
        (tmp_path / "in" / name).symlink_to(name)
    create_files(tmp_path, "in/b.kfb", "in/c.SDPC", "in/d.ims")
    run = cellflow.run(tmp_path / "in", tmp_path / "out", segmenter="watershed", features=())
    images = run.images.set_index("image")
    assert list(images.query("status == 'done'").index) == ["a.png"]
    assert len(images.query("status == 'failed'")) == 6
    assert "vendor's software" in images.error["b.kfb"]
    assert "bioformats2raw" in images.error["d.ims"]


@pytest.mark.slow
def test_ingest_copies_of_listed_images_are_skipped(tmp_path):
    for name in "archive/a.png", "archive/sub/b.png", "elsewhere/c.png":
        write_image(tmp_path / name, draw_nuclei(60, 60))
    cellflow.ingest(tmp_path / "archive", tmp_path / "archive/copies")
    cellflow.ingest(tmp_path / "elsewhere", tmp_path / "archive/imported")
    (tmp_path / "archive/sub/b.png").unlink()
    assert list_names(tmp_path / "archive") == ["a.png", "imported/c.png.ome.zarr"]
    assert list_names(tmp_path / "archive/copies") == ["a.png.ome.zarr", "sub/b.png.ome.zarr"]


def test_recorded_outputs_are_skipped_until_replaced(tmp_path):
    create_files(tmp_path, "a.png", "plot.png")
    record_outputs([tmp_path / "plot.png"])
    assert list_names(tmp_path) == ["a.png"]
    (tmp_path / "plot.png").write_bytes(b"another file")
    assert list_names(tmp_path) == ["a.png", "plot.png"]
