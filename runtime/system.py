"""The cores and the memory that this process may use."""

import os
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path

import psutil

from .options import MAX_THREADS

_CGROUP_MOUNT = Path("/sys/fs/cgroup")
# In cgroup v2 and v1: the limit, the usage, and the keys of memory.stat that can be reclaimed.
_MEMORY_FILES = (
    ("memory.max", "memory.current", ("active_file", "inactive_file", "slab_reclaimable")),
    (
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
)


def default_threads() -> int:
    """One for each physical core that this process may use, within its cgroups' quotas.

    Efficiency cores are left out, since all threads wait for the slowest after each operation.
    """
    if not psutil.LINUX:
        return min(_performance_cores() or psutil.cpu_count(logical=False) or 1, MAX_THREADS)
    # psutil counts the machine's cores, not those of an affinity mask.
    allowed = set(os.sched_getaffinity(0))
    cores = {
        _read(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") or cpu
        for cpu in allowed - _efficiency_cpus() or allowed
    }
    return max(1, min(len(cores), MAX_THREADS, *_cpu_quotas()))


def free_memory() -> int:
    """Bytes that this process can still take, within its cgroups' limits."""
    memory = psutil.virtual_memory()
    # macOS compresses memory and grows its swap on demand.
    free = memory.total if psutil.MACOS else memory.available + psutil.swap_memory().free
    return max(0, min([free, *_memory_headrooms()]))


def free_ram() -> int:
    """The part of `free_memory` that needs no swapping."""
    return min(free_memory(), psutil.virtual_memory().available)


def _cpu_quotas() -> Iterator[int]:
    """The whole cores that each cgroup with a quota allows."""
    for group in _cgroups("cpu"):
        v1 = f"{_read(f'{group}/cpu.cfs_quota_us')} {_read(f'{group}/cpu.cfs_period_us')}"
        if quota := re.fullmatch(r"(\d+)\s+(\d+)\s*", _read(f"{group}/cpu.max") or v1):
            yield int(quota[1]) // int(quota[2])


def _memory_headrooms() -> Iterator[int]:
    """What is left under each cgroup's limit, once the kernel has dropped its file cache."""
    for group in _cgroups("memory"):
        for limit_file, usage_file, cache_keys in _MEMORY_FILES:
            if (limit := _read(f"{group}/{limit_file}").strip()).isdigit():
                stat = dict(re.findall(r"(\w+) (\d+)", _read(f"{group}/memory.stat")))
                cache = sum(int(stat.get(key, 0)) for key in cache_keys)
                yield int(limit) - max(0, int(_read(f"{group}/{usage_file}") or 0) - cache)


def _cgroups(controller: str) -> list[Path]:
    """The folders of this process's cgroup and its ancestors, whose limits all apply."""
    mount, path = _CGROUP_MOUNT, ""
    for controllers, own in re.findall(r"^\d+:(.*?):/(.*)", _read("/proc/self/cgroup"), re.M):
        if controller in controllers.split(","):
            mount, path = _CGROUP_MOUNT / controller, own
            break
        if not controllers:
            path = own
    # A container may be told the host's path, while only its own subtree is mounted.
    parts = Path(path).parts
    while parts and not os.path.isdir(mount.joinpath(*parts)):  # noqa: PTH112 (is_dir can raise)
        parts = parts[1:]
    return [mount.joinpath(*parts[:depth]) for depth in range(len(parts) + 1)]


def _performance_cores() -> int:
    """Those of an Apple chip; 0 for any other."""
    if not psutil.MACOS:
        return 0
    command = ["/usr/sbin/sysctl", "-n", "hw.perflevel0.physicalcpu"]
    return int(subprocess.run(command, capture_output=True, text=True).stdout or 0)


def _efficiency_cpus() -> set[int]:
    ranges = re.findall(r"(\d+)(?:-(\d+))?", _read("/sys/devices/cpu_atom/cpus"))
    return {cpu for first, last in ranges for cpu in range(int(first), int(last or first) + 1)}


def _read(path: str) -> str:
    try:
        return Path(path).read_text()
    except OSError:
        return ""
