import functools
import sys

import pytest

from cellflow.plugins import registry


@pytest.fixture
def site(tmp_path):
    (tmp_path / "site").mkdir()
    return tmp_path / "site"


@pytest.fixture
def restart(site, monkeypatch):
    """A function that resets the registry, so that it scans `site` as a new process would."""

    def unload_modules():
        for name, module in sys.modules.copy().items():
            if (vars(module).get("__file__") or "").startswith(str(site)):
                del sys.modules[name]

    def reset_registry():
        unload_modules()
        monkeypatch.syspath_prepend(site)
        monkeypatch.setattr(registry, "_get_registry", functools.cache(registry._Registry))

    monkeypatch.setattr(sys, "dont_write_bytecode", True)  # .pyc mtimes have 1 s resolution
    yield reset_registry
    unload_modules()
