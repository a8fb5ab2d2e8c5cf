"""The OpenMP runtime that ggml's threads usually come from."""

import ctypes
import os

from . import LIBLLAMA

_PAUSE_SOFT = 1
_pause = getattr(ctypes.CDLL(str(LIBLLAMA)), "omp_pause_resource_all", None)
IN_USE = _pause is not None


def release_team() -> None:
    """End the threads that OpenMP keeps for the calling thread. Its next graph starts new ones.

    A forked child would wait for its parent's for ever. And once the teams of several callers
    outnumber the cores, libgomp sleeps at every barrier instead of spinning.
    """
    if _pause:
        _pause(_PAUSE_SOFT)


os.register_at_fork(before=release_team)
