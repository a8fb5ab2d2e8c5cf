"""What this installation can run on."""

from ..cython_ext import LLAMA_CPP_COMMIT, compute
from .loading.self_check import choose_instruction_set


def describe_build() -> str:
    """The commit of llama.cpp, the back ends and the kernels, a line each."""
    backends = ["CPU", *compute.device_names(accelerators=True), *compute.device_names()]
    if compute.supports_rpc():
        backends.append("RPC")
    return (
        f"(llama.cpp {LLAMA_CPP_COMMIT})\n"
        f"back ends: {', '.join(backends)}\n"
        f"kernels: {choose_instruction_set('auto') or 'ggml'}"
    )
