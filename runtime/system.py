"""The cores and the memory that this process may use."""

import os
import platform
import re
import subprocess
from pathlib import Path

from .options import MAX_THREADS


def default_threads() -> int:
    """One for each physical core that this process may use, within its container's quota.

    Efficiency cores are left out, since all threads wait for the slowest after each operation.
    """
    if platform.system() == "Darwin":
        command = ["/usr/sbin/sysctl", "-n", "hw.perflevel0.physicalcpu", "hw.physicalcpu"]
        # Intel Macs lack the first.
        return int(subprocess.run(command, capture_output=True, text=True).stdout.split()[0])
    if not hasattr(os, "sched_getaffinity"):
        return min(os.cpu_count() or 1, MAX_THREADS)
    allowed = set(os.sched_getaffinity(0))
    cores = {
        _read(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") or cpu
        for cpu in allowed - _efficiency_cpus() or allowed
    }
    quota = re.fullmatch(r"(\d+) (\d+)\s*", _read("/sys/fs/cgroup/cpu.max"))
    return max(1, min(len(cores), int(quota[1]) // int(quota[2]) if quota else MAX_THREADS))


def free_memory() -> int:
    """Bytes, within its container's limit."""
    free = re.findall(r"(?:MemAvailable|SwapFree): +(\d+) kB", _read("/proc/meminfo"))
    limit = 1024 * sum(map(int, free)) or os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    quota = _read("/sys/fs/cgroup/memory.max").strip()
    return min(limit, int(quota)) if quota.isdigit() else limit


def _efficiency_cpus() -> set[int]:
    ranges = re.findall(r"(\d+)(?:-(\d+))?", _read("/sys/devices/cpu_atom/cpus"))
    return {cpu for first, last in ranges for cpu in range(int(first), int(last or first) + 1)}


def _read(path: str) -> str:
    try:
        return Path(path).read_text()
    except OSError:
        return ""
