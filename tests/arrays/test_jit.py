import subprocess
import sys
import tempfile

import pytest
from support.runs import build_environment

from cellflow.arrays import compilation, jit

KERNELS = """
from cellflow.stages import kernel

@kernel
def twice(x):
    return 2 * x

@kernel
def total(n):
    return sum([twice(i) for i in range(n)])
"""
WORKER = """
import sums
print("ready", flush=True)
input()
print(sums.total(4), sum(sums.total.dispatcher.stats.cache_misses.values()))
"""


@pytest.mark.slow
def test_workers_that_start_together_compile_once(tmp_path):
    (tmp_path / "sums.py").write_text(KERNELS)
    environment = build_environment(CELLFLOW_CACHE=tmp_path / "cache")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    workers = [
        subprocess.Popen([sys.executable, "-c", WORKER], cwd=tmp_path, env=environment, **pipes)
        for _ in range(3)
    ]
    assert [worker.stdout.readline() for worker in workers] == 3 * ["ready\n"]
    for worker in workers:
        print(file=worker.stdin, flush=True)
    assert sorted(worker.communicate()[0] for worker in workers) == ["12 0\n", "12 0\n", "12 1\n"]


def test_numba_is_imported_only_as_far_as_needed(tmp_path):
    (tmp_path / "sums.py").write_text(KERNELS)
    script = (
        "import sums, sys; "
        "print('numba' in sys.modules, sums.total(4), 'numba.np.linalg' in sys.modules)"
    )
    options = {"cwd": tmp_path, "env": build_environment(CELLFLOW_CACHE=tmp_path / "cache")}
    outputs = [subprocess.check_output([sys.executable, "-c", script], **options) for _ in range(2)]
    assert outputs == [b"False 12 True\n", b"False 12 False\n"]


@pytest.mark.parametrize(
    ("mode", "is_used"), [(0o700, True), (0o755, True), (0o770, False), (0o707, False)]
)
def test_cache_root_must_not_be_writable_by_others(tmp_path, monkeypatch, mode, is_used):
    cache = tmp_path / "cache"
    cache.mkdir()
    cache.chmod(mode)
    monkeypatch.setenv("CELLFLOW_CACHE", str(cache))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    root = jit.get_cache_root.__wrapped__()
    assert (root == cache) == is_used
    assert not root.stat().st_mode & 0o022


def test_each_cpu_type_has_its_own_cache_directory(tmp_path, monkeypatch):
    directories = set()
    for name, features in [("znver2", "+avx2"), ("znver2", "-avx2"), ("skylake", "+avx2")]:
        monkeypatch.setattr(compilation, "get_host_cpu_name", lambda name=name: name)
        monkeypatch.setattr(
            compilation, "get_host_cpu_features", lambda features=features: features
        )
        directories.add(compilation._get_cache_directory.__wrapped__(tmp_path / "sums"))
    assert len(directories) == 3
