"""The OpenMP runtime that ggml's threads usually come from."""

import ctypes
import os

from . import LIBLLAMA

_PAUSE_SOFT = 1
_PAUSE = "omp_pause_resource_all"
_linked = getattr(ctypes.CDLL(str(LIBLLAMA)), _PAUSE, None)
# ggml's calls go to another copy if that was loaded first and for the whole process, as torch's is.
_global = getattr(ctypes.CDLL(None), _PAUSE, None)
IN_USE = _linked is not None


def release_team() -> None:
    """End the threads that OpenMP keeps for the calling thread. Its next graph starts new ones.

    A forked child would wait for its parent's for ever. And once the teams of several callers
    outnumber the cores, libgomp sleeps at every barrier instead of spinning.
    """
    for pause in (_linked, _global):
        if IN_USE and pause:
            pause(_PAUSE_SOFT)


os.register_at_fork(before=release_team)
