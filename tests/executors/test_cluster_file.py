import re
import subprocess
from pathlib import Path

import pytest
from support.images import write_archive
from support.runs import run_cli

from cellflow import CellflowError
from cellflow.executors.base import ExecutorPaths
from cellflow.runner.execution import read_cluster_file

DEPLOY = Path(__file__).parents[2] / "deploy"
SHELL_METACHARACTERS = "o 'u\" $(touch pwned) %j 细"


@pytest.mark.parametrize("system", ["slurm", "pbs", "sge", "lsf"])
def test_worker_script_is_valid_bash_for_any_path(system):
    root = Path("/data", SHELL_METACHARACTERS)
    paths = ExecutorPaths(root, root / "tmp", root / "log", root / "jobs")
    config = read_cluster_file(DEPLOY / f"{system}.toml")
    script = config.build_worker_script(paths, "tls://driver:1", paths.scratch, "job0")
    subprocess.run(["bash", "-n"], input=script, text=True, check=True)
    assert ("-S /bin/bash\n" in script) == (system in ("pbs", "sge"))


@pytest.mark.slow
def test_dry_run_prints_script_and_writes_nothing(tmp_path):
    images = write_archive(tmp_path / "in", crop_count=2, slide_count=0)
    options = "--segmenter", "blobs", "--cluster", DEPLOY / "slurm.toml", "--dry-run"
    output = run_cli("run", images, "--out", tmp_path / "out", *options)
    assert "2 to process" in output
    assert re.search(r"CPU hours  about [\d.]+ ", output)
    assert "--tls-key" in output[output.index("#!") :]
    assert list(tmp_path.iterdir()) == [images]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("max_job = 3", "did you mean 'max_jobs'"),
        ("memory = 16", "with its unit"),
        ('memory = "100MB"', "at least 500MB"),
        ('walltime = "4:00"', "HH:MM:SS"),
        ('queue = "a\\nrm x"', "queue"),
        ("cores = ", "not valid TOML"),
    ],
)
def test_invalid_cluster_file_is_rejected(tmp_path, line, message):
    (path := tmp_path / "cluster.toml").write_text(f'system = "slurm"\n{line}')
    with pytest.raises(CellflowError, match=message):
        read_cluster_file(path)
