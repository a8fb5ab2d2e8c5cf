"""All that touches libllama or ggml. Importing this package loads their shared libraries."""

import ctypes
import sys
from pathlib import Path

from ..formats.errors import DFlashError
from ..formats.install import require_runtime

LLAMA_CPP_COMMIT = "f5e6915c2"
_SUFFIX = "dylib" if sys.platform == "darwin" else "so"
LIBLLAMA = Path(__file__).with_name("lib") / f"libdflash-llama.{_SUFFIX}"

require_runtime()
# The modules would load it themselves, but fail with a traceback, as when a GPU's driver has gone.
try:
    ctypes.CDLL(str(LIBLLAMA))
except OSError as error:
    _FIX = "Install what it lacks, or reinstall dflash-gguf on this machine."
    raise DFlashError(LIBLLAMA, f"it does not load ({error})", _FIX) from None
