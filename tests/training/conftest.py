import numpy as np
import pytest
from click.testing import CliRunner
from support.labelled_data import make_fields, write_csv

from cellflow.cli import main


@pytest.fixture(autouse=True)
def chdir_to_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def rows(tmp_path):
    """The rows of points.csv, which is in the working directory with its images and masks."""
    return make_fields(tmp_path)


@pytest.fixture
def table(tmp_path):
    rng = np.random.default_rng(0)
    codes = np.repeat([0, 1, 2], [60, 40, 20])
    values = rng.normal(size=(120, 3)) + 4 * np.eye(3)[codes]
    names = np.array(["normal", "mild", "severe"])[codes]
    return write_csv(tmp_path / "table.csv", "a,b,c,class", np.c_[values.round(3), names])


@pytest.fixture
def invoke_cli():
    return lambda line: CliRunner().invoke(main, line.split(), catch_exceptions=False)
