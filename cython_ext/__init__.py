"""All that touches libllama or ggml. Importing this package loads their shared libraries."""

import ctypes
import sys
from importlib.metadata import PackageNotFoundError, distribution
from pathlib import Path

from ..formats.errors import DFlashError
from ..formats.install import require_runtime

LLAMA_CPP_PYTHON = "0.3.38"


def _load_libraries() -> Path:
    """Load them by path: an editable install is not where the modules' rpath expects."""
    fix = f"Run: pip install llama-cpp-python=={LLAMA_CPP_PYTHON}"
    try:
        installed = distribution("llama-cpp-python")
    except PackageNotFoundError:
        raise DFlashError("llama-cpp-python", "it is not installed", fix) from None
    if installed.version != LLAMA_CPP_PYTHON:
        cause = f"{installed.version} is installed, but this build needs {LLAMA_CPP_PYTHON}"
        raise DFlashError("llama-cpp-python", cause, fix)
    suffix = "dylib" if sys.platform == "darwin" else "so"
    library = Path(str(installed.locate_file(f"llama_cpp/lib/libllama.{suffix}")))
    try:
        ctypes.CDLL(str(library))
    except OSError as error:
        raise DFlashError(library, f"it does not load ({error})", fix) from None
    return library


require_runtime()
LIBLLAMA = _load_libraries()
