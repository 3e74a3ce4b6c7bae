"""Tests against a moto server on loopback. No other address is contacted."""

import itertools
import json
import logging
import os
import subprocess
import threading
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import tifffile
import zarr
from numpy.testing import assert_array_equal
from support.formats import (
    write_bif,
    write_czi,
    write_dicom,
    write_dicom_slide,
    write_mrxs,
    write_nd2,
    write_ome_set,
)
from support.images import draw_nuclei, generate_centres, write_archive, write_image
from support.runs import build_command, run_cli

import cellflow
from cellflow.errors import CellflowError
from cellflow.readers import local_cache, opening, s3
from cellflow.readers.discovery import list_input
from cellflow.readers.opening import list_scenes, open_image
from cellflow.runner.prune import prune
from cellflow.stages import Reader

pytestmark = pytest.mark.slow

KEY, SECRET = "DUMMYKEYOFTHETESTS", "dummy-secret-of-the-tests"
RUN_OPTIONS = {"segmenter": "watershed", "features": "shape", "tile_size": 256}
OPTIONS = ("--segmenter", "watershed", "--features", "shape", "--tile-size", "256")
_buckets = itertools.count()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """`sent` logs the path and size of each response. `refuse` selects requests to fail."""
    pytest.importorskip("s3fs")
    moto, serving = pytest.importorskip("moto.server"), pytest.importorskip("werkzeug.serving")
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    state = SimpleNamespace(sent=[], requests=0, refuse=None)
    backend = moto.create_backend_app("s3")

    def handle_request(request, respond):
        state.requests += 1
        if state.refuse and (status := state.refuse(request)):
            respond(status, [("Content-Length", "0")])
            return []
        body = b"".join(backend(request, respond))
        state.sent.append((request["PATH_INFO"], len(body)))
        return [body]

    http = serving.make_server("127.0.0.1", 0, handle_request, threaded=True)
    threading.Thread(target=http.serve_forever, args=(0.05,), daemon=True).start()
    with pytest.MonkeyPatch.context() as patch:
        for name in [*os.environ]:
            if name.upper().startswith(("AWS_", "FSSPEC_")) or name.upper().endswith("_PROXY"):
                patch.delenv(name)
        temporary = tmp_path_factory.mktemp("copies")
        for name, value in {
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{http.port}",
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_CONFIG_FILE": os.devnull,
            "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
            "AWS_MAX_ATTEMPTS": "1",
            "FSSPEC_CONFIG_DIR": str(temporary),
        }.items():
            patch.setenv(name, value)
        patch.setattr("fsspec.config.conf", {})
        patch.setattr("tempfile.tempdir", str(temporary))
        s3._connect.cache_clear()
        state.client, state.temporary = pytest.importorskip("boto3").client("s3"), temporary
        yield state
        local_cache.release_copies()
    http.shutdown()


@pytest.fixture
def upload(server):
    """Return a function that uploads a directory to a new bucket and returns its URL."""
    bucket, server.refuse = f"archive-{next(_buckets)}", None
    server.client.create_bucket(Bucket=bucket)

    def upload_directory(directory, prefix="in/"):
        for file in filter(Path.is_file, directory.rglob("*")):
            key = prefix + file.relative_to(directory).as_posix()
            server.client.put_object(Bucket=bucket, Key=key, Body=file.read_bytes())
        server.sent.clear()
        server.requests = 0
        return f"s3://{bucket}/{prefix}".rstrip("/")

    return upload_directory


def write_ome_zarr(path, image, **options):
    axes = [{"name": "c", "type": "channel"}, {"name": "y"}, {"name": "x"}]
    pyramid = {"multiscales": [{"axes": axes, "datasets": [{"path": "0"}]}]}
    zarr_format = options.pop("zarr_format", 3)
    group = zarr.create_group(path, attributes=pyramid, zarr_format=zarr_format)
    group.create_array("0", data=image.transpose(2, 0, 1).copy(), chunks=(3, 256, 256), **options)


