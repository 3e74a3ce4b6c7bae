"""Run the CLI in another process, and inspect run directories."""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import cellflow
from support.forked_cli import fork_cli
from support.images import draw_nuclei, generate_centres, write_image

PLUGIN_DIRECTORY = Path(__file__).parent / "plugin"
TIMEOUT_S = 400


def build_environment(**variables):
    """Return `os.environ` with the probe plugin on PYTHONPATH, and `variables` added."""
    overrides = {name: str(value) for name, value in variables.items()}
    return os.environ | {"PYTHONPATH": str(PLUGIN_DIRECTORY)} | overrides


def build_command(*arguments):
    return [sys.executable, "-m", "cellflow", *map(str, arguments)]


def run_cli(*arguments, exit_code=0, cwd=None, new_interpreter=False, **variables):
    """Run `cellflow` with the probe plugin, check `exit_code`, and return stdout and stderr.

    A test of the interpreter's start-up or of cellflow's imports needs `new_interpreter`.
    """
    environment = build_environment(**variables)
    with tempfile.NamedTemporaryFile() as file:
        # The fork server is outside the network namespace of the tests' Slurm.
        if new_interpreter or "SLURM_CONF" in environment:
            options = {"env": environment, "cwd": cwd, "stdout": file, "stderr": file}
            actual_code = subprocess.call(build_command(*arguments), timeout=TIMEOUT_S, **options)
        else:
            process = fork_cli(arguments, environment, file.name, cwd)
            process.join(TIMEOUT_S)
            actual_code = process.exitcode
            process.kill()
        output = Path(file.name).read_text()
    assert actual_code == exit_code, output
    assert "Traceback" not in output
    return output


def start_cli(*arguments, **variables):
    """Start `cellflow` in the background, and return its `multiprocessing.Process`."""
    return fork_cli(arguments, build_environment(**variables))


def read_run_status(out):
    return cellflow.open_run(out).status


def read_run_summary(out):
    """Return the summary of the latest run in `out`."""
    return json.loads(max((out / "summaries").iterdir()).read_text())


def wait_until(condition, timeout=180):
    """Poll `condition` until it returns a true value, and return that value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"condition still false after timeout={timeout} s"
        time.sleep(0.02)
    return value


def read_lines(path):
    return path.read_text().splitlines() if path.exists() else []


class Results:
    """The tables and label images of a run directory, in memory."""

    def __init__(self, out):
        run = cellflow.open_run(out)
        self.cells, self.images = run.cells, run.images
        self.labels = {name: run.labels(name).compute(scheduler="sync") for name in run.finished}

    def assert_equal(self, out):
        actual = Results(out)
        pd.testing.assert_frame_equal(self.cells, actual.cells, check_exact=True)
        pd.testing.assert_frame_equal(self.images, actual.images, check_exact=True)
        for image, labels in self.labels.items():
            np.testing.assert_array_equal(labels, actual.labels[image])


def assert_same_results(first, second):
    Results(first).assert_equal(second)


def train_model(path, features=("shape",), seed=0):
    """Train an ELM on nuclei labelled "a" and "b" alternately, at 0.5 µm per pixel."""
    write_image(path.parent / "training" / "field.png", draw_nuclei(300, 300))
    centres = generate_centres(300, 300)
    rows = [f"field.png,{x},{y},{'ab'[index % 2]}" for index, (y, x) in enumerate(centres)]
    points = path.parent / "training" / "points.csv"
    points.write_text("\n".join(["image,x,y,class", *rows]))
    run_cli(
        *("train", points, "--out", path, "--mpp", 0.5, "--classifier", "elm", "--folds", 0),
        *("--features", ",".join(features), "--seed", seed),
    )
    return path


class Killed(BaseException):
    pass


def kill_at_rename(run, rename_count, **options):
    """Call `run` as if the process died at a rename. Returns whether it did."""
    remaining = [rename_count]

    def count_calls(function):
        def rename(source, target):
            remaining[0] -= "status.json" not in str(target)
            if remaining[0] < 0 and "status.json" not in str(target):
                raise Killed
            return function(source, target)

        return rename

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "rename", count_calls(os.rename))
        patch.setattr(os, "replace", count_calls(os.replace))
        try:
            run(**options)
        except Killed:
            return True
    return False
