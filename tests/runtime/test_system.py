"""The limits of cgroups, on trees laid out as the kernel's are."""

from types import SimpleNamespace
from unittest import mock

import pytest

from dflash_gguf.convert import encode
from dflash_gguf.formats import cgroups
from dflash_gguf.runtime import system

V1 = "5:memory:/{0}\n4:cpuset:/\n3:cpu,cpuacct:/{0}\n0::/{0}\n"
V1_NO_LIMIT = 9223372036854771712


@pytest.fixture
def tree(tmp_path, monkeypatch):
    """Puts the process on a machine with 8 cores and 1,000 free bytes."""

    def build(membership, files):
        for name, value in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{value}\n")
        read = cgroups.read_setting

        def read_fake(path):
            if path == "/proc/self/cgroup":
                return membership
            return read(path) if path.startswith(str(tmp_path)) else ""

        for module in (system, cgroups):
            monkeypatch.setattr(module, "read_setting", read_fake)

    monkeypatch.setattr(cgroups, "_CGROUP_MOUNT", tmp_path)
    monkeypatch.setattr(system.os, "sched_getaffinity", lambda _: range(8), raising=False)
    machine = SimpleNamespace(available=900, free=100, total=1000)
    monkeypatch.setattr(system.psutil, "virtual_memory", lambda: machine)
    monkeypatch.setattr(system.psutil, "swap_memory", lambda: machine)
    return build


def v1_quota(folder, quota):
    return {f"{folder}/cpu.cfs_quota_us": quota, f"{folder}/cpu.cfs_period_us": 100}


@pytest.mark.parametrize(
    ("membership", "files", "threads"),
    [
        ("", {}, 8),
        ("0::/\n", {"cpu.max": "250 100"}, 2),
        ("0::/a/b\n", {"a/b/cpu.max": "300 100", "a/cpu.max": "max 100"}, 3),
        ("0::/a/b\n", {"a/b/cpu.max": "600 100", "a/cpu.max": "400 100"}, 4),
        ("0::/a/b\n", {"a/b/cpu.max": "max 100", "a/c/cpu.max": "100 100"}, 8),
        ("0::/a:b c\n", {"a:b c/cpu.max": "10 100"}, 1),
        (V1.format("a/b"), v1_quota("cpu/a/b", -1) | v1_quota("cpu/a", 500), 5),
        (V1.format("docker/id"), v1_quota("cpu", 200), 2),
        (V1.format("docker/id/job"), v1_quota("cpu", 400) | v1_quota("cpu/job", 300), 3),
    ],
)
def test_threads_keep_to_the_tightest_quota(membership, files, threads, tree):
    tree(membership, files)
    assert system.default_threads() == threads


def v2_memory(folder, limit, usage, stat=""):
    values = {"max": limit, "current": usage, "stat": stat}
    return {f"{folder}/memory.{name}": value for name, value in values.items()}


def v1_memory(folder, limit, usage, stat=""):
    values = {"limit_in_bytes": limit, "usage_in_bytes": usage, "stat": stat}
    return {f"{folder}/memory.{name}": value for name, value in values.items()}


# Shared memory is counted as file cache, but cannot be dropped.
V2_STAT = "anon 100\nfile 350\nshmem 50\ninactive_file 100\nactive_file 200\nslab_reclaimable 10"
V1_STAT = "cache 9\nactive_file 9\ntotal_cache 350\ntotal_inactive_file 100\ntotal_active_file 200"


@pytest.mark.parametrize(
    ("membership", "files", "free"),
    [
        ("", {}, 1000),
        ("0::/\n", v2_memory(".", 500, 200), 300),
        ("0::/a\n", v2_memory("a", "max", 200), 1000),
        ("0::/a\n", v2_memory("a", 5000, 200), 1000),
        ("0::/a\n", v2_memory("a", 500, 460, V2_STAT), 350),
        ("0::/a\n", v2_memory("a", 500, 510), 0),
        ("0::/a/b\n", v2_memory("a/b", 500, 100) | v2_memory("a", 800, 700), 100),
        (V1.format("a"), v1_memory("memory/a", V1_NO_LIMIT, 450), 1000),
        (V1.format("a"), v1_memory("memory/a", 500, 450, V1_STAT), 350),
        (V1.format("a/b"), v1_memory("memory/a/b", 900, 5) | v1_memory("memory/a", 500, 50), 450),
        (V1.format("docker/id"), v1_memory("memory", 500, 100), 400),
    ],
)
def test_free_memory_is_the_least_that_any_cgroup_has_left(membership, files, free, tree):
    tree(membership, files)
    assert system.free_memory() == free


def test_the_converter_keeps_to_the_quota_too(tree):
    tree("0::/\n", {"cpu.max": "300 100"})
    with mock.patch.object(encode, "ThreadPoolExecutor") as pool:
        list(encode.encode([]))
    pool.assert_called_once_with(3)
