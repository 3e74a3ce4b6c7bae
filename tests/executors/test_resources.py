import os

import pytest

from cellflow.executors import resources

GIB = 2**30


@pytest.mark.parametrize(
    ("membership", "files", "expected_count"),
    [
        ("0::/job/step", {"job/memory.max": 2 * GIB, "job/step/memory.max": "max"}, 2),
        ("4:memory:/job/step", {"memory/job/memory.limit_in_bytes": 3 * GIB}, 3),
        ("0::/job/step", {"job/cpu.max": "150000 100000", "job/step/cpu.max": "max 100000"}, 2),
        ("1:cpu,cpuacct:/job", {"cpu,cpuacct/job/cpu.cfs_quota_us": -1}, 8),
    ],
)
def test_worker_count_follows_nested_cgroup_limits(
    tmp_path, monkeypatch, membership, files, expected_count
):
    for name, value in {"membership": membership, **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{value}\n")
    monkeypatch.setattr(resources, "_CGROUP_MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(resources, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(resources, "_ALLOCATION_VARIABLES", ())
    monkeypatch.setattr("distributed.system.memory_limit", lambda: 64 * GIB)
    monkeypatch.setattr(os, "process_cpu_count", lambda: 8)
    assert resources.get_allocated_worker_count() == expected_count


def test_worker_count_follows_slurm_allocation(monkeypatch):
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "1")
    assert resources.get_allocated_worker_count() == 1
