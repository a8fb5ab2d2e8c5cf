"""The cores and the memory that this process may use."""

import os
import re
import subprocess
from pathlib import Path

import psutil

from .options import MAX_THREADS


def default_threads() -> int:
    """One for each physical core that this process may use, within its container's quota.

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
    quota = re.fullmatch(r"(\d+) (\d+)\s*", _read("/sys/fs/cgroup/cpu.max"))
    return max(1, min(len(cores), int(quota[1]) // int(quota[2]) if quota else MAX_THREADS))


def free_memory() -> int:
    """Bytes, within its container's limit."""
    memory = psutil.virtual_memory()
    # macOS compresses memory and grows its swap on demand.
    limit = memory.total if psutil.MACOS else memory.available + psutil.swap_memory().free
    quota = _read("/sys/fs/cgroup/memory.max").strip()
    return min(limit, int(quota)) if quota.isdigit() else limit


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
