"""Whether this install has the runtime. One made with `DFLASH_GGUF_RUNTIME=0` has not."""

from importlib.machinery import PathFinder
from pathlib import Path

from .errors import DFlashError


class NoRuntime(DFlashError, ImportError):
    """Something needs the compiled modules."""


def has_runtime() -> bool:
    """Found out without loading any of it."""
    native = Path(__file__).parents[1] / "cython_ext"
    return PathFinder.find_spec("compute", [str(native)]) is not None


def require_runtime(subject: str = "runtime") -> None:
    """Raise if `subject` cannot work here, and say how to mend that."""
    if not has_runtime():
        cause = "this install was made with DFLASH_GGUF_RUNTIME=0, so it has no runtime"
        # From a URL, pip would keep the installed version or reuse its wheel.
        fix = (
            "Uninstall it, then `pip install --no-cache-dir` it without that variable, "
            "which needs a C++ compiler."
        )
        raise NoRuntime(subject, cause, fix)
