"""A run needs no network, and one that cannot start launches no process."""

import json
import zipfile

import pytest
from support.images import write_archive
from support.runs import read_lines, read_run_status, run_cli, train_model

pytestmark = pytest.mark.slow

# A sitecustomize module: each process logs its pid, and an audit hook blocks non-loopback hosts.
OFFLINE = """
import os, socket, sys

def block_network(event, arguments):
    if event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    elif event in ("socket.getaddrinfo", "socket.gethostbyname"):
        host = arguments[0]
    else:
        return
    if host not in (None, "", "localhost", "127.0.0.1", "::1", socket.gethostname()):
        raise OSError(101, "Network is unreachable")

sys.addaudithook(block_network)
with open(os.path.join(os.path.dirname(__file__), "processes"), "a") as file:
    print(os.getpid(), file=file)
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return train_model(tmp_path_factory.mktemp("model") / "a.model")


@pytest.fixture
def node(tmp_path):
    """A directory for PYTHONPATH, which also holds the input images."""
    (tmp_path / "sitecustomize.py").write_text(OFFLINE)
    write_archive(tmp_path / "in", crop_count=2, slide_size=400)
    return tmp_path


def test_workers_need_no_network(node, model):
    options = "--model", model, "--mpp", 0.5, "--workers", 1, "--tile-size", 256
    run_cli("run", "in", "--out", "out", *options, cwd=node, new_interpreter=True, PYTHONPATH=node)
    assert len(read_lines(node / "processes")) > 1
    assert read_run_status(node / "out")["images"]["done"] == 3


@pytest.mark.parametrize("command", ["run", "submit"])
@pytest.mark.parametrize("newer", ["model", "directory", "pipeline"])
def test_newer_format_is_rejected_before_workers_start(node, command, newer, model):
    with zipfile.ZipFile(model) as old, zipfile.ZipFile(node / "newer.model", "w") as new:
        for name in old.namelist():
            new.writestr(
                name, old.read(name).replace(b'"format_version": ', b'"format_version": 9')
            )
    (node / "newer/.cellflow").mkdir(parents=True)
    (node / "newer/run.json").write_text(json.dumps({"format_version": 91}))
    (node / "newer.toml").write_text('base = "histology"\nfuture = true')
    message, *options = {
        "model": ("newer cellflow", "--out", "out", "--model", "newer.model"),
        "directory": ("newer cellflow", "--out", "newer"),
        "pipeline": ("future", "--out", "out", "--pipeline", "newer.toml"),
    }[newer]
    arguments = command, "in", *options, "--workers", 2
    assert message in run_cli(
        *arguments, exit_code=2, cwd=node, new_interpreter=True, PYTHONPATH=node
    )
    assert len(read_lines(node / "processes")) == 1
