"""Run the doctests of every module in the core and the bundled plugins."""

import doctest
import importlib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
MODULE_NAMES = [
    ".".join(path.relative_to(package.parent).with_suffix("").parts).removesuffix(".__init__")
    for package in [ROOT / "cellflow", *sorted(ROOT.glob("plugins/*/cellflow_*"))]
    for path in sorted(package.rglob("*.py"))
    if ">>> " in path.read_text()
]


@pytest.mark.parametrize("module_name", MODULE_NAMES)
def test_doctests_pass(module_name):
    results = doctest.testmod(importlib.import_module(module_name))
    assert results.attempted and not results.failed
