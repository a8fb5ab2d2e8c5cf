"""What this machine can do at most, as contenders to interleave with others."""

import ctypes
import functools
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path


@functools.cache
def hardware_limits(threads: int) -> dict[str, Callable[[int], float]]:
    """Bytes read from memory, and 8-bit products on AVX2, each a second."""
    with tempfile.TemporaryDirectory() as folder:
        source, built = Path(__file__).with_name("peaks.c"), f"{folder}/peaks.so"
        subprocess.run(
            ["cc", "-O2", "-mavx2", "-fopenmp", "-shared", "-fPIC", source, "-o", built], check=True
        )
        library = ctypes.CDLL(built)
    library.read_bandwidth.restype = library.multiply_peak.restype = ctypes.c_double
    return {
        "bytes": lambda _: library.read_bandwidth(threads),
        "products": lambda _: library.multiply_peak(threads),
    }