def test_every_format_matches_local_read(
    tmp_path, upload, brightfield_image, fluorescence_image, read_image
):
    write_image(tmp_path / "a b+c [1].png", brightfield_image)
    write_image(tmp_path / "deep" / "er" / "b.tif", brightfield_image, mpp=0.5)
    write_ome_zarr(tmp_path / "c.zarr", brightfield_image, zarr_format=2)
    write_dicom_slide(tmp_path / "d", brightfield_image, name="{}_0", codec="jpeg", table=None)
    write_czi(tmp_path / "e.czi", [(brightfield_image, 0, 0, {})])
    write_nd2(tmp_path / "f.nd2", fluorescence_image[None, ..., None])
    write_mrxs(tmp_path / "g.mrxs", brightfield_image)
    write_bif(tmp_path / "h.tif", brightfield_image)
    write_ome_set(
        tmp_path / "set",
        np.array([[[fluorescence_image], [fluorescence_image // 2]]]),
        companion=True,
    )
    (tmp_path / "notes.txt").touch()
    write_image(tmp_path / ".hidden" / "i.png", brightfield_image)
    local, remote = (list_input(position).files for position in (tmp_path, upload(tmp_path) + "/"))
    assert len(local) == 9
    for local_file, remote_file in zip(local, remote, strict=True):
        assert (local_file.name, list_scenes(local_file.path)) == (
            remote_file.name,
            list_scenes(remote_file.path),
        )
        assert_array_equal(read_image(remote_file.path), read_image(local_file.path))


@pytest.mark.parametrize("name", ["a.tif", "a.zarr", "a.dcm"])
def test_window_fetches_few_bytes(tmp_path, server, upload, name):
    image = np.random.default_rng(0).integers(0, 255, (2048, 2048, 3), np.uint8)
    if name == "a.zarr":
        write_ome_zarr(tmp_path / name, image, shards=(3, 2048, 2048))
    else:
        {"a.tif": write_image, "a.dcm": write_dicom}[name](tmp_path / name, image)
    with open_image(f"{upload(tmp_path)}/{name}") as source:
        assert_array_equal(source.read(1100, 600, 200, 400), image[1100:1300, 600:1000])
    assert sum(size for _, size in server.sent) < image.nbytes / 8
    assert server.requests < 25


def test_second_run_processes_only_changes(tmp_path, server, upload):
    directory, out = write_archive(tmp_path / "in", crop_count=3, slide_size=500), tmp_path / "out"
    first = cellflow.run(url := upload(directory), out, **RUN_OPTIONS)
    assert first.cells.equals(cellflow.run(directory, tmp_path / "local", **RUN_OPTIONS).cells)
    upload(directory)  # the same content, at a later time
    assert cellflow.run(url, out, **RUN_OPTIONS).status["tiles"]["computed"] == 0
    assert not [path for path, _ in server.sent if path.endswith((".png", ".tif"))]
    write_image(directory / "crop000.png", draw_nuclei(90, 120, seed=8))
    write_image(directory / "new.png", draw_nuclei(90, 120, seed=9))
    last = cellflow.run(upload(directory), out, **RUN_OPTIONS)
    assert (last.status["tiles"]["computed"], last.status["images"]["done"]) == (2, 5)
    subprocess.run(build_command("prune", out), check=True, capture_output=True)
    assert len(cellflow.open_run(out).images) == 5


def test_local_and_remote_manifests(tmp_path, upload):
    directory = write_archive(tmp_path / "in", crop_count=2, slide_count=0)
    (directory / "m.csv").write_bytes(b"image,site\r\n../in/crop000.png,A\r\n")
    url = upload(directory)
    assert list_input(f"{url}/m.csv").files[0].path == f"{url}/crop000.png"
    (tmp_path / "m.csv").write_text(f"image\n{url}/crop001.png\n{url}/gone.png\nin/crop000.png\n")
    images = cellflow.run(tmp_path / "m.csv", tmp_path / "out", **RUN_OPTIONS).images
    assert dict(zip(images["image"], images["status"], strict=True)) == {
        "in/crop000.png": "done",
        f"{url}/crop001.png": "done",
        f"{url}/gone.png": "failed",
    }


def test_credentials_are_not_stored(tmp_path, upload):
    url, out = (
        upload(write_archive(tmp_path / "in", crop_count=1, slide_size=500)),
        tmp_path / "out",
    )
    for arguments in (
        (
            "submit",
            f"{url}/slide0.tif",
            f"{url}/crop000.png",
            "--out",
            out,
            "--workers=1",
            *OPTIONS,
        ),
        ("status", out, "--watch", "--json"),
    ):
        done = subprocess.run(build_command(*arguments), capture_output=True, text=True, check=True)
    status = json.loads(done.stdout.splitlines()[-1])
    assert (status["state"], status["images"]["done"]) == ("done", 2)
    assert status["cells"] == len(generate_centres(500, 500)) + len(generate_centres(90, 120))
    for file in filter(Path.is_file, out.rglob("*")):
        assert not any(word.encode() in file.read_bytes() for word in (KEY, SECRET, "Unclosed"))


@pytest.mark.parametrize("status", ["403 Forbidden", "400 Bad Request"])
@pytest.mark.parametrize("name", ["a.tif", "a.zarr", "a.dcm"])
def test_failed_request_is_retried_by_next_run(
    tmp_path, server, upload, brightfield_image, name, status
):
    directory = tmp_path / "in"
    directory.mkdir()
    tifffile.imwrite(directory / "a.tif", brightfield_image, tile=(64, 64))
    write_ome_zarr(directory / "a.zarr", brightfield_image)
    write_dicom(directory / "a.dcm", brightfield_image)
    url = f"{upload(directory)}/{name}"

    def refuse_pixel_requests(request):
        pixels = not request.get("HTTP_RANGE", "bytes=0-").startswith("bytes=0-")
        return status if pixels or "/c/" in request["PATH_INFO"] else None

    server.refuse = refuse_pixel_requests
    assert "S3 " in cellflow.run(url, tmp_path / "out", **RUN_OPTIONS).images["error"][0]
    server.refuse = None
    assert cellflow.run(url, tmp_path / "out", **RUN_OPTIONS).status["state"] == "done"


def test_plugin_receives_local_copy(tmp_path, server, upload, monkeypatch):
    class Plugin(Reader):
        def scenes(self, path):
            return [type(path), path.name, Path(os.fspath(path)).read_text()]

        def open(self, path, scene=""):
            raise NotImplementedError

    monkeypatch.setattr(opening, "select_reader", lambda path: Plugin())
    for name in "abc":
        (tmp_path / f"{name}.scan").write_text(name)
    url = upload(tmp_path)
    for name in "aabc":
        assert list_scenes(f"{url}/{name}.scan") == [type(tmp_path), f"{name}.scan", name]
    assert len([path for path, size in server.sent if size == 1]) == 3
    assert len(list(server.temporary.rglob("*.scan"))) == 2
    local_cache.release_copies()
    assert not list(server.temporary.rglob("*.scan"))


def test_bucket_root_as_input(tmp_path, server, upload, brightfield_image):
    write_dicom_slide(tmp_path, brightfield_image)
    write_image(tmp_path / "sub" / "a.png", brightfield_image)
    url = upload(tmp_path, prefix="")
    for marker in "sub/", "empty/":
        server.client.put_object(Bucket=url.removeprefix("s3://"), Key=marker)
    assert [file.name for file in list_input(url).files] == ["b.dcm", "sub/a.png"]
    with pytest.raises(CellflowError, match="--out cannot be on S3"):
        cellflow.run(url, f"{url}/out", **RUN_OPTIONS)


def test_anonymous_access(tmp_path, server, upload, brightfield_image):
    write_image(tmp_path / "a.png", brightfield_image)
    url = upload(tmp_path)
    server.client.put_object_acl(Bucket=url.split("/")[2], Key="in/a.png", ACL="public-read")
    server.refuse = lambda request: "HTTP_AUTHORIZATION" in request and "403 Forbidden"
    assert "FSSPEC_S3_ANON=true" in run_cli("inspect", f"{url}/a.png", exit_code=2)
    assert "300 x 200" in run_cli("inspect", f"{url}/a.png", FSSPEC_S3_ANON="true")


def test_archived_object_is_named(tmp_path, server, upload, brightfield_image):
    url = upload(tmp_path)
    bucket = url.split("/")[2]
    server.client.put_object(Bucket=bucket, Key="in/a.svs", Body=bytes(99), StorageClass="GLACIER")
    [error] = cellflow.run(url, tmp_path / "out", **RUN_OPTIONS).images["error"]
    assert "archived" in error and "credentials" not in error


def test_missing_object_is_named(upload, tmp_path):
    with pytest.raises(CellflowError, match=r"cannot read s3://archive.*No such object"):
        list_input(f"{upload(tmp_path)}/nothing")


@pytest.mark.parametrize("url", [f"s3://{KEY}:{SECRET}@b/a.png", f"ftp://{KEY}:{SECRET}@/a.png"])
def test_url_with_credentials_is_refused_without_echo(tmp_path, server, url):
    (tmp_path / "m.csv").write_text(f"image\n{url}\n")
    for given in url, tmp_path / "m.csv":
        with pytest.raises(CellflowError, match="s3://") as caught:
            cellflow.run(given, tmp_path / "out", **RUN_OPTIONS)
        assert SECRET not in str(caught.value)
    assert not (tmp_path / "out").exists()


def test_prune_removes_only_deleted_objects(tmp_path, server, upload):
    url, out = upload(write_archive(tmp_path / "in", crop_count=2, slide_count=0)), tmp_path / "out"
    cellflow.run(url, out, **RUN_OPTIONS)
    server.client.delete_object(Bucket=url.split("/")[2], Key="in/crop001.png")
    assert prune(out).removed == ["crop001.png"]
    assert list(cellflow.open_run(out).images.image) == ["crop000.png"]
