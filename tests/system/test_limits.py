import os
import sys
from pathlib import Path

import pytest
import torch

from rlkit import NotEnoughMemoryError, UsageError, allocate
from rlkit.system import cgroups
from rlkit.system.devices import resolve_device
from rlkit.system.resources import torch_threads, usable_cores


def lay_out(monkeypatch, root, membership, mounts, files):
    """A /proc/self and the cgroup folders that it points to."""
    (root / "cgroup").write_text(membership)
    lines = [
        f"3{i} 2 0:3 {inner} {root / at} rw shared:4 - {kind}" for i, (inner, at, kind) in enumerate(mounts)
    ]
    (root / "mountinfo").write_text("\n".join(lines))
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    monkeypatch.setattr(cgroups, "PROC", root)


def test_v2_takes_the_tightest_ancestor_and_counts_file_cache_as_free(tmp_path, monkeypatch):
    files = {
        "fs/job/memory.max": 1000,
        "fs/job/memory.current": 700,
        "fs/job/memory.stat": "anon 500\nactive_file 50\ninactive_file 100\nshmem 50",
        "fs/job/cpu.max": "150000 100000",
        "fs/job/task/memory.max": 900,
        "fs/job/task/memory.current": 100,
        "fs/job/task/cpu.max": "max 100000",
    }
    lay_out(monkeypatch, tmp_path, "0::/job/task\n", [("/", "fs", "cgroup2 cgroup2 rw")], files)
    assert cgroups.free_bytes() == 1000 - 700 + 150
    assert cgroups.cpu_quota() == 1.5


def test_v1_in_a_container_that_mounts_its_own_group(tmp_path, monkeypatch):
    files = {
        "mem/memory.limit_in_bytes": 4000,
        "mem/memory.usage_in_bytes": 1000,
        "mem/memory.stat": "inactive_file 1\ntotal_inactive_file 200",
        "mem/inner/memory.limit_in_bytes": 2**63 - 4096,
        "cpu/cpu.cfs_quota_us": 300000,
        "cpu/cpu.cfs_period_us": 100000,
    }
    mounts = [
        ("/docker/x", "mem", "cgroup cgroup rw,memory"),
        ("/docker/x", "cpu", "cgroup cgroup rw,cpu,cpuacct"),
    ]
    lay_out(monkeypatch, tmp_path, "4:memory:/docker/x/inner\n2:cpu,cpuacct:/docker/x\n", mounts, files)
    assert cgroups.free_bytes() == 3200
    assert cgroups.cpu_quota() == 3


def test_no_cgroups_means_no_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(cgroups, "PROC", tmp_path)
    assert (cgroups.free_bytes(), cgroups.cpu_quota()) == (None, None)


def test_cgroup_limits_bind_before_the_hosts(tmp_path, monkeypatch):
    files = {"fs/memory.max": 2**20, "fs/memory.current": 0, "fs/cpu.max": "50000 100000"}
    lay_out(monkeypatch, tmp_path, "0::/\n", [("/", "fs", "cgroup2 cgroup2 rw")], files)
    assert usable_cores() == 1
    with pytest.raises(NotEnoughMemoryError, match="limited by cgroup"):
        allocate(0.0, (2**20,))


@pytest.mark.skipif(sys.platform != "linux", reason="affinity is Linux's")
def test_usable_cores_follow_affinity():
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(before)})
    try:
        assert usable_cores() == 1
    finally:
        os.sched_setaffinity(0, before)


def test_torch_threads_are_put_back():
    before = torch.get_num_threads()
    with torch_threads(1):
        assert torch.get_num_threads() == 1
    assert torch.get_num_threads() == before


@pytest.mark.parametrize(("name", "message"), [("cuda:99", "not there"), ("gpu", "must be auto, cpu")])
def test_a_missing_device_is_an_error(name, message):
    with pytest.raises(UsageError, match=message):
        resolve_device(name)


@pytest.mark.skipif(sys.platform != "linux", reason="needs a tmpfs")
def test_a_folder_in_memory_is_checked_against_ram_too():
    with pytest.raises(NotEnoughMemoryError, match="GiB  RAM"):
        allocate(0.0, (2**50,), folder=Path("/dev/shm"))
