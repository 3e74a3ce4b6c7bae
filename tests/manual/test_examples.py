"""Run the manual's fenced blocks verbatim: each page in order, in its own directory."""

import os
import re
import shlex
import subprocess
import sys
import tomllib
from functools import partial
from importlib.metadata import EntryPoint
from pathlib import Path
from types import ModuleType

import numpy as np
import pytest
from manual import example_inputs, pages
from readers.test_s3 import server  # noqa: F401
from support.runs import read_run_status, run_cli, wait_until
from support.slurm import get_slurm_skip_reason, start_slurm

import cellflow
from cellflow.pipeline.selection import choose_pipeline
from cellflow.plugins.discovery import MANIFEST_NAME, read_manifest_offers
from cellflow.runner.execution import read_cluster_file

# Shell lines, and Python blocks, that match one of these are not run.
EXEMPT = {
    r"^pip install |^uv venv |^source ": "changes the environment",
    r"^make |^pytest ": "would start this suite again",
    r"^cellflow plugins new rim": "its result, cellflow-example, is installed and has that name",
    r"^cellflow view ": "serves until it is interrupted",
    r"^napari ": "opens a window",
    r"^cellflow-net |--classifier cnn": "trains a network for minutes",
    r"--pipeline cervical-deep|--features \S*deep|\[\"deep\"\]": "downloads a network",
    r"--segmenter (cellpose|stardist)": "downloads a network",
    r"scanpy\.": "scanpy is no dependency",
}
# A command in which a shell would only split words, and remove quotes and a comment.
PLAIN_COMMAND = re.compile(r"cellflow ([\w ./:=,-]|'[^']*')*( #.*)?")


def is_exempt(text):
    return any(re.search(pattern, text) for pattern in EXEMPT)


def iter_runnable_blocks(page):
    """Yield the language and the text of each block, without what `EXEMPT` matches."""
    for language, text in pages.list_code_blocks(page):
        if language == "sh":
            yield (
                language,
                "\n".join(line for line in pages.split_shell_lines(text) if not is_exempt(line)),
            )
        elif language not in ("csv", "json", "text") and not is_exempt(text):
            yield language, text


def run_commands(script):
    """Run a block of plain `cellflow` commands without the cost of new interpreters."""
    lines = list(filter(None, script.splitlines()))
    if not all(map(PLAIN_COMMAND.fullmatch, lines)):
        return run_shell(script)
    for line in lines:
        run_cli(*shlex.split(line, comments=True)[1:], PYTHONPATH=os.environ.get("PYTHONPATH", ""))


def run_shell(script):
    process = subprocess.run(
        ["bash", "-exo", "pipefail", "-c", script],
        env=os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=900,
    )
    assert process.returncode == 0 and "Traceback" not in process.stdout, process.stdout


def run_python(script, text):
    """Execute `text` from a file, because pydantic reads attribute docstrings from the source."""
    script.__file__ = str(path := Path("example.py").absolute())
    path.write_text(text)
    exec(compile(text, path, "exec"), vars(script))


def load_toml(text):
    """A first line such as `# mine.toml` names the file, for the commands that follow."""
    name_match, keys = re.match(r"# (\S+\.toml)\n", text), tomllib.loads(text)
    path = Path(name_match[1] if name_match else "example.toml")
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)
    if path.name == "pyproject.toml":
        assert keys["project"]["entry-points"]["cellflow"]
    elif path.name == MANIFEST_NAME:
        with pytest.MonkeyPatch.context() as patch:
            patch.syspath_prepend(Path.cwd())
            assert read_manifest_offers(EntryPoint("example", path.parent.name, "cellflow"))
    elif "system" in keys:
        read_cluster_file(path)
    else:
        choose_pipeline(path)


def wait_for_runs():
    """Wait for detached runs and check their status, which no exit code reports."""
    for run in (file.parent for file in Path().glob("*/run.json")):
        wait_until(lambda run=run: read_run_status(run)["state"] not in ("queued", "running"), 600)
        status = read_run_status(run)
        assert status["state"] == "done" and status["cells"], status


@pytest.fixture
def slurm(monkeypatch):
    if reason := get_slurm_skip_reason():
        pytest.skip(reason)
    with start_slurm(monkeypatch):
        yield


@pytest.fixture
def bucket(server, tmp_path):  # noqa: F811
    """On moto's server, to which the AWS variables then point."""
    example_inputs.write_slide(path := tmp_path / "001.svs")
    server.client.create_bucket(Bucket="archive")
    server.client.upload_file(path, "archive", "2026/001.svs")


@pytest.mark.slow
@pages.every_page
def test_examples_run(page, tmp_path, monkeypatch, request):
    examples = "\n".join(text for _, text in iter_runnable_blocks(page))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    if re.search(r"--cluster|cluster=|sbatch", examples):
        request.getfixturevalue("slurm")
    if "s3://" in examples:
        request.getfixturevalue("bucket")
    example_inputs.create_inputs(examples)
    monkeypatch.setitem(sys.modules, "example", script := ModuleType("example"))
    vars(script).update(example_inputs.create_variables(), cellflow=cellflow, np=np)
    shell = run_shell if page == pages.ROOT / "README.md" else run_commands
    runners = {"sh": shell, "toml": load_toml, "python": partial(run_python, script)}
    for language, text in iter_runnable_blocks(page):
        runners[language](text)
        wait_for_runs()


@pytest.mark.parametrize("pattern", EXEMPT)
def test_each_exemption_is_needed(pattern):
    texts = [text for page in pages.PAGES for _, text in pages.list_code_blocks(page)]
    assert any(re.search(pattern, text, re.M) for text in texts)
