"""docs/api.md matches the docstrings from which it is generated."""

import runpy

import pytest
from manual.pages import ROOT


@pytest.fixture(scope="module")
def generator():
    return runpy.run_path(str(ROOT / "tools" / "generate_api_reference.py"))


def test_committed_page_is_current(generator):
    committed = generator["OUTPUT_PATH"].read_text(encoding="utf-8")
    assert committed == generator["render_page"](), "run python tools/generate_api_reference.py"


def test_docstring_sections_become_list_items(generator):
    docstring = """Copy <image>, as in
docs/export.md.

Parameters
----------
path : str
    The ``*.svs``
    file.

Returns
-------
Path

Examples
--------
>>> 1
"""
    assert generator["split_docstring"](docstring) == (
        [r"Copy \<image>, as in [export](export.md)."],
        ["- `path` (str): The `*.svs` file.", "- Returns `Path`"],
    )
