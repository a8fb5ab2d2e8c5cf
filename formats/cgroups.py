"""The limits that a container puts on this process. Without cgroups there are none."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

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


def cpu_quotas() -> Iterator[int]:
    """The whole cores that each cgroup with a quota allows."""
    for group in _cgroups("cpu"):
        v1 = " ".join(read_setting(f"{group}/cpu.cfs_{name}_us") for name in ("quota", "period"))
        if quota := re.fullmatch(r"(\d+)\s+(\d+)\s*", read_setting(f"{group}/cpu.max") or v1):
            yield int(quota[1]) // int(quota[2])


def memory_headrooms() -> Iterator[int]:
    """What is left under each cgroup's limit, once the kernel has dropped its file cache."""
    for group in _cgroups("memory"):
        for limit_file, usage_file, cache_keys in _MEMORY_FILES:
            if (limit := read_setting(f"{group}/{limit_file}").strip()).isdigit():
                stat = dict(re.findall(r"(\w+) (\d+)", read_setting(f"{group}/memory.stat")))
                cache = sum(int(stat.get(key, 0)) for key in cache_keys)
                yield int(limit) - max(0, int(read_setting(f"{group}/{usage_file}") or 0) - cache)


def _cgroups(controller: str) -> list[Path]:
    """The folders of this process's cgroup and its ancestors, whose limits all apply."""
    mount, path = _CGROUP_MOUNT, ""
    for controllers, own in re.findall(
        r"^\d+:(.*?):/(.*)", read_setting("/proc/self/cgroup"), re.M
    ):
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


def read_setting(path: str) -> str:
    """A file of the kernel's, or nothing if this system lacks it."""
    try:
        return Path(path).read_text()
    except OSError:
        return ""
