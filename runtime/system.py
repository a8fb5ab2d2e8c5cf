"""The cores and the memory that this process may use."""

import os
import re
import subprocess

import psutil

from ..formats.cgroups import cpu_quotas, memory_headrooms, read_setting
from .options import MAX_THREADS


def default_threads() -> int:
    """One for each physical core that this process may use, within its cgroups' quotas.

    Efficiency cores are left out, since all threads wait for the slowest after each operation.
    """
    if not psutil.LINUX:
        return min(_performance_cores() or psutil.cpu_count(logical=False) or 1, MAX_THREADS)
    # psutil counts the machine's cores, not those of an affinity mask.
    allowed = set(os.sched_getaffinity(0))
    cores = {
        read_setting(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") or cpu
        for cpu in allowed - _efficiency_cpus() or allowed
    }
    return max(1, min(len(cores), MAX_THREADS, *cpu_quotas()))


def free_memory() -> int:
    """Bytes that this process can still take, within its cgroups' limits."""
    memory = psutil.virtual_memory()
    # macOS compresses memory and grows its swap on demand.
    free = memory.total if psutil.MACOS else memory.available + psutil.swap_memory().free
    return max(0, min([free, *memory_headrooms()]))


def free_ram() -> int:
    """The part of `free_memory` that needs no swapping."""
    return min(free_memory(), psutil.virtual_memory().available)


def _performance_cores() -> int:
    """Those of an Apple chip; 0 for any other."""
    if not psutil.MACOS:
        return 0
    command = ["/usr/sbin/sysctl", "-n", "hw.perflevel0.physicalcpu"]
    return int(subprocess.run(command, capture_output=True, text=True).stdout or 0)


def _efficiency_cpus() -> set[int]:
    ranges = re.findall(r"(\d+)(?:-(\d+))?", read_setting("/sys/devices/cpu_atom/cpus"))
    return {cpu for first, last in ranges for cpu in range(int(first), int(last or first) + 1)}
