import os
import signal
import socket
import subprocess

import psutil
import pytest
from support.runs import build_command
from support.viewer import Client, serve_run

import cellflow
from cellflow.errors import CellflowError
from cellflow.viewer.server import Viewer

pytestmark = pytest.mark.slow


def test_every_route_needs_the_token(client):
    for path in "", "viewer.js", "api/run", "api/thumbnail":
        assert client.request(path, image="a.png").status_code == 200
        for token in None, "", "é", client.token[:-1]:
            assert client.request(path, image="a.png", token=token).status_code == 403


def test_host_and_origin_are_checked(client):
    def get_status(**headers):
        return client.request("api/classes", {}, headers).status_code

    assert get_status(Host="localhost:9000", Origin="http://localhost:9000") == 200
    assert get_status(Host="localhost.example") == 403
    assert get_status(Host="localhost:9000", Origin="http://localhost:9001") == 403
    assert get_status(Origin="null") == 403


def test_only_the_finished_images_of_the_run_are_served(client, inputs):
    for image in str(inputs / "a.png"), "../a.png", "broken.tif":
        assert client.request("api/thumbnail", image=image).status_code == 404


def test_invalid_requests_name_the_parameter(client):
    tile = {"image": "a.png", "zoom": 0, "column": 0, "row": 0}
    for change, expected in [
        ({"zoom": "x"}, "zoom"),
        ({"column": 9}, "column 9"),
        ({"channel": "0:red:0:1"}, "channel"),
    ]:
        response = client.request("api/pixels", **tile | change)
        assert response.status_code == 400 and expected in response.text
    assert "no column 'x2'" in client.request("api/legend", image="a.png", column="x2").text


def test_port_in_use_is_an_error(classified_run):
    with socket.create_server(("127.0.0.1", 0)) as other:
        port = other.getsockname()[1]
        with pytest.raises(CellflowError, match=f"port {port}.*--port"):
            Viewer(classified_run, port)


def test_read_only_directory_can_be_browsed(run_copy, monkeypatch):
    def list_files():
        return {path: path.stat().st_mtime_ns for path in run_copy.rglob("*")}

    # File modes do not restrict root, which tests may run as.
    monkeypatch.setattr(os, "access", lambda path, mode: not mode & os.W_OK)
    before = list_files()
    with serve_run(run_copy) as client:
        assert not client.call("run")["writable"]
        [cell, *_] = client.call("gallery")["cells"]
        assert client.call("image", image="slide.tif")["width"] == 4200
        assert client.request("api/labels", {"cells": [cell]}).status_code == 403
        client.viewer.session.close()
    assert list_files() == before


def test_labels_survive_a_kill_and_reach_the_results(run_copy, cells):
    def start_server():
        process = subprocess.Popen(build_command("view", run_copy), stdout=subprocess.PIPE)
        with process.stdout:
            return process, Client(process.stdout.readline().decode().strip())

    process, client = start_server()
    try:
        sockets = psutil.Process(process.pid).net_connections()
        assert {item.laddr.ip for item in sockets} == {"127.0.0.1"}
        client.call("classes", {"add": "stroma"})
        client.label_cells(cells[:3], "stroma")
        process.kill()
        process.wait()
        process, client = start_server()
        assert client.call("run")["label_counts"] == [["stroma", 3]]
        process.send_signal(signal.SIGTERM)
        assert process.wait(300) == 0
    finally:
        process.kill()
    corrected = cellflow.open_run(run_copy).cells
    assert corrected.index[corrected["class"] == "stroma"].tolist() == [0, 1, 2]
