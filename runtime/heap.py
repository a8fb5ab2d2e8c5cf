"""How glibc's malloc treats large blocks."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_SMALL_BLOCK = 128 << 10


def keep_heap_small() -> None:
    """A ggml graph reserves megabytes that it hardly touches. Left to itself, glibc moves such
    blocks into the heap, which then grows by fragmentation as a draft's graphs are rebuilt."""
    _mallopt(_M_MMAP_THRESHOLD, _SMALL_BLOCK)


@contextmanager
def keeping_freed_memory() -> Iterator[None]:
    """For training. Or glibc maps each activation anew, and page faults take much of a step."""
    _mallopt(_M_MMAP_THRESHOLD, 32 << 20)
    _mallopt(_M_TRIM_THRESHOLD, 1 << 30)
    try:
        yield
    finally:
        keep_heap_small()
        _mallopt(_M_TRIM_THRESHOLD, _SMALL_BLOCK)


def _mallopt(option: int, value: int) -> None:
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(option, value)
