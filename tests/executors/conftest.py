import os

import pytest


@pytest.fixture
def install_command(tmp_path, monkeypatch):
    """Return a function that puts a shell script on PATH. `$STATE` is a directory for its use."""
    directory = tmp_path / "bin"
    directory.mkdir()
    monkeypatch.setenv("PATH", f"{directory}:{os.environ['PATH']}")

    def write_script(name, body):
        log_call = f'echo "$*" >> "$STATE/{name}.calls"'
        (directory / name).write_text(f"#!/bin/sh\nSTATE='{tmp_path}'\n{log_call}\n{body}\n")
        (directory / name).chmod(0o755)

    return write_script
